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
static ferry_channel *users(struct ferry_proxy_channel *channel)
{
    return (ferry_channel *)channel;
}

/* ---- Closing ---- */

static void unlist(const struct ferry_team_channel *whole)
{
    pthread_mutex_lock(&whole->team->comm->teams->lock);
    struct ferry_team_channel **link = &whole->team->channels;
    while (*link != whole)
        link = &(*link)->next;
    *link = whole->next;
    pthread_mutex_unlock(&whole->team->comm->teams->lock);
}

static bool is_settled(const void *fanout)
{
    return ferry_fanout_is_settled(fanout);
}

/* Under the proxy's lock. */
static int settle(struct ferry_team_channel *whole, uint64_t deadline)
{
    struct ferry_proxy *proxy = whole->team->comm->proxy;
    struct ferry_fanout *fanout = &whole->fanout;
    fanout->ring = NULL;
    const int status =
        ferry_comm_explain_wait(ferry_proxy_await(proxy, is_settled, fanout, deadline), "closing a channel");
    if (status == FERRY_OK)
        ferry_fanout_remove(fanout);
    return status;
}

static bool announce_to_members(const void *argument)
{
    const struct ferry_team_channel *whole = argument;
    bool has_all = true;
    for (unsigned member_channel = whole->member_channels_closed; member_channel < whole->fanout.size;
         member_channel++)
        has_all &= ferry_channel_announce_close(users(whole->member_channels[member_channel]));
    return has_all;
}

static int close_whole(struct ferry_team_channel *whole, uint64_t deadline)
{
    struct ferry_proxy *proxy = whole->team->comm->proxy;
    struct ferry_fanout *fanout = &whole->fanout;
    ferry_proxy_lock(proxy);
    int status = settle(whole, deadline);
    if (status == FERRY_OK)
        status = ferry_comm_explain_wait(ferry_proxy_await(proxy, announce_to_members, whole, deadline),
                                         "closing a channel");
    ferry_proxy_unlock(proxy);
    while (status == FERRY_OK && whole->member_channels_closed < fanout->size) {
        status =
            ferry_channel_close_end(users(whole->member_channels[whole->member_channels_closed]), deadline);
        whole->member_channels_closed += status == FERRY_OK;
    }
    if (status == FERRY_OK)
        status = ferry_channel_close_end(users(fanout->head), deadline);
    if (status != FERRY_OK)
        return status;
    unlist(whole);
    free(whole);
    return FERRY_OK;
}

int ferry_team_close_channels(ferry_team *team, uint64_t deadline)
{
    int status = FERRY_OK;
    for (struct ferry_team_channel *whole = team->channels, *next; whole && status == FERRY_OK;
         whole = next) {
        next = whole->next;
        status = close_whole(whole, deadline);
    }
    return status;
}

void ferry_teams_settle_channels(ferry_comm *comm, uint64_t deadline)
{
    ferry_proxy_lock(comm->proxy);
    for (const ferry_team *team = comm->teams->first; team; team = team->next)
        for (struct ferry_team_channel *whole = team->channels; whole; whole = whole->next)
            settle(whole, deadline);
    ferry_proxy_unlock(comm->proxy);
}

void ferry_team_disband_channels(ferry_team *team)
{
    ferry_proxy_lock(team->comm->proxy);
    for (struct ferry_team_channel *whole = team->channels; whole; whole = whole->next)
        ferry_fanout_remove(&whole->fanout);
    ferry_proxy_unlock(team->comm->proxy);
}

void ferry_team_free_channels(ferry_team *team)
{
    while (team->channels) {
        struct ferry_team_channel *whole = team->channels;
        team->channels = whole->next;
        free(whole);
    }
}

/* ---- Opening ---- */

static int open_to(const ferry_team *team, int member, ferry_channel_options options,
                   struct ferry_proxy_channel **opened)
{
    ferry_channel *channel = NULL;
    options.tag = FERRY_TEAM_TAGS | team->numbers[member];
    int status = ferry_channel_open(team->comm, team->ranks[member], &options, &channel);
    *opened = (struct ferry_proxy_channel *)channel;
    return status;
}

/* Every member channel is tried even after a failure, so that the members who can be told see a close. */
static int open_all(struct ferry_team_channel *whole, ferry_channel_options options)
{
    const ferry_team *team = whole->team;
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, open_to(team, team->member, options, &whole->fanout.head));
    for (int member = 0; member < team->size; member++)
        ferry_error_keep(&error, open_to(team, member, options, &whole->member_channels[member]));
    for (int member = 0; member <= team->size && error.status != FERRY_OK; member++)
        ferry_channel_close(users(member < team->size ? whole->member_channels[member] : whole->fanout.head));
    return ferry_error_raise(&error);
}

static void assemble(struct ferry_team_channel *whole)
{
    ferry_team *team = whole->team;
    struct ferry_fanout *fanout = &whole->fanout;
    ferry_channel *head = users(fanout->head);
    const ferry_channel *own = users(whole->member_channels[team->member]);
    fanout->member_channels = whole->member_channels;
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
    head->of_team = whole;
    head->close = close_whole;
    head->transport_name = fanout->multicast.usable ? "multicast" : "fan-out";
    for (int member = 0; member < team->size; member++)
        users(whole->member_channels[member])->is_member_channel = true;

    ferry_proxy_lock(team->comm->proxy);
    fanout->ring = fanout->head->ring;
    ferry_fanout_add(fanout);
    ferry_proxy_unlock(team->comm->proxy);
    pthread_mutex_lock(&team->comm->teams->lock);
    whole->next = team->channels;
    team->channels = whole;
    pthread_mutex_unlock(&team->comm->teams->lock);
}

int ferry_team_channel_open_sized(ferry_team *team, const ferry_channel_options *options, size_t size,
                                  ferry_channel **channel)
{
    ferry_channel_options wanted = {.tag = 0};
    if (channel)
        *channel = NULL;
    if (!team || !channel)
        return ferry_fail_null(team ? "channel" : "team");
    if (options)
        ferry_copy_sized(&wanted, sizeof(wanted), options, size);
    if (wanted.tag != 0 || wanted.share_semaphore)
        return ferry_fail(FERRY_ERR_ARGUMENT, "a team's channel takes neither a tag nor share_semaphore");
    int status = ferry_comm_check_process(team->comm);
    if (status != FERRY_OK)
        return status;
    struct ferry_team_channel *whole =
        calloc(1, sizeof(*whole) + (size_t)team->size * sizeof(struct ferry_proxy_channel *));
    if (!whole)
        return ferry_fail_memory("a team's channel");
    whole->team = team;
    status = open_all(whole, wanted);
    if (status != FERRY_OK) {
        free(whole);
        return status;
    }
    assemble(whole);
    *channel = users(whole->fanout.head);
    return FERRY_OK;
}

/* ---- Queries ---- */

ferry_channel *ferry_team_channel_member(const ferry_channel *channel, int member)
{
    const struct ferry_team_channel *whole = channel ? channel->of_team : NULL;
    return whole && member >= 0 && member < whole->team->size ? users(whole->member_channels[member]) : NULL;
}
