/*
 * A channel's queue, which keeps the ordering contracts for every transport. It runs under the proxy's lock.
 */
#ifndef FERRY_PROXY_QUEUE_H
#define FERRY_PROXY_QUEUE_H

#include "proxy/proxy.h"

/* The entries of a put with a signal. */
enum { FERRY_ROOM_FOR_TRIGGER = 2 };

/* How many more entries the connection can queue. Each of the three calls below takes at most one. */
static inline size_t ferry_queue_room(const struct ferry_proxy_channel *channel)
{
    const struct ferry_proxy_connection *connection = channel->connection;
    const size_t entries = connection->backlog.available + connection->thread->overflow.available;
    return entries > connection->runs.pieces ? entries - connection->runs.pieces : 0;
}

/* A put, get or add whose ranges have been checked. */
struct ferry_transfer_args {
    enum ferry_op_kind kind;
    struct ferry_mapping *to, *from; /* `from` is NULL where there is a value */
    uint64_t to_offset, from_offset, bytes, value;
    const ferry_strides *strides;              /* or NULL */
    struct ferry_staging_initiator *initiator; /* or NULL */
    bool goes_last;                            /* as in ferry_work */
    bool by_network;                           /* likewise */
    const ferry_piece *pieces;                 /* of a run */
};

void ferry_queue_transfer(struct ferry_proxy_channel *channel, const struct ferry_transfer_args *args);
void ferry_queue_signal(struct ferry_proxy_channel *channel, uint64_t count);
void ferry_queue_ticket(struct ferry_proxy_channel *channel, uint64_t position, bool answered);

/* Lets an unanswered ticket go on. Returns false if there is no such ticket. */
bool ferry_queue_answer(struct ferry_proxy_channel *channel, uint64_t position);

/* Submits what can go and retires what has completed. Returns whether anything moved. */
bool ferry_queue_run(struct ferry_proxy_thread *thread);

/* Adds to the four amounts. It walks the queue, so that the data path has to count only what is done. */
void ferry_queue_count(const struct ferry_proxy_channel *channel, ferry_channel_counters *counters);

/* Nothing is queued, and the proxy holds no pointer to the channel. */
static inline bool ferry_queue_is_idle(const struct ferry_proxy_channel *channel)
{
    return !channel->first && !channel->active && !channel->stalled && !channel->direct.is_due;
}

/* Ends the waits and flushes, or returns false if that has been done. Only this call needs no lock. */
bool ferry_queue_publish_failure(struct ferry_channel_words *words, int status);

/* Three ways to end a channel, in rising severity. The reason is this thread's last error. */

/* No more signals will arrive. Posting goes on. */
void ferry_queue_end_waits(struct ferry_proxy_channel *channel, int status);

/* Later triggers are dropped. Queued work completes, and then waits and flushes fail. */
void ferry_queue_fail(struct ferry_proxy_channel *channel, int status);

/* Queued work is dropped too, and waits and flushes fail at once. */
void ferry_queue_abandon(struct ferry_proxy *proxy, struct ferry_proxy_channel *channel, int status);

#endif
