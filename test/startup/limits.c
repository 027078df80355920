/* Limits on what an authenticated peer can make a rank store: message sizes, and queues of requests. */
#include <fcntl.h>

#include "base/agree.h"
#include "core/bootstrap/allgather.h"
#include "core/bootstrap/oob_private.h"
#include "core/state/comm.h"
#include "test/startup/added_peer.h"

enum kind { AT_ONCE, NEVER, WITH_DESCRIPTOR };

static atomic_long deferrals;

static struct ferry_oob *oob; /* rank 0, and the case is rank 1 */
static int fd = -1;

static uint64_t deadline(void)
{
    return ferry_deadline(JOB_TIMEOUT_MS * FERRY_MS);
}

static int serve(void *unused, const struct ferry_message *request, struct ferry_reply *reply)
{
    (void)unused;
    deferrals += request->header.code == NEVER;
    if (request->header.code == WITH_DESCRIPTOR)
        reply->fd = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);
    return request->header.code == NEVER ? FERRY_AGAIN : FERRY_OK;
}

static void begin(void)
{
    struct ferry_oob_config config = {.self = {0, 2, {{1, 2}}},
                                      .keepalive_ns = FERRY_FOREVER,
                                      .listeners.count = 1,
                                      .callbacks.serve = serve};
    struct ferry_address address = ferry_address_local(ferry_process_token());
    CHECK_OK(ferry_socket_listen(&address, &config.listeners.fds[0]));
    CHECK_OK(ferry_oob_create(&config, &oob));
    CHECK_OK(ferry_socket_connect(&address, deadline(), &fd));
    CHECK_OK(ferry_handshake_connect(fd, &(struct ferry_identity){1, 2, config.self.key}, 0, deadline()));
    CHECK_OK(ferry_handshake_confirm(fd));
}

static void end(void)
{
    ferry_close(&fd);
    ferry_oob_destroy(oob);
}

static int send_header(struct ferry_header header)
{
    return ferry_socket_send_all(fd, &header, sizeof(header), deadline());
}

static int next_reply(struct ferry_header *reply)
{
    char reason[FERRY_REASON_BYTES];
    const int status = ferry_socket_receive_all(fd, reply, sizeof(*reply), deadline());
    CHECK(status != FERRY_OK || reply->bytes <= sizeof(reason));
    return status == FERRY_OK ? ferry_socket_receive_all(fd, reason, reply->bytes, deadline()) : status;
}

/* Everything that was sent before has been read by then. Returns how many other replies came first. */
static int catch_up(void)
{
    struct ferry_header reply = {.tag = 0};
    int others = -1;
    CHECK_OK(send_header((struct ferry_header){FERRY_MESSAGE_REQUEST, AT_ONCE, UINT64_MAX, 0}));
    for (; reply.tag != UINT64_MAX; others++)
        CHECK_OK(next_reply(&reply));
    return others;
}

TEST(a_message_over_the_limit_of_its_type_closes_the_socket_at_its_header)
{
    static const struct ferry_header longest[] = {
        {FERRY_MESSAGE_USER, FERRY_OK, 0, 1 << 30},   {FERRY_MESSAGE_COLLECTIVE, FERRY_OK, 0, 1 << 30},
        {FERRY_MESSAGE_SPLIT, FERRY_OK, 0, 32 << 20}, {FERRY_MESSAGE_TEAM, FERRY_OK, 0, 128 << 10},
        {FERRY_MESSAGE_REPLY, FERRY_OK, 0, 64 << 10}, {FERRY_MESSAGE_REQUEST, AT_ONCE, 0, 16 << 10},
        {FERRY_MESSAGE_NOTICE, AT_ONCE, 0, 16 << 10}, {FERRY_MESSAGE_ABORT, 0, 0, 0},
        {FERRY_MESSAGE_SPLIT_CANCEL, 0, 0, 0},        {FERRY_MESSAGE_COLLECTIVE, FERRY_ERR_SYSTEM, 0, 400},
    };
    static const char zeros[128 << 10];
    CHECK_EQUAL(COUNT_OF(longest), FERRY_MESSAGE_TYPES + 1);
    for (size_t i = 0; i < COUNT_OF(longest); i++) {
        struct ferry_header header = longest[i];
        begin();
        if (header.bytes <= sizeof(zeros)) {
            CHECK_OK(send_header(header));
            CHECK_OK(ferry_socket_send_all(fd, zeros, header.bytes, deadline()));
            catch_up();
        }
        header.bytes++;
        capture_begin(STDERR_FILENO);
        CHECK_OK(send_header(header));
        CHECK_STATUS(next_reply(&header), FERRY_ERR_PEER_GONE);
        CHECK(strstr(capture_end(), "over the limit"));
        end();
    }
}

TEST(the_oldest_unanswered_requests_make_room)
{
    struct ferry_header reply;
    begin();
    for (uint64_t tag = 0; tag < FERRY_MAX_UNANSWERED + 100; tag++)
        CHECK_OK(send_header((struct ferry_header){FERRY_MESSAGE_REQUEST, NEVER, tag, 0}));
    for (uint64_t tag = 0; tag < 100; tag++) {
        CHECK_OK(next_reply(&reply));
        CHECK(reply.tag == tag && reply.code == FERRY_ERR_LIMIT);
    }
    CHECK_EQUAL(catch_up(), 1); /* that made room for this one */
    end();
}

TEST(a_new_request_does_not_have_the_unanswered_ones_served_again)
{
    enum { UNANSWERED = 1000, NEW = 2000 };
    begin();
    for (uint64_t tag = 0; tag < UNANSWERED; tag++)
        CHECK_OK(send_header((struct ferry_header){FERRY_MESSAGE_REQUEST, NEVER, tag, 0}));
    catch_up();
    const uint64_t began = test_now_ms();
    deferrals = 0;
    for (int i = 0; i < NEW; i++)
        CHECK_EQUAL(catch_up(), 0);
    const long passes = deferrals / UNANSWERED;
    CHECK(passes <= (long)(test_now_ms() - began) + 3); /* one in a millisecond */
    end();
}

TEST(a_peer_that_reads_no_replies_is_disconnected)
{
    int status = FERRY_OK;
    CHECK(ferry_descriptors_make_room(2 * FERRY_MAX_BACKLOG / FERRY_DESCRIPTOR_WEIGHT));
    begin();
    capture_begin(STDERR_FILENO);
    for (int asked = 0; status == FERRY_OK && asked < 100000; asked++)
        status = send_header((struct ferry_header){FERRY_MESSAGE_REQUEST, WITH_DESCRIPTOR, 0, 0});
    end();
    CHECK_EQUAL(occurrences(capture_end(), "unread"), 1);
    CHECK_EQUAL(status, FERRY_ERR_PEER_GONE);
}

TEST(a_reply_that_is_late_or_was_not_asked_for_is_not_kept)
{
    struct ferry_header asked;
    begin();
    catch_up();
    CHECK_STATUS(ferry_oob_request(oob, 1, &(struct ferry_request){.kind = NEVER}, ferry_deadline(FERRY_MS)),
                 FERRY_ERR_TIMEOUT);
    CHECK_OK(next_reply(&asked));
    for (uint64_t tag = asked.tag; tag < asked.tag + 2; tag++)
        CHECK_OK(send_header((struct ferry_header){FERRY_MESSAGE_REPLY, FERRY_OK, tag, 0}));
    catch_up();
    pthread_mutex_lock(&oob->lock);
    CHECK_EQUAL(oob->peers[1].inbox.keys, 0);
    pthread_mutex_unlock(&oob->lock);
    end();
}

TEST(a_contribution_that_comes_after_its_allgather_is_not_kept)
{
    struct ferry_header result;
    begin();
    catch_up();
    CHECK_STATUS(ferry_oob_allgather(oob, FERRY_OK, NULL, NULL, 0), FERRY_ERR_TIMEOUT);
    CHECK_OK(next_reply(&result));
    CHECK_OK(send_header((struct ferry_header){FERRY_MESSAGE_COLLECTIVE, FERRY_OK, result.tag, 0}));
    catch_up();
    pthread_mutex_lock(&oob->lock);
    CHECK_EQUAL(oob->peers[1].inbox.keys, 0);
    pthread_mutex_unlock(&oob->lock);
    end();
}

/* Only the accounting is exercised, so the case needs no 4 GiB of memory. */
TEST(four_gib_may_be_unread_and_a_sender_that_goes_beyond_is_refused)
{
    struct ferry_oob_peer peer = {.arrived = {4, (uint64_t)4 << 30}};
    for (int i = 0; i < 4; i++)
        CHECK_OK(ferry_inbox_reserve(&peer, 1, 1 << 30));
    CHECK_FAILS(ferry_inbox_reserve(&peer, 1, 1), FERRY_ERR_LIMIT, "4 GiB");
    ferry_inbox_cancel(&peer, 1 << 30);
    CHECK_OK(ferry_inbox_reserve(&peer, 1, 1));
    const struct ferry_header one_byte = {FERRY_MESSAGE_USER, FERRY_OK, 0, 1};
    CHECK_FAILS(ferry_inbox_add(&peer, ferry_message_create(one_byte, "x")), FERRY_ERR_DENIED,
                "over the limit");
}

static pthread_mutex_t driver = PTHREAD_MUTEX_INITIALIZER;

static int wait_for_the_driver(ferry_comm *comm, int peer, const void *request,
                               struct ferry_service_reply *reply)
{
    (void)comm, (void)peer, (void)request, (void)reply;
    pthread_mutex_lock(&driver);
    pthread_mutex_unlock(&driver);
    return FERRY_OK;
}

TEST(a_blocked_service_thread_accepts_only_so_many_requests)
{
    ferry_comm *comm = comm_alone();
    const struct ferry_message notice = {.header.type = FERRY_MESSAGE_NOTICE};
    pthread_mutex_lock(&driver);
    for (int i = 0; i < FERRY_MAX_UNANSWERED; i++)
        CHECK_EQUAL(ferry_service_take(comm, wait_for_the_driver, &notice), FERRY_ANSWERED_LATER);
    CHECK_FAILS(ferry_service_take(comm, wait_for_the_driver, &notice), FERRY_ERR_LIMIT, "at most 1024");
    pthread_mutex_unlock(&driver);
    ferry_service_await(comm, 0, NULL);
    CHECK_EQUAL(ferry_service_take(comm, wait_for_the_driver, &notice), FERRY_ANSWERED_LATER);
    CHECK_OK(ferry_comm_destroy(comm));
}

/* Rank 1 fails with the status in `context`, and fills its reason with no zero at the end. */
static int gather_with_failed_rank(void *context, const void *mine, void *all, size_t bytes)
{
    memcpy(all, mine, bytes);
    memset((char *)all + bytes, 'x', bytes);
    memcpy((char *)all + bytes, context, sizeof(int32_t));
    return FERRY_OK;
}

TEST(a_failure_gathered_as_data_names_its_rank_and_needs_no_terminator)
{
    static const int32_t cases[][2] = {
        {FERRY_ERR_CUDA, FERRY_ERR_REMOTE}, {FERRY_ERR_TIMEOUT, FERRY_ERR_TIMEOUT}, {1, FERRY_ERR_REMOTE}};
    const struct ferry_error own = {FERRY_OK, ""};
    struct ferry_error all[2];
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int32_t theirs = cases[i][0], mine = 0;
        CHECK_FAILS(ferry_agree(gather_with_failed_rank, &theirs, 2, &own, &mine, all, sizeof(mine)),
                    cases[i][1], "rank 1 failed: xxx");
    }
}
