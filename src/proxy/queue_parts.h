/* What queue.c, queue_append.c and queue_end.c share. */
#ifndef FERRY_PROXY_QUEUE_PARTS_H
#define FERRY_PROXY_QUEUE_PARTS_H

#include "proxy/queue.h"

static inline struct ferry_proxy_thread *thread_of(const struct ferry_proxy_channel *channel)
{
    return channel->connection->thread;
}

static inline void activate(struct ferry_proxy_channel *channel)
{
    if (channel->active)
        return;
    struct ferry_proxy_thread *thread = thread_of(channel);
    channel->active = true;
    channel->next_active = NULL;
    *(thread->first_active ? &thread->last_active->next_active : &thread->first_active) = channel;
    thread->last_active = channel;
}

/* This rank's own memory may be in use on several proxy threads. */
static inline void count_user(const struct ferry_proxy_channel *channel, struct ferry_mapping *mapping,
                              uint64_t change)
{
    if (channel->connection->has_other_threads)
        __atomic_fetch_add(&mapping->users, change, __ATOMIC_RELAXED);
    else
        mapping->users += change;
}

static inline bool stores_signals(const struct ferry_proxy_channel *channel)
{
    return channel->connection->transport->capabilities & FERRY_CAP_MAPS && !channel->connection->network &&
           channel->semaphore->gauge.memory;
}

/* Stores a signal that has no work ahead of it. Returns false if the signal needs the transport. */
static inline bool store_signal(const struct ferry_proxy_channel *channel, uint64_t count)
{
    struct ferry_signal_word *word = &channel->semaphore->gauge;
    if (!stores_signals(channel))
        return false;
    thread_of(channel)->observer.counters.transport_ops++;
    word->total += count;
    ferry_store_signal(word->memory, word->offset, word->total);
    return true;
}

/* Publishes the channel's failure, and calls on_failure() the first time. */
void ferry_queue_report_failure(struct ferry_proxy *proxy, struct ferry_proxy_channel *channel);

#endif
