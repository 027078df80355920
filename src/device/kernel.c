#include "device/kernel.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "device/context.h"

/* Never unloaded: that would wait for the application's kernels, and graphs may still hold it. */
struct ferry_kernel {
    int gpu;
    const unsigned char *fatbin;
    const char *name;
    CUmodule module;
    CUfunction function;
    const struct ferry_kernel *next;
    PFN_cuLaunchKernelEx_v11060 launch_early; /* or NULL */
};

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static const struct ferry_kernel *_Atomic loaded;

/* Streams can capture an early launch from CUDA 12.3 on. */
static void find_early_launch(struct ferry_kernel *kernel)
{
    PFN_cuDriverGetVersion_v2020 get_version = NULL;
    PFN_cuFuncGetAttribute_v2020 get_attribute = NULL;
    int version = 0, architecture = 0;
    if (ferry_driver_find("cuDriverGetVersion", 2020, &get_version) &&
        get_version(&version) == CUDA_SUCCESS && version >= 12030 &&
        ferry_driver_find("cuFuncGetAttribute", 2020, &get_attribute) &&
        get_attribute(&architecture, CU_FUNC_ATTRIBUTE_PTX_VERSION, kernel->function) == CUDA_SUCCESS &&
        architecture >= 90)
        ferry_driver_find("cuLaunchKernelEx", 11060, &kernel->launch_early);
}

static int load(struct ferry_kernel wanted, const struct ferry_kernel **kernel)
{
    int status = wanted.module ? FERRY_OK : FERRY_CU(ModuleLoadData, &wanted.module, wanted.fatbin);
    if (status == FERRY_OK)
        status = FERRY_CU(ModuleGetFunction, &wanted.function, wanted.module, wanted.name);
    if (status != FERRY_OK)
        return status;
    struct ferry_kernel *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a kernel");
    *made = wanted;
    find_early_launch(made);
    loaded = made;
    *kernel = made;
    return FERRY_OK;
}

/* With a NULL `name`, any kernel of the module. */
static const struct ferry_kernel *find(int gpu, const unsigned char *fatbin, const char *name)
{
    const struct ferry_kernel *known = loaded;
    while (known &&
           (known->gpu != gpu || known->fatbin != fatbin || (name && strcmp(known->name, name) != 0)))
        known = known->next;
    return known;
}

int ferry_kernel_load(int gpu, const unsigned char *fatbin, const char *name,
                      const struct ferry_kernel **kernel)
{
    /* Without the lock, which another thread may hold while it waits for the GPU. */
    *kernel = find(gpu, fatbin, name);
    int status = *kernel ? FERRY_OK : ferry_gpu_find_context(gpu, &gpu);
    if (*kernel || status != FERRY_OK)
        return status;
    pthread_mutex_lock(&loading);
    const struct ferry_kernel *same_module = find(gpu, fatbin, NULL);
    const struct ferry_kernel wanted = {gpu,  fatbin, name, same_module ? same_module->module : NULL,
                                        NULL, loaded, NULL};
    *kernel = find(gpu, fatbin, name);
    if (!*kernel)
        status = FERRY_ON_GPU(gpu, load(wanted, kernel));
    pthread_mutex_unlock(&loading);
    return status;
}

static int launch(const struct ferry_kernel *kernel, unsigned blocks, unsigned threads, CUstream stream,
                  void *parameter)
{
    return FERRY_CU(LaunchKernel, kernel->function, blocks, 1, 1, threads, 1, 1, 0, stream, &parameter, NULL);
}

int ferry_kernel_launch(const struct ferry_kernel *kernel, unsigned blocks, unsigned threads,
                        struct CUstream_st *stream, void *parameter)
{
    /* The context is nearly always current, and a guard takes four more driver calls. */
    if (ferry_context_is_current(kernel->gpu))
        return ferry_context_explain(kernel->gpu, stream, launch(kernel, blocks, threads, stream, parameter));
    return FERRY_ON_STREAM(kernel->gpu, stream, launch(kernel, blocks, threads, stream, parameter));
}

static int launch_early(const struct ferry_kernel *kernel, unsigned blocks, unsigned threads, CUstream stream,
                        void *parameter)
{
    CUlaunchAttribute early = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
    const CUlaunchConfig config = {blocks, 1, 1, threads, 1, 1, 0, stream, &early, 1};
    return ferry_driver_check(kernel->launch_early(&config, kernel->function, &parameter, NULL),
                              "cuLaunchKernelEx");
}

int ferry_kernel_launch_early(const struct ferry_kernel *kernel, unsigned blocks, unsigned threads,
                              struct CUstream_st *stream, void *parameter)
{
    if (!kernel->launch_early)
        return ferry_kernel_launch(kernel, blocks, threads, stream, parameter);
    if (ferry_context_is_current(kernel->gpu))
        return ferry_context_explain(kernel->gpu, stream,
                                     launch_early(kernel, blocks, threads, stream, parameter));
    return FERRY_ON_STREAM(kernel->gpu, stream, launch_early(kernel, blocks, threads, stream, parameter));
}

int ferry_gpu_find_residence(int gpu, const void *pointer, enum ferry_residence *residence)
{
    unsigned type = 0;
    unsigned is_managed = 0;
    CUdeviceptr seen_at = 0;
    CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                    CU_POINTER_ATTRIBUTE_DEVICE_POINTER};
    void *answers[] = {&type, &is_managed, &seen_at};
    const int status =
        FERRY_ON_GPU(gpu, FERRY_CU(PointerGetAttributes, 3, wanted, answers, (CUdeviceptr)pointer));
    if (is_managed || (type == CU_MEMORYTYPE_HOST && seen_at == (CUdeviceptr)pointer))
        *residence = FERRY_RESIDES_FOR_BOTH;
    else
        *residence = type == CU_MEMORYTYPE_DEVICE ? FERRY_RESIDES_ON_GPU : FERRY_RESIDES_PAGEABLE;
    return status;
}

unsigned ferry_gpu_processors(int gpu)
{
    return (unsigned)ferry_driver_attribute(gpu, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
}
