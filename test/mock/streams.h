/* The mock driver's internal interface to streams, and to the memory accesses that their work makes. */
#ifndef FERRY_TEST_MOCK_STREAMS_H
#define FERRY_TEST_MOCK_STREAMS_H

#include "test/mock/calls.h"

/* NULL stands for the current context's default stream, which here waits for no other. */
CUcontext stream_context(CUstream stream);
unsigned long long stream_id(CUstream stream);

/*
 * Has `run` called in its turn with a copy of the arguments. `touches_primary` is whether this is a copy that
 * touches a primary context's cuMemAlloc memory.
 */
CUresult stream_submit(CUstream stream, void (*run)(CUcontext, const void *), const void *arguments,
                       size_t bytes, bool touches_primary);

CUresult stream_submit_kernel(CUstream stream, void (*run)(CUcontext, const void *), const void *arguments,
                              size_t bytes);

/* Waits, without the lock, for the work that the context's streams have now. */
void streams_drain(CUcontext context);

/* Destroys them, and drops their work. */
void streams_end(CUcontext context);

/* These abort where the GPU would fault. The copy engine reaches more than a kernel does. */
enum actor { COPY_ENGINE, STREAM_STORE, KERNEL };

void gpu_move(CUcontext context, enum actor actor, CUdeviceptr to, CUdeviceptr from, size_t bytes);
void gpu_load(CUcontext context, void *to, CUdeviceptr from, size_t bytes);
void gpu_set(CUcontext context, CUdeviceptr to, unsigned char value, size_t bytes);
void gpu_store(CUcontext context, enum actor actor, CUdeviceptr to, uint64_t value, size_t bytes);
void gpu_add(CUcontext context, CUdeviceptr to, uint64_t value);

/* Where the CPU reaches memory that a kernel reads and writes. */
void *gpu_words(CUcontext context, CUdeviceptr address, size_t bytes);

struct ferry_copy_entry;

/* A piece of an entry of the copy kernel that goes to a multicast address. */
void gpu_spread(CUcontext context, const struct ferry_copy_entry *entry, uint32_t piece);

#endif
