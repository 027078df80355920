/* A loop of fi_write between two ranks, with nothing of Ferry's in the path. A failure ends the program. */
#ifndef FERRY_BENCH_COMPARE_NETWORK_BARE_LIBFABRIC_H
#define FERRY_BENCH_COMPARE_NETWORK_BARE_LIBFABRIC_H

#include "bench/compare/network/puts.h"

/* Both ranks call these. The communicator only carries the addresses. */
struct bare *bare_open(ferry_comm *comm, const char *provider, const char *nic, void *memory, size_t bytes);
void bare_close(struct bare *bare);
void bare_write(void *context, struct writes writes);

#endif
