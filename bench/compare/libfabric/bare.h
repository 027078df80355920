/* A loop of fi_write between two ranks, with nothing of Ferry's in the path. A failure ends the program. */
#ifndef FERRY_BENCH_COMPARE_LIBFABRIC_BARE_H
#define FERRY_BENCH_COMPARE_LIBFABRIC_BARE_H

#include <ferry/ferry.h>

/* Write n takes slot n % slots of rank 0's memory to a slot of rank 1's. */
struct writes {
    uint64_t bytes, slots, count;
};

/* Backwards, so that no two can be coalesced. */
static inline uint64_t destination_of(struct writes writes, uint64_t slot)
{
    return (writes.slots - 1 - slot) * writes.bytes;
}

/* Both ranks call these. The communicator only carries the addresses. */
struct bare *bare_open(ferry_comm *comm, const char *provider, const char *nic, void *memory, size_t bytes);
void bare_close(struct bare *bare);

/* When rank 1 returns, all have arrived. */
void bare_write(struct bare *bare, struct writes writes);

#endif
