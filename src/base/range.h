/* Ferry's own calls in traces and in NVTX. */
#ifndef FERRY_BASE_RANGE_H
#define FERRY_BASE_RANGE_H

#include <ferry/observe.h>

/* From here to the end of the block. */
#define FERRY_RANGE(comm, name) \
    __attribute__((cleanup(ferry_range_end), unused)) const ferry_range range = ferry_range_begin(comm, name)

#endif
