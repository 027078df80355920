/* The CUDA driver, loaded at run time. Only this folder includes it. */
#ifndef FERRY_DEVICE_DRIVER_H
#define FERRY_DEVICE_DRIVER_H

#include <cuda.h>
#include <cudaTypedefs.h>

#include "base/status.h"
#include "device/gpu.h"

/* A name's signature can change between versions, so each is pinned to one that CUDA 12.0 has. */
#define FERRY_DRIVER_CALLS(X)                      \
    X(Init, 2000)                                  \
    X(GetErrorName, 6000)                          \
    X(GetErrorString, 6000)                        \
    X(DeviceGetCount, 2000)                        \
    X(DeviceGetName, 2000)                         \
    X(DeviceGetUuid, 11040)                        \
    X(DeviceGetPCIBusId, 4010)                     \
    X(DeviceGetAttribute, 2000)                    \
    X(DeviceTotalMem, 3020)                        \
    X(DeviceGetP2PAttribute, 8000)                 \
    X(DevicePrimaryCtxRetain, 7000)                \
    X(DevicePrimaryCtxGetState, 7000)              \
    X(CtxGetId, 12000)                             \
    X(CtxGetCurrent, 4000)                         \
    X(CtxSetCurrent, 4000)                         \
    X(CtxPushCurrent, 4000)                        \
    X(CtxPopCurrent, 4000)                         \
    X(CtxSynchronize, 2000)                        \
    X(CtxGetDevice, 2000)                          \
    X(CtxEnablePeerAccess, 4000)                   \
    X(CtxGetStreamPriorityRange, 5050)             \
    X(ThreadExchangeStreamCaptureMode, 10010)      \
    X(StreamCreateWithPriority, 5050)              \
    X(StreamDestroy, 4000)                         \
    X(StreamQuery, 2000)                           \
    X(StreamGetCaptureInfo, 11030)                 \
    X(StreamGetId, 12000)                          \
    X(StreamWaitEvent, 3020)                       \
    X(EventCreate, 2000)                           \
    X(EventRecord, 2000)                           \
    X(EventQuery, 2000)                            \
    X(EventDestroy, 4000)                          \
    X(GraphAddEventRecordNode, 11010)              \
    X(GraphAddDependencies, 10000)                 \
    X(GraphRemoveDependencies, 10000)              \
    X(StreamBatchMemOp, 11070)                     \
    X(MemcpyAsync, 4000)                           \
    X(Memcpy2DAsync, 3020)                         \
    X(ModuleLoadData, 2000)                        \
    X(ModuleGetFunction, 2000)                     \
    X(LaunchKernel, 4000)                          \
    X(MemsetD8Async, 3020)                         \
    X(MemAlloc, 3020)                              \
    X(MemFree, 3020)                               \
    X(MemGetAddressRange, 3020)                    \
    X(MemHostRegister, 6050)                       \
    X(MemHostUnregister, 4000)                     \
    X(MemHostGetDevicePointer, 3020)               \
    X(PointerGetAttributes, 7000)                  \
    X(PointerSetAttribute, 6000)                   \
    X(MemGetHandleForAddressRange, 11070)          \
    X(IpcGetMemHandle, 4010)                       \
    X(IpcOpenMemHandle, 11000)                     \
    X(IpcCloseMemHandle, 4010)                     \
    X(MemGetAllocationGranularity, 10020)          \
    X(MemCreate, 10020)                            \
    X(MemRelease, 10020)                           \
    X(MemAddressReserve, 10020)                    \
    X(MemAddressFree, 10020)                       \
    X(MemMap, 10020)                               \
    X(MemUnmap, 10020)                             \
    X(MemSetAccess, 10020)                         \
    X(MemGetAccess, 10020)                         \
    X(MemRetainAllocationHandle, 11000)            \
    X(MemGetAllocationPropertiesFromHandle, 10020) \
    X(MemExportToShareableHandle, 10020)           \
    X(MemImportFromShareableHandle, 10020)         \
    X(MemPoolExportToShareableHandle, 11020)       \
    X(MemPoolImportFromShareableHandle, 11020)     \
    X(MemPoolExportPointer, 11020)                 \
    X(MemPoolImportPointer, 11020)                 \
    X(MemPoolSetAccess, 11020)                     \
    X(MemPoolDestroy, 11020)

struct ferry_driver {
#define FERRY_DRIVER_FIELD(name, version) PFN_cu##name##_v##version name;
    FERRY_DRIVER_CALLS(FERRY_DRIVER_FIELD)
#undef FERRY_DRIVER_FIELD
};

/* The ways to export memory. The headers of CUDA 12.0 lack the second. */
#define FERRY_BY_DESCRIPTOR CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define FERRY_BY_FABRIC ((CUmemAllocationHandleType)8)

/* Filled in once ferry_driver_load() has succeeded. */
extern struct ferry_driver ferry_driver;

/* After a failure, the next call tries again. */
int ferry_driver_load(void);

/* For a call that the driver may lack. `function` points to a pointer to a function. */
bool ferry_driver_find(const char *name, int version, void *function);

int ferry_driver_check(CUresult result, const char *name);

/* FERRY_CU(MemAlloc, &pointer, bytes) calls cuMemAlloc, and returns a ferry_status. */
#define FERRY_CU(name, ...) ferry_driver_check(ferry_driver.name(__VA_ARGS__), "cu" #name)

/* 0 if the driver does not know the attribute. */
int ferry_driver_attribute(int gpu, CUdevice_attribute which);

struct ferry_segment;

/* In gpu_vmm.c. cuMemRelease undoes the first, and cuMemUnmap the second, which also gives the GPU access. */
int ferry_driver_import(const struct ferry_segment *segment, int fd, CUmemGenericAllocationHandle *handle);
int ferry_driver_map(int gpu, CUdeviceptr address, size_t bytes, CUmemGenericAllocationHandle handle);

static inline CUmemAccessDesc ferry_driver_full_access(int gpu)
{
    return (CUmemAccessDesc){.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ferry_gpu_ordinal(gpu)},
                             .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
}

/* ---- nvml.c ---- */

/* False too where NVML is missing or cannot tell, as in a container that has only one of the GPUs. */
bool ferry_nvml_has_peer_atomics(const char *own_uuid, const char *peers_uuid);

#endif
