/* Tests the situations in which a collective could mistake stale data for new, or data for a flag. */

#include "test/collective/kernels.h"
#include "test/collective/sweeps.h"

/* Calls of every kind and size follow each other on the same buffers, while one rank or another lags. */
static void check_nothing_is_stale(struct fixture *fixture)
{
    static const size_t counts[] = {8, 509, 14336, 3, 70001, 2048};
    static const enum ferry_datatype types[] = {FERRY_I16, FERRY_U32, FERRY_BF16, FERRY_F32};
    enum ferry_algorithm algorithms[4];
    const size_t usable = usable_algorithms(fixture, algorithms);
    struct stream competitor = stream_create(suite.gpu_posts);
    struct batch batch = {.fixture = fixture, .reuses_buffers = true};
    const uint64_t calls = TEST_IS_SANITIZED ? 60 : fixture->rank->rounds;
    barrier(fixture->rank);
    for (uint64_t turn = 0; turn < calls; turn++) {
        const uint64_t random = scramble(turn, 0);
        struct test_call test = {.kind = turn % 3 ? FERRY_ALLREDUCE
                                                  : (enum ferry_collective_kind)(random % FERRY_BARRIER),
                                 .type = types[turn % COUNT_OF(types)],
                                 .count = counts[(random >> 8) % COUNT_OF(counts)],
                                 .root = (int)((random >> 16) % (uint64_t)fixture->rank->size),
                                 .blocks = (int)((random >> 24) % 4),
                                 .delay_us = (random >> 32) % 3 ? 0 : 200};
        if (test.kind == FERRY_ALLREDUCE)
            test.algorithm = algorithms[(random >> 40) % usable];
        batch.competitor = suite.gpu_posts && turn > calls / 2 ? &competitor : NULL;
        batch_add(&batch, with_layout(test, (random >> 48) % 5));
    }
    batch_run(&batch);
    stream_finish(&competitor);
    stream_destroy(&competitor);
}

static void check_every_16_bit_float(struct fixture *fixture)
{
    enum ferry_algorithm algorithms[4];
    const size_t forced = usable_algorithms(fixture, algorithms) - 1;
    struct batch batch = {.fixture = fixture};
    for (size_t turn = 0; turn < 4 * forced; turn++) {
        const struct test_call test = {.type = turn % 2 ? FERRY_F16 : FERRY_BF16,
                                       .algorithm = algorithms[turn / 4],
                                       .count = HALF_PATTERNS,
                                       .is_reproducible = true,
                                       .data = turn / 2 % 2 ? EVERY_PATTERN : LONE_PATTERNS};
        batch_add(&batch, with_layout(test, turn % 3));
    }
    batch_add(&batch,
              (struct test_call){
                  .kind = FERRY_ALLGATHER, .type = FERRY_F16, .count = HALF_PATTERNS, .data = EVERY_PATTERN});
    batch_run(&batch);
}

/* One seed makes every row the same, and the reference knows nothing of sizes or offsets. */
static void check_rows_repeat(struct fixture *fixture)
{
    static const size_t rows[] = {1, 2, 7, 32, TEST_IS_SANITIZED ? 70 : 300};
    static const enum ferry_datatype types[] = {FERRY_BF16, FERRY_F16, FERRY_F32};
    struct batch batch = {.fixture = fixture};
    for (size_t turn = 0; turn < COUNT_OF(rows) * COUNT_OF(types); turn++) {
        const struct test_call test = {.type = types[turn % COUNT_OF(types)],
                                       .count = rows[turn / COUNT_OF(types)] * PERIOD,
                                       .blocks = (int)(turn % 4),
                                       .is_reproducible = !fixture->setup.is_reproducible,
                                       .seed = 5};
        batch_add(&batch, with_layout(test, turn));
    }
    batch_run(&batch);
}

/* Each rank in turn is late. All ranks are on one machine, and so share a clock. */
static void check_barrier_waits(struct fixture *fixture)
{
    const struct rank *rank = fixture->rank;
    uint64_t finished_ns[MOST_RANKS];
    for (int late = 0; late < rank->size; late++) {
        struct spin_arguments delay = {5000000};
        const uint64_t start_ns = ferry_now_ns();
        if (rank->id == late)
            stream_launch(&fixture->stream, &spin_kernel, (struct shape){true, 1, 1}, &delay);
        CHECK_OK(fixture_result(fixture, ferry_coll_barrier(fixture->coll, fixture->stream.handle)));
        const uint64_t now_ns = ferry_now_ns();
        CHECK_OK(ferry_allgather(rank->comm, &now_ns, finished_ns, sizeof(now_ns)));
        /* With a margin, because a GPU has a clock of its own. */
        for (int other = 0; rank->id == late && other < rank->size; other++)
            if (finished_ns[other] < start_ns + delay.span_ns / 10 * 9)
                report_mismatch(fixture, "rank %d left a barrier before this one came", other);
    }
}

static void check_hazards(const struct rank *rank, struct setup setup)
{
    struct fixture fixture = fixture_open(rank, setup);
    check_nothing_is_stale(&fixture);
    check_every_16_bit_float(&fixture);
    check_rows_repeat(&fixture);
    check_barrier_waits(&fixture);
    fixture_close(&fixture);
}

TEST_RANKS(late_ranks_odd_values_and_other_batch_sizes_change_no_bit, 3)
{
    check_hazards(rank, (struct setup){.island_size = 0});
}

TEST_RANKS(late_ranks_odd_values_and_other_batch_sizes_keep_every_bit_across_islands, 3)
{
    check_hazards(rank, (struct setup){.island_size = 2, .blocks = 5, .is_reproducible = true});
}

/*
 * A flag comes back to the same buffer after 30 calls. One rank is late for the long ones. The first two are
 * also calls that wipe, so their packets stay for as long as any can.
 */
static void cycle_through_flags(struct rank *rank)
{
    enum { CYCLE = 30, CYCLES = 15 }; /* so that the long calls meet the wipes in every phase */
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = 0});
    struct batch batch = {.fixture = &fixture, .reuses_buffers = true};
    for (size_t turn = 0; turn < CYCLES * CYCLE + 2; turn++) {
        const bool is_long = turn % CYCLE < 2;
        const struct test_call test = {.type = FERRY_BF16,
                                       .algorithm =
                                           turn % 2 ? FERRY_ALGORITHM_TWO_SHOT : FERRY_ALGORITHM_ONE_SHOT,
                                       .count = is_long ? 7001 : 5,
                                       .blocks = 1,
                                       .delay_us = is_long ? 200 : 0};
        batch_add(&batch, with_layout(test, turn));
    }
    batch_run(&batch);
    fixture_close(&fixture);
}

TEST(packets_in_host_memory_do_not_outlast_their_flag)
{
    if (!suite.gpu_posts || suite_options().p2p_level != FERRY_P2P_LEVEL_NONE)
        test_skip("only GPUs without peer access have such packets");
    run_ranks(4, NULL, cycle_through_flags);
}

/* Long calls and short ones alternate, so that old flags stay behind in the scratch. */
static void cross_counter(const struct rank *rank, uint64_t edge, int island_size)
{
    struct fixture fixture =
        fixture_open(rank, (struct setup){.island_size = island_size, .counter_start = edge - 5});
    enum ferry_algorithm algorithms[4];
    usable_algorithms(&fixture, algorithms);
    struct batch batch = {.fixture = &fixture, .reuses_buffers = true};
    for (size_t turn = 0; turn < 24; turn++) {
        const struct test_call test = {.type = FERRY_U32,
                                       .algorithm = algorithms[turn >= 12 && turn % 2],
                                       .count = turn % 3 ? 11 : 40009,
                                       .delay_us = 100};
        batch_add(&batch, with_layout(test, 0));
    }
    batch_run(&batch);
    sweep_briefly(&fixture, 251);
    if (suite.gpu_posts)
        sweep_transfers(&fixture);
    fixture_close(&fixture);
}

TEST_RANKS(counters_run_across_every_edge, 2)
{
    static const uint64_t edges[] = {(uint64_t)1 << 30, (uint64_t)1 << 31, (uint64_t)1 << 32, 0};
    for (size_t i = 0; i < COUNT_OF(edges); i++)
        cross_counter(rank, edges[i], 0);
    cross_counter(rank, 0, 1);
}

/* The proxy copies all through the capture: this thread waits for it there. */
static stream_graph capture_beside_copies(const struct batch *batch)
{
    enum { HALF = 4096, COPIES = 50 };
    const struct rank *rank = batch->fixture->rank;
    const ferry_channel_options on_host = {.poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    const struct buffer data = share_data(rank, (size_t)2 * HALF);
    const ferry_port port = ferry_channel_port(open_with(rank, rank->id, on_host));
    stream_begin_capture(&batch->fixture->stream);
    for (int i = 0; i < COPIES; i++)
        CHECK_OK(ferry_put(&port, data.ref, HALF, data.ref, 0, HALF));
    batch_queue(batch);
    CHECK_OK(ferry_put(&port, data.ref, HALF, data.ref, 0, HALF));
    CHECK_OK(ferry_flush(&port));
    return stream_end_capture(&batch->fixture->stream);
}

static void replay(const struct rank *rank, int island_size, uint64_t replays)
{
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = island_size});
    enum ferry_algorithm algorithms[4];
    const size_t usable = usable_algorithms(&fixture, algorithms);
    struct batch batch = {.fixture = &fixture, .reuses_buffers = true};
    for (size_t turn = 0; turn < 2 * usable; turn++)
        batch_add(&batch, with_layout((struct test_call){.type = FERRY_I32,
                                                         .algorithm = algorithms[turn / 2],
                                                         .count = turn % 2 ? 61 : 9001},
                                      turn));
    /* In one island these are dense packets, and the first replay clears their parts. */
    batch_add(&batch, (struct test_call){.type = FERRY_F32,
                                         .algorithm = algorithms[1],
                                         .count = 9000,
                                         .input = IN_PLAIN,
                                         .output = IN_PLAIN});
    batch_add(&batch, (struct test_call){.type = FERRY_BF16,
                                         .reduction = FERRY_PREMULTIPLIED_SUM,
                                         .count = 127,
                                         .has_factor_on_stream = true});
    for (enum ferry_collective_kind kind = FERRY_REDUCE; kind < FERRY_BARRIER; kind++)
        batch_add(&batch,
                  with_layout((struct test_call){.kind = kind, .type = FERRY_U16, .count = 37}, kind));
    batch_write_inputs(&batch);
    stream_graph graph = capture_beside_copies(&batch);
    for (uint64_t turn = 0; turn < replays; turn++) {
        for (size_t i = 0; i < batch.count; i++)
            batch.entries[i].test.seed = ++fixture.seeds;
        batch_write_inputs(&batch);
        /* One direct call shifts whatever alternates from call to call. One rank may replay, another call. */
        if (turn % 3 == 0)
            CHECK_OK(ferry_coll_allreduce(fixture.coll, fixture_arena(&fixture, IN_TEAM),
                                          fixture_arena(&fixture, IN_TEAM), 64, FERRY_I32, FERRY_SUM,
                                          fixture.stream.handle));
        if (turn % 16 == (uint64_t)rank->id)
            batch_queue(&batch);
        else
            stream_replay(&fixture.stream, graph);
        batch_verify(&batch);
    }
    stream_graph_destroy(graph);
    fixture_close(&fixture);
}

static void replay_on_any_islands(struct rank *rank)
{
    if (!suite.is_network)
        replay(rank, 0, rank->rounds * 11 / 5);
    replay(rank, 2, rank->rounds / 5);
}

TEST(graphs_replay_with_new_input_among_direct_calls_and_across_islands)
{
    if (!suite.gpu_posts || !suite.processes)
        test_skip("a global capture needs GPU ranks with a process each");
    run_ranks(3, NULL, replay_on_any_islands);
}
