/*
 * Checks one pair of ranks over one transport. The two ranks go through the same stages and exchange their
 * status after each, so both stop at the same place. That also keeps set-up and freeing, which can wait for
 * kernels, away from the times when either has a kernel running.
 */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness/launch.h"
#include "harness/memory.h"
#include "tools/check/check.h"
#include "tools/check/script.h"

const char *const kind_names[KINDS] = {[KIND_HOST] = "host, ferry_alloc",
                                       [KIND_PAGEABLE] = "host, pageable",
                                       [KIND_GPU] = "GPU, ferry_alloc",
                                       [KIND_PLAIN] = "GPU, cudaMalloc"};

/* From good to bad. */
enum result { GOOD, OUT_OF_REACH, FAILED };

struct rank_status {
    enum result result;
    char why[TEXT_BYTES];
    ferry_region_blob blob;
    ferry_region_info view; /* of the other's memory */
    bool maps;
    uint64_t fastest_ns;
};

/* A pair's work in one kind of memory. */
struct pair_test {
    const struct check *check;
    const struct transport_run *run;
    struct peer *peer;
    enum kind kind;
    uint32_t connection;
    bool on_gpu;
    bool has_connected; /* in an earlier test, so every later open must succeed */
    struct seeds seeds;
    struct rank_status mine, theirs;
    void *data;
    struct script *script;
    ferry_region *own, *peers, *lists;
    ferry_channel *channel, *memory_channel;
};

__attribute__((format(printf, 3, 4))) static void stop(struct pair_test *test, enum result result,
                                                       const char *format, ...)
{
    if (result <= test->mine.result)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(test->mine.why, sizeof(test->mine.why), format, arguments);
    va_end(arguments);
    test->mine.result = result;
}

static bool must(struct pair_test *test, int status, const char *doing)
{
    if (status != FERRY_OK)
        stop(test, FAILED, "%s: %s", doing, ferry_last_error());
    return status == FERRY_OK;
}

/* For calls by which a transport may say that this peer or this memory is not for it. */
static bool may(struct pair_test *test, int status, const char *doing)
{
    const bool has_to = test->channel ? test->check->only != NULL : test->has_connected;
    if (status != FERRY_ERR_UNSUPPORTED || has_to)
        return must(test, status, doing);
    stop(test, OUT_OF_REACH, "%s", ferry_last_error());
    return false;
}

static enum result result_of(const struct pair_test *test)
{
    return test->mine.result > test->theirs.result ? test->mine.result : test->theirs.result;
}

static void exchange_status(struct pair_test *test)
{
    ferry_comm *control = test->check->control;
    struct peer *peer = test->peer;
    if (peer->rank == test->check->rank) {
        test->theirs = test->mine;
    } else if (peer->is_lost) {
        stop(test, FAILED, "rank %d has stopped answering", peer->rank);
    } else {
        int status = ferry_send(control, peer->rank, TAG_PAIR, &test->mine, sizeof(test->mine));
        if (status == FERRY_OK)
            status = ferry_recv(control, peer->rank, TAG_PAIR, &test->theirs, sizeof(test->theirs), NULL);
        peer->is_lost = !must(test, status, "waiting for the other rank");
    }
}

/* ---- Setting up ---- */

static enum ferry_side side_of(const struct pair_test *test)
{
    return test->on_gpu ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
}

static void open_channel(struct pair_test *test)
{
    const ferry_channel_options options = {.tag = test->kind,
                                           .connection = test->connection,
                                           .poster = side_of(test),
                                           .waiter = side_of(test),
                                           .transport = test->run->transport};
    may(test, ferry_channel_open(test->run->comm, test->peer->rank, &options, &test->channel),
        "opening a channel");
}

static bool is_from_ferry(enum kind kind)
{
    return kind == KIND_HOST || kind == KIND_GPU;
}

static enum memory_kind foreign_kind(const struct pair_test *test)
{
    return test->on_gpu ? MEMORY_PLAIN : MEMORY_PAGEABLE;
}

static bool allocate(struct pair_test *test)
{
    ferry_comm *comm = test->run->comm;
    const enum ferry_memory_kind place = test->on_gpu ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST;
    void *script = NULL;
    if (!must(test, ferry_alloc(comm, FERRY_MEMORY_HOST, sizeof(struct script), &script), "allocating"))
        return false;
    test->script = script;
    if (is_from_ferry(test->kind))
        return must(test, ferry_alloc(comm, place, REGION_BYTES, &test->data), "allocating");
    test->data = harness_memory_alloc(foreign_kind(test), REGION_BYTES);
    return true;
}

static void export_memory(struct pair_test *test)
{
    ferry_comm *comm = test->run->comm;
    if (!allocate(test))
        return;
    unsigned char *bytes = harness_alloc(1, REGION_BYTES);
    script_fill(bytes, test->seeds.own);
    harness_copy(test->on_gpu, test->data, bytes, REGION_BYTES);
    free(bytes);
    if (must(test, ferry_region_register(comm, test->data, REGION_BYTES, &test->own), "registering") &&
        must(test, ferry_region_register(comm, test->script, sizeof(struct script), &test->lists),
             "registering"))
        must(test, ferry_region_export(test->own, &test->mine.blob), "exporting a region");
}

static void import_memory(struct pair_test *test)
{
    ferry_region_info *view = &test->mine.view;
    if (may(test, ferry_region_import(test->run->comm, &test->theirs.blob, &test->peers), "importing") &&
        must(test, ferry_region_query(test->peers, test->channel, NULL, view), "asking about a region") &&
        view->way == FERRY_WAY_NONE)
        stop(test, test->check->only ? FAILED : OUT_OF_REACH, "%s", view->reason);
}

static void open_memory_channel(struct pair_test *test)
{
    const ferry_memory_channel_options options = {.tag = test->kind, .side = side_of(test)};
    if (!test->run->is_default)
        return;
    const int status = ferry_memory_channel_open(test->run->comm, test->peer->rank, test->peers, &options,
                                                 &test->memory_channel);
    test->mine.maps = status != FERRY_ERR_UNSUPPORTED && must(test, status, "opening a memory channel");
}

/* ---- Moving and verifying ---- */

static void explain_failure(struct pair_test *test)
{
    const struct script *script = test->script;
    const char *step = script_step_name(script->done);
    if (must(test, ferry_channel_status(test->channel), step) &&
        (!test->memory_channel || must(test, ferry_channel_status(test->memory_channel), step)))
        stop(test, FAILED, "%s: %s", step,
             script->status == FERRY_ERR_TIMEOUT ? "it did not end before the deadline (FERRY_TIMEOUT_MS)"
                                                 : ferry_status_name(script->status));
}

static void move_data(struct pair_test *test)
{
    const struct follow_script_arguments arguments = {.port = ferry_channel_port(test->channel),
                                                      .memory_port =
                                                          ferry_memory_channel_port(test->memory_channel),
                                                      .own = ferry_region_ref(test->own),
                                                      .peers = ferry_region_ref(test->peers),
                                                      .lists = ferry_region_ref(test->lists),
                                                      .base = test->data,
                                                      .script = test->script};
    script_write(test->script, test->seeds, test->mine.maps && test->theirs.maps);
    launch_run(&follow_script_kernel, (struct shape){test->on_gpu, 1, 1}, &arguments);
    test->mine.fastest_ns = test->script->fastest_ns;
    if (test->script->status != FERRY_OK)
        explain_failure(test);
}

static void verify(struct pair_test *test)
{
    char fault[TEXT_BYTES];
    unsigned char *bytes = harness_alloc(1, REGION_BYTES);
    harness_copy(test->on_gpu, bytes, test->data, REGION_BYTES);
    if (!script_verify(test->script, test->seeds, bytes, fault, sizeof(fault)))
        stop(test, FAILED, "%s", fault);
    free(bytes);
}

/* ---- Teardown ---- */

static void close_channels(struct pair_test *test)
{
    if (must(test, ferry_channel_close(test->memory_channel), "closing a memory channel"))
        must(test, ferry_channel_close(test->channel), "closing a channel");
}

static void release_peers_memory(struct pair_test *test)
{
    must(test, ferry_region_release(test->peers), "releasing the peer's region");
}

static void release_own_memory(struct pair_test *test)
{
    if (!must(test, ferry_region_release(test->own), "releasing a region") ||
        !must(test, ferry_region_release(test->lists), "releasing a region"))
        return;
    ferry_free(test->script);
    if (is_from_ferry(test->kind))
        ferry_free(test->data);
    else
        harness_memory_free(foreign_kind(test), test->data, REGION_BYTES);
}

/* After a failure nothing is torn down: each call could take another deadline, and a put may still arrive. */
static void run_test(struct pair_test *test)
{
    typedef void stage(struct pair_test *);
    static stage *const work[] = {open_channel,        export_memory, import_memory,
                                  open_memory_channel, move_data,     verify};
    static stage *const teardown[] = {close_channels, release_peers_memory, release_own_memory};
    exchange_status(test); /* the peer may still be busy with another pair */
    for (size_t i = 0; i < sizeof(work) / sizeof(work[0]) && result_of(test) == GOOD; i++) {
        work[i](test);
        exchange_status(test);
    }
    for (size_t i = 0; i < sizeof(teardown) / sizeof(teardown[0]) && result_of(test) != FAILED; i++) {
        teardown[i](test);
        exchange_status(test);
    }
}

/* ---- Recording ---- */

static void record_end(const struct pair_test *test, const struct rank_status *status, int rank, int other,
                       struct results *results)
{
    const ferry_rank_info *ranks = test->check->ranks;
    struct kind_results *kind = &results->kinds[test->kind];
    if (status->result == FAILED)
        record_failure(results, "rank %d (%s) with rank %d (%s), in memory of kind \"%s\": %s", rank,
                       ranks[rank].host, other, ranks[other].host, kind_names[test->kind], status->why);
    if (result_of(test) != GOOD)
        return;
    kind->ways |= 1U << status->view.way;
    record_rate(kind, (double)TIMED_BYTES / (double)(status->fastest_ns + 1));
    if (status->view.way == FERRY_WAY_STAGED)
        record_instance(&kind->staged, "%s", status->view.reason);
}

static const char *why_out_of_reach(const struct pair_test *test)
{
    return test->mine.result == OUT_OF_REACH ? test->mine.why : test->theirs.why;
}

static void record_test(const struct pair_test *test, struct results *results)
{
    const int rank = test->check->rank;
    struct kind_results *kind = &results->kinds[test->kind];
    record_end(test, &test->mine, rank, test->peer->rank, results);
    if (test->peer->rank != rank)
        record_end(test, &test->theirs, test->peer->rank, rank, results);
    if (result_of(test) == GOOD && test->connection == 0) {
        kind->moved++;
        kind->mapped += test->mine.maps && test->theirs.maps;
    } else if (result_of(test) == OUT_OF_REACH && test->channel) {
        record_instance(&kind->left_out, "%s", why_out_of_reach(test));
    }
}

static uint64_t seed_of(int from, int to, enum kind kind)
{
    return (uint64_t)from << 32 | (uint64_t)to << 8 | kind;
}

void check_pair(const struct check *check, const struct transport_run *run, struct peer *peer,
                struct results *results)
{
    const bool records = check->rank <= peer->rank;
    const bool has_gpus = check->ranks[check->rank].gpu >= 0 && check->ranks[peer->rank].gpu >= 0;
    struct pair_test test = {.check = check};
    bool has_moved = false;
    const unsigned kinds = has_gpus ? KINDS : KIND_GPU;
    for (unsigned i = 0; i < kinds * check->connections && result_of(&test) != FAILED; i++) {
        const enum kind kind = i % kinds;
        test = (struct pair_test){
            .check = check,
            .run = run,
            .peer = peer,
            .kind = kind,
            .connection = i / kinds,
            .has_connected = has_moved,
            .on_gpu = kind >= KIND_GPU,
            .seeds = {seed_of(check->rank, peer->rank, kind), seed_of(peer->rank, check->rank, kind)}};
        run_test(&test);
        has_moved |= result_of(&test) == GOOD;
        if (records)
            record_test(&test, results);
    }
    const bool has_failed = result_of(&test) == FAILED;
    peer->is_reached |= has_moved && !has_failed;
    if (!records)
        return;
    if (has_failed)
        results->failed++;
    else if (has_moved)
        results->passed++;
    else
        record_instance(&results->unconnected, "ranks %d and %d: %s", check->rank, peer->rank,
                        why_out_of_reach(&test));
}
