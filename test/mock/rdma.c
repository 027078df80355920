/* The mock driver's GPUDirect RDMA calls. A dma-buf is an empty file of the right size. */
#include <sys/mman.h>
#include <unistd.h>

#include "test/mock/memory.h"
#include "test/mock/mock.h"
#include "test/mock/streams.h"

/* It may span mappings, but not allocations. An allocation takes up whole pages. */
static bool is_exportable(CUdeviceptr address, size_t bytes, size_t page)
{
    const CUdeviceptr end = address + bytes;
    for (const struct range *range; (range = range_at(address)) && range->block;) {
        address = (range->base + range->bytes + page - 1) / page * page;
        if (address >= end || range->kind != MAPPING)
            break;
    }
    return address >= end;
}

CALL(MemGetHandleForAddressRange, 11070, NEEDS_CONTEXT,
     (void *handle, CUdeviceptr address, size_t bytes, CUmemRangeHandleType type, unsigned long long flags),
     (handle, address, bytes, type, flags))
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    REQUIRE(machine.dmabuf, NOT_SUPPORTED);
    REQUIRE(handle && type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && flags == 0, INVALID_VALUE);
    REQUIRE(bytes > 0 && address % page == 0 && bytes % page == 0, INVALID_VALUE);
    REQUIRE(is_exportable(address, bytes, page), INVALID_VALUE);
    const int fd = memfd_create("dma-buf", MFD_CLOEXEC);
    REQUIRE(fd >= 0, OPERATING_SYSTEM);
    if (ftruncate(fd, (off_t)bytes) != 0)
        violation("out of host memory");
    *(int *)handle = fd;
    return CUDA_SUCCESS;
}

CALL(PointerSetAttribute, 6000, NEEDS_CONTEXT,
     (const void *value, CUpointer_attribute which, CUdeviceptr address), (value, which, address))
{
    const struct range *range = range_at(address);
    REQUIRE(value && range && which == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, INVALID_VALUE);
    REQUIRE(range->kind != MAPPING, NOT_SUPPORTED);
    return CUDA_SUCCESS;
}

void mock_copy(unsigned long long to, unsigned long long from, unsigned long bytes)
{
    pthread_mutex_lock(&lock);
    gpu_move(current(), COPY_ENGINE, to, from, bytes);
    pthread_mutex_unlock(&lock);
}
