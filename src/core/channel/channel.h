/*
 * Port channels and memory channels. Whichever rank opens first makes both ends: its own, and through a
 * request the peer's, with the semaphore in it. So an open waits only for the peer's control thread, not for
 * its application. An open that fails waits as a close does.
 *
 * channel.c has the caller's side, matching.c pairs the ends and answers the peer, and port_channel.c and
 * memory_channel.c have what differs.
 */
#ifndef FERRY_CORE_CHANNEL_CHANNEL_H
#define FERRY_CORE_CHANNEL_CHANNEL_H

#include "core/channel/semaphore.h"

struct ferry_failure_notice {
    uint32_t channel;
    char reason[FERRY_REASON_BYTES];
};

/* What a gate or a channel has for the direct path. */
struct ferry_direct_slots {
    struct ferry_sync_slot proxys; /* in host memory */
    struct ferry_sync_slot posters;
    bool is_on_gpu; /* the second */
};

struct ferry_channels {
    /* For those, on the host and on the GPU. They hold nothing else, so a stale port can harm nothing else.
     */
    struct ferry_sync_pool gate_pools[2], poster_pools[2];

    /* The rest is under the proxy's lock. */
    struct ferry_semaphore_pool semaphores;
    struct ferry_table_storage *port_tables;
    struct ferry_multimap half_open[]; /* by peer: the ends that only one rank has opened */
};

struct ferry_channels *ferry_channels_create(ferry_comm *comm);

/* What has come of this rank's request to open. */
enum ferry_open_state {
    FERRY_OPEN_ANSWERED,
    FERRY_OPEN_UNDECIDED, /* it has timed out, and may yet be served */
    FERRY_OPEN_VOID,      /* the peer has not counted it, has gone, or has answered nonsense */
};

struct ferry_channel {
    struct ferry_proxy_channel proxy; /* first: the proxy's table holds it, and handlers get it */
    ferry_comm *comm;
    uint32_t peers_id;                /* 0 until the peer has answered our open */
    enum ferry_open_state open_state; /* under the peer's `setup` */
    struct ferry_sync_slot words;
    struct ferry_semaphore *semaphore;

    /* A port channel's. */
    ferry_port port;
    struct ferry_sync_slot
        watches[2]; /* of its tickets and its signals, on the GPU, if a kernel posts or waits */
    struct ferry_direct_slots direct_slots;

    /* What a team adds. The first three are of a team's channel, which stands for several channels. */
    struct ferry_team_channel *of_team;
    int (*close)(struct ferry_team_channel *team_channel, uint64_t deadline);
    const char *transport_name;
    bool is_member_channel;
    void (*untie)(ferry_comm *comm, uint32_t channel); /* if it is tied to a team; under the proxy's lock */

    /* A memory channel's. */
    ferry_memory_port memory_port;

    struct ferry_mapping *view; /* or NULL */

    /* Under the proxy's lock. */
    bool shares_semaphore;
    bool opened_here, opened_there, closed_here, heard_close, has_announced_close;
    bool is_closing;     /* and idle: a peer that has heard may leave before this end is retired */
    bool has_failed_tag; /* so it stays, filed under that tag */
    uint32_t openers_id; /* the peer's end, as the peer's open has named it */
    struct ferry_multimap_node half_open;
};

static inline bool ferry_channel_is_memory(const ferry_channel *channel)
{
    return channel->semaphore->maps_for != FERRY_SIDE_AUTO;
}

/* What the two ends are matched by. */
struct ferry_end_key {
    uint32_t tag;
    enum ferry_side maps_for; /* FERRY_SIDE_AUTO for a port channel */
};

/* Sets up one kind of end, under the peer's `setup`. It leaves `channel` set once it has claimed one. */
typedef int ferry_open_fn(ferry_comm *comm, int peer, void *context, uint64_t deadline,
                          ferry_channel **channel);

/* Checks the arguments, calls `open`, and undoes it if it fails. */
int ferry_channel_open_by(ferry_open_fn *open, ferry_comm *comm, int peer, void *context,
                          ferry_channel **channel);

/*
 * Tells the peer of the open, and finds its semaphore. Even an end that could not be set up does this, with
 * no `waiter`, to keep the two ranks' opens in step.
 */
int ferry_channel_connect(ferry_channel *channel, struct ferry_connection *connection,
                          const ferry_channel *sibling, enum ferry_side waiter, uint64_t deadline);

/* Closes an end, all of whose triggers the proxy has taken. */
int ferry_channel_close_end(ferry_channel *channel, uint64_t deadline);

/*
 * For closing several at once: under the proxy's lock, tells the peer as soon as this end is idle, and waits
 * for nothing. Returns whether it has. ferry_channel_close_end() follows.
 */
bool ferry_channel_announce_close(ferry_channel *channel);

/* Refuses a handler that runs on another proxy thread than the channel's. */
int ferry_channel_check_thread(const ferry_channel *channel);

/*
 * Lets the proxy serve the end. `ring` is NULL for a memory channel, and `connection` if the peer has gone.
 */
int ferry_channel_go_live(ferry_channel *channel, struct ferry_connection *connection,
                          const struct ferry_ring *ring);

void ferry_direct_pools_init(ferry_comm *comm);
void ferry_direct_pools_destroy(ferry_comm *comm);

/* Under the peer's `setup`. Adds a direct path to the channel's port, if the connection can have one. */
int ferry_direct_set_up(ferry_channel *channel, struct ferry_proxy_connection *connection,
                        enum ferry_side poster, uint64_t deadline);

/* These are called under the proxy's lock. */

/* For an end that is idle, and for a peer that has no end left. */
void ferry_direct_undo(ferry_channel *channel);
void ferry_direct_free_gates(ferry_comm *comm, int peer);

/* Finds the end that the peer has already made for this open, or makes one. */
int ferry_channel_claim(ferry_comm *comm, int peer, struct ferry_end_key key, const ferry_channel *sibling,
                        ferry_channel **channel);

/* Claims an end that the peer has made and signalled before it went, or returns FERRY_ERR_PEER_GONE. */
int ferry_channel_claim_signalled(ferry_comm *comm, int peer, uint32_t tag, ferry_channel **channel);

/* Undoes the claim of an idle end whose open is void. If the peer has opened it, it stays. */
void ferry_channel_unclaim(ferry_channel *channel);

/*
 * For an end whose open is undecided. Nobody knows where the order of opens stands then, so later ones with
 * its tag fail on both ranks. The end stays until the communicator or the added peer goes.
 */
void ferry_channel_fail_tag(ferry_channel *channel);

/*
 * Marks an end as closed, once it is idle and the peer's proxy writes no more. It is freed when the peer's
 * open has been matched with it, and a memory channel when the peer has closed too.
 */
void ferry_channel_retire(ferry_channel *channel);

void ferry_channel_untie(ferry_channel *channel);
void ferry_channel_mark_peer_closed(ferry_channel *channel);
void ferry_channels_lose_peer(ferry_comm *comm, int peer);

/* Makes the end refuse triggers, and gives up its view. */
void ferry_channel_stop_using(ferry_channel *channel);

/* The next of the peer's channels in the proxy's table, or NULL. The lock may be let go between two calls. */
ferry_channel *ferry_channels_next(const ferry_comm *comm, int peer, uint32_t *cursor);

/* Frees a dropped peer's ends, which are idle. Their semaphores are not used again before `quarantine_end`.
 */
void ferry_channels_free_peer(ferry_comm *comm, int peer, uint64_t quarantine_end);

/* For the proxy's config. */
void ferry_channel_report_failure(struct ferry_proxy_channel *failed);

/* For the end of a communicator, in this order. */
void ferry_channels_announce_close(ferry_comm *comm, uint64_t deadline);
int ferry_channels_close(ferry_comm *comm, uint64_t deadline);
void ferry_channels_free(ferry_comm *comm);
void ferry_port_tables_free(ferry_comm *comm);

ferry_serve_fn ferry_serve_open, ferry_serve_close, ferry_serve_failed;

#endif
