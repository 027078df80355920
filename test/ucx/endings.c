/*
 * Ways for a job to end at which UCX would abort or print warnings. test/network has the cases for every
 * network.
 */
#include <signal.h>

#include "test/network/fixture.h"
#include "test/network/installed.h"

/*
 * Rank 1 resumes to a TCP connection from rank 0, which has died since, and so its first write fails. UCX
 * aborts the process if that write is the handshake that it queued for a first message. Rank 2 holds back the
 * connections in both directions, and then lets only rank 0's through.
 */
static void exit_while_connecting(int rank)
{
    const struct rank_state self = join_with_data_link(rank);
    const pid_t sleeper = job_pid_of(rank, 1);
    ferry_channel *channel = NULL;
    if (rank < 2)
        CHECK_OK(ferry_transport_status(self.comm, "ucx"));
    job_sync();
    if (rank == 2)
        CHECK(system("ip neighbour replace 198.51.100.2 dev data0 lladdr 02:00:00:00:00:01") == 0);
    job_sync();
    if (rank == 1) {
        if (ferry_channel_open(self.comm, 0, NULL, &channel) == FERRY_OK)
            CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_PEER_GONE, "rank 0");
        CHECK(strstr(ferry_last_error(), "rank 0"));
    } else if (rank == 2) {
        test_sleep_ms(BRIEF_MS);
        CHECK(kill(sleeper, SIGSTOP) == 0);
        set_number("SLEEPER", sleeper);
        CHECK(system("nsenter --net=/proc/$SLEEPER/ns/net ip rule add dport $UCX_TCP_PORT_RANGE blackhole &&"
                     "ip neighbour delete 198.51.100.2 dev data0") == 0);
        test_sleep_ms(1000 + BRIEF_MS);
        CHECK(kill(sleeper, SIGCONT) == 0);
    } else {
        test_sleep_ms(1000 + BRIEF_MS); /* TCP has retried the connection after a second */
        _exit(0);
    }
    ferry_comm_abort(self.comm);
    ferry_comm_destroy(self.comm);
    free(self.memory);
}

TEST(a_peer_that_exits_while_connecting_aborts_no_other_rank)
{
    need_ucx();
    setenv("UCX_TCP_PORT_RANGE", "20000", 1);
    nodes_run(3, exit_while_connecting);
}

static void go_round(int rank)
{
    job_finish(job_join(rank), rank);
}

TEST(an_orderly_end_causes_no_message_from_ucx)
{
    need_ucx();
    setenv("FERRY_LOG", "warn", 1);
    setenv("FERRY_TRANSPORT", "ucx", 1);
    capture_begin(STDERR_FILENO);
    CHECK(dup2(STDERR_FILENO, STDOUT_FILENO) >= 0);
    for (int i = 0; i < 5; i++)
        job_run_processes(4, go_round);
    const char *message = strstr(capture_end(), "UCX");
    if (message)
        test_fail(__FILE__, __LINE__, "%.300s", message);
}
