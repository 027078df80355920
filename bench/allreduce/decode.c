/*
 * ferry-bench decode: the allreduces of one LLM request, a prompt of 32 tokens and then 31 tokens one by one.
 */
#include <inttypes.h>

#include "base/text.h"
#include "bench/allreduce/reducer.h"
#include "bench/common/path.h"
#include "bench/common/progress.h"

enum { TOKEN_BYTES = 14336 * 2, PROMPT_TOKENS = 32, LATER_TOKENS = 31, CALLS_FOR_A_PASS = 140 };
enum { PHASES = 2, ROUNDS = 10, WORK_THREADS = 512 };

struct phase {
    uint64_t bytes, calls;
    ferry_collective call;
    ferry_coll_plan plan;
};

struct decode {
    struct reducer reducer;
    struct phase phases[PHASES];
    stream_graph graph;
};

struct times {
    uint64_t host_ns, full_ns;
};

static void queue_work(const struct reducer *reducer, const struct phase *phase)
{
    const struct shape shape = {reducer->bench->on_gpu, (unsigned)phase->plan.blocks, WORK_THREADS};
    struct sum_without_waiting_arguments arguments = {ferry_team_port_of(reducer->team),
                                                      phase->bytes / sizeof(ferry_vector), reducer->errors};
    for (uint64_t i = 0; i < phase->calls; i++)
        stream_launch(&reducer->stream, &sum_without_waiting_kernel, shape, &arguments);
}

static void queue_calls(const struct decode *decode)
{
    const struct reducer *reducer = &decode->reducer;
    const struct flags *flags = &reducer->bench->flags;
    for (const struct phase *phase = decode->phases; phase < decode->phases + PHASES; phase++) {
        if (flags->work_only)
            queue_work(reducer, phase);
        else if (!flags->sync_only)
            reducer_queue(reducer, &phase->call, phase->calls);
        for (uint64_t i = 0; flags->sync_only && i < phase->calls; i++)
            bench_must(reducer->bench, ferry_coll_barrier(reducer->coll, reducer->stream.handle),
                       "a barrier");
    }
}

/* Returns the slowest rank's times. */
static struct times run_round(const struct decode *decode)
{
    const struct bench *bench = decode->reducer.bench;
    bench_must(bench, ferry_barrier(bench->comm), "starting a round");
    const uint64_t start = ferry_now_ns();
    if (decode->graph)
        stream_replay(&decode->reducer.stream, decode->graph);
    else
        queue_calls(decode);
    const uint64_t queued = ferry_now_ns();
    reducer_finish(&decode->reducer);
    const uint64_t done = ferry_now_ns();
    const uint64_t host_ns = bench_largest(bench, queued - start);
    return (struct times){host_ns, bench_largest(bench, done - start)};
}

static bool is_whole(const struct flags *flags)
{
    return !flags->work_only && !flags->sync_only;
}

static void verify(const struct decode *decode)
{
    const struct reducer *reducer = &decode->reducer;
    if (reducer_collect_errors(reducer) > 0)
        bench_fail(reducer->bench, "the team refused a load or a store");
    for (int i = 0; i < PHASES && is_whole(&reducer->bench->flags); i++)
        reducer_require_correct(reducer, reducer_verify(reducer, &decode->phases[i].call),
                                decode->phases[i].bytes);
}

/* Round 0 stands for the mean. */
static void report_round(const struct decode *decode, uint64_t round, struct times times,
                         ferry_counters before)
{
    struct bench *bench = decode->reducer.bench;
    const struct flags *flags = &bench->flags;
    const ferry_coll_plan *prompt = &decode->phases[0].plan;
    const ferry_coll_plan *token = &decode->phases[1].plan;
    const double host_us = (double)times.host_ns / 1e3;
    const double full_us = (double)times.full_ns / 1e3;
    struct record record = {.path = path_of_collectives(bench, before)};
    char label[24] = "mean";
    if (round > 0)
        snprintf(label, sizeof(label), "%" PRIu64, round);
    reducer_record(&decode->reducer, &record);
    record_config(&record, round > 0 ? "\"round\":%s" : "\"round\":\"%s\"", label);
    record_config(&record, "\"mode\":\"%s\",\"verified\":%s,\"calls\":%" PRIu64,
                  is_whole(flags) ? "whole" : (flags->work_only ? "work-only" : "sync-only"),
                  is_whole(flags) ? "true" : "false", decode->phases[0].calls + decode->phases[1].calls);
    if (is_whole(flags))
        record_config(&record, "\"algorithms\":[\"%s\",\"%s\"]", ferry_algorithm_name(prompt->algorithm),
                      ferry_algorithm_name(token->algorithm));
    if (!flags->sync_only)
        record_config(&record, "\"blocks\":[%d,%d]", prompt->blocks, token->blocks);
    record_metrics(&record, "\"host_time_us\":%.3f,\"full_time_us\":%.3f", host_us, full_us);
    report_row(bench, "%5s %16.1f %16.1f  %s", label, host_us, full_us, record.path);
    report_write(bench, "decode", "decode", &record);
}

static void print_title(const struct decode *decode)
{
    const struct bench *bench = decode->reducer.bench;
    char title[600] = "decode: ";
    reducer_describe(&decode->reducer, title, sizeof(title));
    for (const struct phase *phase = decode->phases; phase < decode->phases + PHASES; phase++) {
        ferry_append(title, sizeof(title), "\n%" PRIu64 " calls", phase->calls);
        if (!bench->flags.sync_only)
            ferry_append(title, sizeof(title), " of %" PRIu64 " bytes, blocks: %d", phase->bytes,
                         phase->plan.blocks);
        if (is_whole(&bench->flags))
            ferry_append(title, sizeof(title), ", %s", ferry_algorithm_name(phase->plan.algorithm));
    }
    if (!is_whole(&bench->flags))
        ferry_append(title, sizeof(title), "\n%s",
                     bench->flags.work_only ? "Only the loads and stores, with no waiting: not verified"
                                            : "Only the waiting: each call is a barrier, with no data");
    report_title(bench, title, "round   host time (us)   full time (us)  path");
}

static void prepare(struct decode *decode, struct bench *bench)
{
    struct reducer *reducer = &decode->reducer;
    reducer_open(reducer, bench);
    if (bench->flags.work_only && reducer->info.islands > 1)
        bench_fail(bench,
                   "--work-only needs ranks that all map each other's memory, and there are %d islands",
                   reducer->info.islands);
    if (bench->flags.work_only && reducer->info.host_islands > 0)
        bench_fail(bench,
                   "--work-only needs ranks that all map each other's memory, and these use the host's");
    if (!reducer_take_buffer(reducer, decode->phases[0].bytes))
        bench_fail(bench, "there is no room for the buffer");
    for (struct phase *phase = decode->phases; phase < decode->phases + PHASES; phase++) {
        phase->call = reducer_call(reducer, phase->bytes);
        phase->plan = reducer_plan(reducer, &phase->call);
    }
    verify(decode);
    if (bench->flags.graph) {
        stream_begin_capture(&reducer->stream);
        queue_calls(decode);
        decode->graph = stream_end_capture(&reducer->stream);
    }
}

void bench_decode(struct bench *bench)
{
    const uint64_t rounds = bench->flags.iters > 0 ? bench->flags.iters : ROUNDS;
    struct decode decode = {
        .phases = {{.bytes = (uint64_t)PROMPT_TOKENS * TOKEN_BYTES, .calls = CALLS_FOR_A_PASS},
                   {.bytes = TOKEN_BYTES, .calls = (uint64_t)LATER_TOKENS * CALLS_FOR_A_PASS}}};
    struct times total = {0, 0};
    prepare(&decode, bench);
    print_title(&decode);
    progress_expect(bench, 1 + rounds);
    progress_advance();
    run_round(&decode);
    const ferry_counters at_first = bench_counters(bench);
    for (uint64_t round = 1; round <= rounds; round++) {
        progress_advance();
        const ferry_counters before = bench_counters(bench);
        const struct times times = run_round(&decode);
        total.host_ns += times.host_ns;
        total.full_ns += times.full_ns;
        report_round(&decode, round, times, before);
    }
    verify(&decode);
    report_round(&decode, 0, (struct times){total.host_ns / rounds, total.full_ns / rounds}, at_first);
    stream_graph_destroy(decode.graph);
    reducer_drop_buffer(&decode.reducer);
    reducer_close(&decode.reducer);
}
