/* Tests behaviour that only a rank with a GPU has: mixed host and kernel sides, and set-up during kernels. */
#include "test/conformance/ranks.h"

TEST_RANKS(the_host_can_post_what_a_kernel_waits_for_and_the_reverse, 2)
{
    const enum ferry_side poster = rank->id == 0 ? FERRY_SIDE_HOST : FERRY_SIDE_KERNEL;
    const enum ferry_side waiter = rank->id == 0 ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
    ferry_channel *channel =
        open_with(rank, rank->peer, (ferry_channel_options){.poster = poster, .waiter = waiter});
    const ferry_port port = ferry_channel_port(channel);
    const int on_host = rank->id == 0 ? FERRY_OK : FERRY_ERR_PORT;
    const int in_kernel = rank->id == 0 ? FERRY_ERR_PORT : FERRY_OK;
    CHECK_STATUS(ferry_signal(&port), on_host);
    CHECK_STATUS(DO(channel, SIGNAL), in_kernel);
    CHECK_STATUS(ferry_wait(&port, 1), in_kernel);
    CHECK_STATUS(DO(channel, WAIT, .value = 1), on_host);
}

/* The kernel posts copies faster than the GPU does them, so the stream is never empty. */
TEST_RANKS(set_up_completes_during_continuous_copies, 1)
{
    enum { HALF = 32 << 20 };
    const struct buffer data = share_data(rank, 2 * (size_t)HALF);
    const struct workload_plan plan = {1, 1, 1, 40000,
                                       .step = {.op = PUT_SIGNAL, data.ref, data.ref, HALF, 0, HALF}};
    const ferry_channel_options on_host = {.waiter = FERRY_SIDE_HOST};
    ferry_channel *watched = open_with(rank, 0, on_host);
    const ferry_port port = ferry_channel_port(watched);
    uint64_t arrived = 0;
    struct workload workload = workload_start(rank, 0, &watched, 1, plan);
    CHECK_OK(ferry_wait(&port, 10));
    open_to(rank, 0);
    CHECK_OK(ferry_read(&port, &arrived));
    CHECK(arrived < plan.times);
    CHECK_EQUAL(workload_finish(&workload, FERRY_OK), plan.times);
    CHECK_OK(ferry_wait_until(&port, plan.times));
}

TEST_RANKS(the_ends_of_a_memory_channel_must_agree_on_the_side, 2)
{
    const ferry_memory_channel_options options = {.side =
                                                      rank->id == 0 ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST};
    ferry_channel *channel = NULL;
    CHECK_OK(rank->id == 0 ? ferry_memory_channel_open(rank->comm, 1, NULL, &options, &channel) : FERRY_OK);
    barrier(rank);
    if (rank->id == 1)
        CHECK_FAILS(ferry_memory_channel_open(rank->comm, 0, NULL, &options, &channel), FERRY_ERR_ARGUMENT,
                    "disagree on the side");
}

TEST_RANKS(a_list_in_gpu_memory_is_refused, 1)
{
    const struct buffer data = share_data(rank, 4096);
    ferry_channel *channel = open_to(rank, 0);
    CHECK_OK(DO(channel, PUT_LIST, data.ref, data.ref, .list = data.ref, .bytes = 1));
    CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_TRIGGER);
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_TRIGGER, "is GPU memory; allowed: host memory");
}

/* Adding regions and channels, and closing channels, makes no driver call that waits for kernels. */
TEST_RANKS(set_up_completes_while_a_kernel_waits, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    struct workload workload = workload_start(
        rank, rank->peer, &channel, 1, (struct workload_plan){1, 1, 1, 1, .step = {.op = WAIT, .value = 1}});
    const ferry_channel_options from_host = {.poster = FERRY_SIDE_HOST, .connection = 1};
    const struct buffer data = share_data(rank, 8);
    ferry_channel *late = open_with(rank, rank->peer, from_host);
    const ferry_port port = ferry_channel_port(late);
    CHECK_OK(ferry_put_inline(&port, data.ref, 0, 11, 8));
    CHECK_OK(ferry_flush(&port));
    barrier(rank);
    CHECK_OK(ferry_channel_close(late));
    CHECK_OK(DO(channel, SIGNAL));
    CHECK_EQUAL(workload_finish(&workload, FERRY_OK), 1);
    CHECK_EQUAL(word_at(data.base), 11);
}
