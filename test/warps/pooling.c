/* Tests lanes that share their visits to the gate and their copies, on emulated warps only. */
#include "test/warps/intrinsics.h"

#include <inttypes.h>
#include <string.h>

#include "test/conformance/ranks.h"
#include "test/warps/kernels.h"

enum { REGIONS = 3, THREADS = 40, ROOM = 4200, HALF = THREADS * ROOM, SEEDS = 40 };

struct pool {
    ferry_port port;
    struct ferry_watch watches[2];
    struct buffer regions[REGIONS];
    uint64_t seed;
};

/* In a region, each thread has room for a source in the first half, and for a destination in the second. */
struct copy {
    const struct buffer *region;
    ferry_piece piece;
    bool gets;
};

static struct copy copy_of(const struct pool *pool, unsigned thread)
{
    static const uint64_t means[] = {8, 65, 100, 300, 1024, 2000};
    uint64_t warps = random_state(pool->seed, thread / 32);
    const uint64_t mean = means[pool->seed % COUNT_OF(means)];
    const uint64_t at = (uint64_t)thread * ROOM / 16 * 16 + choose(&warps, thread % 32, 16);
    const uint64_t bytes = pool->seed % 5 == 0 ? mean : choose(&warps, thread % 32, 2 * (unsigned)mean);
    const struct buffer *region = &pool->regions[choose(&warps, thread % 32, REGIONS)];
    return (struct copy){
        region, {HALF + at, at, bytes}, pool->seed % 4 == 3 && choose(&warps, thread % 32, 2)};
}

static bool has_arrived(struct copy copy)
{
    const unsigned char *to = copy.region->base + copy.piece.to_offset;
    return memcmp(to, copy.region->base + copy.piece.from_offset, copy.piece.bytes) == 0 && to[-1] == 0 &&
           to[copy.piece.bytes] == 0;
}

static void copy_by_each(const void *arguments, struct worker self)
{
    const struct pool *pool = *(const struct pool *const *)arguments;
    const struct copy copy = copy_of(pool, self.id);
    const ferry_ref ref = copy.region->ref;
    CHECK_OK((copy.gets ? ferry_get : ferry_put_signal)(&pool->port, ref, copy.piece.to_offset, ref,
                                                        copy.piece.from_offset, copy.piece.bytes));
    CHECK_OK(ferry_flush(&pool->port));
    if (!has_arrived(copy))
        test_fail(__FILE__, __LINE__, "seed %" PRIu64 ": thread %u lacks its copy", pool->seed, self.id);
}

static void copy_by_warp(const void *arguments, struct worker self)
{
    const struct pool *pool = *(const struct pool *const *)arguments;
    const struct copy copy = copy_of(pool, 0);
    const ferry_ref ref = copy.region->ref;
    CHECK_OK((copy.gets ? ferry_get_warp : ferry_put_signal_warp)(&pool->port, ref, copy.piece.to_offset, ref,
                                                                  copy.piece.from_offset, copy.piece.bytes));
    if (self.id == pool->seed % 32) {
        CHECK_OK(ferry_flush(&pool->port));
        CHECK(has_arrived(copy));
    }
}

static void run_seeds(struct rank *rank, void (*body)(const void *, struct worker), unsigned threads,
                      unsigned copies)
{
    static struct pool pool;
    const struct pool *arguments = &pool;
    const struct kernel kernel = {body, NULL, 0};
    ferry_channel *channel = open_to(rank, 0);
    ferry_channel_counters counters;
    uint64_t bytes = 0, signals = 0;
    pool.port = ferry_channel_port(channel);
    pool.port.fifo.tail.watch = &pool.watches[0];
    pool.port.flushed.watch = &pool.watches[1];
    for (int i = 0; i < REGIONS; i++) {
        pool.regions[i] = share_data(rank, 2 * (size_t)HALF);
        fill(pool.regions[i].base, HALF - 1, 1 + (uint64_t)i);
    }
    for (pool.seed = 0; pool.seed < SEEDS; pool.seed++) {
        for (int i = 0; i < REGIONS; i++)
            memset(pool.regions[i].base + HALF, 0, HALF);
        /* So that the lanes have to open the gate again. */
        if (pool.seed % 3 == 0)
            CHECK_OK(ferry_region_release(share(rank, pool.regions[0].base, 8).region));
        emulate(&kernel, threads, &arguments, pool.seed);
        for (unsigned thread = 0; thread < copies; thread++) {
            bytes += copy_of(&pool, thread).piece.bytes;
            signals += !copy_of(&pool, thread).gets;
        }
    }
    CHECK_OK(DO(channel, POLL, .value = signals));
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
    CHECK_OK(ferry_channel_counters_query(channel, &counters));
    CHECK_EQUAL(counters.completed.bytes, bytes);
    /* A lane that waits too long for another goes through the proxy. */
    check_direct(channel, counters.direct.bytes > bytes / 2, true);
}

TEST_RANKS(lanes_that_pool_their_copies_each_get_their_own, 1)
{
    run_seeds(rank, copy_by_each, THREADS, THREADS);
}

TEST_RANKS(a_warps_call_makes_one_copy_and_one_signal, 1)
{
    run_seeds(rank, copy_by_warp, 32, 1);
}
