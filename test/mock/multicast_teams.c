/*
 * Tests setting up and tearing down multicast. The linker wraps the node token, so that a process can appear
 * to be on a node of its own.
 */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/secret.h"
#include "test/conformance/memory_kinds.h"
#include "test/conformance/teams.h"
#include "test/mock/mock.h"

enum { BYTES = 5000, GRANULARITY = 4 << 20 };

static bool is_on_its_own_node;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
struct ferry_token __real_ferry_node_token(void);
struct ferry_token __wrap_ferry_node_token(void);

struct ferry_token __wrap_ferry_node_token(void)
{
    return is_on_its_own_node ? ferry_process_token() : __real_ferry_node_token();
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static ferry_team *make_for_kernels(const struct rank *rank, size_t bytes, void *pointer)
{
    return make_team(rank, bytes, (ferry_team_options){.side = FERRY_SIDE_KERNEL, .pointer = pointer});
}

/* The first member puts the end of its buffer to all. `reason` is NULL where that must be by multicast. */
static void check_team(const struct rank *rank, ferry_team *team, const char *reason)
{
    const ferry_team_info info = team_info(team);
    const ferry_team_port port = ferry_team_port_of(team);
    const uint64_t last = info.bytes - BYTES;
    CHECK(info.is_mapped && !info.multicast == !!reason && !port.flags.multicast == !!reason);
    if (reason && !strstr(info.reason, reason))
        test_fail(__FILE__, __LINE__, "\"%s\" lacks \"%s\"", info.reason, reason);
    ferry_channel *channel = open_team_channel(team);
    CHECK(strcmp(ferry_channel_transport(channel), reason ? "fan-out" : "multicast") == 0);
    if (info.member == 0) {
        fill(port.own + last, BYTES, port.id);
        CHECK_OK(DO(channel, PUT_SIGNAL, ferry_team_ref(team), ferry_team_ref(team), last, last, BYTES));
    }
    CHECK_OK(DO(ferry_team_channel_member(channel, 0), WAIT, .value = 1));
    CHECK(holds(port.own + last, BYTES, port.id, 0));
    CHECK(holds(port.own_flags, FERRY_TEAM_FLAG_BYTES(port.size), 0, 0));
}

static void try_team(const struct rank *rank, size_t bytes, void *pointer, const char *reason)
{
    ferry_team *team = make_for_kernels(rank, bytes, pointer);
    check_team(rank, team, reason);
    CHECK_OK(ferry_team_destroy(team));
}

TEST_RANKS(a_step_that_fails_on_one_rank_makes_all_fall_back, 3)
{
    /* The calls before multicast's own are for the buffer and the flags, of this rank and the other two. */
    static const struct {
        const char *call;
        int rank;
        unsigned after;
    } steps[] = {{"cuMulticastGetGranularity", 2, 0},
                 {"cuMulticastCreate", 0, 0},
                 {"cuMemExportToShareableHandle", 0, 2},
                 {"cuMemImportFromShareableHandle", 1, 4},
                 {"cuMulticastAddDevice", 0, 0},
                 {"cuMulticastAddDevice", 2, 0},
                 {"cuMemRetainAllocationHandle", 1, 2},
                 {"cuMulticastBindMem", 1, 0},
                 {"cuMulticastBindMem", 2, 1},
                 {"cuMemAddressReserve", 0, 6},
                 {"cuMemMap", 1, 6},
                 {"cuMemSetAccess", 2, 6}};
    try_team(rank, BYTES, NULL, NULL);
    const unsigned long before = mock_outstanding();
    for (size_t i = 0; i < sizeof(steps) / sizeof(steps[0]); i++) {
        if (rank->id == steps[i].rank)
            mock_fail(steps[i].call, steps[i].after);
        try_team(rank, BYTES, NULL, steps[i].call);
        CHECK_EQUAL(mock_outstanding(), before);
    }
    try_team(rank, BYTES, NULL, NULL);
}

TEST_RANKS(two_hundred_teams_leave_nothing_behind, 2)
{
    try_team(rank, BYTES, NULL, NULL);
    barrier(rank);
    const unsigned long before = mock_outstanding();
    const int descriptors = test_count_descriptors();
    for (int i = 0; i < 200; i++) {
        ferry_team *team = make_for_kernels(rank, BYTES, NULL);
        CHECK(team_info(team).multicast);
        CHECK_OK(ferry_team_destroy(team));
    }
    barrier(rank);
    CHECK_EQUAL(mock_outstanding(), before);
    CHECK_EQUAL(test_count_descriptors(), descriptors);
    CHECK_EQUAL(mock_count("cuMulticastUnbind"), 2 * 201);
}

static void share_objects(struct rank *rank)
{
    const int pair[] = {0, 1}, turned[] = {2, 1, 0};
    ferry_team *first = make_for_kernels(rank, BYTES, NULL);
    ferry_team *second =
        make_team(rank, GRANULARITY + 1, (ferry_team_options){turned, 3, FERRY_SIDE_KERNEL, NULL});
    const void *place = team_info(first).multicast;
    check_team(rank, first, NULL);
    CHECK_OK(ferry_team_destroy(first));
    ferry_team *large = make_for_kernels(rank, 2 * (size_t)GRANULARITY, NULL);
    ferry_team *small = make_for_kernels(rank, BYTES, NULL);
    CHECK(team_info(small).multicast == place);
    check_team(rank, second, NULL);
    check_team(rank, large, NULL);
    check_team(rank, small, NULL);
    CHECK_EQUAL(mock_count("cuMulticastAddDevice"), 1);

    /* A failure in a shared object leaves its other teams alone. */
    if (rank->id == 1)
        mock_fail("cuMulticastBindMem", 1);
    try_team(rank, BYTES, NULL, "cuMulticastBindMem");
    check_team(rank, small, NULL);

    const ferry_team_options two = {pair, 2, FERRY_SIDE_KERNEL, NULL};
    if (rank->id < 2)
        check_team(rank, make_team(rank, BYTES, two), "CUDA_ERROR_OUT_OF_MEMORY");
    CHECK_OK(ferry_team_destroy(second));
    CHECK_OK(ferry_team_destroy(large));
    CHECK_OK(ferry_team_destroy(small));
    if (rank->id < 2)
        check_team(rank, make_team(rank, BYTES, two), NULL);
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
    CHECK_EQUAL(mock_count("cuMulticastUnbind"), mock_count("cuMulticastBindMem"));
}

TEST(teams_of_the_same_ranks_share_one_slot_until_the_last_has_gone)
{
    setenv("MOCK_SWITCH_SLOTS", "1", 1);
    run_ranks(3, NULL, share_objects);
}

TEST_RANKS(a_callers_buffer_is_bound_if_it_is_suitable, 2)
{
    size_t granularity = 0;
    char *own = alloc_data(rank, 3 * (size_t)GRANULARITY);
    CHECK_OK(ferry_team_granularity(rank->comm, &granularity));
    CHECK_EQUAL(granularity, GRANULARITY);
    try_team(rank, GRANULARITY + BYTES, own + GRANULARITY, NULL);
    try_team(rank, BYTES, own + (rank->id == 1 ? 4096 : 0), "rank 1: its buffer does not start");
    try_team(rank, BYTES, allocate(rank, MEMORY_PLAIN, BYTES), "cudaMalloc memory");
}

static void bind_segments(struct rank *rank)
{
    const size_t bytes = (4 << 20) + BYTES / 2;
    /* Segments start so far before the end of their first handle. */
    try_team(rank, bytes, allocate(rank, MEMORY_SEGMENTS, bytes + 4096) + 4096, NULL);
    CHECK(mock_count("cuMulticastBindMem") > 2);
}

TEST(a_buffer_of_several_segments_is_bound_segment_by_segment)
{
    setenv("MOCK_MULTICAST", "2", 1);
    run_ranks(2, NULL, bind_segments);
}

TEST_RANKS(a_members_channel_does_not_overtake_the_teams, 2)
{
    ferry_team *team = make_for_kernels(rank, BYTES, NULL);
    ferry_channel *channel = open_team_channel(team);
    ferry_channel *other = ferry_team_channel_member(channel, rank->peer);
    const ferry_ref all = ferry_team_ref(team);
    uint64_t ticket = 0;
    if (rank->id == 0) {
        fill(team_info(team).buffer, BYTES, 1);
        mock_hold_streams(true);
        CHECK_OK(DO(channel, PUT_SIGNAL, all, all, .bytes = BYTES));
        CHECK_OK(DO(channel, FLUSH_BEGIN));
        CHECK_OK(DO(other, SIGNAL));
        CHECK_OK(DO_GET(other, &ticket, FLUSH_BEGIN));
    }
    barrier(rank);
    if (rank->id == 1)
        CHECK_STATUS(DO(other, WAIT, .value = 1, .timeout_ms = 50), FERRY_ERR_TIMEOUT);
    barrier(rank);
    mock_hold_streams(false);
    CHECK_OK(rank->id == 1 ? DO(other, WAIT, .value = 2) : DO(other, TICKET_WAIT, .value = ticket));
    CHECK(holds(team_info(team).buffer, BYTES, 1, 0));
    CHECK_OK(ferry_team_destroy(team));
}

static void *release_streams_soon(void *unused)
{
    test_sleep_ms(100);
    mock_hold_streams(false);
    return unused;
}

/* The second member has no end of the channel, whose closing would wait for the put. */
TEST_RANKS(a_buffer_stays_bound_while_a_members_put_is_under_way, 2)
{
    void *own = alloc_data(rank, GRANULARITY);
    ferry_team *team = make_for_kernels(rank, BYTES, own);
    const ferry_ref all = ferry_team_ref(team);
    pthread_t releaser = 0;
    if (rank->id == 0) {
        ferry_channel *channel = open_team_channel(team);
        fill(own, BYTES, 1);
        mock_hold_streams(true);
        CHECK_OK(DO(channel, PUT, all, all, .bytes = BYTES));
        CHECK(pthread_create(&releaser, NULL, release_streams_soon, NULL) == 0);
    }
    CHECK_OK(ferry_team_destroy(team));
    CHECK(rank->id != 0 || pthread_join(releaser, NULL) == 0);
    CHECK(holds(own, BYTES, 1, 0));
}

/* One to each rank, for when they have no communicator. */
static int pipes[2][2];

static void tell_peer(const struct rank *rank)
{
    CHECK(write(pipes[rank->peer][1], "", 1) == 1);
}

static void await_peer(const struct rank *rank)
{
    char byte;
    CHECK(read(pipes[rank->id][0], &byte, 1) == 1);
}

static void store_after_a_member_gave_up(struct rank *rank)
{
    ferry_team *team = make_for_kernels(rank, BYTES, NULL);
    ferry_channel *channel = open_team_channel(team);
    barrier(rank);
    if (rank->id == 1) {
        await_peer(rank);
        CHECK_OK(ferry_comm_abort(rank->comm));
        CHECK_STATUS(ferry_comm_destroy(rank->comm), FERRY_ERR_TIMEOUT);
        tell_peer(rank);
        await_peer(rank);
    } else {
        const unsigned long launches = mock_count("cuLaunchKernel");
        mock_hold_streams(true);
        CHECK_OK(DO(channel, INLINE, ferry_team_ref(team), .value = 5, .bytes = 8));
        while (mock_count("cuLaunchKernel") == launches)
            test_sleep_ms(1);
        tell_peer(rank);
        await_peer(rank);
        mock_hold_streams(false);
        while (word_at(team_info(team).buffer) != 5)
            test_sleep_ms(1);
        tell_peer(rank);
        CHECK_OK(ferry_comm_destroy(rank->comm));
    }
    rank->comm = NULL;
}

/* The mock ends a process whose store reaches a member that has unbound its memory. */
STRESS;
TEST(a_buffer_stays_bound_when_a_destroy_gives_up_on_a_member)
{
    CHECK(pipe(pipes[0]) == 0 && pipe(pipes[1]) == 0);
    run_ranks(2, NULL, store_after_a_member_gave_up);
}

static void put_without_multimem(struct rank *rank)
{
    ferry_team *team = make_for_kernels(rank, BYTES, NULL);
    ferry_channel *channel = open_team_channel(team);
    const ferry_ref all = ferry_team_ref(team);
    char *own = team_info(team).buffer;
    CHECK(team_info(team).multicast && strcmp(ferry_channel_transport(channel), "fan-out") == 0);
    if (rank->id == 0) {
        fill(own + 8, BYTES - 8, 1);
        CHECK_OK(DO(channel, PUT, all, all, 8, 8, BYTES - 8));
        CHECK_OK(DO(channel, ADD, all, .value = 3)); /* which takes the rest of the copy kernel */
        CHECK_OK(DO(channel, SIGNAL));
    }
    CHECK_OK(DO(ferry_team_channel_member(channel, 0), WAIT, .value = 1));
    CHECK(word_at(own) == 3 && holds(own + 8, BYTES - 8, 1, 0));
}

TEST(a_build_without_multimem_instructions_puts_by_fan_out)
{
    setenv("MOCK_MULTIMEM", "0", 1);
    run_ranks(2, NULL, put_without_multimem);
}

static const char *reason;

static void fall_back_or_refuse(struct rank *rank)
{
    ferry_options options;
    ferry_team *team = NULL;
    CHECK_OK(ferry_comm_options(rank->comm, &options));
    if (options.multicast == 1)
        CHECK_FAILS(ferry_team_create(rank->comm, BYTES, NULL, &team), FERRY_ERR_UNSUPPORTED, reason);
    else
        try_team(rank, BYTES, NULL, reason);
    CHECK_EQUAL(mock_count("cuMulticastAddDevice"), 0);
}

static void run_without(const char *variable, const char *value, const char *words)
{
    setenv(variable, value, 1);
    reason = words;
    run_ranks(2, NULL, fall_back_or_refuse);
}

TEST(ranks_on_one_gpu_go_by_fan_out)
{
    run_without("MOCK_GPUS", "1", "shares a GPU");
}

TEST(multicast_can_be_turned_off)
{
    run_without("FERRY_MULTICAST", "no", "FERRY_MULTICAST is no");
}

TEST(multicast_can_be_required)
{
    setenv("FERRY_MULTICAST", "yes", 1);
    run_without("MOCK_MULTICAST", "0", "does not support multicast");
}

static void move_to_another_node(void)
{
    setenv("MOCK_NODE", "1", 1);
}

static void run_on_two_nodes(void (*body)(struct rank *))
{
    ferry_options options = suite_options();
    CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "auto"));
    is_on_its_own_node = true;
    CHECK(pthread_atfork(NULL, NULL, move_to_another_node) == 0);
    run_ranks(2, &options, body);
}

static void cross_by_fabric(struct rank *rank)
{
    try_team(rank, BYTES, NULL, NULL);
    CHECK_EQUAL(mock_count("import fd"), 0);
}

TEST(a_team_crosses_nodes_by_fabric_handles)
{
    setenv("MOCK_IMEX", "1", 1);
    run_on_two_nodes(cross_by_fabric);
}

static void stay_unmapped(struct rank *rank)
{
    const ferry_team_info info = team_info(make_for_kernels(rank, BYTES, NULL));
    CHECK(!info.is_mapped && !info.multicast && strstr(info.reason, "another node"));
}

TEST(without_a_fabric_a_team_across_nodes_is_not_mapped)
{
    run_on_two_nodes(stay_unmapped);
}
