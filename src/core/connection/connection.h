/* The connections that channels share. All under that peer's `setup`. */
#ifndef FERRY_CORE_CONNECTION_CONNECTION_H
#define FERRY_CORE_CONNECTION_CONNECTION_H

#include "core/state/requests.h"

enum { FERRY_MAX_CONNECTIONS = 64 }; /* for one peer, transport and named NIC */

enum ferry_fail_cause { FERRY_FAILED_HERE, FERRY_FAILED_ON_CONTROL_SOCKET, FERRY_FAILED_ON_NETWORK };

struct ferry_connection {
    struct ferry_proxy_connection proxy;
    uint32_t number;
    struct ferry_iface *iface; /* NULL unless it crosses a network */
    uint32_t peers_iface, peers_passive_ep;
    enum ferry_fail_cause fail_cause; /* if it could not be made */
    bool has_all_regions, asked_for_words, has_no_area_on_gpu;
    struct ferry_memory gpu_words;                /* the peer's; empty if they are out of reach */
    struct ferry_memory chunks[FERRY_MAX_CHUNKS]; /* of the peer's sync slots, attached as they are needed */
    struct ferry_connection *next;
};

/* Makes one like `wanted`, which learns the fail cause. It lasts until ferry_connections_free(). */
int ferry_connection_create(ferry_comm *comm, struct ferry_connection *wanted, void *state, uint64_t deadline,
                            struct ferry_connection **connection);

/* Takes up the memory handle of a region of the peer's, or with 0 that of a whole buffer. */
int ferry_connection_attach(ferry_comm *comm, const struct ferry_connection *connection,
                            const struct ferry_mem_handle *mem_handle,
                            const struct ferry_segment_source *segment_source, uint32_t region,
                            uint64_t deadline, struct ferry_memory *memory);

/* The same for a buffer of at least so many bytes, and its descriptor. A failure leaves `memory` alone. */
int ferry_connection_attach_buffer(ferry_comm *comm, const struct ferry_connection *connection,
                                   const struct ferry_mem_handle *mem_handle, int fd, uint64_t least_bytes,
                                   uint64_t deadline, struct ferry_memory *memory);

/* The same, after sending a request that is answered with such a memory handle. */
int ferry_connection_request_buffer(ferry_comm *comm, const struct ferry_connection *connection,
                                    enum ferry_request_kind kind, const void *data, size_t bytes,
                                    uint64_t least_bytes, uint64_t deadline, struct ferry_memory *memory);

/* Undoes any of those. Needs no lock. */
void ferry_connection_detach(const struct ferry_proxy_connection *connection, struct ferry_memory *memory);

/* Under the proxy's lock: the peer has exited. */
void ferry_connections_abort_link(ferry_comm *comm, int peer);

/* Nothing of the peer's is left that uses its connections. */
void ferry_connections_free(struct ferry_peer *peer_state);

#endif
