/* Tests suspending and resuming a communicator, on every transport. */
#include <unistd.h>

#include <ferry/collective.h>
#include <ferry/suspend.h>

#include "test/conformance/memory_kinds.h"
#include "test/conformance/pair.h"

enum { HALF = 70001 };

static ferry_comm_memory memory_of(const struct rank *rank)
{
    ferry_comm_memory memory;
    CHECK_OK(ferry_comm_memory_query(rank->comm, &memory));
    return memory;
}

static void suspend_and_resume(const struct rank *rank)
{
    const ferry_comm_memory before = memory_of(rank);
    CHECK(!before.is_suspended && (before.suspendable_bytes > 0) == suite.has_gpu);
    CHECK_OK(ferry_comm_suspend(rank->comm));
    CHECK(memory_of(rank).is_suspended);
    CHECK_OK(ferry_comm_resume(rank->comm));
    CHECK(!memory_of(rank).is_suspended);
    CHECK(memory_of(rank).suspendable_bytes >= before.suspendable_bytes);
}

TEST_RANKS(every_kind_of_memory_is_reached_after_a_resume, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    FOR_EACH_KIND (kind) {
        const struct buffer data = share_kind(rank, kind, 2 * HALF);
        exchange(rank, channel, data, HALF);
        suspend_and_resume(rank);
        CHECK(holds(data.base + HALF, HALF, 1 + (uint64_t)rank->peer, 0));
        barrier(rank);
        fill(data.base + HALF, HALF, 0);
        exchange(rank, channel, data, HALF);
        unshare_kind(rank, kind, data, 2 * HALF);
    }
}

TEST_RANKS(what_was_posted_before_a_suspend_arrives_and_its_signals_are_kept, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_with_workers(rank, 2 * HALF);
    for (uint64_t seed = 1; seed < 7; seed += 2) {
        const uint64_t bytes = seed == 3 ? 64 : HALF; /* which may go direct */
        fill(data.base, HALF, seed + (uint64_t)rank->id);
        CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, .to_offset = HALF, .bytes = bytes));
        CHECK_OK(ferry_comm_suspend(rank->comm));
        CHECK(holds(data.base + HALF, bytes, seed + (uint64_t)rank->peer, 0));
        CHECK_OK(ferry_comm_resume(rank->comm));
        CHECK_OK(DO(channel, WAIT, .value = 1));
        CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
        barrier(rank);
    }
}

TEST_RANKS(a_suspended_communicator_refuses_calls_and_posts, 2)
{
    const ferry_channel_options by_host = {.poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    const ferry_coll_options on_host = {.side = FERRY_SIDE_HOST};
    ferry_channel *channel = open_with(rank, rank->peer, by_host), *other = NULL;
    const ferry_port port = ferry_channel_port(channel);
    const struct buffer data = share(rank, alloc_host(rank, 2 * HALF), 2 * HALF);
    ferry_region *region = NULL;
    ferry_team *team = NULL;
    ferry_coll *coll = NULL;
    int sum = 1;
    CHECK_OK(ferry_coll_create(rank->comm, &on_host, &coll));
    CHECK_OK(ferry_put(&port, data.ref, HALF, data.ref, 0, 8));
    CHECK_FAILS(ferry_comm_resume(rank->comm), FERRY_ERR_ARGUMENT, "not suspended");
    CHECK_OK(ferry_comm_suspend(rank->comm));
    CHECK_FAILS(ferry_comm_suspend(rank->comm), FERRY_ERR_ARGUMENT, "suspended already");
    CHECK_OK(ferry_barrier(rank->comm));
    CHECK_FAILS(ferry_allgather(rank->comm, &sum, data.base, 4), FERRY_ERR_ARGUMENT, "is suspended");
    CHECK_FAILS(ferry_channel_open(rank->comm, rank->peer, NULL, &other), FERRY_ERR_ARGUMENT, "is suspended");
    CHECK_FAILS(ferry_region_register(rank->comm, &sum, 4, &region), FERRY_ERR_ARGUMENT, "is suspended");
    CHECK_FAILS(ferry_team_create(rank->comm, 16, NULL, &team), FERRY_ERR_ARGUMENT, "is suspended");
    CHECK_FAILS(ferry_coll_barrier(coll, NULL), FERRY_ERR_ARGUMENT, "is suspended");
    CHECK_FAILS(ferry_coll_send(coll, rank->peer, &sum, 4, NULL), FERRY_ERR_ARGUMENT, "is suspended");
    fill(data.base, HALF, 1);
    CHECK_OK(ferry_put(&port, data.ref, HALF, data.ref, 0, 8));
    CHECK_STATUS(ferry_flush(&port), FERRY_ERR_TRIGGER);
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_TRIGGER, "was suspended");
    CHECK_OK(ferry_comm_resume(rank->comm));
    CHECK(holds(data.base + HALF, HALF, 0, 0));
    CHECK_OK(ferry_coll_allreduce(coll, &sum, &sum, 1, FERRY_I32, FERRY_SUM, NULL));
    CHECK_EQUAL(sum, 2);
    CHECK_OK(ferry_coll_destroy(coll));
    CHECK_FAILS(ferry_comm_suspend(NULL), FERRY_ERR_ARGUMENT, "comm");
    CHECK_FAILS(ferry_comm_resume(NULL), FERRY_ERR_ARGUMENT, "comm");
    CHECK_FAILS(ferry_comm_memory_query(rank->comm, NULL), FERRY_ERR_ARGUMENT, "memory");
}

TEST_RANKS(a_suspended_communicator_can_be_taken_apart, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer released = share_data(rank, 2 * HALF), kept = share_data(rank, 2 * HALF);
    exchange(rank, channel, kept, HALF);
    CHECK_OK(ferry_comm_suspend(rank->comm));
    if (rank->id == 0)
        CHECK_OK(ferry_region_release(released.region));
    CHECK_OK(ferry_comm_resume(rank->comm));
    exchange(rank, channel, kept, HALF);
    CHECK_OK(ferry_comm_suspend(rank->comm));
    CHECK_OK(ferry_channel_close(channel));
    if (rank->id == 0) {
        CHECK_OK(ferry_comm_abort(rank->comm));
        CHECK_STATUS(ferry_comm_resume(rank->comm), FERRY_ERR_ABORTED);
    } else {
        CHECK_STATUS(ferry_comm_resume(rank->comm), FERRY_ERR_PEER_GONE);
    }
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

/* The refusal is on one rank, and all ranks go on as they were. */
TEST_RANKS(a_suspend_that_one_rank_cannot_make_fails_on_all, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 2 * HALF);
    const int refusal = rank->id == 0 ? FERRY_ERR_ARGUMENT : FERRY_ERR_REMOTE;
    const ferry_options options = suite_options();
    ferry_address_blob blob;
    ferry_comm *alone = NULL;
    ferry_team *team = NULL;
    int added = FERRY_NONE;
    CHECK_OK(ferry_comm_create_allgather(test_allgather_alone, NULL, 0, 1, &options, &alone));
    CHECK_OK(ferry_address_export(alone, &blob));
    CHECK_OK(ferry_team_create(rank->comm, 16, NULL, &team));
    if (rank->id == 0)
        ferry_team_retire(team);
    CHECK_FAILS(ferry_comm_suspend(rank->comm), refusal, "a team is retired");
    CHECK_OK(ferry_team_destroy(team));
    if (rank->id == 0)
        CHECK_OK(ferry_peer_add(rank->comm, &blob, &added));
    CHECK_FAILS(ferry_comm_suspend(rank->comm), refusal, "added peers");
    CHECK_OK(ferry_comm_destroy(alone));
    if (rank->id == 0)
        CHECK_OK(ferry_peer_drop(rank->comm, added));
    CHECK_STATUS(rank->id == 0 ? ferry_comm_suspend(rank->comm) : ferry_barrier(rank->comm),
                 FERRY_ERR_ARGUMENT);
    exchange(rank, channel, data, HALF);
    suspend_and_resume(rank);
}

static bool dies_suspended;

/* The survivors then shrink, which a suspended communicator allows too. */
static void lose_a_rank(struct rank *rank)
{
    ferry_comm *survivors = NULL;
    open_to(rank, rank->peer);
    share_data(rank, HALF);
    barrier(rank);
    if (dies_suspended)
        CHECK_OK(ferry_comm_suspend(rank->comm));
    if (rank->id == 1) {
        test_sleep_ms(100);
        _exit(0);
    }
    CHECK_FAILS((dies_suspended ? ferry_comm_resume : ferry_comm_suspend)(rank->comm), FERRY_ERR_PEER_GONE,
                "rank 1");
    CHECK_EQUAL(memory_of(rank).is_suspended, dies_suspended);
    CHECK_OK(ferry_comm_shrink(rank->comm, NULL, 0, NULL, &survivors));
    CHECK_EQUAL(ferry_comm_size(survivors), 1);
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = survivors;
}

static void run_with_a_death(bool is_suspended)
{
    skip_if_no_rank_may_die();
    if (!suite.processes)
        test_skip("a thread cannot die alone");
    dies_suspended = is_suspended;
    run_ranks(2, NULL, lose_a_rank);
}

TEST(a_peers_death_ends_a_suspend)
{
    run_with_a_death(false);
}

TEST(a_peers_death_ends_a_resume)
{
    run_with_a_death(true);
}
