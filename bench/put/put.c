/*
 * ferry-bench put: copies between ranks 0 and 1, or within a rank that runs alone, which many threads post
 * and flush.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "bench/common/buffers.h"
#include "bench/common/path.h"
#include "bench/common/progress.h"
#include "bench/common/verifiers.h"
#include "bench/put/put_kernels.h"

#define TARGET_NS 200000000

#define SMALL_FOOTPRINT ((uint64_t)8 << 20)
enum { MAX_SLOTS = 65536, MIN_HOST_SLOTS = 8, MAX_BLOCKS = 8 };

static const char *const way_names[] = {[FERRY_WAY_NONE] = "none",
                                        [FERRY_WAY_ADDRESS] = "address",
                                        [FERRY_WAY_SHARED_MEMORY] = "shared_memory",
                                        [FERRY_WAY_LEGACY_IPC] = "legacy_ipc",
                                        [FERRY_WAY_DESCRIPTOR] = "descriptor",
                                        [FERRY_WAY_FABRIC] = "fabric",
                                        [FERRY_WAY_POOL] = "pool",
                                        [FERRY_WAY_STAGED] = "staged",
                                        [FERRY_WAY_NETWORK] = "network"};

struct traffic {
    struct bench *bench;
    ferry_channel *channel; /* on the rank that posts */
    bool is_source, is_destination;
    ferry_region *region;
    int kind; /* of this rank's memory */
    uint64_t bytes;
    bool touches_gpu; /* with any rank's memory */
    const char *way;  /* of the peer's memory, on the rank that posts */
    struct shape shape;
    struct verifiers verifiers;
    struct post_copies_arguments arguments;
    struct slot_verifier_arguments verification;
    ferry_counters counters; /* of the last run */
};

static void run_verifiers(struct traffic *traffic, enum slot_step step)
{
    traffic->verification.step = step;
    traffic->verification.plan = traffic->arguments.plan;
    launch_run(&slot_verifier_kernel, traffic->verifiers.shape, &traffic->verification);
}

static void verify(struct traffic *traffic)
{
    run_verifiers(traffic, SLOTS_CHECK);
    verifiers_require_correct(traffic->bench, &traffic->verifiers, "copies", traffic->arguments.plan.bytes);
}

static uint64_t post(struct traffic *traffic)
{
    const struct bench *bench = traffic->bench;
    const struct kernel *kernel = bench->flags.crew != CREW_THREAD       ? &post_by_crews_kernel
                                  : traffic->shape.threads > PUT_THREADS ? &post_widely_kernel
                                                                         : &post_copies_kernel;
    const ferry_counters before = bench_counters(bench);
    const uint64_t took_ns = launch_run(kernel, traffic->shape, &traffic->arguments);
    bench_check_workers(bench, traffic->arguments.statuses, workers_of(traffic->shape), &traffic->channel, 1);
    traffic->counters = bench_counters_since(bench, before);
    return took_ns;
}

static uint64_t run(void *context, uint64_t iters)
{
    struct traffic *traffic = context;
    const struct bench *bench = traffic->bench;
    traffic->arguments.iters = iters;
    traffic->verification.copies = iters * workers_of(traffic->shape);
    traffic->verification.run++;
    if (traffic->is_source)
        run_verifiers(traffic, SLOTS_FILL);
    if (traffic->is_destination)
        run_verifiers(traffic, SLOTS_CLEAR);
    bench_must(bench, ferry_barrier(bench->comm), "starting a run");
    const uint64_t took_ns = traffic->channel ? post(traffic) : 0;
    bench_must(bench, ferry_barrier(bench->comm), "ending a run");
    if (traffic->is_destination)
        verify(traffic);
    return took_ns;
}

/* The slots fit in this, unless one is larger. Between hosts it grows with them, to keep sweeps quick. */
static uint64_t footprint_for(const struct traffic *traffic, uint64_t bytes)
{
    const uint64_t fitting = MIN_HOST_SLOTS * bytes;
    if (traffic->touches_gpu || fitting > BEYOND_CACHES)
        return BEYOND_CACHES;
    return fitting > SMALL_FOOTPRINT ? fitting : SMALL_FOOTPRINT;
}

static void plan_for(struct traffic *traffic, uint64_t bytes)
{
    struct copy_plan *plan = &traffic->arguments.plan;
    plan->bytes = bytes;
    plan->slots = 1;
    while (2 * plan->slots * bytes <= footprint_for(traffic, bytes) && plan->slots < MAX_SLOTS)
        plan->slots *= 2;
    plan->blocks = 1;
    while (plan->op == PUT_OP_STRIDED && plan->blocks < MAX_BLOCKS && bytes % (2 * plan->blocks) == 0)
        plan->blocks *= 2;
}

static void measure(struct traffic *traffic, uint64_t bytes)
{
    struct bench *bench = traffic->bench;
    struct record record = {.config = ""};
    plan_for(traffic, bytes);
    const uint64_t iters = bench_calibrate(bench, run, traffic, TARGET_NS);
    const struct path_counts before = path_count(bench, &traffic->channel, 1);
    const uint64_t took_ns = run(traffic, iters);
    const struct path_counts path = path_since(path_count(bench, &traffic->channel, 1), before);
    if (traffic->channel) {
        const uint64_t copies = traffic->verification.copies;
        const double rate = (double)copies * 1e9 / (double)took_ns;
        record_config(&record, "\"bytes\":%" PRIu64 ",\"op\":\"%s\",\"threads\":%u,\"crew\":\"%s\"", bytes,
                      put_op_names[bench->flags.op], traffic->shape.threads, crew_names[bench->flags.crew]);
        record_config(&record, "\"memory\":\"%s\",\"peer_memory\":\"%s\",\"way\":\"%s\"",
                      memory_name(bench->flags.memory), memory_name(bench->flags.peer_memory), traffic->way);
        record_metrics(&record, "\"ops_per_sec\":%.1f,\"gb_per_sec\":%.6f", rate, rate * (double)bytes / 1e9);
        record_metrics(&record, "\"ops\":%" PRIu64 ",\"transport_ops\":%" PRIu64, copies,
                       traffic->counters.transport_ops);
        path_record(&record, path);
        report_row(bench, "%10" PRIu64 " %8u %10.3f %10.2f %12" PRIu64 " %14" PRIu64 "  %s", bytes,
                   traffic->shape.threads, rate / 1e6, rate * (double)bytes / 1e9, copies,
                   traffic->counters.transport_ops, path_text(path).text);
    }
    report_write(bench, "put", "put", traffic->channel ? &record : NULL);
}

/* Returns where the source, which comes first, ends. A strided destination has gaps as wide as blocks. */
static uint64_t share_memory(struct traffic *traffic, int peer)
{
    const struct bench *bench = traffic->bench;
    const struct flags *flags = &bench->flags;
    traffic->kind = bench->rank == 0      ? flags->memory
                    : bench->rank == peer ? flags->peer_memory
                                          : MEMORY_FERRY;
    const bool on_gpu = buffer_is_on_gpu(bench, traffic->kind);
    traffic->touches_gpu = bench_largest(bench, on_gpu && bench->rank <= peer) > 0;
    traffic->verifiers = verifiers_create(bench, on_gpu, verifiers_cpu_threads());

    const uint64_t footprint = footprint_for(traffic, flags->max_bytes);
    const uint64_t most = MAX_SLOTS * flags->max_bytes < footprint ? MAX_SLOTS * flags->max_bytes : footprint;
    const uint64_t half = ((most > flags->max_bytes ? most : flags->max_bytes) + 255) / 256 * 256;
    traffic->bytes = bench->rank <= peer ? half * (flags->op == PUT_OP_STRIDED ? 3 : 2) : 0;
    traffic->verification.base = buffer_alloc(bench, traffic->kind, traffic->bytes);
    traffic->verification.wrong = traffic->verifiers.wrong;
    bench_must(bench,
               ferry_region_share(bench->comm, traffic->verification.base, traffic->bytes, &traffic->region),
               "sharing memory");
    return half;
}

static const char *way_to_peer(const struct traffic *traffic)
{
    ferry_region_info peers = {.way = FERRY_WAY_NONE};
    if (traffic->channel)
        bench_must(traffic->bench, ferry_region_query(traffic->region, traffic->channel, NULL, &peers),
                   "asking about the peer's memory");
    return peers.way < sizeof(way_names) / sizeof(way_names[0]) ? way_names[peers.way] : "unknown";
}

static void set_up(struct traffic *traffic)
{
    struct bench *bench = traffic->bench;
    const struct flags *flags = &bench->flags;
    const int peer = bench->size > 1;
    const bool gets = flags->op == PUT_OP_GET;
    if (flags->has_peer_memory && bench->size == 1)
        usage_error("--peer-memory needs a second rank; a rank alone has just --memory");
    traffic->channel = bench->rank == 0 ? bench_open(bench, peer, 0) : NULL;
    traffic->is_source = bench->rank == (gets ? peer : 0);
    traffic->is_destination = bench->rank == (gets ? 0 : peer);
    const uint64_t half = share_memory(traffic, peer);
    traffic->way = way_to_peer(traffic);
    traffic->arguments =
        (struct post_copies_arguments){.port = ferry_channel_port(traffic->channel),
                                       .data = ferry_region_ref(traffic->region),
                                       .base = traffic->verification.base,
                                       .crew = flags->crew,
                                       .plan = {.op = flags->op, .dst_offset = half},
                                       .statuses = bench_alloc_results(bench, MAX_THREADS * sizeof(int))};
}

static void tear_down(struct traffic *traffic)
{
    const struct bench *bench = traffic->bench;
    bench_must(bench, ferry_channel_close(traffic->channel), "closing a channel");
    bench_must(bench, ferry_region_release(traffic->region), "releasing memory");
    /* CUDA wants memory freed only after its importers have unmapped it. */
    bench_must(bench, ferry_barrier(bench->comm), "ending the releases");
    buffer_free(traffic->kind, traffic->verification.base, traffic->bytes);
    verifiers_destroy(&traffic->verifiers);
    ferry_free(traffic->arguments.statuses);
}

void bench_put(struct bench *bench)
{
    const struct flags *flags = &bench->flags;
    struct traffic traffic = {.bench = bench};
    char title[160];
    set_up(&traffic);
    snprintf(title, sizeof(title),
             "put: --op %s, --crew %s, flushed; %s memory here, %s memory at the peer, way: %s",
             put_op_names[flags->op], crew_names[flags->crew], memory_name(flags->memory),
             memory_name(flags->peer_memory), traffic.way);
    report_title(bench, title, "     bytes  threads    M ops/s       GB/s          ops  transport ops  path");
    /* With no --parallel there is one count, which suits the producer. */
    const unsigned counts = flags->parallel_count > 0 ? flags->parallel_count : 1;
    progress_expect(bench, counts * (uint64_t)flags->size_count);
    for (unsigned i = 0; i < counts; i++) {
        const uint64_t threads = flags->parallel_count > 0 ? flags->parallel[i]
                                 : bench->on_gpu           ? PUT_THREADS
                                                           : 1;
        traffic.shape = (struct shape){bench->on_gpu, 1, (unsigned)threads};
        for (unsigned size = 0; size < flags->size_count; size++) {
            progress_advance();
            measure(&traffic, flags->sizes[size]);
        }
    }
    tear_down(&traffic);
}
