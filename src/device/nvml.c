/* NVML, loaded at run time. It sees the GPUs that CUDA_VISIBLE_DEVICES hides from the driver. */
#include "device/driver.h"

#include "base/once.h"
#include "base/symbol.h"
#include "device/gpu.h"

/* From nvml.h, which not every toolkit installs. */
enum { NVML_SUCCESS = 0, NVML_P2P_STATUS_OK = 0, NVML_P2P_CAPS_INDEX_ATOMICS = 3 };

static struct {
    int (*Init)(void);
    int (*DeviceGetHandleByUUID)(const char *uuid, void **device);
    int (*DeviceGetIndex)(void *device, unsigned *index); /* may be NULL */
    int (*DeviceGetP2PStatus)(void *one, void *other, int index, int *status);
} nvml;

static struct ferry_once once;

/* Never shut down: every connection may ask, and a start is slow. */
static int load(void)
{
    const char *missing = NULL;
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "no NVML: %s", dlerror());
    ferry_symbol_find(library, "nvmlInit_v2", &nvml.Init, &missing);
    ferry_symbol_find(library, "nvmlDeviceGetHandleByUUID", &nvml.DeviceGetHandleByUUID, &missing);
    ferry_symbol_find(library, "nvmlDeviceGetP2PStatus", &nvml.DeviceGetP2PStatus, &missing);
    if (missing)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "NVML has no %s", missing);
    ferry_symbol_find(library, "nvmlDeviceGetIndex", &nvml.DeviceGetIndex, &missing);
    const int result = nvml.Init();
    return result == NVML_SUCCESS
               ? FERRY_OK
               : ferry_fail(FERRY_ERR_UNSUPPORTED, "nvmlInit failed with error %d", result);
}

static int query_atomics(const char *own_uuid, const char *peers_uuid, int *answer)
{
    void *own = NULL;
    void *peer = NULL;
    int result = nvml.DeviceGetHandleByUUID(own_uuid, &own);
    if (result == NVML_SUCCESS)
        result = nvml.DeviceGetHandleByUUID(peers_uuid, &peer);
    if (result == NVML_SUCCESS)
        result = nvml.DeviceGetP2PStatus(own, peer, NVML_P2P_CAPS_INDEX_ATOMICS, answer);
    return result == NVML_SUCCESS ? FERRY_OK
                                  : ferry_fail(FERRY_ERR_UNSUPPORTED, "NVML gave error %d", result);
}

bool ferry_nvml_has_peer_atomics(const char *own_uuid, const char *peers_uuid)
{
    int answer = 0;
    if (ferry_once_run(&once, load) == FERRY_OK && query_atomics(own_uuid, peers_uuid, &answer) == FERRY_OK)
        return answer == NVML_P2P_STATUS_OK;
    ferry_log(FERRY_LOG_INFO, "the link to %s counts as one without atomics: %s", peers_uuid,
              ferry_last_error());
    return false;
}

int ferry_nvml_index(const char *uuid)
{
    void *device = NULL;
    unsigned index = 0;
    const bool is_known = ferry_once_run(&once, load) == FERRY_OK && nvml.DeviceGetIndex &&
                          nvml.DeviceGetHandleByUUID(uuid, &device) == NVML_SUCCESS &&
                          nvml.DeviceGetIndex(device, &index) == NVML_SUCCESS;
    return is_known ? (int)index : -1;
}
