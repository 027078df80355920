/* Tests the orders of sends and receives that must complete. A deadlock would show as FERRY_ERR_TIMEOUT. */
#include <stdlib.h>

#include "collective/coll.h"
#include "test/collective/sweeps.h"

enum { KIB = 1 << 10, HALF = ARENA_BYTES / 2 };

/* Messages are sent from the first half of the memory, and received at the same offsets of the second. */
struct link {
    struct fixture *fixture;
    unsigned char *data;
    int to, from;
};

static struct link open_link(struct fixture *fixture, int distance)
{
    const struct rank *rank = fixture->rank;
    return (struct link){fixture, fixture_arena(fixture, IN_PLAIN), (rank->id + distance) % rank->size,
                         (rank->id + rank->size - distance) % rank->size};
}

/* Collective. Writes new data to send. */
static void refill(const struct link *link, size_t bytes)
{
    fill(link->data, bytes, ++link->fixture->seeds * 64 + (uint64_t)link->fixture->rank->id);
    barrier(link->fixture->rank);
}

static bool has_received(const struct link *link, size_t bytes)
{
    CHECK_OK(fixture_result(link->fixture, FERRY_OK));
    return holds(link->data + HALF, bytes, link->fixture->seeds * 64 + (uint64_t)link->from, 0);
}

static ferry_transfer transfer_of(const struct link *link, bool receives, size_t index, size_t bytes)
{
    return (ferry_transfer){receives ? link->from : link->to, receives,
                            link->data + (receives ? HALF : 0) + index * bytes, bytes};
}

static void move_one(const struct link *link, bool receives, size_t index, size_t bytes)
{
    const ferry_transfer transfer = transfer_of(link, receives, index, bytes);
    CHECK_OK(ferry_coll_exchange(link->fixture->coll, &transfer, 1, link->fixture->stream.handle));
}

/* ---- Sends that complete before their receives ---- */

static void send_first(const struct link *link, size_t count, size_t bytes, bool has_collectives_between)
{
    refill(link, count * bytes);
    for (size_t i = 0; i < count; i++)
        move_one(link, false, i, bytes);
    CHECK_OK(fixture_result(link->fixture, FERRY_OK));
    barrier(link->fixture->rank);
    for (enum ferry_collective_kind kind = 0; kind < FERRY_BARRIER && has_collectives_between; kind++)
        run_and_check(link->fixture,
                      (struct test_call){.kind = kind, .type = FERRY_U8, .count = 101, .seed = 1});
    for (size_t i = 0; i < count; i++)
        move_one(link, true, i, bytes);
    CHECK(has_received(link, count * bytes));
}

static void send_first_every_way(struct fixture fixture)
{
    const struct link link = open_link(&fixture, 1);
    send_first(&link, 3, 64, false);
    send_first(&link, 300, 4, false);
    send_first(&link, 100, 4 * KIB + 1, false);
    if (fixture.info.blocks != 2)
        send_first(&link, 1, 1024 * KIB, false);
    /* Wherever in the buffer they start. */
    for (size_t turn = 0; turn < 4; turn++) {
        send_first(&link, 1, 9000 + turn * 37001, false);
        send_first(&link, 12, 64 * KIB, false);
    }
    send_first(&link, 5, 20 * KIB, true);
    fixture_close(&fixture);
}

TEST_RANKS(sends_complete_unreceived_and_collectives_pass_them, 3)
{
    send_first_every_way(fixture_open(rank, (struct setup){0}));
}

TEST_RANKS(sends_complete_unreceived_across_islands_too, 3)
{
    send_first_every_way(fixture_open(rank, (struct setup){.island_size = 2}));
}

/*
 * The ranks need not have the same number of NICs. Only large jobs get send buffers that are shorter than
 * their rings, so two ranks shorten theirs here, to one record and to two.
 */
TEST_RANKS(sends_take_several_nics_and_short_buffers_across_islands_too, 3)
{
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = 1, .nics = 3 - rank->id});
    for (int purpose = 0; purpose < FERRY_PURPOSES && rank->id > 0; purpose++)
        fixture.coll->p2p[purpose].send_bufs.usual.part_bytes = (uint32_t)rank->id * FERRY_MAX_RECORD;
    sweep_transfers(&fixture);
    sweep_briefly(&fixture, SEVERAL_ROUNDS / 2);
    send_first_every_way(fixture);
}

/* Beyond 16 ranks, only some pairs have room for a dozen long sends. The fixture takes too few ranks. */
static void send_first_among_many(struct rank *rank)
{
    const ferry_coll_options options = {.side = FERRY_SIDE_HOST};
    struct fixture fixture = {.rank = rank, .stream = stream_create(false)};
    unsigned char *data = harness_alloc(ARENA_BYTES, 1);
    CHECK_OK(ferry_coll_create(rank->comm, &options, &fixture.coll));
    static const int distances[] = {1, 3, 8, 14, 17};
    for (size_t i = 0; i < COUNT_OF(distances); i++) {
        const struct link link = {&fixture, data, (rank->id + distances[i]) % rank->size,
                                  (rank->id + rank->size - distances[i]) % rank->size};
        send_first(&link, 12, distances[i] == 3 ? 4 * KIB : 64 * KIB, false);
    }
    CHECK_OK(ferry_coll_query(fixture.coll, &fixture.info));
    CHECK(fixture.info.scratch_bytes < 64 << 20);
    CHECK_OK(ferry_coll_destroy(fixture.coll));
    stream_destroy(&fixture.stream);
    free(data);
}

STRESS;
TEST(sends_complete_unreceived_among_many_ranks)
{
    ferry_options options = suite_options();
    if (suite.has_gpu)
        test_skip("the buffers are the same for CPU ranks, which start more quickly");
    run_ranks(18, &options, send_first_among_many);
    options.island_size = 4;
    run_ranks(18, &options, send_first_among_many);
}

TEST_RANKS(long_sends_with_three_ranks_keep_their_order_among_short_ones, 3)
{
    struct fixture fixture = fixture_open(rank, (struct setup){0});
    const struct link link = open_link(&fixture, 1);
    sweep_long_transfers(&fixture);
    send_first(&link, 3, 200 * KIB + 1, true);
    fixture_close(&fixture);
}

/* ---- A group of any size makes progress as a whole ---- */

enum answer { EACH_IN_TURN, AFTER_ALL, BEFORE_ALL, ANSWERS };

static void exchange_pairs(const struct link *link, size_t pairs, size_t bytes)
{
    ferry_transfer *transfers = harness_alloc(2 * pairs, sizeof(*transfers));
    for (size_t i = 0; i < 2 * pairs; i++)
        transfers[i] = transfer_of(link, i % 2 == 1, i / 2, bytes);
    CHECK_OK(ferry_coll_exchange(link->fixture->coll, transfers, 2 * pairs, link->fixture->stream.handle));
    free(transfers);
}

static void answer_singly(const struct link *link, size_t pairs, size_t bytes, enum answer answer)
{
    for (size_t i = 0; i < 2 * pairs; i++) {
        const bool receives = answer == EACH_IN_TURN ? i % 2 == 0 : (i < pairs) == (answer == AFTER_ALL);
        move_one(link, receives, answer == EACH_IN_TURN ? i / 2 : i % pairs, bytes);
    }
}

static void answer_a_group(const struct rank *rank, int island_size)
{
    /* The second is more than the buffers hold. */
    static const struct {
        size_t pairs, bytes;
    } groups[] = {{70, 4}, {200, 15001}};
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = island_size});
    const struct link link = open_link(&fixture, 1);
    for (size_t turn = 0; turn < COUNT_OF(groups) * ANSWERS; turn++) {
        const size_t pairs = groups[turn / ANSWERS].pairs, bytes = groups[turn / ANSWERS].bytes;
        refill(&link, pairs * bytes);
        if (rank->id == 0)
            exchange_pairs(&link, pairs, bytes);
        else
            answer_singly(&link, pairs, bytes, (enum answer)(turn % ANSWERS));
        CHECK(has_received(&link, pairs * bytes));
    }
    refill(&link, (size_t)2500 * 24);
    exchange_pairs(&link, 2500, 24);
    CHECK(has_received(&link, (size_t)2500 * 24));
    fixture_close(&fixture);
}

TEST_RANKS(a_long_group_completes_with_two_ranks_of_which_one_answers_singly, 2)
{
    answer_a_group(rank, 0);
}

TEST_RANKS(a_long_group_completes_across_islands_too, 2)
{
    answer_a_group(rank, 1);
}

/* The two groups take turns in the same list, which the graph's first replay finds overwritten. */
static void replay_a_long_group(struct rank *rank)
{
    struct fixture fixture = fixture_open(rank, (struct setup){0});
    const struct link link = open_link(&fixture, 1);
    stream_begin_capture(&fixture.stream);
    exchange_pairs(&link, 150, 1000);
    stream_graph graph = stream_end_capture(&fixture.stream);
    for (int turn = 0; turn < 6; turn++) {
        refill(&link, (size_t)150 * 1000);
        if (turn % 2 == 0)
            exchange_pairs(&link, 300, 500);
        else
            stream_replay(&fixture.stream, graph);
        CHECK(has_received(&link, (size_t)150 * 1000));
    }
    stream_graph_destroy(graph);
    fixture_close(&fixture);
}

TEST(graphs_replay_a_long_group_of_transfers)
{
    if (!suite.gpu_posts || !suite.processes)
        test_skip("a global capture needs GPU ranks with a process each");
    run_ranks(2, NULL, replay_a_long_group);
}
