/* Tests suspends, resumes and memory statistics, and the GPU memory that a communicator takes. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "harness/memory.h"
#include "test/nccl/fixture.h"

enum { MIB = 1 << 20, CYCLES = 200, DENSE = 1 << 16 };

static uint64_t stat_of(ncclComm_t comm, ncclCommMemStat_t stat)
{
    uint64_t value = UINT64_MAX;
    NCCL_OK(ncclCommMemStats(comm, stat, &value));
    return value;
}

static void sum(const struct rank *rank, ncclComm_t comm, int *data, size_t count)
{
    NCCL_OK(ncclAllReduce(data, data, count, ncclInt32, ncclSum, comm, rank->stream.handle));
}

/* A send is still in the receiver's FIFO during the suspend. */
static void suspend_between_calls(struct rank *rank)
{
    int *data = series(rank, LOTS, 1, 0), *sent = series(rank, FEW, 7, 1), *got = series(rank, FEW, 0, 0);
    ncclWindow_t window = NULL;
    NCCL_OK(ncclCommWindowRegister(rank->comm, data, LOTS * sizeof(int), &window, NCCL_WIN_COLL_SYMMETRIC));
    for (int cycle = 0, expected = rank->size; cycle < 2; cycle++, expected *= rank->size) {
        sum(rank, rank->comm, data, LOTS);
        if (rank->id == 0)
            NCCL_OK(
                ncclSend(sent + cycle, FEW - 1, ncclInt32, rank->size - 1, rank->comm, rank->stream.handle));
        NCCL_OK(ncclCommSuspend(rank->comm, NCCL_SUSPEND_MEM));
        CHECK(is_series(rank, data, LOTS, expected, 0));
        NCCL_OK(ncclCommResume(rank->comm));
        if (rank->id == rank->size - 1) {
            NCCL_OK(ncclRecv(got, FEW - 1, ncclInt32, 0, rank->comm, rank->stream.handle));
            CHECK(is_series(rank, got, FEW - 1, 7 + cycle, 1));
        }
        exercise(rank, rank->comm, rank->id, rank->size);
    }
    NCCL_OK(ncclCommSuspend(rank->comm, NCCL_SUSPEND_MEM));
}

STRESS;
TEST(calls_windows_and_unreceived_sends_survive_a_suspend)
{
    run_ranks_each_way(3, suspend_between_calls);
}

TEST_RANKS(a_suspended_communicator_answers_queries_and_refuses_calls, 2, true)
{
    ncclComm_t comm = rank->comm, child = NULL;
    ncclWindow_t window = NULL;
    int *data = series(rank, FEW, 1, 0), size = 0;
    uint64_t value = 0;
    const uint64_t bytes = stat_of(comm, ncclStatGpuMemSuspend);
    CHECK_EQUAL(bytes > 0, on_gpu);
    CHECK_EQUAL(stat_of(comm, ncclStatGpuMemTotal), bytes + stat_of(comm, ncclStatGpuMemPersist));
    NCCL_GIVES(ncclCommMemStats(comm, (ncclCommMemStat_t)4, &value), ncclInvalidArgument, "stat is 4");
    NCCL_GIVES(ncclCommMemStats(comm, ncclStatGpuMemTotal, NULL), ncclInvalidArgument, "value");
    NCCL_GIVES(ncclCommSuspend(NULL, NCCL_SUSPEND_MEM), ncclInvalidArgument, "comm");
    NCCL_OK(ncclCommSuspend(comm, 0));
    NCCL_GIVES(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
    CHECK_EQUAL(stat_of(comm, ncclStatGpuMemSuspended), 0);

    NCCL_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    CHECK(stat_of(comm, ncclStatGpuMemSuspended) == 1 && stat_of(comm, ncclStatGpuMemSuspend) == bytes);
    NCCL_OK(ncclCommCount(comm, &size));
    CHECK(size == 2 && async_result_after(comm, ncclInProgress) == ncclSuccess);
    NCCL_GIVES(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "suspended already");
    NCCL_GIVES(ncclAllReduce(data, data, FEW, ncclInt32, ncclSum, comm, NULL), ncclInvalidUsage,
               "is suspended");
    NCCL_GIVES(ncclSend(data, FEW, ncclInt32, 1 - rank->id, comm, NULL), ncclInvalidUsage, "is suspended");
    NCCL_GIVES(ncclCommWindowRegister(comm, data, FEW, &window, 0), ncclInvalidUsage, "is suspended");
    NCCL_GIVES(ncclCommSplit(comm, 0, 0, &child, NULL), ncclInvalidUsage, "is suspended");
    NCCL_OK(ncclCommResume(comm));
    exercise(rank, comm, rank->id, 2);

    /* A group that is dropped suspends nothing. */
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    NCCL_GIVES(ncclCommResume(NULL), ncclInvalidArgument, "comm");
    NCCL_GIVES(ncclGroupEnd(), ncclInvalidArgument, "comm");
    exercise(rank, comm, rank->id, 2);

    NCCL_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    if (rank->id == 0)
        NCCL_OK(ncclCommAbort(comm));
    else
        NCCL_OK(ncclCommFinalize(comm));
    rank->comm = rank->id == 0 ? NULL : comm;
}

/* The large call is the first, and is in the group with the suspend. */
TEST_RANKS(one_thread_suspends_and_resumes_several_ranks, 1, false)
{
    struct rank ranks[2] = {*rank, *rank};
    int *data[] = {series(rank, LOTS, 1, 0), series(rank, LOTS, 2, 0)};
    ranks[1].stream = stream_create(on_gpu);
    NCCL_OK(ncclGroupStart());
    for (int i = 0; i < 2; i++)
        NCCL_OK(ncclCommInitRank(&ranks[i].comm, 2, rank->unique_id, i));
    NCCL_OK(ncclGroupEnd());
    for (int cycle = 0; cycle < 2; cycle++) {
        NCCL_OK(ncclGroupStart());
        for (int i = 0; i < 2; i++) {
            sum(&ranks[i], ranks[i].comm, data[i], LOTS);
            NCCL_OK(ncclCommSuspend(ranks[i].comm, NCCL_SUSPEND_MEM));
        }
        NCCL_OK(ncclGroupEnd());
        NCCL_OK(ncclGroupStart());
        for (int i = 0; i < 2; i++) {
            CHECK(stat_of(ranks[i].comm, ncclStatGpuMemSuspended) &&
                  is_series(rank, data[i], LOTS, 3 << cycle, 0));
            NCCL_OK(ncclCommResume(ranks[i].comm));
        }
        NCCL_OK(ncclGroupEnd());
    }
    for (int i = 0; i < 2; i++)
        NCCL_OK(ncclCommDestroy(ranks[i].comm));
    stream_destroy(&ranks[1].stream);
}

/* Rank 1 is late, so rank 0's first resume runs into its deadline. */
static void retry_without_blocking(struct rank *rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    NCCL_GIVES(ncclCommInitRankConfig(&rank->comm, 2, rank->unique_id, rank->id, &config), ncclInProgress,
               NULL);
    CHECK_EQUAL(async_result_after(rank->comm, ncclInProgress), ncclSuccess);
    NCCL_GIVES(ncclCommSuspend(rank->comm, NCCL_SUSPEND_MEM), ncclInProgress, NULL);
    CHECK_EQUAL(async_result_after(rank->comm, ncclInProgress), ncclSuccess);
    for (int turn = 0; turn < 2; turn++) {
        if (rank->id == turn) {
            NCCL_GIVES(ncclCommResume(rank->comm), ncclInProgress, NULL);
            CHECK_EQUAL(async_result_after(rank->comm, ncclInProgress), ncclRemoteError);
        }
        test_barrier(rank);
    }
    NCCL_GIVES(ncclCommResume(rank->comm), ncclInProgress, NULL);
    CHECK_EQUAL(async_result_after(rank->comm, ncclInProgress), ncclSuccess);
    exercise(rank, rank->comm, rank->id, 2);
}

STRESS;
TEST(a_non_blocking_resume_that_has_failed_can_be_repeated)
{
    setenv("FERRY_TIMEOUT_MS", "3000", true);
    run_ranks(2, false, retry_without_blocking);
}

/* Rank 0's teardown of each window is still waiting in the background when it suspends, or resumes. */
static void deregister_late(struct rank *rank)
{
    ncclWindow_t windows[2];
    for (int i = 0; i < 2; i++)
        NCCL_OK(ncclCommWindowRegister(rank->comm, series(rank, FEW, 0, 0), FEW * sizeof(int), &windows[i],
                                       NCCL_WIN_COLL_SYMMETRIC));
    for (int i = 0; i < 2; i++) {
        test_sleep_ms(rank->id == 1 ? 4000 : 0);
        NCCL_OK(ncclCommWindowDeregister(rank->comm, windows[i]));
        NCCL_OK(i == 0 ? ncclCommSuspend(rank->comm, NCCL_SUSPEND_MEM) : ncclCommResume(rank->comm));
    }
    exercise(rank, rank->comm, rank->id, 2);
}

STRESS;
TEST(a_suspend_and_a_resume_wait_for_a_rank_that_deregisters_its_window_late)
{
    run_ranks(2, true, deregister_late);
}

TEST_RANKS(a_ranks_exit_fails_a_resume, 2, true)
{
    NCCL_OK(ncclCommSuspend(rank->comm, NCCL_SUSPEND_MEM));
    if (rank->id == 1)
        _exit(0);
    NCCL_GIVES(ncclCommResume(rank->comm), ncclRemoteError, "rank 1");
    CHECK_EQUAL(stat_of(rank->comm, ncclStatGpuMemSuspended), 1);
}

/* ---- On a GPU. Its free memory is all processes', so nothing else may run on it. ---- */

static void run_on_gpu(int size, bool joins, void (*body)(struct rank *))
{
    if (!on_gpu)
        test_skip("it measures a GPU");
    run_ranks(size, joins, body);
}

static int64_t free_bytes(const struct rank *rank)
{
    stream_finish(&rank->stream);
    test_barrier(rank);
    const size_t bytes = harness_gpu_free_bytes();
    test_barrier(rank);
    return (int64_t)bytes;
}

/* For each rank, in KiB. */
static int64_t taken_since(const struct rank *rank, int64_t before, const char *what)
{
    const int64_t kib = (before - free_bytes(rank)) / rank->size / 1024;
    if (rank->id == 0)
        printf("# %d ranks, %s: %lld KiB\n", rank->size, what, (long long)kib);
    fflush(stdout);
    return kib;
}

/* The first communicator has loaded the kernels, which belong to the process. The capture is the first large
 * call. */
static void cycle_beside_a_graph(struct rank *rank)
{
    ncclComm_t comm = NULL;
    int *input = series(rank, LOTS, rank->id, 1), *zeros = series(rank, LOTS, 0, 0);
    int *output = series(rank, LOTS, 0, 0), *few = series(rank, FEW, 0, 0), *copy = series(rank, FEW, 0, 0);
    int *dense = series(rank, DENSE, 0, 0);
    const int size = rank->size, first = size * (size - 1) / 2;
    const bool is_one_island = !getenv("FERRY_ISLAND_SIZE");
    cudaStream_t stream = rank->stream.handle;
    const int64_t at_start = free_bytes(rank);
    NCCL_OK(ncclCommInitRank(&rank->comm, size, rank->unique_id, rank->id));
    sum(rank, rank->comm, output, LOTS);
    sum(rank, rank->comm, few, FEW);
    NCCL_OK(ncclCommSuspend(rank->comm, NCCL_SUSPEND_MEM));
    const int64_t with_kernels =
        taken_since(rank, at_start, "the kernels and the first communicator, suspended");
    NCCL_OK(ncclCommResume(rank->comm));
    const int64_t without = free_bytes(rank);
    NCCL_OK(ncclCommSplit(rank->comm, 0, 0, &comm, NULL));
    /* Between islands even a small call needs the scratch buffers. */
    if (is_one_island)
        sum(rank, comm, few, FEW);
    CHECK(taken_since(rank, without, "fresh") <= 17 * 1024);
    NCCL_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    CHECK(taken_since(rank, without, "suspended") < 4 * 1024);
    NCCL_OK(ncclCommResume(comm));

    test_sleep_ms((unsigned)rank->id * 50);
    stream_begin_capture(&rank->stream);
    NCCL_OK(ncclAllReduce(input, output, LOTS, ncclInt32, ncclSum, comm, stream));
    /* Dense packets need cleared memory. As floats these numbers are subnormal, and add as integers do. */
    NCCL_OK(ncclAllReduce(input, dense, DENSE, ncclFloat32, ncclSum, comm, stream));
    NCCL_OK(ncclAllReduce(input, few, FEW, ncclInt32, ncclSum, comm, stream));
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclSend(few, FEW, ncclInt32, (rank->id + 1) % size, comm, stream));
    NCCL_OK(ncclRecv(copy, FEW, ncclInt32, (rank->id + size - 1) % size, comm, stream));
    NCCL_OK(ncclGroupEnd());
    stream_graph graph = stream_end_capture(&rank->stream);
    int64_t resumed = 0;
    int descriptors = 0;
    const uint64_t started_ms = test_now_ms();
    const int cycles = size == 2 && is_one_island ? CYCLES : 5;
    for (int cycle = 0; cycle <= cycles; cycle++) {
        const size_t count = cycle % 50 == 0 ? LOTS : LOTS / 16;
        stream_copy(&rank->stream, output, zeros, LOTS * sizeof(int));
        stream_copy(&rank->stream, copy, zeros, FEW * sizeof(int));
        stream_copy(&rank->stream, dense, zeros, DENSE * sizeof(int));
        stream_replay(&rank->stream, graph);
        sum(rank, comm, zeros, FEW);
        NCCL_OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
        CHECK(is_series(rank, output, count, first, size) && is_series(rank, copy, FEW, first, size));
        CHECK(is_series(rank, dense, DENSE, first, size));
        if (cycle == cycles)
            CHECK(taken_since(rank, without, "suspended after the cycles") < 4 * 1024);
        NCCL_OK(ncclCommResume(comm));
        if (cycle == 0) {
            taken_since(rank, without, "after a large call");
            resumed = free_bytes(rank);
            descriptors = test_count_descriptors();
        }
    }
    if (rank->id == 0)
        printf("# %d cycles: %d ms\n", cycles, (int)(test_now_ms() - started_ms));
    CHECK(taken_since(rank, resumed, "leaked") <= 0);
    CHECK(test_count_descriptors() <= descriptors);
    stream_graph_destroy(graph);
    NCCL_OK(ncclCommDestroy(comm));
    NCCL_OK(ncclCommDestroy(rank->comm));
    rank->comm = NULL;
    CHECK(with_kernels - taken_since(rank, at_start, "the kernels alone") < 4 * 1024);
}

TEST(two_hundred_suspends_beside_a_graph_leak_nothing)
{
    run_on_gpu(2, false, cycle_beside_a_graph);
    run_on_gpu(4, false, cycle_beside_a_graph);
    setenv("FERRY_ISLAND_SIZE", "1", true);
    run_on_gpu(2, false, cycle_beside_a_graph);
}

/*
 * Rank 1's cudaFree waits for its receive, and so holds up its driver until rank 0 has sent. Before that,
 * rank 0's first large call on another communicator needs rank 1's scratch memory.
 */
static void grow_beside_a_stuck_driver(struct rank *rank)
{
    ncclComm_t other = NULL;
    const struct stream second = stream_create(true);
    int *data = series(rank, LOTS, 1, 0), *word = series(rank, 1, rank->id, 0);
    void *doomed = harness_memory_alloc(MEMORY_PLAIN, 64 * MIB);
    NCCL_OK(ncclCommSplit(rank->comm, 0, 0, &other, NULL));
    test_barrier(rank);
    if (rank->id == 1) {
        NCCL_OK(ncclRecv(word, 1, ncclInt32, 0, rank->comm, second.handle));
        harness_memory_free(MEMORY_PLAIN, doomed, 64 * MIB);
        sum(rank, other, data, LOTS);
    } else {
        test_sleep_ms(300);
        sum(rank, other, data, LOTS);
        NCCL_OK(ncclSend(word, 1, ncclInt32, 1, rank->comm, second.handle));
    }
    stream_finish(&second);
    CHECK(is_series(rank, data, LOTS, 2, 0) && is_series(rank, word, 1, 0, 0));
    NCCL_OK(ncclCommDestroy(other));
}

TEST(the_first_large_call_does_not_wait_for_a_peer_whose_driver_is_stuck)
{
    run_on_gpu(2, true, grow_beside_a_stuck_driver);
}

static void *exit_soon(void *unused)
{
    (void)unused;
    test_sleep_ms(500);
    _exit(0);
}

/* Rank 1 dies in its suspend, while that of rank 0 waits for a receive that then holds its stream. */
static void die_during_the_wait(struct rank *rank)
{
    int *data = series(rank, FEW, 1, 0);
    pthread_t thread;
    if (rank->id == 0)
        NCCL_OK(ncclRecv(data, FEW, ncclInt32, 1, rank->comm, rank->stream.handle));
    else
        CHECK(pthread_create(&thread, NULL, exit_soon, NULL) == 0);
    CHECK(ncclCommSuspend(rank->comm, NCCL_SUSPEND_MEM) != ncclSuccess);
    CHECK_EQUAL(stat_of(rank->comm, ncclStatGpuMemSuspended), 0);
}

TEST(a_suspend_does_not_hang_behind_a_call_that_has_failed)
{
    run_on_gpu(2, true, die_during_the_wait);
}
