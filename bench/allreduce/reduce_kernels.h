/* Declares the kernels of ferry-bench allreduce and decode. */
#ifndef FERRY_BENCH_ALLREDUCE_REDUCE_KERNELS_H
#define FERRY_BENCH_ALLREDUCE_REDUCE_KERNELS_H

#include "harness/kernel.h"

/* The period is prime, so that data at a wrong offset never matches. */
enum { PERIOD_VECTORS = 1021 };

/* A buffer that repeats the PERIOD_VECTORS at `period`, from vector number `shift` on. */
struct periodic_buffer {
    ferry_vector *data;
    uint64_t bytes, shift;
    const ferry_vector *period;
};

DECLARE_KERNEL(fill_periodic)
{
    struct periodic_buffer buffer;
};

/* Adds the number of elements that differ to `wrong`. */
DECLARE_KERNEL(check_periodic)
{
    struct periodic_buffer buffer;
    unsigned element_bytes;
    ferry_u64 *wrong;
};

/* This member's share of an f16 sum, with no barrier. Adds the calls that are refused to `refused`. */
DECLARE_KERNEL(sum_without_waiting)
{
    ferry_team_port team;
    uint64_t vectors;
    ferry_u64 *refused;
};

#endif
