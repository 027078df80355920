/* Starts the ranks of the NCCL tests, and provides their buffers, checks and main(). */
#include "test/nccl/fixture.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "device/gpu.h"

enum { TIMEOUT_MS = 30000, MOST_RANKS = 8, MOST_BUFFERS = 256, NO_GPU = 78 };

bool on_gpu;

static struct {
    pthread_barrier_t barrier;
    ncclUniqueId id;
    pid_t processes[MOST_RANKS];
} * common;

static void *buffers[MOST_BUFFERS];
static size_t buffer_count;

struct rank_start {
    struct rank rank;
    bool joins;
    void (*body)(struct rank *);
};

void test_barrier(const struct rank *rank)
{
    (void)rank;
    pthread_barrier_wait(&common->barrier);
}

static void run_rank(void *argument)
{
    struct rank_start *start = argument;
    struct rank *rank = &start->rank;
    common->processes[rank->id] = getpid();
    rank->stream = stream_create(on_gpu);
    if (rank->id == rank->size - 1)
        NCCL_OK(ncclGetUniqueId(&common->id));
    test_barrier(rank);
    rank->unique_id = common->id;
    if (start->joins)
        NCCL_OK(ncclCommInitRank(&rank->comm, rank->size, rank->unique_id, rank->id));
    start->body(rank);
    NCCL_OK(ncclCommDestroy(rank->comm));
    while (buffer_count > 0)
        NCCL_OK(ncclMemFree(buffers[--buffer_count]));
}

void run_ranks(int size, bool joins, void (*body)(struct rank *))
{
    pthread_barrierattr_t shared;
    common = test_shared_memory(sizeof(*common));
    CHECK(size <= MOST_RANKS);
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&common->barrier, &shared, (unsigned)size);
    for (int id = 0; id < size; id++)
        test_fork(run_rank, &(struct rank_start){{id, size, .comm = NULL}, joins, body});
    for (int status = 0; wait(&status) > 0;) {
        /* The others die with this process, which must not happen while they have kernels. */
        test_sleep_ms(status != 0 && on_gpu ? 3000 : 0);
        CHECK_EQUAL(status, 0);
    }
}

void run_ranks_each_way(int size, void (*body)(struct rank *))
{
    run_ranks(size, true, body);
    if (size > 2) {
        setenv("FERRY_ISLAND_SIZE", "2", true);
        run_ranks(size, true, body);
    }
    setenv("FERRY_ISLAND_SIZE", "1", true);
    run_ranks(size, true, body);
    setenv("FERRY_TRANSPORT", "tcp", true);
    run_ranks(size, true, body);
    unsetenv("FERRY_TRANSPORT");
    unsetenv("FERRY_ISLAND_SIZE");
}

void await_exit(int id)
{
    while (kill(common->processes[id], 0) == 0)
        test_sleep_ms(1);
    test_sleep_ms(300);
}

bool stream_ends_within(const struct rank *rank, unsigned ms)
{
    return !on_gpu || ferry_stream_wait(0, (struct ferry_stream *)rank->stream.handle,
                                        ferry_deadline(ms * FERRY_MS)) == FERRY_OK;
}

void check_result(const char *file, int line, const char *text, ncclResult_t got, ncclResult_t wanted,
                  const char *words)
{
    if (got != wanted || (words && !strstr(ncclGetLastError(NULL), words)))
        test_fail(file, line, "%s gave %d (%s); wanted %d (%s)", text, (int)got, ncclGetLastError(NULL),
                  (int)wanted, words ? words : "");
}

ncclResult_t async_result_after(ncclComm_t comm, ncclResult_t passing)
{
    ncclResult_t result = passing;
    for (const uint64_t end = test_now_ms() + TIMEOUT_MS; result == passing && test_now_ms() < end;
         test_sleep_ms(0))
        NCCL_OK(ncclCommGetAsyncError(comm, &result));
    return result;
}

ncclResult_t final_result(const struct rank *rank, ncclResult_t queued)
{
    for (bool has_ended = false; queued == ncclSuccess && !has_ended;) {
        has_ended = stream_ends_within(rank, 1);
        NCCL_OK(ncclCommGetAsyncError(rank->comm, &queued));
    }
    return queued;
}

void *buffer_of(const struct rank *rank, const void *bytes, size_t count)
{
    CHECK(buffer_count < MOST_BUFFERS);
    void **buffer = &buffers[buffer_count++];
    NCCL_OK(ncclMemAlloc(buffer, count));
    read_back(rank, *buffer, bytes, count);
    return *buffer;
}

void read_back(const struct rank *rank, void *to, const void *buffer, size_t bytes)
{
    stream_copy(&rank->stream, to, buffer, bytes);
    stream_finish(&rank->stream);
}

static int *host_series(size_t count, int first, int step)
{
    int *values = malloc(count * sizeof(int));
    CHECK(values);
    for (size_t i = 0; i < count; i++)
        values[i] = first + (int)i * step;
    return values;
}

int *series(const struct rank *rank, size_t count, int first, int step)
{
    int *values = host_series(count, first, step);
    int *buffer = buffer_of(rank, values, count * sizeof(int));
    free(values);
    return buffer;
}

bool is_series(const struct rank *rank, const int *buffer, size_t count, int first, int step)
{
    int *wanted = host_series(count, first, step);
    int *got = host_series(count, ~first, 0);
    read_back(rank, got, buffer, count * sizeof(int));
    const bool are_equal = memcmp(got, wanted, count * sizeof(int)) == 0;
    free(wanted);
    free(got);
    return are_equal;
}

void exercise(const struct rank *rank, ncclComm_t comm, int id, int size)
{
    int answers[3];
    NCCL_OK(ncclCommUserRank(comm, &answers[0]));
    NCCL_OK(ncclCommCount(comm, &answers[1]));
    NCCL_OK(ncclCommCuDevice(comm, &answers[2]));
    CHECK(answers[0] == id && answers[1] == size && answers[2] == (on_gpu ? 0 : -1));
    int *data = series(rank, FEW, 1 << id, 1);
    NCCL_OK(ncclAllReduce(data, data, FEW, ncclInt32, ncclSum, comm, rank->stream.handle));
    CHECK(is_series(rank, data, FEW, (1 << size) - 1, size));
}

/* In a child, because a process that has started CUDA cannot fork ranks. */
static void look_for_gpu(void *unused)
{
    int count = 0;
    (void)unused;
    if (ferry_gpu_count(&count) != FERRY_ERR_UNSUPPORTED)
        return;
    printf("ok 1 - every case # SKIP %s\n1..1\n", ferry_last_error());
    exit(NO_GPU);
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        fprintf(stderr, "Usage: nccl gpu|cpu [CASE...]\n");
        return 2;
    }
    on_gpu = strcmp(argv[1], "gpu") == 0;
    if (on_gpu && test_wait(test_fork(look_for_gpu, NULL)) == NO_GPU)
        return 0;
    setenv("FERRY_GPU", on_gpu ? "auto" : "none", true);
    setenv("NCCL_SOCKET_IFNAME", "=lo", true);
    setenv("FERRY_TIMEOUT_MS", "60000", false);
    setenv("FERRY_LOG", "error", false);
    setenv("FERRY_SPIN_US", "100", false);
    /* Ranks that are threads, and second streams, need queues of their own. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "8", false);
    return test_run_all(argc - 2, argv + 2);
}
