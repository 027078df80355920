/* Sharing stream-ordered memory pools between processes. */
#include <assert.h>
#include <string.h>

#include "device/context.h"

static_assert(sizeof(CUmemPoolPtrExportData) == sizeof(struct ferry_handle),
              "a handle holds a pool's pointer");

int ferry_gpu_export_pool(int gpu, void *pool, int *fd)
{
    return FERRY_ON_GPU(gpu, FERRY_CU(MemPoolExportToShareableHandle, fd, pool, FERRY_BY_DESCRIPTOR, 0));
}

static int import_pool(int gpu, int fd, void **pool)
{
    const CUmemAccessDesc access = ferry_driver_full_access(gpu);
    CUmemoryPool imported = NULL;
    int status =
        FERRY_CU(MemPoolImportFromShareableHandle, &imported, (void *)(intptr_t)fd, FERRY_BY_DESCRIPTOR, 0);
    if (status != FERRY_OK)
        return status;
    status = FERRY_CU(MemPoolSetAccess, imported, &access, 1);
    if (status == FERRY_OK)
        *pool = imported;
    else
        ferry_driver.MemPoolDestroy(imported);
    return status;
}

int ferry_gpu_import_pool(int gpu, int fd, void **pool)
{
    return FERRY_ON_GPU(gpu, import_pool(gpu, fd, pool));
}

void ferry_gpu_destroy_pool(int gpu, void *pool)
{
    FERRY_UNDO_ON_GPU(ferry_context_for_freeing(gpu), FERRY_CU(MemPoolDestroy, pool));
}

int ferry_gpu_export_pooled(int gpu, void *base, struct ferry_handle *handle)
{
    CUmemPoolPtrExportData ours = {{0}};
    const int status = FERRY_ON_GPU(gpu, FERRY_CU(MemPoolExportPointer, &ours, (CUdeviceptr)base));
    memcpy(handle, &ours, sizeof(ours));
    return status;
}

int ferry_gpu_import_pooled(int gpu, void *pool, const struct ferry_handle *handle, void **pointer)
{
    CUdeviceptr address = 0;
    CUmemPoolPtrExportData theirs;
    memcpy(&theirs, handle, sizeof(theirs));
    const int status = FERRY_ON_GPU(gpu, FERRY_CU(MemPoolImportPointer, &address, pool, &theirs));
    *pointer = (void *)address;
    return status;
}

void ferry_gpu_free_pooled(int gpu, void *pointer)
{
    ferry_gpu_free(ferry_context_for_freeing(gpu), pointer);
}
