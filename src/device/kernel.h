/* Loading Ferry's kernels, and launching them on the application's streams. */
#ifndef FERRY_DEVICE_KERNEL_H
#define FERRY_DEVICE_KERNEL_H

#include <stdbool.h>
#include <stdint.h>

struct CUstream_st;
struct ferry_kernel;

/* Once for each context, fatbin and name, which must last. The first time may wait for the GPU's kernels. */
int ferry_kernel_load(int gpu, const unsigned char *fatbin, const char *name,
                      const struct ferry_kernel **kernel);

/* The stream may be capturing. The kernel has one parameter. */
int ferry_kernel_launch(const struct ferry_kernel *kernel, unsigned blocks, unsigned threads,
                        struct CUstream_st *stream, void *parameter);

/*
 * The same with programmatic dependent launch, where the driver has it and the code is for sm_90 or later.
 * The kernel may then start before the one ahead of it has ended, so it must run `griddepcontrol.wait`.
 */
int ferry_kernel_launch_early(const struct ferry_kernel *kernel, unsigned blocks, unsigned threads,
                              struct CUstream_st *stream, void *parameter);

enum ferry_residence { FERRY_RESIDES_PAGEABLE, FERRY_RESIDES_ON_GPU, FERRY_RESIDES_FOR_BOTH };

/* Quicker than ferry_gpu_find_allocation(). What the driver does not know counts as pageable. */
int ferry_gpu_find_residence(int gpu, const void *pointer, enum ferry_residence *residence);

unsigned ferry_gpu_processors(int gpu);

#endif
