/*
 * Whole allocations that Ferry made, exported or mapped. The process has one of each, however many regions,
 * peers and communicators lie in it, and it goes with its last reference. registry.c finds them.
 */
#ifndef FERRY_DEVICE_BUFFER_H
#define FERRY_DEVICE_BUFFER_H

#include <pthread.h>

#include "base/secret.h"
#include "device/gpu.h"

/* What another process needs to map a buffer, beside descriptors. */
struct ferry_buffer_name {
    struct ferry_token process;
    uint64_t serial;
    uint64_t bytes;
    uint32_t type;
    int32_t gpu;                /* in the owner's numbering */
    uint64_t pool;              /* the serial of pooled memory's pool */
    uint64_t segments;          /* of VMM memory */
    struct ferry_segment first; /* of those; for other memory, just its handle */
    uint64_t extension_bytes;   /* the last of `bytes`: one more segment, which is made when it is needed */
};

/* A segment, or for other memory just a place for the descriptor. */
struct ferry_part {
    struct ferry_segment segment;
    int fd; /* or -1 */
};

enum ferry_origin {
    FERRY_ORIGIN_MADE,     /* Ferry allocated it */
    FERRY_ORIGIN_USER,     /* the application did, and Ferry holds only descriptors */
    FERRY_ORIGIN_IMPORTED, /* a peer did, and Ferry has mapped it */
};

struct ferry_buffer {
    struct ferry_buffer_name name;
    enum ferry_origin origin;
    char *base;                /* of a pool, its handle */
    int gpu;                   /* that it is mapped for, or FERRY_NONE for host memory */
    bool by_fabric;            /* how it was imported */
    struct ferry_buffer *pool; /* or NULL; each reference to the buffer has one to this too */

    pthread_mutex_t changing; /* held to pin, map or unmap it; of a pool, to import or free memory in it */
    int pinned_through;       /* a GPU, or FERRY_NONE */
    size_t mapped_parts;      /* of VMM memory; the later parts have only their addresses */
    uint64_t next_handle;     /* of the first of those, if Ferry has made it; or 0 */
    size_t suspended_references;

    /* Of Ferry's own GPU memory; see backing.h. */
    const void *owner; /* or NULL; under the registry's lock, as is the next */
    struct ferry_buffer *next_owned;
    bool keeps_contents;
    void *host_copy;

    /* Under the registry's lock. */
    size_t references;
    bool held_by_user; /* between ferry_alloc() and ferry_free() */
    bool is_stale;     /* it is a parent process's, and of no use here */
    struct ferry_buffer *next_inherited;

    /* For words that ports point to. A forked child gets private zeros, which this marks as failed. */
    void (*_Atomic fail_in_child)(void *base, size_t bytes);

    size_t part_count;         /* that have been set up */
    struct ferry_part parts[]; /* once others can find the buffer, they change under the registry's lock */
};

/* Where an importer gets the parts of a buffer. The first comes with the name. */
struct ferry_segment_source {
    int first_fd; /* stays the caller's */
    int (*fetch)(const struct ferry_segment_source *source, uint64_t index, struct ferry_part *part);
};

/* Zeroed, and pinned unless `gpu` is FERRY_NONE. */
int ferry_buffer_create_host(size_t bytes, int gpu, int numa_node, struct ferry_buffer **buffer);

/* For a host buffer. Does nothing if it is pinned already, or if `gpu` is FERRY_NONE. */
int ferry_buffer_pin(struct ferry_buffer *buffer, int gpu);

/* Not zeroed. */
int ferry_buffer_create_gpu(size_t bytes, int gpu, struct ferry_buffer **buffer);

/* The same with an extension, which is a multiple of the GPU's granularity. */
int ferry_buffer_create_extensible(size_t bytes, size_t extension_bytes, int gpu,
                                   struct ferry_buffer **buffer);

/* Exports the application's VMM segments, which lie back to back. */
int ferry_buffer_export_segments(const struct ferry_allocation *segments, size_t count,
                                 struct ferry_buffer **buffer);

/* Exports the pool of the application's pooled allocation. */
int ferry_buffer_export_pool(const struct ferry_allocation *allocation, struct ferry_buffer **buffer);

/* A new reference to a buffer of any process, for `gpu` to use unless that is FERRY_NONE. */
int ferry_buffer_import(const struct ferry_buffer_name *name, const struct ferry_segment_source *source,
                        int gpu, struct ferry_buffer **buffer);

/* A part of one of this process's buffers, with a new descriptor. Makes no driver call. */
int ferry_buffer_part(const struct ferry_buffer *buffer, uint64_t index, struct ferry_part *part);

/* Runs in a forked child. Returns true for host memory that the user holds, which alone stays usable. */
bool ferry_buffer_inherit(struct ferry_buffer *buffer);

/* NULL is allowed. */
void ferry_buffer_release(struct ferry_buffer *buffer);

#endif
