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
enum { MOST_OPS = QUEUE_SIZE / 2, MOST_PIECES = 3 * FERRY_DESC_BUFFER_LIST, MOST_CALLS = 64 };

/*
 * And after so many bytes, so that a long silence means a stuck driver. Staged ones weigh more, or the two
 * halves of staging would take turns: it reports after 1 MiB or 128 hops.
 */
enum { MOST_BYTES = 1 << 30, HOP_WEIGHT = 1 << 10, LEAST_HOP_BYTES = 8 << 10 };

/* How often a stream that has been at the same work for long is asked for a fault. */
#define FAULT_CHECK_NS FERRY_MS

/* What the GPU reads and writes. */
struct pinned {
    struct ferry_dispatch_words dispatch;
    alignas(64) uint64_t values[QUEUE_SIZE]; /* a source for each inline value that has to be copied */
};

struct ferry_copy_thread {
    struct ferry_transport_host host;
    struct ferry_buffer *buffer;
    struct pinned *pinned;
    pthread_t thread;
    sem_t wake, started;
    struct ferry_error start;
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
static uint64_t finished(const struct ferry_copy_thread *copy_thread)
{
    return __atomic_load_n(&copy_thread->pinned->dispatch.finished, __ATOMIC_ACQUIRE);
}

static void carry(struct ferry_copy_thread *copy_thread, uint64_t index)
{
    const struct ferry_job *job = &copy_thread->jobs[index];
    struct ferry_error *failure = &job->link->failure;
    if (copy_thread->dispatch.broken.status != FERRY_OK)
        return;
    if (failure->status == FERRY_OK)
        ferry_error_keep(
            failure, ferry_dispatch_job(&copy_thread->dispatch, job, &copy_thread->pinned->values[index]));
    if (failure->status != FERRY_OK)
        job->op->status = failure->status;
}

/* The stream will report no more, so fail what it had and report from here. */
static void give_up(struct ferry_copy_thread *copy_thread)
{
    ferry_stream_wait(copy_thread->dispatch.context, copy_thread->dispatch.stream,
                      ferry_deadline(copy_thread->host.timeout_ns));
    for (uint64_t position = finished(copy_thread); position != copy_thread->taken; position++) {
        const struct ferry_job *job = &copy_thread->jobs[position % QUEUE_SIZE];
        ferry_error_keep(&job->link->failure, ferry_error_raise(&copy_thread->dispatch.broken));
        job->op->status = job->link->failure.status;
    }
    __atomic_store_n(&copy_thread->pinned->dispatch.finished, copy_thread->taken,
                     __ATOMIC_RELEASE); /* [finished] */
}

static uint64_t bytes_of(const struct ferry_job *job)
{
    return job->strided ? ferry_op_bytes(job->op) : job->bytes;
}

static bool carry_batch(struct ferry_copy_thread *copy_thread)
{
    /* [published] Pairs with the store in ferry_copy_thread_kick(). */
    uint64_t waiting =
        atomic_load_explicit(&copy_thread->published, memory_order_acquire) - copy_thread->taken;
    if (waiting == 0)
        return false;
    ferry_dispatch_check_context(&copy_thread->dispatch);
    const uint64_t last_call = copy_thread->dispatch.calls + MOST_CALLS;
    const uint64_t end = copy_thread->taken + (waiting < MOST_OPS ? waiting : MOST_OPS);
    uint64_t weight = 0;
    uint64_t pieces = 0;
    while (copy_thread->taken != end && pieces < MOST_PIECES && copy_thread->dispatch.calls < last_call &&
           weight < MOST_BYTES) {
        const struct ferry_job *job = &copy_thread->jobs[copy_thread->taken % QUEUE_SIZE];
        pieces += job->is_run ? job->value : 1;
        weight += job->is_hop ? (bytes_of(job) + LEAST_HOP_BYTES) * HOP_WEIGHT : bytes_of(job);
        carry(copy_thread, copy_thread->taken++ % QUEUE_SIZE);
    }
    ferry_dispatch_report(&copy_thread->dispatch, copy_thread->taken);
    atomic_store_explicit(&copy_thread->submitted, copy_thread->taken, memory_order_relaxed);
    if (copy_thread->dispatch.broken.status != FERRY_OK)
        give_up(copy_thread);
    return true;
}

static void check_for_fault(struct ferry_copy_thread *copy_thread)
{
    struct ferry_error *broken = &copy_thread->dispatch.broken;
    ferry_dispatch_check_context(&copy_thread->dispatch);
    const int status =
        broken->status == FERRY_OK ? ferry_stream_test(copy_thread->dispatch.stream) : FERRY_AGAIN;
    if (status != FERRY_AGAIN)
        ferry_error_keep(broken, status);
    if (broken->status != FERRY_OK)
        give_up(copy_thread);
}

static void rest(struct ferry_copy_thread *copy_thread)
{
    if (finished(copy_thread) != copy_thread->taken) {
        check_for_fault(copy_thread);
        ferry_sleep(FAULT_CHECK_NS);
        return;
    }
    /* Sequentially consistent with ferry_copy_thread_kick(): one of the two sees the other's store. */
    atomic_store(&copy_thread->sleeps, true);
    if (atomic_load(&copy_thread->published) == copy_thread->taken && !atomic_load(&copy_thread->stops))
        sem_wait(&copy_thread->wake);
    atomic_store(&copy_thread->sleeps, false);
}

static int try_stream(struct ferry_copy_thread *copy_thread)
{
    const struct ferry_error *no_kernel = &copy_thread->dispatch.no_kernel;
    int status =
        ferry_dispatch_start(&copy_thread->dispatch, &copy_thread->host, &copy_thread->pinned->dispatch);
    if (status != FERRY_OK || no_kernel->status == FERRY_OK)
        return status;
    if (copy_thread->host.copy == FERRY_COPY_KERNEL)
        return ferry_fail(no_kernel->status, "FERRY_COPY is kernel, but that does not work: %s",
                          no_kernel->reason);
    ferry_log(FERRY_LOG_INFO, "the driver makes all copies, since the list kernel does not work: %s",
              no_kernel->reason);
    return FERRY_OK;
}

static void *run(void *argument)
{
    struct ferry_copy_thread *copy_thread = argument;
    ferry_thread_move_to(copy_thread->host.backoff_config->numa_node);
    ferry_error_keep(&copy_thread->start, try_stream(copy_thread));
    sem_post(&copy_thread->started);
    if (copy_thread->start.status != FERRY_OK)
        return NULL;

    struct ferry_backoff backoff = {.backoff_config = copy_thread->host.backoff_config, .tired = true};
    while (!atomic_load_explicit(&copy_thread->stops, memory_order_relaxed)) {
        if (carry_batch(copy_thread)) {
            ferry_backoff_reset(&backoff);
            continue;
        }
        enum ferry_idle_step step = ferry_backoff_step(&backoff);
        if (step == FERRY_IDLE_YIELD)
            sched_yield();
        else if (step == FERRY_IDLE_SLEEP)
            rest(copy_thread);
    }
    if (finished(copy_thread) != copy_thread->taken)
        ferry_stream_wait(copy_thread->dispatch.context, copy_thread->dispatch.stream,
                          ferry_deadline(copy_thread->host.timeout_ns));
    return NULL;
}

static void destroy(struct ferry_copy_thread *copy_thread)
{
    ferry_dispatch_stop(&copy_thread->dispatch);
    /* A stuck stream may yet run, and take its addresses from there. */
    if (!copy_thread->pinned || finished(copy_thread) == copy_thread->taken)
        ferry_buffer_release(copy_thread->buffer);
    sem_destroy(&copy_thread->wake);
    sem_destroy(&copy_thread->started);
    free(copy_thread);
}

int ferry_copy_thread_start(const struct ferry_transport_host *host, struct ferry_copy_thread **copy_thread)
{
    struct ferry_copy_thread *made = aligned_alloc(alignof(struct ferry_copy_thread), sizeof(*made));
    if (!made)
        return ferry_fail_memory("the driver thread");
    memset(made, 0, sizeof(*made));
    made->host = *host;
    made->watchdog = ferry_watchdog_for(host);
    sem_init(&made->wake, 0, 0);
    sem_init(&made->started, 0, 0);
    int status = ferry_buffer_create_host(sizeof(struct pinned), host->gpu, host->backoff_config->numa_node,
                                          &made->buffer);
    if (status == FERRY_OK) {
        made->pinned = (struct pinned *)made->buffer->base;
        status = ferry_thread_start(&made->thread, "ferry-copy", run, made);
    }
    if (status != FERRY_OK) {
        destroy(made);
        return status;
    }
    while (sem_wait(&made->started) != 0)
        continue;
    status = ferry_error_raise(&made->start);
    if (status == FERRY_OK)
        *copy_thread = made;
    else
        ferry_copy_thread_stop(made);
    return status;
}

void ferry_copy_thread_stop(struct ferry_copy_thread *copy_thread)
{
    atomic_store(&copy_thread->stops, true);
    atomic_store(&copy_thread->dispatch.stops, true);
    sem_post(&copy_thread->wake);
    pthread_join(copy_thread->thread, NULL);
    destroy(copy_thread);
}

struct ferry_route ferry_copy_thread_route(const struct ferry_copy_thread *copy_thread, bool same_gpu)
{
    enum ferry_kernel_use use = FERRY_KERNEL_FOR_NOTHING;
    if (copy_thread->host.copy == FERRY_COPY_KERNEL)
        use = FERRY_KERNEL_FOR_ALL;
    else if (copy_thread->host.copy == FERRY_AUTO && same_gpu && copy_thread->dispatch.kernel)
        use = FERRY_KERNEL_WITHIN_GPU;
    return (struct ferry_route){same_gpu, copy_thread->dispatch.own_context, (uint8_t)use};
}

uint32_t ferry_copy_thread_multicast_sources(const struct ferry_copy_thread *copy_thread)
{
    return ferry_dispatch_multicast_sources(&copy_thread->dispatch);
}

bool ferry_copy_thread_add(struct ferry_copy_thread *copy_thread, struct ferry_link *link,
                           struct ferry_route route, struct ferry_op *op)
{
    if (copy_thread->added - copy_thread->known_finished == QUEUE_SIZE)
        copy_thread->known_finished = finished(copy_thread);
    if (copy_thread->added - copy_thread->known_finished == QUEUE_SIZE)
        return false;
    copy_thread->jobs[copy_thread->added % QUEUE_SIZE] = ferry_job_of(op, link, route);
    op->mark = ++copy_thread->added;
    return true;
}

void ferry_copy_thread_kick(struct ferry_copy_thread *copy_thread)
{
    if (copy_thread->kicked == copy_thread->added)
        return;
    copy_thread->kicked = copy_thread->added;
    atomic_store(&copy_thread->published, copy_thread->added); /* [published] */
    if (atomic_load(&copy_thread->sleeps) && atomic_exchange(&copy_thread->sleeps, false))
        sem_post(&copy_thread->wake);
}

bool ferry_copy_thread_has_finished(const struct ferry_copy_thread *copy_thread, const struct ferry_op *op)
{
    return ferry_reached(finished(copy_thread), op->mark);
}

/* The most that the next report can be for. */
static uint64_t unfinished_bytes(const struct ferry_copy_thread *copy_thread, uint64_t first)
{
    uint64_t bytes = 0;
    for (uint64_t position = first; position != copy_thread->added && bytes < MOST_BYTES; position++)
        bytes += bytes_of(&copy_thread->jobs[position % QUEUE_SIZE]);
    return bytes;
}

void ferry_copy_thread_watch(struct ferry_copy_thread *copy_thread, uint64_t *seen, struct ferry_error *stall)
{
    struct ferry_watchdog *watchdog = &copy_thread->watchdog;
    const uint64_t done = finished(copy_thread);
    if (done == copy_thread->added)
        ferry_watchdog_rest(watchdog);
    else if (ferry_watchdog_is_due(watchdog, done))
        ferry_watchdog_judge(watchdog, unfinished_bytes(copy_thread, done),
                             atomic_load_explicit(&copy_thread->submitted, memory_order_relaxed) != done ||
                                 atomic_load(&copy_thread->dispatch.awaits_stream));
    if (*seen != watchdog->alarms && watchdog->verdict.status != FERRY_OK)
        *stall = watchdog->verdict;
    *seen = watchdog->alarms;
}
