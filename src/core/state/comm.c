/* A running communicator: its checks, its queries, and its end. start.c makes one. */
#include "core/state/comm.h"

#include <stdlib.h>
#include <string.h>

#include "base/sized.h"
#include "core/channel/channel.h"
#include "core/comm/added_peers.h"
#include "core/connection/select.h"
#include "core/region/region.h"
#include "core/staging/staging.h"
#include "core/team/team.h"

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
    if (status != FERRY_OK)
        return status;
    if (ferry_proxy_this_thread(comm->proxy))
        return ferry_fail(FERRY_ERR_ARGUMENT, "this call may block, so a handler must not make it");
    return FERRY_OK;
}

int ferry_comm_status(const ferry_comm *comm)
{
    const int status = ferry_comm_check_process(comm);
    if (status != FERRY_OK)
        return status;
    return atomic_load(&comm->proxy->aborted) ? ferry_fail(FERRY_ERR_ABORTED, "the communicator was aborted")
                                              : FERRY_OK;
}

int ferry_comm_check_alive(const ferry_comm *comm)
{
    int status = ferry_comm_check(comm);
    if (status == FERRY_OK)
        status = ferry_comm_status(comm);
    return status == FERRY_OK ? ferry_gpu_check(comm->gpu) : status;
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
    if (*side == FERRY_SIDE_AUTO)
        *side = comm->gpu >= 0 ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
    if (*side != FERRY_SIDE_KERNEL && *side != FERRY_SIDE_HOST)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "%s is %d; allowed: FERRY_SIDE_AUTO, FERRY_SIDE_KERNEL, FERRY_SIDE_HOST", name,
                          (int)*side);
    if (*side == FERRY_SIDE_KERNEL && comm->gpu < 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s is FERRY_SIDE_KERNEL, but this rank has no GPU", name);
    return FERRY_OK;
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
            return ferry_fail(FERRY_ERR_ABORTED, "the communicator was aborted");
        if (ferry_expired(deadline))
            return ferry_fail(FERRY_ERR_TIMEOUT,
                              "another thread's set-up lasted until the deadline (FERRY_TIMEOUT_MS)");
    }
}

int ferry_comm_explain_wait(int status, const char *doing)
{
    if (status == FERRY_ERR_ABORTED)
        return ferry_fail(status, "the communicator was aborted");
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
    comm->proxy->draining = draining;
    ferry_proxy_unlock(comm->proxy);
    return stops ? ferry_comm_catch_up(comm, "stopping the proxy", ferry_comm_deadline(comm)) : FERRY_OK;
}

int ferry_proxy_start(ferry_comm *comm)
{
    return set_draining(comm, true);
}

int ferry_proxy_stop(ferry_comm *comm)
{
    return set_draining(comm, false);
}

int ferry_comm_abort(ferry_comm *comm)
{
    const int status = ferry_comm_check_process(comm);
    if (status != FERRY_OK)
        return status;
    pthread_mutex_lock(&comm->aborting);
    ferry_proxy_abort(comm->proxy);
    atomic_store(&comm->ifaces.aborted, true);
    ferry_teams_lose(comm, comm->rank, FERRY_ERR_ABORTED);
    ferry_oob_abort(comm->oob);
    ferry_oob_abort_by_key(comm->added_peers.secret); /* that of a child which is starting */
    pthread_mutex_unlock(&comm->aborting);
    return FERRY_OK;
}

/* The peers hear of the end once nothing moves. They shut out a network that would not stop. */
static int halt(ferry_comm *comm, uint64_t deadline, struct ferry_error *delivery)
{
    struct ferry_error error = {FERRY_OK, ""};
    ferry_observers_stop(comm);
    ferry_service_close(comm);
    /* That uses the transports, and waits for nothing but the driver, as stopping them does. */
    ferry_service_await(comm, FERRY_NONE, ferry_serve_staging);
    if (comm->proxy)
        ferry_proxy_halt(comm->proxy);
    ferry_error_keep(&error, ferry_ifaces_stop(comm));
    for (int i = 0; i < FERRY_MAX_TRANSPORTS; i++)
        for (unsigned thread = 0; thread < comm->transports[i].started; thread++)
            ferry_transport_at(i)->stop(comm->transports[i].states[thread]);
    if (comm->oob)
        ferry_error_keep(delivery, ferry_oob_close(comm->oob, deadline));
    return ferry_error_raise(&error);
}

static int leave_to_the_process(int status)
{
    return ferry_fail(status, "%s; the communicator's memory stays until the process ends",
                      ferry_last_error());
}

int ferry_comm_free(ferry_comm *comm, uint64_t deadline)
{
    struct ferry_error delivery = {FERRY_OK, ""};
    /* First everything that moves, then what it pointed to. */
    int status = halt(comm, deadline, &delivery);
    if (status != FERRY_OK)
        return leave_to_the_process(status);
    ferry_teams_free(comm);
    if (comm->proxy) {
        struct ferry_proxy_handler *handler;
        for (uint32_t cursor = 0; (handler = ferry_table_next(&comm->proxy->handlers, &cursor));)
            free(handler);
        ferry_channels_free(comm);
        ferry_regions_free(comm);
        ferry_initiators_free(comm, FERRY_NONE);
        ferry_targets_free(comm, FERRY_NONE);
        ferry_proxy_destroy(comm->proxy);
    }
    for (int rank = 0; rank < comm->peer_count && comm->peers; rank++) {
        ferry_connections_free(&comm->peers[rank]);
        ferry_select_forget(&comm->peers[rank]);
        ferry_multimap_clear(&comm->peers[rank].half_open);
        pthread_mutex_destroy(&comm->peers[rank].setup);
    }
    status = ferry_ifaces_free(comm);
    if (status != FERRY_OK)
        return leave_to_the_process(status);
    ferry_service_stop(comm);
    ferry_port_tables_free(comm);
    ferry_added_peers_free(comm);
    ferry_tallies_free(comm);
    ferry_observers_free(comm);
    ferry_buffer_release(comm->gpu_words);
    ferry_sync_pool_destroy(&comm->host_slots);
    ferry_sync_pool_destroy(&comm->signal_slots);
    ferry_sync_pool_destroy(&comm->gpu_slots);
    if (comm->oob)
        ferry_oob_destroy(comm->oob);
    for (int thread = 1; thread < FERRY_MAX_PROXY_THREADS && comm->thread_streams[thread]; thread++)
        ferry_stream_destroy(comm->gpu, comm->thread_streams[thread]);
    if (comm->stream)
        ferry_stream_destroy(comm->gpu, comm->stream);
    for (int i = 0; i < 2; i++)
        ferry_close(&comm->listeners[i]);
    pthread_mutex_destroy(&comm->aborting);
    ferry_peer_array_destroy(comm->peers, comm->size, sizeof(*comm->peers));
    ferry_peer_array_destroy(comm->peer_infos, comm->size, sizeof(*comm->peer_infos));
    free(comm);
    return ferry_error_raise(&delivery);
}

int ferry_comm_destroy(ferry_comm *comm)
{
    if (!comm)
        return FERRY_OK;
    int status = ferry_comm_check(comm);
    if (status != FERRY_OK)
        return status;
    struct ferry_error error = {FERRY_OK, ""};
    const uint64_t deadline = ferry_comm_deadline(comm);
    ferry_error_keep(&error, ferry_comm_catch_up(comm, "destroying the communicator", deadline));
    /* Every peer is told before any is waited for, so that one that is stopped holds up no other. */
    ferry_teams_announce_leave(comm);
    ferry_teams_settle_channels(comm, deadline);
    ferry_regions_unmap(comm);
    ferry_channels_announce_close(comm, deadline);
    ferry_regions_announce_release(comm);
    ferry_error_keep(&error, ferry_teams_close_channels(comm, deadline));
    ferry_error_keep(&error, ferry_channels_close(comm, deadline));
    ferry_error_keep(&error, ferry_regions_withdraw(comm, deadline));
    ferry_error_keep(&error, ferry_teams_await_leave(comm, deadline));
    /* The abort that ended this thread's wait may not have returned yet. */
    pthread_mutex_lock(&comm->aborting);
    pthread_mutex_unlock(&comm->aborting);
    ferry_error_keep(&error, ferry_comm_free(comm, deadline));
    return ferry_error_raise(&error);
}
