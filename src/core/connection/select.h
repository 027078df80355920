/* Choosing the transport by which a peer is reached. */
#ifndef FERRY_CORE_CONNECTION_SELECT_H
#define FERRY_CORE_CONNECTION_SELECT_H

#include "core/connection/connection.h"

struct ferry_select_params {
    const char *transport; /* may be "auto" */
    const char *nic;       /* or NULL */
    uint32_t number;
    bool must_map; /* so a network is of no use */
};

/* Finds or makes a connection, by the best transport that works. Under the peer's `setup`. */
int ferry_select_connection(ferry_comm *comm, int peer, struct ferry_select_params params, uint64_t deadline,
                            struct ferry_connection **connection);

/* Whether the two ranks could map each other's memory. */
bool ferry_peer_could_map(const ferry_comm *comm, int peer);

/* Forgets which networks have failed with the peer. Under the proxy's lock, or at the end. */
void ferry_select_forget(ferry_comm *comm, int peer);

struct ferry_unusable_notice {
    char transport[28];
    uint32_t number; /* of the connection */
    char reason[FERRY_REASON_BYTES + 24];
};

ferry_serve_fn ferry_serve_unusable;

#endif
