/* The mock driver's pointer attribute queries. */
#include <string.h>

#include "test/mock/memory.h"

/* For an address that the driver does not know, every answer is zero. */
struct attributes {
    CUcontext context;
    CUmemoryPool pool;
    CUdeviceptr on_device, on_host, range_base, mapping_base;
    size_t range_bytes, mapping_bytes;
    unsigned long long id;
    unsigned type, managed, legacy, mapped, handle_types;
    int gpu;
};

static struct attributes attributes_of(CUdeviceptr address)
{
    const struct range *range = range_at(address);
    const struct range *reservation = range_find(&reservations, address, 1);
    const struct range *whole = reservation ? reservation : range;
    if (!range)
        return whole ? (struct attributes){.range_base = whole->base, .range_bytes = whole->bytes}
                     : (struct attributes){0};
    return (struct attributes){
        .context = range->context,
        .pool = range->pool,
        .on_device = current() && range_access(range, current()) ? address : 0,
        .on_host = range->block ? 0 : address,
        .range_base = whole->base,
        .range_bytes = whole->bytes,
        .mapping_base = range->base,
        .mapping_bytes = range->bytes,
        .id = range->id,
        .type = range->block || range->kind == MANAGED ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST,
        .managed = range->kind == MANAGED,
        .legacy = range->kind == PLAIN,
        .mapped = 1,
        .handle_types = range->block ? range->block->handle_types : 0,
        .gpu = range->block ? range->block->gpu : range->context->gpu,
    };
}

static CUresult answer(const struct attributes *attributes, CUpointer_attribute which, void *data)
{
#define ANSWER(attribute, type, member)                  \
    case CU_POINTER_ATTRIBUTE_##attribute:               \
        memcpy(data, &attributes->member, sizeof(type)); \
        return CUDA_SUCCESS

    REQUIRE(data, INVALID_VALUE);
    switch (which) {
        ANSWER(CONTEXT, void *, context);
        ANSWER(MEMPOOL_HANDLE, void *, pool);
        ANSWER(DEVICE_POINTER, CUdeviceptr, on_device);
        ANSWER(HOST_POINTER, void *, on_host);
        ANSWER(RANGE_START_ADDR, CUdeviceptr, range_base);
        ANSWER(RANGE_SIZE, size_t, range_bytes);
        ANSWER(MAPPING_BASE_ADDR, CUdeviceptr, mapping_base);
        ANSWER(MAPPING_SIZE, size_t, mapping_bytes);
        ANSWER(BUFFER_ID, unsigned long long, id);
        ANSWER(MEMORY_TYPE, unsigned, type);
        ANSWER(IS_MANAGED, unsigned, managed);
        ANSWER(IS_LEGACY_CUDA_IPC_CAPABLE, unsigned, legacy);
        ANSWER(MAPPED, unsigned, mapped);
        ANSWER(ALLOWED_HANDLE_TYPES, unsigned, handle_types);
        ANSWER(DEVICE_ORDINAL, int, gpu);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
#undef ANSWER
}

CALL(PointerGetAttribute, 4000, NEEDS_INIT, (void *data, CUpointer_attribute which, CUdeviceptr address),
     (data, which, address))
{
    const struct attributes attributes = attributes_of(address);
    const bool of_range =
        which == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR || which == CU_POINTER_ATTRIBUTE_RANGE_SIZE;
    REQUIRE(attributes.mapped ||
                (attributes.range_base && (of_range || which == CU_POINTER_ATTRIBUTE_MAPPED)),
            INVALID_VALUE);
    REQUIRE(which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER || current(), INVALID_CONTEXT);
    REQUIRE(which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER || attributes.on_device, INVALID_VALUE);
    REQUIRE(which != CU_POINTER_ATTRIBUTE_HOST_POINTER || attributes.on_host, INVALID_VALUE);
    return answer(&attributes, which, data);
}

CALL(PointerGetAttributes, 7000, NEEDS_INIT,
     (unsigned count, CUpointer_attribute *which, void **data, CUdeviceptr address),
     (count, which, data, address))
{
    const struct attributes attributes = attributes_of(address);
    for (unsigned i = 0; i < count; i++) {
        REQUIRE(which[i] != CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR &&
                    which[i] != CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
                INVALID_VALUE);
        TRY(answer(&attributes, which[i], data[i]));
    }
    return CUDA_SUCCESS;
}

CALL(MemGetAddressRange, 3020, NEEDS_CONTEXT, (CUdeviceptr * base, size_t *bytes, CUdeviceptr address),
     (base, bytes, address))
{
    const struct range *range = range_at(address);
    REQUIRE(range, NOT_FOUND);
    if (base)
        *base = range->base;
    if (bytes)
        *bytes = range->bytes;
    return CUDA_SUCCESS;
}
