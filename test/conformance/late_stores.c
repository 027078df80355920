/* Tests that a release or a close shuts out a peer's kernel that keeps putting, without waiting for its end.
 */
#include <stdio.h>

#include "test/conformance/memory_kinds.h"

enum {
    POSTER,
    OWNER,
    PUT_BYTES = 4096, /* the most that one thread puts directly, so a worker is nearly always in a copy */
    GPU_BLOCKS = 4,
    GPU_THREADS = 64,
    CPU_THREADS = 3,
    LEAST_ROUNDS = 4,
    TRYING_MS = 1000,
    PATIENCE_MS = 30000,
};

/* What the poster's kernel reads and writes in host memory. */
struct control {
    uint64_t stop;
    int statuses[GPU_BLOCKS * GPU_THREADS];
};

struct trial {
    const struct rank *rank;
    bool closes; /* the channel, and does not release the region */
    struct shape shape;
    size_t bytes; /* a place for each worker, and one for the put that opens the gate */
    struct buffer source;
    struct control *control;
};

/* Returns the bytes that the kernel has put directly. */
static uint64_t keep_putting(const struct trial *trial, ferry_channel *channel)
{
    const struct rank *rank = trial->rank;
    const int failure = trial->closes ? FERRY_ERR_CLOSED : FERRY_ERR_TRIGGER;
    ferry_region_blob blob;
    ferry_region *theirs = NULL;
    ferry_channel_counters before, after;
    CHECK_OK(ferry_recv(rank->comm, OWNER, 0, &blob, sizeof(blob), NULL));
    CHECK_OK(ferry_region_import(rank->comm, &blob, &theirs));
    const struct keep_putting_arguments arguments = {.port = ferry_channel_port(channel),
                                                     .to = ferry_region_ref(theirs),
                                                     .from = trial->source.ref,
                                                     .bytes = PUT_BYTES,
                                                     .patience_ns = (uint64_t)PATIENCE_MS * 1000000,
                                                     .stop = &trial->control->stop,
                                                     .statuses = trial->control->statuses};
    /* Workers that had to wait for the gate to open might stay with the proxy. */
    CHECK_OK(DO(channel, PUT, arguments.to, arguments.from, trial->bytes - PUT_BYTES, 0, PUT_BYTES));
    CHECK_OK(DO(channel, FLUSH));
    CHECK_OK(ferry_channel_counters_query(channel, &before));
    trial->control->stop = 0;
    struct launch *launch = launch_create(&keep_putting_kernel, trial->shape, &arguments);
    launch_start(launch);
    barrier(rank); /* the owner's call has returned */
    /* This unmaps the memory under CPU workers. It might wait for a kernel. */
    if (!suite.gpu_posts)
        CHECK_OK(ferry_region_release(theirs));
    __atomic_store_n(&trial->control->stop, 1, __ATOMIC_RELAXED);
    launch_finish(launch);
    for (unsigned id = 0; id < trial->shape.blocks * trial->shape.threads; id++)
        CHECK_STATUS(trial->control->statuses[id], failure);
    CHECK_FAILS(ferry_channel_status(channel), failure, trial->closes ? "rank 1" : "was released");
    CHECK_OK(ferry_channel_counters_query(channel, &after));
    if (suite.gpu_posts)
        CHECK_OK(ferry_region_release(theirs));
    CHECK_OK(ferry_channel_close(channel));
    barrier(rank);
    return after.direct.bytes - before.direct.bytes;
}

/* It races with the puts on purpose. */
__attribute__((no_sanitize("thread"))) static bool has_begun(const unsigned char *memory)
{
    return suite.moves_gpu_memory ? word_at(memory) != 0 : *(const volatile uint64_t *)memory != 0;
}

static void shut_out(const struct trial *trial, ferry_channel *channel, bool frees)
{
    const struct rank *rank = trial->rank;
    const int kind = suite.moves_gpu_memory ? FERRY_GPU : FERRY_HOST;
    unsigned char *memory = allocate(rank, kind, trial->bytes);
    ferry_region *region = NULL;
    ferry_region_blob blob;
    CHECK_OK(ferry_region_register(rank->comm, memory, trial->bytes, &region));
    CHECK_OK(ferry_region_export(region, &blob));
    CHECK_OK(ferry_send(rank->comm, POSTER, 0, &blob, sizeof(blob)));
    for (const uint64_t deadline = test_now_ms() + PATIENCE_MS; !has_begun(memory); test_sleep_ms(1))
        CHECK(test_now_ms() < deadline);

    CHECK_OK(trial->closes ? ferry_channel_close(channel) : ferry_region_release(region));
    fill(memory, trial->bytes, 0);
    if (frees) {
        CHECK_OK(ferry_free(memory));
        memory = allocate(rank, kind, trial->bytes);
    }
    barrier(rank);
    barrier(rank); /* the kernel has ended */
    CHECK(holds(memory, trial->bytes, 0, 0));
    CHECK_OK(trial->closes ? ferry_region_release(region) : ferry_channel_close(channel));
    CHECK_OK(ferry_free(memory));
}

static bool goes_on(const struct rank *rank, bool wants_to)
{
    bool wishes[2];
    CHECK_OK(ferry_allgather(rank->comm, &wants_to, wishes, sizeof(wants_to)));
    return wishes[POSTER];
}

static void try_many_times(const struct rank *rank, bool closes)
{
    const struct shape shape = suite.gpu_posts ? (struct shape){true, GPU_BLOCKS, GPU_THREADS}
                                               : (struct shape){false, 1, CPU_THREADS};
    const struct trial trial = {.rank = rank,
                                .closes = closes,
                                .shape = shape,
                                .bytes = ((size_t)shape.blocks * shape.threads + 1) * PUT_BYTES,
                                .source = share_with_workers(rank, PUT_BYTES),
                                .control = alloc_host(rank, sizeof(struct control))};
    /* Freeing may wait for the kernels of the process. */
    const bool may_free = !closes && (suite.processes || !suite.gpu_posts);
    const uint64_t end = test_now_ms() + TRYING_MS;
    uint64_t direct = 0;
    unsigned rounds = 0;
    fill(trial.source.base, PUT_BYTES, 1);
    for (; goes_on(rank, rounds < LEAST_ROUNDS || test_now_ms() < end); rounds++) {
        ferry_channel *channel = open_to(rank, rank->peer);
        if (rank->id == POSTER)
            direct += keep_putting(&trial, channel);
        else
            shut_out(&trial, channel, may_free && rounds % 2 == 1);
    }
    if (rank->id == POSTER) {
        printf("# %u rounds\n", rounds);
        CHECK(direct > 0 || !expects_direct());
    }
}

TEST_RANKS(a_release_shuts_out_a_kernel_that_keeps_putting, 2)
{
    try_many_times(rank, false);
}

TEST_RANKS(a_close_shuts_out_a_kernel_that_keeps_putting, 2)
{
    try_many_times(rank, true);
}
