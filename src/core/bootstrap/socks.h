/* Adds control sockets, writes to them and closes them. The caller holds the lock. */
#ifndef FERRY_CORE_BOOTSTRAP_SOCKS_H
#define FERRY_CORE_BOOTSTRAP_SOCKS_H

#include "core/bootstrap/oob_private.h"

/* Changes what the control thread waits for on `fd`. Its events carry `what`. */
int ferry_socks_watch(struct ferry_oob *oob, int operation, int fd, uint32_t events, void *what);

/* For when a message to or from the peer is lost for want of memory, so that neither side waits for it. */
void ferry_socks_hang_up(struct ferry_oob *oob, int rank);

/* The peer must have a `sender`. Returns the message's number. */
uint64_t ferry_socks_enqueue(struct ferry_oob *oob, int rank, struct ferry_message *message);

/* As ferry_oob_post(). The message is NULL if there was no memory for it. */
void ferry_socks_post(struct ferry_oob *oob, int rank, struct ferry_message *message);

/* Posts FERRY_MESSAGE_ABORT or FERRY_MESSAGE_SPLIT_CANCEL. A socket that is assigned later gets them too. */
void ferry_socks_announce(struct ferry_oob *oob, int rank, enum ferry_message_type type);

/* Takes `fd`. The socket is assigned to a peer after its handshake, and ferry_sock_drop() frees it. */
int ferry_sock_add(struct ferry_oob *oob, int fd, struct ferry_sock **sock);
void ferry_sock_assign(struct ferry_oob *oob, struct ferry_sock *sock, int rank);

/* The rest is for the control thread. */

void ferry_sock_flush(struct ferry_oob *oob, struct ferry_sock *sock);

/* Returns the peer if this was its last socket, or else -1. */
int ferry_sock_drop(struct ferry_oob *oob, struct ferry_sock *sock);

/* Hangs up. A socket with undelivered messages lingers, and needs the second call until it is dropped. */
void ferry_sock_end(struct ferry_oob *oob, struct ferry_sock *sock);
void ferry_sock_linger(struct ferry_oob *oob, struct ferry_sock *sock);

#endif
