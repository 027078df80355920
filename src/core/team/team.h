/* Teams: some ranks with a buffer each, which they map and may join by multicast. */
#ifndef FERRY_CORE_TEAM_TEAM_H
#define FERRY_CORE_TEAM_TEAM_H

#include <ferry/team_extension.h>

#include "core/region/region.h"

/* The buffers of a team, or its flags. */
struct ferry_team_memory {
    char *own;
    bool is_ferrys;
    ferry_region *region;
    char **addresses; /* of each member's, or NULL where it is not mapped */
};

enum { FERRY_TEAM_BUFFERS, FERRY_TEAM_FLAGS, FERRY_TEAM_MEMORIES };

struct ferry_team_multicast {
    struct ferry_error fail_cause; /* that this member knows of without trying */
    bool is_required;              /* by any member's setting */
    struct ferry_binding *bindings;
    size_t planned, bound; /* an extension's binding is the last */
    uint64_t span;         /* of the bindings */
    bool holds_members;

    /* Changed under the teams' lock. */
    struct ferry_multicast_object *object; /* or NULL */
    uint64_t offset;
};

/* A channel that ferry_team_tie() was given. */
struct ferry_team_tie {
    int peer;
    uint32_t channel, peers_channel;
};

struct ferry_team {
    ferry_comm *comm;
    int member, size;
    int *ranks;
    bool is_everyone; /* in the communicator's order */
    enum ferry_side side;
    bool is_on_host; /* the memory that Ferry allocates for it */
    ferry_team_port port;
    struct ferry_team_memory memories[FERRY_TEAM_MEMORIES];
    struct ferry_team_multicast multicast;
    uint64_t granularity;
    uint64_t extension_offset, extension_bytes; /* with an extension, the flags lie just before it */
    bool is_extended;
    struct ferry_sync_slot failure, lost_members;
    char reason[FERRY_REASON_BYTES];

    uint32_t *numbers; /* for each member, which of the teams that it shares with this rank this one is */
    uint32_t next_round;
    bool has_lost_contact; /* a round failed because a contribution did not come */
    bool has_announced_leave;
    int members_left;

    /* Under the teams' lock. */
    bool is_in_use; /* from its creation to the start of its end */
    int lost_rank;
    struct ferry_team_tie *ties;
    size_t tie_count;
    struct ferry_team_channel *channels;
    ferry_team *next;
};

struct ferry_teams {
    pthread_mutex_t lock; /* never held across a wait or a driver call */
    ferry_team *first;
    struct ferry_kept_bindings *kept; /* at the communicator's end, or NULL */
    bool must_leak_bindings;
    _Atomic uint64_t last_serial;
    atomic_uint begun_with[]; /* by rank: the teams that it and this rank have set out to make */
};

struct ferry_teams *ferry_teams_create(ferry_comm *comm);

static inline bool ferry_team_has_rank(const ferry_team *team, int rank)
{
    for (int member = 0; member < team->size; member++)
        if (team->ranks[member] == rank)
            return true;
    return false;
}

/* ---- agree.c. A failure's reason is the last error, both going in and coming out. ---- */

/* The first round: checks that all members ask for the same team. It gives the team its id. */
int ferry_team_match(ferry_team *team, int status);

/* The first round, for a rank that has failed before it had a team. */
int ferry_team_decline(ferry_comm *comm, const ferry_team_options *options, int status);

/* An allgather that agrees on `status`: if members pass failures, all get that of the first. */
int ferry_team_agree(ferry_team *team, int status, const void *mine, void *all, size_t bytes);

/* Once the team is in use: fails if a member gave up on the last round before this one came to it. */
int ferry_team_confirm(const ferry_team *team);

/* Gives the others member 0's data, and a copy of its descriptor unless that is -1. Each closes its own. */
int ferry_team_broadcast(ferry_team *team, void *data, size_t bytes, int *fd);

/* Both may be called again after a timeout. A member that has gone counts as having left. */
void ferry_team_announce_leave(ferry_team *team);
int ferry_team_await_leave(ferry_team *team, uint64_t deadline);

/* ---- map.c ---- */

/* Collective. A team that cannot be mapped is no failure. The next three calls undo it. */
int ferry_team_map(ferry_team *team, void *pointer);
void ferry_team_unmap(ferry_team *team);

/* Waits until the other members have unmapped. */
int ferry_team_release_regions(ferry_team *team);
void ferry_team_free_memory(ferry_team *team);

/* ---- multicast.c ---- */

/* Before the team has memory: finds this member's granularity, or why it has no multicast. */
void ferry_team_consider_multicast(ferry_team *team);

/* Collective, for a mapped team. Falling back is no failure. ferry_team_leave_multicast() undoes it. */
int ferry_team_join_multicast(ferry_team *team);
void ferry_team_leave_multicast(ferry_team *team);

/* Binds what is not bound yet, if the team has multicast. That includes the extension if `with_extension`. */
int ferry_team_bind(ferry_team *team, bool with_extension);

/* Unbinds all teams, and gives back their objects but for the addresses. It may be repeated. */
void ferry_teams_release_multicast(ferry_comm *comm);

/* These undo it, and all ranks finish each before any starts the next. ferry_teams_resume() binds. */
int ferry_teams_create_multicast(ferry_comm *comm);
int ferry_teams_enter_multicast(ferry_comm *comm, uint64_t deadline);
int ferry_teams_map_multicast(ferry_comm *comm);

ferry_serve_fn ferry_serve_multicast;

/* ---- kept.c, for the end of a communicator, once its sockets are closed ---- */

/* Takes over the team's bindings, and the handle of their object. */
void ferry_team_keep_bindings(ferry_team *team, uint64_t object);

/* Once no team is left. What was kept is given back when the members no longer hold this rank. */
void ferry_teams_hand_over_bindings(ferry_comm *comm);

/* ---- channel.c. The proxy has caught up with what is closed. ---- */

int ferry_team_close_channels(ferry_team *team, uint64_t deadline);

/* For channels that would not close: their members' channels then end as ordinary ones do. */
void ferry_team_detach_channels(ferry_team *team);
void ferry_team_free_channels(ferry_team *team);

/* ---- loss.c. It makes no driver call. ---- */

/* Fails the teams that the rank is in, or that are tied to it. */
void ferry_teams_lose(ferry_comm *comm, int rank, int status);

/* A team has lost a rank. It is named by its id to a member, and by a tied channel to another. */
struct ferry_loss_notice {
    uint64_t team;
    uint32_t channel;
    int32_t rank;
};

ferry_serve_fn ferry_serve_loss;

/* ---- team.c ---- */

/* Fails if a team is being made or destroyed, since its members may then differ in having it. */
int ferry_teams_check_in_use(ferry_comm *comm);

/* The teams' last step of a resume: extends those that had been extended, and binds all. */
int ferry_teams_resume(ferry_comm *comm, uint64_t deadline);

/* For the end of a communicator, in this order. Its channels and regions end before the last two. */
void ferry_teams_announce_leave(ferry_comm *comm);
void ferry_teams_settle_channels(ferry_comm *comm,
                                 uint64_t deadline); /* until members' channels have all work */
int ferry_teams_close_channels(ferry_comm *comm, uint64_t deadline);
int ferry_teams_await_leave(ferry_comm *comm, uint64_t deadline);
void ferry_teams_free(ferry_comm *comm);

#endif
