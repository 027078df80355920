/* Noticing that the driver has stopped making copies, and saying why. It runs on the proxy thread. */
#ifndef FERRY_TRANSPORT_MAPPED_WATCHDOG_H
#define FERRY_TRANSPORT_MAPPED_WATCHDOG_H

#include "transport/net/progress_thread.h"
#include "transport/transport.h"

struct ferry_watchdog {
    uint64_t limit_ns;
    struct ferry_driver_delay *delay;
    const char *remedy; /* the last sentence of its messages */

    uint64_t finished;  /* ops, at the last poll */
    uint64_t polled_ns; /* when that was; 0 before the first */
    uint64_t still_ns, due_ns;
    bool warned;

    struct ferry_error stall; /* a failure while it is stuck */
    uint64_t stall_count;     /* rises periodically while it is stuck */
};

struct ferry_watchdog ferry_watchdog_for(const struct ferry_transport_host *host, const char *remedy);

/* Nothing is waiting for the driver. */
static inline void ferry_watchdog_reset(struct ferry_watchdog *watchdog)
{
    watchdog->polled_ns = 0;
    watchdog->stall.status = FERRY_OK;
}

/* Call it repeatedly while something waits. Returns whether ferry_watchdog_check() is due. */
bool ferry_watchdog_is_due(struct ferry_watchdog *watchdog, uint64_t finished);

/* `accepted`: the driver has taken the oldest op and does not run it, rather than blocking a call. */
void ferry_watchdog_check(struct ferry_watchdog *watchdog, uint64_t unfinished_bytes, bool accepted);

/* All of that for a thread that calls the driver, or NULL while nothing awaits it. It may set `stall`. */
void ferry_watchdog_watch(struct ferry_watchdog *watchdog, const struct ferry_progress_thread *thread,
                          struct ferry_error *stall);

#endif
