/* Tests how many progress threads tcp gets by default, on nodes that pretend to have any number of cores. */
#include <sched.h>

#include <ferry/collective.h>

#include "base/secret.h"
#include "test/conformance/pair.h"
#include "transport/net/nics.h"

static struct job {
    int nodes;
    int cores[2], threads[2]; /* that each rank has, and must get */
} job;

static ferry_id id;
static int own_rank;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names for them */
struct ferry_token __wrap_ferry_node_token(void);
int __wrap_sched_getaffinity(pid_t thread, size_t bytes, cpu_set_t *cpus);

struct ferry_token __wrap_ferry_node_token(void)
{
    return (struct ferry_token){{1 + (uint64_t)(own_rank % job.nodes), 1}};
}

int __wrap_sched_getaffinity(pid_t thread, size_t bytes, cpu_set_t *cpus)
{
    (void)thread;
    CPU_ZERO_S(bytes, cpus);
    for (size_t cpu = 0; cpu < (size_t)job.cores[own_rank]; cpu++)
        CPU_SET_S(cpu, bytes, cpus);
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* It is long enough for several blocks, and so takes every connection. */
static void check_allreduce(ferry_comm *comm)
{
    enum { COUNT = 128 << 10 };
    static int32_t data[COUNT];
    ferry_coll *coll = NULL;
    for (int i = 0; i < COUNT; i++)
        data[i] = i * (own_rank + 1);
    CHECK_OK(ferry_coll_create(comm, &(ferry_coll_options){.side = FERRY_SIDE_HOST}, &coll));
    CHECK_OK(ferry_coll_allreduce(coll, data, data, COUNT, FERRY_I32, FERRY_SUM, NULL));
    for (int i = 0; i < COUNT; i++)
        CHECK_EQUAL(data[i], 3 * i);
    CHECK_OK(ferry_coll_destroy(coll));
}

static void be_rank(void *number)
{
    ferry_comm *comm = NULL;
    ferry_options options;
    char text[256];
    own_rank = *(int *)number;
    CHECK_OK(ferry_comm_create_id(&id, own_rank, 2, NULL, &comm));
    CHECK_OK(ferry_comm_options(comm, &options));
    CHECK_EQUAL(options.nic_count, job.threads[own_rank]);
    CHECK_OK(ferry_transport_describe(comm, "tcp", text, sizeof(text)));
    CHECK_EQUAL(strchr(text, ';') ? 2 : 1, job.threads[own_rank]);
    check_allreduce(comm);
    CHECK_OK(ferry_comm_destroy(comm));
}

static void run(const char *transport, struct job wanted)
{
    job = wanted;
    set("FERRY_TRANSPORT", transport);
    set("FERRY_SPIN_US", "0"); /* since the cores are not there */
    CHECK_OK(ferry_id_create(NULL, &id));
    const pid_t other = test_fork(be_rank, &(int){1});
    be_rank(&(int){0});
    CHECK_EQUAL(test_wait(other), 0);
}

TEST(only_a_rank_with_four_cores_gets_two_threads)
{
    char device[64];
    const bool has_rdma = ferry_find_working_rdma_device(device, sizeof(device));
    run(has_rdma ? "tcp" : "auto", (struct job){2, {4, 3}, {2, 1}});
}

TEST(ranks_that_share_eight_cores_get_two_threads)
{
    run("tcp", (struct job){1, {8, 8}, {2, 2}});
}

TEST(ranks_that_share_seven_cores_get_one_thread)
{
    run("tcp", (struct job){1, {7, 7}, {1, 1}});
}

TEST(a_job_on_one_node_keeps_one_connection)
{
    run("auto", (struct job){1, {8, 8}, {1, 1}});
}

TEST(a_rank_without_a_gpu_gets_one_thread)
{
    set("FERRY_GPU", "none");
    run("tcp", (struct job){2, {8, 8}, {1, 1}});
}

TEST(a_given_number_of_threads_holds)
{
    set("FERRY_NIC_COUNT", "1");
    run("tcp", (struct job){2, {8, 8}, {1, 1}});
}
