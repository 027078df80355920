/* Handing collectives, sends and receives to Ferry. */
#ifndef FERRY_NCCL_LAUNCH_H
#define FERRY_NCCL_LAUNCH_H

#include "nccl/comm.h"

struct ferry_nccl_operation {
    ncclComm_t comm; /* which it holds */
    cudaStream_t stream;
    bool is_transfer, is_one_sided; /* neither for a collective */
    union {
        ferry_collective collective;
        ferry_transfer transfer;
        ferry_port_op one_sided;
    };
    uint64_t factor; /* of a pre-multiplied sum; a copy, since the operator may go before the group ends */
    cudaEvent_t launch_event; /* to record before the launch, or NULL */
};

/* Fails if Ferry would refuse the operation. */
int ferry_nccl_check(struct ferry_nccl_operation *operation);

int ferry_nccl_launch_one(struct ferry_nccl_operation *operation);

/* Launches a group: one-sided calls, the collectives in their order, then each communicator's transfers. */
int ferry_nccl_launch_all(struct ferry_nccl_operation *operations, size_t count);

/* ---- arithmetic.c ---- */

int ferry_nccl_type(ncclDataType_t datatype, enum ferry_datatype *type);

/* Fills in the collective's reduction, and the factor. */
int ferry_nccl_reduction(ncclRedOp_t op, ncclDataType_t datatype, struct ferry_nccl_operation *operation);

/* ---- estimate.c ---- */

/* How long the operations would take, in microseconds. */
float ferry_nccl_estimate(const struct ferry_nccl_operation *operations, size_t count);

/* ---- one_sided.c ---- */

/* Launches the one-sided calls that `comm` has among the operations, in their order. */
int ferry_nccl_launch_one_sided(ncclComm_t comm, const struct ferry_nccl_operation *operations, size_t count,
                                cudaStream_t stream);

/* ---- local_ranks.c ---- */

/* Refuses a call whose launch would block on a rank that the thread has not launched yet. */
int ferry_nccl_check_local_rank(const struct ferry_nccl_operation *operation);

#endif
