/* ferry_comm_grow(), also with ranks that die, fail or never come. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "test/startup/nodes.h"

static int old_size, maker;
static int (*make_id)(const ferry_options *, ferry_id *) = ferry_id_create_anywhere;

static _Thread_local int sends_until_death = -1;

__attribute__((visibility("default"))) ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    if (sends_until_death >= 0 && sends_until_death-- == 0)
        _exit(0);
    return syscall(SYS_sendmsg, fd, message, flags);
}

static ferry_id share_id(int rank)
{
    ferry_id mine = {{0}};
    ferry_id all[JOB_MAX_RANKS];
    if (rank == maker)
        CHECK_OK(make_id(NULL, &mine));
    job_allgather(&rank, &mine, all, sizeof(mine));
    return all[maker];
}

/* A communicator of the first `old_size` ranks. The others get NULL. */
static ferry_comm *start_parent(int rank)
{
    ferry_comm *parent = NULL;
    const ferry_id id = job_share_id(rank);
    if (rank < old_size)
        CHECK_OK(ferry_comm_create_id(&id, rank, old_size, NULL, &parent));
    return parent;
}

static void check_works(ferry_comm *comm, int rank, int size)
{
    int gathered[JOB_MAX_RANKS];
    CHECK(ferry_comm_rank(comm) == rank && ferry_comm_size(comm) == size);
    CHECK_OK(ferry_allgather(comm, &rank, gathered, sizeof(rank)));
    for (int i = 0; i < size; i++)
        CHECK_EQUAL(gathered[i], i);
    signal_round_the_ring(comm);
    CHECK_OK(ferry_barrier(comm));
}

/* Of the parent's ranks, only the maker passes the id. */
static int grow(ferry_comm *parent, const ferry_id *id, int rank, int size, ferry_comm **child)
{
    return parent ? ferry_comm_grow(parent, rank == maker ? id : NULL, size, NULL, child)
                  : ferry_comm_create_id(id, rank, size, NULL, child);
}

/* Each rank destroys the parent the moment that it has the child, while others may still be starting. */
static void grow_to_all(ferry_comm *parent, int rank)
{
    ferry_comm *child = NULL;
    const ferry_id id = share_id(rank);
    CHECK_OK(grow(parent, &id, rank, job_size, &child));
    CHECK_OK(ferry_comm_destroy(parent));
    for (int other = 0; other < job_size; other++) {
        ferry_rank_info info;
        CHECK_OK(ferry_rank_query(child, other, &info));
        CHECK_EQUAL(info.parent_rank, rank < old_size && other < old_size ? other : FERRY_NONE);
    }
    job_finish(child, rank);
}

static void start_and_grow(int rank)
{
    grow_to_all(start_parent(rank), rank);
}

TEST(ranks_keep_their_numbers_and_new_ones_follow)
{
    old_size = 3;
    for (maker = 0; maker < old_size; maker += 2) {
        job_run_processes(5, start_and_grow);
        job_run_threads(5, start_and_grow);
        CHECK_EQUAL(test_await_threads("ferry-", 0), 0); /* ThreadSanitizer cannot fork beside them */
    }
    old_size = 1, maker = 0, make_id = ferry_id_create;
    job_run_processes(3, start_and_grow);
}

static void grow_across_nodes(int rank)
{
    nodes_enter(rank);
    start_and_grow(rank);
}

TEST(a_job_on_one_node_takes_a_rank_on_another)
{
    old_size = 1;
    nodes_run(2, grow_across_nodes);
}

TEST(a_job_on_two_nodes_grows)
{
    old_size = 2, maker = 1;
    nodes_run(3, grow_across_nodes);
}

TEST(a_grow_may_be_large_enough_to_need_the_broadcast_tree)
{
    old_size = 18;
    job_run_processes(20, start_and_grow);
}

static void grow_one_by_one(int rank)
{
    ferry_options options;
    setenv("FERRY_FIFO_SIZE", "64", 1);
    ferry_comm *comm = start_parent(rank);
    unsetenv("FERRY_FIFO_SIZE");
    for (int size = 2; size <= job_size; size++) {
        ferry_comm *child = NULL;
        maker = size - 2;
        const ferry_id id = share_id(rank);
        if (rank >= size)
            continue;
        CHECK_OK(comm ? ferry_comm_grow(comm, &id, size, NULL, &child) : grow(NULL, &id, rank, size, &child));
        if (comm)
            CHECK_OK(ferry_barrier(comm));
        CHECK_OK(ferry_comm_destroy(comm));
        check_works(comm = child, rank, size);
    }
    CHECK_OK(ferry_comm_options(comm, &options));
    CHECK_EQUAL(options.fifo_size, rank == 0 ? 64 : 16384);
    CHECK_OK(ferry_comm_destroy(comm));
    CHECK_EQUAL(test_await_threads("ferry-", 0), 0);
}

TEST(a_child_has_its_parents_options_and_grows_again)
{
    old_size = 1;
    job_run_processes(4, grow_one_by_one);
}

/* Process 3 replaces rank 1, and a split gives it that number. */
static void replace_a_rank(int process)
{
    ferry_comm *shrunk = NULL, *grown = NULL, *restored = NULL;
    ferry_comm *parent = start_parent(process);
    const ferry_id id = share_id(process);
    if (process == 1)
        _exit(0);
    if (parent) {
        CHECK_STATUS(ferry_barrier(parent), FERRY_ERR_PEER_GONE);
        CHECK_FAILS(grow(parent, &id, process, 4, &grown), FERRY_ERR_PEER_GONE, "rank 1");
        CHECK_OK(ferry_comm_abort(parent));
        CHECK_STATUS(grow(parent, &id, process, 4, &grown), FERRY_ERR_ABORTED);
        CHECK_OK(ferry_comm_shrink(parent, NULL, 0, NULL, &shrunk));
        ferry_comm_destroy(parent);
    }
    const int rank = shrunk ? ferry_comm_rank(shrunk) : 2;
    CHECK_OK(grow(shrunk, &id, rank, 3, &grown));
    check_works(grown, process == 0 ? 0 : process - 1, 3);
    CHECK_OK(ferry_comm_split(grown, 0, shrunk ? process : 1, NULL, &restored));
    check_works(restored, shrunk ? process : 1, 3);
    CHECK_OK(ferry_comm_destroy(shrunk));
    CHECK_OK(ferry_comm_destroy(grown));
    CHECK_OK(ferry_comm_destroy(restored));
}

TEST(a_job_that_has_shrunk_after_a_death_grows_back)
{
    old_size = 3;
    job_run_processes(4, replace_a_rank);
}

/* The first new rank comes in time, and the second only after the failure. */
static void miss_a_new_rank(int rank)
{
    ferry_comm *child = NULL;
    ferry_options hasty;
    ferry_comm *parent = start_parent(rank);
    const ferry_id id = share_id(rank);
    CHECK_OK(ferry_options_init(&hasty));
    hasty.timeout_ms = 1500;
    if (rank < 3)
        CHECK_FAILS(parent ? ferry_comm_grow(parent, &id, 4, &hasty, &child)
                           : grow(NULL, &id, rank, 4, &child),
                    FERRY_ERR_TIMEOUT, "rank 3 did not arrive");
    CHECK(!child);
    if (parent)
        check_works(parent, rank, old_size);
    CHECK_EQUAL(test_await_threads("ferry-root", 0), 0);
    job_sync();
    if (rank == 3)
        CHECK_STATUS(grow(NULL, &id, rank, 4, &child), FERRY_ERR_PEER_GONE);
    grow_to_all(parent, rank);
}

TEST(a_new_rank_that_never_comes_leaves_the_parent_usable)
{
    old_size = 2, maker = 1;
    job_run_processes(4, miss_a_new_rank);
}

enum trouble { EXITS, ABORTS, CANCELS, HAS_BAD_OPTIONS, LACKS_THE_LISTENER };

static enum trouble trouble;
static int culprit;
static atomic_bool has_returned;

static void *interfere(void *parent)
{
    for (test_sleep_ms(500); !has_returned; test_sleep_ms(10)) {
        if (trouble == EXITS)
            _exit(0);
        CHECK_OK(trouble == ABORTS ? ferry_comm_abort(parent) : ferry_comm_cancel_grow(parent));
    }
    return NULL;
}

/* One more rank is awaited than will ever come, and there is no deadline. Returns the grow's result. */
static int grow_in_trouble(ferry_comm *parent, int rank)
{
    pthread_t thread;
    ferry_comm *child = NULL;
    ferry_options options;
    const ferry_id id = share_id(rank);
    const bool interferes = rank == culprit && trouble <= CANCELS;
    const int size = job_size + (trouble <= CANCELS);
    CHECK_OK(ferry_options_init(&options));
    options.timeout_ms = FERRY_NONE;
    options.numa_node = rank == culprit && trouble == HAS_BAD_OPTIONS ? 1023 : FERRY_AUTO;
    if (interferes)
        CHECK_EQUAL(pthread_create(&thread, NULL, interfere, parent), 0);
    const int status = parent ? ferry_comm_grow(parent, &id, size, &options, &child)
                              : ferry_comm_create_id(&id, rank, size, &options, &child);
    has_returned = true;
    if (interferes)
        pthread_join(thread, NULL);
    CHECK(status != FERRY_OK && !child);
    return status;
}

static void refuse_a_new_rank(int rank)
{
    ferry_comm *parent = start_parent(rank);
    const int status = grow_in_trouble(parent, rank);
    CHECK_FAILS(status, rank == culprit ? FERRY_ERR_ARGUMENT : FERRY_ERR_REMOTE, "FERRY_NUMA_NODE");
    if (parent)
        check_works(parent, rank, old_size);
    CHECK_OK(ferry_comm_destroy(parent));
}

TEST(a_new_rank_that_cannot_start_leaves_the_parent_usable)
{
    old_size = 2, culprit = 3, trouble = HAS_BAD_OPTIONS;
    job_run_processes(4, refuse_a_new_rank);
}

static int fatal_send;
static struct {
    bool has_survived;
    int failures;
} * outcome;

static void lose_a_new_rank(int rank)
{
    ferry_comm *parent = start_parent(rank), *child = NULL;
    const ferry_id id = share_id(rank);
    ferry_options hasty;
    bool all[2];
    CHECK_OK(ferry_options_init(&hasty));
    hasty.timeout_ms = 1500;
    if (!parent) {
        sends_until_death = fatal_send;
        ferry_comm_create_id(&id, rank, 3, NULL, &child);
        outcome->has_survived = true;
        _exit(0);
    }
    const int status = ferry_comm_grow(parent, &id, 3, &hasty, &child);
    if (status != FERRY_OK && status != FERRY_ERR_TIMEOUT)
        CHECK_STATUS(status, FERRY_ERR_PEER_GONE);
    CHECK_OK(ferry_allgather(parent, &(bool){child != NULL}, all, sizeof(bool)));
    CHECK_EQUAL(all[0], all[1]);
    if (rank == 0)
        outcome->failures += status != FERRY_OK;
    check_works(parent, rank, old_size);
    ferry_comm_destroy(child);
    CHECK_OK(ferry_comm_destroy(parent));
}

STRESS;
TEST(a_new_rank_that_dies_at_any_send_leaves_the_parent_usable)
{
    old_size = 2, make_id = ferry_id_create;
    for (outcome = test_shared_memory(sizeof(*outcome)); !outcome->has_survived; fatal_send++)
        job_run_processes(3, lose_a_new_rank);
    CHECK(outcome->failures > 2);
}

static void lose_an_old_rank(int rank)
{
    ferry_comm *parent = start_parent(rank), *shrunk = NULL;
    const int status = grow_in_trouble(parent, rank);
    if (!parent)
        return;
    CHECK_STATUS(status, rank == culprit ? FERRY_ERR_ABORTED : FERRY_ERR_PEER_GONE);
    CHECK_OK(ferry_comm_shrink(parent, NULL, 0, NULL, &shrunk));
    CHECK_EQUAL(ferry_comm_size(shrunk), old_size - (trouble == EXITS));
    CHECK_OK(ferry_barrier(shrunk));
    CHECK_OK(ferry_comm_destroy(shrunk));
    ferry_comm_destroy(parent);
}

TEST(an_exit_or_an_abort_in_the_parent_ends_the_wait_for_new_ranks)
{
    old_size = 3, maker = 1;
    for (trouble = EXITS; trouble <= ABORTS; trouble++)
        for (culprit = 0; culprit < old_size; culprit += 2)
            job_run_processes(4, lose_an_old_rank);
}

static void fail_and_grow_again(int rank)
{
    ferry_comm *parent = start_parent(rank);
    const int status = grow_in_trouble(parent, rank);
    const int own = trouble == CANCELS ? FERRY_ERR_ABORTED : FERRY_ERR_ARGUMENT;
    if (parent) {
        CHECK_FAILS(status, rank == culprit ? own : FERRY_ERR_REMOTE,
                    trouble == CANCELS ? "has cancelled the grow" : "rank 0 needs an id");
        check_works(parent, rank, old_size);
    }
    make_id = ferry_id_create_anywhere;
    grow_to_all(parent, rank);
}

TEST(any_rank_may_cancel_a_grow_and_the_next_one_works)
{
    old_size = 3, maker = 1, trouble = CANCELS;
    for (culprit = 0; culprit < old_size; culprit++)
        job_run_processes(4, fail_and_grow_again);
}

/* Rank 0 never reaches the rendezvous, so only the parent's sockets can tell the others. */
TEST(a_rank_that_fails_before_the_rendezvous_fails_the_others)
{
    old_size = 3, maker = 1, trouble = LACKS_THE_LISTENER, make_id = ferry_id_create;
    job_run_processes(4, fail_and_grow_again);
}

static void pass_bad_arguments(int rank)
{
    ferry_comm *parent = start_parent(rank), *child = NULL;
    const int expected = rank == 1 ? FERRY_ERR_ARGUMENT : FERRY_ERR_REMOTE;
    const ferry_id id = share_id(rank), other = share_id(rank), damaged = {"junk"};
    CHECK_FAILS(ferry_comm_grow(NULL, &id, 3, NULL, &child), FERRY_ERR_ARGUMENT, "NULL");
    CHECK_FAILS(ferry_comm_cancel_grow(NULL), FERRY_ERR_ARGUMENT, "NULL");
    if (parent) {
        CHECK_FAILS(ferry_comm_grow(parent, &id, 3 - rank, NULL, &child), expected, "size is 2");
        CHECK_FAILS(ferry_comm_grow(parent, &id, 16384 + rank, NULL, &child), expected, "size is 16385");
        CHECK_FAILS(ferry_comm_grow(parent, &id, 3, NULL, rank == 1 ? NULL : &child), expected,
                    "child is NULL");
        CHECK_FAILS(ferry_comm_grow(parent, rank == 1 ? &damaged : &id, 3, NULL, &child), expected,
                    "damaged");
        CHECK_FAILS(ferry_comm_grow(parent, NULL, 3, NULL, &child), FERRY_ERR_ARGUMENT, "no rank has an id");
        CHECK_FAILS(ferry_comm_grow(parent, &id, 3 + rank, NULL, &child), FERRY_ERR_MISMATCH, "grows to 4");
        CHECK_FAILS(ferry_comm_grow(parent, rank == 1 ? &other : &id, 3, NULL, &child), FERRY_ERR_MISMATCH,
                    "different ids");
        CHECK_OK(ferry_comm_cancel_grow(parent));
    }
    CHECK_OK(grow(parent, &id, rank, 3, &child));
    job_finish(child, rank);
    CHECK_EQUAL(test_await_threads("ferry-root", rank == maker), rank == maker);
    if (parent) {
        CHECK_FAILS(grow(parent, &id, rank, 3, &child), FERRY_ERR_PEER_GONE, "the id was used");
        check_works(parent, rank, old_size);
    }
    CHECK_OK(ferry_comm_destroy(parent));
    CHECK_OK(ferry_id_abort(&other));
}

TEST(bad_arguments_fail_all_ranks_and_leave_the_id_unused)
{
    old_size = 2;
    job_run_processes(3, pass_bad_arguments);
}
