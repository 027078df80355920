#include "base/event_ring.h"

#include <stdlib.h>
#include <string.h>

#include "base/status.h"

int ferry_event_ring_create(uint64_t capacity, size_t record_bytes, struct ferry_event_ring *ring)
{
    *ring = (struct ferry_event_ring){malloc(capacity * record_bytes), capacity, 0};
    if (!ring->records)
        return ferry_fail_memory("a trace (FERRY_TRACE_EVENTS)");
    explicit_bzero(ring->records, capacity * record_bytes);
    return FERRY_OK;
}

void ferry_event_ring_destroy(struct ferry_event_ring *ring)
{
    free(ring->records);
    *ring = (struct ferry_event_ring){NULL, 0, 0};
}
