/* Several communicators in one process: what idle ones cost, and that the threads which they share keep them
 * apart. */
#include <pthread.h>
#include <stdatomic.h>

#include "test/conformance/ranks.h"

enum { BYTES = 4096, SHARED_THREADS = 2, UNTIL_IDLE_MS = 300 };

struct child {
    struct rank rank;
    ferry_channel *channel;
    struct buffer data;
    uint64_t puts;
};

static void put_both_ways(struct child *child)
{
    const struct rank *rank = &child->rank;
    const uint64_t seed = 2 * ++child->puts;
    fill(child->data.base, BYTES, seed + (uint64_t)rank->id);
    CHECK_OK(DO(child->channel, PUT_SIGNAL, child->data.ref, child->data.ref, BYTES, 0, BYTES));
    CHECK_OK(DO(child->channel, WAIT, .value = 1));
    CHECK_OK(DO(child->channel, FLUSH));
    CHECK(holds(child->data.base + BYTES, BYTES, seed + (uint64_t)rank->peer, 0));
    barrier(rank);
}

static struct child split(const struct rank *rank, const ferry_options *options)
{
    struct child child = {.rank = *rank};
    CHECK_OK(ferry_comm_split(rank->comm, 0, rank->id, options, &child.rank.comm));
    child.channel = open_to(&child.rank, rank->peer);
    child.data = share_data(&child.rank, 2 * (size_t)BYTES);
    put_both_ways(&child);
    return child;
}

STRESS;
TEST_RANKS(ten_idle_communicators_keep_two_threads_each_and_use_little_cpu_time, 2)
{
    enum { CHILDREN = 9 };
    struct child children[CHILDREN];
    const int comms = (CHILDREN + 1) * (suite.processes ? 1 : rank->size);
    const int most_each = 1 + suite.has_gpu + (suite.is_network ? 1 + suite.has_gpu : 0);
    for (int i = 0; i < CHILDREN; i++)
        children[i] = split(rank, NULL);
    const int most = comms * most_each + SHARED_THREADS;
    CHECK(test_await_threads("ferry-", most) <= most);
    /* Twice the target of 3%. A network's progress threads are not part of that. */
    if (!TEST_IS_SANITIZED && !suite.is_slow_machine && !suite.is_network)
        CHECK(test_idle_cpu_percent(6) < 6);
    barrier(rank);
    /* The first of these is not the one that polls. Set-up must also bring back the threads that ended. */
    for (int i = 0; i < CHILDREN; i++) {
        children[i].data = share_data(&children[i].rank, 2 * (size_t)BYTES);
        put_both_ways(&children[i]);
        CHECK_OK(ferry_comm_destroy(children[i].rank.comm));
    }
}

struct blocker {
    struct child child;
    atomic_bool has_begun, may_end;
    pthread_t opener;
};

static int block(void *context, ferry_channel *channel, const ferry_payload *payload, ferry_ticket ticket)
{
    struct blocker *blocker = context;
    (void)channel;
    (void)payload;
    (void)ticket;
    blocker->has_begun = true;
    while (!blocker->may_end)
        test_sleep_ms(10);
    return FERRY_OK;
}

static void *open_second_channel(void *argument)
{
    const struct rank *rank = argument;
    const ferry_channel_options options = {.tag = 1, .poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    return open_with(rank, rank->peer, options);
}

/* Rank 0 blocks the proxy thread that is polling for all. Rank 1's open then blocks its control thread too.
 */
static void start_blocking(const struct rank *rank, struct blocker *blocker)
{
    ferry_handler handler;
    blocker->child = split(rank, NULL);
    CHECK_OK(ferry_handler_add(blocker->child.rank.comm, block, blocker, &handler));
    test_sleep_ms(UNTIL_IDLE_MS);
    if (rank->id == 0)
        CHECK_OK(DO(blocker->child.channel, CALL, .handler = handler));
    while (rank->id == 0 && !blocker->has_begun)
        test_sleep_ms(1);
    barrier(rank);
    if (rank->id == 1)
        CHECK(pthread_create(&blocker->opener, NULL, open_second_channel, &blocker->child.rank) == 0);
}

TEST_RANKS(blocked_communicators_do_not_hold_up_an_idle_one, 2)
{
    enum { BLOCKED = SHARED_THREADS + 1 };
    struct blocker blockers[BLOCKED] = {{.has_begun = false}};
    struct child healthy = split(rank, NULL);
    for (int i = 0; i < BLOCKED; i++)
        start_blocking(rank, &blockers[i]);
    test_sleep_ms(UNTIL_IDLE_MS);
    CHECK(rank->id == 1 || test_await_threads("ferry-control", INT32_MAX) >= BLOCKED);
    put_both_ways(&healthy);
    open_second_channel(&healthy.rank);
    barrier(rank);
    for (int i = 0; i < BLOCKED; i++) {
        blockers[i].may_end = true;
        CHECK(rank->id == 0 || pthread_join(blockers[i].opener, NULL) == 0);
        put_both_ways(&blockers[i].child);
        CHECK_OK(ferry_comm_destroy(blockers[i].child.rank.comm));
    }
    CHECK_OK(ferry_comm_destroy(healthy.rank.comm));
}

TEST_RANKS(a_communicator_that_sleeps_long_does_not_poll_for_one_that_sleeps_briefly, 1)
{
    enum { SIGNALS = 8, LONG_SLEEP_MS = 100 };
    ferry_options options = suite_options();
    options.spin_us = 0;
    options.sleep_us = 500;
    const struct child brief = split(rank, &options);
    options.sleep_us = LONG_SLEEP_MS * 1000;
    struct child slow = split(rank, &options);
    uint64_t least_ms = UINT64_MAX;
    for (int i = 0; i < SIGNALS; i++) {
        /* The slow one has then worked last, and has only just gone to sleep. */
        CHECK_OK(DO(slow.channel, FLUSH));
        test_sleep_ms(5);
        const uint64_t began_ms = test_now_ms();
        CHECK_OK(DO(brief.channel, FLUSH));
        const uint64_t took_ms = test_now_ms() - began_ms;
        least_ms = took_ms < least_ms ? took_ms : least_ms;
    }
    CHECK(least_ms < LONG_SLEEP_MS / 2);
    CHECK_OK(ferry_comm_destroy(slow.rank.comm));
    CHECK_OK(ferry_comm_destroy(brief.rank.comm));
}
