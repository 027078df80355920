/* Limits on a group that has several GPU ranks of one communicator, which one thread launches in turn. */
#include "nccl/launch.h"

#include "device/kernel.h"

/* An all-to-all in place takes two kernels for each 32 KiB, and launches block at about a thousand. */
enum { LONGEST_PART_IN_PLACE = 4 << 20 };

/* A call on pageable memory returns only once it has run. */
static int check_memory(ncclComm_t comm, const void *data)
{
    enum ferry_residence residence = FERRY_RESIDES_ON_GPU;
    const int status = data ? ferry_gpu_find_residence(comm->context, data, &residence) : FERRY_OK;
    if (status != FERRY_OK || residence != FERRY_RESIDES_PAGEABLE)
        return status;
    return ferry_fail_usage("%p is pageable memory, which a group with several ranks of one communicator "
                            "cannot take; use GPU or pinned memory",
                            data);
}

static int check_launches(ncclComm_t comm, const ferry_collective *call)
{
    ferry_coll_info info;
    if (call->kind != FERRY_ALLTOALL || call->input != call->output ||
        call->count * ferry_datatype_bytes(call->type) <= LONGEST_PART_IN_PLACE)
        return FERRY_OK;
    const int status = ferry_coll_query(comm->coll, &info);
    if (status != FERRY_OK || info.islands == 1)
        return status;
    return ferry_fail_usage(
        "in a group with several ranks of one communicator, an all-to-all in place between "
        "islands takes parts of at most 4 MiB; use two buffers");
}

int ferry_nccl_check_local_rank(const struct ferry_nccl_operation *operation)
{
    ncclComm_t comm = operation->comm;
    if (operation->is_one_sided)
        return FERRY_OK;
    if (operation->is_transfer)
        return operation->transfer.bytes > 0 ? check_memory(comm, operation->transfer.data) : FERRY_OK;
    const ferry_collective *call = &operation->collective;
    const bool is_root = call->root == comm->rank;
    int status = check_launches(comm, call);
    if (status == FERRY_OK && (is_root || (call->kind != FERRY_BROADCAST && call->kind != FERRY_SCATTER)))
        status = check_memory(comm, call->input);
    if (status == FERRY_OK && (is_root || (call->kind != FERRY_REDUCE && call->kind != FERRY_GATHER)))
        status = check_memory(comm, call->output);
    if (status == FERRY_OK && call->factor_on_stream)
        status = check_memory(comm, call->factor);
    return status;
}
