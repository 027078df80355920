/*
 * All that differs between compilers. nvcc and NVRTC bring CUDA's intrinsics. clang may be running without
 * CUDA's headers, so it gets its own builtins, or PTX where those would need a newer release or more flags.
 */
#ifndef FERRY_DETAIL_COMPILER_H
#define FERRY_DETAIL_COMPILER_H

#include "../types.h"

#if defined(__clang__) && defined(__CUDA__)

#define FERRY_CUDA 1

/* The release of the PTX assembler, such as 1208 for CUDA 12.8. Define it to get its instructions. */
#ifndef FERRY_CUDA_RELEASE
#define FERRY_CUDA_RELEASE 1200
#endif

/* A kernel that must make no function call defines this as always_inline. */
#ifndef FERRY_RARE_INLINING
#define FERRY_RARE_INLINING noinline
#endif

#define FERRY_FN static inline __attribute__((host, device, always_inline))
#define FERRY_RARE_FN static inline __attribute__((host, device, FERRY_RARE_INLINING))
#define FERRY_GPU_FN static inline __attribute__((device, always_inline))
#define FERRY_RARE_GPU_FN static inline __attribute__((device, FERRY_RARE_INLINING))

typedef ferry_u32 ferry_cuda_uint4 __attribute__((ext_vector_type(4), may_alias));

#define ferry_cuda_thread(axis) ((ferry_u32)__nvvm_read_ptx_sreg_tid_##axis())
#define ferry_cuda_threads(axis) ((ferry_u32)__nvvm_read_ptx_sreg_ntid_##axis())
#define ferry_cuda_syncthreads __syncthreads
#define ferry_cuda_syncthreads_or __nvvm_bar0_or
#define ferry_cuda_popc __builtin_popcount
#define ferry_cuda_ffs __builtin_ffs
#define ferry_cuda_memcpy __builtin_memcpy
#define ferry_cuda_fmul_rn __nvvm_mul_rn_f
#define ferry_cuda_dmul_rn __nvvm_mul_rn_d
#define ferry_cuda_atomic_or(word, bits) __atomic_fetch_or(word, bits, __ATOMIC_RELAXED)
#define ferry_cuda_ldcv(word) (*(const volatile __typeof__(*(word)) *)(word))

FERRY_GPU_FN char *ferry_cuda_global(ferry_u64 address)
{
    return (char *)(__attribute__((address_space(1))) char *)address;
}

FERRY_GPU_FN ferry_u32 ferry_cuda_min(ferry_u32 one, ferry_u32 other)
{
    return one < other ? one : other;
}

FERRY_GPU_FN void ferry_cuda_nanosleep(ferry_u32 ns)
{
    asm volatile("nanosleep.u32 %0;" ::"r"(ns));
}

FERRY_GPU_FN ferry_u64 ferry_cuda_atomic_cas_system(void *word, ferry_u64 expected, ferry_u64 value)
{
    asm volatile("atom.relaxed.sys.cas.b64 %0, [%1], %2, %0;"
                 : "+l"(value)
                 : "l"(word), "l"(expected)
                 : "memory");
    return value;
}

FERRY_GPU_FN ferry_u32 ferry_cuda_activemask(void)
{
    ferry_u32 lanes;
    asm volatile("activemask.b32 %0;" : "=r"(lanes));
    return lanes;
}

FERRY_GPU_FN void ferry_cuda_syncwarp(ferry_u32 lanes)
{
    asm volatile("bar.warp.sync %0;" ::"r"(lanes) : "memory");
}

FERRY_GPU_FN ferry_u32 ferry_cuda_match_any(ferry_u32 lanes, ferry_u64 key)
{
    asm volatile("match.any.sync.b64 %0, %1, %0;" : "+r"(lanes) : "l"(key));
    return lanes;
}

FERRY_GPU_FN ferry_u32 ferry_cuda_ballot(ferry_u32 lanes, bool condition)
{
    asm volatile("{ .reg .pred holds; setp.ne.u32 holds, %1, 0; vote.sync.ballot.b32 %0, holds, %0; }"
                 : "+r"(lanes)
                 : "r"((ferry_u32)condition));
    return lanes;
}

FERRY_GPU_FN ferry_u32 ferry_cuda_shfl(ferry_u32 lanes, ferry_u32 value, int source)
{
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, %2;" : "+r"(value) : "r"(source), "r"(lanes));
    return value;
}

FERRY_GPU_FN ferry_u64 ferry_cuda_shfl(ferry_u32 lanes, unsigned long long value, int source)
{
    const ferry_u64 high = ferry_cuda_shfl(lanes, (ferry_u32)(value >> 32), source);
    return high << 32 | ferry_cuda_shfl(lanes, (ferry_u32)value, source);
}

FERRY_GPU_FN ferry_u32 ferry_cuda_reduce_add(ferry_u32 lanes, ferry_u32 value)
{
    asm volatile("redux.sync.add.u32 %0, %0, %1;" : "+r"(value) : "r"(lanes));
    return value;
}

#elif defined(__CUDACC__)

#define FERRY_CUDA 1
#define FERRY_CUDA_RELEASE (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)

#define FERRY_FN static __host__ __device__ __forceinline__
#define FERRY_RARE_FN static inline __host__ __device__ __attribute__((noinline))
#define FERRY_GPU_FN static __device__ __forceinline__
#define FERRY_RARE_GPU_FN static inline __device__ __attribute__((noinline))

typedef uint4 ferry_cuda_uint4;

#define ferry_cuda_thread(axis) threadIdx.axis
#define ferry_cuda_threads(axis) blockDim.axis
#define ferry_cuda_syncthreads __syncthreads
#define ferry_cuda_syncthreads_or __syncthreads_or
#define ferry_cuda_popc __popc
#define ferry_cuda_ffs __ffs
#define ferry_cuda_memcpy memcpy
#define ferry_cuda_fmul_rn __fmul_rn
#define ferry_cuda_dmul_rn __dmul_rn
#define ferry_cuda_atomic_or atomicOr
#define ferry_cuda_ldcv __ldcv
#define ferry_cuda_min min
#define ferry_cuda_nanosleep __nanosleep
#define ferry_cuda_atomic_cas_system atomicCAS_system
#define ferry_cuda_activemask __activemask
#define ferry_cuda_syncwarp __syncwarp
#define ferry_cuda_match_any __match_any_sync
#define ferry_cuda_ballot __ballot_sync
#define ferry_cuda_shfl __shfl_sync
#define ferry_cuda_reduce_add __reduce_add_sync

/* __cvta_global_to_generic() can hang nvcc 13.0. */
#define ferry_cuda_global(address) (__builtin_assume(__isGlobal((char *)(address))), (char *)(address))

#else

#define FERRY_FN static inline
#define FERRY_RARE_FN static inline __attribute__((cold))

#endif

#endif
