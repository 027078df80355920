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
int ferry_event_ring_create(uint64_t capacity, size_t record_bytes, struct ferry_event_ring *ring);
void ferry_event_ring_destroy(struct ferry_event_ring *ring);

/* The number of the oldest record that has not been overwritten. */
static inline uint64_t ferry_event_ring_oldest(const struct ferry_event_ring *ring)
{
    return ring->written > ring->capacity ? ring->written - ring->capacity : 0;
}

static inline void *ferry_event_ring_at(const struct ferry_event_ring *ring, uint64_t number,
                                        size_t record_bytes)
{
    return ring->records + (number & (ring->capacity - 1)) * record_bytes;
}

#define FERRY_EVENT_RING_NEXT(ring, type) ((type *)ferry_event_ring_at(ring, (ring)->written++, sizeof(type)))

#endif
