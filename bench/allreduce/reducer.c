/* Sets up the coll and the buffer of the allreduce benchmarks, and verifies their results. */
#include "bench/allreduce/reducer.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/text.h"
#include "bench/common/buffers.h"

enum { VERIFIED_CALLS = 3, SHIFT_STEP = 337, VERIFIER_THREADS = 512, MAX_VERIFIER_BLOCKS = 256 };

static void *alloc_for_verifiers(const struct reducer *reducer, size_t bytes)
{
    const enum ferry_memory_kind kind = reducer->kernels_reach_buffer ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST;
    void *memory = NULL;
    bench_must(reducer->bench, ferry_alloc(reducer->bench->comm, kind, bytes, &memory), "allocating");
    return memory;
}

static void prepare_verifiers(struct reducer *reducer)
{
    const struct bench *bench = reducer->bench;
    struct test_data *test_data = harness_alloc(1, sizeof(*test_data));
    test_data_make(test_data, bench->flags.type, bench->flags.reduction, bench->rank, bench->size);
    test_data_factor(bench->flags.type, &reducer->factor);
    reducer->test_data = alloc_for_verifiers(reducer, sizeof(*test_data));
    reducer->errors = alloc_for_verifiers(reducer, sizeof(*reducer->errors));
    harness_copy(reducer->kernels_reach_buffer, reducer->test_data, test_data, sizeof(*test_data));
    free(test_data);
}

void reducer_open(struct reducer *reducer, struct bench *bench)
{
    const struct flags *flags = &bench->flags;
    const ferry_coll_options options = {.side = bench->on_gpu ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST};
    if (flags->graph && !bench->on_gpu)
        bench_fail(bench, "--graph needs GPU ranks");
    *reducer = (struct reducer){.bench = bench,
                                .stream = stream_create(bench->on_gpu),
                                .kernels_reach_buffer = bench->on_gpu && flags->memory != MEMORY_PAGEABLE};
    bench_must(bench, ferry_coll_create(bench->comm, &options, &reducer->coll), "setting up collectives");
    bench_must(bench, ferry_coll_query(reducer->coll, &reducer->info), "asking about collectives");
    if (reducer->info.islands > 1)
        snprintf(bench->transport, sizeof(bench->transport), "%s", reducer->info.transport);
    prepare_verifiers(reducer);
}

void reducer_close(struct reducer *reducer)
{
    bench_must(reducer->bench, ferry_coll_destroy(reducer->coll), "ending collectives");
    stream_destroy(&reducer->stream);
    ferry_free(reducer->test_data);
    ferry_free(reducer->errors);
}

bool reducer_take_buffer(struct reducer *reducer, uint64_t bytes)
{
    const struct bench *bench = reducer->bench;
    const struct flags *flags = &bench->flags;
    const bool is_on_gpu = bench->on_gpu && (!flags->has_memory || buffer_is_on_gpu(bench, flags->memory));
    ferry_team_info team;
    bench_must(bench, ferry_barrier(bench->comm), "waiting for the last buffers to go");
    if (bench_largest(bench, bytes > buffer_room(bench, is_on_gpu)))
        return false;
    reducer->buffer_bytes = bytes;
    if (flags->has_memory) {
        reducer->buffer = buffer_alloc(bench, flags->memory, bytes);
        return true;
    }
    const int status = ferry_coll_register(reducer->coll, NULL, bytes, &reducer->team);
    if (bench_largest(bench, status == FERRY_ERR_MEMORY))
        return false;
    bench_must(bench, status, "making a team");
    bench_must(bench, ferry_team_query(reducer->team, &team), "asking about the team");
    reducer->buffer = team.buffer;
    return true;
}

void reducer_drop_buffer(struct reducer *reducer)
{
    if (reducer->team)
        bench_must(reducer->bench, ferry_team_destroy(reducer->team), "ending the team");
    else
        buffer_free(reducer->bench->flags.memory, reducer->buffer, reducer->buffer_bytes);
    reducer->team = NULL;
}

ferry_collective reducer_call(const struct reducer *reducer, uint64_t bytes)
{
    const struct flags *flags = &reducer->bench->flags;
    return (ferry_collective){.kind = FERRY_ALLREDUCE,
                              .type = flags->type,
                              .reduction = flags->reduction,
                              .input = reducer->buffer,
                              .output = reducer->buffer,
                              .count = bytes / ferry_datatype_bytes(flags->type),
                              .factor = &reducer->factor,
                              .algorithm = flags->algorithm,
                              .blocks = (int)flags->blocks};
}

ferry_coll_plan reducer_plan(const struct reducer *reducer, const ferry_collective *call)
{
    ferry_coll_plan plan;
    bench_must(reducer->bench, ferry_coll_explain(reducer->coll, call, &plan), "planning the call");
    return plan;
}

void reducer_queue(const struct reducer *reducer, const ferry_collective *call, uint64_t times)
{
    for (uint64_t i = 0; i < times; i++)
        bench_must(reducer->bench, ferry_coll_run(reducer->coll, call, reducer->stream.handle), "a call");
}

void reducer_finish(const struct reducer *reducer)
{
    stream_finish(&reducer->stream);
    bench_must(reducer->bench, ferry_coll_status(reducer->coll), "a call");
}

uint64_t reducer_collect_errors(const struct reducer *reducer)
{
    const uint64_t none = 0;
    uint64_t errors = 0;
    reducer_finish(reducer);
    harness_copy(reducer->kernels_reach_buffer, &errors, reducer->errors, sizeof(errors));
    harness_copy(reducer->kernels_reach_buffer, reducer->errors, &none, sizeof(none));
    return bench_largest(reducer->bench, errors);
}

uint64_t reducer_verify(const struct reducer *reducer, const ferry_collective *call)
{
    const struct stream *stream = &reducer->stream;
    const unsigned element_bytes = (unsigned)ferry_datatype_bytes(call->type);
    const uint64_t bytes = call->count * element_bytes;
    const uint64_t blocks = bytes / sizeof(ferry_vector) / VERIFIER_THREADS + 1;
    const struct shape shape = {reducer->kernels_reach_buffer,
                                blocks < MAX_VERIFIER_BLOCKS ? (unsigned)blocks : MAX_VERIFIER_BLOCKS,
                                VERIFIER_THREADS};
    stream_graph graph = NULL;
    if (reducer->bench->flags.graph) {
        stream_begin_capture(stream);
        reducer_queue(reducer, call, 1);
        graph = stream_end_capture(stream);
    }
    for (uint64_t i = 0; i < VERIFIED_CALLS; i++) {
        struct fill_periodic_arguments fill = {
            {reducer->buffer, bytes, i * SHIFT_STEP, reducer->test_data->input}};
        struct check_periodic_arguments check = {
            {reducer->buffer, bytes, i * SHIFT_STEP, reducer->test_data->result},
            element_bytes,
            reducer->errors};
        stream_launch(stream, &fill_periodic_kernel, shape, &fill);
        if (graph)
            stream_replay(stream, graph);
        else
            reducer_queue(reducer, call, 1);
        stream_launch(stream, &check_periodic_kernel, shape, &check);
    }
    const uint64_t wrong = reducer_collect_errors(reducer);
    stream_graph_destroy(graph);
    return wrong;
}

void reducer_require_correct(const struct reducer *reducer, uint64_t wrong, uint64_t bytes)
{
    if (wrong == 0)
        return;
    /* Rank 0 may still be writing the row. */
    bench_must(reducer->bench, ferry_barrier(reducer->bench->comm), "finishing");
    bench_fail(reducer->bench, "allreduces of %" PRIu64 " bytes left %" PRIu64 " elements wrong", bytes,
               wrong);
}

static const char *memory_of(const struct flags *flags)
{
    return flags->has_memory ? memory_name(flags->memory) : "team";
}

void reducer_describe(const struct reducer *reducer, char *text, size_t capacity)
{
    const struct flags *flags = &reducer->bench->flags;
    ferry_append(text, capacity, "%s %s in place, in %s memory, %s", ferry_datatype_name(flags->type),
                 ferry_reduction_name(flags->reduction), memory_of(flags),
                 flags->graph ? "replayed in a graph" : "called directly");
    if (reducer->info.islands > 1)
        ferry_append(text, capacity, ", over %d islands", reducer->info.islands);
    if (reducer->info.host_islands > 0)
        ferry_append(text, capacity, ", through host memory");
}

void reducer_record(const struct reducer *reducer, struct record *record)
{
    const struct flags *flags = &reducer->bench->flags;
    record_config(record, "\"dtype\":\"%s\",\"op\":\"%s\",\"memory\":\"%s\",\"graph\":%s,\"islands\":%d",
                  ferry_datatype_name(flags->type), ferry_reduction_name(flags->reduction), memory_of(flags),
                  flags->graph ? "true" : "false", reducer->info.islands);
}
