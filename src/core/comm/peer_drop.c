/*
 * Dropping an added peer. This rank finishes its own work, tells the peer what an abort would, and asks it to
 * answer once it writes nothing more here. Then it hangs up and frees all that it had for the peer. Every
 * step may be taken again, after a timeout in a later one.
 */

#include "core/channel/channel.h"
#include "core/comm/lifecycle.h"
#include "core/connection/wireup.h"
#include "core/region/region.h"
#include "core/staging/staging.h"
#include "proxy/queue.h"

/* Far longer than a driver takes to tear down a process that was killed. */
#define QUARANTINE_NS (60 * FERRY_SECOND)

static const char doing[] = "dropping a peer";

struct dropped_peer {
    ferry_comm *comm;
    int peer;
};

/* ---- The side that is dropped ---- */

/* The abort that came before it has ended the channels. */
int ferry_serve_drop(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    (void)request;
    (void)reply;
    bool may_write = ferry_regions_revoke_peer(comm, peer);
    const ferry_channel *channel;
    for (uint32_t cursor = 0; !may_write && (channel = ferry_channels_next(comm, peer, &cursor));)
        may_write = channel->proxy.first || channel->proxy.direct.is_due ||
                    (ferry_channel_is_memory(channel) && channel->opened_here && !channel->closed_here);
    return may_write ? FERRY_AGAIN : FERRY_OK;
}

/* ---- The side that drops ---- */

static int begin_drop(ferry_comm *comm, int peer)
{
    if (peer >= 0 && peer < comm->size)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "peer is %d, a rank of the communicator, which cannot be dropped", peer);
    pthread_mutex_lock(&comm->adding);
    const int added_state =
        peer >= 0 && peer < comm->peer_count ? comm->peers[peer].added_state : FERRY_ADDED_PEER_VACANT;
    int status = added_state == FERRY_ADDED_PEER_VACANT
                     ? ferry_fail(FERRY_ERR_ARGUMENT, "there is no added peer %d", peer)
                 : added_state == FERRY_ADDED_PEER_LEAVING
                     ? ferry_fail(FERRY_ERR_ARGUMENT, "another thread is dropping peer %d", peer)
                     : ferry_regions_check_unmapped(comm, peer);
    if (status == FERRY_OK)
        comm->peers[peer].added_state = FERRY_ADDED_PEER_LEAVING;
    pthread_mutex_unlock(&comm->adding);
    return status;
}

static bool is_idle(const void *channel)
{
    return ferry_queue_is_idle(channel);
}

static int finish_own_work(ferry_comm *comm, int peer, uint64_t deadline)
{
    /* An open that is under way ends first, and a later one finds the added peer gone. */
    ferry_oob_begin_drop(comm->oob, peer);
    int status = ferry_comm_lock(comm, &comm->peers[peer].setup, deadline);
    if (status != FERRY_OK)
        return status;
    pthread_mutex_unlock(&comm->peers[peer].setup);
    ferry_proxy_lock(comm->proxy);
    status = ferry_proxy_catch_up(comm->proxy, deadline);
    ferry_channel *channel;
    for (uint32_t cursor = 0; status == FERRY_OK && (channel = ferry_channels_next(comm, peer, &cursor));) {
        if (!channel->opened_here || channel->closed_here)
            continue;
        ferry_channel_stop_using(channel);
        status = ferry_proxy_await(comm->proxy, is_idle, &channel->proxy, deadline);
        channel->closed_here = status == FERRY_OK;
    }
    ferry_proxy_unlock(comm->proxy);
    return ferry_comm_explain_wait(status, doing);
}

static int request_drop(ferry_comm *comm, int peer, uint64_t deadline)
{
    bool has_gone = false;
    ferry_oob_announce_drop(comm->oob, peer);
    const int status = ferry_request_end(comm, peer, FERRY_REQUEST_DROP, 0, deadline, &has_gone);
    comm->peers[peer].has_confirmed_drop |= status == FERRY_OK && !has_gone;
    if (status == FERRY_ERR_TIMEOUT && !has_gone)
        ferry_set_error("%s; it may still have memory channels or views, or puts that do not land",
                        ferry_last_error());
    return status;
}

static bool has_stopped(const void *argument)
{
    const struct dropped_peer *dropped = argument;
    const ferry_comm *comm = dropped->comm;
    bool moves = !ferry_targets_are_quiet(comm->proxy->targets, dropped->peer);
    const ferry_channel *channel;
    for (uint32_t cursor = 0; !moves && (channel = ferry_channels_next(comm, dropped->peer, &cursor));)
        moves = !ferry_queue_is_idle(&channel->proxy);
    for (const struct ferry_connection *next = comm->connections->peers[dropped->peer].first; next;
         next = next->next)
        moves |= next->proxy.busy;
    return !moves;
}

static int hang_up(ferry_comm *comm, int peer, uint64_t deadline)
{
    ferry_oob_finish_drop(comm->oob, peer);
    int status = ferry_service_await_by(comm, peer, NULL, deadline);
    if (status == FERRY_OK)
        status = ferry_passive_eps_shut_out(comm, peer, deadline);
    if (status != FERRY_OK)
        return status;
    ferry_proxy_lock(comm->proxy);
    ferry_connections_abort_link(comm, peer);
    ferry_proxy_end_staging(comm->proxy, peer, ferry_fail(FERRY_ERR_PEER_GONE, "peer %d was dropped", peer));
    status = ferry_proxy_await(comm->proxy, has_stopped, &(struct dropped_peer){comm, peer}, deadline);
    ferry_proxy_unlock(comm->proxy);
    return ferry_comm_explain_wait(status, doing);
}

/* Under the peer's `setup`. */
static void free_the_rest(ferry_comm *comm, int peer)
{
    struct ferry_peer *peer_state = &comm->peers[peer];
    /* What a dead peer's GPU had been given may yet write its semaphores. */
    const bool is_quiet = peer_state->has_confirmed_drop || comm->peer_infos[peer].info.gpu < 0;
    ferry_proxy_lock(comm->proxy);
    ferry_channels_free_peer(comm, peer, is_quiet ? 0 : ferry_deadline(QUARANTINE_NS));
    ferry_proxy_unlock(comm->proxy);
    ferry_staging_free(comm, peer);
    ferry_connections_free_peer(comm, peer);
    peer_state->has_confirmed_drop = false;
    peer_state->has_aborted = peer_state->has_hung_up = false;
}

/* An added peer that reaches this rank only through a NIC can usually be shut out without its consent. */
static int give_up_waiting(ferry_comm *comm, int peer, int status)
{
    struct ferry_error failure = {FERRY_OK, ""};
    ferry_error_keep(&failure, status);
    if (ferry_peer_could_map(comm, peer) || !ferry_passive_eps_can_shut_out(comm, peer))
        return ferry_error_raise(&failure);
    ferry_log(FERRY_LOG_WARN, "peer %d does not answer, and is shut out: %s", peer, failure.reason);
    ferry_proxy_lock(comm->proxy);
    ferry_channels_lose_peer(comm, peer);
    ferry_channel *channel;
    for (uint32_t cursor = 0; (channel = ferry_channels_next(comm, peer, &cursor));) {
        ferry_channel_stop_using(channel);
        channel->closed_here |= channel->opened_here;
    }
    ferry_proxy_unlock(comm->proxy);
    return FERRY_OK;
}

static int drop(ferry_comm *comm, int peer, uint64_t deadline)
{
    int status = finish_own_work(comm, peer, deadline);
    if (status == FERRY_OK)
        status = request_drop(comm, peer, deadline);
    if (status == FERRY_ERR_TIMEOUT || status == FERRY_ERR_PEER_GONE) {
        status = give_up_waiting(comm, peer, status);
        deadline = ferry_comm_deadline(comm);
    }
    if (status == FERRY_OK)
        status = hang_up(comm, peer, deadline);
    if (status == FERRY_OK)
        status = ferry_comm_lock(comm, &comm->peers[peer].setup, deadline);
    if (status != FERRY_OK)
        return status;
    status = ferry_regions_free_peer(comm, peer, deadline);
    if (status == FERRY_OK)
        free_the_rest(comm, peer);
    pthread_mutex_unlock(&comm->peers[peer].setup);
    return status;
}

int ferry_peer_drop(ferry_comm *comm, int peer)
{
    int status = ferry_comm_check(comm);
    if (status == FERRY_OK)
        status = begin_drop(comm, peer);
    if (status != FERRY_OK)
        return status;
    status = drop(comm, peer, ferry_comm_deadline(comm));
    comm->peers[peer].added_state =
        status == FERRY_OK ? FERRY_ADDED_PEER_VACANT : FERRY_ADDED_PEER_HALF_DROPPED;
    return status;
}
