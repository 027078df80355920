/* Tests the masks that the caller sets, resets, and ranks that are silent at the deadline. */
#include "test/ep/fixture.h"

static void set_mask(const struct fixture *fixture, int rank, bool is_masked)
{
    CHECK_OK(ferry_ep_set_mask(fixture->ep, rank, is_masked, fixture->stream.handle));
}

static void take_steps_without(struct fixture *fixture, rank_set absent, uint64_t seed)
{
    for (uint64_t i = 0; i < 3; i++)
        step(fixture, full_plan(small_shape, seed + i), absent);
}

static void reset_and_go_on(struct fixture *fixture, uint64_t seed)
{
    stream_finish(&fixture->stream);
    fixture_barrier(fixture);
    CHECK_OK(ferry_ep_reset(fixture->ep, fixture->stream.handle));
    take_steps_without(fixture, 0, seed);
    check_masks(fixture, 0);
}

static void mask_a_pair(struct fixture *fixture, int one, int other)
{
    const int masked = fixture->id == one ? other : fixture->id == other ? one : FERRY_NONE;
    const rank_set absent = masked == FERRY_NONE ? 0 : 1U << masked;
    if (absent)
        set_mask(fixture, masked, true);
    take_steps_without(fixture, absent, 10);
    check_masks(fixture, absent);
    if (absent)
        set_mask(fixture, masked, false);
    take_steps_without(fixture, 0, 20);
    check_masks(fixture, 0);
}

/* The masked rank masks itself too, and so runs ahead or falls behind as it likes. */
static void mask_everywhere(struct fixture *fixture, int masked)
{
    set_mask(fixture, masked, true);
    take_steps_without(fixture, fixture->id == masked ? ~0U : 1U << masked, 30);
    set_mask(fixture, masked, false);
    take_steps_without(fixture, 0, 40);
}

static void mask_a_rank_that_misses_calls(struct fixture *fixture, int masked)
{
    if (fixture->id != masked) {
        set_mask(fixture, masked, true);
        take_steps_without(fixture, 1U << masked, 50);
        CHECK_OK(ferry_ep_barrier(fixture->ep, fixture->stream.handle));
        check_masks(fixture, 1U << masked);
    }
    reset_and_go_on(fixture, 60);
}

static void mask_between_dispatch_and_combine(struct fixture *fixture, int masked)
{
    struct batch *batch = &fixture->batches[0];
    batch_load(batch, full_plan(small_shape, 70), 0);
    batch_dispatch(batch, NULL);
    if (fixture->id != masked) {
        set_mask(fixture, masked, true);
        batch_combine(batch, NULL, 1U << masked);
    }
    batch_check(batch);
    reset_and_go_on(fixture, 80);
}

static void mask_between_halves(struct fixture *fixture, int masked)
{
    struct batch *batch = &fixture->batches[0];
    ferry_ticket ticket;
    if (fixture->id != masked) {
        batch_load(batch, full_plan(small_shape, 90), 1U << masked);
        batch_dispatch(batch, &ticket);
        set_mask(fixture, masked, true);
        CHECK_OK(ferry_ep_receive(fixture->ep, ticket, fixture->stream.handle));
        set_mask(fixture, masked, false);
        batch_combine(batch, NULL, 1U << masked);
        check_masks(fixture, 1U << masked);
    }
    reset_and_go_on(fixture, 100);
}

/* Rank 0 has no call in flight, rank 1 has one, and the others have two. */
static void give_up_calls(struct fixture *fixture)
{
    ferry_ticket tickets[BATCHES] = {{0}};
    for (int i = 0; i < BATCHES && i < fixture->id; i++) {
        batch_load(&fixture->batches[i], full_plan(small_shape, 110 + (uint64_t)i), 0);
        batch_dispatch(&fixture->batches[i], &tickets[i]);
    }
    reset_and_go_on(fixture, 120);
    if (fixture->id > 0)
        CHECK_STATUS(ferry_ep_receive(fixture->ep, tickets[0], fixture->stream.handle), FERRY_ERR_ARGUMENT);
}

TEST_RANKS(masked_ranks_drop_out_and_come_back, 4)
{
    for (int island_size = 0; island_size <= 2; island_size += 2) {
        struct fixture fixture;
        CHECK(fixture_open(&fixture, rank, (struct setup){.island_size = island_size}));
        mask_a_pair(&fixture, 0, 1);
        mask_a_pair(&fixture, 1, 3);
        mask_everywhere(&fixture, 2);
        mask_a_rank_that_misses_calls(&fixture, 0);
        mask_between_dispatch_and_combine(&fixture, 3);
        mask_between_halves(&fixture, 1);
        give_up_calls(&fixture);
        fixture_close(&fixture);
    }
}

static void time_out(const struct rank *rank)
{
    struct fixture fixture;
    if (!fixture_open(&fixture, rank, (struct setup){.ranks = 2, .options.timeout_ms = 100}))
        return;
    struct batch *batch = &fixture.batches[0];
    if (fixture.id == 0) {
        batch_load(batch, full_plan(small_shape, 1), 0);
        CHECK_FAILS(
            result_of(&fixture, ferry_ep_dispatch(fixture.ep, &batch->dispatch, fixture.stream.handle)),
            FERRY_ERR_TIMEOUT, "rank 1");
        batch_check_failed_dispatch(batch);
    }
    fixture_close(&fixture);
}

/*
 * Rank 1 is silent. Rank 2 knows that and runs ahead, and must not mask rank 0 for waiting out the deadline.
 * That is one which no live rank misses, and the case takes as long.
 */
static void mask_at_the_deadline(const struct rank *rank)
{
    const ferry_ep_options options = {.masks_failures = true,
                                      .timeout_ms = suite.is_slow_machine ? 5000 : 2000};
    struct fixture fixture;
    CHECK(fixture_open(&fixture, rank, (struct setup){.options = options}));
    step(&fixture, full_plan(small_shape, 0), 0);
    if (fixture.id == 2)
        set_mask(&fixture, 1, true);
    if (fixture.id != 1) {
        take_steps_without(&fixture, 1U << 1, 1);
        if (fixture.id == 0)
            set_mask(&fixture, 1, false);
        check_masks(&fixture, 1U << 1);
    }
    reset_and_go_on(&fixture, 4);
    fixture_close(&fixture);
}

STRESS;
TEST_RANKS(a_silent_rank_is_an_error_or_else_is_masked_until_a_reset, 3)
{
    time_out(rank);
    mask_at_the_deadline(rank);
}
