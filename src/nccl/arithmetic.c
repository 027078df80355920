/* NCCL's types and operators, as Ferry's. */
#include "nccl/launch.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_OPERATORS = 1 << 16 };

int ferry_nccl_type(ncclDataType_t datatype, enum ferry_datatype *type)
{
    static const enum ferry_datatype types[ncclNumTypes] = {
        [ncclInt8] = FERRY_I8,       [ncclUint8] = FERRY_U8,        [ncclInt32] = FERRY_I32,
        [ncclUint32] = FERRY_U32,    [ncclInt64] = FERRY_I64,       [ncclUint64] = FERRY_U64,
        [ncclFloat16] = FERRY_F16,   [ncclFloat32] = FERRY_F32,     [ncclFloat64] = FERRY_F64,
        [ncclBfloat16] = FERRY_BF16, [ncclFloat8e4m3] = FERRY_E4M3, [ncclFloat8e5m2] = FERRY_E5M2,
    };
    if ((unsigned)datatype >= ncclNumTypes)
        return ferry_fail(FERRY_ERR_ARGUMENT, "datatype is %d; allowed: 0 to %d", (int)datatype,
                          ncclNumTypes - 1);
    *type = types[datatype];
    return FERRY_OK;
}

static struct ferry_nccl_operator *operator_of(ncclComm_t comm, ncclRedOp_t op)
{
    for (unsigned i = 0; i < comm->operator_count; i++)
        if (comm->operators[i].handle == op)
            return &comm->operators[i];
    return NULL;
}

static int find_operator(ncclComm_t comm, ncclRedOp_t op, struct ferry_nccl_operator **found)
{
    *found = operator_of(comm, op);
    if (!*found)
        return ferry_fail(
            FERRY_ERR_ARGUMENT,
            "op is %d, which is no operator that was created on this communicator and not destroyed",
            (int)op);
    return FERRY_OK;
}

int ferry_nccl_reduction(ncclRedOp_t op, ncclDataType_t datatype, struct ferry_nccl_operation *operation)
{
    static const enum ferry_reduction reductions[ncclNumOps] = {[ncclSum] = FERRY_SUM,
                                                                [ncclProd] = FERRY_PRODUCT,
                                                                [ncclMax] = FERRY_MAX,
                                                                [ncclMin] = FERRY_MIN,
                                                                [ncclAvg] = FERRY_AVERAGE};
    struct ferry_nccl_operator *created = NULL;
    if ((unsigned)op < ncclNumOps) {
        operation->collective.reduction = reductions[op];
        return FERRY_OK;
    }
    const int status = find_operator(operation->comm, op, &created);
    if (status != FERRY_OK)
        return status;
    if (created->datatype != datatype)
        return ferry_fail(FERRY_ERR_ARGUMENT, "op was created for datatype %d, and the call has %d",
                          (int)created->datatype, (int)datatype);
    operation->collective.reduction = FERRY_PREMULTIPLIED_SUM;
    operation->collective.factor = created->factor_at;
    operation->collective.factor_on_stream = created->factor_at != NULL;
    operation->factor = created->factor;
    return FERRY_OK;
}

/* A handle recurs only after 2^31 others, so a stale one, or another communicator's, is refused. */
static ncclRedOp_t new_handle(ncclComm_t comm)
{
    static _Atomic uint64_t created;
    ncclRedOp_t handle;
    do
        handle = (ncclRedOp_t)(ncclNumOps + created++ % (INT_MAX - ncclNumOps));
    while (operator_of(comm, handle));
    return handle;
}

static int add_operator(ncclComm_t comm, struct ferry_nccl_operator added, ncclRedOp_t *op)
{
    if (comm->operator_count == MOST_OPERATORS)
        return ferry_fail(FERRY_ERR_LIMIT, "a communicator has at most %d operators", MOST_OPERATORS);
    struct ferry_nccl_operator *grown = realloc(comm->operators, (comm->operator_count + 1) * sizeof(*grown));
    if (!grown)
        return ferry_fail_memory("an operator");
    comm->operators = grown;
    *op = added.handle = new_handle(comm);
    grown[comm->operator_count++] = added;
    return FERRY_OK;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm)
{
    struct ferry_nccl_operator added = {.datatype = datatype,
                                        .factor_at = residence == ncclScalarDevice ? scalar : NULL};
    enum ferry_datatype type = FERRY_U8;
    int status = op && scalar ? ferry_nccl_type(datatype, &type) : ferry_fail_null(op ? "scalar" : "op");
    if (status == FERRY_OK && (unsigned)residence > ncclScalarHostImmediate)
        status =
            ferry_fail(FERRY_ERR_ARGUMENT,
                       "residence is %d; allowed: ncclScalarDevice, ncclScalarHostImmediate", (int)residence);
    if (status == FERRY_OK)
        status = ferry_nccl_comm_hold(comm, FERRY_NCCL_READY);
    if (status != FERRY_OK)
        return RESULT_OF(status);
    if (!added.factor_at)
        memcpy(&added.factor, scalar, ferry_datatype_bytes(type));
    status = add_operator(comm, added, op);
    ferry_nccl_comm_release(comm);
    return RESULT_OF(status);
}
NCCL_TWIN(ncclRedOpCreatePreMulSum);

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm)
{
    struct ferry_nccl_operator *created = NULL;
    int status = ferry_nccl_comm_hold(comm, FERRY_NCCL_STARTED);
    if (status != FERRY_OK)
        return RESULT_OF(status);
    status = find_operator(comm, op, &created);
    if (status == FERRY_OK)
        *created = comm->operators[--comm->operator_count];
    ferry_nccl_comm_release(comm);
    return RESULT_OF(status);
}
NCCL_TWIN(ncclRedOpDestroy);
