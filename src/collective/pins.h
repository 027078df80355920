/* Checking that the coll's side can access a call's memory, and pinning pageable memory for its kernel. */
#ifndef FERRY_COLLECTIVE_PINS_H
#define FERRY_COLLECTIVE_PINS_H

#include "collective/coll.h"

/* The pins that a call holds. All zeros is none. */
struct ferry_pins {
    struct ferry_pin **held;
    size_t count;
};

/* Before the first pin it waits for the stream's earlier work. If that takes too long, the coll fails. */
int ferry_pins_take(ferry_coll *coll, struct ferry_pins *pins, const void *data, uint64_t bytes,
                    ferry_cuda_stream stream);

/* After the launch, or a failure. If there are pins it waits for the stream. Returns the call's status. */
int ferry_pins_release(ferry_coll *coll, struct ferry_pins *pins, ferry_cuda_stream stream, int status);

#endif
