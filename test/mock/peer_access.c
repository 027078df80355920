/* Tests GPUs that lack peer access, are too far apart for it, or whose mappings do not work. */
#include <stdlib.h>

#include <ferry/collective.h>
#include <ferry/suspend.h>
#include <ferry/team_extension.h>

#include "test/conformance/teams.h"
#include "test/mock/mock.h"

enum { GPUS = 3, BYTES = 100000, LARGE = 4 << 20 };

static struct expectation {
    const char *refusal; /* words of the reason why GPU memory is not mapped, or NULL if it is */
    bool is_on_host;     /* the island's scratch memory */
} expected;

static void check_reason(const char *reason)
{
    CHECK(!expected.refusal || strstr(reason, expected.refusal));
}

static void check_port_channel(const struct rank *rank)
{
    ferry_channel *next = open_to(rank, rank->peer);
    ferry_channel *previous = open_to(rank, (rank->id + rank->size - 1) % rank->size);
    const struct buffer data = share_data(rank, 2 * BYTES);
    ferry_region_info peers;
    fill(data.base, BYTES, 1 + (uint64_t)rank->id);
    CHECK_OK(DO(next, PUT_SIGNAL, data.ref, data.ref, BYTES, 0, BYTES));
    CHECK_OK(DO(previous, WAIT, .value = 1));
    CHECK(holds(data.base + BYTES, BYTES, 1 + (uint64_t)(rank->id + rank->size - 1) % GPUS, 0));
    CHECK_OK(ferry_region_query(data.region, next, NULL, &peers));
    CHECK_EQUAL(peers.way == FERRY_WAY_STAGED, expected.refusal != NULL);
    check_reason(peers.reason);
    barrier(rank);
}

static void check_memory_channel(const struct rank *rank)
{
    const ferry_memory_channel_options options = {.tag = 7, .side = FERRY_SIDE_KERNEL};
    const struct buffer data = share_data(rank, BYTES);
    ferry_channel *channel = NULL;
    if (rank->id < 2) {
        const int status =
            ferry_memory_channel_open(rank->comm, 1 - rank->id, data.region, &options, &channel);
        CHECK_EQUAL(status != FERRY_OK, expected.refusal != NULL);
        check_reason(ferry_last_error());
    }
    barrier(rank);
}

static void check_teams(const struct rank *rank)
{
    const ferry_team_options options = {.side = FERRY_SIDE_KERNEL};
    ferry_team *team = make_team(rank, BYTES, options);
    const ferry_team_info on_gpu = team_info(team);
    CHECK_EQUAL(on_gpu.is_mapped, expected.refusal == NULL);
    check_reason(on_gpu.reason);
    CHECK_OK(ferry_team_destroy(team));

    CHECK_OK(ferry_team_create_on_host(rank->comm, BYTES, BYTES, &options, &team));
    CHECK_OK(ferry_team_extend(team));
    const uint64_t extension = ferry_team_extension(team).offset;
    fill((char *)ferry_team_address(team, rank->peer) + extension, BYTES, 1 + (uint64_t)rank->peer);
    barrier(rank);
    CHECK(holds((char *)team_info(team).buffer + extension, BYTES, 1 + (uint64_t)rank->id, 0));
    CHECK_OK(ferry_team_destroy(team));
}

static void check_coll(const struct rank *rank)
{
    void *data = alloc_data(rank, LARGE);
    ferry_coll *coll = NULL;
    ferry_team *team = NULL;
    ferry_coll_info info;
    ferry_coll_plan plan;
    const ferry_collective call = {.input = data, .output = data, .count = LARGE, .type = FERRY_U8};
    mock_skip_kernels();
    CHECK_OK(ferry_coll_create(rank->comm, NULL, &coll));
    CHECK_OK(ferry_coll_query(coll, &info));
    CHECK_EQUAL(info.islands, 1);
    CHECK_EQUAL(info.host_islands, expected.is_on_host);
    CHECK_OK(ferry_coll_register(coll, data, LARGE, &team));
    CHECK_OK(ferry_coll_explain(coll, &call, &plan));
    CHECK_EQUAL(plan.skips_scratch, !expected.is_on_host);
    CHECK_OK(ferry_coll_run(coll, &call, NULL));
    CHECK_OK(ferry_comm_suspend(rank->comm));
    CHECK_OK(ferry_comm_resume(rank->comm));
    CHECK_OK(ferry_coll_run(coll, &call, NULL));
    CHECK_OK(ferry_team_destroy(team));
    CHECK_OK(ferry_coll_destroy(coll));
}

static void check_all(struct rank *rank)
{
    check_coll(rank);
    check_teams(rank);
    check_port_channel(rank);
    check_memory_channel(rank);
}

static void run_with(const char *variable, const char *value, struct expectation expectation)
{
    setenv("MOCK_GPUS", "3", 0);
    setenv("FERRY_STAGING_SIZE", "256k", 1);
    setenv(variable, value, 1);
    expected = expectation;
    run_ranks(GPUS, NULL, check_all);
}

TEST(gpus_without_peer_access_exchange_through_the_host)
{
    run_with("MOCK_PEER_ACCESS", "0", (struct expectation){"cuMemSetAccess", true});
}

TEST(a_lack_of_peer_access_is_found_without_nvml)
{
    setenv("MOCK_NVML", "0", 1);
    run_with("MOCK_PEER_ACCESS", "0", (struct expectation){"cuMemSetAccess", true});
}

TEST(a_peer_mapping_that_loses_stores_is_not_used)
{
    run_with("MOCK_PEER_STORES", "0", (struct expectation){"a store through it was lost", true});
}

TEST(a_peer_mapping_that_leads_to_other_memory_is_not_used)
{
    run_with("MOCK_PEER_ROUTING", "0", (struct expectation){"a load through it gave wrong data", true});
}

TEST(peer_mappings_are_used_through_pci_switches)
{
    run_with("MOCK_PCI_ANCESTOR", "20", (struct expectation){NULL, false});
}

TEST(only_collectives_avoid_peer_mappings_through_a_cpu_by_default)
{
    run_with("MOCK_PCI_ANCESTOR", "30", (struct expectation){NULL, true});
}

TEST(the_p2p_level_allows_peer_mappings_across_sockets)
{
    setenv("FERRY_P2P_LEVEL", "sys", 1);
    run_with("MOCK_PCI_ANCESTOR", "50", (struct expectation){NULL, false});
}

TEST(the_p2p_level_limits_all_peer_mappings)
{
    setenv("FERRY_P2P_LEVEL", "nvl", 1);
    run_with("MOCK_PCI_ANCESTOR", "10", (struct expectation){"is pix, and FERRY_P2P_LEVEL allows nvl", true});
}

TEST(the_p2p_level_can_refuse_peer_mappings_within_one_gpu)
{
    setenv("MOCK_GPUS", "1", 1);
    run_with("FERRY_P2P_LEVEL", "none", (struct expectation){"FERRY_P2P_LEVEL is none", true});
}

static void check_two_islands(struct rank *rank)
{
    ferry_coll *coll = NULL;
    ferry_coll_info info;
    CHECK_OK(ferry_coll_create(rank->comm, NULL, &coll));
    CHECK_OK(ferry_coll_query(coll, &info));
    CHECK(info.islands == 2 && info.host_islands == 1);
    CHECK_OK(ferry_coll_destroy(coll));
}

TEST(rails_join_an_island_on_the_host_to_another)
{
    setenv("MOCK_GPUS", "3", 1);
    setenv("MOCK_PEER_STORES", "0", 1);
    setenv("FERRY_ISLAND_SIZE", "2", 1);
    setenv("FERRY_STAGING_SIZE", "256k", 1);
    run_ranks(GPUS, NULL, check_two_islands);
}

static int expected_islands;

static void check_island_count(struct rank *rank)
{
    ferry_coll *coll = NULL;
    ferry_coll_info info;
    CHECK_OK(ferry_coll_create(rank->comm, NULL, &coll));
    CHECK_OK(ferry_coll_query(coll, &info));
    CHECK_EQUAL(info.islands, expected_islands);
    CHECK_EQUAL(info.host_islands, 0);
    CHECK_OK(ferry_coll_destroy(coll));
}

static void run_without_shm(const char *variable, const char *value, int islands)
{
    setenv("MOCK_GPUS", "3", 1);
    setenv("FERRY_STAGING_SIZE", "256k", 1);
    setenv(variable, value, 1);
    ferry_options options = suite_options();
    CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "^shm"));
    expected_islands = islands;
    run_ranks(GPUS, &options, check_island_count);
}

TEST(without_peer_access_or_shm_each_gpu_is_an_island)
{
    run_without_shm("MOCK_PEER_ACCESS", "0", GPUS);
}

TEST(without_shm_far_gpus_map_each_other)
{
    run_without_shm("MOCK_PCI_ANCESTOR", "50", 1);
}

TEST(without_shm_the_p2p_level_still_keeps_far_gpus_apart)
{
    setenv("FERRY_P2P_LEVEL", "pxb", 1);
    run_without_shm("MOCK_PCI_ANCESTOR", "50", GPUS);
}

/* Rank 1's driver takes no work, and rank 0 has no free SM. */
static void map_beside_a_spinning_kernel(struct rank *rank)
{
    const struct buffer data = share_data(rank, BYTES);
    void (*hold)(bool) = rank->id == 0 ? mock_hold_sms : mock_hold_calls;
    ferry_view view;
    hold(true);
    barrier(rank);
    if (rank->id == 0) {
        CHECK_OK(ferry_region_map(data.region, 1, FERRY_SIDE_KERNEL, &view));
        CHECK_OK(ferry_region_unmap(data.region, 1));
    }
    barrier(rank);
    hold(false);
}

TEST(the_proof_of_a_peer_mapping_needs_no_sm_and_nothing_of_the_peers_driver)
{
    setenv("MOCK_GPUS", "2", 1);
    run_ranks(2, NULL, map_beside_a_spinning_kernel);
}

static void map_while_no_copy_runs(struct rank *rank)
{
    const struct buffer data = share_data(rank, BYTES);
    ferry_view view;
    mock_hold_streams(rank->id == 0);
    for (int peer = 1; peer < rank->size && rank->id == 0; peer++) {
        const int status = ferry_region_map(data.region, peer, FERRY_SIDE_KERNEL, &view);
        CHECK_STATUS(status, expected.refusal ? FERRY_ERR_UNSUPPORTED : FERRY_OK);
        check_reason(ferry_last_error());
        CHECK(status != FERRY_OK || ferry_region_unmap(data.region, peer) == FERRY_OK);
    }
    mock_hold_streams(false);
    barrier(rank);
}

STRESS;
TEST(the_proof_of_a_peer_mapping_has_a_deadline_of_its_own)
{
    setenv("MOCK_GPUS", "2", 1);
    setenv("MOCK_PEER_ATOMICS", "0", 1);
    setenv("FERRY_STAGING_SIZE", "256k", 1);
    expected.refusal = "did not finish in time";
    run_ranks(2, NULL, map_while_no_copy_runs);
}

STRESS;
TEST(a_proof_that_waits_behind_a_kernel_does_not_cost_nvlink)
{
    setenv("MOCK_GPUS", "3", 1);
    run_ranks(GPUS, NULL, map_while_no_copy_runs);
}

static void disagree_on_the_memory(struct rank *rank)
{
    const ferry_team_options options = {.side = FERRY_SIDE_KERNEL};
    const ferry_team_options with_pointer = {.pointer = alloc_host(rank, BYTES)};
    ferry_team *team = NULL;
    CHECK_STATUS(rank->id == 0 ? ferry_team_create_on_host(rank->comm, BYTES, 0, &options, &team)
                               : ferry_team_create(rank->comm, BYTES, &options, &team),
                 FERRY_ERR_MISMATCH);
    CHECK_STATUS(ferry_team_create_on_host(rank->comm, BYTES, 0, &with_pointer, &team), FERRY_ERR_ARGUMENT);
}

TEST(a_team_on_the_host_refuses_a_pointer_and_a_member_on_a_gpu)
{
    run_ranks(2, NULL, disagree_on_the_memory);
}
