/*
 * The port that tcp opens for a peer. In a job it is open for an instant, so these cases drive two contexts
 * by hand, and let strangers call between the offer and the peer's connect.
 */
#include <poll.h>

#include "base/clock.h"
#include "base/handshake.h"
#include "test/startup/job.h"
#include "transport/net/am/internal.h"
#include "transport/net/route.h"

struct side {
    struct ferry_token key;
    void *state;
    struct ferry_link *link;
    void *passive_ep;
    struct ferry_blob reply; /* to the other side's link */
};

static uint64_t deadline(void)
{
    return ferry_deadline(JOB_TIMEOUT_MS * FERRY_MS);
}

static int find_route(void *side, int peer, struct ferry_route *route)
{
    (void)peer;
    *route = (struct ferry_route){ferry_socket_own_address(-1), ((struct side *)side)->key};
    return FERRY_OK;
}

static struct side *start_side(uint64_t key)
{
    static ferry_options options;
    static const struct ferry_backoff_config backoff = {.sleep_ns = FERRY_MS, .numa_node = FERRY_NONE};
    struct side *side = calloc(1, sizeof(*side));
    CHECK(side);
    CHECK_OK(ferry_options_init(&options));
    side->key = (struct ferry_token){{key, key}};
    const struct ferry_transport_host host = {.gpu = FERRY_NONE,
                                              .backoff_config = &backoff,
                                              .timeout_ns = FERRY_FOREVER,
                                              .options = &options,
                                              .find_route = find_route,
                                              .context = side};
    CHECK_OK(ferry_tcp_transport.start(&host, &side->state));
    return side;
}

static void end_side(struct side *side)
{
    ferry_am_stop(side->state);
    if (side->link)
        ferry_am_network.disconnect(side->link);
    if (side->passive_ep)
        ferry_am_network.dismiss(side->state, side->passive_ep, true);
    ferry_am_network.destroy(side->state);
    free(side);
}

/* Returns the port that the target offers. */
static struct ferry_address ask(struct side *poster, struct side *target)
{
    static struct ferry_blob request;
    const struct ferry_locality locality = {.rank = 1};
    struct ferry_am_conn_info info;
    struct ferry_address port;
    CHECK_OK(ferry_am_connect(poster->state, &locality, &locality, &poster->link));
    ferry_blob_set(&request, &poster->link->conn_info);
    CHECK_OK(ferry_am_network.accept(target->state, 1, &request, &target->reply, &target->passive_ep));
    memcpy(&info, target->reply.data, sizeof(info));
    CHECK(info.bytes[FERRY_AM_OFFER] >= sizeof(port));
    memcpy(&port, target->reply.data + target->reply.bytes - info.bytes[FERRY_AM_OFFER], sizeof(port));
    return port;
}

static int establish(const struct side *poster, const struct side *target)
{
    return ferry_am_network.establish(poster->link, &target->reply,
                                      &(struct ferry_wait_limit){.deadline = deadline()});
}

static int call(const struct ferry_address *port)
{
    int fd = -1;
    CHECK_OK(ferry_socket_connect(port, deadline(), &fd));
    return fd;
}

/* The stranger gets no more than that many bytes. */
static void check_hangs_up(int fd, size_t most)
{
    char bytes[256];
    size_t total = 0;
    for (ssize_t moved = 0; moved != FERRY_ERR_PEER_GONE; total += (size_t)MAX(moved, 0)) {
        CHECK_OK(ferry_socket_await(fd, POLLIN, deadline()));
        moved = ferry_socket_receive(fd, bytes, sizeof(bytes), NULL);
    }
    CHECK(total <= most);
    ferry_close(&fd);
}

static void check_is_closed(const struct ferry_address *port)
{
    int fd = -1;
    CHECK_STATUS(ferry_socket_connect(port, deadline(), &fd), FERRY_ERR_PEER_GONE);
}

TEST(strangers_get_nothing_and_keep_no_peer_out)
{
    enum { SILENT = 100 };
    static const char junk[200] = "GET / HTTP/1.1\r\n";
    struct side *poster = start_side(1);
    struct side *target = start_side(1);
    const int descriptors = test_count_descriptors();
    const struct ferry_address port = ask(poster, target);
    int silent[SILENT];
    const int talker = call(&port);
    CHECK_EQUAL(ferry_socket_send(talker, junk, sizeof(junk), -1), sizeof(junk));
    check_hangs_up(talker, sizeof(struct ferry_hello));

    /* Even the job's key does not fit without the offer's nonce. */
    struct ferry_handshake_client guesser = {.key = poster->key};
    const int fd = call(&port);
    int status = FERRY_AGAIN;
    CHECK_OK(ferry_handshake_begin(&guesser, fd));
    while (status == FERRY_AGAIN && ferry_socket_await(fd, POLLIN, deadline()) == FERRY_OK)
        status = ferry_handshake_advance(&guesser, fd);
    CHECK_STATUS(status, FERRY_ERR_DENIED);
    check_hangs_up(fd, 0);

    for (int i = 0; i < SILENT; i++)
        silent[i] = call(&port);
    CHECK_OK(establish(poster, target));
    for (int i = 0; i < SILENT; i++)
        check_hangs_up(silent[i], sizeof(struct ferry_hello));
    check_is_closed(&port);
    CHECK_EQUAL(test_count_descriptors(), descriptors + 2);
    end_side(poster);
    end_side(target);
}

TEST(an_offer_is_of_no_use_without_the_key)
{
    struct side *poster = start_side(1);
    struct side *target = start_side(2);
    const struct ferry_address port = ask(poster, target);
    CHECK_FAILS(establish(poster, target), FERRY_ERR_DENIED, ferry_address_show(&port).text);
    end_side(poster);
    end_side(target);
    check_is_closed(&port);
}

TEST(a_port_that_refuses_is_named_and_not_taken_for_an_exit)
{
    struct side *poster = start_side(1);
    struct side *target = start_side(1);
    const struct ferry_address port = ask(poster, target);
    ferry_am_stop(target->state);
    CHECK_FAILS(establish(poster, target), FERRY_ERR_SYSTEM, ferry_address_show(&port).text);
    end_side(poster);
    end_side(target);
}

static void *establish_backwards(void *sides)
{
    struct side **pair = sides;
    CHECK_OK(establish(pair[1], pair[0]));
    return NULL;
}

/* The ids are random, so either side is the one that connects in some of the rounds. */
TEST(two_offers_at_once_make_one_socket)
{
    for (int round = 0; round < 16; round++) {
        struct side *pair[] = {start_side(1), start_side(1)};
        const int descriptors = test_count_descriptors();
        const struct ferry_address ports[] = {ask(pair[0], pair[1]), ask(pair[1], pair[0])};
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, establish_backwards, pair) == 0);
        CHECK_OK(establish(pair[0], pair[1]));
        CHECK(pthread_join(thread, NULL) == 0);
        CHECK_EQUAL(test_count_descriptors(), descriptors + 2);
        for (int i = 0; i < 2; i++) {
            check_is_closed(&ports[i]);
            end_side(pair[i]);
        }
    }
}

/* As after an open that has timed out. Here too the ids differ from round to round. */
TEST(an_offer_that_was_never_taken_does_not_hold_up_the_other_direction)
{
    for (int round = 0; round < 16; round++) {
        struct side *pair[] = {start_side(1), start_side(1)};
        const struct ferry_address ports[] = {ask(pair[0], pair[1]), ask(pair[1], pair[0])};
        CHECK_OK(establish(pair[1], pair[0]));
        for (int i = 0; i < 2; i++)
            check_is_closed(&ports[i]);
        CHECK_OK(establish(pair[0], pair[1]));
        end_side(pair[0]);
        end_side(pair[1]);
    }
}
