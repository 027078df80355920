/* The latest records of one size, in memory that is taken once. It has no lock of its own. */
#ifndef FERRY_BASE_EVENT_RING_H
#define FERRY_BASE_EVENT_RING_H

#include <stddef.h>
#include <stdint.h>

struct ferry_event_ring {
    char *records;     /* NULL for none */
    uint64_t capacity; /* a power of two */
    uint64_t written;
};

/* Its pages are touched now, so that a writer never waits for one. ferry_event_ring_destroy() releases it. */
int ferry_event_ring_create(uint64_t capacity, size_t record_bytes, struct ferry_event_ring *event_ring);
void ferry_event_ring_destroy(struct ferry_event_ring *event_ring);

/* The number of the oldest record that has not been overwritten. */
static inline uint64_t ferry_event_ring_oldest(const struct ferry_event_ring *event_ring)
{
    return event_ring->written > event_ring->capacity ? event_ring->written - event_ring->capacity : 0;
}

static inline void *ferry_event_ring_at(const struct ferry_event_ring *event_ring, uint64_t number,
                                        size_t record_bytes)
{
    return event_ring->records + (number & (event_ring->capacity - 1)) * record_bytes;
}

#define FERRY_EVENT_RING_NEXT(event_ring, type) \
    ((type *)ferry_event_ring_at(event_ring, (event_ring)->written++, sizeof(type)))

#endif
