/* Declares the kernels of the team tests. */
#ifndef FERRY_TEST_TEAM_KERNELS_H
#define FERRY_TEST_TEAM_KERNELS_H

#include "harness/kernel.h"

/* A buffer holds so many inputs, then as many results, and as many totals. */
enum { TEAM_VECTORS = 301, TEAM_BYTES = 3 * TEAM_VECTORS * 16 };

/*
 * For one block. In each round the members write new inputs, each reduces its share of them and stores the
 * results to all, and all check those. Each also adds its number plus 1 to every word of the totals.
 */
DECLARE_KERNEL(reduce_in_rounds)
{
    ferry_team_port team;
    uint64_t rounds;
    uint64_t *wrong; /* by worker */
    int *statuses;
};

/* For one worker, which leaves the statuses of a load-reduce, a store, a reduce and a barrier. */
DECLARE_KERNEL(call_each)
{
    ferry_team_port team;
    uint64_t offset, timeout_ns;
    ferry_u32 barrier;
    int *statuses;
};

#endif
