/* The mock driver's cuInit and device queries. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "test/mock/calls.h"

/* The headers of CUDA 12.0 lack these. */
enum { ATTRIBUTE_FABRIC_SUPPORTED = 128, ATTRIBUTE_MULTICAST_SUPPORTED = 132, ATTRIBUTE_MPS_ENABLED = 133 };

struct machine machine;
static bool forked;

bool is_gpu(int gpu)
{
    return gpu >= 0 && gpu < machine.gpus;
}

static int setting(const char *name, int otherwise, int most)
{
    const char *text = getenv(name);
    char *end = NULL;
    if (!text || !*text)
        return otherwise;
    const long value = strtol(text, &end, 10);
    if (*end || value < 0 || value > most)
        violation("%s is \"%s\"; allowed: 0 to %d", name, text, most);
    return (int)value;
}

/* The child of a process that has started CUDA cannot use it. */
static void reset_after_fork(void)
{
    forked = true;
    machine.started = false;
    pthread_mutex_init(&lock, NULL);
}

CALL(Init, 2000, NEEDS_NOTHING, (unsigned flags), (flags))
{
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(!forked, NOT_INITIALIZED);
    if (machine.started)
        return CUDA_SUCCESS;
    const char *loading = getenv("CUDA_MODULE_LOADING");
    machine = (struct machine){.gpus = setting("MOCK_GPUS", 1, MOST_GPUS),
                               .gpu_set = setting("MOCK_GPU_SET", 0, INT_MAX),
                               .node = setting("MOCK_NODE", 0, INT_MAX),
                               .imex = setting("MOCK_IMEX", NO_IMEX, INT_MAX),
                               .clique = setting("MOCK_CLIQUE", 0, INT_MAX),
                               .peer_access = setting("MOCK_PEER_ACCESS", 1, 1),
                               .peer_stores = setting("MOCK_PEER_STORES", 1, 1),
                               .peer_routing = setting("MOCK_PEER_ROUTING", 1, 1),
                               .peer_atomics = setting("MOCK_PEER_ATOMICS", 1, 1),
                               .multimem = setting("MOCK_MULTIMEM", 1, 1),
                               .dmabuf = setting("MOCK_DMABUF", 1, 1),
                               .write_ordering = setting("MOCK_WRITE_ORDERING", 100, 200),
                               .multicast_mib = setting("MOCK_MULTICAST", 0, 512),
                               .switch_slots = setting("MOCK_SWITCH_SLOTS", 128, INT_MAX),
                               .death_faults = setting("MOCK_DEATH_FAULTS", 1, 1),
                               .eager = loading && strcmp(loading, "EAGER") == 0};
    REQUIRE(machine.gpus > 0, NO_DEVICE);
    pthread_atfork(NULL, NULL, reset_after_fork);
    machine.started = true;
    return CUDA_SUCCESS;
}

CALL(DeviceGetCount, 2000, NEEDS_INIT, (int *count), (count))
{
    *count = machine.gpus;
    return CUDA_SUCCESS;
}

CALL(DeviceGetName, 2000, NEEDS_INIT, (char *name, int capacity, CUdevice gpu), (name, capacity, gpu))
{
    REQUIRE(is_gpu(gpu), INVALID_DEVICE);
    REQUIRE(capacity > 0, INVALID_VALUE);
    snprintf(name, (size_t)capacity, "Mock GPU");
    return CUDA_SUCCESS;
}

CALL(DeviceGetUuid, 11040, NEEDS_INIT, (CUuuid * uuid, CUdevice gpu), (uuid, gpu))
{
    REQUIRE(is_gpu(gpu), INVALID_DEVICE);
    const int words[] = {0x1eb10bd0, machine.gpu_set, machine.node, gpu};
    memcpy(uuid, words, sizeof(*uuid));
    return CUDA_SUCCESS;
}

CALL(DeviceGetPCIBusId, 4010, NEEDS_INIT, (char *id, int capacity, CUdevice gpu), (id, capacity, gpu))
{
    REQUIRE(is_gpu(gpu), INVALID_DEVICE);
    REQUIRE(capacity > 0, INVALID_VALUE);
    /* A domain that no real device is in, so that sysfs knows nothing about it. */
    snprintf(id, (size_t)capacity, "D0B1:%02X:00.0", gpu + 1);
    return CUDA_SUCCESS;
}

CALL(DeviceTotalMem, 3020, NEEDS_INIT, (size_t * bytes, CUdevice gpu), (bytes, gpu))
{
    REQUIRE(is_gpu(gpu), INVALID_DEVICE);
    *bytes = GPU_BYTES;
    return CUDA_SUCCESS;
}

CALL(DeviceGetAttribute, 2000, NEEDS_INIT, (int *value, CUdevice_attribute which, CUdevice gpu),
     (value, which, gpu))
{
    static const int values[ATTRIBUTE_MPS_ENABLED + 1] = {
        [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = 9,
        [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 132,
        [CU_DEVICE_ATTRIBUTE_MAX_PITCH] = INT_MAX,
        [CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY] = 1,
        [CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING] = 1,
        [CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY] = 1,
        [CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS] = 1,
        [CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM] = 1,
        [CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED] = 1,
        [CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED] = 1,
        [CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED] = 1,
        [CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED] = 1,
        [CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES] = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        [CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS] = 1,
        [CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED] = 1,
        [ATTRIBUTE_FABRIC_SUPPORTED] = 1,
        [ATTRIBUTE_MPS_ENABLED] = 1,
    };
    REQUIRE(is_gpu(gpu), INVALID_DEVICE);
    REQUIRE(which > 0 && (size_t)which < sizeof(values) / sizeof(values[0]), INVALID_VALUE);
    *value = which == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED                 ? machine.dmabuf
             : (int)which == ATTRIBUTE_MULTICAST_SUPPORTED                  ? machine.multicast_mib > 0
             : which == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING ? machine.write_ordering
                                                                            : values[which];
    return CUDA_SUCCESS;
}

CALL(DeviceCanAccessPeer, 4000, NEEDS_INIT, (int *can, CUdevice gpu, CUdevice peer), (can, gpu, peer))
{
    REQUIRE(is_gpu(gpu) && is_gpu(peer), INVALID_DEVICE);
    *can = gpu != peer && machine.peer_access;
    return CUDA_SUCCESS;
}

CALL(DeviceGetP2PAttribute, 8000, NEEDS_INIT,
     (int *value, CUdevice_P2PAttribute which, CUdevice gpu, CUdevice peer), (value, which, gpu, peer))
{
    REQUIRE(is_gpu(gpu) && is_gpu(peer) && gpu != peer, INVALID_DEVICE);
    REQUIRE(value && which > 0 && which <= CU_DEVICE_P2P_ATTRIBUTE_CUDA_ARRAY_ACCESS_SUPPORTED,
            INVALID_VALUE);
    if (which == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED)
        *value = machine.peer_access && machine.peer_atomics;
    else
        *value = machine.peer_access && which != CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK;
    return CUDA_SUCCESS;
}
