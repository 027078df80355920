/*
 * The endpoint between a worker here and one at a peer. UCX pairs the nth endpoint that each side makes to
 * the other, and closing either breaks both. So there is just one, for all links and passive endpoints.
 * Closing it also stops what the peer has sent from landing.
 */
#ifndef FERRY_TRANSPORT_NET_UCX_EP_H
#define FERRY_TRANSPORT_NET_UCX_EP_H

#include "transport/net/ucx/worker.h"

struct ferry_ucx_wire {
    struct ferry_ucx_worker *worker;
    int peer;
    struct ferry_deferred_call opening, ending;

    struct ferry_ucx_wire *next; /* under the worker's lock, as is `users` */
    unsigned users;

    atomic_bool is_proved; /* a link has had an answer over it */
    atomic_bool failed;    /* the thread's, as is the rest */
    struct ferry_error failure;
    ucp_ep_h endpoint;
    void *connecting; /* a flush of the new endpoint, or NULL */
    bool is_connected;

    size_t address_bytes;
    unsigned char address[];
};

/* Finds or makes the wire to that address. Neither of these waits for the thread. */
int ferry_ucx_wire_hold(struct ferry_ucx_worker *worker, int peer, const void *address, size_t bytes,
                        struct ferry_ucx_wire **wire);
void ferry_ucx_wire_release(struct ferry_ucx_wire *wire);

/* The rest is for the thread. This returns whether the wire works, and closes it once it does not. */
bool ferry_ucx_wire_tend(struct ferry_ucx_wire *wire);

/*
 * For a wire that works, before its first active message. That has UCX send a handshake, and UCX fails an
 * assertion if it has had to queue one, and the peer has died by the time that it is written.
 */
bool ferry_ucx_wire_is_connected(struct ferry_ucx_wire *wire);

/* Ends it for good, with the last error as the reason. */
void ferry_ucx_wire_cut(struct ferry_ucx_wire *wire, int status);

/* The same for all of a worker's. */
void ferry_ucx_wire_cut_all(struct ferry_ucx_worker *worker, const struct ferry_error *why);

#endif
