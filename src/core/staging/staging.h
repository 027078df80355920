/* Setting up and freeing the two ends of staging, which the proxy runs as in proxy/staging/. */
#ifndef FERRY_CORE_STAGING_STAGING_H
#define FERRY_CORE_STAGING_STAGING_H

#include "core/connection/keys.h"
#include "proxy/staging/staging.h"

/* Bits for the connections that do not reach some of this rank's memory: one for each iface, and this one. */
#define FERRY_MAPS_NO_GPU_MEMORY (1U << 31)

struct ferry_staging {
    /* In those bits: where a region needs local areas, and where all connections have them. */
    _Atomic uint32_t wants_local_areas, has_local_areas;
    unsigned expecting; /* regions for which they are being made; under `registering` */
};

struct ferry_staging_request {
    uint32_t senders_connection;
    uint32_t on_gpu;
    uint32_t wants_area; /* or else the command ring */
    uint32_t bytes;      /* of the area */
};

struct ferry_staging *ferry_staging_create(ferry_comm *comm);

enum ferry_staging_need { FERRY_STAGING_ADDS, FERRY_STAGING_HOST_MEMORY, FERRY_STAGING_GPU_MEMORY };

/* Finds or makes an initiator that has a target at the peer. Under the peer's `setup`. */
int ferry_staging_for_peers_memory(ferry_comm *comm, struct ferry_connection *connection,
                                   enum ferry_staging_need need, uint64_t deadline,
                                   struct ferry_staging_initiator **initiator);

/* Under the peer's `setup`. Registers this rank's regions for the connection, or gives it a local area. */
int ferry_staging_for_own_memory(ferry_comm *comm, struct ferry_connection *connection);

/* Before a region exists that such connections do not reach: gives each a local area, later ones too. */
int ferry_staging_expect(ferry_comm *comm, uint32_t connections);

/* Maps the peer's area on its GPU again, after a suspend. */
int ferry_staging_resume(ferry_comm *comm, const struct ferry_connection *connection, uint64_t deadline);

int ferry_staging_create_loopback(const ferry_comm *comm, size_t thread, struct ferry_loopback *loopback);

/* Free both ends, or only the targets, once they are idle. FERRY_NONE stands for every peer. */
void ferry_staging_free(ferry_comm *comm, int peer);
void ferry_targets_free(ferry_comm *comm, int peer);

ferry_service_fn ferry_serve_staging;

#endif
