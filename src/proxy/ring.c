#include "proxy/ring.h"

#include <assert.h>

#include "base/clock.h"

static_assert(sizeof(struct ferry_slot) == 32, "kernel and proxy must agree on the slot");
static_assert(FERRY_TARGET_SHIFT + FERRY_ID_BITS == 63, "word 0 ends below the lap tag");
static_assert(FERRY_EXTENT_BITS + FERRY_ID_BITS / 2 == 63, "words 2 and 3 end below the lap tag");
static_assert(sizeof(ferry_port) == 184, "a change to ferry_port needs a new FERRY_TRIGGER_VERSION");

static int place_near(struct ferry_ring *ring, const struct ferry_ring_config *config)
{
    struct ferry_ring_producers *producers = &ring->shared->host_producers;
    producers->context.head = producers->tail.value = config->start;
    if (config->gpu < 0) {
        ring->fifo.head = &producers->context.head;
        return FERRY_OK;
    }
    void *on_gpu = NULL;
    int status = ferry_gpu_alloc(config->gpu, sizeof(*producers), &on_gpu);
    if (status != FERRY_OK)
        return status;
    ring->fifo.head = &((struct ferry_ring_producers *)on_gpu)->context.head;
    ring->fifo.tail.watch = &((struct ferry_ring_producers *)on_gpu)->tail;
    producers->context.fifo = ring->fifo;
    producers->context.lookout = config->lookout;
    return ferry_stream_fill(config->gpu, config->stream, on_gpu, producers, sizeof(*producers),
                             ferry_deadline(config->timeout_ns));
}

/* Only a producer that finds the ring full reads the failure. */
static void fail_posts(void *base, size_t bytes)
{
    struct ferry_ring_shared *shared = base;
    shared->host_producers.context.head = bytes;
    shared->failure = (uint64_t)FERRY_ERR_PORT;
}

int ferry_ring_create(const struct ferry_ring_config *config, struct ferry_ring *ring)
{
    *ring = (struct ferry_ring){.tail = config->start, .gpu = config->gpu};
    int status = ferry_buffer_create_host(sizeof(*ring->shared) + config->slots * sizeof(struct ferry_slot),
                                          config->gpu, config->numa_node, &ring->buffer);
    if (status != FERRY_OK)
        return status;
    ring->shared = (struct ferry_ring_shared *)ring->buffer->base;
    ring->buffer->fail_in_child = fail_posts;
    ring->shared->tail.count = config->start;
    ring->fifo = (struct ferry_fifo){
        .key = FERRY_PORT_KEY(config->gpu < 0 ? FERRY_SIDE_HOST : FERRY_SIDE_KERNEL),
        .shift = (uint32_t)__builtin_ctzll(config->slots),
        .slots = ring->shared->slots,
        .tail = {.gauge = &ring->shared->tail, .failure = &ring->shared->failure},
        .timeout_ns = config->timeout_ns,
    };
    /* Every slot starts as if the lap before had written it. */
    for (uint64_t position = config->start - config->slots; position != config->start; position++)
        ferry_slot_store(&ring->shared->slots[position % config->slots], &(struct ferry_slot){{0}},
                         ferry_lap_tag(position, ring->fifo.shift));
    status = place_near(ring, config);
    if (status != FERRY_OK)
        ferry_ring_destroy(ring);
    return status;
}

void ferry_ring_destroy(struct ferry_ring *ring)
{
    if (ring->fifo.tail.watch)
        ferry_gpu_free(ring->gpu, ring->fifo.head);
    ferry_buffer_release(ring->buffer);
    *ring = (struct ferry_ring){.shared = NULL};
}

uint64_t ferry_ring_posted(const struct ferry_ring *ring)
{
    if (ring->gpu < 0)
        return ferry_load_gpu(ring->fifo.head);
    /* Reading a GPU's head would take a driver call. */
    const uint64_t slots = (uint64_t)1 << ring->fifo.shift;
    uint64_t end = ring->tail + slots;
    while (end != ring->tail && (ferry_load_gpu(&ring->shared->slots[(end - 1) & (slots - 1)].word[0]) &
                                 FERRY_LAP_BIT) != ferry_lap_tag(end - 1, ring->fifo.shift))
        end--;
    return end;
}

uint64_t ferry_ring_count(const struct ferry_ring *ring, void (*count)(void *context, uint32_t channel),
                          void *context)
{
    struct ferry_slot slot = ring->trigger[0];
    uint64_t position = ferry_ring_taken(ring);
    uint64_t triggers = 0;
    /* The first may have left the ring already. */
    const uint64_t end = ring->tail + ((uint64_t)1 << ring->fifo.shift);
    for (bool is_collected = ring->collected > 0;
         is_collected || (!ferry_reached(position, end) && ferry_ring_read_slot(ring, position, &slot));
         is_collected = false) {
        count(context, ferry_unpack_channel(&slot));
        position += ferry_unpack_span(&slot);
        triggers++;
    }
    return triggers;
}

bool ferry_ring_is_full(const struct ferry_ring *ring, uint64_t *tail)
{
    struct ferry_slot last;
    *tail = __atomic_load_n(&ring->shared->tail.count, __ATOMIC_RELAXED);
    return ferry_ring_failure(ring) == FERRY_OK &&
           ferry_ring_read_slot(ring, *tail + ((uint64_t)1 << ring->fifo.shift) - 1, &last);
}
