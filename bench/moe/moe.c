/* ferry-bench moe: the time of an expert-parallel dispatch and combine, beside that of a plain copy. */
#include <inttypes.h>
#include <stdlib.h>

#include "bench/common/path.h"
#include "bench/common/progress.h"
#include "bench/moe/layer.h"
#include "bench/moe/moe_kernels.h"
#include "harness/stream.h"

enum { BATCHES = 9, BATCH_NS = 10000000, MAX_CALLS = 100, COPYING_THREADS = 256 };
enum work { DISPATCH, COMBINE, DRIVER_COPY, KERNEL_COPY };

_Static_assert(2 * (BATCHES + 1) <= STREAM_MARKS, "a mark stands before and behind each batch");

struct moe {
    struct bench *bench;
    struct stream stream;
    ferry_ep *ep;
    struct layer layer;
    enum work work;
    uint64_t copy_bytes;
};

static void queue_copy_kernel(const struct moe *moe)
{
    struct plain_copy_arguments copy = {moe->layer.copy_target, moe->layer.combine.input,
                                        (moe->copy_bytes + sizeof(ferry_vector) - 1) / sizeof(ferry_vector)};
    const unsigned blocks = (unsigned)(copy.vectors / VECTORS_OF_A_WORKER / COPYING_THREADS + 1);
    stream_launch(&moe->stream, &plain_copy_kernel, (struct shape){true, blocks, COPYING_THREADS}, &copy);
}

static void queue_work(const struct moe *moe, uint64_t times)
{
    const struct layer *layer = &moe->layer;
    for (uint64_t i = 0; i < times; i++) {
        if (moe->work == DISPATCH)
            bench_must(moe->bench, ferry_ep_dispatch(moe->ep, &layer->dispatch, moe->stream.handle),
                       "a dispatch");
        else if (moe->work == COMBINE)
            bench_must(moe->bench, ferry_ep_combine(moe->ep, &layer->combine, moe->stream.handle),
                       "a combine");
        else if (moe->work == DRIVER_COPY)
            stream_copy(&moe->stream, layer->copy_target, layer->combine.input, moe->copy_bytes);
        else
            queue_copy_kernel(moe);
    }
}

/* NULL without --graph. */
static stream_graph capture(const struct moe *moe, uint64_t times)
{
    if (!moe->bench->flags.graph)
        return NULL;
    stream_begin_capture(&moe->stream);
    queue_work(moe, times);
    return stream_end_capture(&moe->stream);
}

static void queue_batch(const struct moe *moe, stream_graph graph, uint64_t times)
{
    if (graph)
        stream_replay(&moe->stream, graph);
    else
        queue_work(moe, times);
}

static void finish(const struct moe *moe)
{
    stream_finish(&moe->stream);
    bench_must(moe->bench, ferry_ep_status(moe->ep), "a call");
}

static uint64_t run_once(struct moe *moe, enum work work)
{
    moe->work = work;
    stream_graph graph = capture(moe, 1);
    const uint64_t start = ferry_now_ns();
    queue_batch(moe, graph, 1);
    finish(moe);
    const uint64_t took_ns = ferry_now_ns() - start;
    stream_graph_destroy(graph);
    return took_ns;
}

/* The ranks start together, so that no kernel waits while another rank's host computes. */
static uint64_t verify(struct moe *moe, unsigned round)
{
    layer_fill(&moe->layer, round);
    bench_must(moe->bench, ferry_barrier(moe->bench->comm), "waiting for the data");
    run_once(moe, DISPATCH);
    run_once(moe, COMBINE);
    return bench_largest(moe->bench, layer_count_wrong(&moe->layer));
}

static uint64_t calls_in_batch(struct moe *moe, enum work work)
{
    if (moe->bench->flags.iters > 0)
        return moe->bench->flags.iters;
    const uint64_t calls = BATCH_NS / (bench_largest(moe->bench, run_once(moe, work)) + 1) + 1;
    return calls < MAX_CALLS ? calls : MAX_CALLS;
}

/*
 * The time of one call, from the slowest rank's median batch. A barrier starts each batch on all ranks at
 * once, which copies would not do by themselves. The first batch lets the host get ahead, and does not count.
 */
static double time_work(struct moe *moe, enum work work, uint64_t calls)
{
    uint64_t batches_ns[BATCHES];
    moe->work = work;
    stream_graph graph = capture(moe, calls);
    for (unsigned batch = 0; batch <= BATCHES; batch++) {
        bench_must(moe->bench, ferry_ep_barrier(moe->ep, moe->stream.handle), "a barrier");
        stream_mark(&moe->stream, 2 * batch);
        queue_batch(moe, graph, calls);
        stream_mark(&moe->stream, 2 * batch + 1);
    }
    finish(moe);
    stream_graph_destroy(graph);
    for (unsigned batch = 1; batch <= BATCHES; batch++)
        batches_ns[batch - 1] = stream_ns_between(&moe->stream, 2 * batch, 2 * batch + 1);
    const uint64_t median_ns = (uint64_t)(bench_percentile_us(batches_ns, BATCHES, 50) * 1e3);
    return (double)bench_largest(moe->bench, median_ns) / 1e3 / (double)calls;
}

/* The faster of the driver and a kernel counts. Which that is depends on the size, and on graphs. */
static double time_copy(struct moe *moe, uint64_t row_bytes)
{
    /* A graph cannot hold an empty copy. */
    moe->copy_bytes = moe->layer.packed_rows > 0 ? moe->layer.packed_rows * row_bytes : 1;
    /* A network's barrier releases the ranks far apart, so as few copies as calls would hardly overlap. */
    const uint64_t calls = calls_in_batch(moe, DRIVER_COPY);
    const double by_driver_us = time_work(moe, DRIVER_COPY, calls);
    const double by_kernel_us = moe->bench->on_gpu ? time_work(moe, KERNEL_COPY, calls) : by_driver_us;
    return by_driver_us < by_kernel_us ? by_driver_us : by_kernel_us;
}

static uint64_t sum_of_ranks(const struct bench *bench, uint64_t mine)
{
    uint64_t sum = 0, *all = harness_alloc((size_t)bench->size, sizeof(*all));
    bench_must(bench, ferry_allgather(bench->comm, &mine, all, sizeof(mine)), "adding up the bytes");
    for (int rank = 0; rank < bench->size; rank++)
        sum += all[rank];
    free(all);
    return sum;
}

struct result {
    const char *name;
    double time_us, copy_us;
    uint64_t packed_bytes, crossed_bytes; /* of all ranks together */
};

static struct result measure(struct moe *moe, enum work work, uint64_t calls)
{
    const struct layer *layer = &moe->layer;
    const uint64_t row_bytes = work == DISPATCH ? layer_token_bytes(layer) : layer_result_bytes(layer);
    const uint64_t crossing = work == DISPATCH ? layer->crossing_tokens : layer->crossing_rows;
    struct result result = {.name = work == DISPATCH ? "dispatch" : "combine"};
    progress_advance();
    result.packed_bytes = sum_of_ranks(moe->bench, layer->packed_rows * row_bytes);
    result.crossed_bytes = sum_of_ranks(moe->bench, crossing * row_bytes);
    result.time_us = time_work(moe, work, calls);
    result.copy_us = time_copy(moe, row_bytes);
    return result;
}

static void report_result(const struct bench *bench, struct record *record, struct result result,
                          uint64_t wrong)
{
    const char *name = result.name;
    const double rate = (double)result.crossed_bytes / result.time_us / 1e3;
    record_metrics(record,
                   "\"%s_us\":%.4f,\"%s_packed_bytes\":%" PRIu64 ",\"%s_crossed_bytes\":%" PRIu64
                   ",\"%s_gb_per_sec\":%.6g",
                   name, result.time_us, name, result.packed_bytes, name, result.crossed_bytes, name, rate);
    report_row(bench, "%9s %11.2f %11.2f %13" PRIu64 " %14" PRIu64 " %13.2f %6" PRIu64 "  %s", name,
               result.time_us, result.copy_us, result.packed_bytes, result.crossed_bytes, rate, wrong,
               record->path);
}

static void open_moe(struct moe *moe, struct bench *bench)
{
    const ferry_ep_options options = {.side = bench->on_gpu ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST,
                                      .blocks = (int)bench->flags.blocks};
    size_t scratch_bytes = 0;
    if (bench->flags.graph && !bench->on_gpu)
        bench_fail(bench, "--graph needs GPU ranks");
    /* The ranks half a job apart are on different nodes if any are, so their transport is the one to name. */
    bench_open(bench, (bench->rank + bench->size / 2) % bench->size, 0);
    *moe = (struct moe){.bench = bench, .stream = stream_create(bench->on_gpu), .layer = layer_create(bench)};
    bench_must(bench, ferry_ep_scratch_bytes(moe->layer.shape, bench->size, &scratch_bytes), "the shape");
    bench_must(bench, ferry_ep_create(bench->comm, scratch_bytes, &options, &moe->ep), "creating the ep");
}

static void describe(const struct bench *bench, struct record *record)
{
    const struct flags *flags = &bench->flags;
    char title[200];
    snprintf(title, sizeof(title),
             "moe: %" PRIu64 " tokens a rank, hidden %" PRIu64 ", top %" PRIu64 " of %" PRIu64
             " experts, dispatched in %s, %s",
             flags->tokens, flags->hidden, flags->top_k, flags->experts, flags->fp8 ? "fp8" : "bf16",
             flags->graph ? "replayed in a graph" : "called directly");
    report_title(bench, title,
                 "     call   time (us)   copy (us)  packed bytes  crossed bytes  crossed GB/s  wrong  path");
    record_config(record,
                  "\"tokens\":%" PRIu64 ",\"hidden\":%" PRIu64 ",\"experts\":%" PRIu64 ",\"top_k\":%" PRIu64
                  ",\"fp8\":%s,\"graph\":%s,\"blocks\":%" PRIu64,
                  flags->tokens, flags->hidden, flags->experts, flags->top_k, flags->fp8 ? "true" : "false",
                  flags->graph ? "true" : "false", flags->blocks);
}

void bench_moe(struct bench *bench)
{
    struct moe moe;
    struct record record = {.config = ""};
    open_moe(&moe, bench);
    describe(bench, &record);
    progress_expect(bench, 2);

    uint64_t wrong = verify(&moe, 0);
    const uint64_t calls = calls_in_batch(&moe, COMBINE);
    /* Only the timed calls get this round's data, so what they leave cannot be left over from others. */
    layer_fill(&moe.layer, 1);
    const ferry_counters before = bench_counters(bench);
    const struct result dispatch = measure(&moe, DISPATCH, calls);
    const struct result combine = measure(&moe, COMBINE, calls);
    record.path = path_of_collectives(bench, before);
    wrong += bench_largest(bench, layer_count_wrong(&moe.layer));

    report_result(bench, &record, dispatch, wrong);
    report_result(bench, &record, combine, wrong);
    record_config(&record, "\"iters\":%" PRIu64, calls);
    record_metrics(&record, "\"copy_us\":%.4f,\"combine_copy_us\":%.4f,\"wrong\":%" PRIu64, dispatch.copy_us,
                   combine.copy_us, wrong);
    report_write(bench, "moe", "moe", &record);
    bench_must(bench, ferry_barrier(bench->comm), "finishing");
    if (wrong > 0)
        bench_fail(bench, "dispatch and combine left %" PRIu64 " rows, ranges or counts wrong", wrong);
    bench_must(bench, ferry_ep_destroy(moe.ep), "ending the ep");
    layer_destroy(&moe.layer);
    stream_destroy(&moe.stream);
}
