/* What the end of a communicator needs of its registered buffers. */
#ifndef FERRY_NCCL_MEMORY_H
#define FERRY_NCCL_MEMORY_H

#include "nccl/comm.h"

/*
 * Starts to end the teams of the windows that are left, each aside: other ranks may have deregistered any of
 * them, and wait for that before they end anything else.
 */
void ferry_nccl_end_windows(ncclComm_t comm);

#endif
