/* Tests how port channels are opened, matched with the peer's end, failed and closed. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "core/channel/channel.h"
#include "test/conformance/ranks.h"

TEST_RANKS(a_channel_works_before_the_peer_opens_its_end, 2)
{
    const struct buffer data = share_data(rank, 8);
    if (rank->id == 0) {
        ferry_channel *channel = open_to(rank, 1);
        CHECK_OK(DO(channel, INLINE_SIGNAL, .to = data.ref, .bytes = 8, .value = 42));
        CHECK_OK(ferry_channel_close(channel));
    }
    barrier(rank);
    if (rank->id == 1) {
        ferry_channel *channel = open_to(rank, 0);
        CHECK_OK(DO(channel, WAIT, .value = 1));
        CHECK_EQUAL(word_at(data.base), 42);
        CHECK_STATUS(DO(channel, WAIT, .value = 1, .timeout_ms = FERRY_FOREVER), FERRY_ERR_CLOSED);
    }
    /* The next two opens match each other. */
    ferry_channel *next = open_to(rank, rank->peer);
    CHECK_OK(DO(next, SIGNAL));
    CHECK_OK(DO(next, WAIT, .value = 1));
}

TEST_RANKS(a_signal_is_delivered_though_the_peer_aborts_before_this_end_is_opened, 2)
{
    const struct buffer data = share_data(rank, 8);
    if (rank->id == 0) {
        ferry_channel *channel = open_to(rank, 1);
        CHECK_OK(DO(channel, INLINE_SIGNAL, .to = data.ref, .bytes = 8, .value = 42));
        CHECK_OK(DO(channel, FLUSH));
        CHECK_OK(ferry_comm_abort(rank->comm));
    } else {
        ferry_channel *channel = NULL;
        CHECK_STATUS(ferry_recv(rank->comm, 0, 0, NULL, 0, NULL), FERRY_ERR_PEER_GONE);
        channel = open_to(rank, 0);
        CHECK_OK(DO(channel, WAIT, .value = 1));
        CHECK_EQUAL(word_at(data.base), 42);
        CHECK_STATUS(DO(channel, WAIT, .value = 1), FERRY_ERR_PEER_GONE);
        CHECK_OK(DO(channel, SIGNAL));
        CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_PEER_GONE);
        CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_PEER_GONE, "rank 0");
        CHECK_OK(ferry_channel_close(channel));
        CHECK_STATUS(ferry_channel_open(rank->comm, 0, NULL, &channel), FERRY_ERR_PEER_GONE);
    }
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

TEST_RANKS(ends_are_matched_by_tag_and_then_by_order, 2)
{
    static const uint32_t tags[2][4] = {{7, 9, 7, UINT32_MAX}, {UINT32_MAX, 7, 7, 9}};
    static const uint64_t partner[2][4] = {{1, 3, 2, 0}, {3, 0, 2, 1}};
    ferry_channel *channels[4];
    for (uint32_t i = 0; i < 4; i++) {
        channels[i] = open_with(rank, rank->peer,
                                (ferry_channel_options){.tag = tags[rank->id][i], .connection = i % 2});
        for (uint32_t signal = 0; signal <= i; signal++)
            CHECK_OK(DO(channels[i], SIGNAL));
        CHECK_OK(DO(channels[i], FLUSH));
    }
    barrier(rank);
    for (int i = 0; i < 4; i++) {
        uint64_t count = 0;
        CHECK_OK(DO_GET(channels[i], &count, READ));
        CHECK_EQUAL(count, partner[rank->id][i] + 1);
    }
}

TEST_RANKS(eight_ranks_pass_data_round_a_ring, 8)
{
    const int before = (rank->id + rank->size - 1) % rank->size;
    ferry_channel *to_next = open_to(rank, rank->peer);
    ferry_channel *from_before = open_to(rank, before);
    const struct buffer data = share_data(rank, 2000);
    fill(data.base, 1000, (uint64_t)rank->id + 1);
    CHECK_OK(DO(to_next, PUT_SIGNAL, data.ref, data.ref, 1000, 0, 1000));
    /*
     * Eight ranks in one process have more streams than the GPU has queues, so no kernel may wait for
     * another.
     */
    CHECK_OK(DO(to_next, FLUSH_BEGIN));
    CHECK_OK(ferry_channel_close(to_next));
    barrier(rank);
    CHECK_OK(DO(from_before, POLL, .value = 1));
    CHECK(holds(data.base + 1000, 1000, (uint64_t)before + 1, 0));
}

TEST_RANKS(no_data_arrives_after_a_close, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 64 << 10);
    if (rank->id == 0) {
        struct step steps[] = {{.op = PUT_SIGNAL, data.ref, data.ref, .bytes = 64 << 10}, {.op = FLUSH}};
        int status = FERRY_OK;
        fill(data.base, 64 << 10, 1);
        while (status == FERRY_OK)
            status = take_steps(rank, channel, steps, 2);
        CHECK_STATUS(status, FERRY_ERR_CLOSED);
        CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_CLOSED, "rank 1");
    } else {
        CHECK_OK(DO(channel, WAIT, .value = 3));
        CHECK_OK(ferry_channel_close(channel));
        fill(data.base, 64 << 10, 0);
    }
    barrier(rank);
    CHECK(holds(data.base, 64 << 10, rank->id == 0, 0));
}

/* Rank 1 has a long queue of puts under way when one of the two aborts. */
static void abort_under_puts(struct rank *rank, int aborter)
{
    enum { PUTS = 30 };
    const size_t bytes =
        suite.is_slow_machine ? 128 << 10 : 4 << 20; /* all must land within an abort's 2 s */
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, bytes);
    struct step steps[PUTS];
    for (int i = 0; i < PUTS; i++)
        steps[i] = (struct step){.op = PUT_SIGNAL, data.ref, data.ref, .bytes = bytes};
    fill(data.base, bytes, rank->id == 1);
    barrier(rank);
    if (rank->id == 1) {
        CHECK_OK(take_steps(rank, channel, steps, PUTS));
        CHECK_OK(ferry_proxy_stop(rank->comm));
    }
    barrier(rank);
    if (rank->id == aborter)
        CHECK_OK(ferry_comm_abort(rank->comm));
    else
        CHECK_STATUS(ferry_barrier(rank->comm), FERRY_ERR_PEER_GONE);
    if (rank->id == 0) {
        CHECK_OK(ferry_channel_close(channel));
        CHECK_OK(ferry_region_release(data.region));
        fill(data.base, bytes, 0);
    }
    test_sleep_ms(200);
    CHECK(holds(data.base, bytes, rank->id == 1, 0));
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

TEST_RANKS(no_data_arrives_after_a_close_when_the_sender_has_aborted, 2)
{
    abort_under_puts(rank, 1);
}

TEST_RANKS(no_data_arrives_after_a_close_when_the_owner_has_aborted, 2)
{
    abort_under_puts(rank, 0);
}

TEST_RANKS(a_close_delivers_what_waits_in_a_stopped_proxys_fifo, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    if (rank->id == 0) {
        CHECK_OK(ferry_proxy_stop(rank->comm));
        CHECK_OK(DO(channel, SIGNAL));
        CHECK_OK(ferry_channel_close(channel));
    } else {
        CHECK_OK(DO(channel, WAIT, .value = 1));
    }
}

static int block_proxy(void *gate, ferry_channel *channel, const ferry_payload *payload, ferry_ticket ticket)
{
    (void)channel;
    (void)payload;
    (void)ticket;
    pthread_barrier_wait(gate);
    pthread_barrier_wait(gate);
    return FERRY_OK;
}

static void *open_to_rank_1(void *rank)
{
    return open_to(rank, 1);
}

/* While a handler holds up rank 1's proxy, that rank answers no request. */
TEST_RANKS(an_unresponsive_peer_does_not_delay_other_set_up_calls, 2)
{
    const ferry_channel_options on_host = {.poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    if (rank->id == 1) {
        pthread_barrier_t gate;
        ferry_handler handler;
        ferry_ticket ticket = {0};
        const ferry_port port = ferry_channel_port(open_with(rank, 1, on_host));
        pthread_barrier_init(&gate, NULL, 2);
        CHECK_OK(ferry_handler_add(rank->comm, block_proxy, &gate, &handler));
        CHECK_OK(ferry_call(&port, handler, &(ferry_payload){{0}}, &ticket));
        pthread_barrier_wait(&gate);
        CHECK_OK(ferry_send(rank->comm, 0, 0, NULL, 0));
        test_sleep_ms(1500);
        const uint64_t opened_at = test_now_ms();
        pthread_barrier_wait(&gate);
        CHECK_OK(ferry_ticket_wait(&port, ticket));
        CHECK_OK(ferry_send(rank->comm, 0, 0, &opened_at, sizeof(opened_at)));
        return;
    }
    pthread_t opener;
    ferry_region *region = NULL;
    uint64_t opened_at = 0;
    CHECK_OK(ferry_recv(rank->comm, 1, 0, NULL, 0, NULL));
    CHECK(pthread_create(&opener, NULL, open_to_rank_1, rank) == 0);
    test_sleep_ms(50);
    CHECK_OK(ferry_region_register(rank->comm, &opened_at, sizeof(opened_at), &region));
    CHECK_OK(ferry_channel_close(open_with(rank, 0, on_host)));
    CHECK_OK(ferry_region_release(region));
    const uint64_t done_at = test_now_ms();
    CHECK_OK(ferry_recv(rank->comm, 1, 0, &opened_at, sizeof(opened_at), NULL));
    CHECK(done_at < opened_at);
    CHECK(pthread_join(opener, NULL) == 0);
}

TEST_RANKS(a_flush_succeeds_after_the_peer_has_closed_and_left, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    CHECK_OK(rank->id == 0 ? DO(channel, SIGNAL) : DO(channel, WAIT, .value = 1));
    if (rank->id == 0) {
        CHECK_STATUS(ferry_recv(rank->comm, 1, 0, NULL, 0, NULL), FERRY_ERR_PEER_GONE);
        CHECK_OK(DO(channel, FLUSH));
    }
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

TEST_RANKS(a_transports_failure_reaches_both_ends_with_its_reason, 2)
{
    ferry_channel *channel = open_with(rank, rank->peer, (ferry_channel_options){.transport = "reorder"});
    struct reorder_link *link = reorder_newest_link();
    ferry_channel *other = open_with(rank, rank->peer, (ferry_channel_options){.connection = 1});
    const struct buffer data = share(rank, alloc_host(rank, 8), 8);
    if (rank->id == 0) {
        reorder_set_mode(link, REORDER_FAIL);
        CHECK_OK(DO(channel, INLINE_SIGNAL, .to = data.ref, .bytes = 8, .value = 1));
        CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_SYSTEM);
    } else {
        CHECK_STATUS(DO(channel, WAIT, .value = 1, .timeout_ms = FERRY_FOREVER), FERRY_ERR_REMOTE);
    }
    CHECK_FAILS(ferry_channel_status(channel), rank->id == 0 ? FERRY_ERR_SYSTEM : FERRY_ERR_REMOTE,
                "the cable is cut");
    CHECK_OK(DO(other, SIGNAL));
    CHECK_OK(DO(other, WAIT, .value = 1));
}

/* The case posts the trigger that a failed stream call's kernel would post, so it needs no GPU. */
TEST_RANKS(a_failed_stream_call_ends_the_peers_waits_after_the_earlier_signals, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    if (rank->id == 0) {
        ferry_channel *without_failure = open_to(rank, 0);
        CHECK_OK(DO(without_failure, RAW_SLOT, .value = FERRY_OPCODE_GIVE_UP));
        CHECK_STATUS(DO(without_failure, FLUSH), FERRY_ERR_TRIGGER);
        ferry_store_sys(&channel->proxy.words->stream_failure, (uint64_t)FERRY_ERR_TIMEOUT);
        CHECK_OK(DO(channel, SIGNAL));
        CHECK_OK(DO(channel, RAW_SLOT, .value = FERRY_OPCODE_GIVE_UP));
        CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_TIMEOUT);
    } else {
        CHECK_STATUS(DO(channel, WAIT, .value = 2), FERRY_ERR_REMOTE);
        CHECK_OK(DO(channel, WAIT, .value = 1));
    }
    CHECK_FAILS(ferry_channel_status(channel), rank->id == 0 ? FERRY_ERR_TIMEOUT : FERRY_ERR_REMOTE,
                "a call on a stream ended with FERRY_ERR_TIMEOUT");
}

static void close_a_stuck_channel(struct rank *rank)
{
    ferry_channel *channel = open_with(rank, 0, (ferry_channel_options){.transport = "reorder"});
    const struct buffer data = share(rank, alloc_host(rank, 8), 8);
    reorder_set_mode(reorder_newest_link(), REORDER_WITHHOLD);
    CHECK_OK(DO(channel, INLINE, .to = data.ref, .bytes = 8, .value = 5));
    CHECK_FAILS(ferry_region_release(data.region), FERRY_ERR_TIMEOUT, "releasing a region");
    CHECK_FAILS(ferry_channel_close(channel), FERRY_ERR_TIMEOUT, "closing a channel");
    reorder_set_mode(reorder_newest_link(), REORDER_RANDOM);
    CHECK_OK(ferry_channel_close(channel));
    CHECK_OK(ferry_region_release(data.region));
    CHECK_EQUAL(word_at(data.base), 5);
}

TEST(a_close_or_release_that_times_out_can_be_repeated)
{
    ferry_options options = suite_options();
    options.timeout_ms = 700;
    run_ranks(1, &options, close_a_stuck_channel);
}

static void *open_and_close(void *argument)
{
    const struct rank *rank = argument;
    char *memory = harness_alloc(64, 1);
    for (uint32_t i = 0; i < 40; i++) {
        ferry_region *region = NULL;
        ferry_channel *channel =
            open_with(rank, rank->peer, (ferry_channel_options){.tag = 1, .connection = i % 3});
        CHECK_OK(ferry_region_register(rank->comm, memory, 64, &region));
        CHECK_OK(ferry_channel_close(channel));
        CHECK_OK(ferry_region_release(region));
    }
    free(memory);
    return NULL;
}

TEST_RANKS(channels_and_regions_are_created_and_destroyed_during_traffic, 2)
{
    pthread_t threads[2];
    ferry_channel *channel = open_to(rank, rank->peer);
    for (int i = 0; i < 2; i++)
        CHECK(pthread_create(&threads[i], NULL, open_and_close, rank) == 0);
    stream_and_check(rank, channel, 4 * rank->rounds, 100, 1);
    for (int i = 0; i < 2; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

TEST_RANKS(a_port_table_finds_ports_by_peer_and_index, 3)
{
    const int other = (rank->id + 2) % 3;
    ferry_channel *channels[] = {open_to(rank, other), open_to(rank, rank->id), open_to(rank, other)};
    ferry_port_table table;
    CHECK_OK(ferry_port_table_create(rank->comm, channels, 3, FERRY_SIDE_HOST, &table));
    CHECK_EQUAL(ferry_port_count(&table, other), 2);
    CHECK_EQUAL(ferry_port_count(&table, rank->peer), 0);
    for (int i = 0; i < 3; i++) {
        const ferry_port port = ferry_channel_port(channels[i]);
        const ferry_port *found = ferry_port_find(&table, i == 1 ? rank->id : other, i == 2);
        CHECK(found && memcmp(found, &port, sizeof(port)) == 0);
    }
    CHECK(!ferry_port_find(&table, other, 2) && !ferry_port_find(&table, -1, 0) &&
          !ferry_port_find(&table, 3, 0));
    CHECK_OK(ferry_port_table_destroy(rank->comm, table));
    CHECK_FAILS(ferry_port_table_destroy(rank->comm, table), FERRY_ERR_ARGUMENT, "destroyed before");
}

TEST_RANKS(a_wrong_open_or_port_is_refused_with_a_reason, 1)
{
    ferry_channel *channel = NULL;
#define OPEN(peer, ...) \
    ferry_channel_open(rank->comm, peer, (&(ferry_channel_options){__VA_ARGS__}), &channel)
    CHECK_FAILS(OPEN(1, .tag = 0), FERRY_ERR_ARGUMENT, "allowed: 0 to 0");
    CHECK_FAILS(OPEN(0, .transport = "pigeon"), FERRY_ERR_ARGUMENT, "allowed: auto, cuda_ipc, shm");
    CHECK_FAILS(OPEN(0, .connection = 64), FERRY_ERR_ARGUMENT, "connection is 64");
    CHECK_FAILS(OPEN(0, .waiter = 3), FERRY_ERR_ARGUMENT, "waiter is 3");
    if (!suite.has_gpu) {
        CHECK_FAILS(OPEN(0, .poster = FERRY_SIDE_KERNEL), FERRY_ERR_UNSUPPORTED, "no GPU");
        CHECK_FAILS(OPEN(0, .transport = "CUDA_IPC"), FERRY_ERR_UNSUPPORTED, "cuda_ipc: ");
    }
    CHECK(channel == NULL);
    for (enum step_op op = PUT; op <= READ; op++)
        CHECK_STATUS(DO(channel, op), FERRY_ERR_PORT);
}

/* A kernel from an earlier release looks for the keys in these places, and finds another version there. */
_Static_assert(offsetof(ferry_port, fifo.key) == 0 && offsetof(ferry_port, waiter_key) == 68,
               "a port's keys must stay where they are");

TEST_RANKS(every_call_refuses_a_port_of_the_first_trigger_version, 1)
{
    const struct buffer data = share_with_workers(rank, 16);
    ferry_channel *channel = open_to(rank, 0);
    struct step *step = alloc_host(rank, sizeof(*step));
    struct take_steps_arguments arguments = {ferry_channel_port(channel), step, 1};
    arguments.port.fifo.key = arguments.port.waiter_key = 1U << 8 | (arguments.port.fifo.key & 0xff);
    fill(data.base, 8, 1);
    /* The direct path is open, and a signal is there to be taken. */
    CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, 8, 8, 0));
    CHECK_OK(DO(channel, FLUSH));
    for (enum step_op op = PUT; op <= READ; op++) {
        *step = (struct step){op, data.ref, data.ref, 8, 0, 8, .value = 1, .word = data.base};
        launch_run(&take_steps_kernel, (struct shape){suite.gpu_posts, 1, 1}, &arguments);
        CHECK_STATUS(step->status, FERRY_ERR_PORT);
    }
    CHECK_OK(DO(channel, FLUSH));
    CHECK_EQUAL(word_at(data.base + 8), 0);
    CHECK_OK(DO(channel, WAIT, .value = 1));
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
}

TEST_RANKS(a_closed_channels_port_does_not_signal_a_newer_channel, 1)
{
    const ferry_channel_options on_host = {.poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    ferry_channel *closed = open_with(rank, 0, on_host);
    const ferry_port stale = ferry_channel_port(closed);
    CHECK_OK(ferry_channel_close(closed));
    const ferry_port port = ferry_channel_port(open_with(rank, 0, on_host));
    CHECK_OK(ferry_signal(&stale));
    CHECK_OK(ferry_flush(&port));
    CHECK_STATUS(ferry_poll(&port, 1), FERRY_AGAIN);
}
