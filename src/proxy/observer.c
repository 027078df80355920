#include "proxy/observer.h"

#include "device/nvtx.h"

/* A turn that has copied so much has taken long enough to be worth a reading of the clock. */
enum { SLOW_BYTES = 16 << 10 };

void ferry_observe_arrival(struct ferry_observer *observer)
{
    observer->batch_ns = observer->now_ns = ferry_now_ns();
    observer->is_in_batch = true;
}

void ferry_observe_carrying(const struct ferry_observer *observer)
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
        counters->largest_batch = triggers > counters->largest_batch ? triggers : counters->largest_batch;
    }
    if (observer->observations & FERRY_OBSERVE_TRACE)
        *FERRY_JOURNAL_NEXT(&observer->events, struct ferry_event) =
            (struct ferry_event){.begin_ns = observer->batch_ns,
                                 .end_ns = observer->now_ns,
                                 .count = triggers,
                                 .tag = (uint32_t)ring};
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
        ferry_observer_record(observer, channel, channel->busy_since_ns, fresh);
        channel->busy_since_ns = observer->now_ns;
    }
    if (!channel->first)
        channel->busy_since_ns = 0;
}
