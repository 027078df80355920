/* A UCP context and worker, and the one thread that calls them. */
#ifndef FERRY_TRANSPORT_NET_UCX_WORKER_H
#define FERRY_TRANSPORT_NET_UCX_WORKER_H

#include "transport/net/progress_thread.h"
#include "transport/net/ucx/am.h"
#include "transport/net/ucx/context.h"

struct ferry_ucx_worker {
    struct ferry_progress_thread thread; /* first, so that it leads back here */
    const struct ferry_transport_host *host;
    enum ferry_ucx_side side;
    struct ferry_ucx_context context;
    ucp_worker_h handle;
    ucp_address_t *address;
    size_t address_bytes;
    struct ferry_ucx_wire *wires; /* under the thread's lock */
    struct ferry_ucx_post_office office;
};

/* `host` has to outlive it. */
int ferry_ucx_worker_start(const struct ferry_transport_host *host, enum ferry_ucx_side side,
                           struct ferry_ucx_worker **worker);

/* Once its chores are done. */
void ferry_ucx_worker_destroy(struct ferry_ucx_worker *worker);

#endif
