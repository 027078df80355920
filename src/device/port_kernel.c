/* Loading and launching the kernel of port_call.cu. */
#include <pthread.h>
#include <stdatomic.h>

#include "device/driver.h"
#include "device/gpu.h"

extern const unsigned char ferry_port_call_fatbin[];

/* Never unloaded: that would wait for the application's kernels, and graphs may still hold it. */
static _Atomic(CUfunction) functions[FERRY_MAX_GPUS];

static int load(int gpu)
{
    CUmodule module = NULL;
    CUfunction function = NULL;
    int status = FERRY_CU(ModuleLoadData, &module, ferry_port_call_fatbin);
    if (status == FERRY_OK)
        status = FERRY_CU(ModuleGetFunction, &function, module, "ferry_make_port_call");
    if (status == FERRY_OK)
        atomic_store(&functions[gpu], function);
    return status;
}

int ferry_port_kernel_load(int gpu)
{
    static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
    int status = FERRY_OK;
    pthread_mutex_lock(&loading);
    if (!atomic_load(&functions[gpu]))
        FERRY_ON_GPU(gpu, status, load(gpu));
    pthread_mutex_unlock(&loading);
    return status;
}

int ferry_port_kernel_launch(int gpu, struct CUstream_st *stream, struct ferry_port_call *call)
{
    void *arguments[] = {call};
    int status = atomic_load(&functions[gpu]) ? FERRY_OK : ferry_port_kernel_load(gpu);
    if (status == FERRY_OK)
        FERRY_ON_GPU(gpu, status,
                     FERRY_CU(LaunchKernel, atomic_load(&functions[gpu]), 1, 1, 1, 1, 1, 1, 0, stream,
                              arguments, NULL));
    return status;
}
