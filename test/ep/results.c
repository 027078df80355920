/* Compares whole calls with the reference, for every format, routing and load, and for many shapes. */
#include "test/ep/fixture.h"

static const ferry_ep_shape roomy_shape = {.max_tokens = 40, .hidden = 1152, .experts = 19, .top_k = 9};

static int up_to(int most, uint64_t bits)
{
    return (int)(bits % (uint64_t)most) + 1;
}

/* No call waits for the last one to be checked on other ranks, and each has another shape. */
static void try_random_shapes(struct fixture *fixture, uint64_t count)
{
    const ferry_ep_shape most = fixture->setup.largest;
    for (uint64_t i = 0; i < count; i++) {
        const uint64_t seed = hash(hash(i, (uint64_t)fixture->size), (uint64_t)fixture->setup.island_size);
        const ferry_ep_shape shape = {up_to(most.max_tokens, hash(seed, 10)),
                                      128 * up_to(most.hidden / 128, hash(seed, 11)),
                                      up_to(most.experts, hash(seed, 12)), up_to(most.top_k, hash(seed, 13))};
        step(fixture, random_plan(shape, seed), 0);
    }
}

static void try_every_routing_and_load(struct fixture *fixture)
{
    uint64_t seed = 0;
    for (enum routing routing = ROUTE_ANYWHERE; routing < ROUTINGS; routing++) {
        for (enum load load = LOAD_FULL; load < LOADS; load++, seed++) {
            struct plan plan = full_plan(small_shape, seed);
            plan.format = (enum ferry_ep_format)(((int)routing + (int)load) % FORMATS);
            plan.routing = routing;
            plan.load = load;
            step(fixture, plan, 0);
        }
    }
}

/* The most that one rank can be sent, in an ep that has just the scratch memory for it. */
static void fill_the_scratch_memory(struct fixture *fixture)
{
    for (uint64_t format = FERRY_EP_BF16; format <= FERRY_EP_FP8; format++) {
        struct plan plan = full_plan(fixture->setup.largest, format);
        plan.routing = ROUTE_ONE_RANK;
        step(fixture, plan, 0);
    }
}

static void repeat_calls(struct fixture *fixture)
{
    struct batch *batch = &fixture->batches[0];
    struct plan plan = full_plan(small_shape, 77);
    plan.keeps_statistics = true;
    batch_load(batch, plan, 0);
    for (int i = 0; i < 3; i++)
        batch_dispatch(batch, NULL);
    CHECK_OK(ferry_ep_barrier(fixture->ep, fixture->stream.handle));
    for (int i = 0; i < 3; i++)
        batch_combine(batch, NULL, 0);
    batch_check(batch);
}

static void try_everything(const struct rank *rank, struct setup setup)
{
    struct fixture fixture;
    setup.largest = roomy_shape;
    if (!fixture_open(&fixture, rank, setup))
        return;
    try_every_routing_and_load(&fixture);
    fill_the_scratch_memory(&fixture);
    repeat_calls(&fixture);
    try_random_shapes(&fixture, suite.is_slow_machine ? 4 : 12);
    fixture_close(&fixture);
}

TEST_RANKS(results_are_exact_with_one_to_four_ranks, 4)
{
    for (int ranks = 1; ranks <= rank->size; ranks++)
        try_everything(rank, (struct setup){.ranks = ranks});
}

TEST_RANKS(results_are_exact_with_near_and_far_peers, 4)
{
    try_everything(rank, (struct setup){.island_size = 2});
    try_everything(rank, (struct setup){.ranks = 3, .island_size = 2, .options.blocks = 1});
    try_everything(rank, (struct setup){.ranks = 2, .island_size = 1, .options.blocks = 3});
}

static void try_shape(const struct rank *rank, ferry_ep_shape shape, uint64_t formats)
{
    struct fixture fixture;
    CHECK(fixture_open(&fixture, rank, (struct setup){.largest = shape, .has_one_batch = true}));
    for (uint64_t format = 0; format < formats; format++)
        step(&fixture, full_plan(shape, format), 0);
    fixture_close(&fixture);
}

STRESS;
TEST_RANKS(results_are_exact_with_eight_ranks, 8)
{
    try_shape(rank, small_shape, FORMATS);
    try_shape(rank, (ferry_ep_shape){6, 256, 3, 2}, 2); /* five ranks have no expert */
}

static void try_two_islands(struct rank *rank)
{
    const ferry_ep_shape shape = {3, 128, 256, 8};
    struct fixture fixture;
    CHECK(fixture_open(&fixture, rank,
                       (struct setup){.island_size = 8, .largest = shape, .has_one_batch = true}));
    for (uint64_t seed = 0; seed < 3; seed++)
        step(&fixture, full_plan(shape, seed), 0);
    fixture_close(&fixture);
}

STRESS;
TEST(results_are_exact_with_sixteen_ranks_in_two_islands)
{
    if (suite.has_gpu)
        test_skip("so many ranks are slow to start on one GPU");
    run_ranks(16, NULL, try_two_islands);
}

STRESS;
TEST_RANKS(results_are_exact_at_a_models_size_and_at_the_limits, 2)
{
    try_shape(rank, (ferry_ep_shape){suite.gpu_posts ? 128 : 8, 7168, 64, 8}, 2);
    try_shape(rank, (ferry_ep_shape){1, 128, 1, 1}, FORMATS);
    try_shape(rank, (ferry_ep_shape){3, 128, 4096, 32}, 2);
    try_shape(rank, (ferry_ep_shape){16384, 128, 2, 2}, 1);
    try_shape(rank, (ferry_ep_shape){1, 1 << 20, 2, 2}, 2);
}
