#include "core/state/sync_slots.h"

#include <stdlib.h>

#include "base/status.h"

#define CHUNK_BYTES ((size_t)FERRY_CELL_BYTES * FERRY_CELLS_PER_CHUNK)

void ferry_cells_init(struct ferry_cells *cells, int gpu, int numa_node)
{
    *cells = (struct ferry_cells){.gpu = gpu,
                                  .numa_node = numa_node,
                                  .taking = PTHREAD_MUTEX_INITIALIZER,
                                  .lock = PTHREAD_MUTEX_INITIALIZER};
}

void ferry_cells_destroy(struct ferry_cells *cells)
{
    for (uint32_t i = 0; i < cells->chunk_count; i++) {
        if (cells->gpu >= 0)
            ferry_gpu_free(cells->gpu, cells->chunks[i]);
        ferry_buffer_release(cells->buffers[i]);
    }
    free(cells->free_indexes);
    pthread_mutex_destroy(&cells->taking);
    pthread_mutex_destroy(&cells->lock);
}

/* Cells are given back under the proxy's lock, which must never wait for the driver. */
static int allocate_on_gpu(struct ferry_cells *cells, void **base)
{
    pthread_mutex_unlock(&cells->lock);
    int status = ferry_gpu_alloc(cells->gpu, CHUNK_BYTES, base);
    pthread_mutex_lock(&cells->lock);
    return status;
}

/* Every failure word then holds the status, and every count is behind what a wait asks for. */
static void fail_all(void *base, size_t bytes)
{
    for (size_t i = 0; i < bytes / sizeof(uint64_t); i++)
        ((uint64_t *)base)[i] = (uint64_t)FERRY_ERR_PORT;
}

static int grow(struct ferry_cells *cells)
{
    const uint32_t chunk = cells->chunk_count;
    const uint32_t total = (chunk + 1) * FERRY_CELLS_PER_CHUNK;
    if (chunk == FERRY_MAX_CHUNKS)
        return ferry_fail(FERRY_ERR_LIMIT, "there is no room for the words of another channel");
    uint32_t *indexes = realloc(cells->free_indexes, total * sizeof(*indexes));
    if (!indexes)
        return ferry_fail_memory("channels");
    cells->free_indexes = indexes;

    void *base = NULL;
    int status = cells->gpu >= 0 ? allocate_on_gpu(cells, &base)
                                 : ferry_buffer_create_host(CHUNK_BYTES, FERRY_NONE, cells->numa_node,
                                                            &cells->buffers[chunk]);
    if (status != FERRY_OK)
        return status;
    if (!base)
        cells->buffers[chunk]->fail_in_child = fail_all;
    cells->chunks[chunk] = base ? base : cells->buffers[chunk]->base;
    cells->chunk_count++;
    for (uint32_t i = 1; i <= FERRY_CELLS_PER_CHUNK; i++)
        indexes[cells->free_count++] = total - i;
    return FERRY_OK;
}

int ferry_cells_take(struct ferry_cells *cells, struct ferry_cell *cell)
{
    pthread_mutex_lock(&cells->taking);
    pthread_mutex_lock(&cells->lock);
    int status = cells->free_count > 0 ? FERRY_OK : grow(cells);
    if (status == FERRY_OK) {
        cell->index = cells->free_indexes[--cells->free_count];
        cell->address = cells->chunks[cell->index / FERRY_CELLS_PER_CHUNK] +
                        (size_t)(cell->index % FERRY_CELLS_PER_CHUNK) * FERRY_CELL_BYTES;
    }
    pthread_mutex_unlock(&cells->lock);
    pthread_mutex_unlock(&cells->taking);
    return status;
}

bool ferry_cells_have(struct ferry_cells *cells, const struct ferry_buffer *buffer)
{
    bool have = false;
    pthread_mutex_lock(&cells->lock);
    for (uint32_t i = 0; i < cells->chunk_count; i++)
        have |= cells->buffers[i] == buffer;
    pthread_mutex_unlock(&cells->lock);
    return have;
}

void ferry_cells_give_back(struct ferry_cells *cells, struct ferry_cell cell)
{
    if (!cell.address)
        return;
    pthread_mutex_lock(&cells->lock);
    cells->free_indexes[cells->free_count++] = cell.index;
    pthread_mutex_unlock(&cells->lock);
}
