/*
 * Tests a rank that is killed while the others wait for it. They must learn its number at once, and recover
 * without it.
 */
#include <pthread.h>
#include <string.h>

#include "test/endings/all_waits.h"

static void kill_one_of(int size, int victim, ferry_options options, void (*body)(struct rank *))
{
    scenario = (struct scenario){size, victim, KILLED, false, options};
    scenario_run(body);
}

/* ---- Waits, flushes and pushes ---- */

static void lose_peer_of_all_waits(struct rank *rank)
{
    struct all_waits waits = all_waits_prepare(rank, scenario.victim, true);
    if (inject_fault(rank))
        return;
    all_waits_begin(&waits, true);
    survivor_is_ready();
    const uint64_t ended_ns = all_waits_end(&waits, FERRY_ERR_PEER_GONE);
    check_delay(rank, "the last wait ended", killed_at_ns(), ended_ns, EXIT_MS);
    all_waits_check_reasons(&waits, FERRY_ERR_PEER_GONE);
    CHECK_OK(DO(waits.channels[BY_OTHER_PEER], INLINE_SIGNAL, waits.arguments.direct,
                .to_offset = 16 * (uint64_t)rank->id, .bytes = 8));
    CHECK_OK(DO(waits.channels[BY_OTHER_PEER], WAIT, .value = 1));
    CHECK_OK(ferry_channel_close(waits.channels[BY_PUSH]));
    CHECK_OK(ferry_channel_close(waits.channels[BY_FLUSH]));
    CHECK_OK(ferry_region_release(waits.staged.region));
    check_recovery(rank);
}

TEST(an_exit_ends_every_kind_of_wait_and_frees_a_full_fifo)
{
    kill_one_of(3, 1, all_waits_options(), lose_peer_of_all_waits);
}

TEST(the_exit_of_rank_0_ends_the_same_waits)
{
    kill_one_of(3, 0, all_waits_options(), lose_peer_of_all_waits);
}

/* ---- Set-up ---- */

static int receive(struct rank *rank)
{
    return ferry_recv(rank->comm, scenario.victim, 0, NULL, 0, NULL);
}

static int barrier_twice(struct rank *rank)
{
    CHECK_STATUS(ferry_barrier(rank->comm), FERRY_ERR_PEER_GONE);
    return ferry_barrier(rank->comm);
}

static int make_team(struct rank *rank)
{
    ferry_team *team = NULL;
    return ferry_team_create(rank->comm, 64, &(ferry_team_options){.side = FERRY_SIDE_HOST}, &team);
}

static int connect(struct rank *rank)
{
    const ferry_channel_options on_host = {.poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    ferry_channel *channel = NULL;
    const int status = ferry_channel_open(rank->comm, scenario.victim, &on_host, &channel);
    if (status != FERRY_OK || suite.processes)
        return status;
    /* A victim that is a sleeping thread still answers the open. */
    const ferry_port port = ferry_channel_port(channel);
    CHECK_STATUS(ferry_wait(&port, 1), FERRY_ERR_PEER_GONE);
    return ferry_channel_status(channel);
}

struct blocking_call {
    const char *name;
    int (*call)(struct rank *);
    struct rank *rank;
    pthread_t thread;
};

static void *run_blocking_call(void *argument)
{
    const struct blocking_call *blocking_call = argument;
    check_status(__FILE__, __LINE__, blocking_call->name, blocking_call->call(blocking_call->rank),
                 FERRY_ERR_PEER_GONE, NULL);
    const uint64_t ended_ns = ferry_now_ns();
    check_names_victim(blocking_call->name);
    check_delay(blocking_call->rank, blocking_call->name, killed_at_ns(), ended_ns, EXIT_MS);
    return NULL;
}

/* Only rank 1 makes the calls, so the collective ones wait for a live rank too. */
static void lose_peer_in_set_up(struct rank *rank)
{
    struct blocking_call blocking_calls[] = {{"a receive ended", receive, rank, 0},
                                             {"two barriers ended", barrier_twice, rank, 0},
                                             {"a team's creation ended", make_team, rank, 0},
                                             {"an open ended", connect, rank, 0}};
    const size_t count = rank->id == 1 ? COUNT_OF(blocking_calls) : 0;
    /* With a socket to the victim, the calls get past connecting. */
    if (rank->id == 1)
        CHECK_OK(ferry_send(rank->comm, scenario.victim, 0, NULL, 0));
    if (inject_fault(rank))
        return;
    for (size_t i = 0; i < count; i++)
        CHECK(pthread_create(&blocking_calls[i].thread, NULL, run_blocking_call, &blocking_calls[i]) == 0);
    survivor_is_ready();
    for (size_t i = 0; i < count; i++)
        CHECK(pthread_join(blocking_calls[i].thread, NULL) == 0);
    check_recovery(rank);
}

TEST(an_exit_ends_the_set_up_calls_even_while_rank_0_is_in_none)
{
    kill_one_of(3, 2, suite_options(), lose_peer_in_set_up);
}

/* The victim has told the others where it listens, and dies before it has a socket to any of them. */
static int gather_and_inject_fault(void *rank, const void *mine, void *all, size_t bytes)
{
    static int calls;
    scenario_allgather(rank, mine, all, bytes);
    if (++calls == 2 && !inject_fault(rank))
        survivor_is_ready();
    return 0;
}

static void lose_peer_in_creation(struct rank *rank)
{
    CHECK_STATUS(ferry_comm_create_allgather(gather_and_inject_fault, rank, rank->id, rank->size,
                                             &scenario.options, &rank->comm),
                 FERRY_ERR_PEER_GONE);
    const uint64_t ended_ns = ferry_now_ns();
    check_names_victim("the creation");
    check_delay(rank, "the creation ended", killed_at_ns(), ended_ns,
                EXIT_MS + (suite.has_gpu ? MARGIN_MS : 0));
    check_recovery(rank);
}

TEST(an_exit_ends_the_creation_of_a_communicator)
{
    if (!suite.processes)
        test_skip("a thread cannot abort a communicator that it does not have yet");
    for (int victim = 0; victim < 3; victim += 2) {
        scenario = (struct scenario){3, victim, KILLED, true, suite_options()};
        scenario_run(lose_peer_in_creation);
    }
}

/* ---- Ties. Ranks 0 and 1 are a team, and rank 0 has a channel to the victim. ---- */

static ferry_team *tie_team(const struct rank *rank, ferry_channel **channel)
{
    const ferry_team_options pair = {(const int[]){0, 1}, 2, FERRY_SIDE_HOST, NULL};
    ferry_team *team = NULL;
    CHECK_OK(ferry_team_create(rank->comm, 64, &pair, &team));
    if (rank->id == 0) {
        *channel = open_to(rank, scenario.victim);
        CHECK_OK(ferry_team_tie(team, *channel));
    }
    return team;
}

static void lose_tied_peer(struct rank *rank)
{
    ferry_channel *channel = NULL;
    ferry_team *untied = rank->id != scenario.victim ? tie_team(rank, &channel) : NULL;
    CHECK_OK(ferry_channel_close(channel));
    ferry_team *tied = rank->id != scenario.victim ? tie_team(rank, &channel) : NULL;
    if (inject_fault(rank))
        return;
    CHECK_OK(ferry_team_status(tied));
    survivor_is_ready();
    while (ferry_team_status(tied) == FERRY_OK)
        test_sleep_ms(1);
    check_delay(rank, "the team failed", killed_at_ns(), ferry_now_ns(), EXIT_MS);
    CHECK_STATUS(ferry_team_status(tied), FERRY_ERR_PEER_GONE);
    check_names_victim("the team");
    CHECK_OK(ferry_team_status(untied));

    CHECK_FAILS(ferry_team_tie(NULL, channel), FERRY_ERR_ARGUMENT, "team");
    CHECK_FAILS(ferry_team_tie(untied, NULL), FERRY_ERR_ARGUMENT, "channel");
    CHECK_OK(ferry_team_channel_open(untied, NULL, &channel));
    CHECK_FAILS(ferry_team_tie(untied, channel), FERRY_ERR_ARGUMENT, "a channel to one rank");
    survivors_barrier();
}

TEST(an_exit_fails_a_team_that_is_tied_to_it_until_the_channel_is_closed)
{
    kill_one_of(3, 2, suite_options(), lose_tied_peer);
}

/* ---- Collectives. On a network every rank is an island. ---- */

enum { COLL_BYTES = 8 << 20 };

/*
 * A letter for each rank: Victim, Idle, Allreduce, allGather, Send to the victim, or the rank to receive
 * from.
 */
static const char *roles;

static int play_role(const struct rank *rank, ferry_coll *coll, char *data, ferry_cuda_stream stream)
{
    switch (roles[rank->id]) {
    case 'A':
        return ferry_coll_allreduce(coll, data, data, 1000, FERRY_F32, FERRY_SUM, stream);
    case 'G':
        return ferry_coll_allgather(coll, data, data + 1000, 1000, FERRY_U8, stream);
    case 'S':
        return ferry_coll_send(coll, scenario.victim, data, COLL_BYTES, stream);
    case 'I':
        return FERRY_OK;
    default:
        return ferry_coll_recv(coll, roles[rank->id] - '0', data, 1000, stream);
    }
}

static void lose_peer_of_coll(struct rank *rank)
{
    ferry_coll *coll = NULL;
    char *data = suite.gpu_posts ? alloc_data(rank, COLL_BYTES) : alloc_host(rank, COLL_BYTES);
    struct stream stream = stream_create(suite.gpu_posts);
    CHECK_OK(ferry_coll_create(rank->comm, &(ferry_coll_options){.side = producers_side()}, &coll));
    if (inject_fault_with_coll(rank, coll))
        return;
    survivor_is_ready();
    int status = play_role(rank, coll, data, stream.handle);
    stream_finish(&stream);
    const uint64_t ended_ns = ferry_now_ns();
    if (roles[rank->id] != 'I') {
        CHECK_STATUS(status == FERRY_OK ? ferry_coll_status(coll) : status, FERRY_ERR_PEER_GONE);
        check_names_victim("a collective");
        check_delay(rank, "a collective ended", killed_at_ns(), ended_ns, EXIT_MS);
    }
    /* Only now does an idle rank do anything. It may not have heard yet, so it makes the others' call. */
    survivors_barrier();
    status = strchr(roles, 'A')
                 ? ferry_coll_allreduce(coll, data, data, 1000, FERRY_F32, FERRY_SUM, stream.handle)
                 : ferry_coll_barrier(coll, stream.handle);
    stream_finish(&stream);
    CHECK_STATUS(status == FERRY_OK ? ferry_coll_status(coll) : status, FERRY_ERR_PEER_GONE);
    check_names_victim("the next collective");
    survivors_barrier();
    stream_destroy(&stream);
    CHECK_OK(ferry_coll_destroy(coll));
    check_recovery(rank);
}

static void run_roles(const char *role_letters, int island_size)
{
    ferry_options options = suite_options();
    options.island_size = island_size;
    roles = role_letters;
    kill_one_of((int)strlen(role_letters), (int)(strchr(role_letters, 'V') - role_letters), options,
                lose_peer_of_coll);
}

TEST(an_exit_ends_collectives_and_transfers_in_an_island)
{
    run_roles("VAA", 3);
    run_roles("SV0", 3);
}

/* Rank 0 is the first island's only link to the second, and is in no call. */
TEST(an_exit_reaches_other_islands_past_an_idle_rank)
{
    run_roles("IAVA", 3);
}

TEST(an_exit_on_another_island_ends_a_chain_of_receives)
{
    run_roles("I01V", 3);
}

TEST(an_exit_ends_an_allgather_across_islands)
{
    run_roles("VGGG", 2);
}
