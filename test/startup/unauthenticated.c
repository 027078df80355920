/*
 * Clients without the key connect to the listeners of this case's own ranks. They get nothing, and delay
 * nobody.
 */
#include <poll.h>
#include <stdatomic.h>

#include "core/bootstrap/oob_private.h"
#include "core/comm/lifecycle.h"
#include "core/region/region.h"
#include "test/startup/added_peer.h"

/* A listener keeps 128 unauthenticated connections. */
enum { CLIENTS = 300, KEPT = 128 };

static uint64_t deadline(void)
{
    return ferry_deadline(JOB_TIMEOUT_MS * FERRY_MS);
}

static int connect_to(const struct ferry_address *address)
{
    int fd = -1;
    int status;
    while ((status = ferry_socket_connect(address, deadline(), &fd)) == FERRY_ERR_PEER_GONE)
        test_sleep_ms(1);
    CHECK_OK(status);
    return fd;
}

/* Returns once the listener has accepted the connection. */
static int connect_and_read_hello(const struct ferry_address *address)
{
    struct ferry_hello hello;
    const int fd = connect_to(address);
    CHECK_OK(ferry_socket_receive_all(fd, &hello, sizeof(hello), deadline()));
    return fd;
}

static struct ferry_address address_at(struct port port)
{
    struct ferry_address address;
    CHECK_OK(ferry_address_resolve(port.address, FERRY_FOREVER, &address));
    return address;
}

/* ---- At start-up ---- */

static struct port ports[2]; /* rank 0's, and a slow relay to it */

static void start_at(struct port port, int rank)
{
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_comm_create_address(port.address, "sesame", rank, 2, NULL, &comm));
    CHECK_OK(ferry_barrier(comm));
    CHECK_OK(ferry_comm_destroy(comm));
}

static bool forward(int from, int to)
{
    char bytes[4096];
    const ssize_t count = ferry_socket_receive(from, bytes, sizeof(bytes), NULL);
    return count == FERRY_AGAIN ||
           (count > 0 && ferry_socket_send_all(to, bytes, (size_t)count, deadline()) == FERRY_OK);
}

/* Relays one connection, and opens many others before it lets rank 0's hello through. */
static void run_slow_relay(void)
{
    const struct ferry_address address = address_at(ports[0]);
    const int far = connect_to(&address);
    const int near = accept4(ports[1].fd, NULL, NULL, SOCK_NONBLOCK);
    struct pollfd both[] = {{near, POLLIN, 0}, {far, POLLIN, 0}};
    CHECK(poll(both, 1, -1) == 1 && forward(near, far));
    for (int i = 0; i < CLIENTS; i++)
        connect_and_read_hello(&address);
    while (poll(both, 2, -1) > 0 && forward(near, far) && forward(far, near))
        continue;
    close(near);
}

static void start_through_slow_relay(int rank)
{
    if (rank < 2)
        start_at(ports[rank], rank);
    else
        run_slow_relay();
}

TEST(a_flood_does_not_evict_a_rank_in_the_middle_of_its_handshake)
{
    ports[0] = port_reserve(AF_INET);
    ports[1] = port_reserve(AF_INET);
    CHECK(listen(ports[1].fd, 1) == 0);
    job_run_processes(3, start_through_slow_relay);
}

/* ---- A flood of connections: a third are silent, a third trickle, and a third send junk. ---- */

struct flood {
    struct ferry_address address;
    pthread_t thread;
    atomic_int connections;
    atomic_bool stops;
};

static void *run_flood(void *argument)
{
    struct flood *flood = argument;
    const struct ferry_credentials start = {.hello = {{'F', 'E', 'R', 'Y'}, FERRY_PROTOCOL_VERSION, {{0}}}};
    char junk[512];
    int fds[CLIENTS];
    memset(junk, 0x5a, sizeof(junk));
    memset(fds, 0xff, sizeof(fds));
    for (int next = 0; !atomic_load(&flood->stops); next = (next + 1) % CLIENTS) {
        ferry_close(&fds[next]);
        if (ferry_socket_connect(&flood->address, deadline(), &fds[next]) == FERRY_OK)
            atomic_fetch_add(&flood->connections, 1);
        if (next % 3 == 2)
            ferry_socket_send(fds[next], junk, sizeof(junk), -1);
        for (int age = 0; age < 8 && next % 3 == 1; age++)
            ferry_socket_send(fds[(next + CLIENTS - 3 * age) % CLIENTS], (const char *)&start + age, 1, -1);
        ferry_sleep(50 * FERRY_US);
    }
    for (int i = 0; i < CLIENTS; i++)
        ferry_close(&fds[i]);
    return NULL;
}

static void flood_start(struct flood *flood, struct ferry_address address)
{
    *flood = (struct flood){.address = address};
    CHECK(pthread_create(&flood->thread, NULL, run_flood, flood) == 0);
    while (atomic_load(&flood->connections) < CLIENTS)
        test_sleep_ms(1);
}

static void flood_stop(struct flood *flood)
{
    atomic_store(&flood->stops, true);
    pthread_join(flood->thread, NULL);
}

static void start_during_a_flood(int rank)
{
    struct flood flood;
    if (rank == 1)
        flood_start(&flood, address_at(ports[0]));
    start_at(ports[0], rank);
    if (rank == 1)
        flood_stop(&flood);
}

TEST(a_rank_connects_during_a_flood)
{
    ports[0] = port_reserve(AF_INET);
    job_run_processes(2, start_during_a_flood);
}

/* ---- At a running communicator ---- */

static struct ferry_address listener_of(ferry_comm *comm, int which)
{
    address_of(comm);
    return which == 0 ? comm->peer_infos[comm->rank].local_address
                      : ferry_address_list_at(&comm->lifecycle->exported, 0);
}

static void add_peer_during_a_flood(int rank)
{
    struct flood floods[2];
    struct side side = side_create(comm_alone(), rank == 0);
    for (int i = 0; i < 2; i++)
        if (rank == 0)
            flood_start(&floods[i], listener_of(side.comm, i));
    side_exchange(&side, add_peer(side.comm, swap_addresses(side.comm, rank)), 7);
    job_sync();
    for (int i = 0; i < 2; i++)
        if (rank == 0)
            flood_stop(&floods[i]);
    side_destroy(&side);
}

TEST(an_added_peer_is_served_during_a_flood)
{
    job_run_processes(2, add_peer_during_a_flood);
}

/* Reads to the end, and returns whether a descriptor came. */
static bool gets_descriptor(int fd)
{
    char bytes[512];
    int passed = -1;
    for (ssize_t got = 1; passed < 0 && (got > 0 || got == FERRY_AGAIN);) {
        CHECK(poll(&(struct pollfd){fd, POLLIN, 0}, 1, JOB_TIMEOUT_MS) == 1);
        got = ferry_socket_receive(fd, bytes, sizeof(bytes), &passed);
    }
    const bool came = passed >= 0;
    ferry_close(&passed);
    ferry_close(&fd);
    return came;
}

TEST(a_listener_keeps_only_so_many_unauthenticated_connections)
{
    ferry_comm *comm = comm_alone();
    const struct ferry_address address = listener_of(comm, 0);
    struct pollfd clients[CLIENTS];
    for (int i = 0; i < CLIENTS; i++)
        clients[i] = (struct pollfd){connect_and_read_hello(&address), POLLIN, 0};
    CHECK_EQUAL(poll(clients, CLIENTS - KEPT, 0), CLIENTS - KEPT);
    CHECK_EQUAL(poll(clients + CLIENTS - KEPT, KEPT, 0), 0);
    job_finish(comm, 0);
}

static bool request_gets_descriptor(int fd, const struct side *side)
{
    const struct {
        struct ferry_header header;
        struct ferry_region_pair pair;
    } request = {{FERRY_MESSAGE_REQUEST, FERRY_REQUEST_ATTACH, 1, sizeof(request.pair)},
                 {ferry_region_ref(side->own).id, 1}};
    /* Several, to be longer than a handshake. The listener may have disconnected already. */
    for (int i = 0; i < 8; i++)
        ferry_socket_send_all(fd, &request, sizeof(request), deadline());
    return gets_descriptor(fd);
}

TEST(only_a_holder_of_the_key_gets_a_descriptor)
{
    struct side side = side_create(comm_alone(), false);
    const struct ferry_address address = listener_of(side.comm, 0);
    const struct ferry_token others = {{1, 2}};
    uint64_t epoch = 0;
    CHECK(!request_gets_descriptor(connect_to(&address), &side));

    int fd = connect_to(&address);
    CHECK_STATUS(ferry_handshake_connect(fd, &(struct ferry_identity){0, 1, others}, 0, deadline()),
                 FERRY_ERR_DENIED);
    CHECK(!request_gets_descriptor(fd, &side));

    /* It has the rank's address blob, but has not been added. */
    fd = connect_to(&address);
    CHECK_STATUS(ferry_handshake_connect_added_peer(fd, others,
                                                    &(struct ferry_added_peer_auth){side.comm->secret, 1, 0},
                                                    deadline(), &epoch),
                 FERRY_AGAIN);
    CHECK(!request_gets_descriptor(fd, &side));

    fd = connect_to(&address);
    CHECK_OK(ferry_handshake_connect(fd, &(struct ferry_identity){0, 1, side.comm->key}, 0, deadline()));
    CHECK_OK(ferry_handshake_confirm(fd));
    CHECK(request_gets_descriptor(fd, &side));
    side_destroy(&side);
}

TEST(a_recorded_handshake_does_not_work_again)
{
    struct side side = side_create(comm_alone(), false);
    const struct ferry_address address = listener_of(side.comm, 0);
    struct ferry_hello hello;
    struct ferry_credentials recorded;
    int tap[2];
    /* A client with the key answers the listener's hello, and is left waiting for the result. */
    const int first = connect_to(&address);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, tap) == 0);
    CHECK_OK(ferry_socket_receive_all(first, &hello, sizeof(hello), deadline()));
    CHECK_OK(ferry_socket_send_all(tap[1], &hello, sizeof(hello), deadline()));
    CHECK_STATUS(ferry_handshake_connect(tap[0], &(struct ferry_identity){0, 1, side.comm->key}, 0, 0),
                 FERRY_ERR_TIMEOUT);
    CHECK_OK(ferry_socket_receive_all(tap[1], &recorded, sizeof(recorded), deadline()));

    const int second = connect_to(&address);
    CHECK_OK(ferry_socket_send_all(second, &recorded, sizeof(recorded), deadline()));
    CHECK(!request_gets_descriptor(second, &side));
    CHECK_OK(ferry_socket_send_all(first, &recorded, sizeof(recorded), deadline()));
    CHECK_OK(ferry_handshake_confirm(first));
    CHECK(request_gets_descriptor(first, &side));
    side_destroy(&side);
}
