/*
 * A link's ops on their way to a progress thread: a ring from the proxy to that thread, and two counts back.
 * The thread works on copies, so it never touches an op.
 */
#ifndef FERRY_TRANSPORT_NET_SUBMIT_QUEUE_H
#define FERRY_TRANSPORT_NET_SUBMIT_QUEUE_H

#include "transport/net/network.h"
#include "transport/net/progress_thread.h"

enum { FERRY_SUBMIT_QUEUE_DEPTH = 1024 };

struct ferry_net_desc {
    alignas(64) enum ferry_op_kind kind;
    bool is_on_gpu; /* this rank's side */
    bool is_hop;
    bool is_fenced;     /* it must follow the earlier ones, which only an ordered transport is asked for */
    char *local;        /* this rank's side, which may be `value` */
    void *local_handle; /* the library's registration of that, or NULL */
    void *key;          /* of the peer's side */
    uint64_t remote, bytes, value;
    const ferry_piece
        *pieces; /* of a run, or NULL. `bytes` then counts them, and both addresses are bases. */
};

struct ferry_submit_queue {
    struct ferry_progress_thread *thread;
    const struct ferry_error *failure; /* the thread fills it in before it fails a descriptor */

    alignas(64) uint64_t added; /* only the proxy uses this group */
    uint64_t kicked, returned;
    struct ferry_op_queue in_flight;

    alignas(64) _Atomic uint64_t published;
    atomic_bool aborted;
    struct ferry_progress_cb callback;

    alignas(64) _Atomic uint64_t succeeded;
    _Atomic uint64_t ended; /* succeeded or failed */

    alignas(64) uint64_t taken; /* only the progress thread uses this group */
    uint64_t taken_bytes;       /* of the next descriptor */
    struct ferry_net_desc descs[FERRY_SUBMIT_QUEUE_DEPTH];
};

/* The ring's pages stay untouched until they are needed. */
void ferry_submit_queue_init(struct ferry_submit_queue *queue, struct ferry_progress_thread *thread,
                             const struct ferry_error *failure,
                             bool (*serve)(struct ferry_progress_cb *, bool *));

/* ---- For whoever drives the link ---- */

/* Leaves `is_on_gpu` and `local_handle` to the caller. Returns NULL if there is no room. */
static inline struct ferry_net_desc *ferry_submit_queue_add(struct ferry_submit_queue *queue,
                                                            struct ferry_op *op)
{
    if (queue->added - queue->returned == FERRY_SUBMIT_QUEUE_DEPTH)
        return NULL;
    struct ferry_net_desc *desc = &queue->descs[queue->added++ % FERRY_SUBMIT_QUEUE_DEPTH];
    const bool gets = op->kind == FERRY_OP_GET;
    const struct ferry_memory *theirs = gets ? op->from : op->to;
    desc->kind = op->kind == FERRY_OP_ADD_BEHIND ? FERRY_OP_ADD : op->kind;
    desc->is_fenced = op->fenced || op->is_signalled || op->kind == FERRY_OP_ADD_BEHIND ||
                      op->kind == FERRY_OP_SIGNAL_BEHIND;
    desc->is_hop = op->is_hop;
    desc->local = gets                       ? op->to->base + op->to_offset
                  : op->kind == FERRY_OP_PUT ? op->from->base + op->from_offset
                                             : (char *)&desc->value;
    desc->key = theirs->key;
    desc->remote = (uintptr_t)theirs->base + (gets ? op->from_offset : op->to_offset);
    desc->bytes = op->pieces ? op->value : op->bytes;
    desc->pieces = op->pieces;
    desc->value = op->value;
    ferry_op_queue_push(&queue->in_flight, op);
    return desc;
}

/* Hands over what was added, and queues what has ended. Returns whether ops are left. */
bool ferry_submit_queue_progress(struct ferry_submit_queue *queue, struct ferry_op_queue *completed,
                                 struct ferry_error *failure);

void ferry_submit_queue_abort(struct ferry_submit_queue *queue);

/*
 * Tests a link before its first op, by reading a word of the peer's into the descriptor's `value`. If no
 * answer comes in 15 seconds, it returns FERRY_ERR_TIMEOUT and leaves the reason to the caller. After any
 * failure the link can only be aborted or disconnected.
 */
int ferry_submit_queue_probe(struct ferry_submit_queue *queue, void *key, uint64_t address,
                             const struct ferry_wait_limit *limit);

/* ---- For the thread ---- */

/* [descs] Pairs with the store in kick(). The next descriptor's cache line is fetched at the same time. */
static inline uint64_t ferry_submit_queue_published(struct ferry_submit_queue *queue)
{
    __builtin_prefetch(&queue->descs[queue->taken % FERRY_SUBMIT_QUEUE_DEPTH]);
    return atomic_load(&queue->published);
}

static inline struct ferry_net_desc *ferry_submit_queue_next(struct ferry_submit_queue *queue)
{
    return &queue->descs[queue->taken % FERRY_SUBMIT_QUEUE_DEPTH];
}

/* A batch has taken that many more bytes of the next descriptor. */
static inline void ferry_submit_queue_take(struct ferry_submit_queue *queue, uint64_t bytes)
{
    const bool is_whole = queue->taken_bytes + bytes == ferry_submit_queue_next(queue)->bytes;
    queue->taken += is_whole;
    queue->taken_bytes = is_whole ? 0 : queue->taken_bytes + bytes;
}

/* So many descriptors have ended since the start. The new ones have all succeeded, or all failed. */
static inline void ferry_submit_queue_end(struct ferry_submit_queue *queue, uint64_t descs,
                                          bool have_succeeded)
{
    if (have_succeeded)
        atomic_store_explicit(&queue->succeeded, descs, memory_order_relaxed);
    /* [ended] Pairs with the acquire in ferry_submit_queue_progress(). */
    atomic_store_explicit(&queue->ended, descs, memory_order_release);
}

#endif
