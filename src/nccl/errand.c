#include "nccl/errand.h"

#include <stdlib.h>

#include "base/fork.h"
#include "base/thread.h"
#include "nccl/monitor.h"

/* The process's exit gives the teardowns that are under way this long. */
#define EXIT_PATIENCE_NS (10 * FERRY_SECOND)

/* Under the lock. */
static pthread_cond_t changed;
static struct ferry_nccl_errand *running; /* oldest first */

FERRY_IN_FORKED_CHILD(forget_errands)
{
    ferry_cond_init(&changed);
    running = NULL;
}

static bool has_final_errand(bool of_any_family, uint64_t family)
{
    for (const struct ferry_nccl_errand *errand = running; errand; errand = errand->next)
        if (errand->is_final && (of_any_family || errand->family == family))
            return true;
    return false;
}

/* It runs before CUDA's own handlers, which were installed first. */
static void finish_at_exit(void)
{
    ferry_nccl_monitors_exit();
    const uint64_t deadline = ferry_deadline(EXIT_PATIENCE_NS);
    pthread_mutex_lock(&ferry_nccl_lock);
    while (has_final_errand(true, 0) && ferry_cond_wait(&changed, &ferry_nccl_lock, deadline))
        continue;
    pthread_mutex_unlock(&ferry_nccl_lock);
}

static void prepare(void)
{
    ferry_cond_init(&changed);
    atexit(finish_at_exit);
}

static bool must_wait(const struct ferry_nccl_errand *errand)
{
    if (errand->is_held || errand->is_dropped)
        return errand->is_held;
    for (const struct ferry_nccl_errand *earlier = running; earlier != errand; earlier = earlier->next)
        if ((earlier->comm == errand->comm || earlier->child == errand->comm) && !errand->is_aside &&
            !earlier->is_aside)
            return true;
    return false;
}

/* Nobody asks how one that is aside has gone. */
static void count(const struct ferry_nccl_errand *errand, int change)
{
    if (!errand->is_aside)
        errand->comm->errands += (unsigned)change;
    if (errand->child)
        errand->child->errands += (unsigned)change;
}

static void leave_failure(ncclComm_t comm, const struct ferry_error *error)
{
    if (!comm || comm->has_failed || !comm->details)
        return;
    comm->details->failure = *error;
    comm->has_failed = true;
}

static void *run(void *argument)
{
    struct ferry_nccl_errand *errand = argument;
    pthread_mutex_lock(&ferry_nccl_lock);
    while (must_wait(errand))
        pthread_cond_wait(&changed, &ferry_nccl_lock);
    pthread_mutex_unlock(&ferry_nccl_lock);
    const int status = errand->is_dropped ? errand->drop(errand) : errand->run(errand);

    pthread_mutex_lock(&ferry_nccl_lock);
    ferry_error_keep(&errand->error, status);
    if (status != FERRY_OK && !errand->is_awaited) {
        /* That an aborted child has not started is no failure of its parent's. */
        if (!errand->child || !errand->child->is_aborted)
            leave_failure(errand->comm, &errand->error);
        leave_failure(errand->child, &errand->error);
    }
    struct ferry_nccl_errand **link = &running;
    while (*link != errand)
        link = &(*link)->next;
    *link = errand->next;
    count(errand, -1);
    errand->is_done = true;
    if (errand->is_abandoned)
        free(errand);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&ferry_nccl_lock);
    return NULL;
}

static void take_back_child(const struct ferry_nccl_errand *errand)
{
    if (!errand->child)
        return;
    /* Or else an abort has come first, and gives it back. */
    if (errand->child->state == FERRY_NCCL_STARTING)
        ferry_nccl_comm_give_back(errand->child);
    *errand->answer = NULL;
}

int ferry_nccl_errand_start(struct ferry_nccl_errand *errand)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_t thread;
    pthread_once(&once, prepare);
    pthread_mutex_lock(&ferry_nccl_lock);
    const int status = ferry_thread_start(&thread, "ferry-async", run, errand);
    if (status == FERRY_OK) {
        struct ferry_nccl_errand **link = &running;
        while (*link)
            link = &(*link)->next;
        *link = errand;
        errand->family = errand->comm->family;
        count(errand, 1);
        pthread_detach(thread);
    } else {
        take_back_child(errand);
        free(errand);
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
    return status;
}

void ferry_nccl_errand_release(struct ferry_nccl_errand *errand, bool drops)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    errand->is_held = false;
    errand->is_dropped = drops;
    errand->is_awaited |= drops;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&ferry_nccl_lock);
}

void ferry_nccl_errand_report(struct ferry_nccl_errand *errand, int status)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    ferry_error_keep(&errand->error, status);
    if (status != FERRY_OK)
        leave_failure(errand->comm, &errand->error);
    pthread_mutex_unlock(&ferry_nccl_lock);
}

int ferry_nccl_errand_bound(struct ferry_nccl_errand *errand, int (*step)(ferry_coll *coll))
{
    pthread_mutex_lock(&ferry_nccl_lock);
    const uint64_t before = errand->deadline;
    if (before == 0)
        errand->deadline = ferry_deadline(FERRY_NCCL_PATIENCE_NS);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&ferry_nccl_lock);
    const int status = step(errand->comm->coll);
    pthread_mutex_lock(&ferry_nccl_lock);
    errand->deadline = before;
    pthread_mutex_unlock(&ferry_nccl_lock);
    return status;
}

void ferry_nccl_errand_let_go(struct ferry_nccl_errand *errand)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    if (errand->deadline == 0)
        errand->deadline =
            ferry_deadline(ferry_nccl_comm_has_sibling(errand->comm) ? 0 : FERRY_NCCL_PATIENCE_NS);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&ferry_nccl_lock);
}

void ferry_nccl_errand_await_asides(ncclComm_t comm)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    for (const struct ferry_nccl_errand *other = running; other;) {
        const bool is_awaited = other->is_aside && other->comm == comm;
        if (is_awaited)
            pthread_cond_wait(&changed, &ferry_nccl_lock);
        other = is_awaited ? running : other->next;
    }
    pthread_mutex_unlock(&ferry_nccl_lock);
}

/* The last of a process's ranks to be ended waits for the others too. */
static bool is_over(const struct ferry_nccl_errand *errand)
{
    if (errand->deadline != 0 && ferry_expired(errand->deadline))
        return true;
    return errand->is_done &&
           !(errand->is_final && errand->deadline != 0 && has_final_errand(false, errand->family));
}

int ferry_nccl_errand_await(struct ferry_nccl_errand *errand)
{
    pthread_mutex_lock(&ferry_nccl_lock);
    while (errand->is_awaited && !is_over(errand))
        ferry_cond_wait(&changed, &ferry_nccl_lock, errand->deadline != 0 ? errand->deadline : FERRY_FOREVER);
    const int status = errand->is_awaited ? ferry_error_raise(&errand->error) : FERRY_AGAIN;
    if (errand->is_awaited && status != FERRY_OK)
        take_back_child(errand);
    errand->is_abandoned = true;
    if (errand->is_done)
        free(errand);
    pthread_mutex_unlock(&ferry_nccl_lock);
    return status;
}
