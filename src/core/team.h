/*
 * Teams. team.c has their life and their queries, team_vote.c what the members tell each other, and
 * team_map.c their memory.
 */
#ifndef FERRY_CORE_TEAM_H
#define FERRY_CORE_TEAM_H

#include <ferry/team.h>

#include "core/region.h"

/* The buffers of a team, or its flags. */
struct ferry_team_memory {
    char *own;
    bool is_ferrys;
    uint64_t bytes;
    ferry_region *region;
    char **addresses; /* of each member's, or NULL where it is not mapped */
};

enum { FERRY_TEAM_BUFFERS, FERRY_TEAM_FLAGS, FERRY_TEAM_MEMORIES };

struct ferry_team {
    ferry_comm *comm;
    int member, size;
    int *ranks;
    bool is_everyone; /* in the communicator's order */
    enum ferry_side side;
    ferry_team_port port;
    struct ferry_team_memory memories[FERRY_TEAM_MEMORIES];
    struct ferry_cell failure;
    char reason[FERRY_REASON_BYTES];

    uint32_t *numbers; /* for each member, which of the teams that it shares with this rank this one is */
    uint32_t votes;
    bool has_lost_touch; /* a vote failed for want of an answer, and not by one */
    int farewells_said, farewells_heard;

    /* Under the teams' lock. */
    bool is_in_use; /* from its creation to the start of its end */
    int lost_rank;
    ferry_team *next;
};

/* ---- team_vote.c. A failure's reason is the last error, both going in and coming out. ---- */

/* The first vote: all have been asked for the same team. It gives the team its id. */
int ferry_team_agree(ferry_team *team, int status);

/* An allgather too. If any member passes a failure, all get that of the first such. */
int ferry_team_vote(ferry_team *team, int status, const void *mine, void *all, size_t bytes);

/* Both may be called again after a timeout. A member that has gone counts as told, and as heard. */
int ferry_team_say_farewell(ferry_team *team, uint64_t deadline);
int ferry_team_hear_farewells(ferry_team *team, uint64_t deadline);

/* ---- team_map.c ---- */

/* Collective. A team that cannot be mapped is no failure. ferry_team_unmap() and the next two undo it. */
int ferry_team_map(ferry_team *team, void *pointer);
void ferry_team_unmap(ferry_team *team);

/* Waits until the other members have unmapped. */
int ferry_team_release_regions(ferry_team *team);
void ferry_team_free_memory(ferry_team *team);

/* ---- team.c ---- */

/* Fails the teams that the rank is in. It makes no driver call. */
void ferry_teams_lose(ferry_comm *comm, int rank, int status);

/* For the end of a communicator, in this order. Its channels and regions end between the first two. */
int ferry_teams_say_farewell(ferry_comm *comm, uint64_t deadline);
int ferry_teams_hear_farewells(ferry_comm *comm, uint64_t deadline);
void ferry_teams_free(ferry_comm *comm);

#endif
