/* The last step of making a communicator, which succeeds on all ranks that stay alive or on none. */
#ifndef FERRY_CORE_COMM_COMMIT_H
#define FERRY_CORE_COMM_COMMIT_H

#include "core/comm/start.h"

/* Collective, over the new communicator's own sockets. `status` is this rank's so far. */
int ferry_commit(ferry_comm *comm, const struct ferry_start_params *params, int status);

#endif
