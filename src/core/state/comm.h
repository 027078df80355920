/*
 * The communicator. Locks are taken in this order: one peer state's `setup` or the added peers', the ifaces',
 * the proxy's, the teams', the sync slots', the OOB layer's. The service thread's is taken last. The control
 * thread never takes `setup`, which is held across driver calls and requests to that peer.
 */
#ifndef FERRY_CORE_STATE_COMM_H
#define FERRY_CORE_STATE_COMM_H

#include "base/placement.h"
#include "core/bootstrap/oob.h"
#include "core/connection/iface.h"
#include "core/observe/observers.h"
#include "core/state/sync_slots.h"
#include "proxy/proxy.h"

/* What every rank knows of every other. */
struct ferry_peer_info {
    ferry_rank_info info;
    struct ferry_locality locality;
    struct ferry_token process;
    struct ferry_address local_address, network_address;
    uint32_t transports; /* a bit for each that works there */
    bool under_mps;
    uint64_t counter_start; /* of its semaphores; all ranks have the same, and an added peer its own */
};

/* Of a transport that maps memory. */
struct ferry_transport_instance {
    void *states[FERRY_MAX_PROXY_THREADS];
    unsigned started;         /* of those */
    struct ferry_error error; /* why not */
};

/* The state of an added peer's number. */
enum ferry_added_peer_state {
    FERRY_ADDED_PEER_VACANT,
    FERRY_ADDED_PEER_PRESENT,
    FERRY_ADDED_PEER_LEAVING,
    FERRY_ADDED_PEER_HALF_DROPPED
};

/* What this rank has to do with one peer. */
struct ferry_peer {
    struct ferry_multimap half_open; /* channel ends, as matching.c files them; under the proxy's lock */
    pthread_mutex_t setup;
    struct ferry_connection *connections; /* changed under both locks */
    struct ferry_unusable *unusable;      /* networks that have failed with it; under the proxy's lock */
    atomic_uint mappings, revocations;    /* that exist, and that releases are waiting for */
    atomic_uint teams;                    /* that the two have set out to make */
    atomic_bool has_aborted, has_hung_up;

    /* The control thread's: since and until when this rank, which has aborted, has kept the peer waiting. */
    uint64_t first_deferred_ns, last_deferred_ns;

    /* An added peer's. */
    atomic_int added_state;
    bool said_farewell;
    struct ferry_token secret; /* under the added peers' lock */
};

/* For peers from outside the communicator; see added_peers.h. */
struct ferry_added_peers {
    struct ferry_token secret;    /* in this rank's address blob */
    pthread_mutex_t lock;         /* for giving out numbers; taken before the proxy's */
    struct ferry_address address; /* of a listener that was opened for them */
    char nic[32];

    /* Under the proxy's lock. */
    struct ferry_quarantined_word *quarantined_words;
    uint32_t *spare_indexes, spare_count; /* of connections */
};

/* Under the proxy's lock. */
struct ferry_spare_tallies {
    struct ferry_tally *used, *zeroed;
    uint32_t fresh; /* the first word that was never used */
};

struct ferry_teams {
    pthread_mutex_t lock; /* never held across a wait or a driver call */
    struct ferry_team *first;
    _Atomic uint64_t last_serial;
};

struct ferry_comm {
    int rank, size;
    atomic_int
        peer_count; /* of members and peer states: the ranks, and the numbers that added peers have had */
    int gpu;        /* the number of its CUDA context, as in device/gpu.h; or FERRY_NONE */
    char gpu_pci[16];
    ferry_options options;
    uint64_t timeout_ns;
    struct ferry_token key;
    struct ferry_token process; /* that has made it */
    struct ferry_backoff_config backoff_config;
    struct ferry_peer_info *peer_infos;
    struct ferry_stream *stream;
    struct ferry_stream *thread_streams[FERRY_MAX_PROXY_THREADS]; /* the first is `stream` */
    struct ferry_transport_instance transports[FERRY_MAX_TRANSPORTS];
    int listeners[2]; /* until the OOB layer has them */
    struct ferry_oob *oob;
    struct ferry_proxy *proxy;
    struct ferry_sync_pool host_slots, gpu_slots;
    /* The host memory that peers signal to. It is apart, so that a stray signal can change no status. */
    struct ferry_sync_pool signal_slots;
    struct ferry_buffer *gpu_words; /* of semaphores, laid out in peer_words.h */
    struct ferry_spare_tallies tallies;
    /* Bits as in staging.h: where a region needs local areas, and where all connections have them. */
    _Atomic uint32_t wants_local_areas, has_local_areas;
    unsigned expecting; /* regions for which those are being made; under the ifaces' `registering` */
    struct ferry_service_thread service;
    struct ferry_ifaces ifaces;
    struct ferry_passive_ep *passive_eps; /* under the ifaces' `registering` */
    uint32_t last_passive_ep;
    struct ferry_peer *peers;
    struct ferry_added_peers added_peers;
    struct ferry_teams teams;
    atomic_uint connection_count;
    struct ferry_table_storage *port_tables; /* under the proxy's lock */
    pthread_mutex_t aborting;
    struct ferry_observers observers;
    atomic_bool has_started;
    _Atomic uint32_t start_state; /* see commit.c */
    uint64_t shrinks;             /* so far */
};

/* Whether this is a forked child of the process that made it. The child has none of its threads. */
static inline bool ferry_comm_is_inherited(const ferry_comm *comm)
{
    return !ferry_token_equal(comm->process, ferry_process_token());
}

/* For every call that takes a lock or changes anything: refuses NULL, and a forked child. */
int ferry_comm_check_process(const ferry_comm *comm);

/* For calls that may block: the same, and refuses a call from a handler. */
int ferry_comm_check(const ferry_comm *comm);

/* The same, and refuses a communicator that was aborted, or whose CUDA context has ended. */
int ferry_comm_check_alive(const ferry_comm *comm);

int ferry_comm_check_peer(const ferry_comm *comm, int peer);

static inline bool ferry_is_on_this_node(const ferry_comm *comm, int peer)
{
    return ferry_token_equal(comm->peer_infos[peer].locality.node,
                             comm->peer_infos[comm->rank].locality.node);
}

/* Resolves FERRY_SIDE_AUTO. `name` is for the message. */
int ferry_comm_check_side(const ferry_comm *comm, const char *name, enum ferry_side *side);

static inline uint64_t ferry_comm_deadline(const ferry_comm *comm)
{
    const bool hurry = atomic_load(&comm->proxy->aborted) && comm->timeout_ns > FERRY_AFTER_ABORT_NS;
    return ferry_deadline(hurry ? FERRY_AFTER_ABORT_NS : comm->timeout_ns);
}

/* For a lock that is held across waits or library calls. It gives up at the deadline, or at an abort. */
int ferry_comm_lock(const ferry_comm *comm, pthread_mutex_t *lock, uint64_t deadline);

/* Gives a reason to a failure of ferry_proxy_await(). */
int ferry_comm_explain_wait(int status, const char *doing);

/* Waits until the proxy has taken every trigger that is in the FIFOs now. */
int ferry_comm_catch_up(ferry_comm *comm, const char *doing, uint64_t deadline);

/*
 * Frees a communicator in any state of construction. It says goodbye to nobody. If a network library has
 * hung, it fails, and leaves what that may still use to the end of the process. It also fails, but frees
 * all, if messages are still under way at the deadline.
 */
int ferry_comm_free(ferry_comm *comm, uint64_t deadline);

/* In port_table.c. */
void ferry_port_tables_free(ferry_comm *comm);

#endif
