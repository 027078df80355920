/* Declares the kernels of ferry-bench regions. */
#ifndef FERRY_BENCH_SETUP_REGION_KERNELS_H
#define FERRY_BENCH_SETUP_REGION_KERNELS_H

#include "harness/kernel.h"

/* Puts `first_stamp` + i into the start of the next rank's region i, signals, and waits for the previous. */
DECLARE_KERNEL(stamp_regions)
{
    ferry_port next, previous;
    const ferry_ref *refs;
    uint64_t count, first_stamp;
    int *status;
};

/* Counts the bytes that differ from the buffers' stamps, or clears them. */
DECLARE_KERNEL(stamp_verifier)
{
    bool clears;
    uint64_t *const *buffers;
    uint64_t count, first_stamp;
    uint64_t *wrong; /* by worker */
};

#endif
