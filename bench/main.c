/* ferry-bench: parses the flags, starts the communicator, and runs the chosen benchmark. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "bench/common/report.h"
#include "bench/options/defaults.h"
#include "harness/launcher.h"

enum { SIGNAL_FIFO_SIZE = 512, STARTUP_SLEEP_US = 100000 };

static bool measures_proxy(enum benchmark benchmark)
{
    return benchmark == BENCH_SIGNAL || benchmark == BENCH_FIFO || benchmark == BENCH_IDLE;
}

static void choose_options(struct bench *bench)
{
    const struct flags *flags = &bench->flags;
    ferry_options *options = &bench->options;
    if (ferry_options_init(options) != FERRY_OK)
        usage_error("%s", ferry_last_error());
    if (flags->copy)
        bench_must(bench, ferry_options_set(options, "FERRY_COPY", flags->copy), "--copy");
    if (flags->transport)
        bench_must(bench, ferry_options_set(options, "FERRY_TRANSPORT", flags->transport), "--transport");
    if (flags->path)
        bench_must(bench, ferry_options_set(options, "FERRY_PATH", flags->path), "--path");
    else if (measures_proxy(flags->benchmark) && !getenv("FERRY_PATH"))
        options->path = FERRY_PATH_PROXY;
    if (flags->fifo_size > 0)
        options->fifo_size = (int64_t)flags->fifo_size;
    else if (flags->benchmark == BENCH_SIGNAL && !getenv("FERRY_FIFO_SIZE"))
        options->fifo_size = SIGNAL_FIFO_SIZE;
    /* Idle proxies would be counted with the work. */
    if (flags->benchmark == BENCH_STARTUP && !getenv("FERRY_SPIN_US"))
        options->spin_us = 0;
    if (flags->benchmark == BENCH_STARTUP && !getenv("FERRY_SLEEP_US"))
        options->sleep_us = STARTUP_SLEEP_US;
    if (flags->verbose && options->log < FERRY_LOG_INFO)
        options->log = FERRY_LOG_INFO;
    /* CPU ranks leave the GPU alone, unless they are told to send through it. */
    if (flags->producer == PRODUCER_CPU && options->gpu == FERRY_AUTO &&
        strcasecmp(options->transport, "cuda_ipc") != 0)
        options->gpu = FERRY_NONE;
}

static void name_hardware(struct bench *bench)
{
    ferry_gpu_info gpu;
    char line[256];
    snprintf(bench->hardware, sizeof(bench->hardware), "an unnamed CPU");
    FILE *cpus = bench->on_gpu ? NULL : fopen("/proc/cpuinfo", "re");
    while (cpus && fgets(line, sizeof(line), cpus))
        if (sscanf(line, "model name : %127[^\n\"\\]", bench->hardware) == 1)
            break;
    if (cpus)
        fclose(cpus);
    if (bench->on_gpu && ferry_gpu_query(bench->self.gpu, &gpu) == FERRY_OK)
        snprintf(bench->hardware, sizeof(bench->hardware), "%s", gpu.name);
}

static void start(struct bench *bench)
{
    int gpus = 0;
    bench_must(bench, harness_create_comm(&bench->options, &bench->comm), "cannot start");
    bench->rank = ferry_comm_rank(bench->comm);
    bench->size = ferry_comm_size(bench->comm);
    bench_must(bench, ferry_rank_query(bench->comm, bench->rank, &bench->self), "asking about this rank");
    bench_must(bench, ferry_bind_thread(bench->comm), "binding");
    bench->on_gpu = bench->flags.producer != PRODUCER_CPU && bench->self.gpu >= 0;
    if (bench->flags.producer == PRODUCER_GPU && !bench->on_gpu)
        bench_fail(bench, "--producer gpu: %s",
                   ferry_gpu_count(&gpus) == FERRY_OK ? "FERRY_GPU is none" : ferry_last_error());
    name_hardware(bench);
    /* Names the transport on ranks that will open no other channel. */
    bench_must(bench, ferry_channel_close(bench_open(bench, bench->rank, 0)), "closing a channel");
    if (bench->options.copy == FERRY_COPY_KERNEL && bench->flags.copy &&
        strcmp(bench->transport, "cuda_ipc") != 0)
        bench_fail(bench, "--copy kernel is for cuda_ipc, but the transport is %s", bench->transport);
    report_open(bench);
}

int main(int argc, char **argv)
{
    static void (*const benchmarks[])(struct bench *) = {
        [BENCH_SIGNAL] = bench_signal,       [BENCH_FIFO] = bench_fifo,
        [BENCH_LATENCY] = bench_latency,     [BENCH_PUT] = bench_put,
        [BENCH_BANDWIDTH] = bench_bandwidth, [BENCH_IDLE] = bench_idle,
        [BENCH_BARE] = bench_bare,           [BENCH_REGIONS] = bench_regions,
        [BENCH_STARTUP] = bench_startup,     [BENCH_ALLREDUCE] = bench_allreduce,
        [BENCH_DECODE] = bench_decode,       [BENCH_MOE] = bench_moe};
    struct bench bench = {.flags = flags_parse(argc, argv)};
    flags_apply_defaults(&bench.flags);
    harness_load_kernels_eagerly(); /* so that no load is timed, and kernels can start beside --waiters */
    choose_options(&bench);
    start(&bench);
    benchmarks[bench.flags.benchmark](&bench);
    report_close(&bench);
    bench_must(&bench, ferry_barrier(bench.comm), "finishing");
    bench_must(&bench, ferry_comm_destroy(bench.comm), "finishing");
    return 0;
}
