/*
 * The communicator: what all parts of the core stand on, and a pointer to each part's own state.
 *
 * Locks are taken in this order: one peer's `setup` or `adding`, the connections', the proxy's, the teams',
 * the sync pools', the control sockets', the service thread's. The control thread never takes `setup`.
 */
#ifndef FERRY_CORE_STATE_COMM_H
#define FERRY_CORE_STATE_COMM_H

#include "base/placement.h"
#include "core/state/peers.h"
#include "core/state/range.h"
#include "core/state/service_thread.h"
#include "core/state/sync_slots.h"
#include "proxy/proxy.h"

struct ferry_comm {
    int rank, size;
    int gpu; /* the number of its CUDA context, as in device/gpu.h; or FERRY_NONE */
    char gpu_pci[16];
    uint32_t nic_count;        /* FERRY_NIC_COUNT, or what auto has come to */
    bool nic_count_is_for_tcp; /* auto has counted progress threads, and not the nearest NICs */
    ferry_options options;
    uint64_t timeout_ns;
    struct ferry_token key;     /* that all ranks hold */
    struct ferry_token secret;  /* that this rank's added peers hold */
    struct ferry_token process; /* that has made it */
    struct ferry_backoff_config backoff_config;
    struct ferry_stream *stream;
    atomic_bool has_started, is_suspended;
    atomic_bool aborted; /* as the proxy's, for the transports that start before there is one */

    /* By peer: the ranks, and then the numbers that added peers have had. */
    struct ferry_peer_info *peer_infos;
    struct ferry_peer *peers;
    atomic_int peer_count;
    pthread_mutex_t adding; /* for giving out those numbers */

    struct ferry_sync_pool host_slots, gpu_slots;
    struct ferry_sync_pool signal_slots; /* peers write only these, so a stray signal can change no status */
    struct ferry_buffer *gpu_words;      /* likewise on the GPU; see channel/semaphore.h */
    struct ferry_lookout *lookout;       /* where long waits show themselves to the monitor thread */

    struct ferry_oob *oob;
    struct ferry_proxy *proxy;
    struct ferry_service_thread service;
    struct ferry_ranges ranges;
    const struct ferry_request_handler *handlers[FERRY_REQUEST_KINDS];

    /* The parts, each of which uses only those before it. */
    struct ferry_connections *connections;
    struct ferry_staging *staging;
    struct ferry_regions *regions;
    struct ferry_channels *channels;
    struct ferry_teams *teams;
    struct ferry_observers *observers;
    struct ferry_lifecycle *lifecycle;
};

/*
 * Registers a part's handlers, which end with an empty one. Returns zeroed room for its state, followed by an
 * entry for each peer, or NULL. ferry_comm_free() releases it.
 */
void *ferry_comm_add_part(ferry_comm *comm, const struct ferry_request_handler *handlers, size_t bytes,
                          size_t peer_bytes);

/* Whether this is a forked child of the process that made it. The child has none of its threads. */
static inline bool ferry_comm_is_inherited(const ferry_comm *comm)
{
    return !ferry_token_equal(comm->process, ferry_process_token());
}

/* For every call that takes a lock or changes anything: refuses NULL, and a forked child. */
int ferry_comm_check_process(const ferry_comm *comm);

/* For calls that may block: also refuses a call from a handler. */
int ferry_comm_check(const ferry_comm *comm);

/* Also refuses a communicator that was aborted, or whose CUDA context has ended. */
int ferry_comm_check_not_ended(const ferry_comm *comm);

/* Also refuses one that is suspended. */
int ferry_comm_check_alive(const ferry_comm *comm);

int ferry_comm_check_peer(const ferry_comm *comm, int peer);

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

#endif
