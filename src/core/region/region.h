/*
 * Regions. region.c has the caller's side, mapping.c the mapping and unmapping between ranks, view.c what
 * the application sees of that, and suspend.c what a suspend and a resume do.
 */
#ifndef FERRY_CORE_REGION_REGION_H
#define FERRY_CORE_REGION_REGION_H

#include "core/connection/connection.h"

/* A rank that has mapped our memory, and the region that it did so under. */
struct ferry_importer {
    int rank;
    uint32_t region;
};

struct ferry_region {
    struct ferry_proxy_region proxy; /* first: the proxy's table holds it */
    ferry_comm *comm;
    struct ferry_mem_handle mem_handle;
    bool is_imported;

    /* Under the proxy's lock. */
    uint32_t *ids; /* the ranks' ids for a shared region; else there is just `owner`'s */
    int owner;
    uint32_t owners_id; /* 0 once the owner has been dropped */
    unsigned attachers; /* threads that are opening a connection and hold a pointer to it */
    bool is_ending;
    struct ferry_importer *importers;
    size_t importer_count;
};

/* The communicator has one for each peer. */
struct ferry_regions {
    atomic_uint mappings;    /* of its memory */
    atomic_uint revocations; /* that releases are waiting for it to answer */
};

struct ferry_region_pair {
    uint32_t region;
    uint32_t senders_region;
};

struct ferry_segment_request {
    uint64_t region, index;
};

struct ferry_regions *ferry_regions_create(ferry_comm *comm);

/* Attaches a region to the connections that exist. It takes `ids`, which make the region a shared one: each
 * rank's id for it, or 0 where the rank has no part. With NULL only its owner has memory in it. */
int ferry_region_join(ferry_region *region, uint32_t *ids);

/*
 * Map the peer's part of one region, or of all, for a connection. Memory that is gone, or that not even
 * staging reaches, is no error until a put goes there. Under the peer's `setup`.
 */
int ferry_region_attach(ferry_region *region, struct ferry_connection *connection, uint64_t deadline);
int ferry_regions_attach(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline);

/* Imports the peer's memory again, after a suspend. */
int ferry_region_reattach(ferry_region *region, struct ferry_mapping *mapping, uint64_t deadline);

/* Maps the extension of the region's buffer, and of each that it has a view of. The owners need no call. */
int ferry_region_extend(ferry_region *region, uint64_t deadline);

/* As ferry_alloc(), with an extension behind `bytes`. On a GPU that has no memory yet, and is not zeroed. */
int ferry_alloc_extensible(ferry_comm *comm, enum ferry_memory_kind kind, size_t bytes,
                           size_t extension_bytes, void **pointer);

/* Under the peer's `setup`: find a connection that maps memory, and count one more view through it. */
int ferry_view_connection(ferry_comm *comm, int peer, const char *transport, uint64_t deadline,
                          struct ferry_connection **connection);
int ferry_view_take(ferry_region *region, const struct ferry_connection *connection, enum ferry_side side,
                    struct ferry_mapping **mapping);

/* How a connection reaches this rank's memory in the region, and the peer's. */
void ferry_region_describe(ferry_region *region, const struct ferry_proxy_connection *connection,
                           ferry_region_info *own, ferry_region_info *peers);

/* Frees a mapping that no region holds. It may call the driver. NULL is allowed. */
void ferry_mapping_free(ferry_comm *comm, struct ferry_mapping *mapping);

/* Refuses new work for the region, and tells its importers without waiting. Under the proxy's lock. */
void ferry_region_announce_release(ferry_region *region);

/* Stops all writes into and out of the region, and waits for those under way. */
int ferry_region_withdraw(ferry_region *region, uint64_t deadline);

/* On the rank that is dropped: revokes the peer's mappings, and returns whether one is in use. */
bool ferry_regions_revoke_peer(const ferry_comm *comm, int peer);

/* On the rank that drops. The first fails while the application has a view of the peer's memory. */
int ferry_regions_check_unmapped(ferry_comm *comm, int peer);
int ferry_regions_free_peer(ferry_comm *comm, int peer, uint64_t deadline);

/* Unmaps the peers' VMM memory, and deregisters the memory that the communicator owns. Nothing uses either.
 */
int ferry_regions_suspend(ferry_comm *comm, uint64_t deadline);

/* These undo it: the first once this rank's memory is back, and the second once that of all ranks is. */
int ferry_regions_register_again(ferry_comm *comm, uint64_t deadline);
int ferry_regions_attach_again(ferry_comm *comm, uint64_t deadline);

/* For the end of a communicator, in this order. The first takes back the application's views. */
void ferry_regions_unmap(ferry_comm *comm);
void ferry_regions_announce_release(ferry_comm *comm);
int ferry_regions_withdraw(ferry_comm *comm, uint64_t deadline);
void ferry_regions_free(ferry_comm *comm);

ferry_serve_fn ferry_serve_attach, ferry_serve_segment, ferry_serve_detach, ferry_serve_revoke;
ferry_service_fn ferry_serve_extension;

#endif
