/* The harness's internal interface to the CUDA runtime. gpu.c implements it, and no_gpu.c without CUDA. */
#ifndef FERRY_HARNESS_GPU_H
#define FERRY_HARNESS_GPU_H

#include "harness/launch.h"

__attribute__((noreturn)) void harness_die(const char *what, const char *why);

/* Returns the stream, for gpu_await(). */
void *gpu_launch(const struct kernel *kernel, struct shape shape, void *arguments);
void gpu_await(void *stream);
void gpu_copy(void *to, const void *from, size_t bytes);

#endif
