/* The calling thread's group. Outside one, each of these takes effect at once. */
#ifndef FERRY_NCCL_GROUP_H
#define FERRY_NCCL_GROUP_H

#include "nccl/async_job.h"
#include "nccl/launch.h"

/* Takes over the caller's hold on its communicator. */
int ferry_nccl_submit(struct ferry_nccl_operation *operation);

/* Starts the job and waits for it. A group defers the wait, and also the start of a job with `drop`. */
int ferry_nccl_dispatch(struct ferry_nccl_async_job *job);

/* Takes the status of a call that can be grouped: a failure fails its group too. */
int ferry_nccl_group_record(int status);

void ferry_nccl_group_start(void);
int ferry_nccl_group_end(void);

/* Unless `microseconds` is NULL, the outermost group's operations do not run, and it gets their time. */
int ferry_nccl_group_end_or_estimate(float *microseconds);

#define GROUPED_RESULT_OF(status) RESULT_OF(ferry_nccl_group_record(status))

#endif
