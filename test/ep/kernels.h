/* Declares the kernel with which the ep tests check a result without waiting for the stream. */
#ifndef FERRY_TEST_EP_KERNELS_H
#define FERRY_TEST_EP_KERNELS_H

#include "harness/kernel.h"

/* Adds the number of words that differ to `wrong`. */
DECLARE_KERNEL(count_differences)
{
    const ferry_u64 *seen, *expected;
    uint64_t words;
    ferry_u64 *wrong;
};

#endif
