/*
 * A proxy thread's counters, trace and NVTX ranges. To stay cheap, it reads the clock twice for a batch, and
 * records each channel's progress rather than each trigger. Do not call it while `observations` is 0.
 */
#ifndef FERRY_PROXY_OBSERVER_H
#define FERRY_PROXY_OBSERVER_H

#include "base/event_ring.h"
#include "proxy/tables.h"

/* A signal that has skipped the queue. The record is small, since stores limit such signals' rate. */
struct ferry_quick_signal {
    uint32_t tag;
    uint16_t peer, count; /* 0 for none */
};

enum { FERRY_QUICK_SIGNALS = 4 };

/* A batch, what a channel has completed since its last event, or a few quick signals. */
struct ferry_event {
    uint64_t begin_ns : 63;
    uint64_t is_quick : 1;
    union {
        struct {
            uint64_t end_ns, bytes;
            uint32_t channel; /* 0 for a batch */
            uint32_t count;   /* of signals, or of a batch's triggers; it saturates */
            uint32_t tag;     /* the channel's, or the index of the batch's ring */
            uint16_t peer, tickets;
        };
        struct ferry_quick_signal quick[FERRY_QUICK_SIGNALS];
    };
};

struct ferry_observer {
    unsigned observations;
    bool is_in_batch;
    uint64_t now_ns, batch_ns;
    uint64_t since_ns;                                 /* when the observations last changed */
    struct ferry_quick_signal *next_quick, *quick_end; /* the room in the last event */
    ferry_counters counters;
    struct ferry_event_ring events;
};

/* A trigger has arrived. The second follows if it could not be taken whole. */
void ferry_observe_arrival(struct ferry_observer *observer);
void ferry_observe_no_batch(struct ferry_observer *observer);

/* The batch has been decoded, and is submitted between these two. */
void ferry_observe_submit(const struct ferry_observer *observer);
void ferry_observe_batch(struct ferry_observer *observer, int ring, unsigned triggers);

/* Around a channel's turn. `before` is what it had completed. */
void ferry_observe_turn(struct ferry_observer *observer, struct ferry_proxy_channel *channel);
void ferry_observe_progress(struct ferry_observer *observer, struct ferry_proxy_channel *channel,
                            const ferry_amounts *before);

/* Starts a new event for ferry_observe_signals(). */
void ferry_observe_signals_slow(struct ferry_observer *observer, const struct ferry_proxy_channel *channel,
                                uint64_t count);

/* Signals that have skipped the queue. */
static inline void ferry_observe_signals(struct ferry_observer *observer,
                                         const struct ferry_proxy_channel *channel, uint64_t count)
{
    if (observer->observations & FERRY_OBSERVE_COUNTERS)
        observer->counters.completed.signals += count;
    if (observer->next_quick != observer->quick_end && count <= UINT16_MAX)
        *observer->next_quick++ =
            (struct ferry_quick_signal){channel->tag, (uint16_t)channel->peer, (uint16_t)count};
    else if (observer->observations & FERRY_OBSERVE_TRACE)
        ferry_observe_signals_slow(observer, channel, count);
}

/* The channel's direct amounts have been collected. `before` is what they were. */
void ferry_observe_direct(struct ferry_observer *observer, const struct ferry_proxy_channel *channel,
                          const ferry_amounts *before);

#endif
