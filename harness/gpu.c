/* Kernel launches and copies through the CUDA runtime. */
#include "harness/gpu.h"

#include <cuda_runtime_api.h>
#include <unistd.h>

#define CHECK(call) check(call, #call)

enum { MOST_AT_ONCE = 4 };

/* A few streams are reused, because streams that share a hardware queue can block each other. */
static _Thread_local cudaStream_t spare[MOST_AT_ONCE];
static _Thread_local int spare_count;

static void check(cudaError_t error, const char *call)
{
    if (error != cudaSuccess)
        harness_die(call, cudaGetErrorString(error));
}

static cudaStream_t take_stream(void)
{
    cudaStream_t stream = NULL;
    if (spare_count > 0)
        return spare[--spare_count];
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

void *gpu_launch(const struct kernel *kernel, struct shape shape, void *arguments)
{
    cudaStream_t stream = take_stream();
    CHECK(cudaLaunchKernel(*kernel->on_gpu, (dim3){shape.blocks, 1, 1}, (dim3){shape.threads, 1, 1},
                           &arguments, 0, stream));
    return stream;
}

/* Sleeps between polls, to leave the core and the driver's locks to the proxy. */
void gpu_await(void *stream)
{
    cudaError_t state;
    while ((state = cudaStreamQuery(stream)) == cudaErrorNotReady)
        usleep(100);
    check(state, "a kernel or copy");
    if (spare_count < MOST_AT_ONCE)
        spare[spare_count++] = stream;
    else
        CHECK(cudaStreamDestroy(stream));
}

void gpu_copy(void *to, const void *from, size_t bytes)
{
    cudaStream_t stream = take_stream();
    CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
    gpu_await(stream);
}

size_t harness_gpu_free_bytes(void)
{
    size_t free_bytes = 0;
    size_t total = 0;
    CHECK(cudaMemGetInfo(&free_bytes, &total));
    return free_bytes;
}

unsigned harness_gpu_resident_blocks(const struct kernel *kernel, unsigned threads)
{
    int gpu = 0;
    int processors = 0;
    int on_each = 0;
    CHECK(cudaGetDevice(&gpu));
    CHECK(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, gpu));
    CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&on_each, *kernel->on_gpu, (int)threads, 0));
    return (unsigned)(processors * on_each);
}
