/*
 * The mock driver's virtual memory management. Nothing here waits for streams: the real driver may, but does
 * not promise to.
 */
#include <unistd.h>

#include "test/mock/memory.h"

struct handle {
    struct block *block;
    unsigned references, mappings;
};

static CUmemGenericAllocationHandle refer(struct handle *handle)
{
    handle->references++;
    outstanding++;
    return (uintptr_t)handle;
}

CUmemGenericAllocationHandle handle_create(struct block *block)
{
    struct handle *handle = mock_alloc(sizeof(*handle));
    handle->block = block;
    return refer(handle);
}

static struct handle *held(CUmemGenericAllocationHandle value, const char *call)
{
    struct handle *handle = (struct handle *)value;
    if (!handle || handle->references == 0)
        violation("%s: the handle was released before, or never made", call);
    return handle;
}

struct block *handle_block(CUmemGenericAllocationHandle handle, const char *call)
{
    return held(handle, call)->block;
}

static void drop_if_unused(struct handle *handle)
{
    if (handle->references == 0 && handle->mappings == 0)
        block_drop(handle->block);
}

static CUresult check_properties(const CUmemAllocationProp *properties)
{
    REQUIRE(properties && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE);
    REQUIRE(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE);
    REQUIRE(is_gpu(properties->location.id), INVALID_DEVICE);
    return CUDA_SUCCESS;
}

CALL(MemGetAllocationGranularity, 10020, NEEDS_INIT,
     (size_t * grain, const CUmemAllocationProp *properties, CUmemAllocationGranularity_flags which),
     (grain, properties, which))
{
    TRY(check_properties(properties));
    *grain = GRAIN;
    return CUDA_SUCCESS;
}

CALL(MemCreate, 10020, NEEDS_INIT,
     (CUmemGenericAllocationHandle * handle, size_t bytes, const CUmemAllocationProp *properties,
      unsigned long long flags),
     (handle, bytes, properties, flags))
{
    struct block *block = NULL;
    REQUIRE(bytes > 0 && bytes % GRAIN == 0 && flags == 0, INVALID_VALUE);
    TRY(check_properties(properties));
    TRY(check_handle_types(properties->requestedHandleTypes));
    TRY(block_create(MAPPING, properties->location.id, bytes, properties->requestedHandleTypes, &block));
    *handle = handle_create(block);
    return CUDA_SUCCESS;
}

CALL(MemRelease, 10020, NEEDS_INIT, (CUmemGenericAllocationHandle value), (value))
{
    struct handle *handle = held(value, "cuMemRelease");
    handle->references--;
    outstanding--;
    drop_if_unused(handle);
    return CUDA_SUCCESS;
}

CALL(MemRetainAllocationHandle, 11000, NEEDS_INIT, (CUmemGenericAllocationHandle * handle, void *address),
     (handle, address))
{
    const struct range *range = range_at((CUdeviceptr)address);
    REQUIRE(range && range->kind == MAPPING, INVALID_VALUE);
    *handle = refer(range->handle);
    return CUDA_SUCCESS;
}

CALL(MemGetAllocationPropertiesFromHandle, 10020, NEEDS_INIT,
     (CUmemAllocationProp * properties, CUmemGenericAllocationHandle handle), (properties, handle))
{
    const struct block *block = held(handle, "cuMemGetAllocationPropertiesFromHandle")->block;
    *properties = (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                        .requestedHandleTypes = block->handle_types,
                                        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = block->gpu}};
    return CUDA_SUCCESS;
}

CALL(MemExportToShareableHandle, 10020, NEEDS_INIT,
     (void *shareable, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
      unsigned long long flags),
     (shareable, handle, type, flags))
{
    REQUIRE(flags == 0, INVALID_VALUE);
    return block_export(held(handle, "cuMemExportToShareableHandle")->block, type, shareable);
}

CALL(MemImportFromShareableHandle, 10020, NEEDS_INIT,
     (CUmemGenericAllocationHandle * handle, void *shareable, CUmemAllocationHandleType type),
     (handle, shareable, type))
{
    struct block *block = NULL;
    TRY(block_import(shareable, type, MAPPING, &block));
    ((unsigned)type == BY_FD ? &imports_by_fd : &imports_by_fabric)->successes++;
    *handle = handle_create(block);
    return CUDA_SUCCESS;
}

/* `hint` is only a hint, and is not taken. */
CALL(MemAddressReserve, 10020, NEEDS_INIT,
     (CUdeviceptr * address, size_t bytes, size_t alignment, CUdeviceptr hint, unsigned long long flags),
     (address, bytes, alignment, hint, flags))
{
    REQUIRE(bytes > 0 && (bytes | hint) % (size_t)sysconf(_SC_PAGESIZE) == 0, INVALID_VALUE);
    REQUIRE((alignment & (alignment - 1)) == 0 && flags == 0, INVALID_VALUE);
    return range_add((struct range){.kind = RESERVATION, .bytes = bytes},
                     alignment > GRAIN ? alignment : GRAIN, address);
}

CALL(MemAddressFree, 10020, NEEDS_INIT, (CUdeviceptr address, size_t bytes), (address, bytes))
{
    struct range *reservation = range_find(&reservations, address, 1);
    if (!reservation)
        violation("cuMemAddressFree: %#llx is freed twice, or was never reserved", address);
    REQUIRE(reservation->base == address && reservation->bytes == bytes, INVALID_VALUE);
    if (range_find(&ranges, address, bytes))
        violation("cuMemAddressFree: the reservation at %#llx still has mappings", address);
    range_remove(reservation);
    return CUDA_SUCCESS;
}

CALL(MemMap, 10020, NEEDS_INIT,
     (CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle value,
      unsigned long long flags),
     (address, bytes, offset, value, flags))
{
    struct handle *handle = held(value, "cuMemMap");
    const size_t whole =
        handle->block->multicast_bytes ? handle->block->multicast_bytes : handle->block->bytes;
    if (handle->block->multicast_bytes)
        TRY(multicast_check_mapping(handle->block, address, bytes));
    const struct range *reservation = range_find(&reservations, address, 1);
    REQUIRE(bytes > 0 && (address | bytes) % GRAIN == 0 && bytes <= whole && flags == 0, INVALID_VALUE);
    REQUIRE(offset == 0 && bytes == whole, NOT_SUPPORTED);
    REQUIRE(reservation && bytes <= reservation->base + reservation->bytes - address, INVALID_VALUE);
    REQUIRE(!range_find(&ranges, address, bytes), INVALID_VALUE);
    handle->mappings++;
    return range_add(
        (struct range){
            .kind = MAPPING, .base = address, .bytes = bytes, .block = handle->block, .handle = handle},
        0, &address);
}

static bool is_whole_mappings(CUdeviceptr address, size_t bytes)
{
    for (size_t done = 0; done < bytes;) {
        const struct range *range = range_at(address + done);
        if (!range || range->kind != MAPPING || range->base != address + done || range->bytes > bytes - done)
            return false;
        done += range->bytes;
    }
    return bytes > 0;
}

CALL(MemUnmap, 10020, NEEDS_INIT, (CUdeviceptr address, size_t bytes), (address, bytes))
{
    if (!is_whole_mappings(address, bytes))
        violation("cuMemUnmap takes whole mappings only, which %zu bytes at %#llx are not", bytes, address);
    for (struct range *range; (range = range_find(&ranges, address, bytes));) {
        struct handle *handle = range->handle;
        range_remove(range);
        handle->mappings--;
        drop_if_unused(handle);
    }
    return CUDA_SUCCESS;
}

CALL(MemSetAccess, 10020, NEEDS_INIT,
     (CUdeviceptr address, size_t bytes, const CUmemAccessDesc *wanted, size_t count),
     (address, bytes, wanted, count))
{
    REQUIRE(is_whole_mappings(address, bytes), INVALID_VALUE);
    for (CUdeviceptr at = address; at < address + bytes; at += range_at(at)->bytes)
        TRY(check_access(range_at(at)->block, wanted, count, CUDA_ERROR_INVALID_DEVICE));
    for (CUdeviceptr at = address; at < address + bytes; at += range_at(at)->bytes)
        for (size_t i = 0; i < count; i++)
            range_at(at)->access[wanted[i].location.id] = (unsigned char)wanted[i].flags;
    return CUDA_SUCCESS;
}

CALL(MemGetAccess, 10020, NEEDS_INIT,
     (unsigned long long *flags, const CUmemLocation *location, CUdeviceptr address),
     (flags, location, address))
{
    const struct range *range = range_at(address);
    REQUIRE(range && range->kind == MAPPING && location->type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE);
    REQUIRE(is_gpu(location->id), INVALID_DEVICE);
    *flags = range->access[location->id];
    return CUDA_SUCCESS;
}
