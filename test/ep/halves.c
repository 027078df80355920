/* Tests calls in halves, with two micro-batches in flight and ranks that are far apart. */
#include <string.h>

#include "test/ep/fixture.h"

enum { CALLS = 2 * BATCHES };

/* Both batches' dispatches, and then their combines. */
struct round {
    struct fixture *fixture;
    ferry_ticket tickets[CALLS];
    bool is_in_flight[CALLS];
};

static struct round begin_round(struct fixture *fixture, struct plan first, struct plan second)
{
    batch_load(&fixture->batches[0], first, 0);
    batch_load(&fixture->batches[1], second, 0);
    return (struct round){.fixture = fixture};
}

static void overwrite(struct batch *batch, enum array array)
{
    memset(batch->expected + batch->layout.offset[array], 0x55, batch->layout.bytes[array]);
    batch_upload(batch, array);
}

/* The inputs that a sending half has read are overwritten at once. */
static void start(struct round *round, int call, bool is_whole)
{
    struct batch *batch = &round->fixture->batches[call % BATCHES];
    ferry_ticket *ticket = is_whole ? NULL : &round->tickets[call];
    round->is_in_flight[call] = !is_whole;
    if (call < BATCHES) {
        batch_dispatch(batch, ticket);
        overwrite(batch, TOKENS);
        overwrite(batch, INDICES);
        return;
    }
    batch_combine(batch, ticket, 0);
    overwrite(batch, RESULTS);
    overwrite(batch, SOURCES);
    overwrite(batch, RANGES);
}

static void receive(struct round *round, int call)
{
    if (call >= 0 && round->is_in_flight[call]) {
        CHECK_OK(ferry_ep_receive(round->fixture->ep, round->tickets[call], round->fixture->stream.handle));
        round->is_in_flight[call] = false;
    }
}

static void end_round(struct round *round)
{
    for (int call = 0; call < CALLS; call++)
        receive(round, call);
    for (int i = 0; i < BATCHES; i++)
        batch_check(&round->fixture->batches[i]);
}

/* A sending half that waited for a rank would never let this rank reach the barrier. */
static void meet_when_idle(const struct fixture *fixture)
{
    CHECK_OK(result_of(fixture, FERRY_OK));
    fixture_barrier(fixture);
}

/* The slow rank sends its first call after the others' second, and receives it after their fourth. */
static void run_ahead_of(struct fixture *fixture, int slow, uint64_t seed)
{
    struct round round = begin_round(fixture, full_plan(small_shape, seed), full_plan(small_shape, seed + 1));
    if (fixture->id == slow)
        meet_when_idle(fixture);
    start(&round, 0, false);
    start(&round, 1, false);
    meet_when_idle(fixture);
    receive(&round, 1);
    receive(&round, 0);
    start(&round, 2, false);
    start(&round, 3, false);
    if (fixture->id != slow)
        meet_when_idle(fixture);
    end_round(&round);
}

/* Each rank chooses for itself which calls it makes whole, when it receives, and when it pauses. */
static void run_at_random(struct fixture *fixture, uint64_t seed)
{
    const ferry_ep_shape other_shape = {7, 256, 4, 2};
    struct round round =
        begin_round(fixture, random_plan(small_shape, seed), random_plan(other_shape, ~seed));
    for (int call = 0; call < CALLS; call++) {
        const uint64_t choices = hash(hash(seed, (uint64_t)fixture->id), (uint64_t)call);
        receive(&round, call - 2);
        if (choices % 16 == 0)
            test_sleep_ms(2);
        start(&round, call, choices / 16 % 4 == 0);
        if (choices / 64 % 3 == 0)
            receive(&round, call);
        if (choices / 256 % 3 == 0)
            receive(&round, call - 1);
    }
    end_round(&round);
}

/* A rank that comes late itself waits for nobody, so the slow rank's delay grows until the others see it. */
static void count_the_wait_for(struct fixture *fixture, int slow)
{
    const int64_t earlier_ns = (int64_t)1 << 50, least_ns = 5000000;
    struct batch *batch = &fixture->batches[0];
    int have_seen[MOST_RANKS] = {0};
    for (unsigned delay_ms = 20; !have_seen[(slow + 1) % fixture->size]; delay_ms *= 2) {
        CHECK(delay_ms < 3000);
        batch_load(batch, (struct plan){small_shape, .keeps_statistics = true}, 0);
        int64_t *waits = (void *)(batch->expected + batch->layout.offset[WAITS]);
        waits[slow] = earlier_ns;
        batch_upload(batch, WAITS);
        meet_when_idle(fixture);
        if (fixture->id == slow)
            test_sleep_ms(delay_ms);
        batch_dispatch(batch, NULL);
        batch_check(batch);
        const int has_seen = waits[slow] >= earlier_ns + least_ns;
        CHECK_OK(ferry_allgather(fixture->comm, &has_seen, have_seen, sizeof(has_seen)));
    }
}

TEST_RANKS(two_micro_batches_are_exact_in_halves_with_a_slow_rank, 3)
{
    for (int island_size = 0; island_size <= 2; island_size += 2) {
        struct fixture fixture;
        CHECK(fixture_open(&fixture, rank, (struct setup){.island_size = island_size}));
        for (int slow = 0; slow < fixture.size; slow++)
            run_ahead_of(&fixture, slow, 2 * (uint64_t)slow);
        for (uint64_t seed = 0; seed < (suite.is_slow_machine ? 5U : 25U); seed++)
            run_at_random(&fixture, seed);
        count_the_wait_for(&fixture, 2);
        fixture_close(&fixture);
    }
}
