/* Tests a provider call that never returns, so that the progress thread answers no request. */
#include <errno.h>
#include <stdatomic.h>

#include "test/libfabric/fixture.h"

enum { BYTES = 4096, DEADLINE_MS = 500, MARGIN_MS = 2000, HELPER_MS = 5000 };

static _Atomic(const char *) hanging_call;
static atomic_bool hangs;

static int hang(const char *call)
{
    for (const char *wanted; (wanted = hanging_call) && strcmp(call, wanted) == 0; test_sleep_ms(1))
        hangs = true;
    return 0;
}

/* A rank with a channel to itself, so that it has one progress thread and no peer to blame. */
static ferry_comm *comm;
static ferry_channel *channel;
static ferry_region *region;
static char memory[2][BYTES];

static int open_on(uint32_t connection, ferry_channel **opened)
{
    const ferry_channel_options options = {.transport = "libfabric", .connection = connection};
    return ferry_channel_open(comm, 0, &options, opened);
}

static void begin(void)
{
    fabric_mock_set_fault_hook(hang);
    comm = alone_with("efa-like");
    CHECK_OK(open_on(0, &channel));
    CHECK_OK(ferry_region_register(comm, memory[0], BYTES, &region));
}

static void begin_with_a_short_deadline(void)
{
    set("FERRY_TIMEOUT_MS", "500");
    begin();
}

#define CHECK_ENDS(call, status, most_ms)                        \
    do {                                                         \
        const uint64_t began_ms = test_now_ms();                 \
        CHECK_STATUS(call, status);                              \
        CHECK(test_now_ms() - began_ms < (most_ms) + MARGIN_MS); \
    } while (0)

static void signal_once(const ferry_channel *on)
{
    const ferry_port port = ferry_channel_port(on);
    CHECK_OK(ferry_signal(&port));
    CHECK_OK(ferry_wait(&port, 1));
}

TEST(calls_that_need_a_hung_progress_thread_end_at_the_deadline_and_can_be_made_again)
{
    ferry_region *second = NULL;
    ferry_channel *other = NULL;
    ferry_region_info own;
    begin_with_a_short_deadline();
    hanging_call = "fi_mr_regattr";
    CHECK_ENDS(ferry_region_register(comm, memory[1], BYTES, &second), FERRY_ERR_TIMEOUT, DEADLINE_MS);
    CHECK_HAS(ferry_last_error(), "ferry-libfabric");
    CHECK_ENDS(open_on(1, &other), FERRY_ERR_TIMEOUT, DEADLINE_MS);
    CHECK_ENDS(ferry_region_release(region), FERRY_ERR_TIMEOUT, DEADLINE_MS);
    hanging_call = NULL;

    CHECK_OK(ferry_region_release(region));
    CHECK_OK(ferry_region_register(comm, memory[1], BYTES, &second));
    CHECK_OK(open_on(1, &other));
    CHECK_OK(ferry_region_query(second, other, &own, NULL));
    CHECK(own.way != FERRY_WAY_STAGED);
    signal_once(other);
    finish(comm);
}

static void *abort_once_it_hangs(void *unused)
{
    while (!hangs)
        test_sleep_ms(1);
    CHECK_OK(ferry_comm_abort(comm));
    return unused;
}

STRESS;
TEST(an_abort_ends_the_wait_for_a_hung_progress_thread_and_the_destroy_returns)
{
    ferry_region *second = NULL;
    pthread_t aborter;
    begin();
    hanging_call = "fi_mr_regattr";
    CHECK(pthread_create(&aborter, NULL, abort_once_it_hangs, NULL) == 0);
    CHECK_ENDS(ferry_region_register(comm, memory[1], BYTES, &second), FERRY_ERR_ABORTED, 0);
    CHECK(pthread_join(aborter, NULL) == 0);
    CHECK_ENDS(ferry_comm_destroy(comm), FERRY_ERR_TIMEOUT, HELPER_MS);

    /* The sanitizers watch what the threads touch when they go on. */
    hanging_call = NULL;
    test_sleep_ms(300);
}

static int fail_a_write_and_hang(const char *call)
{
    if (strcmp(call, "fi_writemsg") != 0)
        return hang(call);
    hanging_call = "message"; /* the next is the failed link's FIN */
    return -EIO;
}

TEST(a_close_does_not_succeed_before_a_hung_progress_thread_has_shut_out_a_failed_link)
{
    ferry_ticket ticket = {0};
    begin_with_a_short_deadline();
    const ferry_port port = ferry_channel_port(channel);
    const ferry_ref ref = ferry_region_ref(region);
    fabric_mock_set_fault_hook(fail_a_write_and_hang);
    CHECK_OK(ferry_put(&port, ref, BYTES / 2, ref, 0, BYTES / 2));
    CHECK_OK(ferry_flush_begin(&port, &ticket));
    CHECK_STATUS(ferry_ticket_wait_within(&port, ticket, FERRY_FOREVER), FERRY_ERR_SYSTEM);
    CHECK_ENDS(ferry_channel_close(channel), FERRY_ERR_TIMEOUT, DEADLINE_MS);
    hanging_call = NULL;
    CHECK_OK(ferry_channel_close(channel));
    finish(comm);
}
