/*
 * A link's ops on their way to a worker: a ring from the proxy to that thread, and two counts back. The
 * thread works on copies, so it never touches an op.
 */
#ifndef FERRY_TRANSPORT_NET_SUBMIT_QUEUE_H
#define FERRY_TRANSPORT_NET_SUBMIT_QUEUE_H

#include "transport/net/network.h"
#include "transport/net/progress_thread.h"

enum { FERRY_RELAY_JOBS = 1024 };

struct ferry_job {
    enum ferry_op_kind kind;
    bool is_on_gpu; /* this rank's side */
    bool is_hop;
    char *local; /* this rank's side, which may be `value` */
    void *known; /* the library's registration of that, or NULL */
    void *key;   /* of the peer's side */
    uint64_t remote, bytes, value;
};

struct ferry_relay {
    struct ferry_worker *worker;
    const struct ferry_error *failure; /* the thread's, which it fills in before it fails a job */

    alignas(64) uint64_t added; /* the proxy's */
    uint64_t kicked, returned;
    struct ferry_op_queue in_flight;

    alignas(64) _Atomic uint64_t published;
    atomic_bool aborted;
    struct ferry_task task;

    alignas(64) _Atomic uint64_t landed;
    _Atomic uint64_t ended; /* landed, or failed */

    alignas(64) uint64_t taken; /* the thread's */
    uint64_t taken_bytes;       /* of the next job */
    struct ferry_job jobs[FERRY_RELAY_JOBS];
};

/* The ring's pages stay untouched until they are needed. */
void ferry_relay_init(struct ferry_relay *relay, struct ferry_worker *worker,
                      const struct ferry_error *failure, bool (*serve)(struct ferry_task *, bool *));

/* ---- For whoever drives the link ---- */

/* Leaves `is_on_gpu` and `known` to the caller. Returns NULL if there is no room. */
static inline struct ferry_job *ferry_relay_add(struct ferry_relay *relay, struct ferry_op *op)
{
    if (relay->added - relay->returned == FERRY_RELAY_JOBS)
        return NULL;
    struct ferry_job *job = &relay->jobs[relay->added++ % FERRY_RELAY_JOBS];
    const bool gets = op->kind == FERRY_OP_GET;
    const struct ferry_memory *theirs = gets ? op->from : op->to;
    job->kind = op->kind;
    job->is_hop = op->is_hop;
    job->local = gets                       ? op->to->base + op->to_offset
                 : op->kind == FERRY_OP_PUT ? op->from->base + op->from_offset
                                            : (char *)&job->value;
    job->key = theirs->key;
    job->remote = (uintptr_t)theirs->base + (gets ? op->from_offset : op->to_offset);
    job->bytes = op->bytes;
    job->value = op->value;
    ferry_op_queue_push(&relay->in_flight, op);
    return job;
}

/* Hands over what was added, and queues what has ended. Returns whether ops are left. */
bool ferry_relay_progress(struct ferry_relay *relay, struct ferry_op_queue *completed,
                          struct ferry_error *failure);

void ferry_relay_abort_link(struct ferry_relay *relay);

/*
 * Proves a link before its first op, by reading a word of the peer's into the job's `value`. If no answer
 * comes in 15 seconds, it returns FERRY_ERR_TIMEOUT and leaves the reason to the caller. After any
 * failure the link is only good for being severed or disconnected.
 */
int ferry_relay_prove(struct ferry_relay *relay, void *key, uint64_t address,
                      const struct ferry_wait_limit *limit);

/* ---- For the thread ---- */

/* [jobs] Pairs with the release in kick(). */
static inline uint64_t ferry_relay_published(struct ferry_relay *relay)
{
    return atomic_load_explicit(&relay->published, memory_order_acquire);
}

static inline struct ferry_job *ferry_relay_next(struct ferry_relay *relay)
{
    return &relay->jobs[relay->taken % FERRY_RELAY_JOBS];
}

/* That much more of the next job has been sent. */
static inline void ferry_relay_take(struct ferry_relay *relay, uint64_t bytes)
{
    const bool is_whole = relay->taken_bytes + bytes == ferry_relay_next(relay)->bytes;
    relay->taken += is_whole;
    relay->taken_bytes = is_whole ? 0 : relay->taken_bytes + bytes;
}

/* So many jobs have ended since the start. Those that have not landed have failed. */
static inline void ferry_relay_end(struct ferry_relay *relay, uint64_t jobs, bool have_landed)
{
    if (have_landed)
        atomic_store_explicit(&relay->landed, jobs, memory_order_relaxed);
    /* [ended] Pairs with the acquire in ferry_relay_progress(). */
    atomic_store_explicit(&relay->ended, jobs, memory_order_release);
}

#endif
