#include "proxy/queue_stats.h"

void ferry_queue_count(const struct ferry_proxy_channel *channel, ferry_channel_counters *counters)
{
    ferry_amounts_add(&counters->posted, channel->completed);
    ferry_amounts_add(&counters->posted, channel->dropped);
    ferry_amounts_add(&counters->carried, channel->completed);
    ferry_amounts_add(&counters->completed, channel->completed);
    ferry_amounts_add(&counters->dropped, channel->dropped);
    for (const struct ferry_work *work = channel->first; work; work = work->next) {
        const bool is_done = work->state == FERRY_WORK_DONE;
        ferry_work_count(work, &counters->posted);
        if (channel->abandoned)
            ferry_work_count(work, &counters->dropped);
        else if (is_done || work->state == FERRY_WORK_IN_FLIGHT || work->state == FERRY_WORK_SENT_OOB)
            ferry_work_count(work, &counters->carried);
        if (is_done && !channel->abandoned)
            ferry_work_count(work, &counters->completed);
    }
}

uint64_t ferry_ring_count(const struct ferry_ring *ring, void (*count)(void *context, uint32_t channel),
                          void *context)
{
    struct ferry_slot slot = ring->trigger[0];
    uint64_t position = ferry_ring_taken(ring);
    uint64_t triggers = 0;
    /* The first may have left the ring already. */
    const uint64_t end = ring->tail + ((uint64_t)1 << ring->fifo.shift);
    for (bool is_collected = ring->collected > 0;
         is_collected || (!ferry_reached(position, end) && ferry_ring_read_slot(ring, position, &slot));
         is_collected = false) {
        count(context, ferry_unpack_channel(&slot));
        position += ferry_unpack_span(&slot);
        triggers++;
    }
    return triggers;
}

bool ferry_ring_is_full(const struct ferry_ring *ring, uint64_t *tail)
{
    struct ferry_slot last;
    *tail = __atomic_load_n(&ring->shared->tail.count, __ATOMIC_RELAXED);
    return ferry_ring_failure(ring) == FERRY_OK &&
           ferry_ring_read_slot(ring, *tail + ((uint64_t)1 << ring->fifo.shift) - 1, &last);
}
