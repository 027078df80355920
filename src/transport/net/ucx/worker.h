/* The state of the UCX back end, and the calls of context.c and ep.c. */
#ifndef FERRY_TRANSPORT_NET_UCX_WORKER_H
#define FERRY_TRANSPORT_NET_UCX_WORKER_H

#include "transport/net/am/backend.h"
#include "transport/net/ucx/library.h"

struct ferry_ucx_context {
    ucp_context_h handle;
    char devices[160]; /* "eth0, mlx5_0:1" */
    bool has_only_tcp;
    uint32_t segment_bytes; /* that its TCP takes in one piece */
};

/*
 * Call it on the thread that will use the context. The host's has no CUDA transport, so the driver cannot
 * hold it up. Even after a failure there may be a `handle` to clean up.
 */
int ferry_ucx_context_open(struct ferry_ucx_context *context, const struct ferry_transport_host *host,
                           enum ferry_am_side side);

enum { FERRY_UCX_AM_ID = 1 };

struct ferry_ucx_worker {
    struct ferry_am_ctx ctx;
    struct ferry_ucx_context context;
    ucp_worker_h handle;
    ucp_address_t *address;
};

struct ferry_ucx_ep {
    struct ferry_am_ep ep;
    ucp_ep_h handle;
    void *connecting; /* a flush of the new endpoint, or NULL */
    bool is_connected;
};

int ferry_ucx_open_ep(struct ferry_am_ep *ep);
void ferry_ucx_close_ep(struct ferry_am_ep *ep);
int ferry_ucx_send(struct ferry_am_ep *ep, const struct ferry_am_header *header,
                   struct ferry_am_segment payload, struct ferry_am_request *request);
int ferry_ucx_rma(struct ferry_am_ep *ep, const struct ferry_am_rma *rma, struct ferry_am_request *request);

#endif
