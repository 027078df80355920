/* What every call checks of a communicator, and its queries. */
#include "core/state/comm.h"

#include <string.h>

#include <ferry/suspend.h>

#include "base/settings.h"
#include "base/sized.h"
#include "proxy/gate.h"

int ferry_comm_check_process(const ferry_comm *comm)
{
    if (!comm)
        return ferry_fail_null("comm");
    if (ferry_comm_is_inherited(comm))
        return ferry_fail(FERRY_ERR_ARGUMENT, "a forked child cannot use its parent's communicator");
    return FERRY_OK;
}

int ferry_comm_check(const ferry_comm *comm)
{
    const int status = ferry_comm_check_process(comm);
    return status == FERRY_OK ? ferry_thread_may_block() : status;
}

int ferry_comm_status(const ferry_comm *comm)
{
    const int status = ferry_comm_check_process(comm);
    if (status != FERRY_OK)
        return status;
    return atomic_load(&comm->proxy->aborted) ? ferry_fail_aborted() : FERRY_OK;
}

int ferry_comm_check_not_ended(const ferry_comm *comm)
{
    int status = ferry_comm_check(comm);
    if (status == FERRY_OK)
        status = ferry_comm_status(comm);
    return status == FERRY_OK ? ferry_gpu_check(comm->gpu) : status;
}

int ferry_comm_check_resumed(const ferry_comm *comm)
{
    if (!comm)
        return ferry_fail_null("comm");
    if (atomic_load_explicit(&comm->is_suspended, memory_order_relaxed))
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "the communicator is suspended: first call ferry_comm_resume()");
    return FERRY_OK;
}

int ferry_comm_check_alive(const ferry_comm *comm)
{
    const int status = ferry_comm_check_not_ended(comm);
    return status == FERRY_OK ? ferry_comm_check_resumed(comm) : status;
}

int ferry_comm_check_peer(const ferry_comm *comm, int peer)
{
    if (peer < 0 || peer >= comm->peer_count || !ferry_peer_is_present(comm, peer))
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "there is no rank %d; allowed: 0 to %d, or a peer that was added and not dropped",
                          peer, comm->size - 1);
    return FERRY_OK;
}

int ferry_comm_check_side(const ferry_comm *comm, const char *name, enum ferry_side *side)
{
    return ferry_side_resolve(comm->gpu, name, side);
}

/* In slices, to see an abort. TSan does not know the call that takes the monotonic clock. */
int ferry_comm_lock(const ferry_comm *comm, pthread_mutex_t *lock, uint64_t deadline)
{
    for (;;) {
        const uint64_t until = ferry_clock_ns(CLOCK_REALTIME) + 10 * FERRY_MS;
        const struct timespec slice = {(time_t)(until / FERRY_SECOND), (long)(until % FERRY_SECOND)};
        if (pthread_mutex_timedlock(lock, &slice) == 0)
            return FERRY_OK;
        if (atomic_load(&comm->proxy->aborted) && ferry_predates_abort(deadline))
            return ferry_fail_aborted();
        if (ferry_expired(deadline))
            return ferry_fail(FERRY_ERR_TIMEOUT,
                              "another thread's set-up lasted until the deadline (FERRY_TIMEOUT_MS)");
    }
}

int ferry_comm_explain_wait(int status, const char *doing)
{
    if (status == FERRY_ERR_ABORTED)
        return ferry_fail_aborted();
    if (status != FERRY_OK)
        return ferry_fail(status, "%s: what was posted had not landed by the deadline (FERRY_TIMEOUT_MS)",
                          doing);
    return FERRY_OK;
}

int ferry_comm_catch_up(ferry_comm *comm, const char *doing, uint64_t deadline)
{
    ferry_proxy_lock(comm->proxy);
    int status = ferry_proxy_catch_up(comm->proxy, deadline);
    ferry_proxy_unlock(comm->proxy);
    return ferry_comm_explain_wait(status, doing);
}

int ferry_comm_rank(const ferry_comm *comm)
{
    return comm ? comm->rank : ferry_fail_null("comm");
}

int ferry_comm_size(const ferry_comm *comm)
{
    return comm ? comm->size : ferry_fail_null("comm");
}

int ferry_comm_options_sized(const ferry_comm *comm, ferry_options *options, size_t size)
{
    if (!comm || !options)
        return ferry_fail_null(comm ? "options" : "comm");
    ferry_options shown = comm->options;
    shown.size = size;
    shown.nic_count = comm->nic_count;
    memset(shown.secret, 0, sizeof(shown.secret));
    ferry_copy_sized(options, size, &shown, sizeof(shown));
    return FERRY_OK;
}

int ferry_rank_query_sized(const ferry_comm *comm, int rank, ferry_rank_info *info, size_t size)
{
    if (!comm || !info)
        return ferry_fail_null(comm ? "info" : "comm");
    int status = ferry_comm_check_peer(comm, rank);
    if (status == FERRY_OK)
        ferry_copy_sized(info, size, &comm->peer_infos[rank].info, sizeof(*info));
    return status;
}

int ferry_bind_thread(const ferry_comm *comm)
{
    if (!comm)
        return ferry_fail_null("comm");
    ferry_thread_move_to(comm->backoff_config.numa_node);
    return FERRY_OK;
}

static int set_draining(ferry_comm *comm, bool draining)
{
    int status = ferry_comm_check_alive(comm);
    if (status != FERRY_OK)
        return status;
    ferry_proxy_lock(comm->proxy);
    const bool stops = comm->proxy->draining && !draining;
    const uint64_t deadline = ferry_comm_deadline(comm);
    comm->proxy->draining = draining;
    ferry_gates_follow_proxy(comm->proxy);
    if (stops)
        status = ferry_proxy_catch_up(comm->proxy, deadline);
    if (stops && status == FERRY_OK)
        status = ferry_proxy_await(comm->proxy, ferry_gates_are_settled, comm->proxy, deadline);
    ferry_proxy_unlock(comm->proxy);
    return ferry_comm_explain_wait(status, "stopping the proxy");
}

int ferry_proxy_start(ferry_comm *comm)
{
    return set_draining(comm, true);
}

int ferry_proxy_stop(ferry_comm *comm)
{
    return set_draining(comm, false);
}
