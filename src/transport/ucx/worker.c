#include "transport/ucx/worker.h"

#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/placement.h"

/* Not all that UCX puts off makes its descriptor ready, so even a sleeping thread looks now and then. */
enum { BUSY_SLEEP_MS = 2, IDLE_SLEEP_MS = 250 };

/* Other peers may keep a drain going. This is far more than a socket holds. */
enum { MOST_DRAIN_ROUNDS = 1024 };

/* ---- Handing over work ---- */

/* Sequentially consistent with rest(): one of the two sees the other's store. */
static void wake(struct ferry_ucx_worker *worker)
{
    if (atomic_load(&worker->sleeps) && atomic_exchange(&worker->sleeps, false))
        eventfd_write(worker->bell, 1);
}

void ferry_ucx_worker_ring(struct ferry_ucx_worker *worker, struct ferry_ucx_task *task)
{
    /* [rung] Pairs with the exchange in answer_rings(), which so sees what was queued before this. */
    if (atomic_exchange(&task->rung, true))
        return;
    task->next_rung = atomic_load(&worker->rung);
    while (!atomic_compare_exchange_weak(&worker->rung, &task->next_rung, task))
        continue;
    wake(worker);
}

void ferry_ucx_worker_post(struct ferry_ucx_worker *worker, struct ferry_ucx_chore *chore,
                           void (*run)(struct ferry_ucx_chore *))
{
    *chore = (struct ferry_ucx_chore){.run = run};
    pthread_mutex_lock(&worker->lock);
    *(worker->first_chore ? &worker->last_chore->next : &worker->first_chore) = chore;
    worker->last_chore = chore;
    atomic_store(&worker->has_chores, true);
    pthread_mutex_unlock(&worker->lock);
    wake(worker);
}

struct call {
    struct ferry_ucx_chore chore;
    struct ferry_ucx_worker *worker;
    int (*function)(void *);
    void *argument;
    struct ferry_outcome outcome;
    bool done;
};

static void make_call(struct ferry_ucx_chore *chore)
{
    struct call *call = (struct call *)chore;
    struct ferry_ucx_worker *worker = call->worker;
    ferry_outcome_keep(&call->outcome, call->function(call->argument));
    pthread_mutex_lock(&worker->lock);
    call->done = true;
    pthread_cond_broadcast(&worker->answered);
    pthread_mutex_unlock(&worker->lock);
}

int ferry_ucx_worker_call(struct ferry_ucx_worker *worker, int (*function)(void *), void *argument)
{
    struct call call = {.worker = worker, .function = function, .argument = argument};
    ferry_ucx_worker_post(worker, &call.chore, make_call);
    pthread_mutex_lock(&worker->lock);
    while (!call.done)
        pthread_cond_wait(&worker->answered, &worker->lock);
    pthread_mutex_unlock(&worker->lock);
    return ferry_outcome_raise(&call.outcome);
}

/* ---- The thread ---- */

static bool do_chores(struct ferry_ucx_worker *worker)
{
    if (!atomic_load_explicit(&worker->has_chores, memory_order_relaxed))
        return false;
    pthread_mutex_lock(&worker->lock);
    struct ferry_ucx_chore *chore = worker->first_chore;
    worker->first_chore = NULL;
    atomic_store(&worker->has_chores, false);
    pthread_mutex_unlock(&worker->lock);
    for (struct ferry_ucx_chore *next; chore; chore = next) {
        next = chore->next;
        chore->run(chore);
    }
    return true;
}

static void answer_rings(struct ferry_ucx_worker *worker)
{
    if (!atomic_load_explicit(&worker->rung, memory_order_relaxed))
        return;
    for (struct ferry_ucx_task *next, *task = atomic_exchange(&worker->rung, NULL); task; task = next) {
        next = task->next_rung;
        (void)atomic_exchange(&task->rung, false); /* [rung] */
        if (task->busy)
            continue;
        task->busy = true;
        task->next_busy = worker->busy;
        worker->busy = task;
    }
}

void ferry_ucx_worker_drop(struct ferry_ucx_worker *worker, struct ferry_ucx_task *task)
{
    answer_rings(worker);
    struct ferry_ucx_task **place = &worker->busy;
    while (*place && *place != task)
        place = &(*place)->next_busy;
    if (*place)
        *place = task->next_busy;
}

static bool serve(struct ferry_ucx_worker *worker)
{
    bool moved = ferry_ucp.worker_progress(worker->handle) > 0;
    ferry_ucx_mail_settle(&worker->office.debt, !moved);
    answer_rings(worker);
    for (struct ferry_ucx_task **place = &worker->busy; *place;) {
        struct ferry_ucx_task *task = *place;
        task->busy = task->serve(task, &moved);
        if (task->busy)
            place = &task->next_busy;
        else
            *place = task->next_busy;
    }
    return moved;
}

void ferry_ucx_worker_drain(struct ferry_ucx_worker *worker)
{
    for (int i = 0; i < MOST_DRAIN_ROUNDS && serve(worker); i++)
        continue;
}

static void rest(struct ferry_ucx_worker *worker)
{
    struct pollfd sources[] = {{.fd = worker->bell, .events = POLLIN},
                               {.fd = worker->events, .events = POLLIN}};
    eventfd_t rings = 0;
    const ucs_status_t armed = worker->handle ? ferry_ucp.worker_arm(worker->handle) : UCS_OK;
    if (armed == UCS_ERR_BUSY) {
        sched_yield();
        return;
    }
    atomic_store(&worker->sleeps, true);
    if (!atomic_load(&worker->rung) && !atomic_load(&worker->has_chores))
        poll(sources, 2, worker->busy || armed != UCS_OK ? BUSY_SLEEP_MS : IDLE_SLEEP_MS);
    atomic_store(&worker->sleeps, false);
    if (sources[0].revents)
        eventfd_read(worker->bell, &rings);
}

static void *run(void *argument)
{
    struct ferry_ucx_worker *worker = argument;
    struct ferry_idler idler = {.pace = worker->host->pace, .tired = true};
    ferry_thread_move_to(worker->host->pace->numa_node);
    ferry_ucx_listen();
    for (uint64_t round = 0; !worker->ends; round++) {
        atomic_store_explicit(&worker->rounds, round, memory_order_relaxed);
        const bool moved = worker->handle && serve(worker);
        if (moved)
            ferry_idler_reset(&idler);
        if (do_chores(worker) || moved)
            continue;
        const enum ferry_idle_step step = ferry_idler_step(&idler);
        if (step == FERRY_IDLE_YIELD)
            sched_yield();
        else if (step == FERRY_IDLE_SLEEP)
            rest(worker);
    }
    return NULL;
}

/* ---- Beginning and end ---- */

/* On the thread, so that UCX's own threads inherit its blocked signals and its place. */
static int open_worker(void *argument)
{
    struct ferry_ucx_worker *worker = argument;
    const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                        .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_worker_attr_t attributes = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    int status = worker->side == FERRY_UCX_GPU ? ferry_gpu_adopt_thread(worker->host->gpu) : FERRY_OK;
    if (status == FERRY_OK)
        status = ferry_ucx_context_open(&worker->context, worker->host, worker->side);
    if (status != FERRY_OK)
        return status;
    ucs_status_t made = ferry_ucp.worker_create(worker->context.handle, &params, &worker->handle);
    if (made == UCS_OK)
        made = ferry_ucx_mail_expect(worker->handle, &worker->office);
    if (made == UCS_OK)
        made = ferry_ucp.worker_get_efd(worker->handle, &worker->events);
    if (made == UCS_OK)
        made = ferry_ucp.worker_query(worker->handle, &attributes);
    if (made != UCS_OK)
        return ferry_ucx_fail(made, "cannot make a UCX worker on %s", worker->context.devices);
    worker->address = attributes.address;
    worker->address_bytes = attributes.address_length;
    return FERRY_OK;
}

static int close_worker(void *argument)
{
    struct ferry_ucx_worker *worker = argument;
    do_chores(worker); /* the last ones may have left more */
    if (worker->address)
        ferry_ucp.worker_release_address(worker->handle, worker->address);
    if (worker->handle) {
        ferry_ucx_worker_drain(worker);
        ferry_ucp.worker_destroy(worker->handle);
    }
    ferry_ucx_context_close(&worker->context);
    worker->ends = true;
    return FERRY_OK;
}

static void release(struct ferry_ucx_worker *worker)
{
    if (worker->bell >= 0)
        close(worker->bell);
    pthread_cond_destroy(&worker->answered);
    pthread_mutex_destroy(&worker->lock);
    free(worker);
}

int ferry_ucx_worker_start(const struct ferry_transport_host *host, enum ferry_ucx_side side,
                           struct ferry_ucx_worker **worker)
{
    struct ferry_ucx_worker *made = aligned_alloc(alignof(struct ferry_ucx_worker), sizeof(*made));
    struct ferry_outcome opening = {FERRY_OK, ""};
    if (!made)
        return ferry_fail_memory("UCX's thread");
    memset(made, 0, sizeof(*made));
    made->host = host;
    made->side = side;
    made->events = -1;
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->answered, NULL);
    made->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    const char *name = side == FERRY_UCX_GPU ? "ferry-ucx-gpu" : "ferry-ucx";
    const int status = made->bell < 0 ? ferry_fail_errno("cannot make an eventfd for UCX's thread")
                                      : ferry_thread_start(&made->thread, name, run, made);
    if (status != FERRY_OK) {
        release(made);
        return status;
    }
    ferry_outcome_keep(&opening, ferry_ucx_worker_call(made, open_worker, made));
    if (opening.status == FERRY_OK)
        *worker = made;
    else
        ferry_ucx_worker_destroy(made);
    return ferry_outcome_raise(&opening);
}

void ferry_ucx_worker_destroy(struct ferry_ucx_worker *worker)
{
    ferry_ucx_worker_call(worker, close_worker, worker);
    pthread_join(worker->thread, NULL);
    release(worker);
}
