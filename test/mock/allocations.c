/* The mock driver's calls for memory that belongs to a context: plain, managed, pinned and registered. */
#include <sys/mman.h>
#include <unistd.h>

#include "test/mock/memory.h"
#include "test/mock/streams.h"

CALL(MemAlloc, 3020, NEEDS_CONTEXT, (CUdeviceptr * address, size_t bytes), (address, bytes))
{
    struct range range = {.kind = PLAIN, .bytes = bytes, .context = current()};
    REQUIRE(bytes > 0, INVALID_VALUE);
    TRY(block_create(PLAIN, current()->gpu, bytes, 0, &range.block));
    return range_add(range, 0, address);
}

CALL(MemAllocManaged, 6000, NEEDS_CONTEXT, (CUdeviceptr * address, size_t bytes, unsigned flags),
     (address, bytes, flags))
{
    REQUIRE(bytes > 0 && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST), INVALID_VALUE);
    return range_add((struct range){.kind = MANAGED, .bytes = bytes, .context = current()}, 0, address);
}

CALL(MemHostAlloc, 2020, NEEDS_CONTEXT, (void **pointer, size_t bytes, unsigned flags),
     (pointer, bytes, flags))
{
    CUdeviceptr address = 0;
    REQUIRE(bytes > 0, INVALID_VALUE);
    TRY(range_add((struct range){.kind = PINNED, .bytes = bytes, .context = current()}, 0, &address));
    *pointer = (void *)address;
    return CUDA_SUCCESS;
}

/* Waits for the work of the memory's own context only. Pools have none, so nothing is awaited. */
static CUresult free_one_of(unsigned kinds, CUdeviceptr address)
{
    struct range *range = range_at(address);
    if (!range)
        violation("%#llx is freed twice, or was never allocated", address);
    REQUIRE(range->base == address && (kinds >> range->kind & 1), INVALID_VALUE);
    const unsigned long long id = range->id;
    if (range->context)
        streams_drain(range->context);
    range = range_at(address);
    if (!range || range->id != id)
        violation("%#llx is freed by two threads at once", address);
    range_remove(range);
    return CUDA_SUCCESS;
}

CALL(MemFree, 3020, NEEDS_CONTEXT, (CUdeviceptr address), (address))
{
    return address ? free_one_of(1 << PLAIN | 1 << MANAGED | 1 << POOLED, address) : CUDA_SUCCESS;
}

CALL(MemFreeHost, 2000, NEEDS_CONTEXT, (void *pointer), (pointer))
{
    return pointer ? free_one_of(1 << PINNED, (CUdeviceptr)pointer) : CUDA_SUCCESS;
}

/* Counts only what this process has mapped. */
CALL(MemGetInfo, 3020, NEEDS_CONTEXT, (size_t * unused, size_t *total), (unused, total))
{
    size_t used = 0;
    for (size_t i = 0; i < ranges.count; i++) {
        const struct block *block = ranges.at[i]->block;
        if (block && block->id.process == getpid() && block_is_on(block, current()->gpu))
            used += block->bytes;
    }
    *unused = used < GPU_BYTES ? GPU_BYTES - used : 0;
    *total = GPU_BYTES;
    return CUDA_SUCCESS;
}

CALL(MemHostRegister, 6050, NEEDS_CONTEXT, (void *pointer, size_t bytes, unsigned flags),
     (pointer, bytes, flags))
{
    CUdeviceptr address = (CUdeviceptr)pointer;
    const size_t lead = address % (size_t)sysconf(_SC_PAGESIZE);
    const struct range *known = range_find(&ranges, address, bytes);
    REQUIRE(pointer && bytes > 0, INVALID_VALUE);
    REQUIRE(!(flags & ~(unsigned)(CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)),
            NOT_SUPPORTED);
    REQUIRE(!known || known->kind != REGISTERED, HOST_MEMORY_ALREADY_REGISTERED);
    REQUIRE(!known && !range_find(&reservations, address, bytes), INVALID_VALUE);
    REQUIRE(msync((char *)pointer - lead, lead + bytes, MS_ASYNC) == 0,
            INVALID_VALUE); /* all of it is mapped */
    return range_add(
        (struct range){.kind = REGISTERED, .base = address, .bytes = bytes, .context = current()}, 0,
        &address);
}

CALL(MemHostUnregister, 4000, NEEDS_CONTEXT, (void *pointer), (pointer))
{
    struct range *range = range_at((CUdeviceptr)pointer);
    REQUIRE(range, HOST_MEMORY_NOT_REGISTERED);
    REQUIRE(range->kind == REGISTERED && range->base == (CUdeviceptr)pointer, INVALID_VALUE);
    range_remove(range);
    return CUDA_SUCCESS;
}

CALL(MemHostGetDevicePointer, 3020, NEEDS_CONTEXT, (CUdeviceptr * address, void *pointer, unsigned flags),
     (address, pointer, flags))
{
    const struct range *range = range_at((CUdeviceptr)pointer);
    REQUIRE(flags == 0 && range && (range->kind == PINNED || range->kind == REGISTERED), INVALID_VALUE);
    *address = (CUdeviceptr)pointer;
    return CUDA_SUCCESS;
}
