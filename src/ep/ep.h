/* A ferry_ep, as the host holds it. */
#ifndef FERRY_EP_EP_H
#define FERRY_EP_EP_H

#include <stdatomic.h>

#include "base/status.h"
#include "device/kernel.h"
#include "ep/protocol.h"

struct ferry_ep_link {
    ferry_channel *channel;
    void *mapped; /* the peer's inbox, or NULL */
};

struct ferry_ep {
    ferry_comm *comm;
    struct ferry_ep_call base; /* what all calls have in common */
    enum ferry_side side;
    int gpu; /* the communicator's context, or FERRY_NONE */
    int ranks_on_node;
    uint32_t blocks, combine_threads;
    const struct ferry_kernel *kernels[FERRY_EP_KERNELS];
    char transport[32];

    /* What a reconnect replaces. */
    void *inbox, *outbox;
    ferry_region *inbox_region, *outbox_region;
    struct ferry_ep_link *links;
    uint32_t tag;

    uint64_t sends; /* that were queued, which is the latest ticket */
    uint64_t tickets[2];
    struct ferry_ep_call halves[2]; /* in flight, by the parity of their tickets */
    struct ferry_error error;       /* a failure on the host */
    atomic_bool has_error;
};

/* Fails the ep, unless `status` is FERRY_OK, and returns that. */
int ferry_ep_keep_error(ferry_ep *ep, int status);

#endif
