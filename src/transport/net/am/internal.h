/* What the files of this folder call in each other, apart from the txq. */
#ifndef FERRY_TRANSPORT_NET_AM_INTERNAL_H
#define FERRY_TRANSPORT_NET_AM_INTERNAL_H

#include "transport/net/am/backend.h"

static inline bool ferry_am_is_connectionless(const struct ferry_am_ctx *ctx)
{
    return ctx->iface->backend->shut_down != NULL;
}

/* A link has a txq for each pair of contexts that its ops may need. Only the first carries messages. */
enum ferry_am_path { FERRY_AM_HOST_TO_HOST, FERRY_AM_GPU_TO_HOST, FERRY_AM_GPU_TO_GPU, FERRY_AM_PATHS };

static inline enum ferry_am_side ferry_am_poster_side(enum ferry_am_path path)
{
    return path == FERRY_AM_HOST_TO_HOST ? FERRY_AM_HOST : FERRY_AM_GPU;
}

static inline enum ferry_am_side ferry_am_target_side(enum ferry_am_path path)
{
    return path == FERRY_AM_GPU_TO_GPU ? FERRY_AM_GPU : FERRY_AM_HOST;
}

/*
 * Both blobs of a handshake are this, followed by each context's address and the probe word's key. The reply
 * ends with the back end's offer.
 */
enum { FERRY_AM_PROBE_KEY = FERRY_AM_SIDES, FERRY_AM_OFFER, FERRY_AM_PARTS };

struct ferry_am_conn_info {
    struct ferry_token key; /* of the sender's txq or passive endpoint */
    struct ferry_am_traits traits;
    uint32_t has_failed; /* the passive endpoint will not answer */
    uint64_t probe_address;
    uint64_t bytes[FERRY_AM_PARTS];
};

/* ---- Endpoints (ep.c) ---- */

/* Finds or makes the endpoint to an address. Neither this nor the release waits for the progress thread. */
int ferry_am_ep_hold(struct ferry_am_ctx *ctx, int rank, struct ferry_packed address,
                     struct ferry_am_ep **ep);
void ferry_am_ep_release(struct ferry_am_ep *ep);

/* For the thread, outside the back end's progress(): fails and closes one endpoint, or all. */
void ferry_am_ep_abort(struct ferry_am_ep *ep, int status);
void ferry_am_eps_abort(struct ferry_am_ctx *ctx, const struct ferry_error *why);

/* For the thread. Sends a message that has no request, and returns false if it should be tried again. */
bool ferry_am_ep_notify(struct ferry_am_ep *ep, const struct ferry_am_header *header, char *payload,
                        uint64_t bytes);

/* ---- Memory (memory.c) ---- */

int ferry_am_register(void *state, const struct ferry_memory *memory, void **key);
void ferry_am_deregister(void *state, void *key);

int ferry_am_rkey_create(struct ferry_am_iface *iface, struct ferry_packed published,
                         struct ferry_am_rkey **rkey);
void ferry_am_rkey_destroy(void *key);

/* ---- The target's end of a link (passive_ep.c) ---- */

struct ferry_am_passive_ep;

/* `addresses` has the poster's for each side. `key` gets the passive endpoint's own, and `reply` the offer.
 */
int ferry_am_passive_ep_create(struct ferry_am_iface *iface, int rank, const struct ferry_packed *addresses,
                               struct ferry_token txq_key, struct ferry_token *key, struct ferry_blob *reply,
                               void **passive_ep);
bool ferry_am_passive_ep_has_failed(const struct ferry_am_passive_ep *passive_ep);
void ferry_am_passive_ep_destroy(void *state, void *passive_ep, bool by_force);

/* Returns false if the message is malformed or not allowed. */
bool ferry_am_passive_ep_receive(struct ferry_am_passive_ep *passive_ep, const struct ferry_am_header *header,
                                 const void *payload, size_t bytes);

/* As ferry_am_locate(). */
char *ferry_am_passive_ep_locate(struct ferry_am_passive_ep *passive_ep, const struct ferry_am_header *header,
                                 size_t bytes);

/* ---- The iface (iface.c) ---- */

void ferry_am_destroy(void *state);

#endif
