/* Tests a rank that ends its communicators and exits while its peers are still busy. */
#include <unistd.h>

#include "test/nccl/fixture.h"

/* Far more than the one wait for a busy peer, and far less than a wait for each communicator. */
enum { GROUPS = 8, PROMPT_MS = 3000 };

static enum { DESTROYS, FINALIZES, ABORTS, DEREGISTERS, ENDINGS } ending;
static uint64_t *ended_at_ms;

static void end_group(ncclComm_t comm, ncclWindow_t window)
{
    if (ending == DEREGISTERS)
        NCCL_OK(ncclCommWindowDeregister(comm, window));
    if (ending == FINALIZES)
        NCCL_OK(ncclCommFinalize(comm));
    NCCL_OK(ending == ABORTS ? ncclCommAbort(comm) : ncclCommDestroy(comm));
}

/* The last rank's final act on each communicator is a send, which rank 0 receives after that rank's exit. */
static void end_first(struct rank *rank)
{
    const int last = rank->size - 1;
    ncclComm_t groups[GROUPS] = {rank->comm};
    ncclWindow_t windows[GROUPS] = {NULL};
    int *message = series(rank, FEW, rank->id, 1);
    for (int i = 0; i < GROUPS; i++) {
        if (i > 0)
            NCCL_OK(ncclCommSplit(rank->comm, 0, 0, &groups[i], NULL));
        if (ending != DESTROYS)
            NCCL_OK(ncclCommWindowRegister(groups[i], series(rank, FEW, 0, 0), FEW * sizeof(int), &windows[i],
                                           NCCL_WIN_COLL_SYMMETRIC));
        exercise(rank, groups[i], rank->id, rank->size);
    }
    rank->comm = NULL;
    if (rank->id == last) {
        for (int i = 0; i < GROUPS; i++)
            NCCL_OK(ncclSend(message, FEW, ncclInt32, 0, groups[i], rank->stream.handle));
        if (ending == ABORTS)
            stream_finish(&rank->stream);
        *ended_at_ms = test_now_ms();
        for (int i = 0; i < GROUPS; i++)
            end_group(groups[i], windows[i]);
        exit(0);
    }
    await_exit(last);
    CHECK(test_now_ms() - *ended_at_ms < (getenv("TEST_SLOW_MACHINE") ? 3 : 1) * (PROMPT_MS + 300));
    for (int i = 0; i < GROUPS; i++) {
        int *received = series(rank, FEW, 0, 0);
        ncclResult_t state = ncclInternalError;
        if (rank->id == 0) {
            NCCL_OK(ncclRecv(received, FEW, ncclInt32, last, groups[i], rank->stream.handle));
            CHECK(is_series(rank, received, FEW, last, 1));
        }
        NCCL_OK(ncclCommGetAsyncError(groups[i], &state));
        NCCL_OK(state);
        end_group(groups[i], windows[i]);
    }
}

static void run_ending_ranks(int size)
{
    ended_at_ms = test_shared_memory(sizeof(*ended_at_ms));
    run_ranks(size, true, end_first);
}

TEST(a_rank_that_ends_first_exits_promptly_and_its_last_sends_arrive)
{
    run_ending_ranks(2);
}

STRESS;
TEST(a_rank_that_ends_first_in_any_way_exits_promptly)
{
    for (ending = FINALIZES; ending < ENDINGS; ending++)
        run_ending_ranks(2);
    ending = DESTROYS;
    setenv("FERRY_ISLAND_SIZE", "2", true);
    run_ending_ranks(4);
    setenv("FERRY_TRANSPORT", "tcp", true);
    run_ending_ranks(2);
}

/* What the destroy has left undone is finished once the peer ends its rank too. */
TEST_RANKS(a_teardown_that_waited_for_a_peer_ends_in_the_background, 2, true)
{
    exercise(rank, rank->comm, rank->id, 2);
    if (rank->id == 0)
        test_barrier(rank);
    NCCL_OK(ncclCommDestroy(rank->comm));
    rank->comm = NULL;
    if (rank->id == 1) {
        CHECK(test_await_threads("ferry-proxy", 1) == 1);
        test_barrier(rank);
    }
    CHECK_EQUAL(test_await_threads("ferry-", 0), 0);
}

static const struct rank *exiting_rank;

/* It stands for CUDA's handlers: it was installed before the library's, and so runs after that. */
static void watch_the_teardown(void)
{
    test_barrier(exiting_rank);
    test_barrier(exiting_rank);
    test_sleep_ms(300);
    if (test_await_threads("ferry-proxy", 1) != 1)
        _exit(1);
}

TEST_RANKS(a_teardown_does_not_go_on_while_the_process_exits, 2, false)
{
    exiting_rank = rank;
    if (rank->id == 1)
        CHECK_EQUAL(atexit(watch_the_teardown), 0);
    NCCL_OK(ncclCommInitRank(&rank->comm, 2, rank->unique_id, rank->id));
    if (rank->id == 0)
        test_barrier(rank);
    NCCL_OK(ncclCommDestroy(rank->comm));
    rank->comm = NULL;
    if (rank->id == 1)
        exit(0);
    test_barrier(rank);
}
