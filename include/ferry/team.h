/*
 * Teams: ranks with one buffer each, joined by NVLink multicast where that works, and by fan-out elsewhere.
 * Threads load and store a team's buffers through <ferry/multicast.h>.
 */
#ifndef FERRY_TEAM_H
#define FERRY_TEAM_H

#include "ferry.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ferry_team ferry_team;

/* A larger team is never mapped. */
#define FERRY_MAX_MAPPED_TEAM 256

/* All zeros are the defaults. */
typedef struct ferry_team_options {
    const int *ranks; /* the members in order, this rank among them; NULL for all of the communicator's */
    int rank_count;
    enum ferry_side side; /* that loads and stores; the same on all members */
    void *pointer; /* the caller's buffer; NULL for zeroed memory of that side, which goes with the team */
} ferry_team_options;

/*
 * Collective among the members, which all pass the same `bytes`. If it fails on one, it fails on all. Any
 * memory will do, but ferry_team_query() may then say that the team is not mapped, or has no multicast.
 */
int ferry_team_create_sized(ferry_comm *comm, size_t bytes, const ferry_team_options *options, size_t size,
                            ferry_team **team);
#define ferry_team_create(comm, bytes, options, team) \
    ferry_team_create_sized(comm, bytes, options, sizeof(ferry_team_options), team)

/*
 * No kernel of this rank may be using it. It waits until the other members have called it too, or have gone.
 * After FERRY_ERR_TIMEOUT it may be called again. NULL is allowed.
 */
int ferry_team_destroy(ferry_team *team);

/* Multicast takes a buffer of the caller's if it is VMM memory, and starts at a multiple of this. */
int ferry_team_granularity(ferry_comm *comm, size_t *bytes);

/* All members get the same answers, but for `member` and the addresses. */
typedef struct ferry_team_info {
    int member, size;
    int is_mapped; /* every member can load and store every buffer, so the team has a port */
    uint64_t bytes, granularity;
    void *buffer;     /* this member's */
    void *multicast;  /* or NULL */
    char reason[400]; /* why it is not mapped, or has no multicast */
} ferry_team_info;

int ferry_team_query_sized(const ferry_team *team, ferry_team_info *info, size_t size);
#define ferry_team_query(team, info) ferry_team_query_sized(team, info, sizeof(ferry_team_info))

/* A member's buffer as this rank has mapped it, or NULL. */
void *ferry_team_address(const ferry_team *team, int member);

ferry_team_port ferry_team_port_of(const ferry_team *team);

/* FERRY_OK, or the code of an abort or of a member's exit, with the reason in ferry_last_error(). */
int ferry_team_status(const ferry_team *team);

/* The oldest mapped team of the options' ranks and side whose buffer holds `bytes` at their pointer, or NULL.
 */
ferry_team *ferry_team_around(ferry_comm *comm, const ferry_team_options *options, size_t bytes);

#ifdef __cplusplus
}
#endif

#endif
