#include "bench/buffers.h"

bool buffer_is_on_gpu(const struct bench *bench, int kind)
{
    if (kind == MEMORY_FERRY)
        return bench_data_is_on_gpu(bench);
    return kind != MEMORY_PAGEABLE && kind != MEMORY_PINNED;
}

void *buffer_alloc(const struct bench *bench, int kind, size_t bytes)
{
    if (kind == MEMORY_FERRY)
        return bench_alloc_data(bench, bytes);
    if (kind != MEMORY_PAGEABLE && bench->self.gpu < 0)
        bench_fail(bench, "%s memory needs a GPU, and this rank has none%s", memory_name(kind),
                   bench->flags.producer == PRODUCER_CPU
                       ? " (--producer cpu takes one only with --transport cuda_ipc)"
                       : "");
    void *pointer = harness_memory_alloc((enum memory_kind)kind, bytes);
    if (!pointer)
        bench_fail(bench, "the driver refuses %s memory here", memory_name(kind));
    return pointer;
}

void buffer_free(int kind, void *pointer, size_t bytes)
{
    if (kind == MEMORY_FERRY)
        ferry_free(pointer);
    else
        harness_memory_free((enum memory_kind)kind, pointer, bytes);
}
