/* Tests creating, splitting, shrinking and destroying NCCL communicators. */
#include <pthread.h>

#include "test/nccl/fixture.h"

static ncclConfig_t *non_blocking(void)
{
    static ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return &config;
}

TEST_RANKS(a_non_blocking_communicator_starts_splits_and_ends_in_the_background, 2, false)
{
    ncclResult_t state = ncclSuccess;
    ncclComm_t child = NULL;
    int count = 0;
    if (rank->id == 1)
        test_barrier(rank);
    NCCL_GIVES(ncclCommInitRankConfig(&rank->comm, 2, rank->unique_id, rank->id, non_blocking()),
               ncclInProgress, NULL);
    if (rank->id == 0) {
        NCCL_OK(ncclCommGetAsyncError(rank->comm, &state));
        CHECK_EQUAL(state, ncclInProgress);
        NCCL_GIVES(ncclCommCount(rank->comm, &count), ncclInvalidArgument, "has not started yet");
        test_barrier(rank);
    }
    NCCL_OK(async_result_after(rank->comm, ncclInProgress));
    exercise(rank, rank->comm, rank->id, 2);

    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclCommSplit(rank->comm, 0, -rank->id, &child, NULL));
    NCCL_GIVES(ncclGroupEnd(), ncclInProgress, NULL);
    NCCL_OK(async_result_after(rank->comm, ncclInProgress));
    exercise(rank, child, 1 - rank->id, 2);

    if (rank->id == 1)
        test_barrier(rank);
    NCCL_GIVES(ncclCommFinalize(child), ncclInProgress, NULL);
    if (rank->id == 0) {
        NCCL_OK(ncclCommGetAsyncError(child, &state));
        CHECK_EQUAL(state, ncclInProgress);
        test_barrier(rank);
    }
    NCCL_OK(async_result_after(child, ncclInProgress));
    NCCL_GIVES(ncclCommFinalize(child), ncclInvalidArgument, "was finalized");
    NCCL_OK(ncclCommDestroy(child));
    NCCL_GIVES(ncclCommDestroy(child), ncclInvalidArgument, "was destroyed");
}

/* Rank 2 never comes. */
TEST_RANKS(an_abort_ends_a_start_on_the_ranks_that_have_come, 2, false)
{
    NCCL_GIVES(ncclCommInitRankConfig(&rank->comm, 3, rank->unique_id, rank->id, non_blocking()),
               ncclInProgress, NULL);
    test_barrier(rank);
    if (rank->id == 0) {
        test_sleep_ms(1000); /* for both to have come */
        NCCL_OK(ncclCommAbort(rank->comm));
        rank->comm = NULL;
    } else {
        NCCL_GIVES(async_result_after(rank->comm, ncclInProgress), ncclRemoteError, NULL);
    }
}

TEST_RANKS(a_refused_rank_fails_its_groups_other_starts, 1, false)
{
    ncclComm_t comms[2];
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclCommInitRank(&comms[0], 2, rank->unique_id, 0));
    NCCL_GIVES(ncclCommInitRank(&comms[1], 2, rank->unique_id, 2), ncclInvalidArgument, "rank is 2");
    NCCL_GIVES(ncclGroupEnd(), ncclInvalidArgument, "rank is 2");
    CHECK(!comms[0] && !comms[1]);
}

TEST_RANKS(a_refused_rank_drops_its_groups_splits_and_windows, 1, false)
{
    ncclComm_t comms[2], children[2];
    ncclWindow_t windows[2];
    int *data = series(rank, FEW, 0, 0);
    NCCL_OK(ncclCommInitAll(comms, 2, (int[2]){0}));
    const uint64_t start = test_now_ms();
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclCommSplit(comms[0], 0, 0, &children[0], NULL));
    NCCL_OK(ncclCommWindowRegister(comms[0], data, FEW, &windows[0], NCCL_WIN_COLL_SYMMETRIC));
    NCCL_GIVES(ncclCommSplit(comms[1], -2, 0, &children[1], NULL), ncclInvalidArgument, "color is -2");
    NCCL_GIVES(ncclGroupEnd(), ncclInvalidArgument, "color is -2");
    CHECK(!children[0] && !children[1] && test_now_ms() - start < 30000);
    NCCL_OK(ncclCommWindowDeregister(comms[0], windows[0]));

    NCCL_OK(ncclGroupStart());
    for (int id = 0; id < 2; id++)
        NCCL_OK(ncclCommSplit(comms[id], 0, -id, &children[id], NULL));
    NCCL_OK(ncclGroupEnd());
    for (int id = 0; id < 2; id++) {
        CHECK_EQUAL(ncclTeamWorld(children[id]).rank, 1 - id);
        NCCL_OK(ncclCommDestroy(children[id]));
        NCCL_OK(ncclCommDestroy(comms[id]));
    }
}

/* The first communicator has been freed before its group ends. */
TEST_RANKS(a_failed_start_that_was_aborted_does_not_affect_the_next_communicator, 1, false)
{
    ncclComm_t failed = NULL, comms[2];
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclCommInitRank(&failed, 1, (ncclUniqueId){"junk"}, 0));
    NCCL_OK(ncclCommAbort(failed));
    test_sleep_ms(100);
    NCCL_OK(ncclCommInitRankConfig(&comms[0], 2, rank->unique_id, 0, non_blocking()));
    NCCL_GIVES(ncclGroupEnd(), ncclInvalidArgument, "the id is damaged");
    NCCL_GIVES(ncclCommInitRankConfig(&comms[1], 2, rank->unique_id, 1, non_blocking()), ncclInProgress,
               NULL);
    for (int id = 0; id < 2; id++)
        NCCL_OK(async_result_after(comms[id], ncclInProgress));
    for (int id = 0; id < 2; id++)
        NCCL_OK(ncclCommDestroy(comms[id]));
}

/* Rank 0 splits and rank 1 shrinks, each a parent of its own, and rank 2 comes to neither. */
TEST_RANKS(an_abort_of_a_non_blocking_child_ends_its_split_or_shrink, 3, false)
{
    ncclComm_t parents[2], child = NULL;
    NCCL_GIVES(ncclCommInitRankConfig(&parents[0], 3, rank->unique_id, rank->id, non_blocking()),
               ncclInProgress, NULL);
    NCCL_OK(async_result_after(parents[0], ncclInProgress));
    NCCL_GIVES(ncclCommSplit(parents[0], 0, 0, &parents[1], NULL), ncclInProgress, NULL);
    NCCL_OK(async_result_after(parents[0], ncclInProgress));
    test_barrier(rank);
    if (rank->id < 2) {
        ncclComm_t parent = parents[rank->id];
        NCCL_GIVES(rank->id == 0 ? ncclCommSplit(parent, 0, 0, &child, NULL)
                                 : ncclCommShrink(parent, (int[]){0}, 1, &child, NULL, 0),
                   ncclInProgress, NULL);
        NCCL_OK(ncclCommAbort(child));
        NCCL_OK(async_result_after(parent, ncclInProgress));
        NCCL_GIVES(ncclCommFinalize(parent), ncclInvalidUsage, "revoked");
    }
    test_barrier(rank);
    NCCL_OK(ncclCommAbort(parents[0]));
    NCCL_OK(ncclCommAbort(parents[1]));
}

TEST_RANKS(a_scalable_start_takes_several_ids, 2, false)
{
    ncclUniqueId ids[2] = {rank->unique_id};
    NCCL_OK(ncclGetUniqueId(&ids[1]));
    NCCL_OK(ncclCommInitRankScalable(&rank->comm, 2, rank->id, 2, ids, NULL));
    exercise(rank, rank->comm, rank->id, 2);
}

TEST_RANKS(splits_go_by_colour_and_key_and_outlive_their_parent, 4, true)
{
    ncclComm_t pair = NULL, most = rank->comm;
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclCommSplit(rank->comm, rank->id % 2, -rank->id, &pair, NULL));
    NCCL_OK(ncclCommSplit(rank->comm, rank->id == 0 ? NCCL_SPLIT_NOCOLOR : 9, 0, &most,
                          &(ncclConfig_t)NCCL_CONFIG_INITIALIZER));
    NCCL_OK(ncclGroupEnd());
    NCCL_OK(ncclCommFinalize(rank->comm));
    exercise(rank, pair, 1 - rank->id / 2, 2);
    CHECK_EQUAL(most == NULL, rank->id == 0);
    if (most)
        exercise(rank, most, rank->id - 1, 3);
    NCCL_OK(ncclCommDestroy(pair));
    NCCL_OK(ncclCommDestroy(most));
}

TEST_RANKS(a_shrink_leaves_the_parent_working, 3, true)
{
    ncclComm_t child = NULL;
    if (rank->id > 0) {
        NCCL_OK(ncclCommShrink(rank->comm, (int[]){0}, 1, &child, NULL, 0));
        exercise(rank, child, rank->id - 1, 2);
    }
    exercise(rank, rank->comm, rank->id, 3);
    NCCL_OK(ncclCommDestroy(child));
}

static void *abort_soon(void *comm)
{
    test_sleep_ms(100);
    NCCL_OK(ncclCommAbort(comm));
    return NULL;
}

/* Rank 2 makes no call, so nothing of its own fails. */
TEST_RANKS(a_watchdogs_abort_ends_a_call_here_and_on_the_peers, 3, true)
{
    pthread_t watchdog;
    int *data = series(rank, FEW, 0, 0);
    test_barrier(rank);
    if (rank->id == 0) {
        CHECK_EQUAL(pthread_create(&watchdog, NULL, abort_soon, rank->comm), 0);
        const ncclResult_t result =
            ncclAllReduce(data, data, FEW, ncclInt32, ncclSum, rank->comm, rank->stream.handle);
        CHECK(on_gpu || result != ncclSuccess);
        stream_finish(&rank->stream);
        pthread_join(watchdog, NULL);
        rank->comm = NULL;
    } else if (rank->id == 1) {
        NCCL_GIVES(final_result(rank, ncclAllReduce(data, data, FEW, ncclInt32, ncclSum, rank->comm,
                                                    rank->stream.handle)),
                   ncclRemoteError, "rank 0");
    } else {
        test_sleep_ms(500);
        NCCL_OK(final_result(rank, ncclSuccess));
    }
}

TEST_RANKS(a_revoked_communicator_takes_no_call_but_splits, 2, true)
{
    ncclComm_t child = NULL;
    int *data = series(rank, FEW, 0, 0);
    test_barrier(rank);
    if (on_gpu && rank->id == 0)
        NCCL_OK(ncclRecv(data, FEW, ncclInt32, 1, rank->comm, rank->stream.handle));
    test_barrier(rank);
    NCCL_OK(ncclCommRevoke(rank->comm, 0));
    NCCL_OK(final_result(rank, ncclSuccess));
    NCCL_GIVES(ncclBcast(data, FEW, ncclInt32, 0, rank->comm, rank->stream.handle), ncclInvalidUsage,
               "revoked");
    NCCL_GIVES(ncclCommFinalize(rank->comm), ncclInvalidUsage, "revoked");
    NCCL_OK(ncclCommSplit(rank->comm, 0, 0, &child, NULL));
    exercise(rank, child, rank->id, 2);
    NCCL_OK(ncclCommDestroy(child));
}

/* A non-blocking finalize shows the teardown's end. */
TEST_RANKS(a_finalize_ends_though_the_ranks_deregister_different_windows, 1, false)
{
    ncclComm_t comms[2];
    ncclWindow_t windows[2][3];
    NCCL_OK(ncclGroupStart());
    for (int id = 0; id < 2; id++)
        NCCL_OK(ncclCommInitRankConfig(&comms[id], 2, rank->unique_id, id, non_blocking()));
    NCCL_GIVES(ncclGroupEnd(), ncclInProgress, NULL);
    for (int id = 0; id < 2; id++)
        NCCL_OK(async_result_after(comms[id], ncclInProgress));
    NCCL_OK(ncclGroupStart());
    for (int i = 0; i < 6; i++)
        NCCL_OK(ncclCommWindowRegister(comms[i % 2], series(rank, FEW, 0, 0), FEW, &windows[i % 2][i / 2],
                                       NCCL_WIN_COLL_SYMMETRIC));
    NCCL_GIVES(ncclGroupEnd(), ncclInProgress, NULL);
    for (int id = 0; id < 2; id++)
        NCCL_OK(async_result_after(comms[id], ncclInProgress));

    NCCL_OK(ncclCommWindowDeregister(comms[0], windows[0][0]));
    NCCL_OK(ncclCommWindowDeregister(comms[1], windows[1][1]));
    NCCL_OK(ncclCommWindowDeregister(comms[0], windows[0][2]));
    for (int id = 0; id < 2; id++)
        NCCL_GIVES(ncclCommFinalize(comms[id]), ncclInProgress, NULL);
    NCCL_OK(ncclCommWindowDeregister(comms[1], windows[1][2]));
    NCCL_GIVES(ncclCommWindowDeregister(comms[1], windows[1][2]), ncclInvalidUsage, "deregistered before");
    for (int id = 0; id < 2; id++) {
        NCCL_OK(async_result_after(comms[id], ncclInProgress));
        NCCL_OK(ncclCommDestroy(comms[id]));
    }
}

TEST_RANKS(a_finalize_reports_a_call_that_has_failed, 2, true)
{
    int *data = series(rank, FEW, 1, 0);
    NCCL_GIVES(
        ncclAllReduce(data, data, 5 + (size_t)rank->id, ncclInt32, ncclSum, rank->comm, rank->stream.handle),
        on_gpu ? ncclSuccess : ncclInvalidUsage, NULL);
    NCCL_GIVES(ncclCommFinalize(rank->comm), ncclInvalidUsage, "ncclCommFinalize");
    NCCL_GIVES(async_result_after(rank->comm, ncclInProgress), ncclInvalidUsage, NULL);
}
