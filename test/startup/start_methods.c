/* The ways to start that need no launcher, with ranks as processes and as threads. */
#include <sys/socket.h>

#include "test/startup/job.h"

static struct port port;

static ferry_comm *join_at_address(int rank)
{
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_comm_create_address(port.address, "sesame", rank, job_size, NULL, &comm));
    return comm;
}

static ferry_comm *join_with_id(int rank)
{
    const ferry_id id = job_share_id(rank);
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_comm_create_id(&id, rank, job_size, NULL, &comm));
    return comm;
}

static void by_allgather(int rank)
{
    job_finish(job_join(rank), rank);
}

static void by_address(int rank)
{
    job_finish(join_at_address(rank), rank);
}

static void by_id(int rank)
{
    job_finish(join_with_id(rank), rank);
}

static void run_in_every_shape(void (*body)(int rank))
{
    job_run_processes(1, body);
    job_run_processes(2, body);
    job_run_processes(8, body);
    job_run_threads(3, body);
}

TEST(starts_from_the_callers_allgather)
{
    run_in_every_shape(by_allgather);
}

TEST(starts_from_an_ipv4_address)
{
    port = port_reserve(AF_INET);
    run_in_every_shape(by_address);
}

TEST(starts_from_an_ipv6_address)
{
    port = port_reserve(AF_INET6);
    if (port.fd < 0)
        test_skip("no IPv6 loopback");
    run_in_every_shape(by_address);
}

TEST(starts_from_a_host_name)
{
    port = port_reserve(AF_INET);
    snprintf(port.address, sizeof(port.address), "localhost:%d", port.number);
    job_run_processes(2, by_address);
}

TEST(starts_from_an_id)
{
    run_in_every_shape(by_id);
}

TEST(starts_alone_without_a_launcher)
{
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_comm_create(NULL, &comm));
    job_finish(comm, 0);
}

static void with_rank_0_late(int rank)
{
    test_sleep_ms(rank == 0 ? 200 : 0);
    by_address(rank);
}

TEST(ranks_wait_for_rank_0_to_listen)
{
    port = port_reserve(AF_INET);
    job_run_processes(3, with_rank_0_late);
}

/* Nothing between the creations keeps a fast rank from reaching the rendezvous that is just ending. */
static void back_to_back(int rank)
{
    for (int round = 0; round < 10; round++)
        CHECK_OK(ferry_comm_destroy(join_at_address(rank)));
    by_address(rank);
}

TEST(one_address_serves_one_communicator_after_another)
{
    port = port_reserve(AF_INET);
    job_run_processes(4, back_to_back);
}

static void with_several_at_once(int rank)
{
    ferry_comm *comms[] = {job_join(rank), join_at_address(rank), join_at_address(rank), join_with_id(rank)};
    for (size_t i = 0; i < COUNT_OF(comms); i++)
        CHECK_OK(ferry_send(comms[i], (rank + 1) % job_size, 7, &i, sizeof(i)));
    for (size_t i = COUNT_OF(comms); i-- > 0;) {
        size_t got = 0;
        CHECK_OK(ferry_recv(comms[i], (rank + job_size - 1) % job_size, 7, &got, sizeof(got), NULL));
        CHECK_EQUAL(got, i);
    }
    CHECK_OK(ferry_barrier(comms[0]));
    CHECK_OK(ferry_comm_abort(comms[0]));
    CHECK_OK(ferry_comm_destroy(comms[0]));
    for (size_t i = 1; i < COUNT_OF(comms); i++)
        job_finish(comms[i], rank);
}

TEST(communicators_in_one_process_are_independent)
{
    port = port_reserve(AF_INET);
    job_run_processes(3, with_several_at_once);
    job_run_threads(3, with_several_at_once);
}

static ferry_id ids[3];

static void in_pairs(int thread)
{
    ferry_comm *comm = NULL;
    int pair[2];
    CHECK_OK(ferry_comm_create_id(&ids[thread / 2], thread % 2, 2, NULL, &comm));
    CHECK_OK(ferry_allgather(comm, &thread, pair, sizeof(thread)));
    CHECK_EQUAL(pair[1 - thread % 2], thread ^ 1);
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(threads_start_different_communicators_at_the_same_time)
{
    for (size_t i = 0; i < COUNT_OF(ids); i++)
        CHECK_OK(ferry_id_create(NULL, &ids[i]));
    job_run_threads(2 * COUNT_OF(ids), in_pairs);
}

/* Rank 0 comes last, so the others wait at the process that made the id. */
static void from_anothers_id(int rank)
{
    ferry_id mine = {{0}};
    ferry_id all[JOB_MAX_RANKS];
    ferry_comm *comm = NULL;
    if (rank == 2)
        CHECK_OK(ferry_id_create_anywhere(NULL, &mine));
    job_allgather(&rank, &mine, all, sizeof(mine));
    test_sleep_ms(rank == 0 ? 30 : 0);
    CHECK_OK(ferry_comm_create_id(&all[2], rank, job_size, NULL, &comm));
    job_finish(comm, rank);
    job_sync();
    CHECK(ferry_comm_create_id(&all[2], rank, job_size, NULL, &comm) < FERRY_AGAIN);
}

TEST(an_id_may_come_from_any_process)
{
    job_run_processes(3, from_anothers_id);
}

static int claimed_twice;
static unsigned rivals_delay_ms;

/* Process 3 has another's rank. Rank 2 makes the id, and comes once one of those two has been refused. */
static void claim(int process)
{
    const int rank = process < 3 ? process : claimed_twice;
    ferry_id mine = {{0}};
    ferry_id all[4];
    ferry_comm *comm = NULL;
    if (rank == 2)
        CHECK_OK(ferry_id_create_anywhere(NULL, &mine));
    job_allgather(&process, &mine, all, sizeof(mine));
    job_size = 2;
    if (rank == 2)
        job_sync();
    test_sleep_ms(process == 3 ? rivals_delay_ms : 0);
    const int status = ferry_comm_create_id(&all[2], rank, 3, NULL, &comm);
    if (status != FERRY_OK) {
        CHECK_FAILS(status, FERRY_ERR_DENIED, "rank is taken");
        CHECK_EQUAL(rank, claimed_twice);
        job_sync();
        return;
    }
    job_size = 3;
    job_finish(comm, rank);
}

/* After the delay, the first claimant has had its answer and has left the root. */
TEST(the_bootstrap_root_refuses_a_second_claim_to_a_rank_and_the_job_starts)
{
    for (rivals_delay_ms = 0; rivals_delay_ms <= 200; rivals_delay_ms += 200)
        for (claimed_twice = 0; claimed_twice < 2; claimed_twice++)
            job_run_processes(4, claim);
}

static int lone_rank, gave_up;

static void abort_the_start(int thread)
{
    ferry_comm *comm = NULL;
    if (thread == 0) {
        const int status = ferry_comm_create_id(&ids[0], lone_rank, 2, NULL, &comm);
        CHECK(status == FERRY_ERR_ABORTED || status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_ARGUMENT);
        __atomic_store_n(&gave_up, true, __ATOMIC_RELAXED);
    }
    while (!__atomic_load_n(&gave_up, __ATOMIC_RELAXED)) {
        test_sleep_ms(20);
        CHECK_OK(ferry_id_abort(&ids[0]));
    }
}

TEST(an_abort_ends_the_wait_for_a_rank_that_never_comes)
{
    setenv("FERRY_SECRET", "which changes the rendezvous key", true);
    for (int turn = 0; turn < 4; turn++) {
        CHECK_OK((turn < 2 ? ferry_id_create : ferry_id_create_anywhere)(NULL, &ids[0]));
        lone_rank = turn % 2;
        gave_up = false;
        job_run_threads(2, abort_the_start);
    }
}
