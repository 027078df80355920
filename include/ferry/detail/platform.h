/* All that differs between a GPU thread and a CPU thread: atomics, fences, the clock and the warp. */
#ifndef FERRY_DETAIL_PLATFORM_H
#define FERRY_DETAIL_PLATFORM_H

#include "compiler.h"

#define FERRY_USUALLY(condition) __builtin_expect(!!(condition), 1)

/* Two words that a GPU loads or stores with one instruction. Only each word by itself is atomic. */
struct __attribute__((aligned(16))) ferry_pair {
    ferry_u64 word[2];
};

/* A set of a warp's lanes. A CPU thread is a warp of one. */
typedef ferry_u32 ferry_lanes;

#ifdef __CUDA_ARCH__
#include "platform_gpu.h"
#else
#include "platform_cpu.h"
#endif

/* Counters run freely, and compare modulo 2^64. */
FERRY_FN bool ferry_reached(ferry_u64 count, ferry_u64 goal)
{
    return (count - goal) >> 63 == 0;
}

#endif
