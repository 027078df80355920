/* The consumer's half of a FIFO. The producer's is <ferry/detail/fifo.h>. */
#ifndef FERRY_PROXY_RING_H
#define FERRY_PROXY_RING_H

#include <stdalign.h>

#include <ferry/detail/trigger.h>

#include <ferry/detail/fifo.h>

#include "device/buffer.h"

enum { FERRY_PREFETCH_SLOTS = 16 };

/* What the producers share among themselves, in their own memory. */
struct ferry_ring_producers {
    struct ferry_fifo_context context;
    alignas(128) struct ferry_watch tail;
};

struct ferry_ring_shared {
    struct ferry_gauge tail;
    uint64_t failure;
    struct ferry_ring_producers host_producers;
    struct ferry_slot slots[];
};

struct ferry_ring {
    struct ferry_fifo fifo; /* the producers' view */
    struct ferry_ring_shared *shared;
    uint64_t tail;
    /* The slots of one trigger are collected here, so a trigger may be longer than the ring. */
    struct ferry_slot trigger[FERRY_MAX_SPAN];
    uint32_t collected;
    uint64_t parts_taken; /* of a trigger that is too long to be queued at once */
    struct ferry_buffer *buffer;
    int gpu;
};

struct ferry_ring_config {
    uint64_t slots, start, timeout_ns;
    int gpu; /* whose kernels post, or FERRY_NONE for CPU threads */
    struct ferry_stream *stream;
    int numa_node;
    struct ferry_lookout *lookout;
};

int ferry_ring_create(const struct ferry_ring_config *config, struct ferry_ring *ring);
void ferry_ring_destroy(struct ferry_ring *ring);

/* The position after the last slot that has been written, even if there are gaps before it. */
uint64_t ferry_ring_posted(const struct ferry_ring *ring);

/* Calls `count` with the channel's id for each trigger that is ready, and returns their number. */
uint64_t ferry_ring_count(const struct ferry_ring *ring, void (*count)(void *context, uint32_t channel),
                          void *context);

/* Whether producers would have to wait for `*tail` to move. Needs no lock. */
bool ferry_ring_is_full(const struct ferry_ring *ring, uint64_t *tail);

/* The position before which every trigger has been dealt with. */
static inline uint64_t ferry_ring_taken(const struct ferry_ring *ring)
{
    return ring->tail - ring->collected;
}

static inline int ferry_ring_failure(const struct ferry_ring *ring)
{
    return (int)__atomic_load_n(&ring->shared->failure, __ATOMIC_RELAXED);
}

static inline bool ferry_ring_read_slot(const struct ferry_ring *ring, uint64_t position,
                                        struct ferry_slot *copy)
{
    const struct ferry_slot *slot = &ring->shared->slots[position & (((uint64_t)1 << ring->fifo.shift) - 1)];
    const uint64_t tag = ferry_lap_tag(position, ring->fifo.shift);
    uint64_t stale = 0;
    for (int i = 0; i < 4; i++) {
        /* [slot-ready] Pairs with the fence in ferry_fifo_claim(). A fresh word loses its tag here. */
        copy->word[i] = __atomic_load_n(&slot->word[i], __ATOMIC_ACQUIRE) ^ tag;
        stale |= copy->word[i];
    }
    return !(stale & FERRY_LAP_BIT);
}

/* Returns whether `trigger` holds a whole trigger, which stays there until ferry_ring_pop(). */
static inline bool ferry_ring_peek(struct ferry_ring *ring)
{
    while (ring->collected == 0 || ring->collected < ferry_unpack_span(&ring->trigger[0])) {
        if (!ferry_ring_read_slot(ring, ring->tail, &ring->trigger[ring->collected]))
            return false;
        ring->tail++;
        ring->collected++;
    }
    return true;
}

/* Whether a peek could find or collect anything. */
static inline bool ferry_ring_has_data(const struct ferry_ring *ring)
{
    struct ferry_slot next;
    return ring->collected > 0 || ferry_ring_read_slot(ring, ring->tail, &next);
}

static inline void ferry_ring_pop(struct ferry_ring *ring)
{
    /* A slot that the GPU wrote is a cache miss, and the CPU does not run far enough ahead to hide it. */
    const uint64_t ahead = (ring->tail + FERRY_PREFETCH_SLOTS) & (((uint64_t)1 << ring->fifo.shift) - 1);
    __builtin_prefetch(&ring->shared->slots[ahead]);
    ring->collected = 0;
    /* Stores limit the rate of signals on many channels, so this avoids one. */
    if (ring->parts_taken != 0)
        ring->parts_taken = 0;
}

/* [slot-free] Pairs with the acquire in ferry_await(): the slots are copied before producers reuse them. */
static inline void ferry_ring_free_slots(struct ferry_ring *ring)
{
    __atomic_store_n(&ring->shared->tail.count, ring->tail, __ATOMIC_RELEASE);
}

#endif
