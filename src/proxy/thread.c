#include "proxy/thread.h"

#include <sched.h>

#include "base/placement.h"
#include "proxy/coalesce.h"
#include "proxy/decode.h"
#include "proxy/fanout.h"
#include "proxy/queue.h"
#include "proxy/staging/initiator.h"
#include "proxy/staging/target.h"

/* The most triggers between two rounds of submitting. Those that go the short way count for less. */
enum { BATCH = 256, FOLLOWERS_FOR_ONE = 8 };

static _Thread_local const struct ferry_lane *running_here;

const struct ferry_lane *ferry_lane_running_here(void)
{
    return running_here;
}

static bool is_first(const struct ferry_lane *lane)
{
    return lane == lane->proxy->lanes;
}

static struct ferry_desk *desks_of(const struct ferry_lane *lane)
{
    return is_first(lane) ? lane->proxy->desks : NULL;
}

/* ---- Endings ---- */

static void fail_ring(struct ferry_lane *lane, int index)
{
    const struct ferry_ring *ring = &lane->rings[index];
    struct ferry_proxy_channel *channel;
    lane->ring_failed[index] = true;
    for (uint32_t cursor = 0; (channel = ferry_table_next(&lane->proxy->channels, &cursor));)
        if (channel->ring == ring)
            ferry_flow_abandon(lane->proxy, channel, ferry_proxy_ring_status(ring));
}

void ferry_lane_end_staging(struct ferry_lane *lane, int peer, int status)
{
    for (struct ferry_desk *desk = desks_of(lane); desk; desk = desk->next)
        desk->closed |= peer == FERRY_NONE || desk->peer == peer;
    for (struct ferry_stage *stage = lane->proxy->stages; stage; stage = stage->next)
        if (stage->connection->lane == lane && (peer == FERRY_NONE || stage->connection->peer == peer))
            ferry_stage_lose_desk(stage, status);
}

void ferry_lane_heed_abort(struct ferry_lane *lane)
{
    struct ferry_proxy *proxy = lane->proxy;
    struct ferry_proxy_channel *channel;
    /* [aborted] Pairs with the store in ferry_proxy_abort(): the rings have their failures. */
    if (!atomic_load_explicit(&proxy->aborted, memory_order_acquire) || lane->heeded_abort)
        return;
    lane->heeded_abort = true;
    for (int i = 0; i < proxy->ring_count; i++)
        fail_ring(lane, i);
    const int status = ferry_fail(FERRY_ERR_ABORTED, "the communicator was aborted");
    ferry_lane_end_staging(lane, FERRY_NONE, status);
    for (uint32_t cursor = 0; is_first(lane) && (channel = ferry_table_next(&proxy->channels, &cursor));)
        if (!channel->semaphore)
            ferry_flow_end_waits(channel, status);
}

/* ---- The loop ---- */

/* Takes a batch, carries it, and frees its slots. Returns whether there was one. */
static bool drain(struct ferry_lane *lane, int index)
{
    struct ferry_ring *ring = &lane->rings[index];
    struct ferry_observer *observer = &lane->observer;
    const uint64_t tail = ring->tail;
    const bool draining = lane->proxy->draining;
    unsigned taken = 0;
    unsigned followers = 0;
    if (lane->ring_failed[index])
        return false;
    if (ferry_ring_failure(ring) != FERRY_OK) {
        fail_ring(lane, index);
        return true;
    }
    if (observer->observations) {
        if (!ferry_ring_has_news(ring))
            return false;
        ferry_observe_arrival(observer);
    }
    /* A trigger whose connection has no room stays where it is, and the FIFO fills up behind it. */
    while ((draining || !ferry_reached(ferry_ring_taken(ring), lane->owed[index])) &&
           taken + followers / FOLLOWERS_FOR_ONE < BATCH && ferry_ring_peek(ring) &&
           ferry_intake(lane, ring)) {
        ferry_ring_pop(ring);
        taken++;
        if (lane->has_leads && draining)
            followers += ferry_run_take(lane, ring);
    }
    if (taken == 0 && ring->tail == tail) {
        if (observer->observations)
            ferry_observe_no_batch(observer);
        return false;
    }
    observer->counters.triggers += taken + followers;
    lane->batch++;
    lane->has_leads = false;
    if (observer->observations)
        ferry_observe_carrying(observer);
    ferry_flow_run(lane);
    ferry_ring_free_slots(ring);
    if (observer->observations)
        ferry_observe_batch(observer, index, taken + followers);
    return true;
}

static void hand_over_lock(struct ferry_lane *lane)
{
    /* A thread that wants the lock moves the count once it has it, or has given up. */
    unsigned grants = atomic_load(&lane->lock_grants);
    pthread_mutex_unlock(&lane->lock);
    while (atomic_load(&lane->lock_grants) == grants && atomic_load(&lane->lock_wanted) > 0)
        sched_yield();
    /* Blocking here would make the holder pay for a wake-up, and us for a sleep. */
    while (pthread_mutex_trylock(&lane->lock) != 0)
        sched_yield();
}

static void idle(struct ferry_lane *lane, struct ferry_idler *idler)
{
    enum ferry_idle_step step = ferry_idler_step(idler);
    if (step == FERRY_IDLE_SLEEP) {
        /* A kernel's store wakes nobody, so the sleep is short. */
        ferry_cond_wait(&lane->wake, &lane->lock, ferry_deadline(ferry_idler_sleep_ns(idler)));
    } else if (step == FERRY_IDLE_YIELD) {
        pthread_mutex_unlock(&lane->lock);
        sched_yield();
        pthread_mutex_lock(&lane->lock);
    }
}

static void *run(void *argument)
{
    struct ferry_lane *lane = argument;
    struct ferry_proxy *proxy = lane->proxy;
    struct ferry_idler idler = {.pace = proxy->config.pace};
    running_here = lane;
    ferry_thread_move_to(idler.pace->numa_node);
    pthread_mutex_lock(&lane->lock);
    while (!proxy->stops) {
        bool worked = (lane->first_active || lane->busy) && ferry_flow_run(lane);
        worked |= lane->fans && ferry_fans_advance(lane);
        for (int i = 0; i < proxy->ring_count; i++)
            worked |= drain(lane, i);
        for (struct ferry_desk *desk = desks_of(lane); desk; desk = desk->next)
            worked |= ferry_desk_serve(desk, &proxy->regions);
        if (worked)
            ferry_idler_reset(&idler);
        else
            idle(lane, &idler);
        ferry_lane_heed_abort(lane);
        if (atomic_load_explicit(&lane->lock_wanted, memory_order_relaxed) > 0)
            hand_over_lock(lane);
    }
    pthread_mutex_unlock(&lane->lock);
    return NULL;
}

int ferry_lane_start(struct ferry_proxy *proxy, struct ferry_lane *lane)
{
    const struct ferry_ring_config *config = &proxy->config.ring;
    struct ferry_ring_config for_host = *config;
    for_host.gpu = FERRY_NONE;
    lane->proxy = proxy;
    lane->owed[0] = lane->owed[1] = config->start;
    pthread_mutex_init(&lane->lock, NULL);
    ferry_cond_init(&lane->wake);
    int status = ferry_ring_create(&for_host, &lane->rings[0]);
    if (status == FERRY_OK && config->gpu >= 0)
        status = ferry_ring_create(config, &lane->rings[1]);
    if (status == FERRY_OK)
        status = ferry_work_pool_create(config->slots, &lane->overflow);
    if (status == FERRY_OK)
        status = ferry_thread_start(&lane->thread, "ferry-proxy", run, lane);
    lane->started = status == FERRY_OK;
    return status;
}

void ferry_lane_destroy(struct ferry_lane *lane)
{
    for (int i = 0; i < 2; i++)
        ferry_ring_destroy(&lane->rings[i]);
    ferry_work_pool_destroy(&lane->overflow);
    ferry_journal_destroy(&lane->observer.events);
    pthread_cond_destroy(&lane->wake);
    pthread_mutex_destroy(&lane->lock);
}
