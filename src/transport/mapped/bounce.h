/* A copy between the GPU and pageable memory, which kernels cannot reach. It goes through pinned slots. */
#ifndef FERRY_TRANSPORT_MAPPED_BOUNCE_H
#define FERRY_TRANSPORT_MAPPED_BOUNCE_H

#include "transport/mapped/copy_queue.h"

/* All zeros before an op, and again after it. */
struct ferry_bounce {
    uint64_t sent_bytes;
    unsigned sent, retired; /* parts */
    struct {
        uint64_t first_byte, batches;
    } slots[FERRY_BOUNCE_SLOTS];
};

/* Returns whether the op is complete. */
bool ferry_bounce_advance(struct ferry_bounce *bounce, struct ferry_host_queue *queue,
                          const struct ferry_op *op, bool same_gpu);

#endif
