/* Multicast objects. Their calls came with CUDA 12.1, so the driver may lack them, and the headers too. */
#include <pthread.h>

#include "device/context.h"

#define ATTRIBUTE_MULTICAST ((CUdevice_attribute)132)

enum { SINCE_VERSION = 12010, MINIMUM_GRANULARITY = 0 };

/* CUmulticastObjectProp */
struct properties {
    unsigned devices;
    size_t bytes;
    unsigned long long handle_types, flags;
};

static struct {
    CUresult (*GetGranularity)(size_t *granularity, const struct properties *properties, int which);
    CUresult (*Create)(CUmemGenericAllocationHandle *object, const struct properties *properties);
    CUresult (*AddDevice)(CUmemGenericAllocationHandle object, CUdevice gpu);
    CUresult (*BindMem)(CUmemGenericAllocationHandle object, size_t offset,
                        CUmemGenericAllocationHandle memory, size_t memory_offset, size_t bytes,
                        unsigned long long flags);
    CUresult (*Unbind)(CUmemGenericAllocationHandle object, CUdevice gpu, size_t offset, size_t bytes);
} calls;

static bool has_calls;

#define FIND(name) ferry_driver_find("cuMulticast" #name, SINCE_VERSION, &calls.name)
#define MULTICAST(name, ...) ferry_driver_check(calls.name(__VA_ARGS__), "cuMulticast" #name)

static void find_calls(void)
{
    has_calls = FIND(GetGranularity) && FIND(Create) && FIND(AddDevice) && FIND(BindMem) && FIND(Unbind);
}

static struct properties properties_of(struct ferry_multicast_shape shape)
{
    return (struct properties){shape.members, shape.bytes,
                               shape.by_fabric ? FERRY_BY_FABRIC : FERRY_BY_DESCRIPTOR, 0};
}

int ferry_gpu_multicast_granularity(int gpu, struct ferry_multicast_shape shape, size_t *bytes)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const struct properties properties = properties_of(shape);
    pthread_once(&once, find_calls);
    if (!has_calls)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "the driver has no multicast calls, which came with CUDA 12.1");
    if (!ferry_driver_attribute(gpu, ATTRIBUTE_MULTICAST))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "GPU %d does not support multicast, which takes an NVSwitch",
                          ferry_gpu_ordinal(gpu));
    return FERRY_ON_GPU(gpu, MULTICAST(GetGranularity, bytes, &properties, MINIMUM_GRANULARITY));
}

static int create(struct ferry_multicast_shape shape, uint64_t *object, struct ferry_segment *segment,
                  int *fd)
{
    const struct properties properties = properties_of(shape);
    CUmemGenericAllocationHandle handle = 0;
    int status = MULTICAST(Create, &handle, &properties);
    if (status != FERRY_OK)
        return status;
    *object = handle;
    *segment = (struct ferry_segment){.bytes = shape.bytes, .has_fabric_handle = shape.by_fabric};
    return shape.by_fabric
               ? FERRY_CU(MemExportToShareableHandle, &segment->handle, handle, FERRY_BY_FABRIC, 0)
               : FERRY_CU(MemExportToShareableHandle, fd, handle, FERRY_BY_DESCRIPTOR, 0);
}

int ferry_gpu_multicast_create(int gpu, struct ferry_multicast_shape shape, uint64_t *object,
                               struct ferry_segment *segment, int *fd)
{
    return FERRY_ON_GPU(gpu, create(shape, object, segment, fd));
}

int ferry_gpu_multicast_import(int gpu, const struct ferry_segment *segment, int fd, uint64_t *object)
{
    CUmemGenericAllocationHandle handle = 0;
    const int status = FERRY_ON_GPU(gpu, ferry_driver_import(segment, fd, &handle));
    if (status == FERRY_OK)
        *object = handle;
    return status;
}

int ferry_gpu_multicast_add(int gpu, uint64_t object)
{
    return FERRY_ON_GPU(gpu, MULTICAST(AddDevice, object, ferry_gpu_ordinal(gpu)));
}

static int bind_segment(uint64_t object, const struct ferry_binding *binding)
{
    CUmemGenericAllocationHandle memory = 0;
    int status = FERRY_CU(MemRetainAllocationHandle, &memory, binding->segment);
    if (status != FERRY_OK)
        return status;
    status = MULTICAST(BindMem, object, binding->offset, memory, binding->within, binding->bytes, 0);
    ferry_driver.MemRelease(memory);
    return status;
}

int ferry_gpu_multicast_bind(int gpu, uint64_t object, const struct ferry_binding *binding)
{
    return FERRY_ON_GPU(gpu, bind_segment(object, binding));
}

void ferry_gpu_multicast_unbind(int gpu, uint64_t object, const struct ferry_binding *binding)
{
    FERRY_UNDO_ON_GPU(ferry_context_for_freeing(gpu),
                      MULTICAST(Unbind, object, ferry_gpu_ordinal(gpu), binding->offset, binding->bytes));
}

static int map(int gpu, uint64_t object, size_t bytes, size_t granularity, void **pointer)
{
    CUdeviceptr address = 0;
    int status = FERRY_CU(MemAddressReserve, &address, bytes, granularity, 0, 0);
    if (status != FERRY_OK)
        return status;
    status = ferry_driver_map(gpu, address, bytes, object);
    if (status == FERRY_OK)
        *pointer = (void *)address;
    else
        ferry_driver.MemAddressFree(address, bytes);
    return status;
}

int ferry_gpu_multicast_map(int gpu, uint64_t object, size_t bytes, size_t granularity, void **pointer)
{
    return FERRY_ON_GPU(gpu, map(gpu, object, bytes, granularity, pointer));
}
