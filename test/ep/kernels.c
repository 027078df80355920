/* The kernel with which the ep tests check a result without waiting for the stream. */
#include "test/ep/kernels.h"

KERNEL(count_differences)
{
    uint64_t wrong = 0;
    for (uint64_t i = self.id; i < in->words; i += self.count)
        wrong += in->seen[i] != in->expected[i] ? 1 : 0;
    if (wrong > 0)
        ferry_add_gpu(in->wrong, wrong);
}
