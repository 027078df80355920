/* Helpers that the team tests share. */
#ifndef FERRY_TEST_TEAMS_H
#define FERRY_TEST_TEAMS_H

#include <string.h>

#include <ferry/team.h>

#include "test/conformance/ranks.h"

static inline enum ferry_side suite_side(void)
{
    return suite.gpu_posts ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
}

static inline bool suite_maps_teams(void)
{
    return suite.moves_gpu_memory || (strcmp(suite.transport, "shm") == 0 && !suite.gpu_posts);
}

/* For the suite's producer, unless the options say otherwise. */
static inline ferry_team *make_team(const struct rank *rank, size_t bytes, ferry_team_options options)
{
    ferry_team *team = NULL;
    options.side = options.side ? options.side : suite_side();
    CHECK_OK(ferry_team_create(rank->comm, bytes, &options, &team));
    return team;
}

static inline ferry_channel *open_team_channel(ferry_team *team)
{
    const ferry_channel_options options = {.poster = suite_side(), .waiter = suite_side()};
    ferry_channel *channel = NULL;
    CHECK_OK(ferry_team_channel_open(team, &options, &channel));
    return channel;
}

static inline ferry_team_info team_info(const ferry_team *team)
{
    ferry_team_info info;
    CHECK_OK(ferry_team_query(team, &info));
    return info;
}

#endif
