#include "nccl/launch.h"

#include <stdlib.h>

#include "base/thread.h"
#include "device/user_stream.h"

/* A thread that drives several ranks must not fill the driver's queue for one before it gets to the next. */
enum { MOST_DEFERRED = 208 };

/* One communicator's part of a group. All of it goes on the first stream, and the others wait for that. */
struct batch {
    ncclComm_t comm;
    cudaStream_t stream;
    struct ferry_nccl_operation *operations, *end; /* of the whole group */
    ferry_transfer *transfers;
    size_t transfer_count;
    ferry_collective *deferred; /* allreduces, which Ferry may fuse */
    size_t deferred_count;
};

static bool is_collective(const struct ferry_nccl_operation *operation)
{
    return !operation->is_transfer && !operation->is_one_sided;
}

static const ferry_collective *collective_of(struct ferry_nccl_operation *operation)
{
    if (!operation->collective.factor_on_stream)
        operation->collective.factor = &operation->factor;
    return &operation->collective;
}

int ferry_nccl_check(struct ferry_nccl_operation *operation)
{
    ferry_coll_plan plan;
    return is_collective(operation)
               ? ferry_coll_explain(operation->comm->coll, collective_of(operation), &plan)
               : FERRY_OK;
}

static int note_lost_rank(ncclComm_t comm, int status)
{
    if (status == FERRY_ERR_PEER_GONE)
        comm->needed_lost_rank = true;
    return status;
}

static int run_collective(struct ferry_nccl_operation *operation, cudaStream_t stream)
{
    return note_lost_rank(operation->comm,
                          ferry_coll_run(operation->comm->coll, collective_of(operation), stream));
}

int ferry_nccl_launch_one(struct ferry_nccl_operation *operation)
{
    ferry_coll *coll = operation->comm->coll;
    if (operation->is_one_sided)
        return ferry_nccl_launch_one_sided(operation->comm, operation, 1, operation->stream);
    if (!operation->is_transfer)
        return run_collective(operation, operation->stream);
    if (operation->transfer.peer == operation->comm->rank)
        return ferry_fail_usage("a transfer to this rank itself needs both its ends in one group");
    return ferry_coll_exchange(coll, &operation->transfer, 1, operation->stream);
}

/* ---- Groups ---- */

static struct batch *batch_of(struct batch *batches, size_t count, ncclComm_t comm)
{
    while (count > 0 && batches[count - 1].comm != comm)
        count--;
    return count > 0 ? &batches[count - 1] : NULL;
}

/* Makes the first stream wait for the batch's others, or with `is_after` those for the first. */
static int join_streams(const struct batch *batch, bool is_after)
{
    int status = FERRY_OK;
    cudaStream_t last = batch->stream;
    for (const struct ferry_nccl_operation *at = batch->operations; at < batch->end && status == FERRY_OK;
         at++) {
        if (at->comm != batch->comm || at->stream == batch->stream || at->stream == last ||
            batch->comm->gpu < 0)
            continue;
        last = at->stream;
        status = ferry_stream_follow(batch->comm->context, is_after ? last : batch->stream,
                                     is_after ? batch->stream : last);
    }
    return status;
}

/* Also counts the collectives. */
static int list_transfers(struct batch *batch, size_t *collectives)
{
    int own_balance = 0;
    for (const struct ferry_nccl_operation *at = batch->operations; at < batch->end; at++) {
        *collectives += at->comm == batch->comm && is_collective(at);
        if (at->comm != batch->comm || !at->is_transfer)
            continue;
        batch->transfers[batch->transfer_count++] = at->transfer;
        if (at->transfer.peer == batch->comm->rank)
            own_balance += at->transfer.receives ? -1 : 1;
    }
    return own_balance == 0
               ? FERRY_OK
               : ferry_fail_usage("a transfer to this rank itself needs both its ends in one group");
}

static int check_local_ranks(const struct batch *batches, size_t count, const struct batch *batch)
{
    ncclComm_t comm = batch->comm;
    bool has_local_peer = false;
    for (const struct batch *other = batches; other < batches + count && comm->gpu >= 0; other++) {
        if (other == batch || other->comm->hash != comm->hash)
            continue;
        has_local_peer = true;
        /* They would run one after the other, and the first would wait for the second. */
        if (other->comm->gpu == comm->gpu && other->stream == batch->stream)
            return ferry_fail_usage("ranks %d and %d share a GPU, so they need a stream each", comm->rank,
                                    other->comm->rank);
    }
    int status = FERRY_OK;
    for (const struct ferry_nccl_operation *at = batch->operations;
         has_local_peer && at < batch->end && status == FERRY_OK; at++)
        status = at->comm == comm ? ferry_nccl_check_local_rank(at) : FERRY_OK;
    return status;
}

/* The same order on all ranks, or two that put several communicators on one stream could deadlock. */
static int compare_batches(const void *one, const void *other)
{
    ncclComm_t a = ((const struct batch *)one)->comm, b = ((const struct batch *)other)->comm;
    return a->hash != b->hash ? (a->hash > b->hash) - (a->hash < b->hash) : a->rank - b->rank;
}

static int launch_transfers(const struct batch *batch)
{
    return batch->transfer_count == 0 ? FERRY_OK
                                      : ferry_coll_exchange(batch->comm->coll, batch->transfers,
                                                            batch->transfer_count, batch->stream);
}

static void launch_deferred(struct batch *batches, size_t count, struct ferry_error *error)
{
    for (struct batch *batch = batches; batch < batches + count; batch++) {
        if (batch->deferred_count > 0)
            ferry_error_keep(error, note_lost_rank(batch->comm, ferry_coll_run_group(
                                                                    batch->comm->coll, batch->deferred,
                                                                    batch->deferred_count, batch->stream)));
        batch->deferred_count = 0;
    }
}

/*
 * Only the ranks of one communicator defer calls at a time, so communicators keep the order of their calls.
 * Other streams are no exception: a call may block the thread, or wait for room on the GPU.
 */
static bool follows_deferred(const struct batch *batches, size_t count, const struct batch *batch)
{
    for (const struct batch *other = batches; other < batches + count; other++)
        if (other->deferred_count > 0 && other->comm->hash != batch->comm->hash)
            return true;
    return false;
}

static void launch_collectives(struct batch *batches, size_t count, struct ferry_error *error)
{
    for (struct ferry_nccl_operation *at = batches->operations; at < batches->end; at++) {
        struct batch *batch = is_collective(at) ? batch_of(batches, count, at->comm) : NULL;
        if (!batch)
            continue;
        const bool is_deferred = at->collective.kind == FERRY_ALLREDUCE;
        if (!is_deferred || batch->deferred_count == MOST_DEFERRED || follows_deferred(batches, count, batch))
            launch_deferred(batches, count, error);
        if (is_deferred)
            batch->deferred[batch->deferred_count++] = *collective_of(at);
        else
            ferry_error_keep(error, run_collective(at, batch->stream));
    }
    launch_deferred(batches, count, error);
}

/* A failure on one communicator does not stop the others, whose peers would be left to wait. */
static int launch_batches(struct batch *batches, size_t count)
{
    struct ferry_error error;
    error.status = FERRY_OK;
    for (size_t i = 0; i < count; i++)
        ferry_error_keep(&error, join_streams(&batches[i], false));
    if (error.status != FERRY_OK)
        return ferry_error_raise(&error);
    for (const struct batch *batch = batches; batch < batches + count; batch++)
        ferry_error_keep(&error, ferry_nccl_launch_one_sided(batch->comm, batch->operations,
                                                             (size_t)(batch->end - batch->operations),
                                                             batch->stream));
    launch_collectives(batches, count, &error);
    for (size_t i = 0; i < count; i++)
        ferry_error_keep(&error, launch_transfers(&batches[i]));
    for (size_t i = 0; i < count; i++)
        ferry_error_keep(&error, join_streams(&batches[i], true));
    return ferry_error_raise(&error);
}

struct launcher {
    struct batch *batch;
    pthread_t thread;
    struct ferry_error error;
    bool has_started;
};

static void *work(void *argument)
{
    struct launcher *launcher = argument;
    ferry_error_keep(&launcher->error, launch_batches(launcher->batch, 1));
    return NULL;
}

/* Without a GPU a call returns only once it is done, so each communicator takes a thread. */
static int launch_on_threads(struct batch *batches, size_t count)
{
    struct ferry_error error = {FERRY_OK, ""};
    struct launcher *launchers = calloc(count, sizeof(*launchers));
    if (!launchers)
        return ferry_fail_memory("a group");
    for (size_t i = 0; i < count; i++) {
        launchers[i].batch = &batches[i];
        const int status = ferry_thread_start(&launchers[i].thread, "ferry-group", work, &launchers[i]);
        launchers[i].has_started = status == FERRY_OK;
        ferry_error_keep(&error, status);
        if (status != FERRY_OK)
            ferry_comm_abort(batches[i].comm->ferry);
    }
    for (size_t i = 0; i < count; i++) {
        if (launchers[i].has_started)
            pthread_join(launchers[i].thread, NULL);
        ferry_error_keep(&error, ferry_error_raise(&launchers[i].error));
    }
    free(launchers);
    return ferry_error_raise(&error);
}

int ferry_nccl_launch_all(struct ferry_nccl_operation *operations, size_t count)
{
    if (count == 1)
        return ferry_nccl_launch_one(operations);
    struct batch *batches =
        malloc(count * (sizeof(*batches) + sizeof(ferry_transfer) + sizeof(ferry_collective)));
    if (!batches)
        return ferry_fail_memory("a group");
    ferry_transfer *transfers = (ferry_transfer *)(batches + count);
    ferry_collective *deferred = (ferry_collective *)(transfers + count);
    size_t batch_count = 0, collectives = 0;
    bool has_cpu_rank = false;
    int status = FERRY_OK;
    for (struct ferry_nccl_operation *at = operations; at < operations + count && status == FERRY_OK; at++) {
        if (batch_of(batches, batch_count, at->comm))
            continue;
        struct batch *batch = &batches[batch_count++];
        *batch = (struct batch){
            at->comm, at->stream, operations, operations + count, transfers, 0, deferred + collectives, 0};
        status = list_transfers(batch, &collectives);
        transfers += batch->transfer_count;
        has_cpu_rank |= at->comm->gpu < 0;
    }
    qsort(batches, batch_count, sizeof(*batches), compare_batches);
    for (size_t i = 0; i < batch_count && status == FERRY_OK; i++)
        status = check_local_ranks(batches, batch_count, &batches[i]);
    if (status == FERRY_OK && batch_count > 0)
        status = has_cpu_rank && batch_count > 1 ? launch_on_threads(batches, batch_count)
                                                 : launch_batches(batches, batch_count);
    free(batches);
    return status;
}
