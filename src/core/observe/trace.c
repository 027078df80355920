#include "core/observe/trace.h"
#include "proxy/gate.h"

#include <inttypes.h>
#include <libgen.h>
#include <string.h>
#include <unistd.h>

#include "base/output.h"

#define LOCK_TIMEOUT_NS FERRY_SECOND

/* Calls are far rarer than batches. */
enum { EVENTS_PER_RANGE = 4 };

/* The same on all ranks, and it gives nothing of the key away. */
static uint64_t communicator_id(const ferry_comm *comm)
{
    return ferry_token_mac(comm->key, "trace", strlen("trace")).word[0];
}

static void destroy_event_rings(struct ferry_trace *trace)
{
    for (int thread = 0; thread < FERRY_MAX_PROXY_THREADS; thread++)
        ferry_event_ring_destroy(&trace->threads[thread]);
    ferry_event_ring_destroy(&trace->ranges);
}

static int create_event_rings(const ferry_comm *comm, struct ferry_trace *trace)
{
    const uint64_t events = (uint64_t)comm->options.trace_events;
    int status =
        ferry_event_ring_create(events / EVENTS_PER_RANGE, sizeof(struct ferry_range_record), &trace->ranges);
    for (unsigned thread = 0; thread < comm->proxy->config.threads && status == FERRY_OK; thread++)
        status = ferry_event_ring_create(events, sizeof(struct ferry_event), &trace->threads[thread]);
    return status;
}

static void swap(struct ferry_event_ring *a, struct ferry_event_ring *b)
{
    const struct ferry_event_ring was_a = *a;
    *a = *b;
    *b = was_a;
}

/* A proxy that a handler blocks past the deadline keeps its events for the next time. */
static void swap_event_rings(ferry_comm *comm, struct ferry_trace *trace, uint64_t deadline)
{
    if (ferry_proxy_lock_by(comm->proxy, deadline)) {
        for (unsigned thread = 0; thread < comm->proxy->config.threads; thread++)
            swap(&comm->proxy->threads[thread].observer.events, &trace->threads[thread]);
        ferry_proxy_unlock(comm->proxy);
    }
    pthread_mutex_lock(&comm->ranges.lock);
    swap(&comm->ranges.events, &trace->ranges);
    pthread_mutex_unlock(&comm->ranges.lock);
}

int ferry_trace_prepare(ferry_comm *comm)
{
    struct ferry_trace trace = {.rank = comm->rank};
    if (comm->ranges.events.records)
        return FERRY_OK;
    const int status = create_event_rings(comm, &trace);
    if (status == FERRY_OK)
        swap_event_rings(comm, &trace, FERRY_FOREVER);
    destroy_event_rings(&trace);
    return status;
}

int ferry_trace_resolve_path(ferry_comm *comm)
{
    char folder[PATH_MAX] = "";
    char *path = comm->observers->trace_path;
    const char *given = comm->options.trace;
    if (given[0] != '/' && !getcwd(folder, sizeof(folder)))
        return ferry_fail_errno("FERRY_TRACE cannot write in the current folder");
    snprintf(path, sizeof(comm->observers->trace_path), "%s%s%s-%08" PRIx32 ".json", folder,
             folder[0] ? "/" : "", given, (uint32_t)communicator_id(comm));
    snprintf(folder, sizeof(folder), "%s-", given);
    const char *parent = dirname(folder);
    return access(parent, W_OK | X_OK) == 0 ? FERRY_OK
                                            : ferry_fail_errno("FERRY_TRACE cannot write in %s", parent);
}

/* Under `switching`. All that can fail early comes before the events are taken. */
static int write_to(ferry_comm *comm, const char *path)
{
    struct ferry_observers *observers = comm->observers;
    struct ferry_trace trace = {.rank = comm->rank, .host = comm->peer_infos[comm->rank].info.host};
    FILE *file = NULL;
    if (!comm->ranges.events.records)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "tracing has never been on: call ferry_observe(), or set FERRY_TRACE");
    trace.timeline = (struct ferry_timeline){observers->first_sync, ferry_clock_measure(comm)};
    int status = create_event_rings(comm, &trace);
    if (status == FERRY_OK)
        status = ferry_trace_file_open(path, communicator_id(comm), &file);
    if (status == FERRY_OK) {
        const uint64_t deadline = ferry_deadline(LOCK_TIMEOUT_NS);
        ferry_direct_collect(comm->proxy, NULL, deadline, FERRY_COLLECTING_NS);
        swap_event_rings(comm, &trace, deadline);
        status = ferry_trace_file_finish(file, path, &trace);
    }
    if (status == FERRY_OK && trace.timeline.last.at_ns != 0)
        observers->first_sync = trace.timeline.last;
    destroy_event_rings(&trace);
    return status;
}

int ferry_trace_write(ferry_comm *comm, const char *path)
{
    int status = ferry_comm_check(comm);
    if (status != FERRY_OK)
        return status;
    if (!path && !comm->options.trace[0])
        return ferry_fail(FERRY_ERR_ARGUMENT, "path is NULL, and FERRY_TRACE is not set");
    struct ferry_signal_guard guard;
    path = path ? path : comm->observers->trace_path;
    pthread_mutex_lock(&comm->observers->switching);
    ferry_signal_guard_begin(&guard);
    status = write_to(comm, path);
    ferry_signal_guard_end(&guard);
    pthread_mutex_unlock(&comm->observers->switching);
    if (status == FERRY_OK)
        ferry_log(FERRY_LOG_INFO, "rank %d has written its trace to %s", comm->rank, path);
    return status;
}

void ferry_trace_write_by_setting(ferry_comm *comm)
{
    if (comm->options.trace[0] && ferry_trace_write(comm, NULL) != FERRY_OK)
        ferry_log(FERRY_LOG_ERROR, "rank %d cannot write its trace: %s", comm->rank, ferry_last_error());
}
