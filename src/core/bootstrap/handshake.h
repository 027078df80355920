/*
 * The door of every control socket. The listener greets with a nonce, the caller claims a rank and proves
 * that it has the key, and the listener answers with a verdict and its own proof. The key never travels.
 *
 * The caller starts its claim without waiting, with a knock that takes the key. An eavesdropper could repeat
 * that, so it admits nobody. It only keeps strangers from crowding the caller out during the round trip.
 *
 * A member then confirms the socket. Until then it may give up, and its hang-up is not taken for an exit.
 *
 * An added peer is a peer from outside the communicator. It has no key in common with the listener, so it
 * proves that it holds the listener's secret, and says who it is by vouching with its own.
 */
#ifndef FERRY_CORE_BOOTSTRAP_HANDSHAKE_H
#define FERRY_CORE_BOOTSTRAP_HANDSHAKE_H

#include "base/socket.h"

/* Changes with anything that ranks send each other. */
#define FERRY_PROTOCOL_VERSION 7U

struct ferry_identity {
    int rank, size;
    struct ferry_token key;
};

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
    struct ferry_token client_mac; /* an added peer's, as is the next */
    uint64_t epoch;
};

/* In the place of a rank. */
enum { FERRY_ADDED_PEER = -1 };

/* What a rank knows of an added peer. A stay lasts from an add to the drop, and its number is never 0. */
struct ferry_added_peer_auth {
    struct ferry_token secret;
    uint64_t epoch, remote_epoch; /* the second is 0 until there has been a socket */
};

/* The listener's side of a handshake that is under way. */
struct ferry_accept_state {
    struct ferry_token nonce;
    struct ferry_credentials credentials;
    size_t received_bytes;
};

/* The caller's side, which blocks. */
int ferry_handshake_connect(int fd, const struct ferry_identity *self, int peer, uint64_t deadline);

/* Follows that, and does not block. */
int ferry_handshake_confirm(int fd);

/* The call towards an added peer, whose stay it returns. FERRY_AGAIN if that has not added this rank yet. */
int ferry_handshake_connect_added_peer(int fd, struct ferry_token own_secret,
                                       const struct ferry_added_peer_auth *auth, uint64_t deadline,
                                       uint64_t *remote_epoch);

/* The listener's side, which does not. Continue returns FERRY_AGAIN until it has the whole claim. */
int ferry_handshake_send_hello(int fd, struct ferry_accept_state *state);
int ferry_handshake_read_credentials(int fd, struct ferry_accept_state *state);
bool ferry_handshake_has_cookie(const struct ferry_accept_state *state, struct ferry_token key);
int ferry_handshake_accept(int fd, const struct ferry_accept_state *state, const struct ferry_identity *self);
int ferry_handshake_read_confirmation(int fd);

/* For a claim from FERRY_ADDED_PEER. With no pass, the caller is told to come again. */
bool ferry_handshake_is_from(const struct ferry_accept_state *state,
                             const struct ferry_added_peer_auth *auth);
int ferry_handshake_accept_added_peer(int fd, const struct ferry_accept_state *state,
                                      struct ferry_token own_secret,
                                      const struct ferry_added_peer_auth *auth);

#endif
