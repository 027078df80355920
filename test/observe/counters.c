/* Tests that the counters add up to what was posted, and the log callback. */
#include "test/observe/report_reader.h"

#define CHECK_AMOUNTS(amounts, its_signals, its_bytes, its_tickets)                        \
    (CHECK_EQUAL((amounts).signals, its_signals), CHECK_EQUAL((amounts).bytes, its_bytes), \
     CHECK_EQUAL((amounts).tickets, its_tickets))

static ferry_channel_counters count(ferry_channel *channel)
{
    ferry_channel_counters counters;
    CHECK_OK(ferry_channel_counters_query(channel, &counters));
    return counters;
}

static ferry_counters count_all(const struct rank *rank)
{
    ferry_counters counters;
    CHECK_OK(ferry_counters_query(rank->comm, &counters));
    return counters;
}

enum { ROUNDS = 50, ROUND_STEPS = 6, ROUND_BYTES = 100 + 3 + 8 + 4 * 5 + 16, ROUND_SIGNALS = 3 };

static void post_rounds(const struct rank *rank, ferry_channel *channel, ferry_ref data)
{
    const struct step round[ROUND_STEPS] = {
        {PUT_SIGNAL, data, data, 1000, 0, .bytes = 100},
        {INLINE_SIGNAL, data, .to_offset = 1200, .bytes = 3},
        {ADD, data, .to_offset = 1208, .value = 1},
        {PUT_STRIDED, data, data, 1300, 0, 4, .strides = {5, 8, 8}},
        {GET, data, data, 1400, 0, .bytes = 16},
        {.op = SIGNAL},
    };
    struct step steps[ROUNDS * ROUND_STEPS];
    for (int i = 0; i < ROUNDS * ROUND_STEPS; i++)
        steps[i] = round[i % ROUND_STEPS];
    CHECK_OK(take_steps(rank, channel, steps, ROUNDS * ROUND_STEPS));
}

TEST_RANKS(a_channel_counts_what_is_in_the_fifo_and_what_has_completed, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    ferry_channel *other = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 2000);
    CHECK_OK(ferry_proxy_stop(rank->comm));
    post_rounds(rank, channel, data.ref);
    CHECK_OK(DO(other, SIGNAL));
    CHECK_EQUAL(count(channel).in_fifo, ROUNDS * ROUND_STEPS);
    CHECK_EQUAL(count(other).in_fifo, 1);
    CHECK_AMOUNTS(count(channel).posted, 0, 0, 0);
    CHECK_OK(ferry_proxy_start(rank->comm));
    CHECK_OK(DO(channel, FLUSH));
    const ferry_channel_counters counters = count(channel);
    CHECK_EQUAL(counters.in_fifo, 0);
    CHECK_AMOUNTS(counters.posted, ROUNDS * ROUND_SIGNALS, ROUNDS * ROUND_BYTES, 1);
    CHECK_AMOUNTS(counters.carried, ROUNDS * ROUND_SIGNALS, ROUNDS * ROUND_BYTES, 1);
    CHECK_AMOUNTS(counters.completed, ROUNDS * ROUND_SIGNALS, ROUNDS * ROUND_BYTES, 1);
    CHECK_AMOUNTS(counters.dropped, 0, 0, 0);
    CHECK_AMOUNTS(count(other).posted, 1, 0, 0);
}

static void withhold(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, 0);
    struct reorder_link *link = reorder_newest_link();
    const struct buffer data = share_data(rank, 2000);
    reorder_set_mode(link, REORDER_WITHHOLD);
    CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, 1000, 0, 100));
    const ferry_port port = ferry_channel_port(channel);
    ferry_ticket ticket = {0};
    CHECK_OK(ferry_flush_begin(&port, &ticket));
    CHECK_STATUS(ferry_ticket_wait_within(&port, ticket, 200000000), FERRY_ERR_TIMEOUT);
    while (count(channel).posted.tickets == 0)
        test_sleep_ms(1);
    CHECK_AMOUNTS(count(channel).posted, 1, 100, 1);
    CHECK_AMOUNTS(count(channel).carried, 0, 100, 0);
    CHECK_AMOUNTS(count(channel).completed, 0, 0, 0);
    reorder_set_mode(link, REORDER_FAIL);
    CHECK(DO(channel, FLUSH) != FERRY_OK);
    CHECK_AMOUNTS(count(channel).completed, 0, 0, 0);
    CHECK_EQUAL(count(channel).dropped.bytes, 100);
    CHECK_EQUAL(count(channel).dropped.signals, 1);
}

TEST(a_channel_tells_posted_from_carried_completed_and_dropped)
{
    if (strcmp(suite.transport, "reorder") != 0)
        test_skip("only the reorder transport withholds completions");
    if (suite.gpu_posts)
        test_skip("the host begins the flush");
    run_ranks(1, NULL, withhold);
}

static int answer_later(void *ticket, ferry_channel *channel, const ferry_payload *payload,
                        ferry_ticket given)
{
    (void)channel;
    (void)payload;
    *(ferry_ticket *)ticket = given;
    return FERRY_AGAIN;
}

TEST_RANKS(a_channel_shows_a_long_wait_until_soon_after_its_end, 1)
{
    ferry_channel *channel = open_to(rank, 0);
    ferry_ticket ticket;
    ferry_handler handler;
    CHECK_OK(ferry_handler_add(rank->comm, answer_later, &ticket, &handler));
    CHECK_OK(DO(channel, CALL, .handler = handler));
    CHECK_EQUAL(count(channel).awaited, FERRY_AWAITS_NOTHING);
    const uint64_t began = test_now_ms();
    struct workload workload =
        workload_start(rank, 0, &channel, 1, (struct workload_plan){2, 64, 2, 1, 0, {.op = FLUSH}});
    while (count(channel).waited_ms < 200)
        test_sleep_ms(5);
    CHECK_EQUAL(count(channel).awaited, FERRY_AWAITS_FLUSH);
    CHECK(count(channel).waited_ms <= test_now_ms() - began + 50);
    CHECK_OK(ferry_ticket_complete(channel, ticket, FERRY_OK));
    CHECK_EQUAL(workload_finish(&workload, FERRY_OK), workload.workers);
    for (const uint64_t ended = test_now_ms(); count(channel).awaited != FERRY_AWAITS_NOTHING;
         test_sleep_ms(5))
        CHECK(test_now_ms() - ended < 20000);
}

TEST_RANKS(the_proxy_counts_its_batches_only_while_that_is_switched_on, 1)
{
    ferry_channel *channel = open_with(rank, 0, (ferry_channel_options){.path = FERRY_PATH_PROXY});
    const struct buffer data = share_data(rank, 2000);
    for (unsigned turn = 0; turn < 3; turn++) {
        CHECK_OK(ferry_observe(rank->comm, turn == 1 ? FERRY_OBSERVE_COUNTERS : 0));
        post_rounds(rank, channel, data.ref);
        CHECK_OK(DO(channel, FLUSH));
        const ferry_counters counters = count_all(rank);
        const uint64_t counted = turn > 0;
        CHECK_EQUAL(counters.triggers, (turn + 1) * (ROUNDS * ROUND_STEPS + 1));
        CHECK_AMOUNTS(counters.completed, counted * ROUNDS * ROUND_SIGNALS, counted * ROUNDS * ROUND_BYTES,
                      counted);
        CHECK_EQUAL(counters.busy_ns > 0, counted);
        CHECK(counters.batches <= counted * (ROUNDS * (ROUND_STEPS + 1) + 1));
        CHECK(counters.batches * counters.largest_batch >= counted * (ROUNDS * ROUND_STEPS + 1));
    }
}

TEST_RANKS(direct_work_is_counted_only_while_counting_is_switched_on, 1)
{
    ferry_channel *channel = open_to(rank, 0);
    const struct buffer data = share_data(rank, 2000);
    for (unsigned turn = 0; turn < 3; turn++) {
        CHECK_OK(ferry_observe(rank->comm, turn == 1 ? FERRY_OBSERVE_COUNTERS : 0));
        CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, 1000, 0, 100));
        CHECK_OK(DO(channel, FLUSH));
        const uint64_t counted = turn > 0;
        CHECK_AMOUNTS(count_all(rank).completed, counted, counted * 100, counted);
    }
    check_direct(channel, count(channel).direct.bytes, 300);
}

TEST_RANKS(a_teams_channel_counts_for_all_members, 3)
{
    ferry_team *team = make_team(rank, 64, (ferry_team_options){.ranks = NULL});
    ferry_channel *channel = open_team_channel(team);
    CHECK_OK(DO(channel, SIGNAL));
    CHECK_OK(DO(channel, FLUSH));
    CHECK_EQUAL(count(channel).completed.signals, 3);
}

static void check_refusals(struct rank *rank)
{
    ferry_channel_counters counters;
    char *text = NULL;
    CHECK_FAILS(ferry_observe(NULL, 0), FERRY_ERR_ARGUMENT, "comm");
    CHECK_FAILS(ferry_observe(rank->comm, 8), FERRY_ERR_ARGUMENT, "observations is 0x8");
    CHECK_FAILS(ferry_channel_counters_query(NULL, &counters), FERRY_ERR_ARGUMENT, "channel");
    CHECK_FAILS(ferry_channel_counters_query(open_to(rank, 0), NULL), FERRY_ERR_ARGUMENT, "counters");
    CHECK_FAILS(ferry_hang_report(NULL, &text), FERRY_ERR_ARGUMENT, "comm");
    CHECK_FAILS(ferry_hang_report(rank->comm, NULL), FERRY_ERR_ARGUMENT, "text");
    CHECK_FAILS(ferry_longest_wait_query(NULL, &(uint64_t){0}), FERRY_ERR_ARGUMENT, "comm");
    CHECK_FAILS(ferry_longest_wait_query(rank->comm, NULL), FERRY_ERR_ARGUMENT, "waited_ms");
    CHECK_FAILS(ferry_trace_write(rank->comm, NULL), FERRY_ERR_ARGUMENT, "FERRY_TRACE is not set");
    CHECK_FAILS(ferry_trace_write(rank->comm, "unwritten.json"), FERRY_ERR_ARGUMENT, "has never been on");
    CHECK_FAILS(ferry_log_set_callback((enum ferry_log_level)4, NULL, NULL), FERRY_ERR_ARGUMENT,
                "level is 4");
    const ferry_range none = ferry_range_begin(NULL, NULL);
    ferry_range_end(&none);
    ferry_range_end(NULL);
}

TEST(wrong_arguments_are_named)
{
    run_ranks(1, NULL, check_refusals);
}

static void keep_line(void *lines, enum ferry_log_level level, const char *line)
{
    ((int *)lines)[level] += strstr(line, "with tag 0 failed") != NULL;
}

static void fail_a_channel(const struct rank *rank)
{
    ferry_channel *channel = open_to(rank, 0);
    CHECK_OK(DO(channel, PUT, .bytes = 1));
    CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_TRIGGER);
    CHECK_STATUS(ferry_channel_status(channel), FERRY_ERR_TRIGGER);
    CHECK_OK(ferry_channel_close(channel));
}

/* The suite's FERRY_LOG is `error`. */
TEST_RANKS(the_log_callback_has_a_level_of_its_own, 1)
{
    int lines[FERRY_LOG_DEBUG + 1] = {0};
    CHECK_OK(ferry_log_set_callback(FERRY_LOG_WARN, keep_line, lines));
    fail_a_channel(rank);
    CHECK_OK(ferry_log_set_callback(FERRY_LOG_ERROR, keep_line, lines));
    fail_a_channel(rank);
    CHECK_OK(ferry_log_set_callback(FERRY_LOG_DEBUG, NULL, NULL));
    fail_a_channel(rank);
    CHECK_EQUAL(lines[FERRY_LOG_WARN], 1);
}
