/*
 * Counts the bytes that cross between islands, with CPU ranks, and compares them with the least possible. It
 * also runs the ranks of two nodes in alternation, which the other tests' fixture cannot.
 */
#include <fcntl.h>
#include <sched.h>

#include <ferry/observe.h>

#include "collective/coll.h"
#include "test/startup/nodes.h"

enum { MIB = 1 << 20, MOST_RANKS = 16, PERCENT_ALLOWED = 115 };

static int island_size;

struct job {
    int rank, islands;
    ferry_comm *comm;
    ferry_coll *coll;
};

/* What one rank has sent to each island. */
struct sent {
    uint64_t to[MOST_RANKS];
};

static struct job open_job(int rank)
{
    const ferry_coll_options options = {.side = FERRY_SIDE_HOST};
    struct job job = {.rank = rank, .comm = job_join(rank)};
    ferry_coll_info info;
    CHECK_OK(ferry_coll_create(job.comm, &options, &job.coll));
    CHECK_OK(ferry_coll_query(job.coll, &info));
    job.islands = info.islands;
    return job;
}

static void close_job(const struct job *job)
{
    job_sync();
    CHECK_OK(ferry_coll_destroy(job->coll));
    job_sync();
    CHECK_OK(ferry_comm_destroy(job->comm));
}

/* ---- A checked call. The elements are whole numbers, whose sums are exact. ---- */

static float element(int rank, size_t index)
{
    return (float)((index * 7 + (size_t)rank * 13) % 1021);
}

static bool scatters(enum ferry_collective_kind kind)
{
    return kind == FERRY_REDUCE_SCATTER || kind == FERRY_ALLTOALL || kind == FERRY_SCATTER;
}

static bool gathers(enum ferry_collective_kind kind)
{
    return kind == FERRY_ALLGATHER || kind == FERRY_ALLTOALL || kind == FERRY_GATHER;
}

static float expected(const ferry_collective *call, int rank, size_t index)
{
    const size_t at = (scatters(call->kind) ? (size_t)rank * call->count : 0) + index % call->count;
    float sum = 0;
    if (call->kind > FERRY_REDUCE_SCATTER)
        return element(gathers(call->kind) ? (int)(index / call->count) : call->root, at);
    for (int other = 0; other < job_size; other++)
        sum += element(other, at);
    return sum;
}

/* `bytes` is the size of the longer buffer. */
static void run_and_check(const struct job *job, enum ferry_collective_kind kind, size_t bytes, int root)
{
    const size_t total = bytes / sizeof(float);
    const size_t count = scatters(kind) || gathers(kind) ? total / (size_t)job_size : total;
    const bool has_output = job->rank == root || (kind != FERRY_REDUCE && kind != FERRY_GATHER);
    const size_t outputs = has_output ? count * (gathers(kind) ? (size_t)job_size : 1) : 0;
    float *input = malloc(bytes), *output = calloc(1, bytes);
    const ferry_collective call = {
        .kind = kind, .type = FERRY_F32, .input = input, .output = output, .count = count, .root = root};
    CHECK(input && output);
    for (size_t i = 0; i < total; i++)
        input[i] = element(job->rank, i);
    CHECK_OK(ferry_coll_run(job->coll, &call, NULL));
    /* A sample, for the time's sake. No piece is as short as its stride. */
    for (size_t i = 0; i < outputs; i += i + 61 < outputs ? 31 : 1)
        CHECK_EQUAL((int)output[i], (int)expected(&call, job->rank, i));
    free(input);
    free(output);
}

/* ---- Counting ---- */

static uint64_t bytes_posted(ferry_channel *channel)
{
    ferry_channel_counters counters = {0};
    if (channel)
        CHECK_OK(ferry_channel_counters_query(channel, &counters));
    return counters.posted.bytes;
}

/* The counters are public, but a coll's channels are not. */
static struct sent sent_so_far(const struct job *job)
{
    const ferry_coll *coll = job->coll;
    struct sent sent = {{0}};
    job_sync(); /* all data has arrived, and so has been counted */
    for (uint32_t i = 0; coll->dev.rails && i < coll->rail_blocks * coll->dev.islands; i++)
        sent.to[i % coll->dev.islands] += bytes_posted(coll->inter.rails[i]);
    for (int peer = 0; peer < job_size; peer++)
        sent.to[ferry_coll_island(coll, peer)] +=
            bytes_posted(coll->inter.fifos[2 * ferry_inter_fifo_index(coll, FERRY_FOR_COLLECTIVE, peer)]);
    return sent;
}

struct peaks {
    uint64_t leaving_rank, entering_island;
};

/* An island's ranks can share what it sends, unless that is a single rank's input. */
static struct peaks least_possible(enum ferry_collective_kind kind, uint64_t bytes, uint64_t islands)
{
    const uint64_t members = (uint64_t)island_size;
    const uint64_t foreign = bytes / islands * (islands - 1); /* the other islands' parts */
    switch (kind) {
    case FERRY_ALLREDUCE:
        return (struct peaks){2 * foreign / members, 2 * foreign};
    case FERRY_REDUCE_SCATTER:
    case FERRY_ALLGATHER:
        return (struct peaks){foreign / members, foreign};
    case FERRY_ALLTOALL:
        return (struct peaks){foreign, foreign * members};
    case FERRY_GATHER:
        return (struct peaks){bytes / islands / members, foreign};
    case FERRY_SCATTER:
        return (struct peaks){foreign, bytes / islands};
    default:
        return (struct peaks){bytes / members, bytes};
    }
}

static struct peaks count_call(struct job *job, enum ferry_collective_kind kind, size_t bytes, int root)
{
    struct sent all[MOST_RANKS], entering = {{0}};
    struct peaks peaks = {0, 0};
    const struct sent before = sent_so_far(job);
    run_and_check(job, kind, bytes, root);
    struct sent own = sent_so_far(job);
    for (int island = 0; island < job->islands; island++)
        own.to[island] -= before.to[island];
    CHECK_OK(ferry_allgather(job->comm, &own, all, sizeof(own)));
    for (int rank = 0; rank < job_size; rank++) {
        uint64_t leaving = 0;
        for (int island = 0; island < job->islands; island++) {
            leaving += all[rank].to[island];
            entering.to[island] += all[rank].to[island];
            peaks.entering_island = MAX(entering.to[island], peaks.entering_island);
        }
        peaks.leaving_rank = MAX(leaving, peaks.leaving_rank);
    }
    return peaks;
}

static bool is_near(uint64_t counted, uint64_t least)
{
    return counted >= least && counted * 100 <= least * PERCENT_ALLOWED;
}

static void count_every_kind(int rank)
{
    /* The second takes several rounds, and divides evenly by nothing but the ranks. */
    static const size_t sizes[] = {MIB, 3 * MIB + 1021 * MOST_RANKS * sizeof(float)};
    struct job job = open_job(rank);
    CHECK_EQUAL(job.islands, job_size / island_size);
    for (size_t i = 0; i < (TEST_IS_SANITIZED || job_size == MOST_RANKS ? 1 : COUNT_OF(sizes)); i++)
        for (enum ferry_collective_kind kind = 0; kind < FERRY_BARRIER; kind++) {
            const struct peaks least = least_possible(kind, sizes[i], (uint64_t)job.islands);
            const struct peaks counted = count_call(&job, kind, sizes[i], i == 0 ? 0 : job_size / 2 + 1);
            const bool holds = is_near(counted.leaving_rank, least.leaving_rank) &&
                               is_near(counted.entering_island, least.entering_island);
            if (!holds)
                fprintf(stderr, "%s of %zu bytes: %.3f of the least leaves a rank, %.3f enters an island\n",
                        ferry_collective_name(kind), sizes[i],
                        (double)counted.leaving_rank / (double)least.leaving_rank,
                        (double)counted.entering_island / (double)least.entering_island);
            CHECK(holds);
        }
    close_job(&job);
}

static void count_on(int islands, int size)
{
    island_size = size;
    set_number("FERRY_ISLAND_SIZE", size);
    job_run_processes(islands * size, count_every_kind);
}

TEST(few_more_bytes_than_needed_cross_between_two_islands_of_four)
{
    count_on(2, 4);
}

TEST(few_more_bytes_than_needed_cross_between_four_islands_of_two)
{
    count_on(4, 2);
}

TEST(few_more_bytes_than_needed_cross_between_two_islands_of_eight)
{
    count_on(2, 8);
}

/* ---- Ranks that are not numbered island by island ---- */

static void join_namespace(pid_t pid, const char *name)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/ns/%s", (int)pid, name);
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    CHECK(fd >= 0 && setns(fd, 0) == 0 && close(fd) == 0);
}

/* The islands are ranks 0, 2 and 4; 1, 3 and 5; and 6 and 8; with rank 7 alone. */
static void run_on_alternate_nodes(int rank)
{
    static const int islands[] = {0, 1, 0, 1, 0, 1, 2, 3, 2};
    nodes_enter(rank);
    const pid_t second_node = job_pid_of(rank, 1);
    if (rank % 2 == 1 && rank > 1) {
        join_namespace(second_node, "net");
        join_namespace(second_node, "mnt");
    }
    const struct job job = open_job(rank);
    CHECK_EQUAL(ferry_coll_island(job.coll, rank), islands[rank]);
    for (enum ferry_collective_kind kind = 0; kind < FERRY_BARRIER; kind++) {
        run_and_check(&job, kind, 4004, 3);
        run_and_check(&job, kind, MIB + 4004, 4);
    }
    close_job(&job);
}

TEST(ranks_may_alternate_between_nodes)
{
    set_number("FERRY_ISLAND_SIZE", 3);
    nodes_run(9, run_on_alternate_nodes);
}
