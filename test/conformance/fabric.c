/*
 * Tests multi-node NVLink. The linker wraps the node token, so two ranks appear to be on two nodes and can
 * share memory only by fabric handles. The cases run wherever those handles work.
 */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/secret.h"
#include "test/conformance/memory_kernels.h"
#include "test/conformance/memory_kinds.h"
#include "test/conformance/pair.h"

/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's name for it */
struct ferry_token __wrap_ferry_node_token(void);

/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
struct ferry_token __wrap_ferry_node_token(void)
{
    return ferry_process_token();
}

static void try_fabric(void *unused)
{
    ferry_comm *comm = NULL;
    (void)unused;
    CHECK_OK(ferry_comm_create(NULL, &comm));
    _exit(kind_after(MEMORY_FABRIC_SEGMENTS - 1) != MEMORY_FABRIC_SEGMENTS);
}

static bool has_fabric(void)
{
    return test_wait(test_fork(try_fabric, NULL)) == 0;
}

static void run_in_fabric(void (*body)(struct rank *))
{
    if (!has_fabric())
        test_skip("fabric handles do not work here");
    run_ranks(2, NULL, body);
}

static void use_handles(struct rank *rank)
{
    enum { BYTES = 5 << 20 };
    const int kinds[] = {FERRY_GPU, MEMORY_FABRIC_SEGMENTS};
    ferry_channel *channel = open_to(rank, rank->peer);
    for (int i = 0; i < 2; i++) {
        const struct buffer data = share_kind(rank, kinds[i], 3 * (size_t)BYTES);
        ferry_region_info peers;
        CHECK_OK(ferry_region_query(data.region, channel, NULL, &peers));
        CHECK_EQUAL(peers.way, FERRY_WAY_FABRIC);
        fill(data.base, BYTES, 1 + (uint64_t)rank->id);
        barrier(rank);
        CHECK_OK(DO(channel, GET, data.ref, data.ref, 2 * (uint64_t)BYTES, 0, BYTES));
        CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, BYTES, 0, BYTES));
        CHECK_OK(DO(channel, WAIT, .value = 1));
        CHECK(holds(data.base + BYTES, BYTES, 1 + (uint64_t)rank->peer, 0));
        CHECK_OK(DO(channel, FLUSH));
        CHECK(holds(data.base + 2 * (size_t)BYTES, BYTES, 1 + (uint64_t)rank->peer, 0));
        unshare_kind(rank, kinds[i], data, 3 * (size_t)BYTES);
    }
}

TEST(puts_and_gets_cross_nodes_by_fabric_handles)
{
    run_in_fabric(use_handles);
}

static void refuse_fabric(struct rank *rank)
{
    ferry_channel *channel = NULL;
    CHECK_FAILS(ferry_channel_open(rank->comm, rank->peer, &(ferry_channel_options){.transport = "cuda_ipc"},
                                   &channel),
                FERRY_ERR_UNSUPPORTED, "the peer is on another node");
}

TEST(the_fabric_is_not_used_against_the_setting)
{
    setenv("FERRY_NVLINK_FABRIC", "no", true);
    run_in_fabric(refuse_fabric);
}

static void signal_early(struct rank *rank)
{
    ferry_channel *channel = rank->id == 0 ? open_to(rank, 1) : NULL;
    for (int i = 0; i < 100 && channel; i++)
        CHECK_OK(DO(channel, SIGNAL));
    CHECK_OK(channel ? DO(channel, FLUSH) : FERRY_OK);
    CHECK_OK(ferry_channel_close(channel));
    barrier(rank);
    if (rank->id == 1) {
        channel = open_to(rank, 0);
        CHECK_OK(DO(channel, POLL, .value = 100));
        CHECK_STATUS(DO(channel, WAIT, .value = 1), FERRY_ERR_CLOSED);
    }
}

TEST(bare_signals_cross_nodes_even_before_the_peer_has_opened)
{
    run_in_fabric(signal_early);
}

static void map_across(struct rank *rank)
{
    const struct buffer data = share_kind(rank, FERRY_GPU, 100);
    const ferry_memory_channel_options options = {.side = FERRY_SIDE_KERNEL};
    ferry_channel *channel = NULL;
    CHECK_OK(ferry_memory_channel_open(rank->comm, rank->peer, data.region, &options, &channel));
    struct step_in_memory_arguments step = {ferry_memory_channel_port(channel), SIGNAL, .value = 1,
                                            .times = 1,
                                            .results = alloc_host(rank, sizeof(struct worker_result))};
    fill(step.port.peer.base, 100, 1 + (uint64_t)rank->id);
    for (int i = 0; i < 2 && suite.gpu_posts; i++, step.op = WAIT) {
        launch_run(&step_in_memory_kernel, (struct shape){true, 1, 1}, &step);
        CHECK_OK(step.results->status);
    }
    barrier(rank);
    CHECK(holds(data.base, 100, 1 + (uint64_t)rank->peer, 0));
}

TEST(a_memory_channel_crosses_nodes)
{
    run_in_fabric(map_across);
}

static void try_other_kinds(struct rank *rank)
{
    enum { HALF = 70000 };
    const int kinds[] = {FERRY_HOST, MEMORY_PAGEABLE, MEMORY_PLAIN, MEMORY_SEGMENTS};
    /* The first is there before any channel, and is refused for a view. */
    const struct buffer early = share_kind(rank, MEMORY_PLAIN, 2 * HALF);
    ferry_view view;
    CHECK_FAILS(ferry_region_map(early.region, rank->peer, FERRY_SIDE_KERNEL, &view), FERRY_ERR_UNSUPPORTED,
                "fabric handle");
    ferry_channel *channel = open_to(rank, rank->peer);
    CHECK_HAS(ferry_channel_transport(channel), "cuda_ipc");
    exchange(rank, channel, early, HALF);
    unshare_kind(rank, MEMORY_PLAIN, early, 2 * HALF);
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        const struct buffer data = share_kind(rank, kinds[i], 2 * HALF);
        ferry_region_info peers;
        CHECK_OK(ferry_region_query(data.region, channel, NULL, &peers));
        CHECK(peers.way == FERRY_WAY_NETWORK || (peers.way == FERRY_WAY_STAGED && !is_on_host(kinds[i])));
        exchange(rank, channel, data, HALF);
        unshare_kind(rank, kinds[i], data, 2 * HALF);
    }
}

TEST(memory_without_a_fabric_handle_goes_by_a_network)
{
    run_in_fabric(try_other_kinds);
}

/* It reads the words itself, so that a CPU thread can stand in for a waiting kernel. */
static void await_signals(const ferry_channel *channel, uint64_t count)
{
    const struct ferry_source words = ferry_channel_port(channel).arrived;
    const uint64_t deadline_ms = test_now_ms() + 60000;
    while (__atomic_load_n(&words.gauge->count, __ATOMIC_ACQUIRE) + word_at(&words.behind->word[0]) +
               word_at(&words.behind->word[1]) <
           count)
        CHECK(test_now_ms() < deadline_ms);
}

static void alternate(struct rank *rank)
{
    enum { LONG = 1 << 20, PUTS = 8 };
    const int kinds[] = {FERRY_HOST, FERRY_GPU, MEMORY_PLAIN, FERRY_GPU};
    struct buffer data[COUNT_OF(kinds)];
    const struct buffer source = share_kind(rank, FERRY_GPU, LONG);
    fill(source.base, LONG, 5);
    for (enum ferry_side waiter = FERRY_SIDE_KERNEL; waiter <= FERRY_SIDE_HOST; waiter++) {
        ferry_channel *channel = open_with(rank, rank->peer, (ferry_channel_options){.waiter = waiter});
        for (size_t i = 0; i < COUNT_OF(kinds); i++)
            data[i] = share_kind(rank, kinds[i], 2 * (size_t)LONG);
        /* A signal that follows a short put over NVLink must not pass the long one before that. */
        for (size_t put = 0; put < PUTS; put++) {
            const struct buffer *to = &data[put % COUNT_OF(kinds)];
            const size_t offset = put / COUNT_OF(kinds) * LONG;
            const size_t bytes = put == 1 || put == 3 ? 8 : LONG;
            if (rank->id == 0) {
                CHECK_OK(DO(channel, PUT_SIGNAL, to->ref, source.ref, offset, 0, bytes));
                continue;
            }
            await_signals(channel, put + 1);
            CHECK(holds(to->base + offset + bytes - 8, 8, 5, bytes - 8) &&
                  holds(to->base + offset, bytes, 5, 0));
        }
        CHECK_OK(DO(channel, FLUSH));
        barrier(rank);
        for (size_t i = 0; i < COUNT_OF(kinds); i++)
            unshare_kind(rank, kinds[i], data[i], 2 * (size_t)LONG);
    }
}

TEST(a_signal_follows_its_puts_whichever_way_each_goes)
{
    run_in_fabric(alternate);
}

/* The two regions are mapped apart, and no signal stands between their puts in the copy queue. */
static void overwrite_through_a_slice(struct rank *rank)
{
    enum { BYTES = 9 << 20, SLICE = 2 << 20 };
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer source = share_kind(rank, FERRY_GPU, BYTES);
    const struct buffer whole = share_kind(rank, MEMORY_FABRIC_SEGMENTS, BYTES);
    const struct buffer slice = share(rank, whole.base + BYTES - SLICE, SLICE);
    struct step steps[] = {{PUT_SIGNAL, whole.ref, source.ref, .bytes = BYTES},
                           {PUT_SIGNAL, slice.ref, source.ref, .from_offset = 77, .bytes = SLICE},
                           {WAIT, .value = 2}};
    fill(source.base, BYTES, 1);
    CHECK_OK(take_steps(rank, channel, steps, COUNT_OF(steps)));
    CHECK(holds(slice.base, SLICE, 1, 77));
}

TEST(a_later_put_overwrites_an_earlier_one_through_another_region)
{
    run_in_fabric(overwrite_through_a_slice);
}

static void open_without_a_network(struct rank *rank)
{
    const struct buffer data = share_kind(rank, FERRY_GPU, 100);
    ferry_channel *channel = NULL;
    ferry_view view;
    CHECK_FAILS(ferry_channel_open(rank->comm, rank->peer,
                                   &(ferry_channel_options){.transport = "^verbs,ucx,libfabric,tcp"},
                                   &channel),
                FERRY_ERR_UNSUPPORTED, "cuda_ipc needs a network too");
    CHECK_OK(ferry_region_map(data.region, rank->peer, FERRY_SIDE_KERNEL, &view));
}

TEST(a_port_channel_between_nodes_needs_a_network_and_a_view_does_not)
{
    run_in_fabric(open_without_a_network);
}

static const char *expected_error;

static void fail_to_reach(struct rank *rank)
{
    ferry_channel *channel = NULL;
    CHECK_FAILS(ferry_channel_open(rank->comm, rank->peer, NULL, &channel), FERRY_ERR_UNSUPPORTED,
                expected_error);
}

TEST(without_an_imex_channel_another_node_is_out_of_reach)
{
    if (has_fabric())
        test_skip("fabric handles work here");
    expected_error = "fabric handles do not work here";
    run_ranks(2, NULL, fail_to_reach);
}

static void move_to_another_fabric(void)
{
    setenv("MOCK_IMEX", "77", 1);
}

TEST(a_node_in_another_fabric_is_out_of_reach)
{
    if (!getenv("MOCK_IMEX"))
        test_skip("only the mock driver has two fabrics on one machine");
    CHECK(pthread_atfork(NULL, NULL, move_to_another_fabric) == 0);
    expected_error = "in another NVLink";
    run_ranks(2, NULL, fail_to_reach);
}
