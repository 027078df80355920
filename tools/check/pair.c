/*
 * Checking one pair over one transport. The two ranks go through the same stages and compare notes after
 * each, so both stop at the same place. That also keeps set-up and freeing, which can wait for kernels, away
 * from the time when either has a kernel running.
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

struct note {
    enum result result;
    char why[TEXT_BYTES];
    ferry_region_blob blob;
    ferry_region_info view; /* of the other's memory */
    bool maps;
    uint64_t fastest_ns;
};

/* A pair's work in one kind of memory. */
struct trial {
    const struct check *check;
    const struct turn *turn;
    struct peer *peer;
    enum kind kind;
    uint32_t connection;
    bool on_gpu;
    bool has_connected; /* in an earlier trial, so that no NIC has an excuse */
    struct seeds seeds;
    struct note mine, theirs;
    void *data;
    struct script *script;
    ferry_region *own, *peers, *lists;
    ferry_channel *channel, *memory_channel;
};

__attribute__((format(printf, 3, 4))) static void stop(struct trial *trial, enum result result,
                                                       const char *format, ...)
{
    if (result <= trial->mine.result)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(trial->mine.why, sizeof(trial->mine.why), format, arguments);
    va_end(arguments);
    trial->mine.result = result;
}

static bool must(struct trial *trial, int status, const char *doing)
{
    if (status != FERRY_OK)
        stop(trial, FAILED, "%s: %s", doing, ferry_last_error());
    return status == FERRY_OK;
}

/* For calls by which a transport may say that this peer or this memory is not for it. */
static bool may(struct trial *trial, int status, const char *doing)
{
    const bool has_to = trial->channel ? trial->check->only != NULL : trial->has_connected;
    if (status != FERRY_ERR_UNSUPPORTED || has_to)
        return must(trial, status, doing);
    stop(trial, OUT_OF_REACH, "%s", ferry_last_error());
    return false;
}

static enum result result_of(const struct trial *trial)
{
    return trial->mine.result > trial->theirs.result ? trial->mine.result : trial->theirs.result;
}

static void compare_notes(struct trial *trial)
{
    ferry_comm *control = trial->check->control;
    struct peer *peer = trial->peer;
    if (peer->rank == trial->check->rank) {
        trial->theirs = trial->mine;
    } else if (peer->is_lost) {
        stop(trial, FAILED, "rank %d has stopped answering", peer->rank);
    } else {
        int status = ferry_send(control, peer->rank, TAG_PAIR, &trial->mine, sizeof(trial->mine));
        if (status == FERRY_OK)
            status = ferry_recv(control, peer->rank, TAG_PAIR, &trial->theirs, sizeof(trial->theirs), NULL);
        peer->is_lost = !must(trial, status, "waiting for the other rank");
    }
}

/* ---- Setting up ---- */

static enum ferry_side side_of(const struct trial *trial)
{
    return trial->on_gpu ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
}

static void open_channel(struct trial *trial)
{
    const ferry_channel_options options = {.tag = trial->kind,
                                           .connection = trial->connection,
                                           .poster = side_of(trial),
                                           .waiter = side_of(trial),
                                           .transport = trial->turn->transport};
    may(trial, ferry_channel_open(trial->turn->comm, trial->peer->rank, &options, &trial->channel),
        "opening a channel");
}

static bool is_from_ferry(enum kind kind)
{
    return kind == KIND_HOST || kind == KIND_GPU;
}

static enum memory_kind foreign_kind(const struct trial *trial)
{
    return trial->on_gpu ? MEMORY_PLAIN : MEMORY_PAGEABLE;
}

static bool allocate(struct trial *trial)
{
    ferry_comm *comm = trial->turn->comm;
    const enum ferry_memory_kind place = trial->on_gpu ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST;
    void *script = NULL;
    if (!must(trial, ferry_alloc(comm, FERRY_MEMORY_HOST, sizeof(struct script), &script), "allocating"))
        return false;
    trial->script = script;
    if (is_from_ferry(trial->kind))
        return must(trial, ferry_alloc(comm, place, REGION_BYTES, &trial->data), "allocating");
    trial->data = harness_memory_alloc(foreign_kind(trial), REGION_BYTES);
    return true;
}

static void offer_memory(struct trial *trial)
{
    ferry_comm *comm = trial->turn->comm;
    if (!allocate(trial))
        return;
    unsigned char *bytes = harness_alloc(1, REGION_BYTES);
    script_fill(bytes, trial->seeds.own);
    harness_copy(trial->on_gpu, trial->data, bytes, REGION_BYTES);
    free(bytes);
    if (must(trial, ferry_region_register(comm, trial->data, REGION_BYTES, &trial->own), "registering") &&
        must(trial, ferry_region_register(comm, trial->script, sizeof(struct script), &trial->lists),
             "registering"))
        must(trial, ferry_region_export(trial->own, &trial->mine.blob), "exporting a region");
}

static void take_memory(struct trial *trial)
{
    ferry_region_info *view = &trial->mine.view;
    if (may(trial, ferry_region_import(trial->turn->comm, &trial->theirs.blob, &trial->peers), "importing") &&
        must(trial, ferry_region_query(trial->peers, trial->channel, NULL, view), "asking about a region") &&
        view->way == FERRY_WAY_NONE)
        stop(trial, trial->check->only ? FAILED : OUT_OF_REACH, "%s", view->reason);
}

static void open_memory_channel(struct trial *trial)
{
    const ferry_memory_channel_options options = {.tag = trial->kind, .side = side_of(trial)};
    if (!trial->turn->is_default)
        return;
    const int status = ferry_memory_channel_open(trial->turn->comm, trial->peer->rank, trial->peers, &options,
                                                 &trial->memory_channel);
    trial->mine.maps = status != FERRY_ERR_UNSUPPORTED && must(trial, status, "opening a memory channel");
}

/* ---- Moving and verifying ---- */

static void explain_halt(struct trial *trial)
{
    const struct script *script = trial->script;
    const char *step = script_step_name(script->done);
    if (must(trial, ferry_channel_status(trial->channel), step) &&
        (!trial->memory_channel || must(trial, ferry_channel_status(trial->memory_channel), step)))
        stop(trial, FAILED, "%s: %s", step,
             script->status == FERRY_ERR_TIMEOUT ? "it did not end before the deadline (FERRY_TIMEOUT_MS)"
                                                 : ferry_status_name(script->status));
}

static void move_data(struct trial *trial)
{
    const struct follow_script_arguments arguments = {.port = ferry_channel_port(trial->channel),
                                                      .memory_port =
                                                          ferry_memory_channel_port(trial->memory_channel),
                                                      .own = ferry_region_ref(trial->own),
                                                      .peers = ferry_region_ref(trial->peers),
                                                      .lists = ferry_region_ref(trial->lists),
                                                      .base = trial->data,
                                                      .script = trial->script};
    script_write(trial->script, trial->seeds, trial->mine.maps && trial->theirs.maps);
    launch_run(&follow_script_kernel, (struct shape){trial->on_gpu, 1, 1}, &arguments);
    trial->mine.fastest_ns = trial->script->fastest_ns;
    if (trial->script->status != FERRY_OK)
        explain_halt(trial);
}

static void verify(struct trial *trial)
{
    char fault[TEXT_BYTES];
    unsigned char *bytes = harness_alloc(1, REGION_BYTES);
    harness_copy(trial->on_gpu, bytes, trial->data, REGION_BYTES);
    if (!script_verify(trial->script, trial->seeds, bytes, fault, sizeof(fault)))
        stop(trial, FAILED, "%s", fault);
    free(bytes);
}

/* ---- Clearing up ---- */

static void close_channels(struct trial *trial)
{
    if (must(trial, ferry_channel_close(trial->memory_channel), "closing a memory channel"))
        must(trial, ferry_channel_close(trial->channel), "closing a channel");
}

static void release_peers_memory(struct trial *trial)
{
    must(trial, ferry_region_release(trial->peers), "releasing the peer's region");
}

static void release_own_memory(struct trial *trial)
{
    if (!must(trial, ferry_region_release(trial->own), "releasing a region") ||
        !must(trial, ferry_region_release(trial->lists), "releasing a region"))
        return;
    ferry_free(trial->script);
    if (is_from_ferry(trial->kind))
        ferry_free(trial->data);
    else
        harness_memory_free(foreign_kind(trial), trial->data, REGION_BYTES);
}

/* After a failure nothing is cleared up: each call could take another deadline, and a put may yet land. */
static void run_trial(struct trial *trial)
{
    typedef void stage(struct trial *);
    static stage *const work[] = {open_channel,        offer_memory, take_memory,
                                  open_memory_channel, move_data,    verify};
    static stage *const clearing[] = {close_channels, release_peers_memory, release_own_memory};
    compare_notes(trial); /* the peer may still be busy with another pair */
    for (size_t i = 0; i < sizeof(work) / sizeof(work[0]) && result_of(trial) == GOOD; i++) {
        work[i](trial);
        compare_notes(trial);
    }
    for (size_t i = 0; i < sizeof(clearing) / sizeof(clearing[0]) && result_of(trial) != FAILED; i++) {
        clearing[i](trial);
        compare_notes(trial);
    }
}

/* ---- Recording ---- */

static void record_end(const struct trial *trial, const struct note *note, int rank, int other,
                       struct findings *findings)
{
    const ferry_rank_info *ranks = trial->check->ranks;
    struct kind_findings *kind = &findings->kinds[trial->kind];
    if (note->result == FAILED)
        note_failure(findings, "rank %d (%s) with rank %d (%s), in memory of kind \"%s\": %s", rank,
                     ranks[rank].host, other, ranks[other].host, kind_names[trial->kind], note->why);
    if (result_of(trial) != GOOD)
        return;
    kind->ways |= 1U << note->view.way;
    note_rate(kind, (double)TIMED_BYTES / (double)(note->fastest_ns + 1));
    if (note->view.way == FERRY_WAY_STAGED)
        note_instance(&kind->staged, "%s", note->view.reason);
}

static const char *why_out_of_reach(const struct trial *trial)
{
    return trial->mine.result == OUT_OF_REACH ? trial->mine.why : trial->theirs.why;
}

static void record_trial(const struct trial *trial, struct findings *findings)
{
    const int rank = trial->check->rank;
    struct kind_findings *kind = &findings->kinds[trial->kind];
    record_end(trial, &trial->mine, rank, trial->peer->rank, findings);
    if (trial->peer->rank != rank)
        record_end(trial, &trial->theirs, trial->peer->rank, rank, findings);
    if (result_of(trial) == GOOD && trial->connection == 0) {
        kind->moved++;
        kind->mapped += trial->mine.maps && trial->theirs.maps;
    } else if (result_of(trial) == OUT_OF_REACH && trial->channel) {
        note_instance(&kind->left_out, "%s", why_out_of_reach(trial));
    }
}

static uint64_t seed_of(int from, int to, enum kind kind)
{
    return (uint64_t)from << 32 | (uint64_t)to << 8 | kind;
}

void check_pair(const struct check *check, const struct turn *turn, struct peer *peer,
                struct findings *findings)
{
    const bool records = check->rank <= peer->rank;
    const bool has_gpus = check->ranks[check->rank].gpu >= 0 && check->ranks[peer->rank].gpu >= 0;
    struct trial trial = {.check = check};
    bool has_moved = false;
    const unsigned kinds = has_gpus ? KINDS : KIND_GPU;
    for (unsigned i = 0; i < kinds * check->connections && result_of(&trial) != FAILED; i++) {
        const enum kind kind = i % kinds;
        trial = (struct trial){
            .check = check,
            .turn = turn,
            .peer = peer,
            .kind = kind,
            .connection = i / kinds,
            .has_connected = has_moved,
            .on_gpu = kind >= KIND_GPU,
            .seeds = {seed_of(check->rank, peer->rank, kind), seed_of(peer->rank, check->rank, kind)}};
        run_trial(&trial);
        has_moved |= result_of(&trial) == GOOD;
        if (records)
            record_trial(&trial, findings);
    }
    const bool has_failed = result_of(&trial) == FAILED;
    peer->is_reached |= has_moved && !has_failed;
    if (!records)
        return;
    if (has_failed)
        findings->failed++;
    else if (has_moved)
        findings->passed++;
    else
        note_instance(&findings->unconnected, "ranks %d and %d: %s", check->rank, peer->rank,
                      why_out_of_reach(&trial));
}
