/* Adds a OOB layer's control sockets, writes to them and ends them. The caller holds the OOB layer's lock. */
#ifndef FERRY_CORE_BOOTSTRAP_SOCKS_H
#define FERRY_CORE_BOOTSTRAP_SOCKS_H

#include "core/bootstrap/oob.h"

/* Changes what the control thread waits for on `fd`. Its events carry `what`. */
int ferry_socks_watch(struct ferry_oob *oob, int operation, int fd, uint32_t events, void *what);

/* Takes `fd`, a socket whose handshake is over. */
int ferry_socks_adopt(struct ferry_oob *oob, int fd, int peer);

/* A message to or from the peer is lost for want of memory. A hang-up keeps either from waiting for it. */
void ferry_socks_hang_up(struct ferry_oob *oob, int rank);

/* The peer has a sender. Returns the message's number on that socket. */
uint64_t ferry_socks_enqueue(struct ferry_oob *oob, int rank, struct ferry_message *message);

/* Both do nothing if there is no socket to the peer yet; a later socket gets them by itself. */
void ferry_socks_send_abort(struct ferry_oob *oob, int rank);
void ferry_socks_send_split_cancel(struct ferry_oob *oob, int rank);

/* The rest is for the control thread. */

/* Takes `fd`, whose peer is not known yet. ferry_sock_drop() frees the socket. */
int ferry_sock_add(struct ferry_oob *oob, int fd, struct ferry_sock **sock);
void ferry_sock_assign(struct ferry_oob *oob, struct ferry_sock *sock, int rank);

void ferry_sock_flush(struct ferry_oob *oob, struct ferry_sock *sock);

/* Returns the rank that has gone with this socket, or -1. Its other socket may still hold messages. */
int ferry_sock_drop(struct ferry_oob *oob, struct ferry_sock *sock);

/* This rank hangs up. A socket with messages under way outlasts the call, and lingers until they are
 * delivered.
 */
void ferry_sock_end(struct ferry_oob *oob, struct ferry_sock *sock);
void ferry_sock_linger(struct ferry_oob *oob, struct ferry_sock *sock);

#endif
