/*
 * Lets one kernel source run on the GPU and on CPU threads. A file of KERNEL()s is compiled twice: by nvcc,
 * and as C, where each worker is a thread. launch.h runs either version.
 */
#ifndef FERRY_HARNESS_KERNEL_H
#define FERRY_HARNESS_KERNEL_H

#include <stddef.h>

#include <ferry/device.h>

struct worker {
    unsigned id, count; /* over all blocks */
    void *barrier;
};

struct kernel {
    void (*on_cpu)(const void *arguments, struct worker self);
    const void *const *on_gpu;
    size_t argument_bytes;
};

#ifdef __CUDACC__

#define DECLARE_KERNEL(name) struct name##_arguments
#define WORKER_FN static __device__ __forceinline__

#define KERNEL(name)                                                                                      \
    WORKER_FN void name##_body(const struct name##_arguments *in, struct worker self);                    \
    __global__ void __launch_bounds__(1024, 1) name##_entry(const __grid_constant__ name##_arguments in)  \
    {                                                                                                     \
        name##_body(&in, worker{blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x, nullptr}); \
    }                                                                                                     \
    extern "C" const void *const name##_on_gpu = (const void *)name##_entry;                              \
    WORKER_FN void name##_body(const struct name##_arguments *in, struct worker self)

/* For a launch of one block. */
WORKER_FN void worker_barrier(struct worker)
{
    __syncthreads();
}

#else

/* Followed by the members of the kernel's arguments. */
#define DECLARE_KERNEL(name)                  \
    extern const struct kernel name##_kernel; \
    struct name##_arguments
#define WORKER_FN static inline

#ifdef HARNESS_HAS_CUDA
#define KERNEL_ON_GPU(name) &name##_on_gpu
#else
#define KERNEL_ON_GPU(name) NULL
#endif

/* Followed by the body, which sees `in` and `self`. */
#define KERNEL(name)                                                                \
    static void name##_body(const struct name##_arguments *in, struct worker self); \
    static void name##_entry(const void *in, struct worker self)                    \
    {                                                                               \
        name##_body(in, self);                                                      \
    }                                                                               \
    extern const void *const name##_on_gpu;                                         \
    const struct kernel name##_kernel = {name##_entry, KERNEL_ON_GPU(name),         \
                                         sizeof(struct name##_arguments)};          \
    static void name##_body(const struct name##_arguments *in, struct worker self __attribute__((unused)))

void worker_barrier(struct worker self);

#endif

/* Spins, as a kernel that computes would. */
WORKER_FN void worker_pause(uint64_t span_ns)
{
    for (uint64_t start = span_ns ? ferry_now_ns() : 0; span_ns && ferry_now_ns() - start < span_ns;)
        continue;
}

#endif
