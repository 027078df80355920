/* Tests NCCL calls on several streams and in graphs, which needs a GPU. */
#include "device/user_stream.h"
#include "test/nccl/fixture.h"

static void run_on_gpu(int size, void (*body)(struct rank *))
{
    if (!on_gpu)
        test_skip("CPU ranks have no streams");
    run_ranks(size, true, body);
}

/* Rank 1 is late, so all of rank 0's calls are queued while the first still waits. */
static void change_streams(struct rank *rank)
{
    int *data = series(rank, LOTS, 1, 0);
    test_barrier(rank);
    test_sleep_ms(rank->id == 1 ? 200 : 0);
    for (int turn = 0; turn < 6; turn++) {
        struct stream brief = stream_create(true);
        NCCL_OK(ncclAllReduce(data, data, turn % 3 ? FEW : LOTS, ncclInt32, ncclSum, rank->comm,
                              turn == 2 ? NULL : brief.handle));
        stream_destroy(&brief);
    }
    NCCL_OK(ncclAllReduce(data, data, FEW, ncclInt32, ncclSum, rank->comm, rank->stream.handle));
    CHECK(is_series(rank, data, FEW, 128, 0));
    CHECK(is_series(rank, data + FEW, LOTS - FEW, 4, 0));
}

TEST(calls_on_different_streams_run_in_order)
{
    run_on_gpu(2, change_streams);
}

/* The transfers are the first of their kind, so whatever they set up happens during the capture. */
static void replay(struct rank *rank)
{
    cudaStream_t stream = rank->stream.handle;
    int *data = series(rank, LOTS, 1, 0), *copy = series(rank, LOTS, 0, 0);
    stream_begin_capture(&rank->stream);
    NCCL_OK(ncclAllReduce(data, data, LOTS, ncclInt32, ncclSum, rank->comm, stream));
    NCCL_OK(ncclAllReduce(data, data, LOTS, ncclInt32, ncclMax, rank->comm, stream));
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclSend(data, LOTS, ncclInt32, 1 - rank->id, rank->comm, stream));
    NCCL_OK(ncclRecv(copy, LOTS, ncclInt32, 1 - rank->id, rank->comm, stream));
    NCCL_OK(ncclGroupEnd());
    stream_graph graph = stream_end_capture(&rank->stream);
    for (int turn = 0; turn < 3; turn++) {
        stream_replay(&rank->stream, graph);
        NCCL_OK(ncclAllReduce(data, data, LOTS, ncclInt32, ncclSum, rank->comm, stream));
        CHECK(is_series(rank, copy, LOTS, 2 << 2 * turn, 0));
    }
    test_barrier(rank);
    if (rank->id == 0) {
        stream_replay(&rank->stream, graph);
        test_sleep_ms(50);
        NCCL_OK(ncclCommAbort(rank->comm));
        rank->comm = NULL;
        stream_finish(&rank->stream);
    }
    test_barrier(rank);
    stream_graph_destroy(graph);
}

TEST(graphs_mix_with_direct_calls_and_an_abort_ends_a_replay)
{
    run_on_gpu(2, replay);
    setenv("FERRY_ISLAND_SIZE", "1", true);
    run_on_gpu(2, replay);
}

static stream_graph capture_two_calls(struct rank *rank, int *data, size_t count)
{
    stream_begin_capture(&rank->stream);
    NCCL_OK(ncclAllReduce(data, data, count, ncclInt32, ncclMax, rank->comm, rank->stream.handle));
    stream_copy(&rank->stream, data + count, data, sizeof(*data));
    NCCL_OK(ncclAllReduce(data, data, count, ncclInt32, ncclSum, rank->comm, rank->stream.handle));
    stream_copy(&rank->stream, data + count, data, sizeof(*data));
    return stream_end_capture(&rank->stream);
}

/*
 * Nothing but the library orders the three streams. The ranks are late in turn, so all of the other's work is
 * queued while its first call still waits. That first call comes before any capture.
 */
static void mix_replays_and_direct_calls(struct rank *rank)
{
    enum { TURNS = 6 };
    const struct stream others[] = {stream_create(true), stream_create(true)};
    const size_t counts[] = {FEW, LOTS};
    int *direct = series(rank, LOTS, 1, 0);
    int *replayed[] = {series(rank, FEW + 1, 1, 0), series(rank, LOTS + 1, 1, 0)};
    stream_graph graphs[2];
    for (int turn = 0; turn < TURNS; turn++) {
        test_barrier(rank);
        test_sleep_ms(rank->id == turn % 2 ? 100 : 0);
        NCCL_OK(ncclAllReduce(direct, direct, LOTS, ncclInt32, ncclSum, rank->comm, others[0].handle));
        for (int i = 0; i < 2 && turn == 0; i++)
            graphs[i] = capture_two_calls(rank, replayed[i], counts[i]);
        stream_replay(&others[1], graphs[turn % 2]);
        stream_replay(&rank->stream, graphs[1 - turn % 2]);
        NCCL_OK(ncclAllReduce(direct, direct, LOTS, ncclInt32, ncclSum, rank->comm, others[0].handle));
        NCCL_OK(final_result(rank, ncclSuccess));
        stream_finish(&others[0]);
        stream_finish(&others[1]);
    }
    CHECK(is_series(rank, direct, LOTS, 1 << 2 * TURNS, 0));
    for (int i = 0; i < 2; i++) {
        CHECK(is_series(rank, replayed[i], counts[i] + 1, 1 << TURNS, 0));
        stream_graph_destroy(graphs[i]);
    }
}

TEST(replays_and_direct_calls_on_different_streams_run_in_order)
{
    run_on_gpu(2, mix_replays_and_direct_calls);
}

/* Rank 1 is late, so rank 0's replay still waits for it when the finalize comes. */
static void finalize_during_replay(struct rank *rank)
{
    const struct rank other_stream = {.stream = stream_create(true)};
    int *data = series(rank, FEW, 1, 0);
    stream_begin_capture(&rank->stream);
    NCCL_OK(ncclAllReduce(data, data, FEW, ncclInt32, ncclSum, rank->comm, rank->stream.handle));
    stream_graph graph = stream_end_capture(&rank->stream);
    test_barrier(rank);
    test_sleep_ms(rank->id == 1 ? 200 : 0);
    stream_replay(&rank->stream, graph);
    NCCL_OK(ncclCommFinalize(rank->comm));
    CHECK(is_series(&other_stream, data, FEW, 2, 0));
    stream_graph_destroy(graph);
}

TEST(a_finalize_waits_for_a_replay)
{
    run_on_gpu(2, finalize_during_replay);
    setenv("FERRY_ISLAND_SIZE", "1", true);
    run_on_gpu(2, finalize_during_replay);
    setenv("NCCL_GRAPH_MIXING_SUPPORT", "0", true);
    run_on_gpu(2, finalize_during_replay);
}

/* Both branches start at the graph's root, so only the library orders their calls. */
static void capture_on_brief_streams(struct rank *rank)
{
    struct stream branches[] = {stream_create(true), stream_create(true)};
    int *data = series(rank, LOTS, 1 + rank->id, 0);
    stream_begin_capture(&rank->stream);
    for (int i = 0; i < 2; i++)
        CHECK_EQUAL(ferry_stream_follow(0, branches[i].handle, rank->stream.handle), FERRY_OK);
    for (int i = 0; i < 2; i++) {
        NCCL_OK(ncclAllReduce(data, data, LOTS, ncclInt32, i == 0 ? ncclMax : ncclSum, rank->comm,
                              branches[i].handle));
        CHECK_EQUAL(ferry_stream_follow(0, rank->stream.handle, branches[i].handle), FERRY_OK);
        stream_destroy(&branches[i]);
    }
    stream_graph graph = stream_end_capture(&rank->stream);
    stream_replay(&rank->stream, graph);
    CHECK(is_series(rank, data, LOTS, 4, 0));
    stream_graph_destroy(graph);
}

TEST(a_graphs_calls_keep_their_order_when_a_stream_is_destroyed_during_the_capture)
{
    run_on_gpu(2, capture_on_brief_streams);
}
