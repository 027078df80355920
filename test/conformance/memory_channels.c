/* Tests memory channels, and mapped views of a peer's memory. */
#include <string.h>

#include "test/conformance/memory_kernels.h"
#include "test/conformance/memory_kinds.h"

enum { MOST_WORKERS = 256 };

static enum ferry_side side(void)
{
    return suite.gpu_posts ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
}

static bool transport_maps(void)
{
    return !suite.is_network && strcmp(suite.transport, "reorder") != 0;
}

static bool suite_maps(void)
{
    return transport_maps() && (suite.moves_gpu_memory || !suite.gpu_posts) && !suite.has_foreign_data;
}

#define TEST_MAPPED(name, size)                                              \
    static void name##_body(struct rank *rank);                              \
    TEST(name)                                                               \
    {                                                                        \
        if (!suite_maps())                                                   \
            test_skip("this set-up maps no memory for its producer to use"); \
        run_ranks(size, NULL, name##_body);                                  \
    }                                                                        \
    static void name##_body(struct rank *rank)

static ferry_channel *open_memory(const struct rank *rank, ferry_region *region, uint32_t tag)
{
    const ferry_memory_channel_options options = {tag, side(), NULL};
    ferry_channel *channel = NULL;
    CHECK_OK(ferry_memory_channel_open(rank->comm, rank->peer, region, &options, &channel));
    return channel;
}

static struct worker_result *results_of(const struct rank *rank)
{
    static _Thread_local struct worker_result *results;
    if (!results)
        results = alloc_host(rank, MOST_WORKERS * sizeof(*results));
    return results;
}

static unsigned many_workers(void)
{
    return suite.gpu_posts ? MOST_WORKERS : 3;
}

/* The sum of the counts, and the last status that was not FERRY_OK. */
static struct worker_result sum_up(const struct rank *rank, unsigned workers)
{
    struct worker_result sum = {FERRY_OK, 0};
    for (const struct worker_result *next = results_of(rank); next < results_of(rank) + workers; next++) {
        sum.status = next->status != FERRY_OK ? next->status : sum.status;
        sum.count += next->count;
    }
    return sum;
}

static struct worker_result step(const struct rank *rank, ferry_channel *channel, unsigned workers,
                                 struct step_in_memory_arguments arguments)
{
    arguments.port = ferry_memory_channel_port(channel);
    arguments.results = results_of(rank);
    arguments.times += arguments.times == 0;
    launch_run(&step_in_memory_kernel, (struct shape){suite.gpu_posts, 1, workers}, &arguments);
    return sum_up(rank, workers);
}

#define ALL(channel, ...) \
    step(rank, channel, many_workers(), (struct step_in_memory_arguments){.op = __VA_ARGS__})
#define ONE(channel, ...) step(rank, channel, 1, (struct step_in_memory_arguments){.op = __VA_ARGS__})

static void exchange(const struct rank *rank, bool by_packets)
{
    const struct buffer data = share_with_workers(rank, MEMORY_REGION_BYTES);
    const struct exchange_in_memory_arguments arguments = {
        ferry_memory_channel_port(open_memory(rank, data.region, 0)),
        data.base,
        (uint64_t)rank->id,
        rank->rounds,
        by_packets,
        results_of(rank)};
    ferry_counters counters;
    CHECK_OK(ferry_proxy_stop(rank->comm));
    barrier(rank);
    launch_run(&exchange_in_memory_kernel, (struct shape){suite.gpu_posts, 1, many_workers()}, &arguments);
    CHECK_OK(sum_up(rank, many_workers()).status);
    CHECK_EQUAL(sum_up(rank, many_workers()).count, 0);
    CHECK_OK(ferry_counters_query(rank->comm, &counters));
    CHECK_EQUAL(counters.triggers, 0);
}

TEST_MAPPED(a_crew_puts_and_gets_at_any_alignment_and_a_signal_is_ordered_after_it, 2)
{
    exchange(rank, false);
}

TEST_MAPPED(packets_carry_any_data_with_no_signal, 2)
{
    exchange(rank, true);
}

TEST_MAPPED(a_memory_semaphore_counts_each_signal_once_and_keeps_early_ones, 2)
{
    const uint64_t signals = 10 * (uint64_t)many_workers();
    ferry_channel *channel = rank->id == 0 ? open_memory(rank, NULL, 0) : NULL;
    CHECK_EQUAL(rank->id == 0 ? ALL(channel, SIGNAL, .times = 10).count : signals, signals);
    barrier(rank);
    if (rank->id == 0)
        return;
    channel = open_memory(rank, NULL, 0);
    CHECK_EQUAL(ONE(channel, READ).count, signals);
    CHECK_OK(ONE(channel, WAIT_UNTIL, .value = signals).status);
    CHECK_STATUS(ONE(channel, WAIT, .value = signals + 1, .timeout_ms = 20).status, FERRY_ERR_TIMEOUT);
    CHECK_STATUS(ONE(channel, WAIT, .value = FERRY_MAX_WAIT + 1).status, FERRY_ERR_ARGUMENT);
    CHECK_EQUAL(ALL(channel, WAIT, .value = 2, .times = 2).count, 2 * many_workers());
    const struct worker_result polls = ALL(channel, POLL, .value = 1, .times = 9);
    CHECK_EQUAL(polls.count, 6 * many_workers());
    CHECK_STATUS(polls.status, FERRY_AGAIN);
}

/* The peer keeps signalling a closed end, whose semaphore word a new channel could otherwise reuse. */
TEST_MAPPED(a_new_memory_channel_starts_at_zero_whatever_the_old_ones_do, 2)
{
    ferry_channel *old = NULL;
    for (uint64_t round = 1; round <= 12; round++) {
        ferry_channel *channel = open_memory(rank, NULL, 0);
        CHECK_OK(old ? ONE(old, SIGNAL).status : FERRY_OK);
        CHECK_OK(ferry_channel_close(old));
        CHECK_OK(ONE(channel, SIGNAL, .times = round).status);
        barrier(rank);
        CHECK_EQUAL(ONE(channel, READ).count, round);
        CHECK_OK(ONE(channel, POLL, .value = round).status);
        old = round % 2 == (uint64_t)rank->id ? channel : NULL;
        CHECK_OK(ferry_channel_close(old ? NULL : channel));
        barrier(rank);
    }
}

TEST_MAPPED(memory_and_port_channels_are_matched_apart_and_do_not_mix, 2)
{
    ferry_channel *port = rank->id == 0 ? open_to(rank, 1) : NULL;
    ferry_channel *memory = open_memory(rank, NULL, 0);
    ferry_port_table table;
    port = port ? port : open_to(rank, 0);
    CHECK_OK(ONE(memory, SIGNAL, .times = 2).status);
    CHECK_OK(DO(port, SIGNAL));
    CHECK_OK(ONE(memory, WAIT, .value = 2).status);
    CHECK_OK(DO(port, WAIT, .value = 1));
    CHECK_STATUS(DO(memory, SIGNAL), FERRY_ERR_PORT);
    CHECK_STATUS(ONE(port, SIGNAL).status, FERRY_ERR_PORT);
    CHECK_FAILS(ferry_port_table_create(rank->comm, &memory, 1, side(), &table), FERRY_ERR_ARGUMENT,
                "not a port channel");
    CHECK_FAILS(ferry_channel_open(rank->comm, rank->peer,
                                   &(ferry_channel_options){.share_semaphore = memory}, &port),
                FERRY_ERR_ARGUMENT, "must be a port channel");
}

TEST_MAPPED(a_bad_range_or_flag_is_refused_and_moves_nothing, 2)
{
    enum { BYTES = 1024 };
    const struct buffer data = share_with_workers(rank, BYTES);
    const struct buffer source = share_with_workers(rank, BYTES);
    ferry_channel *channel = open_memory(rank, data.region, 0);
    const struct step_in_memory_arguments cases[] = {
        {.op = PUT, .offset = 1, .bytes = BYTES},
        {.op = PUT, .offset = UINT64_MAX, .bytes = 2},
        {.op = GET, .offset = BYTES, .bytes = 1},
        {.op = PACKETS_PUT, .bytes = BYTES / 2 + 1, .value = 1},
        {.op = PACKETS_PUT, .bytes = UINT64_MAX, .value = 1},
        {.op = PACKETS_PUT, .offset = 8, .bytes = 8, .value = 1},
        {.op = PACKETS_PUT, .bytes = 8, .value = 0},
        {.op = PACKETS_WAIT, .offset = 8, .bytes = 8, .value = 1},
        {.op = PACKETS_WAIT, .bytes = 8, .value = 0},
    };
    fill(source.base, BYTES, 3);
    for (size_t i = 0; i < sizeof(cases) / sizeof(cases[0]); i++) {
        struct step_in_memory_arguments arguments = cases[i];
        arguments.own = source.base;
        const struct worker_result result = step(rank, channel, many_workers(), arguments);
        CHECK(result.status == FERRY_ERR_ARGUMENT && result.count == 0);
    }
    for (int i = 0; i < 4; i++) {
        const int ops[] = {PUT, GET, PACKETS_PUT, PACKETS_WAIT};
        CHECK_STATUS(ONE(channel, ops[i], .own = NULL, .bytes = 8, .value = 1).status, FERRY_ERR_ARGUMENT);
    }
    barrier(rank);
    CHECK(holds(data.base, BYTES, 0, 0) && holds(source.base, BYTES, 3, 0));
}

static void check_waits_end(const struct rank *rank, ferry_channel *channel, unsigned char *own, int ending)
{
    CHECK_STATUS(ONE(channel, PACKETS_WAIT, .own = own, .offset = 16, .bytes = 8, .value = 1).status, ending);
    CHECK_STATUS(ALL(channel, WAIT, .value = 2).status, ending);
    CHECK_OK(ONE(channel, WAIT, .value = 1).status);
    CHECK_STATUS(ONE(channel, POLL, .value = 1).status, ending);
    CHECK_STATUS(ferry_channel_status(channel), ending);
}

TEST_MAPPED(memory_channel_waits_end_at_a_deadline_a_close_and_an_abort, 2)
{
    const struct buffer data = share_with_workers(rank, 32);
    ferry_channel *closed = open_memory(rank, data.region, 1);
    ferry_channel *aborted = open_memory(rank, data.region, 2);
    CHECK_STATUS(
        ONE(closed, PACKETS_WAIT, .own = data.base, .offset = 16, .bytes = 8, .value = 1, .timeout_ms = 20)
            .status,
        FERRY_ERR_TIMEOUT);
    CHECK_OK(ONE(closed, SIGNAL).status);
    CHECK_OK(ONE(aborted, SIGNAL).status);
    barrier(rank);
    if (rank->id == 0)
        CHECK_OK(ferry_channel_close(closed));
    else
        check_waits_end(rank, closed, data.base, FERRY_ERR_CLOSED);
    CHECK_OK(rank->id == 0 ? ferry_recv(rank->comm, 1, 0, NULL, 0, NULL)
                           : ferry_send(rank->comm, 0, 0, NULL, 0));
    CHECK_OK(rank->id == 0 ? ferry_comm_abort(rank->comm) : FERRY_OK);
    check_waits_end(rank, aborted, data.base, rank->id == 0 ? FERRY_ERR_ABORTED : FERRY_ERR_PEER_GONE);
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

TEST_MAPPED(one_rank_owns_a_buffer_that_all_the_others_map, 3)
{
    enum { PART = 1000, BYTES = 3 * PART };
    const struct buffer data =
        share(rank, rank->id == 1 ? alloc_data(rank, BYTES) : NULL, rank->id == 1 ? BYTES : 0);
    ferry_view view;
    CHECK_OK(ferry_region_map(data.region, 1, suite.moves_gpu_memory ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST,
                              &view));
    CHECK_EQUAL(view.bytes, BYTES);
    fill((char *)view.base + (size_t)rank->id * PART, PART, 1 + (uint64_t)rank->id);
    barrier(rank);
    for (uint64_t writer = 0; writer < 3; writer++)
        CHECK(holds((rank->id == 1 ? data.base : (unsigned char *)view.base) + writer * PART, PART,
                    1 + writer, 0));
    CHECK_FAILS(ferry_region_release(data.region), FERRY_ERR_ARGUMENT, "ferry_region_unmap");
    CHECK_OK(ferry_region_unmap(data.region, 1));
    CHECK_FAILS(ferry_region_unmap(data.region, 1), FERRY_ERR_ARGUMENT, "is not mapped");
    CHECK_OK(ferry_region_release(data.region));
}

TEST_MAPPED(an_owners_release_waits_for_the_memory_channels_into_it, 2)
{
    const struct buffer data = share_with_workers(rank, 200);
    ferry_channel *channel = rank->id == 1 ? open_memory(rank, data.region, 0) : NULL;
    fill(data.base, 100, 4 * (uint64_t)rank->id);
    barrier(rank);
    if (rank->id == 0) {
        CHECK_OK(ferry_region_release(data.region));
        CHECK(holds(data.base + 100, 100, 4, 0));
        return;
    }
    test_sleep_ms(100);
    CHECK_FAILS(ferry_region_release(data.region), FERRY_ERR_ARGUMENT, "close the memory channel");
    CHECK_OK(ALL(channel, PUT, .offset = 100, .own = data.base, .bytes = 100).status);
    CHECK_OK(ferry_channel_close(channel));
}

TEST_RANKS(memory_that_cannot_be_mapped_is_refused_with_the_reason, 2)
{
    const bool maps = transport_maps();
    const struct buffer pageable = share_kind(rank, MEMORY_PAGEABLE, 8);
    const ferry_memory_channel_options on_host = {.side = FERRY_SIDE_HOST};
    ferry_channel *channel = NULL;
    ferry_view view;
    if (!maps || suite.processes) {
        const char *reason = maps ? "only if it is from ferry_alloc" : "maps no memory";
        CHECK_FAILS(ferry_region_map(pageable.region, rank->peer, FERRY_SIDE_HOST, &view),
                    FERRY_ERR_UNSUPPORTED, reason);
        CHECK_FAILS(ferry_memory_channel_open(rank->comm, rank->peer, pageable.region, &on_host, &channel),
                    FERRY_ERR_UNSUPPORTED, reason);
    }
    if (suite.moves_gpu_memory) {
        CHECK_FAILS(ferry_region_map(pageable.region, rank->id, FERRY_SIDE_KERNEL, &view),
                    FERRY_ERR_UNSUPPORTED, "a kernel cannot reach");
        CHECK_FAILS(ferry_region_map(share_kind(rank, FERRY_GPU, 8).region, rank->id, FERRY_SIDE_HOST, &view),
                    FERRY_ERR_UNSUPPORTED, "the host cannot reach");
    }
    CHECK_FAILS(ferry_region_map(pageable.region, 2, FERRY_SIDE_HOST, &view), FERRY_ERR_ARGUMENT,
                "no rank 2");
    unshare_kind(rank, MEMORY_PAGEABLE, pageable, 8);
}
