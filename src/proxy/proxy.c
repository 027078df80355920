#include "proxy/proxy.h"

#include <stdlib.h>
#include <string.h>

#include "proxy/queue.h"
#include "proxy/thread.h"

#define FOR_EACH_THREAD(thread, proxy)                                 \
    for (__typeof__ (&(proxy)->threads[0])(thread) = (proxy)->threads; \
         (thread) < (proxy)->threads + (proxy)->config.threads; (thread)++)

int ferry_proxy_ring_status(const struct ferry_ring *ring)
{
    int status = ferry_ring_failure(ring);
    if (status == FERRY_ERR_ABORTED)
        return ferry_fail_aborted();
    if (status != FERRY_OK)
        return ferry_fail(status,
                          "the FIFO stayed full for a whole deadline (FERRY_TIMEOUT_MS): the proxy is "
                          "stopped, or a connection's backlog is not moving");
    return FERRY_OK;
}

static bool lock_thread(struct ferry_proxy_thread *thread, uint64_t deadline)
{
    bool has_it = false;
    atomic_fetch_add(&thread->lock_wanted, 1);
    for (uint64_t spins = 0;
         !(has_it = pthread_mutex_trylock(&thread->lock) == 0) && !ferry_expired(deadline); spins++)
        ferry_back_off(spins);
    atomic_fetch_sub(&thread->lock_wanted, 1);
    atomic_fetch_add(&thread->lock_grants, 1);
    return has_it;
}

bool ferry_proxy_lock_by(struct ferry_proxy *proxy, uint64_t deadline)
{
    unsigned held = 0;
    while (held < proxy->config.threads && lock_thread(&proxy->threads[held], deadline))
        held++;
    if (held == proxy->config.threads)
        return true;
    while (held > 0)
        pthread_mutex_unlock(&proxy->threads[--held].lock);
    return false;
}

void ferry_proxy_lock(struct ferry_proxy *proxy)
{
    if (!ferry_proxy_this_thread(proxy))
        ferry_proxy_lock_by(proxy, FERRY_FOREVER);
}

void ferry_proxy_unlock(struct ferry_proxy *proxy)
{
    if (ferry_proxy_this_thread(proxy))
        return;
    for (unsigned i = proxy->config.threads; i-- > 0;)
        pthread_mutex_unlock(&proxy->threads[i].lock);
}

void ferry_proxy_wake(struct ferry_proxy *proxy)
{
    FOR_EACH_THREAD(thread, proxy)
    pthread_cond_signal(&thread->wake);
}

static int await(struct ferry_proxy *proxy, bool (*done)(const void *), const void *argument,
                 uint64_t deadline)
{
    for (uint64_t pause_ns = FERRY_US; !done(argument); pause_ns += pause_ns < FERRY_MS ? pause_ns : 0) {
        if (atomic_load(&proxy->aborted) && ferry_predates_abort(deadline))
            return FERRY_ERR_ABORTED;
        if (ferry_expired(deadline))
            return FERRY_ERR_TIMEOUT;
        ferry_proxy_wake(proxy);
        ferry_proxy_unlock(proxy);
        ferry_sleep(pause_ns);
        ferry_proxy_lock(proxy);
    }
    return FERRY_OK;
}

int ferry_proxy_await(struct ferry_proxy *proxy, bool (*done)(const void *), const void *argument,
                      uint64_t deadline)
{
    if (proxy->awaiters++ == 0)
        proxy->awaited_since_ns = ferry_now_ns();
    const int status = await(proxy, done, argument, deadline);
    if (--proxy->awaiters == 0)
        proxy->awaited_since_ns = 0;
    return status;
}

struct backlog_mark {
    const struct ferry_proxy *proxy;
    uint64_t posted[FERRY_MAX_PROXY_THREADS][2];
};

static bool has_caught_up(const void *argument)
{
    const struct backlog_mark *mark = argument;
    const struct ferry_proxy *proxy = mark->proxy;
    FOR_EACH_THREAD(thread, proxy)
    for (int i = 0; i < proxy->ring_count; i++)
        if (!thread->ring_failed[i] &&
            !ferry_reached(ferry_ring_taken(&thread->rings[i]), mark->posted[thread - proxy->threads][i]))
            return false;
    return true;
}

int ferry_proxy_catch_up(struct ferry_proxy *proxy, uint64_t deadline)
{
    struct backlog_mark mark = {.proxy = proxy};
    FOR_EACH_THREAD(thread, proxy)
    for (int i = 0; i < proxy->ring_count; i++)
        thread->drain_until[i] = mark.posted[thread - proxy->threads][i] =
            ferry_ring_posted(&thread->rings[i]);
    return ferry_proxy_await(proxy, has_caught_up, &mark, deadline);
}

int ferry_proxy_add_channel(struct ferry_proxy *proxy, struct ferry_proxy_channel *channel)
{
    pthread_mutex_lock(&proxy->channels_lock);
    const int status = ferry_table_add(&proxy->channels, &channel->entry);
    pthread_mutex_unlock(&proxy->channels_lock);
    return status;
}

void ferry_proxy_remove_channel(struct ferry_proxy *proxy, const struct ferry_proxy_channel *channel)
{
    pthread_mutex_lock(&proxy->channels_lock);
    ferry_table_remove(&proxy->channels, &channel->entry);
    pthread_mutex_unlock(&proxy->channels_lock);
}

void ferry_proxy_abort(struct ferry_proxy *proxy)
{
    const struct ferry_proxy_channel *channel;
    FOR_EACH_THREAD(thread, proxy)
    for (int i = 0; i < proxy->ring_count; i++)
        __atomic_store_n(&thread->rings[i].shared->failure, (uint64_t)FERRY_ERR_ABORTED, __ATOMIC_RELAXED);
    atomic_store(&proxy->aborted, true); /* [aborted] */
    pthread_mutex_lock(&proxy->channels_lock);
    for (uint32_t cursor = 0; (channel = ferry_table_next(&proxy->channels, &cursor));)
        ferry_queue_publish_failure(channel->words, FERRY_ERR_ABORTED);
    pthread_mutex_unlock(&proxy->channels_lock);
    ferry_proxy_wake(proxy);
}

void ferry_proxy_handle_abort(struct ferry_proxy *proxy)
{
    FOR_EACH_THREAD(thread, proxy)
    ferry_proxy_thread_handle_abort(thread);
}

void ferry_proxy_end_staging(struct ferry_proxy *proxy, int peer, int status)
{
    FOR_EACH_THREAD(thread, proxy)
    ferry_proxy_thread_end_staging(thread, peer, status);
}

int ferry_proxy_create(const struct ferry_proxy_config *config, struct ferry_proxy **proxy)
{
    struct ferry_error error = {FERRY_OK, ""};
    struct ferry_proxy *made = aligned_alloc(alignof(struct ferry_proxy), sizeof(*made));
    if (!made)
        return ferry_fail_memory("the proxy");
    memset(made, 0, sizeof(*made));
    made->config = *config;
    pthread_mutex_init(&made->channels_lock, NULL);
    made->ring_count = config->ring.gpu >= 0 ? 2 : 1;
    made->draining = config->draining;
    made->channels.holds = "channels";
    made->regions.holds = "regions";
    made->handlers.holds = "handlers";
    FOR_EACH_THREAD(thread, made)
    ferry_error_keep(&error, ferry_proxy_thread_start(made, thread));
    if (error.status == FERRY_OK) {
        *proxy = made;
    } else {
        ferry_proxy_halt(made);
        ferry_proxy_destroy(made);
    }
    return ferry_error_raise(&error);
}

void ferry_proxy_halt(struct ferry_proxy *proxy)
{
    ferry_proxy_lock(proxy);
    proxy->stops = true;
    ferry_proxy_wake(proxy);
    ferry_proxy_unlock(proxy);
    FOR_EACH_THREAD(thread, proxy)
    if (thread->started)
        pthread_join(thread->handle, NULL);
}

void ferry_proxy_destroy(struct ferry_proxy *proxy)
{
    FOR_EACH_THREAD(thread, proxy)
    ferry_proxy_thread_destroy(thread);
    pthread_mutex_destroy(&proxy->channels_lock);
    free(proxy);
}
