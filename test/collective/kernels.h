/* Declares the kernels that run before, after and beside a collective. */
#ifndef FERRY_TEST_COLLECTIVE_KERNELS_H
#define FERRY_TEST_COLLECTIVE_KERNELS_H

#include "harness/kernel.h"

DECLARE_KERNEL(copy_vectors)
{
    ferry_vector *to;
    const ferry_vector *from;
    uint64_t count;
};

/* The first block spins for `span_ns`, and each of the others for some part of that. */
enum { SPINNING_THREADS = 1024 };
DECLARE_KERNEL(spin)
{
    uint64_t span_ns;
};

#endif
