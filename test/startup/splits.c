/* ferry_comm_split() and ferry_comm_shrink(), also with ranks that die, abort or come late. */
#include <pthread.h>

#include "test/startup/job.h"

static unsigned dead; /* a bit for each rank */
static unsigned seed;

static bool is_dead(int rank)
{
    return dead >> rank & 1;
}

/*
 * Checks that the child has exactly those ranks of the parent, in that order, and that a signal goes round
 * them.
 */
static void check_child(ferry_comm *child, int rank, const int *ranks, int size)
{
    int gathered[JOB_MAX_RANKS];
    CHECK(size > 0 && ferry_comm_size(child) == size);
    CHECK_OK(ferry_allgather(child, &rank, gathered, sizeof(rank)));
    for (int i = 0; i < size; i++) {
        ferry_rank_info info;
        CHECK_OK(ferry_rank_query(child, i, &info));
        CHECK_EQUAL(gathered[i], ranks[i]);
        CHECK_EQUAL(info.parent_rank, ranks[i]);
    }
    signal_round_the_ring(child);
    CHECK_OK(ferry_barrier(child));
    CHECK_OK(ferry_comm_destroy(child));
}

static void check_survivors(ferry_comm *child, int rank)
{
    int ranks[JOB_MAX_RANKS] = {0};
    int size = 0;
    for (int other = 0; other < job_size; other++)
        if (!is_dead(other))
            ranks[size++] = other;
    check_child(child, rank, ranks, size);
}

static void split_in_colours(int rank)
{
    static const int colours[] = {7, 0, 7, FERRY_NONE, 7, 0};
    static const int keys[] = {5, 0, INT32_MIN, 0, 5, 0};
    ferry_comm *parent = job_join(rank);
    ferry_comm *child = parent;
    ferry_rank_info info;
    CHECK_OK(ferry_rank_query(parent, 1, &info));
    CHECK_EQUAL(info.parent_rank, FERRY_NONE);
    CHECK_OK(ferry_comm_split(parent, colours[rank], keys[rank], NULL, &child));
    job_finish(parent, rank);
    if (colours[rank] == 7)
        check_child(child, rank, (int[]){2, 0, 4}, 3);
    else if (colours[rank] == 0)
        check_child(child, rank, (int[]){1, 5}, 2);
    else
        CHECK(!child);
}

TEST(a_split_goes_by_colour_and_key_and_outlives_its_parent)
{
    job_run_processes(6, split_in_colours);
    job_run_threads(6, split_in_colours);
}

static void split_in_reverse(int rank)
{
    int ranks[JOB_MAX_RANKS] = {0};
    ferry_comm *parent = job_join(rank);
    ferry_comm *child = NULL;
    for (int i = 0; i < job_size; i++)
        ranks[i] = job_size - 1 - i;
    CHECK_OK(ferry_comm_split(parent, 0, -rank, NULL, &child));
    check_child(child, rank, ranks, job_size);
    job_finish(parent, rank);
}

TEST(a_split_may_be_large_enough_to_need_the_broadcast_tree)
{
    job_run_processes(20, split_in_reverse);
}

static int64_t fifo_size_of(const ferry_comm *comm)
{
    ferry_options options;
    CHECK_OK(ferry_comm_options(comm, &options));
    return options.fifo_size;
}

static void split_with_options(int rank)
{
    ferry_comm *children[2];
    ferry_options options;
    setenv("FERRY_FIFO_SIZE", "64", 1);
    ferry_comm *parent = job_join(rank);
    unsetenv("FERRY_FIFO_SIZE");
    CHECK_OK(ferry_options_init(&options));
    options.fifo_size = 128;
    CHECK_OK(ferry_comm_split(parent, 0, 0, &options, &children[0]));
    CHECK_OK(ferry_comm_shrink(parent, NULL, 0, NULL, &children[1]));
    CHECK_EQUAL(fifo_size_of(children[0]), 128);
    CHECK_EQUAL(fifo_size_of(children[1]), 64);
    check_survivors(children[0], rank);
    check_survivors(children[1], rank);
    job_finish(parent, rank);
}

TEST(a_child_has_its_parents_options_unless_it_is_given_others)
{
    job_run_processes(2, split_with_options);
}

static void pass_bad_arguments(int rank)
{
    ferry_comm *parent = job_join(rank);
    ferry_comm *child = NULL;
    ferry_options options;
    CHECK_OK(ferry_options_init(&options));
    options.fifo_size = rank == 1 ? 3 : 4;
    const int expected = rank == 1 ? FERRY_ERR_ARGUMENT : FERRY_ERR_REMOTE;
    CHECK_FAILS(ferry_comm_split(parent, rank == 1 ? -7 : 0, 0, NULL, &child), expected, "colour is -7");
    CHECK_FAILS(ferry_comm_split(parent, 0, 0, NULL, rank == 1 ? NULL : &child), expected, "child is NULL");
    CHECK_FAILS(ferry_comm_split(parent, 0, 0, &options, &child), expected, "FERRY_FIFO_SIZE");
    CHECK_FAILS(ferry_comm_shrink(parent, NULL, 0, &options, &child), expected, "FERRY_FIFO_SIZE");
    CHECK_FAILS(ferry_comm_shrink(parent, &rank, 1, NULL, &child), FERRY_ERR_ARGUMENT, "excluded[0]");
    CHECK_FAILS(ferry_comm_shrink(parent, &job_size, 1, NULL, &child), FERRY_ERR_ARGUMENT, "excluded[0]");
    CHECK_FAILS(ferry_comm_shrink(parent, NULL, 1, NULL, &child), FERRY_ERR_ARGUMENT, "excluded is NULL");
    CHECK_FAILS(ferry_comm_shrink(parent, (int[]){2}, rank == 1, NULL, &child), FERRY_ERR_MISMATCH,
                "exclude different ranks");
    CHECK(!child);
    CHECK_OK(ferry_comm_shrink(parent, NULL, 0, NULL, &child));
    check_survivors(child, rank);
    job_finish(parent, rank);
}

TEST(a_wrong_split_or_shrink_is_refused_and_the_parent_goes_on)
{
    job_run_processes(3, pass_bad_arguments);
}

static void fail_in_one_colour(int rank)
{
    ferry_comm *parent = job_join(rank);
    ferry_comm *child = NULL;
    ferry_options options;
    CHECK_OK(ferry_options_init(&options));
    if (rank == 3)
        options.numa_node = 1023; /* which is refused only when it is tried */
    CHECK_FAILS(ferry_comm_split(parent, rank == 0 ? FERRY_NONE : rank % 2, 0, &options, &child),
                rank == 3 ? FERRY_ERR_ARGUMENT : FERRY_ERR_REMOTE, "FERRY_NUMA_NODE");
    CHECK(!child);
    CHECK_OK(ferry_comm_split(parent, 0, 0, NULL, &child));
    check_survivors(child, rank);
    job_finish(parent, rank);
}

TEST(a_split_that_fails_for_one_colour_fails_for_all)
{
    job_run_processes(5, fail_in_one_colour);
}

static void survive(int rank)
{
    ferry_comm *parent = job_join(rank);
    ferry_comm *child = NULL;
    job_sync();
    if (is_dead(rank))
        _exit(0);
    if (rank % 2 == 1)
        CHECK_OK(ferry_comm_abort(parent));
    CHECK_OK(ferry_comm_shrink(parent, NULL, 0, NULL, &child));
    CHECK_OK(ferry_comm_destroy(parent));
    check_survivors(child, rank);
}

TEST(a_shrink_leaves_out_any_set_of_dead_ranks_with_or_without_an_abort)
{
    for (dead = 0; dead < 15; dead++)
        job_run_processes(4, survive);
}

static void split_without_the_dead(int rank)
{
    ferry_comm *parent = job_join(rank);
    ferry_comm *child = NULL;
    job_sync();
    if (is_dead(rank))
        _exit(0);
    CHECK_FAILS(ferry_comm_split(parent, 0, 0, NULL, &child), FERRY_ERR_PEER_GONE, "rank 1");
    CHECK_OK(ferry_comm_shrink(parent, NULL, 0, NULL, &child));
    check_survivors(child, rank);
    CHECK_OK(ferry_comm_destroy(parent));
}

TEST(an_exit_fails_a_split_and_is_named)
{
    dead = 1 << 1;
    job_run_processes(3, split_without_the_dead);
}

static void leave_out_the_silent(int rank)
{
    ferry_comm *parent = job_join(rank);
    ferry_comm *child = NULL;
    const int silent = __builtin_ctz(dead);
    if (rank != silent) {
        CHECK_FAILS(ferry_comm_shrink(parent, NULL, 0, NULL, &child), FERRY_ERR_TIMEOUT,
                    "rank 2 did not arrive");
        ferry_options options;
        CHECK_OK(ferry_options_init(&options));
        options.timeout_ms = JOB_TIMEOUT_MS;
        CHECK_OK(ferry_comm_shrink(parent, &silent, 1, &options, &child));
        check_survivors(child, rank);
    }
    job_sync();
    CHECK_OK(ferry_comm_destroy(parent));
}

TEST(a_silent_rank_is_named_at_the_deadline_and_can_be_excluded)
{
    dead = 1 << 2;
    setenv("FERRY_TIMEOUT_MS", "1500", 1);
    job_run_processes(3, leave_out_the_silent);
}

static void come_too_late(int rank)
{
    ferry_comm *parent = job_join(rank);
    ferry_comm *child = NULL;
    if (rank > 0)
        CHECK(ferry_comm_shrink(parent, NULL, 0, NULL, &child) != FERRY_OK);
    job_sync();
    if (rank == 0)
        CHECK_FAILS(ferry_comm_shrink(parent, NULL, 0, NULL, &child), FERRY_ERR_REMOTE, "has given up");
    job_sync();
    CHECK_OK(ferry_comm_destroy(parent));
}

STRESS;
TEST(a_rank_that_comes_after_the_deadline_does_not_take_the_others_for_dead)
{
    setenv("FERRY_TIMEOUT_MS", "1000", 1);
    job_run_processes(3, come_too_late);
}

static void *abort_at_once(void *comm)
{
    CHECK_OK(ferry_comm_abort(comm));
    return NULL;
}

/* A send may be connecting when the abort comes, and the abort still under way when the shrink begins. */
static void shrink_right_after_an_abort(int rank)
{
    ferry_comm *comm = job_join(rank);
    for (int round = 0; round < 10; round++) {
        ferry_comm *child = NULL;
        pthread_t watchdog;
        job_sync();
        CHECK_EQUAL(pthread_create(&watchdog, NULL, abort_at_once, comm), 0);
        while (ferry_comm_status(comm) == FERRY_OK)
            ferry_send(comm, (rank + 1) % job_size, 0, NULL, 0);
        CHECK_OK(ferry_comm_shrink(comm, NULL, 0, NULL, &child));
        CHECK_EQUAL(ferry_comm_size(child), job_size);
        pthread_join(watchdog, NULL);
        CHECK_OK(ferry_comm_destroy(comm));
        comm = child;
    }
    job_finish(comm, rank);
}

TEST(an_abort_by_another_thread_loses_no_live_rank_from_the_shrink)
{
    job_run_processes(4, shrink_right_after_an_abort);
}

static void *exit_soon(void *unused)
{
    usleep(seed % 4000);
    _exit(0);
    return unused;
}

/* If it dies late, it is a rank of the child, which the others then shrink in turn. */
static void die_while_shrinking(int rank)
{
    ferry_comm *parent = job_join(rank);
    ferry_comm *child = NULL;
    pthread_t killer;
    const bool dies = is_dead(rank);
    job_sync();
    if (dies)
        CHECK_EQUAL(pthread_create(&killer, NULL, exit_soon, NULL), 0);
    CHECK_OK(ferry_comm_shrink(parent, NULL, 0, NULL, &child));
    if (dies)
        pthread_join(killer, NULL);
    if (ferry_comm_size(child) == job_size) {
        CHECK_OK(ferry_comm_destroy(parent));
        parent = child;
        CHECK_OK(ferry_comm_shrink(parent, NULL, 0, NULL, &child));
    }
    check_survivors(child, rank);
    CHECK_OK(ferry_comm_destroy(parent));
}

STRESS;
TEST(a_shrink_survives_an_exit_during_it)
{
    for (unsigned round = 0; round < 16; round++) {
        seed = round * 2654435761U >> 8;
        dead = 1U << round % 4;
        job_run_processes(4, die_while_shrinking);
    }
}

static void *abort_soon(void *comm)
{
    test_sleep_ms(200);
    CHECK_OK(ferry_comm_abort(comm));
    return NULL;
}

static void abort_a_shrink(int rank)
{
    ferry_comm *parent = job_join(rank);
    ferry_comm *child = NULL;
    pthread_t watchdog;
    if (is_dead(rank)) {
        CHECK_OK(ferry_comm_abort(parent));
        CHECK_EQUAL(pthread_create(&watchdog, NULL, abort_soon, parent), 0);
        CHECK_STATUS(ferry_comm_shrink(parent, NULL, 0, NULL, &child), FERRY_ERR_ABORTED);
        pthread_join(watchdog, NULL);
    }
    job_sync();
    if (!is_dead(rank)) {
        CHECK_OK(ferry_comm_shrink(parent, NULL, 0, NULL, &child));
        check_survivors(child, rank);
    }
    job_sync();
    CHECK_OK(ferry_comm_destroy(parent));
}

TEST(an_abort_ends_a_shrink_and_the_others_go_on_without_that_rank)
{
    setenv("FERRY_TIMEOUT_MS", "never", 1);
    for (dead = 1; dead < 4; dead *= 2)
        job_run_processes(3, abort_a_shrink);
}
