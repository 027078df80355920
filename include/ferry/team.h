/*
 * Teams: groups of ranks, called members, that have one buffer each. NVLink multicast joins the buffers where
 * it works. Elsewhere the same calls fan out, which means that they go to each member in turn.
 *
 * A team is mapped if every member can load and store every buffer. Its threads then do so through
 * <ferry/multicast.h>. docs/teams.md has examples.
 */
#ifndef FERRY_TEAM_H
#define FERRY_TEAM_H

#include "ferry.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One member's handle on a team. */
typedef struct ferry_team ferry_team;

/* A team with more members than this is never mapped. */
#define FERRY_MAX_MAPPED_TEAM 256

/* ---- Making and using a team ---- */

/*
 * Team creation errors:
 *   the region errors;
 *   FERRY_ERR_ARGUMENT if `bytes` is 0 or over 64 TiB, the side is unknown, or the ranks are out of range,
 *     repeat or lack the caller;
 *   FERRY_ERR_MISMATCH if members disagree on the bytes, the ranks, their order or the side;
 *   FERRY_ERR_UNSUPPORTED if the side is the kernel on a rank without a GPU, or FERRY_MULTICAST is `yes` and
 *     the team cannot have multicast.
 */

/* The options of a team. A zeroed struct has the defaults. */
typedef struct ferry_team_options {
    const int *ranks; /* the members in order, this rank among them; NULL for all of the communicator's */
    int rank_count;
    enum ferry_side side; /* who loads and stores; the same on all members */
    void *pointer;        /* your buffer; NULL for zeroed memory of that side, which is freed with the team */
} ferry_team_options;

/*
 * Creates a team with a buffer of `bytes` on each member. The call is collective among the members only. If
 * it fails on one member it fails on all, so a status may stem from another member.
 *
 * Any memory will do as a buffer, but ferry_team_query() may then say that the team is not mapped, or has no
 * multicast. NULL `options` are the defaults.
 * Errors: the team creation errors.
 */
int ferry_team_create_sized(ferry_comm *comm, size_t bytes, const ferry_team_options *options, size_t size,
                            ferry_team **team);
#define ferry_team_create(comm, bytes, options, team) \
    ferry_team_create_sized(comm, bytes, options, sizeof(ferry_team_options), team)

/*
 * Destroys the team and its channels. It waits until the other members have called it too, or have gone. No
 * kernel of this rank may be using the team. After a failure the call can be made again. NULL is allowed.
 * Errors: the teardown errors; FERRY_ERR_TIMEOUT if a member has not called it by the deadline.
 */
int ferry_team_destroy(ferry_team *team);

/*
 * Keeps ferry_team_around(), and so the collectives, from finding the team. Use it when you are done with a
 * team, but have to put off ferry_team_destroy().
 */
void ferry_team_retire(ferry_team *team);

/*
 * Gives the alignment that multicast needs. A buffer of yours can have multicast if it is VMM memory, and
 * starts at a multiple of this. Where there is no multicast, the result is 16.
 * Errors: FERRY_ERR_ARGUMENT if a pointer is NULL.
 */
int ferry_team_granularity(ferry_comm *comm, size_t *bytes);

/*
 * Returns FERRY_OK if this rank's GPU, driver and settings allow multicast. If they do not,
 * ferry_last_error() says why. Only creating a team can prove that multicast works.
 * Errors: FERRY_ERR_UNSUPPORTED if they do not allow it; the usage errors; FERRY_ERR_CUDA or FERRY_ERR_MEMORY
 * if the driver fails.
 */
int ferry_multicast_status(ferry_comm *comm);

/* The description of a team. It is the same on all members, except for `member` and the addresses. */
typedef struct ferry_team_info {
    int member, size;
    int is_mapped; /* every member can load and store every buffer, so the team has a port */
    uint64_t bytes, granularity;
    void *buffer;     /* this member's */
    void *multicast;  /* or NULL */
    char reason[400]; /* why it is not mapped, or has no multicast */
    /*
     * A bit for each member, starting at the lowest bit of the first word. It is set once that member has
     * exited or aborted. The team's side and the host can read the bits. NULL if the team is not mapped.
     */
    const uint64_t *lost_members;
} ferry_team_info;

/*
 * Describes the team.
 * Errors: FERRY_ERR_ARGUMENT if a pointer is NULL.
 */
int ferry_team_query_sized(const ferry_team *team, ferry_team_info *info, size_t size);
#define ferry_team_query(team, info) ferry_team_query_sized(team, info, sizeof(ferry_team_info))

/* Returns the address at which this rank has mapped a member's buffer, or NULL if it has not. */
void *ferry_team_address(const ferry_team *team, int member);

/* Returns the value that the calls of <ferry/multicast.h> take. Pass it to your kernel. */
ferry_team_port ferry_team_port_of(const ferry_team *team);

/*
 * Returns FERRY_OK unless the team has lost a rank. ferry_last_error() then names that rank.
 * Errors: FERRY_ERR_PEER_GONE if a member, or a rank that the team is tied to, has exited or aborted;
 * FERRY_ERR_ABORTED if this rank has aborted; FERRY_ERR_ARGUMENT if `team` is NULL, or the caller is a forked
 * child.
 */
int ferry_team_status(const ferry_team *team);

/*
 * Ties the team to the peer of `channel`, until either end of the channel is closed. That rank's exit or
 * abort then fails the team, as a member's would.
 *
 * If the peer ties its end to a team too, each of the two teams fails when the other does, and both name the
 * same rank. So work that spans several teams ends on all ranks, whatever the ranks in between are doing.
 * Errors: the communicator errors; FERRY_ERR_ARGUMENT unless the channel leads to one rank of the team's
 * communicator; FERRY_ERR_MEMORY.
 */
int ferry_team_tie(ferry_team *team, ferry_channel *channel);

/*
 * Finds the team that some memory belongs to. It returns the oldest mapped team that has the ranks and the
 * side in `options`, and whose buffer holds the `bytes` at `options->pointer`, or NULL if there is none. It
 * will never read any other option, so it takes no size.
 */
ferry_team *ferry_team_around(ferry_comm *comm, const ferry_team_options *options, size_t bytes);

/* ---- A team's channel ---- */

/* On a team's channel, one trigger puts to or signals every member, including the one that posts it. */

/* Returns the value by which triggers name the team's buffers, on any channel between members. */
ferry_ref ferry_team_ref(const ferry_team *team);

/*
 * Opens a port channel to all members. It takes signals, flushes, and puts and adds to ferry_team_ref(). The
 * team need not be mapped. This member's nth open matches each other member's nth, and does not wait for
 * them.
 *
 * For this channel, ferry_channel_transport() returns "multicast" or "fan-out". The channel is closed with
 * the team, unless ferry_channel_close() comes first.
 * Errors: the open errors; FERRY_ERR_ARGUMENT if the options have a `tag` or a `share_semaphore`.
 */
int ferry_team_channel_open_sized(ferry_team *team, const ferry_channel_options *options, size_t size,
                                  ferry_channel **channel);
#define ferry_team_channel_open(team, options, channel) \
    ferry_team_channel_open_sized(team, options, sizeof(ferry_channel_options), channel)

/*
 * Returns the channel on which that member's signals arrive, or NULL if there is no such member. It is a port
 * channel to that member alone, and is closed with the team's channel. A wait on the team's channel itself
 * counts the caller's own signals.
 */
ferry_channel *ferry_team_channel_member(const ferry_channel *channel, int member);

#ifdef __cplusplus
}
#endif

#endif
