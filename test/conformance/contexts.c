/*
 * Tests GPU resets, and CUDA contexts that the application creates. The cases use only the driver API,
 * because the runtime and the harness cache streams. The fixture's communicator has no GPU, and bootstraps
 * the communicators under test.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/collective.h>
#include <ferry/stream.h>

#include "harness/driver.h"
#include "nccl/abi.h"
#include "test/conformance/ranks.h"
#ifdef ON_MOCK
#include "test/mock/mock.h"
#endif

enum { COUNT = 1000, BYTES = COUNT * sizeof(int) };

static const char lost[] = "has been reset or destroyed";
static const char foreign[] = "belongs to another CUDA context";

/* ---- The application ---- */

static int gpu_of(const struct rank *rank)
{
    int count = 0;
    DRIVER(DeviceGetCount, 2000, &count);
    return (rank->id + 1) % count;
}

static CUcontext current(void)
{
    CUcontext context = NULL;
    DRIVER(CtxGetCurrent, 4000, &context);
    return context;
}

static CUcontext use_primary(const struct rank *rank)
{
    CUcontext context = NULL;
    DRIVER(DevicePrimaryCtxRetain, 7000, &context, gpu_of(rank));
    DRIVER(CtxSetCurrent, 4000, context);
    return context;
}

static CUcontext push_new_context(const struct rank *rank)
{
    CUcontext context = NULL;
    DRIVER(CtxCreate, 3020, &context, 0, gpu_of(rank));
    return context;
}

/* As cudaDeviceReset does. A peer must not be writing to this GPU's memory by then. */
static void reset(const struct rank *rank)
{
    barrier(rank);
    DRIVER(DevicePrimaryCtxReset, 11000, gpu_of(rank));
}

static CUstream new_stream(void)
{
    CUstream stream = NULL;
    DRIVER(StreamCreate, 2000, &stream, CU_STREAM_NON_BLOCKING);
    return stream;
}

static void copy(void *to, const void *from, size_t bytes)
{
    DRIVER(MemcpyAsync, 4000, (CUdeviceptr)to, (CUdeviceptr)from, bytes, NULL);
    DRIVER(StreamSynchronize, 2000, NULL);
}

static void write_series(int *to, int first, int step)
{
    int values[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = first + i * step;
    copy(to, values, BYTES);
}

static bool is_series(const int *data, int first, int step)
{
    int values[COUNT];
    int right = 0;
    copy(values, data, BYTES);
    while (right < COUNT && values[right] == first + right * step)
        right++;
    return right == COUNT;
}

static void *plain_memory(size_t bytes)
{
    CUdeviceptr address = 0;
    DRIVER(MemAlloc, 3020, &address, bytes);
    return (void *)address;
}

/* ---- Its use of Ferry ---- */

struct session {
    ferry_comm *comm;
    ferry_channel *by_host, *by_kernel;
    ferry_coll *coll;
    int *data; /* the source, and behind it the destination */
    ferry_region *region;
};

static ferry_comm *create_comm(const struct rank *rank)
{
    ferry_options options = suite_options();
    ferry_comm *comm = NULL;
    options.timeout_ms = 20000;
    CHECK_OK(ferry_comm_create_allgather(test_allgather_over_comm, rank->comm, rank->id, rank->size, &options,
                                         &comm));
    return comm;
}

/* Without `data` it takes Ferry's memory. */
static struct session begin(const struct rank *rank, ferry_comm *comm, void *data)
{
    const ferry_channel_options on_host = {.poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    struct session session = {.comm = comm};
    ferry_rank_info info;
    CHECK_OK(ferry_rank_query(comm, rank->id, &info));
    CHECK_EQUAL(info.gpu, gpu_of(rank));
    if (!data)
        CHECK_OK(ferry_alloc(comm, FERRY_MEMORY_GPU, 2UL * BYTES, &data));
    session.data = data;
    CHECK_OK(ferry_region_share(comm, data, 2UL * BYTES, &session.region));
    CHECK_OK(ferry_channel_open(comm, rank->peer, &on_host, &session.by_host));
    CHECK_OK(ferry_channel_open(comm, rank->peer, NULL, &session.by_kernel));
    CHECK_OK(ferry_coll_create(comm, NULL, &session.coll));
    return session;
}

static void put_by_host(const struct rank *rank, const struct session *session, ferry_ref from)
{
    const ferry_port port = ferry_channel_port(session->by_host);
    barrier(rank);
    CHECK_OK(ferry_put_signal(&port, ferry_region_ref(session->region), BYTES, from, 0, BYTES));
    CHECK_OK(ferry_wait(&port, 1));
    CHECK_OK(ferry_flush(&port));
}

/* A put by the host, one on the stream, and an allreduce. The mock checks the launches, and runs none. */
static void exercise(const struct rank *rank, const struct session *session, CUstream stream)
{
    static int round;
    const ferry_ref ref = ferry_region_ref(session->region);
    CUcontext before = current();
    round += 10;
    write_series(session->data, round + rank->id, 1);
    put_by_host(rank, session, ref);
    CHECK(is_series(session->data + COUNT, round + rank->peer, 1));

    write_series(session->data, round + rank->id, 2);
    barrier(rank);
    CHECK_OK(ferry_put_signal_on_stream(session->by_kernel, ref, BYTES, ref, 0, BYTES, stream));
    CHECK_OK(ferry_flush_on_stream(session->by_kernel, stream));
    CHECK_OK(ferry_wait_on_stream(session->by_kernel, 1, stream));
    CHECK_OK(ferry_coll_allreduce(session->coll, session->data, session->data, COUNT, FERRY_I32, FERRY_SUM,
                                  stream));
    DRIVER(StreamSynchronize, 2000, stream);
    CHECK(current() == before);
#ifdef ON_MOCK
    unsigned long long id = 0;
    DRIVER(StreamGetId, 12000, stream, &id);
    CHECK_EQUAL(mock_last_stream(), id);
#else
    CHECK_OK(ferry_status_on_streams(session->by_kernel));
    CHECK_OK(ferry_coll_status(session->coll));
    CHECK(is_series(session->data + COUNT, round + rank->peer, 2) &&
          is_series(session->data, 2 * round + 1, 4));
#endif
}

static void end(const struct session *session)
{
    CHECK_OK(ferry_coll_destroy(session->coll));
    CHECK_OK(ferry_comm_destroy(session->comm));
}

static void run_a_job(const struct rank *rank)
{
    CUcontext before = current();
    ferry_comm *comm = create_comm(rank);
    const struct session session = begin(rank, comm, plain_memory(2UL * BYTES));
    exercise(rank, &session, new_stream());
    exercise(rank, &session, NULL);
    end(&session);
    CHECK(current() == before);
}

static void check_nothing_is_left(void)
{
#ifdef ON_MOCK
    CHECK_EQUAL(mock_outstanding(), 0);
#endif
}

static void run_pair(void (*body)(struct rank *))
{
    ferry_options options = suite_options();
    options.gpu = FERRY_NONE;
    CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "shm"));
#ifdef ON_MOCK
    mock_skip_kernels();
#endif
    run_ranks(2, &options, body);
}

#define TEST_PAIR(name)                         \
    static void name##_body(struct rank *rank); \
    TEST(name)                                  \
    {                                           \
        run_pair(name##_body);                  \
    }                                           \
    static void name##_body(struct rank *rank)

/* ---- Resets ---- */

TEST_PAIR(a_new_job_works_after_a_reset)
{
    use_primary(rank);
    run_a_job(rank);
    reset(rank);
    use_primary(rank);
    run_a_job(rank);
    reset(rank);
    run_a_job(rank); /* here Ferry is the first to use the GPU again */
    check_nothing_is_left();
}

TEST_PAIR(ferrys_memory_outlives_a_reset)
{
    void *on_host = NULL;
    void *on_gpu = NULL;
    ferry_region *source = NULL;
    use_primary(rank);
    CHECK_OK(ferry_alloc_on(gpu_of(rank), FERRY_MEMORY_HOST, BYTES, &on_host));
    CHECK_OK(ferry_alloc_on(gpu_of(rank), FERRY_MEMORY_GPU, 2UL * BYTES, &on_gpu));
    write_series(on_host, 7, 3);
    write_series(on_gpu, 5, 1);
    reset(rank);
    use_primary(rank);
    CHECK(is_series(on_gpu, 5, 1));
    const struct session session = begin(rank, create_comm(rank), on_gpu);
    CHECK_OK(ferry_region_register(session.comm, on_host, BYTES, &source));
    put_by_host(rank, &session, ferry_region_ref(source));
    CHECK(is_series(session.data + COUNT, 7, 3));
    CHECK_OK(ferry_word_wait_on_stream(session.by_kernel, on_host, 1, NULL)); /* which takes pinned memory */
    DRIVER(StreamSynchronize, 2000, NULL);
    end(&session);
    CHECK_OK(ferry_free(on_host));
    CHECK_OK(ferry_free(on_gpu));
    check_nothing_is_left();
}

static void check_refusals(const struct rank *rank, const struct session *session)
{
    const ferry_port port = ferry_channel_port(session->by_host);
    const ferry_ref ref = ferry_region_ref(session->region);
    ferry_channel *channel = NULL;
    ferry_region *region = NULL;
    void *memory = NULL;
    CHECK_FAILS(ferry_alloc(session->comm, FERRY_MEMORY_GPU, BYTES, &memory), FERRY_ERR_CUDA, lost);
    CHECK_FAILS(ferry_region_register(session->comm, session->data, BYTES, &region), FERRY_ERR_CUDA, lost);
    CHECK_FAILS(ferry_channel_open(session->comm, rank->peer, NULL, &channel), FERRY_ERR_CUDA, lost);
    CHECK_FAILS(ferry_signal_on_stream(session->by_kernel, NULL), FERRY_ERR_CUDA, lost);
    CHECK_FAILS(
        ferry_coll_allreduce(session->coll, session->data, session->data, COUNT, FERRY_I32, FERRY_SUM, NULL),
        FERRY_ERR_CUDA, lost);
    CHECK_OK(ferry_put(&port, ref, BYTES, ref, 0, BYTES));
    CHECK_STATUS(ferry_flush(&port), FERRY_ERR_CUDA);
    CHECK_FAILS(ferry_channel_status(session->by_host), FERRY_ERR_CUDA, lost);
    barrier(rank);
}

static struct session begin_and_exercise(const struct rank *rank)
{
    const struct session session = begin(rank, create_comm(rank), NULL);
    exercise(rank, &session, new_stream());
#ifdef ON_MOCK /* which runs no kernel that would open the gate */
    const struct ferry_gate *gate = ferry_channel_port(session.by_kernel).gate;
    if (gate) {
        struct ferry_directory *directory;
        copy(&directory, &gate->directory, sizeof(void *));
        ferry_store_sys(&directory->opened, ferry_load_sys(&directory->permit));
    }
#endif
    return session;
}

TEST_PAIR(a_communicator_from_before_a_reset_refuses_calls_and_can_be_destroyed)
{
    use_primary(rank);
    const struct session session = begin_and_exercise(rank);
    reset(rank);
    check_refusals(rank, &session);
    end(&session);
    CHECK_OK(ferry_free(session.data));
    check_nothing_is_left();
}

/* The new context has the old one's handle, and its memory and streams may lie where the old ones did. */
TEST_PAIR(destroying_a_communicator_from_before_a_reset_harms_nothing_newer)
{
    int *newer[16];
    use_primary(rank);
    const struct session old = begin_and_exercise(rank);
    reset(rank);
    use_primary(rank);
    for (int i = 0; i < 16; i++)
        write_series(newer[i] = plain_memory(BYTES), i, 1);
    const struct session session = begin_and_exercise(rank);
    check_refusals(rank, &old);
    end(&old);
    exercise(rank, &session, new_stream());
    for (int i = 0; i < 16; i++)
        CHECK(is_series(newer[i], i, 1));
    end(&session);
    CHECK_OK(ferry_free(old.data));
    CHECK_OK(ferry_free(session.data));
    check_nothing_is_left();
}

#ifdef ON_MOCK
TEST_PAIR(a_put_that_a_reset_interrupts_fails)
{
    use_primary(rank);
    const struct session session = begin_and_exercise(rank);
    const ferry_port port = ferry_channel_port(session.by_host);
    const ferry_ref ref = ferry_region_ref(session.region);
    mock_hold_streams(true);
    CHECK_OK(ferry_put(&port, ref, BYTES, ref, 0, BYTES));
    test_sleep_ms(100);
    reset(rank);
    CHECK_STATUS(ferry_flush(&port), FERRY_ERR_CUDA);
}
#endif

/* ---- Other contexts ---- */

TEST_PAIR(a_job_works_in_a_created_context_and_starts_no_primary_one)
{
    unsigned flags = 0;
    int is_active = 0;
    for (int round = 0; round < 2; round++) {
        CUcontext context = push_new_context(rank);
        run_a_job(rank);
        barrier(rank);
        DRIVER(CtxDestroy, 4000, context);
    }
    DRIVER(DevicePrimaryCtxGetState, 7000, gpu_of(rank), &flags, &is_active);
    CHECK(!is_active);
    use_primary(rank);
    run_a_job(rank);
}

TEST_PAIR(a_communicator_whose_context_was_destroyed_refuses_calls_and_can_be_destroyed)
{
    CUcontext context = push_new_context(rank);
    const struct session session = begin_and_exercise(rank);
    barrier(rank);
    DRIVER(CtxDestroy, 4000, context);
    check_refusals(rank, &session);
    end(&session);
    CHECK_OK(ferry_free(session.data));
    CHECK(!current());
    check_nothing_is_left();
}

static void *split(void *comm)
{
    ferry_comm *child = NULL;
    CHECK_OK(ferry_comm_split(comm, 0, 0, NULL, &child));
    return child;
}

TEST_PAIR(a_split_on_another_thread_keeps_its_parents_context)
{
    pthread_t thread;
    void *child = NULL;
    push_new_context(rank);
    ferry_comm *parent = create_comm(rank);
    CHECK(pthread_create(&thread, NULL, split, parent) == 0 && pthread_join(thread, &child) == 0);
    const struct session session = begin(rank, child, plain_memory(2UL * BYTES));
    exercise(rank, &session, new_stream());
    end(&session);
    CHECK_OK(ferry_comm_destroy(parent));
}

TEST_PAIR(a_stream_of_another_context_is_refused_and_one_of_its_own_works_from_there)
{
    use_primary(rank);
    const struct session session = begin_and_exercise(rank);
    CUstream own = new_stream();
    CUcontext other = push_new_context(rank);
    CUstream theirs = new_stream();
    CHECK_FAILS(ferry_signal_on_stream(session.by_kernel, NULL), FERRY_ERR_ARGUMENT, foreign);
#if CUDA_VERSION >= 12050
    CHECK_FAILS(ferry_signal_on_stream(session.by_kernel, theirs), FERRY_ERR_ARGUMENT, foreign);
#endif
    CHECK_OK(ferry_flush_on_stream(session.by_kernel, own));
    CHECK(current() == other);
    DRIVER(CtxPopCurrent, 4000, &other);
    CHECK(ferry_signal_on_stream(session.by_kernel, theirs) != FERRY_OK);
    exercise(rank, &session, own);
    end(&session);
}

#if CUDA_VERSION >= 12050
static CUcontext new_green_context(const struct rank *rank)
{
#ifdef ON_MOCK
    return mock_green_context(gpu_of(rank));
#else
    CUdevResource all;
    CUdevResource halves[2];
    CUdevResourceDesc description = NULL;
    CUgreenCtx green = NULL;
    CUcontext context = NULL;
    unsigned count = 2;
    memset(&all, 0, sizeof(all));
    memset(halves, 0, sizeof(halves));
    DRIVER(DeviceGetDevResource, 12040, gpu_of(rank), &all, CU_DEV_RESOURCE_TYPE_SM);
    DRIVER(DevSmResourceSplitByCount, 12040, halves, &count, &all, NULL, 0, 16);
    DRIVER(DevResourceGenerateDesc, 12040, &description, &halves[rank->id], 1);
    DRIVER(GreenCtxCreate, 12040, &green, description, gpu_of(rank), CU_GREEN_CTX_DEFAULT_STREAM);
    DRIVER(CtxFromGreenCtx, 12040, &context, green);
    return context;
#endif
}

TEST_PAIR(a_green_context_shares_communicators_with_the_primary_one)
{
    CUcontext primary = use_primary(rank);
    CUcontext green = new_green_context(rank);
    const struct session earlier = begin_and_exercise(rank);
    DRIVER(CtxSetCurrent, 4000, green);
    CUstream stream = new_stream();
    exercise(rank, &earlier, stream);
    exercise(rank, &earlier, NULL);
    const struct session later = begin_and_exercise(rank);
    DRIVER(CtxSetCurrent, 4000, primary);
    exercise(rank, &later, stream);
    exercise(rank, &later, NULL);
    end(&later);
    end(&earlier);
}
#endif

/* With two GPUs, the GPU allocated on differs from the one that the local rank would select. */
TEST_PAIR(a_thread_without_a_context_makes_its_communicator_on_the_gpu_that_it_has_allocated_on)
{
    void *memory = NULL;
    CHECK_OK(ferry_alloc_on(gpu_of(rank), FERRY_MEMORY_GPU, 2UL * BYTES, &memory));
    CHECK(current());
    const struct session session = begin(rank, create_comm(rank), memory);
    end(&session);
    CHECK_OK(ferry_free(memory));
}

/* ---- The NCCL library, which starts and ends its communicators on threads of its own ---- */

static ncclComm_t join(const struct rank *rank)
{
    ncclUniqueId own = {{0}};
    ncclUniqueId ids[2];
    ncclComm_t comm = NULL;
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    setenv("FERRY_TIMEOUT_MS", "20000", 0);
    CHECK(rank->id != 0 || ncclGetUniqueId(&own) == ncclSuccess);
    CHECK_OK(ferry_allgather(rank->comm, &own, ids, sizeof(own)));
    CHECK_EQUAL(ncclCommInitRank(&comm, rank->size, ids[0], rank->id), ncclSuccess);
    return comm;
}

/* A group on two streams, which takes events too. */
static void sum_by_nccl(const struct rank *rank, ncclComm_t comm)
{
    int *data[] = {plain_memory(BYTES), plain_memory(BYTES)};
    CUstream streams[] = {new_stream(), NULL};
    for (int i = 0; i < 2; i++)
        write_series(data[i], rank->id, i);
    barrier(rank);
    CHECK_EQUAL(ncclGroupStart(), ncclSuccess);
    for (int i = 0; i < 2; i++)
        CHECK_EQUAL(ncclAllReduce(data[i], data[i], COUNT, ncclInt32, ncclSum, comm, streams[i]),
                    ncclSuccess);
    CHECK_EQUAL(ncclGroupEnd(), ncclSuccess);
    for (int i = 0; i < 2; i++)
        DRIVER(StreamSynchronize, 2000, streams[i]);
#ifndef ON_MOCK
    CHECK(is_series(data[0], 1, 0) && is_series(data[1], 1, 2));
#endif
}

TEST_PAIR(nccl_works_in_a_created_context)
{
    ncclComm_t child = NULL;
    CUcontext context = push_new_context(rank);
    ncclComm_t comm = join(rank);
    sum_by_nccl(rank, comm);
    CHECK_EQUAL(ncclCommSplit(comm, 0, 0, &child, NULL), ncclSuccess);
    sum_by_nccl(rank, child);
    CHECK_EQUAL(ncclCommDestroy(child), ncclSuccess);
    CHECK_EQUAL(ncclCommDestroy(comm), ncclSuccess);
    CHECK(current() == context);
}

#ifdef ON_MOCK
/* A peer that makes no group launches in that order, and one call may not start before the other has ended.
 */
TEST_PAIR(nccl_launches_a_groups_allreduces_in_their_order_among_communicators)
{
    use_primary(rank);
    ncclComm_t comms[2];
    const CUstream streams[] = {new_stream(), new_stream()};
    int *data[] = {plain_memory(BYTES), plain_memory(BYTES)};
    for (int i = 0; i < 2; i++)
        comms[i] = join(rank);
    for (int last = 0; last < 2; last++) {
        unsigned long long id = 0;
        CHECK_EQUAL(ncclGroupStart(), ncclSuccess);
        for (int turn = 0, i = 1 - last; turn < 2; turn++, i = last)
            CHECK_EQUAL(ncclAllReduce(data[i], data[i], COUNT, ncclInt32, ncclSum, comms[i], streams[i]),
                        ncclSuccess);
        CHECK_EQUAL(ncclGroupEnd(), ncclSuccess);
        DRIVER(StreamGetId, 12000, streams[last], &id);
        CHECK_EQUAL(mock_last_stream(), id);
    }
    for (int i = 0; i < 2; i++)
        CHECK_EQUAL(ncclCommDestroy(comms[i]), ncclSuccess);
}
#endif

TEST_PAIR(nccl_communicators_keep_two_threads_each_when_idle)
{
    enum { COMMS = 4, SHARED = 2 };
    ncclComm_t comms[COMMS];
    use_primary(rank);
    const int before = test_await_threads("ferry-", 1 + SHARED); /* the fixture's proxy thread too */
    for (int i = 0; i < COMMS; i++) {
        comms[i] = join(rank);
        sum_by_nccl(rank, comms[i]);
    }
    CHECK(test_await_threads("ferry-", before + 2 * COMMS) <= before + 2 * COMMS);
    barrier(rank);
    for (int i = 0; i < COMMS; i++)
        CHECK_EQUAL(ncclCommDestroy(comms[i]), ncclSuccess);
}

TEST_PAIR(nccl_refuses_calls_after_a_reset_and_starts_again)
{
    use_primary(rank);
    ncclComm_t comm = join(rank);
    sum_by_nccl(rank, comm);
    reset(rank);
    use_primary(rank);
    int *data = plain_memory(BYTES);
    CHECK_EQUAL(ncclAllReduce(data, data, COUNT, ncclInt32, ncclSum, comm, NULL), ncclUnhandledCudaError);
    CHECK(strstr(ncclGetLastError(NULL), lost));
    CHECK_EQUAL(ncclCommDestroy(comm), ncclUnhandledCudaError); /* the earlier calls may have been lost */
    comm = join(rank);
    sum_by_nccl(rank, comm);
    CHECK_EQUAL(ncclCommDestroy(comm), ncclSuccess);
}

/* A failed call makes the library's monitor and exit handler act, here on a communicator with no context. */
TEST_PAIR(nccl_lets_a_process_exit_after_a_failure_and_a_reset)
{
    use_primary(rank);
    ncclComm_t comm = join(rank);
    sum_by_nccl(rank, comm);
    int *data = plain_memory(BYTES);
    CUcontext other = push_new_context(rank);
    CHECK(ncclAllReduce(data, data, COUNT, ncclInt32, ncclSum, comm, NULL) != ncclSuccess);
    DRIVER(CtxPopCurrent, 4000, &other);
    reset(rank);
    test_sleep_ms(300);
    ncclResult_t error = ncclSuccess;
    CHECK_EQUAL(ncclCommGetAsyncError(comm, &error), ncclSuccess);
    CHECK(error != ncclSuccess);
}
