/*
 * Runs and verifies a cell's transfers, each of which is a repeated copy. Every function here is collective.
 */
#ifndef FERRY_BENCH_BANDWIDTH_TRANSFERS_H
#define FERRY_BENCH_BANDWIDTH_TRANSFERS_H

#include <ferry/team.h>

#include "bench/bandwidth/transfer_kernels.h"
#include "bench/common/verifiers.h"

struct transfers {
    struct bench *bench;
    ferry_channel **channels;
    size_t channel_count;
    ferry_region *region; /* or for the multicast pattern a team, whose channel is the last */
    ferry_team *team;
    unsigned char *base;
    struct verifiers verifiers;
    uint64_t runs;
    struct run_transfers_arguments arguments; /* after a run, every rank has all the results */
};

/* Makes room for copies of up to `most_bytes` in all cells of a pattern. None needs more than its first. */
struct transfers transfers_open(struct bench *bench, const struct cell *first, uint64_t most_bytes);
void transfers_close(struct transfers *transfers);

/* Not collective. "multicast" or "fan-out", or NULL without a team. */
const char *transfers_team_transport(const struct transfers *transfers);

/* A bench_run_fn for the cell and size in `arguments`. Returns the slowest copy's time. */
uint64_t transfers_run(void *context, uint64_t iters);

#endif
