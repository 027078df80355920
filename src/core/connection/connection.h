/* The connections that channels share. The calls for one connection are made under its peer's `setup`. */
#ifndef FERRY_CORE_CONNECTION_CONNECTION_H
#define FERRY_CORE_CONNECTION_CONNECTION_H

#include "core/connection/iface.h"
#include "core/connection/peer_access.h"

enum { FERRY_MAX_CONNECTIONS = 64 }; /* for one peer, transport and named NIC */

/* A rank's `gpu_words` are a table of so many sectors, for semaphores. */
enum { FERRY_GPU_WORDS = FERRY_TABLE_SLOTS, FERRY_GPU_WORD_STRIDE = 32 };

#define FERRY_GPU_WORDS_BYTES ((size_t)FERRY_GPU_WORDS * FERRY_GPU_WORD_STRIDE)

enum ferry_fail_cause { FERRY_FAILED_HERE, FERRY_FAILED_ON_CONTROL_SOCKET, FERRY_FAILED_ON_NETWORK };

struct ferry_connection {
    struct ferry_proxy_connection proxy;
    uint32_t number;
    struct ferry_iface *iface; /* NULL unless it crosses a network */
    uint32_t peers_iface, peers_passive_ep;
    enum ferry_fail_cause fail_cause; /* if it could not be made */
    bool carries_data;                /* so this rank's regions have its keys, or it has a local area */
    bool has_all_regions, asked_for_words, has_no_area_on_gpu;
    struct ferry_memory gpu_words;                /* the peer's; empty if they are out of reach */
    struct ferry_memory chunks[FERRY_MAX_CHUNKS]; /* of the peer's sync slots, attached as they are needed */
    struct ferry_connection *next;
};

static inline struct ferry_connection *ferry_connection_network(const struct ferry_connection *connection)
{
    return (struct ferry_connection *)connection->proxy.network;
}

struct ferry_connections {
    struct ferry_mapped_transport mapped[FERRY_MAX_TRANSPORTS];
    struct ferry_stream *streams[FERRY_MAX_PROXY_THREADS]; /* the first is the communicator's */
    struct ferry_claims *claims[FERRY_MAX_PROXY_THREADS];
    struct ferry_driver_delay driver_delay;
    struct ferry_gpu_probe *gpu_probe;

    atomic_bool has_fallen_back;     /* to tcp */
    atomic_bool skips_nvlink_proofs; /* one has waited for this rank's own kernels, and so might the others */

    atomic_bool keeps_rails;  /* links between two rails have failed where links along a rail have worked */
    atomic_int first_on_rail; /* the first peer with which that happened, plus one */

    pthread_mutex_t starting;
    _Atomic unsigned iface_count; /* those below it have been started, or have failed to */
    struct ferry_iface *ifaces[FERRY_MAX_IFACES];

    /* Guards keys and passive endpoints. No region enters or leaves the proxy's table without it. */
    pthread_mutex_t registering;
    struct ferry_internal_mr *internal_mrs;
    struct ferry_passive_ep *passive_eps;
    uint32_t last_passive_ep;

    /* Under the proxy's lock. */
    uint32_t used_indexes, *spare_indexes, spare_count;
    struct ferry_peer_connections {
        struct ferry_connection *first;  /* changed under the peer's `setup` too */
        struct ferry_unusable *unusable; /* networks that have failed with it */
        struct ferry_peer_access access; /* under the peer's `setup` */
    } peers[];
};

struct ferry_connections *ferry_connections_create(ferry_comm *comm);

/* Makes one like `wanted`, whose `fail_cause` it sets. It lasts until ferry_connections_free_peer(). */
int ferry_connection_create(ferry_comm *comm, struct ferry_connection *wanted, void *state, uint64_t deadline,
                            struct ferry_connection **connection);

/* Imports the peer's memory: one of its regions, or with a `region` of 0 a whole buffer. */
int ferry_connection_attach(ferry_comm *comm, const struct ferry_connection *connection,
                            const struct ferry_mem_handle *mem_handle,
                            const struct ferry_segment_source *segment_source, uint32_t region,
                            uint64_t deadline, struct ferry_memory *memory);

/* Imports a whole buffer, which came with that descriptor. A failure leaves `memory` alone. */
int ferry_connection_attach_buffer(ferry_comm *comm, const struct ferry_connection *connection,
                                   const struct ferry_mem_handle *mem_handle, int fd, uint64_t least_bytes,
                                   uint64_t deadline, struct ferry_memory *memory);

/* Sends a request that is answered with a buffer's memory handle, and imports that. */
int ferry_connection_request_buffer(ferry_comm *comm, const struct ferry_connection *connection,
                                    enum ferry_request_kind kind, const void *data, size_t bytes,
                                    uint64_t least_bytes, uint64_t deadline, struct ferry_memory *memory);

/* Imports the peer's `gpu_words`, unless that has been done. */
int ferry_connection_attach_words(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline);

/* Whether a resume has to import the memory again: it was unmapped, or its owner may have a new key to it. */
static inline bool ferry_needs_reattaching(const struct ferry_memory *memory)
{
    return memory->is_suspended || (memory->reach == FERRY_REACH_NETWORK && memory->type == FERRY_TYPE_VMM);
}

/* Replaces such memory with its new import, which this takes over. Nothing is using the old one. */
int ferry_connection_reattach(ferry_comm *comm, const struct ferry_proxy_connection *connection,
                              struct ferry_memory *memory, struct ferry_memory imported);

/* Undoes an import. Needs no lock. */
void ferry_connection_detach(const struct ferry_proxy_connection *connection, struct ferry_memory *memory);

/* Fails the network links to a peer that has exited. Under the proxy's lock. */
void ferry_connections_abort_link(ferry_comm *comm, int peer);

/* Frees a peer's connections, once nothing uses them. */
void ferry_connections_free_peer(ferry_comm *comm, int peer);

/* ---- select.c ---- */

struct ferry_select_params {
    const char *transport; /* may be "auto" */
    const char *nic;       /* or NULL */
    uint32_t number;
    bool must_map; /* so a network is of no use */
    bool must_be_network;
    const struct ferry_connection *sibling; /* or NULL. Its iface is wanted, whoever names the transport. */
};

/* Finds or makes a connection, by the best transport that works. Under the peer's `setup`. */
int ferry_select_connection(ferry_comm *comm, int peer, struct ferry_select_params params, uint64_t deadline,
                            struct ferry_connection **connection);

/*
 * Gives a connection that reaches only the peer's GPU its `network`, which port channels need. `transport` is
 * the channel's choice, or NULL. Under the peer's `setup`.
 */
int ferry_select_network(ferry_comm *comm, struct ferry_connection *connection, const char *transport,
                         uint64_t deadline);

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
