/* What Ferry lacks. Each is exported all the same, so that programs load, and fails. */
#include "nccl/group.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define REFUSED_FOR(lack, type, value, name, ...)                    \
    type name(__VA_ARGS__)                                           \
    {                                                                \
        RESULT_OF(ferry_fail_usage("Ferry does not support " lack)); \
        return value;                                                \
    }                                                                \
    NCCL_TWIN(name)

#define LACKS(lack, name, ...) REFUSED_FOR(lack, ncclResult_t, ncclInvalidUsage, name, __VA_ARGS__)
#define REFUSED(...) REFUSED_FOR("NCCL's device API", __VA_ARGS__)

LACKS("growing a communicator", ncclCommGetUniqueId, ncclComm_t comm, ncclUniqueId *id);
LACKS("growing a communicator", ncclCommGrow, ncclComm_t comm, int nranks, const ncclUniqueId *id, int rank,
      ncclComm_t *newcomm, ncclConfig_t *config);

LACKS("one-sided calls", ncclPutSignal, const void *localbuff, size_t count, ncclDataType_t datatype,
      int peer, ncclWindow_t win, size_t offset, int signal, int context, unsigned flags, ncclComm_t comm,
      cudaStream_t stream);
LACKS("one-sided calls", ncclSignal, int peer, int signal, int context, unsigned flags, ncclComm_t comm,
      cudaStream_t stream);
LACKS("one-sided calls", ncclWaitSignal, int count, ncclWaitSignalDesc_t *waits, ncclComm_t comm,
      cudaStream_t stream);

LACKS("suspending a communicator", ncclCommSuspend, ncclComm_t comm, int flags);
LACKS("suspending a communicator", ncclCommResume, ncclComm_t comm);
LACKS("suspending a communicator", ncclCommMemStats, ncclComm_t comm, ncclCommMemStat_t stat,
      uint64_t *value);

LACKS("this query", ncclCommQueryProperties, ncclComm_t comm, ncclCommProperties_t *properties);
LACKS("this query", ncclWinGetUserPtr, ncclComm_t comm, ncclWindow_t win, void **pointer);
LACKS("this query", ncclGetPeerDevicePointer, ncclWindow_t win, size_t offset, int peer, void **pointer);
LACKS("this query", ncclGetLsaDevicePointer, ncclWindow_t win, size_t offset, int lsa_rank, void **pointer);
LACKS("this query", ncclGetLsaMultimemDevicePointer, ncclWindow_t win, size_t offset, void **pointer);

LACKS("encryption", ncclSetEncryption, const ncclEncryptionConfig_t *config);

LACKS("NCCL's parameter registry", ncclParamBind, ncclParamHandle_t *handle, const char *key);
LACKS("NCCL's parameter registry", ncclParamGetStr, ncclParamHandle_t handle, const char **value);
LACKS("NCCL's parameter registry", ncclParamGet, ncclParamHandle_t handle, void *value, int capacity,
      int *length);
LACKS("NCCL's parameter registry", ncclParamGetParameter, const char *key, const char **value, int *length);
LACKS("NCCL's parameter registry", ncclParamGetAllParameterKeys, const char ***keys, int *count);
LACKS("NCCL's parameter registry", ncclParamGetI8, ncclParamHandle_t handle, int8_t *value);
LACKS("NCCL's parameter registry", ncclParamGetI16, ncclParamHandle_t handle, int16_t *value);
LACKS("NCCL's parameter registry", ncclParamGetI32, ncclParamHandle_t handle, int32_t *value);
LACKS("NCCL's parameter registry", ncclParamGetI64, ncclParamHandle_t handle, int64_t *value);
LACKS("NCCL's parameter registry", ncclParamGetU8, ncclParamHandle_t handle, uint8_t *value);
LACKS("NCCL's parameter registry", ncclParamGetU16, ncclParamHandle_t handle, uint16_t *value);
LACKS("NCCL's parameter registry", ncclParamGetU32, ncclParamHandle_t handle, uint32_t *value);
LACKS("NCCL's parameter registry", ncclParamGetU64, ncclParamHandle_t handle, uint64_t *value);

REFUSED_FOR("NCCL's parameter registry", void, , ncclParamDumpAll, void);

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
REFUSED(ncclTeam_t, (ncclTeam_t){0}, ncclTeamCft, ncclComm_t comm, int mode);
REFUSED(ncclTeam_t, (ncclTeam_t){0}, ncclTeamCftMultimem, ncclComm_t comm);
REFUSED(ncclResult_t, ncclInvalidUsage, ncclGinOutboxCreateRequirement, int blocks, int size_log2,
        void *handle, void *requirement);
REFUSED(ncclResult_t, ncclInvalidUsage, ncclGinInboxA2ACreateRequirement, ncclTeam_t team, int blocks,
        int size_log2, void *handle, void *requirement);
REFUSED(ncclResult_t, ncclInvalidUsage, ncclGetMultimemDevicePointer, ncclWindow_t win, size_t offset,
        ncclMultimemHandle_t multimem, void **pointer);
REFUSED(ncclResult_t, ncclInvalidUsage, ncclGetMultimemDeviceLeInfo, ncclWindow_t win, size_t offset,
        uint32_t *id, size_t *id_offset);
REFUSED(ncclResult_t, ncclInvalidUsage, ncclGetCftDeviceLeInfo, ncclWindow_t win, size_t offset, int peer,
        ncclTeam_t team, uint32_t *id, size_t *id_offset);
REFUSED(ncclResult_t, ncclInvalidUsage, ncclGetPeerDeviceLeInfo, ncclWindow_t win, size_t offset, int peer,
        uint32_t *id, size_t *id_offset);

/* The group ends, and as after a simulation none of it runs. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info)
{
    const int status = ferry_nccl_group_record(ferry_fail_usage("Ferry does not estimate a group's time"));
    const ncclResult_t result = RESULT_OF(status);
    ferry_nccl_group_end();
    return result;
}
NCCL_TWIN(ncclGroupSimulateEnd);
