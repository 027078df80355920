/* Setting up staging: this rank's staging initiators (staging.c), and its staging targets for the peers'
 * (targets.c). */
#ifndef FERRY_CORE_STAGING_STAGING_H
#define FERRY_CORE_STAGING_STAGING_H

#include "core/connection/connection.h"
#include "core/state/requests.h"
#include "proxy/staging/initiator.h"

enum ferry_staging_need { FERRY_STAGING_ADDS, FERRY_STAGING_HOST_MEMORY, FERRY_STAGING_GPU_MEMORY };

/* Under the peer's `setup`. Finds or makes a staging initiator that has a staging target there. */
int ferry_staging_for_peers_memory(ferry_comm *comm, struct ferry_connection *connection,
                                   enum ferry_staging_need need, uint64_t deadline,
                                   struct ferry_staging_initiator **initiator);

/* Under the peer's `setup`. Registers this rank's regions for the connection, or gives it a local area. */
int ferry_staging_for_own_memory(ferry_comm *comm, struct ferry_connection *connection);

/* Bits for the connections that do not reach some memory: one for each iface, and this for the rest. */
#define FERRY_MAPS_NO_GPU_MEMORY (1U << 31)

/* Before a region with such memory exists: gives a local area to all of those, and to those to come. */
int ferry_staging_expect(ferry_comm *comm, uint32_t connections);

int ferry_staging_create_loopback(const ferry_comm *comm, size_t thread, struct ferry_loopback *loopback);

/* Whether it is the command ring or the area of one of that peer's staging targets. */
bool ferry_targets_have(ferry_comm *comm, int peer, const struct ferry_buffer *buffer);

/* Those of one peer, or with FERRY_NONE all, once nothing moves there. */
void ferry_initiators_free(ferry_comm *comm, int peer);
void ferry_targets_free(ferry_comm *comm, int peer);

ferry_service_fn ferry_serve_staging;

#endif
