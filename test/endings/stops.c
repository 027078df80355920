/*
 * Tests a rank that is stopped by SIGSTOP. It may be taking a checkpoint, so the others wait until the
 * deadline, and no longer.
 */
#include <pthread.h>

#include "test/endings/all_waits.h"

/* Set-up has the same deadline, and must make it on a busy machine. */
static uint64_t deadline_ms(void)
{
    return suite.has_gpu || suite.is_slow_machine ? 5000 : 1200;
}

struct blocking_call {
    const char *name;
    int (*call)(void *);
    void *object;
    const struct rank *rank;
    pthread_t thread;
};

static int close_channel(void *channel)
{
    return ferry_channel_close(channel);
}

static int release_region(void *region)
{
    return ferry_region_release(region);
}

static int destroy_coll(void *coll)
{
    return ferry_coll_destroy(coll);
}

static int destroy_comm(void *comm)
{
    return ferry_comm_destroy(comm);
}

static int open_channel(void *comm)
{
    const ferry_channel_options on_host = {
        .connection = 1, .poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    ferry_channel *channel = NULL;
    return ferry_channel_open(comm, scenario.victim, &on_host, &channel);
}

static void check_took_deadline(const struct rank *rank, const char *what, uint64_t began_ns,
                                uint64_t ended_ns)
{
    check_delay(rank, what, began_ns, ended_ns, deadline_ms() + MARGIN_MS);
    CHECK(ended_ns - began_ns >= deadline_ms() * 1000000);
}

static void *run_blocking_call(void *argument)
{
    const struct blocking_call *blocking_call = argument;
    const uint64_t began_ns = ferry_now_ns();
    check_status(__FILE__, __LINE__, blocking_call->name, blocking_call->call(blocking_call->object),
                 FERRY_ERR_TIMEOUT, NULL);
    check_took_deadline(blocking_call->rank, blocking_call->name, began_ns, ferry_now_ns());
    return NULL;
}

/* With a channel that its destroy has to close. */
static ferry_comm *split_off(const struct rank *rank, const ferry_channel_options *options)
{
    ferry_comm *child = NULL;
    ferry_channel *channel = NULL;
    CHECK_OK(ferry_comm_split(rank->comm, 0, 0, NULL, &child));
    CHECK_OK(ferry_channel_open(child, rank->peer, options, &channel));
    return child;
}

/* The calls run concurrently, so that the case lasts one deadline. */
static void time_out_on_stopped_peer(struct rank *rank)
{
    ferry_coll *coll = NULL;
    const ferry_channel_options on_host = {.tag = 100, .poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    const struct buffer data = share(rank, alloc_host(rank, 8), 8);
    struct all_waits waits = all_waits_prepare(rank, scenario.victim, false);
    CHECK_OK(ferry_coll_create(rank->comm, &(ferry_coll_options){.side = FERRY_SIDE_HOST}, &coll));
    struct blocking_call blocking_calls[] = {
        {"a close ended", close_channel, open_with(rank, rank->peer, on_host), rank, 0},
        {"a release ended", release_region, data.region, rank, 0},
        {"a coll's destroy ended", destroy_coll, coll, rank, 0},
        {"a destroy ended", destroy_comm, split_off(rank, &on_host), rank, 0},
        {"an open ended", open_channel, rank->comm, rank, 0}};
    if (inject_fault(rank))
        return;
    for (size_t i = 0; i < COUNT_OF(blocking_calls); i++)
        CHECK(pthread_create(&blocking_calls[i].thread, NULL, run_blocking_call, &blocking_calls[i]) == 0);
    uint64_t began_ns = ferry_now_ns();
    all_waits_begin(&waits, true);
    const uint64_t ended_ns = all_waits_end(&waits, FERRY_ERR_TIMEOUT);
    check_took_deadline(rank, "the last wait ended", began_ns, ended_ns);
    if (waits.on_stream)
        CHECK_STATUS(ferry_status_on_streams(waits.on_stream), FERRY_ERR_TIMEOUT);
    for (size_t i = 0; i < COUNT_OF(blocking_calls); i++)
        CHECK(pthread_join(blocking_calls[i].thread, NULL) == 0);

    /* Only an abort gets rid of the coll. */
    CHECK_OK(ferry_comm_abort(rank->comm));
    CHECK(ferry_coll_destroy(coll) != FERRY_ERR_TIMEOUT);
    began_ns = ferry_now_ns();
    CHECK_STATUS(ferry_comm_destroy(rank->comm), FERRY_ERR_TIMEOUT);
    check_delay(rank, "the destroy after an abort ended", began_ns, ferry_now_ns(),
                deadline_ms() + MARGIN_MS);
    rank->comm = NULL;
    check_recovery(rank);
}

STRESS;
TEST(a_stopped_peer_holds_every_call_until_the_deadline_and_no_longer)
{
    scenario = (struct scenario){2, 0, STOPPED, false, all_waits_options()};
    scenario.options.timeout_ms = (int64_t)deadline_ms();
    scenario.options.stuck_ms = FERRY_NONE;
    scenario_run(time_out_on_stopped_peer);
}
