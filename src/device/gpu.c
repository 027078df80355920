/* Counting GPUs, and querying their properties. */
#include "device/gpu.h"

#include <string.h>

#include "base/placement.h"
#include "base/sized.h"
#include "base/text.h"
#include "device/driver.h"

/* CU_DEVICE_ATTRIBUTE_MPS_ENABLED, which the headers of CUDA 12.0 lack. */
#define ATTRIBUTE_MPS_ENABLED ((CUdevice_attribute)133)

int ferry_gpu_count(int *count)
{
    if (!count)
        return ferry_fail_null("count");
    *count = 0;
    int status = ferry_driver_load();
    if (status == FERRY_OK)
        status = FERRY_CU(DeviceGetCount, count);
    if (status == FERRY_OK && *count == 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "the CUDA driver sees no GPU");
    return status;
}

int ferry_gpu_check_ordinal(int gpu)
{
    int count = 0;
    int status = ferry_gpu_count(&count);
    if (status == FERRY_OK && (gpu < 0 || gpu >= count))
        return ferry_fail(FERRY_ERR_ARGUMENT, "there is no GPU %d; allowed: 0 to %d", gpu, count - 1);
    return status;
}

/* As nvidia-smi writes it. */
static void show_uuid(const CUuuid *uuid, char *text, size_t capacity)
{
    ferry_append(text, capacity, "GPU");
    for (int i = 0; i < 16; i++)
        ferry_append(text, capacity, "%s%02x", i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "",
                     (unsigned char)uuid->bytes[i]);
}

int ferry_gpu_query_sized(int gpu, ferry_gpu_info *info, size_t size)
{
    ferry_gpu_info full = {.numa_node = -1};
    CUuuid uuid;
    size_t memory = 0;
    int status = info ? ferry_gpu_check_ordinal(gpu) : ferry_fail_null("info");
    if (status == FERRY_OK)
        status = FERRY_CU(DeviceGetName, full.name, sizeof(full.name), gpu);
    if (status == FERRY_OK)
        status = FERRY_CU(DeviceGetUuid, &uuid, gpu);
    if (status == FERRY_OK)
        status = FERRY_CU(DeviceTotalMem, &memory, gpu);
    if (status != FERRY_OK)
        return status;
    if (ferry_driver.DeviceGetPCIBusId(full.pci, sizeof(full.pci), gpu) == CUDA_SUCCESS)
        full.numa_node = ferry_pci_numa_node(full.pci);
    show_uuid(&uuid, full.uuid, sizeof(full.uuid));
    full.memory_bytes = memory;
    full.major = ferry_driver_attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    full.minor = ferry_driver_attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    ferry_copy_sized(info, size, &full, sizeof(full));
    return FERRY_OK;
}

bool ferry_gpu_under_mps(int gpu)
{
    return ferry_driver_attribute(gpu, ATTRIBUTE_MPS_ENABLED) != 0;
}

bool ferry_gpu_has_peer_atomics(int gpu, const char *peers_uuid)
{
    const int ordinal = ferry_gpu_ordinal(gpu);
    char own_uuid[48] = "";
    int count = 0;
    ferry_gpu_count(&count);
    for (int other = 0; other < count; other++) {
        CUuuid uuid;
        char text[sizeof(own_uuid)] = "";
        int native = 0;
        if (ferry_driver.DeviceGetUuid(&uuid, other) != CUDA_SUCCESS)
            continue;
        show_uuid(&uuid, other == ordinal ? own_uuid : text, sizeof(text));
        if (strcmp(text, peers_uuid) == 0)
            return ferry_driver.DeviceGetP2PAttribute(&native,
                                                      CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
                                                      ordinal, other) == CUDA_SUCCESS &&
                   native;
    }
    return ferry_nvml_has_peer_atomics(own_uuid, peers_uuid);
}

bool ferry_gpu_has_host_atomics(int gpu)
{
    return ferry_driver_attribute(gpu, CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED) != 0;
}
