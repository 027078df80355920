/* Tests creating and destroying teams, and the loss of a member. */
#include <stdlib.h>
#include <string.h>

#include "core/team/team.h"
#include "test/conformance/teams.h"

enum { BYTES = 8192 };

static void check_mapped(const ferry_team *team, uint64_t first_seed)
{
    const ferry_team_info info = team_info(team);
    CHECK_EQUAL(info.is_mapped, suite_maps_teams() || info.size == 1);
    CHECK_EQUAL(ferry_team_port_of(team).key, info.is_mapped ? FERRY_PORT_KEY(suite_side()) : 0);
    CHECK((info.reason[0] == '\0') == (info.multicast != NULL));
    for (int member = 0; member < info.size; member++) {
        const void *address = ferry_team_address(team, member);
        CHECK(info.is_mapped || member == info.member
                  ? holds(address, BYTES, first_seed + (uint64_t)member, 0)
                  : !address);
    }
}

TEST_RANKS(members_see_each_others_buffers_in_the_order_given, 3)
{
    const int ranks[] = {2, 0, 1};
    ferry_team *team = make_team(rank, BYTES, (ferry_team_options){ranks, 3, .pointer = NULL});
    ferry_team *second = make_team(rank, BYTES, (ferry_team_options){ranks, 3, .pointer = NULL});
    const ferry_team_info info = team_info(team);
    const uint64_t id = ferry_team_port_of(team).id;
    uint64_t ids[3];
    CHECK_EQUAL(ranks[info.member], rank->id);
    CHECK(holds(info.buffer, BYTES, 0, 0));
    fill(info.buffer, BYTES, 1 + (uint64_t)info.member);
    CHECK_OK(ferry_allgather(rank->comm, &id, ids, sizeof(id)));
    CHECK(id != 0 && ids[0] == id && ids[1] == id && ids[2] == id && ferry_team_port_of(second).id != id);
    check_mapped(team, 1);
    CHECK_OK(ferry_team_status(team));
    CHECK_OK(ferry_team_destroy(team));
    CHECK_OK(ferry_team_destroy(second));
}

TEST_RANKS(disjoint_teams_are_made_at_once_without_rank_0, 4)
{
    const int pair[] = {1, 2};
    const bool is_paired = rank->id == 1 || rank->id == 2;
    ferry_team *team = NULL;
    if (rank->id != 0) {
        team = make_team(rank, BYTES,
                         (ferry_team_options){is_paired ? pair : &rank->id, 1 + is_paired, .pointer = NULL});
        fill(team_info(team).buffer, BYTES, (uint64_t)rank->id);
    }
    barrier(rank);
    if (team)
        check_mapped(team, is_paired ? 1 : 3);
    CHECK_OK(ferry_team_destroy(team));
}

TEST_RANKS(members_that_disagree_or_err_all_fail_and_can_go_on, 3)
{
    const int all[] = {0, 1, 2}, turned[] = {1, 0, 2}, twice[] = {0, 1, 2, 2};
    const bool is_odd = rank->id == 1;
    ferry_team_options options = {.side = suite_side()};
    ferry_team *team = NULL;
    CHECK_FAILS(ferry_team_create(rank->comm, BYTES + is_odd, &options, &team), FERRY_ERR_MISMATCH, "bytes");
    CHECK_FAILS(ferry_team_create(rank->comm, is_odd ? 0 : BYTES, &options, &team), FERRY_ERR_ARGUMENT,
                "bytes is 0");
    options = (ferry_team_options){is_odd ? turned : all, 3, suite_side(), NULL};
    CHECK_FAILS(ferry_team_create(rank->comm, BYTES, &options, &team), FERRY_ERR_MISMATCH, "ranks");
    options = (ferry_team_options){all, is_odd ? 2 : 3, suite_side(), NULL};
    CHECK_FAILS(ferry_team_create(rank->comm, BYTES, &options, &team), FERRY_ERR_MISMATCH, "ranks");
    options = (ferry_team_options){twice, is_odd ? 4 : 3, suite_side(), NULL};
    CHECK_FAILS(ferry_team_create(rank->comm, BYTES, &options, &team), FERRY_ERR_ARGUMENT, "twice");
    options = (ferry_team_options){.side = suite_side(), .pointer = is_odd ? (void *)16 : NULL};
    CHECK_FAILS(ferry_team_create(rank->comm, BYTES, &options, &team), FERRY_ERR_ARGUMENT, "rank 1: ");
    options = (ferry_team_options){.side = is_odd ? FERRY_SIDE_HOST : FERRY_SIDE_KERNEL};
    if (suite.has_gpu)
        CHECK_FAILS(ferry_team_create(rank->comm, BYTES, &options, &team), FERRY_ERR_MISMATCH, "side");
    CHECK(!team);
    CHECK_OK(ferry_team_destroy(make_team(rank, BYTES, (ferry_team_options){.ranks = NULL})));
}

static void check_unmapped(const struct rank *rank, void *pointer, const char *words)
{
    ferry_team *team = make_team(rank, BYTES, (ferry_team_options){.pointer = pointer});
    const ferry_team_info info = team_info(team);
    CHECK(!info.is_mapped && ferry_team_port_of(team).key == 0 && info.buffer == pointer);
    CHECK(strstr(info.reason, suite_maps_teams() ? words : ""));
    CHECK(!ferry_team_around(rank->comm, &(ferry_team_options){.side = suite_side(), .pointer = pointer}, 1));
    CHECK_OK(ferry_team_destroy(team));
}

TEST_RANKS(a_callers_buffer_is_mapped_if_all_can_be, 2)
{
    char *own = suite.gpu_posts ? alloc_data(rank, 2 * (size_t)BYTES) : alloc_host(rank, 2 * (size_t)BYTES);
    char *pageable = harness_alloc(BYTES, 1);
    check_unmapped(rank, own + rank->id, "alignment");
    if (suite.processes || suite.gpu_posts)
        check_unmapped(rank, rank->id == 1 ? pageable : own, "pageable");
    free(pageable);

    fill(own + 4, BYTES, 1 + (uint64_t)rank->id);
    ferry_team *team = make_team(rank, BYTES, (ferry_team_options){.pointer = own + 4});
    ferry_team *younger = make_team(rank, BYTES, (ferry_team_options){.pointer = own + 4});
    check_mapped(team, 1);
    ferry_team_options wanted = {.side = suite_side(), .pointer = own + 8};
    CHECK(ferry_team_around(rank->comm, &wanted, BYTES - 4) == (suite_maps_teams() ? team : NULL));
    CHECK(!ferry_team_around(rank->comm, &wanted, BYTES - 3));
    CHECK_OK(ferry_team_destroy(team));
    CHECK(ferry_team_around(rank->comm, &wanted, 1) == (suite_maps_teams() ? younger : NULL));
    wanted.ranks = &rank->id;
    wanted.rank_count = 1;
    CHECK(!ferry_team_around(rank->comm, &wanted, 1));
    CHECK_OK(ferry_team_destroy(younger));
}

TEST_RANKS(a_communicator_ends_its_teams_in_any_order, 3)
{
    ferry_team *first = make_team(rank, BYTES, (ferry_team_options){.ranks = NULL});
    ferry_team *second = make_team(rank, BYTES, (ferry_team_options){.ranks = NULL});
    if (rank->id == 1) {
        CHECK_OK(ferry_team_destroy(second));
        CHECK_OK(ferry_team_status(first));
    }
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

static void destroy_late(struct rank *rank)
{
    ferry_team *team = make_team(rank, BYTES, (ferry_team_options){.ranks = NULL});
    if (rank->id == 0) {
        CHECK_FAILS(ferry_team_destroy(team), FERRY_ERR_TIMEOUT, "rank 1 had not destroyed");
        CHECK_OK(ferry_send(rank->comm, 1, 0, NULL, 0));
    }
    while (rank->id == 1 && ferry_recv(rank->comm, 0, 0, NULL, 0, NULL) == FERRY_ERR_TIMEOUT)
        continue;
    CHECK_OK(ferry_team_destroy(team));
}

TEST(a_destroy_that_timed_out_can_be_repeated)
{
    ferry_options options = suite_options();
    if (suite.has_gpu || suite.is_network)
        test_skip("ranks would take longer than the deadline to start");
    options.timeout_ms = 1000;
    run_ranks(2, &options, destroy_late);
}

static uint64_t lost_members(const ferry_team *team)
{
    return __atomic_load_n(team_info(team).lost_members, __ATOMIC_ACQUIRE);
}

TEST_RANKS(an_abort_fails_the_teams_of_that_rank_only, 3)
{
    const int pair[] = {0, 1};
    ferry_team *all = make_team(rank, BYTES, (ferry_team_options){.ranks = NULL});
    ferry_team *two =
        rank->id < 2 ? make_team(rank, BYTES, (ferry_team_options){pair, 2, .pointer = NULL}) : NULL;
    barrier(rank);
    if (rank->id == 2) {
        CHECK_OK(ferry_comm_abort(rank->comm));
        CHECK_FAILS(ferry_team_status(all), FERRY_ERR_ABORTED, "aborted");
    } else {
        while (ferry_team_status(all) == FERRY_OK)
            test_sleep_ms(1);
        CHECK_FAILS(ferry_team_status(all), FERRY_ERR_PEER_GONE, "rank 2");
        CHECK_OK(ferry_team_status(two));
        CHECK(!suite_maps_teams() || lost_members(two) == 0);
    }
    CHECK(suite_maps_teams() ? lost_members(all) >> 2 == 1 : !team_info(all).lost_members);
    CHECK_OK(ferry_team_destroy(two));
    CHECK_OK(ferry_team_destroy(all));
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

/* Rank 1 considers rank 0 gone, as after a broken connection, and that report reaches rank 0 itself. */
TEST_RANKS(a_member_is_not_marked_as_lost_because_another_rank_reports_it, 2)
{
    ferry_team *own = make_team(rank, BYTES, (ferry_team_options){&rank->id, 1, .pointer = NULL});
    CHECK_OK(ferry_team_tie(own, open_to(rank, rank->peer)));
    barrier(rank);
    if (rank->id == 1)
        ferry_teams_lose(rank->comm, 0, FERRY_ERR_PEER_GONE);
    while (ferry_team_status(own) == FERRY_OK)
        test_sleep_ms(1);
    CHECK_EQUAL(lost_members(own), 0);
    barrier(rank);
    CHECK_OK(ferry_comm_abort(rank->comm));
    CHECK_EQUAL(lost_members(own), 1);
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}
