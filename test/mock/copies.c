/* The mock driver's copies, memsets and stream memory operations. */
#include <limits.h>

#include "test/mock/memory.h"
#include "test/mock/streams.h"

enum { MOST_STORES = 255 };

struct side {
    CUdeviceptr address;
    size_t pitch;
    unsigned long long id; /* of its memory when it was submitted; 0 is pageable */
};

struct copy {
    struct side to, from;
    size_t width, height;
};

static unsigned long long id_at(CUdeviceptr address)
{
    const struct range *range = range_at(address);
    return range ? range->id : 0;
}

/* All of it must be pageable, or lie in one allocation, or in mappings that follow each other. */
static CUresult check_span(CUdeviceptr address, size_t bytes)
{
    const struct range *range = range_at(address);
    REQUIRE(address && address + bytes > address, INVALID_VALUE);
    if (!range) {
        REQUIRE(!range_find(&ranges, address, bytes) && !range_find(&reservations, address, bytes),
                INVALID_VALUE);
        return CUDA_SUCCESS;
    }
    while (range->base + range->bytes < address + bytes) {
        REQUIRE(range->kind == MAPPING, INVALID_VALUE);
        range = range_at(range->base + range->bytes);
        REQUIRE(range, INVALID_VALUE);
    }
    return CUDA_SUCCESS;
}

static bool is_primary_memory(CUdeviceptr address)
{
    const struct range *range = range_at(address);
    return range && range->kind == PLAIN && range->context->primary;
}

static void check_still_there(const struct side *side)
{
    if (side->id != 0 && side->id != id_at(side->address))
        violation("the memory at %#llx was freed, unmapped or unregistered with a copy still queued",
                  side->address);
}

static void run_copy(CUcontext context, const void *arguments)
{
    const struct copy *copy = arguments;
    check_still_there(&copy->to);
    check_still_there(&copy->from);
    for (size_t row = 0; row < copy->height; row++)
        gpu_move(context, COPY_ENGINE, copy->to.address + row * copy->to.pitch,
                 copy->from.address + row * copy->from.pitch, copy->width);
}

static CUresult submit_copy(struct copy copy, CUstream stream)
{
    if (copy.width == 0 || copy.height == 0)
        return CUDA_SUCCESS;
    TRY(check_span(copy.to.address, (copy.height - 1) * copy.to.pitch + copy.width));
    TRY(check_span(copy.from.address, (copy.height - 1) * copy.from.pitch + copy.width));
    copy.to.id = id_at(copy.to.address);
    copy.from.id = id_at(copy.from.address);
    return stream_submit(stream, run_copy, &copy, sizeof(copy),
                         is_primary_memory(copy.to.address) || is_primary_memory(copy.from.address));
}

CALL(MemcpyAsync, 4000, NEEDS_CONTEXT, (CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream),
     (to, from, bytes, stream))
{
    return submit_copy((struct copy){{.address = to}, {.address = from}, bytes, 1}, stream);
}

CALL(Memcpy2DAsync, 3020, NEEDS_CONTEXT, (const CUDA_MEMCPY2D *in, CUstream stream), (in, stream))
{
    REQUIRE(in->srcMemoryType != CU_MEMORYTYPE_ARRAY && in->dstMemoryType != CU_MEMORYTYPE_ARRAY,
            NOT_SUPPORTED);
    REQUIRE(in->srcMemoryType && in->srcPitch >= in->srcXInBytes + in->WidthInBytes &&
                in->srcPitch <= INT_MAX,
            INVALID_VALUE);
    REQUIRE(in->dstMemoryType && in->dstPitch >= in->dstXInBytes + in->WidthInBytes &&
                in->dstPitch <= INT_MAX,
            INVALID_VALUE);
    const CUdeviceptr to = in->dstMemoryType == CU_MEMORYTYPE_HOST ? (CUdeviceptr)in->dstHost : in->dstDevice;
    const CUdeviceptr from =
        in->srcMemoryType == CU_MEMORYTYPE_HOST ? (CUdeviceptr)in->srcHost : in->srcDevice;
    const struct copy copy = {
        .to = {.address = to + in->dstY * in->dstPitch + in->dstXInBytes, .pitch = in->dstPitch},
        .from = {.address = from + in->srcY * in->srcPitch + in->srcXInBytes, .pitch = in->srcPitch},
        .width = in->WidthInBytes,
        .height = in->Height};
    return submit_copy(copy, stream);
}

struct write {
    CUdeviceptr to;
    uint64_t value;
    size_t bytes;
};

static void run_fill(CUcontext context, const void *arguments)
{
    const struct write *fill = arguments;
    gpu_set(context, fill->to, (unsigned char)fill->value, fill->bytes);
}

CALL(MemsetD8Async, 3020, NEEDS_CONTEXT, (CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream),
     (to, value, bytes, stream))
{
    if (bytes == 0)
        return CUDA_SUCCESS;
    REQUIRE(range_at(to), INVALID_VALUE);
    TRY(check_span(to, bytes));
    return stream_submit(stream, run_fill, &(struct write){to, value, bytes}, sizeof(struct write), false);
}

static void run_stores(CUcontext context, const void *arguments)
{
    for (const struct write *store = arguments; store->bytes > 0; store++)
        gpu_store(context, STREAM_STORE, store->to, store->value, store->bytes);
}

CALL(StreamBatchMemOp, 11070, NEEDS_CONTEXT,
     (CUstream stream, unsigned count, CUstreamBatchMemOpParams *batch, unsigned flags),
     (stream, count, batch, flags))
{
    struct write stores[MOST_STORES + 1];
    REQUIRE(count > 0 && count <= MOST_STORES && flags == 0, INVALID_VALUE);
    if (skips_kernels && count == 1 && batch->operation == CU_STREAM_MEM_OP_WAIT_VALUE_64)
        return stream_submit(stream, NULL, batch, 0, false);
    for (unsigned i = 0; i < count; i++) {
        const bool wide = batch[i].operation == CU_STREAM_MEM_OP_WRITE_VALUE_64;
        REQUIRE(wide || batch[i].operation == CU_STREAM_MEM_OP_WRITE_VALUE_32, NOT_SUPPORTED);
        REQUIRE(batch[i].writeValue.flags == 0, INVALID_VALUE);
        stores[i] =
            (struct write){batch[i].writeValue.address,
                           wide ? batch[i].writeValue.value64 : batch[i].writeValue.value, wide ? 8 : 4};
    }
    stores[count] = (struct write){.bytes = 0};
    return stream_submit(stream, run_stores, stores, (count + 1) * sizeof(stores[0]), false);
}
