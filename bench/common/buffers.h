/* Allocates a benchmark's data in the kind of memory that --memory names. Nothing here is collective. */
#ifndef FERRY_BENCH_COMMON_BUFFERS_H
#define FERRY_BENCH_COMMON_BUFFERS_H

#include "bench/common/bench.h"

/* In each of these, `kind` is a memory_kind or MEMORY_FERRY. */

/* Whether only a kernel can fill and check it. Managed memory counts, so that it stays on the GPU. */
bool buffer_is_on_gpu(const struct bench *bench, int kind);

/* What each rank can take if all do, leaving some for the rest of the machine. */
uint64_t buffer_room(const struct bench *bench, bool on_gpu);

/* Ends this rank if it cannot have that kind. */
void *buffer_alloc(const struct bench *bench, int kind, size_t bytes);
void buffer_free(int kind, void *pointer, size_t bytes);

#endif
