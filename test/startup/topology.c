/* What a communicator says about its ranks, on one node and on two. */
#include <sched.h>

#include "test/startup/nodes.h"

static ferry_rank_info query(ferry_comm *comm, int rank)
{
    ferry_rank_info info;
    CHECK_OK(ferry_rank_query(comm, rank, &info));
    return info;
}

static void describe_one_node(int rank)
{
    char host[64] = "";
    ferry_comm *comm = job_join(rank);
    gethostname(host, sizeof(host) - 1);
    for (int other = 0; other < job_size; other++) {
        const ferry_rank_info info = query(comm, other);
        CHECK(strcmp(info.host, host) == 0);
        CHECK(info.node == 0 && info.local_rank == other && info.local_size == job_size);
        CHECK(info.gpu == FERRY_NONE && info.gpu_uuid[0] == '\0' && info.gpu_ranks == 0 && !info.takes_turns);
        CHECK(info.numa_node == FERRY_NONE && info.nic[0] == '\0');
    }
    CHECK_OK(ferry_transport_status(comm, "shm"));
    CHECK_STATUS(ferry_transport_status(comm, "cuda_ipc"), FERRY_ERR_UNSUPPORTED);
    job_finish(comm, rank);
}

TEST(ranks_on_one_node_know_each_other)
{
    job_run_processes(3, describe_one_node);
}

static void check_binding(const char *numa_node, int wanted_node)
{
    cpu_set_t before, after, common;
    ferry_comm *comm = NULL;
    CHECK(sched_getaffinity(0, sizeof(before), &before) == 0);
    setenv("FERRY_NUMA_NODE", numa_node, 1);
    CHECK_OK(ferry_comm_create(NULL, &comm));
    CHECK_EQUAL(query(comm, 0).numa_node, wanted_node);
    CHECK_OK(ferry_bind_thread(comm));
    CHECK(sched_getaffinity(0, sizeof(after), &after) == 0);
    CPU_AND(&common, &before, &after);
    CHECK(CPU_EQUAL(&common, wanted_node == FERRY_NONE ? &before : &after));
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(binding_without_a_numa_node_changes_nothing)
{
    check_binding("none", FERRY_NONE);
}

TEST(binding_never_widens_the_mask)
{
    cpu_set_t one;
    ferry_options options;
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_options_init(&options));
    options.numa_node = 0;
    if (ferry_comm_create(&options, &comm) == FERRY_ERR_ARGUMENT)
        test_skip("this machine shows no NUMA node 0");
    CHECK_OK(ferry_comm_destroy(comm));
    check_binding("0", 0);
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    CHECK(sched_setaffinity(0, sizeof(one), &one) == 0);
    check_binding("0", 0);
}

static void span_two_nodes(int rank)
{
    const ferry_channel_options by_shm = {.transport = "shm"};
    ferry_comm *comm = NULL;
    nodes_enter(rank);
    const ferry_id id = job_share_id(rank);
    CHECK_OK(ferry_comm_create_id(&id, rank, job_size, NULL, &comm));
    for (int other = 0; other < job_size; other++) {
        const ferry_rank_info info = query(comm, other);
        CHECK(info.node == other % 2 && info.local_rank == other / 2 && info.local_size == 2 - other % 2);
        CHECK(strcmp(info.nic, other % 2 ? "wire1" : "wire0") == 0);
        CHECK_OK(ferry_send(comm, other, 0, &rank, sizeof(rank)));
    }
    for (int other = 0; other < job_size; other++) {
        ferry_channel *channel = NULL;
        int got = -1;
        CHECK_OK(ferry_recv(comm, other, 0, &got, sizeof(got), NULL));
        CHECK_EQUAL(got, other);
        if (other % 2 == rank % 2)
            CHECK_OK(ferry_channel_open(comm, other, NULL, &channel));
        else
            CHECK_FAILS(ferry_channel_open(comm, other, &by_shm, &channel), FERRY_ERR_UNSUPPORTED,
                        "another node");
    }
    CHECK_OK(ferry_barrier(comm));
    CHECK_OK(ferry_comm_destroy(comm));
}

static void enter_own_network(const char *command)
{
    if (unshare(CLONE_NEWNET) != 0 || system(command) != 0)
        test_skip("cannot make and configure a network namespace");
}

static void start_at_ephemeral_port(int rank)
{
    ferry_comm *comm = NULL;
    test_sleep_ms(rank == 0 ? 100 : 0);
    CHECK_OK(ferry_comm_create_address("127.0.0.1:40000", "sesame", rank, job_size, NULL, &comm));
    job_finish(comm, rank);
}

/* With so few ports to choose from, a rank that connects too early soon gets rank 0's as its own. */
TEST(a_rank_that_tcp_connects_to_itself_connects_again)
{
    /* First make sure that /proc/sys/net shows this namespace: in some sandboxes there is one for all. */
    enter_own_network(
        "ip link add probe0 type veth peer name probe1 && test -d /proc/sys/net/ipv4/conf/probe0 &&"
        "ip link set lo up && echo 40000 40003 >/proc/sys/net/ipv4/ip_local_port_range");
    job_run_processes(2, start_at_ephemeral_port);
}

TEST(two_network_namespaces_are_two_nodes)
{
    nodes_run(3, span_two_nodes);
}
