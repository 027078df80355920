/* A range of memory: finding out what it is (identify.c), exporting it, and attaching a peer's. */
#ifndef FERRY_DEVICE_MEMORY_H
#define FERRY_DEVICE_MEMORY_H

#include "device/backing.h"

/* The most that a region or a buffer may hold: 64 TiB. */
#define FERRY_MAX_BYTES ((uint64_t)1 << 46)

enum ferry_reach {
    FERRY_REACH_CPU,       /* by loads and stores */
    FERRY_REACH_PINNED,    /* by those, and by the GPU */
    FERRY_REACH_GPU,       /* by the GPU only */
    FERRY_REACH_NETWORK,   /* through a NIC: `base` is an address in another process */
    FERRY_REACH_OWNER,     /* by its owner's proxy only: likewise */
    FERRY_REACH_MULTICAST, /* by the copy kernel's multimem instructions only */
};

/* A range as this process reaches it. All zeros is an empty one. */
struct ferry_memory {
    char *base;
    uint64_t bytes;
    enum ferry_reach reach;
    uint8_t type; /* a ferry_memory_type */
    uint8_t way;  /* a ferry_way */
    bool read_only;
    bool lacks_atomics;          /* so its owner has to do the adds */
    bool is_suspended;           /* so `buffer` need not stay mapped for it */
    struct ferry_buffer *buffer; /* a reference, or NULL */
    union {
        void **keys; /* of this rank's memory, one for each iface; or NULL */
        void *key;   /* of memory across a network */
        char *alias; /* see ferry_memory_identity() */
    };
};

/*
 * An address by which to tell whether two ranges overlap. A multicast address stands for this rank's own
 * memory behind it. Overlapping regions of a peer's VMM memory are mapped apart, so they go by its address
 * and process.
 */
static inline uint64_t ferry_memory_identity(const struct ferry_memory *memory)
{
    const bool has_alias = memory->reach == FERRY_REACH_MULTICAST || memory->way == FERRY_WAY_FABRIC ||
                           memory->way == FERRY_WAY_DESCRIPTOR;
    return (uintptr_t)(has_alias ? memory->alias : memory->base);
}

/* Sent to a peer, with the descriptor of the first part of the memory's buffer. */
struct ferry_mem_handle {
    struct ferry_buffer_name buffer;
    uint64_t offset;  /* in the buffer */
    uint64_t address; /* in the owner's process */
    uint64_t bytes;
    uint64_t read_only;
    char export_error[176]; /* why no other process can map it, if so */
};

static inline bool ferry_type_is_on_gpu(uint32_t type)
{
    return type >= FERRY_TYPE_PLAIN;
}

/* As users know it: "cudaMalloc memory". */
const char *ferry_type_name(uint32_t type);

/* Classifies the caller's range, checks that it exists, and exports it. `gpu` may be FERRY_NONE. */
int ferry_memory_identify(void *pointer, size_t bytes, int gpu, struct ferry_memory *memory,
                          struct ferry_mem_handle *handle);

/* A whole buffer of this process. With a `gpu`, host memory is pinned. Takes the reference. */
struct ferry_memory ferry_memory_of_buffer(struct ferry_buffer *buffer, int gpu);

/* The memory handle of a whole buffer of this process, and its descriptor. Makes no driver call. */
int ferry_memory_export_buffer(const struct ferry_buffer *buffer, struct ferry_mem_handle *handle, int *fd);

/* For the CPU to reach, and `gpu` too unless that is FERRY_NONE. */
int ferry_memory_attach(const struct ferry_mem_handle *handle, const struct ferry_segment_source *source,
                        int gpu, struct ferry_memory *memory);

/* The context through which ferry_alloc() pinned that host memory, or FERRY_NONE. */
int ferry_memory_pinned_through(const void *pointer);

/* What is known of memory that could not be attached. */
struct ferry_memory ferry_memory_out_of_reach(const struct ferry_mem_handle *handle);

/* Unmaps a peer's VMM memory unless others still use it. Attaching it anew maps it at the same address. */
void ferry_memory_suspend(struct ferry_memory *memory);

void ferry_memory_release(struct ferry_memory *memory);

#endif
