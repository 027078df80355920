/* Copies within this rank, for staging: a link from the rank to itself for each kind of memory. */
#ifndef FERRY_PROXY_STAGING_LOOPBACK_H
#define FERRY_PROXY_STAGING_LOOPBACK_H

#include "transport/transport.h"

/* A started transport that is ordered and takes strides. */
struct ferry_loopback_transport {
    const struct ferry_transport *transport; /* or NULL */
    void *state;
};

struct ferry_loopback_config {
    struct ferry_loopback_transport for_host, for_gpu;
    const struct ferry_locality *locality;
};

struct ferry_loopback {
    struct ferry_loop {
        const struct ferry_transport *transport;
        struct ferry_link *link; /* or NULL */
    } loops[2];                  /* for host memory, and for the GPU's */
};

/* Neither makes a driver call that can wait. */
int ferry_loopback_create(const struct ferry_loopback_config *config, struct ferry_loopback *loopback);
void ferry_loopback_destroy(struct ferry_loopback *loopback);

/* As a transport's. A failed op leaves its reason in `failure`, and a stall is left in `stall`. */
int ferry_loopback_submit(struct ferry_loopback *loopback, struct ferry_op *op, struct ferry_error *failure);
bool ferry_loopback_progress(struct ferry_loopback *loopback, struct ferry_op_queue *completed,
                             struct ferry_error *failure, struct ferry_error *stall);

#endif
