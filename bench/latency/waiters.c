/* Starts, releases and checks the waiters of ferry-bench latency --waiters. */
#include "bench/latency/waiters.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/settings.h"

/* Blocks are spread over all SMs, so only a generous share is sure to leave room for the ping-pong. */
static void check_room(const struct bench *bench, struct shape shape)
{
    const unsigned most = harness_gpu_resident_blocks(&wait_for_word_kernel, shape.threads) / 2;
    if (shape.blocks > most)
        bench_fail(bench, "--waiters %u leaves the GPU no room for the ping-pong; allowed: 1 to %u",
                   shape.blocks, most);
}

struct waiters waiters_open(const struct bench *bench, ferry_channel *channel)
{
    struct waiters waiters = {
        .bench = bench,
        .channel = channel,
        .word = bench_alloc_data(bench, sizeof(uint64_t)),
        .status = bench_alloc_results(bench, sizeof(int)),
        .shape = {bench->on_gpu, (unsigned)bench->flags.waiters, bench->on_gpu ? BLOCK_THREADS : 1}};
    const size_t count = workers_of(waiters.shape);
    if (bench->on_gpu && bench->rank == 0)
        check_room(bench, waiters.shape);
    bench_must(bench, ferry_region_share(bench->comm, waiters.word, sizeof(uint64_t), &waiters.region),
               "sharing memory");
    waiters.arguments =
        (struct wait_for_word_arguments){.port = ferry_channel_port(channel),
                                         .word = waiters.word,
                                         .started = bench_alloc_results(bench, count * sizeof(uint64_t)),
                                         .seen = bench_alloc_results(bench, count * sizeof(uint64_t)),
                                         .statuses = bench_alloc_results(bench, count * sizeof(int))};
    return waiters;
}

void waiters_close(struct waiters *waiters)
{
    const struct bench *bench = waiters->bench;
    bench_must(bench, ferry_barrier(bench->comm), "ending the waits");
    bench_must(bench, ferry_region_release(waiters->region), "releasing memory");
    ferry_free(waiters->word);
    ferry_free(waiters->status);
    ferry_free(waiters->arguments.started);
    ferry_free(waiters->arguments.seen);
    ferry_free(waiters->arguments.statuses);
}

void waiters_start(struct waiters *waiters)
{
    const struct bench *bench = waiters->bench;
    struct wait_for_word_arguments *in = &waiters->arguments;
    if (bench->rank != 0)
        return;
    in->goal++;
    waiters->launch = launch_create(&wait_for_word_kernel, waiters->shape, in);
    launch_start(waiters->launch);
    const uint64_t deadline = ferry_deadline(ferry_options_timeout_ns(&bench->options));
    for (size_t id = 0; id < workers_of(waiters->shape); id++)
        while (ferry_load_sys(&in->started[id]) != in->goal) {
            if (ferry_expired(deadline))
                bench_fail(bench, "waiter %zu has not started", id);
            ferry_sleep(100 * FERRY_US);
        }
}

static void raise_word(const struct waiters *waiters)
{
    const struct bench *bench = waiters->bench;
    const struct raise_word_arguments in = {waiters->arguments.port, ferry_region_ref(waiters->region),
                                            waiters->status};
    launch_run(&raise_word_kernel, (struct shape){bench->on_gpu, 1, 1}, &in);
    bench_check_workers(bench, in.status, 1, &waiters->channel, 1);
}

void waiters_finish(struct waiters *waiters)
{
    const struct bench *bench = waiters->bench;
    const struct wait_for_word_arguments *in = &waiters->arguments;
    if (bench->rank != 0 || bench->size == 1)
        raise_word(waiters);
    if (bench->rank != 0)
        return;
    launch_finish(waiters->launch);
    bench_check_workers(bench, in->statuses, workers_of(waiters->shape), &waiters->channel, 1);
    for (size_t id = 0; id < workers_of(waiters->shape); id++)
        if (in->seen[id] != in->goal)
            bench_fail(bench, "waiter %zu saw %" PRIu64 " in place of %" PRIu64, id, in->seen[id], in->goal);
}
