/* Classifying pointers, and cuMemAlloc memory, legacy IPC and pinning. */
#include <string.h>

#include "device/context.h"

struct attributes {
    unsigned type, managed, legacy;
    CUdeviceptr seen_at;
};

/* Only VMM memory has a handle. */
static int tell_vmm_from_plain(CUdeviceptr pointer, enum ferry_memory_type *type)
{
    CUmemGenericAllocationHandle handle = 0;
    const CUresult result = ferry_driver.MemRetainAllocationHandle(&handle, (void *)pointer);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return ferry_driver_check(result, "cuMemRetainAllocationHandle");
    if (result == CUDA_SUCCESS)
        ferry_driver.MemRelease(handle);
    *type = result == CUDA_SUCCESS ? FERRY_TYPE_VMM : FERRY_TYPE_PLAIN;
    return FERRY_OK;
}

static int find_type(CUdeviceptr pointer, const struct attributes *attributes,
                     struct ferry_allocation *allocation)
{
    if (attributes->managed)
        allocation->type = FERRY_TYPE_MANAGED;
    else if (attributes->type != CU_MEMORYTYPE_DEVICE)
        allocation->type = attributes->type == CU_MEMORYTYPE_HOST && attributes->seen_at == pointer
                               ? FERRY_TYPE_PINNED
                               : FERRY_TYPE_PAGEABLE;
    else if (allocation->pool || attributes->legacy)
        allocation->type = allocation->pool ? FERRY_TYPE_POOLED : FERRY_TYPE_PLAIN;
    else
        return tell_vmm_from_plain(pointer, &allocation->type);
    return FERRY_OK;
}

/* A mapping starts with no access, and the copy kernel would fault on that. */
static int check_access(int gpu, CUdeviceptr pointer, struct ferry_allocation *allocation)
{
    const CUmemAccessDesc wanted = ferry_driver_full_access(gpu);
    unsigned long long access = 0;
    int status = FERRY_CU(MemGetAccess, &access, &wanted.location, pointer);
    if (status == FERRY_OK && access == CU_MEM_ACCESS_FLAGS_PROT_NONE)
        return ferry_fail(FERRY_ERR_ARGUMENT, "GPU %d has not been given access to %p (cuMemSetAccess)",
                          ferry_gpu_ordinal(gpu), (void *)pointer);
    allocation->read_only = access != CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return status;
}

static int find_allocation(int gpu, CUdeviceptr pointer, struct ferry_allocation *allocation)
{
    struct attributes attributes = {0, 0, 0, 0};
    CUdeviceptr base = 0;
    CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                    CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                    CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                    CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                    CU_POINTER_ATTRIBUTE_BUFFER_ID,
                                    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                    CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE};
    void *answers[] = {&attributes.type,    &attributes.managed, &attributes.legacy, &attributes.seen_at,
                       &allocation->serial, &allocation->gpu,    &allocation->pool};
    int status = FERRY_CU(PointerGetAttributes, FERRY_COUNT(wanted), wanted, answers, pointer);
    if (status == FERRY_OK)
        status = find_type(pointer, &attributes, allocation);
    if (allocation->type == FERRY_TYPE_PAGEABLE)
        return status;
    if (allocation->gpu == ferry_gpu_ordinal(gpu))
        allocation->gpu = gpu;
    status = FERRY_CU(MemGetAddressRange, &base, &allocation->bytes, pointer);
    allocation->base = (char *)base;
    if (status == FERRY_OK && allocation->type == FERRY_TYPE_VMM && allocation->gpu == gpu)
        status = check_access(gpu, pointer, allocation);
    return status;
}

int ferry_gpu_find_allocation(int gpu, const void *pointer, struct ferry_allocation *allocation)
{
    *allocation = (struct ferry_allocation){.type = FERRY_TYPE_PAGEABLE};
    return FERRY_ON_GPU(gpu, find_allocation(gpu, (CUdeviceptr)pointer, allocation));
}

int ferry_gpu_alloc(int gpu, size_t bytes, void **pointer)
{
    CUdeviceptr address = 0;
    const int status = FERRY_ON_GPU(gpu, FERRY_CU(MemAlloc, &address, bytes));
    *pointer = (void *)address;
    return status;
}

void ferry_gpu_free(int gpu, void *pointer)
{
    FERRY_UNDO_ON_GPU(gpu, FERRY_CU(MemFree, (CUdeviceptr)pointer));
}

int ferry_gpu_export_ipc(int gpu, void *base, struct ferry_handle *handle)
{
    CUipcMemHandle ours = {{0}};
    const int status = FERRY_ON_GPU(gpu, FERRY_CU(IpcGetMemHandle, &ours, (CUdeviceptr)base));
    memcpy(handle, &ours, sizeof(ours));
    return status;
}

int ferry_gpu_open_ipc(int gpu, const struct ferry_handle *handle, void **pointer)
{
    CUdeviceptr address = 0;
    CUipcMemHandle theirs;
    memcpy(&theirs, handle, sizeof(theirs));
    const int status =
        FERRY_ON_GPU(gpu, FERRY_CU(IpcOpenMemHandle, &address, theirs, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    *pointer = (void *)address;
    return status;
}

void ferry_gpu_close_ipc(int gpu, void *pointer)
{
    FERRY_UNDO_ON_GPU(gpu, FERRY_CU(IpcCloseMemHandle, (CUdeviceptr)pointer));
}

static int enable_peer(int owner)
{
    CUcontext context = NULL;
    int status = ferry_context_handle(owner, &context);
    if (status != FERRY_OK)
        return status;
    CUresult result = ferry_driver.CtxEnablePeerAccess(context, 0);
    if (result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
        return FERRY_OK;
    return ferry_driver_check(result, "cuCtxEnablePeerAccess");
}

int ferry_gpu_enable_peer(int gpu, int owner)
{
    return FERRY_ON_GPU(gpu, enable_peer(owner));
}

static int pin(void *pages, size_t bytes)
{
    CUdeviceptr address = 0;
    int status =
        FERRY_CU(MemHostRegister, pages, bytes, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
    if (status != FERRY_OK)
        return status;
    status = FERRY_CU(MemHostGetDevicePointer, &address, pages, 0);
    if (status == FERRY_OK && address != (CUdeviceptr)pages)
        status = ferry_fail(FERRY_ERR_UNSUPPORTED, "this GPU sees pinned host memory at another address");
    if (status != FERRY_OK)
        ferry_driver.MemHostUnregister(pages);
    return status;
}

int ferry_gpu_pin(int gpu, void *pages, size_t bytes)
{
    return FERRY_ON_GPU(gpu, pin(pages, bytes));
}

void ferry_gpu_unpin(int gpu, void *pages)
{
    FERRY_UNDO_ON_GPU(gpu, FERRY_CU(MemHostUnregister, pages));
}
