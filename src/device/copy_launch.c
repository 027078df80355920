/* Loading and launching the kernels of copy_kernel.cu. */
#include <pthread.h>
#include <stdlib.h>

#include "base/status.h"
#include "device/context.h"
#include "device/gpu.h"

extern const unsigned char ferry_copy_kernel_fatbin[];

/* One for each context, and never unloaded: that would wait for the application's kernels. */
struct ferry_copy_kernel {
    int gpu;
    CUfunction for_single, for_short, for_long, for_queued;
    CUfunction for_multicast; /* NULL if the code that this GPU runs has no multimem instructions */
    struct ferry_copy_kernel *next;
};

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static struct ferry_copy_kernel *loaded;

static int launch_form(const struct ferry_copy_kernel *kernel, CUfunction form, struct ferry_stream *stream,
                       struct ferry_copy_launch *launch)
{
    const unsigned pieces = launch->header.batch.pieces;
    const bool by_warps = form == kernel->for_queued;
    return FERRY_CU(LaunchKernel, form,
                    by_warps ? (pieces - 1) / FERRY_COPY_WARPS + 1 : ferry_copy_blocks(pieces), 1, 1,
                    by_warps ? 32 * FERRY_COPY_WARPS : FERRY_COPY_THREADS, 1, 1, 0, (CUstream)stream,
                    (void *[]){launch}, NULL);
}

/* Runs an empty batch in each form, so that none is first launched beside a kernel that waits for it. */
static int test_forms(const struct ferry_copy_kernel *kernel, struct ferry_stream *stream,
                      struct ferry_copy_queue *queue, uint64_t deadline)
{
    const CUfunction forms[] = {kernel->for_single, kernel->for_short, kernel->for_long, kernel->for_queued,
                                kernel->for_multicast};
    int status = FERRY_OK;
    for (unsigned i = 0; i < sizeof(forms) / sizeof(forms[0]) && forms[i] && status == FERRY_OK; i++) {
        struct ferry_copy_launch launch = {
            .header = {{.number = i, .turn = i, .pieces = 1}, queue, queue->claims, i}};
        status = launch_form(kernel, forms[i], stream, &launch);
        if (status == FERRY_OK)
            status = ferry_stream_wait(kernel->gpu, stream, deadline);
        if (status == FERRY_OK && queue->finished != i + 1)
            status = ferry_fail(FERRY_ERR_UNSUPPORTED, "its store to pinned memory did not arrive");
    }
    queue->finished = queue->started = 0;
    return status == FERRY_OK
               ? ferry_stream_fill(kernel->gpu, stream, queue->claims, NULL, sizeof(*queue->claims), deadline)
               : status;
}

static int find_optional(CUmodule module, const char *name, CUfunction *function)
{
    const CUresult result = ferry_driver.ModuleGetFunction(function, module, name);
    if (result != CUDA_ERROR_NOT_FOUND)
        return ferry_driver_check(result, "cuModuleGetFunction");
    *function = NULL;
    return FERRY_OK;
}

static int load(int gpu, struct ferry_stream *stream, struct ferry_copy_queue *queue, uint64_t deadline)
{
    CUmodule module = NULL;
    struct ferry_copy_kernel *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("the copy kernel");
    *made = (struct ferry_copy_kernel){.gpu = gpu, .next = loaded};
    int status = FERRY_CU(ModuleLoadData, &module, ferry_copy_kernel_fatbin);
    if (status == FERRY_OK)
        status = FERRY_CU(ModuleGetFunction, &made->for_single, module, "ferry_copy_single");
    if (status == FERRY_OK)
        status = FERRY_CU(ModuleGetFunction, &made->for_short, module, "ferry_copy_short");
    if (status == FERRY_OK)
        status = FERRY_CU(ModuleGetFunction, &made->for_long, module, "ferry_copy_long");
    if (status == FERRY_OK)
        status = FERRY_CU(ModuleGetFunction, &made->for_queued, module, "ferry_copy_queued");
    if (status == FERRY_OK)
        status = find_optional(module, "ferry_copy_multicast", &made->for_multicast);
    if (status == FERRY_OK)
        status = test_forms(made, stream, queue, deadline);
    if (status == FERRY_OK)
        loaded = made;
    else
        free(made);
    return status;
}

int ferry_copy_kernel_load(int gpu, struct ferry_stream *stream, struct ferry_copy_queue *queue,
                           uint64_t deadline, const struct ferry_copy_kernel **kernel)
{
    pthread_mutex_lock(&loading);
    const struct ferry_copy_kernel *found = loaded;
    while (found && found->gpu != gpu)
        found = found->next;
    const int status = found ? FERRY_OK : FERRY_ON_GPU(gpu, load(gpu, stream, queue, deadline));
    if (status == FERRY_OK)
        *kernel = found ? found : loaded;
    pthread_mutex_unlock(&loading);
    return status;
}

bool ferry_copy_kernel_multicasts(const struct ferry_copy_kernel *kernel)
{
    return kernel->for_multicast != NULL;
}

int ferry_copy_kernel_launch(const struct ferry_copy_kernel *kernel, struct ferry_stream *stream,
                             struct ferry_copy_launch *launch)
{
    const struct ferry_batch_header *batch = &launch->header.batch;
    const unsigned count = batch->entries + batch->signals;
    return launch_form(kernel,
                       batch->has_multicast             ? kernel->for_multicast
                       : ferry_launch_is_single(launch) ? kernel->for_single
                       : count <= FERRY_SHORT_LAUNCH    ? kernel->for_short
                       : count <= FERRY_LONG_LAUNCH     ? kernel->for_long
                                                        : kernel->for_queued,
                       stream, launch);
}
