/* Declares the kernel of ferry-bench fifo. */
#ifndef FERRY_BENCH_FIFO_FIFO_KERNELS_H
#define FERRY_BENCH_FIFO_FIFO_KERNELS_H

#include "harness/kernel.h"

/* Each trigger holds its worker's id and its number, for a consumer to check. */
DECLARE_KERNEL(fill_ring)
{
    struct ferry_fifo fifo;
    uint64_t iters;
    int *statuses;
};

#endif
