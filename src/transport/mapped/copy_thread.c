/*
 * The copy thread, which makes the driver calls for a copy queue. It launches the copy kernel for each batch.
 * If a launch does not start because no SM is free, it withdraws the launch and gives the batch to the copy
 * engine. That comes last, because what the engine has been given no waiting kernel can take over.
 */
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/placement.h"
#include "base/shortage.h"
#include "transport/mapped/copy_engine.h"
#include "transport/mapped/copy_queue.h"

/* How often a stream that has been at the same work for long is asked for a fault. */
#define FAULT_CHECK_NS FERRY_MS

/* Long enough for waiting kernels to end their pieces, and for the next probe. */
#define ENGINE_PRIORITY_NS (5 * FERRY_MS)

/* A waiting thread makes a short batch within this, and is the safer choice. */
#define WAITERS_PRIORITY_NS FERRY_MS
enum { SHORT_BATCH_BYTES = 64 << 10 };

/* Launches that have not started. With many more, the driver would block this thread. */
enum { MOST_LAUNCHES = 4 * FERRY_QUEUE_BATCHES };

struct copy_thread {
    struct ferry_host_queue *queue;
    struct ferry_copy_queue *shared;
    struct ferry_stream *engine_stream; /* made when it is first needed */
    uint64_t launches;
    uint64_t after_launches; /* the batches up to the last that was launched */
    uint64_t oldest, oldest_since_ns;
    uint64_t probes, probed_batch, probed_launches;
};

static uint64_t load(const uint64_t *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

/* gcc refuses atomic_thread_fence() in a build for ThreadSanitizer. */
static void full_fence(void)
{
    __sync_synchronize();
}

static int report(const struct copy_thread *thread, struct ferry_stream *stream, uint64_t number)
{
    return ferry_copy_engine_store(
        stream, &(struct ferry_store){&thread->queue->pinned->engine_finished, number + 1, sizeof(number)},
        1);
}

/* ---- Launching ---- */

static int launch(struct copy_thread *thread, uint64_t number)
{
    struct ferry_host_queue *queue = thread->queue;
    const struct ferry_batch *batch = &thread->shared->batches[number % FERRY_QUEUE_BATCHES];
    struct ferry_copy_launch arguments;
    arguments.header =
        (struct ferry_launch_header){batch->header, thread->shared, thread->shared->claims, thread->launches};
    const size_t count = (size_t)arguments.header.batch.entries + arguments.header.batch.signals;
    if (count <= FERRY_LONG_LAUNCH)
        memcpy(arguments.entries, batch->entries, count * sizeof(batch->entries[0]));
    /* If waiting kernels have finished the batch meanwhile, the proxy may have written over it. */
    full_fence();
    if (ferry_copy_queue_finished(queue) > number)
        return FERRY_OK;
    queue->launch_of[number % FERRY_QUEUE_BATCHES] = thread->launches++;
    thread->after_launches = number + 1;
    int status;
    FERRY_RETRY(status, ferry_copy_kernel_launch(queue->kernel, queue->host.stream, &arguments));
    return status;
}

/* A launch behind a withdrawn one could not start either, and might block a hardware queue of the engine's.
 */
static bool may_launch(const struct copy_thread *thread)
{
    const uint64_t started = load(&thread->shared->started);
    return thread->launches - started < MOST_LAUNCHES && started >= thread->shared->withdrawn_launches;
}

/* FERRY_AGAIN if there is nothing to submit now. */
static int submit_next(struct copy_thread *thread)
{
    struct ferry_host_queue *queue = thread->queue;
    const uint64_t closed = atomic_load(&queue->closed); /* [closed] */
    if (closed == queue->submitted)
        return FERRY_AGAIN;
    const uint64_t finished = ferry_copy_queue_finished(queue);
    const uint64_t number = finished > queue->submitted ? finished : queue->submitted;
    const struct ferry_batch *batch = &thread->shared->batches[number % FERRY_QUEUE_BATCHES];
    const bool is_for_engine = queue->plans[number % FERRY_QUEUE_BATCHES].is_for_engine;
    full_fence();
    if (number >= closed || ferry_copy_queue_finished(queue) > number) {
        queue->submitted = number;
        return FERRY_OK;
    }
    /* A launch may end while a waiting kernel still has a piece, and the engine would not wait for that. */
    if (is_for_engine ? finished < thread->after_launches : !may_launch(thread)) {
        queue->submitted = number;
        return FERRY_AGAIN;
    }
    int status = ferry_gpu_check(queue->host.gpu);
    if (status == FERRY_OK)
        status =
            is_for_engine ? ferry_copy_engine_submit(queue->host.stream, batch, 0) : launch(thread, number);
    if (status == FERRY_OK && is_for_engine)
        status = report(thread, queue->host.stream, number);
    queue->submitted = number + 1;
    return status;
}

/* ---- Falling back to the copy engine ---- */

/* Makes launches ask the host from now on, and reads the claims. An answer also shows that the engine runs.
 */
static int send_probe(struct copy_thread *thread, uint64_t number)
{
    struct ferry_pinned_queue *pinned = thread->queue->pinned;
    struct ferry_claims *claims = thread->shared->claims;
    int status = ferry_gpu_check(thread->queue->host.gpu);
    if (status == FERRY_OK && !thread->engine_stream &&
        ferry_stream_create(thread->queue->host.gpu, &thread->engine_stream) != FERRY_OK)
        return FERRY_AGAIN;
    __atomic_store_n(&thread->shared->assisted, 0, __ATOMIC_SEQ_CST);
    thread->probed_batch = number + 1;
    thread->probed_launches = thread->launches;
    pinned->asks = 1;
    if (status == FERRY_OK)
        status = ferry_copy_engine_copy(thread->engine_stream, (char *)&claims->claim + 7, &pinned->asks, 1);
    if (status == FERRY_OK)
        status = ferry_copy_engine_copy(thread->engine_stream, &pinned->probed, claims, sizeof(*claims));
    if (status == FERRY_OK)
        status = ferry_copy_engine_store(
            thread->engine_stream,
            &(struct ferry_store){&pinned->probes_answered, ++thread->probes, sizeof(uint64_t)}, 1);
    return status;
}

static bool has_started(const struct copy_thread *thread, uint64_t number)
{
    return thread->queue->submitted > number &&
           load(&thread->shared->started) > thread->queue->launch_of[number % FERRY_QUEUE_BATCHES];
}

/* The host's half of ferry_is_withdrawn(). It takes back all launches, since later ones would wait for this.
 */
static bool withdraw(struct copy_thread *thread, uint64_t number)
{
    struct ferry_copy_queue *shared = thread->shared;
    __atomic_store_n(&shared->is_deciding, 1, __ATOMIC_RELAXED);
    full_fence();
    const bool is_unclaimed = load(&shared->assisted) == 0 && !has_started(thread, number);
    if (is_unclaimed) {
        __atomic_store_n(&shared->withdrawn_batches, number + 1, __ATOMIC_RELAXED);
        __atomic_store_n(&shared->withdrawn_launches, thread->launches, __ATOMIC_RELAXED);
    }
    __atomic_store_n(&shared->is_deciding, 0, __ATOMIC_RELEASE); /* [decided] */
    return is_unclaimed;
}

/*
 * Waiting kernels have `done` the first pieces. Only those of a long copy are done again: the peer may have
 * seen a word or a packet, and changed it.
 */
static int run_on_engine(struct copy_thread *thread, const struct ferry_batch *batch, uint32_t done)
{
    struct ferry_claims *claims = thread->shared->claims, *next = &thread->queue->pinned->next_claims;
    const uint64_t number = batch->header.number;
    *next = (struct ferry_claims){ferry_claim_of_turn(batch->header.turn + 1) | FERRY_CLAIM_ASK, 0};
    ferry_log(FERRY_LOG_DEBUG, "a launch has not started, so the copy engine gets its %u copies",
              batch->header.entries);
    int status = ferry_copy_engine_submit(thread->engine_stream, batch, done);
    if (status == FERRY_OK)
        status =
            ferry_copy_engine_copy(thread->engine_stream, &claims->done, &next->done, sizeof(next->done));
    if (status == FERRY_OK)
        status =
            ferry_copy_engine_copy(thread->engine_stream, &claims->claim, &next->claim, sizeof(next->claim));
    thread->queue->launch_of[number % FERRY_QUEUE_BATCHES] = 0;
    thread->queue->submitted = number + 1;
    return status == FERRY_OK ? report(thread, thread->engine_stream, number) : status;
}

/* FERRY_AGAIN if there is nothing to do now. */
static int fall_back(struct copy_thread *thread)
{
    struct ferry_host_queue *queue = thread->queue;
    const uint64_t number = ferry_copy_queue_finished(queue);
    if (number >= atomic_load(&queue->closed) || number < thread->shared->withdrawn_batches ||
        load(&queue->pinned->probes_answered) != thread->probes)
        return FERRY_AGAIN;
    const struct ferry_batch *batch = &thread->shared->batches[number % FERRY_QUEUE_BATCHES];
    const struct ferry_batch_plan plan = queue->plans[number % FERRY_QUEUE_BATCHES];
    const struct ferry_batch_header header = batch->header;
    if (plan.is_for_engine || plan.needs_sm || has_started(thread, number))
        return FERRY_AGAIN;
    const uint64_t now = ferry_now_ns();
    if (thread->oldest != number + 1) {
        thread->oldest = number + 1;
        thread->oldest_since_ns = now;
    }
    if (now - thread->oldest_since_ns <
            (plan.bytes > SHORT_BATCH_BYTES ? FERRY_OVERDUE_NS : WAITERS_PRIORITY_NS) &&
        now >= queue->engine_due_ns)
        return FERRY_AGAIN;
    const struct ferry_claims probed = queue->pinned->probed;
    /* A launch since the probe may have blocked the engine's queue, where no kernel could take the batch
     * over. */
    if (thread->probed_batch != number + 1 || thread->probed_launches != thread->launches ||
        header.number != number || !ferry_claim_is_of_turn(probed.claim, header.turn) ||
        (probed.claim & (FERRY_CLAIM_ASK | FERRY_CLAIM_LAUNCHED)) != FERRY_CLAIM_ASK)
        return send_probe(thread, number);
    /* The engine is far quicker than a waiting thread. */
    queue->engine_due_ns = now + ENGINE_PRIORITY_NS;
    const bool is_at_rest = probed.done == ferry_claimed_pieces(probed.claim) && probed.done < header.pieces;
    return is_at_rest && withdraw(thread, number) ? run_on_engine(thread, batch, (uint32_t)probed.done)
                                                  : send_probe(thread, number);
}

/* ---- The loop ---- */

static int await_streams(const struct copy_thread *thread)
{
    const struct ferry_transport_host *host = &thread->queue->host;
    const uint64_t deadline = ferry_deadline(host->timeout_ns);
    const int status =
        thread->engine_stream ? ferry_stream_wait(host->gpu, thread->engine_stream, deadline) : FERRY_OK;
    return status == FERRY_ERR_TIMEOUT || thread->queue->submitted == 0
               ? status
               : ferry_stream_wait(host->gpu, host->stream, deadline);
}

/* The proxy then fails what is left, so nothing of that may still be written. */
static void give_up(struct copy_thread *thread, int status)
{
    struct ferry_host_queue *queue = thread->queue;
    ferry_error_keep(&queue->failure, status);
    __atomic_store_n(&thread->shared->withdrawn_batches, FERRY_FOREVER, __ATOMIC_SEQ_CST);
    __atomic_store_n(&thread->shared->withdrawn_launches, FERRY_FOREVER, __ATOMIC_SEQ_CST);
    await_streams(thread);
    /* For a piece that a waiting kernel has begun. A probe clears the mark of that. */
    if (load(&thread->shared->assisted) != 0 || thread->probed_batch != 0)
        ferry_sleep(4 * ENGINE_PRIORITY_NS);
    queue->is_broken = true;
}

/* A driver that refuses calls may still be running kernels. A reset or a fault ends those. */
static void await_end_of_context(struct ferry_host_queue *queue)
{
    for (; !queue->stops; ferry_sleep(10 * FAULT_CHECK_NS))
        if (ferry_stream_wait(queue->host.gpu, queue->host.stream, ferry_deadline(0)) == FERRY_ERR_CUDA) {
            queue->has_context_ended = true;
            return;
        }
}

static int sleep_until_needed(struct copy_thread *thread)
{
    struct ferry_host_queue *queue = thread->queue;
    const uint64_t finished = ferry_copy_queue_finished(queue);
    if (finished < atomic_load(&queue->closed)) {
        int status = ferry_gpu_check(queue->host.gpu);
        if (status == FERRY_OK)
            status = ferry_stream_test(queue->host.stream);
        ferry_sleep(FAULT_CHECK_NS);
        return status;
    }
    atomic_store(&queue->sleeps, true); /* [closed] */
    if (atomic_load(&queue->closed) == finished && !queue->stops)
        sem_wait(&queue->wake);
    atomic_store(&queue->sleeps, false);
    return FERRY_OK;
}

static void *run(void *argument)
{
    struct ferry_host_queue *queue = argument;
    struct copy_thread thread = {.queue = queue, .shared = &queue->pinned->shared};
    struct ferry_backoff backoff = {.config = queue->host.backoff_config, .must_sleep = true};
    ferry_thread_move_to(backoff.config->numa_node);
    int status;
    FERRY_RETRY(status, ferry_gpu_adopt_thread(queue->host.gpu));
    while (status >= FERRY_AGAIN && !queue->stops) {
        status = submit_next(&thread);
        if (status == FERRY_AGAIN)
            status = fall_back(&thread);
        if (status != FERRY_AGAIN) {
            ferry_backoff_reset(&backoff);
            continue;
        }
        const enum ferry_idle_step step = ferry_backoff_step(&backoff);
        if (step == FERRY_IDLE_YIELD)
            sched_yield();
        else if (step == FERRY_IDLE_SLEEP)
            status = sleep_until_needed(&thread);
    }
    if (status < FERRY_AGAIN) {
        give_up(&thread, status);
        await_end_of_context(queue);
    }
    /* A stuck stream may yet run, and use the queue. */
    if (await_streams(&thread) == FERRY_ERR_TIMEOUT)
        queue->buffer = NULL;
    if (thread.engine_stream)
        ferry_stream_destroy(queue->host.gpu, thread.engine_stream);
    return NULL;
}

/* ---- Starting and stopping ---- */

static void destroy(struct ferry_host_queue *queue)
{
    ferry_buffer_release(queue->buffer);
    sem_destroy(&queue->wake);
    free(queue);
}

static int load_kernel(struct ferry_host_queue *queue)
{
    const struct ferry_transport_host *host = &queue->host;
    ferry_error_keep(&queue->no_kernel,
                     ferry_copy_kernel_load(host->gpu, host->stream, &queue->pinned->shared,
                                            ferry_deadline(host->timeout_ns), &queue->kernel));
    queue->prefers_engine = !queue->kernel || host->options->copy == FERRY_COPY_ENGINE;
    if (queue->kernel)
        return FERRY_OK;
    /* Only a GPU that the kernel was not built for has to do without it. */
    if (host->options->copy == FERRY_COPY_KERNEL ||
        (queue->no_kernel.status == FERRY_ERR_MEMORY && host->options->copy == FERRY_AUTO))
        return ferry_fail(queue->no_kernel.status, "the copy kernel does not work: %s",
                          queue->no_kernel.reason);
    ferry_log(FERRY_LOG_WARN, "the driver makes all copies, since the copy kernel does not work: %s",
              queue->no_kernel.reason);
    return FERRY_OK;
}

static const char *remedy_for_stall(const struct ferry_host_queue *queue)
{
    if (!queue->kernel)
        return "Build Ferry for this GPU, so that a waiting kernel can make the copy";
    return queue->prefers_engine
               ? "Unset FERRY_COPY, so that a waiting kernel can make the copy"
               : "A kernel would make the copy if it waited or polled on a port of this communicator";
}

int ferry_copy_thread_start(const struct ferry_transport_host *host, struct ferry_host_queue **queue)
{
    struct ferry_host_queue *made = aligned_alloc(alignof(struct ferry_host_queue), sizeof(*made));
    if (!made)
        return ferry_fail_memory("the copy queue");
    memset(made, 0, sizeof(*made));
    made->host = *host;
    sem_init(&made->wake, 0, 0);
    int status = ferry_buffer_create_host(sizeof(*made->pinned), host->gpu, host->backoff_config->numa_node,
                                          &made->buffer);
    if (status == FERRY_OK) {
        made->pinned = (struct ferry_pinned_queue *)made->buffer->base;
        made->pinned->shared.claims = host->claims;
        status = load_kernel(made);
        made->watchdog = ferry_watchdog_for(host, remedy_for_stall(made));
    }
    if (status == FERRY_OK)
        status = ferry_thread_start(&made->thread, "ferry-copy", run, made);
    if (status == FERRY_OK)
        *queue = made;
    else
        destroy(made);
    return status;
}

void ferry_copy_thread_stop(struct ferry_host_queue *queue)
{
    queue->stops = true;
    sem_post(&queue->wake);
    pthread_join(queue->thread, NULL);
    destroy(queue);
}
