/* Declares the kernels that check a team. All members run them at the same time. */
#ifndef FERRY_CHECK_TEAM_KERNEL_H
#define FERRY_CHECK_TEAM_KERNEL_H

#include "harness/kernel.h"

/* A buffer has three areas of so many vectors: inputs, their sums, and totals. Then each member's part. */
enum { AREA_VECTORS = 1024, AREA_BYTES = AREA_VECTORS * 16, AREAS_BYTES = 3 * AREA_BYTES };

/* Odd, so that the parts start and end at every alignment. The last bytes go as an inline put. */
enum { PART_BYTES = 16411, INLINE_BYTES = 5 };

/*
 * For one block. Each member sums its share of the inputs for all, and adds its own inputs to all totals.
 * Without multicast it adds its sums instead, since over PCIe two GPUs' adds to one word are not atomic.
 */
DECLARE_KERNEL(reduce_areas)
{
    ferry_team_port team;
    int *statuses; /* by worker */
};

/* For one thread, which puts this member's part to all, and waits for the signal of each. */
DECLARE_KERNEL(swap_parts)
{
    ferry_port to_all;
    const ferry_port *members;
    unsigned size;
    ferry_ref buffers, source;
    uint64_t offset, last_bytes;
    int *status;
};

/* For one thread, which stores to this member's vector in all buffers, and loads it from all. */
DECLARE_KERNEL(stamp_all)
{
    ferry_team_port team;
    uint32_t stamp;
    int *status;
};

#endif
