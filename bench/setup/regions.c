/*
 * ferry-bench regions: the time and memory that each of many regions takes, which should not depend on their
 * number.
 */
#include <inttypes.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/common/buffers.h"
#include "bench/common/progress.h"
#include "bench/common/report.h"
#include "bench/common/verifiers.h"
#include "bench/setup/region_kernels.h"

enum { BUFFER_BYTES = 4096, GRANULE_MIB = 2 };

struct neighbours {
    struct bench *bench;
    int kind;
    int previous_rank;
    ferry_channel
        *channels[2]; /* to the next rank and to the previous; one channel if they are the same rank */
    struct verifiers verifiers;
    int *status;
};

struct batch {
    uint64_t count;
    uint64_t **buffers; /* this and `refs` are where kernels read them */
    ferry_ref *refs;
    ferry_region **regions;
};

/* For each region. */
struct costs {
    double share_us, release_us, host_bytes;
};

static double resident_bytes(const struct bench *bench)
{
    char line[128];
    FILE *file = fopen("/proc/self/statm", "re");
    const char *second = file && fgets(line, sizeof(line), file) ? strchr(line, ' ') : NULL;
    if (!second)
        bench_fail(bench, "cannot read /proc/self/statm");
    fclose(file);
    return strtod(second, NULL) * (double)sysconf(_SC_PAGESIZE);
}

static bool takes_granules(const struct bench *bench, int kind)
{
    return buffer_is_on_gpu(bench, kind) && (kind == MEMORY_FERRY || kind == MEMORY_VMM ||
                                             kind == MEMORY_SEGMENTS || kind == MEMORY_FABRIC_SEGMENTS);
}

/* Between two barriers, so that no rank on this GPU is allocating or freeing meanwhile. */
static void check_room(const struct neighbours *neighbours, uint64_t count)
{
    const struct bench *bench = neighbours->bench;
    bench_must(bench, ferry_barrier(bench->comm), "looking for room");
    if (bench->self.gpu >= 0 && takes_granules(bench, neighbours->kind)) {
        const uint64_t needed_mib = count * GRANULE_MIB * (uint64_t)bench->self.gpu_ranks;
        const uint64_t free_mib = harness_gpu_free_bytes() >> 20;
        if (needed_mib > free_mib)
            bench_fail(bench,
                       "the GPU lacks room for %" PRIu64
                       " regions of %s memory: each takes %d MiB, so its ranks "
                       "need %" PRIu64 " MiB, and %" PRIu64 " are free; lower --regions",
                       count, memory_name(neighbours->kind), GRANULE_MIB, needed_mib, free_mib);
    }
    bench_must(bench, ferry_barrier(bench->comm), "looking for room");
}

static struct batch batch_create(const struct neighbours *neighbours, uint64_t count)
{
    const struct bench *bench = neighbours->bench;
    const struct batch batch = {count, bench_alloc_results(bench, count * sizeof(uint64_t *)),
                                bench_alloc_results(bench, count * sizeof(ferry_ref)),
                                harness_alloc(count, sizeof(ferry_region *))};
    for (uint64_t i = 0; i < count; i++)
        batch.buffers[i] = buffer_alloc(bench, neighbours->kind, BUFFER_BYTES);
    return batch;
}

static void batch_destroy(const struct neighbours *neighbours, const struct batch *batch)
{
    for (uint64_t i = 0; i < batch->count; i++)
        buffer_free(neighbours->kind, batch->buffers[i], BUFFER_BYTES);
    ferry_free(batch->buffers);
    ferry_free(batch->refs);
    free(batch->regions);
}

/* Differs by sender and by batch, and leaves the low bits to the region's index. */
static uint64_t first_stamp(const struct batch *batch, int sender)
{
    return (uint64_t)(sender + 1) << 48 | batch->count << 24;
}

static void run_verifiers(const struct neighbours *neighbours, const struct batch *batch, bool clears)
{
    const struct stamp_verifier_arguments in = {clears, batch->buffers, batch->count,
                                                first_stamp(batch, neighbours->previous_rank),
                                                neighbours->verifiers.wrong};
    launch_run(&stamp_verifier_kernel, neighbours->verifiers.shape, &in);
    verifiers_require_correct(neighbours->bench, &neighbours->verifiers, "inline puts", sizeof(uint64_t));
}

static double us_for_each(const struct batch *batch, uint64_t start)
{
    return (double)(ferry_now_ns() - start) / 1e3 / (double)batch->count;
}

static void share(const struct bench *bench, const struct batch *batch, struct costs *costs)
{
    /* Heap that an earlier batch left resident would hide this one's growth. */
    malloc_trim(0);
    const double before = resident_bytes(bench);
    bench_must(bench, ferry_barrier(bench->comm), "starting to share");
    const uint64_t start = ferry_now_ns();
    for (uint64_t i = 0; i < batch->count; i++)
        bench_must(bench,
                   ferry_region_share(bench->comm, batch->buffers[i], BUFFER_BYTES, &batch->regions[i]),
                   "sharing memory");
    costs->share_us = us_for_each(batch, start);
    costs->host_bytes = (resident_bytes(bench) - before) / (double)batch->count;
}

static void stamp(const struct neighbours *neighbours, const struct batch *batch)
{
    const struct bench *bench = neighbours->bench;
    const struct stamp_regions_arguments in = {.next = ferry_channel_port(neighbours->channels[0]),
                                               .previous = ferry_channel_port(neighbours->channels[1]),
                                               .refs = batch->refs,
                                               .count = batch->count,
                                               .first_stamp = first_stamp(batch, bench->rank),
                                               .status = neighbours->status};
    for (uint64_t i = 0; i < batch->count; i++)
        batch->refs[i] = ferry_region_ref(batch->regions[i]);
    launch_run(&stamp_regions_kernel, (struct shape){bench->on_gpu, 1, 1}, &in);
    bench_check_workers(bench, neighbours->status, 1, neighbours->channels, 2);
}

static void release(const struct bench *bench, const struct batch *batch, struct costs *costs)
{
    bench_must(bench, ferry_barrier(bench->comm), "starting to release");
    const uint64_t start = ferry_now_ns();
    for (uint64_t i = 0; i < batch->count; i++)
        bench_must(bench, ferry_region_release(batch->regions[i]), "releasing memory");
    costs->release_us = us_for_each(batch, start);
    /* CUDA wants memory freed only after its importers have unmapped it. */
    bench_must(bench, ferry_barrier(bench->comm), "ending the releases");
}

static struct costs run(const struct neighbours *neighbours, uint64_t count)
{
    struct costs costs;
    check_room(neighbours, count);
    const struct batch batch = batch_create(neighbours, count);
    run_verifiers(neighbours, &batch, true);
    share(neighbours->bench, &batch, &costs);
    stamp(neighbours, &batch);
    run_verifiers(neighbours, &batch, false);
    release(neighbours->bench, &batch, &costs);
    batch_destroy(neighbours, &batch);
    return costs;
}

static void measure(const struct neighbours *neighbours, uint64_t count)
{
    const struct costs costs = run(neighbours, count);
    struct record record = {.config = ""};
    record_config(&record, "\"regions\":%" PRIu64 ",\"memory\":\"%s\",\"bytes\":%d", count,
                  memory_name(neighbours->kind), BUFFER_BYTES);
    record_metrics(&record, "\"share_us\":%.3f,\"release_us\":%.3f,\"host_bytes\":%.1f", costs.share_us,
                   costs.release_us, costs.host_bytes);
    report_row(neighbours->bench, "%10" PRIu64 " %12.2f %14.2f %12.0f", count, costs.share_us,
               costs.release_us, costs.host_bytes);
    report_write(neighbours->bench, "regions", "regions", &record);
}

static struct neighbours neighbours_open(struct bench *bench)
{
    const int by_default = bench->self.gpu >= 0 ? MEMORY_PLAIN : MEMORY_PAGEABLE;
    const int next_rank = (bench->rank + 1) % bench->size;
    struct neighbours neighbours = {.bench = bench,
                                    .kind = bench->flags.has_memory ? bench->flags.memory : by_default,
                                    .previous_rank = (bench->rank + bench->size - 1) % bench->size,
                                    .status = bench_alloc_results(bench, sizeof(int))};
    neighbours.channels[0] = bench_open(bench, next_rank, 0);
    neighbours.channels[1] = neighbours.previous_rank == next_rank
                                 ? neighbours.channels[0]
                                 : bench_open(bench, neighbours.previous_rank, 0);
    neighbours.verifiers = verifiers_create(bench, buffer_is_on_gpu(bench, neighbours.kind), 1);
    return neighbours;
}

static void neighbours_close(struct neighbours *neighbours)
{
    if (neighbours->channels[1] != neighbours->channels[0])
        bench_must(neighbours->bench, ferry_channel_close(neighbours->channels[1]), "closing a channel");
    bench_must(neighbours->bench, ferry_channel_close(neighbours->channels[0]), "closing a channel");
    verifiers_destroy(&neighbours->verifiers);
    ferry_free(neighbours->status);
}

void bench_regions(struct bench *bench)
{
    struct neighbours neighbours = neighbours_open(bench);
    char title[120];
    /* What is set up once, such as staging memory, is no region's cost. */
    run(&neighbours, 1);
    snprintf(title, sizeof(title), "regions: the cost of each, with %d bytes of %s memory", BUFFER_BYTES,
             memory_name(neighbours.kind));
    report_title(bench, title, "   regions   share (us)   release (us)   host bytes");
    progress_expect(bench, bench->flags.region_count);
    for (unsigned i = 0; i < bench->flags.region_count; i++) {
        progress_advance();
        measure(&neighbours, bench->flags.regions[i]);
    }
    neighbours_close(&neighbours);
}
