/* NCCL's types and operators, as Ferry's. */
#ifndef FERRY_NCCL_ARITHMETIC_H
#define FERRY_NCCL_ARITHMETIC_H

#include "nccl/launch.h"

int ferry_nccl_type(ncclDataType_t datatype, enum ferry_datatype *type);

/* Fills in the collective's reduction, and the factor. */
int ferry_nccl_reduction(ncclRedOp_t op, ncclDataType_t datatype, struct ferry_nccl_operation *operation);

#endif
