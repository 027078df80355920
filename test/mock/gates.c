/*
 * Tests the proxy's half of a gate in GPU memory. The mock runs no kernel that posts, so the cases write what
 * such a kernel would.
 */
#include <stdlib.h>
#include <unistd.h>

#include "harness/driver.h"
#include "test/conformance/ranks.h"
#include "test/mock/mock.h"

static void store_on_gpu(uint64_t *word, uint64_t value)
{
    harness_copy(true, word, &value, sizeof(value));
}

static struct ferry_directory *directory_of(const ferry_port *port)
{
    return (struct ferry_directory *)word_at(&port->gate->directory);
}

/* Returns the generation. */
static uint64_t open_gate(const ferry_port *port, uint32_t inside)
{
    const uint64_t permit = ferry_acquire_sys(&directory_of(port)->permit);
    CHECK(permit != 0 && ferry_gate_generation(word_at(&port->gate->state)) < 0);
    ferry_store_sys(&directory_of(port)->opened, permit);
    store_on_gpu(&port->gate->state, permit << 32 | inside);
    return permit;
}

static void await_closing(const ferry_port *port)
{
    for (const uint64_t began = test_now_ms(); !(word_at(&port->gate->state) & FERRY_GATE_CLOSED);
         test_sleep_ms(1))
        CHECK(test_now_ms() - began < 20000);
}

static bool has_entry(const ferry_port *port, ferry_ref ref, uint32_t bytes)
{
    const struct ferry_pair *entry = &directory_of(port)->entries[FERRY_PEERS][ref.id % FERRY_GATE_SLOTS];
    return ferry_dirent_allows(ferry_load_pair_sys(entry), ref.id, 0, bytes, FERRY_MAY_ADD);
}

static ferry_channel *open_for_kernels(const struct rank *rank)
{
    return open_with(rank, rank->peer,
                     (ferry_channel_options){.poster = FERRY_SIDE_KERNEL, .waiter = FERRY_SIDE_KERNEL});
}

TEST_RANKS(a_release_at_the_owner_waits_for_the_peers_poster_to_leave_the_gate, 2)
{
    const ferry_port port = ferry_channel_port(open_for_kernels(rank));
    const struct buffer data = share_data(rank, 100);
    CHECK(port.gate && has_entry(&port, data.ref, 100) && !has_entry(&port, data.ref, 101));
    CHECK(ferry_load_sys(&((const struct ferry_grant *)word_at(&port.posters->grant))->signal) != 0);
    const uint64_t generation = rank->id == 0 ? open_gate(&port, 1) : 0;
    barrier(rank);
    if (rank->id == 1) {
        CHECK_OK(ferry_region_release(data.region));
        barrier(rank);
        return;
    }
    await_closing(&port);
    test_sleep_ms(50);
    CHECK(has_entry(&port, data.ref, 100));
    CHECK_EQUAL(ferry_load_sys(&directory_of(&port)->permit), 0);
    store_on_gpu(&port.gate->state, FERRY_GATE_CLOSED | generation << 32);
    barrier(rank);
    CHECK(!has_entry(&port, data.ref, 100));
    CHECK((uint8_t)open_gate(&port, 0) != (uint8_t)generation);
}

TEST_RANKS(a_kernels_direct_work_is_counted_up_to_the_close, 1)
{
    ferry_channel *channel = open_for_kernels(rank);
    const ferry_port port = ferry_channel_port(channel);
    ferry_channel_counters counters = {.direct.bytes = 0};
    ferry_counters all;
    CHECK_OK(ferry_observe(rank->comm, FERRY_OBSERVE_COUNTERS));
    open_gate(&port, 0);
    store_on_gpu(&port.posters->signals, 3);
    store_on_gpu(&port.posters->bytes, 40);
    for (const uint64_t began = test_now_ms(); counters.direct.bytes != 40;
         CHECK(test_now_ms() - began < 20000))
        CHECK_OK(ferry_channel_counters_query(channel, &counters));
    CHECK_EQUAL(counters.completed.signals, 3);
    store_on_gpu(&port.posters->bytes, 50);
    CHECK_OK(ferry_channel_close(channel));
    CHECK(word_at(&port.gate->state) & FERRY_GATE_CLOSED);
    CHECK_OK(ferry_counters_query(rank->comm, &all));
    CHECK_EQUAL(all.completed.bytes, 50);
}

TEST_RANKS(a_stop_and_an_abort_each_close_an_open_gate, 1)
{
    const ferry_port port = ferry_channel_port(open_for_kernels(rank));
    open_gate(&port, 0);
    CHECK_OK(ferry_proxy_stop(rank->comm));
    CHECK_EQUAL(ferry_load_sys(&directory_of(&port)->permit), 0);
    CHECK_OK(ferry_proxy_start(rank->comm));
    open_gate(&port, 0);
    ferry_comm_abort(rank->comm);
    await_closing(&port);
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

static void release_without_a_drain(struct rank *rank)
{
    ferry_channel *channel = open_for_kernels(rank);
    const ferry_port port = ferry_channel_port(channel);
    const struct buffer data = share_data(rank, 100);
    open_gate(&port, 1);
    mock_fail_for_good("cuLaunchKernel");
    CHECK_STATUS(ferry_region_release(data.region), FERRY_ERR_TIMEOUT);
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_MEMORY, "cannot be closed: cuLaunchKernel");
    CHECK(ferry_load_sys(port.flushed.failure) != 0 && ferry_gate_generation(word_at(&port.gate->state)) > 0);
    CHECK_STATUS(ferry_channel_close(channel), FERRY_ERR_TIMEOUT);
    DRIVER(DevicePrimaryCtxReset, 11000, 0);
    CHECK_OK(ferry_comm_destroy(rank->comm));
    _exit(0); /* the fixture's memory has gone with the context */
}

TEST(a_gate_that_the_driver_refuses_to_close_holds_up_a_release_until_the_context_has_ended)
{
    setenv("FERRY_TIMEOUT_MS", "1500", 1);
    run_ranks(1, NULL, release_without_a_drain);
}

STRESS;
TEST_RANKS(after_an_abort_no_close_or_release_succeeds_while_a_poster_is_inside_the_gate, 2)
{
    ferry_channel *channel = open_for_kernels(rank);
    const ferry_port port = ferry_channel_port(channel);
    const struct buffer data = share_data(rank, 100);
    const uint64_t generation = rank->id == 0 ? open_gate(&port, 1) : 0;
    ferry_comm *other = NULL;
    CHECK_OK(ferry_comm_split(rank->comm, 0, rank->id, NULL, &other));
    if (rank->id == 0) {
        CHECK_OK(ferry_comm_abort(rank->comm));
        await_closing(&port);
    }
    CHECK_OK(ferry_barrier(other));
    CHECK(ferry_channel_close(channel) != FERRY_OK);
    CHECK(ferry_region_release(data.region) != FERRY_OK);
    CHECK_OK(ferry_barrier(other));
    if (rank->id == 0)
        store_on_gpu(&port.gate->state, FERRY_GATE_CLOSED | generation << 32);
    /* The peer has used up its patience with the aborted rank. */
    const uint64_t deadline = test_now_ms() + 20000;
    while (ferry_channel_close(channel) != FERRY_OK)
        CHECK(test_now_ms() < deadline);
    while (ferry_region_release(data.region) != FERRY_OK)
        CHECK(test_now_ms() < deadline);
    CHECK_OK(ferry_barrier(other));
    CHECK_OK(ferry_comm_destroy(other));
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}
