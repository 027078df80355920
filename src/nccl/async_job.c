#include "nccl/async_job.h"

#include <stdlib.h>

#include "base/fork.h"
#include "base/thread.h"

/* The process's exit gives the teardowns that are making progress this long. */
#define EXIT_WAIT_NS (10 * FERRY_SECOND)

/* How long a teardown's wait for a peer holds up the program: the first time, and while a peer is overdue. */
#define PATIENCE_NS (500 * FERRY_MS)
#define SHORT_PATIENCE_NS (20 * FERRY_MS)

/* Under the lock. */
static pthread_cond_t changed;
static struct ferry_nccl_async_job *running; /* oldest first */

FERRY_IN_FORKED_CHILD(forget_jobs)
{
    ferry_cond_init(&changed);
    running = NULL;
}

static bool must_wait(const struct ferry_nccl_async_job *job)
{
    if (job->is_held || job->is_dropped)
        return job->is_held;
    for (const struct ferry_nccl_async_job *earlier = running; earlier != job; earlier = earlier->next)
        if ((earlier->comm == job->comm || earlier->child == job->comm) && !job->is_unordered &&
            !earlier->is_unordered)
            return true;
    return false;
}

/* ---- How long a teardown is worth waiting for ---- */

static bool waits_for_other_jobs(const struct ferry_nccl_async_job *job)
{
    return job->awaits_unordered || must_wait(job);
}

/* FERRY_FOREVER unless the job waits for a peer, itself or through its communicator's other jobs. */
static uint64_t patience_end_of(const struct ferry_nccl_async_job *job)
{
    uint64_t end = job->patience_end;
    if (end == 0 && waits_for_other_jobs(job))
        for (const struct ferry_nccl_async_job *other = running; other; other = other->next)
            if (other->comm == job->comm && (other->patience_end != 0 || !waits_for_other_jobs(other)))
                end = MAX(end, other->patience_end != 0 ? other->patience_end : FERRY_FOREVER);
    return end != 0 ? end : FERRY_FOREVER;
}

/* The latest of those among all teardowns, or among the final jobs of the ranks with that hash. 0 if none. */
static uint64_t last_patience_end(bool of_any_comm, uint64_t hash)
{
    uint64_t end = 0;
    for (const struct ferry_nccl_async_job *job = running; job; job = job->next)
        if (of_any_comm ? job->is_final || job->is_unordered : job->is_final && job->hash == hash)
            end = MAX(end, patience_end_of(job));
    return end;
}

/* A peer that has not come to one teardown will hardly come to the next. A rank of this process may. */
static bool is_a_peer_overdue(const struct ferry_nccl_async_job *job)
{
    for (const struct ferry_nccl_async_job *other = running; other; other = other->next)
        if (other->patience_end != 0 && ferry_expired(other->patience_end) &&
            (other->hash != job->hash || other->comm == job->comm))
            return true;
    return false;
}

static void observe_peer_wait(void *context, bool is_waiting)
{
    struct ferry_nccl_async_job *job = context;
    pthread_mutex_lock(&ferry_nccl_lock);
    while (job->is_frozen)
        pthread_cond_wait(&changed, &ferry_nccl_lock);
    job->patience_end =
        is_waiting ? ferry_deadline(is_a_peer_overdue(job) ? SHORT_PATIENCE_NS : PATIENCE_NS) : 0;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&ferry_nccl_lock);
}

static bool has_multicast(ncclComm_t comm)
{
    ferry_coll_info info;
    return comm->coll && ferry_coll_query(comm->coll, &info) == FERRY_OK && info.has_multicast;
}

/*
 * It runs before CUDA's own handlers, which were installed first. No teardown may call the driver beside
 * those, so one that still waits for a peer stays there. Its calls have completed, so the exit fails none of
 * the peer's. With multicast it could, so there the rank aborts, and the exit then waits for the island.
 */
static void finish_at_exit(void)
{
    ferry_nccl_monitors_exit();
    const uint64_t deadline = ferry_deadline(EXIT_WAIT_NS);
    pthread_mutex_lock(&ferry_nccl_lock);
    for (uint64_t end; !ferry_expired(end = MIN(deadline, last_patience_end(true, 0)));)
        ferry_cond_wait(&changed, &ferry_nccl_lock, end);
    for (struct ferry_nccl_async_job *job = running; job; job = job->next) {
        job->is_frozen = job->patience_end != 0;
        if (job->is_frozen && job->comm->ferry && has_multicast(job->comm))
            ferry_comm_abort(job->comm->ferry);
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
}

/* ---- Running jobs ---- */

static void prepare(void)
{
    ferry_cond_init(&changed);
    atexit(finish_at_exit);
}

/* Unordered jobs are not counted, since nobody asks for their result. */
static void count(const struct ferry_nccl_async_job *job, int change)
{
    if (!job->is_unordered)
        job->comm->jobs += (unsigned)change;
    if (job->child)
        job->child->jobs += (unsigned)change;
}

static void store_failure(ncclComm_t comm, const struct ferry_error *error)
{
    if (!comm || comm->has_failed || !comm->details)
        return;
    comm->details->failure = *error;
    comm->has_failed = true;
}

static void *run(void *argument)
{
    struct ferry_nccl_async_job *job = argument;
    pthread_mutex_lock(&ferry_nccl_lock);
    while (must_wait(job))
        pthread_cond_wait(&changed, &ferry_nccl_lock);
    pthread_mutex_unlock(&ferry_nccl_lock);
    const int status = job->is_dropped ? job->drop(job) : job->run(job);

    pthread_mutex_lock(&ferry_nccl_lock);
    ferry_error_keep(&job->error, status);
    if (status != FERRY_OK && !job->is_awaited) {
        /* That an aborted child has not started is no failure of its parent's. */
        if (!job->spares_comm && (!job->child || !job->child->is_aborted))
            store_failure(job->comm, &job->error);
        store_failure(job->child, &job->error);
    }
    struct ferry_nccl_async_job **link = &running;
    while (*link != job)
        link = &(*link)->next;
    *link = job->next;
    count(job, -1);
    job->is_done = true;
    if (job->is_abandoned)
        free(job);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&ferry_nccl_lock);
    return NULL;
}

static void retire_child(const struct ferry_nccl_async_job *job)
{
    if (!job->child)
        return;
    /* Otherwise an abort came first, and retires the child. */
    if (job->child->state == FERRY_NCCL_STARTING)
        ferry_nccl_comm_retire(job->child);
    *job->handle = NULL;
}

int ferry_nccl_job_start(struct ferry_nccl_async_job *job)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_t thread;
    pthread_once(&once, prepare);
    pthread_mutex_lock(&ferry_nccl_lock);
    const int status = ferry_thread_start(&thread, "ferry-async", run, job);
    if (status == FERRY_OK) {
        struct ferry_nccl_async_job **link = &running;
        while (*link)
            link = &(*link)->next;
        *link = job;
        job->hash = job->comm->hash;
        count(job, 1);
        pthread_detach(thread);
    } else {
        retire_child(job);
        free(job);
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
    return status;
}

void ferry_nccl_job_release(struct ferry_nccl_async_job *job, bool drops)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    job->is_held = false;
    job->is_dropped = drops;
    job->is_awaited |= drops;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&ferry_nccl_lock);
}

void ferry_nccl_job_report(struct ferry_nccl_async_job *job, int status)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    ferry_error_keep(&job->error, status);
    if (status != FERRY_OK)
        store_failure(job->comm, &job->error);
    pthread_mutex_unlock(&ferry_nccl_lock);
}

int ferry_nccl_job_run_bounded(struct ferry_nccl_async_job *job, int (*step)(ferry_coll *coll))
{
    pthread_mutex_lock(&ferry_nccl_lock);
    const uint64_t before = job->deadline;
    if (before == 0)
        job->deadline = ferry_deadline(FERRY_NCCL_PEER_WAIT_NS);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&ferry_nccl_lock);
    const int status = step(job->comm->coll);
    pthread_mutex_lock(&ferry_nccl_lock);
    job->deadline = before;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return status;
}

void ferry_nccl_job_limit_wait(struct ferry_nccl_async_job *job)
{
    ferry_thread_observe_peer_waits(observe_peer_wait, job);
    pthread_mutex_lock(&ferry_nccl_lock);
    if (job->deadline == 0)
        job->deadline =
            ferry_deadline(ferry_nccl_comm_has_local_peer(job->comm) ? 0 : FERRY_NCCL_PEER_WAIT_NS);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&ferry_nccl_lock);
}

void ferry_nccl_await_unordered_jobs(ncclComm_t comm, uint64_t deadline)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    for (const struct ferry_nccl_async_job *other = running; other;) {
        const bool is_awaited = other->is_unordered && other->comm == comm;
        if (is_awaited && !ferry_cond_wait(&changed, &ferry_nccl_lock, deadline))
            break;
        other = is_awaited ? running : other->next;
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
}

static void set_awaits_unordered(struct ferry_nccl_async_job *job, bool awaits)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    job->awaits_unordered = awaits;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&ferry_nccl_lock);
}

void ferry_nccl_job_await_windows(struct ferry_nccl_async_job *job)
{
    set_awaits_unordered(job, true);
    ferry_nccl_await_unordered_jobs(job->comm, FERRY_FOREVER);
    set_awaits_unordered(job, false);
}

/* The last of a process's ranks to be ended also waits for the others' teardowns. */
static uint64_t end_of_wait(const struct ferry_nccl_async_job *job)
{
    if (job->deadline == 0)
        return job->is_done ? 0 : FERRY_FOREVER;
    const uint64_t own = job->is_done ? 0 : patience_end_of(job);
    const uint64_t others = job->is_final ? last_patience_end(false, job->hash) : 0;
    return MIN(job->deadline, MAX(own, others));
}

int ferry_nccl_job_await(struct ferry_nccl_async_job *job)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    for (uint64_t end; job->is_awaited && !ferry_expired(end = end_of_wait(job));)
        ferry_cond_wait(&changed, &ferry_nccl_lock, end);
    const int status = job->is_awaited ? ferry_error_raise(&job->error) : FERRY_AGAIN;
    if (job->is_awaited && status != FERRY_OK)
        retire_child(job);
    job->is_abandoned = true;
    if (job->is_done)
        free(job);
    pthread_mutex_unlock(&ferry_nccl_lock);
    return status;
}
