/*
 * ferry-bench signal: the rate of signals. Ranks form equal groups, and the first rank of each signals the
 * first of every other.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "bench/common/path.h"
#include "bench/common/progress.h"
#include "bench/signal/signal_kernels.h"

#define TARGET_NS 300000000
#define MAX_PAYLOAD_BYTES ((uint64_t)64 << 20) /* from one peer; threads share slots beyond that */

/* One group count. The region holds the source, and then what arrives from each group. */
struct layout {
    struct bench *bench;
    int groups, group_size;
    bool takes_part;
    ferry_channel **channels;
    size_t channel_count;
    ferry_region *region;
    unsigned char *data;
    uint64_t part_bytes;
    unsigned runs;
    struct shape shape;
    struct signal_peers_arguments arguments;
};

struct result {
    uint64_t signals, duration_ns;
    ferry_counters counters;
    struct path_counts path;
};

static bool is_peer(const struct layout *layout, int group)
{
    return layout->takes_part && (layout->groups == 1 || group * layout->group_size != layout->bench->rank);
}

static unsigned char payload_byte(const struct layout *layout, int group, uint64_t offset)
{
    return (unsigned char)((offset + 7 * (uint64_t)group + layout->runs) % 251 + 1);
}

static uint64_t bytes_in_use(const struct layout *layout)
{
    const uint64_t bytes = (uint64_t)layout->shape.blocks * layout->shape.threads * layout->arguments.payload;
    return !layout->takes_part ? 0 : bytes < layout->part_bytes ? bytes : layout->part_bytes;
}

/* New bytes for every run, so that an earlier run's cannot pass for them. */
static void write_payload(struct layout *layout)
{
    const uint64_t bytes = bytes_in_use(layout);
    unsigned char *source = harness_alloc(bytes, 1);
    layout->runs++;
    for (uint64_t i = 0; i < bytes; i++)
        source[i] = payload_byte(layout, layout->bench->rank / layout->group_size, i);
    if (bytes > 0)
        harness_copy(layout->bench->on_gpu, layout->data, source, bytes);
    free(source);
}

static void verify_payload(const struct layout *layout)
{
    const uint64_t bytes = bytes_in_use(layout);
    unsigned char *received = harness_alloc(bytes, 1);
    for (int group = 0; group < layout->groups && bytes > 0; group++) {
        if (!is_peer(layout, group))
            continue;
        harness_copy(layout->bench->on_gpu, received,
                     layout->data + (uint64_t)(1 + group) * layout->part_bytes, bytes);
        for (uint64_t i = 0; i < bytes; i++)
            if (received[i] != payload_byte(layout, group, i))
                bench_fail(layout->bench, "byte %" PRIu64 " from rank %d is wrong", i,
                           group * layout->group_size);
    }
    free(received);
}

static struct result measure(struct layout *layout, uint64_t iters)
{
    const struct bench *bench = layout->bench;
    const size_t workers = (size_t)layout->shape.blocks * layout->shape.threads;
    const ferry_counters before = bench_counters(bench);
    struct result result = {.signals = 0};
    layout->arguments.iters = iters;
    write_payload(layout);
    struct launch *launch =
        layout->takes_part ? launch_create(&signal_peers_kernel, layout->shape, &layout->arguments) : NULL;
    bench_must(bench, ferry_barrier(bench->comm), "starting a run");
    if (launch) {
        launch_start(launch);
        result.duration_ns = launch_finish(launch);
        bench_check_workers(bench, layout->arguments.statuses, workers, layout->channels,
                            layout->channel_count);
        for (size_t id = 0; id < workers; id++)
            result.signals += layout->arguments.seen[id];
    }
    bench_must(bench, ferry_barrier(bench->comm), "ending a run");
    verify_payload(layout);
    result.counters = bench_counters_since(bench, before);
    return result;
}

static uint64_t time_run(void *layout, uint64_t iters)
{
    return measure(layout, iters).duration_ns;
}

/* The waits prove that nothing was lost. This proves that nothing came twice. */
static void verify_no_extra_signals(const struct layout *layout)
{
    const struct bench *bench = layout->bench;
    const struct find_leftovers_arguments arguments = {layout->arguments.ports, layout->arguments.statuses};
    if (!layout->takes_part)
        return;
    launch_run(&find_leftovers_kernel, (struct shape){bench->on_gpu, 1, 1}, &arguments);
    if (*arguments.status != FERRY_AGAIN)
        bench_fail(bench, "more signals arrived than were sent");
}

static void set_up(struct layout *layout)
{
    struct bench *bench = layout->bench;
    const struct flags *flags = &bench->flags;
    struct signal_peers_arguments *arguments = &layout->arguments;
    uint64_t workers = 0;
    for (unsigned i = 0; i < flags->parallel_count; i++)
        workers = flags->blocks * flags->parallel[i] > workers ? flags->blocks * flags->parallel[i] : workers;

    layout->channels = harness_alloc((size_t)layout->groups * flags->channels, sizeof(ferry_channel *));
    for (int group = 0; group < layout->groups; group++)
        for (uint64_t i = 0; i < flags->channels && is_peer(layout, group); i++)
            layout->channels[layout->channel_count++] = bench_open(bench, group * layout->group_size, 0);

    const uint64_t fitting = flags->payload > 0 ? MAX_PAYLOAD_BYTES / flags->payload : workers;
    const uint64_t slots = fitting < 1 ? 1 : fitting < workers ? fitting : workers;
    layout->part_bytes = slots * flags->payload;
    const size_t data_bytes = layout->takes_part ? (size_t)(1 + layout->groups) * layout->part_bytes : 0;
    layout->data = data_bytes > 0 ? bench_alloc_data(bench, data_bytes) : NULL;
    bench_must(bench, ferry_region_share(bench->comm, layout->data, data_bytes, &layout->region),
               "sharing memory");

    *arguments = (struct signal_peers_arguments){
        .peer_step = layout->group_size,
        .channels = (unsigned)flags->channels,
        .data = ferry_region_ref(layout->region),
        .payload = flags->payload,
        .slots = slots,
        .dst_offset = (uint64_t)(1 + bench->rank / layout->group_size) * layout->part_bytes,
        .seen = bench_alloc_results(bench, workers * sizeof(uint64_t)),
        .statuses = bench_alloc_results(bench, workers * sizeof(int))};
    arguments->ports = bench_port_table(bench, layout->channels, layout->channel_count);
}

static void tear_down(struct layout *layout)
{
    const struct bench *bench = layout->bench;
    bench_must(bench, ferry_barrier(bench->comm), "ending the runs");
    bench_must(bench, ferry_port_table_destroy(bench->comm, layout->arguments.ports), "freeing a port table");
    for (size_t i = 0; i < layout->channel_count; i++)
        bench_must(bench, ferry_channel_close(layout->channels[i]), "closing a channel");
    bench_must(bench, ferry_region_release(layout->region), "releasing memory");
    ferry_free(layout->data);
    ferry_free(layout->arguments.seen);
    ferry_free(layout->arguments.statuses);
    free(layout->channels);
}

static void describe(const struct layout *layout, struct record *record)
{
    const struct bench *bench = layout->bench;
    const struct flags *flags = &bench->flags;
    char text[200];
    record_config(record,
                  "\"num_gpus\":%d,\"num_groups\":%d,\"group_size\":%d,\"participating_in_signaling\":%s",
                  bench->size, layout->groups, layout->group_size, layout->takes_part ? "true" : "false");
    record_config(record, "\"blocks\":%" PRIu64 ",\"channels\":%" PRIu64 ",\"payload\":%" PRIu64,
                  flags->blocks, flags->channels, flags->payload);
    record_config(record, "\"cross_group_signaling_ranks\":[0");
    for (int group = 1; group < layout->groups; group++)
        record_config(record, "%d", group * layout->group_size);
    ferry_append(record->config, sizeof(record->config), "]");

    snprintf(text, sizeof(text),
             "signal: %d group%s of %d, %" PRIu64 " block(s), %" PRIu64 " channel(s) a peer, %" PRIu64
             " B of payload",
             layout->groups, layout->groups > 1 ? "s" : "", layout->group_size, flags->blocks,
             flags->channels, flags->payload);
    report_title(bench, text,
                 "threads   M signals/s seen      signals     triggers  transport ops   time (ms)  path");
}

static void add_result(const struct layout *layout, struct result result, struct record *record)
{
    const unsigned n = layout->shape.threads;
    const double rate =
        result.duration_ns > 0 ? (double)result.signals * 1e9 / (double)result.duration_ns : 0;
    record_metrics(record, "\"p%u_throughput_signals_per_sec\":%.1f,\"p%u_duration_us\":%.1f", n, rate, n,
                   (double)result.duration_ns / 1e3);
    record_metrics(record, "\"p%u_total_signals\":%" PRIu64 ",\"p%u_participating_gpus\":%d", n,
                   result.signals, n, layout->groups);
    record_metrics(record, "\"p%u_triggers\":%" PRIu64 ",\"p%u_transport_ops\":%" PRIu64, n,
                   result.counters.triggers, n, result.counters.transport_ops);
    if (layout->takes_part)
        report_row(layout->bench, "%7u %18.3f %12" PRIu64 " %12" PRIu64 " %14" PRIu64 " %11.1f  %s", n,
                   rate / 1e6, result.signals, result.counters.triggers, result.counters.transport_ops,
                   (double)result.duration_ns / 1e6, path_text(result.path).text);
}

/* A copy within one GPU is a kernel, and would never start beside kernels that fill the GPU and wait. */
static void check_room_for_copies(const struct layout *layout)
{
    const struct bench *bench = layout->bench;
    const int sharers = bench->self.gpu_ranks < layout->groups ? bench->self.gpu_ranks : layout->groups;
    if (!bench->on_gpu || bench->flags.payload == 0 || (sharers == 1 && layout->groups > 1))
        return;
    /* Blocks are spread over all SMs, so only a generous share is sure to leave room on one. */
    const unsigned most =
        harness_gpu_resident_blocks(&signal_peers_kernel, layout->shape.threads) / 2 / (unsigned)sharers;
    if (layout->shape.blocks > most)
        bench_fail(bench,
                   "--blocks %u of %u threads leaves the GPU no room to copy --payload; allowed: 1 to %u",
                   layout->shape.blocks, layout->shape.threads, most);
}

static void run_groups(struct bench *bench, int groups)
{
    const int group_size = bench->size / groups;
    struct layout layout = {.bench = bench,
                            .groups = groups,
                            .group_size = group_size,
                            .takes_part = bench->rank % group_size == 0};
    struct record record = {.config = ""};
    struct path_counts path = {0};
    char name[48];
    set_up(&layout);
    describe(&layout, &record);
    for (unsigned i = 0; i < bench->flags.parallel_count; i++) {
        layout.shape =
            (struct shape){bench->on_gpu, (unsigned)bench->flags.blocks, (unsigned)bench->flags.parallel[i]};
        check_room_for_copies(&layout);
        progress_advance();
        const uint64_t iters = bench_calibrate(bench, time_run, &layout, TARGET_NS);
        const struct path_counts before = path_count(bench, layout.channels, layout.channel_count);
        struct result result = measure(&layout, iters);
        result.path = path_since(path_count(bench, layout.channels, layout.channel_count), before);
        path = path_sum(path, result.path);
        verify_no_extra_signals(&layout);
        add_result(&layout, result, &record);
    }
    path_record(&record, path);
    snprintf(name, sizeof(name), "signal_%d_ranks_%d_groups", bench->size, groups);
    report_write(bench, name, "multi_gpu_signaling", &record);
    tear_down(&layout);
}

void bench_signal(struct bench *bench)
{
    const int wanted = (int)bench->flags.groups;
    if (wanted > 0 && bench->size % wanted != 0)
        usage_error("--groups cannot be %d; allowed: a divisor of the number of ranks, %d", wanted,
                    bench->size);
    if (wanted == 0 && bench->size % 2 != 0 && bench->size > MAX_GROUPS)
        usage_error("%d ranks need --groups; allowed: 1 to %d", bench->size, MAX_GROUPS);
    const int fewest = wanted > 0 ? wanted : bench->size % 2 != 0 ? bench->size : 2;
    unsigned layouts = 1;
    while (wanted == 0 && fewest << layouts <= 8 && bench->size % (fewest << layouts) == 0)
        layouts++;
    progress_expect(bench, (uint64_t)layouts * bench->flags.parallel_count);
    for (unsigned i = 0; i < layouts; i++)
        run_groups(bench, fewest << i);
}
