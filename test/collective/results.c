/* Tests that every collective matches the reference, for any number of ranks, islands and kind of memory. */
#include <stdlib.h>
#include <string.h>

#include "collective/coll.h"
#include "test/collective/sweeps.h"

static void sweep_all(const struct rank *rank, struct setup setup)
{
    struct fixture fixture = fixture_open(rank, setup);
    sweep_arithmetic(&fixture);
    sweep_layouts(&fixture);
    sweep_other_collectives(&fixture);
    sweep_transfers(&fixture);
    fixture_close(&fixture);
}

#define TEST_SWEEPS(name, ranks, islands_of)                          \
    TEST_RANKS(name, ranks)                                           \
    {                                                                 \
        sweep_all(rank, (struct setup){.island_size = (islands_of)}); \
    }

TEST_SWEEPS(every_call_with_one_rank, 1, 0)
TEST_SWEEPS(every_call_with_two_ranks, 2, 0)
TEST_SWEEPS(every_call_with_three_ranks, 3, 0)
TEST_SWEEPS(every_call_with_four_ranks, 4, 0)
STRESS;
TEST_SWEEPS(every_call_with_eight_ranks, 8, 0)
TEST_SWEEPS(every_call_across_islands_of_one, 3, 1)
TEST_SWEEPS(every_call_across_islands_of_two, 4, 2)
TEST_SWEEPS(every_call_on_islands_of_three_three_and_two, 8, 3)

/* Short enough for an emulated network. */
TEST_RANKS(a_few_calls_across_islands_of_one_and_uneven_ones, 3)
{
    for (int island_size = 1; island_size <= 2; island_size++) {
        struct fixture fixture = fixture_open(rank, (struct setup){.island_size = island_size});
        sweep_briefly(&fixture, 251);
        run_and_check(&fixture,
                      (struct test_call){.type = FERRY_I32, .count = SEVERAL_ROUNDS / 8, .blocks = 1});
        fixture_close(&fixture);
    }
}

/* So many islands cannot be started, so these two get slots as short as theirs would be. */
TEST_RANKS(parts_that_fit_in_no_slot_go_by_roots_across_islands_of_three_and_one, 4)
{
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = 3});
    struct batch batch = {.fixture = &fixture};
    const size_t count = 19;
    uint64_t unused[4];
    const ferry_collective call = {
        .kind = FERRY_ALLGATHER, .type = FERRY_U8, .input = &count, .output = unused, .count = sizeof(count)};
    struct ferry_plan plan;
    fixture.coll->dev.rail_slots.part_bytes = FERRY_SIGNATURE_BYTES + 2 * sizeof(ferry_vector);
    CHECK_OK(ferry_plan_make(fixture.coll, &call, &plan));
    CHECK(plan.goes_by_roots);
    for (size_t turn = 0; turn < (size_t)2 * LAYOUTS; turn++) {
        const struct test_call test = {.kind = turn < LAYOUTS ? FERRY_REDUCE_SCATTER : FERRY_ALLGATHER,
                                       .type = turn % 2 ? FERRY_F32 : FERRY_BF16,
                                       .reduction = (enum ferry_reduction)(turn % REDUCTIONS),
                                       .count = turn % 3 ? count : 16};
        batch_add(&batch, with_layout(test, turn));
    }
    batch_run(&batch);
    fixture_close(&fixture);
}

TEST_RANKS(every_kind_of_memory_works, 2)
{
    static const enum memory_kind kinds[] = {MEMORY_PAGEABLE, MEMORY_PINNED, MEMORY_MANAGED, MEMORY_POOL,
                                             MEMORY_SEGMENTS};
    for (size_t i = 0; i < (suite.gpu_posts ? COUNT_OF(kinds) : 1); i++) {
        struct fixture fixture =
            fixture_open(rank, (struct setup){.has_user_kind = true, .user_kind = kinds[i]});
        sweep_briefly(&fixture, 1009);
        sweep_briefly(&fixture, SEVERAL_ROUNDS / 2);
        run_and_check(
            &fixture,
            (struct test_call){.type = FERRY_F32, .count = 50021, .input = IN_MIXED, .output = IN_MIXED});
        if (kinds[i] == MEMORY_PAGEABLE)
            sweep_transfers(&fixture);
        fixture_close(&fixture);
    }
}

/* From rank 0, which is in the process of the case. */
static char why_no_multicast[sizeof((ferry_coll_info){0}.reason)];

static void sweep_multicast(struct fixture *fixture)
{
    struct batch batch = {.fixture = fixture};
    for (size_t turn = 0; turn < (size_t)TYPES * REDUCTIONS; turn++) {
        const struct test_call test = {.type = (enum ferry_datatype)(turn % TYPES),
                                       .reduction = (enum ferry_reduction)(turn / TYPES),
                                       .algorithm = FERRY_ALGORITHM_MULTICAST,
                                       .count = 100003};
        batch_add(&batch, with_layout(test, 0));
        batch_add(&batch, with_layout(test, turn));
    }
    batch_run(&batch);
}

static void try_multicast(struct rank *rank)
{
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = 0});
    const ferry_coll_info info = fixture.info;
    if (info.has_multicast)
        sweep_multicast(&fixture);
    fixture_close(&fixture);
    if (rank->id == 0 && !info.has_multicast)
        memcpy(why_no_multicast, info.reason, sizeof(info.reason));
}

TEST(the_switch_reduces_where_there_is_multicast)
{
    run_ranks(2, NULL, try_multicast);
    if (why_no_multicast[0])
        test_skip(why_no_multicast);
}

static void sum_many_bytes(struct rank *rank)
{
    const size_t count = ((size_t)1 << 31) + 100003;
    const size_t stretch = (size_t)ARENA_BYTES / PERIOD * PERIOD;
    const struct inputs inputs = {ASSORTED, FERRY_U8, rank->size, 1};
    const struct reduction how = {FERRY_U8, FERRY_SUM, rank->size, rank->size, {0}};
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = 0});
    ferry_team *team = NULL;
    ferry_team_info info;
    CHECK_OK(ferry_coll_register(fixture.coll, NULL, count + 1, &team));
    CHECK_OK(ferry_team_query(team, &info));
    unsigned char *data = info.buffer;
    inputs_write(&inputs, rank->id, 0, stretch, fixture.before);
    for (size_t at = 0; at <= count; at += stretch)
        stream_copy(&fixture.stream, data + at, fixture.before,
                    count + 1 - at < stretch ? count + 1 - at : stretch);
    stream_finish(&fixture.stream);
    barrier(rank);
    CHECK_OK(fixture_result(&fixture, ferry_coll_allreduce(fixture.coll, data, data, count, FERRY_U8,
                                                           FERRY_SUM, fixture.stream.handle)));
    inputs_write_reduced(&inputs, &how, 0, stretch, fixture.before);
    for (size_t at = 0; at < count; at += stretch) {
        const size_t bytes = count - at < stretch ? count - at : stretch;
        stream_copy(&fixture.stream, fixture.after, data + at, bytes);
        stream_finish(&fixture.stream);
        if (memcmp(fixture.after, fixture.before, bytes) == 0)
            continue;
        const size_t wrong = first_difference(data + at, fixture.before, bytes);
        report_mismatch(&fixture, "a u8 sum of %zu in a team: index %zu is %#x, not %#x", count, at + wrong,
                        fixture.after[wrong], fixture.before[wrong]);
    }
    harness_copy(suite.has_gpu, fixture.after, data + count, 1);
    CHECK_EQUAL(fixture.after[0], inputs_element(&inputs, rank->id, count));
    CHECK_OK(ferry_team_destroy(team));
    fixture_close(&fixture);
}

STRESS;
TEST(a_count_can_be_over_two_to_the_31)
{
    if (TEST_IS_SANITIZED || getenv("TEST_SLOW_MACHINE"))
        test_skip("4 GiB take too long here");
    run_ranks(2, NULL, sum_many_bytes);
}

/* Too long for the root to serve all ranks itself, and several rounds for its one block. */
TEST_RANKS(a_long_reduce_or_broadcast_goes_by_slices_with_three_ranks, 3)
{
    struct fixture fixture = fixture_open(rank, (struct setup){0});
    struct batch batch = {.fixture = &fixture};
    for (size_t turn = 0; turn < (size_t)2 * LAYOUTS; turn += TEST_IS_SANITIZED ? 3 : 1) {
        const struct test_call test = {.kind = turn < LAYOUTS ? FERRY_REDUCE : FERRY_BROADCAST,
                                       .type = FERRY_F32,
                                       .count = 400003 + turn,
                                       .root = (int)(turn % (size_t)rank->size),
                                       .blocks = turn % 4 == 1 ? 0 : 1};
        batch_add(&batch, with_layout(test, turn));
    }
    batch_run(&batch);
    fixture_close(&fixture);
}
