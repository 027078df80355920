/* Declares the kernels of ferry-bench latency --waiters. */
#ifndef FERRY_BENCH_LATENCY_WAITER_KERNELS_H
#define FERRY_BENCH_LATENCY_WAITER_KERNELS_H

#include "harness/kernel.h"

/* Every worker stores `goal` in `started`, and then waits until `word` has reached it. */
DECLARE_KERNEL(wait_for_word)
{
    ferry_port port;
    const uint64_t *word;
    uint64_t goal;
    uint64_t *started, *seen; /* by worker, as are the statuses */
    int *statuses;
};

/* Adds 1 to the peer's word, which begins its region `word`. */
DECLARE_KERNEL(raise_word)
{
    ferry_port port;
    ferry_ref word;
    int *status;
};

#endif
