/* The kernels that run before, after and beside a collective. */
#include "test/collective/kernels.h"

KERNEL(copy_vectors)
{
    for (uint64_t i = self.id; i < in->count; i += self.count)
        in->to[i] = in->from[i];
}

KERNEL(spin)
{
    const unsigned block = self.id / SPINNING_THREADS;
    worker_pause(in->span_ns * (64 - block * 37 % 64) / 64);
}
