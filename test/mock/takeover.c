/* Tests who runs a batch of the copy queue when its launch is late, with a thread in a waiting kernel's
 * place. */
#include <stdio.h>
#include <stdlib.h>

#include "device/copy_launch.h"
#include "test/conformance/memory_kinds.h"
#include "test/mock/mock.h"

static unsigned long assisted;

/* As a kernel's flush does. */
static void flush_assisting(ferry_channel *channel)
{
    const ferry_port port = ferry_channel_port(channel);
    const uint64_t deadline = test_now_ms() + 30000;
    ferry_ticket ticket;
    int status;
    CHECK_OK(ferry_flush_begin(&port, &ticket));
    while ((status = ferry_ticket_test(&port, ticket)) == FERRY_AGAIN && test_now_ms() < deadline) {
        assisted += mock_assist(port.lookout);
        ferry_relax(1000);
    }
    CHECK_OK(status);
}

static void (*hold)(bool);

static void copy_every_kind(struct rank *rank)
{
    enum { BYTES = 300001, HALF = 1 << 19 };
    const int kinds[] = {FERRY_GPU,   MEMORY_PLAIN,  MEMORY_MANAGED,
                         MEMORY_POOL, MEMORY_PINNED, MEMORY_PAGEABLE};
    enum { COUNT = COUNT_OF(kinds) };
    ferry_channel *channel = open_to(rank, rank->peer);
    struct buffer buffers[COUNT];
    for (int i = 0; i < COUNT; i++) {
        buffers[i] = share_kind(rank, kinds[i], 2 * HALF);
        fill(buffers[i].base, BYTES, (uint64_t)i + 1);
    }
    const ferry_port port = ferry_channel_port(channel);
    const uint64_t deadline = test_now_ms() + 60000;
    for (int pair = 0; pair < COUNT * COUNT; pair++) {
        const struct buffer to = buffers[pair / COUNT], from = buffers[pair % COUNT];
        barrier(rank);
        hold(true);
        CHECK_OK(ferry_put_signal(&port, to.ref, HALF, from.ref, 0, BYTES));
        /* The peer's staged put needs this rank's GPU too. */
        int status;
        ferry_ticket ticket;
        CHECK_OK(ferry_flush_begin(&port, &ticket));
        while ((ferry_ticket_test(&port, ticket) == FERRY_AGAIN ||
                (status = ferry_poll(&port, 1)) == FERRY_AGAIN)) {
            CHECK(test_now_ms() < deadline);
            assisted += mock_assist(port.lookout);
            ferry_relax(1000);
        }
        CHECK_OK(status);
        hold(false);
        CHECK(holds(to.base + HALF, BYTES, (uint64_t)(pair % COUNT) + 1, 0));
    }
    CHECK(assisted > 0);
}

TEST(a_waiting_kernel_makes_the_copies_whose_calls_the_driver_blocks)
{
    hold = mock_hold_calls;
    run_ranks(2, NULL, copy_every_kind);
}

TEST(a_waiting_kernel_makes_the_copies_that_the_driver_does_not_run)
{
    hold = mock_hold_streams;
    run_ranks(2, NULL, copy_every_kind);
}

TEST(a_waiting_kernel_that_fills_every_sm_gets_its_copies)
{
    hold = mock_hold_sms;
    setenv("MOCK_GPUS", "2", 1);
    run_ranks(2, NULL, copy_every_kind);
}

/* More rounds than launches may be outstanding, and more than the queue has batches. */
static void put_beside_a_full_gpu(struct rank *rank)
{
    enum { ROUNDS = 100, BYTES = 100000 };
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 2 * BYTES);
    mock_hold_sms(true);
    for (uint64_t round = 1; round <= 2 * ROUNDS; round++) {
        mock_hold_sms(round <= ROUNDS);
        fill(data.base, BYTES, round);
        barrier(rank);
        CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, BYTES, 0, BYTES));
        CHECK_OK(DO(channel, FLUSH));
        CHECK_OK(DO(channel, WAIT, .value = 1));
        CHECK(holds(data.base + BYTES, BYTES, round, 0));
    }
}

TEST(between_gpus_the_copy_engine_makes_a_put_while_no_sm_is_free_and_nobody_waits)
{
    setenv("MOCK_GPUS", "2", 1);
    run_ranks(2, NULL, put_beside_a_full_gpu);
}

static void add_behind_a_put(struct rank *rank)
{
    const uint64_t sizes[] = {70000, 2 << 20};
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer word = share_data(rank, 8);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        const struct buffer data = share_data(rank, 2 * sizes[i]);
        fill(data.base, sizes[i], 1);
        barrier(rank);
        CHECK_OK(ferry_proxy_stop(rank->comm));
        mock_hold_sms(true);
        CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, sizes[i], 0, sizes[i]));
        CHECK_OK(DO(channel, ADD, word.ref, .value = 1));
        CHECK_OK(ferry_proxy_start(rank->comm));
        CHECK_OK(DO(channel, WAIT, .value = 1, .timeout_ms = 10000));
        mock_hold_sms(false);
        CHECK(holds(data.base + sizes[i], sizes[i], 1, 0));
        CHECK_OK(DO(channel, FLUSH));
        barrier(rank);
        CHECK_EQUAL(word_at(word.base), i + 1);
    }
}

TEST(an_add_that_finds_no_free_sm_does_not_hold_up_the_long_put_before_it)
{
    setenv("MOCK_GPUS", "2", 1);
    run_ranks(2, NULL, add_behind_a_put);
}

/* A late launch that did anything would add again, or write over the marker that follows each flush. */
static void race(struct rank *rank)
{
    enum { ROUNDS = 2000, BYTES = 70000, WORDS = 2 * BYTES + 32 };
    ferry_channel *channel = open_to(rank, 0);
    const ferry_port port = ferry_channel_port(channel);
    const struct buffer data = share_data(rank, WORDS + 16);
    const struct buffer host = share_kind(rank, FERRY_HOST, BYTES);
    uint64_t adds = 0, state = 1;
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        state = state * 6364136223846793005 + 1442695040888963407;
        /* The copy engine joins the race for the batches that go to the host and have no add. */
        const bool has_adds = state >> 63;
        unsigned char *target = has_adds ? data.base + BYTES : host.base;
        fill(data.base, BYTES, round);
        mock_hold_sms(true);
        CHECK_OK(ferry_put_signal(&port, has_adds ? data.ref : host.ref, has_adds ? BYTES : 0, data.ref, 0,
                                  BYTES));
        if (has_adds) {
            CHECK_OK(ferry_add(&port, data.ref, WORDS, 1));
            CHECK_OK(ferry_signal_word(&port, data.ref, WORDS + 8, 1));
            adds++;
        }
        const uint64_t release = ferry_now_ns() + (state >> 32) % 300000;
        while (ferry_now_ns() < release) {
            assisted += mock_assist(port.lookout);
            ferry_relax(1000);
        }
        mock_hold_sms(false);
        flush_assisting(channel);
        CHECK_OK(ferry_poll(&port, 1));
        CHECK(holds(target, BYTES, round, 0));
        fill(target, BYTES, 0);
        CHECK(word_at(data.base + WORDS) == adds && word_at(data.base + WORDS + 8) == adds);
        CHECK(holds(target, BYTES, 0, 0));
    }
    CHECK_STATUS(ferry_poll(&port, 1), FERRY_AGAIN);
    printf("# %lu pieces by the waiting thread\n", assisted);
    CHECK(assisted > 0);
}

TEST(a_takeover_that_races_with_the_late_launch_does_everything_once)
{
    run_ranks(1, NULL, race);
}

/* The waiting thread gets the first piece, which is the word, and the copy engine gets the rest. */
static void change_a_word_that_has_arrived(struct rank *rank)
{
    enum { BYTES = 100000, LONG = 64 };
    ferry_channel *channel = open_to(rank, 0);
    const ferry_port port = ferry_channel_port(channel);
    const struct buffer data = share_data(rank, BYTES);
    const struct buffer host = share_kind(rank, FERRY_HOST, LONG + BYTES);
    uint64_t *word = (uint64_t *)host.base;
    fill(data.base, BYTES, 1);
    CHECK_OK(ferry_proxy_stop(rank->comm));
    CHECK_OK(ferry_put(&port, host.ref, 0, data.ref, 0, sizeof(*word)));
    CHECK_OK(ferry_put(&port, host.ref, LONG, data.ref, 0, BYTES));
    mock_hold_sms(true);
    mock_hold_calls(true);
    CHECK_OK(ferry_proxy_start(rank->comm));
    for (const uint64_t deadline = test_now_ms() + 30000; !mock_assist(port.lookout); ferry_relax(1000))
        CHECK(test_now_ms() < deadline);
    CHECK(*word != 0);
    *word = 0;
    mock_hold_calls(false);
    CHECK_OK(ferry_flush(&port));
    mock_hold_sms(false);
    CHECK_EQUAL(*word, 0);
    CHECK(holds(host.base + LONG, BYTES, 1, 0));
}

TEST(the_copy_engine_does_not_repeat_a_word_that_a_waiting_kernel_has_written)
{
    run_ranks(1, NULL, change_a_word_that_has_arrived);
}

/* The two cases below set up moments that are too short to be met by chance. */
static struct ferry_copy_queue queue;
static struct ferry_claims claims;

TEST(a_batch_that_is_being_reported_gives_out_no_piece_of_the_next_in_its_place)
{
    uint32_t piece;
    queue.batches[0].header = (struct ferry_batch_header){.pieces = 1};
    queue.overdue = ferry_overdue_of(&queue.batches[0].header);
    CHECK(ferry_claim_piece(&queue, &claims, false, &piece) == &queue.batches[0]);
    queue.finished = 1;
    queue.batches[0].header =
        (struct ferry_batch_header){.number = FERRY_QUEUE_BATCHES, .turn = FERRY_QUEUE_BATCHES, .pieces = 2};
    CHECK(ferry_claim_piece(&queue, &claims, false, &piece) == NULL);
}

TEST(a_launch_stops_waiting_for_its_turn_once_the_copy_thread_has_given_up)
{
    const struct ferry_launch_header second = {{.number = 1, .turn = 1, .pieces = 1}, &queue, &claims, 1};
    CHECK_EQUAL(ferry_claim_rest(&second), FERRY_LAUNCH_IS_EARLY);
    queue.withdrawn_batches = queue.withdrawn_launches = FERRY_FOREVER;
    CHECK_EQUAL(ferry_claim_rest(&second), FERRY_LAUNCH_IS_NEEDLESS);
}

/* No kernel waits, so each queue keeps its overdue batch, as one that always has more would. */
static void call_for_two_queues(struct rank *rank)
{
    ferry_channel *channels[2];
    uint64_t called = 0;
    for (int i = 0; i < 2; i++)
        channels[i] = open_with(rank, 0, (ferry_channel_options){.connection = (uint32_t)i});
    const struct buffer data = share_data(rank, 3000);
    const struct ferry_lookout *lookout = ferry_channel_port(channels[0]).lookout;
    mock_hold_calls(true);
    for (uint64_t i = 0; i < 2; i++)
        CHECK_OK(DO(channels[i], PUT, data.ref, data.ref, 1000 * (i + 1), 0, 1000));
    for (uint64_t began = test_now_ms(), turns = 0; turns < 10; ferry_relax(1000)) {
        const uint64_t seen = ferry_load_sys(&lookout->overdue_queue);
        turns += seen != called;
        called = seen;
        CHECK(test_now_ms() - began < 20000);
    }
    for (int i = 0; i < 2; i++)
        flush_assisting(channels[i]);
    mock_hold_calls(false);
}

TEST(the_queues_of_two_proxy_threads_take_turns_at_the_waiting_kernels)
{
    setenv("FERRY_PROXY_THREADS", "2", 1);
    run_ranks(1, NULL, call_for_two_queues);
}
