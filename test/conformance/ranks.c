/* Starts a case's ranks, and provides their channels, buffers and data patterns. */
#include "test/conformance/ranks.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_RANKS = 18, MOST_ALLOCATIONS = 64 };

struct suite suite;

struct rank_start {
    ferry_id id;
    ferry_options options;
    int rank, size;
    void (*body)(struct rank *);
    pthread_t thread;
    pid_t process;
};

static _Thread_local void *allocations[MOST_ALLOCATIONS];
static _Thread_local int allocation_count;

ferry_options suite_options(void)
{
    ferry_options options;
    CHECK_OK(ferry_options_init(&options));
    CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", suite.transport));
    CHECK_OK(ferry_options_set(&options, "FERRY_SOCKET_IFNAME", "lo"));
    options.gpu = suite.has_gpu ? FERRY_AUTO : FERRY_NONE;
    if (!getenv("FERRY_TIMEOUT_MS"))
        options.timeout_ms = 60000;
    if (!getenv("FERRY_LOG"))
        options.log = FERRY_LOG_ERROR;
    return options;
}

void skip_if_no_rank_may_die(void)
{
    const char *provider = getenv("FI_PROVIDER");
    if (strcmp(suite.transport, "libfabric") == 0 && provider && strcmp(provider, "shm") == 0)
        test_skip("libfabric's shm provider spins for ever on a lock that a dead rank holds");
}

bool expects_direct(void)
{
    const ferry_options options = suite_options();
    if (options.path == FERRY_PATH_PROXY)
        return false;
    if (suite.gpu_posts)
        return suite.moves_gpu_memory && options.copy != FERRY_COPY_ENGINE && !suite.has_foreign_data;
    return strcmp(suite.transport, "shm") == 0 && !suite.has_foreign_data;
}

void check_direct(const ferry_channel *channel, uint64_t direct, uint64_t all)
{
    if (expects_direct())
        CHECK_EQUAL(direct, all);
    else if (!ferry_channel_port(channel).gate)
        CHECK_EQUAL(direct, 0);
}

void free_allocations(void)
{
    while (allocation_count > 0)
        CHECK_OK(ferry_free(allocations[--allocation_count]));
}

static void run_rank(void *argument)
{
    const struct rank_start *start = argument;
    struct rank rank = {.id = start->rank, .size = start->size, .peer = (start->rank + 1) % start->size};
    ferry_rank_info info;
    CHECK_OK(ferry_comm_create_id(&start->id, rank.id, rank.size, &start->options, &rank.comm));
    CHECK_OK(ferry_rank_query(rank.comm, rank.id, &info));
    rank.rounds = info.takes_turns ? 20 : 500;
    start->body(&rank);
    if (rank.comm)
        barrier(&rank);
    CHECK_OK(ferry_comm_destroy(rank.comm));
    free_allocations();
}

static void *run_thread(void *start)
{
    run_rank(start);
    return NULL;
}

void run_ranks(int size, const ferry_options *options, void (*body)(struct rank *))
{
    struct rank_start starts[MOST_RANKS];
    starts[0] =
        (struct rank_start){.options = options ? *options : suite_options(), .size = size, .body = body};
    CHECK_OK(ferry_id_create(&starts[0].options, &starts[0].id));
    for (int rank = 1; rank < size; rank++) {
        starts[rank] = starts[0];
        starts[rank].rank = rank;
        if (suite.processes)
            starts[rank].process = test_fork(run_rank, &starts[rank]);
        else
            CHECK(pthread_create(&starts[rank].thread, NULL, run_thread, &starts[rank]) == 0);
    }
    run_rank(&starts[0]);
    for (int rank = 1; rank < size; rank++)
        CHECK_EQUAL(
            suite.processes ? test_wait(starts[rank].process) : pthread_join(starts[rank].thread, NULL), 0);
}

void barrier(const struct rank *rank)
{
    CHECK_OK(ferry_barrier(rank->comm));
}

ferry_channel *open_with(const struct rank *rank, int peer, ferry_channel_options options)
{
    const enum ferry_side side = suite.gpu_posts ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
    ferry_channel *channel = NULL;
    options.poster = options.poster ? options.poster : side;
    options.waiter = options.waiter ? options.waiter : side;
    CHECK_OK(ferry_channel_open(rank->comm, peer, &options, &channel));
    return channel;
}

ferry_channel *open_to(const struct rank *rank, int peer)
{
    return open_with(rank, peer, (ferry_channel_options){.tag = 0});
}

static void *allocate(const struct rank *rank, enum ferry_memory_kind kind, size_t bytes)
{
    CHECK(allocation_count < MOST_ALLOCATIONS);
    CHECK_OK(ferry_alloc(rank->comm, kind, bytes, &allocations[allocation_count]));
    return allocations[allocation_count++];
}

void *alloc_host(const struct rank *rank, size_t bytes)
{
    return allocate(rank, FERRY_MEMORY_HOST, bytes);
}

void *alloc_data(const struct rank *rank, size_t bytes)
{
    if (!suite.has_foreign_data)
        return allocate(rank, suite.moves_gpu_memory ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST, bytes);
    /* It is never freed, because nothing says when the peers have closed their mappings. */
    void *memory = harness_memory_alloc(suite.data, bytes);
    if (suite.data != MEMORY_PAGEABLE)
        fill(memory, bytes, 0);
    return memory;
}

struct buffer share(const struct rank *rank, void *base, size_t bytes)
{
    struct buffer buffer = {.base = base};
    CHECK_OK(ferry_region_share(rank->comm, base, bytes, &buffer.region));
    buffer.ref = ferry_region_ref(buffer.region);
    return buffer;
}

struct buffer share_data(const struct rank *rank, size_t bytes)
{
    return share(rank, alloc_data(rank, bytes), bytes);
}

struct buffer share_with_workers(const struct rank *rank, size_t bytes)
{
    const bool reaches_data = suite.gpu_posts != (suite.has_foreign_data && suite.data == MEMORY_PAGEABLE);
    return share(rank, reaches_data ? alloc_data(rank, bytes) : alloc_host(rank, bytes), bytes);
}

void fill(void *memory, size_t bytes, uint64_t seed)
{
    unsigned char *image = harness_alloc(bytes, 1);
    for (size_t i = 0; i < bytes && seed != 0; i++)
        image[i] = pattern_byte(seed, i);
    harness_copy(suite.has_gpu, memory, image, bytes);
    free(image);
}

bool holds(const void *memory, size_t bytes, uint64_t seed, uint64_t first)
{
    unsigned char *image = harness_alloc(bytes, 1);
    size_t right = 0;
    harness_copy(suite.has_gpu, image, memory, bytes);
    while (right < bytes && image[right] == (seed != 0 ? pattern_byte(seed, first + right) : 0))
        right++;
    free(image);
    return right == bytes;
}

size_t first_difference(const void *memory, const unsigned char *expected, size_t bytes)
{
    unsigned char *image = harness_alloc(bytes, 1);
    size_t right = 0;
    harness_copy(suite.has_gpu, image, memory, bytes);
    while (right < bytes && image[right] == expected[right])
        right++;
    free(image);
    return right;
}

uint64_t word_at(const void *memory)
{
    uint64_t word = 0;
    harness_copy(suite.has_gpu, &word, memory, sizeof(word));
    return word;
}
