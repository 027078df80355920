/*
 * Cache lines for the words that kernels and proxies share, handed out from chunks that last until the end.
 */
#ifndef FERRY_CORE_STATE_SYNC_SLOTS_H
#define FERRY_CORE_STATE_SYNC_SLOTS_H

#include "device/memory.h"

enum { FERRY_CELL_BYTES = 64, FERRY_CELLS_PER_CHUNK = 4096, FERRY_MAX_CHUNKS = 64 };

struct ferry_cell {
    void *address; /* NULL for none */
    uint32_t index;
};

struct ferry_cells {
    int gpu; /* that holds them, or FERRY_NONE for shared host memory */
    int numa_node;
    pthread_mutex_t taking; /* held across growing, which `lock` is not */
    pthread_mutex_t lock;
    uint32_t chunk_count;
    char *chunks[FERRY_MAX_CHUNKS];
    struct ferry_buffer *buffers[FERRY_MAX_CHUNKS]; /* of host chunks */
    uint32_t *free_indexes;
    uint32_t free_count;
};

void ferry_cells_init(struct ferry_cells *cells, int gpu, int numa_node);
void ferry_cells_destroy(struct ferry_cells *cells);

/* Not zeroed. Host cells take no driver call, and are not pinned. */
int ferry_cells_take(struct ferry_cells *cells, struct ferry_cell *cell);

/* Makes no driver call. A cell that is none is allowed. */
void ferry_cells_give_back(struct ferry_cells *cells, struct ferry_cell cell);

/* Whether it is one of their chunks. */
bool ferry_cells_have(struct ferry_cells *cells, const struct ferry_buffer *buffer);

/* The buffer of a host cell. */
static inline struct ferry_buffer *ferry_cells_buffer(const struct ferry_cells *cells, struct ferry_cell cell)
{
    return cells->buffers[cell.index / FERRY_CELLS_PER_CHUNK];
}

#endif
