/* Tests that a rank's exit fails the calls which need that rank, and no others. */
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "test/nccl/fixture.h"

static ncclResult_t send_to(const struct rank *rank, int peer, const int *data, size_t count)
{
    return ncclSend(data, count, ncclInt32, peer, rank->comm, rank->stream.handle);
}

static ncclResult_t receive_from(const struct rank *rank, int peer, int *data, size_t count)
{
    return ncclRecv(data, count, ncclInt32, peer, rank->comm, rank->stream.handle);
}

static ncclResult_t sum(const struct rank *rank, int *data, size_t count)
{
    return ncclAllReduce(data, data, count, ncclInt32, ncclSum, rank->comm, rank->stream.handle);
}

/* The sender is late, so the receiver has a long wait in which to take the exit for a failure. */
static void pass_between_0_and_1(const struct rank *rank, int first, unsigned delay_ms)
{
    int *data = series(rank, LOTS, rank->id == 0 ? first : 0, 1);
    test_sleep_ms(rank->id == 0 ? delay_ms : 0);
    NCCL_OK(rank->id == 0 ? send_to(rank, 1, data, LOTS) : receive_from(rank, 0, data, LOTS));
    CHECK(is_series(rank, data, LOTS, first, 1));
}

static enum { EXITS, ABORTS, DESTROYS } departure;

static void leave(const struct rank *rank)
{
    if (departure != EXITS)
        NCCL_OK(departure == ABORTS ? ncclCommAbort(rank->comm) : ncclCommDestroy(rank->comm));
    _exit(0);
}

static void finish_and_leave(struct rank *rank)
{
    exercise(rank, rank->comm, rank->id, 3);
    if (rank->id == 2)
        leave(rank);
    await_exit(2);
    NCCL_OK(final_result(rank, ncclSuccess));
    pass_between_0_and_1(rank, 5, departure == EXITS ? 1200 : 0);
    NCCL_OK(final_result(rank, ncclSuccess));
    NCCL_OK(ncclCommFinalize(rank->comm));
}

STRESS;
TEST(a_rank_that_has_finished_and_left_fails_no_other)
{
    run_ranks_each_way(3, finish_and_leave);
    for (departure = ABORTS; departure <= DESTROYS; departure++)
        run_ranks(3, true, finish_and_leave);
}

/* Each leaves the moment that it has its own result, while the others may still be waiting for theirs. */
static void leave_at_once(struct rank *rank)
{
    int *data = series(rank, LOTS, rank->id, 0);
    NCCL_OK(sum(rank, data, LOTS));
    NCCL_OK(final_result(rank, ncclSuccess));
    if (rank->id != 0)
        _exit(0);
    CHECK(is_series(rank, data, LOTS, 3, 0));
}

static void gather_and_leave_at_once(struct rank *rank)
{
    int *own = series(rank, FEW, rank->id * FEW, 1), *all = series(rank, 3 * FEW, 0, 0);
    NCCL_OK(ncclGather(own, all, FEW, ncclInt32, 0, rank->comm, rank->stream.handle));
    NCCL_OK(final_result(rank, ncclSuccess));
    if (rank->id != 0)
        _exit(0);
    CHECK(is_series(rank, all, 3 * FEW, 0, 1));
}

TEST(a_collective_succeeds_on_all_though_ranks_exit_right_after_it)
{
    run_ranks_each_way(3, leave_at_once);
    run_ranks_each_way(3, gather_and_leave_at_once);
}

static enum { START, SPLIT, WINDOW, SET_UP_CALLS } last_call;

static void set_up_and_leave_at_once(struct rank *rank)
{
    ncclComm_t child = NULL;
    ncclWindow_t window = NULL;
    if (last_call == SPLIT)
        NCCL_OK(ncclCommSplit(rank->comm, rank->id == 2 ? NCCL_SPLIT_NOCOLOR : 0, rank->id, &child, NULL));
    if (last_call == WINDOW)
        NCCL_OK(ncclCommWindowRegister(rank->comm, series(rank, FEW, 0, 0), FEW * sizeof(int), &window,
                                       NCCL_WIN_COLL_SYMMETRIC));
    if (rank->id == 2)
        leave(rank);
    pass_between_0_and_1(rank, 1, 0);
    if (child)
        exercise(rank, child, rank->id, 2);
    NCCL_OK(ncclCommDestroy(child));
    NCCL_OK(ncclCommWindowDeregister(rank->comm, window));
    NCCL_OK(final_result(rank, ncclSuccess));
}

TEST(a_rank_may_exit_right_after_a_start_a_split_or_a_registration)
{
    for (last_call = START; last_call < SET_UP_CALLS; last_call++)
        run_ranks_each_way(3, set_up_and_leave_at_once);
}

static int *slow_input;

static void page_in_slowly(int signal)
{
    (void)signal;
    sleep(2);
    mprotect(slow_input, FEW * sizeof(int), PROT_READ);
}

/* Rank 1 has finished and left long before rank 2 can read its own input. */
static void gather_from_a_slow_rank(struct rank *rank)
{
    int *all = series(rank, 3 * FEW, 0, 0);
    slow_input = mmap(NULL, FEW * sizeof(int), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(slow_input != MAP_FAILED);
    memcpy(slow_input, series(rank, FEW, rank->id * FEW, 1), FEW * sizeof(int));
    if (rank->id == 2) {
        CHECK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = page_in_slowly}, NULL) == 0);
        CHECK(mprotect(slow_input, FEW * sizeof(int), PROT_NONE) == 0);
    }
    NCCL_OK(ncclGather(slow_input, all, FEW, ncclInt32, 0, rank->comm, rank->stream.handle));
    if (rank->id != 0)
        _exit(0);
    CHECK(is_series(rank, all, 3 * FEW, 0, 1));
}

STRESS;
TEST(a_gather_between_islands_waits_for_a_slow_rank_after_a_fast_one_has_left)
{
    if (on_gpu)
        test_skip("a kernel cannot be held up by a page fault");
    setenv("FERRY_ISLAND_SIZE", "1", true);
    run_ranks(3, true, gather_from_a_slow_rank);
}

static bool has_communicated;

static void send_and_leave(struct rank *rank)
{
    int *data[] = {series(rank, FEW, 7 * rank->id, 1), series(rank, 9 * FEW, 9 * rank->id, 1)};
    if (has_communicated)
        pass_between_0_and_1(rank, 1, 0);
    if (rank->id == 1) {
        NCCL_OK(send_to(rank, 0, data[0], FEW));
        NCCL_OK(final_result(rank, send_to(rank, 0, data[1], 9 * FEW)));
        leave(rank);
    }
    await_exit(1);
    NCCL_OK(receive_from(rank, 1, data[0], FEW));
    NCCL_OK(final_result(rank, receive_from(rank, 1, data[1], 9 * FEW)));
    CHECK(is_series(rank, data[0], FEW, 7, 1) && is_series(rank, data[1], 9 * FEW, 9, 1));
    NCCL_GIVES(final_result(rank, receive_from(rank, 1, data[0], FEW)), ncclRemoteError, "rank 1");
}

STRESS;
TEST(sends_that_have_completed_outlive_their_rank)
{
    run_ranks_each_way(2, send_and_leave);
    departure = ABORTS;
    run_ranks_each_way(2, send_and_leave);
    departure = EXITS;
    has_communicated = true;
    run_ranks_each_way(2, send_and_leave);
}

/* Rank 0's group has a part with each of the others. */
static void lose_part_of_a_group(struct rank *rank)
{
    int *data = series(rank, LOTS, rank->id, 1), *more = series(rank, FEW, 0, 0);
    test_barrier(rank);
    if (rank->id == 2)
        _exit(0);
    await_exit(2);
    if (rank->id == 1) {
        NCCL_OK(final_result(rank, receive_from(rank, 0, data, LOTS)));
        CHECK(is_series(rank, data, LOTS, 0, 1));
        _exit(0);
    }
    NCCL_OK(ncclGroupStart());
    NCCL_OK(send_to(rank, 2, more, FEW));
    NCCL_OK(send_to(rank, 1, data, LOTS));
    NCCL_GIVES(final_result(rank, ncclGroupEnd()), ncclRemoteError, "rank 2");
    await_exit(1);
}

STRESS;
TEST(a_send_to_a_rank_that_has_left_fails_and_the_rest_of_its_group_goes_on)
{
    run_ranks_each_way(3, lose_part_of_a_group);
}

static void lose_a_rank_and_shrink(struct rank *rank)
{
    ncclComm_t child = NULL;
    int *data = series(rank, FEW, 0, 0);
    exercise(rank, rank->comm, rank->id, 3);
    if (rank->id == 2)
        _exit(0);
    await_exit(2);
    NCCL_GIVES(sum(rank, data, FEW), ncclRemoteError, "rank 2");
    NCCL_GIVES(async_result_after(rank->comm, ncclSuccess), ncclRemoteError, "rank 2");
    pass_between_0_and_1(rank, 3, 0);
    NCCL_OK(ncclCommShrink(rank->comm, (int[]){2}, 1, &child, NULL, NCCL_SHRINK_ABORT));
    NCCL_OK(ncclCommAbort(rank->comm));
    rank->comm = child;
    exercise(rank, child, rank->id, 2);
}

TEST(a_collective_after_an_exit_is_refused_and_the_survivors_shrink)
{
    run_ranks_each_way(3, lose_a_rank_and_shrink);
}

/* Rank 1 never comes, so rank 0 may be waiting for it, and not for the rank that exits. */
static void lose_a_rank_while_another_is_late(struct rank *rank)
{
    int *data = series(rank, FEW, 0, 0);
    test_barrier(rank);
    if (rank->id == 2) {
        test_sleep_ms(200);
        _exit(0);
    }
    if (rank->id == 1) {
        await_exit(0);
        return;
    }
    const uint64_t start = test_now_ms();
    NCCL_GIVES(final_result(rank, sum(rank, data, FEW)), ncclRemoteError, "rank 2");
    CHECK(test_now_ms() - start < 20000);
    /* A destroy would wait for rank 1. Only exit() unblocks the stream, but LeakSanitizer crashes there
     * beside UCX.
     */
    (on_gpu ? exit : _exit)(0);
}

STRESS;
TEST(an_exit_fails_a_collective_that_waits_for_another_rank)
{
    run_ranks_each_way(3, lose_a_rank_while_another_is_late);
}

STRESS;
TEST_RANKS(ranks_go_on_without_one_that_has_destroyed_its_end, 3, true)
{
    if (rank->id == 2) {
        NCCL_OK(ncclCommDestroy(rank->comm));
        rank->comm = NULL;
    }
    test_barrier(rank);
    if (rank->id < 2)
        pass_between_0_and_1(rank, 1, 0);
}
