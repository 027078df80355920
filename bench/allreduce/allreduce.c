/* ferry-bench allreduce: the time of an allreduce at each size. */
#include <inttypes.h>

#include "bench/allreduce/batches.h"
#include "bench/allreduce/reducer.h"
#include "bench/common/path.h"
#include "bench/common/progress.h"

_Static_assert((int)MAX_BATCHES < (int)STREAM_MARKS, "a mark stands before and behind each batch");

struct row {
    struct reducer *reducer;
    ferry_collective call;
    uint64_t calls; /* in a batch */
    unsigned batches;
    stream_graph graph;
};

static void queue_batch(const struct row *row)
{
    if (row->graph)
        stream_replay(&row->reducer->stream, row->graph);
    else
        reducer_queue(row->reducer, &row->call, row->calls);
}

static unsigned count_batches(const struct row *row)
{
    const uint64_t start = ferry_now_ns();
    queue_batch(row);
    reducer_finish(row->reducer);
    return batches_in_row(bench_largest(row->reducer->bench, ferry_now_ns() - start));
}

/* The time of one call, from the slowest rank's median batch. */
static double us_for_a_call(const struct row *row, uint64_t *batches_ns, uint64_t calls)
{
    const uint64_t median_ns = (uint64_t)(bench_percentile_us(batches_ns, row->batches, 50) * 1e3);
    return (double)bench_largest(row->reducer->bench, median_ns) / 1e3 / (double)calls;
}

/* The batches follow each other with no pause, after one that synchronises the ranks. */
static double time_calls(const struct row *row)
{
    struct stream *stream = &row->reducer->stream;
    uint64_t batches_ns[MAX_BATCHES];
    for (unsigned mark = 0; mark <= row->batches; mark++) {
        queue_batch(row);
        stream_mark(stream, mark);
    }
    reducer_finish(row->reducer);
    for (unsigned batch = 0; batch < row->batches; batch++)
        batches_ns[batch] = stream_ns_between(stream, batch, batch + 1);
    return us_for_a_call(row, batches_ns, row->calls);
}

/*
 * Times short batches on an empty stream, because a call that waited for room in the queue would measure the
 * GPU.
 */
static double time_host(const struct row *row)
{
    const uint64_t calls = row->calls < MAX_CALLS ? row->calls : MAX_CALLS;
    uint64_t batches_ns[MAX_BATCHES];
    for (unsigned batch = 0; batch < row->batches; batch++) {
        const uint64_t start = ferry_now_ns();
        reducer_queue(row->reducer, &row->call, calls);
        batches_ns[batch] = ferry_now_ns() - start;
        reducer_finish(row->reducer);
    }
    return us_for_a_call(row, batches_ns, calls);
}

static void measure(struct reducer *reducer, uint64_t bytes)
{
    struct bench *bench = reducer->bench;
    struct record record = {.config = ""};
    struct row row = {.reducer = reducer,
                      .call = reducer_call(reducer, bytes),
                      .calls = bench->flags.iters > 0 ? bench->flags.iters : calls_in_batch(bytes)};
    const ferry_coll_plan plan = reducer_plan(reducer, &row.call);
    const char *algorithm = ferry_algorithm_name(plan.algorithm);
    uint64_t wrong = reducer_verify(reducer, &row.call);
    if (bench->flags.graph) {
        stream_begin_capture(&reducer->stream);
        reducer_queue(reducer, &row.call, row.calls);
        row.graph = stream_end_capture(&reducer->stream);
    }
    row.batches = count_batches(&row);
    const ferry_counters before = bench_counters(bench);
    const double time_us = time_calls(&row);
    record.path = path_of_collectives(bench, before);
    const double host_time_us = bench->on_gpu ? time_host(&row) : time_us;
    stream_graph_destroy(row.graph);
    wrong += reducer_verify(reducer, &row.call);

    const double rate = (double)bytes / time_us / 1e3;
    const double bus_rate = rate * 2 * (bench->size - 1) / bench->size;
    reducer_record(reducer, &record);
    record_config(&record,
                  "\"bytes\":%" PRIu64 ",\"algorithm\":\"%s\",\"blocks\":%d,\"skips_scratch\":%s,"
                  "\"iters\":%" PRIu64 ",\"batches\":%u",
                  bytes, algorithm, plan.blocks, plan.skips_scratch ? "true" : "false", row.calls,
                  row.batches);
    record_metrics(&record,
                   "\"time_us\":%.4f,\"alg_gb_per_sec\":%.6g,\"bus_gb_per_sec\":%.6g,\"host_time_us\":%.4f,"
                   "\"wrong\":%" PRIu64,
                   time_us, rate, bus_rate, host_time_us, wrong);
    report_row(bench, "%11" PRIu64 " %13s %7d %12.2f %10.2f %10.2f %12.2f %6" PRIu64 "  %s", bytes, algorithm,
               plan.blocks, time_us, rate, bus_rate, host_time_us, wrong, record.path);
    report_write(bench, "allreduce", "allreduce", &record);
    reducer_require_correct(reducer, wrong, bytes);
}

/* A sweep may end early, but a size that was asked for by name must fit. */
static bool measure_if_it_fits(struct reducer *reducer, uint64_t bytes, bool must_fit)
{
    progress_advance();
    if (!reducer_take_buffer(reducer, bytes)) {
        if (must_fit)
            bench_fail(reducer->bench, "there is no room for %" PRIu64 " bytes on every rank", bytes);
        report_row(reducer->bench, "The sweep ends here: there is no room for %" PRIu64 " bytes.", bytes);
        return false;
    }
    measure(reducer, bytes);
    reducer_drop_buffer(reducer);
    return true;
}

void bench_allreduce(struct bench *bench)
{
    const struct flags *flags = &bench->flags;
    struct reducer reducer;
    char title[200] = "allreduce: ";
    reducer_open(&reducer, bench);
    reducer_describe(&reducer, title, sizeof(title));
    report_title(
        bench, title,
        "      bytes     algorithm  blocks    time (us)   alg GB/s   bus GB/s    host (us)  wrong  path");
    progress_expect(bench, flags->size_count > 0 ? flags->size_count
                                                 : sizes_in_sweep(flags->min_bytes, flags->max_bytes));
    for (unsigned i = 0; i < flags->size_count; i++)
        measure_if_it_fits(&reducer, flags->sizes[i], true);
    for (uint64_t bytes = flags->min_bytes; flags->size_count == 0 && bytes <= flags->max_bytes; bytes *= 2)
        if (!measure_if_it_fits(&reducer, bytes, bytes == flags->min_bytes))
            break;
    reducer_close(&reducer);
}
