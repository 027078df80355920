/* Tests a rank with several proxy threads. model.c also runs its random work on them. */
#include <stdatomic.h>

#include "test/conformance/ranks.h"

enum { THREADS = 3 };

static void run_with_proxy_threads(int size, void (*body)(struct rank *))
{
    ferry_options options = suite_options();
    options.proxy_threads = THREADS;
    run_ranks(size, &options, body);
}

static void open_on_each(const struct rank *rank, ferry_channel **channels)
{
    for (uint32_t i = 0; i < THREADS; i++)
        channels[i] = open_with(rank, rank->peer, (ferry_channel_options){.connection = i});
}

struct blocker {
    atomic_bool is_released;
    ferry_channel *other_threads_channel;
    int status;
};

static int block(void *context, ferry_channel *channel, const ferry_payload *payload, ferry_ticket ticket)
{
    struct blocker *blocker = context;
    (void)payload;
    (void)ticket;
    while (!atomic_load(&blocker->is_released))
        test_sleep_ms(1);
    blocker->status = ferry_handler_signal(blocker->other_threads_channel);
    return ferry_handler_signal(channel);
}

static void block_one_thread(struct rank *rank)
{
    ferry_channel *channels[THREADS];
    ferry_handler handler;
    ferry_counters counters;
    open_on_each(rank, channels);
    struct blocker blocker = {.other_threads_channel = channels[2]};
    const struct buffer data = share_data(rank, 2000);
    fill(data.base, 1000, 3);
    CHECK_OK(ferry_handler_add(rank->comm, block, &blocker, &handler));
    CHECK_OK(DO(channels[1], CALL, .handler = handler));
    CHECK_OK(DO(channels[2], PUT_SIGNAL, data.ref, data.ref, 1000, 0, 1000));
    CHECK_OK(DO(channels[2], WAIT, .value = 1));
    CHECK(holds(data.base + 1000, 1000, 3, 0));
    atomic_store(&blocker.is_released, true);
    CHECK_OK(DO(channels[1], WAIT, .value = 1));
    CHECK_OK(ferry_counters_query(rank->comm, &counters));
    CHECK_EQUAL(counters.triggers, 2);
    CHECK_STATUS(blocker.status, FERRY_ERR_ARGUMENT);
}

TEST(a_blocked_proxy_thread_blocks_no_other)
{
    run_with_proxy_threads(1, block_one_thread);
}

static void release_under_traffic(struct rank *rank)
{
    enum { PART = 100000 };
    ferry_channel *channels[THREADS];
    ferry_region *source = NULL;
    open_on_each(rank, channels);
    const struct buffer to = share_data(rank, (size_t)THREADS * PART);
    unsigned char *from = alloc_data(rank, PART);
    fill(from, PART, 4);
    CHECK_OK(ferry_region_register(rank->comm, from, PART, &source));
    for (uint64_t i = 0; i < 20 * (uint64_t)THREADS; i++)
        CHECK_OK(DO(channels[i % THREADS], PUT_SIGNAL, to.ref, ferry_region_ref(source), i % THREADS * PART,
                    0, PART));
    CHECK_OK(ferry_region_release(source));
    fill(from, PART, 0);
    for (size_t i = 0; i < THREADS; i++) {
        CHECK_OK(DO(channels[i], WAIT, .value = 20));
        CHECK(holds(to.base + i * PART, PART, 4, 0));
    }
}

TEST(a_release_waits_for_every_proxy_thread)
{
    run_with_proxy_threads(2, release_under_traffic);
}

static void abort_all_threads(struct rank *rank)
{
    ferry_channel *channels[THREADS];
    open_on_each(rank, channels);
    CHECK_OK(ferry_comm_abort(rank->comm));
    for (int i = 0; i < THREADS; i++)
        CHECK_STATUS(DO(channels[i], WAIT, .value = 1), FERRY_ERR_ABORTED);
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

TEST(an_abort_ends_the_waits_of_every_proxy_thread)
{
    run_with_proxy_threads(1, abort_all_threads);
}
