/*
 * Cache lines for the words that kernels and proxies share, handed out from chunks that last until the end.
 */
#ifndef FERRY_CORE_STATE_SYNC_SLOTS_H
#define FERRY_CORE_STATE_SYNC_SLOTS_H

#include "device/memory.h"

enum { FERRY_SYNC_SLOT_BYTES = 64, FERRY_SYNC_SLOTS_PER_CHUNK = 4096, FERRY_MAX_CHUNKS = 64 };

#define FERRY_SYNC_CHUNK_BYTES ((size_t)FERRY_SYNC_SLOT_BYTES * FERRY_SYNC_SLOTS_PER_CHUNK)

struct ferry_sync_slot {
    void *address; /* NULL for none */
    uint32_t index;
};

struct ferry_sync_pool {
    int gpu; /* that holds them, or FERRY_NONE for shared host memory */
    int numa_node;
    uint32_t slot_bytes, slots_per_chunk;
    pthread_mutex_t taking; /* held across growing, which `lock` is not */
    pthread_mutex_t lock;
    uint32_t chunk_count;
    char *chunks[FERRY_MAX_CHUNKS];
    struct ferry_buffer *buffers[FERRY_MAX_CHUNKS]; /* of host chunks */
    uint32_t *free_indexes;
    uint32_t free_count;
};

void ferry_sync_pool_init(struct ferry_sync_pool *pool, size_t slot_bytes, int gpu, int numa_node);
void ferry_sync_pool_destroy(struct ferry_sync_pool *pool);

/* The slot is not zeroed. A host slot takes no driver call, and is not pinned. */
int ferry_sync_pool_take(struct ferry_sync_pool *pool, struct ferry_sync_slot *slot);

/* Makes no driver call. A slot without an address is allowed. */
void ferry_sync_pool_give_back(struct ferry_sync_pool *pool, struct ferry_sync_slot slot);

/* Of all its chunks. */
uint64_t ferry_sync_pool_bytes(struct ferry_sync_pool *pool);

/* Whether the buffer is one of the pool's chunks. */
bool ferry_sync_pool_has(struct ferry_sync_pool *pool, const struct ferry_buffer *buffer);

/* The buffer of a host sync slot. */
static inline struct ferry_buffer *ferry_sync_pool_buffer(const struct ferry_sync_pool *pool,
                                                          struct ferry_sync_slot slot)
{
    return pool->buffers[slot.index / pool->slots_per_chunk];
}

/* Lets kernels reach a host slot. */
static inline int ferry_sync_pool_pin(const struct ferry_sync_pool *pool, struct ferry_sync_slot slot,
                                      int gpu)
{
    return ferry_buffer_pin(ferry_sync_pool_buffer(pool, slot), gpu);
}

#endif
