/* Reads and writes GPU memory for the mock NICs, through whichever CUDA driver the process has loaded. */
#include "test/support/nic.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* The driver's functions and constants are declared here, so that no CUDA header is needed. */

enum { MOST_GPUS = 16, BOUNCE_BYTES = 1 << 20, SHORT_COPY = 4096 };

/* As in cuda.h. */
enum { MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9, TYPE_DEVICE = 2 };
enum { LEGACY_STREAM = 1, NON_BLOCKING = 1, PORTABLE = 1, RELAXED_CAPTURE = 2 };

static struct {
    int (*PointerGetAttributes)(unsigned, int *, void **, uint64_t);
    int (*DevicePrimaryCtxRetain)(void **, int);
    int (*CtxPushCurrent)(void *);
    int (*CtxPopCurrent)(void **);
    int (*ThreadExchangeStreamCaptureMode)(int *);
    int (*StreamCreate)(void **, unsigned);
    int (*StreamSynchronize)(void *);
    int (*MemHostAlloc)(void **, size_t, unsigned);
    int (*MemcpyAsync)(uint64_t, uint64_t, size_t, void *);
    void (*copy_at_once)(unsigned long long, unsigned long long, unsigned long); /* only in the mock driver */
} driver;

/* A copy of pageable memory could wait for the application's kernels, so all go through `bounce`. */
static struct gpu {
    void *context, *stream, *bounce;
    int capture_mode;
} gpus[MOST_GPUS];

#define CU(name, ...)                                        \
    do {                                                     \
        const int result = driver.name(__VA_ARGS__);         \
        if (result != 0)                                     \
            violation("cu%s failed with %d", #name, result); \
    } while (0)

static bool load_driver(void)
{
    int (*find)(const char *, void *, int, uint64_t, void *) = NULL;
    void *library = driver.MemcpyAsync ? NULL : dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void *address = library ? dlsym(library, "cuGetProcAddress_v2") : NULL;
    memcpy(&find, &address, sizeof(find));
    if (!find)
        return driver.MemcpyAsync != NULL;
#define FIND(name, version) find("cu" #name, &driver.name, version, LEGACY_STREAM, NULL)
    FIND(PointerGetAttributes, 7000);
    FIND(DevicePrimaryCtxRetain, 7000);
    FIND(CtxPushCurrent, 4000);
    FIND(CtxPopCurrent, 4000);
    FIND(ThreadExchangeStreamCaptureMode, 10010);
    FIND(StreamCreate, 2000);
    FIND(StreamSynchronize, 2000);
    FIND(MemHostAlloc, 2020);
    FIND(MemcpyAsync, 4000);
#undef FIND
    address = dlsym(library, "mock_copy");
    memcpy(&driver.copy_at_once, &address, sizeof(address));
    return driver.MemcpyAsync != NULL;
}

static void enter(struct gpu *gpu)
{
    gpu->capture_mode = RELAXED_CAPTURE;
    CU(CtxPushCurrent, gpu->context);
    CU(ThreadExchangeStreamCaptureMode, &gpu->capture_mode);
}

static void leave(struct gpu *gpu)
{
    void *popped = NULL;
    CU(ThreadExchangeStreamCaptureMode, &gpu->capture_mode);
    CU(CtxPopCurrent, &popped);
}

struct gpu *gpu_of(uint64_t address)
{
    unsigned type = 0;
    unsigned managed = 0;
    int ordinal = 0;
    int wanted[] = {MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL};
    void *answers[] = {&type, &managed, &ordinal};
    if (!load_driver() || driver.PointerGetAttributes(3, wanted, answers, address) != 0 ||
        type != TYPE_DEVICE || ordinal >= MOST_GPUS)
        return NULL;
    if (managed)
        violation("managed memory is registered");
    struct gpu *gpu = &gpus[ordinal];
    if (!gpu->context) {
        CU(DevicePrimaryCtxRetain, &gpu->context, ordinal);
        enter(gpu);
        CU(StreamCreate, &gpu->stream, NON_BLOCKING);
        CU(MemHostAlloc, &gpu->bounce, BOUNCE_BYTES, PORTABLE);
        leave(gpu);
    }
    return gpu;
}

static void copy(struct gpu *gpu, uint64_t to, uint64_t from, size_t bytes)
{
    enter(gpu);
    if (driver.copy_at_once && bytes <= SHORT_COPY) {
        driver.copy_at_once(to, from, bytes);
    } else {
        CU(MemcpyAsync, to, from, bytes, gpu->stream);
        CU(StreamSynchronize, gpu->stream);
    }
    leave(gpu);
}

void gpu_read(struct gpu *gpu, uint64_t address, void *to, size_t bytes)
{
    for (size_t done = 0; done < bytes; done += BOUNCE_BYTES) {
        const size_t part = bytes - done < BOUNCE_BYTES ? bytes - done : BOUNCE_BYTES;
        copy(gpu, (uintptr_t)gpu->bounce, address + done, part);
        memcpy((char *)to + done, gpu->bounce, part);
    }
}

void gpu_write(struct gpu *gpu, uint64_t address, const void *from, size_t bytes)
{
    for (size_t done = 0; done < bytes; done += BOUNCE_BYTES) {
        const size_t part = bytes - done < BOUNCE_BYTES ? bytes - done : BOUNCE_BYTES;
        memcpy(gpu->bounce, (const char *)from + done, part);
        copy(gpu, address + done, (uintptr_t)gpu->bounce, part);
    }
}

enum gpu_access gpu_access_named(const char *name)
{
    static const char *const names[] = {"works", "fails", "strays", "drops_writes"};
    for (enum gpu_access access = GPU_WORKS; access <= GPU_DROPS_WRITES; access++)
        if (strcmp(name, names[access]) == 0)
            return access;
    violation("GPU_ACCESS is \"%s\"; allowed: works, fails, strays, drops_writes", name);
}
