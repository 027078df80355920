/*
 * Authenticates both ends of a control socket, without sending the key. The listener sends a hello with a
 * nonce, the client answers with its rank and a MAC, and the listener responds with its own MAC. A rank
 * then confirms. Until it has, it may give up, and its hang-up is not taken for an exit.
 *
 * The client's first bytes hold a cookie made with the key. That could be replayed, so it admits nobody. It
 * only keeps a flood of strangers from displacing the client during the round trip.
 *
 * An added peer shares no key with the listener. It uses the listener's secret as the key, and identifies
 * itself by a second MAC under its own secret.
 */
#ifndef FERRY_CORE_BOOTSTRAP_HANDSHAKE_H
#define FERRY_CORE_BOOTSTRAP_HANDSHAKE_H

#include "core/bootstrap/oob.h"

/* Both ends begin with this, in every version. */
struct ferry_hello {
    char magic[4];
    uint32_t version;
    struct ferry_token nonce;
};

struct ferry_credentials {
    struct ferry_hello hello;
    struct ferry_token cookie;
    int32_t from, to, size, padding;
    struct ferry_token proof;
    struct ferry_token client_mac; /* this and `epoch` come only from an added peer */
    uint64_t epoch;
};

/* What an added peer puts in `from`. */
enum { FERRY_ADDED_PEER = -1 };

/* An epoch lasts from adding a peer to dropping it. Each side numbers its own, from 1. */
struct ferry_added_peer_auth {
    struct ferry_token secret;
    uint64_t epoch, remote_epoch; /* the latter is 0 until the first handshake */
};

/* The client's steps. Only the first blocks. */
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
