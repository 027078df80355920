/*
 * Allocates every kind of memory that an application may register, using only the driver API and the calling
 * thread's current context. Any error exits the program. A build without CUDA has only MEMORY_PAGEABLE.
 */
#ifndef FERRY_HARNESS_MEMORY_H
#define FERRY_HARNESS_MEMORY_H

#include <stddef.h>

enum memory_kind {
    MEMORY_PAGEABLE,
    MEMORY_PINNED, /* cuMemHostAlloc */
    MEMORY_PLAIN,  /* cuMemAlloc */
    MEMORY_MANAGED,
    MEMORY_POOL,            /* the default pool */
    MEMORY_EXPORTABLE_POOL, /* one pool for each GPU, which can be exported as a descriptor */
    MEMORY_VMM,             /* with no handle type */
    MEMORY_SEGMENTS,        /* many handles in a larger reservation, as PyTorch's expandable segments */
    MEMORY_FABRIC_SEGMENTS, /* the same, with fabric handles in place of descriptors */
    MEMORY_KINDS
};

/* Ends with NULL. */
extern const char *const memory_kind_names[];

/*
 * Not zeroed, and usable on any stream. Segments start 4096 bytes before the end of their first handle. NULL
 * only for MEMORY_FABRIC_SEGMENTS, where the driver refuses fabric handles.
 */
void *harness_memory_alloc(enum memory_kind kind, size_t bytes);

/* Gives the second handle of MEMORY_SEGMENTS new memory at the same address, as PyTorch may. */
void harness_memory_remap_segment(void *pointer);

/* The memory must no longer be in use. */
void harness_memory_free(enum memory_kind kind, void *pointer, size_t bytes);

#endif
