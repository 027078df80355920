/* Preparing GPU memory for a NIC. */
#include "device/context.h"

struct ferry_gpu_rdma ferry_gpu_rdma_abilities(int gpu)
{
    return (struct ferry_gpu_rdma){
        .dmabuf = ferry_driver_attribute(gpu, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0,
        .peermem = ferry_driver_attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0,
        .orders_writes = ferry_driver_attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
                         CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER,
        .is_coherent = ferry_gpu_has_host_atomics(gpu)};
}

int ferry_gpu_export_dmabuf(int gpu, void *pages, size_t bytes, int *fd)
{
    return FERRY_ON_GPU(gpu, FERRY_CU(MemGetHandleForAddressRange, fd, (CUdeviceptr)pages, bytes,
                                      CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
}

void ferry_gpu_finish_copies_in(int gpu, void *pointer)
{
    const unsigned yes = 1;
    const int status = FERRY_ON_GPU(
        gpu, FERRY_CU(PointerSetAttribute, &yes, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, (CUdeviceptr)pointer));
    if (status != FERRY_OK)
        ferry_log(FERRY_LOG_INFO, "while preparing memory for a NIC: %s", ferry_last_error());
}
