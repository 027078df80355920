/* Tests that the hang report names the rank that blocks the others, and the reason. */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include <ferry/collective.h>

#include "harness/stream.h"
#include "test/conformance/memory_kernels.h"
#include "test/conformance/team_kernels.h"
#include "test/observe/report_reader.h"

#define TEST_WITH_SHARED_STATE(name, size)              \
    static void name##_body(struct rank *rank);         \
    TEST(name)                                          \
    {                                                   \
        run_with_shared_state(size, NULL, name##_body); \
    }                                                   \
    static void name##_body(struct rank *rank)

static const char elsewhere[] = "it waits for nothing here, so it is busy or stuck elsewhere";

static ferry_channel *open_tagged(const struct rank *rank, int peer, uint32_t tag)
{
    return open_with(rank, peer, (ferry_channel_options){.tag = tag});
}

/* The first step allocates, which ranks that are threads cannot do beside each other's kernels. */
static void get_ready(const struct rank *rank, ferry_channel *channel)
{
    CHECK_OK(DO(channel, FLUSH));
    barrier(rank);
}

TEST_WITH_SHARED_STATE(a_report_follows_the_waits_to_the_rank_that_is_late, 3)
{
    ferry_channel *before = rank->id > 0 ? open_tagged(rank, rank->id - 1, 7) : NULL;
    ferry_channel *after = rank->id < 2 ? open_tagged(rank, rank->id + 1, 7) : NULL;
    const struct buffer data = share_data(rank, 100);
    if (rank->id == 1)
        CHECK_OK(DO(before, PUT_SIGNAL, data.ref, data.ref, .bytes = 100));
    get_ready(rank, before ? before : after);
    if (rank->id == 0) {
        EXPECT_REPORT(
            "hang report of rank 0 of 3", "for rank 1, for 2 more signals on tag 7\n",
            "rank 1's end: posted 100 bytes, 1 signal, 1 ticket; carried 100 bytes, 1 signal, 1 ticket; ",
            "1 ticket; completed 100", "for rank 2, for 1 more signal on tag 7\n    => look at rank 2 on ",
            elsewhere, "port channel to rank 1 with tag 7 over ");
        CHECK_OK(DO(after, WAIT, .value = 3));
        reader_finish(&reader);
        await_report(&(struct report_reader){rank->comm, {"rank 0 waits for nobody"}, 0});
        return;
    }
    if (after)
        CHECK_OK(DO(after, WAIT, .value = 1));
    else
        await_step(1);
    for (int i = rank->id; i < 3; i++)
        CHECK_OK(DO(before, SIGNAL));
}

TEST_WITH_SHARED_STATE(a_report_finds_a_deadlock_through_a_barrier_and_a_message, 3)
{
    ferry_channel *channel = rank->id > 0 ? open_to(rank, 3 - rank->id) : NULL;
    struct report_reader reader = {rank->comm,
                                   {"for rank 1, in a barrier or", "for rank 2, in ferry_send or ferry_recv",
                                    "for rank 1, for 1 more signal",
                                    "a deadlock, if it lasts: 2 ranks wait for each other in a circle: 1 2"},
                                   0};
    if (rank->id == 0) {
        reader_start(&reader);
        CHECK_STATUS(ferry_barrier(rank->comm), FERRY_ERR_PEER_GONE);
        reader_finish(&reader);
    } else if (rank->id == 1) {
        CHECK_STATUS(ferry_recv(rank->comm, 2, 0, NULL, 0, NULL), FERRY_ERR_PEER_GONE);
    } else {
        while (shared->step_count == 0)
            CHECK_STATUS(DO(channel, WAIT, .value = 1, .timeout_ms = 300), FERRY_ERR_TIMEOUT);
    }
    CHECK_OK(ferry_comm_abort(rank->comm));
    await_report(&(struct report_reader){rank->comm, {"it has aborted"}, 0});
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

TEST_WITH_SHARED_STATE(a_report_shows_an_end_that_was_never_opened, 2)
{
    ferry_channel *channel = open_tagged(rank, rank->peer, (uint32_t)rank->id);
    get_ready(rank, channel);
    if (rank->id == 1) {
        await_step(1);
        CHECK_OK(DO(open_tagged(rank, 0, 0), SIGNAL));
        return;
    }
    EXPECT_REPORT("rank 1's end: not opened", ": opened only here", "with tag 1: opened only there");
    CHECK_OK(DO(channel, WAIT, .value = 1));
    reader_finish(&reader);
}

TEST_WITH_SHARED_STATE(a_report_names_a_proxy_that_is_stopped, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer words = share_with_workers(rank, 8);
    get_ready(rank, channel);
    if (rank->id == 1) {
        CHECK_OK(ferry_proxy_stop(rank->comm));
        CHECK_OK(DO(channel, SIGNAL_WORD, words.ref, .value = 5));
        await_step(1);
        CHECK_OK(ferry_proxy_start(rank->comm));
        return;
    }
    EXPECT_REPORT("for a word that is 5 short", "rank 1's end: 1 trigger in the FIFO;", "look at rank 1",
                  "its proxy is stopped");
    CHECK_OK(DO(channel, WORD_WAIT, .word = words.base, .value = 5));
    reader_finish(&reader);
}

TEST_WITH_SHARED_STATE(a_report_times_the_wait_in_a_teams_creation, 2)
{
    struct report_reader reader = {
        rank->comm, {"has waited 1.", "for rank 1, in a barrier or another", elsewhere}, 0};
    if (rank->id == 0)
        reader_start(&reader);
    else
        await_step(1);
    make_team(rank, 64, (ferry_team_options){.ranks = NULL});
    if (rank->id == 0)
        reader_finish(&reader);
}

static void *complete_at_step_1(void *link)
{
    await_step(1);
    reorder_set_mode(link, REORDER_RANDOM);
    return NULL;
}

static void close_with_a_put_in_flight(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 100);
    pthread_t network;
    if (rank->id == 1) {
        await_step(1);
        return;
    }
    reorder_set_mode(reorder_newest_link(), REORDER_WITHHOLD);
    CHECK_EQUAL(pthread_create(&network, NULL, complete_at_step_1, reorder_newest_link()), 0);
    CHECK_OK(DO(channel, PUT, data.ref, data.ref, .bytes = 100));
    EXPECT_REPORT("for rank 1, in a close, release or destroy", "carried 100 bytes; completed nothing");
    CHECK_OK(ferry_channel_close(channel));
    reader_finish(&reader);
    CHECK_EQUAL(pthread_join(network, NULL), 0);
}

TEST(a_report_shows_a_close_that_waits_for_its_puts)
{
    if (strcmp(suite.transport, "reorder") != 0)
        test_skip("only the reorder transport withholds completions");
    run_with_shared_state(2, NULL, close_with_a_put_in_flight);
}

static int block(void *context, ferry_channel *channel, const ferry_payload *payload, ferry_ticket ticket)
{
    (void)context;
    (void)channel;
    (void)payload;
    (void)ticket;
    await_step(2);
    return FERRY_OK;
}

TEST_WITH_SHARED_STATE(a_report_gets_past_a_handler_that_blocks_the_proxy, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    ferry_handler handler;
    CHECK_OK(ferry_handler_add(rank->comm, block, NULL, &handler));
    get_ready(rank, channel);
    EXPECT_REPORT(rank->id == 0 ? "look at rank 1" : "hang report of rank 1", "its proxy is blocked");
    if (rank->id == 1)
        CHECK_OK(DO(channel, CALL, .handler = handler));
    CHECK_OK(DO(channel, SIGNAL));
    CHECK_OK(DO(channel, WAIT, .value = 1));
    reader_finish(&reader);
}

static void stop_a_peer(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    shared->processes[rank->id] = getpid();
    get_ready(rank, channel);
    if (rank->id == 1) {
        await_step(1);
        CHECK_OK(DO(channel, SIGNAL));
        return;
    }
    struct workload workload = workload_start(
        rank, 1, &channel, 1, (struct workload_plan){4, 64, 2, 1, 0, {WAIT_UNTIL, .value = 1}});
    CHECK(kill(shared->processes[1], SIGSTOP) == 0);
    await_report(&(struct report_reader){
        rank->comm, {"look at rank 1", "it does not answer, so it is stopped or cut off"}, 0});
    CHECK(kill(shared->processes[1], SIGCONT) == 0);
    shared->step_count++;
    CHECK_EQUAL(workload_finish(&workload, FERRY_OK), workload.workers);
}

TEST(a_report_names_a_process_that_is_stopped)
{
    if (!suite.processes)
        test_skip("a thread cannot be stopped");
    run_with_shared_state(2, NULL, stop_a_peer);
}

static void fill_the_fifo(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, 0);
    CHECK_OK(ferry_proxy_stop(rank->comm));
    struct workload workload =
        workload_start(rank, 0, &channel, 1, (struct workload_plan){1, 1, 1, 20, 0, {.op = SIGNAL}});
    await_report(
        &(struct report_reader){rank->comm,
                                {"its proxy is stopped, and a FIFO has been full for ",
                                 "triggers in its FIFOs: 8\n", "8 triggers in the FIFO; posted nothing"},
                                0});
    CHECK_OK(ferry_proxy_start(rank->comm));
    CHECK_EQUAL(workload_finish(&workload, FERRY_OK), 20);
}

TEST(a_report_shows_a_full_fifo)
{
    ferry_options options = suite_options();
    options.fifo_size = 8;
    run_with_shared_state(1, &options, fill_the_fifo);
}

static void wait_in_memory(struct rank *rank)
{
    const ferry_memory_channel_options options = {.tag = 3, .side = suite_side()};
    const struct buffer data = share_with_workers(rank, 64);
    const struct shape alone = {suite.gpu_posts, 1, 1};
    ferry_channel *channel = NULL;
    CHECK_OK(ferry_memory_channel_open(rank->comm, rank->peer, data.region, &options, &channel));
    struct step_in_memory_arguments step = {ferry_memory_channel_port(channel), SIGNAL, .value = 1,
                                            .times = 1,
                                            .results = alloc_host(rank, sizeof(struct worker_result))};
    ferry_team *team = make_team(rank, 64, (ferry_team_options){.ranks = NULL});
    const struct call_each_arguments calls = {ferry_team_port_of(team),
                                              (uint64_t)rank->id * sizeof(ferry_vector), FERRY_FOREVER, 0,
                                              alloc_host(rank, 4 * sizeof(int))};
    barrier(rank);
    if (rank->id == 1) {
        await_step(1);
        launch_run(&step_in_memory_kernel, alone, &step);
        await_step(2);
        launch_run(&call_each_kernel, alone, &calls);
        return;
    }
    EXPECT_REPORT("for rank 1, for 1 more signal on tag 3", "memory channel to rank 1 with tag 3", elsewhere);
    step.op = WAIT;
    launch_run(&step_in_memory_kernel, alone, &step);
    CHECK_OK(step.results->status);
    reader_finish(&reader);
    reader = (struct report_reader){rank->comm, {"for rank 1, at a team's barrier", elsewhere}, 0};
    reader_start(&reader);
    launch_run(&call_each_kernel, alone, &calls);
    CHECK_OK(calls.statuses[3]);
    reader_finish(&reader);
}

TEST(a_report_shows_waits_on_memory_channels_and_teams)
{
    if (!suite_maps_teams())
        test_skip("the transport maps no memory for this producer");
    run_with_shared_state(2, NULL, wait_in_memory);
}

static void wait_in_collectives(struct rank *rank)
{
    const ferry_coll_options options = {.side = suite_side()};
    struct stream stream = stream_create(suite.gpu_posts);
    void *data = suite.gpu_posts ? alloc_data(rank, 64) : alloc_host(rank, 64);
    ferry_coll *coll = NULL;
    CHECK_OK(ferry_coll_create(rank->comm, &options, &coll));
    for (int turn = 1; turn <= 2; turn++) {
        struct report_reader reader = {
            rank->comm,
            {turn == 1 ? "for rank 2, in a collective" : "for rank 2, in a send or receive", "look at rank 2",
             elsewhere},
            0};
        if (rank->id == 0)
            reader_start(&reader);
        if (rank->id == 2)
            await_step(turn);
        if (turn == 1)
            CHECK_OK(ferry_coll_allreduce(coll, data, data, 16, FERRY_F32, FERRY_SUM, stream.handle));
        else if (rank->id != 1)
            CHECK_OK(rank->id == 0 ? ferry_coll_recv(coll, 2, data, 64, stream.handle)
                                   : ferry_coll_send(coll, 0, data, 64, stream.handle));
        stream_finish(&stream);
        CHECK_OK(ferry_coll_status(coll));
        if (rank->id == 0)
            reader_finish(&reader);
    }
    CHECK_OK(ferry_coll_destroy(coll));
    stream_destroy(&stream);
}

TEST(a_report_names_the_rank_that_a_collective_lacks)
{
    run_with_shared_state(3, NULL, wait_in_collectives);
}

TEST(a_report_names_the_rank_that_a_collective_between_islands_lacks)
{
    ferry_options options = suite_options();
    options.island_size = 1;
    run_with_shared_state(3, &options, wait_in_collectives);
}

static atomic_int reports_logged;

static void on_log_line(void *context, enum ferry_log_level level, const char *line)
{
    (void)context;
    CHECK(level == FERRY_LOG_WARN && !strchr(line, '\n'));
    reports_logged += strstr(line, "hang report of rank 0") != NULL;
    shared->step_count += strstr(line, "=> look at rank 1") != NULL;
}

static void wait_for_long(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    get_ready(rank, channel);
    if (rank->id == 1) {
        await_step(1);
        test_sleep_ms(800);
        CHECK_OK(DO(channel, SIGNAL));
        return;
    }
    CHECK_OK(ferry_log_set_callback(FERRY_LOG_WARN, on_log_line, NULL));
    CHECK_OK(DO(channel, WAIT, .value = 1));
    CHECK_OK(ferry_log_set_callback(FERRY_LOG_WARN, NULL, NULL));
    CHECK_EQUAL(reports_logged, 1);
}

TEST(a_wait_that_grows_long_is_reported_once_in_the_log)
{
    ferry_options options = suite_options();
    options.report_ms = 700;
    run_with_shared_state(2, &options, wait_for_long);
}
