#include "nccl/launch.h"

#include <stdlib.h>

#include "base/thread.h"
#include "core/comm_context.h"
#include "device/user_stream.h"
#include "nccl/siblings.h"

/* One communicator's part of a group. All of it goes on the first stream, and the others wait for that. */
struct share {
    ncclComm_t comm;
    cudaStream_t stream;
    struct ferry_nccl_operation *operations, *end; /* of the whole group */
    ferry_transfer *transfers;
    size_t transfer_count;
};

static const ferry_collective *collective_of(struct ferry_nccl_operation *operation)
{
    if (!operation->collective.factor_on_stream)
        operation->collective.factor = &operation->factor;
    return &operation->collective;
}

int ferry_nccl_check(struct ferry_nccl_operation *operation)
{
    ferry_coll_plan plan;
    return operation->is_transfer
               ? FERRY_OK
               : ferry_coll_explain(operation->comm->coll, collective_of(operation), &plan);
}

static int run_collective(struct ferry_nccl_operation *operation, cudaStream_t stream)
{
    const int status = ferry_coll_run(operation->comm->coll, collective_of(operation), stream);
    if (status == FERRY_ERR_PEER_GONE)
        operation->comm->needed_lost_rank = true;
    return status;
}

int ferry_nccl_launch_one(struct ferry_nccl_operation *operation)
{
    ferry_coll *coll = operation->comm->coll;
    if (!operation->is_transfer)
        return run_collective(operation, operation->stream);
    if (operation->transfer.peer == operation->comm->rank)
        return ferry_fail_usage("a transfer to this rank itself needs both its ends in one group");
    return ferry_coll_exchange(coll, &operation->transfer, 1, operation->stream);
}

/* ---- Groups ---- */

static struct share *share_of(struct share *shares, size_t count, ncclComm_t comm)
{
    while (count > 0 && shares[count - 1].comm != comm)
        count--;
    return count > 0 ? &shares[count - 1] : NULL;
}

/* Has the first stream wait for the share's others, or with `is_after` those for the first. */
static int tie_streams(const struct share *share, bool is_after)
{
    int status = FERRY_OK;
    cudaStream_t last = share->stream;
    for (const struct ferry_nccl_operation *at = share->operations; at < share->end && status == FERRY_OK;
         at++) {
        if (at->comm != share->comm || at->stream == share->stream || at->stream == last ||
            share->comm->gpu < 0)
            continue;
        last = at->stream;
        status = ferry_stream_follow(ferry_comm_context(share->comm->ferry), is_after ? last : share->stream,
                                     is_after ? share->stream : last);
    }
    return status;
}

static int list_transfers(struct share *share)
{
    int own_balance = 0;
    for (const struct ferry_nccl_operation *at = share->operations; at < share->end; at++) {
        if (at->comm != share->comm || !at->is_transfer)
            continue;
        share->transfers[share->transfer_count++] = at->transfer;
        if (at->transfer.peer == share->comm->rank)
            own_balance += at->transfer.receives ? -1 : 1;
    }
    return own_balance == 0
               ? FERRY_OK
               : ferry_fail_usage("a transfer to this rank itself needs both its ends in one group");
}

static int check_siblings(const struct share *shares, size_t count, const struct share *share)
{
    ncclComm_t comm = share->comm;
    bool has_sibling = false;
    for (const struct share *other = shares; other < shares + count && comm->gpu >= 0; other++) {
        if (other == share || other->comm->family != comm->family)
            continue;
        has_sibling = true;
        /* They would run one after the other, and the first would wait for the second. */
        if (other->comm->gpu == comm->gpu && other->stream == share->stream)
            return ferry_fail_usage("ranks %d and %d share a GPU, so they need a stream each", comm->rank,
                                    other->comm->rank);
    }
    int status = FERRY_OK;
    for (const struct ferry_nccl_operation *at = share->operations;
         has_sibling && at < share->end && status == FERRY_OK; at++)
        status = at->comm == comm ? ferry_nccl_check_among_siblings(at) : FERRY_OK;
    return status;
}

/* The same order on all ranks, or two that put several communicators on one stream could deadlock. */
static int compare_shares(const void *one, const void *other)
{
    ncclComm_t a = ((const struct share *)one)->comm, b = ((const struct share *)other)->comm;
    return a->family != b->family ? (a->family > b->family) - (a->family < b->family) : a->rank - b->rank;
}

static int launch_transfers(const struct share *share)
{
    return share->transfer_count == 0 ? FERRY_OK
                                      : ferry_coll_exchange(share->comm->coll, share->transfers,
                                                            share->transfer_count, share->stream);
}

/* A failure on one communicator does not stop the others, whose peers would be left to wait. */
static int launch_shares(struct share *shares, size_t count)
{
    struct ferry_error error;
    error.status = FERRY_OK;
    for (size_t i = 0; i < count; i++)
        ferry_error_keep(&error, tie_streams(&shares[i], false));
    if (error.status != FERRY_OK)
        return ferry_error_raise(&error);
    for (struct ferry_nccl_operation *at = shares->operations; at < shares->end; at++) {
        const struct share *share = at->is_transfer ? NULL : share_of(shares, count, at->comm);
        if (share)
            ferry_error_keep(&error, run_collective(at, share->stream));
    }
    for (size_t i = 0; i < count; i++)
        ferry_error_keep(&error, launch_transfers(&shares[i]));
    for (size_t i = 0; i < count; i++)
        ferry_error_keep(&error, tie_streams(&shares[i], true));
    return ferry_error_raise(&error);
}

struct worker {
    struct share *share;
    pthread_t thread;
    struct ferry_error error;
    bool has_started;
};

static void *work(void *argument)
{
    struct worker *worker = argument;
    ferry_error_keep(&worker->error, launch_shares(worker->share, 1));
    return NULL;
}

/* Without a GPU a call returns only once it is done, so each communicator takes a thread. */
static int launch_side_by_side(struct share *shares, size_t count)
{
    struct ferry_error error = {FERRY_OK, ""};
    struct worker *workers = calloc(count, sizeof(*workers));
    if (!workers)
        return ferry_fail_memory("a group");
    for (size_t i = 0; i < count; i++) {
        workers[i].share = &shares[i];
        const int status = ferry_thread_start(&workers[i].thread, "ferry-group", work, &workers[i]);
        workers[i].has_started = status == FERRY_OK;
        ferry_error_keep(&error, status);
        if (status != FERRY_OK)
            ferry_comm_abort(shares[i].comm->ferry);
    }
    for (size_t i = 0; i < count; i++) {
        if (workers[i].has_started)
            pthread_join(workers[i].thread, NULL);
        ferry_error_keep(&error, ferry_error_raise(&workers[i].error));
    }
    free(workers);
    return ferry_error_raise(&error);
}

int ferry_nccl_launch_all(struct ferry_nccl_operation *operations, size_t count)
{
    if (count == 1)
        return ferry_nccl_launch_one(operations);
    struct share *shares = malloc(count * (sizeof(*shares) + sizeof(ferry_transfer)));
    if (!shares)
        return ferry_fail_memory("a group");
    ferry_transfer *transfers = (ferry_transfer *)(shares + count);
    size_t share_count = 0;
    bool has_cpu_rank = false;
    int status = FERRY_OK;
    for (struct ferry_nccl_operation *at = operations; at < operations + count && status == FERRY_OK; at++) {
        if (share_of(shares, share_count, at->comm))
            continue;
        struct share *share = &shares[share_count++];
        *share = (struct share){at->comm, at->stream, operations, operations + count, transfers, 0};
        status = list_transfers(share);
        transfers += share->transfer_count;
        has_cpu_rank |= at->comm->gpu < 0;
    }
    qsort(shares, share_count, sizeof(*shares), compare_shares);
    for (size_t i = 0; i < share_count && status == FERRY_OK; i++)
        status = check_siblings(shares, share_count, &shares[i]);
    if (status == FERRY_OK && share_count > 0)
        status = has_cpu_rank && share_count > 1 ? launch_side_by_side(shares, share_count)
                                                 : launch_shares(shares, share_count);
    free(shares);
    return status;
}
