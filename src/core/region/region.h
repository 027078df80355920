/*
 * Regions. region.c has the caller's side, mapping.c the mapping and unmapping between ranks, and view.c what
 * the application sees of that.
 */
#ifndef FERRY_CORE_REGION_REGION_H
#define FERRY_CORE_REGION_REGION_H

#include "core/connection/connection.h"
#include "core/state/requests.h"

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

/* Makes a registered region a shared one. Takes `ids`: each rank's, or 0 where it has no part. */
int ferry_region_join(ferry_region *region, uint32_t *ids);

/*
 * Under the peer's `setup`. Memory that is gone, or that not even staging reaches, is no error until a put
 * goes there.
 */
int ferry_region_attach(ferry_region *region, struct ferry_connection *connection, uint64_t deadline);
int ferry_regions_attach(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline);

/* Under the peer's `setup`: the connection that views are taken through, and one more view of its mapping. */
int ferry_view_connection(ferry_comm *comm, int peer, const char *transport, uint64_t deadline,
                          struct ferry_connection **connection);
int ferry_view_take(ferry_region *region, const struct ferry_connection *connection, enum ferry_side side,
                    struct ferry_mapping **mapping);

/* No region holds it any more. It may call the driver. NULL is allowed. */
void ferry_mapping_free(ferry_comm *comm, struct ferry_mapping *mapping);

/* Under the proxy's lock: takes no more work for it, and tells its importers without waiting. */
void ferry_region_announce_release(ferry_region *region);

/* Stops all writes into and out of the region, and waits for those under way. */
int ferry_region_withdraw(ferry_region *region, uint64_t deadline);

/* For the end of a communicator, in this order. The first takes back the application's views. */
void ferry_regions_unmap(ferry_comm *comm);
void ferry_regions_announce_release(ferry_comm *comm);
int ferry_regions_withdraw(ferry_comm *comm, uint64_t deadline);
void ferry_regions_free(ferry_comm *comm);

ferry_serve_fn ferry_serve_attach, ferry_serve_segment, ferry_serve_detach, ferry_serve_revoke;

#endif
