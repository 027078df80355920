/*
 * What a transport across a network has beside the common table. It maps nothing: both sides register their
 * memory, and the core carries its blobs over the control sockets. A link goes one way, from the rank that
 * posts to a passive endpoint at the peer, whose proxy takes no part.
 *
 * These are set-up calls. They may wait and call CUDA, and come from any thread, several at once and while
 * proxy threads are driving links of the same state. One link is driven by one thread at a time.
 *
 * Only the service thread calls accept(), dismiss(), deregister_memory(), stop() and destroy(), which may
 * wait for a worker without limit. The others give up on it at the host's timeout or abort, or do not wait
 * for it.
 */
#ifndef FERRY_TRANSPORT_NET_NETWORK_H
#define FERRY_TRANSPORT_NET_NETWORK_H

#include "transport/transport.h"

enum { FERRY_BLOB_BYTES = 8192 };

/* Only the transport reads it. */
struct ferry_blob {
    uint64_t bytes;
    unsigned char data[FERRY_BLOB_BYTES];
};

/* What ends a wait for the peer. */
struct ferry_wait_limit {
    uint64_t deadline;
    int (*check)(void *context); /* fails once the wait is in vain, as after the peer's exit; may be NULL */
    void *context;
};

static inline int ferry_wait_limit_check(const struct ferry_wait_limit *limit)
{
    return limit->check ? limit->check(limit->context) : FERRY_OK;
}

struct ferry_network {
    /*
     * Whether the node has NICs that only this transport drives well, so that it is tried before the other
     * networks. It loads nothing. May be NULL.
     */
    bool (*has_own_nics)(void);
    /* Tries one of its library's providers, or after the last leaves `info` empty. May be NULL. */
    int (*try_provider)(const struct ferry_transport_host *host, int index, ferry_provider_info *info);

    /* The NIC and how it is used, for people: "mlx5_0 port 1, RoCE v2, GID 3, MTU 4096, ...". */
    void (*describe)(void *state, char *text, size_t capacity);

    /* After connect(): the poster greets, the peer accepts, and the poster proves the link by using it. */
    int (*greet)(struct ferry_link *link, struct ferry_blob *greeting);
    int (*accept)(void *state, int peer, const struct ferry_blob *greeting, struct ferry_blob *answer,
                  void **passive_ep);
    int (*establish)(struct ferry_link *link, const struct ferry_blob *answer,
                     const struct ferry_wait_limit *limit);
    /* By force, nothing that the poster has sent lands afterwards, even if its other links must go too. */
    void (*dismiss)(void *state, void *passive_ep, bool by_force);
    bool needs_posters_help; /* for that, so one that does not answer cannot be shut out */

    /*
     * The peer has exited, so the link's ops are to fail soon. In the place of the thread that drives it;
     * never waits.
     */
    void (*abort_link)(struct ferry_link *link);

    /*
     * This rank's memory, which is not empty, for both sides of ops. The key is not NULL. Memory that is
     * refused is staged; FERRY_ERR_TIMEOUT and FERRY_ERR_ABORTED are no refusals.
     */
    int (*register_memory)(void *state, const struct ferry_memory *memory, void **key);
    void (*deregister_memory)(void *state, void *key);
    int (*publish)(void *state, void *key, struct ferry_blob *blob);

    /* The peer's memory, whose `base` is the peer's address. Fills in `key`, and `lacks_atomics` if so. */
    int (*attach)(struct ferry_link *link, const struct ferry_blob *blob, struct ferry_memory *memory);
    void (*detach)(struct ferry_link *link, void *key);

    /* The end goes: stop(), then detach(), disconnect(), dismiss() and deregister_memory(), and last this. */
    void (*destroy)(void *state);
};

/* For the data path: what register_memory() gave for this rank's side of an op. */
static inline void *ferry_own_key(const struct ferry_memory *memory, unsigned iface)
{
    return memory->keys[iface];
}

/* The same for an op; NULL if it has no such side. */
static inline void *ferry_op_own_key(const struct ferry_op *op, unsigned iface)
{
    return op->kind == FERRY_OP_GET   ? ferry_own_key(op->to, iface)
           : op->kind == FERRY_OP_PUT ? ferry_own_key(op->from, iface)
                                      : NULL;
}

#endif
