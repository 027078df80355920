/* Creating, exporting and mapping VMM memory. */
#include "base/rounding.h"
#include "device/context.h"

/* The headers of CUDA 12.0 lack it. */
#define ATTRIBUTE_FABRIC_HANDLES ((CUdevice_attribute)128)

int ferry_driver_map(int gpu, CUdeviceptr address, size_t bytes, CUmemGenericAllocationHandle handle)
{
    const CUmemAccessDesc access = ferry_driver_full_access(gpu);
    int status = FERRY_CU(MemMap, address, bytes, 0, handle, 0);
    if (status == FERRY_OK) {
        status = FERRY_CU(MemSetAccess, address, bytes, &access, 1);
        if (status != FERRY_OK)
            ferry_driver.MemUnmap(address, bytes);
    }
    return status;
}

/* Takes over the handle: from here on the mapping keeps the memory alive. */
static int map(int gpu, CUdeviceptr address, size_t bytes, CUmemGenericAllocationHandle handle)
{
    int status = ferry_driver_map(gpu, address, bytes, handle);
    ferry_driver.MemRelease(handle);
    return status;
}

static CUmemAllocationProp properties_on(int gpu)
{
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = FERRY_BY_DESCRIPTOR,
        .location = ferry_driver_full_access(gpu).location,
        .allocFlags.gpuDirectRDMACapable =
            ferry_driver_attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0};
}

/* The attribute promises fabric handles even where there is no IMEX channel, so they are tried. */
static int create_handle(int gpu, size_t bytes, CUmemGenericAllocationHandle *handle)
{
    const CUmemAllocationProp properties = properties_on(gpu);
    CUmemAllocationProp with_fabric = properties;
    with_fabric.requestedHandleTypes |= FERRY_BY_FABRIC;
    if (ferry_driver_attribute(gpu, ATTRIBUTE_FABRIC_HANDLES) &&
        ferry_driver.MemCreate(handle, bytes, &with_fabric, 0) == CUDA_SUCCESS)
        return FERRY_OK;
    return FERRY_CU(MemCreate, handle, bytes, &properties, 0);
}

static int create_vmm(int gpu, size_t *bytes, size_t spare, void **pointer)
{
    const CUmemAllocationProp properties = properties_on(gpu);
    CUmemGenericAllocationHandle handle = 0;
    CUdeviceptr address = 0;
    size_t grain = 0;
    int status = FERRY_CU(MemGetAllocationGranularity, &grain, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (status != FERRY_OK)
        return status;
    *bytes = ferry_round_up(*bytes, grain);
    status = FERRY_CU(MemAddressReserve, &address, *bytes + spare, 0, 0, 0);
    if (status != FERRY_OK)
        return status;
    status = create_handle(gpu, *bytes, &handle);
    if (status == FERRY_OK)
        status = map(gpu, address, *bytes, handle);
    if (status == FERRY_OK)
        *pointer = (void *)address;
    else
        ferry_driver.MemAddressFree(address, *bytes + spare);
    return status;
}

int ferry_gpu_create_vmm(int gpu, size_t *bytes, size_t spare, void **pointer)
{
    return FERRY_ON_GPU(gpu, create_vmm(gpu, bytes, spare, pointer));
}

static int export_handle(CUmemGenericAllocationHandle handle, struct ferry_segment *segment, int *fd)
{
    CUmemAllocationProp properties;
    int status = FERRY_CU(MemGetAllocationPropertiesFromHandle, &properties, handle);
    if (status != FERRY_OK)
        return status;
    if (!(properties.requestedHandleTypes & (FERRY_BY_DESCRIPTOR | FERRY_BY_FABRIC)))
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "it was created with no handle type to export (requestedHandleTypes)");
    if (properties.requestedHandleTypes & FERRY_BY_FABRIC) {
        status = FERRY_CU(MemExportToShareableHandle, &segment->handle, handle, FERRY_BY_FABRIC, 0);
        segment->has_fabric_handle = status == FERRY_OK;
    }
    if (properties.requestedHandleTypes & FERRY_BY_DESCRIPTOR)
        status = FERRY_CU(MemExportToShareableHandle, fd, handle, FERRY_BY_DESCRIPTOR, 0);
    return status;
}

static int export_segment(void *base, struct ferry_segment *segment, int *fd)
{
    CUmemGenericAllocationHandle handle = 0;
    int status = FERRY_CU(MemRetainAllocationHandle, &handle, base);
    if (status != FERRY_OK)
        return status;
    status = export_handle(handle, segment, fd);
    ferry_driver.MemRelease(handle);
    return status;
}

int ferry_gpu_export_segment(int gpu, void *base, struct ferry_segment *segment, int *fd)
{
    *fd = -1;
    return FERRY_ON_GPU(gpu, export_segment(base, segment, fd));
}

static int create_segment(int gpu, uint64_t *created, struct ferry_segment *segment, int *fd)
{
    CUmemGenericAllocationHandle handle = 0;
    const int status = create_handle(gpu, segment->bytes, &handle);
    if (status != FERRY_OK)
        return status;
    *created = handle;
    return export_handle(handle, segment, fd);
}

int ferry_gpu_create_segment(int gpu, uint64_t *handle, struct ferry_segment *segment, int *fd)
{
    return FERRY_ON_GPU(gpu, create_segment(gpu, handle, segment, fd));
}

int ferry_gpu_map_handle(int gpu, void *at, size_t bytes, uint64_t handle)
{
    return FERRY_ON_GPU(gpu, ferry_driver_map(gpu, (CUdeviceptr)at, bytes, handle));
}

void ferry_gpu_release_handle(int gpu, uint64_t handle)
{
    FERRY_UNDO_ON_GPU(ferry_context_for_freeing(gpu), FERRY_CU(MemRelease, handle));
}

int ferry_driver_import(const struct ferry_segment *segment, int fd, CUmemGenericAllocationHandle *handle)
{
    struct ferry_handle theirs = segment->handle;
    if (fd >= 0)
        return FERRY_CU(MemImportFromShareableHandle, handle, (void *)(intptr_t)fd, FERRY_BY_DESCRIPTOR);
    if (!segment->has_fabric_handle)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "it has no fabric handle, and no descriptor came with it");
    return FERRY_CU(MemImportFromShareableHandle, handle, &theirs, FERRY_BY_FABRIC);
}

/* Maps it at `at`, unless that is 0. */
static int import_segment(int gpu, CUdeviceptr at, const struct ferry_segment *segment, int fd)
{
    CUmemGenericAllocationHandle handle = 0;
    int status = ferry_driver_import(segment, fd, &handle);
    if (status != FERRY_OK)
        return status;
    return at ? map(gpu, at, segment->bytes, handle) : FERRY_CU(MemRelease, handle);
}

int ferry_gpu_try_segment(int gpu, const struct ferry_segment *segment)
{
    return ferry_gpu_map_segment(gpu, NULL, segment, -1);
}

int ferry_gpu_map_segment(int gpu, void *at, const struct ferry_segment *segment, int fd)
{
    return FERRY_ON_GPU(gpu, import_segment(gpu, (CUdeviceptr)at, segment, fd));
}

void ferry_gpu_unmap_segment(int gpu, void *at, size_t bytes)
{
    FERRY_UNDO_ON_GPU(ferry_context_for_freeing(gpu), FERRY_CU(MemUnmap, (CUdeviceptr)at, bytes));
}

int ferry_gpu_reserve(int gpu, size_t bytes, void **pointer)
{
    CUdeviceptr address = 0;
    const int status = FERRY_ON_GPU(gpu, FERRY_CU(MemAddressReserve, &address, bytes, 0, 0, 0));
    *pointer = (void *)address;
    return status;
}

void ferry_gpu_unreserve(int gpu, void *pointer, size_t bytes)
{
    FERRY_UNDO_ON_GPU(ferry_context_for_freeing(gpu), FERRY_CU(MemAddressFree, (CUdeviceptr)pointer, bytes));
}
