/* What the end of a communicator needs of its registered buffers. */
#ifndef FERRY_NCCL_MEMORY_H
#define FERRY_NCCL_MEMORY_H

#include "nccl/comm.h"

/*
 * Starts an unordered job to end each window that is left. Other ranks may have deregistered any of them, and
 * wait for that before they end anything else.
 */
void ferry_nccl_end_windows(ncclComm_t comm);

#endif
