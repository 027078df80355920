/* Adds control sockets, writes to them and closes them. The caller holds the lock. */
#ifndef FERRY_CORE_BOOTSTRAP_SOCKS_H
#define FERRY_CORE_BOOTSTRAP_SOCKS_H

#include "core/bootstrap/oob_private.h"

/* Changes what the control thread waits for on `fd`. Its events carry `what`. */
int ferry_socks_watch(struct ferry_oob *oob, int operation, int fd, uint32_t events, void *what);

/* Takes `fd`, a socket whose handshake is over. */
int ferry_socks_adopt(struct ferry_oob *oob, int fd, int peer);

/* For when a message to or from the peer is lost for want of memory, so that neither side waits for it. */
void ferry_socks_hang_up(struct ferry_oob *oob, int rank);

/* The peer must have a `sender`. Returns the message's number. */
uint64_t ferry_socks_enqueue(struct ferry_oob *oob, int rank, struct ferry_message *message);

/* Both do nothing if there is no socket to the peer yet; ferry_sock_assign() then sends them. */
void ferry_socks_send_abort(struct ferry_oob *oob, int rank);
void ferry_socks_send_split_cancel(struct ferry_oob *oob, int rank);

/* The rest is for the control thread. */

/* Takes `fd`, whose peer is not known yet. ferry_sock_drop() frees the socket. */
int ferry_sock_add(struct ferry_oob *oob, int fd, struct ferry_sock **sock);
void ferry_sock_assign(struct ferry_oob *oob, struct ferry_sock *sock, int rank);

void ferry_sock_flush(struct ferry_oob *oob, struct ferry_sock *sock);

/* Returns the peer if this was its last socket, or else -1. */
int ferry_sock_drop(struct ferry_oob *oob, struct ferry_sock *sock);

/* Hangs up. A socket with undelivered messages lingers, and needs the second call until it is dropped. */
void ferry_sock_end(struct ferry_oob *oob, struct ferry_sock *sock);
void ferry_sock_linger(struct ferry_oob *oob, struct ferry_sock *sock);

#endif
