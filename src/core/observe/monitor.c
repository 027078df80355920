/*
 * The monitor ticks four times a second, on the process's thread pool. A tick ages the wait records, and logs
 * a hang report if a wait has grown long. Only the report takes the proxy's lock.
 */

#include <stdlib.h>
#include <string.h>

#include "base/settings.h"
#include "core/observe/trace.h"
#include "proxy/gate.h"
#include "proxy/queue.h"

/* This many quiet ticks end a hang. The gap between reports doubles, up to this many FERRY_REPORT_MS. */
enum { QUIET_TICKS = 3, WIDEST_GAP = 8 };

/* Returns the earliest time since which a FIFO has been full without moving, or `now`. */
static uint64_t check_fifos(ferry_comm *comm, uint64_t now)
{
    uint64_t oldest = now;
    for (unsigned thread = 0; thread < comm->proxy->config.threads; thread++)
        for (int i = 0; i < comm->proxy->ring_count; i++) {
            struct ferry_full_fifo *fifo = &comm->observers->fifos[thread][i];
            const uint64_t tail_before = fifo->tail;
            const bool is_full = ferry_ring_is_full(&comm->proxy->threads[thread].rings[i], &fifo->tail);
            if (!is_full || fifo->tail != tail_before)
                fifo->since_ns = 0;
            else if (fifo->since_ns == 0)
                fifo->since_ns = now;
            else if (fifo->since_ns < oldest)
                oldest = fifo->since_ns;
        }
    return oldest;
}

static void keep_oldest(void *context, const struct ferry_oob_wait *wait)
{
    uint64_t *oldest = context;
    *oldest = MIN(wait->since_ns, *oldest);
}

static bool sees_long_wait(ferry_comm *comm, uint64_t now)
{
    struct ferry_lookout *lookout = comm->lookout;
    uint64_t oldest = check_fifos(comm, now);
    const uint64_t awaited_ns = comm->proxy->awaited_since_ns;
    oldest = awaited_ns != 0 && awaited_ns < oldest ? awaited_ns : oldest;
    ferry_oob_list_waits(comm->oob, keep_oldest, &oldest);
    const bool is_flagged = __atomic_exchange_n(&lookout->bell, 0, __ATOMIC_RELAXED) != 0;
    return is_flagged || now - oldest >= lookout->patience_ns;
}

static void log_report(ferry_comm *comm)
{
    char *text = NULL;
    if (ferry_pool_may_block() != FERRY_OK || ferry_report_compose(comm, true, &text) != FERRY_OK)
        ferry_log(FERRY_LOG_WARN, "rank %d waits for long, and cannot say more: %s", comm->rank,
                  ferry_last_error());
    char *rest = NULL;
    for (char *line = text ? strtok_r(text, "\n", &rest) : NULL; line; line = strtok_r(NULL, "\n", &rest))
        ferry_log(FERRY_LOG_WARN, "%s", line);
    free(text);
}

static void tick(void *context, bool is_readable)
{
    (void)is_readable;
    ferry_comm *comm = context;
    struct ferry_monitor *monitor = &comm->observers->monitor;
    if (!atomic_load(&comm->has_started))
        return;
    struct ferry_lookout *lookout = comm->lookout;
    const uint64_t now = ferry_now_ns();
    __atomic_fetch_add(&lookout->tick, 1, __ATOMIC_RELAXED);
    /* A trace shows direct work at the times when it is collected. */
    if (atomic_load(&comm->ranges.observations) & FERRY_OBSERVE_TRACE)
        ferry_direct_collect(comm->proxy, NULL, ferry_deadline(FERRY_MS), 0);
    if (!sees_long_wait(comm, now)) {
        monitor->has_reported &= ++monitor->quiet_ticks < QUIET_TICKS;
        return;
    }
    monitor->quiet_ticks = 0;
    if (monitor->has_reported || now < monitor->next_report_ns)
        return;
    monitor->has_reported = true;
    monitor->next_report_ns = ferry_time_add(now, monitor->gap * lookout->patience_ns);
    monitor->gap *= monitor->gap < WIDEST_GAP ? 2 : 1;
    if (ferry_log_is_enabled(FERRY_LOG_WARN))
        log_report(comm);
    ferry_trace_write_by_setting(comm);
}

int ferry_monitor_start(ferry_comm *comm)
{
    struct ferry_observers *observers = comm->observers;
    observers->monitor = (struct ferry_monitor){.task = {.run = tick, .context = comm, .fd = -1}, .gap = 1};
    return ferry_pool_add(&observers->monitor.task);
}

void ferry_monitor_stop(ferry_comm *comm)
{
    atomic_store(&comm->observers->stops, true);
    ferry_pool_remove(&comm->observers->monitor.task);
}
