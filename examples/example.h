/*
 * What the examples share. Each builds in two ways: `nvcc -x cu` makes a program for GPUs, and a C compiler
 * one for CPU ranks, where the calling thread stands in for a kernel's block.
 */
#ifndef FERRY_EXAMPLE_H
#define FERRY_EXAMPLE_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/device.h>
#include <ferry/ferry.h>

static inline void insist(bool holds, const char *complaint)
{
    if (!holds) {
        fprintf(stderr, "%s\n", complaint);
        exit(1);
    }
}

/* For a host call. The other ranks need not be told: their waits end when this one exits. */
static inline void check(int status)
{
    insist(status == FERRY_OK, ferry_last_error());
}

/* For a call on a port, which gives only a code. */
static inline void check_port(int status)
{
    insist(status == FERRY_OK, ferry_status_name(status));
}

#ifdef __CUDACC__

#define KERNEL static __global__ void
#define KERNEL_FN static inline __host__ __device__

static inline void check_cuda(cudaError_t error)
{
    insist(error == cudaSuccess, cudaGetErrorString(error));
}

/* Runs one block, and waits for it. */
#define RUN(kernel, threads, ...)            \
    do {                                     \
        kernel<<<1, threads>>>(__VA_ARGS__); \
        check_cuda(cudaGetLastError());      \
        check_cuda(cudaDeviceSynchronize()); \
    } while (0)

/* A barrier for the block, which says whether a thread has failed. */
static __device__ __forceinline__ bool sync_failed(int status)
{
    return __syncthreads_or(status != FERRY_OK);
}

/* To or from a kernel's memory. A copy from pageable memory may return before it has landed. */
static inline void copy(void *to, const void *from, size_t bytes)
{
    check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
    check_cuda(cudaDeviceSynchronize());
}

static inline ferry_comm *start(void)
{
    ferry_comm *comm;
    int gpus;
    check(ferry_gpu_count(&gpus)); /* says why, if there is none */
    check(ferry_comm_create(NULL, &comm));
    return comm;
}

#else

#define KERNEL static void
#define KERNEL_FN static inline
#define RUN(kernel, threads, ...) kernel(__VA_ARGS__)

static inline bool sync_failed(int status)
{
    return status != FERRY_OK;
}

static inline void copy(void *to, const void *from, size_t bytes)
{
    memcpy(to, from, bytes);
}

/* CPU ranks leave the GPU alone, if there is one. */
static inline ferry_comm *start(void)
{
    ferry_options options;
    ferry_comm *comm;
    check(ferry_options_init(&options));
    options.gpu = FERRY_NONE;
    check(ferry_comm_create(&options, &comm));
    return comm;
}

#endif

#endif
