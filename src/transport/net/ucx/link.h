/* Links and passive endpoints: the handshake, and which lane an op takes. The calls are those of the two
 * tables. */
#ifndef FERRY_TRANSPORT_NET_UCX_LINK_H
#define FERRY_TRANSPORT_NET_UCX_LINK_H

#include "transport/net/ucx/keys.h"

struct ferry_ucx {
    struct ferry_transport_host host;
    struct ferry_ucx_worker *workers[FERRY_UCX_SIDES]; /* the GPU's only where its memory is direct */
    struct ferry_error not_direct;
    uint64_t beacon; /* what peers read to prove a link */
    struct ferry_ucx_own_key *beacon_key;
};

int ferry_ucx_connect(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                      struct ferry_link **link);
void ferry_ucx_disconnect(struct ferry_link *link);

int ferry_ucx_greet(struct ferry_link *link, struct ferry_blob *greeting);
int ferry_ucx_accept(void *state, int peer, const struct ferry_blob *greeting, struct ferry_blob *answer,
                     void **passive_ep);
int ferry_ucx_establish(struct ferry_link *link, const struct ferry_blob *answer,
                        const struct ferry_wait_limit *limit);
void ferry_ucx_dismiss(void *state, void *passive_ep, bool by_force);
void ferry_ucx_abort_link(struct ferry_link *link);

int ferry_ucx_attach(struct ferry_link *link, const struct ferry_blob *blob, struct ferry_memory *memory);
void ferry_ucx_detach(struct ferry_link *link, void *key);

int ferry_ucx_submit(struct ferry_link *link, struct ferry_op *op);
bool ferry_ucx_progress(struct ferry_link *link, struct ferry_op_queue *completed);

#endif
