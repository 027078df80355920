/*
 * nccl-compare: the overhead of libferry-nccl.so. It alternates the same calls through that library and
 * through Ferry's own API, on the same buffers and stream, and times them as nccl-tests does. Run it under
 * mpirun, on a GPU.
 */
#include <stdio.h>
#include <stdlib.h>

#include <ferry/collective.h>
#include <ferry/detail/platform.h>

#include "harness/gpu.h"
#include "harness/memory.h"
#include "harness/stream.h"
#include "nccl/abi.h"

enum {
    CALLS = 50,
    ROUNDS = 21,
    GROUPED = 100,
    MAX_SIZES = 16,
    MAX_BYTES = 64 << 20,
    SEND_AND_RECEIVE = FERRY_BARRIER,
    KINDS
};
enum { THROUGH_FERRY, THROUGH_NCCL, VARIANTS };
enum { HOST, DIRECT, GRAPH, TIMES };

static const char *const kind_names[KINDS] = {"allreduce", "reduce",    "reduce-scatter",
                                              "broadcast", "allgather", "alltoall",
                                              "gather",    "scatter",   "sendrecv"};

static struct {
    ferry_comm *comm;
    ferry_coll *coll;
    ncclComm_t nccl;
    struct stream stream;
    int rank, size;
    void *in, *out;
} state;

static void must(int status)
{
    if (status != FERRY_OK)
        harness_die("Ferry", ferry_last_error());
}

static void must_nccl(ncclResult_t result)
{
    if (result != ncclSuccess)
        harness_die("NCCL", ncclGetLastError(NULL));
}

static int call_ferry(int kind, size_t count)
{
    const ferry_collective call = {(enum ferry_collective_kind)kind,
                                   FERRY_F32,
                                   FERRY_SUM,
                                   0,
                                   state.in,
                                   state.out,
                                   count,
                                   .factor = NULL};
    const ferry_transfer ring[] = {
        {(state.rank + 1) % state.size, false, state.in, count * sizeof(float)},
        {(state.rank + state.size - 1) % state.size, true, state.out, count * sizeof(float)}};
    return kind == SEND_AND_RECEIVE ? ferry_coll_exchange(state.coll, ring, 2, state.stream.handle)
                                    : ferry_coll_run(state.coll, &call, state.stream.handle);
}

static ncclResult_t call_nccl(int kind, size_t count)
{
    cudaStream_t stream = state.stream.handle;
    switch (kind) {
    case FERRY_ALLREDUCE:
        return ncclAllReduce(state.in, state.out, count, ncclFloat32, ncclSum, state.nccl, stream);
    case FERRY_REDUCE:
        return ncclReduce(state.in, state.out, count, ncclFloat32, ncclSum, 0, state.nccl, stream);
    case FERRY_REDUCE_SCATTER:
        return ncclReduceScatter(state.in, state.out, count, ncclFloat32, ncclSum, state.nccl, stream);
    case FERRY_BROADCAST:
        return ncclBroadcast(state.in, state.out, count, ncclFloat32, 0, state.nccl, stream);
    case FERRY_ALLGATHER:
        return ncclAllGather(state.in, state.out, count, ncclFloat32, state.nccl, stream);
    case FERRY_ALLTOALL:
        return ncclAlltoAll(state.in, state.out, count, ncclFloat32, state.nccl, stream);
    case FERRY_GATHER:
        return ncclGather(state.in, state.out, count, ncclFloat32, 0, state.nccl, stream);
    case FERRY_SCATTER:
        return ncclScatter(state.in, state.out, count, ncclFloat32, 0, state.nccl, stream);
    default:
        ncclGroupStart();
        ncclSend(state.in, count, ncclFloat32, (state.rank + 1) % state.size, state.nccl, stream);
        ncclRecv(state.out, count, ncclFloat32, (state.rank + state.size - 1) % state.size, state.nccl,
                 stream);
        return ncclGroupEnd();
    }
}

static void make_calls(int variant, int kind, size_t count)
{
    for (int i = 0; i < CALLS; i++)
        variant == THROUGH_NCCL ? must_nccl(call_nccl(kind, count)) : must(call_ferry(kind, count));
}

/* A call that all ranks have finished starts them within microseconds of each other. */
static uint64_t start_together(void)
{
    must(ferry_coll_barrier(state.coll, state.stream.handle));
    stream_finish(&state.stream);
    return ferry_now_ns();
}

static int by_size(const void *one, const void *other)
{
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

static void measure(int kind, size_t bytes)
{
    const bool has_parts = kind == FERRY_REDUCE_SCATTER || (kind >= FERRY_ALLGATHER && kind <= FERRY_SCATTER);
    const size_t count = bytes / 16 / (size_t)(has_parts ? state.size : 1) * 16 / sizeof(float);
    double us[TIMES][VARIANTS][ROUNDS];
    stream_graph graphs[VARIANTS];
    for (int variant = 0; variant < VARIANTS; variant++) {
        make_calls(variant, kind, count);
        stream_finish(&state.stream);
        stream_begin_capture(&state.stream);
        make_calls(variant, kind, count);
        graphs[variant] = stream_end_capture(&state.stream);
    }
    for (int turn = 0; turn < ROUNDS * VARIANTS; turn++) {
        const int round = turn / VARIANTS, variant = (turn + round) % VARIANTS;
        uint64_t start = start_together();
        make_calls(variant, kind, count);
        us[HOST][variant][round] = (double)(ferry_now_ns() - start) / 1e3 / CALLS;
        stream_finish(&state.stream);
        us[DIRECT][variant][round] = (double)(ferry_now_ns() - start) / 1e3 / CALLS;
        start = start_together();
        stream_replay(&state.stream, graphs[variant]);
        stream_finish(&state.stream);
        us[GRAPH][variant][round] = (double)(ferry_now_ns() - start) / 1e3 / CALLS;
    }
    if (state.rank == 0)
        printf("%-15s %9zu", kind_names[kind], bytes);
    for (int i = 0; i < TIMES * VARIANTS && state.rank == 0; i++) {
        qsort(us[i / VARIANTS][i % VARIANTS], ROUNDS, sizeof(double), by_size);
        printf(" %12.2f%s", us[i / VARIANTS][i % VARIANTS][ROUNDS / 2],
               i == TIMES * VARIANTS - 1 ? "\n" : "");
    }
    for (int variant = 0; variant < VARIANTS; variant++)
        stream_graph_destroy(graphs[variant]);
}

/* The ordering of replays is paid once for each, so it shows most in a graph of one short call. */
static void measure_short_graph(void)
{
    enum { COUNT = 256 };
    double us[VARIANTS][ROUNDS];
    stream_graph graphs[VARIANTS];
    for (int variant = 0; variant < VARIANTS; variant++) {
        stream_begin_capture(&state.stream);
        variant == THROUGH_NCCL ? must_nccl(call_nccl(FERRY_ALLREDUCE, COUNT))
                                : must(call_ferry(FERRY_ALLREDUCE, COUNT));
        graphs[variant] = stream_end_capture(&state.stream);
    }
    for (int turn = 0; turn < ROUNDS * VARIANTS; turn++) {
        const int round = turn / VARIANTS, variant = (turn + round) % VARIANTS;
        const uint64_t start = start_together();
        for (int i = 0; i < CALLS; i++)
            stream_replay(&state.stream, graphs[variant]);
        stream_finish(&state.stream);
        us[variant][round] = (double)(ferry_now_ns() - start) / 1e3 / CALLS;
    }
    for (int variant = 0; variant < VARIANTS; variant++) {
        qsort(us[variant], ROUNDS, sizeof(double), by_size);
        stream_graph_destroy(graphs[variant]);
    }
    if (state.rank == 0)
        printf("a replay of one allreduce of 1 KiB: Ferry %.2f us, NCCL %.2f us\n",
               us[THROUGH_FERRY][ROUNDS / 2], us[THROUGH_NCCL][ROUNDS / 2]);
}

/* The calls of the group divide `bytes` among themselves. */
static void call_allreduces(int variant, int calls, size_t bytes)
{
    ferry_collective group[GROUPED];
    const size_t each = bytes / (size_t)calls;
    for (int i = 0; i < calls; i++)
        group[i] = (ferry_collective){.type = FERRY_F32,
                                      .input = (char *)state.in + (size_t)i * each,
                                      .output = (char *)state.out + (size_t)i * each,
                                      .count = each / sizeof(float)};
    if (variant == THROUGH_FERRY) {
        must(ferry_coll_run_group(state.coll, group, (size_t)calls, state.stream.handle));
        return;
    }
    must_nccl(ncclGroupStart());
    for (int i = 0; i < calls; i++)
        must_nccl(ncclAllReduce(group[i].input, group[i].output, group[i].count, ncclFloat32, ncclSum,
                                state.nccl, state.stream.handle));
    must_nccl(ncclGroupEnd());
}

static double time_allreduces(int variant, int calls)
{
    double us[ROUNDS];
    stream_begin_capture(&state.stream);
    for (int i = 0; i < CALLS; i++)
        call_allreduces(variant, calls, GROUPED << 10);
    stream_graph graph = stream_end_capture(&state.stream);
    for (int round = 0; round < ROUNDS; round++) {
        const uint64_t start = start_together();
        stream_replay(&state.stream, graph);
        stream_finish(&state.stream);
        us[round] = (double)(ferry_now_ns() - start) / 1e3 / CALLS;
    }
    stream_graph_destroy(graph);
    qsort(us, ROUNDS, sizeof(double), by_size);
    return us[ROUNDS / 2];
}

static void measure_group(void)
{
    for (int calls = 1; calls <= GROUPED; calls *= 10) {
        const double ferry_us = time_allreduces(THROUGH_FERRY, calls);
        const double nccl_us = time_allreduces(THROUGH_NCCL, calls);
        if (state.rank == 0)
            printf("in a graph, a group of %d allreduces of %d KiB: Ferry %.2f us, NCCL %.2f us\n", calls,
                   GROUPED / calls, ferry_us, nccl_us);
    }
}

/* It comes before Ferry's own coll, so it is the first to load the kernels. */
static void start_nccl(void)
{
    ncclUniqueId *ids = calloc((size_t)state.size + 1, sizeof(*ids));
    if (!ids)
        harness_die("calloc", "out of memory");
    must(ferry_barrier(state.comm));
    const uint64_t start = ferry_now_ns();
    if (state.rank == 0)
        must_nccl(ncclGetUniqueId(&ids[state.size]));
    must(ferry_allgather(state.comm, &ids[state.size], ids, sizeof(*ids)));
    must_nccl(ncclCommInitRank(&state.nccl, state.size, ids[0], state.rank));
    must(ferry_barrier(state.comm));
    if (state.rank == 0)
        printf("%d ranks: ncclGetUniqueId and ncclCommInitRank took %.0f ms\n", state.size,
               (double)(ferry_now_ns() - start) / 1e6);
    free(ids);
}

int main(int argc, char **argv)
{
    size_t sizes[MAX_SIZES] = {1 << 10, 1 << 20, 16 << 20};
    const int size_count = argc > 1 ? argc - 1 : 3;
    for (int i = 1; i < argc; i++)
        if (i > MAX_SIZES || (sizes[i - 1] = 1024 * strtoul(argv[i], NULL, 10)) - 1 >= MAX_BYTES)
            harness_die("Usage: nccl-compare [KIB...]", "up to 16 sizes, from 1 to 65536");
    int gpus = 0;
    must(ferry_gpu_count(&gpus));
    must(ferry_comm_create(NULL, &state.comm));
    state.rank = ferry_comm_rank(state.comm);
    state.size = ferry_comm_size(state.comm);
    state.stream = stream_create(true);
    start_nccl();
    must(ferry_coll_create(state.comm, NULL, &state.coll));
    state.in = harness_memory_alloc(MEMORY_PLAIN, MAX_BYTES);
    state.out = harness_memory_alloc(MEMORY_PLAIN, MAX_BYTES);
    if (state.rank == 0)
        printf("%-15s %9s %12s %12s %12s %12s %12s %12s\n", "median us", "bytes", "host Ferry", "host NCCL",
               "direct Ferry", "direct NCCL", "graph Ferry", "graph NCCL");
    for (int kind = 0; kind < KINDS; kind++)
        for (int i = 0; i < size_count; i++)
            measure(kind, sizes[i]);
    measure_short_graph();
    measure_group();
    ncclResult_t result = ncclSuccess;
    must_nccl(ncclCommGetAsyncError(state.nccl, &result));
    must_nccl(result);
    must(ferry_coll_status(state.coll));
    must_nccl(ncclCommDestroy(state.nccl));
    must(ferry_coll_destroy(state.coll));
    must(ferry_comm_destroy(state.comm));
    return 0;
}
