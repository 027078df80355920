/* Tests ncclPutSignal, ncclSignal and ncclWaitSignal. */
#include <unistd.h>

#include "test/nccl/fixture.h"

struct window {
    int *data;
    ncclWindow_t handle;
};

static struct window window_of(const struct rank *rank, size_t count, int first, int step)
{
    struct window window = {series(rank, count, first, step), NULL};
    NCCL_OK(ncclCommWindowRegister(rank->comm, window.data, count * sizeof(int), &window.handle,
                                   NCCL_WIN_COLL_SYMMETRIC));
    return window;
}

static ncclResult_t put(const struct rank *rank, const int *from, size_t count, int peer, struct window to,
                        size_t at)
{
    return ncclPutSignal(from, count, ncclInt32, peer, to.handle, at * sizeof(int), 0, 0, 0, rank->comm,
                         rank->stream.handle);
}

static ncclResult_t signal_to(const struct rank *rank, int peer)
{
    return ncclSignal(peer, 0, 0, 0, rank->comm, rank->stream.handle);
}

static ncclResult_t await(const struct rank *rank, int peer, int count)
{
    return ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = count, .peer = peer}, rank->comm,
                          rank->stream.handle);
}

/* Rank 0 is late, so a wait that did not wait would find old data. The source is overwritten at once. */
static void put_round_a_ring(struct rank *rank)
{
    const size_t counts[] = {1, FEW, 100 * FEW, LOTS};
    const int next = (rank->id + 1) % rank->size, last = (rank->id + rank->size - 1) % rank->size;
    const struct window from = window_of(rank, LOTS + 1, 0, 0), to = window_of(rank, LOTS + 4, -1, 0);
    const int *junk = series(rank, LOTS, -7, 0);
    for (int turn = 0; turn < 4; turn++) {
        const size_t count = counts[turn];
        stream_copy(&rank->stream, from.data + 1, series(rank, count, 10 * turn + rank->id, 1),
                    count * sizeof(int));
        test_sleep_ms(rank->id == 0 ? 20 : 0);
        NCCL_OK(put(rank, from.data + 1, count, next, to, 3));
        stream_copy(&rank->stream, from.data + 1, junk, count * sizeof(int));
        NCCL_OK(await(rank, last, 1));
        CHECK(is_series(rank, to.data + 3, count, 10 * turn + last, 1));
        CHECK(is_series(rank, to.data, 3, -1, 0) && is_series(rank, to.data + 3 + count, 1, -1, 0));
        test_barrier(rank);
    }
    exercise(rank, rank->comm, rank->id, rank->size);
    NCCL_OK(ncclCommWindowDeregister(rank->comm, to.handle));
}

TEST(a_put_has_arrived_when_its_signal_has)
{
    run_ranks_each_way(3, put_round_a_ring);
}

/* There are more puts than one launch takes, and each rank is its own peer too. */
static void put_to_all_in_a_group(struct rank *rank)
{
    enum { RANKS = 3, PUTS = 20, PART = 50, ROW = PUTS * PART };
    const struct window from = window_of(rank, ROW, rank->id * ROW, 1),
                        to = window_of(rank, RANKS * ROW, 0, 0);
    ncclWaitSignalDesc_t waits[RANKS];
    int *sum = series(rank, FEW, 1, 0);
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclAllReduce(sum, sum, FEW, ncclInt32, ncclSum, rank->comm, rank->stream.handle));
    for (int i = 0; i < PUTS * RANKS; i++) {
        const size_t at = (size_t)(i / RANKS) * PART;
        NCCL_OK(put(rank, from.data + at, PART, i % RANKS, to, (size_t)rank->id * ROW + at));
    }
    for (int peer = 0; peer < RANKS; peer++) {
        NCCL_OK(put(rank, from.data, 0, peer, to, 0));
        waits[peer] = (ncclWaitSignalDesc_t){.opCnt = PUTS + 1, .peer = peer};
    }
    NCCL_OK(ncclWaitSignal(RANKS, waits, rank->comm, rank->stream.handle));
    memset(waits, 0, sizeof(waits));
    NCCL_OK(ncclGroupEnd());
    CHECK(is_series(rank, to.data, RANKS * ROW, 0, 1) && is_series(rank, sum, FEW, RANKS, 0));
}

TEST(a_group_puts_to_every_rank_and_waits_for_all)
{
    run_ranks_each_way(3, put_to_all_in_a_group);
}

/* Rank 1 passes on what it gets, and its window is smaller than the others'. */
TEST_RANKS(a_group_keeps_a_wait_before_a_put_and_windows_may_differ_in_size, 3, true)
{
    const struct window window = window_of(rank, rank->id == 1 ? FEW : 2 * FEW, rank->id == 0 ? 5 : 0, 1);
    test_sleep_ms(rank->id == 0 ? 50 : 0);
    INVALID(put(rank, window.data, FEW, 1, window, 1), "run past the window of rank 1, which has 4000");
    NCCL_OK(ncclGroupStart());
    if (rank->id > 0)
        NCCL_OK(await(rank, rank->id - 1, 1));
    if (rank->id < 2)
        NCCL_OK(put(rank, window.data, FEW, rank->id + 1, window, (size_t)rank->id * FEW));
    NCCL_OK(ncclGroupEnd());
    CHECK(is_series(rank, window.data + (rank->id == 2 ? FEW : 0), FEW, 5, 1));
}

/* The other signals come first and are not consumed, so a wait that counted one of them would end early. */
static void wait_for_one_kind(const struct rank *rank, ncclComm_t comm)
{
    cudaStream_t stream = rank->stream.handle;
    struct window window = {series(rank, FEW, rank->id, 0), NULL};
    NCCL_OK(ncclCommWindowRegister(comm, window.data, FEW * sizeof(int), &window.handle, NCCL_WIN_DEFAULT));
    INVALID(ncclSignal(0, 3, 0, 0, comm, stream), "less than numRmaSig, which is 3");
    INVALID(ncclSignal(0, 0, 2, 0, comm, stream), "less than numRmaCtx, which is 2");
    if (rank->id == 1) {
        NCCL_OK(ncclGroupStart());
        for (int i = 0; i < 5; i++)
            NCCL_OK(ncclSignal(0, i % 3, i / 3, 0, comm, stream));
        NCCL_OK(ncclGroupEnd());
        test_sleep_ms(50);
        NCCL_OK(ncclPutSignal(window.data, FEW, ncclInt32, 0, window.handle, 0, 2, 1, 0, comm, stream));
    } else {
        NCCL_OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 1, .sigIdx = 2, .ctx = 1}, comm, stream));
        CHECK(is_series(rank, window.data, FEW, 1, 0));
        for (int i = 0; i < 5; i++)
            NCCL_OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 1, i % 3, i / 3}, comm, stream));
    }
    exercise(rank, comm, rank->id, 2);
}

TEST_RANKS(each_context_and_index_counts_its_own_signals, 2, false)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t child = NULL;
    config.numRmaCtx = 2;
    config.numRmaSig = 3;
    NCCL_OK(ncclCommInitRankConfig(&rank->comm, 2, rank->unique_id, rank->id, &config));
    wait_for_one_kind(rank, rank->comm);
    NCCL_OK(ncclCommSplit(rank->comm, 0, rank->id, &child, NULL));
    wait_for_one_kind(rank, child);
    NCCL_OK(ncclCommDestroy(child));
}

static void signal_without_contexts(struct rank *rank)
{
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    NCCL_OK(ncclCommQueryProperties(rank->comm, &properties));
    CHECK(!properties.hostRmaSupport);
    INVALID(signal_to(rank, 0), "numRmaCtx, which is 0");
}

TEST(a_variable_can_turn_one_sided_calls_off)
{
    setenv("NCCL_NUM_RMA_CTX", "0", true);
    run_ranks(1, true, signal_without_contexts);
}

TEST_RANKS(one_thread_puts_and_waits_for_several_ranks, 1, false)
{
    ncclComm_t comms[2];
    struct rank each[2];
    struct window windows[2];
    NCCL_OK(ncclCommInitAll(comms, 2, (int[2]){0}));
    NCCL_OK(ncclGroupStart());
    for (int id = 0; id < 2; id++) {
        each[id] = (struct rank){id, 2, .comm = comms[id], .stream = stream_create(on_gpu)};
        windows[id].data = series(rank, 2 * LOTS, id, 1);
        NCCL_OK(ncclCommWindowRegister(comms[id], windows[id].data, sizeof(int) * 2 * LOTS,
                                       &windows[id].handle, NCCL_WIN_COLL_SYMMETRIC));
    }
    NCCL_OK(ncclGroupEnd());
    NCCL_OK(ncclGroupStart());
    for (int id = 0; id < 2; id++) {
        NCCL_OK(put(&each[id], windows[id].data, LOTS, 1 - id, windows[id], LOTS));
        NCCL_OK(await(&each[id], 1 - id, 1));
    }
    NCCL_OK(ncclGroupEnd());
    for (int id = 0; id < 2; id++)
        stream_finish(&each[id].stream);
    for (int id = 0; id < 2; id++)
        CHECK(is_series(&each[id], windows[id].data + LOTS, LOTS, 1 - id, 1));
    for (int id = 0; id < 2; id++)
        NCCL_OK(ncclCommDestroy(comms[id]));
}

/* The calls are the first of their kind, so their channels open during the capture. */
static void replay_puts(struct rank *rank)
{
    const int peer = 1 - rank->id;
    const struct window from = window_of(rank, LOTS, 0, 0), to = window_of(rank, LOTS, 0, 0);
    int *copy = series(rank, LOTS, 0, 0);
    stream_begin_capture(&rank->stream);
    NCCL_OK(put(rank, from.data, FEW, peer, to, 0));
    NCCL_OK(ncclGroupStart());
    NCCL_OK(put(rank, from.data + FEW, LOTS - FEW, peer, to, FEW));
    NCCL_OK(await(rank, peer, 2));
    NCCL_OK(ncclGroupEnd());
    stream_copy(&rank->stream, copy, to.data, LOTS * sizeof(int));
    NCCL_OK(signal_to(rank, peer));
    NCCL_OK(await(rank, peer, 1));
    stream_graph graph = stream_end_capture(&rank->stream);
    for (int turn = 0; turn < 4; turn++) {
        stream_copy(&rank->stream, from.data, series(rank, LOTS, 10 * turn + rank->id, 1),
                    LOTS * sizeof(int));
        test_sleep_ms(rank->id == turn % 2 ? 20 : 0);
        stream_replay(&rank->stream, graph);
        NCCL_OK(signal_to(rank, peer));
        NCCL_OK(await(rank, peer, 1));
        CHECK(is_series(rank, copy, LOTS, 10 * turn + peer, 1));
    }
    stream_graph_destroy(graph);
}

TEST(a_graph_replays_puts_signals_and_waits)
{
    if (!on_gpu)
        test_skip("CPU ranks have no graphs");
    run_ranks_each_way(2, replay_puts);
}

/* Only the library orders rank 0's wait, sum and put, and its finalize has to wait for all three. */
TEST_RANKS(one_sided_calls_keep_their_place_on_any_stream, 2, true)
{
    const struct window window = window_of(rank, 2 * FEW, rank->id, 0);
    struct rank other = *rank, third = *rank;
    other.stream = stream_create(on_gpu);
    third.stream = stream_create(on_gpu);
    test_sleep_ms(rank->id == 1 ? 100 : 0);
    NCCL_OK(rank->id == 0 ? await(&other, 1, 1) : put(rank, window.data, FEW, 0, window, 0));
    NCCL_OK(
        ncclAllReduce(window.data, window.data, FEW, ncclInt32, ncclSum, rank->comm, rank->stream.handle));
    NCCL_OK(rank->id == 0 ? put(&third, window.data, FEW, 1, window, FEW) : await(rank, 0, 1));
    NCCL_OK(ncclCommFinalize(rank->comm));
    CHECK(stream_ends_within(&third, 100) &&
          is_series(rank, window.data, (size_t)(1 + rank->id) * FEW, 2, 0));
}

static void put_and_exit(struct rank *rank)
{
    const struct window window = window_of(rank, LOTS, rank->id, 1);
    if (rank->id == 1) {
        NCCL_OK(put(rank, window.data, LOTS, 0, window, 0));
        NCCL_OK(final_result(rank, ncclSuccess));
        _exit(0);
    }
    await_exit(1);
    NCCL_OK(final_result(rank, await(rank, 1, 1)));
    CHECK(is_series(rank, window.data, LOTS, 1, 1));
    NCCL_GIVES(final_result(rank, await(rank, 1, 1)), ncclRemoteError, "rank 1");
    CHECK(!on_gpu || !stream_ends_within(rank, 100));
}

static void put_after_an_exit(struct rank *rank)
{
    const struct window window = window_of(rank, FEW, 0, 0);
    NCCL_OK(signal_to(rank, 1 - rank->id));
    NCCL_OK(final_result(rank, await(rank, 1 - rank->id, 1)));
    if (rank->id == 1)
        _exit(0);
    await_exit(1);
    NCCL_GIVES(final_result(rank, put(rank, window.data, FEW, 1, window, 0)), ncclRemoteError, "rank 1");
}

TEST(an_exit_leaves_its_signals_and_fails_later_waits_and_puts)
{
    run_ranks_each_way(2, put_and_exit);
    run_ranks(2, true, put_after_an_exit);
}

static void wait_in_vain(struct rank *rank)
{
    if (rank->id == 0)
        NCCL_GIVES(final_result(rank, await(rank, 1, 1)), ncclRemoteError, "rank 1 did not do its part");
    test_barrier(rank);
}

TEST(a_wait_for_a_signal_ends_at_the_deadline)
{
    setenv("FERRY_TIMEOUT_MS", "2000", true);
    run_ranks(2, true, wait_in_vain);
}

TEST_RANKS(a_bad_one_sided_call_is_refused_by_name, 2, true)
{
    ncclComm_t comm = rank->comm;
    const int peer = 1 - rank->id;
    const struct window window = window_of(rank, FEW, rank->id, 0), stale = window_of(rank, FEW, 0, 0);
    struct window plain = {series(rank, FEW, 0, 0), NULL};
    NCCL_OK(ncclCommWindowDeregister(comm, stale.handle));
    NCCL_OK(ncclCommRegister(comm, plain.data, FEW, (void **)&plain.handle));
    INVALID(put(rank, NULL, 1, peer, window, 0), "ncclPutSignal: localbuff is NULL");
    INVALID(put(rank, plain.data, 1, peer, window, 0), "no window of this communicator has");
    INVALID(put(rank, stale.data, 1, peer, window, 0), "no window of this communicator has");
    INVALID(put(rank, window.data + 1, FEW, peer, window, 0), "the 1000 elements at localbuff");
    INVALID(put(rank, window.data, SIZE_MAX / 2, peer, window, 0), "elements at localbuff");
    INVALID(put(rank, window.data, 1, 2, window, 0), "peer is 2");
    INVALID(put(rank, window.data, 1, peer, (struct window){NULL, NULL}, 0), "the window is NULL");
    INVALID(put(rank, window.data, 1, peer, stale, 0), "deregistered before");
    INVALID(put(rank, window.data, 1, peer, plain, 0), "is no window");
    INVALID(put(rank, window.data, 2, peer, window, SIZE_MAX / sizeof(int)), "run past the window");
    INVALID(ncclPutSignal(window.data, 1, ncclNumTypes, 0, window.handle, 0, 0, 0, 0, comm, NULL),
            "datatype is");
    INVALID(ncclSignal(-1, 0, 0, 0, comm, NULL), "ncclSignal: peer is -1");
    INVALID(ncclSignal(0, 1, 0, 0, comm, NULL), "sigIdx is 1");
    INVALID(ncclSignal(0, 0, -1, 0, comm, NULL), "ctx is -1");
    INVALID(ncclSignal(0, 0, 0, 4, comm, NULL), "flags is 4");
    INVALID(ncclSignal(0, 0, 0, 0, NULL, NULL), "comm is NULL");
    INVALID(ncclWaitSignal(0, &(ncclWaitSignalDesc_t){0}, comm, NULL), "nDesc is 0");
    INVALID(ncclWaitSignal(1, NULL, comm, NULL), "signalDescs is NULL");
    INVALID(await(rank, peer, 0), "ncclWaitSignal: opCnt is 0");
    INVALID(ncclWaitSignal(2, (ncclWaitSignalDesc_t[]){{1, peer, 0, 0}, {1, 2, 0, 0}}, comm, NULL),
            "peer is 2");

    NCCL_OK(ncclGroupStart());
    NCCL_OK(put(rank, window.data, FEW, peer, window, 0));
    INVALID(await(rank, 5, 1), "peer is 5");
    INVALID(ncclGroupEnd(), "peer is 5");
    exercise(rank, comm, rank->id, 2);
    CHECK(is_series(rank, window.data, FEW, rank->id, 0));
}
