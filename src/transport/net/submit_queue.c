#include "transport/net/submit_queue.h"

#include <string.h>

/* A probe includes the library's own wire-up, which takes UCX seconds on a slow or busy node. */
#define PROBE_NS (15 * FERRY_SECOND)
#define PROBE_POLL_NS (50 * FERRY_US)

void ferry_submit_queue_init(struct ferry_submit_queue *queue, struct ferry_progress_thread *thread,
                             const struct ferry_error *failure,
                             bool (*serve)(struct ferry_progress_cb *, bool *))
{
    memset(queue, 0, offsetof(struct ferry_submit_queue, descs));
    queue->thread = thread;
    queue->failure = failure;
    queue->callback.serve = serve;
}

static void kick(struct ferry_submit_queue *queue)
{
    queue->kicked = queue->added;
    atomic_store(&queue->published, queue->added); /* [descs] */
    ferry_progress_notify(queue->thread, &queue->callback);
}

bool ferry_submit_queue_progress(struct ferry_submit_queue *queue, struct ferry_op_queue *completed,
                                 struct ferry_error *failure)
{
    if (queue->kicked != queue->added)
        kick(queue);
    const uint64_t ended = atomic_load_explicit(&queue->ended, memory_order_acquire); /* [ended] */
    const uint64_t succeeded = atomic_load_explicit(&queue->succeeded, memory_order_relaxed);
    if (succeeded < ended && failure->status == FERRY_OK)
        *failure = *queue->failure;
    for (; queue->returned != ended; queue->returned++) {
        struct ferry_op *op = ferry_op_queue_pop(&queue->in_flight);
        op->status = queue->returned < succeeded ? FERRY_OK : failure->status;
        ferry_op_queue_push(completed, op);
    }
    return queue->returned != queue->added;
}

void ferry_submit_queue_abort(struct ferry_submit_queue *queue)
{
    atomic_store(&queue->aborted, true);
    ferry_progress_notify(queue->thread, &queue->callback);
}

int ferry_submit_queue_probe(struct ferry_submit_queue *queue, void *key, uint64_t address,
                             const struct ferry_wait_limit *limit)
{
    const uint64_t soon = ferry_deadline(PROBE_NS);
    struct ferry_net_desc *desc = &queue->descs[queue->added++ % FERRY_SUBMIT_QUEUE_DEPTH];
    *desc = (struct ferry_net_desc){.kind = FERRY_OP_GET,
                                    .local = (char *)&desc->value,
                                    .key = key,
                                    .remote = address,
                                    .bytes = sizeof(uint64_t)};
    kick(queue);
    while (atomic_load(&queue->ended) != queue->added) {
        const int status = ferry_wait_limit_check(limit);
        if (status != FERRY_OK)
            return status;
        if (ferry_expired(MIN(soon, limit->deadline)))
            return FERRY_ERR_TIMEOUT;
        ferry_sleep(PROBE_POLL_NS);
    }
    queue->returned = queue->added;
    return atomic_load(&queue->succeeded) == queue->added ? FERRY_OK : ferry_error_raise(queue->failure);
}
