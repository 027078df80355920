/* Ferry's kernels on the application's streams. In a build without CUDA, absent.c answers instead. */
#ifndef FERRY_DEVICE_KERNEL_H
#define FERRY_DEVICE_KERNEL_H

#include <stdbool.h>
#include <stdint.h>

struct CUevent_st;
struct CUstream_st;
struct ferry_kernel;

/* Once for each GPU, fatbin and name, which must last. The first time may wait for the GPU's kernels. */
int ferry_kernel_load(int gpu, const unsigned char *fatbin, const char *name,
                      const struct ferry_kernel **kernel);

/* The stream may be capturing. The kernel has one parameter. */
int ferry_kernel_launch(const struct ferry_kernel *kernel, unsigned blocks, unsigned threads,
                        struct CUstream_st *stream, void *parameter);

int ferry_stream_is_capturing(int gpu, struct CUstream_st *stream, bool *is_capturing);

/* Numbers that are never used again, as a stream's handle is. */
struct ferry_stream_identity {
    uint64_t capture; /* or 0 */
    uint64_t stream;  /* outside a capture */
};

int ferry_stream_identify(int gpu, struct CUstream_st *stream, struct ferry_stream_identity *identity);

/* The stream's later work waits for the leader's work so far. The leader may be capturing. */
int ferry_stream_follow(int gpu, struct CUstream_st *stream, struct CUstream_st *leader);

/* The same in two halves, between which the leader may be destroyed. `*mark` is made if it is NULL. */
int ferry_stream_mark(int gpu, struct CUstream_st *leader, struct CUevent_st **mark);
int ferry_stream_await_mark(int gpu, struct CUstream_st *stream, struct CUevent_st *mark);
void ferry_mark_destroy(int gpu, struct CUevent_st *mark);

/* Its later work waits until a count in GPU memory has reached `goal`. */
int ferry_stream_await_count(int gpu, struct CUstream_st *stream, const uint64_t *count, uint64_t goal);

/* For all that this process has queued there, with no deadline. */
int ferry_gpu_wait(int gpu);

enum ferry_residence { FERRY_RESIDES_PAGEABLE, FERRY_RESIDES_ON_GPU, FERRY_RESIDES_FOR_BOTH };

/* Quicker than ferry_gpu_find_allocation(). What the driver does not know counts as pageable. */
int ferry_gpu_find_residence(int gpu, const void *pointer, enum ferry_residence *residence);

unsigned ferry_gpu_processors(int gpu);

#endif
