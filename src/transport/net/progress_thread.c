#include "transport/net/progress_thread.h"

#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/placement.h"

/* Other peers may keep a drain going. This is far more than a socket holds. */
enum { MAX_DRAIN_ROUNDS = 1024 };

enum { LINGER_ROUNDS = 32 };

/* A healthy progress thread answers well within this, so an abort gives up on few calls. */
#define ABORT_POLL_NS (100 * FERRY_MS)

/* ---- Handing over work ---- */

/* Sequentially consistent with sleep_in_poll(): one of the two sees the other's store. */
static void wake(struct ferry_progress_thread *thread)
{
    if (atomic_load(&thread->sleeps) && atomic_exchange(&thread->sleeps, false))
        eventfd_write(thread->wakeup_fd, 1);
}

void ferry_progress_notify(struct ferry_progress_thread *thread, struct ferry_progress_cb *callback)
{
    /* [notified] Pairs with the store in let_go(): if this finds it set, the callback is called again. */
    if (atomic_load(&callback->notified) || atomic_exchange(&callback->notified, true))
        return;
    callback->next_notified = atomic_load(&thread->notified);
    while (!atomic_compare_exchange_weak(&thread->notified, &callback->next_notified, callback))
        continue;
    wake(thread);
}

void ferry_progress_defer(struct ferry_progress_thread *thread, struct ferry_deferred_call *deferred,
                          void (*run)(struct ferry_deferred_call *))
{
    *deferred = (struct ferry_deferred_call){.run = run};
    pthread_mutex_lock(&thread->lock);
    *(thread->first_call ? &thread->last_call->next : &thread->first_call) = deferred;
    thread->last_call = deferred;
    atomic_store(&thread->has_calls, true);
    pthread_mutex_unlock(&thread->lock);
    wake(thread);
}

struct call {
    struct ferry_deferred_call deferred;
    struct ferry_progress_thread *thread;
    int (*function)(void *);
    void *argument;
    struct ferry_error error;
    bool done;
    /* If the caller has given up, the call is the thread's to free. */
    bool is_abandoned;
    void (*discard)(void *, bool);
};

static void discard_and_free(struct call *call, bool has_succeeded)
{
    call->discard(call->argument, has_succeeded);
    free(call);
}

static void make_call(struct ferry_deferred_call *deferred)
{
    struct call *call = (struct call *)deferred;
    struct ferry_progress_thread *thread = call->thread;
    ferry_error_keep(&call->error, call->function(call->argument));
    pthread_mutex_lock(&thread->lock);
    const bool is_abandoned = call->is_abandoned;
    call->done = true;
    pthread_cond_broadcast(&thread->answered);
    pthread_mutex_unlock(&thread->lock);
    if (is_abandoned)
        discard_and_free(call, call->error.status == FERRY_OK);
}

/* The argument may name memory that the caller has freed since it gave up. */
static void make_call_unless_abandoned(struct ferry_deferred_call *deferred)
{
    struct call *call = (struct call *)deferred;
    pthread_mutex_lock(&call->thread->lock);
    const bool is_abandoned = call->is_abandoned;
    pthread_mutex_unlock(&call->thread->lock);
    if (is_abandoned)
        discard_and_free(call, false);
    else
        make_call(deferred);
}

int ferry_progress_call(struct ferry_progress_thread *thread, int (*function)(void *), void *argument)
{
    struct call call = {.thread = thread, .function = function, .argument = argument};
    ferry_progress_defer(thread, &call.deferred, make_call);
    pthread_mutex_lock(&thread->lock);
    while (!call.done)
        pthread_cond_wait(&thread->answered, &thread->lock);
    pthread_mutex_unlock(&thread->lock);
    return ferry_error_raise(&call.error);
}

static int await_or_abandon(struct call *call, const struct ferry_transport_host *host)
{
    struct ferry_progress_thread *thread = call->thread;
    const uint64_t deadline = ferry_deadline(host->timeout_ns);
    int status = FERRY_OK;
    pthread_mutex_lock(&thread->lock);
    for (uint64_t poll_at = ferry_deadline(ABORT_POLL_NS); !call->done && status == FERRY_OK;) {
        if (ferry_cond_wait(&thread->answered, &thread->lock, MIN(poll_at, deadline)) || call->done)
            continue;
        if (host->aborted && atomic_load(host->aborted))
            status = ferry_fail_aborted();
        else if (ferry_expired(deadline))
            status =
                ferry_fail(FERRY_ERR_TIMEOUT,
                           "a call of a network library had not returned by the deadline (FERRY_TIMEOUT_MS), "
                           "on the thread %s",
                           thread->name);
        poll_at = ferry_deadline(ABORT_POLL_NS);
    }
    call->is_abandoned = status != FERRY_OK;
    pthread_mutex_unlock(&thread->lock);
    return status;
}

int ferry_progress_try(struct ferry_progress_thread *thread, const struct ferry_transport_host *host,
                       int (*function)(void *), void (*discard)(void *argument, bool has_succeeded),
                       void *argument)
{
    struct call *call = malloc(sizeof(*call));
    if (!call) {
        discard(argument, false);
        return ferry_fail_memory("a call of a network library");
    }
    *call = (struct call){.thread = thread, .function = function, .argument = argument, .discard = discard};
    ferry_progress_defer(thread, &call->deferred, make_call_unless_abandoned);
    int status = await_or_abandon(call, host);
    if (status != FERRY_OK)
        return status;
    status = ferry_error_raise(&call->error);
    if (status == FERRY_OK)
        free(call);
    else
        discard_and_free(call, false);
    return status;
}

/* ---- The thread ---- */

static bool run_calls(struct ferry_progress_thread *thread)
{
    if (!atomic_load_explicit(&thread->has_calls, memory_order_relaxed))
        return false;
    pthread_mutex_lock(&thread->lock);
    struct ferry_deferred_call *deferred = thread->first_call;
    thread->first_call = NULL;
    atomic_store(&thread->has_calls, false);
    pthread_mutex_unlock(&thread->lock);
    for (struct ferry_deferred_call *next; deferred; deferred = next) {
        next = deferred->next;
        deferred->run(deferred);
    }
    return true;
}

void ferry_progress_activate(struct ferry_progress_thread *thread, struct ferry_progress_cb *callback)
{
    if (callback->busy)
        return;
    callback->busy = true;
    callback->next_busy = thread->busy;
    thread->busy = callback;
}

static void activate_notified(struct ferry_progress_thread *thread)
{
    if (!atomic_load_explicit(&thread->notified, memory_order_relaxed))
        return;
    for (struct ferry_progress_cb *next, *callback = atomic_exchange(&thread->notified, NULL); callback;
         callback = next) {
        next = callback->next_notified;
        callback->is_held = true;
        callback->idle_rounds = 0;
        ferry_progress_activate(thread, callback);
    }
}

void ferry_progress_remove(struct ferry_progress_thread *thread, struct ferry_progress_cb *callback)
{
    activate_notified(thread);
    struct ferry_progress_cb **place = &thread->busy;
    while (*place && *place != callback)
        place = &(*place)->next_busy;
    if (*place)
        *place = callback->next_busy;
}

/* Returns whether it was held, and so needs one more call. */
static bool let_go(struct ferry_progress_cb *callback)
{
    if (!callback->is_held)
        return false;
    callback->is_held = false;
    atomic_store(&callback->notified, false); /* [notified] */
    return true;
}

static bool serve(struct ferry_progress_thread *thread)
{
    bool moved = thread->ops && thread->ops->progress(thread);
    activate_notified(thread);
    /* A callback may activate another, so it walks a list of its own. */
    struct ferry_progress_cb *next = thread->busy;
    thread->busy = NULL;
    for (struct ferry_progress_cb *callback; (callback = next);) {
        next = callback->next_busy;
        callback->busy = false;
        const bool has_more = callback->serve(callback, &moved);
        callback->idle_rounds = has_more ? 0 : callback->idle_rounds + 1;
        if (has_more || (callback->is_held && callback->idle_rounds < LINGER_ROUNDS) || let_go(callback))
            ferry_progress_activate(thread, callback);
    }
    return moved;
}

void ferry_progress_drain(struct ferry_progress_thread *thread)
{
    for (int i = 0; i < MAX_DRAIN_ROUNDS && serve(thread); i++)
        continue;
}

static void sleep_in_poll(struct ferry_progress_thread *thread)
{
    bool was_held = false;
    for (struct ferry_progress_cb *callback = thread->busy; callback; callback = callback->next_busy)
        was_held |= let_go(callback);
    if (was_held)
        return;
    const uint64_t span_ns = thread->ops ? thread->ops->arm(thread) : FERRY_SECOND;
    struct pollfd sources[] = {{.fd = thread->wakeup_fd, .events = POLLIN},
                               {.fd = thread->ops ? thread->events : -1, .events = POLLIN}};
    eventfd_t wakeups = 0;
    const struct timespec span = {(time_t)(span_ns / FERRY_SECOND), (long)(span_ns % FERRY_SECOND)};
    if (span_ns == 0) {
        sched_yield();
        return;
    }
    atomic_store(&thread->sleeps, true);
    if (!atomic_load(&thread->notified) && !atomic_load(&thread->has_calls))
        ppoll(sources, 2, &span, NULL);
    atomic_store(&thread->sleeps, false);
    if (sources[0].revents)
        eventfd_read(thread->wakeup_fd, &wakeups);
    /* A library need not report that it has applied a peer's put. */
    if (sources[1].revents)
        ferry_backoff_reset(&thread->backoff);
}

static void *run(void *argument)
{
    struct ferry_progress_thread *thread = argument;
    ferry_thread_move_to(thread->backoff.config->numa_node);
    for (uint64_t round = 0; !thread->ends; round++) {
        atomic_store_explicit(&thread->rounds, round, memory_order_relaxed);
        const bool moved = serve(thread);
        if (moved)
            ferry_backoff_reset(&thread->backoff);
        if (run_calls(thread) || moved)
            continue;
        const enum ferry_idle_step step = ferry_backoff_step(&thread->backoff);
        if (step == FERRY_IDLE_YIELD)
            sched_yield();
        else if (step == FERRY_IDLE_SLEEP)
            sleep_in_poll(thread);
    }
    return NULL;
}

/* ---- Beginning and end ---- */

static void release(struct ferry_progress_thread *thread)
{
    close(thread->wakeup_fd);
    pthread_cond_destroy(&thread->answered);
    pthread_mutex_destroy(&thread->lock);
}

int ferry_progress_start(struct ferry_progress_thread *thread, const char *name,
                         const struct ferry_backoff_config *backoff_config)
{
    *thread = (struct ferry_progress_thread){.wakeup_fd =
                                                 FERRY_NEW_DESCRIPTOR(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
                                             .events = -1,
                                             .backoff = {.config = backoff_config, .must_sleep = true}};
    if (thread->wakeup_fd < 0)
        return ferry_fail_errno("cannot make an eventfd for the thread %s", name);
    thread->name = name;
    pthread_mutex_init(&thread->lock, NULL);
    ferry_cond_init(&thread->answered);
    const int status = ferry_thread_start(&thread->thread, name, run, thread);
    if (status != FERRY_OK)
        release(thread);
    return status;
}

static int make_last_call(void *argument)
{
    const struct call *last = argument;
    run_calls(last->thread); /* the last deferred calls may have queued more */
    last->thread->ends = true;
    return last->function(last->argument);
}

void ferry_progress_end(struct ferry_progress_thread *thread, int (*function)(void *), void *argument)
{
    ferry_progress_call(thread, make_last_call,
                        &(struct call){.thread = thread, .function = function, .argument = argument});
    pthread_join(thread->thread, NULL);
    release(thread);
}
