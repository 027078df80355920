/* Copies within this rank, for staging: a link from the rank to itself for each kind of memory. */
#ifndef FERRY_PROXY_STAGING_LOOPBACK_H
#define FERRY_PROXY_STAGING_LOOPBACK_H

#include "transport/transport.h"

/* A started transport that is ordered and takes strides. */
struct ferry_carrier {
    const struct ferry_transport *transport; /* or NULL */
    void *state;
};

struct ferry_mover_config {
    struct ferry_carrier for_host, for_gpu;
    const struct ferry_site *site;
};

struct ferry_mover {
    struct ferry_loop {
        const struct ferry_transport *transport;
        struct ferry_link *link; /* or NULL */
    } loops[2];                  /* for host memory, and for the GPU's */
};

/* Neither makes a driver call that can wait. */
int ferry_mover_create(const struct ferry_mover_config *config, struct ferry_mover *mover);
void ferry_mover_destroy(struct ferry_mover *mover);

/* As a transport's. A failed op leaves its reason in `failure`, and a stall is left in `stall`. */
int ferry_mover_submit(struct ferry_mover *mover, struct ferry_op *op, struct ferry_outcome *failure);
bool ferry_mover_progress(struct ferry_mover *mover, struct ferry_op_queue *completed,
                          struct ferry_outcome *failure, struct ferry_outcome *stall);

#endif
