/* A channel open that has timed out may still be accepted, or refused, when its stopped peer resumes. */
#include <signal.h>

#include "test/startup/job.h"

enum { TAG = 5 };

static bool peer_opens_first;

static int open_tag(ferry_comm *comm, int rank, uint32_t tag, ferry_channel **channel)
{
    return ferry_channel_open(comm, 1 - rank, &(ferry_channel_options){.tag = tag}, channel);
}

static void signal_both_ways(ferry_comm *comm, int rank, uint32_t tag)
{
    ferry_channel *channel = NULL;
    CHECK_OK(open_tag(comm, rank, tag, &channel));
    const ferry_port port = ferry_channel_port(channel);
    CHECK_OK(ferry_signal(&port));
    CHECK_OK(ferry_wait(&port, 1));
}

static void open_to_a_stopped_peer(int rank)
{
    ferry_channel *early = NULL;
    ferry_channel *channel = NULL;
    set_number("FERRY_TIMEOUT_MS", rank == 0 ? 1500 : JOB_TIMEOUT_MS);
    const pid_t rank_1 = job_pid_of(rank, 1);
    ferry_comm *comm = job_join(rank);
    signal_both_ways(comm, rank, TAG - 1);
    if (rank == 1 && peer_opens_first)
        CHECK_OK(open_tag(comm, rank, TAG, &early));
    job_sync();
    if (rank == 0) {
        CHECK(kill(rank_1, SIGSTOP) == 0);
        test_sleep_ms(100);
        CHECK_STATUS(open_tag(comm, rank, TAG, &channel), FERRY_ERR_TIMEOUT);
        CHECK(kill(rank_1, SIGCONT) == 0);
    }
    job_sync();
    if (early) {
        const ferry_port port = ferry_channel_port(early);
        CHECK_STATUS(ferry_wait_within(&port, 1, 5000000000), FERRY_ERR_REMOTE);
        CHECK_FAILS(ferry_channel_status(early), FERRY_ERR_REMOTE, "use another tag");
        CHECK_OK(ferry_channel_close(early));
    }
    for (int i = 0; i < 2; i++)
        CHECK_FAILS(open_tag(comm, rank, TAG, &channel), FERRY_ERR_CLOSED, "use another tag");
    signal_both_ways(comm, rank, TAG - 1);
    signal_both_ways(comm, rank, TAG + 1);
    job_finish(comm, rank);
}

TEST(an_open_that_gets_no_answer_fails_its_tag_on_both_ranks)
{
    job_run_processes(2, open_to_a_stopped_peer);
}

TEST(an_open_that_gets_no_answer_also_fails_the_end_that_the_peer_has_opened)
{
    peer_opens_first = true;
    job_run_processes(2, open_to_a_stopped_peer);
}
