/* Tests one rank's teardown while the other ranks have aborted, or one of them is stopped. */
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include <ferry/device.h>

#include "test/endings/scenario.h"

enum { BYTES = 4096, GRACE_MS = 2000, SOON_MS = 5000 };

static const ferry_channel_options on_host = {.poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};

static void run_with(int size, void (*body)(struct rank *))
{
    scenario = (struct scenario){.size = size, .fault = NO_FAULT, .options = suite_options()};
    scenario_run(body);
}

static ferry_team *make_team(const struct rank *rank)
{
    ferry_team *team = NULL;
    CHECK_OK(ferry_team_create(rank->comm, BYTES, &(ferry_team_options){.side = FERRY_SIDE_HOST}, &team));
    return team;
}

/* ---- The others abort and shrink, with rank 0's memory still mapped ---- */

static void need_views(void)
{
    if (strcmp(suite.transport, "shm") != 0 && strcmp(suite.transport, "cuda_ipc") != 0)
        test_skip("it takes a transport that maps memory");
}

static ferry_comm *abort_and_shrink(const struct rank *rank)
{
    ferry_comm *smaller = NULL;
    CHECK_OK(ferry_comm_abort(rank->comm));
    CHECK_OK(ferry_comm_shrink(rank->comm, NULL, 0, &scenario.options, &smaller));
    return smaller;
}

static void tear_down_while_the_peer_shrinks(struct rank *rank)
{
    ferry_coll *coll = NULL;
    ferry_view view;
    ferry_team *team = make_team(rank);
    const struct buffer data = share(rank, alloc_host(rank, BYTES), BYTES);
    CHECK_OK(ferry_region_map(data.region, 0, FERRY_SIDE_HOST, &view));
    CHECK_OK(ferry_coll_create(rank->comm, &(ferry_coll_options){.side = FERRY_SIDE_HOST}, &coll));
    if (rank->id == 0)
        CHECK_OK(ferry_region_unmap(data.region, 0));
    survivors_barrier();
    const uint64_t began_ns = ferry_now_ns();
    if (rank->id == 0) {
        CHECK_FAILS(ferry_team_destroy(team), FERRY_ERR_PEER_GONE, "rank 1 has aborted");
        CHECK_FAILS(ferry_region_release(data.region), FERRY_ERR_PEER_GONE, "rank 1 has aborted");
        CHECK_STATUS(ferry_coll_destroy(coll), FERRY_ERR_PEER_GONE);
    }
    ferry_comm *smaller = abort_and_shrink(rank);
    check_delay(rank, "the shrink returned", began_ns, ferry_now_ns(), GRACE_MS + MARGIN_MS);
    CHECK_EQUAL(ferry_comm_size(smaller), 2);

    /* The release has rightly failed, and succeeds once the view has gone. */
    if (rank->id == 1) {
        *(uint64_t *)view.base = 7;
        CHECK_OK(ferry_region_unmap(data.region, 0));
        CHECK_OK(ferry_coll_destroy(coll));
    }
    survivors_barrier();
    if (rank->id == 0) {
        CHECK_EQUAL(word_at(data.base), 7);
        CHECK_OK(ferry_region_release(data.region));
    }
    CHECK_OK(ferry_comm_destroy(smaller));
}

STRESS;
TEST(a_teardown_does_not_delay_the_shrink_of_a_peer_that_has_aborted)
{
    need_views();
    run_with(2, tear_down_while_the_peer_shrinks);
}

static void destroy_while_the_others_shrink(struct rank *rank)
{
    make_team(rank);
    survivors_barrier();
    const uint64_t began_ns = ferry_now_ns();
    if (rank->id == 0) {
        CHECK_FAILS(ferry_comm_destroy(rank->comm), FERRY_ERR_PEER_GONE, "has aborted");
        rank->comm = NULL;
        return;
    }
    ferry_comm *smaller = abort_and_shrink(rank);
    check_delay(rank, "the shrink returned", began_ns, ferry_now_ns(), GRACE_MS + MARGIN_MS);
    CHECK_EQUAL(ferry_comm_size(smaller), rank->size - 1);
    CHECK_OK(ferry_comm_destroy(smaller));
}

STRESS;
TEST(a_teardown_of_the_communicator_gives_all_aborted_peers_one_grace_period)
{
    need_views();
    run_with(4, destroy_while_the_others_shrink);
}

static void unmap_soon_after_the_abort(struct rank *rank)
{
    ferry_team *team = make_team(rank);
    survivors_barrier();
    if (rank->id == 1) {
        CHECK_OK(ferry_comm_abort(rank->comm));
        test_sleep_ms(200);
    }
    CHECK_OK(ferry_team_destroy(team));
}

TEST(a_teardown_succeeds_if_the_peer_that_has_aborted_follows_soon)
{
    need_views();
    run_with(2, unmap_soon_after_the_abort);
}

/* ---- Rank 1 or 2 is stopped, and goes on only once the other of the two has heard from rank 0 ---- */

static int stopped;

static bool is_running_peer(const struct rank *rank)
{
    return rank->id == 3 - stopped;
}

/* Stops rank `stopped`, and returns its process id. */
static pid_t stop_one(struct rank *rank)
{
    pid_t all[3];
    scenario_allgather(rank, &(pid_t){getpid()}, all, sizeof(pid_t));
    if (rank->id == 0) {
        CHECK(kill(all[stopped], SIGSTOP) == 0);
        test_sleep_ms(100);
    }
    return all[stopped];
}

static void run_with_each_stopped(void (*body)(struct rank *))
{
    if (!suite.processes)
        test_skip("a thread cannot be stopped");
    for (stopped = 1; stopped <= 2; stopped++)
        run_with(3, body);
}

/* Opens a channel between rank 0 and each of the others. The one to be stopped is the last to import rank 0's
 * regions. */
static ferry_channel *open_star(const struct rank *rank)
{
    ferry_channel *channel = is_running_peer(rank) ? open_with(rank, 0, on_host) : NULL;
    survivors_barrier();
    if (rank->id == stopped)
        channel = open_with(rank, 0, on_host);
    for (int peer = 1; peer <= 2 && rank->id == 0; peer++)
        channel = open_with(rank, peer, on_host);
    return channel;
}

static void await_close(const ferry_channel *channel)
{
    const ferry_port port = ferry_channel_port(channel);
    CHECK_STATUS(ferry_wait_within(&port, 1, SOON_MS * 1000000ULL), FERRY_ERR_CLOSED);
}

static void await_release(ferry_region *region, const ferry_channel *channel)
{
    ferry_region_info info;
    for (const uint64_t began_ms = test_now_ms();; test_sleep_ms(1)) {
        CHECK_OK(ferry_region_query(region, channel, NULL, &info));
        if (info.way == FERRY_WAY_NONE)
            return;
        CHECK(test_now_ms() - began_ms < SOON_MS);
    }
}

static void release_beside_a_stopped_importer(struct rank *rank)
{
    const struct buffer data = share(rank, alloc_host(rank, BYTES), BYTES);
    const ferry_channel *channel = open_star(rank);
    const pid_t process = stop_one(rank);
    if (rank->id == 0)
        CHECK_OK(ferry_region_release(data.region));
    if (is_running_peer(rank)) {
        await_release(data.region, channel);
        CHECK(kill(process, SIGCONT) == 0);
    }
    survivors_barrier();
}

TEST(a_release_tells_the_others_while_one_is_stopped)
{
    run_with_each_stopped(release_beside_a_stopped_importer);
}

static void close_beside_a_stopped_member(struct rank *rank)
{
    ferry_channel *channel = NULL;
    CHECK_OK(ferry_team_channel_open(make_team(rank), &on_host, &channel));
    const pid_t process = stop_one(rank);
    if (rank->id == 0)
        CHECK_OK(ferry_channel_close(channel));
    if (is_running_peer(rank)) {
        await_close(ferry_team_channel_member(channel, 0));
        CHECK(kill(process, SIGCONT) == 0);
    }
    survivors_barrier();
}

TEST(the_close_of_a_teams_channel_tells_the_others_while_one_is_stopped)
{
    run_with_each_stopped(close_beside_a_stopped_member);
}

static void destroy_beside_a_stopped_peer(struct rank *rank)
{
    ferry_view view;
    const struct buffer data = share(rank, alloc_host(rank, BYTES), BYTES);
    const ferry_channel *channel = open_star(rank);
    if (rank->id == 0 && strcmp(suite.transport, "shm") == 0)
        CHECK_OK(ferry_region_map(data.region, 3 - stopped, FERRY_SIDE_HOST, &view));
    const pid_t process = stop_one(rank);
    if (rank->id == 0) {
        CHECK_OK(ferry_comm_destroy(rank->comm));
        rank->comm = NULL;
    }
    if (is_running_peer(rank)) {
        await_close(channel);
        await_release(data.region, channel);
        CHECK_OK(ferry_region_release(data.region));
        CHECK(kill(process, SIGCONT) == 0);
    }
    survivors_barrier();
}

TEST(a_destroy_tells_the_others_while_one_is_stopped)
{
    run_with_each_stopped(destroy_beside_a_stopped_peer);
}
