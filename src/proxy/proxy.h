/* The proxy's threads, and how other threads synchronise with them. */
#ifndef FERRY_PROXY_PROXY_H
#define FERRY_PROXY_PROXY_H

#include <stdatomic.h>
#include <sys/queue.h>

#include "proxy/observer.h"

/* Triggers that a connection may have queued, before it draws on the shared overflow. */
enum { FERRY_BACKLOG = 2048 };

enum { FERRY_MAX_PROXY_THREADS = 8 };

struct ferry_proxy_config {
    struct ferry_ring_config ring;
    const struct ferry_backoff_config *backoff_config;
    unsigned threads;
    bool draining;
    /* The callbacks run under the lock. The first runs once a failed channel's queue has drained. */
    void (*on_failure)(struct ferry_proxy_channel *channel);
    /* A link has failed for good. This runs before its ops are seen to fail. */
    void (*on_break)(void *context, struct ferry_proxy_connection *connection);
    void *context;
};

/* One proxy thread, with its own FIFOs and connections. The first also serves the staging targets. */
struct ferry_proxy_thread {
    struct ferry_proxy *proxy;
    struct ferry_ring rings[2]; /* the host's, then the kernels' if there is a GPU */
    bool ring_failed[2];
    uint64_t drain_until[2];                                /* how far even a stopped proxy drains */
    struct ferry_proxy_channel *first_active, *last_active; /* channels that may be able to advance */
    struct ferry_proxy_connection *busy;                    /* with ops in flight, or stalled channels */
    struct ferry_fanout *fanouts;
    LIST_HEAD(, ferry_proxy_gate) gates;
    bool has_gate_work, holds_tickets;
    struct ferry_proxy_channel *calling; /* whose handler is running */
    struct ferry_work_pool overflow;     /* one FIFO's worth */
    struct ferry_observer observer;
    uint32_t batch;      /* the current batch's number */
    bool has_batch_keys; /* in that batch */
    bool warned_of_stale_port, has_handled_abort;

    /* The thread holds the lock while it polls, and hands it over between two batches. */
    pthread_t handle;
    bool started;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    atomic_uint lock_wanted, lock_grants;
    uint64_t sleep_ns; /* as configured */
    LIST_ENTRY(ferry_proxy_thread) asleep;
};

/* What the proxy threads share changes only under all their locks, which together are "the proxy's lock". */
struct ferry_proxy {
    struct ferry_proxy_config config;
    int ring_count; /* of each proxy thread */
    bool draining, stops;
    bool is_suspended; /* so it refuses transfers, and keeps the gates closed */
    atomic_bool aborted;
    unsigned awaiters;                 /* in ferry_proxy_await() */
    _Atomic uint64_t awaited_since_ns; /* 0 while there are none */
    atomic_uint generations;           /* that gates have had */
    atomic_uint due_channels;          /* of all gates */
    struct ferry_staging_target *targets;
    struct ferry_staging_initiator *initiators;
    struct ferry_proxy_thread threads[FERRY_MAX_PROXY_THREADS];
    struct ferry_table channels, regions, handlers;
    pthread_mutex_t channels_lock; /* also guards `channels`, so that an abort needs no other lock */
};

static inline struct ferry_staging_target *ferry_targets_of(const struct ferry_proxy_thread *thread)
{
    return thread == thread->proxy->threads ? thread->proxy->targets : NULL;
}

int ferry_proxy_create(const struct ferry_proxy_config *config, struct ferry_proxy **proxy);

/* Ends the threads. The rings and tables stay until ferry_proxy_destroy(), and the lock still works. */
void ferry_proxy_halt(struct ferry_proxy *proxy);
void ferry_proxy_destroy(struct ferry_proxy *proxy);

/* Both do nothing in a handler, whose thread holds its lock already. Make no driver call under the lock. */
void ferry_proxy_lock(struct ferry_proxy *proxy);
void ferry_proxy_unlock(struct ferry_proxy *proxy);

/* Returns false, without the lock, if a handler keeps it past the deadline. Not for handlers. */
bool ferry_proxy_lock_by(struct ferry_proxy *proxy, uint64_t deadline);

/* The calling thread if it belongs to this proxy, or NULL. */
const struct ferry_proxy_thread *ferry_proxy_this_thread(const struct ferry_proxy *proxy);

/* Wakes the proxy threads. Takes no lock. */
void ferry_proxy_wake(struct ferry_proxy *proxy);

/* Ends all waits on rings and channels, even if a proxy thread is blocked. The threads do the rest. */
void ferry_proxy_abort(struct ferry_proxy *proxy);

/* The rest is called with the lock held. */

/* `channel->words` must be valid for as long as the channel is in the table. */
int ferry_proxy_add_channel(struct ferry_proxy *proxy, struct ferry_proxy_channel *channel);
void ferry_proxy_remove_channel(struct ferry_proxy *proxy, const struct ferry_proxy_channel *channel);

/* Lets the proxy run until `done` holds. FERRY_ERR_TIMEOUT or FERRY_ERR_ABORTED come with no message. */
int ferry_proxy_await(struct ferry_proxy *proxy, bool (*done)(const void *), const void *argument,
                      uint64_t deadline);

/* Waits until the proxy has taken every trigger that is in the FIFOs now, even if it is stopped. */
int ferry_proxy_catch_up(struct ferry_proxy *proxy, uint64_t deadline);

/* Handles an abort, if any, so that waits fail with the abort and not with the peers' answers to it. */
void ferry_proxy_handle_abort(struct ferry_proxy *proxy);

/* Ends the staging with a peer, or with FERRY_NONE all of it. The reason is the last error. */
void ferry_proxy_end_staging(struct ferry_proxy *proxy, int peer, int status);

/* FERRY_OK, or why the ring takes no more triggers. */
int ferry_proxy_ring_status(const struct ferry_ring *ring);

#endif
