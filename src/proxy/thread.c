#include "proxy/thread.h"

#include <sched.h>

#include "base/placement.h"
#include "proxy/coalesce.h"
#include "proxy/decode.h"
#include "proxy/fanout.h"
#include "proxy/gate.h"
#include "proxy/queue.h"
#include "proxy/staging/staging.h"

/* The most triggers between two rounds of submitting. Coalesced ones count for less. */
enum { BATCH = 256, COALESCED_PER_TRIGGER = 8 };

static _Thread_local const struct ferry_proxy_thread *running_here;

const struct ferry_proxy_thread *ferry_proxy_this_thread(const struct ferry_proxy *proxy)
{
    return running_here && running_here->proxy == proxy ? running_here : NULL;
}

/* ---- Endings ---- */

static void fail_ring(struct ferry_proxy_thread *thread, int index)
{
    const struct ferry_ring *ring = &thread->rings[index];
    struct ferry_proxy_channel *channel;
    thread->ring_failed[index] = true;
    for (uint32_t cursor = 0; (channel = ferry_table_next(&thread->proxy->channels, &cursor));)
        if (channel->ring == ring)
            ferry_queue_abandon(thread->proxy, channel, ferry_proxy_ring_status(ring));
}

void ferry_proxy_thread_end_staging(struct ferry_proxy_thread *thread, int peer, int status)
{
    for (struct ferry_staging_target *target = ferry_targets_of(thread); target; target = target->next)
        target->closed |= peer == FERRY_NONE || target->peer == peer;
    for (struct ferry_staging_initiator *initiator = thread->proxy->initiators; initiator;
         initiator = initiator->next)
        if (initiator->connection->thread == thread &&
            (peer == FERRY_NONE || initiator->connection->peer == peer))
            ferry_initiator_lose_target(initiator, status);
}

void ferry_proxy_thread_handle_abort(struct ferry_proxy_thread *thread)
{
    struct ferry_proxy *proxy = thread->proxy;
    struct ferry_proxy_channel *channel;
    /* [aborted] Pairs with the store in ferry_proxy_abort(): the rings have their failures. */
    if (!atomic_load_explicit(&proxy->aborted, memory_order_acquire) || thread->has_handled_abort)
        return;
    thread->has_handled_abort = true;
    for (int i = 0; i < proxy->ring_count; i++)
        fail_ring(thread, i);
    const int status = ferry_fail_aborted();
    ferry_proxy_thread_end_staging(thread, FERRY_NONE, status);
    for (uint32_t cursor = 0;
         thread == proxy->threads && (channel = ferry_table_next(&proxy->channels, &cursor));)
        if (!channel->semaphore)
            ferry_queue_end_waits(channel, status);
}

/* ---- The loop ---- */

/* Takes a batch, submits it, and frees its slots. Returns whether there was one. */
static bool drain(struct ferry_proxy_thread *thread, int index)
{
    struct ferry_ring *ring = &thread->rings[index];
    struct ferry_observer *observer = &thread->observer;
    const uint64_t tail = ring->tail;
    const bool draining = thread->proxy->draining;
    unsigned taken = 0;
    unsigned coalesced = 0;
    if (thread->ring_failed[index])
        return false;
    if (ferry_ring_failure(ring) != FERRY_OK) {
        fail_ring(thread, index);
        return true;
    }
    if (observer->observations) {
        if (!ferry_ring_has_data(ring))
            return false;
        ferry_observe_arrival(observer);
    }
    /* A trigger whose connection has no room stays where it is, and the FIFO fills up behind it. */
    while ((draining || !ferry_reached(ferry_ring_taken(ring), thread->drain_until[index])) &&
           taken + coalesced / COALESCED_PER_TRIGGER < BATCH && ferry_ring_peek(ring) &&
           ferry_decode(thread, ring)) {
        ferry_ring_pop(ring);
        taken++;
        if (thread->has_batch_keys && draining)
            coalesced += ferry_coalesce_take(thread, ring);
    }
    if (taken == 0 && ring->tail == tail) {
        if (observer->observations)
            ferry_observe_no_batch(observer);
        return false;
    }
    observer->counters.triggers += taken + coalesced;
    thread->batch++;
    thread->has_batch_keys = false;
    if (observer->observations)
        ferry_observe_submit(observer);
    ferry_queue_run(thread);
    ferry_ring_free_slots(ring);
    if (observer->observations)
        ferry_observe_batch(observer, index, taken + coalesced);
    return true;
}

static void hand_over_lock(struct ferry_proxy_thread *thread)
{
    /* A thread that wants the lock increments the count once it has the lock, or has timed out. */
    unsigned grants = atomic_load(&thread->lock_grants);
    pthread_mutex_unlock(&thread->lock);
    while (atomic_load(&thread->lock_grants) == grants && atomic_load(&thread->lock_wanted) > 0)
        sched_yield();
    /* Blocking here would make the holder pay for a wake-up, and this thread for a sleep. */
    while (pthread_mutex_trylock(&thread->lock) != 0)
        sched_yield();
}

static void idle(struct ferry_proxy_thread *thread, struct ferry_backoff *backoff)
{
    enum ferry_idle_step step = ferry_backoff_step(backoff);
    if (step == FERRY_IDLE_SLEEP) {
        ferry_proxy_thread_sleep(thread, backoff);
    } else if (step == FERRY_IDLE_YIELD) {
        pthread_mutex_unlock(&thread->lock);
        sched_yield();
        pthread_mutex_lock(&thread->lock);
    }
}

static void *run(void *argument)
{
    struct ferry_proxy_thread *thread = argument;
    struct ferry_proxy *proxy = thread->proxy;
    struct ferry_backoff backoff = {.config = proxy->config.backoff_config};
    running_here = thread;
    ferry_thread_forbid_blocking();
    ferry_thread_move_to(backoff.config->numa_node);
    pthread_mutex_lock(&thread->lock);
    while (!proxy->stops) {
        bool worked = (thread->first_active || thread->busy) && ferry_queue_run(thread);
        worked |= thread->fanouts && ferry_fanouts_advance(thread);
        worked |= thread->has_gate_work && ferry_gates_advance(thread);
        for (int i = 0; i < proxy->ring_count; i++)
            worked |= drain(thread, i);
        for (struct ferry_staging_target *target = ferry_targets_of(thread); target; target = target->next)
            worked |= ferry_target_serve(target, &proxy->regions);
        if (worked)
            ferry_backoff_reset(&backoff);
        else
            idle(thread, &backoff);
        ferry_proxy_thread_handle_abort(thread);
        if (atomic_load_explicit(&thread->lock_wanted, memory_order_relaxed) > 0)
            hand_over_lock(thread);
    }
    pthread_mutex_unlock(&thread->lock);
    return NULL;
}

int ferry_proxy_thread_start(struct ferry_proxy *proxy, struct ferry_proxy_thread *thread)
{
    const struct ferry_ring_config *config = &proxy->config.ring;
    struct ferry_ring_config for_host = *config;
    for_host.gpu = FERRY_NONE;
    thread->proxy = proxy;
    thread->sleep_ns = proxy->config.backoff_config->sleep_ns;
    thread->drain_until[0] = thread->drain_until[1] = config->start;
    pthread_mutex_init(&thread->lock, NULL);
    ferry_cond_init(&thread->wake);
    int status = ferry_ring_create(&for_host, &thread->rings[0]);
    if (status == FERRY_OK && config->gpu >= 0)
        status = ferry_ring_create(config, &thread->rings[1]);
    if (status == FERRY_OK)
        status = ferry_work_pool_create(config->slots, &thread->overflow);
    if (status == FERRY_OK)
        status = ferry_thread_start(&thread->handle, "ferry-proxy", run, thread);
    thread->started = status == FERRY_OK;
    return status;
}

void ferry_proxy_thread_destroy(struct ferry_proxy_thread *thread)
{
    for (int i = 0; i < 2; i++)
        ferry_ring_destroy(&thread->rings[i]);
    ferry_work_pool_destroy(&thread->overflow);
    ferry_event_ring_destroy(&thread->observer.events);
    pthread_cond_destroy(&thread->wake);
    pthread_mutex_destroy(&thread->lock);
}
