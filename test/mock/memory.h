/*
 * The mock driver's memory model. Blocks are physical memory, which processes share. Ranges are this
 * process's virtual addresses.
 */
#ifndef FERRY_TEST_MOCK_MEMORY_H
#define FERRY_TEST_MOCK_MEMORY_H

#include <stdatomic.h>

#include "test/mock/calls.h"

enum { GRAIN = 2 << 20, MOST_IMPORTS = 256 };

/* The headers of CUDA 12.0 lack CU_MEM_HANDLE_TYPE_FABRIC. */
enum { BY_FD = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, BY_FABRIC = 8 };

enum kind { PLAIN, IPC, MAPPING, POOLED, MANAGED, PINNED, REGISTERED, RESERVATION, POOL };

/* Names a block to any process. It is what IPC handles, fabric handles and exported pointers hold. */
struct block_id {
    uint64_t arena, offset;
    int process, fd;
};

/* The page before the block's bytes, and so the same in every process. */
struct block {
    uint64_t magic;
    struct block_id id, pool;
    enum kind kind; /* PLAIN, MAPPING, POOLED or POOL */
    size_t bytes;
    size_t multicast_bytes; /* if it is a multicast object, whose `bytes` hold its state */
    int node, gpu_set, gpu, imex, clique;
    unsigned handle_types;
    atomic_int holders;
    atomic_int importers[MOST_IMPORTS]; /* the processes that must let go before the owner frees it */
};

CUresult block_create(enum kind kind, int gpu, size_t bytes, unsigned handle_types, struct block **block);
void block_drop(struct block *block);
char *block_data(struct block *block);
bool block_is_on(const struct block *block, int gpu);
bool same_block_id(const struct block_id *one, const struct block_id *other);

/* NULL unless the id names a live block of that kind. */
struct block *block_open(const void *block_id, enum kind kind);

/* As the calls for shareable handles, of VMM and of pools alike. */
CUresult check_handle_types(unsigned types);
CUresult block_export(struct block *block, unsigned type, void *shareable);
CUresult block_import(void *shareable, unsigned type, enum kind kind, struct block **block);

void block_note_importer(struct block *block);
void block_forget_importer(struct block *block);
void block_check_unimported(struct block *block);

/* A handle takes over the block, until cuMemRelease. */
CUmemGenericAllocationHandle handle_create(struct block *block);
struct block *handle_block(CUmemGenericAllocationHandle handle, const char *call);

/* Waits as cuMemMap of a multicast object does, and checks its range. */
CUresult multicast_check_mapping(struct block *object, CUdeviceptr address, size_t bytes);

/* The memory that the members have bound around a multicast address, held until targets_drop(). */
struct targets {
    CUdeviceptr begin, end;
    unsigned count;
    struct block *blocks[MOST_GPUS];
    char *data[MOST_GPUS]; /* at `begin` */
};

struct targets targets_find(CUcontext context, CUdeviceptr address);
void targets_drop(struct targets *targets);

struct CUmemPoolHandle_st {
    struct block *block;
    unsigned char access[MOST_GPUS];
    bool is_default, imported, exported, destroyed;
};

struct range {
    enum kind kind;
    CUdeviceptr base;
    size_t bytes;
    unsigned long long id;
    struct block *block; /* NULL for what the CPU reaches at `base` */
    CUcontext context;   /* NULL for VMM and pools */
    unsigned opens;
    struct handle *handle;
    unsigned char access[MOST_GPUS];
    CUmemoryPool pool;
};

/* Sorted by address, without overlaps. Reservations are apart, because mappings lie inside them. */
struct table {
    struct range **at;
    size_t count, capacity;
};

extern struct table ranges, reservations;

/* The lowest range that overlaps, or NULL. */
struct range *range_find(const struct table *table, CUdeviceptr address, size_t bytes);
struct range *range_at(CUdeviceptr address);

/* Finds addresses for the range unless it has them. On failure its block is dropped. */
CUresult range_add(struct range range, size_t alignment, CUdeviceptr *base);

/* Gives back its addresses, and its block unless that is a handle's. */
void range_remove(struct range *range);
void ranges_end(CUcontext context);

/* The CU_MEM_ACCESS_FLAGS that the context's kernels have. */
unsigned range_access(const struct range *range, CUcontext context);

/* Checks descriptions of access to a block. `unreachable` is the error for a GPU that is not its peer. */
CUresult check_access(const struct block *block, const CUmemAccessDesc *wanted, size_t count,
                      CUresult unreachable);

#endif
