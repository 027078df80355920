/*
 * Preloaded into nccl-tests, which gives each thread a GPU of its own. It shows GPU 0 as eight, each of which
 * waits only for its own streams and the default one.
 */
#include <cuda_runtime_api.h>
#include <dlfcn.h>

enum { GPUS = 8, STREAMS = 8 };

#define REAL(name) (__extension__(__typeof__(name) *) dlsym(RTLD_NEXT, #name))

static _Thread_local int current;
static cudaStream_t streams[GPUS][STREAMS]; /* made before there are threads */

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = GPUS;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    current = device % GPUS;
    return REAL(cudaSetDevice)(0);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *prop, int device)
{
    (void)device;
    return REAL(cudaGetDeviceProperties)(prop, 0);
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attr, int device)
{
    (void)device;
    return REAL(cudaDeviceGetAttribute)(value, attr, 0);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned flags)
{
    for (cudaStream_t *stream = streams[current]; stream < streams[current] + STREAMS; stream++)
        if (!*stream) {
            const cudaError_t error = REAL(cudaStreamCreateWithFlags)(stream, flags);
            *pStream = *stream;
            return error;
        }
    return cudaErrorMemoryAllocation;
}

/* The real one waits for all eight, and keeps them from launching meanwhile. It is only ever a few bytes. */
cudaError_t cudaFreeHost(void *ptr)
{
    (void)ptr;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void)
{
    cudaError_t error = REAL(cudaStreamSynchronize)(cudaStreamLegacy);
    for (int i = 0; i < STREAMS && streams[current][i] && error == cudaSuccess; i++)
        error = REAL(cudaStreamSynchronize)(streams[current][i]);
    return error;
}
