/*
 * Starting and stopping the transports. One that maps memory starts with the communicator, once for each
 * proxy thread. A network transport is started on each NIC that it uses, which makes an *iface*. That happens
 * when it is first needed, so a job on one node loads no network library.
 */
#ifndef FERRY_CORE_CONNECTION_IFACE_H
#define FERRY_CORE_CONNECTION_IFACE_H

#include "core/state/comm.h"

enum { FERRY_MAX_IFACES = 24 };

struct ferry_mapped_transport {
    void *states[FERRY_MAX_PROXY_THREADS];
    unsigned started;         /* of those */
    struct ferry_error error; /* why not */
};

struct ferry_iface {
    const struct ferry_transport *transport;
    struct ferry_transport_host host;
    struct ferry_error error; /* of its start */
    void *state;
    bool posts; /* so every region is registered with it; under `registering` */
};

/* What this rank lends to its transports. */
struct ferry_transport_host ferry_transport_host_of(ferry_comm *comm);

/* Starts those that map memory, and the one that FERRY_TRANSPORT names. */
int ferry_transports_start(ferry_comm *comm);

/* Whether this rank may reach peers by that transport, which is no network. */
int ferry_mapped_status(const ferry_comm *comm, int index);

/* Over how many NICs a network spreads its connection numbers. */
uint32_t ferry_iface_nic_count(const ferry_comm *comm, const struct ferry_transport *transport);

/*
 * Finds or starts an iface. `is_named` says whether the user has asked for the transport. `nic` is a name, or
 * NULL for the NIC that goes with a connection's number.
 */
int ferry_iface_get(ferry_comm *comm, const struct ferry_transport *transport, bool is_named, const char *nic,
                    uint32_t number, struct ferry_iface **iface);

/*
 * A communicator's end stops the transports, frees all that uses them, and then frees them. A failure means
 * that a network library has hung, and may yet use anything that is left.
 */
int ferry_transports_stop(ferry_comm *comm);
int ferry_transports_free(ferry_comm *comm);

#endif
