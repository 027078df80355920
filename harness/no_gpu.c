/* gpu.c for a build without CUDA, where no communicator has a GPU. */
#include "harness/gpu.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define ABSENT() harness_die(__func__, "built without CUDA")

void *gpu_launch(const struct kernel *kernel, struct shape shape, void *arguments)
{
    ABSENT();
}

void gpu_await(void *stream)
{
    ABSENT();
}

void gpu_copy(void *to, const void *from, size_t bytes)
{
    ABSENT();
}

size_t harness_gpu_free_bytes(void)
{
    ABSENT();
}

unsigned harness_gpu_resident_blocks(const struct kernel *kernel, unsigned threads)
{
    ABSENT();
}
