#include "transport/mapped/copy_thread.h"

#include <sched.h>
#include <semaphore.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/placement.h"
#include "transport/mapped/watchdog.h"

enum { QUEUE_SIZE = 1024 };

/* The stream reports after so many of these, so that the proxy can refill the queue in time. */
enum { MOST_OPS = QUEUE_SIZE / 2, MOST_PIECES = 3 * FERRY_SHEET_LIST, MOST_CALLS = 64 };

/*
 * And after so many bytes, so that a long silence means a stuck driver. Staged ones weigh more, or the two
 * halves of staging would take turns: it reports after 1 MiB or 128 legs.
 */
enum { MOST_BYTES = 1 << 30, LEG_WEIGHT = 1 << 10, LEAST_LEG_BYTES = 8 << 10 };

/* How often a stream that has been at the same work for long is asked for a fault. */
#define FAULT_CHECK_NS FERRY_MS

/* What the GPU reads and writes. */
struct pinned {
    struct ferry_dispatch_words dispatch;
    alignas(64) uint64_t values[QUEUE_SIZE]; /* a source for each inline value that has to be copied */
};

struct ferry_copier {
    struct ferry_transport_host host;
    struct ferry_buffer *buffer;
    struct pinned *pinned;
    pthread_t thread;
    sem_t wake, started;
    struct ferry_outcome start;
    struct ferry_job jobs[QUEUE_SIZE];

    alignas(64) uint64_t added; /* the proxy's */
    uint64_t kicked, known_finished;
    struct ferry_watchdog watchdog;

    alignas(64) _Atomic uint64_t published;
    atomic_bool sleeps, stops;

    alignas(64) uint64_t taken; /* the thread's, as is the rest */
    _Atomic uint64_t submitted; /* the driver has accepted so many, and their report */
    struct ferry_dispatch dispatch;
};

/* [finished] Pairs with the system fence ahead of the stream's store, or the release in give_up(). */
static uint64_t finished(const struct ferry_copier *copier)
{
    return __atomic_load_n(&copier->pinned->dispatch.finished, __ATOMIC_ACQUIRE);
}

static void carry(struct ferry_copier *copier, uint64_t index)
{
    const struct ferry_job *job = &copier->jobs[index];
    struct ferry_outcome *failure = &job->link->failure;
    if (copier->dispatch.broken.status != FERRY_OK)
        return;
    if (failure->status == FERRY_OK)
        ferry_outcome_keep(failure,
                           ferry_dispatch_job(&copier->dispatch, job, &copier->pinned->values[index]));
    if (failure->status != FERRY_OK)
        job->op->status = failure->status;
}

/* The stream will report no more, so fail what it had and report from here. */
static void give_up(struct ferry_copier *copier)
{
    ferry_stream_wait(copier->dispatch.context, copier->dispatch.stream,
                      ferry_deadline(copier->host.timeout_ns));
    for (uint64_t position = finished(copier); position != copier->taken; position++) {
        const struct ferry_job *job = &copier->jobs[position % QUEUE_SIZE];
        ferry_outcome_keep(&job->link->failure, ferry_outcome_raise(&copier->dispatch.broken));
        job->op->status = job->link->failure.status;
    }
    __atomic_store_n(&copier->pinned->dispatch.finished, copier->taken, __ATOMIC_RELEASE); /* [finished] */
}

static uint64_t bytes_of(const struct ferry_job *job)
{
    return job->strided ? ferry_op_bytes(job->op) : job->bytes;
}

static bool carry_batch(struct ferry_copier *copier)
{
    /* [published] Pairs with the store in ferry_copier_kick(). */
    uint64_t waiting = atomic_load_explicit(&copier->published, memory_order_acquire) - copier->taken;
    if (waiting == 0)
        return false;
    ferry_dispatch_check_context(&copier->dispatch);
    const uint64_t last_call = copier->dispatch.calls + MOST_CALLS;
    const uint64_t end = copier->taken + (waiting < MOST_OPS ? waiting : MOST_OPS);
    uint64_t weight = 0;
    uint64_t pieces = 0;
    while (copier->taken != end && pieces < MOST_PIECES && copier->dispatch.calls < last_call &&
           weight < MOST_BYTES) {
        const struct ferry_job *job = &copier->jobs[copier->taken % QUEUE_SIZE];
        pieces += job->is_run ? job->value : 1;
        weight += job->is_leg ? (bytes_of(job) + LEAST_LEG_BYTES) * LEG_WEIGHT : bytes_of(job);
        carry(copier, copier->taken++ % QUEUE_SIZE);
    }
    ferry_dispatch_report(&copier->dispatch, copier->taken);
    atomic_store_explicit(&copier->submitted, copier->taken, memory_order_relaxed);
    if (copier->dispatch.broken.status != FERRY_OK)
        give_up(copier);
    return true;
}

static void check_for_fault(struct ferry_copier *copier)
{
    struct ferry_outcome *broken = &copier->dispatch.broken;
    ferry_dispatch_check_context(&copier->dispatch);
    const int status = broken->status == FERRY_OK ? ferry_stream_test(copier->dispatch.stream) : FERRY_AGAIN;
    if (status != FERRY_AGAIN)
        ferry_outcome_keep(broken, status);
    if (broken->status != FERRY_OK)
        give_up(copier);
}

static void rest(struct ferry_copier *copier)
{
    if (finished(copier) != copier->taken) {
        check_for_fault(copier);
        ferry_sleep(FAULT_CHECK_NS);
        return;
    }
    /* Sequentially consistent with ferry_copier_kick(): one of the two sees the other's store. */
    atomic_store(&copier->sleeps, true);
    if (atomic_load(&copier->published) == copier->taken && !atomic_load(&copier->stops))
        sem_wait(&copier->wake);
    atomic_store(&copier->sleeps, false);
}

static int try_stream(struct ferry_copier *copier)
{
    const struct ferry_outcome *no_kernel = &copier->dispatch.no_kernel;
    int status = ferry_dispatch_start(&copier->dispatch, &copier->host, &copier->pinned->dispatch);
    if (status != FERRY_OK || no_kernel->status == FERRY_OK)
        return status;
    if (copier->host.copy == FERRY_COPY_KERNEL)
        return ferry_fail(no_kernel->status, "FERRY_COPY is kernel, but that does not work: %s",
                          no_kernel->reason);
    ferry_log(FERRY_LOG_INFO, "the driver makes all copies, since the list kernel does not work: %s",
              no_kernel->reason);
    return FERRY_OK;
}

static void *run(void *argument)
{
    struct ferry_copier *copier = argument;
    ferry_thread_move_to(copier->host.pace->numa_node);
    ferry_outcome_keep(&copier->start, try_stream(copier));
    sem_post(&copier->started);
    if (copier->start.status != FERRY_OK)
        return NULL;

    struct ferry_idler idler = {.pace = copier->host.pace, .tired = true};
    while (!atomic_load_explicit(&copier->stops, memory_order_relaxed)) {
        if (carry_batch(copier)) {
            ferry_idler_reset(&idler);
            continue;
        }
        enum ferry_idle_step step = ferry_idler_step(&idler);
        if (step == FERRY_IDLE_YIELD)
            sched_yield();
        else if (step == FERRY_IDLE_SLEEP)
            rest(copier);
    }
    if (finished(copier) != copier->taken)
        ferry_stream_wait(copier->dispatch.context, copier->dispatch.stream,
                          ferry_deadline(copier->host.timeout_ns));
    return NULL;
}

static void destroy(struct ferry_copier *copier)
{
    ferry_dispatch_stop(&copier->dispatch);
    /* A stuck stream may yet run, and take its addresses from there. */
    if (!copier->pinned || finished(copier) == copier->taken)
        ferry_buffer_release(copier->buffer);
    sem_destroy(&copier->wake);
    sem_destroy(&copier->started);
    free(copier);
}

int ferry_copier_start(const struct ferry_transport_host *host, struct ferry_copier **copier)
{
    struct ferry_copier *made = aligned_alloc(alignof(struct ferry_copier), sizeof(*made));
    if (!made)
        return ferry_fail_memory("the driver thread");
    memset(made, 0, sizeof(*made));
    made->host = *host;
    made->watchdog = ferry_watchdog_for(host);
    sem_init(&made->wake, 0, 0);
    sem_init(&made->started, 0, 0);
    int status =
        ferry_buffer_create_host(sizeof(struct pinned), host->gpu, host->pace->numa_node, &made->buffer);
    if (status == FERRY_OK) {
        made->pinned = (struct pinned *)made->buffer->base;
        status = ferry_thread_start(&made->thread, "ferry-driver", run, made);
    }
    if (status != FERRY_OK) {
        destroy(made);
        return status;
    }
    while (sem_wait(&made->started) != 0)
        continue;
    status = ferry_outcome_raise(&made->start);
    if (status == FERRY_OK)
        *copier = made;
    else
        ferry_copier_stop(made);
    return status;
}

void ferry_copier_stop(struct ferry_copier *copier)
{
    atomic_store(&copier->stops, true);
    atomic_store(&copier->dispatch.stops, true);
    sem_post(&copier->wake);
    pthread_join(copier->thread, NULL);
    destroy(copier);
}

struct ferry_route ferry_copier_route(const struct ferry_copier *copier, bool same_gpu)
{
    enum ferry_kernel_use use = FERRY_KERNEL_FOR_NOTHING;
    if (copier->host.copy == FERRY_COPY_KERNEL)
        use = FERRY_KERNEL_FOR_ALL;
    else if (copier->host.copy == FERRY_AUTO && same_gpu && copier->dispatch.kernel)
        use = FERRY_KERNEL_WITHIN_GPU;
    return (struct ferry_route){same_gpu, copier->dispatch.own_context, (uint8_t)use};
}

uint32_t ferry_copier_multicast_sources(const struct ferry_copier *copier)
{
    return ferry_dispatch_multicast_sources(&copier->dispatch);
}

bool ferry_copier_add(struct ferry_copier *copier, struct ferry_link *link, struct ferry_route route,
                      struct ferry_op *op)
{
    if (copier->added - copier->known_finished == QUEUE_SIZE)
        copier->known_finished = finished(copier);
    if (copier->added - copier->known_finished == QUEUE_SIZE)
        return false;
    copier->jobs[copier->added % QUEUE_SIZE] = ferry_job_of(op, link, route);
    op->mark = ++copier->added;
    return true;
}

void ferry_copier_kick(struct ferry_copier *copier)
{
    if (copier->kicked == copier->added)
        return;
    copier->kicked = copier->added;
    atomic_store(&copier->published, copier->added); /* [published] */
    if (atomic_load(&copier->sleeps) && atomic_exchange(&copier->sleeps, false))
        sem_post(&copier->wake);
}

bool ferry_copier_has_finished(const struct ferry_copier *copier, const struct ferry_op *op)
{
    return ferry_reached(finished(copier), op->mark);
}

/* The most that the next report can be for. */
static uint64_t unfinished_bytes(const struct ferry_copier *copier, uint64_t first)
{
    uint64_t bytes = 0;
    for (uint64_t position = first; position != copier->added && bytes < MOST_BYTES; position++)
        bytes += bytes_of(&copier->jobs[position % QUEUE_SIZE]);
    return bytes;
}

void ferry_copier_watch(struct ferry_copier *copier, uint64_t *seen, struct ferry_outcome *stall)
{
    struct ferry_watchdog *watchdog = &copier->watchdog;
    const uint64_t done = finished(copier);
    if (done == copier->added)
        ferry_watchdog_rest(watchdog);
    else if (ferry_watchdog_is_due(watchdog, done))
        ferry_watchdog_judge(watchdog, unfinished_bytes(copier, done),
                             atomic_load_explicit(&copier->submitted, memory_order_relaxed) != done ||
                                 atomic_load(&copier->dispatch.awaits_stream));
    if (*seen != watchdog->alarms && watchdog->verdict.status != FERRY_OK)
        *stall = watchdog->verdict;
    *seen = watchdog->alarms;
}
