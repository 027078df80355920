/* Choosing a transport for a peer, and the connections that channels share. All under that peer's `setup`. */
#ifndef FERRY_CORE_CONNECTION_H
#define FERRY_CORE_CONNECTION_H

#include "core/comm.h"

enum { FERRY_MAX_CONNECTIONS = 64 }; /* for one peer and transport */

struct ferry_connection {
    struct ferry_proxy_connection proxy;
    uint32_t number;
    bool has_all_regions, asked_for_words, has_no_area_on_gpu;
    struct ferry_memory gpu_words;                /* the peer's; empty if they are out of reach */
    struct ferry_memory chunks[FERRY_MAX_CHUNKS]; /* of the peer's cells, mapped as they are needed */
    struct ferry_connection *next;
};

/* Finds or makes it. It lasts as long as the communicator. `transport` may be "auto". */
int ferry_connection_get(ferry_comm *comm, int peer, const char *transport, uint32_t number,
                         struct ferry_connection **connection);

void ferry_contact_free(struct ferry_contact *contact);

#endif
