/*
 * Helpers that the examples share. Each example builds in two ways: `nvcc -x cu` makes a program for GPUs,
 * and a C compiler makes one for CPU ranks, where the calling thread takes the place of a thread block.
 */
#ifndef FERRY_EXAMPLE_H
#define FERRY_EXAMPLE_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/device.h>
#include <ferry/ferry.h>

/* Prints the message and exits, unless the condition is true. */
static inline void require(bool condition, const char *message)
{
    if (!condition) {
        fprintf(stderr, "%s\n", message);
        exit(1);
    }
}

/* Checks a host call. The other ranks need no message: their waits fail when this rank exits. */
static inline void check(int status)
{
    require(status == FERRY_OK, ferry_last_error());
}

/* Checks a call on a port. Those return only a status, and do not set ferry_last_error(). */
static inline void check_port(int status)
{
    require(status == FERRY_OK, ferry_status_name(status));
}

#ifdef __CUDACC__

#define KERNEL static __global__ void
#define KERNEL_FN static inline __host__ __device__

static inline void check_cuda(cudaError_t error)
{
    require(error == cudaSuccess, cudaGetErrorString(error));
}

/* Launches the kernel as one block of `threads`, and waits for it. */
#define RUN(kernel, threads, ...)            \
    do {                                     \
        kernel<<<1, threads>>>(__VA_ARGS__); \
        check_cuda(cudaGetLastError());      \
        check_cuda(cudaDeviceSynchronize()); \
    } while (0)

/* A barrier for the block. Returns true on every thread if any thread's status is an error. */
static __device__ __forceinline__ bool sync_failed(int status)
{
    return __syncthreads_or(status != FERRY_OK);
}

/*
 * Copies to or from a kernel's memory. A cudaMemcpy from pageable memory can return early, so this also
 * waits.
 */
static inline void copy(void *to, const void *from, size_t bytes)
{
    check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
    check_cuda(cudaDeviceSynchronize());
}

/* Creates the communicator of all ranks that the launcher has started. */
static inline ferry_comm *create_comm(void)
{
    ferry_comm *comm;
    int gpus;
    check(ferry_gpu_count(&gpus)); /* fails with the reason if there is no GPU */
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

/* CPU ranks do not use a GPU, even if the machine has one. */
static inline ferry_comm *create_comm(void)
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
