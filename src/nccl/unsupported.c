/* What Ferry lacks. Each is exported all the same, so that programs load, and fails. */
#include "nccl/result.h"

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

/* Ferry authenticates its sockets, but does not encrypt them. */
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config)
{
    if (!config)
        return RESULT_OF(ferry_fail_null("config"));
    if (config->size < sizeof(*config) || config->magic != NCCL_CONFIG_MAGIC)
        return RESULT_OF(
            ferry_fail(FERRY_ERR_ARGUMENT, "the config is not from NCCL_ENCRYPTION_CONFIG_INITIALIZER"));
    if (config->mode == NCCL_ENCRYPTION_MODE_PSK)
        return RESULT_OF(ferry_fail_usage("Ferry does not support encryption"));
    return config->mode == NCCL_ENCRYPTION_MODE_NONE
               ? ncclSuccess
               : RESULT_OF(ferry_fail(FERRY_ERR_ARGUMENT,
                                      "the config's mode is %d; allowed: NCCL_ENCRYPTION_MODE_NONE",
                                      config->mode));
}
NCCL_TWIN(ncclSetEncryption);
