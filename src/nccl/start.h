/* What start.c shares with grow.c. */
#ifndef FERRY_NCCL_START_H
#define FERRY_NCCL_START_H

#include "nccl/comm.h"

/* As ncclCommInitRankConfig(), for a new rank of a grow. */
int ferry_nccl_join_grow(ncclComm_t *handle, int size, const ncclUniqueId *id, int rank,
                         const ncclConfig_t *config);

/* The end of every job that starts `comm`. `made` is Ferry's communicator, if `status` is FERRY_OK. */
int ferry_nccl_complete_start(ncclComm_t comm, int status, ferry_comm *made);

#endif
