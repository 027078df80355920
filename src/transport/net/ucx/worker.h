/* The state of the UCX back end, and its calls for endpoints (ep.c). */
#ifndef FERRY_TRANSPORT_NET_UCX_WORKER_H
#define FERRY_TRANSPORT_NET_UCX_WORKER_H

#include "transport/net/ucx/context.h"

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
