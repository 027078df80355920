/* Tests how semaphores count and consume signals, and every way in which a wait ends. */
#include <signal.h>
#include <unistd.h>

#include "test/conformance/ranks.h"

static void signal_times(const struct rank *rank, ferry_channel *channel, uint64_t times)
{
    struct workload workload = workload_start(rank, rank->peer, &channel, 1,
                                              (struct workload_plan){1, 1, 1, times, .step.op = SIGNAL});
    CHECK_EQUAL(workload_finish(&workload, FERRY_OK), times);
}

TEST_RANKS(wait_and_poll_consume_but_read_and_wait_until_do_not, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    uint64_t count = 0;
    signal_times(rank, channel, 5);
    CHECK_OK(DO(channel, WAIT_UNTIL, .value = 5));
    CHECK_STATUS(DO(channel, WAIT, .value = 6, .timeout_ms = 10), FERRY_ERR_TIMEOUT);
    CHECK_STATUS(DO(channel, POLL, .value = 6), FERRY_AGAIN);
    CHECK_OK(DO(channel, WAIT, .value = 2));
    CHECK_OK(DO(channel, POLL, .value = 2));
    CHECK_STATUS(DO(channel, POLL, .value = 2), FERRY_AGAIN);
    CHECK_OK(DO(channel, WAIT, .value = 1));
    CHECK_OK(DO(channel, WAIT, .value = 0));
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
    CHECK_STATUS(DO(channel, WAIT, .value = UINT64_MAX), FERRY_ERR_ARGUMENT);
    CHECK_OK(DO(channel, WAIT_UNTIL, .value = 5));
    CHECK_OK(DO_GET(channel, &count, READ));
    CHECK_EQUAL(count, 5);
}

TEST_RANKS(exactly_as_many_polls_succeed_as_there_were_signals, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    struct workload_plan plan = {8, 250, 40, .times = 1, .step = {.op = POLL, .value = 1}};
    const uint64_t signals = workload_workers(plan) / 2 + 7;
    signal_times(rank, channel, signals);
    CHECK_OK(DO(channel, WAIT_UNTIL, .value = signals));
    struct workload workload = workload_start(rank, rank->peer, &channel, 1, plan);
    CHECK_EQUAL(workload_finish(&workload, FERRY_AGAIN), signals);
    barrier(rank);

    /* And while they are arriving, three at a time. */
    plan.times = 50;
    plan.step.value = 3;
    workload = workload_start(rank, rank->peer, &channel, 1, plan);
    signal_times(rank, channel, 3000);
    uint64_t taken = 3 * workload_finish(&workload, FERRY_AGAIN);
    CHECK_OK(DO(channel, WAIT, .value = 3000 - taken));
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
}

TEST_RANKS(many_waiters_each_get_their_signals, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct workload_plan plan = {8, 250, 16, .times = 5,
                                       .step = {.op = rank->id == 0 ? SIGNAL : WAIT, .value = 1}};
    if (rank->id == 0)
        test_sleep_ms(20);
    struct workload workload = workload_start(rank, rank->peer, &channel, 1, plan);
    CHECK_EQUAL(workload_finish(&workload, FERRY_OK), workload.workers * plan.times);
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
}

/* Short waits time out repeatedly beside long ones, while the signals arrive slowly. */
TEST_RANKS(waits_that_time_out_take_nothing_from_the_others, 1)
{
    ferry_channel *channel = open_with(rank, 0, (ferry_channel_options){.poster = FERRY_SIDE_HOST});
    const ferry_port port = ferry_channel_port(channel);
    const struct workload_plan short_plan = {4, 2, 3, 150, .step = {.op = WAIT, .value = 1, .timeout_ms = 1}};
    const struct workload_plan long_plan = {2, 1, 2, 5, .step = {.op = WAIT, .value = 2}};
    struct workload short_waits = workload_start(rank, 0, &channel, 1, short_plan);
    test_sleep_ms(3);
    struct workload long_waits = workload_start(rank, 0, &channel, 1, long_plan);
    uint64_t sent = 0;
    for (; sent < 15; sent++) {
        CHECK_OK(ferry_signal(&port));
        test_sleep_ms(3);
    }
    /*
     * Send exactly what the long waits need, so that they hang if a timed-out wait has kept a signal
     * reserved.
     */
    const uint64_t wanted = workload_finish(&short_waits, FERRY_ERR_TIMEOUT) + 20;
    for (; sent < wanted; sent++)
        CHECK_OK(ferry_signal(&port));
    CHECK_EQUAL(workload_finish(&long_waits, FERRY_OK), 10);
    CHECK_OK(ferry_flush(&port));
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
}

TEST_RANKS(channels_can_share_a_semaphore, 2)
{
    ferry_channel *channels[3] = {open_to(rank, rank->peer)};
    for (int i = 1; i < 3; i++)
        channels[i] = open_with(rank, rank->peer, (ferry_channel_options){.share_semaphore = channels[0]});
    const struct buffer data = share_data(rank, 1024);
    const struct workload_plan plan = {1, 96, 6, 20, 8, {.op = INLINE_SIGNAL, .to = data.ref, .bytes = 8}};
    struct workload workload = workload_start(rank, rank->peer, channels, 3, plan);
    workload_finish(&workload, FERRY_OK);
    signal_times(rank, channels[1], 10);
    CHECK_OK(DO(channels[2], WAIT, .value = workload.workers * plan.times + 10));
    CHECK_EQUAL(word_at(data.base + 8 * (workload.workers - 1)), plan.times);
    CHECK_STATUS(DO(channels[0], POLL, .value = 1), FERRY_AGAIN);
    barrier(rank);

    /* It outlives the channel that made it. */
    CHECK_OK(ferry_channel_close(channels[0]));
    CHECK_OK(DO(channels[1], SIGNAL));
    CHECK_OK(DO(channels[2], WAIT, .value = 1));
}

TEST_RANKS(a_shared_semaphores_first_channel_may_close_before_the_peer_opens, 2)
{
    if (rank->id == 1)
        barrier(rank);
    ferry_channel *first = open_to(rank, rank->peer);
    ferry_channel *second = open_with(rank, rank->peer, (ferry_channel_options){.share_semaphore = first});
    if (rank->id == 0) {
        CHECK_OK(ferry_channel_close(first));
        barrier(rank);
    }
    CHECK_OK(DO(second, SIGNAL));
    CHECK_OK(DO(second, WAIT, .value = 1));
}

TEST_RANKS(both_ends_must_share_a_semaphore_alike, 2)
{
    ferry_channel *first = open_to(rank, rank->peer);
    ferry_channel *refused = NULL;
    const ferry_channel_options to_self = {.share_semaphore = first};
    CHECK_FAILS(ferry_channel_open(rank->comm, rank->id, &to_self, &refused), FERRY_ERR_ARGUMENT,
                "same peer");
    if (rank->id == 1) {
        barrier(rank);
        CHECK_FAILS(ferry_channel_open(rank->comm, 0, NULL, &refused), FERRY_ERR_ARGUMENT, "share_semaphore");
    }
    ferry_channel *second = open_with(rank, rank->peer, (ferry_channel_options){.share_semaphore = first});
    if (rank->id == 0)
        barrier(rank);
    CHECK_OK(DO(second, SIGNAL));
    CHECK_OK(DO(first, WAIT, .value = 1));
}

static struct workload wait_for_ever(const struct rank *rank, ferry_channel *channel)
{
    const struct workload_plan plan = {4, 64, 3, 1,
                                       .step = {.op = WAIT, .value = 1, .timeout_ms = FERRY_FOREVER}};
    return workload_start(rank, rank->peer, &channel, 1, plan);
}

static void destroy_alone(struct rank *rank)
{
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

TEST_RANKS(an_abort_ends_endless_waits_on_both_ranks, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    struct workload workload = wait_for_ever(rank, channel);
    const int ending = rank->id == 0 ? FERRY_ERR_ABORTED : FERRY_ERR_PEER_GONE;
    barrier(rank);
    if (rank->id == 0)
        CHECK_OK(ferry_comm_abort(rank->comm));
    CHECK_EQUAL(workload_finish(&workload, ending), 0);
    CHECK_STATUS(DO(channel, FLUSH), ending);
    CHECK_FAILS(ferry_channel_status(channel), ending, rank->id == 0 ? "aborted" : "rank 0");
    destroy_alone(rank);
}

/* The child inherits all of the rank's descriptors, and lives as long as the test's own process. */
static void leave_a_child_behind(void)
{
    const pid_t test = getppid();
    if (fork() != 0)
        return;
    for (int i = 0; i < 30000 && kill(test, 0) == 0; i++)
        usleep(10000);
    _exit(0);
}

static void lose_rank_1(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->id == 0 ? 1 : 0);
    ferry_channel *other = rank->id == 0 ? open_to(rank, 2) : channel;
    share_data(rank, 64);
    if (rank->id == 1) {
        CHECK_OK(DO(channel, SIGNAL));
        CHECK_OK(DO(channel, FLUSH));
        leave_a_child_behind();
        _exit(0);
    }
    if (rank->id == 0) {
        CHECK_OK(DO(channel, WAIT, .value = 1));
        struct workload workload = wait_for_ever(rank, channel);
        CHECK_EQUAL(workload_finish(&workload, FERRY_ERR_PEER_GONE), 0);
        CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_PEER_GONE, "rank 1");
        CHECK_OK(ferry_channel_close(channel));
    }
    CHECK_OK(DO(other, SIGNAL));
    CHECK_OK(DO(other, WAIT, .value = 1));
    destroy_alone(rank);
}

TEST(a_peers_exit_ends_its_channels_and_no_others)
{
    if (suite.is_network && !suite.processes)
        test_skip("the mock NIC joins only threads");
    skip_if_no_rank_may_die();
    suite.processes = true;
    run_ranks(3, NULL, lose_rank_1);
}
