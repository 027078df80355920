/* Jobs with so many ranks that rank 0 sends long results down a broadcast tree. */
#include <netinet/in.h>

#include "test/startup/job.h"

enum { PART_BYTES = 3000 };

static struct port port;

static void gather_long_parts(ferry_comm *comm, int rank)
{
    char mine[PART_BYTES];
    char *all = malloc((size_t)job_size * PART_BYTES);
    for (int round = 0; round < 3; round++) {
        memset(mine, rank + round, sizeof(mine));
        CHECK_OK(ferry_allgather(comm, mine, all, sizeof(mine)));
        for (int i = 0; i < job_size * PART_BYTES; i++)
            CHECK_EQUAL(all[i], i / PART_BYTES + round);
    }
    CHECK_FAILS(ferry_allgather(comm, mine, all, rank == 1 ? 8 : sizeof(mine)), FERRY_ERR_ARGUMENT, "rank 1");
    free(all);
}

static void start_over_tcp(int rank)
{
    ferry_comm *comm = NULL;
    ferry_rank_info info;
    CHECK_OK(ferry_comm_create_address(port.address, "sesame", rank, job_size, NULL, &comm));
    for (int other = 0; other < job_size; other++) {
        CHECK_OK(ferry_rank_query(comm, other, &info));
        CHECK(info.node == 0 && info.local_rank == other && info.local_size == job_size && info.host[0]);
    }
    gather_long_parts(comm, rank);
    job_finish(comm, rank);
}

TEST(every_rank_gets_the_whole_result)
{
    port = port_reserve(AF_INET);
    job_run_processes(JOB_MAX_RANKS, start_over_tcp);
}

static void fail_on_the_last(int rank)
{
    ferry_comm *comm = NULL;
    const bool fails = rank == job_size - 1;
    if (fails)
        setenv("FERRY_NUMA_NODE", "1000", 1);
    CHECK_FAILS(ferry_comm_create_address(port.address, "sesame", rank, job_size, NULL, &comm),
                fails ? FERRY_ERR_ARGUMENT : FERRY_ERR_REMOTE, "FERRY_NUMA_NODE");
}

TEST(every_rank_gets_the_reason_for_a_failure)
{
    port = port_reserve(AF_INET);
    job_run_processes(JOB_MAX_RANKS, fail_on_the_last);
}
