/*
 * The mock driver's memory pools. An allocation happens at once, without waiting for its turn on the stream.
 */
#include <string.h>
#include <unistd.h>

#include "test/mock/memory.h"
#include "test/mock/streams.h"

static CUresult check_pool(CUmemoryPool pool)
{
    REQUIRE(pool, INVALID_VALUE);
    if (pool->destroyed)
        violation("a pool is used after cuMemPoolDestroy");
    return CUDA_SUCCESS;
}

static CUresult create(int gpu, unsigned handle_types, CUmemoryPool *pool)
{
    struct block *block = NULL;
    TRY(block_create(POOL, gpu, 0, handle_types, &block));
    *pool = mock_alloc(sizeof(**pool));
    (*pool)->block = block;
    (*pool)->access[gpu] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return CUDA_SUCCESS;
}

static CUresult default_pool(int gpu, CUmemoryPool *pool)
{
    static CUmemoryPool pools[MOST_GPUS];
    REQUIRE(is_gpu(gpu), INVALID_DEVICE);
    if (!pools[gpu])
        TRY(create(gpu, 0, &pools[gpu]));
    pools[gpu]->is_default = true;
    *pool = pools[gpu];
    return CUDA_SUCCESS;
}

static CUresult allocate(CUmemoryPool pool, size_t bytes, CUdeviceptr *address)
{
    struct range range = {.kind = POOLED, .bytes = bytes, .pool = pool};
    REQUIRE(bytes > 0 && !pool->imported, INVALID_VALUE);
    TRY(block_create(POOLED, pool->block->gpu, bytes, pool->block->handle_types, &range.block));
    range.block->pool = pool->block->id;
    return range_add(range, 0, address);
}

CALL(DeviceGetDefaultMemPool, 11020, NEEDS_INIT, (CUmemoryPool * pool, CUdevice gpu), (pool, gpu))
{
    return default_pool(gpu, pool);
}

CALL(MemPoolCreate, 11020, NEEDS_INIT, (CUmemoryPool * pool, const CUmemPoolProps *properties),
     (pool, properties))
{
    REQUIRE(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE);
    REQUIRE(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE && is_gpu(properties->location.id),
            INVALID_VALUE);
    TRY(check_handle_types(properties->handleTypes));
    return create(properties->location.id, properties->handleTypes, pool);
}

/* Its allocations live on until they are freed. */
CALL(MemPoolDestroy, 11020, NEEDS_INIT, (CUmemoryPool pool), (pool))
{
    TRY(check_pool(pool));
    REQUIRE(!pool->is_default, INVALID_VALUE);
    pool->destroyed = true;
    outstanding -= pool->imported;
    block_drop(pool->block);
    return CUDA_SUCCESS;
}

CALL(MemAllocAsync, 11020, NEEDS_CONTEXT, (CUdeviceptr * address, size_t bytes, CUstream stream),
     (address, bytes, stream))
{
    CUmemoryPool pool = NULL;
    TRY(default_pool(stream_context(stream)->gpu, &pool));
    return allocate(pool, bytes, address);
}

CALL(MemAllocFromPoolAsync, 11020, NEEDS_CONTEXT,
     (CUdeviceptr * address, size_t bytes, CUmemoryPool pool, CUstream stream),
     (address, bytes, pool, stream))
{
    TRY(check_pool(pool));
    return allocate(pool, bytes, address);
}

CALL(MemPoolSetAccess, 11020, NEEDS_INIT, (CUmemoryPool pool, const CUmemAccessDesc *wanted, size_t count),
     (pool, wanted, count))
{
    TRY(check_pool(pool));
    TRY(check_access(pool->block, wanted, count, CUDA_ERROR_INVALID_VALUE));
    for (size_t i = 0; i < count; i++)
        pool->access[wanted[i].location.id] = (unsigned char)wanted[i].flags;
    return CUDA_SUCCESS;
}

CALL(MemPoolExportToShareableHandle, 11020, NEEDS_INIT,
     (void *shareable, CUmemoryPool pool, CUmemAllocationHandleType type, unsigned long long flags),
     (shareable, pool, type, flags))
{
    TRY(check_pool(pool));
    REQUIRE(flags == 0 && !pool->imported, INVALID_VALUE);
    TRY(block_export(pool->block, type, shareable));
    pool->exported = true;
    return CUDA_SUCCESS;
}

CALL(MemPoolImportFromShareableHandle, 11020, NEEDS_INIT,
     (CUmemoryPool * pool, void *shareable, CUmemAllocationHandleType type, unsigned long long flags),
     (pool, shareable, type, flags))
{
    struct block *block = NULL;
    REQUIRE(flags == 0, INVALID_VALUE);
    TRY(block_import(shareable, type, POOL, &block));
    if (block->id.process == getpid())
        violation("a pool is imported by its own process, and importing is specified only for another");
    *pool = mock_alloc(sizeof(**pool));
    (*pool)->block = block;
    (*pool)->imported = true;
    outstanding++;
    return CUDA_SUCCESS;
}

/* The pool must have been exported first. */
CALL(MemPoolExportPointer, 11020, NEEDS_INIT, (CUmemPoolPtrExportData * data, CUdeviceptr address),
     (data, address))
{
    const struct range *range = range_at(address);
    REQUIRE(range && range->kind == POOLED && range->base == address && range->pool->exported, INVALID_VALUE);
    memset(data, 0, sizeof(*data));
    memcpy(data, &range->block->id, sizeof(range->block->id));
    return CUDA_SUCCESS;
}

CALL(MemPoolImportPointer, 11020, NEEDS_INIT,
     (CUdeviceptr * address, CUmemoryPool pool, CUmemPoolPtrExportData *data), (address, pool, data))
{
    TRY(check_pool(pool));
    REQUIRE(pool->imported, INVALID_VALUE);
    struct block *block = block_open(data, POOLED);
    REQUIRE(block, INVALID_VALUE);
    if (!same_block_id(&block->pool, &pool->block->id)) {
        block_drop(block);
        return CUDA_ERROR_INVALID_VALUE;
    }
    for (size_t i = 0; i < ranges.count; i++)
        if (ranges.at[i]->pool == pool && same_block_id(&ranges.at[i]->block->id, &block->id))
            violation(
                "a pointer is imported twice into one pool, and such imports are not promised to be counted");
    return range_add((struct range){.kind = POOLED, .bytes = block->bytes, .block = block, .pool = pool}, 0,
                     address);
}
