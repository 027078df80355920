/* Limits on a group that has several GPU ranks of one communicator, which one thread launches in turn. */
#ifndef FERRY_NCCL_LOCAL_RANKS_H
#define FERRY_NCCL_LOCAL_RANKS_H

#include "nccl/launch.h"

/* Refuses a call whose launch would block on a rank that the thread has not launched yet. */
int ferry_nccl_check_local_rank(const struct ferry_nccl_operation *operation);

#endif
