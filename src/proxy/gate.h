/*
 * The proxy's half of the direct path: it tells posters what they may reach, and takes that away again. The
 * posters' half is <ferry/detail/gate.h>. All of it runs under the proxy's lock, unless it says otherwise.
 */
#ifndef FERRY_PROXY_GATE_H
#define FERRY_PROXY_GATE_H

#include <ferry/detail/gate.h>

#include "proxy/proxy.h"
#include "proxy/staging/staging.h"

/* A connection has one for each side that posts on it. */
struct ferry_proxy_gate {
    /* The core's to fill in. */
    struct ferry_proxy_connection *connection;
    enum ferry_side side;
    struct ferry_memory memory; /* its ferry_gate */
    struct ferry_directory *directory;
    struct ferry_loopback loopback; /* reaches the memory of kernels */
    LIST_ENTRY(ferry_proxy_gate) of_thread;

    uint32_t generation;
    bool is_closing;  /* so its directory and its leaving channels may still be in use */
    bool must_drain;  /* posters may be inside; a drain that fails is repeated */
    bool is_draining; /* `drain` is in flight */
    struct ferry_op drain;
    LIST_HEAD(, ferry_proxy_channel) channels; /* that may go direct */
    struct ferry_proxy_channel *first_due;
    /* Those in the directory. Each counts the gate as a user, so a release waits for it. */
    struct ferry_mapping *mappings[2][FERRY_GATE_SLOTS];
};

/* Enters a region's usable mappings in the directories. */
void ferry_gates_offer(struct ferry_proxy *proxy, struct ferry_proxy_region *region);

/* Sets about taking out those that are no longer usable. */
void ferry_gates_withdraw(struct ferry_proxy *proxy, const struct ferry_proxy_region *region);

/* Follows a change of the proxy's state: while it is stopped or suspended, the gates stay closed. */
void ferry_gates_follow_proxy(struct ferry_proxy *proxy);

/* For ferry_proxy_await(), with the proxy as its argument: no gate is being closed. */
bool ferry_gates_are_settled(const void *proxy);

/* For the proxy thread's loop. Returns whether anything moved. */
bool ferry_gates_advance(struct ferry_proxy_thread *thread);

/* Lets a live channel go direct, unless it has ended. The core has filled in its `direct`. */
void ferry_direct_join(struct ferry_proxy_channel *channel);

/* Takes a channel off the direct path for good. It is `is_due` until none of its posters is at work. */
void ferry_direct_leave(struct ferry_proxy_channel *channel);

/* Follows a change of the semaphore's `behind` word. */
void ferry_direct_grant_signals(const struct ferry_proxy_channel *channel);

/* [complete] Pairs with the acquire in ferry_posters_catch_up(): those triggers' work has arrived. */
static inline void ferry_direct_publish(const struct ferry_proxy_channel *channel, uint64_t position)
{
    const uint64_t first = channel->connection->thread->proxy->config.ring.start;
    __atomic_store_n(&channel->direct.grant->complete, position - first, __ATOMIC_RELEASE);
}

/*
 * Brings the direct amounts of a channel, or with NULL of all, up to date. This call takes the lock itself,
 * and does nothing if it has not got that by `lock_deadline`. The amounts of kernels have to be copied from
 * the GPU, for which it waits up to `patience_ns`, unless it is in a handler.
 */
void ferry_direct_collect(struct ferry_proxy *proxy, struct ferry_proxy_channel *channel,
                          uint64_t lock_deadline, uint64_t patience_ns);

/* That copy takes microseconds, unless the driver is stuck and no kernel of this rank is waiting. */
#define FERRY_COLLECTING_NS (100 * FERRY_MS)

#endif
