/* Choosing a transport for a peer, and the connections that channels share. All under that peer's `setup`. */
#ifndef FERRY_CORE_CONNECTION_H
#define FERRY_CORE_CONNECTION_H

#include "core/requests.h"

enum { FERRY_MAX_CONNECTIONS = 64 }; /* for one peer, transport and named NIC */

struct ferry_connection {
    struct ferry_proxy_connection proxy;
    uint32_t number;
    struct ferry_rail *rail; /* NULL unless it crosses a network */
    uint32_t peers_rail;
    bool has_all_regions, asked_for_words, has_no_area_on_gpu;
    struct ferry_memory gpu_words;                /* the peer's; empty if they are out of reach */
    struct ferry_memory chunks[FERRY_MAX_CHUNKS]; /* of the peer's cells, attached as they are needed */
    struct ferry_connection *next;
};

struct ferry_route_wish {
    const char *transport; /* may be "auto" */
    const char *nic;       /* or NULL */
    uint32_t number;
    bool must_map; /* so a network is of no use */
};

/* Finds or makes it, by the best transport that works. It lasts as long as the peer's contact. */
int ferry_connection_get(ferry_comm *comm, int peer, struct ferry_route_wish wish, uint64_t deadline,
                         struct ferry_connection **connection);

/* Takes up the offer of a region of the peer's, or with 0 that of a whole buffer. */
int ferry_connection_attach(ferry_comm *comm, const struct ferry_connection *connection,
                            const struct ferry_offer *offer, const struct ferry_supplier *supplier,
                            uint32_t region, uint64_t deadline, struct ferry_memory *memory);

/* The same for a buffer and its descriptor. `memory` is left alone after a failure, as it is by the next. */
int ferry_connection_attach_buffer(ferry_comm *comm, const struct ferry_connection *connection,
                                   const struct ferry_offer *offer, int fd, uint64_t deadline,
                                   struct ferry_memory *memory);

/* The same, after sending a request that is answered with such an offer. */
int ferry_connection_request_buffer(ferry_comm *comm, const struct ferry_connection *connection,
                                    enum ferry_request_kind kind, const void *data, size_t bytes,
                                    uint64_t deadline, struct ferry_memory *memory);

/* Undoes any of those. Needs no lock. */
void ferry_connection_detach(const struct ferry_proxy_connection *connection, struct ferry_memory *memory);

/* Under the proxy's lock: the peer has exited. */
void ferry_connections_sever(ferry_comm *comm, int peer);

/* Nothing of the peer's is left that uses its connections. */
void ferry_contact_free(struct ferry_contact *contact);

ferry_serve_fn ferry_serve_unusable;

#endif
