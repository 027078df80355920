/* A ping-pong with one peer, for the latency and idle benchmarks. */
#ifndef FERRY_BENCH_LATENCY_PING_H
#define FERRY_BENCH_LATENCY_PING_H

#include "bench/common/path.h"
#include "bench/latency/ping_kernels.h"
#include "bench/latency/waiters.h"

struct ping {
    struct bench *bench;
    ferry_channel *channel; /* NULL on a rank that takes no part */
    ferry_region *region;
    struct ping_pong_arguments arguments;
    struct waiters *waiters; /* that wait during each run, or NULL */
    uint64_t *one_way_ns;    /* of the last run's rounds, on the rank that starts them */
    struct path_counts path; /* of this rank's posts in the last run */
};

/* All collective. `peer` is negative on a rank that takes no part. --channel picks the kind of channel. */
struct ping ping_open(struct bench *bench, int peer, uint64_t max_bytes);
void ping_close(struct ping *ping);

/* Not collective. How many threads run a round of the current size. */
unsigned ping_threads(const struct ping *ping);

/* A bench_run_fn. Set `arguments.bytes` and `arguments.gap_ns` first. */
uint64_t ping_run(void *context, uint64_t rounds);

#endif
