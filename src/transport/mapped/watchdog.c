#include "transport/mapped/watchdog.h"

#include "base/text.h"

#define WARNING_NS (2 * FERRY_SECOND)
#define CHECK_PERIOD_NS (50 * FERRY_MS)

/* A longer gap between two polls means that this process was stopped, which is no fault of the driver's. */
#define LONGEST_GAP_NS (250 * FERRY_MS)

/* The limit grows by a second for each gigabyte in flight, so a long copy is not taken for a stall. */
enum { NS_PER_BYTE = 1 };

struct ferry_watchdog ferry_watchdog_for(const struct ferry_transport_host *host, const char *remedy)
{
    return (struct ferry_watchdog){.limit_ns = host->stuck_ns, .delay = host->delay, .remedy = remedy};
}

bool ferry_watchdog_is_due(struct ferry_watchdog *watchdog, uint64_t finished)
{
    const uint64_t now = ferry_clock_ns(CLOCK_MONOTONIC_COARSE);
    const uint64_t gap = now - watchdog->polled_ns;
    if (finished != watchdog->finished || watchdog->polled_ns == 0) {
        watchdog->finished = finished;
        watchdog->still_ns = 0;
        watchdog->due_ns = CHECK_PERIOD_NS;
        watchdog->warned = false;
        watchdog->stall.status = FERRY_OK;
    } else if (gap < LONGEST_GAP_NS) {
        watchdog->still_ns += gap;
    }
    watchdog->polled_ns = now;
    return watchdog->still_ns >= watchdog->due_ns;
}

/* The driver gives no cause, so the message lists every cause that fits. */
static int explain(const struct ferry_watchdog *watchdog, bool accepted)
{
    return ferry_fail(
        FERRY_ERR_STUCK, "the %s for %s s, behind %s. %s",
        accepted ? "GPU has not run a copy" : "driver has blocked a copy",
        ferry_seconds_show(watchdog->still_ns / FERRY_MS).text,
        accepted
            ? "a kernel that fills every SM, a kernel's first launch, or another launch in the same queue"
            : "a call that waits for a kernel: cudaFree, a pageable copy, or a launch into a full queue",
        watchdog->remedy);
}

void ferry_watchdog_check(struct ferry_watchdog *watchdog, uint64_t unfinished_bytes, bool accepted)
{
    const uint64_t allowed_ns = unfinished_bytes * NS_PER_BYTE;
    const uint64_t late_ns = watchdog->still_ns > allowed_ns ? watchdog->still_ns - allowed_ns : 0;
    watchdog->due_ns = watchdog->still_ns + CHECK_PERIOD_NS;
    if (late_ns >= CHECK_PERIOD_NS) {
        watchdog->delay->late_ns = late_ns;
        watchdog->delay->is_accepted = accepted;
        watchdog->delay->seen_ns = ferry_now_ns();
    }
    if (late_ns >= watchdog->limit_ns) {
        ferry_error_keep(&watchdog->stall, explain(watchdog, accepted));
        watchdog->stall_count++;
    } else if (late_ns >= WARNING_NS && !watchdog->warned) {
        explain(watchdog, accepted);
        ferry_log(FERRY_LOG_WARN, "%s", ferry_last_error());
        watchdog->warned = true;
    }
}

/* A thread that waits for a peer still goes round. One that does not is in the driver. */
void ferry_watchdog_watch(struct ferry_watchdog *watchdog, const struct ferry_progress_thread *thread,
                          struct ferry_error *stall)
{
    const uint64_t stall_count = watchdog->stall_count;
    if (!thread)
        ferry_watchdog_reset(watchdog);
    else if (ferry_watchdog_is_due(watchdog, atomic_load_explicit(&thread->rounds, memory_order_relaxed)))
        ferry_watchdog_check(watchdog, 0, false);
    if (watchdog->stall_count != stall_count)
        *stall = watchdog->stall;
}
