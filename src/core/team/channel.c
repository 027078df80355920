/* A team's channel: ordinary port channels, which proxy/fanout.c drives as one. */
#include <stdlib.h>

#include "base/sized.h"
#include "core/channel/channel.h"
#include "core/team/team.h"
#include "proxy/fanout.h"

struct ferry_team_channel {
    struct ferry_fanout fanout;
    ferry_team *team;
    struct ferry_team_channel *next; /* under the teams' lock */
    unsigned member_channels_closed;
    struct ferry_proxy_channel *member_channels[];
};

/* The proxy's channel is the first member of the user's. */
static ferry_channel *channel_of(struct ferry_proxy_channel *channel)
{
    return (ferry_channel *)channel;
}

/* ---- Closing ---- */

static void unlist(const struct ferry_team_channel *team_channel)
{
    pthread_mutex_lock(&team_channel->team->comm->teams->lock);
    struct ferry_team_channel **link = &team_channel->team->channels;
    while (*link != team_channel)
        link = &(*link)->next;
    *link = team_channel->next;
    pthread_mutex_unlock(&team_channel->team->comm->teams->lock);
}

static bool is_settled(const void *fanout)
{
    return ferry_fanout_is_settled(fanout);
}

/* Under the proxy's lock. */
static int settle(struct ferry_team_channel *team_channel, uint64_t deadline)
{
    struct ferry_proxy *proxy = team_channel->team->comm->proxy;
    struct ferry_fanout *fanout = &team_channel->fanout;
    fanout->ring = NULL;
    const int status =
        ferry_comm_explain_wait(ferry_proxy_await(proxy, is_settled, fanout, deadline), "closing a channel");
    if (status == FERRY_OK)
        ferry_fanout_remove(fanout);
    return status;
}

static bool announce_to_members(const void *argument)
{
    const struct ferry_team_channel *team_channel = argument;
    bool has_all = true;
    for (unsigned member = team_channel->member_channels_closed; member < team_channel->fanout.size; member++)
        has_all &= ferry_channel_announce_close(channel_of(team_channel->member_channels[member]));
    return has_all;
}

static int close_team_channel(struct ferry_team_channel *team_channel, uint64_t deadline)
{
    struct ferry_proxy *proxy = team_channel->team->comm->proxy;
    struct ferry_fanout *fanout = &team_channel->fanout;
    ferry_proxy_lock(proxy);
    int status = settle(team_channel, deadline);
    if (status == FERRY_OK)
        status = ferry_comm_explain_wait(
            ferry_proxy_await(proxy, announce_to_members, team_channel, deadline), "closing a channel");
    ferry_proxy_unlock(proxy);
    while (status == FERRY_OK && team_channel->member_channels_closed < fanout->size) {
        status = ferry_channel_close_end(
            channel_of(team_channel->member_channels[team_channel->member_channels_closed]), deadline);
        team_channel->member_channels_closed += status == FERRY_OK;
    }
    if (status == FERRY_OK)
        status = ferry_channel_close_end(channel_of(fanout->head), deadline);
    if (status != FERRY_OK)
        return status;
    unlist(team_channel);
    free(team_channel);
    return FERRY_OK;
}

int ferry_team_close_channels(ferry_team *team, uint64_t deadline)
{
    int status = FERRY_OK;
    for (struct ferry_team_channel *team_channel = team->channels, *next; team_channel && status == FERRY_OK;
         team_channel = next) {
        next = team_channel->next;
        status = close_team_channel(team_channel, deadline);
    }
    return status;
}

/*
 * A multicast put uses every member's memory, but counts as a user of none of their mappings. This makes it
 * one for good, so that no member's release succeeds, and so unbinds, before this rank's proxy has stopped.
 */
static void keep_members_in_use(const ferry_team *team)
{
    const struct ferry_proxy_region *region = &team->memories[FERRY_TEAM_BUFFERS].region->proxy;
    for (uint32_t i = 0; i < region->peer_count; i++)
        if (region->peers[i])
            __atomic_fetch_add(&region->peers[i]->users, 1, __ATOMIC_RELAXED);
}

void ferry_teams_settle_channels(ferry_comm *comm, uint64_t deadline)
{
    ferry_proxy_lock(comm->proxy);
    for (const ferry_team *team = comm->teams->first; team; team = team->next)
        for (struct ferry_team_channel *team_channel = team->channels; team_channel;
             team_channel = team_channel->next) {
            settle(team_channel, deadline);
            if (team_channel->fanout.multicast.users > 0)
                keep_members_in_use(team);
        }
    ferry_proxy_unlock(comm->proxy);
}

void ferry_team_detach_channels(ferry_team *team)
{
    ferry_proxy_lock(team->comm->proxy);
    for (struct ferry_team_channel *team_channel = team->channels; team_channel;
         team_channel = team_channel->next)
        ferry_fanout_remove(&team_channel->fanout);
    ferry_proxy_unlock(team->comm->proxy);
}

void ferry_team_free_channels(ferry_team *team)
{
    while (team->channels) {
        struct ferry_team_channel *team_channel = team->channels;
        team->channels = team_channel->next;
        free(team_channel);
    }
}

/* ---- Opening ---- */

static int open_to(const ferry_team *team, int member, ferry_channel_options options,
                   struct ferry_proxy_channel **opened)
{
    ferry_channel *channel = NULL;
    options.path = FERRY_PATH_PROXY; /* the proxy orders a member's channel with the team's */
    options.tag = FERRY_TEAM_TAGS | team->numbers[member];
    int status = ferry_channel_open(team->comm, team->ranks[member], &options, &channel);
    *opened = (struct ferry_proxy_channel *)channel;
    return status;
}

/* Every member is tried even after a failure, so that those who can be told see a close. */
static int open_all(struct ferry_team_channel *team_channel, ferry_channel_options options)
{
    const ferry_team *team = team_channel->team;
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, open_to(team, team->member, options, &team_channel->fanout.head));
    for (int member = 0; member < team->size; member++)
        ferry_error_keep(&error, open_to(team, member, options, &team_channel->member_channels[member]));
    for (int member = 0; member <= team->size && error.status != FERRY_OK; member++)
        ferry_channel_close(channel_of(member < team->size ? team_channel->member_channels[member]
                                                           : team_channel->fanout.head));
    return ferry_error_raise(&error);
}

static void assemble(struct ferry_team_channel *team_channel)
{
    ferry_team *team = team_channel->team;
    struct ferry_fanout *fanout = &team_channel->fanout;
    ferry_channel *head = channel_of(fanout->head);
    const ferry_channel *own = channel_of(team_channel->member_channels[team->member]);
    fanout->member_channels = team_channel->member_channels;
    fanout->size = (unsigned)team->size;
    fanout->own = (unsigned)team->member;
    fanout->region = ferry_team_ref(team).id;
    fanout->multicast.memory = (struct ferry_memory){.base = team->port.buffers.multicast,
                                                     .bytes = team->port.bytes,
                                                     .reach = FERRY_REACH_MULTICAST,
                                                     .type = FERRY_TYPE_VMM,
                                                     .alias = team->port.own};
    fanout->multicast.usable =
        team->port.buffers.multicast && fanout->head->connection->link->multicast_sources != 0;
    head->port.flushed.gauge = &fanout->head->words->flushed_at_all;
    head->port.arrived = own->port.arrived;
    head->port.consumed = own->port.consumed;
    head->of_team = team_channel;
    head->close = close_team_channel;
    head->transport_name = fanout->multicast.usable ? "multicast" : "fan-out";
    for (int member = 0; member < team->size; member++)
        channel_of(team_channel->member_channels[member])->is_member_channel = true;

    ferry_proxy_lock(team->comm->proxy);
    fanout->ring = fanout->head->ring;
    ferry_fanout_add(fanout);
    ferry_proxy_unlock(team->comm->proxy);
    pthread_mutex_lock(&team->comm->teams->lock);
    team_channel->next = team->channels;
    team->channels = team_channel;
    pthread_mutex_unlock(&team->comm->teams->lock);
}

int ferry_team_channel_open_sized(ferry_team *team, const ferry_channel_options *options, size_t size,
                                  ferry_channel **channel)
{
    ferry_channel_options wanted;
    if (channel)
        *channel = NULL;
    if (!team || !channel)
        return ferry_fail_null(team ? "channel" : "team");
    ferry_copy_sized(&wanted, sizeof(wanted), options, size);
    if (wanted.tag != 0 || wanted.share_semaphore)
        return ferry_fail(FERRY_ERR_ARGUMENT, "a team's channel takes neither a tag nor share_semaphore");
    int status = ferry_comm_check_process(team->comm);
    if (status != FERRY_OK)
        return status;
    struct ferry_team_channel *team_channel =
        calloc(1, sizeof(*team_channel) + (size_t)team->size * sizeof(struct ferry_proxy_channel *));
    if (!team_channel)
        return ferry_fail_memory("a team's channel");
    team_channel->team = team;
    status = open_all(team_channel, wanted);
    if (status != FERRY_OK) {
        free(team_channel);
        return status;
    }
    assemble(team_channel);
    *channel = channel_of(team_channel->fanout.head);
    return FERRY_OK;
}

/* ---- Queries ---- */

ferry_channel *ferry_team_channel_member(const ferry_channel *channel, int member)
{
    const struct ferry_team_channel *team_channel = channel ? channel->of_team : NULL;
    return team_channel && member >= 0 && member < team_channel->team->size
               ? channel_of(team_channel->member_channels[member])
               : NULL;
}
