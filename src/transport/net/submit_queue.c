#include "transport/net/submit_queue.h"

#include <string.h>

/* It includes the library's own wire-up, which takes UCX seconds on a slow or busy node. */
#define PROOF_NS (15 * FERRY_SECOND)
#define PROOF_POLL_NS (50 * FERRY_US)

void ferry_relay_init(struct ferry_relay *relay, struct ferry_worker *worker,
                      const struct ferry_error *failure, bool (*serve)(struct ferry_task *, bool *))
{
    memset(relay, 0, offsetof(struct ferry_relay, jobs));
    relay->worker = worker;
    relay->failure = failure;
    relay->task.serve = serve;
}

static void kick(struct ferry_relay *relay)
{
    relay->kicked = relay->added;
    atomic_store_explicit(&relay->published, relay->added, memory_order_release); /* [jobs] */
    ferry_worker_ring(relay->worker, &relay->task);
}

bool ferry_relay_progress(struct ferry_relay *relay, struct ferry_op_queue *completed,
                          struct ferry_error *failure)
{
    if (relay->kicked != relay->added)
        kick(relay);
    const uint64_t ended = atomic_load_explicit(&relay->ended, memory_order_acquire); /* [ended] */
    const uint64_t landed = atomic_load_explicit(&relay->landed, memory_order_relaxed);
    if (landed < ended && failure->status == FERRY_OK)
        *failure = *relay->failure;
    for (; relay->returned != ended; relay->returned++) {
        struct ferry_op *op = ferry_op_queue_pop(&relay->in_flight);
        op->status = relay->returned < landed ? FERRY_OK : failure->status;
        ferry_op_queue_push(completed, op);
    }
    return relay->returned != relay->added;
}

void ferry_relay_abort_link(struct ferry_relay *relay)
{
    atomic_store(&relay->aborted, true);
    ferry_worker_ring(relay->worker, &relay->task);
}

int ferry_relay_prove(struct ferry_relay *relay, void *key, uint64_t address,
                      const struct ferry_wait_limit *limit)
{
    const uint64_t soon = ferry_deadline(PROOF_NS);
    struct ferry_job *job = &relay->jobs[relay->added++ % FERRY_RELAY_JOBS];
    *job = (struct ferry_job){.kind = FERRY_OP_GET,
                              .local = (char *)&job->value,
                              .key = key,
                              .remote = address,
                              .bytes = sizeof(uint64_t)};
    kick(relay);
    while (atomic_load(&relay->ended) != relay->added) {
        const int status = ferry_wait_limit_check(limit);
        if (status != FERRY_OK)
            return status;
        if (ferry_expired(soon < limit->deadline ? soon : limit->deadline))
            return FERRY_ERR_TIMEOUT;
        ferry_sleep(PROOF_POLL_NS);
    }
    relay->returned = relay->added;
    return atomic_load(&relay->landed) == relay->added ? FERRY_OK : ferry_error_raise(relay->failure);
}
