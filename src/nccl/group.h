/* The calling thread's group. Outside one, each of these takes effect at once. */
#ifndef FERRY_NCCL_GROUP_H
#define FERRY_NCCL_GROUP_H

#include "nccl/errand.h"
#include "nccl/launch.h"

/* Takes over the caller's hold on its communicator. */
int ferry_nccl_submit(struct ferry_nccl_operation *operation);

/* Starts it, and waits for it. In a group the wait comes at the end, as does the start of one with `drop`. */
int ferry_nccl_dispatch(struct ferry_nccl_errand *errand);

/* For the status of a call that can be grouped: a failure is its group's too. */
int ferry_nccl_group_note(int status);

void ferry_nccl_group_start(void);
int ferry_nccl_group_end(void);

#define GROUPED_RESULT_OF(status) RESULT_OF(ferry_nccl_group_note(status))

#endif
