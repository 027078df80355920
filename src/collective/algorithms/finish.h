// The end of every kernel of a coll.
#ifndef FERRY_COLLECTIVE_ALGORITHMS_FINISH_H
#define FERRY_COLLECTIVE_ALGORITHMS_FINISH_H

#include "abort.h"

// Keeps the stream's later work from using the output of a failed call. Once one call has been held until the
// deadline, none is held any more, or each of those that are queued behind it would take a deadline too.
RARE_FN void hold_stream(const ferry_dev_comm *dev)
{
    enum { PAUSE_NS = 200000 };
    uint64_t *is_stopped = &local_words(dev)->is_stopped;
    const uint64_t timeout_ns = dev->scratch.timeout_ns;
    ferry_timer timer = ferry_timer_of(timeout_ns, nullptr, nullptr, FERRY_AWAITS_NOTHING);
    ferry_store_sys(&dev->report->has_held, 1);
    while (!is_lost(dev, dev->scratch.member) && ferry_load_sys(is_stopped) == 0) {
        const bool has_timed_out =
            timeout_ns != FERRY_FOREVER && (int)ferry_load_sys(&dev->report->status) == FERRY_ERR_TIMEOUT;
        if (has_timed_out || ferry_timer_expired(&timer, false, 0))
            break;
        __nanosleep(PAUSE_NS);
    }
    ferry_store_sys(is_stopped, 1);
}

// All of a block's threads get here, after a failure too.
BLOCK_FN void finish(const ferry_dev_comm *dev, bool ok)
{
    if (!dev->counts_finished && !dev->holds_stream)
        return;
    ok = holds_for_all(ok);
    if (threadIdx.x != 0)
        return;
    if (RARELY(!ok) && dev->holds_stream)
        hold_stream(dev);
    if (dev->counts_finished) // [call-done]
        asm volatile("red.release.gpu.global.add.u64 [%0], 1;" ::"l"(&local_words(dev)->finished) : "memory");
}

#endif
