/*
 * A kernel's store cannot wake a thread, so even an idle FIFO must be polled. Of the process's idle proxy
 * threads with the same FERRY_SLEEP_US, only the one that worked last wakes by the clock. It polls for them
 * all, and wakes any that has work.
 */
#include "base/fork.h"
#include "proxy/fanout.h"
#include "proxy/staging/staging.h"
#include "proxy/thread.h"

static pthread_mutex_t sleepers_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, ferry_proxy_thread) sleepers; /* newest first */

FERRY_IN_FORKED_CHILD(forget_sleepers)
{
    pthread_mutex_init(&sleepers_lock, NULL);
    LIST_INIT(&sleepers);
}

/* Whether the thread's loop would find anything to do. Called with the thread's lock. */
static bool has_work(const struct ferry_proxy_thread *thread)
{
    const struct ferry_proxy *proxy = thread->proxy;
    bool found = thread->first_active || thread->busy || thread->has_gate_work || proxy->stops ||
                 atomic_load(&proxy->aborted) != thread->has_handled_abort;
    for (int i = 0; i < proxy->ring_count; i++)
        found |= !thread->ring_failed[i] &&
                 (ferry_ring_has_data(&thread->rings[i]) || ferry_ring_failure(&thread->rings[i]));
    for (const struct ferry_fanout *fanout = thread->fanouts; fanout; fanout = fanout->next)
        found |= fanout->is_due;
    for (const struct ferry_staging_target *target = ferry_targets_of(thread); target; target = target->next)
        found |= ferry_target_posted(target) != target->done;
    return found;
}

/* A poll never waits for a communicator's lock. If that is held, its own thread wakes and waits for it. */
static bool must_wake(struct ferry_proxy_thread *thread)
{
    if (pthread_mutex_trylock(&thread->lock) != 0)
        return true;
    const bool found = has_work(thread);
    pthread_mutex_unlock(&thread->lock);
    return found;
}

/* The first sleeper from `first` on that has the same period as `thread`, or NULL. */
static struct ferry_proxy_thread *next_alike(struct ferry_proxy_thread *first,
                                             const struct ferry_proxy_thread *thread)
{
    while (first && first->sleep_ns != thread->sleep_ns)
        first = LIST_NEXT(first, asleep);
    return first;
}

static void sleep_until_needed(struct ferry_proxy_thread *thread, struct ferry_backoff *backoff)
{
    LIST_INSERT_HEAD(&sleepers, thread, asleep);
    do {
        if (next_alike(LIST_FIRST(&sleepers), thread) == thread)
            ferry_cond_wait(&thread->wake, &sleepers_lock, ferry_deadline(ferry_backoff_sleep_ns(backoff)));
        else
            pthread_cond_wait(&thread->wake, &sleepers_lock);
        /* Every thread that wakes polls, so that no change of poller leaves a gap. */
        for (struct ferry_proxy_thread *other = next_alike(LIST_FIRST(&sleepers), thread); other;
             other = next_alike(LIST_NEXT(other, asleep), thread))
            if (other != thread && must_wake(other))
                pthread_cond_signal(&other->wake);
    } while (!must_wake(thread));

    /* The work may block in a handler, so the next poller takes over first. */
    struct ferry_proxy_thread *successor = next_alike(LIST_NEXT(thread, asleep), thread);
    if (successor && next_alike(LIST_FIRST(&sleepers), thread) == thread)
        pthread_cond_signal(&successor->wake);
    LIST_REMOVE(thread, asleep);
}

void ferry_proxy_thread_sleep(struct ferry_proxy_thread *thread, struct ferry_backoff *backoff)
{
    /* Only the thread itself can poll for the completion of work that is under way. */
    if (has_work(thread)) {
        ferry_cond_wait(&thread->wake, &thread->lock, ferry_deadline(ferry_backoff_sleep_ns(backoff)));
        return;
    }
    pthread_mutex_lock(&sleepers_lock);
    pthread_mutex_unlock(&thread->lock);
    sleep_until_needed(thread, backoff);
    pthread_mutex_unlock(&sleepers_lock);
    pthread_mutex_lock(&thread->lock);
}
