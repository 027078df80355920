/*
 * Tests the FIFO: no trigger is lost, duplicated or reordered, even when it is tiny or full or its counters
 * wrap.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "test/conformance/ranks.h"

static void run_with_ring(int size, int64_t slots, uint64_t start, void (*body)(struct rank *))
{
    ferry_options options = suite_options();
    options.fifo_size = slots;
    options.counter_start = start;
    run_ranks(size, &options, body);
}

struct call_counts {
    uint64_t next[4096]; /* by worker */
    uint64_t calls, wrong;
};

static int count_slowly(void *context, ferry_channel *channel, const ferry_payload *payload,
                        ferry_ticket ticket)
{
    struct call_counts *counts = context;
    (void)channel;
    (void)ticket;
    counts->wrong += payload->word[FERRY_PAYLOAD_WORDS - 1] != counts->next[payload->word[0] % 4096]++;
    if (++counts->calls % 500 == 0)
        usleep(1000);
    return FERRY_OK;
}

static void post_from_many_producers(struct rank *rank)
{
    ferry_channel *channels[] = {open_to(rank, 0), open_to(rank, 0), open_to(rank, 0)};
    struct call_counts *counts = harness_alloc(1, sizeof(*counts));
    /* So many CPU threads take seconds, and the ring is the same for all transports. */
    const bool uses_many_threads =
        strcmp(suite.transport, "shm") == 0 && !TEST_IS_SANITIZED && !suite.is_slow_machine;
    struct workload_plan plan = {16, 250,
                                 uses_many_threads       ? 1000
                                 : suite.is_slow_machine ? 20
                                                         : 100,
                                 .times = 2, .step.op = CALL};
    CHECK_OK(ferry_handler_add(rank->comm, count_slowly, counts, &plan.step.handler));
    struct workload workload = workload_start(rank, 0, channels, 3, plan);
    CHECK_EQUAL(workload_finish(&workload, FERRY_OK), workload.workers * plan.times);
    CHECK_OK(ferry_handler_remove(rank->comm, plan.step.handler));
    CHECK_EQUAL(counts->calls, workload.workers * plan.times);
    CHECK_EQUAL(counts->wrong, 0);
    free(counts);

    /* Signals use a different path into the FIFO, on which a warp's lanes share a trigger. */
    plan = (struct workload_plan){16, 250, suite.is_slow_machine ? 10 : 50, .times = 3, .step.op = SIGNAL};
    workload = workload_start(rank, 0, channels, 3, plan);
    workload_finish(&workload, FERRY_OK);
    for (uint64_t i = 0; i < 3; i++) {
        CHECK_OK(DO(channels[i], FLUSH));
        CHECK_OK(DO(channels[i], POLL, .value = (workload.workers + 2 - i) / 3 * plan.times));
        CHECK_STATUS(DO(channels[i], POLL, .value = 1), FERRY_AGAIN);
    }
}

TEST(thousands_of_producers_pass_through_2_slots)
{
    run_with_ring(1, 2, 0, post_from_many_producers);
}

TEST(thousands_of_producers_pass_through_8_slots)
{
    run_with_ring(1, 8, UINT64_MAX - 1000, post_from_many_producers);
}

static int keep_payload(void *kept, ferry_channel *channel, const ferry_payload *payload, ferry_ticket ticket)
{
    (void)channel;
    (void)ticket;
    *(ferry_payload *)kept = *payload;
    return FERRY_OK;
}

/* A round takes 7 slots of a ring of 4, so over four rounds each trigger uses every slot. */
static void post_extremes(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_data(rank, 8);
    ferry_payload kept;
    ferry_handler handler;
    CHECK_OK(ferry_handler_add(rank->comm, keep_payload, &kept, &handler));
    for (int round = 0; round < 16; round++) {
        const int byte = round / 4 % 2 ? 0xff : 0;
        struct step steps[] = {{.op = CALL, .handler = handler},
                               {.op = INLINE, .to = data.ref, .bytes = 8, .value = byte ? UINT64_MAX : 0},
                               {.op = PUT_SIGNAL, data.ref, data.ref, .bytes = 0},
                               {.op = PUT_SIGNAL, data.ref, data.ref, 8, 8, .bytes = 0},
                               {.op = SIGNAL},
                               {.op = FLUSH},
                               {.op = POLL, .value = 3}};
        ferry_counters unused;
        memset(&steps[0].payload, byte, sizeof(kept));
        memset(&kept, 0x5a, sizeof(kept));
        fill(data.base, 8, 1);
        CHECK_OK(take_steps(rank, channel, steps, 7));
        CHECK_OK(ferry_counters_query(rank->comm, &unused)); /* a GPU's flush does not order this thread */
        CHECK(memcmp(&kept, &steps[0].payload, sizeof(kept)) == 0);
        CHECK_EQUAL(word_at(data.base), steps[1].value);
    }
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
}

TEST(all_zeros_all_ones_and_empty_puts_cross_a_lap)
{
    run_with_ring(1, 4, 0, post_extremes);
}

static void cross_the_wrap(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    uint64_t start = 0;
    uint64_t count = 0;
    CHECK_OK(DO_GET(channel, &start, READ));
    barrier(rank);
    stream_and_check(rank, channel, 40, 64, 2);
    for (int round = 0; round < 20; round++) {
        struct step steps[] = {{.op = SIGNAL}, {.op = FLUSH}, {.op = WAIT, .value = 1}};
        CHECK_OK(take_steps(rank, channel, steps, 3));
    }
    const uint64_t total = start + 20 + (rank->id == 1 ? 120 : 0);
    CHECK_OK(DO_GET(channel, &count, READ));
    CHECK_EQUAL(count, total);
    CHECK_OK(DO(channel, WAIT_UNTIL, .value = start));
    CHECK_STATUS(DO(channel, WAIT_UNTIL, .value = total + 1, .timeout_ms = 5), FERRY_ERR_TIMEOUT);
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
}

/* A semaphore's count is the sum of two words, so it starts at twice this. */
TEST(counts_run_across_2_to_the_31)
{
    run_with_ring(2, 8, ((uint64_t)1 << 30) - 5, cross_the_wrap);
}

TEST(counters_run_across_2_to_the_31)
{
    run_with_ring(2, 8, ((uint64_t)1 << 31) - 5, cross_the_wrap);
}

TEST(counters_run_across_2_to_the_32)
{
    run_with_ring(2, 8, ((uint64_t)1 << 32) - 5, cross_the_wrap);
}

TEST(counters_run_across_2_to_the_64)
{
    run_with_ring(2, 8, UINT64_MAX - 4, cross_the_wrap);
}

static void overfill(struct rank *rank)
{
    ferry_channel *channels[] = {open_to(rank, 0), open_to(rank, 0)};
    ferry_channel *late = NULL;
    struct workload_plan plan = {4, 64, 4, .times = 1,
                                 .step = {.op = WAIT, .value = 1, .timeout_ms = FERRY_FOREVER}};
    struct workload waiters = workload_start(rank, 0, &channels[1], 1, plan);
    plan = (struct workload_plan){4, 64, 8, .times = 1000, .step.op = SIGNAL};
    struct workload posters = workload_start(rank, 0, &channels[0], 1, plan);
    CHECK(workload_finish(&posters, FERRY_ERR_TIMEOUT) <= 8 * 32);
    CHECK_EQUAL(workload_finish(&waiters, FERRY_ERR_TIMEOUT), 0);
    CHECK_FAILS(ferry_channel_status(channels[1]), FERRY_ERR_TIMEOUT, "FIFO stayed full");
    CHECK_OK(ferry_proxy_start(rank->comm));
    CHECK_STATUS(DO(channels[0], FLUSH), FERRY_ERR_TIMEOUT);
    const ferry_channel_options same_ring = {.poster = suite.gpu_posts ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST};
    CHECK_FAILS(ferry_channel_open(rank->comm, 0, &same_ring, &late), FERRY_ERR_TIMEOUT, "FIFO stayed full");
}

TEST(a_push_that_times_out_releases_every_other_thread)
{
    ferry_options options = suite_options();
    options.fifo_size = 8;
    options.timeout_ms = 1500;
    options.proxy_autostart = false;
    run_ranks(1, &options, overfill);
}

static void fail_with_triggers_queued(struct rank *rank)
{
    ferry_channel *channels[] = {open_to(rank, 0), open_to(rank, 0)};
    CHECK_OK(DO(channels[0], SIGNAL));
    CHECK_OK(DO(channels[0], PUT, .bytes = 1));
    struct workload workload =
        workload_start(rank, 0, channels, 2, (struct workload_plan){2, 64, 8, 50, .step.op = FLUSH});
    CHECK_OK(ferry_proxy_start(rank->comm));
    CHECK_EQUAL(workload_finish(&workload, FERRY_ERR_TRIGGER), workload.workers / 2 * 50);
    /* What came before the bad trigger was delivered; what comes after is drained and dropped. */
    workload = workload_start(rank, 0, channels, 1, (struct workload_plan){2, 64, 8, 50, .step.op = SIGNAL});
    CHECK_EQUAL(workload_finish(&workload, FERRY_OK), workload.workers * 50);
    CHECK_OK(DO(channels[1], FLUSH));
    CHECK_OK(DO(channels[0], WAIT, .value = 1));
    CHECK_STATUS(DO(channels[0], WAIT, .value = 1, .timeout_ms = FERRY_FOREVER), FERRY_ERR_TRIGGER);
}

TEST(a_failed_channel_blocks_no_other)
{
    ferry_options options = suite_options();
    options.fifo_size = 8;
    options.proxy_autostart = false;
    run_ranks(1, &options, fail_with_triggers_queued);
}

/* Rank 0's connection to rank 1 completes nothing, while more than a FIFO's worth piles up on it. */
static void withhold_from_one_peer(struct rank *rank)
{
    enum { STUCK = 2000 };
    const struct buffer data = share(rank, alloc_host(rank, 8), 8);
    uint64_t ticket = 0;
    if (rank->id != 0) {
        ferry_channel *channel = open_to(rank, 0);
        if (rank->id == 1)
            barrier(rank);
        CHECK_OK(DO(channel, WAIT, .value = rank->id == 1 ? STUCK : 10));
        CHECK_EQUAL(word_at(data.base), rank->id == 1 ? STUCK / 2 : 9);
        if (rank->id == 2)
            barrier(rank);
        return;
    }
    ferry_channel *slow = open_with(rank, 1, (ferry_channel_options){.transport = "reorder"});
    struct reorder_link *link = reorder_newest_link();
    ferry_channel *quick = open_to(rank, 2);
    reorder_set_mode(link, REORDER_WITHHOLD);
    struct workload_plan plan = {1, 1, 1, STUCK / 2,
                                 .step = {.op = INLINE_SIGNAL, .to = data.ref, .bytes = 8}};
    struct workload workload = workload_start(rank, 1, &slow, 1, plan);
    workload_finish(&workload, FERRY_OK);
    CHECK_OK(DO_GET(slow, &ticket, FLUSH_BEGIN));
    for (uint64_t i = 0; i < 10; i++) {
        CHECK_OK(DO(quick, INLINE_SIGNAL, .to = data.ref, .bytes = 8, .value = i));
        CHECK_OK(DO(quick, FLUSH));
    }
    CHECK_STATUS(DO(slow, TICKET_TEST, .value = ticket), FERRY_AGAIN);
    barrier(rank);

    /* Past the backlog and the FIFO, posting waits. Nothing is lost. */
    workload = workload_start(rank, 1, &slow, 1, plan);
    test_sleep_ms(50);
    reorder_set_mode(link, REORDER_RANDOM);
    CHECK_EQUAL(workload_finish(&workload, FERRY_OK), STUCK / 2);
    CHECK_OK(DO(slow, FLUSH));
}

TEST(a_stuck_connection_delays_no_other)
{
    run_with_ring(3, 16, 0, withhold_from_one_peer);
}

/* The puts are all in the FIFO before the proxy polls it, so that it coalesces what it can. */
/* Now and then a put continues the last one's destination, or its source, or both. */
TEST_RANKS(puts_interleaved_across_channels_arrive_whether_coalesced_or_not, 2)
{
    enum { PUTS = 3000, CHANNELS = 3, SLICE = 32 * PUTS, BYTES = CHANNELS * SLICE };
    const struct buffer to = share_data(rank, BYTES);
    const struct buffer from = share_data(rank, BYTES);
    unsigned char *image = harness_alloc(BYTES, 1);
    ferry_port ports[CHANNELS];
    ferry_piece last[CHANNELS];
    uint64_t state = 1;
    for (int i = 0; i < CHANNELS; i++) {
        ports[i] = ferry_channel_port(
            open_with(rank, rank->peer, (ferry_channel_options){.poster = FERRY_SIDE_HOST}));
        last[i] = (ferry_piece){(uint64_t)i * SLICE, 0, 0};
    }
    fill(from.base, BYTES, 9);
    CHECK_OK(ferry_proxy_stop(rank->comm));
    for (int i = 0; i < PUTS; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        const uint64_t random = state >> 40;
        const ferry_port *port = &ports[random % CHANNELS];
        ferry_piece *piece = &last[random % CHANNELS];
        *piece =
            (ferry_piece){piece->to_offset + piece->bytes + (random >> 4 & 8),
                          piece->from_offset + piece->bytes + (random >> 8 & 8), 1 + (random >> 12 & 15)};
        CHECK_OK((random >> 16 & 15 ? ferry_put : ferry_put_signal)(port, to.ref, piece->to_offset, from.ref,
                                                                    piece->from_offset, piece->bytes));
        for (uint64_t j = 0; j < piece->bytes; j++)
            image[piece->to_offset + j] = pattern_byte(9, piece->from_offset + j);
    }
    CHECK_OK(ferry_proxy_start(rank->comm));
    for (int i = 0; i < CHANNELS; i++)
        CHECK_OK(ferry_flush(&ports[i]));
    barrier(rank);
    CHECK_EQUAL(first_difference(to.base, image, BYTES), BYTES);
    free(image);
}

TEST_RANKS(coalescing_stops_at_another_region_and_at_a_bad_range, 2)
{
    enum { PUTS = 900, BYTES = 8 * PUTS, OTHER = 400, BAD = 700 };
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer to = share_data(rank, BYTES);
    const struct buffer sources[] = {share_data(rank, BYTES), share_data(rank, BYTES)};
    struct step *steps = harness_alloc(PUTS, sizeof(*steps));
    unsigned char *image = harness_alloc(BYTES, 1);
    for (uint64_t i = 0; i < PUTS; i++) {
        const uint64_t at = i * 7 % PUTS * 8;
        steps[i] = (struct step){.op = PUT,
                                 to.ref,
                                 sources[i == OTHER].ref,
                                 i == BAD ? BYTES - 1 : at,
                                 8 * i,
                                 i % 101 == 1 ? 0 : 2 + i % 7};
        for (uint64_t j = 0; i < BAD && j < steps[i].bytes; j++)
            image[at + j] = pattern_byte(1 + (i == OTHER), 8 * i + j);
    }
    for (uint64_t i = 0; i < 2; i++)
        fill(sources[i].base, BYTES, 1 + i);
    CHECK_OK(ferry_proxy_stop(rank->comm));
    CHECK_OK(take_steps(rank, channel, steps, PUTS));
    CHECK_OK(ferry_proxy_start(rank->comm));
    CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_TRIGGER);
    barrier(rank);
    CHECK_EQUAL(first_difference(to.base, image, BYTES), BYTES);
    free(steps);
    free(image);
}
