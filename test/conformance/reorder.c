#include "test/conformance/reorder.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "transport/transport.h"

enum { ROOM = 8 };
#define DELAY_NS (20 * FERRY_US)

struct unruly_link {
    struct ferry_link link;
    _Atomic enum unruly_mood mood;
    atomic_uint overtakings;
    struct ferry_op *held[ROOM]; /* oldest first */
    unsigned count;
    unsigned seed;
};

static _Thread_local struct unruly_link *newest;

struct unruly_link *unruly_newest_link(void)
{
    return newest;
}

void unruly_set_mood(struct unruly_link *link, enum unruly_mood mood)
{
    link->mood = mood;
}

unsigned unruly_overtakings(struct unruly_link *link)
{
    return link->overtakings;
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
    struct unruly_link *unruly = (struct unruly_link *)link;
    if (unruly->count == ROOM)
        return FERRY_AGAIN;
    op->mark = ferry_deadline(DELAY_NS);
    unruly->held[unruly->count++] = op;
    return FERRY_IN_FLIGHT;
}

static int carry(const struct unruly_link *unruly, const struct ferry_op *op)
{
    if (unruly->mood == UNRULY_FAIL)
        return ferry_fail(FERRY_ERR_SYSTEM, "the cable is cut");
    if (op->kind == FERRY_OP_SIGNAL_BEHIND || op->kind == FERRY_OP_ADD_BEHIND)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "an unordered transport was asked to keep order");
    if (op->strides.blocks > 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "a transport without strides was given some");
    ferry_op_carry_on_cpu(op, 0, op->bytes);
    return FERRY_OK;
}

/* One op a call, so that the proxy sees every state in between. */
static bool progress(struct ferry_link *link, struct ferry_op_queue *completed)
{
    struct unruly_link *unruly = (struct unruly_link *)link;
    const enum unruly_mood mood = unruly->mood;
    if (unruly->count == 0 || mood == UNRULY_WITHHOLD || !ferry_expired(unruly->held[0]->mark))
        return false;
    const unsigned pick =
        mood == UNRULY_REVERSE ? unruly->count - 1 : (unsigned)rand_r(&unruly->seed) % unruly->count;
    struct ferry_op *op = unruly->held[pick];
    unruly->overtakings += pick > 0;
    unruly->count--;
    memmove(&unruly->held[pick], &unruly->held[pick + 1], (unruly->count - pick) * sizeof(struct ferry_op *));
    op->status = carry(unruly, op);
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

void unruly_register(void)
{
    static struct ferry_transport unruly;
    unruly = ferry_shm_transport; /* it maps memory in the same way */
    unruly.name = "unruly";
    unruly.capabilities = 0;
    unruly.connect = connect;
    unruly.submit = submit;
    unruly.progress = progress;
    /* So that TSan, which sees one process, sees staging. */
    if (getenv("UNRULY_STAGES"))
        unruly.attach = attach_unless_pageable;
    ferry_transport_register(&unruly);
}
