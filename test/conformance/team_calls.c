/*
 * Tests the kernel calls of <ferry/multicast.h>, which use multimem instructions if the team has multicast.
 */
#include <stdio.h>

#include "test/conformance/team_kernels.h"
#include "test/conformance/teams.h"

static void reduce_together(struct rank *rank)
{
    const struct shape shape = {suite.gpu_posts, 1, suite.gpu_posts ? 128 : 2};
    ferry_team *team = make_team(rank, TEAM_BYTES, (ferry_team_options){.ranks = NULL});
    const struct reduce_in_rounds_arguments in = {
        ferry_team_port_of(team), suite.gpu_posts ? rank->rounds : 12,
        alloc_host(rank, shape.threads * sizeof(uint64_t)), alloc_host(rank, shape.threads * sizeof(int))};
    if (rank->id == 0)
        printf("# %s%s\n", in.team.buffers.multicast ? "by multicast" : "by loops: ", team_info(team).reason);
    barrier(rank);
    launch_run(&reduce_in_rounds_kernel, shape, &in);
    for (unsigned id = 0; id < shape.threads; id++) {
        CHECK_OK(in.statuses[id]);
        CHECK_EQUAL(in.wrong[id], 0);
    }
    const uint64_t total = in.rounds * (uint64_t)(rank->size * (rank->size + 1) / 2);
    for (size_t offset = TEAM_BYTES / 3 * 2UL; offset < TEAM_BYTES; offset += 40)
        CHECK_EQUAL(word_at(in.team.own + offset), total << 32 | total);
    CHECK_OK(ferry_team_destroy(team));
}

TEST(members_load_reduce_store_and_reduce_between_barriers)
{
    if (!suite_maps_teams())
        test_skip("the transport maps no team");
    run_ranks(3, NULL, reduce_together);
}

TEST_RANKS(a_team_of_one_works_on_any_transport, 1)
{
    reduce_together(rank);
}

static void check_calls(const struct call_each_arguments *in, int of_data, int of_barrier)
{
    launch_run(&call_each_kernel, (struct shape){suite.gpu_posts, 1, 1}, in);
    for (int call = 0; call < 4; call++)
        CHECK_STATUS(in->statuses[call], call < 3 ? of_data : of_barrier);
}

TEST_RANKS(bad_calls_are_refused_and_a_barrier_ends_on_its_deadline_or_an_abort, 2)
{
    ferry_team *team = make_team(rank, 40, (ferry_team_options){.ranks = NULL});
    struct call_each_arguments in = {ferry_team_port_of(team), 8, 1000000, FERRY_TEAM_BARRIERS,
                                     alloc_host(rank, 4 * sizeof(int))};
    const int refusal = suite_maps_teams() ? FERRY_ERR_ARGUMENT : FERRY_ERR_PORT;
    check_calls(&in, refusal, refusal);
    in.offset = 32;
    check_calls(&in, refusal, refusal);
    in.offset = 16;
    in.barrier = 0;
    if (rank->id == 0 && suite_maps_teams())
        check_calls(&in, FERRY_OK, FERRY_ERR_TIMEOUT);
    barrier(rank);
    in.timeout_ns = FERRY_FOREVER;
    if (rank->id == 1)
        CHECK_OK(ferry_comm_abort(rank->comm));
    else if (suite_maps_teams())
        check_calls(&in, FERRY_OK, FERRY_ERR_PEER_GONE);
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}
