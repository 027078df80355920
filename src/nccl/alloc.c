/* Allocating buffers. */
#include "nccl/group.h"
#include "nccl/settings.h"

ncclResult_t ncclMemAlloc(void **pointer, size_t size)
{
    struct ferry_nccl_settings settings;
    if (!pointer)
        return RESULT_OF(ferry_fail_null("ptr"));
    *pointer = NULL;
    int status = ferry_nccl_read_settings(NULL, &settings);
    if (status != FERRY_OK || size == 0)
        return RESULT_OF(status);
    const int gpu = (int)settings.options.gpu;
    status = ferry_alloc_on(gpu, gpu >= 0 ? FERRY_MEMORY_GPU : FERRY_MEMORY_HOST, size, pointer);
    return RESULT_OF(status == FERRY_ERR_MEMORY && gpu >= 0 ? FERRY_ERR_CUDA : status);
}
NCCL_TWIN(ncclMemAlloc);

ncclResult_t ncclMemFree(void *pointer)
{
    if (ferry_free(pointer) != FERRY_OK)
        return RESULT_OF(
            ferry_fail(FERRY_ERR_ARGUMENT, "%p is not from ncclMemAlloc, or was freed before", pointer));
    return ncclSuccess;
}
NCCL_TWIN(ncclMemFree);
