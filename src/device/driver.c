#include "device/driver.h"

#include <dlfcn.h>
#include <string.h>

#include "base/fork.h"
#include "base/once.h"

struct ferry_driver ferry_driver;

static PFN_cuGetProcAddress_v12000 find;

static int find_symbols(void)
{
    static const struct {
        const char *name;
        int version;
        size_t offset;
    } symbols[] = {
#define SYMBOL(name, version) {"cu" #name, version, offsetof(struct ferry_driver, name)},
        FERRY_DRIVER_CALLS(SYMBOL)
#undef SYMBOL
    };
    for (size_t i = 0; i < FERRY_COUNT(symbols); i++) {
        void *address = NULL;
        CUresult result =
            find(symbols[i].name, &address, symbols[i].version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL);
        if (result == CUDA_ERROR_STUB_LIBRARY)
            return ferry_fail(FERRY_ERR_UNSUPPORTED, "libcuda.so.1 is the toolkit's stub, not a driver");
        if (result != CUDA_SUCCESS || !address)
            return ferry_fail(FERRY_ERR_UNSUPPORTED, "the CUDA driver has no %s (error %d)", symbols[i].name,
                              (int)result);
        memcpy((char *)&ferry_driver + symbols[i].offset, &address, sizeof(address));
    }
    return FERRY_OK;
}

/* In a child, a cuInit() that failed in the parent may crash if it is tried again. */
static struct ferry_error failed_start;

static int start(void)
{
    const int status = FERRY_CU(Init, 0);
    failed_start.status = FERRY_OK;
    ferry_error_keep(&failed_start, status);
    return status;
}

static int load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "no CUDA driver: %s", dlerror());
    void *address = dlsym(library, "cuGetProcAddress_v2");
    if (!address)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "the CUDA driver is older than CUDA 12.0");
    memcpy(&find, &address, sizeof(find));
    int status = find_symbols();
    return status == FERRY_OK ? start() : status;
}

static struct ferry_once once;
static bool is_inherited;

/* So a child never comes to the locks and lists of the files that use the driver. */
FERRY_IN_FORKED_CHILD(disown_driver)
{
    is_inherited = once.is_done || failed_start.status != FERRY_OK;
}

int ferry_driver_load(void)
{
    if (is_inherited && failed_start.status != FERRY_OK)
        return ferry_error_raise(&failed_start);
    if (is_inherited)
        return ferry_fail(FERRY_ERR_CUDA,
                          "CUDA does not work in a process that was forked after its parent had "
                          "started it; fork earlier, or exec");
    return ferry_once_run(&once, load);
}

bool ferry_driver_find(const char *name, int version, void *function)
{
    void *address = NULL;
    if (find(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL) != CUDA_SUCCESS || !address)
        return false;
    memcpy(function, &address, sizeof(address));
    return true;
}

static int status_of(CUresult result)
{
    switch (result) {
    case CUDA_ERROR_OUT_OF_MEMORY:
        return FERRY_ERR_MEMORY;
    case CUDA_ERROR_NO_DEVICE:
    case CUDA_ERROR_NOT_SUPPORTED:
    case CUDA_ERROR_NOT_PERMITTED:
    /* How one GPU is refused the memory of another. */
    case CUDA_ERROR_INVALID_DEVICE:
    case CUDA_ERROR_PEER_ACCESS_UNSUPPORTED:
    case CUDA_ERROR_TOO_MANY_PEERS:
        return FERRY_ERR_UNSUPPORTED;
    default:
        return FERRY_ERR_CUDA;
    }
}

int ferry_driver_check(CUresult result, const char *name)
{
    const char *code = NULL;
    const char *text = NULL;
    if (result == CUDA_SUCCESS)
        return FERRY_OK;
    ferry_driver.GetErrorName(result, &code);
    ferry_driver.GetErrorString(result, &text);
    return ferry_fail(status_of(result), "%s failed with %s (%d): %s", name, code ? code : "?", (int)result,
                      text ? text : "?");
}

int ferry_driver_attribute(int gpu, CUdevice_attribute which)
{
    int value = 0;
    return ferry_driver.DeviceGetAttribute(&value, which, ferry_gpu_ordinal(gpu)) == CUDA_SUCCESS ? value : 0;
}
