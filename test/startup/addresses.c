/* Which addresses the ranks listen at and connect to. Each node is a network namespace of the case's own. */
#include <arpa/inet.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mount.h>

#include "test/startup/added_peer.h"
#include "test/startup/nodes.h"

enum way { FROM_LAUNCHER, FROM_ADDRESS, FROM_ID, FROM_ANOTHERS_ID, FROM_ALLGATHER, WAYS };

enum { PORT = 4700 };

/* Where the others are told that rank 0 is. */
static const char *host_of_rank_0 = "192.0.2.1";

/* ---- Networks ---- */

/* The first `nodes` ranks have a node each, and the rest are on rank 0's. */
static void enter(int rank, int nodes)
{
    if (rank > 0 && rank < nodes) {
        CHECK(unshare(CLONE_NEWNET | CLONE_NEWNS) == 0);
        nodes_shell("mount -t sysfs sysfs /sys && ip link set lo up");
    }
}

/* All ranks call it. The two ends get the addresses NETWORK.1 for rank 0, NETWORK.2 for rank 1, and so on. */
static void add_cable(int rank, int one, int other, const char *name, const char *network)
{
    const pid_t pid = job_pid_of(rank, other);
    if (rank == one)
        nodes_shell("ip link add name %s type veth peer name %s netns %d", name, name, (int)pid);
    job_sync();
    if (rank == one || rank == other)
        nodes_shell("ip address add %s.%d/24 dev %s && ip link set %s up", network, rank + 1, name, name);
    job_sync();
    if (rank == one || rank == other)
        nodes_shell("for i in $(seq 250); do ip link show %s | grep -q 'state UP' && break; sleep .02; done",
                    name);
    job_sync();
}

/* An interface that leads to no other node. `host` 0 gives each node an address of its own. */
static void add_dead_end(int rank, const char *name, const char *network, int host, bool has_carrier)
{
    static int count;
    count++;
    nodes_shell("ip link add name %s type veth peer name end%d && ip address add %s.%d/24 dev %s && "
                "ip link set %s up && ip link set end%d %s",
                name, count, network, host > 0 ? host : rank + 1, name, name, count,
                has_carrier ? "up" : "down");
}

struct listeners {
    int count;
    struct sockaddr_in at[16];
};

/* Of this process, over IPv4. */
static struct listeners listeners(void)
{
    struct listeners found = {0};
    for (int fd = 0; fd < 512; fd++) {
        struct sockaddr_in own = {0};
        int listens = 0;
        if (getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof(listens)}) == 0 &&
            listens && getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof(own)}) == 0 &&
            own.sin_family == AF_INET) {
            CHECK(found.count < (int)COUNT_OF(found.at));
            found.at[found.count++] = own;
        }
    }
    return found;
}

/* In network order, or 0 if this process does not listen there. */
static in_port_t port_at(const char *host)
{
    const struct listeners found = listeners();
    for (int i = 0; i < found.count; i++)
        if (found.at[i].sin_addr.s_addr == inet_addr(host))
            return found.at[i].sin_port;
    return 0;
}

/* A bootstrap root closes its listeners a moment after its last rank has gone on. */
static void await_listeners(int count)
{
    for (int tries = 0; listeners().count != count && tries < 1000; tries++)
        test_sleep_ms(10);
    CHECK_EQUAL(listeners().count, count);
}

/* ---- Starting ---- */

static ferry_id share_id(int rank, int maker, int (*create)(const ferry_options *, ferry_id *))
{
    ferry_id mine = {{0}};
    ferry_id all[JOB_MAX_RANKS];
    if (rank == maker)
        CHECK_OK(create(NULL, &mine));
    job_allgather(&rank, &mine, all, sizeof(mine));
    return all[maker];
}

static int try_start(int rank, enum way way, ferry_comm **comm)
{
    char address[64];
    snprintf(address, sizeof(address), "%s:%d", host_of_rank_0, PORT);
    if (way == FROM_ADDRESS)
        return ferry_comm_create_address(address, "mellon", rank, job_size, NULL, comm);
    if (way == FROM_ALLGATHER)
        return ferry_comm_create_allgather(job_allgather, &rank, rank, job_size, NULL, comm);
    if (way != FROM_LAUNCHER) {
        const ferry_id id =
            way == FROM_ID ? share_id(rank, 0, ferry_id_create) : share_id(rank, 1, ferry_id_create_anywhere);
        return ferry_comm_create_id(&id, rank, job_size, NULL, comm);
    }
    set_number("RANK", rank);
    set_number("WORLD_SIZE", job_size);
    set_number("LOCAL_WORLD_SIZE", 1);
    set_number("MASTER_PORT", PORT);
    setenv("MASTER_ADDR", host_of_rank_0, 1);
    setenv("FERRY_SECRET", "mellon", 1);
    const int status = ferry_comm_create(NULL, comm);
    unsetenv("RANK");
    unsetenv("WORLD_SIZE");
    return status;
}

/* Over the control sockets between all pairs. */
static void greet_all(ferry_comm *comm)
{
    const int rank = ferry_comm_rank(comm);
    for (int peer = 0; peer < job_size; peer++)
        if (peer != rank)
            CHECK_OK(ferry_send(comm, peer, 0, &rank, sizeof(rank)));
    for (int peer = 0; peer < job_size; peer++) {
        int got = peer;
        if (peer != rank)
            CHECK_OK(ferry_recv(comm, peer, 0, &got, sizeof(got), NULL));
        CHECK_EQUAL(got, peer);
    }
    CHECK_OK(ferry_barrier(comm));
}

static void check_interfaces(ferry_comm *comm, const char *name)
{
    for (int peer = 0; peer < job_size; peer++) {
        ferry_rank_info info;
        CHECK_OK(ferry_rank_query(comm, peer, &info));
        if (strcmp(info.nic, name) != 0)
            test_fail(__FILE__, __LINE__, "rank %d is reached on %s, not on %s", peer, info.nic, name);
    }
}

/* Each rank ends up with one listener for each communicator, on the interface that works. */
static void start_in_every_way(int rank)
{
    for (enum way way = 0; way < WAYS; way++) {
        ferry_comm *comm = NULL;
        ferry_comm *child = NULL;
        CHECK_OK(try_start(rank, way, &comm));
        CHECK_OK(ferry_comm_split(comm, 0, -rank, NULL, &child));
        await_listeners(2);
        for (int i = 0; i < 2; i++)
            CHECK_EQUAL(listeners().at[i].sin_addr.s_addr, inet_addr(rank == 1 ? "192.0.2.2" : "192.0.2.1"));
        check_interfaces(comm, "wire");
        check_interfaces(child, "wire");
        greet_all(comm);
        greet_all(child);
        CHECK_OK(ferry_comm_destroy(child));
        CHECK_OK(ferry_comm_destroy(comm));
        job_sync();
    }
}

static void add_each_other(int rank)
{
    ferry_comm *comm = comm_alone();
    const int peer = add_peer(comm, swap_addresses(comm, rank));
    int got = -1;
    CHECK_OK(ferry_send(comm, peer, 0, &rank, sizeof(rank)));
    CHECK_OK(ferry_recv(comm, peer, 0, &got, sizeof(got), NULL));
    CHECK_EQUAL(got, 1 - rank);
    job_sync();
    CHECK_OK(ferry_comm_destroy(comm));
}

/* ---- Interfaces that come before the one that works ---- */

static void beside_useless_interfaces(int rank)
{
    ferry_id id;
    enter(rank, 2);
    add_dead_end(rank, "unplugged", "10.1.0", 0, false);
    add_dead_end(rank, "docker0", "172.17.0", 1, true);
    add_dead_end(rank, "br-5c1d0e7a9b21", "172.18.0", 1, true);
    add_cable(rank, 0, 1, "wire", "192.0.2");
    CHECK_OK(ferry_id_create(NULL, &id));
    CHECK_EQUAL(listeners().count, 1);
    CHECK_OK(ferry_id_abort(&id));
    start_in_every_way(rank);
    add_each_other(rank);
}

TEST(no_rank_listens_on_an_unplugged_interface_or_a_containers_bridge)
{
    nodes_run(2, beside_useless_interfaces);
}

static void beside_a_link_local_network(int rank)
{
    enter(rank, 2);
    add_cable(rank, 0, 1, "usb0", "169.254.3");
    ferry_comm *comm = job_join(rank);
    check_interfaces(comm, "usb0");
    CHECK_OK(ferry_comm_destroy(comm));
    add_cable(rank, 0, 1, "wire", "192.0.2");
    start_in_every_way(rank);
}

TEST(a_link_local_address_comes_last)
{
    nodes_run(2, beside_a_link_local_network);
}

static void beside_a_common_address(int rank)
{
    enter(rank, 2);
    if (rank < 2)
        add_dead_end(rank, "private", "10.1.0", 1, true);
    add_cable(rank, 0, 1, "wire", "192.0.2");
    start_in_every_way(rank);
    if (job_size == 2)
        add_each_other(rank);
}

TEST(an_address_that_all_nodes_have_is_passed_over)
{
    nodes_run(2, beside_a_common_address);
}

static void in_a_tree(int rank)
{
    ferry_comm *comm = NULL;
    /* Rank 1 is the parent of rank 17, which shares rank 0's node. */
    enter(rank, 2);
    if (rank < 2)
        add_dead_end(rank, "private", "10.1.0", 1, true);
    add_cable(rank, 0, 1, "wire", "192.0.2");
    CHECK_OK(try_start(rank, FROM_ANOTHERS_ID, &comm));
    await_listeners(1);
    check_interfaces(comm, "wire");
    CHECK_OK(ferry_barrier(comm));
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(so_it_is_in_a_job_whose_allgathers_go_down_a_tree)
{
    nodes_run(18, in_a_tree);
}

static void beside_a_silent_network(int rank)
{
    enter(rank, 2);
    add_dead_end(rank, "storage", "10.1.0", 0, true);
    add_cable(rank, 0, 1, "wire", "192.0.2");
    start_in_every_way(rank);
    add_each_other(rank);
}

TEST(an_address_that_gives_no_answer_is_passed_over)
{
    nodes_run(2, beside_a_silent_network);
}

static void on_the_second_of_two_networks(int rank)
{
    ferry_comm *comm = NULL;
    enter(rank, 2);
    add_cable(rank, 0, 1, "first", "10.1.0");
    add_cable(rank, 0, 1, "wire", "192.0.2");
    CHECK_OK(try_start(rank, FROM_LAUNCHER, &comm));
    check_interfaces(comm, "wire");
    CHECK_OK(ferry_comm_destroy(comm));
    setenv("FERRY_SOCKET_IFNAME", "first", 1);
    CHECK_OK(try_start(rank, FROM_ADDRESS, &comm));
    check_interfaces(comm, "first");
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(the_network_that_reached_rank_0_is_preferred_unless_the_user_names_another)
{
    nodes_run(3, on_the_second_of_two_networks);
}

static void in_a_triangle(int rank)
{
    enter(rank, 3);
    add_cable(rank, 0, 1, "wire01", "192.0.2");
    add_cable(rank, 0, 2, "wire02", "10.2.0");
    add_cable(rank, 1, 2, "wire12", "10.12.0");
    /* All can come to rank 0 at one address, but it forwards nothing. */
    if (rank == 2)
        nodes_shell("ip route add 192.0.2.1 via 10.2.0.1");
    for (enum way way = 0; way < WAYS; way++) {
        ferry_comm *comm = NULL;
        CHECK_OK(try_start(rank, way, &comm));
        await_listeners(2);
        greet_all(comm);
        CHECK_OK(ferry_comm_destroy(comm));
        job_sync();
    }
}

TEST(each_pair_of_nodes_may_have_a_network_of_its_own)
{
    nodes_run(3, in_a_triangle);
}

static void over_ipv6(int rank)
{
    enter(rank, 2);
    add_dead_end(rank, "private", "10.1.0", 1, true);
    add_cable(rank, 0, 1, "wire", "192.0.2");
    nodes_shell("ip -4 address flush dev wire && ip address add 2001:db8::%d/64 dev wire nodad", rank + 1);
    job_sync();
    host_of_rank_0 = "[2001:db8::1]";
    for (enum way way = 0; way < WAYS; way++) {
        ferry_comm *comm = NULL;
        CHECK_OK(try_start(rank, way, &comm));
        await_listeners(0);
        check_interfaces(comm, "wire");
        greet_all(comm);
        CHECK_OK(ferry_comm_destroy(comm));
        job_sync();
    }
    add_each_other(rank);
}

TEST(the_network_that_works_may_have_only_ipv6)
{
    const struct port port = port_reserve(AF_INET6);
    if (port.fd < 0)
        test_skip("this machine has no IPv6");
    close(port.fd);
    nodes_run(2, over_ipv6);
}

/* ---- Somebody else at one of the addresses ---- */

static const char *strangers_words;

static void *answer_as_a_stranger(void *listener)
{
    for (int fd; (fd = accept(*(int *)listener, NULL, NULL)) >= 0;)
        send(fd, strangers_words, strlen(strangers_words), MSG_NOSIGNAL);
    return NULL;
}

/* Rank 2 is none of the job's. From rank 1's node, rank 0's first address leads to it. */
static void beside_a_stranger(int rank)
{
    enter(rank, 3);
    if (rank == 0)
        add_dead_end(rank, "private", "10.1.0", 3, true);
    add_cable(rank, 1, 2, "other", "10.1.0");
    add_cable(rank, 0, 1, "wire", "192.0.2");
    const ferry_id id = share_id(rank, 0, ferry_id_create);
    const in_port_t port = port_at("10.1.0.3");
    in_port_t ports[3];
    job_allgather(&rank, &port, ports, sizeof(port));
    CHECK(ports[0] != 0);
    static int listener;
    if (rank == 2 && strangers_words) {
        const struct sockaddr_in address = {AF_INET, ports[0], {inet_addr("10.1.0.3")}, {0}};
        pthread_t thread;
        listener = socket(AF_INET, SOCK_STREAM, 0);
        CHECK(bind(listener, (const struct sockaddr *)&address, sizeof(address)) == 0 &&
              listen(listener, 8) == 0);
        CHECK(pthread_create(&thread, NULL, answer_as_a_stranger, &listener) == 0 &&
              pthread_detach(thread) == 0);
    }
    job_sync();
    if (rank < 2) {
        ferry_comm *comm = NULL;
        CHECK_OK(ferry_comm_create_id(&id, rank, 2, NULL, &comm));
        CHECK_OK(ferry_barrier(comm));
        CHECK_OK(ferry_comm_destroy(comm));
    }
    job_sync();
}

TEST(a_refusal_at_one_address_is_no_exit)
{
    nodes_run(3, beside_a_stranger);
}

TEST(nor_is_an_answer_from_somebody_else)
{
    strangers_words = "220 this server speaks another protocol, at some length\r\n";
    nodes_run(3, beside_a_stranger);
}

TEST(a_listener_that_says_nothing_does_not_hold_up_the_start)
{
    strangers_words = "";
    nodes_run(3, beside_a_stranger);
}

/* ---- When no address works ---- */

static void check_reason_has(const char *words)
{
    if (!strstr(ferry_last_error(), words) || strstr(ferry_last_error(), "exited"))
        test_fail(__FILE__, __LINE__, "wanted \"%s\" and no exit in: %s", words, ferry_last_error());
}

static void on_separate_networks(int rank)
{
    ferry_comm *comm = NULL;
    enter(rank, 2);
    add_dead_end(rank, "private", "10.1.0", 1, true);
    setenv("FERRY_TIMEOUT_MS", "500ms", 1);
    CHECK_STATUS(try_start(rank, FROM_ALLGATHER, &comm), FERRY_ERR_PEER_GONE);
    check_reason_has("out of reach");
    check_reason_has("10.1.0.1:");

    add_dead_end(rank, "storage", "10.2.0", 0, true);
    add_dead_end(rank, "alone", rank == 0 ? "10.3.0" : "10.4.0", 0, true);
    for (enum way way = FROM_ID; way < WAYS; way++) {
        const int status = try_start(rank, way, &comm);
        CHECK_STATUS(status, FERRY_ERR_TIMEOUT);
        if (rank == (way == FROM_ANOTHERS_ID ? 0 : 1)) {
            check_reason_has("(this node's too), 10.2.0.");
            check_reason_has(rank == 1 ? "(no answer), 10.3.0.1:" : "(no answer), 10.4.0.2:");
            check_reason_has("(unreachable)");
        }
        job_sync();
    }
}

TEST(the_error_names_each_address_and_does_not_speak_of_an_exit)
{
    nodes_run(2, on_separate_networks);
}

static void after_an_exit(int rank)
{
    ferry_comm *child = NULL;
    enter(rank, 3);
    add_cable(rank, 0, 1, "wire01", "192.0.2");
    add_cable(rank, 0, 2, "wire02", "10.2.0");
    add_cable(rank, 1, 2, "wire12", "10.12.0");
    ferry_comm *comm = job_join(rank);
    if (rank == 2)
        CHECK_OK(ferry_comm_destroy(comm));
    job_sync();
    if (rank == 1)
        CHECK_FAILS(ferry_send(comm, 2, 0, &rank, sizeof(rank)), FERRY_ERR_PEER_GONE, "10.12.0.3:");
    if (rank < 2) {
        CHECK_OK(ferry_comm_shrink(comm, NULL, 0, NULL, &child));
        CHECK_EQUAL(ferry_comm_size(child), 2);
        CHECK_OK(ferry_comm_destroy(child));
        CHECK_OK(ferry_comm_destroy(comm));
    }
    job_sync();
}

TEST(a_rank_that_has_gone_is_missed_although_some_of_its_addresses_lead_nowhere)
{
    nodes_run(3, after_an_exit);
}

static void with_an_aborted_id(int rank)
{
    ferry_comm *comm = NULL;
    enter(rank, 2);
    add_dead_end(rank, "storage", "10.1.0", 0, true);
    add_cable(rank, 0, 1, "wire", "192.0.2");
    /* With no ARP to fail, the packets are lost without a word, as behind a firewall. */
    nodes_shell("ip link set storage arp off");
    const ferry_id id = share_id(rank, 0, ferry_id_create);
    CHECK_OK(ferry_id_abort(&id));
    job_sync();
    if (rank == 1) {
        const uint64_t began = test_now_ms();
        CHECK_FAILS(ferry_comm_create_id(&id, rank, 2, NULL, &comm), FERRY_ERR_PEER_GONE,
                    "(no answer), 192.0.2.1:");
        CHECK(test_now_ms() - began >= 10000);
    }
    job_sync();
}

STRESS;
TEST(after_a_refusal_a_silent_address_is_tried_for_a_while_but_not_until_the_deadline)
{
    nodes_run(2, with_an_aborted_id);
}

static void with_a_filter_that_matches_nothing(int rank)
{
    ferry_id id;
    add_dead_end(rank, "unplugged", "10.1.0", 0, false);
    add_dead_end(rank, "storage", "10.2.0", 0, true);
    nodes_shell("ip address add 10.3.0.1/24 dev storage && ip address add 169.254.0.1/16 dev storage");
    setenv("FERRY_SOCKET_IFNAME", "nowhere", 1);
    CHECK_FAILS(ferry_id_create(NULL, &id), FERRY_ERR_ARGUMENT, "matches no interface; usable: lo storage");
    CHECK(strcmp(strstr(ferry_last_error(), "usable:"), "usable: lo storage") == 0);
}

TEST(the_error_for_a_filter_names_each_usable_interface_once)
{
    nodes_run(1, with_a_filter_that_matches_nothing);
}

/* ---- Rank 0's rendezvous ---- */

static void *start_as_rank_0(void *comm)
{
    CHECK_OK(try_start(0, FROM_ADDRESS, comm));
    return NULL;
}

/* Rank 1 comes only once rank 0 has counted its listeners. */
static void check_rendezvous(int rank, int count)
{
    ferry_comm *comm = NULL;
    pthread_t thread;
    if (rank == 0) {
        CHECK(pthread_create(&thread, NULL, start_as_rank_0, &comm) == 0);
        await_listeners(count);
        CHECK_EQUAL(ntohs(port_at("192.0.2.1")), PORT);
    }
    job_sync();
    if (rank == 0)
        pthread_join(thread, NULL);
    else
        CHECK_OK(try_start(rank, FROM_ADDRESS, &comm));
    await_listeners(1);
    CHECK(ntohs(listeners().at[0].sin_port) != PORT);
    check_interfaces(comm, "wire");
    CHECK_OK(ferry_comm_destroy(comm));
}

static void at_several_kinds_of_address(int rank)
{
    char path[] = "/tmp/ferry-hosts-XXXXXX";
    const int hosts = mkstemp(path);
    enter(rank, 2);
    add_dead_end(rank, "storage", "10.1.0", 0, true);
    add_cable(rank, 0, 1, "wire", "192.0.2");
    check_rendezvous(rank, 1);

    /* Debian's installer gives a host's name this address, on that host. */
    CHECK(dprintf(hosts, "%s node0\n", rank == 0 ? "127.0.1.1" : "192.0.2.1") > 0);
    CHECK(mount(path, "/etc/hosts", NULL, MS_BIND, NULL) == 0 && unlink(path) == 0);
    host_of_rank_0 = "node0";
    check_rendezvous(rank, 3);

    /* As if that were the address of a service that forwards to rank 0. */
    host_of_rank_0 = rank == 0 ? "198.51.100.1" : "192.0.2.1";
    check_rendezvous(rank, 2);
}

TEST(rank_0_listens_only_at_its_address_unless_the_others_cannot_come_by_it)
{
    nodes_run(2, at_several_kinds_of_address);
}

static void with_rank_0_on_both_nodes(int rank)
{
    char address[64];
    ferry_comm *comm = NULL;
    enter(rank, 2);
    add_cable(rank, 0, 1, "wire", "192.0.2");
    snprintf(address, sizeof(address), "%s:%d", host_of_rank_0, PORT);
    if (rank == 1) {
        /* This refusal shows that the real rank 0 listens. */
        CHECK_STATUS(ferry_comm_create_address(address, "wrong", 1, 2, NULL, &comm), FERRY_ERR_DENIED);
        setenv("FERRY_TIMEOUT_MS", "10s", 1);
        CHECK_FAILS(try_start(0, FROM_ADDRESS, &comm), FERRY_ERR_DENIED, "rank 0 is taken");
    }
    CHECK_OK(try_start(rank, FROM_ADDRESS, &comm));
    greet_all(comm);
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(a_second_rank_0_on_another_node_is_told_so)
{
    nodes_run(2, with_rank_0_on_both_nodes);
}

static void with_the_longest_host_name(int rank)
{
    char name[64];
    memset(name, 'n', sizeof(name));
    enter(rank, 2);
    CHECK(unshare(CLONE_NEWUTS) == 0 && sethostname(name, sizeof(name)) == 0);
    add_cable(rank, 0, 1, "wire", "192.0.2");
    ferry_comm *comm = job_join(rank);
    /* UCX 1.13 would abort. Later releases work. */
    const int status = ferry_transport_status(comm, "ucx");
    CHECK(status == FERRY_OK || status == FERRY_ERR_UNSUPPORTED || status == FERRY_ERR_ARGUMENT);
    greet_all(comm);
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(nodes_may_share_a_host_name_of_64_characters)
{
    if (TEST_IS_SANITIZED)
        test_skip("a sanitizer's library cannot be preloaded into the trial's child");
    nodes_run(2, with_the_longest_host_name);
}

/* ---- Ids that are never used ---- */

static long resident_kib(void)
{
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(file && fscanf(file, "%*d %ld", &pages) == 1);
    fclose(file);
    return pages * (sysconf(_SC_PAGESIZE) / 1024);
}

static ferry_id ids[1000];

static void use_two_ids(int rank)
{
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_comm_create_id(&ids[rank / 2 * 500], rank % 2, 2, NULL, &comm));
    CHECK_OK(ferry_barrier(comm));
    CHECK_OK(ferry_comm_destroy(comm));
}

TEST(unused_ids_share_one_listener_and_one_thread)
{
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_id_create_anywhere(NULL, &ids[0]));
    const int descriptors = test_count_descriptors();
    const long before_kib = resident_kib();
    for (size_t i = 1; i < COUNT_OF(ids); i++)
        CHECK_OK(ferry_id_create_anywhere(NULL, &ids[i]));
    /* The margin is for the sanitizers, which keep what has been freed. */
    CHECK(resident_kib() - before_kib < 32 * (long)COUNT_OF(ids));
    CHECK_EQUAL(test_count_descriptors(), descriptors);
    CHECK_EQUAL(test_await_threads("ferry", 1), 1);

    job_run_threads(4, use_two_ids);
    CHECK_OK(ferry_id_abort(&ids[1]));
    CHECK_FAILS(ferry_comm_create_id(&ids[1], 1, 2, NULL, &comm), FERRY_ERR_PEER_GONE, "was used or aborted");
    CHECK(ferry_comm_create_id(&ids[0], 1, 2, NULL, &comm) < FERRY_AGAIN);
    for (size_t i = 0; i < COUNT_OF(ids); i++)
        CHECK_OK(ferry_id_abort(&ids[i]));
    CHECK_EQUAL(test_await_threads("ferry", 0), 0);
    CHECK_EQUAL(listeners().count, 0);
}

static void with_the_makers_secret_and_without(int rank)
{
    ferry_comm *comm = NULL;
    setenv("FERRY_SECRET", "mellon", 1);
    const ferry_id id = share_id(rank, 0, ferry_id_create_anywhere);
    setenv("FERRY_SECRET", "friend", 1);
    CHECK_FAILS(ferry_comm_create_id(&id, rank, 2, NULL, &comm), FERRY_ERR_DENIED,
                "another secret; set the same FERRY_SECRET");
    setenv("FERRY_SECRET", "mellon", 1);
    CHECK_OK(ferry_comm_create_id(&id, rank, 2, NULL, &comm));
    job_finish(comm, rank);
}

TEST(the_shared_listener_demands_each_ids_key)
{
    job_run_processes(2, with_the_makers_secret_and_without);
}
