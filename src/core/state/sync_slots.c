#include "core/state/sync_slots.h"

#include <stdlib.h>

#include "base/status.h"

void ferry_sync_pool_init(struct ferry_sync_pool *pool, size_t slot_bytes, int gpu, int numa_node)
{
    *pool = (struct ferry_sync_pool){.gpu = gpu,
                                     .numa_node = numa_node,
                                     .slot_bytes = (uint32_t)slot_bytes,
                                     .slots_per_chunk = (uint32_t)(FERRY_SYNC_CHUNK_BYTES / slot_bytes),
                                     .taking = PTHREAD_MUTEX_INITIALIZER,
                                     .lock = PTHREAD_MUTEX_INITIALIZER};
}

void ferry_sync_pool_destroy(struct ferry_sync_pool *pool)
{
    for (uint32_t i = 0; i < pool->chunk_count; i++) {
        if (pool->gpu >= 0)
            ferry_gpu_free(pool->gpu, pool->chunks[i]);
        ferry_buffer_release(pool->buffers[i]);
    }
    free(pool->free_indexes);
    pthread_mutex_destroy(&pool->taking);
    pthread_mutex_destroy(&pool->lock);
}

/* Sync slots are given back under the proxy's lock, which must never wait for the driver. */
static int allocate_on_gpu(struct ferry_sync_pool *pool, void **base)
{
    pthread_mutex_unlock(&pool->lock);
    int status = ferry_gpu_alloc(pool->gpu, FERRY_SYNC_CHUNK_BYTES, base);
    pthread_mutex_lock(&pool->lock);
    return status;
}

/* Every failure word then holds the status, and every count is behind what a wait asks for. */
static void fail_all(void *base, size_t bytes)
{
    for (size_t i = 0; i < bytes / sizeof(uint64_t); i++)
        ((uint64_t *)base)[i] = (uint64_t)FERRY_ERR_PORT;
}

static int grow(struct ferry_sync_pool *pool)
{
    const uint32_t chunk = pool->chunk_count;
    const uint32_t total = (chunk + 1) * pool->slots_per_chunk;
    if (chunk == FERRY_MAX_CHUNKS)
        return ferry_fail(FERRY_ERR_LIMIT, "there is no room for the words of another channel");
    uint32_t *indexes = realloc(pool->free_indexes, total * sizeof(*indexes));
    if (!indexes)
        return ferry_fail_memory("channels");
    pool->free_indexes = indexes;

    void *base = NULL;
    int status = pool->gpu >= 0 ? allocate_on_gpu(pool, &base)
                                : ferry_buffer_create_host(FERRY_SYNC_CHUNK_BYTES, FERRY_NONE,
                                                           pool->numa_node, &pool->buffers[chunk]);
    if (status != FERRY_OK)
        return status;
    if (!base)
        pool->buffers[chunk]->fail_in_child = fail_all;
    pool->chunks[chunk] = base ? base : pool->buffers[chunk]->base;
    pool->chunk_count++;
    for (uint32_t i = 1; i <= pool->slots_per_chunk; i++)
        indexes[pool->free_count++] = total - i;
    return FERRY_OK;
}

int ferry_sync_pool_take(struct ferry_sync_pool *pool, struct ferry_sync_slot *slot)
{
    pthread_mutex_lock(&pool->taking);
    pthread_mutex_lock(&pool->lock);
    int status = pool->free_count > 0 ? FERRY_OK : grow(pool);
    if (status == FERRY_OK) {
        slot->index = pool->free_indexes[--pool->free_count];
        slot->address = pool->chunks[slot->index / pool->slots_per_chunk] +
                        (size_t)(slot->index % pool->slots_per_chunk) * pool->slot_bytes;
    }
    pthread_mutex_unlock(&pool->lock);
    pthread_mutex_unlock(&pool->taking);
    return status;
}

uint64_t ferry_sync_pool_bytes(struct ferry_sync_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    const uint64_t bytes = pool->chunk_count * FERRY_SYNC_CHUNK_BYTES;
    pthread_mutex_unlock(&pool->lock);
    return bytes;
}

bool ferry_sync_pool_has(struct ferry_sync_pool *pool, const struct ferry_buffer *buffer)
{
    bool have = false;
    pthread_mutex_lock(&pool->lock);
    for (uint32_t i = 0; i < pool->chunk_count; i++)
        have |= pool->buffers[i] == buffer;
    pthread_mutex_unlock(&pool->lock);
    return have;
}

void ferry_sync_pool_give_back(struct ferry_sync_pool *pool, struct ferry_sync_slot slot)
{
    if (!slot.address)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->free_indexes[pool->free_count++] = slot.index;
    pthread_mutex_unlock(&pool->lock);
}
