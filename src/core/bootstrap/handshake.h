/*
 * The door of every control socket. The listener greets with a nonce, the caller claims a rank and proves
 * that it has the key, and the listener answers with a verdict and its own proof. The key never travels.
 */
#ifndef FERRY_CORE_BOOTSTRAP_HANDSHAKE_H
#define FERRY_CORE_BOOTSTRAP_HANDSHAKE_H

#include "base/socket.h"

/* Changes with anything that ranks send each other. */
#define FERRY_PROTOCOL_VERSION 2U

struct ferry_identity {
    int rank, size;
    struct ferry_token key;
};

/* Both ends begin with this, in every version. */
struct ferry_greeting {
    char magic[4];
    uint32_t version;
    struct ferry_token nonce;
};

struct ferry_claim {
    struct ferry_greeting greeting;
    int32_t from, to, size, padding;
    struct ferry_token proof;
};

/* The listener's side of a handshake that is under way. */
struct ferry_visit {
    struct ferry_token nonce;
    struct ferry_claim claim;
    size_t claim_bytes;
};

/* The caller's side, which blocks. */
int ferry_handshake_call(int fd, const struct ferry_identity *self, int peer, uint64_t deadline);

/* The listener's side, which does not. Continue returns FERRY_AGAIN until it knows the peer or refuses it. */
int ferry_handshake_greet(int fd, struct ferry_visit *visit);
int ferry_handshake_continue(int fd, struct ferry_visit *visit, const struct ferry_identity *self, int *peer);

#endif
