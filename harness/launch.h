/*
 * Launches a kernel on the GPU or on CPU threads, and copies host and GPU memory. Any error exits the
 * program.
 */
#ifndef FERRY_HARNESS_LAUNCH_H
#define FERRY_HARNESS_LAUNCH_H

#include "harness/kernel.h"

struct shape {
    bool on_gpu;
    unsigned blocks, threads;
};

struct launch;

/* Call before any CUDA call. With lazy loading, a kernel's first launch waits for running kernels. */
void harness_load_kernels_eagerly(void);

/* Copies the arguments, and makes the threads. */
struct launch *launch_create(const struct kernel *kernel, struct shape shape, const void *arguments);
void launch_start(struct launch *launch);

/* Waits for the launch, frees it, and returns the nanoseconds since its start. */
uint64_t launch_finish(struct launch *launch);

uint64_t launch_run(const struct kernel *kernel, struct shape shape, const void *arguments);

/* Copies between any two kinds of memory, without waiting for kernels. */
void harness_copy(bool has_gpu, void *to, const void *from, size_t bytes);

size_t harness_gpu_free_bytes(void);

/* How many blocks of `threads` the GPU runs at once. */
unsigned harness_gpu_resident_blocks(const struct kernel *kernel, unsigned threads);

/* calloc that does not fail. */
void *harness_alloc(size_t count, size_t bytes);

#endif
