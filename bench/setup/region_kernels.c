/* The kernels that stamp each region, and that check the stamps. */
#include "bench/setup/region_kernels.h"

KERNEL(stamp_regions)
{
    int status = FERRY_OK;
    for (uint64_t i = 0; i < in->count && status == FERRY_OK; i++)
        status = ferry_put_inline(&in->next, in->refs[i], 0, in->first_stamp + i, sizeof(uint64_t));
    status = status == FERRY_OK ? ferry_signal(&in->next) : status;
    /* Only the sender's flush tells of a put that was refused. */
    status = status == FERRY_OK ? ferry_flush(&in->next) : status;
    *in->status = status == FERRY_OK ? ferry_wait(&in->previous, 1) : status;
}

KERNEL(stamp_verifier)
{
    uint64_t wrong = 0;
    for (uint64_t i = self.id; i < in->count; i += self.count)
        if (in->clears)
            *in->buffers[i] = 0;
        else
            for (uint64_t difference = *in->buffers[i] ^ (in->first_stamp + i); difference; difference >>= 8)
                wrong += (difference & 0xff) != 0;
    in->wrong[self.id] = wrong;
}
