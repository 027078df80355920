/* The named ranges that Ferry's calls and the application record, for the trace and for NVTX. */
#ifndef FERRY_CORE_STATE_RANGE_H
#define FERRY_CORE_STATE_RANGE_H

#include "base/event_ring.h"
#include "base/range.h"
#include "base/thread.h"

struct ferry_range_record {
    uint64_t begin_ns, end_ns;
    int32_t thread;
    char name[44];
};

struct ferry_ranges {
    atomic_uint observations;
    pthread_mutex_t lock; /* taken last */
    struct ferry_event_ring events;
};

#endif
