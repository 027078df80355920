#include "proxy/observer.h"

#include "device/nvtx.h"

/* A turn that has copied so much has taken long enough to be worth a reading of the clock. */
enum { SLOW_BYTES = 16 << 10 };

/* The event ring is far larger than a cache. */
enum { PREFETCH_EVENTS = 16 };

static struct ferry_event *begin_event(struct ferry_observer *observer, uint64_t begin_ns)
{
    struct ferry_event_ring *events = &observer->events;
    struct ferry_event *event = FERRY_EVENT_RING_NEXT(events, struct ferry_event);
    __builtin_prefetch(ferry_event_ring_at(events, events->written + PREFETCH_EVENTS, sizeof(*event)), 1);
    *event = (struct ferry_event){.begin_ns = begin_ns & INT64_MAX};
    observer->next_quick = observer->quick_end;
    return event;
}

static void record_progress(struct ferry_observer *observer, const struct ferry_proxy_channel *channel,
                            uint64_t begin_ns, ferry_amounts amounts)
{
    struct ferry_event *event = begin_event(observer, begin_ns);
    event->end_ns = observer->now_ns;
    event->bytes = amounts.bytes;
    event->channel = channel->entry.id;
    event->count = (uint32_t)ferry_saturate(amounts.signals, 32);
    event->tag = channel->tag;
    event->peer = (uint16_t)channel->peer;
    event->tickets = (uint16_t)amounts.tickets;
}

void ferry_observe_signals_slow(struct ferry_observer *observer, const struct ferry_proxy_channel *channel,
                                uint64_t count)
{
    if (!observer->is_in_batch)
        observer->now_ns = ferry_now_ns();
    if (!observer->is_in_batch || count > UINT16_MAX) {
        record_progress(observer, channel, observer->now_ns, (ferry_amounts){count, 0, 0});
        return;
    }
    struct ferry_event *event = begin_event(observer, observer->now_ns);
    event->is_quick = true;
    event->quick[0] = (struct ferry_quick_signal){channel->tag, (uint16_t)channel->peer, (uint16_t)count};
    observer->next_quick = &event->quick[1];
    observer->quick_end = &event->quick[FERRY_QUICK_SIGNALS];
}

void ferry_observe_arrival(struct ferry_observer *observer)
{
    observer->batch_ns = observer->now_ns = ferry_now_ns();
    observer->is_in_batch = true;
}

void ferry_observe_no_batch(struct ferry_observer *observer)
{
    observer->is_in_batch = false;
    observer->next_quick = observer->quick_end;
}

void ferry_observe_submit(const struct ferry_observer *observer)
{
    if (observer->observations & FERRY_OBSERVE_NVTX)
        ferry_nvtx_push("batch");
}

void ferry_observe_batch(struct ferry_observer *observer, int ring, unsigned triggers)
{
    ferry_counters *counters = &observer->counters;
    observer->now_ns = ferry_now_ns();
    observer->is_in_batch = false;
    if (observer->observations & FERRY_OBSERVE_NVTX)
        ferry_nvtx_pop();
    if (observer->observations & FERRY_OBSERVE_COUNTERS) {
        counters->batches++;
        counters->busy_ns += observer->now_ns - observer->batch_ns;
        counters->largest_batch = MAX(triggers, counters->largest_batch);
    }
    if (observer->observations & FERRY_OBSERVE_TRACE) {
        struct ferry_event *event = begin_event(observer, observer->batch_ns);
        event->end_ns = observer->now_ns;
        event->count = triggers;
        event->tag = (uint32_t)ring;
    }
}

void ferry_observe_turn(struct ferry_observer *observer, struct ferry_proxy_channel *channel)
{
    if (!observer->is_in_batch)
        observer->now_ns = ferry_now_ns();
    if (channel->busy_since_ns < observer->since_ns)
        channel->busy_since_ns = observer->now_ns;
}

void ferry_observe_progress(struct ferry_observer *observer, struct ferry_proxy_channel *channel,
                            const ferry_amounts *before)
{
    const ferry_amounts *after = &channel->completed;
    const ferry_amounts fresh = {after->signals - before->signals, after->bytes - before->bytes,
                                 after->tickets - before->tickets};
    if (fresh.bytes >= SLOW_BYTES)
        observer->now_ns = ferry_now_ns();
    if (fresh.signals | fresh.bytes | fresh.tickets) {
        if (observer->observations & FERRY_OBSERVE_COUNTERS)
            ferry_amounts_add(&observer->counters.completed, fresh);
        if (observer->observations & FERRY_OBSERVE_TRACE)
            record_progress(observer, channel, channel->busy_since_ns, fresh);
        channel->busy_since_ns = observer->now_ns;
    }
    if (!channel->first)
        channel->busy_since_ns = 0;
}

void ferry_observe_direct(struct ferry_observer *observer, const struct ferry_proxy_channel *channel,
                          const ferry_amounts *before)
{
    const ferry_amounts *after = &channel->direct.amounts;
    ferry_amounts fresh = {after->signals - before->signals, after->bytes - before->bytes,
                           after->tickets - before->tickets};
    if (!(fresh.signals | fresh.bytes | fresh.tickets))
        return;
    if (observer->observations & FERRY_OBSERVE_COUNTERS)
        ferry_amounts_add(&observer->counters.completed, fresh);
    if (!observer->is_in_batch)
        observer->now_ns = ferry_now_ns();
    fresh.tickets = ferry_saturate(fresh.tickets, 16);
    if (observer->observations & FERRY_OBSERVE_TRACE)
        record_progress(observer, channel, observer->now_ns, fresh);
}
