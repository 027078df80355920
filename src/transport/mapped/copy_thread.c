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

/* The stream reports after this many, so that the proxy can refill the queue in time. */
enum { MOST_OPS = QUEUE_SIZE / 2, MOST_PIECES = 3 * FERRY_DESC_BUFFER_LIST, MOST_CALLS = 64 };

/*
 * It also reports after this many bytes, so that a long silence means a stuck driver. Hops weigh more, for a
 * report every 1 MiB or 128 hops, or the two halves of staging could not overlap.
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
    pthread_t handle;
    sem_t wake, started;
    struct ferry_error start;
    struct ferry_copy_desc descs[QUEUE_SIZE];

    alignas(64) uint64_t added; /* written by the proxy */
    uint64_t kicked, known_finished;
    struct ferry_watchdog watchdog;

    alignas(64) _Atomic uint64_t published;
    atomic_bool sleeps, stops;

    alignas(64) uint64_t taken; /* written by the copy thread, as is the rest */
    _Atomic uint64_t submitted; /* ops that the driver has accepted, with their report */
    struct ferry_dispatch dispatch;
};

/* [finished] Pairs with the system fence ahead of the stream's store, or the release in fail_all(). */
static uint64_t finished(const struct ferry_copy_thread *thread)
{
    return __atomic_load_n(&thread->pinned->dispatch.finished, __ATOMIC_ACQUIRE);
}

static void submit(struct ferry_copy_thread *thread, uint64_t index)
{
    const struct ferry_copy_desc *desc = &thread->descs[index];
    struct ferry_error *failure = &desc->link->failure;
    if (thread->dispatch.broken.status != FERRY_OK)
        return;
    if (failure->status == FERRY_OK)
        ferry_error_keep(failure,
                         ferry_dispatch_add(&thread->dispatch, desc, &thread->pinned->values[index]));
    if (failure->status != FERRY_OK)
        desc->op->status = failure->status;
}

/* The stream will report no more, so fail what it had and report from here. */
static void fail_all(struct ferry_copy_thread *thread)
{
    ferry_stream_wait(thread->dispatch.context, thread->dispatch.stream,
                      ferry_deadline(thread->host.timeout_ns));
    for (uint64_t position = finished(thread); position != thread->taken; position++) {
        const struct ferry_copy_desc *desc = &thread->descs[position % QUEUE_SIZE];
        ferry_error_keep(&desc->link->failure, ferry_error_raise(&thread->dispatch.broken));
        desc->op->status = desc->link->failure.status;
    }
    __atomic_store_n(&thread->pinned->dispatch.finished, thread->taken, __ATOMIC_RELEASE); /* [finished] */
}

static uint64_t bytes_of(const struct ferry_copy_desc *desc)
{
    return desc->strided ? ferry_op_bytes(desc->op) : desc->bytes;
}

static bool submit_batch(struct ferry_copy_thread *thread)
{
    /* [published] Pairs with the store in ferry_copy_thread_kick(). */
    uint64_t waiting = atomic_load_explicit(&thread->published, memory_order_acquire) - thread->taken;
    if (waiting == 0)
        return false;
    ferry_dispatch_check_context(&thread->dispatch);
    const uint64_t last_call = thread->dispatch.calls + MOST_CALLS;
    const uint64_t end = thread->taken + (waiting < MOST_OPS ? waiting : MOST_OPS);
    uint64_t weight = 0;
    uint64_t pieces = 0;
    while (thread->taken != end && pieces < MOST_PIECES && thread->dispatch.calls < last_call &&
           weight < MOST_BYTES) {
        const struct ferry_copy_desc *desc = &thread->descs[thread->taken % QUEUE_SIZE];
        pieces += desc->is_run ? desc->value : 1;
        weight += desc->is_hop ? (bytes_of(desc) + LEAST_HOP_BYTES) * HOP_WEIGHT : bytes_of(desc);
        submit(thread, thread->taken++ % QUEUE_SIZE);
    }
    ferry_dispatch_report(&thread->dispatch, thread->taken);
    atomic_store_explicit(&thread->submitted, thread->taken, memory_order_relaxed);
    if (thread->dispatch.broken.status != FERRY_OK)
        fail_all(thread);
    return true;
}

static void check_for_fault(struct ferry_copy_thread *thread)
{
    struct ferry_error *broken = &thread->dispatch.broken;
    ferry_dispatch_check_context(&thread->dispatch);
    const int status = broken->status == FERRY_OK ? ferry_stream_test(thread->dispatch.stream) : FERRY_AGAIN;
    if (status != FERRY_AGAIN)
        ferry_error_keep(broken, status);
    if (broken->status != FERRY_OK)
        fail_all(thread);
}

static void sleep_until_kicked(struct ferry_copy_thread *thread)
{
    if (finished(thread) != thread->taken) {
        check_for_fault(thread);
        ferry_sleep(FAULT_CHECK_NS);
        return;
    }
    /* Sequentially consistent with ferry_copy_thread_kick(): one of the two sees the other's store. */
    atomic_store(&thread->sleeps, true);
    if (atomic_load(&thread->published) == thread->taken && !atomic_load(&thread->stops))
        sem_wait(&thread->wake);
    atomic_store(&thread->sleeps, false);
}

static int try_stream(struct ferry_copy_thread *thread)
{
    const struct ferry_error *no_kernel = &thread->dispatch.no_kernel;
    int status = ferry_dispatch_start(&thread->dispatch, &thread->host, &thread->pinned->dispatch);
    if (status != FERRY_OK || no_kernel->status == FERRY_OK)
        return status;
    if (thread->host.copy == FERRY_COPY_KERNEL)
        return ferry_fail(no_kernel->status, "FERRY_COPY is kernel, but that does not work: %s",
                          no_kernel->reason);
    ferry_log(FERRY_LOG_INFO, "the driver makes all copies, since the list kernel does not work: %s",
              no_kernel->reason);
    return FERRY_OK;
}

static void *run(void *argument)
{
    struct ferry_copy_thread *thread = argument;
    ferry_thread_move_to(thread->host.backoff_config->numa_node);
    ferry_error_keep(&thread->start, try_stream(thread));
    sem_post(&thread->started);
    if (thread->start.status != FERRY_OK)
        return NULL;

    struct ferry_backoff backoff = {.config = thread->host.backoff_config, .must_sleep = true};
    while (!atomic_load_explicit(&thread->stops, memory_order_relaxed)) {
        if (submit_batch(thread)) {
            ferry_backoff_reset(&backoff);
            continue;
        }
        enum ferry_idle_step step = ferry_backoff_step(&backoff);
        if (step == FERRY_IDLE_YIELD)
            sched_yield();
        else if (step == FERRY_IDLE_SLEEP)
            sleep_until_kicked(thread);
    }
    if (finished(thread) != thread->taken)
        ferry_stream_wait(thread->dispatch.context, thread->dispatch.stream,
                          ferry_deadline(thread->host.timeout_ns));
    return NULL;
}

static void destroy(struct ferry_copy_thread *thread)
{
    ferry_dispatch_stop(&thread->dispatch);
    /* A stuck stream may yet run, and take its addresses from there. */
    if (!thread->pinned || finished(thread) == thread->taken)
        ferry_buffer_release(thread->buffer);
    sem_destroy(&thread->wake);
    sem_destroy(&thread->started);
    free(thread);
}

int ferry_copy_thread_start(const struct ferry_transport_host *host, struct ferry_copy_thread **thread)
{
    struct ferry_copy_thread *made = aligned_alloc(alignof(struct ferry_copy_thread), sizeof(*made));
    if (!made)
        return ferry_fail_memory("the copy thread");
    memset(made, 0, sizeof(*made));
    made->host = *host;
    made->watchdog = ferry_watchdog_for(host);
    sem_init(&made->wake, 0, 0);
    sem_init(&made->started, 0, 0);
    int status = ferry_buffer_create_host(sizeof(struct pinned), host->gpu, host->backoff_config->numa_node,
                                          &made->buffer);
    if (status == FERRY_OK) {
        made->pinned = (struct pinned *)made->buffer->base;
        status = ferry_thread_start(&made->handle, "ferry-copy", run, made);
    }
    if (status != FERRY_OK) {
        destroy(made);
        return status;
    }
    while (sem_wait(&made->started) != 0)
        continue;
    status = ferry_error_raise(&made->start);
    if (status == FERRY_OK)
        *thread = made;
    else
        ferry_copy_thread_stop(made);
    return status;
}

void ferry_copy_thread_stop(struct ferry_copy_thread *thread)
{
    atomic_store(&thread->stops, true);
    atomic_store(&thread->dispatch.stops, true);
    sem_post(&thread->wake);
    pthread_join(thread->handle, NULL);
    destroy(thread);
}

struct ferry_copy_policy ferry_copy_thread_policy(const struct ferry_copy_thread *thread, bool same_gpu)
{
    enum ferry_kernel_use use = FERRY_KERNEL_FOR_NOTHING;
    if (thread->host.copy == FERRY_COPY_KERNEL)
        use = FERRY_KERNEL_FOR_ALL;
    else if (thread->host.copy == FERRY_AUTO && same_gpu && thread->dispatch.kernel)
        use = FERRY_KERNEL_WITHIN_GPU;
    return (struct ferry_copy_policy){same_gpu, thread->dispatch.own_context, (uint8_t)use};
}

uint32_t ferry_copy_thread_multicast_sources(const struct ferry_copy_thread *thread)
{
    return ferry_dispatch_multicast_sources(&thread->dispatch);
}

bool ferry_copy_thread_add(struct ferry_copy_thread *thread, struct ferry_link *link,
                           struct ferry_copy_policy policy, struct ferry_op *op)
{
    if (thread->added - thread->known_finished == QUEUE_SIZE)
        thread->known_finished = finished(thread);
    if (thread->added - thread->known_finished == QUEUE_SIZE)
        return false;
    thread->descs[thread->added % QUEUE_SIZE] = ferry_copy_desc_of(op, link, policy);
    op->mark = ++thread->added;
    return true;
}

void ferry_copy_thread_kick(struct ferry_copy_thread *thread)
{
    if (thread->kicked == thread->added)
        return;
    thread->kicked = thread->added;
    atomic_store(&thread->published, thread->added); /* [published] */
    if (atomic_load(&thread->sleeps) && atomic_exchange(&thread->sleeps, false))
        sem_post(&thread->wake);
}

bool ferry_copy_thread_has_finished(const struct ferry_copy_thread *thread, const struct ferry_op *op)
{
    return ferry_reached(finished(thread), op->mark);
}

/* An upper bound on the bytes that the next report covers. */
static uint64_t unfinished_bytes(const struct ferry_copy_thread *thread, uint64_t first)
{
    uint64_t bytes = 0;
    for (uint64_t position = first; position != thread->added && bytes < MOST_BYTES; position++)
        bytes += bytes_of(&thread->descs[position % QUEUE_SIZE]);
    return bytes;
}

void ferry_copy_thread_watch(struct ferry_copy_thread *thread, uint64_t *seen, struct ferry_error *stall)
{
    struct ferry_watchdog *watchdog = &thread->watchdog;
    const uint64_t done = finished(thread);
    if (done == thread->added)
        ferry_watchdog_reset(watchdog);
    else if (ferry_watchdog_is_due(watchdog, done))
        ferry_watchdog_check(watchdog, unfinished_bytes(thread, done),
                             atomic_load_explicit(&thread->submitted, memory_order_relaxed) != done ||
                                 atomic_load(&thread->dispatch.awaits_stream));
    if (*seen != watchdog->stall_count && watchdog->stall.status != FERRY_OK)
        *stall = watchdog->stall;
    *seen = watchdog->stall_count;
}
