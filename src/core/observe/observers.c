/* Starting, switching and ending the observations. */

#include "core/observe/observers.h"
#include "core/observe/snapshot.h"
#include "core/observe/trace.h"
#include "device/nvtx.h"
#include "proxy/gate.h"

enum { ALL_OBSERVATIONS = FERRY_OBSERVE_COUNTERS | FERRY_OBSERVE_TRACE | FERRY_OBSERVE_NVTX };

struct ferry_observers *ferry_observers_create(ferry_comm *comm)
{
    static const struct ferry_request_handler handlers[] = {
        {FERRY_REQUEST_WAIT_STATUS, sizeof(uint32_t), ferry_serve_wait_status, .is_unlocked = true},
        {FERRY_REQUEST_CLOCK, 0, ferry_serve_clock, .is_unlocked = true},
        {0}};
    struct ferry_observers *observers = ferry_comm_add_part(comm, handlers, sizeof(*observers), 0);
    if (observers)
        pthread_mutex_init(&observers->switching, NULL);
    return observers;
}

static int switch_to(ferry_comm *comm, unsigned observations)
{
    int status = observations & FERRY_OBSERVE_NVTX ? ferry_nvtx_start() : FERRY_OK;
    if (status == FERRY_OK && observations & FERRY_OBSERVE_TRACE)
        status = ferry_trace_prepare(comm);
    if (status != FERRY_OK)
        return status;
    /* Direct work counts under the observations that were on while it was done. */
    ferry_direct_collect(comm->proxy, NULL, FERRY_FOREVER, FERRY_COLLECTING_NS);
    ferry_proxy_lock(comm->proxy);
    for (unsigned i = 0; i < comm->proxy->config.threads; i++) {
        struct ferry_observer *observer = &comm->proxy->threads[i].observer;
        observer->observations = observations;
        observer->since_ns = observer->now_ns = ferry_now_ns();
    }
    ferry_proxy_unlock(comm->proxy);
    atomic_store(&comm->ranges.observations, observations); /* [observations] */
    return FERRY_OK;
}

void ferry_observers_sync_clock(ferry_comm *comm)
{
    struct ferry_observers *observers = comm->observers;
    pthread_mutex_lock(&observers->switching);
    if (observers->first_sync.at_ns == 0 && atomic_load(&comm->ranges.observations) & FERRY_OBSERVE_TRACE)
        observers->first_sync = ferry_clock_measure(comm);
    pthread_mutex_unlock(&observers->switching);
}

int ferry_observe(ferry_comm *comm, unsigned observations)
{
    int status = ferry_comm_check(comm);
    if (status != FERRY_OK)
        return status;
    if (observations & ~(unsigned)ALL_OBSERVATIONS)
        return ferry_fail(FERRY_ERR_ARGUMENT, "observations is %#x; allowed: 0, or FERRY_OBSERVE_ flags",
                          observations);
    pthread_mutex_lock(&comm->observers->switching);
    status = switch_to(comm, observations);
    pthread_mutex_unlock(&comm->observers->switching);
    if (status == FERRY_OK)
        ferry_observers_sync_clock(comm);
    return status;
}

int ferry_observers_start(ferry_comm *comm)
{
    const ferry_options *options = &comm->options;
    const unsigned observations = (options->counters ? FERRY_OBSERVE_COUNTERS : 0U) |
                                  (options->trace[0] ? FERRY_OBSERVE_TRACE : 0U) |
                                  (options->nvtx ? FERRY_OBSERVE_NVTX : 0U);
    int status = options->trace[0] ? ferry_trace_resolve_path(comm) : FERRY_OK;
    if (status == FERRY_OK && observations != 0)
        status = switch_to(comm, observations);
    return status == FERRY_OK ? ferry_monitor_start(comm) : status;
}

void ferry_observers_stop(ferry_comm *comm)
{
    ferry_monitor_stop(comm);
    if (atomic_load(&comm->has_started))
        ferry_trace_write_by_setting(comm);
}

void ferry_observers_free(ferry_comm *comm)
{
    ferry_event_ring_destroy(&comm->ranges.events);
}
