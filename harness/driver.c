/* Loads libcuda.so.1 and looks up its functions by name and version. */
#include "harness/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "harness/gpu.h"

static PFN_cuGetProcAddress_v12000 get_address;

static harness_function find(const char *name, int version)
{
    void *address = NULL;
    harness_function function = NULL;
    if (get_address(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, NULL) != CUDA_SUCCESS ||
        !address)
        harness_die(name, "the CUDA driver has no such call");
    memcpy(&function, &address, sizeof(function));
    return function;
}

void harness_driver_check(CUresult result, const char *name)
{
    const char *code = NULL;
    if (result == CUDA_SUCCESS)
        return;
    ((PFN_cuGetErrorName_v6000)find("cuGetErrorName", 6000))(result, &code);
    harness_die(name, code ? code : "an unknown error");
}

static void load(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    void *address = library ? dlsym(library, "cuGetProcAddress_v2") : NULL;
    if (!address)
        harness_die("loading the CUDA driver", dlerror());
    memcpy(&get_address, &address, sizeof(get_address));
    harness_driver_check(((PFN_cuInit_v2000)find("cuInit", 2000))(0), "cuInit");
}

harness_function harness_driver_find(const char *name, int version)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return find(name, version);
}
