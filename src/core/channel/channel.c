#include "core/channel/channel.h"

#include "base/sized.h"
#include "core/connection/wireup.h"
#include "core/region/region.h"
#include "proxy/gate.h"
#include "proxy/queue.h"
#include "proxy/staging/staging.h"

struct ferry_channels *ferry_channels_create(ferry_comm *comm)
{
    static const struct ferry_request_handler handlers[] = {
        {FERRY_REQUEST_OPEN, sizeof(struct ferry_open_request), ferry_serve_open, .sets_up = true},
        {FERRY_REQUEST_WORDS, 0, ferry_serve_words, .sets_up = true},
        {FERRY_REQUEST_CLOSE, sizeof(uint32_t), .serve = ferry_serve_close},
        {FERRY_NOTICE_FAILED, sizeof(struct ferry_failure_notice), .serve = ferry_serve_failed},
        {0}};
    return ferry_comm_add_part(comm, handlers, sizeof(struct ferry_channels), sizeof(struct ferry_multimap));
}

/* ---- Closing ---- */

static bool is_idle(const void *argument)
{
    const ferry_channel *channel = argument;
    return ferry_queue_is_idle(&channel->proxy) &&
           ferry_targets_are_quiet(channel->comm->proxy->targets, channel->proxy.peer);
}

void ferry_channel_stop_using(ferry_channel *channel)
{
    ferry_direct_leave(&channel->proxy);
    channel->proxy.ring = NULL;
    if (channel->view)
        channel->view->views--;
    channel->view = NULL;
}

/* 0 if the peer need not hear of the close. */
static uint32_t id_to_close(const ferry_channel *channel)
{
    return !channel->proxy.peer_closed || ferry_channel_is_memory(channel) ? channel->peers_id : 0;
}

bool ferry_channel_announce_close(ferry_channel *channel)
{
    ferry_channel_stop_using(channel);
    if (channel->has_announced_close || !is_idle(channel))
        return channel->has_announced_close;
    const uint32_t peers_id = id_to_close(channel);
    channel->has_announced_close = true;
    ferry_channel_untie(channel); /* the peer may leave as soon as it has heard */
    if (peers_id != 0)
        ferry_notify(channel->comm, channel->proxy.peer, FERRY_REQUEST_CLOSE, &peers_id, sizeof(peers_id));
    return true;
}

int ferry_channel_close_end(ferry_channel *channel, uint64_t deadline)
{
    ferry_comm *comm = channel->comm;
    struct ferry_proxy *proxy = comm->proxy;
    bool has_gone = false;
    ferry_proxy_lock(proxy);
    ferry_channel_stop_using(channel);
    int status =
        ferry_comm_explain_wait(ferry_proxy_await(proxy, is_idle, channel, deadline), "closing a channel");
    const uint32_t peers_id = id_to_close(channel);
    channel->is_closing = status == FERRY_OK;
    ferry_proxy_unlock(proxy);
    if (status == FERRY_OK && peers_id != 0)
        status =
            ferry_request_end(comm, channel->proxy.peer, FERRY_REQUEST_CLOSE, peers_id, deadline, &has_gone);
    if (status == FERRY_OK)
        status = ferry_wireup_settle(comm, deadline);
    if (status != FERRY_OK)
        return status;
    ferry_proxy_lock(proxy);
    /* The control thread may not have got as far as marking it. */
    if (has_gone && !channel->proxy.peer_closed)
        channel->semaphore->is_quarantined = true;
    /* A peer that has died or aborted may have left staging commands, or put it on the proxy's list again. */
    if (peers_id != 0)
        ferry_targets_mark_cmds(proxy->targets, channel->proxy.peer);
    status =
        ferry_comm_explain_wait(ferry_proxy_await(proxy, is_idle, channel, deadline), "closing a channel");
    if (status == FERRY_OK)
        ferry_channel_retire(channel);
    ferry_proxy_unlock(proxy);
    return status;
}

int ferry_channel_close(ferry_channel *channel)
{
    FERRY_RANGE(channel ? channel->comm : NULL, "ferry_channel_close");
    if (!channel)
        return FERRY_OK;
    if (channel->is_member_channel)
        return ferry_fail(FERRY_ERR_ARGUMENT, "a member's channel is closed with its team's channel");
    const uint64_t deadline = ferry_comm_deadline(channel->comm);
    int status = ferry_comm_check(channel->comm);
    if (status == FERRY_OK)
        status = ferry_comm_catch_up(channel->comm, "closing a channel", deadline);
    if (status != FERRY_OK)
        return status;
    return channel->of_team ? channel->close(channel->of_team, deadline)
                            : ferry_channel_close_end(channel, deadline);
}

/* A part of a team's channel that has not settled may get more work. */
static bool announce_all(const void *argument)
{
    const ferry_comm *comm = argument;
    bool has_all = true;
    ferry_channel *channel;
    for (uint32_t cursor = 0; (channel = ferry_table_next(&comm->proxy->channels, &cursor));)
        if (channel->opened_here && !channel->closed_here && !channel->proxy.fanout)
            has_all &= ferry_channel_announce_close(channel);
    return has_all;
}

void ferry_channels_announce_close(ferry_comm *comm, uint64_t deadline)
{
    ferry_proxy_lock(comm->proxy);
    ferry_proxy_await(comm->proxy, announce_all, comm, deadline);
    ferry_proxy_unlock(comm->proxy);
}

int ferry_channels_close(ferry_comm *comm, uint64_t deadline)
{
    struct ferry_error error = {FERRY_OK, ""};
    for (uint32_t cursor = 0;;) {
        ferry_channel *channel;
        ferry_proxy_lock(comm->proxy);
        do
            channel = ferry_table_next(&comm->proxy->channels, &cursor);
        while (channel && (!channel->opened_here || channel->closed_here));
        ferry_proxy_unlock(comm->proxy);
        if (!channel)
            return ferry_error_raise(&error);
        ferry_error_keep(&error, ferry_channel_close_end(channel, deadline));
    }
}

/* ---- Opening ---- */

static int tell_peer(ferry_channel *channel, const struct ferry_open_request *open, uint64_t deadline,
                     struct ferry_open_reply *reply, int *fd)
{
    const struct ferry_request request = {FERRY_REQUEST_OPEN, open,          sizeof(*open), reply,
                                          sizeof(*reply),     .reply_fd = fd};
    *reply = (struct ferry_open_reply){.closed = false};
    channel->open_state = FERRY_OPEN_VOID;
    int status = ferry_oob_reach(channel->comm->oob, channel->proxy.peer, deadline);
    if (status == FERRY_OK) {
        status = ferry_oob_request(channel->comm->oob, channel->proxy.peer, &request, deadline);
        if (status == FERRY_OK || status == FERRY_ERR_TIMEOUT)
            channel->open_state = status == FERRY_OK ? FERRY_OPEN_ANSWERED : FERRY_OPEN_UNDECIDED;
    }

    ferry_proxy_lock(channel->comm->proxy);
    channel->peers_id = reply->channel;
    if (reply->closed)
        ferry_channel_mark_peer_closed(channel);
    reply->closed = channel->proxy.peer_closed;
    ferry_proxy_unlock(channel->comm->proxy);

    if (reply->refusal != FERRY_OK)
        return ferry_fail(reply->refusal < FERRY_AGAIN ? reply->refusal : FERRY_ERR_REMOTE, "%.*s",
                          (int)sizeof(reply->reason), reply->reason);
    /* The peer has come and gone, and its signals are still here to be consumed. */
    return reply->closed && status == FERRY_ERR_PEER_GONE ? FERRY_OK : status;
}

static bool is_peer_closed(ferry_channel *channel)
{
    ferry_proxy_lock(channel->comm->proxy);
    const bool peer_closed = channel->proxy.peer_closed;
    ferry_proxy_unlock(channel->comm->proxy);
    return peer_closed;
}

int ferry_channel_connect(ferry_channel *channel, struct ferry_connection *connection,
                          const ferry_channel *sibling, enum ferry_side waiter, uint64_t deadline)
{
    const struct ferry_open_request open = {channel->proxy.tag, sibling ? sibling->peers_id : 0, waiter,
                                            channel->semaphore->maps_for, channel->proxy.entry.id};
    struct ferry_open_reply reply;
    int fd = -1;
    int status = tell_peer(channel, &open, deadline, &reply, &fd);
    if (status == FERRY_OK && !reply.closed)
        status = ferry_semaphore_connect(channel->comm, channel->semaphore, connection, &reply, fd, deadline);
    ferry_close(&fd);
    /* The peer may have closed and left by now. Its signals are still here to be consumed. */
    return status == FERRY_ERR_PEER_GONE && is_peer_closed(channel) ? FERRY_OK : status;
}

int ferry_channel_go_live(ferry_channel *channel, struct ferry_connection *connection,
                          const struct ferry_ring *ring)
{
    ferry_proxy_lock(channel->comm->proxy);
    /* The proxy fails channels only once, so it must not have done that before this one joins. */
    int status = ring ? ferry_proxy_ring_status(ring) : ferry_comm_check_alive(channel->comm);
    channel->proxy.connection = connection ? &connection->proxy : NULL;
    channel->proxy.ring = ring;
    if (status == FERRY_OK)
        ferry_direct_join(&channel->proxy);
    ferry_proxy_unlock(channel->comm->proxy);
    return status;
}

static bool has_no_work(const void *channel)
{
    return ferry_queue_is_idle(channel);
}

/* Under `setup`, so that no other open or drop sees the end half undone. */
static void undo_open(ferry_channel *channel, uint64_t deadline)
{
    struct ferry_proxy *proxy = channel->comm->proxy;
    if (channel->open_state == FERRY_OPEN_ANSWERED) {
        ferry_channel_close_end(channel, deadline);
        return;
    }
    ferry_proxy_lock(proxy);
    ferry_channel_stop_using(channel);
    if (channel->open_state == FERRY_OPEN_UNDECIDED)
        ferry_channel_fail_tag(channel);
    else if (ferry_proxy_await(proxy, has_no_work, &channel->proxy, deadline) == FERRY_OK)
        ferry_channel_unclaim(channel);
    ferry_proxy_unlock(proxy);
}

int ferry_channel_open_by(ferry_open_fn *open, ferry_comm *comm, int peer, void *context,
                          ferry_channel **channel)
{
    FERRY_RANGE(comm, "ferry_channel_open");
    if (!channel)
        return ferry_fail_null("channel");
    *channel = NULL;
    int status = ferry_comm_check_alive(comm);
    if (status == FERRY_OK)
        status = ferry_comm_check_peer(comm, peer);
    if (status != FERRY_OK)
        return status;
    const uint64_t deadline = ferry_comm_deadline(comm);
    struct ferry_error error = {FERRY_OK, ""};
    ferry_channel *made = NULL;
    status = ferry_comm_lock(comm, &comm->peers[peer].setup, deadline);
    if (status != FERRY_OK)
        return status;
    /* A request with no time left would take a place in the order of opens, and fail. */
    if (ferry_expired(deadline))
        status = ferry_fail(FERRY_ERR_TIMEOUT,
                            "another thread's set-up with rank %d lasted until the deadline", peer);
    ferry_error_keep(&error, status == FERRY_OK ? open(comm, peer, context, deadline, &made) : status);
    if (error.status == FERRY_OK)
        *channel = made;
    else if (made)
        undo_open(made, deadline);
    pthread_mutex_unlock(&comm->peers[peer].setup);
    return ferry_error_raise(&error);
}

/* ---- Queries ---- */

const char *ferry_channel_transport(const ferry_channel *channel)
{
    if (channel && channel->of_team)
        return channel->transport_name;
    if (channel && !channel->proxy.connection)
        return "none";
    return channel ? channel->proxy.connection->transport->name : NULL;
}

int ferry_channel_check_thread(const ferry_channel *channel)
{
    const struct ferry_proxy_thread *thread = ferry_proxy_this_thread(channel->comm->proxy);
    if (!thread)
        return ferry_comm_check_process(channel->comm);
    if (channel->proxy.connection && thread == channel->proxy.connection->thread)
        return FERRY_OK;
    return ferry_fail(FERRY_ERR_ARGUMENT,
                      "a handler may use only the channels of its own proxy thread (FERRY_PROXY_THREADS)");
}

int ferry_channel_status(ferry_channel *channel)
{
    int status = channel ? ferry_channel_check_thread(channel) : ferry_fail_null("channel");
    if (status != FERRY_OK)
        return status;
    const struct ferry_proxy_channel *state = &channel->proxy;
    ferry_proxy_lock(channel->comm->proxy);
    status = state->ending;
    if (status != FERRY_OK)
        ferry_set_error("%s", state->reason ? state->reason : ferry_status_name(status));
    else
        status = state->ring ? ferry_proxy_ring_status(state->ring) : ferry_comm_status(channel->comm);
    ferry_proxy_unlock(channel->comm->proxy);
    return status;
}

int ferry_region_query_sized(ferry_region *region, const ferry_channel *channel, ferry_region_info *own,
                             ferry_region_info *peers, size_t size)
{
    if (!region || !channel)
        return ferry_fail_null(region ? "channel" : "region");
    ferry_comm *comm = region->comm;
    if (channel->comm != comm)
        return ferry_fail(FERRY_ERR_ARGUMENT, "the region and the channel are of different communicators");
    const int status = ferry_comm_check_process(comm);
    if (status != FERRY_OK)
        return status;
    const struct ferry_proxy_connection *connection = channel->proxy.connection;
    if (!connection)
        return ferry_fail(FERRY_ERR_PEER_GONE, "rank %d had gone before the channel was opened",
                          channel->proxy.peer);
    ferry_region_info here, there;
    ferry_region_describe(region, connection, &here, &there);
    if (own)
        ferry_copy_sized(own, size, &here, sizeof(here));
    if (peers)
        ferry_copy_sized(peers, size, &there, sizeof(there));
    return FERRY_OK;
}
