/* Allocates each kind of memory that memory.h lists, through the driver API. */
#include "harness/memory.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "harness/gpu.h"

const char *const memory_kind_names[] = {"pageable",        "pinned", "plain",    "managed",         "pool",
                                         "exportable-pool", "vmm",    "segments", "fabric-segments", NULL};

#ifdef HARNESS_HAS_CUDA

#include <pthread.h>

#include "harness/driver.h"

/* CU_MEM_HANDLE_TYPE_FABRIC, which the headers of CUDA 12.0 lack. */
#define HANDLE_TYPE_FABRIC ((CUmemAllocationHandleType)8)

enum { MOST_GPUS = 64, IN_FIRST_SEGMENT = 4096, UNMAPPED_GRAINS = 8 };

static CUmemLocation current_gpu(void)
{
    CUmemLocation location = {.type = CU_MEM_LOCATION_TYPE_DEVICE};
    DRIVER(CtxGetDevice, 2000, &location.id);
    return location;
}

static CUmemoryPool exportable_pool(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CUmemoryPool pools[MOST_GPUS];
    const CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                       .location = current_gpu()};
    if (properties.location.id >= MOST_GPUS)
        harness_die("making a pool", "too many GPUs");
    CUmemoryPool *pool = &pools[properties.location.id];
    pthread_mutex_lock(&lock);
    if (!*pool)
        DRIVER(MemPoolCreate, 11020, pool, &properties);
    pthread_mutex_unlock(&lock);
    return *pool;
}

static CUdeviceptr alloc_from_pool(enum memory_kind kind, size_t bytes)
{
    CUdeviceptr address = 0;
    CUstream stream = NULL;
    DRIVER(StreamCreate, 2000, &stream, CU_STREAM_NON_BLOCKING);
    if (kind == MEMORY_POOL)
        DRIVER(MemAllocAsync, 11020, &address, bytes, stream);
    else
        DRIVER(MemAllocFromPoolAsync, 11020, &address, bytes, exportable_pool(), stream);
    DRIVER(StreamSynchronize, 2000, stream);
    DRIVER(StreamDestroy, 4000, stream);
    return address;
}

/* The layout follows from the kind and the size, so no state is kept between allocating and freeing. */
struct layout {
    CUmemAllocationProp properties;
    bool segmented;
    size_t grain, lead, mapped, reserved;
};

/* Segments alternate between one and two granules. */
static size_t segment_at(const struct layout *layout, size_t offset)
{
    if (!layout->segmented)
        return layout->mapped;
    return offset % (3 * layout->grain) == 0 ? layout->grain : 2 * layout->grain;
}

static struct layout lay_out(enum memory_kind kind, size_t bytes)
{
    struct layout layout = {.properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = current_gpu()},
                            .segmented = kind != MEMORY_VMM};
    /* Before the handle type is set, so that only cuMemCreate can refuse that. */
    DRIVER(MemGetAllocationGranularity, 10020, &layout.grain, &layout.properties,
           CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    if (!layout.segmented) {
        layout.mapped = layout.reserved = (bytes + layout.grain - 1) / layout.grain * layout.grain;
        return layout;
    }
    layout.properties.requestedHandleTypes =
        kind == MEMORY_SEGMENTS ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : HANDLE_TYPE_FABRIC;
    layout.lead = layout.grain - IN_FIRST_SEGMENT;
    while (layout.mapped < layout.lead + bytes)
        layout.mapped += segment_at(&layout, layout.mapped);
    layout.reserved = layout.mapped + UNMAPPED_GRAINS * layout.grain;
    return layout;
}

/* The handles stay unreleased while they are mapped, as in PyTorch and NCCL. */
static CUdeviceptr map_segments(enum memory_kind kind, size_t bytes)
{
    const struct layout layout = lay_out(kind, bytes);
    const CUmemAccessDesc access = {layout.properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUdeviceptr base = 0;
    DRIVER(MemAddressReserve, 10020, &base, layout.reserved, layout.grain, 0, 0);
    for (size_t at = 0; at < layout.mapped; at += segment_at(&layout, at)) {
        CUmemGenericAllocationHandle handle = 0;
        const CUresult result =
            DRIVER_TRY(MemCreate, 10020, &handle, segment_at(&layout, at), &layout.properties, 0);
        /* A driver older than fabric handles calls their type invalid. */
        if (kind == MEMORY_FABRIC_SEGMENTS && at == 0 &&
            (result == CUDA_ERROR_NOT_PERMITTED || result == CUDA_ERROR_NOT_SUPPORTED ||
             result == CUDA_ERROR_INVALID_VALUE)) {
            DRIVER(MemAddressFree, 10020, base, layout.reserved);
            return 0;
        }
        harness_driver_check(result, "cuMemCreate");
        DRIVER(MemMap, 10020, base + at, segment_at(&layout, at), 0, handle, 0);
    }
    DRIVER(MemSetAccess, 10020, base, layout.mapped, &access, 1);
    return base + layout.lead;
}

static void unmap_segment(CUdeviceptr address, size_t bytes)
{
    CUmemGenericAllocationHandle handle = 0;
    DRIVER(MemRetainAllocationHandle, 11000, &handle, (void *)address);
    DRIVER(MemRelease, 10020, handle);
    DRIVER(MemUnmap, 10020, address, bytes);
    DRIVER(MemRelease, 10020, handle); /* cuMemCreate's reference */
}

static void unmap_segments(enum memory_kind kind, CUdeviceptr address, size_t bytes)
{
    const struct layout layout = lay_out(kind, bytes);
    const CUdeviceptr base = address - layout.lead;
    for (size_t at = 0; at < layout.mapped; at += segment_at(&layout, at)) {
        unmap_segment(base + at, segment_at(&layout, at));
    }
    DRIVER(MemAddressFree, 10020, base, layout.reserved);
}

void harness_memory_remap_segment(void *pointer)
{
    const struct layout layout = lay_out(MEMORY_SEGMENTS, 1);
    const CUmemAccessDesc access = {layout.properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const CUdeviceptr second = (CUdeviceptr)pointer + IN_FIRST_SEGMENT;
    const size_t bytes = segment_at(&layout, layout.grain);
    CUmemGenericAllocationHandle handle = 0;
    unmap_segment(second, bytes);
    DRIVER(MemCreate, 10020, &handle, bytes, &layout.properties, 0);
    DRIVER(MemMap, 10020, second, bytes, 0, handle, 0);
    DRIVER(MemSetAccess, 10020, second, bytes, &access, 1);
}

static void *driver_alloc(enum memory_kind kind, size_t bytes)
{
    CUdeviceptr address = 0;
    void *pointer = NULL;
    switch (kind) {
    case MEMORY_PINNED:
        DRIVER(MemHostAlloc, 2020, &pointer, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
        return pointer;
    case MEMORY_PLAIN:
        DRIVER(MemAlloc, 3020, &address, bytes);
        return (void *)address;
    case MEMORY_MANAGED:
        DRIVER(MemAllocManaged, 6000, &address, bytes, CU_MEM_ATTACH_GLOBAL);
        return (void *)address;
    case MEMORY_POOL:
    case MEMORY_EXPORTABLE_POOL:
        return (void *)alloc_from_pool(kind, bytes);
    default:
        return (void *)map_segments(kind, bytes);
    }
}

static void driver_free(enum memory_kind kind, void *pointer, size_t bytes)
{
    if (kind == MEMORY_PINNED)
        DRIVER(MemFreeHost, 2000, pointer);
    else if (kind == MEMORY_VMM || kind == MEMORY_SEGMENTS || kind == MEMORY_FABRIC_SEGMENTS)
        unmap_segments(kind, (CUdeviceptr)pointer, bytes);
    else
        DRIVER(MemFree, 3020, (CUdeviceptr)pointer);
}

#else

#pragma GCC diagnostic ignored "-Wunused-parameter"

void harness_memory_remap_segment(void *pointer)
{
    harness_die(memory_kind_names[MEMORY_SEGMENTS], "built without CUDA");
}

static void *driver_alloc(enum memory_kind kind, size_t bytes)
{
    harness_die(memory_kind_names[kind], "built without CUDA");
}

static void driver_free(enum memory_kind kind, void *pointer, size_t bytes)
{
    harness_die(memory_kind_names[kind], "built without CUDA");
}

#endif

/* Both mmap and the driver refuse a size of 0. */
static size_t at_least_one(size_t bytes)
{
    return bytes > 0 ? bytes : 1;
}

void *harness_memory_alloc(enum memory_kind kind, size_t bytes)
{
    if (kind != MEMORY_PAGEABLE)
        return driver_alloc(kind, at_least_one(bytes));
    void *pages = mmap(NULL, at_least_one(bytes), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        harness_die("mmap", strerror(errno));
    return pages;
}

void harness_memory_free(enum memory_kind kind, void *pointer, size_t bytes)
{
    if (!pointer)
        return;
    if (kind != MEMORY_PAGEABLE)
        driver_free(kind, pointer, at_least_one(bytes));
    else if (munmap(pointer, at_least_one(bytes)) != 0)
        harness_die("munmap", strerror(errno));
}
