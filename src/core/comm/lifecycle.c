#include "core/comm/lifecycle.h"

#include <stdlib.h>

#include "core/bootstrap/allgather.h"
#include "core/channel/channel.h"
#include "core/observe/observers.h"
#include "core/staging/staging.h"
#include "core/team/team.h"

static void deallocate(ferry_comm *comm)
{
    void *parts[] = {comm->connections, comm->staging,   comm->regions,  comm->channels,
                     comm->teams,       comm->observers, comm->lifecycle};
    for (size_t i = 0; i < FERRY_COUNT(parts); i++)
        free(parts[i]);
    ferry_peer_array_destroy(comm->peers, comm->size, sizeof(*comm->peers));
    ferry_peer_array_destroy(comm->peer_infos, comm->size, sizeof(*comm->peer_infos));
    free(comm);
}

ferry_comm *ferry_comm_allocate(int rank, int size)
{
    static const struct ferry_request_handler handlers[] = {
        {FERRY_REQUEST_COMMIT, sizeof(uint32_t), ferry_serve_commit, .is_unlocked = true},
        {FERRY_REQUEST_RECEIVED, 0, ferry_serve_received, .is_unlocked = true},
        {FERRY_REQUEST_DROP, 0, .serve = ferry_serve_drop},
        {0}};
    ferry_comm *comm = malloc(sizeof(*comm));
    if (!comm)
        return NULL;
    *comm = (ferry_comm){.rank = rank,
                         .size = size,
                         .gpu = FERRY_NONE,
                         .process = ferry_process_token(),
                         .peer_count = size,
                         .adding = PTHREAD_MUTEX_INITIALIZER,
                         .service.lock = PTHREAD_MUTEX_INITIALIZER,
                         .ranges.lock = PTHREAD_MUTEX_INITIALIZER};
    if (!(comm->peer_infos = ferry_peer_array_create(size, sizeof(*comm->peer_infos))) ||
        !(comm->peers = ferry_peer_array_create(size, sizeof(*comm->peers))) ||
        !(comm->connections = ferry_connections_create(comm)) ||
        !(comm->staging = ferry_staging_create(comm)) || !(comm->regions = ferry_regions_create(comm)) ||
        !(comm->channels = ferry_channels_create(comm)) || !(comm->teams = ferry_teams_create(comm)) ||
        !(comm->observers = ferry_observers_create(comm)) ||
        !(comm->lifecycle = ferry_comm_add_part(comm, handlers, sizeof(*comm->lifecycle), 0))) {
        deallocate(comm);
        return NULL;
    }
    *comm->lifecycle = (struct ferry_lifecycle){.aborting = PTHREAD_MUTEX_INITIALIZER};
    for (int peer = 0; peer < size; peer++)
        pthread_mutex_init(&comm->peers[peer].setup, NULL);
    return comm;
}

void ferry_comm_lose_peer(void *context, int peer, bool has_hung_up)
{
    ferry_comm *comm = context;
    *(has_hung_up ? &comm->peers[peer].has_hung_up : &comm->peers[peer].has_aborted) = true;
    ferry_teams_lose(comm, peer, FERRY_ERR_PEER_GONE);
    ferry_oob_fail_early(comm->oob, peer);
    ferry_proxy_lock(comm->proxy);
    ferry_proxy_handle_abort(comm->proxy);
    ferry_channels_lose_peer(comm, peer);
    /* One that has only aborted still lets ops land. */
    if (has_hung_up)
        ferry_connections_abort_link(comm, peer);
    ferry_proxy_end_staging(comm->proxy, peer, ferry_fail_peer_gone(comm, peer));
    ferry_proxy_unlock(comm->proxy);
}

int ferry_comm_abort(ferry_comm *comm)
{
    const int status = ferry_comm_check_process(comm);
    if (status != FERRY_OK)
        return status;
    pthread_mutex_lock(&comm->lifecycle->aborting);
    ferry_proxy_abort(comm->proxy);
    atomic_store(&comm->aborted, true);
    ferry_teams_lose(comm, comm->rank, FERRY_ERR_ABORTED);
    ferry_oob_abort(comm->oob);
    ferry_oob_abort_by_key(comm->secret); /* that of a child which is starting */
    pthread_mutex_unlock(&comm->lifecycle->aborting);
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
    ferry_error_keep(&error, ferry_transports_stop(comm));
    if (comm->oob)
        ferry_error_keep(delivery, ferry_oob_close(comm->oob, deadline));
    return ferry_error_raise(&error);
}

static int fail_and_leak(int status)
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
        return fail_and_leak(status);
    ferry_teams_free(comm);
    if (comm->proxy) {
        ferry_channels_free(comm);
        ferry_regions_free(comm);
        ferry_staging_free(comm, FERRY_NONE);
        ferry_proxy_destroy(comm->proxy);
        comm->proxy = NULL;
    }
    status = ferry_transports_free(comm);
    if (status != FERRY_OK)
        return fail_and_leak(status);
    ferry_service_stop(comm);

    ferry_observers_free(comm);
    ferry_buffer_release(comm->gpu_words);
    ferry_buffers_disown(comm);
    ferry_sync_pool_destroy(&comm->host_slots);
    ferry_sync_pool_destroy(&comm->signal_slots);
    ferry_sync_pool_destroy(&comm->gpu_slots);
    ferry_direct_pools_destroy(comm);
    if (comm->oob)
        ferry_oob_destroy(comm->oob);
    if (comm->stream)
        ferry_stream_destroy(comm->gpu, comm->stream);
    ferry_listeners_close(&comm->lifecycle->listeners);
    deallocate(comm);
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
    pthread_mutex_lock(&comm->lifecycle->aborting);
    pthread_mutex_unlock(&comm->lifecycle->aborting);
    ferry_error_keep(&error, ferry_comm_free(comm, deadline));
    return ferry_error_raise(&error);
}
