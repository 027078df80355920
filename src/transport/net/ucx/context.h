/* A UCP context: its devices and transports, and whether it can do what is wanted of it. */
#ifndef FERRY_TRANSPORT_NET_UCX_CONTEXT_H
#define FERRY_TRANSPORT_NET_UCX_CONTEXT_H

#include "transport/net/ucx/library.h"
#include "transport/transport.h"

/* The memory that a context is for. The host's has no CUDA transport, so the driver cannot hold it up. */
enum ferry_ucx_side { FERRY_UCX_HOST, FERRY_UCX_GPU, FERRY_UCX_SIDES };

struct ferry_ucx_context {
    ucp_context_h handle;
    char devices[160]; /* "eth0, mlx5_0:1" */
    bool has_only_tcp;
    uint32_t segment_bytes; /* that its TCP takes in one piece */
};

/* On the thread that will use it. After a failure too, the context has to be closed. */
int ferry_ucx_context_open(struct ferry_ucx_context *context, const struct ferry_transport_host *host,
                           enum ferry_ucx_side side);
void ferry_ucx_context_close(struct ferry_ucx_context *context);

#endif
