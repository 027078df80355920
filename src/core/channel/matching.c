#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/channel/channel.h"

#include "proxy/fanout.h"
#include "proxy/gate.h"
#include "proxy/queue.h"
#include "proxy/staging/staging.h"

static_assert(sizeof(struct ferry_channel_words) <= FERRY_SYNC_SLOT_BYTES,
              "a channel's words must fit in a sync slot");

static_assert(offsetof(struct ferry_channel_words, wait_record) ==
                  offsetof(struct ferry_channel_words, wait_failure) + sizeof(uint64_t),
              "a wait record lies behind its failure word");

static void free_end(ferry_channel *channel)
{
    ferry_comm *comm = channel->comm;
    ferry_semaphore_release(comm, channel->semaphore);

    if (channel->proxy.entry.id != 0)
        ferry_proxy_remove_channel(comm->proxy, &channel->proxy);
    ferry_sync_pool_give_back(&comm->host_slots, channel->words);
    for (int i = 0; i < 2; i++)
        ferry_sync_pool_give_back(&comm->gpu_slots, channel->watches[i]);
    ferry_direct_undo(channel);
    free(channel->proxy.reason);
    free(channel);
}

/* Why an end is among a peer's half-open ones: who has yet to open it, or ferry_channel_fail_tag(). */
enum list_kind { FOR_US, FOR_PEER, FAILED_TAG };

static struct ferry_multimap_key list_key(enum list_kind list_kind, struct ferry_end_key key)
{
    return (struct ferry_multimap_key){2 * list_kind + (key.maps_for != FERRY_SIDE_AUTO), key.tag};
}

static struct ferry_end_key key_of(const ferry_channel *channel)
{
    return (struct ferry_end_key){channel->proxy.tag, channel->semaphore->maps_for};
}

static struct ferry_multimap *half_open_of(const ferry_channel *channel)
{
    return &channel->comm->channels->half_open[channel->proxy.peer];
}

static ferry_channel *end_of(struct ferry_multimap_node *node)
{
    return node ? (ferry_channel *)((char *)node - offsetof(ferry_channel, half_open)) : NULL;
}

static void append(enum list_kind list_kind, ferry_channel *channel)
{
    ferry_multimap_append(half_open_of(channel), list_key(list_kind, key_of(channel)), &channel->half_open);
}

static ferry_channel *oldest_match(const ferry_comm *comm, int peer, enum list_kind list_kind,
                                   struct ferry_end_key key)
{
    return end_of(ferry_multimap_first(&comm->channels->half_open[peer], list_key(list_kind, key)));
}

static void unlist(ferry_channel *channel)
{
    ferry_multimap_remove(half_open_of(channel), &channel->half_open);
}

static int make_end(ferry_comm *comm, int peer, struct ferry_end_key key, const ferry_channel *sibling,
                    enum list_kind list_kind, ferry_channel **channel)
{
    ferry_channel *made = aligned_alloc(alignof(ferry_channel), sizeof(*made));
    if (!made)
        return ferry_fail_memory("a channel");
    *made = (ferry_channel){.comm = comm};
    made->proxy.tag = key.tag;
    made->proxy.peer = peer;
    int status = ferry_sync_pool_take(&comm->host_slots, &made->words);
    if (status == FERRY_OK) {
        made->proxy.words = made->words.address;
        *made->proxy.words = (struct ferry_channel_words){.post_failure = 0};
        status = ferry_proxy_add_channel(comm->proxy, &made->proxy);
    }
    if (status == FERRY_OK && !sibling)
        status = ferry_semaphore_create(comm, peer, key.maps_for, &made->semaphore);
    if (status != FERRY_OK) {
        free_end(made);
        return status;
    }
    if (sibling) {
        made->shares_semaphore = true;
        made->semaphore = sibling->semaphore;
        made->semaphore->channels++;
    }
    made->proxy.semaphore = key.maps_for ? NULL : &made->semaphore->at_peer;
    append(list_kind, made);
    *channel = made;
    return FERRY_OK;
}

static int check_agreement(const ferry_channel *channel, struct ferry_end_key key, bool shares,
                           const ferry_channel *sibling)
{
    if (channel->semaphore->maps_for != key.maps_for)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "ranks %d and %d disagree on the side of the memory channel with tag %u",
                          channel->comm->rank, channel->proxy.peer, channel->proxy.tag);
    if (shares == channel->shares_semaphore &&
        (!shares || (sibling && sibling->semaphore == channel->semaphore)))
        return FERRY_OK;
    return ferry_fail(
        FERRY_ERR_ARGUMENT,
        "ranks %d and %d disagree on share_semaphore for tag %u: each must name its own end of one "
        "open channel, or neither",
        channel->comm->rank, channel->proxy.peer, channel->proxy.tag);
}

static int check_tag(const ferry_comm *comm, int peer, struct ferry_end_key key)
{
    if (!oldest_match(comm, peer, FAILED_TAG, key))
        return FERRY_OK;
    return ferry_fail(FERRY_ERR_CLOSED,
                      "an open by rank %d with tag %u got no answer in time, so that tag has failed for good "
                      "between the two; use another tag",
                      comm->rank, key.tag);
}

int ferry_channel_claim(ferry_comm *comm, int peer, struct ferry_end_key key, const ferry_channel *sibling,
                        ferry_channel **channel)
{
    int status = check_tag(comm, peer, key);
    if (status != FERRY_OK)
        return status;
    ferry_channel *found = oldest_match(comm, peer, FOR_US, key);
    status = found ? check_agreement(found, key, sibling != NULL, sibling)
                   : make_end(comm, peer, key, sibling, FOR_PEER, &found);
    if (status != FERRY_OK)
        return status;
    if (found->opened_there)
        unlist(found);
    found->opened_here = true;
    *channel = found;
    return FERRY_OK;
}

int ferry_channel_claim_signalled(ferry_comm *comm, int peer, uint32_t tag, ferry_channel **channel)
{
    const struct ferry_end_key key = {tag, FERRY_SIDE_AUTO};
    const ferry_channel *found = oldest_match(comm, peer, FOR_US, key);
    int status = ferry_fail_peer_gone(comm, peer);
    if (!found || !ferry_semaphore_has_early_signals(comm, found->semaphore))
        return status;
    status = ferry_channel_claim(comm, peer, key, NULL, channel);
    if (status != FERRY_OK)
        return status;
    (*channel)->open_state = FERRY_OPEN_VOID;
    (*channel)->semaphore->is_quarantined |= !found->proxy.peer_closed;
    ferry_queue_abandon(comm->proxy, &(*channel)->proxy, FERRY_ERR_PEER_GONE);
    return FERRY_OK;
}

void ferry_channel_unclaim(ferry_channel *channel)
{
    ferry_comm *comm = channel->comm;
    if (!channel->opened_there) {
        unlist(channel);
        free_end(channel);
        return;
    }
    if (!channel->shares_semaphore)
        ferry_semaphore_unprepare(comm, channel->semaphore);
    for (int i = 0; i < 2; i++) {
        ferry_sync_pool_give_back(&comm->gpu_slots, channel->watches[i]);
        channel->watches[i].address = NULL;
    }
    ferry_direct_undo(channel);
    channel->opened_here = false;
    ferry_multimap_prepend(half_open_of(channel), list_key(FOR_US, key_of(channel)), &channel->half_open);
}

static void fail_peers_end(const ferry_channel *channel)
{
    struct ferry_failure_notice notice = {.channel = channel->openers_id};
    snprintf(notice.reason, sizeof(notice.reason), "%s", ferry_last_error());
    ferry_notify(channel->comm, channel->proxy.peer, FERRY_NOTICE_FAILED, &notice, sizeof(notice));
}

void ferry_channel_fail_tag(ferry_channel *channel)
{
    const struct ferry_end_key key = key_of(channel);
    if (!channel->opened_there)
        unlist(channel);
    append(FAILED_TAG, channel);
    channel->has_failed_tag = channel->closed_here = true;
    check_tag(channel->comm, channel->proxy.peer, key); /* for the reason */
    if (channel->opened_there)
        fail_peers_end(channel);
    const ferry_channel *first = oldest_match(channel->comm, channel->proxy.peer, FOR_US, key);
    for (const ferry_channel *next = first; next;) {
        fail_peers_end(next);
        next = end_of(next->half_open.next);
        next = next == first ? NULL : next;
    }
}

void ferry_channel_untie(ferry_channel *channel)
{
    if (channel->untie)
        channel->untie(channel->comm, channel->proxy.entry.id);
    channel->untie = NULL;
}

void ferry_channel_retire(ferry_channel *channel)
{
    ferry_channel_untie(channel);
    channel->closed_here = true;
    if (channel->opened_there && !channel->has_failed_tag &&
        (!ferry_channel_is_memory(channel) || channel->proxy.peer_closed))
        free_end(channel);
}

void ferry_channel_mark_peer_closed(ferry_channel *channel)
{
    ferry_channel_untie(channel);
    channel->proxy.peer_closed = true;
    ferry_direct_leave(&channel->proxy);
    ferry_queue_end_waits(&channel->proxy,
                          ferry_fail(FERRY_ERR_CLOSED, "rank %d has closed its end", channel->proxy.peer));
}

/* A peer can name only its own channels. */
static ferry_channel *find(const ferry_comm *comm, int peer, uint32_t id)
{
    ferry_channel *channel = ferry_table_find(&comm->proxy->channels, id);
    return channel && channel->proxy.peer == peer ? channel : NULL;
}

static ferry_channel *find_port_channel(const ferry_comm *comm, int peer, uint32_t id)
{
    ferry_channel *channel = find(comm, peer, id);
    return channel && !ferry_channel_is_memory(channel) ? channel : NULL;
}

static int export_semaphore(ferry_channel *channel, const struct ferry_open_request *open,
                            struct ferry_open_reply *answer, int *fd)
{

    int status = ferry_semaphore_export(channel->comm, channel->semaphore, answer, fd);
    if (status == FERRY_OK)
        ferry_semaphore_learn_waiter(channel->semaphore, (enum ferry_side)open->waiter);
    ferry_direct_grant_signals(&channel->proxy);
    return status;
}

/* To this end it is a close. The reply still names it, so that the peer can wait for its signals to land. */
static void refuse(ferry_channel *channel, const struct ferry_error *error, struct ferry_open_reply *answer)
{
    ferry_channel_mark_peer_closed(channel);
    answer->refusal = error->status;
    snprintf(answer->reason, sizeof(answer->reason), "%.*s", (int)sizeof(answer->reason) - 1, error->reason);
}

int ferry_serve_open(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    const struct ferry_open_request *open = request;
    if (open->waiter > FERRY_SIDE_HOST || open->maps_for > FERRY_SIDE_HOST)
        return ferry_fail(FERRY_ERR_DENIED, "a request from rank %d is malformed", peer);
    const struct ferry_end_key key = {open->tag, (enum ferry_side)open->maps_for};
    const ferry_channel *sibling = key.maps_for ? NULL : find_port_channel(comm, peer, open->sibling);
    ferry_channel *channel = oldest_match(comm, peer, FOR_PEER, key);
    int status = channel ? FERRY_OK : check_tag(comm, peer, key);
    if (!channel && status == FERRY_OK)
        status = make_end(comm, peer, key, sibling, FOR_US, &channel);
    if (status != FERRY_OK)
        return status;
    if (channel->opened_here)
        unlist(channel);
    channel->opened_there = true;
    channel->openers_id = open->senders_channel;

    struct ferry_open_reply answer = {.channel = channel->proxy.entry.id, .closed = channel->closed_here};
    if (channel->closed_here) {
        ferry_channel_retire(channel);
    } else {
        struct ferry_error error = {FERRY_OK, ""};
        /* If we opened first, the sibling may be closed and gone by now, and the peer has checked it. */
        if (open->sibling != 0 && !sibling && channel->opened_here)
            sibling = channel;
        ferry_error_keep(&error, check_agreement(channel, key, open->sibling != 0, sibling));
        if (error.status == FERRY_OK)
            ferry_error_keep(&error, export_semaphore(channel, open, &answer, &reply->fd));
        if (error.status != FERRY_OK)
            refuse(channel, &error, &answer);
    }
    FERRY_REPLY_WITH(reply, answer);
    return FERRY_OK;
}

int ferry_serve_close(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    ferry_channel *channel = find(comm, peer, *(const uint32_t *)request);
    (void)reply;
    if (!channel)
        return FERRY_OK;
    if (!channel->heard_close)
        ferry_targets_mark_cmds(comm->proxy->targets, peer);
    channel->heard_close = true;
    ferry_channel_mark_peer_closed(channel);
    if (channel->proxy.first || channel->proxy.direct.is_due ||
        !ferry_targets_are_quiet(comm->proxy->targets, peer) ||
        (channel->proxy.fanout && !ferry_fanout_is_settled(channel->proxy.fanout)))
        return FERRY_AGAIN;
    if (ferry_channel_is_memory(channel) && channel->closed_here)
        ferry_channel_retire(channel);
    return FERRY_OK;
}

int ferry_serve_failed(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    const struct ferry_failure_notice *notice = request;
    ferry_channel *channel = find(comm, peer, notice->channel);
    (void)reply;
    if (channel)
        ferry_queue_end_waits(&channel->proxy, ferry_fail(FERRY_ERR_REMOTE, "the end on rank %d failed: %.*s",
                                                          peer, (int)sizeof(notice->reason), notice->reason));
    return FERRY_OK;
}

void ferry_channel_report_failure(struct ferry_proxy_channel *failed)
{
    const ferry_channel *channel = (ferry_channel *)failed;
    struct ferry_failure_notice notice = {.channel = channel->peers_id};
    /* These two hit many channels at once, and the peer knows. */
    if (failed->failure == FERRY_ERR_ABORTED || failed->failure == FERRY_ERR_PEER_GONE)
        return;
    snprintf(notice.reason, sizeof(notice.reason), "%s", failed->reason ? failed->reason : "");
    ferry_log(failed->failure == FERRY_ERR_CLOSED ? FERRY_LOG_INFO : FERRY_LOG_WARN,
              "the channel from rank %d to rank %d with tag %u failed: %s", channel->comm->rank, failed->peer,
              channel->proxy.tag, notice.reason);
    if (!failed->peer_closed)
        ferry_notify(channel->comm, failed->peer, FERRY_NOTICE_FAILED, &notice, sizeof(notice));
}

void ferry_channels_lose_peer(ferry_comm *comm, int peer)
{
    ferry_channel *channel;
    struct ferry_error gone = {FERRY_OK, ""};
    int lost = 0;
    ferry_error_keep(&gone, ferry_fail_peer_gone(comm, peer));

    for (uint32_t cursor = 0; (channel = ferry_channels_next(comm, peer, &cursor));) {
        /* A peer that closed its end before it left has lost us nothing. */
        if (channel->closed_here || (channel->proxy.peer_closed && !channel->proxy.first))
            continue;
        channel->semaphore->is_quarantined = true;
        lost += channel->proxy.connection && !channel->proxy.abandoned && !channel->has_announced_close &&
                !channel->is_closing;
        ferry_queue_abandon(comm->proxy, &channel->proxy, ferry_error_raise(&gone));
    }
    if (lost > 0)
        ferry_log(FERRY_LOG_WARN, "%s, which ends %d channel%s of rank %d", gone.reason, lost,
                  lost > 1 ? "s" : "", comm->rank);
}

ferry_channel *ferry_channels_next(const ferry_comm *comm, int peer, uint32_t *cursor)
{
    ferry_channel *channel;
    do
        channel = ferry_table_next(&comm->proxy->channels, cursor);
    while (channel && channel->proxy.peer != peer);
    return channel;
}

void ferry_channels_free_peer(ferry_comm *comm, int peer, uint64_t quarantine_end)
{
    ferry_channel *channel;
    for (uint32_t cursor = 0; (channel = ferry_channels_next(comm, peer, &cursor));) {
        channel->semaphore->is_quarantined = true;
        free_end(channel);
    }
    ferry_multimap_clear(&comm->channels->half_open[peer]);
    ferry_semaphores_end_quarantine(comm, peer, quarantine_end);
    ferry_direct_free_gates(comm, peer);
}

void ferry_channels_free(ferry_comm *comm)
{
    void *entry;
    for (uint32_t cursor = 0; (entry = ferry_table_next(&comm->proxy->handlers, &cursor));)
        free(entry);
    for (uint32_t cursor = 0; (entry = ferry_table_next(&comm->proxy->channels, &cursor));)
        free_end(entry);
    for (int peer = 0; peer < comm->peer_count; peer++) {
        ferry_multimap_clear(&comm->channels->half_open[peer]);
        ferry_direct_free_gates(comm, peer);
    }
    ferry_semaphores_free(comm);
    ferry_port_tables_free(comm);
}
