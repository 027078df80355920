/*
 * An iface is a network transport that has been started on one NIC. That happens when it is first needed, so
 * a job on one node loads none. iface.c starts them, and keys.c registers this rank's memory with them.
 */
#ifndef FERRY_CORE_CONNECTION_IFACE_H
#define FERRY_CORE_CONNECTION_IFACE_H

#include "core/state/service_thread.h"

enum { FERRY_MAX_IFACES = 24 };

struct ferry_iface {
    const struct ferry_transport *transport;
    struct ferry_transport_host host;
    struct ferry_error error; /* of its start */
    void *state;
    bool posts; /* so every region is registered with it; under `registering` */
};

struct ferry_ifaces {
    pthread_mutex_t starting;
    _Atomic unsigned count; /* those below it have been started, or have failed to */
    struct ferry_iface *ifaces[FERRY_MAX_IFACES];
    atomic_bool aborted; /* as the proxy's, which an iface may be older than */

    /* Taken after a peer state's `setup` and before the proxy's lock. No region leaves its table without it.
     */
    pthread_mutex_t registering;
    struct ferry_internal_mr *internal_mrs; /* under it */
};

#define FERRY_IFACES_INITIALIZER                                                        \
    {                                                                                   \
        .starting = PTHREAD_MUTEX_INITIALIZER, .registering = PTHREAD_MUTEX_INITIALIZER \
    }

/* Finds or starts it. `nic` is a name, or NULL for the one that goes with a connection's number. */
int ferry_iface_get(ferry_comm *comm, const struct ferry_transport *transport, const char *nic,
                    uint32_t number, struct ferry_iface **iface);

/*
 * For the end of a communicator: before and after all that uses them is freed. After a failure a library has
 * hung, and may yet use anything that is left.
 */
int ferry_ifaces_stop(ferry_comm *comm);
int ferry_ifaces_free(ferry_comm *comm);

/* Registers this rank's memory, unless that has been tried. Under `registering`, as are the next two. */
int ferry_keys_add(ferry_comm *comm, const struct ferry_iface *iface, struct ferry_memory *memory);

/* Does that with all ifaces that post. Sets a bit in `missing` for each that refuses the memory. */
int ferry_keys_add_for_posting(ferry_comm *comm, struct ferry_memory *memory, uint32_t *missing);

/* Makes the iface one that posts, and that wants local areas if it refuses a region. */
int ferry_keys_add_regions(ferry_comm *comm, struct ferry_iface *iface);

/* Whether it reaches every region there is now. */
bool ferry_keys_cover_regions(const ferry_comm *comm, const struct ferry_iface *iface);

/* Why the memory has no key, or NULL. Under the proxy's lock. */
const char *ferry_keys_refusal(const struct ferry_memory *memory, unsigned iface);

/* Has the service thread deregister memory that no op uses. Under `registering`; the second waits for it, and
 * is not.
 */
void ferry_keys_withdraw(ferry_comm *comm, struct ferry_memory *memory);
int ferry_keys_settle(ferry_comm *comm, uint64_t deadline);

/* Deregisters and releases this rank's memory, which nobody can find any more. A library that hangs keeps it.
 */
void ferry_keys_release(ferry_comm *comm, struct ferry_memory *memory);

/* The same for what peers have been given keys to of one of Ferry's buffers, or with NULL of all. */
void ferry_keys_forget_buffer(ferry_comm *comm, const struct ferry_buffer *buffer);

ferry_service_fn ferry_serve_key;

#endif
