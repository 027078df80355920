#include "proxy/proxy.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/placement.h"
#include "proxy/desk.h"
#include "proxy/flow.h"
#include "proxy/intake.h"
#include "proxy/stage.h"

/* The most triggers between two rounds of submitting. */
enum { BATCH = 256 };

static _Thread_local const struct ferry_proxy *running_here;

int ferry_proxy_ring_status(const struct ferry_ring *ring)
{
    int status = ferry_ring_failure(ring);
    if (status == FERRY_ERR_ABORTED)
        return ferry_fail(status, "the communicator was aborted");
    if (status != FERRY_OK)
        return ferry_fail(status,
                          "the FIFO stayed full for a whole deadline (FERRY_TIMEOUT_MS): the proxy is "
                          "stopped, or a connection's backlog is not moving");
    return FERRY_OK;
}

static void fail_ring(struct ferry_proxy *proxy, int index)
{
    const struct ferry_ring *ring = &proxy->rings[index];
    struct ferry_proxy_channel *channel;
    proxy->ring_failed[index] = true;
    for (uint32_t cursor = 0; (channel = ferry_table_next(&proxy->channels, &cursor));)
        if (channel->ring == ring)
            ferry_flow_abandon(proxy, channel, ferry_proxy_ring_status(ring));
}

void ferry_proxy_end_staging(struct ferry_proxy *proxy, int peer, int status)
{
    for (struct ferry_desk *desk = proxy->desks; desk; desk = desk->next)
        desk->closed |= peer == FERRY_NONE || desk->peer == peer;
    for (struct ferry_stage *stage = proxy->stages; stage; stage = stage->next)
        if (peer == FERRY_NONE || stage->connection->peer == peer)
            ferry_stage_lose_desk(stage, status);
}

void ferry_proxy_heed_abort(struct ferry_proxy *proxy)
{
    struct ferry_proxy_channel *channel;
    /* [aborted] Pairs with the store in ferry_proxy_abort(): the rings have their failures. */
    if (!atomic_load_explicit(&proxy->aborted, memory_order_acquire) || proxy->heeded_abort)
        return;
    proxy->heeded_abort = true;
    for (int i = 0; i < proxy->ring_count; i++)
        fail_ring(proxy, i);
    const int status = ferry_fail(FERRY_ERR_ABORTED, "the communicator was aborted");
    ferry_proxy_end_staging(proxy, FERRY_NONE, status);
    for (uint32_t cursor = 0; (channel = ferry_table_next(&proxy->channels, &cursor));)
        if (!channel->semaphore)
            ferry_flow_end_waits(channel, status);
}

/* Takes a batch, carries it, and frees its slots. Returns whether there was one. */
static bool drain(struct ferry_proxy *proxy, int index)
{
    struct ferry_ring *ring = &proxy->rings[index];
    const uint64_t tail = ring->tail;
    unsigned taken = 0;
    if (proxy->ring_failed[index])
        return false;
    if (ferry_ring_failure(ring) != FERRY_OK) {
        fail_ring(proxy, index);
        return true;
    }
    /* A trigger whose connection has no room stays where it is, and the FIFO fills up behind it. */
    while ((proxy->draining || !ferry_reached(ferry_ring_taken(ring), proxy->owed[index])) && taken < BATCH &&
           ferry_ring_peek(ring) && ferry_intake(proxy, ring)) {
        ferry_ring_pop(ring);
        taken++;
    }
    if (taken == 0 && ring->tail == tail)
        return false;
    proxy->counters.triggers += taken;
    proxy->batch++;
    ferry_flow_run(proxy);
    ferry_ring_free_slots(ring);
    return true;
}

static void hand_over_lock(struct ferry_proxy *proxy)
{
    /* A thread that wants the lock keeps trying until it has it, so the count is sure to move. */
    unsigned grants = atomic_load(&proxy->lock_grants);
    pthread_mutex_unlock(&proxy->lock);
    while (atomic_load(&proxy->lock_grants) == grants)
        sched_yield();
    /* Blocking here would make the holder pay for a wake-up, and us for a sleep. */
    while (pthread_mutex_trylock(&proxy->lock) != 0)
        sched_yield();
}

static void idle(struct ferry_proxy *proxy, struct ferry_idler *idler)
{
    enum ferry_idle_step step = ferry_idler_step(idler);
    if (step == FERRY_IDLE_SLEEP) {
        /* A kernel's store wakes nobody, so the sleep is short. */
        ferry_cond_wait(&proxy->wake, &proxy->lock, ferry_deadline(ferry_idler_sleep_ns(idler)));
    } else if (step == FERRY_IDLE_YIELD) {
        pthread_mutex_unlock(&proxy->lock);
        sched_yield();
        pthread_mutex_lock(&proxy->lock);
    }
}

static void *run(void *argument)
{
    struct ferry_proxy *proxy = argument;
    struct ferry_idler idler = {.pace = proxy->config.pace};
    running_here = proxy;
    ferry_thread_move_to(idler.pace->numa_node);
    pthread_mutex_lock(&proxy->lock);
    while (!proxy->stops) {
        bool worked = (proxy->first_active || proxy->busy) && ferry_flow_run(proxy);
        for (int i = 0; i < proxy->ring_count; i++)
            worked |= drain(proxy, i);
        for (struct ferry_desk *desk = proxy->desks; desk; desk = desk->next)
            worked |= ferry_desk_serve(desk, &proxy->regions);
        if (worked)
            ferry_idler_reset(&idler);
        else
            idle(proxy, &idler);
        ferry_proxy_heed_abort(proxy);
        if (atomic_load_explicit(&proxy->lock_wanted, memory_order_relaxed) > 0)
            hand_over_lock(proxy);
    }
    pthread_mutex_unlock(&proxy->lock);
    return NULL;
}

bool ferry_proxy_is_this_thread(const struct ferry_proxy *proxy)
{
    return running_here == proxy;
}

void ferry_proxy_lock(struct ferry_proxy *proxy)
{
    if (ferry_proxy_is_this_thread(proxy))
        return;
    atomic_fetch_add(&proxy->lock_wanted, 1);
    for (uint64_t spins = 0; pthread_mutex_trylock(&proxy->lock) != 0; spins++)
        ferry_host_relax(spins);
    atomic_fetch_sub(&proxy->lock_wanted, 1);
    atomic_fetch_add(&proxy->lock_grants, 1);
}

void ferry_proxy_unlock(struct ferry_proxy *proxy)
{
    if (!ferry_proxy_is_this_thread(proxy))
        pthread_mutex_unlock(&proxy->lock);
}

int ferry_proxy_await(struct ferry_proxy *proxy, bool (*done)(const void *), const void *argument,
                      uint64_t deadline)
{
    for (uint64_t pause_ns = FERRY_US; !done(argument); pause_ns += pause_ns < FERRY_MS ? pause_ns : 0) {
        if (atomic_load(&proxy->aborted) && ferry_predates_abort(deadline))
            return FERRY_ERR_ABORTED;
        if (ferry_expired(deadline))
            return FERRY_ERR_TIMEOUT;
        pthread_cond_signal(&proxy->wake);
        ferry_proxy_unlock(proxy);
        ferry_sleep(pause_ns);
        ferry_proxy_lock(proxy);
    }
    return FERRY_OK;
}

struct backlog_mark {
    const struct ferry_proxy *proxy;
    uint64_t posted[2];
};

static bool has_caught_up(const void *argument)
{
    const struct backlog_mark *mark = argument;
    const struct ferry_proxy *proxy = mark->proxy;
    for (int i = 0; i < proxy->ring_count; i++)
        if (!proxy->ring_failed[i] && !ferry_reached(ferry_ring_taken(&proxy->rings[i]), mark->posted[i]))
            return false;
    return true;
}

int ferry_proxy_catch_up(struct ferry_proxy *proxy, uint64_t deadline)
{
    struct backlog_mark mark = {.proxy = proxy};
    for (int i = 0; i < proxy->ring_count; i++)
        proxy->owed[i] = mark.posted[i] = ferry_ring_posted(&proxy->rings[i]);
    return ferry_proxy_await(proxy, has_caught_up, &mark, deadline);
}

void ferry_proxy_abort(struct ferry_proxy *proxy)
{
    for (int i = 0; i < proxy->ring_count; i++)
        __atomic_store_n(&proxy->rings[i].far->failure, (uint64_t)FERRY_ERR_ABORTED, __ATOMIC_RELAXED);
    atomic_store(&proxy->aborted, true); /* [aborted] */
    pthread_cond_signal(&proxy->wake);
}

static int create_rings(struct ferry_proxy *proxy)
{
    struct ferry_ring_config for_host = proxy->config.ring;
    for_host.gpu = FERRY_NONE;
    int status = ferry_ring_create(&for_host, &proxy->rings[0]);
    if (status == FERRY_OK && proxy->config.ring.gpu >= 0)
        status = ferry_ring_create(&proxy->config.ring, &proxy->rings[1]);
    proxy->ring_count = proxy->config.ring.gpu >= 0 ? 2 : 1;
    return status;
}

int ferry_proxy_create(const struct ferry_proxy_config *config, struct ferry_proxy **proxy)
{
    struct ferry_proxy *made = aligned_alloc(alignof(struct ferry_proxy), sizeof(*made));
    if (!made)
        return ferry_fail_memory("the proxy");
    memset(made, 0, sizeof(*made));
    made->config = *config;
    made->owed[0] = made->owed[1] = config->ring.start;
    made->draining = config->draining;
    made->channels.holds = "channels";
    made->regions.holds = "regions";
    made->handlers.holds = "handlers";
    pthread_mutex_init(&made->lock, NULL);
    ferry_cond_init(&made->wake);
    int status = create_rings(made);
    if (status == FERRY_OK)
        status = ferry_work_pool_create(config->ring.slots, &made->overflow);
    if (status == FERRY_OK)
        status = ferry_thread_start(&made->thread, "ferry-proxy", run, made);
    if (status == FERRY_OK)
        *proxy = made;
    else
        ferry_proxy_destroy(made);
    return status;
}

void ferry_proxy_halt(struct ferry_proxy *proxy)
{
    ferry_proxy_lock(proxy);
    proxy->stops = true;
    pthread_cond_signal(&proxy->wake);
    ferry_proxy_unlock(proxy);
    pthread_join(proxy->thread, NULL);
}

void ferry_proxy_destroy(struct ferry_proxy *proxy)
{
    for (int i = 0; i < proxy->ring_count; i++)
        ferry_ring_destroy(&proxy->rings[i]);
    ferry_work_pool_destroy(&proxy->overflow);
    pthread_cond_destroy(&proxy->wake);
    pthread_mutex_destroy(&proxy->lock);
    free(proxy);
}
