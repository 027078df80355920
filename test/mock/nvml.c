/* A mock libnvidia-ml.so.1. It sees the GPUs of every MOCK_GPU_SET. */
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_FOUND = 6 };
enum { CAPS_INDEX_NVLINK = 2, CAPS_INDEX_ATOMICS = 3, P2P_OK = 0, P2P_NOT_SUPPORTED = 5 };
enum { VERSION_MISMATCH = 25, FABRIC_COMPLETED = 3 };

struct fabric_info {
    unsigned version;
    unsigned cluster[4];
    int status;
    unsigned clique;
    unsigned char state;
    unsigned health;
};

#pragma GCC visibility push(default)
int nvmlInit_v2(void);
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device);
int nvmlDeviceGetP2PStatus(void *one, void *other, int index, int *status);
int nvmlDeviceGetGpuFabricInfoV(void *device, struct fabric_info *info);
int nvmlDeviceGetTopologyCommonAncestor(void *one, void *other, int *level);
#pragma GCC visibility pop

static _Atomic bool started;

static bool is_off(const char *name)
{
    const char *text = getenv(name);
    return text && strcmp(text, "0") == 0;
}

int nvmlInit_v2(void)
{
    started = true;
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **device)
{
    static char prefix[] = "GPU-d00bb11e-";
    if (!started)
        return UNINITIALIZED;
    if (is_off("MOCK_NVML") || strncmp(uuid, prefix, sizeof(prefix) - 1) != 0)
        return NOT_FOUND;
    *device = prefix;
    return SUCCESS;
}

int nvmlDeviceGetP2PStatus(void *one, void *other, int index, int *status)
{
    if (!one || !other || index < 0 || index > CAPS_INDEX_ATOMICS)
        return INVALID_ARGUMENT;
    const bool lacks = is_off("MOCK_PEER_ACCESS") ||
                       (index == CAPS_INDEX_ATOMICS && is_off("MOCK_PEER_ATOMICS")) ||
                       (index == CAPS_INDEX_NVLINK && getenv("MOCK_PCI_ANCESTOR"));
    *status = lacks ? P2P_NOT_SUPPORTED : P2P_OK;
    return SUCCESS;
}

/* Each IMEX domain is a cluster. */
int nvmlDeviceGetGpuFabricInfoV(void *device, struct fabric_info *info)
{
    const char *imex = getenv("MOCK_IMEX");
    const char *clique = getenv("MOCK_CLIQUE");
    if (!device || info->version != (sizeof(*info) | 2U << 24))
        return device ? VERSION_MISMATCH : INVALID_ARGUMENT;
    *info = (struct fabric_info){.version = info->version,
                                 .cluster = {imex ? 1 + (unsigned)strtoul(imex, NULL, 10) : 0},
                                 .clique = clique ? (unsigned)strtoul(clique, NULL, 10) : 0,
                                 .state = FABRIC_COMPLETED};
    return SUCCESS;
}

/* NVLink does not count here, so GPUs that have it are on different sockets. */
int nvmlDeviceGetTopologyCommonAncestor(void *one, void *other, int *level)
{
    const char *ancestor = getenv("MOCK_PCI_ANCESTOR");
    *level = ancestor ? (int)strtol(ancestor, NULL, 10) : 50;
    return one && other ? SUCCESS : INVALID_ARGUMENT;
}
