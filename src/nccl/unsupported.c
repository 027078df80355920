/* What Ferry lacks. Each is exported all the same, so that programs load, and fails. */
#include "nccl/group.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define REFUSED(type, value, name, ...)                                          \
    type name(__VA_ARGS__)                                                       \
    {                                                                            \
        RESULT_OF(ferry_fail_usage("Ferry does not support NCCL's device API")); \
        return value;                                                            \
    }                                                                            \
    NCCL_TWIN(name)

REFUSED(ncclTeam_t, (ncclTeam_t){0}, ncclTeamLsa, ncclComm_t comm);
REFUSED(ncclTeam_t, (ncclTeam_t){0}, ncclTeamRail, ncclComm_t comm);
REFUSED(int, -1, ncclTeamRankToLsa, ncclComm_t comm, ncclTeam_t team, int rank);
REFUSED(ncclResult_t, ncclInvalidUsage, ncclDevCommCreate, ncclComm_t comm, const void *requirements,
        void *device_comm);
REFUSED(ncclResult_t, ncclInvalidUsage, ncclDevCommDestroy, ncclComm_t comm, const void *device_comm);
REFUSED(ncclResult_t, ncclInvalidUsage, ncclLsaBarrierCreateRequirement, ncclTeam_t team, int barriers,
        void *handle, void *requirement);
REFUSED(ncclResult_t, ncclInvalidUsage, ncclGinBarrierCreateRequirement, ncclComm_t comm, ncclTeam_t team,
        int barriers, void *handle, void *requirement);
REFUSED(ncclResult_t, ncclInvalidUsage, ncclLLA2ACreateRequirement, int blocks, int slots, void *handle,
        void *requirement);
REFUSED(int, -1, ncclLLA2ACalcSlots, int elements, int element_bytes);

/* The group ends, and as after a simulation none of it runs. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info)
{
    const int status = ferry_nccl_group_record(ferry_fail_usage("Ferry does not estimate a group's time"));
    const ncclResult_t result = RESULT_OF(status);
    ferry_nccl_group_end();
    return result;
}
NCCL_TWIN(ncclGroupSimulateEnd);
