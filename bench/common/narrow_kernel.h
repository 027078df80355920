/*
 * KERNEL() allows blocks of 1,024 threads, which leaves each thread 64 registers. A kernel that is timed
 * beside another library's, which has no such limit, says how few threads it has.
 */
#ifndef FERRY_BENCH_COMMON_NARROW_KERNEL_H
#define FERRY_BENCH_COMMON_NARROW_KERNEL_H

#include "harness/kernel.h"

#ifdef __CUDACC__
#define NARROW_KERNEL(name, most_threads)                                                                 \
    WORKER_FN void name##_body(const struct name##_arguments *in, struct worker self);                    \
    __global__ void __launch_bounds__(most_threads, 1)                                                    \
        name##_entry(const __grid_constant__ name##_arguments in)                                         \
    {                                                                                                     \
        name##_body(&in, worker{blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x, nullptr}); \
    }                                                                                                     \
    extern "C" const void *const name##_on_gpu = (const void *)name##_entry;                              \
    WORKER_FN void name##_body(const struct name##_arguments *in, struct worker self)
#else
#define NARROW_KERNEL(name, most_threads) KERNEL(name)
#endif

#endif
