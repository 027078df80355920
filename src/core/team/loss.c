/*
 * A team that loses a rank. Members see each other's exits for themselves. News of any other rank floods the
 * control sockets, along the ties and among the members, and each team passes it on once.
 */
#include <assert.h>
#include <stdlib.h>

#include "core/channel/channel.h"
#include "core/team/team.h"

/* The static functions are called under the teams' lock. */

static void tell_others(const ferry_team *team, int rank)
{
    for (size_t i = 0; i < team->tie_count; i++) {
        const struct ferry_loss_notice notice = {0, team->ties[i].peers_channel, rank};
        ferry_notify(team->comm, team->ties[i].peer, FERRY_NOTICE_LOSS, &notice, sizeof(notice));
    }
    if (team->tie_count == 0 || ferry_team_has_rank(team, rank))
        return;
    const struct ferry_loss_notice notice = {team->port.id, 0, rank};
    for (int member = 0; member < team->size; member++)
        if (member != team->member)
            ferry_notify(team->comm, team->ranks[member], FERRY_NOTICE_LOSS, &notice, sizeof(notice));
}

/* Never on another rank's word: one that is only cut off from this rank says that this rank has gone. */
static void mark_lost_member(const ferry_team *team, int rank)
{
    static_assert(FERRY_MAX_MAPPED_TEAM <= 8 * FERRY_SYNC_SLOT_BYTES,
                  "a sync slot has a bit for each member");
    uint64_t *bits = team->lost_members.address;
    for (int member = 0; member < team->size && member < FERRY_MAX_MAPPED_TEAM; member++)
        if (team->ranks[member] == rank)
            __atomic_fetch_or(&bits[member / 64], (uint64_t)1 << member % 64, __ATOMIC_RELEASE); /* [lost] */
}

/* The others are told first, so that they hear of it before the close that this rank may answer it with. */
static void lose(ferry_team *team, int rank, int status)
{
    if (team->lost_rank != FERRY_NONE)
        return;
    team->lost_rank = rank;
    if (status != FERRY_ERR_ABORTED)
        tell_others(team, rank);
    __atomic_store_n((uint64_t *)team->failure.address, (uint64_t)status, __ATOMIC_RELEASE); /* [failure] */
}

/* A channel of 0 stands for any to that peer. */
static bool is_tied(const ferry_team *team, int peer, uint32_t channel)
{
    for (size_t i = 0; i < team->tie_count; i++)
        if (team->ties[i].peer == peer && (channel == 0 || team->ties[i].channel == channel))
            return true;
    return false;
}

void ferry_teams_lose(ferry_comm *comm, int rank, int status)
{
    pthread_mutex_lock(&comm->teams->lock);
    for (ferry_team *team = comm->teams->first; team; team = team->next) {
        mark_lost_member(team, rank);
        if (ferry_team_has_rank(team, rank) || is_tied(team, rank, 0))
            lose(team, rank, status);
    }
    pthread_mutex_unlock(&comm->teams->lock);
}

int ferry_serve_loss(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    const struct ferry_loss_notice *notice = request;
    (void)reply;
    if (notice->rank < 0 || notice->rank >= comm->size)
        return ferry_fail(FERRY_ERR_DENIED, "a notice from rank %d is malformed", peer);
    pthread_mutex_lock(&comm->teams->lock);
    for (ferry_team *team = comm->teams->first; team; team = team->next)
        if (notice->channel != 0
                ? is_tied(team, peer, notice->channel)
                : team->is_in_use && team->port.id == notice->team && ferry_team_has_rank(team, peer))
            lose(team, notice->rank, FERRY_ERR_PEER_GONE);
    pthread_mutex_unlock(&comm->teams->lock);
    return FERRY_OK;
}

/* An end of the channel has been closed. */
static void untie(ferry_comm *comm, uint32_t channel)
{
    pthread_mutex_lock(&comm->teams->lock);
    for (ferry_team *team = comm->teams->first; team; team = team->next)
        for (size_t i = team->tie_count; i-- > 0;)
            if (team->ties[i].channel == channel)
                team->ties[i] = team->ties[--team->tie_count];
    pthread_mutex_unlock(&comm->teams->lock);
}

static int add_tie(ferry_team *team, ferry_channel *channel)
{
    struct ferry_team_tie *grown = realloc(team->ties, (team->tie_count + 1) * sizeof(*grown));
    if (!grown)
        return ferry_fail_memory("a team's tie");
    team->ties = grown;
    grown[team->tie_count++] =
        (struct ferry_team_tie){channel->proxy.peer, channel->proxy.entry.id, channel->peers_id};
    channel->untie = untie;
    if (team->lost_rank != FERRY_NONE)
        tell_others(team, team->lost_rank);
    else if (channel->proxy.failure == FERRY_ERR_PEER_GONE)
        lose(team, channel->proxy.peer, FERRY_ERR_PEER_GONE);
    return FERRY_OK;
}

int ferry_team_tie(ferry_team *team, ferry_channel *channel)
{
    if (!team || !channel)
        return ferry_fail_null(team ? "channel" : "team");
    ferry_comm *comm = team->comm;
    int status = ferry_comm_check_alive(comm);
    if (status != FERRY_OK)
        return status;
    if (channel->comm != comm || channel->proxy.peer >= comm->size || channel->of_team)
        return ferry_fail(FERRY_ERR_ARGUMENT, "a tie takes a channel to one rank of the team's communicator");
    ferry_proxy_lock(comm->proxy);
    pthread_mutex_lock(&comm->teams->lock);
    status = channel->proxy.peer_closed ? FERRY_OK : add_tie(team, channel);
    pthread_mutex_unlock(&comm->teams->lock);
    ferry_proxy_unlock(comm->proxy);
    return status;
}

int ferry_team_status(const ferry_team *team)
{
    if (!team)
        return ferry_fail_null("team");
    const int status = (int)__atomic_load_n(team->port.failure, __ATOMIC_ACQUIRE); /* [failure] */
    if (status == FERRY_OK)
        return FERRY_OK;
    if (ferry_comm_is_inherited(team->comm))
        return ferry_comm_check_process(team->comm);
    if (status == FERRY_ERR_ABORTED)
        return ferry_fail_aborted();
    return ferry_fail(status, "rank %d, %s, has exited or aborted", team->lost_rank,
                      ferry_team_has_rank(team, team->lost_rank) ? "a member of the team"
                                                                 : "on which the team depends");
}
