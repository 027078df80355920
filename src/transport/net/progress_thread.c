#include "transport/net/progress_thread.h"

#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "base/placement.h"

/* Other peers may keep a drain going. This is far more than a socket holds. */
enum { MOST_DRAIN_ROUNDS = 1024 };

/* A healthy worker answers well within it, so an abort gives up on few calls. */
#define ABORT_POLL_NS (100 * FERRY_MS)

/* ---- Handing over work ---- */

/* Sequentially consistent with rest(): one of the two sees the other's store. */
static void wake(struct ferry_worker *worker)
{
    if (atomic_load(&worker->sleeps) && atomic_exchange(&worker->sleeps, false))
        eventfd_write(worker->bell, 1);
}

void ferry_worker_ring(struct ferry_worker *worker, struct ferry_task *task)
{
    /* [rung] Pairs with the exchange in answer_rings(), which so sees what was queued before this. */
    if (atomic_exchange(&task->rung, true))
        return;
    task->next_rung = atomic_load(&worker->rung);
    while (!atomic_compare_exchange_weak(&worker->rung, &task->next_rung, task))
        continue;
    wake(worker);
}

void ferry_worker_post(struct ferry_worker *worker, struct ferry_chore *chore,
                       void (*run)(struct ferry_chore *))
{
    *chore = (struct ferry_chore){.run = run};
    pthread_mutex_lock(&worker->lock);
    *(worker->first_chore ? &worker->last_chore->next : &worker->first_chore) = chore;
    worker->last_chore = chore;
    atomic_store(&worker->has_chores, true);
    pthread_mutex_unlock(&worker->lock);
    wake(worker);
}

struct call {
    struct ferry_chore chore;
    struct ferry_worker *worker;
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
    if (call->discard)
        call->discard(call->argument, has_succeeded);
    free(call);
}

static void make_call(struct ferry_chore *chore)
{
    struct call *call = (struct call *)chore;
    struct ferry_worker *worker = call->worker;
    ferry_error_keep(&call->error, call->function(call->argument));
    pthread_mutex_lock(&worker->lock);
    const bool is_abandoned = call->is_abandoned;
    call->done = true;
    pthread_cond_broadcast(&worker->answered);
    pthread_mutex_unlock(&worker->lock);
    if (is_abandoned)
        discard_and_free(call, call->error.status == FERRY_OK);
}

/* The argument may name memory that the caller has freed since it gave up. */
static void make_call_unless_abandoned(struct ferry_chore *chore)
{
    struct call *call = (struct call *)chore;
    pthread_mutex_lock(&call->worker->lock);
    const bool is_abandoned = call->is_abandoned;
    pthread_mutex_unlock(&call->worker->lock);
    if (is_abandoned)
        discard_and_free(call, false);
    else
        make_call(chore);
}

int ferry_worker_call(struct ferry_worker *worker, int (*function)(void *), void *argument)
{
    struct call call = {.worker = worker, .function = function, .argument = argument};
    ferry_worker_post(worker, &call.chore, make_call);
    pthread_mutex_lock(&worker->lock);
    while (!call.done)
        pthread_cond_wait(&worker->answered, &worker->lock);
    pthread_mutex_unlock(&worker->lock);
    return ferry_error_raise(&call.error);
}

static int await_or_abandon(struct call *call, const struct ferry_transport_host *host)
{
    struct ferry_worker *worker = call->worker;
    const uint64_t deadline = ferry_deadline(host->timeout_ns);
    int status = FERRY_OK;
    pthread_mutex_lock(&worker->lock);
    for (uint64_t look = ferry_deadline(ABORT_POLL_NS); !call->done && status == FERRY_OK;) {
        if (ferry_cond_wait(&worker->answered, &worker->lock, look < deadline ? look : deadline) ||
            call->done)
            continue;
        if (host->aborted && atomic_load(host->aborted))
            status = ferry_fail(FERRY_ERR_ABORTED, "the communicator was aborted");
        else if (ferry_expired(deadline))
            status =
                ferry_fail(FERRY_ERR_TIMEOUT,
                           "a call of a network library had not returned by the deadline (FERRY_TIMEOUT_MS), "
                           "on the thread %s",
                           worker->name);
        look = ferry_deadline(ABORT_POLL_NS);
    }
    call->is_abandoned = status != FERRY_OK;
    pthread_mutex_unlock(&worker->lock);
    return status;
}

int ferry_worker_try(struct ferry_worker *worker, const struct ferry_transport_host *host,
                     int (*function)(void *), void (*discard)(void *argument, bool has_succeeded),
                     void *argument)
{
    struct call *call = malloc(sizeof(*call));
    if (!call) {
        if (discard)
            discard(argument, false);
        return ferry_fail_memory("a call of a network library");
    }
    *call = (struct call){.worker = worker, .function = function, .argument = argument, .discard = discard};
    ferry_worker_post(worker, &call->chore, make_call_unless_abandoned);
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

static bool do_chores(struct ferry_worker *worker)
{
    if (!atomic_load_explicit(&worker->has_chores, memory_order_relaxed))
        return false;
    pthread_mutex_lock(&worker->lock);
    struct ferry_chore *chore = worker->first_chore;
    worker->first_chore = NULL;
    atomic_store(&worker->has_chores, false);
    pthread_mutex_unlock(&worker->lock);
    for (struct ferry_chore *next; chore; chore = next) {
        next = chore->next;
        chore->run(chore);
    }
    return true;
}

void ferry_worker_take_up(struct ferry_worker *worker, struct ferry_task *task)
{
    if (task->busy)
        return;
    task->busy = true;
    task->next_busy = worker->busy;
    worker->busy = task;
}

static void answer_rings(struct ferry_worker *worker)
{
    if (!atomic_load_explicit(&worker->rung, memory_order_relaxed))
        return;
    for (struct ferry_task *next, *task = atomic_exchange(&worker->rung, NULL); task; task = next) {
        next = task->next_rung;
        (void)atomic_exchange(&task->rung, false); /* [rung] */
        ferry_worker_take_up(worker, task);
    }
}

void ferry_worker_drop(struct ferry_worker *worker, struct ferry_task *task)
{
    answer_rings(worker);
    struct ferry_task **place = &worker->busy;
    while (*place && *place != task)
        place = &(*place)->next_busy;
    if (*place)
        *place = task->next_busy;
}

static bool serve(struct ferry_worker *worker)
{
    bool moved = worker->calls && worker->calls->progress(worker);
    answer_rings(worker);
    for (struct ferry_task **place = &worker->busy; *place;) {
        struct ferry_task *task = *place;
        task->busy = task->serve(task, &moved);
        if (task->busy)
            place = &task->next_busy;
        else
            *place = task->next_busy;
    }
    return moved;
}

void ferry_worker_drain(struct ferry_worker *worker)
{
    for (int i = 0; i < MOST_DRAIN_ROUNDS && serve(worker); i++)
        continue;
}

static void rest(struct ferry_worker *worker)
{
    const uint64_t span_ns = worker->calls ? worker->calls->arm(worker) : FERRY_SECOND;
    struct pollfd sources[] = {{.fd = worker->bell, .events = POLLIN},
                               {.fd = worker->calls ? worker->events : -1, .events = POLLIN}};
    eventfd_t rings = 0;
    const struct timespec span = {(time_t)(span_ns / FERRY_SECOND), (long)(span_ns % FERRY_SECOND)};
    if (span_ns == 0) {
        sched_yield();
        return;
    }
    atomic_store(&worker->sleeps, true);
    if (!atomic_load(&worker->rung) && !atomic_load(&worker->has_chores))
        ppoll(sources, 2, &span, NULL);
    atomic_store(&worker->sleeps, false);
    if (sources[0].revents)
        eventfd_read(worker->bell, &rings);
    /* A library need not tell that it has carried out a peer's put. */
    if (sources[1].revents)
        ferry_backoff_reset(&worker->backoff);
}

static void *run(void *argument)
{
    struct ferry_worker *worker = argument;
    ferry_thread_move_to(worker->backoff.backoff_config->numa_node);
    for (uint64_t round = 0; !worker->ends; round++) {
        atomic_store_explicit(&worker->rounds, round, memory_order_relaxed);
        const bool moved = serve(worker);
        if (moved)
            ferry_backoff_reset(&worker->backoff);
        if (do_chores(worker) || moved)
            continue;
        const enum ferry_idle_step step = ferry_backoff_step(&worker->backoff);
        if (step == FERRY_IDLE_YIELD)
            sched_yield();
        else if (step == FERRY_IDLE_SLEEP)
            rest(worker);
    }
    return NULL;
}

/* ---- Beginning and end ---- */

static void release(struct ferry_worker *worker)
{
    close(worker->bell);
    pthread_cond_destroy(&worker->answered);
    pthread_mutex_destroy(&worker->lock);
}

int ferry_worker_start(struct ferry_worker *worker, const char *name,
                       const struct ferry_backoff_config *backoff_config)
{
    *worker = (struct ferry_worker){.bell = FERRY_NEW_DESCRIPTOR(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
                                    .events = -1,
                                    .backoff = {.backoff_config = backoff_config, .tired = true}};
    if (worker->bell < 0)
        return ferry_fail_errno("cannot make an eventfd for the thread %s", name);
    worker->name = name;
    pthread_mutex_init(&worker->lock, NULL);
    ferry_cond_init(&worker->answered);
    const int status = ferry_thread_start(&worker->thread, name, run, worker);
    if (status != FERRY_OK)
        release(worker);
    return status;
}

static int make_last_call(void *argument)
{
    const struct call *last = argument;
    do_chores(last->worker); /* the last ones may have left more */
    last->worker->ends = true;
    return last->function(last->argument);
}

void ferry_worker_end(struct ferry_worker *worker, int (*function)(void *), void *argument)
{
    ferry_worker_call(worker, make_last_call,
                      &(struct call){.worker = worker, .function = function, .argument = argument});
    pthread_join(worker->thread, NULL);
    release(worker);
}
