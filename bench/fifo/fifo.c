/*
 * ferry-bench fifo: the FIFO alone, with a consumer that only checks the triggers, and the bare round trip
 * for comparison.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "base/settings.h"
#include "bench/common/host_thread.h"
#include "bench/common/progress.h"
#include "bench/common/report.h"
#include "bench/common/round_trips.h"
#include "bench/fifo/fifo_kernels.h"
#include "proxy/ring.h"

#define TARGET_NS 200000000

enum { BATCH = 256 };

static double floor_round_trip_us(const struct bench *bench)
{
    struct round_trips trips;
    round_trips_open(bench, &trips);
    round_trips_run(&trips, bench_calibrate(bench, round_trips_run, &trips, TARGET_NS));
    round_trips_close(&trips);
    return trips.p50_us;
}

struct consumer {
    struct bench *bench;
    struct host_thread host;
    struct ferry_ring ring;
    struct shape shape;
    size_t workers;
    uint64_t *next; /* the number expected from each worker */
    uint64_t checked, wrong;
};

static unsigned consume_batch(struct consumer *consumer)
{
    unsigned taken = 0;
    for (; taken < BATCH && ferry_ring_peek(&consumer->ring); taken++) {
        const uint64_t *word = consumer->ring.trigger[0].word;
        const bool right = word[1] < consumer->workers && word[2] == consumer->next[word[1]]++ &&
                           word[3] == (word[1] ^ word[2]);
        consumer->checked += right;
        consumer->wrong += !right;
        ferry_ring_pop(&consumer->ring);
    }
    if (taken > 0)
        ferry_ring_free_slots(&consumer->ring);
    return taken;
}

static void *consume(void *argument)
{
    struct consumer *consumer = argument;
    for (uint64_t polls = 0;; polls++) {
        const bool last_poll = atomic_load(&consumer->host.stops);
        if (consume_batch(consumer) > 0)
            polls = 0;
        else if (last_poll)
            return NULL;
        else
            host_thread_relax(polls);
    }
}

static uint64_t run_ring(void *context, uint64_t iters)
{
    struct consumer *consumer = context;
    const struct bench *bench = consumer->bench;
    const struct fill_ring_arguments in = {consumer->ring.fifo, iters,
                                           bench_alloc_results(bench, consumer->workers * sizeof(int))};
    struct launch *launch = launch_create(&fill_ring_kernel, consumer->shape, &in);
    consumer->next = harness_alloc(consumer->workers, sizeof(*consumer->next));
    consumer->checked = 0;
    host_thread_start(bench, &consumer->host, consume, consumer);
    const uint64_t start = ferry_now_ns();
    launch_start(launch);
    launch_finish(launch);
    host_thread_stop(&consumer->host);
    const uint64_t took_ns = ferry_now_ns() - start;
    bench_check_workers(bench, in.statuses, consumer->workers, NULL, 0);
    if (consumer->wrong > 0 || consumer->checked != consumer->workers * iters)
        bench_fail(bench, "%" PRIu64 " of %" PRIu64 " triggers arrived in order, and %" PRIu64 " wrong ones",
                   consumer->checked, consumer->workers * iters, consumer->wrong);
    free(consumer->next);
    ferry_free(in.statuses);
    return took_ns;
}

static void create_ring(const struct bench *bench, struct ferry_ring *ring)
{
    struct ferry_ring_config config = {.slots = (uint64_t)bench->options.fifo_size,
                                       .timeout_ns = ferry_options_timeout_ns(&bench->options),
                                       .gpu = bench->on_gpu ? bench->self.gpu : FERRY_NONE,
                                       .numa_node = bench->self.numa_node};
    if (bench->on_gpu)
        bench_must(bench, ferry_stream_create(config.gpu, &config.stream), "making a stream");
    bench_must(bench, ferry_ring_create(&config, ring), "making a ring");
    if (bench->on_gpu)
        ferry_stream_destroy(config.gpu, config.stream);
}

void bench_fifo(struct bench *bench)
{
    const struct flags *flags = &bench->flags;
    struct consumer consumer = {.bench = bench};
    snprintf(bench->transport, sizeof(bench->transport), "none");
    report_title(bench, "fifo: the ring alone",
                 " blocks  threads   M triggers/s checked   bare round trip (us)");
    const double floor_us = floor_round_trip_us(bench);
    create_ring(bench, &consumer.ring);
    progress_expect(bench, flags->parallel_count);
    for (unsigned i = 0; i < flags->parallel_count; i++) {
        struct record record = {.config = ""};
        progress_advance();
        consumer.shape = (struct shape){bench->on_gpu, (unsigned)flags->blocks, (unsigned)flags->parallel[i]};
        consumer.workers = flags->blocks * flags->parallel[i];
        const uint64_t took_ns = run_ring(&consumer, bench_calibrate(bench, run_ring, &consumer, TARGET_NS));
        const double rate = (double)consumer.checked * 1e9 / (double)took_ns;
        record_config(&record, "\"blocks\":%u,\"threads\":%u", consumer.shape.blocks, consumer.shape.threads);
        record_metrics(&record, "\"triggers_per_sec\":%.1f,\"floor_round_trip_us\":%.3f", rate, floor_us);
        report_row(bench, "%7u %8u %22.3f %22.2f", consumer.shape.blocks, consumer.shape.threads, rate / 1e6,
                   floor_us);
        report_write(bench, "fifo", "fifo", &record);
    }
    ferry_ring_destroy(&consumer.ring);
}
