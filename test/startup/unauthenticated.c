/* Callers without the key, at the listeners of this case's own ranks: they get nothing, and delay nobody. */
#include <poll.h>
#include <stdatomic.h>

#include "core/bootstrap/oob_private.h"
#include "core/comm/lifecycle.h"
#include "core/region/region.h"
#include "test/startup/added_peer.h"

/* A listener keeps 128 of them. */
enum { CROWD = 300, KEPT = 128 };

static uint64_t patience(void)
{
    return ferry_deadline(JOB_TIMEOUT_MS * FERRY_MS);
}

static int call(const struct ferry_address *address)
{
    int fd = -1;
    int status;
    while ((status = ferry_socket_connect(address, patience(), &fd)) == FERRY_ERR_PEER_GONE)
        test_sleep_ms(1);
    CHECK_OK(status);
    return fd;
}

/* Returns once the listener has taken it. */
static int come_in(const struct ferry_address *address)
{
    struct ferry_hello hello;
    const int fd = call(address);
    CHECK_OK(ferry_socket_receive_all(fd, &hello, sizeof(hello), patience()));
    return fd;
}

static struct ferry_address address_at(struct port port)
{
    struct ferry_address address;
    CHECK_OK(ferry_address_resolve(port.address, FERRY_FOREVER, &address));
    return address;
}

/* ---- At start-up ---- */

static struct port ports[2]; /* rank 0's, and a slow way there */

static void start_at(struct port port, int rank)
{
    ferry_comm *comm = NULL;
    CHECK_OK(ferry_comm_create_address(port.address, "sesame", rank, 2, NULL, &comm));
    CHECK_OK(ferry_barrier(comm));
    CHECK_OK(ferry_comm_destroy(comm));
}

static bool pass_on(int from, int to)
{
    char bytes[4096];
    const ssize_t count = ferry_socket_receive(from, bytes, sizeof(bytes), NULL);
    return count == FERRY_AGAIN ||
           (count > 0 && ferry_socket_send_all(to, bytes, (size_t)count, patience()) == FERRY_OK);
}

/* It carries one connection only, and lets a crowd in before rank 0's greeting gets through. */
static void be_the_slow_way(void)
{
    const struct ferry_address address = address_at(ports[0]);
    const int far = call(&address);
    const int near = accept4(ports[1].fd, NULL, NULL, SOCK_NONBLOCK);
    struct pollfd both[] = {{near, POLLIN, 0}, {far, POLLIN, 0}};
    CHECK(poll(both, 1, -1) == 1 && pass_on(near, far));
    for (int i = 0; i < CROWD; i++)
        come_in(&address);
    while (poll(both, 2, -1) > 0 && pass_on(near, far) && pass_on(far, near))
        continue;
    close(near);
}

static void start_by_the_slow_way(int rank)
{
    if (rank < 2)
        start_at(ports[rank], rank);
    else
        be_the_slow_way();
}

TEST(a_crowd_does_not_push_out_a_rank_in_the_middle_of_its_handshake)
{
    ports[0] = port_reserve(AF_INET);
    ports[1] = port_reserve(AF_INET);
    CHECK(listen(ports[1].fd, 1) == 0);
    job_run_processes(3, start_by_the_slow_way);
}

/* ---- A crowd that keeps coming: a third are silent, a third trickle, and a third send junk. ---- */

struct crowd {
    struct ferry_address address;
    pthread_t thread;
    atomic_int arrivals;
    atomic_bool disperses;
};

static void *throng(void *argument)
{
    struct crowd *crowd = argument;
    const struct ferry_credentials start = {.hello = {{'F', 'E', 'R', 'Y'}, FERRY_PROTOCOL_VERSION, {{0}}}};
    char junk[512];
    int fds[CROWD];
    memset(junk, 0x5a, sizeof(junk));
    memset(fds, 0xff, sizeof(fds));
    for (int next = 0; !atomic_load(&crowd->disperses); next = (next + 1) % CROWD) {
        ferry_close(&fds[next]);
        if (ferry_socket_connect(&crowd->address, patience(), &fds[next]) == FERRY_OK)
            atomic_fetch_add(&crowd->arrivals, 1);
        if (next % 3 == 2)
            ferry_socket_send(fds[next], junk, sizeof(junk), -1);
        for (int age = 0; age < 8 && next % 3 == 1; age++)
            ferry_socket_send(fds[(next + CROWD - 3 * age) % CROWD], (const char *)&start + age, 1, -1);
        ferry_sleep(50 * FERRY_US);
    }
    for (int i = 0; i < CROWD; i++)
        ferry_close(&fds[i]);
    return NULL;
}

static void crowd_gather(struct crowd *crowd, struct ferry_address address)
{
    *crowd = (struct crowd){.address = address};
    CHECK(pthread_create(&crowd->thread, NULL, throng, crowd) == 0);
    while (atomic_load(&crowd->arrivals) < CROWD)
        test_sleep_ms(1);
}

static void crowd_disperse(struct crowd *crowd)
{
    atomic_store(&crowd->disperses, true);
    pthread_join(crowd->thread, NULL);
}

static void start_in_a_crowd(int rank)
{
    struct crowd crowd;
    if (rank == 1)
        crowd_gather(&crowd, address_at(ports[0]));
    start_at(ports[0], rank);
    if (rank == 1)
        crowd_disperse(&crowd);
}

TEST(a_rank_arrives_in_the_middle_of_a_crowd)
{
    ports[0] = port_reserve(AF_INET);
    job_run_processes(2, start_in_a_crowd);
}

/* ---- At a running communicator ---- */

static struct ferry_address listener_of(ferry_comm *comm, int which)
{
    address_of(comm);
    return which == 0 ? comm->peer_infos[comm->rank].local_address : comm->lifecycle->address;
}

static void meet_in_a_crowd(int rank)
{
    struct crowd crowds[2];
    struct side side = side_create(comm_alone(), rank == 0);
    for (int i = 0; i < 2; i++)
        if (rank == 0)
            crowd_gather(&crowds[i], listener_of(side.comm, i));
    side_exchange(&side, add_peer(side.comm, swap_addresses(side.comm, rank)), 7);
    job_sync();
    for (int i = 0; i < 2; i++)
        if (rank == 0)
            crowd_disperse(&crowds[i]);
    side_destroy(&side);
}

TEST(an_added_peer_is_served_in_the_middle_of_a_crowd)
{
    job_run_processes(2, meet_in_a_crowd);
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

TEST(a_listener_keeps_only_so_many_strangers)
{
    ferry_comm *comm = comm_alone();
    const struct ferry_address address = listener_of(comm, 0);
    struct pollfd crowd[CROWD];
    for (int i = 0; i < CROWD; i++)
        crowd[i] = (struct pollfd){come_in(&address), POLLIN, 0};
    CHECK_EQUAL(poll(crowd, CROWD - KEPT, 0), CROWD - KEPT);
    CHECK_EQUAL(poll(crowd + CROWD - KEPT, KEPT, 0), 0);
    job_finish(comm, 0);
}

static bool asks_with_success(int fd, const struct side *side)
{
    const struct {
        struct ferry_header header;
        struct ferry_region_pair pair;
    } request = {{FERRY_MESSAGE_REQUEST, FERRY_REQUEST_ATTACH, 1, sizeof(request.pair)},
                 {ferry_region_ref(side->own).id, 1}};
    /* Several, to be longer than a handshake. The listener may have hung up already. */
    for (int i = 0; i < 8; i++)
        ferry_socket_send_all(fd, &request, sizeof(request), patience());
    return gets_descriptor(fd);
}

TEST(only_a_holder_of_the_key_gets_a_descriptor)
{
    struct side side = side_create(comm_alone(), false);
    const struct ferry_address address = listener_of(side.comm, 0);
    const struct ferry_token others = {{1, 2}};
    uint64_t epoch = 0;
    CHECK(!asks_with_success(call(&address), &side));

    int fd = call(&address);
    CHECK_STATUS(ferry_handshake_connect(fd, &(struct ferry_identity){0, 1, others}, 0, patience()),
                 FERRY_ERR_DENIED);
    CHECK(!asks_with_success(fd, &side));

    /* It has the rank's address blob, but has not been added. */
    fd = call(&address);
    CHECK_STATUS(ferry_handshake_connect_added_peer(fd, others,
                                                    &(struct ferry_added_peer_auth){side.comm->secret, 1, 0},
                                                    patience(), &epoch),
                 FERRY_AGAIN);
    CHECK(!asks_with_success(fd, &side));

    fd = call(&address);
    CHECK_OK(ferry_handshake_connect(fd, &(struct ferry_identity){0, 1, side.comm->key}, 0, patience()));
    CHECK_OK(ferry_handshake_confirm(fd));
    CHECK(asks_with_success(fd, &side));
    side_destroy(&side);
}

TEST(a_recorded_handshake_does_not_work_again)
{
    struct side side = side_create(comm_alone(), false);
    const struct ferry_address address = listener_of(side.comm, 0);
    struct ferry_hello hello;
    struct ferry_credentials recorded;
    int tap[2];
    /* A true caller answers the listener's greeting, and is left waiting for the verdict. */
    const int first = call(&address);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, tap) == 0);
    CHECK_OK(ferry_socket_receive_all(first, &hello, sizeof(hello), patience()));
    CHECK_OK(ferry_socket_send_all(tap[1], &hello, sizeof(hello), patience()));
    CHECK_STATUS(ferry_handshake_connect(tap[0], &(struct ferry_identity){0, 1, side.comm->key}, 0, 0),
                 FERRY_ERR_TIMEOUT);
    CHECK_OK(ferry_socket_receive_all(tap[1], &recorded, sizeof(recorded), patience()));

    const int second = call(&address);
    CHECK_OK(ferry_socket_send_all(second, &recorded, sizeof(recorded), patience()));
    CHECK(!asks_with_success(second, &side));
    CHECK_OK(ferry_socket_send_all(first, &recorded, sizeof(recorded), patience()));
    CHECK_OK(ferry_handshake_confirm(first));
    CHECK(asks_with_success(first, &side));
    side_destroy(&side);
}
