/* Making sure that the side reaches a call's memory. Pageable memory is pinned for as long as a kernel needs
 * it. */
#ifndef FERRY_COLLECTIVE_REACH_H
#define FERRY_COLLECTIVE_REACH_H

#include "collective/coll.h"

/* All zeros is none. */
struct ferry_pins {
    struct ferry_pages *pages;
    size_t count, pinned;
};

/* Refuses what is out of reach, and notes what is pageable. */
int ferry_pins_note(const ferry_coll *coll, struct ferry_pins *pins, const void *data, uint64_t bytes);

int ferry_pins_take(const ferry_coll *coll, struct ferry_pins *pins, ferry_cuda_stream stream);

/* After any of those, and the launch. If there are pins it waits for the stream. Returns the call's status.
 */
int ferry_pins_release(ferry_coll *coll, struct ferry_pins *pins, ferry_cuda_stream stream, int status);

#endif
