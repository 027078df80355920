/* Loading and launching the kernel of port_call.cu. */
#include <stdatomic.h>

#include "device/driver.h"
#include "device/gpu.h"
#include "device/kernel.h"

extern const unsigned char ferry_port_call_fatbin[];

static _Atomic(const struct ferry_kernel *) kernels[FERRY_MAX_GPUS];

int ferry_port_kernel_load(int gpu)
{
    const struct ferry_kernel *kernel = NULL;
    int status = ferry_kernel_load(gpu, ferry_port_call_fatbin, "ferry_make_port_call", &kernel);
    if (status == FERRY_OK)
        atomic_store(&kernels[gpu], kernel);
    return status;
}

int ferry_port_kernel_launch(int gpu, struct CUstream_st *stream, struct ferry_port_call *call)
{
    int status = atomic_load(&kernels[gpu]) ? FERRY_OK : ferry_port_kernel_load(gpu);
    return status == FERRY_OK ? ferry_kernel_launch(atomic_load(&kernels[gpu]), 1, 1, stream, call) : status;
}
