/* The proxy's regions, connections and channels. The core accesses them under ferry_proxy_lock(). */
#ifndef FERRY_PROXY_TABLES_H
#define FERRY_PROXY_TABLES_H

#include <stdalign.h>
#include <sys/queue.h>

#include "base/table.h"
#include "proxy/ring.h"
#include "proxy/work.h"

/* One rank's memory in a region. */
struct ferry_mapping {
    struct ferry_memory memory;
    uint64_t users; /* queued transfers and gates; the memory stays mapped while there are any */
    struct ferry_staging_initiator *initiator; /* if access to it is staged, or NULL */
    bool usable;
    bool refused;                                    /* it never became usable */
    bool revoked;                                    /* by its owner, perhaps while it was being mapped */
    const struct ferry_proxy_connection *connection; /* NULL for this rank's own */
    int peer;
    uint32_t owners_id; /* of the region */
    uint32_t views;     /* through which the application may be storing */
    uint32_t maps;      /* those of them that are not a memory channel's */
    char *reason;       /* why it is refused or staged; may be NULL */
};

struct ferry_proxy_region {
    struct ferry_entry entry;
    struct ferry_mapping own;
    struct ferry_mapping **peers; /* by connection index; NULL where the peer has no part in the region */
    uint32_t peer_count;
    uint64_t cmds; /* staging commands in flight */
    bool refuses_cmds;
};

struct ferry_proxy_handler {
    struct ferry_entry entry;
    ferry_handler_fn function;
    void *context;
};

enum { FERRY_STAGING_ON_HOST, FERRY_STAGING_ON_GPU, FERRY_STAGING_KINDS };

struct ferry_proxy_connection {
    const struct ferry_transport *transport;
    struct ferry_link *link;
    struct ferry_proxy_thread *thread;
    /*
     * Between nodes, a mapped link reaches only some GPU memory. This connection, on the same thread, then
     * carries the rest for its port channels, and the signals to the gauge. Otherwise it is NULL.
     */
    struct ferry_proxy_connection *network;
    uint32_t index;
    int peer;
    int iface;              /* its index in ferry_memory.keys, or FERRY_NONE if it needs no keys */
    bool has_other_threads; /* the proxy has several threads */
    bool is_broken;         /* its link has failed */
    bool has_peer_exited;
    bool loops_back; /* one put's destination may be another's source */
    struct ferry_staging_initiator *initiators[FERRY_STAGING_KINDS]; /* NULL until they are needed */
    struct ferry_proxy_gate *gates[2]; /* likewise: the host's, and the kernels' */

    /* Private to the proxy. */
    struct ferry_work_pool backlog;
    struct ferry_run_pool runs; /* empty unless the link takes them */
    uint64_t in_flight;
    struct ferry_proxy_channel *first_stalled, *last_stalled; /* waiting for room in the transport */
    struct ferry_proxy_connection *next_busy;
    bool busy;
};

/* NULL if the peer has no part in the region. */
static inline struct ferry_mapping *ferry_mapping_on(const struct ferry_proxy_region *region,
                                                     const struct ferry_proxy_connection *connection)
{
    return connection->index < region->peer_count ? region->peers[connection->index] : NULL;
}

/* The connection that carries a channel's transfers to the peer's memory in the region. */
static inline const struct ferry_proxy_connection *
ferry_connection_for(const struct ferry_proxy_region *region, const struct ferry_proxy_connection *channels)
{
    return channels->network && ferry_mapping_on(region, channels->network) &&
                   ferry_mapping_on(region, channels) && ferry_mapping_on(region, channels)->refused
               ? channels->network
               : channels;
}

/* A word at the peer that counts signals. It has one writer, so each path for signals has its own. */
struct ferry_signal_word {
    const struct ferry_memory *memory;
    uint64_t offset;
    uint64_t total;
};

/* The peer's semaphore, which is the sum of two such words and of one for direct signals. */
struct ferry_proxy_semaphore {
    struct ferry_signal_word gauge; /* in host memory */
    struct ferry_signal_word
        behind;            /* for signals behind puts; unset until the peer opens, or if unreachable */
    uint32_t in_flight;    /* signals on their way to the gauge, which a bare one could overtake */
    bool follows_to_gauge; /* `behind` is out of a network's reach, so the gauge takes its signals too */
};

/* What the proxy tells a channel's kernels, in host memory. */
struct ferry_channel_words {
    struct ferry_gauge flushed; /* the last completed ticket */
    uint64_t post_failure;      /* something that was posted was not delivered */
    uint64_t wait_failure;      /* no more signals will come */
    uint64_t wait_record;       /* of a long wait, at the offset that <ferry/detail/wait_record.h> expects */
    uint64_t stream_failure;    /* from a kernel: a call on a stream has failed */
    struct ferry_gauge flushed_at_all; /* of a team's channel, in place of the first */
};

/* The range that the puts in flight write. With no mapping, they may write anywhere. */
struct ferry_extent {
    const struct ferry_mapping *mapping;
    uint64_t begin, end;
};

/* What a trigger must match to be coalesced with the channel's last transfer. */
struct ferry_batch_key {
    uint64_t header; /* word 0 of its trigger; 0 once anything else has happened to the channel */
    uint64_t low_id, high_id;
    uint64_t to_bytes, from_bytes, longest;
    uint64_t next_to;            /* where the last one ends */
    ferry_piece *next, *end;     /* the room in that transfer, if it is a run */
    struct ferry_work *transfer; /* set by ferry_queue_transfer(); stale once that has left the queue */
    struct ferry_work *signal;   /* that follows it; NULL unless the triggers have one */
};

/* A channel's part in the direct path; see gate.h. */
struct ferry_direct {
    /* The core's to fill in. */
    struct ferry_proxy_gate *gate; /* NULL if it has none */
    struct ferry_grant *grant;
    struct ferry_memory posters, counts; /* its ferry_posters, and where their counts are copied to */

    ferry_amounts amounts; /* as last collected */
    bool is_due;           /* it is leaving, or its counts are being collected */
    bool wants_counts, is_reading;
    struct ferry_op read;
    struct ferry_proxy_channel *next_due;
    LIST_ENTRY(ferry_proxy_channel) of_gate;
};

/* A bare signal touches only the first cache line, traced or not. */
struct ferry_proxy_channel {
    alignas(64) struct ferry_entry entry;
    int peer;
    uint32_t tag;
    int failure;                   /* new triggers are dropped */
    const struct ferry_ring *ring; /* NULL unless this is the open end of a port channel */
    struct ferry_proxy_connection *connection;
    struct ferry_proxy_semaphore *semaphore; /* NULL for a memory channel */

    /* Private to the proxy. Work is queued in posting order, and what precedes `cursor` has started. */
    struct ferry_work *first;
    uint32_t signalled_in; /* the batch that last sent a signal at once */
    bool active, stalled;
    bool peer_closed;                 /* the peer has closed: it takes no new put or signal */
    bool has_fanout : 1;              /* so that a bare signal need not read `fanout` */
    bool goes_direct : 1;             /* when it has nothing outstanding */
    ferry_amounts completed, dropped; /* of what has left the queue */
    bool fenced;        /* a signal or a ticket stands between the puts in flight and the next one */
    bool abandoned;     /* even the queued work is dropped */
    bool by_network;    /* the transfers in flight are on the connection's `network` */
    bool holds_tickets; /* until the gates that its handler has caused to close have closed */
    struct ferry_work *cursor, *last;
    struct ferry_proxy_channel *next_active, *next_stalled;
    uint64_t transfers_in_flight;
    const struct ferry_staging_initiator *staging; /* that those transfers use, or NULL */
    struct ferry_extent written;
    struct ferry_batch_key batch_key;
    uint64_t busy_since_ns; /* for the trace */
    int ending;             /* the failure, or else why no more signals will come */
    char *reason;           /* for `ending`; may be NULL */

    struct ferry_channel_words *words;
    struct ferry_fanout *fanout; /* whose head or member channel it is, or NULL */
    struct ferry_direct direct;
};

_Static_assert(offsetof(struct ferry_proxy_channel, completed.signals) < 64, "a bare signal counts there");

#endif
