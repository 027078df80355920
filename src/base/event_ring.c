#include "base/event_ring.h"

#include <stdlib.h>
#include <string.h>

#include "base/status.h"

int ferry_event_ring_create(uint64_t capacity, size_t record_bytes, struct ferry_event_ring *event_ring)
{
    *event_ring = (struct ferry_event_ring){malloc(capacity * record_bytes), capacity, 0};
    if (!event_ring->records)
        return ferry_fail_memory("a trace (FERRY_TRACE_EVENTS)");
    explicit_bzero(event_ring->records, capacity * record_bytes);
    return FERRY_OK;
}

void ferry_event_ring_destroy(struct ferry_event_ring *event_ring)
{
    free(event_ring->records);
    *event_ring = (struct ferry_event_ring){NULL, 0, 0};
}
