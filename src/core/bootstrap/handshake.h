/*
 * Who is admitted on a control socket, after the handshake of base/handshake.h. A rank confirms once it has
 * been accepted. Until it has, it may give up, and its hang-up is not taken for an exit.
 *
 * An added peer shares no key with the listener. It uses the listener's secret as the key, and identifies
 * itself by a second MAC under its own secret.
 */
#ifndef FERRY_CORE_BOOTSTRAP_HANDSHAKE_H
#define FERRY_CORE_BOOTSTRAP_HANDSHAKE_H

#include "base/handshake.h"
#include "core/bootstrap/oob.h"

/* What an added peer puts in `from`. */
enum { FERRY_ADDED_PEER = -1 };

/* An epoch lasts from adding a peer to dropping it. Each side numbers its own, from 1. */
struct ferry_added_peer_auth {
    struct ferry_token secret;
    uint64_t epoch, remote_epoch; /* the latter is 0 until the first handshake */
};

/* The client's steps. Only the first blocks. It returns FERRY_AGAIN if the listener cannot decide yet. */
int ferry_handshake_connect(int fd, const struct ferry_identity *self, int peer, uint64_t deadline);
int ferry_handshake_confirm(int fd);

/* FERRY_AGAIN if the peer has not added this rank yet. */
int ferry_handshake_connect_added_peer(int fd, struct ferry_token own_secret,
                                       const struct ferry_added_peer_auth *auth, uint64_t deadline,
                                       uint64_t *remote_epoch);

/* The listener's steps, on the control thread with the lock held. */
struct ferry_sock;

/* Returns false if the process is out of descriptors or memory. */
bool ferry_handshake_accept(struct ferry_oob *oob, int listener);

/* For a socket with no peer yet. Unless it returns FERRY_OK or FERRY_AGAIN, drop the socket. */
int ferry_handshake_continue(struct ferry_oob *oob, struct ferry_sock *sock);

#endif
