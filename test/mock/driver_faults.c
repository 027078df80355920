/*
 * Tests what only the mock driver can produce: calls that block or fail on request, and other GPU topologies.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "test/conformance/memory_kinds.h"
#include "test/mock/mock.h"

static void run_with_short_stuck_limit(int size, void (*body)(struct rank *))
{
    ferry_options options = suite_options();
    options.stuck_ms = 300;

    run_ranks(size, &options, body);
}

static void (*hold)(bool);
static const char *situation;

static void get_stuck(struct rank *rank)
{
    ferry_channel *bare = open_to(rank, rank->peer);
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 2000);
    if (rank->id == 0) {
        hold(true);
        CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, 1000, 0, 1000));
    }
    CHECK_OK(DO(bare, SIGNAL));
    CHECK_OK(DO(bare, WAIT, .value = 1));
    CHECK_STATUS(DO(channel, WAIT, .value = 1), rank->id == 0 ? FERRY_ERR_STUCK : FERRY_ERR_REMOTE);
    CHECK_FAILS(ferry_channel_status(channel), rank->id == 0 ? FERRY_ERR_STUCK : FERRY_ERR_REMOTE, situation);
    CHECK(strstr(ferry_last_error(), "if it waited or polled"));
    barrier(rank);
    hold(false);
    CHECK_OK(ferry_channel_close(channel));
    CHECK_OK(DO(bare, PUT_SIGNAL, data.ref, data.ref, 1000, 0, 1000));
    CHECK_OK(DO(bare, WAIT, .value = 1));
}

TEST(a_call_that_the_driver_blocks_fails_its_channel_and_names_the_remedy)
{
    hold = mock_hold_calls;
    situation = "cudaFree";
    run_with_short_stuck_limit(2, get_stuck);
}

TEST(a_copy_that_never_runs_fails_its_channel_and_names_the_remedy)
{
    hold = mock_hold_streams;
    situation = "first launch";
    run_with_short_stuck_limit(2, get_stuck);
}

static void block_the_staging_target(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer managed = share_kind(rank, MEMORY_MANAGED, 1000);
    const struct buffer host = share_kind(rank, MEMORY_PAGEABLE, 1000);
    ferry_channel *healthy = open_to(rank, rank->peer);
    mock_hold_calls(rank->id == 1);
    barrier(rank);
    if (rank->id == 0) {
        CHECK_OK(DO(channel, PUT_SIGNAL, managed.ref, managed.ref, .bytes = 1000));
        CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_STUCK);
        CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_STUCK,
                    "staging on rank 1: the driver has blocked");
        for (const uint64_t began = test_now_ms(); test_now_ms() - began < 300;) {
            CHECK_OK(DO(healthy, PUT, host.ref, host.ref, .bytes = 1000));
            CHECK_OK(DO(healthy, FLUSH));
        }
        CHECK_OK(DO(healthy, SIGNAL));
    } else {
        CHECK_STATUS(DO(channel, WAIT, .value = 1), FERRY_ERR_REMOTE);
        CHECK_OK(DO(healthy, WAIT, .value = 1));
    }
    mock_hold_calls(false);
}

TEST(an_owner_that_is_stuck_fails_the_staged_transfers_to_it)
{
    run_with_short_stuck_limit(2, block_the_staging_target);
}

static void block_a_signal(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_data(rank, 2000);
    mock_hold_streams(true);
    CHECK_OK(DO(channel, PUT, data.ref, data.ref, 1000, 0, 1000));
    test_sleep_ms(50);
    mock_hold_calls(true);
    CHECK_OK(DO(channel, SIGNAL));
    test_sleep_ms(50);
    mock_hold_streams(false);
    CHECK_STATUS(DO(channel, WAIT, .value = 1), FERRY_ERR_STUCK);
    mock_hold_calls(false);
}

TEST(a_signal_that_is_stuck_behind_a_completed_put_is_reported)
{
    run_with_short_stuck_limit(1, block_a_signal);
}

/* The copy thread waits for the stream before its own copy, for longer than the deadline. */
static void block_past_the_deadline(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_data(rank, 2000);
    const struct buffer host = share_kind(rank, MEMORY_PAGEABLE, 2000);
    CHECK_OK(ferry_proxy_stop(rank->comm));
    mock_hold_streams(true);
    CHECK_OK(DO(channel, PUT, data.ref, data.ref, 1000, 0, 1000));
    CHECK_OK(DO(channel, PUT, host.ref, host.ref, 1000, 0, 1000));
    CHECK_OK(ferry_proxy_start(rank->comm));
    CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_STUCK);
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_STUCK, "has not run a copy");
    CHECK_STATUS(ferry_channel_close(channel), FERRY_ERR_TIMEOUT);
    mock_hold_streams(false);
    CHECK_OK(ferry_channel_close(channel));
    channel = open_to(rank, 0);
    CHECK_OK(DO(channel, PUT, data.ref, data.ref, 1000, 0, 1000));
    CHECK_OK(DO(channel, FLUSH));
}

STRESS;
TEST(a_stall_that_outlasts_the_deadline_leaves_the_connection_usable)
{
    setenv("FERRY_TIMEOUT_MS", "2000", 1);
    run_with_short_stuck_limit(1, block_past_the_deadline);
}

static void block_with_long_queue(struct rank *rank)
{
    enum { HALF = 64 << 20 };
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_data(rank, 2 * (size_t)HALF);
    mock_hold_calls(true);
    for (int i = 0; i < 1000; i++)
        CHECK_OK(DO(channel, PUT, data.ref, data.ref, HALF, 0, HALF));
    CHECK_STATUS(DO(channel, WAIT, .value = 1, .timeout_ms = 20000), FERRY_ERR_STUCK);
    _exit(0);
}

TEST(a_long_queue_does_not_hide_a_stuck_driver)
{
    run_with_short_stuck_limit(1, block_with_long_queue);
}

TEST_RANKS(batches_are_not_written_over_until_the_gpu_has_run_them, 1)
{
    enum { ROUNDS = 40, PUTS = 400, BYTES = 8, HALF = ROUNDS * PUTS * 2 * BYTES };
    static unsigned char wanted[HALF];
    static struct step steps[PUTS];
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_data(rank, (size_t)2 * HALF);
    fill(data.base + HALF, HALF, 4);
    mock_hold_streams(true);
    for (uint64_t round = 0, at = 0; round < ROUNDS; round++) {
        const unsigned long launches = mock_count("cuLaunchKernel");
        for (size_t i = 0; i < PUTS; i++, at += (size_t)2 * BYTES) {
            steps[i] = (struct step){.op = PUT, data.ref, data.ref, at, HALF + at, BYTES};
            for (uint64_t byte = at; byte < at + BYTES; byte++)
                wanted[byte] = pattern_byte(4, byte);
        }
        CHECK_OK(ferry_proxy_stop(rank->comm));
        CHECK_OK(take_steps(rank, channel, steps, PUTS));
        CHECK_OK(ferry_proxy_start(rank->comm));
        while (round < 3 && mock_count("cuLaunchKernel") == launches)
            test_sleep_ms(1);
        CHECK(round > 0 || mock_count("cuLaunchKernel") == launches + 1);
    }
    mock_hold_streams(false);
    CHECK_OK(DO(channel, FLUSH));
    CHECK_EQUAL(first_difference(data.base, wanted, HALF), HALF);
}

static void exit_with_commands_queued(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer managed = share_kind(rank, MEMORY_MANAGED, 1000);
    mock_hold_streams(rank->id == 0);
    barrier(rank);
    if (rank->id == 1) {
        CHECK_OK(DO(channel, PUT, managed.ref, managed.ref, .bytes = 1000));
        test_sleep_ms(500);
        _exit(0);
    }
    test_sleep_ms(300);
    CHECK_STATUS(ferry_channel_close(channel), FERRY_ERR_TIMEOUT);
    mock_hold_streams(false);
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

TEST(a_close_waits_for_the_staging_commands_of_a_dead_peer)
{
    setenv("FERRY_TIMEOUT_MS", "1500", 1);
    setenv("FERRY_STUCK_MS", "never", 1);
    run_ranks(2, NULL, exit_with_commands_queued);
}

struct slice {
    ferry_comm *comm;
    ferry_region_blob blob;
};

static void *import_again_and_again(void *argument)
{
    const struct slice *slice = argument;
    for (int i = 0; i < 500; i++) {
        ferry_region *region = NULL;
        CHECK_OK(ferry_region_import(slice->comm, &slice->blob, &region));
        CHECK_OK(ferry_region_release(region));
    }
    return NULL;
}

/* The mock aborts if a pointer is imported twice. */
static void race_in_a_pool(struct rank *rank)
{
    struct slice slice = {.comm = rank->comm};
    ferry_region *region = NULL;
    pthread_t other;
    open_to(rank, rank->peer);
    CHECK_OK(ferry_region_register(rank->comm, allocate(rank, MEMORY_EXPORTABLE_POOL, 100), 100, &region));
    CHECK_OK(ferry_region_export(region, &slice.blob));
    CHECK_OK(ferry_send(rank->comm, rank->peer, 0, &slice.blob, sizeof(slice.blob)));
    CHECK_OK(ferry_recv(rank->comm, rank->peer, 0, &slice.blob, sizeof(slice.blob), NULL));
    CHECK(pthread_create(&other, NULL, import_again_and_again, &slice) == 0);
    import_again_and_again(&slice);
    CHECK(pthread_join(other, NULL) == 0 && mock_count("cuMemPoolImportPointer") == mock_count("cuMemFree"));
}

TEST(threads_can_import_and_release_one_pooled_allocation_at_once)
{
    run_ranks(2, NULL, race_in_a_pool);
}

static void use_every_word_twice(struct rank *rank)
{
    enum { CHANNELS = 65536 };
    ferry_channel **channels = harness_alloc(CHANNELS, sizeof(ferry_channel *));
    for (int i = 0; i < CHANNELS; i++)
        CHECK_OK(ferry_memory_channel_open(rank->comm, 0, NULL, NULL, &channels[i]));
    for (int i = 0; i < 100; i++)
        CHECK_OK(ferry_channel_close(channels[i]));
    CHECK_OK(ferry_memory_channel_open(rank->comm, 0, NULL, NULL, &channels[0]));
    _exit(0);
}

STRESS;
TEST(the_words_of_closed_memory_channels_are_used_again)
{
    run_ranks(1, NULL, use_every_word_twice);
}

static void fail_at_the_staging_target(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer managed = share_kind(rank, MEMORY_MANAGED, 1000);
    const struct buffer data = share_data(rank, 1000);
    if (rank->id == 1)
        mock_fail_for_good("cuMemcpyAsync");
    barrier(rank);
    if (rank->id == 0) {
        CHECK_OK(DO(channel, PUT_SIGNAL, managed.ref, data.ref, .bytes = 1000));
        CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_MEMORY);
        CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_MEMORY,
                    "staging on rank 1: cuMemcpyAsync failed");
    } else {
        CHECK_STATUS(DO(channel, WAIT, .value = 1), FERRY_ERR_REMOTE);
    }
}

TEST(an_owners_failed_copy_reaches_the_poster_and_gives_no_signal)
{
    setenv("FERRY_COPY", "engine", 1);
    run_ranks(2, NULL, fail_at_the_staging_target);
}

static void check_exchange(const struct rank *rank, ferry_channel *channel, struct buffer data, size_t half)
{
    fill(data.base, half, 1 + (uint64_t)rank->id);
    CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, half, 0, half));
    CHECK_OK(DO(channel, WAIT, .value = 1));
    CHECK(holds(data.base + half, half, 1 + (uint64_t)rank->peer, 0));
}

static void refuse_one_call(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 200000);
    mock_fail(situation, 0);
    check_exchange(rank, channel, data, 100000);
}

TEST(a_launch_that_the_driver_refuses_once_is_made_again)
{
    situation = "cuLaunchKernel";
    run_ranks(2, NULL, refuse_one_call);
}

TEST(a_store_that_the_driver_refuses_once_is_made_again)
{
    setenv("FERRY_COPY", "engine", 1);
    situation = "cuStreamBatchMemOp";
    run_ranks(2, NULL, refuse_one_call);
}

static void fail_each_step(struct rank *rank)
{
    enum { HALF = 3 << 20 };
    const struct {
        int kind;
        const char *call;
        unsigned after;
    } steps[] = {
        {MEMORY_MANAGED, NULL, 0}, /* makes the staging areas, which stay */
        {MEMORY_PLAIN, "cuIpcGetMemHandle", 0},
        {MEMORY_PLAIN, "cuIpcOpenMemHandle", 0},
        {MEMORY_SEGMENTS, "cuMemExportToShareableHandle", 1},
        {MEMORY_SEGMENTS, "cuMemAddressReserve", 0},
        {MEMORY_SEGMENTS, "cuMemImportFromShareableHandle", 1},
        {MEMORY_SEGMENTS, "cuMemMap", 1},
        {MEMORY_SEGMENTS, "cuMemSetAccess", 2},
        {MEMORY_EXPORTABLE_POOL, "cuMemPoolExportPointer", 0},
        {MEMORY_EXPORTABLE_POOL, "cuMemPoolImportFromShareableHandle", 0},
        {MEMORY_EXPORTABLE_POOL, "cuMemPoolSetAccess", 0},
        {MEMORY_EXPORTABLE_POOL, "cuMemPoolImportPointer", 0},
        {MEMORY_SEGMENTS, NULL, 0},
        {MEMORY_EXPORTABLE_POOL, NULL, 0},
    };
    ferry_channel *channel = open_to(rank, rank->peer);
    for (size_t i = 0; i < sizeof(steps) / sizeof(steps[0]); i++) {
        const unsigned long before = mock_outstanding();
        unsigned char *memory = allocate(rank, steps[i].kind, 2 * (size_t)HALF);
        ferry_region_info peers;
        if (steps[i].call)
            mock_fail(steps[i].call, steps[i].after);
        const struct buffer data = share(rank, memory, 2 * (size_t)HALF);
        CHECK_OK(ferry_region_query(data.region, channel, NULL, &peers));
        CHECK(!steps[i].call || (peers.way == FERRY_WAY_STAGED && strstr(peers.reason, steps[i].call)));
        check_exchange(rank, channel, data, HALF);
        unshare_kind(rank, steps[i].kind, data, 2 * (size_t)HALF);
        CHECK(i == 0 || mock_outstanding() == before);
    }
}

TEST(a_failure_at_any_step_of_sharing_falls_back_to_staging_and_leaks_nothing)
{
    run_ranks(2, NULL, fail_each_step);
}

static void map_slices(struct rank *rank)
{
    unsigned char *memory = allocate(rank, MEMORY_SEGMENTS, 1 << 20);
    open_to(rank, rank->peer);
    share(rank, memory, 8000);
    const unsigned long imports = mock_count("import fd");
    for (size_t i = 0; i < 100; i++)
        share(rank, memory + i, 8000);
    CHECK_EQUAL(mock_count("import fd"), imports);
    CHECK_EQUAL(mock_count("import fabric"), 0);
}

TEST(regions_in_the_same_segments_share_one_mapping_by_descriptors)
{
    run_ranks(2, NULL, map_slices);
}

TEST(within_a_node_descriptors_are_used_even_where_fabric_handles_work)
{
    setenv("MOCK_IMEX", "1", 1);
    run_ranks(2, NULL, map_slices);
}

static void run_out_of_descriptors(struct rank *rank)
{
    enum { HALF = 100 << 20 };
    ferry_channel *channel = open_to(rank, rank->peer);
    unsigned char *memory = harness_memory_alloc(MEMORY_SEGMENTS, 2 * (size_t)HALF);
    ferry_region_info peers;
    /* Rank 0 can raise its limit, and rank 1 cannot. */
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){180, rank->id == 0 ? 1000 : 180}) == 0);
    const struct buffer data = share(rank, memory, 2 * (size_t)HALF);
    CHECK_OK(ferry_region_query(data.region, channel, NULL, &peers));
    CHECK_EQUAL(peers.way, rank->id == 0 ? FERRY_WAY_STAGED : FERRY_WAY_DESCRIPTOR);
    CHECK(rank->id == 1 || strstr(peers.reason, "ulimit -n"));
    check_exchange(rank, channel, data, 5 << 20);
}

TEST(segments_leave_the_application_some_descriptors)
{
    run_ranks(2, NULL, run_out_of_descriptors);
}

static enum ferry_way expected_way;

static void use_a_limited_link(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 2000);
    ferry_region_info peers;
    CHECK_OK(ferry_region_query(data.region, channel, NULL, &peers));
    CHECK(peers.way == expected_way && strstr(peers.reason, situation));
    CHECK_OK(DO(channel, SIGNAL_WORD, data.ref, .value = 3));
    CHECK_OK(DO(channel, FLUSH));
    barrier(rank);
    CHECK_EQUAL(word_at(data.base), 3);
    check_exchange(rank, channel, data, 1000);
}

TEST(between_gpus_without_atomics_the_owner_adds)
{
    setenv("MOCK_GPUS", "2", 1);
    setenv("MOCK_PEER_ATOMICS", "0", 1);
    expected_way = FERRY_WAY_DESCRIPTOR;
    situation = "has no atomics";
    run_ranks(2, NULL, use_a_limited_link);
}

TEST(between_gpus_without_peer_access_all_is_staged)
{
    setenv("MOCK_GPUS", "2", 1);
    setenv("MOCK_PEER_ACCESS", "0", 1);
    expected_way = FERRY_WAY_STAGED;
    situation = "cuMemSetAccess";
    run_ranks(2, NULL, use_a_limited_link);
}
