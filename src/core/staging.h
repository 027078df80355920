/* Setting up staging: this rank's stages (staging.c), and its desks for the peers' (desks.c). */
#ifndef FERRY_CORE_STAGING_H
#define FERRY_CORE_STAGING_H

#include "core/connection.h"
#include "core/requests.h"
#include "proxy/stage.h"

/* Under the peer's `setup`. Finds or makes a stage that has a desk, for memory that may be on the peer's GPU.
 */
int ferry_staging_for_peers_memory(ferry_comm *comm, struct ferry_connection *connection, bool on_gpu,
                                   uint64_t deadline, struct ferry_stage **stage);

/* Under the peer's `setup`. Gives the connection a local area, if this rank's regions need one there. */
int ferry_staging_for_own_memory(ferry_comm *comm, struct ferry_connection *connection);

/* Before a region in GPU memory exists: the same for all connections, and for those to come. */
int ferry_staging_expect_gpu_memory(ferry_comm *comm);

int ferry_staging_create_mover(const ferry_comm *comm, struct ferry_mover *mover);

/* For the end of a communicator, once nothing moves. */
void ferry_stages_free(ferry_comm *comm);
void ferry_desks_free(ferry_comm *comm);

ferry_serve_fn ferry_serve_desk;

#endif
