/*
 * A semaphore, shared by a set of channels to one peer and gone with the last of them. Its gauge exists from
 * the first open of either rank. The words in the waiters' own memory come with this rank's open.
 */
#ifndef FERRY_CORE_CHANNEL_SEMAPHORE_H
#define FERRY_CORE_CHANNEL_SEMAPHORE_H

#include "core/connection/connection.h"
#include "core/state/requests.h"

struct ferry_semaphore {
    struct ferry_proxy_semaphore at_peer;
    int peer;
    uint32_t channels;
    struct ferry_sync_slot arrived; /* what the peer's proxy writes */
    struct ferry_sync_slot consumed;
    enum ferry_side waiter, peers_waiter; /* FERRY_SIDE_AUTO until known */
    const struct ferry_connection *connection;
    uint32_t peers_slot;
    bool is_quarantined; /* the peer died, and what its GPU had queued may yet land: `arrived` is held back */
};

/* These five are called under the proxy's lock, and make no driver call. */
int ferry_semaphore_create(ferry_comm *comm, int peer, struct ferry_semaphore **semaphore);
void ferry_semaphore_unprepare(ferry_comm *comm, struct ferry_semaphore *semaphore);
void ferry_semaphore_release(ferry_comm *comm, struct ferry_semaphore *semaphore);
int ferry_semaphore_export(ferry_comm *comm, const struct ferry_semaphore *semaphore,
                           struct ferry_open_reply *reply, int *fd);
void ferry_semaphore_learn_waiter(struct ferry_semaphore *semaphore, enum ferry_side peers_waiter);

/* For one that this rank has not opened yet. Until then, no signal goes behind its data. */
bool ferry_semaphore_has_early_signals(const ferry_comm *comm, const struct ferry_semaphore *semaphore);

/* These two are called under `setup`, and do nothing the second time. */
int ferry_semaphore_prepare(ferry_comm *comm, struct ferry_semaphore *semaphore, enum ferry_side waiter,
                            uint64_t deadline);
int ferry_semaphore_connect(ferry_comm *comm, struct ferry_semaphore *semaphore,
                            struct ferry_connection *connection, const struct ferry_open_reply *reply, int fd,
                            uint64_t deadline);

/* Without its `failure` and `watch`, which are each channel's own. */
struct ferry_source ferry_semaphore_source(const ferry_comm *comm, const struct ferry_semaphore *semaphore);

/* Both of its words start at FERRY_COUNTER_START. */
static inline uint64_t ferry_semaphore_start(const ferry_comm *comm)
{
    return 2 * comm->options.counter_start;
}

#endif
