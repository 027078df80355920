/*
 * Dropping an added peer. This rank finishes its own work, tells the added peer what an abort would, and asks
 * it to answer once it writes nothing more here. Then it hangs up and frees all that it had for the added
 * peer. Every step may be taken again, after a timeout in a later one.
 */
#include <stdlib.h>

#include "core/channel/channel.h"
#include "core/comm/added_peers.h"
#include "core/connection/select.h"
#include "core/connection/wireup.h"
#include "core/region/region.h"
#include "core/staging/staging.h"
#include "proxy/queue.h"
#include "proxy/staging/target.h"

/* Far longer than a driver takes to tear down a process that was killed. */
#define QUARANTINE_NS (60 * FERRY_SECOND)

static const char doing[] = "dropping a peer";

struct leaver {
    ferry_comm *comm;
    int peer;
};

/* ---- What outlives an added peer. All of it is under the proxy's lock. ---- */

struct ferry_quarantined_word {
    struct ferry_sync_slot slot;
    struct ferry_tally *tally;
    int peer; /* FERRY_NONE once it has been dropped */
    uint64_t until;
    struct ferry_quarantined_word *next;
};

void ferry_added_peer_quarantine(ferry_comm *comm, int peer, struct ferry_sync_slot slot,
                                 struct ferry_tally *tally)
{
    struct ferry_quarantined_word *quarantined_word = malloc(sizeof(*quarantined_word));
    if (!quarantined_word) {
        free(tally); /* its words are lost, which is safe */
        return;
    }
    *quarantined_word = (struct ferry_quarantined_word){slot, tally, peer, FERRY_FOREVER,
                                                        comm->added_peers.quarantined_words};
    comm->added_peers.quarantined_words = quarantined_word;
}

static void free_quarantined_words_due(ferry_comm *comm, uint64_t now)
{
    for (struct ferry_quarantined_word **link = &comm->added_peers.quarantined_words; *link;) {
        struct ferry_quarantined_word *quarantined_word = *link;
        if (quarantined_word->until > now) {
            link = &quarantined_word->next;
            continue;
        }
        *link = quarantined_word->next;
        ferry_sync_pool_give_back(&comm->signal_slots, quarantined_word->slot);
        ferry_tally_release(comm, quarantined_word->tally);
        free(quarantined_word);
    }
}

/* What a dead added peer's GPU had been given may yet land. */
static void settle_quarantined_words(ferry_comm *comm, int peer)
{
    const bool is_quiet = comm->peers[peer].said_farewell || comm->peer_infos[peer].info.gpu < 0;
    for (struct ferry_quarantined_word *quarantined_word = comm->added_peers.quarantined_words;
         quarantined_word; quarantined_word = quarantined_word->next)
        if (quarantined_word->peer == peer) {
            quarantined_word->peer = FERRY_NONE;
            quarantined_word->until = is_quiet ? 0 : ferry_deadline(QUARANTINE_NS);
        }
    free_quarantined_words_due(comm, ferry_now_ns());
}

static void give_back_index(struct ferry_added_peers *added_peers, uint32_t index)
{
    uint32_t *grown = realloc(added_peers->spare_indexes, (added_peers->spare_count + 1) * sizeof(index));
    if (grown) {
        added_peers->spare_indexes = grown;
        grown[added_peers->spare_count++] = index;
    }
}

void ferry_added_peers_free(ferry_comm *comm)
{
    free_quarantined_words_due(comm, FERRY_FOREVER);
    free(comm->added_peers.spare_indexes);
    pthread_mutex_destroy(&comm->added_peers.lock);
}

/* ---- Walking what a peer has. Under the proxy's lock, which may be let go between two steps. ---- */

static ferry_channel *next_channel(const ferry_comm *comm, int peer, uint32_t *cursor)
{
    ferry_channel *channel;
    do
        channel = ferry_table_next(&comm->proxy->channels, cursor);
    while (channel && channel->proxy.peer != peer);
    return channel;
}

/* Where the region holds its first mapping onto the peer from `index` on, or NULL. */
static struct ferry_mapping **next_mapping(const ferry_region *region, int peer, uint32_t *index)
{
    while (*index < region->proxy.peer_count) {
        struct ferry_mapping **place = &region->proxy.peers[(*index)++];
        if (*place && (*place)->peer == peer)
            return place;
    }
    return NULL;
}

/* ---- The side that is dropped ---- */

/* Returns whether one is still in use. */
static bool revoke_mappings(const ferry_comm *comm, int peer)
{
    bool in_use = false;
    ferry_region *region;
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));) {
        struct ferry_mapping **mapping;
        for (uint32_t index = 0; (mapping = next_mapping(region, peer, &index));) {
            (*mapping)->usable = false;
            (*mapping)->revoked = true;
            in_use |= (*mapping)->users + (*mapping)->views > 0;
        }
    }
    return in_use;
}

/* The abort that came before it has ended the channels. */
int ferry_serve_drop(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    (void)request;
    (void)reply;
    bool may_write = revoke_mappings(comm, peer);
    const ferry_channel *channel;
    for (uint32_t cursor = 0; !may_write && (channel = next_channel(comm, peer, &cursor));)
        may_write = channel->proxy.first || (channel->tally && channel->opened_here && !channel->closed_here);
    return may_write ? FERRY_AGAIN : FERRY_OK;
}

/* ---- The side that drops ---- */

static int check_unmapped(ferry_comm *comm, int peer)
{
    int status = FERRY_OK;
    ferry_region *region;
    ferry_proxy_lock(comm->proxy);
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));) {
        struct ferry_mapping **mapping;
        for (uint32_t index = 0; (mapping = next_mapping(region, peer, &index));)
            if ((*mapping)->maps > 0)
                status =
                    ferry_fail(FERRY_ERR_ARGUMENT,
                               "memory of peer %d is still mapped: first call ferry_region_unmap()", peer);
    }
    ferry_proxy_unlock(comm->proxy);
    return status;
}

static int begin_drop(ferry_comm *comm, int peer)
{
    if (peer >= 0 && peer < comm->size)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "peer is %d, a rank of the communicator, which cannot be dropped", peer);
    pthread_mutex_lock(&comm->added_peers.lock);
    const int added_state =
        peer >= 0 && peer < comm->peer_count ? comm->peers[peer].added_state : FERRY_ADDED_PEER_VACANT;
    int status = added_state == FERRY_ADDED_PEER_VACANT
                     ? ferry_fail(FERRY_ERR_ARGUMENT, "there is no added peer %d", peer)
                 : added_state == FERRY_ADDED_PEER_LEAVING
                     ? ferry_fail(FERRY_ERR_ARGUMENT, "another thread is dropping peer %d", peer)
                     : check_unmapped(comm, peer);
    if (status == FERRY_OK)
        comm->peers[peer].added_state = FERRY_ADDED_PEER_LEAVING;
    pthread_mutex_unlock(&comm->added_peers.lock);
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
    for (uint32_t cursor = 0; status == FERRY_OK && (channel = next_channel(comm, peer, &cursor));) {
        if (!channel->opened_here || channel->closed_here)
            continue;
        ferry_channel_stop_using(channel);
        status = ferry_proxy_await(comm->proxy, is_idle, &channel->proxy, deadline);
        channel->closed_here = status == FERRY_OK;
    }
    ferry_proxy_unlock(comm->proxy);
    return ferry_comm_explain_wait(status, doing);
}

static int say_farewell(ferry_comm *comm, int peer, uint64_t deadline)
{
    bool has_gone = false;
    ferry_oob_announce_drop(comm->oob, peer);
    const int status = ferry_request_end(comm, peer, FERRY_REQUEST_DROP, 0, deadline, &has_gone);
    comm->peers[peer].said_farewell |= status == FERRY_OK && !has_gone;
    if (status == FERRY_ERR_TIMEOUT && !has_gone)
        ferry_set_error("%s; it may still have memory channels or views, or puts that do not land",
                        ferry_last_error());
    return status;
}

static bool has_stopped(const void *argument)
{
    const struct leaver *leaver = argument;
    const ferry_comm *comm = leaver->comm;
    bool moves = !ferry_targets_are_quiet(comm->proxy->targets, leaver->peer);
    const ferry_channel *channel;
    for (uint32_t cursor = 0; !moves && (channel = next_channel(comm, leaver->peer, &cursor));)
        moves = !ferry_queue_is_idle(&channel->proxy);
    for (const struct ferry_connection *next = comm->peers[leaver->peer].connections; next; next = next->next)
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
    status = ferry_proxy_await(comm->proxy, has_stopped, &(struct leaver){comm, peer}, deadline);
    ferry_proxy_unlock(comm->proxy);
    return ferry_comm_explain_wait(status, doing);
}

/* Returns one of its mappings, which it no longer holds, or NULL once there is none. */
static struct ferry_mapping *part_with(ferry_region *region, int peer)
{
    uint32_t index = 0;
    if (region->owner == peer)
        region->owners_id = 0;
    for (size_t i = region->importer_count; i-- > 0;)
        if (region->importers[i].rank == peer)
            region->importers[i] = region->importers[--region->importer_count];
    struct ferry_mapping **place = next_mapping(region, peer, &index);
    struct ferry_mapping *mapping = place ? *place : NULL;
    if (place)
        *place = NULL;
    return mapping;
}

static bool no_release_needs(const void *argument)
{
    const struct ferry_peer *peer_state = argument;
    return peer_state->mappings == 0 && peer_state->revocations == 0;
}

/* Unmapping may call the driver, so the lock is let go for that. */
static int leave_regions(ferry_comm *comm, int peer, uint64_t deadline)
{
    ferry_region *region;
    ferry_proxy_lock(comm->proxy);
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));) {
        struct ferry_mapping *mapping = part_with(region, peer);
        if (!mapping)
            continue;
        ferry_proxy_unlock(comm->proxy);
        ferry_mapping_free(comm, mapping);
        ferry_proxy_lock(comm->proxy);
        cursor--; /* it may have more */
    }
    int status = ferry_proxy_await(comm->proxy, no_release_needs, &comm->peers[peer], deadline);
    ferry_proxy_unlock(comm->proxy);
    if (status == FERRY_ERR_TIMEOUT)
        return ferry_fail(status, "%s: another thread was still releasing its regions at the deadline",
                          doing);
    return ferry_comm_explain_wait(status, doing);
}

/* Under the peer's `setup`. */
static void free_the_rest(ferry_comm *comm, int peer)
{
    struct ferry_peer *peer_state = &comm->peers[peer];
    ferry_proxy_lock(comm->proxy);
    ferry_channels_free_added_peers(comm, peer);
    settle_quarantined_words(comm, peer);
    for (const struct ferry_connection *next = peer_state->connections; next; next = next->next)
        give_back_index(&comm->added_peers, next->proxy.index);
    ferry_proxy_unlock(comm->proxy);
    ferry_initiators_free(comm, peer);
    ferry_targets_free(comm, peer);
    ferry_connections_free(peer_state);
    ferry_select_forget(peer_state);
    peer_state->said_farewell = false;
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
    for (uint32_t cursor = 0; (channel = next_channel(comm, peer, &cursor));) {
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
        status = say_farewell(comm, peer, deadline);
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
    status = leave_regions(comm, peer, deadline);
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
