/* When one rank fails, exits or aborts, the others learn of it at once and not at the deadline. */
#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>

#include <ferry/team.h>

#include "test/startup/nodes.h"

static int faulty_rank;
static struct port port;

static const char *words_for_faulty_rank(const char *what)
{
    static _Thread_local char words[64];
    snprintf(words, sizeof(words), "rank %d %s", faulty_rank, what);
    return words;
}

static void run_with_each_rank_faulty(int size, void (*body)(int rank))
{
    for (faulty_rank = 0; faulty_rank < size; faulty_rank++)
        job_run_processes(size, body);
}

static void check_all_fail(int rank, int status, const char *setting)
{
    CHECK_FAILS(status, rank == faulty_rank ? FERRY_ERR_ARGUMENT : FERRY_ERR_REMOTE, setting);
    CHECK(rank == faulty_rank || strstr(ferry_last_error(), words_for_faulty_rank("failed")));
    job_sync();
}

/* The first is refused when the settings are read, and the others only when they are tried. */
static void start_with_bad_setting(int rank)
{
    static const char *const settings[][2] = {
        {"FERRY_FIFO_SIZE", "3"}, {"FERRY_NUMA_NODE", "1023"}, {"FERRY_TRANSPORT", "pigeon"}};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        const char *name = settings[i][0];
        const ferry_id id = job_share_id(rank);
        ferry_comm *comm = NULL;
        if (rank == faulty_rank)
            setenv(name, settings[i][1], 1);
        check_all_fail(rank, ferry_comm_create_allgather(job_allgather, &rank, rank, job_size, NULL, &comm),
                       name);
        check_all_fail(rank, ferry_comm_create_address(port.address, "sesame", rank, job_size, NULL, &comm),
                       name);
        check_all_fail(rank, ferry_comm_create_id(&id, rank, job_size, NULL, &comm), name);
        check_all_fail(rank, ferry_comm_create(NULL, &comm), name);
        CHECK(!comm);
        unsetenv(name);
    }
}

static void launch_with_bad_setting(int rank)
{
    set_number("RANK", rank);
    set_number("WORLD_SIZE", job_size);
    setenv("FERRY_ADDRESS", port.address, 1);
    setenv("FERRY_SECRET", "sesame", 1);
    start_with_bad_setting(rank);
}

TEST(a_bad_setting_on_one_rank_fails_all_in_every_way_to_start)
{
    port = port_reserve(AF_INET);
    run_with_each_rank_faulty(3, launch_with_bad_setting);
}

static ferry_comm *join_and_lose_faulty_rank(int rank)
{
    ferry_comm *comm = job_join(rank);
    if (rank == faulty_rank) {
        test_sleep_ms(30);
        _exit(0);
    }
    return comm;
}

static void lose_peer_in_barrier(int rank)
{
    ferry_comm *comm = join_and_lose_faulty_rank(rank);
    CHECK_FAILS(ferry_barrier(comm), FERRY_ERR_PEER_GONE, words_for_faulty_rank("has exited"));
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(an_exit_ends_a_barrier_and_is_named)
{
    run_with_each_rank_faulty(3, lose_peer_in_barrier);
}

static void lose_peer_while_another_is_busy(int rank)
{
    ferry_comm *comm = join_and_lose_faulty_rank(rank);
    const uint64_t began = test_now_ms();
    if (rank == 1)
        CHECK_STATUS(ferry_recv(comm, 0, 0, NULL, 0, NULL), FERRY_ERR_PEER_GONE);
    else
        CHECK_FAILS(ferry_barrier(comm), FERRY_ERR_PEER_GONE, words_for_faulty_rank("has exited"));
    CHECK(test_now_ms() - began < JOB_TIMEOUT_MS / 2);
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(an_exit_ends_a_barrier_that_a_lower_rank_has_yet_to_enter)
{
    faulty_rank = 3;
    job_run_processes(4, lose_peer_while_another_is_busy);
}

/* Ranks 1 and 2 have never talked, so neither has a socket to the other that could close. */
static void lose_peer_in_receive(int rank)
{
    ferry_comm *comm = join_and_lose_faulty_rank(rank);
    CHECK_FAILS(ferry_recv(comm, faulty_rank, 0, NULL, 0, NULL), FERRY_ERR_PEER_GONE,
                words_for_faulty_rank("has exited"));
    CHECK_FAILS(ferry_send(comm, faulty_rank, 0, NULL, 0), FERRY_ERR_PEER_GONE,
                words_for_faulty_rank("has exited"));
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(an_exit_ends_a_receive_and_is_named)
{
    run_with_each_rank_faulty(3, lose_peer_in_receive);
}

static void *abort_soon(void *comm)
{
    test_sleep_ms(30);
    CHECK_OK(ferry_comm_abort(comm));
    return NULL;
}

/* One rank is in a barrier and the other in a receive, so only the abort can end either. */
static void abort_while_blocked(int rank)
{
    for (int in_barrier = 0; in_barrier < 2; in_barrier++) {
        ferry_comm *comm = job_join(rank);
        const bool aborts = rank == faulty_rank;
        pthread_t watchdog;
        job_sync();
        if (aborts)
            CHECK_EQUAL(pthread_create(&watchdog, NULL, abort_soon, comm), 0);
        CHECK_FAILS(rank == in_barrier ? ferry_barrier(comm) : ferry_recv(comm, 1 - rank, 0, NULL, 0, NULL),
                    aborts ? FERRY_ERR_ABORTED : FERRY_ERR_PEER_GONE, "aborted");
        if (aborts) {
            pthread_join(watchdog, NULL);
            CHECK_STATUS(ferry_send(comm, rank, 0, NULL, 0), FERRY_ERR_ABORTED);
            CHECK_OK(ferry_comm_abort(comm));
        }
        job_sync();
        CHECK_OK(ferry_comm_destroy(comm));
    }
}

TEST(an_abort_ends_barriers_and_receives_on_both_sides)
{
    setenv("FERRY_TIMEOUT_MS", "never", 1);
    run_with_each_rank_faulty(2, abort_while_blocked);
}

static void *abort_later(void *comm)
{
    test_sleep_ms(200);
    return abort_soon(comm);
}

/* By then, rank 1 has all that rank 0 has sent, so it would find any result that carried the abort's status.
 */
static void enter_after_abort(int rank)
{
    for (int makes_team = 0; makes_team < 2; makes_team++) {
        const ferry_team_options options = {.side = FERRY_SIDE_HOST};
        ferry_comm *comm = job_join(rank);
        ferry_team *team = NULL;
        pthread_t watchdog;
        if (rank == 0) {
            CHECK_EQUAL(pthread_create(&watchdog, NULL, abort_later, comm), 0);
        } else {
            job_sync();
            test_sleep_ms(100);
        }
        CHECK_STATUS(makes_team ? ferry_team_create(comm, 4096, &options, &team) : ferry_barrier(comm),
                     rank == 0 ? FERRY_ERR_ABORTED : FERRY_ERR_PEER_GONE);
        if (rank == 0) {
            CHECK_EQUAL(pthread_join(watchdog, NULL), 0);
            job_sync();
        }
        job_sync();
        CHECK_OK(ferry_comm_destroy(comm));
    }
}

TEST(another_ranks_abort_is_reported_as_its_exit_and_never_as_ones_own_abort)
{
    job_run_processes(2, enter_after_abort);
}

enum { KEEPALIVE_MS = 2000 };

/* The message fills the stopped rank's socket, which must not count as silence. */
static void stop_and_then_vanish(int rank)
{
    enum { BYTES = 32 << 20 };
    char *message = calloc(1, BYTES);
    nodes_enter(rank);
    ferry_comm *comm = job_join(rank);
    const pid_t rank_1 = job_pid_of(rank, 1);
    if (rank == 2) {
        CHECK(kill(rank_1, SIGSTOP) == 0);
        test_sleep_ms(KEEPALIVE_MS * 3 / 2);
        CHECK(kill(rank_1, SIGCONT) == 0);
    } else {
        test_sleep_ms(100);
        CHECK_OK(rank == 0 ? ferry_send(comm, 1, 0, message, BYTES)
                           : ferry_recv(comm, 0, 0, message, BYTES, NULL));
    }
    CHECK_OK(ferry_barrier(comm));
    test_sleep_ms(300); /* for the last acknowledgements */
    job_sync();
    const uint64_t began = test_now_ms();
    if (rank == 1)
        nodes_set_link("wire1", false);
    CHECK_FAILS(ferry_recv(comm, rank == 0 ? 1 : 0, 0, NULL, 0, NULL), FERRY_ERR_PEER_GONE,
                rank == 0 ? "rank 1" : "rank 0");
    CHECK(test_now_ms() - began < 10 * KEEPALIVE_MS);
    CHECK_OK(ferry_comm_destroy(comm));
    free(message);
}

STRESS;
TEST(with_no_deadline_a_stopped_rank_is_waited_for_and_a_vanished_node_is_not)
{
    setenv("FERRY_TIMEOUT_MS", "never", 1);
    set_number("FERRY_KEEPALIVE_MS", KEEPALIVE_MS);
    nodes_run(3, stop_and_then_vanish);
}

/* The kernel sends no keepalive probes behind a message that is unacknowledged, such as a hang report's. */
static void vanish_with_messages_in_flight(int rank)
{
    nodes_enter(rank);
    ferry_comm *comm = job_join(rank);
    CHECK_OK(ferry_barrier(comm));
    job_sync();
    if (rank == 1)
        nodes_set_link("wire1", false);
    job_sync();
    const uint64_t began = test_now_ms();
    const int sent = ferry_send(comm, 1 - rank, 0, "lost", 4);
    CHECK(sent == FERRY_OK || sent == FERRY_ERR_PEER_GONE);
    CHECK_STATUS(ferry_recv(comm, 1 - rank, 1, NULL, 0, NULL), FERRY_ERR_PEER_GONE);
    CHECK(test_now_ms() - began < 10 * KEEPALIVE_MS);
    CHECK_OK(ferry_comm_destroy(comm));
}

STRESS;
TEST(with_no_deadline_a_node_that_vanishes_with_a_message_in_flight_is_not_waited_for)
{
    setenv("FERRY_TIMEOUT_MS", "never", 1);
    set_number("FERRY_KEEPALIVE_MS", KEEPALIVE_MS);
    nodes_run(2, vanish_with_messages_in_flight);
}
