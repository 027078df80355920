/* Tests that the mock driver enforces its rules, and that the harness's kinds of memory work on it. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "device/copy_launch.h"
#include "harness/driver.h"
#include "harness/gpu.h"
#include "harness/memory.h"
#include "test/mock/mock.h"
#include "test/support/check.h"

#define FABRIC ((CUmemAllocationHandleType)8)
#define POSIX_FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define REFUSED(error, ...) CHECK_EQUAL(DRIVER_TRY(__VA_ARGS__), CUDA_ERROR_##error)

enum { GRAIN = 2 << 20 };

static void use_gpu(int gpu)
{
    CUcontext context = NULL;
    DRIVER(DevicePrimaryCtxRetain, 7000, &context, gpu);
    DRIVER(CtxSetCurrent, 4000, context);
}

static CUdeviceptr allocate(enum memory_kind kind)
{
    return (CUdeviceptr)harness_memory_alloc(kind, 64);
}

static CUmemAccessDesc access_for(int gpu)
{
    return (CUmemAccessDesc){{CU_MEM_LOCATION_TYPE_DEVICE, gpu}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
}

static void store(CUdeviceptr to, uint64_t value)
{
    CUstreamBatchMemOpParams op = {
        .writeValue = {.operation = CU_STREAM_MEM_OP_WRITE_VALUE_64, .address = to, .value64 = value}};
    DRIVER(StreamBatchMemOp, 11070, NULL, 1, &op, 0);
    gpu_await(NULL);
}

static uint64_t load(CUdeviceptr from)
{
    uint64_t word = 0;
    gpu_copy(&word, (void *)from, sizeof(word));
    return word;
}

static void add(CUdeviceptr to)
{
    struct ferry_copy_launch launch = {.header.batch = {.pieces = 1, .entries = 1},
                                       .entries = {{to, 1, 8, {.kind = FERRY_ENTRY_ADD}}}};
    launch.header.queue = harness_memory_alloc(MEMORY_PINNED, sizeof(*launch.header.queue));
    launch.header.claims = harness_memory_alloc(MEMORY_PLAIN, sizeof(*launch.header.claims));
    CUmodule module = NULL;
    CUfunction function = NULL;
    store((CUdeviceptr)&launch.header.claims->claim, 0);
    store((CUdeviceptr)&launch.header.claims->done, 0);
    DRIVER(ModuleLoadData, 2000, &module, "");
    DRIVER(ModuleGetFunction, 2000, &function, module, "ferry_copy_short");
    DRIVER(LaunchKernel, 4000, function, 1, 1, 1, FERRY_COPY_THREADS, 1, 1, 0, NULL, (void *[]){&launch},
           NULL);
    gpu_await(NULL);
    harness_memory_free(MEMORY_PINNED, launch.header.queue, sizeof(*launch.header.queue));
    harness_memory_free(MEMORY_PLAIN, launch.header.claims, sizeof(*launch.header.claims));
}

TEST(every_kind_of_memory_holds_its_bytes_and_leaves_nothing_behind)
{
    const size_t bytes = 5 * GRAIN + 1;
    unsigned char *image = harness_alloc(2, bytes);
    setenv("MOCK_IMEX", "1", 1);
    use_gpu(0);
    for (enum memory_kind kind = 0; kind < MEMORY_KINDS; kind++) {
        void *memory = harness_memory_alloc(kind, bytes);
        for (size_t i = 0; i < bytes; i++)
            image[i] = (unsigned char)(i % 251 + kind);
        gpu_copy(memory, image, bytes);
        gpu_copy(image + bytes, memory, bytes);
        CHECK(memcmp(image, image + bytes, bytes) == 0);
        harness_memory_free(kind, memory, bytes);
        CHECK_EQUAL(mock_outstanding(), 0);
    }
    free(image);
}

TEST(segments_lie_in_a_larger_reservation_and_fabric_needs_imex)
{
    CUdeviceptr base = 0;
    size_t bytes = 0;
    use_gpu(0);
    const CUdeviceptr memory = (CUdeviceptr)harness_memory_alloc(MEMORY_SEGMENTS, 8192);
    DRIVER(MemGetAddressRange, 3020, &base, &bytes, memory + 4096);
    CHECK(base == memory + 4096 && bytes == 2 * GRAIN);
    DRIVER(PointerGetAttribute, 4000, &bytes, CU_POINTER_ATTRIBUTE_RANGE_SIZE, memory);
    CHECK(bytes > 3 * GRAIN);
    REFUSED(INVALID_VALUE, MemcpyAsync, 4000, base + 2 * GRAIN - 4, memory, 8, NULL);
    CHECK(!allocate(MEMORY_FABRIC_SEGMENTS));
}

TEST(a_call_fails_once_when_told_to)
{
    CUdeviceptr address = 0;
    use_gpu(0);
    mock_fail("cuMemAlloc", 1);
    DRIVER(MemAlloc, 3020, &address, 8);
    REFUSED(OUT_OF_MEMORY, MemAlloc, 3020, &address, 8);
    DRIVER(MemAlloc, 3020, &address, 8);
    CHECK_EQUAL(mock_count("cuMemAlloc"), 2);
}

static void *load_in_second_context(void *address)
{
    CUcontext context = NULL;
    DRIVER(CtxCreate, 3020, &context, 0, 0);
    load(*(CUdeviceptr *)address);
    DRIVER(CtxDestroy, 4000, context);
    return NULL;
}

TEST(streams_and_calls_can_be_held)
{
    pthread_t thread;
    use_gpu(0);
    CUdeviceptr plain = allocate(MEMORY_PLAIN);
    CUdeviceptr mapped = allocate(MEMORY_VMM);
    mock_hold_streams(true);
    DRIVER(MemcpyAsync, 4000, plain, mapped, 8, NULL);
    test_sleep_ms(20);
    REFUSED(NOT_READY, StreamQuery, 2000, NULL);
    mock_hold_streams(false);
    gpu_await(NULL);
    mock_hold_calls(true);
    load_in_second_context(&mapped);
    CHECK(pthread_create(&thread, NULL, load_in_second_context, &plain) == 0);
    test_sleep_ms(20);
    CHECK_EQUAL(mock_count("cuMemcpyAsync"), 2);
    mock_hold_calls(false);
    pthread_join(thread, NULL);
}

enum misuse {
    CPU_READS,
    STORE_MANAGED,
    STORE_UNALIGNED,
    STORE_PAGEABLE,
    NO_PEER_ACCESS,
    NO_GRANT,
    NO_ATOMICS,
    PART_UNMAPPED,
    RELEASED_TWICE,
    FREED_UNDER_COPY,
    MISUSES
};

static void commit(void *argument)
{
    const enum misuse misuse = *(enum misuse *)argument;
    const CUmemAccessDesc second = access_for(1);
    CUmemGenericAllocationHandle handle = 0;
    use_gpu(0);
    const CUdeviceptr plain = allocate(MEMORY_PLAIN);
    const CUdeviceptr mapped = allocate(MEMORY_VMM);
    switch (misuse) {
    case CPU_READS:
        CHECK(*(volatile char *)plain);
        break;
    case STORE_MANAGED:
    case STORE_PAGEABLE:
        store(allocate(misuse == STORE_MANAGED ? MEMORY_MANAGED : MEMORY_PAGEABLE), 1);
        break;
    case STORE_UNALIGNED:
        store(plain + 4, 1);
        break;
    case NO_PEER_ACCESS:
    case NO_GRANT:
        use_gpu(1);
        store(misuse == NO_GRANT ? mapped : plain, 1);
        break;
    case NO_ATOMICS:
        DRIVER(MemSetAccess, 10020, mapped, GRAIN, &second, 1);
        use_gpu(1);
        add(mapped);
        break;
    case PART_UNMAPPED:
        DRIVER(MemUnmap, 10020, mapped, GRAIN / 2);
        break;
    case RELEASED_TWICE:
        DRIVER(MemRetainAllocationHandle, 11000, &handle, (void *)mapped);
        for (int i = 0; i < 3; i++)
            DRIVER(MemRelease, 10020, handle);
        break;
    default:
        mock_hold_streams(true);
        DRIVER(MemcpyAsync, 4000, plain, mapped, 8, NULL);
        DRIVER(MemUnmap, 10020, mapped, GRAIN);
        mock_hold_streams(false);
        gpu_await(NULL);
    }
}

TEST(what_is_undefined_or_would_fault_ends_the_process)
{
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    setenv("MOCK_GPUS", "2", 1);
    setenv("MOCK_PEER_ATOMICS", "0", 1);
    for (enum misuse misuse = 0; misuse < MISUSES; misuse++)
        CHECK_EQUAL(test_wait(test_fork(commit, &misuse)), misuse == CPU_READS ? -SIGSEGV : -SIGABRT);
}

#if CUDA_VERSION >= 12010

static CUmemGenericAllocationHandle make_object(void)
{
    CUmemGenericAllocationHandle object = 0;
    setenv("MOCK_GPUS", "2", 1);
    setenv("MOCK_MULTICAST", "2", 1);
    use_gpu(0);
    REFUSED(INVALID_VALUE, MulticastCreate, 12010, &object, &(CUmulticastObjectProp){1, GRAIN, 0, 0});
    REFUSED(INVALID_VALUE, MulticastCreate, 12010, &object, &(CUmulticastObjectProp){2, GRAIN / 2, 0, 0});
    DRIVER(MulticastCreate, 12010, &object, &(CUmulticastObjectProp){2, 2 * (size_t)GRAIN, 0, 0});
    DRIVER(MulticastAddDevice, 12010, object, 0);
    REFUSED(INVALID_VALUE, MulticastAddDevice, 12010, object, 0);
    return object;
}

static void *add_late(void *object)
{
    test_sleep_ms(50);
    DRIVER(MulticastAddDevice, 12010, *(CUmemGenericAllocationHandle *)object, 1);
    return NULL;
}

static void misuse_multicast(void *way)
{
    const CUmemAccessDesc access = access_for(0);
    CUmemGenericAllocationHandle object = make_object(), memory = 0;
    CUdeviceptr address = 0;
    pthread_t thread;
    DRIVER(MemRetainAllocationHandle, 11000, &memory, (void *)allocate(MEMORY_VMM));
    REFUSED(INVALID_VALUE, MulticastBindMem, 12010, object, GRAIN / 2, memory, 0, GRAIN, 0);
    CHECK(pthread_create(&thread, NULL, add_late, &object) == 0);
    DRIVER(MulticastBindMem, 12010, object, 0, memory, 0, GRAIN, 0);
    CHECK_EQUAL(mock_count("cuMulticastAddDevice"), 2);
    pthread_join(thread, NULL);
    REFUSED(INVALID_VALUE, MulticastBindMem, 12010, object, 0, memory, 0, GRAIN, 0);
    DRIVER(MemAddressReserve, 10020, &address, 2 * (size_t)GRAIN, 0, 0, 0);
    DRIVER(MemMap, 10020, address, 2 * (size_t)GRAIN, 0, object, 0);
    DRIVER(MemSetAccess, 10020, address, 2 * (size_t)GRAIN, &access, 1);
    if (strcmp(way, "store") == 0)
        store(address, 1);
    else if (strcmp(way, "copy") == 0)
        load(address);
    else
        DRIVER(MulticastUnbind, 12010, object, 0, 0, (size_t)GRAIN << (strcmp(way, "unbind more") == 0));
}

TEST(multicast_waits_for_all_gpus_and_takes_no_plain_access)
{
    char ways[][16] = {"none", "store", "copy", "unbind more"};
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    for (int i = 0; i < 4; i++)
        CHECK_EQUAL(test_wait(test_fork(misuse_multicast, ways[i])), i == 0 ? 0 : -SIGABRT);
}

#endif

/* Shared between the exporter and its importers, which have to be forked before it starts the driver. */
static struct exports {
    _Atomic bool ready;
    CUipcMemHandle legacy, fabric;
    CUmemPoolPtrExportData pointer;
    int sockets[2];
} * exports;

static void await_exports(void)
{
    while (!exports->ready)
        test_sleep_ms(1);
}

/* Sends the descriptor, or without one receives it. */
static int pass_fd(int fd)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(fd))] = {0};
    struct iovec data = {&(char){0}, 1};
    struct msghdr message = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof(control)};
    struct cmsghdr *header = (struct cmsghdr *)control;
    *header =
        (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(fd)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &fd, sizeof(fd));
    CHECK_EQUAL(
        fd >= 0 ? sendmsg(exports->sockets[0], &message, 0) : recvmsg(exports->sockets[1], &message, 0), 1);
    memcpy(&fd, CMSG_DATA(header), sizeof(fd));
    return fd;
}

static void import_all(void *unused)
{
    const CUmemAccessDesc access = access_for(1);
    CUdeviceptr legacy[2] = {0};
    CUdeviceptr pooled = 0;
    CUmemoryPool pool = NULL;
    await_exports();
    use_gpu(1);
    for (int i = 0; i < 2; i++)
        DRIVER(IpcOpenMemHandle, 11000, &legacy[i], exports->legacy, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    CHECK_EQUAL(legacy[0], legacy[1]);
    DRIVER(MemPoolImportFromShareableHandle, 11020, &pool, (void *)(intptr_t)pass_fd(-1), POSIX_FD, 0);
    DRIVER(MemPoolImportPointer, 11020, &pooled, pool, &exports->pointer);
    DRIVER(MemPoolSetAccess, 11020, pool, &access, 1);
    CHECK_EQUAL(mock_outstanding(), 4);
    store(legacy[0], 1);
    store(pooled, 2);
    for (int i = 0; i < 2; i++)
        DRIVER(IpcCloseMemHandle, 4010, legacy[i]);
    DRIVER(MemFree, 3020, pooled);
    DRIVER(MemPoolDestroy, 11020, pool);
    CHECK_EQUAL(mock_outstanding(), 0);
}

static void import_from_another_node(void *imex)
{
    const CUmemAccessDesc access = access_for(0);
    CUmemGenericAllocationHandle handle = 0;
    CUdeviceptr address = 0;
    setenv("MOCK_NODE", "1", 1);
    setenv("MOCK_IMEX", imex, 1);
    await_exports();
    use_gpu(0);
    REFUSED(INVALID_HANDLE, IpcOpenMemHandle, 11000, &address, exports->legacy, 1);
    if (strcmp(imex, "1") != 0) {
        REFUSED(NOT_PERMITTED, MemImportFromShareableHandle, 10020, &handle, &exports->fabric, FABRIC);
        return;
    }
    DRIVER(MemImportFromShareableHandle, 10020, &handle, &exports->fabric, FABRIC);
    CHECK_EQUAL(mock_count("import fabric"), 1);
    DRIVER(MemAddressReserve, 10020, &address, GRAIN, 0, 0, 0);
    DRIVER(MemMap, 10020, address, GRAIN, 0, handle, 0);
    DRIVER(MemSetAccess, 10020, address, GRAIN, &access, 1);
    store(address + GRAIN - 4096, 3);
}

TEST(memory_is_shared_by_legacy_handles_pools_and_fabric_handles)
{
    CUmemGenericAllocationHandle handle = 0;
    CUmemoryPool pool = NULL;
    CUdeviceptr own = 0;
    int fd = -1;
    exports = test_shared_memory(sizeof(*exports));
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, exports->sockets) == 0);
    setenv("MOCK_GPUS", "2", 1);
    setenv("MOCK_IMEX", "1", 1);
    const pid_t importers[] = {test_fork(import_all, NULL), test_fork(import_from_another_node, "1"),
                               test_fork(import_from_another_node, "2")};
    use_gpu(0);
    const CUdeviceptr memory[] = {allocate(MEMORY_PLAIN), allocate(MEMORY_EXPORTABLE_POOL),
                                  allocate(MEMORY_FABRIC_SEGMENTS)};
    DRIVER(IpcGetMemHandle, 4010, &exports->legacy, memory[0] + 8);
    REFUSED(INVALID_CONTEXT, IpcOpenMemHandle, 11000, &own, exports->legacy, 1);
    DRIVER(PointerGetAttribute, 4000, &pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, memory[1]);
    DRIVER(MemPoolExportToShareableHandle, 11020, &fd, pool, POSIX_FD, 0);
    DRIVER(MemPoolExportPointer, 11020, &exports->pointer, memory[1]);
    pass_fd(fd);
    DRIVER(MemRetainAllocationHandle, 11000, &handle, (void *)memory[2]);
    REFUSED(INVALID_VALUE, MemExportToShareableHandle, 10020, &fd, handle, POSIX_FD, 0);
    DRIVER(MemExportToShareableHandle, 10020, &exports->fabric, handle, FABRIC, 0);
    exports->ready = true;
    for (unsigned i = 0; i < 3; i++)
        CHECK_EQUAL(test_wait(importers[i]), 0);
    for (unsigned i = 0; i < 3; i++)
        CHECK_EQUAL(load(memory[i]), i + 1);
}
