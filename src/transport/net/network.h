/*
 * What a transport across a network has beside the common table. It maps nothing: both ranks register their
 * memory, and the core carries their addresses and keys over the control sockets. A link goes one way, from
 * the rank that posts to a passive endpoint at the peer, whose proxy takes no part.
 *
 * To add a network that sends messages, do not fill in this table: am/backend.h does it for you. Fill it in
 * only if the proxy thread can drive the NIC by itself, without waiting or allocating, as verbs/ does. The
 * core then does the selection, the exchange of keys, staging and the order of teardown.
 *
 * These are set-up calls. They may wait and call CUDA, and come from any thread, several at once and while
 * proxy threads are driving links of the same state. One link is driven by one thread at a time.
 *
 * Only the service thread calls accept(), dismiss(), deregister_memory(), stop() and destroy(), which may
 * wait for a progress thread without limit. The others give up at the host's timeout or abort, or do not
 * wait.
 */
#ifndef FERRY_TRANSPORT_NET_NETWORK_H
#define FERRY_TRANSPORT_NET_NETWORK_H

#include <string.h>

#include "transport/transport.h"

enum { FERRY_BLOB_BYTES = 8192, FERRY_RAIL_BYTES = 64 };

/* An address or a key on its way to a peer. Only the transport reads it. */
struct ferry_blob {
    uint64_t bytes;
    unsigned char data[FERRY_BLOB_BYTES];
};

static inline int ferry_blob_append(struct ferry_blob *blob, const void *data, size_t bytes)
{
    if (bytes > FERRY_BLOB_BYTES - blob->bytes)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "the network's address or key is too long; name fewer devices with FERRY_NIC");
    memcpy(blob->data + blob->bytes, data, bytes);
    blob->bytes += bytes;
    return FERRY_OK;
}

/* For a link's `conn_info` or a key of register_memory(), which always fit. */
static inline void ferry_blob_set(struct ferry_blob *blob, const struct ferry_packed *packed)
{
    memcpy(blob->data, packed->data, blob->bytes = packed->bytes);
}

/* The first member of the state that a network's start() makes. */
struct ferry_network_state {
    char description[FERRY_REASON_BYTES]; /* "mlx5_0 port 1, RoCE v2, GID 3, MTU 4096, ..." */
    /* Its NIC as a channel would name it, if that may reach only its namesakes on other nodes. Or empty. */
    char rail[FERRY_RAIL_BYTES];
};

static inline const char *ferry_network_description(const void *state)
{
    return ((const struct ferry_network_state *)state)->description;
}

static inline const char *ferry_network_rail(const void *state)
{
    return ((const struct ferry_network_state *)state)->rail;
}

/* What ends a wait for the peer. */
struct ferry_wait_limit {
    uint64_t deadline;
    int (*check)(void *context); /* fails once the wait is pointless, as after the peer's exit; may be NULL */
    void *context;
};

static inline int ferry_wait_limit_check(const struct ferry_wait_limit *limit)
{
    return limit->check ? limit->check(limit->context) : FERRY_OK;
}

struct ferry_network {
    /* The handshake. The peer accepts the link's `conn_info`, and the poster tests the link by using it. */
    int (*accept)(void *state, int peer, const struct ferry_blob *request, struct ferry_blob *reply,
                  void **passive_ep);
    int (*establish)(struct ferry_link *link, const struct ferry_blob *reply,
                     const struct ferry_wait_limit *limit);

    /* The peer has exited, so the link's ops must fail soon. Nobody drives the link meanwhile. Never waits.
     */
    void (*abort_link)(struct ferry_link *link);
    /* Whether the link is known to be dead, although no op has shown it. It may be NULL, and never waits. */
    bool (*has_failed)(const struct ferry_link *link);
    void (*disconnect)(struct ferry_link *link);
    /* By force, nothing that the poster has sent arrives afterwards, even if its other links must end too. */
    void (*dismiss)(void *state, void *passive_ep, bool by_force);

    /*
     * This rank's memory, which is not empty, for both sides of ops. The key begins with a struct
     * ferry_packed, which is what peers attach. Memory that is refused is staged; a timeout or an abort is no
     * refusal.
     */
    int (*register_memory)(void *state, const struct ferry_memory *memory, void **key);
    void (*deregister_memory)(void *state, void *key);

    /* The peer's memory, whose `base` is the peer's address. Fills in `key`, and `lacks_atomics` if so. */
    int (*attach)(struct ferry_link *link, const struct ferry_blob *blob, struct ferry_memory *memory);
    void (*detach)(void *key); /* may be NULL */

    /* Teardown goes: stop(), then detach(), disconnect(), dismiss() and deregister_memory(), and last this.
     */
    void (*destroy)(void *state);
};

/* What register_memory() gave for this rank's memory. */
static inline void *ferry_own_key(const struct ferry_memory *memory, unsigned iface)
{
    return memory->keys[iface];
}

/* The same for this rank's side of an op; NULL if it has no such side. */
static inline void *ferry_op_own_key(const struct ferry_op *op, unsigned iface)
{
    return op->kind == FERRY_OP_GET   ? ferry_own_key(op->to, iface)
           : op->kind == FERRY_OP_PUT ? ferry_own_key(op->from, iface)
                                      : NULL;
}

#endif
