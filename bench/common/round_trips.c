/* Runs the round-trip kernel against a host thread that answers it. */
#include "bench/common/round_trips.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/settings.h"

static void store_echo(const struct round_trips *trips, uint64_t round)
{
    ferry_store_sys(trips->arguments.echo, round);
}

void round_trips_open(const struct bench *bench, struct round_trips *trips)
{
    /* The words lie on cache lines of their own. */
    uint64_t *words = bench_alloc_results(bench, 512);
    *trips = (struct round_trips){.bench = bench,
                                  .arguments = {.call = &words[0],
                                                .echo = &words[16],
                                                .first_round = 1,
                                                .timeout_ns = ferry_options_timeout_ns(&bench->options),
                                                .wrong = &words[32],
                                                .status = (int *)&words[48]},
                                  .answer = store_echo};
}

void round_trips_close(struct round_trips *trips)
{
    ferry_free(trips->arguments.call);
}

static void *serve(void *argument)
{
    struct round_trips *trips = argument;
    uint64_t answered = trips->arguments.first_round - 1;
    if (trips->begin)
        trips->begin(trips);
    for (uint64_t polls = 0; !atomic_load_explicit(&trips->host.stops, memory_order_relaxed); polls++) {
        const uint64_t call = ferry_acquire_sys(trips->arguments.call);
        if (call == answered) {
            host_thread_relax(polls);
            continue;
        }
        trips->answer(trips, answered = call);
        polls = 0;
    }
    return NULL;
}

uint64_t round_trips_run(void *context, uint64_t rounds)
{
    struct round_trips *trips = context;
    const struct bench *bench = trips->bench;
    struct bare_round_trip_arguments *in = &trips->arguments;
    in->first_round += in->rounds;
    in->rounds = rounds;
    in->round_trips_ns = bench_samples_create(bench, rounds);
    host_thread_start(bench, &trips->host, serve, trips);
    const uint64_t took_ns = launch_run(&bare_round_trip_kernel, (struct shape){bench->on_gpu, 1, 1}, in);
    host_thread_stop(&trips->host);
    bench_check_workers(bench, in->status, 1, NULL, 0);
    if (*in->wrong > 0)
        bench_fail(bench, "%" PRIu64 " flags arrived ahead of their data", *in->wrong);
    uint64_t *samples = bench_samples_collect(bench, in->round_trips_ns, rounds);
    trips->p50_us = bench_percentile_us(samples, rounds, 50);
    trips->p99_us = bench_percentile_us(samples, rounds, 99);
    free(samples);
    return took_ns;
}
