/* Tests the contents of a trace and the handling of its file. trace_test.py parses one as JSON. */
#include <glob.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "test/observe/report_reader.h"

static char folder[] = "/tmp/ferry-trace-XXXXXX";
static char path[64];

static void make_folder(void)
{
    CHECK(mkdtemp(folder) != NULL);
    snprintf(path, sizeof(path), "%s/t.json", folder);
}

static void remove_folder(void)
{
    CHECK(unlink(path) == 0 && rmdir(folder) == 0);
}

struct matches {
    uint64_t lines, sum;
    double first_us;
};

/* The events of a rank that have the phrase, and the sum of the numbers behind `field`. */
static struct matches find(int rank, const char *phrase, const char *field)
{
    struct matches found = {0, 0, 0};
    char line[1024];
    char process[32];
    FILE *file = fopen(path, "r");
    CHECK(file != NULL);
    snprintf(process, sizeof(process), "\"pid\":%d,", rank + 1);
    while (fgets(line, sizeof(line), file)) {
        if (!strstr(line, process) || !strstr(line, phrase))
            continue;
        if (found.lines++ == 0 && strstr(line, "\"ts\":"))
            found.first_us = strtod(strstr(line, "\"ts\":") + strlen("\"ts\":"), NULL);
        if (field && strstr(line, field))
            found.sum += strtoull(strstr(line, field) + strlen(field), NULL, 10);
    }
    CHECK(strstr(line, "]}\n") != NULL);
    fclose(file);
    return found;
}

static void mark(const struct rank *rank, const char *name)
{
    const ferry_range range = ferry_range_begin(rank->comm, name);
    ferry_range_end(&range);
}

static void run_through_the_proxy(int size, void (*body)(struct rank *))
{
    ferry_options options = suite_options();
    options.path = FERRY_PATH_PROXY;
    run_ranks(size, &options, body);
}

static void trace_a_while(struct rank *rank)
{
    ferry_channel *channel = open_with(rank, rank->peer, (ferry_channel_options){.tag = 9});
    const struct buffer data = share_data(rank, 2000);
    for (unsigned turn = 0; turn < 4; turn++) {
        CHECK_OK(ferry_observe(rank->comm, turn % 2 ? FERRY_OBSERVE_TRACE : 0));
        mark(rank, "a \"step\"\n");
        CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, 1000, 0, 100));
        CHECK_OK(DO(channel, SIGNAL));
        CHECK_OK(DO(channel, FLUSH));
        barrier(rank);
        if (turn > 0)
            CHECK_OK(ferry_trace_write(rank->comm, path));
    }
}

TEST(a_trace_has_each_ranks_work_once_from_while_it_was_on)
{
    make_folder();
    run_through_the_proxy(2, trace_a_while);
    for (int rank = 0; rank < 2; rank++) {
        CHECK_EQUAL(find(rank, "\"X\"", "\"bytes\":").sum, 200);
        CHECK_EQUAL(find(rank, "\"X\"", "\"signals\":").sum, 4);
        CHECK_EQUAL(find(rank, "\"X\"", "\"tickets\":").sum, 2);
        CHECK_EQUAL(
            find(rank, suite.gpu_posts ? "batch from kernels" : "batch from the host", "\"triggers\":").sum,
            6);
        CHECK_EQUAL(find(rank, "\"ferry_barrier\"", NULL).lines, 2);
        CHECK_EQUAL(find(rank, "\"a \\\"step\\\"?\"", NULL).lines, 2);
        CHECK(find(rank, rank == 0 ? "to rank 1, tag 9" : "to rank 0, tag 9", NULL).lines > 0);
    }
    remove_folder();
}

TEST(a_trace_has_direct_work_too)
{
    make_folder();
    run_ranks(2, NULL, trace_a_while);
    for (int rank = 0; rank < 2; rank++) {
        CHECK_EQUAL(find(rank, "\"X\"", "\"bytes\":").sum, 200);
        CHECK_EQUAL(find(rank, "\"X\"", "\"signals\":").sum, 4);
        CHECK_EQUAL(find(rank, "\"X\"", "\"tickets\":").sum, 2);
        CHECK(!expects_direct() || find(rank, "batch from", NULL).lines == 0);
    }
    remove_folder();
}

enum { CHANNELS = 7 };

static void signal_on_many_channels(struct rank *rank)
{
    ferry_channel *channels[CHANNELS];
    CHECK_OK(DO(open_to(rank, 0), FLUSH)); /* in the very first batch, no signal skips the queue */
    CHECK_OK(ferry_observe(rank->comm, FERRY_OBSERVE_TRACE | FERRY_OBSERVE_COUNTERS));
    CHECK_OK(ferry_proxy_stop(rank->comm));
    for (uint32_t tag = 0; tag < CHANNELS; tag++) {
        channels[tag] = open_with(rank, 0, (ferry_channel_options){.tag = tag});
        CHECK_OK(DO(channels[tag], SIGNAL));
        CHECK_OK(DO(channels[tag], SIGNAL));
    }
    CHECK_OK(ferry_proxy_start(rank->comm));
    for (uint32_t tag = 0; tag < CHANNELS; tag++)
        CHECK_OK(DO(channels[tag], FLUSH));
    ferry_counters counters;
    CHECK_OK(ferry_counters_query(rank->comm, &counters));
    CHECK_EQUAL(counters.completed.signals, 2 * CHANNELS);
    CHECK_OK(ferry_trace_write(rank->comm, path));
}

TEST(a_trace_has_every_signal_of_a_batch_on_many_channels)
{
    make_folder();
    run_through_the_proxy(1, signal_on_many_channels);
    CHECK_EQUAL(find(0, "\"X\"", "\"signals\":").sum, 2 * CHANNELS);
    if (strcmp(suite.transport, "reorder") != 0 && !suite.is_network)
        CHECK_EQUAL(find(0, "\"X\"", "\"tag\":").sum, CHANNELS * (CHANNELS - 1) / 2);
    remove_folder();
}

static void overflow(struct rank *rank)
{
    ferry_channel *channel = open_with(rank, 0, (ferry_channel_options){.path = FERRY_PATH_PROXY});
    CHECK_OK(ferry_observe(rank->comm, FERRY_OBSERVE_TRACE));
    for (int i = 0; i < 100; i++) {
        mark(rank, i < 99 ? "early" : "last");
        CHECK_OK(DO(channel, FLUSH));
    }
    CHECK_OK(ferry_trace_write(rank->comm, path));
}

TEST(a_trace_keeps_the_latest_events_and_says_how_many_are_lost)
{
    ferry_options options = suite_options();
    options.trace_events = 16;
    make_folder();
    run_ranks(1, &options, overflow);
    CHECK_EQUAL(find(0, "\"X\"", NULL).lines, 16 + 1 + 4);
    CHECK_EQUAL(find(0, "earlier events are lost", "\"events\":").sum, 200 - 16);
    CHECK_EQUAL(find(0, "\"last\"", NULL).lines, 1);
    remove_folder();
}

static void write_text(const char *text)
{
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static off_t size_of_file(void)
{
    struct stat about;
    CHECK(stat(path, &about) == 0);
    return about.st_size;
}

static void write_over_other_files(struct rank *rank)
{
    CHECK_OK(ferry_observe(rank->comm, FERRY_OBSERVE_TRACE));
    mark(rank, "kept");
    CHECK_FAILS(ferry_trace_write(rank->comm, folder), FERRY_ERR_SYSTEM, "Is a directory");
    write_text("precious");
    CHECK_FAILS(ferry_trace_write(rank->comm, path), FERRY_ERR_ARGUMENT, "is not a trace");
    CHECK_EQUAL(size_of_file(), strlen("precious"));
    write_text("");
    CHECK_OK(ferry_trace_write(rank->comm, path));
    mark(rank, "cut");
    CHECK_OK(ferry_trace_write(rank->comm, path));
    CHECK(truncate(path, size_of_file() - 90) == 0); /* as a writer that was killed leaves it */
    mark(rank, "later");
    CHECK_OK(ferry_trace_write(rank->comm, path));
    CHECK_EQUAL(find(0, "\"kept\"", NULL).lines, 1);
    CHECK_EQUAL(find(0, "\"cut\"", NULL).lines, 0);
    CHECK_EQUAL(find(0, "\"later\"", NULL).lines, 1);
}

TEST(a_trace_keeps_foreign_files_repairs_its_own_and_replaces_an_old_one)
{
    make_folder();
    run_ranks(1, NULL, write_over_other_files);
    run_ranks(1, NULL, overflow);
    CHECK_EQUAL(find(0, "\"kept\"", NULL).lines, 0);
    remove_folder();
}

static bool find_implied_file(void)
{
    glob_t found;
    snprintf(path, sizeof(path), "%s/job-????????.json", folder);
    const bool exists = glob(path, 0, NULL, &found) == 0;
    CHECK(!exists || found.gl_pathc == 1);
    if (exists)
        snprintf(path, sizeof(path), "%s", found.gl_pathv[0]);
    globfree(&found);
    return exists;
}

static void hang_until_traced(struct rank *rank)
{
    if (rank->id == 0) {
        CHECK_OK(ferry_recv(rank->comm, 1, 0, NULL, 0, NULL));
        return;
    }
    while (!find_implied_file())
        test_sleep_ms(10);
    CHECK_OK(ferry_send(rank->comm, 0, 0, NULL, 0));
}

TEST(the_setting_writes_one_file_at_a_hang_and_at_the_end)
{
    ferry_options options = suite_options();
    make_folder();
    options.report_ms = 100;
    snprintf(options.trace, sizeof(options.trace), "%s/job", folder);
    run_ranks(2, &options, hang_until_traced);
    CHECK(find_implied_file());
    CHECK_EQUAL(find(0, "\"ferry_recv\"", NULL).lines, 1);
    CHECK_EQUAL(find(1, "\"ferry_send\"", NULL).lines, 1);
    remove_folder();

    ferry_comm *comm = NULL;
    options.gpu = FERRY_NONE;
    CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", "auto"));
    ferry_id id;
    CHECK_OK(ferry_id_create(&options, &id));
    CHECK_FAILS(ferry_comm_create_id(&id, 0, 1, &options, &comm), FERRY_ERR_SYSTEM,
                "FERRY_TRACE cannot write in");
}

/* Rank 1's mark comes between rank 0's two. */
static void take_turns(struct rank *rank)
{
    CHECK_OK(ferry_observe(rank->comm, FERRY_OBSERVE_TRACE));
    shared->times[rank->id] = test_now_ms();
    for (int turn = 0; turn < 3; turn++) {
        test_sleep_ms(100);
        if (turn % 2 == rank->id)
            mark(rank, turn == 2 ? "third" : "turn");
        barrier(rank);
    }
    CHECK_OK(ferry_trace_write(rank->comm, path));
}

static void set_childrens_clock(void *unused)
{
    (void)unused;
    if (unshare(CLONE_NEWTIME) != 0 && unshare(CLONE_NEWUSER | CLONE_NEWTIME) != 0)
        _exit(1);
    FILE *offsets = fopen("/proc/self/timens_offsets", "w");
    if (!offsets || fputs("monotonic 5000 0\n", offsets) < 0 || fclose(offsets) != 0)
        _exit(1);
}

TEST(ranks_with_different_clocks_are_on_one_timeline)
{
    if (!suite.processes || suite.has_gpu || test_wait(test_fork(set_childrens_clock, NULL)) != 0)
        test_skip("it takes CPU processes and time namespaces");
    make_folder();
    set_childrens_clock(NULL);
    run_with_shared_state(2, NULL, take_turns);
    CHECK(shared->times[1] - shared->times[0] > 4000000);
    CHECK(find(0, "\"turn\"", NULL).first_us < find(1, "\"turn\"", NULL).first_us);
    CHECK(find(1, "\"turn\"", NULL).first_us < find(0, "\"third\"", NULL).first_us);
    remove_folder();
}
