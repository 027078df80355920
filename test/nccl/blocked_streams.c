/*
 * Tests that on a GPU, a call that cannot complete blocks its stream until the program ends the communicator.
 */
#include <stdio.h>
#include <unistd.h>

#include <ferry/observe.h>

#include "test/nccl/fixture.h"

enum { HELD_MS = 400, DEADLINE_MS = 2000, SOON_MS = 10000 };

static enum ending { ABORT, REVOKE, FINALIZE, DESTROY, EXIT, DEADLINE, ENDINGS } ending;
static enum call { SHORT_SUM, LONG_SUM, RECEIVE, CALLS } call;
static bool is_replayed;

static _Atomic int logged_errors;

static void count_logged_error(void *words, enum ferry_log_level level, const char *text)
{
    logged_errors += level == FERRY_LOG_ERROR && strstr(text, words) != NULL;
}

static void make_call(const struct rank *rank, int *data)
{
    NCCL_OK(call == RECEIVE ? ncclRecv(data, FEW, ncclInt32, 1, rank->comm, rank->stream.handle)
                            : ncclAllReduce(data, data, call == LONG_SUM ? LOTS : FEW, ncclInt32, ncclSum,
                                            rank->comm, rank->stream.handle));
}

/* Makes no call to the library, like a program that only replays a graph. */
static void expect_error_and_blocked_stream(const struct rank *rank)
{
    for (const uint64_t end = test_now_ms() + SOON_MS; logged_errors == 0 && test_now_ms() < end;)
        test_sleep_ms(1);
    CHECK_EQUAL(logged_errors, 1);
    CHECK(!stream_ends_within(rank, HELD_MS));
}

static const struct rank *exiting;

static void expect_release_at_exit(void)
{
    if (exiting && !stream_ends_within(exiting, SOON_MS))
        _exit(1);
}

static void end_hold(struct rank *rank)
{
    if (ending == EXIT) {
        exiting = rank;
        exit(0);
    }
    if (ending == ABORT || ending == DESTROY) {
        NCCL_OK(ending == ABORT ? ncclCommAbort(rank->comm) : ncclCommDestroy(rank->comm));
        rank->comm = NULL;
    }
    if (ending == REVOKE)
        NCCL_OK(ncclCommRevoke(rank->comm, 0));
    if (ending == FINALIZE)
        NCCL_GIVES(ncclCommFinalize(rank->comm), ncclRemoteError, "rank 1");
    CHECK(stream_ends_within(rank, SOON_MS));
}

/* Many calls are queued, and would outlast the test if each were held until a deadline of its own. */
static void lose_the_peer(struct rank *rank)
{
    atexit(expect_release_at_exit); /* after CUDA's handlers and before the library's, so it runs between */
    NCCL_OK(ncclCommInitRank(&rank->comm, 2, rank->unique_id, rank->id));
    int *data = series(rank, LOTS, 1, 0);
    stream_graph graph = NULL;
    ferry_log_set_callback(FERRY_LOG_ERROR, count_logged_error, "rank 1");
    if (rank->id == 0 && is_replayed) {
        stream_begin_capture(&rank->stream);
        make_call(rank, data);
        graph = stream_end_capture(&rank->stream);
    }
    for (int i = 0; i < 20 && rank->id == 0 && !is_replayed; i++)
        make_call(rank, data);
    test_barrier(rank);
    if (rank->id == 1)
        _exit(0);
    if (is_replayed)
        await_exit(1);
    for (int i = 0; i < 20 && is_replayed; i++)
        stream_replay(&rank->stream, graph);
    expect_error_and_blocked_stream(rank);
    NCCL_GIVES(async_result_after(rank->comm, ncclSuccess), ncclRemoteError, "rank 1");
    end_hold(rank);
    stream_graph_destroy(graph);
}

static void skip_without_gpu(void)
{
    if (!on_gpu)
        test_skip("a call on the CPU returns its failure");
}

/* Each ending is tried with a direct call and with a replay. The kinds of call and island sizes alternate. */
TEST(a_call_that_has_lost_a_rank_holds_its_stream_until_each_ending)
{
    skip_without_gpu();
    for (int turn = 0; turn < 2 * ENDINGS; turn++) {
        char timeout[16];
        ending = (enum ending)(turn / 2);
        is_replayed = turn % 2;
        call = (enum call)(turn % CALLS);
        snprintf(timeout, sizeof(timeout), "%d", DEADLINE_MS);
        if (ending == DEADLINE)
            setenv("FERRY_TIMEOUT_MS", timeout, true);
        else
            unsetenv("FERRY_TIMEOUT_MS");
        setenv("FERRY_ISLAND_SIZE", turn % 4 == 1 || turn % 4 == 2 ? "1" : "2", true);
        run_ranks(2, false, lose_the_peer);
    }
}

/* Rank 1 is a pipeline's stage. Its receive fails, and the call behind that would pass on the output. */
static void pass_on_what_never_came(struct rank *rank)
{
    int *data = series(rank, FEW, 1, 0);
    const int source = call == RECEIVE ? 2 : 0;
    if (rank->id == 1) {
        NCCL_OK(ncclRecv(data, FEW, ncclInt32, source, rank->comm, rank->stream.handle));
        if (call == RECEIVE)
            NCCL_OK(ncclSend(data, FEW, ncclInt32, 0, rank->comm, rank->stream.handle));
    }
    if (call != RECEIVE)
        make_call(rank, data);
    test_barrier(rank);
    if (rank->id == 2)
        _exit(0);
    if (rank->id == 1) {
        if (call == RECEIVE) {
            NCCL_GIVES(async_result_after(rank->comm, ncclSuccess), ncclRemoteError, "rank 2");
            CHECK(!stream_ends_within(rank, HELD_MS));
            NCCL_GIVES(ncclSend(data, FEW, ncclInt32, 0, rank->comm, rank->stream.handle), ncclRemoteError,
                       "rank 2");
        }
        NCCL_OK(ncclCommRevoke(rank->comm, 0));
        CHECK(stream_ends_within(rank, SOON_MS));
        _exit(0);
    }
    if (call == RECEIVE) {
        await_exit(1);
        make_call(rank, data);
    }
    NCCL_GIVES(final_result(rank, ncclSuccess), ncclRemoteError, "rank 1");
}

TEST(the_calls_behind_a_failed_one_deliver_nothing_after_an_abort)
{
    skip_without_gpu();
    call = RECEIVE;
    run_ranks(3, true, pass_on_what_never_came);
    call = SHORT_SUM;
    run_ranks(2, true, pass_on_what_never_came);
}

static void disagree(struct rank *rank)
{
    int *data = series(rank, FEW, 1, 0);
    ferry_log_set_callback(FERRY_LOG_ERROR, count_logged_error, "rank");
    NCCL_OK(
        ncclAllReduce(data, data, 5 + (size_t)rank->id, ncclInt32, ncclSum, rank->comm, rank->stream.handle));
    expect_error_and_blocked_stream(rank);
    NCCL_GIVES(async_result_after(rank->comm, ncclSuccess), ncclInvalidUsage, NULL);
}

TEST(a_call_on_which_the_ranks_disagree_holds_its_stream)
{
    skip_without_gpu();
    run_ranks(2, true, disagree);
}

/* The caller blocks in this call and so could not abort it. It must therefore return. */
static void lose_the_peer_of_a_blocking_call(struct rank *rank)
{
    static int pageable[FEW];
    test_barrier(rank);
    if (rank->id == 1) {
        test_sleep_ms(200);
        _exit(0);
    }
    NCCL_GIVES(ncclAllReduce(pageable, pageable, FEW, ncclInt32, ncclSum, rank->comm, rank->stream.handle),
               ncclRemoteError, "rank 1");
}

TEST(a_call_on_pageable_memory_returns_its_failure)
{
    skip_without_gpu();
    unsetenv("FERRY_TIMEOUT_MS");
    run_ranks(2, true, lose_the_peer_of_a_blocking_call);
}
