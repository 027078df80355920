/* Error handling, channels, allocation, calibration and percentiles for all benchmarks. */
#include "bench/common/bench.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/common/progress.h"

enum { MAX_ITERS = 50000000 };

void bench_fail(const struct bench *bench, const char *format, ...)
{
    char text[800];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    progress_erase();
    fflush(stdout);
    if (bench->comm)
        fprintf(stderr, "ferry-bench: rank %d: %s\n", bench->rank, text);
    else
        fprintf(stderr, "ferry-bench: %s\n", text);
    _exit(EXIT_FAILED);
}

void bench_must(const struct bench *bench, int status, const char *doing)
{
    if (status != FERRY_OK)
        bench_fail(bench, "%s: %s", doing, ferry_last_error());
}

void bench_check_workers(const struct bench *bench, const int *statuses, size_t count,
                         ferry_channel *const *channels, size_t channel_count)
{
    for (size_t id = 0; id < count; id++) {
        if (statuses[id] == FERRY_OK)
            continue;
        for (size_t i = 0; i < channel_count; i++)
            bench_must(bench, ferry_channel_status(channels[i]), "a channel failed");
        bench_fail(bench, "thread %zu got %s", id, ferry_status_name(statuses[id]));
    }
}

ferry_channel *bench_open(struct bench *bench, int peer, uint32_t tag)
{
    const enum ferry_side side = bench->on_gpu ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
    const ferry_channel_options options = {.tag = tag, .poster = side, .waiter = side};
    ferry_channel *channel = NULL;
    bench_must(bench, ferry_channel_open(bench->comm, peer, &options, &channel), "opening a channel");
    snprintf(bench->transport, sizeof(bench->transport), "%s", ferry_channel_transport(channel));
    return channel;
}

ferry_port_table bench_port_table(const struct bench *bench, ferry_channel *const *channels, size_t count)
{
    const enum ferry_side side = bench->on_gpu ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
    ferry_port_table table;
    bench_must(bench, ferry_port_table_create(bench->comm, channels, count, side, &table),
               "making a port table");
    return table;
}

static void *allocate(const struct bench *bench, enum ferry_memory_kind kind, size_t bytes)
{
    void *memory = NULL;
    bench_must(bench, ferry_alloc(bench->comm, kind, bytes > 0 ? bytes : 1, &memory), "allocating");
    return memory;
}

void *bench_alloc_results(const struct bench *bench, size_t bytes)
{
    return allocate(bench, FERRY_MEMORY_HOST, bytes);
}

bool bench_data_is_on_gpu(const struct bench *bench)
{
    return bench->on_gpu && strcmp(bench->transport, "shm") != 0;
}

void *bench_alloc_data(const struct bench *bench, size_t bytes)
{
    return allocate(bench, bench_data_is_on_gpu(bench) ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST, bytes);
}

ferry_counters bench_counters(const struct bench *bench)
{
    ferry_counters counters;
    bench_must(bench, ferry_counters_query(bench->comm, &counters), "reading the counters");
    return counters;
}

ferry_counters bench_counters_since(const struct bench *bench, ferry_counters before)
{
    const ferry_counters now = bench_counters(bench);
    return (ferry_counters){.triggers = now.triggers - before.triggers,
                            .transport_ops = now.transport_ops - before.transport_ops};
}

uint64_t bench_largest(const struct bench *bench, uint64_t mine)
{
    uint64_t *all = harness_alloc((size_t)bench->size, sizeof(*all));
    bench_must(bench, ferry_allgather(bench->comm, &mine, all, sizeof(mine)), "comparing ranks");
    for (int rank = 0; rank < bench->size; rank++)
        mine = all[rank] > mine ? all[rank] : mine;
    free(all);
    return mine;
}

static uint64_t calibrate(const struct bench *bench, bench_run_fn *run, void *context, uint64_t target_ns,
                          bool alone)
{
    run(context, 1);
    if (bench->flags.iters > 0)
        return bench->flags.iters;
    for (uint64_t iters = 1;; iters *= 8) {
        const uint64_t own_ns = run(context, iters);
        const uint64_t took_ns = alone ? own_ns : bench_largest(bench, own_ns);
        if (took_ns < target_ns / 10 && iters < MAX_ITERS / 10)
            continue;
        const uint64_t fitting = iters * target_ns / (took_ns + 1) + 1;
        return fitting < MAX_ITERS ? fitting : MAX_ITERS;
    }
}

uint64_t bench_calibrate(const struct bench *bench, bench_run_fn *run, void *context, uint64_t target_ns)
{
    return calibrate(bench, run, context, target_ns, false);
}

uint64_t bench_calibrate_alone(const struct bench *bench, bench_run_fn *run, void *context,
                               uint64_t target_ns)
{
    return calibrate(bench, run, context, target_ns, true);
}

uint64_t *bench_samples_create(const struct bench *bench, size_t count)
{
    return allocate(bench, bench->on_gpu ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST, count * sizeof(uint64_t));
}

uint64_t *bench_samples_collect(const struct bench *bench, uint64_t *samples, size_t count)
{
    uint64_t *copy = harness_alloc(count, sizeof(*copy));
    harness_copy(bench->on_gpu, copy, samples, count * sizeof(*copy));
    ferry_free(samples);
    return copy;
}

static int compare(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

double bench_percentile_us(uint64_t *samples_ns, size_t count, unsigned percent)
{
    qsort(samples_ns, count, sizeof(*samples_ns), compare);
    const size_t place = (count * percent + 99) / 100 - 1;
    return (double)samples_ns[place] / 1e3;
}
