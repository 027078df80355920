/* What Ferry lacks. Each is exported all the same, so that programs load, and fails. */
#include "nccl/group.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static ncclResult_t refuse(const char *call)
{
    return ferry_nccl_result(call, ferry_fail_usage("Ferry does not support NCCL's device API"));
}

ncclTeam_t ncclTeamLsa(ncclComm_t comm)
{
    refuse(__func__);
    return (ncclTeam_t){0, 0, 0};
}
NCCL_TWIN(ncclTeamLsa);

ncclTeam_t ncclTeamRail(ncclComm_t comm)
{
    refuse(__func__);
    return (ncclTeam_t){0, 0, 0};
}
NCCL_TWIN(ncclTeamRail);

int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank)
{
    refuse(__func__);
    return -1;
}
NCCL_TWIN(ncclTeamRankToLsa);

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void *requirements, void *device_comm)
{
    return refuse(__func__);
}
NCCL_TWIN(ncclDevCommCreate);

ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void *device_comm)
{
    return refuse(__func__);
}
NCCL_TWIN(ncclDevCommDestroy);

ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam_t team, int barriers, void *handle, void *requirement)
{
    return refuse(__func__);
}
NCCL_TWIN(ncclLsaBarrierCreateRequirement);

ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int barriers, void *handle,
                                             void *requirement)
{
    return refuse(__func__);
}
NCCL_TWIN(ncclGinBarrierCreateRequirement);

ncclResult_t ncclLLA2ACreateRequirement(int blocks, int slots, void *handle, void *requirement)
{
    return refuse(__func__);
}
NCCL_TWIN(ncclLLA2ACreateRequirement);

int ncclLLA2ACalcSlots(int elements, int element_bytes)
{
    refuse(__func__);
    return -1;
}
NCCL_TWIN(ncclLLA2ACalcSlots);

/* The group ends, and as after a simulation none of it runs. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info)
{
    const int status = ferry_nccl_group_record(ferry_fail_usage("Ferry does not estimate a group's time"));
    const ncclResult_t result = RESULT_OF(status);
    ferry_nccl_group_end();
    return result;
}
NCCL_TWIN(ncclGroupSimulateEnd);
