/* What a job across nodes opens and loads on default settings, and what it takes to get more than that. */
#include <arpa/inet.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/handshake.h"
#include "base/socket.h"
#include "base/text.h"
#include "test/network/fixture.h"
#include "test/network/installed.h"

enum { MOST_DESCRIPTORS = 1024, MOST_PORTS = 16 };

/* This process's TCP listeners and UDP sockets. */
static int list_ports(struct ferry_address ports[MOST_PORTS])
{
    int count = 0;
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++) {
        struct ferry_address own = {.length = sizeof(own.room)};
        int listens = 0;
        int type = 0;
        if (getsockname(fd, &own.any, &own.length) != 0 ||
            (own.any.sa_family != AF_INET && own.any.sa_family != AF_INET6))
            continue;
        CHECK(getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof(int)}) == 0);
        CHECK(getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof(int)}) == 0);
        CHECK(count < MOST_PORTS);
        if (listens || type != SOCK_STREAM)
            ports[count++] = own;
    }
    return count;
}

static void check_demands_key(const struct ferry_address *port)
{
    struct ferry_handshake_client stranger = {.key = {{1, 2}}, .creds = {.from = 1, .size = 2}};
    const uint64_t deadline = ferry_deadline(JOB_TIMEOUT_MS * FERRY_MS);
    int fd = -1;
    int status = FERRY_AGAIN;
    CHECK_OK(ferry_socket_connect(port, deadline, &fd));
    CHECK_OK(ferry_handshake_begin(&stranger, fd));
    while (status == FERRY_AGAIN && !ferry_expired(deadline))
        status = ferry_handshake_advance(&stranger, fd);
    CHECK_STATUS(status, FERRY_ERR_DENIED);
    CHECK_EQUAL(stranger.hello.version, FERRY_PROTOCOL_VERSION);
    ferry_close(&fd);
}

static bool is_loaded(const char *library)
{
    return dlopen(library, RTLD_LAZY | RTLD_NOLOAD) != NULL;
}

/* Each node has a second interface, on a network that the other node is not on. */
static void list_what_is_open(int rank)
{
    struct ferry_address ports[MOST_PORTS];
    nodes_enter(rank);
    if (rank < 2)
        CHECK(system(rank == 0 ? "ip link add spare0 type veth peer name spare1 && ip link set spare0 up &&"
                                 "ip link set spare1 up && ip address add 203.0.113.1/24 dev spare0"
                               : "ip link add spare0 type veth peer name spare1 && ip link set spare0 up &&"
                                 "ip link set spare1 up && ip address add 198.51.100.1/24 dev spare0") == 0);
    job_sync();
    const struct rank_state self = join(rank);
    for (int peer = 0; peer < job_size; peer++) {
        ferry_channel *channel = peer != rank ? open_to(&self, peer) : NULL;
        if (!channel)
            continue;
        CHECK(strcmp(ferry_channel_transport(channel), rank == 1 || peer == 1 ? "tcp" : "shm") == 0);
        exchange(&self, channel, peer);
    }
    job_sync();
    const int count = list_ports(ports);
    CHECK(count <= 1); /* for control sockets; tcp has closed its own */
    for (int i = 0; i < count; i++) {
        const struct ferry_address_text shown = ferry_address_show(&ports[i]);
        printf("# rank %d listens at %s\n", rank, shown.text);
        CHECK(ferry_text_starts_with(shown.text, rank == 1 ? "192.0.2.2:" : "192.0.2.1:"));
        check_demands_key(&ports[i]);
    }
    CHECK(!is_loaded("libucp.so.0") && !is_loaded("libfabric.so.1"));
    leave(&self);
}

TEST(a_default_job_listens_only_on_the_interface_that_it_uses_and_demands_the_key)
{
    nodes_run(3, list_what_is_open);
}

/* ---- A node whose sysfs shows an RDMA device, which no library can open ---- */

static const char *port_state;

static void pretend_to_have_rdma(int rank)
{
    nodes_enter(rank);
    setenv("STATE", port_state, 1);
    CHECK(
        system(
            "mount -t tmpfs none /mnt && cp -a /sys/class/net /mnt &&"
            "mkdir -p /mnt/infiniband/mlx5_7/ports/1 && echo $STATE >/mnt/infiniband/mlx5_7/ports/1/state &&"
            "mount --move /mnt /sys/class") == 0);
}

static void fall_back(int rank)
{
    struct ferry_address ports[MOST_PORTS];
    pretend_to_have_rdma(rank);
    setenv("FERRY_LOG", "warn", 1);
    const struct rank_state self = join(rank);
    capture_begin(STDERR_FILENO);
    ferry_channel *channel = open_to(&self, 1 - rank);
    ferry_channel *second = NULL;
    CHECK_OK(ferry_channel_open(self.comm, 1 - rank, (&(ferry_channel_options){.tag = 1, .connection = 1}),
                                &second));
    const char *log = capture_end();
    CHECK(strcmp(ferry_channel_transport(channel), "tcp") == 0);
    CHECK_EQUAL(occurrences(log, "by tcp, which is slow, although this node has mlx5_7"),
                strstr(port_state, "ACTIVE") != NULL);
    exchange(&self, channel, 1 - rank);
    job_sync();
    CHECK(list_ports(ports) <= 1);
    leave(&self);
}

TEST(a_node_with_working_rdma_that_falls_back_to_tcp_says_so_once)
{
    port_state = "4: ACTIVE";
    nodes_run(2, fall_back);
}

TEST(a_node_whose_rdma_port_is_down_takes_tcp_without_a_warning)
{
    port_state = "1: DOWN";
    nodes_run(2, fall_back);
}

TEST(the_libraries_own_variables_do_not_make_their_sockets_the_default)
{
    port_state = "4: ACTIVE";
    setenv("UCX_TLS", "rc,tcp", 1);
    setenv("FI_PROVIDER", "tcp", 1);
    nodes_run(2, fall_back);
}

#ifdef FERRY_HAS_UCX
static void name_ucx(int rank)
{
    struct ferry_address ports[MOST_PORTS];
    pretend_to_have_rdma(rank);
    ferry_comm *comm = job_join(rank);
    const int before = list_ports(ports);
    if (getenv("UCX_TLS"))
        CHECK_OK(ferry_transport_status(comm, "ucx"));
    else
        CHECK_FAILS(ferry_transport_status(comm, "ucx"), FERRY_ERR_UNSUPPORTED, "UCX_TLS");
    CHECK_EQUAL(list_ports(ports) > before, getenv("UCX_TLS") != NULL);
    job_finish(comm, rank);
}

TEST(beside_rdma_ucx_opens_its_tcp_port_only_if_ucx_tls_lists_it)
{
    need_ucx();
    port_state = "4: ACTIVE";
    nodes_run(2, name_ucx);
    setenv("UCX_TLS", "tcp", 1);
    nodes_run(2, name_ucx);
}
#endif
