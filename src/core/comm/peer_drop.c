/*
 * Dropping a guest. This rank finishes its own work, tells the guest what an abort would, and asks it to
 * answer once it writes nothing more here. Then it hangs up and frees all that it had for the guest. Every
 * step may be taken again, after a timeout in a later one.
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

/* ---- What outlives a guest. All of it is under the proxy's lock. ---- */

struct ferry_orphan {
    struct ferry_cell cell;
    struct ferry_tally *tally;
    int peer; /* FERRY_NONE once it has been dropped */
    uint64_t until;
    struct ferry_orphan *next;
};

void ferry_guest_orphan(ferry_comm *comm, int peer, struct ferry_cell cell, struct ferry_tally *tally)
{
    struct ferry_orphan *orphan = malloc(sizeof(*orphan));
    if (!orphan) {
        free(tally); /* its words are lost, which is safe */
        return;
    }
    *orphan = (struct ferry_orphan){cell, tally, peer, FERRY_FOREVER, comm->guests.orphans};
    comm->guests.orphans = orphan;
}

static void free_orphans_due(ferry_comm *comm, uint64_t now)
{
    for (struct ferry_orphan **link = &comm->guests.orphans; *link;) {
        struct ferry_orphan *orphan = *link;
        if (orphan->until > now) {
            link = &orphan->next;
            continue;
        }
        *link = orphan->next;
        ferry_cells_give_back(&comm->signal_cells, orphan->cell);
        ferry_tally_release(comm, orphan->tally);
        free(orphan);
    }
}

/* What a dead guest's GPU had been given may yet land. */
static void settle_orphans(ferry_comm *comm, int peer)
{
    const bool is_quiet = comm->contacts[peer].said_farewell || comm->members[peer].info.gpu < 0;
    for (struct ferry_orphan *orphan = comm->guests.orphans; orphan; orphan = orphan->next)
        if (orphan->peer == peer) {
            orphan->peer = FERRY_NONE;
            orphan->until = is_quiet ? 0 : ferry_deadline(QUARANTINE_NS);
        }
    free_orphans_due(comm, ferry_now_ns());
}

static void give_back_index(struct ferry_guests *guests, uint32_t index)
{
    uint32_t *grown = realloc(guests->spare_indexes, (guests->spare_count + 1) * sizeof(index));
    if (grown) {
        guests->spare_indexes = grown;
        grown[guests->spare_count++] = index;
    }
}

void ferry_guests_free(ferry_comm *comm)
{
    free_orphans_due(comm, FERRY_FOREVER);
    free(comm->guests.spare_indexes);
    pthread_mutex_destroy(&comm->guests.lock);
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

/* Where the region holds its first window onto the peer from `index` on, or NULL. */
static struct ferry_window **next_window(const ferry_region *region, int peer, uint32_t *index)
{
    while (*index < region->proxy.peer_count) {
        struct ferry_window **place = &region->proxy.peers[(*index)++];
        if (*place && (*place)->peer == peer)
            return place;
    }
    return NULL;
}

/* ---- The side that is dropped ---- */

/* Returns whether one is still in use. */
static bool revoke_windows(const ferry_comm *comm, int peer)
{
    bool in_use = false;
    ferry_region *region;
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));) {
        struct ferry_window **window;
        for (uint32_t index = 0; (window = next_window(region, peer, &index));) {
            (*window)->usable = false;
            (*window)->revoked = true;
            in_use |= (*window)->users + (*window)->views > 0;
        }
    }
    return in_use;
}

/* The abort that came before it has ended the channels. */
int ferry_serve_farewell(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    (void)request;
    (void)reply;
    bool may_write = revoke_windows(comm, peer);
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
        struct ferry_window **window;
        for (uint32_t index = 0; (window = next_window(region, peer, &index));)
            if ((*window)->maps > 0)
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
    pthread_mutex_lock(&comm->guests.lock);
    const int stay = peer >= 0 && peer < comm->peer_count ? comm->contacts[peer].stay : FERRY_STAY_VACANT;
    int status = stay == FERRY_STAY_VACANT ? ferry_fail(FERRY_ERR_ARGUMENT, "there is no added peer %d", peer)
                 : stay == FERRY_STAY_LEAVING
                     ? ferry_fail(FERRY_ERR_ARGUMENT, "another thread is dropping peer %d", peer)
                     : check_unmapped(comm, peer);
    if (status == FERRY_OK)
        comm->contacts[peer].stay = FERRY_STAY_LEAVING;
    pthread_mutex_unlock(&comm->guests.lock);
    return status;
}

static bool is_idle(const void *channel)
{
    return ferry_flow_is_idle(channel);
}

static int finish_own_work(ferry_comm *comm, int peer, uint64_t deadline)
{
    /* An open that is under way ends first, and a later one finds the guest gone. */
    ferry_mesh_stop_guest(comm->mesh, peer);
    int status = ferry_comm_lock(comm, &comm->contacts[peer].setup, deadline);
    if (status != FERRY_OK)
        return status;
    pthread_mutex_unlock(&comm->contacts[peer].setup);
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
    ferry_mesh_dismiss_guest(comm->mesh, peer);
    const int status = ferry_request_end(comm, peer, FERRY_REQUEST_FAREWELL, 0, deadline, &has_gone);
    comm->contacts[peer].said_farewell |= status == FERRY_OK && !has_gone;
    if (status == FERRY_ERR_TIMEOUT && !has_gone)
        ferry_set_error("%s; it may still have memory channels or views, or puts that do not land",
                        ferry_last_error());
    return status;
}

static bool has_stopped(const void *argument)
{
    const struct leaver *leaver = argument;
    const ferry_comm *comm = leaver->comm;
    bool moves = !ferry_desks_are_quiet(comm->proxy->desks, leaver->peer);
    const ferry_channel *channel;
    for (uint32_t cursor = 0; !moves && (channel = next_channel(comm, leaver->peer, &cursor));)
        moves = !ferry_flow_is_idle(&channel->proxy);
    for (const struct ferry_connection *next = comm->contacts[leaver->peer].connections; next;
         next = next->next)
        moves |= next->proxy.busy;
    return !moves;
}

static int hang_up(ferry_comm *comm, int peer, uint64_t deadline)
{
    ferry_mesh_remove_guest(comm->mesh, peer);
    int status = ferry_clerk_await_by(comm, peer, NULL, deadline);
    if (status == FERRY_OK)
        status = ferry_acceptors_shut_out(comm, peer, deadline);
    if (status != FERRY_OK)
        return status;
    ferry_proxy_lock(comm->proxy);
    ferry_connections_sever(comm, peer);
    ferry_proxy_end_staging(comm->proxy, peer, ferry_fail(FERRY_ERR_PEER_GONE, "peer %d was dropped", peer));
    status = ferry_proxy_await(comm->proxy, has_stopped, &(struct leaver){comm, peer}, deadline);
    ferry_proxy_unlock(comm->proxy);
    return ferry_comm_explain_wait(status, doing);
}

/* Returns one of its windows, which it no longer holds, or NULL once there is none. */
static struct ferry_window *part_with(ferry_region *region, int peer)
{
    uint32_t index = 0;
    if (region->owner == peer)
        region->owners_id = 0;
    for (size_t i = region->importer_count; i-- > 0;)
        if (region->importers[i].rank == peer)
            region->importers[i] = region->importers[--region->importer_count];
    struct ferry_window **place = next_window(region, peer, &index);
    struct ferry_window *window = place ? *place : NULL;
    if (place)
        *place = NULL;
    return window;
}

static bool no_release_needs(const void *argument)
{
    const struct ferry_contact *contact = argument;
    return contact->windows == 0 && contact->revocations == 0;
}

/* Unmapping may call the driver, so the lock is let go for that. */
static int leave_regions(ferry_comm *comm, int peer, uint64_t deadline)
{
    ferry_region *region;
    ferry_proxy_lock(comm->proxy);
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));) {
        struct ferry_window *window = part_with(region, peer);
        if (!window)
            continue;
        ferry_proxy_unlock(comm->proxy);
        ferry_window_free(comm, window);
        ferry_proxy_lock(comm->proxy);
        cursor--; /* it may have more */
    }
    int status = ferry_proxy_await(comm->proxy, no_release_needs, &comm->contacts[peer], deadline);
    ferry_proxy_unlock(comm->proxy);
    if (status == FERRY_ERR_TIMEOUT)
        return ferry_fail(status, "%s: another thread was still releasing its regions at the deadline",
                          doing);
    return ferry_comm_explain_wait(status, doing);
}

/* Under the peer's `setup`. */
static void free_the_rest(ferry_comm *comm, int peer)
{
    struct ferry_contact *contact = &comm->contacts[peer];
    ferry_proxy_lock(comm->proxy);
    ferry_channels_free_guests(comm, peer);
    settle_orphans(comm, peer);
    for (const struct ferry_connection *next = contact->connections; next; next = next->next)
        give_back_index(&comm->guests, next->proxy.index);
    ferry_proxy_unlock(comm->proxy);
    ferry_stages_free(comm, peer);
    ferry_desks_free(comm, peer);
    ferry_connections_free(contact);
    ferry_route_forget(contact);
    contact->said_farewell = false;
    contact->has_aborted = contact->has_hung_up = false;
}

/* A guest that reaches this rank only through a NIC can usually be shut out without its consent. */
static int give_up_waiting(ferry_comm *comm, int peer, int status)
{
    struct ferry_outcome failure = {FERRY_OK, ""};
    ferry_outcome_keep(&failure, status);
    if (ferry_route_could_map(comm, peer) || !ferry_acceptors_can_shut_out(comm, peer))
        return ferry_outcome_raise(&failure);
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
        status = ferry_comm_lock(comm, &comm->contacts[peer].setup, deadline);
    if (status != FERRY_OK)
        return status;
    status = leave_regions(comm, peer, deadline);
    if (status == FERRY_OK)
        free_the_rest(comm, peer);
    pthread_mutex_unlock(&comm->contacts[peer].setup);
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
    comm->contacts[peer].stay = status == FERRY_OK ? FERRY_STAY_VACANT : FERRY_STAY_HALF_DROPPED;
    return status;
}
