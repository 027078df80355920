/* Tests the flags that make a coll behave as NCCL does. test/nccl covers them in more situations. */
#include <string.h>

#include "base/clock.h"
#include "device/gpu.h"
#include "test/collective/sweeps.h"

enum { BYTES = 4096, HELD_MS = 300 };

static ferry_coll_options options_with(uint64_t flags)
{
    return (ferry_coll_options){.side = suite.gpu_posts ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST,
                                .transport = suite.moves_gpu_memory ? "auto" : suite.transport,
                                .flags = flags};
}

static struct fixture open_with_flags(const struct rank *rank, uint64_t flags)
{
    const ferry_coll_options options = options_with(flags);
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = 0});
    CHECK_OK(ferry_coll_destroy(fixture.coll));
    CHECK_OK(ferry_coll_create(fixture.comm, &options, &fixture.coll));
    return fixture;
}

static void abandon_together(struct fixture *fixture)
{
    barrier(fixture->rank);
    fixture_abandon(fixture);
    barrier(fixture->rank);
}

TEST_RANKS(an_unknown_flag_on_one_rank_is_refused_on_all, 2)
{
    const ferry_coll_options options = options_with(rank->id == 1 ? 8 : 0);
    ferry_coll *coll = NULL;
    const int status = ferry_coll_create(rank->comm, &options, &coll);
    CHECK(status != FERRY_OK && !coll);
    if (rank->id == 1)
        CHECK_FAILS(status, FERRY_ERR_ARGUMENT, "flags is 0x8");
}

TEST_RANKS(the_flag_that_orders_replays_orders_streams_too, 2)
{
    struct fixture fixture = open_with_flags(rank, FERRY_COLL_ORDERS_REPLAYS);
    CHECK_OK(ferry_coll_barrier(fixture.coll, fixture.stream.handle));
    CHECK_OK(ferry_coll_wait(fixture.coll));
    CHECK_OK(ferry_coll_wait_replays(fixture.coll));
    fixture_close(&fixture);
}

static void send_after_an_abort(const struct rank *rank, uint64_t flags, int wanted)
{
    struct fixture fixture = open_with_flags(rank, flags);
    unsigned char *data = fixture_arena(&fixture, IN_PLAIN);
    fill(data, BYTES, 1 + (uint64_t)rank->id);
    barrier(rank);
    if (rank->id == 2) {
        CHECK_OK(ferry_comm_abort(fixture.comm));
    } else {
        while (ferry_coll_check(fixture.coll) == FERRY_OK)
            test_sleep_ms(1);
        CHECK_OK(ferry_coll_status(fixture.coll));
        CHECK_FAILS(ferry_coll_barrier(fixture.coll, fixture.stream.handle), FERRY_ERR_PEER_GONE, "rank 2");
        const ferry_transfer transfer = {1 - rank->id, rank->id == 1, data, BYTES};
        CHECK_STATUS(
            fixture_result(&fixture, ferry_coll_exchange(fixture.coll, &transfer, 1, fixture.stream.handle)),
            wanted);
        CHECK(wanted != FERRY_OK || holds(data, BYTES, 1, 0));
    }
    abandon_together(&fixture);
}

TEST_RANKS(only_with_its_flag_does_a_send_survive_another_ranks_abort, 3)
{
    send_after_an_abort(rank, 0, FERRY_ERR_PEER_GONE);
    send_after_an_abort(rank, FERRY_COLL_SURVIVES_EXITS, FERRY_OK);
}

/* Rank 0 comes last, so it finds the others' data, and has its own still to deliver. */
TEST_RANKS(with_its_flag_a_rank_may_leave_after_one_shot_across_islands_too, 3)
{
    const ferry_coll_options options = options_with(FERRY_COLL_SURVIVES_EXITS);
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = 1});
    CHECK_OK(ferry_coll_destroy(fixture.coll));
    CHECK_OK(ferry_coll_create(fixture.comm, &options, &fixture.coll));
    unsigned char *data = fixture_arena(&fixture, IN_PLAIN);
    const ferry_collective call = {.type = FERRY_U8, .input = data, .output = data, .count = 16 * BYTES};
    ferry_coll_plan plan;
    CHECK_OK(ferry_coll_explain(fixture.coll, &call, &plan));
    CHECK_EQUAL(plan.algorithm, FERRY_ALGORITHM_ONE_SHOT);
    memset(fixture.before, 1 + rank->id, call.count);
    stream_copy(&fixture.stream, data, fixture.before, call.count);
    CHECK_OK(fixture_result(&fixture, ferry_coll_barrier(fixture.coll, fixture.stream.handle)));
    barrier(rank);
    test_sleep_ms(rank->id == 0 ? 20 : 0);
    CHECK_OK(fixture_result(&fixture, ferry_coll_run(fixture.coll, &call, fixture.stream.handle)));
    if (rank->id == 0)
        CHECK_OK(ferry_comm_abort(fixture.comm));
    stream_copy(&fixture.stream, fixture.after, data, call.count);
    stream_finish(&fixture.stream);
    for (size_t i = 0; i < call.count; i++)
        CHECK_EQUAL(fixture.after[i], 6);
    abandon_together(&fixture);
}

/* Two records leave the third data port empty, so it no longer opens. */
TEST_RANKS(with_its_flag_a_send_over_several_nics_outlives_its_sender_across_islands_too, 2)
{
    enum { LONG = 200000 };
    const ferry_coll_options options = options_with(FERRY_COLL_SURVIVES_EXITS);
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = 1, .nics = 3});
    ferry_cuda_stream stream = fixture.stream.handle;
    CHECK_OK(ferry_coll_destroy(fixture.coll));
    CHECK_OK(ferry_coll_create(fixture.comm, &options, &fixture.coll));
    unsigned char *data = fixture_arena(&fixture, IN_PLAIN);
    fill(data, LONG, 1 + (uint64_t)rank->id);
    barrier(rank);
    if (rank->id == 0) {
        CHECK_OK(fixture_result(&fixture, ferry_coll_send(fixture.coll, 1, data, LONG, stream)));
        CHECK_OK(ferry_comm_abort(fixture.comm));
    } else {
        while (ferry_coll_check(fixture.coll) == FERRY_OK)
            test_sleep_ms(1);
        CHECK_OK(fixture_result(&fixture, ferry_coll_recv(fixture.coll, 0, data, LONG, stream)));
        CHECK(holds(data, LONG, 1, 0));
        CHECK_STATUS(fixture_result(&fixture, ferry_coll_recv(fixture.coll, 0, data, LONG, stream)),
                     FERRY_ERR_PEER_GONE);
    }
    abandon_together(&fixture);
}

/* The two ranks disagree about the count. On the CPU the flag changes nothing. */
TEST_RANKS(with_its_flag_a_failed_call_holds_its_stream_until_the_abort, 2)
{
    struct fixture fixture = open_with_flags(rank, FERRY_COLL_HOLDS_STREAMS);
    unsigned char *data = fixture_arena(&fixture, IN_PLAIN);
    const int queued = ferry_coll_allreduce(fixture.coll, data, data, 5 + (size_t)rank->id, FERRY_U8,
                                            FERRY_SUM, fixture.stream.handle);
    CHECK_STATUS(queued, suite.gpu_posts ? FERRY_OK : FERRY_ERR_MISMATCH);
    while (ferry_coll_status(fixture.coll) == FERRY_OK)
        test_sleep_ms(1);
    CHECK_STATUS(ferry_coll_status(fixture.coll), FERRY_ERR_MISMATCH);
    if (suite.gpu_posts)
        CHECK_STATUS(ferry_stream_wait(0, (struct ferry_stream *)fixture.stream.handle,
                                       ferry_deadline(HELD_MS * FERRY_MS)),
                     FERRY_ERR_TIMEOUT);
    barrier(rank);
    CHECK_OK(ferry_comm_abort(fixture.comm));
    stream_finish(&fixture.stream);
    abandon_together(&fixture);
}

TEST_RANKS(long_sends_with_three_ranks_survive_an_abort_as_far_as_they_were_sent, 3)
{
    check_long_transfers_survive_an_abort(rank);
}
