/* Implements harness/gpu.h on the driver API, because the CUDA runtime cannot start on the mock driver. */
#include "harness/driver.h"
#include "harness/gpu.h"

/* As the runtime does, a thread without a context takes that of the first GPU. */
static CUcontext ensure_context(void)
{
    CUcontext context = NULL;
    DRIVER(CtxGetCurrent, 4000, &context);
    if (!context) {
        DRIVER(DevicePrimaryCtxRetain, 7000, &context, 0);
        DRIVER(CtxSetCurrent, 4000, context);
    }
    return context;
}

void *gpu_launch(const struct kernel *kernel, struct shape shape, void *arguments)
{
    harness_die("launching a kernel", "the mock driver runs none; let the cpu post");
}

void gpu_await(void *stream)
{
    DRIVER(StreamSynchronize, 2000, stream);
}

void gpu_copy(void *to, const void *from, size_t bytes)
{
    static _Thread_local CUcontext owner;
    static _Thread_local CUstream stream;
    CUcontext context = ensure_context();
    if (owner != context)
        DRIVER(StreamCreate, 2000, &stream, CU_STREAM_NON_BLOCKING);
    owner = context;
    DRIVER(MemcpyAsync, 4000, (CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
    gpu_await(stream);
}

size_t harness_gpu_free_bytes(void)
{
    size_t free_bytes = 0;
    size_t total = 0;
    ensure_context();
    DRIVER(MemGetInfo, 3020, &free_bytes, &total);
    return free_bytes;
}

unsigned harness_gpu_resident_blocks(const struct kernel *kernel, unsigned threads)
{
    harness_die("sizing a kernel", "the mock driver runs none; let the cpu post");
}
