/* The plain copy with which ferry-bench moe compares dispatch and combine. */
#include "bench/moe/moe_kernels.h"

/* All of a worker's loads are in flight before its first store. */
KERNEL(plain_copy)
{
    ferry_vector held[VECTORS_OF_A_WORKER];
    for (uint64_t i = 0; i < VECTORS_OF_A_WORKER; i++) {
        const uint64_t at = self.id + i * self.count;
        held[i] = in->from[at < in->vectors ? at : 0];
    }
    for (uint64_t i = 0; i < VECTORS_OF_A_WORKER; i++)
        if (self.id + i * self.count < in->vectors)
            in->to[self.id + i * self.count] = held[i];
}
