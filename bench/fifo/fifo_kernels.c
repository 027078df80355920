/* The kernel that posts numbered triggers into a FIFO. */
#include "bench/fifo/fifo_kernels.h"

KERNEL(fill_ring)
{
    int status = FERRY_OK;
    for (uint64_t i = 0; i < in->iters && status == FERRY_OK; i++) {
        struct ferry_slot slot = {{0, self.id, i, self.id ^ i}};
        ferry_ticket ticket;
        status = ferry_fifo_push(&in->fifo, &slot, 1, false, &ticket);
    }
    in->statuses[self.id] = status;
}
