/* NVML, loaded at run time. It sees the GPUs that CUDA_VISIBLE_DEVICES hides from the driver. */
#include "device/driver.h"

#include <string.h>

#include "base/once.h"
#include "base/secret.h"
#include "base/symbol.h"
#include "device/gpu.h"

/* From nvml.h, which not every toolkit installs. */
enum { NVML_SUCCESS = 0, NVML_P2P_STATUS_OK = 0, NVML_P2P_STATUS_UNKNOWN = 6 };
enum { NVML_P2P_CAPS_INDEX_WRITE = 1, NVML_P2P_CAPS_INDEX_NVLINK = 2, NVML_P2P_CAPS_INDEX_ATOMICS = 3 };
enum { NVML_TOPOLOGY_SINGLE = 10, NVML_TOPOLOGY_MULTIPLE = 20, NVML_TOPOLOGY_NODE = 40 };
enum { NVML_GPU_FABRIC_STATE_COMPLETED = 3, FABRIC_INFO_VERSION = 2 };

struct fabric_info {
    unsigned version;
    unsigned char cluster[16];
    int status;
    unsigned clique;
    unsigned char state;
    unsigned health;
};

static struct {
    int (*Init)(void);
    int (*DeviceGetHandleByUUID)(const char *uuid, void **device);
    int (*DeviceGetIndex)(void *device, unsigned *index); /* may be NULL */
    int (*DeviceGetP2PStatus)(void *one, void *other, int index, int *status);
    int (*DeviceGetGpuFabricInfo)(void *device, struct fabric_info *info);      /* may be NULL */
    int (*DeviceGetTopologyCommonAncestor)(void *one, void *other, int *level); /* may be NULL */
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
    ferry_symbol_find(library, "nvmlDeviceGetGpuFabricInfoV", &nvml.DeviceGetGpuFabricInfo, &missing);
    ferry_symbol_find(library, "nvmlDeviceGetTopologyCommonAncestor", &nvml.DeviceGetTopologyCommonAncestor,
                      &missing);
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

static enum ferry_p2p_level level_of_ancestor(int ancestor)
{
    return ancestor <= NVML_TOPOLOGY_SINGLE     ? FERRY_P2P_LEVEL_PIX
           : ancestor <= NVML_TOPOLOGY_MULTIPLE ? FERRY_P2P_LEVEL_PXB
           : ancestor <= NVML_TOPOLOGY_NODE     ? FERRY_P2P_LEVEL_PHB
                                                : FERRY_P2P_LEVEL_SYS;
}

static int p2p_status(void *own, void *peer, int index)
{
    int answer = 0;
    return nvml.DeviceGetP2PStatus(own, peer, index, &answer) == NVML_SUCCESS ? answer
                                                                              : NVML_P2P_STATUS_UNKNOWN;
}

int ferry_nvml_check_p2p(const char *own_uuid, const char *peers_uuid, enum ferry_p2p_level most)
{
    static const char *const names[] = {"none", "nvl", "pix", "pxb", "phb", "sys"};
    void *own = NULL;
    void *peer = NULL;
    int ancestor = 0;
    if (ferry_once_run(&once, load) != FERRY_OK ||
        nvml.DeviceGetHandleByUUID(own_uuid, &own) != NVML_SUCCESS ||
        nvml.DeviceGetHandleByUUID(peers_uuid, &peer) != NVML_SUCCESS)
        return FERRY_OK;
    const int nvlink = p2p_status(own, peer, NVML_P2P_CAPS_INDEX_NVLINK);
    if (nvlink == NVML_P2P_STATUS_OK || nvlink == NVML_P2P_STATUS_UNKNOWN)
        return FERRY_OK;
    const int writes = p2p_status(own, peer, NVML_P2P_CAPS_INDEX_WRITE);
    if (writes != NVML_P2P_STATUS_OK && writes != NVML_P2P_STATUS_UNKNOWN)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "the driver gives the two GPUs no peer access");
    if (!nvml.DeviceGetTopologyCommonAncestor ||
        nvml.DeviceGetTopologyCommonAncestor(own, peer, &ancestor) != NVML_SUCCESS ||
        level_of_ancestor(ancestor) <= most)
        return FERRY_OK;
    return ferry_fail(FERRY_ERR_UNSUPPORTED,
                      "the distance between the two GPUs is %s, and FERRY_P2P_LEVEL allows %s",
                      names[level_of_ancestor(ancestor)], names[most]);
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

uint32_t ferry_nvml_nvlink_domain(const char *uuid)
{
    struct fabric_info info = {.version = sizeof(info) | FABRIC_INFO_VERSION << 24};
    struct ferry_token cluster;
    void *device = NULL;
    if (ferry_once_run(&once, load) != FERRY_OK || !nvml.DeviceGetGpuFabricInfo ||
        nvml.DeviceGetHandleByUUID(uuid, &device) != NVML_SUCCESS ||
        nvml.DeviceGetGpuFabricInfo(device, &info) != NVML_SUCCESS ||
        info.state != NVML_GPU_FABRIC_STATE_COMPLETED || info.status != NVML_SUCCESS) {
        ferry_log(FERRY_LOG_INFO, "NVML does not tell the NVLink domain of %s", uuid);
        return 0;
    }
    /* The switches of a single node report a cluster of zeros. */
    memcpy(&cluster, info.cluster, sizeof(cluster));
    if ((cluster.word[0] | cluster.word[1]) == 0)
        return 0;
    return (uint32_t)ferry_token_mac(cluster, &info.clique, sizeof(info.clique)).word[0] | 1U;
}
