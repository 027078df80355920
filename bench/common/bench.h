/*
 * The state and helpers that all benchmarks share. Every function here is collective unless it says
 * otherwise.
 */
#ifndef FERRY_BENCH_COMMON_BENCH_H
#define FERRY_BENCH_COMMON_BENCH_H

#include <stdio.h>

#include <ferry/observe.h>

#include "bench/options/flags.h"
#include "harness/launch.h"

/* Far more than the caches of a GPU or a CPU hold. */
#define BEYOND_CACHES ((uint64_t)512 << 20)

struct bench {
    struct flags flags;
    ferry_options options;
    ferry_comm *comm;
    int rank, size;
    ferry_rank_info self;
    bool on_gpu; /* kernels post */
    char transport[32];
    char hardware[128];
    FILE *report; /* on rank 0, for json */
    bool report_begun;
};

static inline size_t workers_of(struct shape shape)
{
    return (size_t)shape.blocks * shape.threads;
}

/* Not collective: these end this rank, and the others see it go. */
__attribute__((noreturn, format(printf, 2, 3))) void bench_fail(const struct bench *bench, const char *format,
                                                                ...);
void bench_must(const struct bench *bench, int status, const char *doing);

/* Not collective. `statuses` are what the workers left, and `channels` may know the reason. */
void bench_check_workers(const struct bench *bench, const int *statuses, size_t count,
                         ferry_channel *const *channels, size_t channel_count);

/* Not collective. Opens a channel, and records its transport in `bench`. */
ferry_channel *bench_open(struct bench *bench, int peer, uint32_t tag);

/* Not collective. A table for the producers to read. */
ferry_port_table bench_port_table(const struct bench *bench, ferry_channel *const *channels, size_t count);

/* Not collective. Host memory that the producers reach, and memory for the transport to move. */
void *bench_alloc_results(const struct bench *bench, size_t bytes);
void *bench_alloc_data(const struct bench *bench, size_t bytes);
bool bench_data_is_on_gpu(const struct bench *bench);

/* Not collective. */
ferry_counters bench_counters(const struct bench *bench);
ferry_counters bench_counters_since(const struct bench *bench, ferry_counters before);

/* The largest of all ranks' values. */
uint64_t bench_largest(const struct bench *bench, uint64_t mine);

/* A run of `iters` for each thread, which returns this rank's nanoseconds. */
typedef uint64_t bench_run_fn(void *context, uint64_t iters);

/*
 * Warms up, and returns --iters or else a count that fills `target_ns`. Going by the clock keeps a run short
 * where ranks take turns on a GPU or a core.
 */
uint64_t bench_calibrate(const struct bench *bench, bench_run_fn *run, void *context, uint64_t target_ns);

/* Not collective: the same for a run that no other rank takes part in. */
uint64_t bench_calibrate_alone(const struct bench *bench, bench_run_fn *run, void *context,
                               uint64_t target_ns);

/*
 * Not collective. The first allocates samples in the producers' memory. The second frees those, and returns a
 * malloc'd copy.
 */
uint64_t *bench_samples_create(const struct bench *bench, size_t count);
uint64_t *bench_samples_collect(const struct bench *bench, uint64_t *samples, size_t count);

/* Not collective. Sorts the samples. */
double bench_percentile_us(uint64_t *samples_ns, size_t count, unsigned percent);

void bench_signal(struct bench *bench);
void bench_fifo(struct bench *bench);
void bench_latency(struct bench *bench);
void bench_put(struct bench *bench);
void bench_bandwidth(struct bench *bench);
void bench_allreduce(struct bench *bench);
void bench_decode(struct bench *bench);
void bench_moe(struct bench *bench);
void bench_idle(struct bench *bench);
void bench_bare(struct bench *bench);
void bench_regions(struct bench *bench);
void bench_startup(struct bench *bench);

#endif
