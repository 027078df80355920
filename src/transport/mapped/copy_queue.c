#include "transport/mapped/copy_queue.h"

enum { ENOUGH_BATCHES = 3 };

static uint64_t closed(const struct ferry_host_queue *queue)
{
    return atomic_load_explicit(&queue->closed, memory_order_relaxed);
}

static void close_batch(struct ferry_host_queue *queue)
{
    const uint64_t number = closed(queue);
    queue->plans[number % FERRY_QUEUE_BATCHES] = queue->builder.plan;
    ferry_batch_close(&queue->builder, number, queue->turns);
    queue->turns += !queue->builder.plan.is_for_engine;
    /* [closed] Sequentially consistent with the copy thread's sleep: one of the two sees the other's store.
     */
    atomic_store(&queue->closed, number + 1);
    if (atomic_load(&queue->sleeps) && atomic_exchange(&queue->sleeps, false))
        sem_post(&queue->wake);
}

/* `pieces` is as for ferry_batch_add(). */
static bool add_part(struct ferry_host_queue *queue, const struct ferry_op *op, bool same_gpu,
                     uint64_t *pieces)
{
    struct ferry_batch_builder *builder = &queue->builder;
    const bool is_for_engine = queue->prefers_engine && !ferry_op_needs_kernel(op);
    for (;; close_batch(queue)) {
        if (!builder->batch && closed(queue) - ferry_copy_queue_finished(queue) == FERRY_QUEUE_BATCHES)
            return false;
        if (!builder->batch)
            ferry_batch_open(builder, &queue->pinned->shared.batches[closed(queue) % FERRY_QUEUE_BATCHES],
                             is_for_engine);
        if (builder->plan.is_for_engine == is_for_engine && ferry_batch_add(builder, op, same_gpu, pieces))
            return true;
    }
}

uint64_t ferry_copy_queue_add(struct ferry_host_queue *queue, const struct ferry_op *op, bool same_gpu,
                              uint64_t *added)
{
    if (ferry_op_bytes(op) <= FERRY_BATCH_BYTES)
        return add_part(queue, op, same_gpu, added) ? closed(queue) + 1 : 0;
    while (*added < ferry_op_bytes(op)) {
        const struct ferry_op part = ferry_op_part(op, *added, FERRY_BATCH_BYTES);
        if (!add_part(queue, &part, same_gpu, NULL))
            return 0;
        *added += ferry_op_bytes(&part);
    }
    return closed(queue) + 1;
}

/* ---- Calling for help ---- */

/* Waiting kernels read the lookout several times within this. */
#define TURN_NS (500 * FERRY_US)

/* Whether the queue has left the lookout to others for long enough. */
static bool has_turn(struct ferry_host_queue *queue)
{
    const uint64_t now = ferry_now_ns();
    if (queue->turn_due_ns == 0)
        queue->turn_due_ns = now + TURN_NS;
    return now >= queue->turn_due_ns;
}

/* The communicator's queues take turns at the one word that its waits read. */
static void set_overdue(struct ferry_host_queue *queue, uint64_t overdue)
{
    struct ferry_copy_queue *shared = &queue->pinned->shared;
    uint64_t *word = &queue->host.lookout->overdue_queue;
    if (overdue == 0 && shared->overdue == 0)
        return;
    if (overdue != shared->overdue)
        __atomic_store_n(&shared->overdue, overdue, __ATOMIC_RELEASE); /* [overdue] */
    uint64_t called = __atomic_load_n(word, __ATOMIC_RELAXED);
    const bool is_called = called == (uintptr_t)shared;
    if (overdue != 0 && !is_called && called != 0 && !has_turn(queue))
        return;
    if (is_called == (overdue != 0) ||
        __atomic_compare_exchange_n(word, &called, overdue ? (uintptr_t)shared : 0, false, __ATOMIC_RELAXED,
                                    __ATOMIC_RELAXED))
        queue->turn_due_ns = 0;
}

/* Whether waiting kernels should claim the oldest batch. After one that was, the next need not wait. */
static bool is_overdue(struct ferry_host_queue *queue, uint64_t number)
{
    const uint64_t now = ferry_now_ns();
    const uint64_t index = number % FERRY_QUEUE_BATCHES;
    const uint64_t started = __atomic_load_n(&queue->pinned->shared.started, __ATOMIC_RELAXED);
    if (queue->oldest != number + 1) {
        queue->oldest = number + 1;
        queue->oldest_since_ns = now;
    }
    queue->is_stalled &= started == queue->started_at_stall;
    if (queue->plans[index].is_for_engine || (queue->submitted > number && started > queue->launch_of[index]))
        return false;
    queue->is_stalled |= now - queue->oldest_since_ns >= FERRY_OVERDUE_NS;
    queue->started_at_stall = started;
    return queue->is_stalled && (queue->plans[index].needs_sm || now >= queue->engine_due_ns);
}

void ferry_copy_queue_progress(struct ferry_host_queue *queue)
{
    const uint64_t finished = ferry_copy_queue_finished(queue);
    const uint64_t unfinished = closed(queue) - finished;
    /* While the copy thread is busy with a launch or the GPU has enough to do, more ops can join for free. */
    if (queue->builder.batch &&
        (unfinished == 0 || (unfinished < ENOUGH_BATCHES && queue->submitted == closed(queue))))
        close_batch(queue);
    const uint64_t index = finished % FERRY_QUEUE_BATCHES;
    const bool calls = finished != closed(queue) && !queue->is_broken && is_overdue(queue, finished);
    set_overdue(queue, calls ? ferry_overdue_of(&queue->pinned->shared.batches[index].header) : 0);
}

void ferry_copy_queue_watch(struct ferry_host_queue *queue, uint64_t *seen, struct ferry_error *stall)
{
    struct ferry_watchdog *watchdog = &queue->watchdog;
    const uint64_t finished = ferry_copy_queue_finished(queue);
    const uint64_t assisted = __atomic_load_n(&queue->pinned->shared.assisted, __ATOMIC_RELAXED);
    queue->assists += assisted != 0 && assisted != queue->assisted;
    queue->assisted = assisted;
    if (finished == closed(queue))
        ferry_watchdog_reset(watchdog);
    else if (ferry_watchdog_is_due(watchdog, finished + queue->assists))
        ferry_watchdog_check(watchdog, queue->plans[finished % FERRY_QUEUE_BATCHES].bytes,
                             queue->submitted > finished);
    if (*seen != watchdog->stall_count && watchdog->stall.status != FERRY_OK)
        *stall = watchdog->stall;
    *seen = watchdog->stall_count;
}
