/* Implements the "reorder" test transport on top of shm's memory mapping. */
#include "test/conformance/reorder.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "transport/transport.h"

enum { ROOM = 8 };
#define DELAY_NS (20 * FERRY_US)

struct reorder_link {
    struct ferry_link link;
    _Atomic enum reorder_mode mode;
    atomic_uint out_of_order;
    struct ferry_op *held[ROOM]; /* oldest first */
    unsigned count;
    unsigned seed;
};

static _Thread_local struct reorder_link *newest;

struct reorder_link *reorder_newest_link(void)
{
    return newest;
}

void reorder_set_mode(struct reorder_link *link, enum reorder_mode mode)
{
    link->mode = mode;
}

unsigned reorder_out_of_order_count(struct reorder_link *link)
{
    return link->out_of_order;
}

static int connect(void *state, const struct ferry_locality *here, const struct ferry_locality *there,
                   struct ferry_link **link)
{
    (void)state;
    (void)here;
    (void)there;
    newest = calloc(1, sizeof(*newest));
    *link = (struct ferry_link *)newest;
    return newest ? FERRY_OK : ferry_fail_memory("a connection");
}

static int submit(struct ferry_link *link, struct ferry_op *op)
{
    struct reorder_link *reorder = (struct reorder_link *)link;
    if (reorder->count == ROOM)
        return FERRY_AGAIN;
    op->mark = ferry_deadline(DELAY_NS);
    reorder->held[reorder->count++] = op;
    return FERRY_IN_FLIGHT;
}

static int execute(const struct reorder_link *reorder, const struct ferry_op *op)
{
    if (reorder->mode == REORDER_FAIL)
        return ferry_fail(FERRY_ERR_SYSTEM, "the cable is cut");
    if (op->kind == FERRY_OP_SIGNAL_BEHIND || op->kind == FERRY_OP_ADD_BEHIND)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "an unordered transport was asked to keep order");
    if (op->strides.blocks > 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "a transport without strides was given some");
    ferry_op_execute_on_cpu(op, 0, op->bytes);
    return FERRY_OK;
}

/* One op a call, so that the proxy sees every state in between. */
static bool progress(struct ferry_link *link, struct ferry_op_queue *completed)
{
    struct reorder_link *reorder = (struct reorder_link *)link;
    const enum reorder_mode mode = reorder->mode;
    if (reorder->count == 0 || mode == REORDER_WITHHOLD || !ferry_expired(reorder->held[0]->mark))
        return false;
    const unsigned pick =
        mode == REORDER_REVERSE ? reorder->count - 1 : (unsigned)rand_r(&reorder->seed) % reorder->count;
    struct ferry_op *op = reorder->held[pick];
    reorder->out_of_order += pick > 0;
    reorder->count--;
    memmove(&reorder->held[pick], &reorder->held[pick + 1],
            (reorder->count - pick) * sizeof(struct ferry_op *));
    op->status = execute(reorder, op);
    ferry_error_keep(&link->failure, op->status);
    ferry_op_queue_push(completed, op);
    return true;
}

static int attach_unless_pageable(struct ferry_link *link, const struct ferry_mem_handle *mem_handle,
                                  const struct ferry_segment_source *segment_source,
                                  struct ferry_memory *memory)
{
    if (mem_handle->bytes > 0 && mem_handle->buffer.type == FERRY_TYPE_PAGEABLE)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "it maps host memory only if it is from ferry_alloc");
    return ferry_shm_transport.attach(link, mem_handle, segment_source, memory);
}

void reorder_register(void)
{
    static struct ferry_transport reorder;
    reorder = ferry_shm_transport; /* it maps memory in the same way */
    reorder.name = "reorder";
    reorder.capabilities = 0;
    reorder.connect = connect;
    reorder.submit = submit;
    reorder.progress = progress;
    /* So that TSan, which sees one process, sees staging. */
    if (getenv("REORDER_NEEDS_STAGING"))
        reorder.attach = attach_unless_pageable;
    ferry_transport_register(&reorder);
}
