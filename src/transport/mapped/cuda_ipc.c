/*
 * GPUs within a node or an NVLink fabric. What touches GPU memory goes by the copy queue. The proxy thread
 * itself does the rest, since PCIe gives a GPU no atomic in common with the CPU, and kernels cannot reach
 * pageable memory.
 */
#include <stdlib.h>
#include <string.h>

#include "transport/mapped/bounce.h"

struct ipc_link {
    struct ferry_link link;
    struct ferry_host_queue *queue;
    bool same_gpu;
    struct ferry_op_queue in_flight; /* in the queue; a mark is the batches that must have finished */
    struct ferry_op *current; /* the next op, which is not all in the queue; its mark is its progress */
    struct ferry_bounce bounce;
    uint64_t budget; /* of the CPU */
    uint64_t stalls_seen;
};

static int ipc_start(const struct ferry_transport_host *host, void **state)
{
    if (host->gpu < 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this rank has no GPU");
    return ferry_copy_thread_start(host, (struct ferry_host_queue **)state);
}

static void ipc_stop(void *queue)
{
    ferry_copy_thread_stop(queue);
}

static int ipc_connect(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                       struct ferry_link **link)
{
    struct ferry_host_queue *queue = state;
    struct ipc_link *ipc = calloc(1, sizeof(*ipc));
    if (!ipc)
        return ferry_fail_memory("a connection");
    ipc->queue = queue;
    ipc->same_gpu = strcmp(here->gpu_uuid, there->gpu_uuid) == 0;
    ipc->budget = FERRY_CPU_SLICE;
    ipc->link.copies_by_kernel = !queue->prefers_engine;
    ipc->link.longest_in_run = queue->prefers_engine ? 0 : 1U << FERRY_RUN_SHIFT;
    ipc->link.reaches_only_gpu = !ferry_token_equal(here->node, there->node);
    /* What joins two nodes is NVLink, which has them. */
    ipc->link.lacks_atomics = !ipc->same_gpu && !ipc->link.reaches_only_gpu &&
                              !ferry_gpu_has_peer_atomics(queue->host.gpu, there->gpu_uuid);
    if (queue->kernel && ferry_copy_kernel_multicasts(queue->kernel))
        ipc->link.multicast_sources = ~(1U << FERRY_TYPE_PAGEABLE);
    *link = &ipc->link;
    return FERRY_OK;
}

static int ipc_attach(struct ferry_link *link, const struct ferry_mem_handle *mem_handle,
                      const struct ferry_segment_source *segment_source, struct ferry_memory *memory)
{
    if (link->reaches_only_gpu && mem_handle->bytes > 0 && mem_handle->buffer.type != FERRY_TYPE_VMM)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "another node can map only VMM memory with a fabric handle, such as ferry_alloc's");
    return ferry_memory_attach(mem_handle, segment_source, ((struct ipc_link *)link)->queue->host.gpu,
                               memory);
}

static bool is_on_gpu(const struct ferry_memory *memory)
{
    return memory && (memory->reach == FERRY_REACH_GPU || memory->reach == FERRY_REACH_MULTICAST);
}

static bool is_pageable(const struct ferry_op *op)
{
    return op->to->reach == FERRY_REACH_CPU || (op->from && op->from->reach == FERRY_REACH_CPU);
}

static bool goes_by_queue(const struct ferry_op *op)
{
    return !is_pageable(op) &&
           (is_on_gpu(op->to) || is_on_gpu(op->from) || op->kind == FERRY_OP_SIGNAL_BEHIND);
}

static bool ipc_takes_run(const struct ferry_link *link, const struct ferry_op *first, bool is_signalled)
{
    (void)link, (void)is_signalled;
    return goes_by_queue(first);
}

static int fail_op(struct ipc_link *ipc, struct ferry_op *op, int status)
{
    ferry_error_keep(&ipc->link.failure, status);
    op->status = ipc->link.failure.status;
    return FERRY_OK;
}

/* FERRY_OK if the op is complete, FERRY_IN_FLIGHT if it is all in the queue, or else FERRY_AGAIN. */
static int advance(struct ipc_link *ipc, struct ferry_op *op)
{
    struct ferry_host_queue *queue = ipc->queue;
    if (queue->has_context_ended && op->kind == FERRY_OP_DRAIN) /* its kernels have ended with it */
        return FERRY_OK;
    if (queue->is_broken)
        return fail_op(ipc, op, ferry_error_raise(&queue->failure));
    ipc->link.is_on_cpu = !goes_by_queue(op);
    if (ipc->link.is_on_cpu) {
        /* The CPU's part has to follow the link's earlier ops. */
        const bool is_complete =
            !ipc->in_flight.first && (is_on_gpu(op->to) || is_on_gpu(op->from)
                                          ? ferry_bounce_advance(&ipc->bounce, queue, op, ipc->same_gpu)
                                          : ferry_op_advance_on_cpu(op, &ipc->budget));
        return is_complete ? FERRY_OK : FERRY_AGAIN;
    }
    if (!queue->kernel && ferry_op_needs_kernel(op))
        return fail_op(ipc, op,
                       ferry_fail(FERRY_ERR_UNSUPPORTED, "an add to GPU memory takes the copy kernel: %s",
                                  queue->no_kernel.reason));
    const uint64_t batches = ferry_copy_queue_add(queue, op, ipc->same_gpu, &op->mark);
    if (batches == 0)
        return FERRY_AGAIN;
    op->mark = batches;
    ferry_op_queue_push(&ipc->in_flight, op);
    return FERRY_IN_FLIGHT;
}

static int ipc_submit(struct ferry_link *link, struct ferry_op *op)
{
    struct ipc_link *ipc = (struct ipc_link *)link;
    if (ipc->current)
        return FERRY_AGAIN;
    op->mark = 0;
    const int result = advance(ipc, op);
    if (result == FERRY_AGAIN)
        ipc->current = op;
    return result == FERRY_OK ? FERRY_OK : FERRY_IN_FLIGHT;
}

static void collect(struct ipc_link *ipc, struct ferry_op_queue *completed)
{
    const bool is_broken = ipc->queue->is_broken;
    const uint64_t finished = ferry_copy_queue_finished(ipc->queue);
    for (struct ferry_op *op; (op = ipc->in_flight.first) && (op->mark <= finished || is_broken);) {
        if (op->mark > finished)
            fail_op(ipc, op, ferry_error_raise(&ipc->queue->failure));
        ferry_op_queue_push(completed, ferry_op_queue_pop(&ipc->in_flight));
    }
}

static bool ipc_progress(struct ferry_link *link, struct ferry_op_queue *completed)
{
    struct ipc_link *ipc = (struct ipc_link *)link;
    const unsigned parts = ipc->bounce.sent + ipc->bounce.retired;
    ipc->budget = FERRY_CPU_SLICE;
    collect(ipc, completed);
    const int result = ipc->current ? advance(ipc, ipc->current) : FERRY_AGAIN;
    if (result == FERRY_OK)
        ferry_op_queue_push(completed, ipc->current);
    if (result != FERRY_AGAIN)
        ipc->current = NULL;
    ferry_copy_queue_progress(ipc->queue);
    const bool moved =
        completed->first || ipc->budget != FERRY_CPU_SLICE || parts != ipc->bounce.sent + ipc->bounce.retired;
    if (!moved && (ipc->in_flight.first || ipc->current))
        ferry_copy_queue_watch(ipc->queue, &ipc->stalls_seen, &link->stall);
    return moved;
}

const struct ferry_transport ferry_cuda_ipc_transport = {
    .name = "cuda_ipc",
    .capabilities = FERRY_CAP_ORDERED | FERRY_CAP_GPU_MEMORY | FERRY_CAP_MAPS | FERRY_CAP_STRIDES |
                    FERRY_CAP_NVLINK_FABRIC,
    .start = ipc_start,
    .stop = ipc_stop,
    .connect = ipc_connect,
    .attach = ipc_attach,
    .takes_run = ipc_takes_run,
    .submit = ipc_submit,
    .progress = ipc_progress,
};
