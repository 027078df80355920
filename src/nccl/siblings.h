/* Ranks of one communicator on GPUs, whose calls one thread launches one after another. */
#ifndef FERRY_NCCL_SIBLINGS_H
#define FERRY_NCCL_SIBLINGS_H

#include "nccl/launch.h"

/* Refuses a call whose launch would wait for a rank that the thread has yet to get to. */
int ferry_nccl_check_among_siblings(const struct ferry_nccl_operation *operation);

#endif
