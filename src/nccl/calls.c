/* The collectives, and send and receive. */
#include "nccl/coll_config.h"
#include "nccl/group.h"

static int collective(enum ferry_collective_kind kind, const void *sendbuff, void *recvbuff, size_t count,
                      ncclDataType_t datatype, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                      const ncclCollConfig_t *config)
{
    struct ferry_nccl_operation operation = {
        comm, stream,
        .collective = {.kind = kind, .root = root, .input = sendbuff, .output = recvbuff, .count = count}};
    int status = ferry_nccl_comm_hold(comm, FERRY_NCCL_READY);
    if (status != FERRY_OK)
        return status;
    status = ferry_nccl_type(datatype, &operation.collective.type);
    if (status == FERRY_OK)
        status = ferry_nccl_reduction(op, datatype, &operation);
    if (status == FERRY_OK)
        status = ferry_nccl_check_rank(comm, "root", root);
    if (status == FERRY_OK && config)
        status = ferry_nccl_configure(config, &operation);
    /* In NCCL, an empty collective does not even wait for the other ranks. */
    if (status == FERRY_OK && count > 0)
        return ferry_nccl_submit(&operation);
    if (status == FERRY_OK)
        status = ferry_nccl_record_launches(&operation, 1);
    ferry_nccl_comm_release(comm);
    return status;
}

static int transfer(bool receives, void *data, size_t count, ncclDataType_t datatype, int peer,
                    ncclComm_t comm, cudaStream_t stream)
{
    struct ferry_nccl_operation operation = {comm, stream, true, .transfer = {peer, receives, data, 0}};
    enum ferry_datatype type = FERRY_U8;
    int status = ferry_nccl_comm_hold(comm, FERRY_NCCL_READY);
    if (status != FERRY_OK)
        return status;
    status = ferry_nccl_type(datatype, &type);
    if (status == FERRY_OK)
        status = ferry_nccl_check_rank(comm, "peer", peer);
    if (status == FERRY_OK && count > 0 && !data)
        status = ferry_fail_null(receives ? "recvbuff" : "sendbuff");
    if (status == FERRY_OK &&
        __builtin_mul_overflow(count, ferry_datatype_bytes(type), &operation.transfer.bytes))
        status = ferry_fail(FERRY_ERR_LIMIT, "count is %zu; a buffer holds at most 64 TiB", count);
    if (status == FERRY_OK)
        return ferry_nccl_submit(&operation);
    ferry_nccl_comm_release(comm);
    return status;
}

/* For the calls whose other parameters have these names. */
#define CONFIGURED(kind, op, root, config) \
    GROUPED_RESULT_OF(collective(kind, sendbuff, recvbuff, count, datatype, op, root, comm, stream, config))
#define COLLECTIVE(kind, op, root) CONFIGURED(kind, op, root, NULL)

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return COLLECTIVE(FERRY_ALLREDUCE, op, 0);
}
NCCL_TWIN(ncclAllReduce);

ncclResult_t ncclAllReduceConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config)
{
    return CONFIGURED(FERRY_ALLREDUCE, op, 0, config);
}
NCCL_TWIN(ncclAllReduceConfig);

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    return COLLECTIVE(FERRY_REDUCE, op, root);
}
NCCL_TWIN(ncclReduce);

ncclResult_t ncclReduceConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t *config)
{
    return CONFIGURED(FERRY_REDUCE, op, root, config);
}
NCCL_TWIN(ncclReduceConfig);

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return COLLECTIVE(FERRY_REDUCE_SCATTER, op, 0);
}
NCCL_TWIN(ncclReduceScatter);

ncclResult_t ncclReduceScatterConfig(const void *sendbuff, void *recvbuff, size_t count,
                                     ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t *config)
{
    return CONFIGURED(FERRY_REDUCE_SCATTER, op, 0, config);
}
NCCL_TWIN(ncclReduceScatterConfig);

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           int root, ncclComm_t comm, cudaStream_t stream)
{
    return COLLECTIVE(FERRY_BROADCAST, ncclSum, root);
}
NCCL_TWIN(ncclBroadcast);

ncclResult_t ncclBroadcastConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                 int root, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config)
{
    return CONFIGURED(FERRY_BROADCAST, ncclSum, root, config);
}
NCCL_TWIN(ncclBroadcastConfig);

ncclResult_t ncclBcast(void *buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream)
{
    return GROUPED_RESULT_OF(
        collective(FERRY_BROADCAST, buff, buff, count, datatype, ncclSum, root, comm, stream, NULL));
}
NCCL_TWIN(ncclBcast);

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream)
{
    return COLLECTIVE(FERRY_ALLGATHER, ncclSum, 0);
}
NCCL_TWIN(ncclAllGather);

ncclResult_t ncclAllGatherConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                 ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config)
{
    return CONFIGURED(FERRY_ALLGATHER, ncclSum, 0, config);
}
NCCL_TWIN(ncclAllGatherConfig);

ncclResult_t ncclAlltoAll(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                          ncclComm_t comm, cudaStream_t stream)
{
    return COLLECTIVE(FERRY_ALLTOALL, ncclSum, 0);
}
NCCL_TWIN(ncclAlltoAll);

ncclResult_t ncclAlltoAllConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config)
{
    return CONFIGURED(FERRY_ALLTOALL, ncclSum, 0, config);
}
NCCL_TWIN(ncclAlltoAllConfig);

ncclResult_t ncclGather(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, int root,
                        ncclComm_t comm, cudaStream_t stream)
{
    return COLLECTIVE(FERRY_GATHER, ncclSum, root);
}
NCCL_TWIN(ncclGather);

ncclResult_t ncclGatherConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                              int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config)
{
    return CONFIGURED(FERRY_GATHER, ncclSum, root, config);
}
NCCL_TWIN(ncclGatherConfig);

ncclResult_t ncclScatter(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                         int root, ncclComm_t comm, cudaStream_t stream)
{
    return COLLECTIVE(FERRY_SCATTER, ncclSum, root);
}
NCCL_TWIN(ncclScatter);

ncclResult_t ncclScatterConfig(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                               int root, ncclComm_t comm, cudaStream_t stream, const ncclCollConfig_t *config)
{
    return CONFIGURED(FERRY_SCATTER, ncclSum, root, config);
}
NCCL_TWIN(ncclScatterConfig);

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return GROUPED_RESULT_OF(transfer(false, (void *)sendbuff, count, datatype, peer, comm, stream));
}
NCCL_TWIN(ncclSend);

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return GROUPED_RESULT_OF(transfer(true, recvbuff, count, datatype, peer, comm, stream));
}
NCCL_TWIN(ncclRecv);
