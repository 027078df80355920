/* A UCP context: the choice of its devices, transports and settings. */
#ifndef FERRY_TRANSPORT_NET_UCX_CONTEXT_H
#define FERRY_TRANSPORT_NET_UCX_CONTEXT_H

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

#endif
