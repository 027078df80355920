/* Declares the kernels of ferry-bench signal. */
#ifndef FERRY_BENCH_SIGNAL_SIGNAL_KERNELS_H
#define FERRY_BENCH_SIGNAL_SIGNAL_KERNELS_H

#include "harness/kernel.h"

/* Every worker signals every peer `iters` times. Then the workers wait for all that the peers sent. */
DECLARE_KERNEL(signal_peers)
{
    ferry_port_table ports;
    int peer_step;     /* every so many ranks may have ports */
    unsigned channels; /* to each peer */
    uint64_t iters;
    ferry_ref data;
    uint64_t payload, slots, dst_offset; /* worker w puts slot w % slots to `dst_offset` plus that slot */
    uint64_t *seen;                      /* by worker */
    int *statuses;
};

/* Leaves FERRY_AGAIN if no port has a signal left to consume. */
DECLARE_KERNEL(find_leftovers)
{
    ferry_port_table ports;
    int *status;
};

#endif
