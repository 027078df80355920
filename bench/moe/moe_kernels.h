/* Declares the plain copy with which ferry-bench moe compares dispatch and combine. */
#ifndef FERRY_BENCH_MOE_MOE_KERNELS_H
#define FERRY_BENCH_MOE_MOE_KERNELS_H

#include "harness/kernel.h"

enum { VECTORS_OF_A_WORKER = 4 };

/* It needs a worker for every VECTORS_OF_A_WORKER. */
DECLARE_KERNEL(plain_copy)
{
    ferry_vector *to;
    const ferry_vector *from;
    uint64_t vectors;
};

#endif
