#include "nccl/async_job.h"

#include <stdlib.h>

#include "base/fork.h"
#include "base/thread.h"

/* The process's exit gives the teardowns that are under way this long. */
#define EXIT_WAIT_NS (10 * FERRY_SECOND)

/* Under the lock. */
static pthread_cond_t changed;
static struct ferry_nccl_async_job *running; /* oldest first */

FERRY_IN_FORKED_CHILD(forget_jobs)
{
    ferry_cond_init(&changed);
    running = NULL;
}

static bool has_final_job(bool of_any_comm, uint64_t hash)
{
    for (const struct ferry_nccl_async_job *job = running; job; job = job->next)
        if (job->is_final && (of_any_comm || job->hash == hash))
            return true;
    return false;
}

/* It runs before CUDA's own handlers, which were installed first. */
static void finish_at_exit(void)
{
    ferry_nccl_monitors_exit();
    const uint64_t deadline = ferry_deadline(EXIT_WAIT_NS);
    pthread_mutex_lock(&ferry_nccl_lock);
    while (has_final_job(true, 0) && ferry_cond_wait(&changed, &ferry_nccl_lock, deadline))
        continue;
    pthread_mutex_unlock(&ferry_nccl_lock);
}

static void prepare(void)
{
    ferry_cond_init(&changed);
    atexit(finish_at_exit);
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
    pthread_mutex_lock(&ferry_nccl_lock);
    if (job->deadline == 0)
        job->deadline =
            ferry_deadline(ferry_nccl_comm_has_local_peer(job->comm) ? 0 : FERRY_NCCL_PEER_WAIT_NS);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&ferry_nccl_lock);
}

void ferry_nccl_await_unordered_jobs(ncclComm_t comm)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    for (const struct ferry_nccl_async_job *other = running; other;) {
        const bool is_awaited = other->is_unordered && other->comm == comm;
        if (is_awaited)
            pthread_cond_wait(&changed, &ferry_nccl_lock);
        other = is_awaited ? running : other->next;
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
}

/* The last of a process's ranks to be ended also waits for the others' teardowns. */
static bool is_over(const struct ferry_nccl_async_job *job)
{
    if (job->deadline != 0 && ferry_expired(job->deadline))
        return true;
    return job->is_done && !(job->is_final && job->deadline != 0 && has_final_job(false, job->hash));
}

int ferry_nccl_job_await(struct ferry_nccl_async_job *job)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    while (job->is_awaited && !is_over(job))
        ferry_cond_wait(&changed, &ferry_nccl_lock, job->deadline != 0 ? job->deadline : FERRY_FOREVER);
    const int status = job->is_awaited ? ferry_error_raise(&job->error) : FERRY_AGAIN;
    if (job->is_awaited && status != FERRY_OK)
        retire_child(job);
    job->is_abandoned = true;
    if (job->is_done)
        free(job);
    pthread_mutex_unlock(&ferry_nccl_lock);
    return status;
}
