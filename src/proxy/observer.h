/*
 * A lane's counters, trace and NVTX ranges. It reads the clock twice for a batch and records a channel's turn
 * rather than each trigger. Call none of this while `observations` is 0. All of it runs under the lane's
 * lock.
 */
#ifndef FERRY_PROXY_OBSERVER_H
#define FERRY_PROXY_OBSERVER_H

#include "base/journal.h"
#include "proxy/tables.h"

/* A batch, or what a channel has completed since its last event. */
struct ferry_event {
    uint64_t begin_ns, end_ns;
    uint64_t bytes;
    uint32_t channel; /* 0 for a batch */
    uint32_t count;   /* of signals, or of a batch's triggers; it saturates */
    uint32_t tag;     /* the channel's, or the index of the batch's ring */
    uint16_t peer, tickets;
};

struct ferry_observer {
    unsigned observations;
    bool is_in_batch;
    uint64_t now_ns, batch_ns;
    uint64_t since_ns; /* when the observations last changed */
    ferry_counters counters;
    struct ferry_journal events;
};

void ferry_observe_arrival(struct ferry_observer *observer);

/* The batch has been taken in, and is carried between these two. */
void ferry_observe_carrying(const struct ferry_observer *observer);
void ferry_observe_batch(struct ferry_observer *observer, int ring, unsigned triggers);

/* Around a channel's turn. `before` is what it had completed. */
void ferry_observe_turn(struct ferry_observer *observer, struct ferry_proxy_channel *channel);
void ferry_observe_progress(struct ferry_observer *observer, struct ferry_proxy_channel *channel,
                            const ferry_amounts *before);

static inline void ferry_observer_record(struct ferry_observer *observer,
                                         const struct ferry_proxy_channel *channel, uint64_t begin_ns,
                                         ferry_amounts amounts)
{
    if (observer->observations & FERRY_OBSERVE_COUNTERS)
        ferry_amounts_add(&observer->counters.completed, amounts);
    if (observer->observations & FERRY_OBSERVE_TRACE)
        *FERRY_JOURNAL_NEXT(&observer->events, struct ferry_event) =
            (struct ferry_event){begin_ns,
                                 observer->now_ns,
                                 amounts.bytes,
                                 channel->entry.id,
                                 (uint32_t)ferry_saturate(amounts.signals, 32),
                                 channel->tag,
                                 (uint16_t)channel->peer,
                                 (uint16_t)amounts.tickets};
}

/* Signals that have skipped the queue. */
static inline void ferry_observe_signals(struct ferry_observer *observer,
                                         const struct ferry_proxy_channel *channel, uint64_t count)
{
    if (!observer->is_in_batch)
        observer->now_ns = ferry_now_ns();
    ferry_observer_record(observer, channel, observer->now_ns, (ferry_amounts){count, 0, 0});
}

#endif
