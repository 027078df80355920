/*
 * A soak test of TEST_SOAK_TRIGGERS triggers with stamped data. A lost or late put leaves an old stamp, a
 * lost or duplicated add or signal leaves a wrong sum, and the proxy's count of triggers must be exact.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "test/conformance/ranks.h"
#include "test/endings/kernels.h"

enum { PHASES = 10, MOST_IN_A_ROUND = 1 << 20, LEAST_ROWS = 127 };

/* Allows for queues whose pages the first phase has not touched. */
#define MOST_GROWTH ((int64_t)(TEST_IS_SANITIZED ? 64 : 8) << 20)
#define MOST_GPU_GROWTH ((int64_t)2 << 20) /* one granule of the driver's own */

struct footprint {
    int64_t resident, on_gpu;
};

static struct footprint measure_footprint(void)
{
    char line[128], *field;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(file && fgets(line, sizeof(line), file));
    fclose(file);
    strtoll(line, &field, 10);
    return (struct footprint){strtoll(field, NULL, 10) * sysconf(_SC_PAGESIZE),
                              suite.has_gpu ? -(int64_t)harness_gpu_free_bytes() : 0};
}

static uint64_t triggers_wanted(void)
{
    const char *text = getenv("TEST_SOAK_TRIGGERS");
    char *end = NULL;
    const double count = text ? strtod(text, &end) : 1e5;
    if ((text && *end) || !(count >= 1 && count <= 1e13))
        test_fail(__FILE__, __LINE__, "TEST_SOAK_TRIGGERS is %s; allowed: 1 to 1e13", text);
    return (uint64_t)count;
}

static uint64_t triggers_taken(const struct rank *rank)
{
    ferry_counters counters;
    CHECK_OK(ferry_counters_query(rank->comm, &counters));
    return counters.triggers;
}

static void run_phase(const struct rank *rank, struct shape shape, struct soak_arguments *in)
{
    launch_run(&soak_kernel, shape, in);
    for (unsigned id = 0; id < shape.threads; id++) {
        CHECK_OK(in->statuses[id]);
        CHECK_EQUAL(in->wrong[id], 0);
    }
    in->first_round += in->rounds;
    barrier(rank);
}

static void soak(const struct rank *rank, enum ferry_path path)
{
    const struct shape shape = {suite.gpu_posts, 1, suite.gpu_posts ? 1024 : 2};
    const uint64_t in_a_phase = (triggers_wanted() + PHASES - 1) / PHASES;
    const uint64_t rounds = (in_a_phase + MOST_IN_A_ROUND - 1) / MOST_IN_A_ROUND;
    const uint64_t share_of_worker = in_a_phase / rounds / shape.threads;
    const uint64_t rows = share_of_worker > LEAST_ROWS ? share_of_worker : LEAST_ROWS;
    const uint64_t in_a_round = (rows + 1) * shape.threads;
    const struct buffer data = share_with_workers(rank, in_a_round * sizeof(uint64_t));
    ferry_channel *channel = open_with(rank, rank->peer, (ferry_channel_options){.path = path});
    struct soak_arguments in = {.port = ferry_channel_port(channel),
                                .region = data.ref,
                                .words = (uint64_t *)data.base,
                                .sends = rank->id == 0,
                                .rounds = rounds,
                                .rows = rows,
                                .width = suite.gpu_posts ? 32 : 1,
                                .wrong = alloc_host(rank, shape.threads * sizeof(uint64_t)),
                                .statuses = alloc_host(rank, shape.threads * sizeof(int))};
    const uint64_t began_ms = test_now_ms();
    run_phase(rank, shape, &in);
    const struct footprint warm = measure_footprint();
    for (int phase = 1; phase < PHASES; phase++)
        run_phase(rank, shape, &in);
    const struct footprint last = measure_footprint();
    barrier(rank);

    uint64_t signals = 0;
    const uint64_t posts = PHASES * rounds * (in.sends ? in_a_round : 1);
    CHECK_OK(DO(channel, FLUSH));
    barrier(rank);
    CHECK_OK(DO_GET(channel, &signals, READ));
    printf("# rank %d: %" PRIu64 " posts in %.1f s; after the first tenth, %+" PRId64
           " KiB resident and %+" PRId64 " KiB on the GPU\n",
           rank->id, posts, (double)(test_now_ms() - began_ms) / 1e3, (last.resident - warm.resident) / 1024,
           (last.on_gpu - warm.on_gpu) / 1024);
    fflush(stdout);
    CHECK_EQUAL(signals, PHASES * rounds * (in.sends ? 1 : shape.threads));
    if (path == FERRY_PATH_PROXY)
        CHECK_EQUAL(triggers_taken(rank), posts + 1);
    CHECK(!in.sends || posts >= triggers_wanted());
    CHECK(last.resident - warm.resident <= MOST_GROWTH);
    CHECK(last.on_gpu - warm.on_gpu <= MOST_GPU_GROWTH);
}

TEST_RANKS(a_soak_loses_and_duplicates_nothing_and_memory_stays_flat, 2)
{
    soak(rank, FERRY_PATH_AUTO);
}

TEST_RANKS(a_soak_through_the_proxy_takes_each_trigger_once, 2)
{
    soak(rank, FERRY_PATH_PROXY);
}
