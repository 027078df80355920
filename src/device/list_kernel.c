/* Loading and launching the kernel of copy_list.cu. */
#include <pthread.h>
#include <stdlib.h>

#include "device/context.h"

/* Most blocks have nothing to do where one entry is far longer than the rest, so their number is bounded. */
enum { MOST_BLOCKS = 16384 };

extern const unsigned char ferry_copy_list_fatbin[];

enum form { SOLO, SHORT, LONG, SPREADING, DESC_BUFFER, FORMS };

/* One for each context, and never unloaded: that would wait for the application's kernels. */
struct ferry_list_kernel {
    int gpu;
    CUfunction forms[FORMS]; /* SPREADING is NULL if the code that this GPU runs has no multimem */
    struct ferry_list_kernel *next;
};

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static struct ferry_list_kernel *loaded;

/* Each form, so that none is launched for the first time beside a kernel that waits for it. */
static int test_forms(const struct ferry_list_kernel *kernel, struct ferry_stream *stream,
                      struct ferry_list_entry *scratch, uint64_t deadline)
{
    int status = FERRY_OK;
    for (unsigned form = 0; form < FORMS && status == FERRY_OK; form++) {
        if (!kernel->forms[form])
            continue;
        const unsigned count = form <= SHORT ? FERRY_SHORT_LIST : FERRY_SHORT_LIST + 1;
        struct ferry_list_entry *targets = scratch + FERRY_LONG_LIST;
        struct ferry_copy_list list = {.desc_buffer = form == DESC_BUFFER ? scratch : NULL,
                                       .count = count,
                                       .is_solo = form == SOLO,
                                       .longest = sizeof(targets->to),
                                       .spreads = form == SPREADING};
        for (unsigned i = 0; i < count; i++) {
            targets[i].to = 0;
            scratch[i] = list.entries[i] = (struct ferry_list_entry){(uintptr_t)&targets[i].to, count,
                                                                     sizeof(targets->to), FERRY_ENTRY_VALUE};
        }
        status = ferry_list_kernel_launch(kernel, stream, &list);
        if (status == FERRY_OK)
            status = ferry_stream_wait(kernel->gpu, stream, deadline);
        if (status == FERRY_OK && targets[count - 1].to != count)
            status = ferry_fail(FERRY_ERR_UNSUPPORTED, "its store to pinned memory did not arrive");
    }
    return status;
}

static int find_form(CUmodule module, unsigned form, CUfunction *function)
{
    static const char *const names[FORMS] = {"ferry_copy_solo", "ferry_copy_short_list",
                                             "ferry_copy_long_list", "ferry_copy_spreading_list",
                                             "ferry_copy_desc_buffer"};
    const CUresult result = ferry_driver.ModuleGetFunction(function, module, names[form]);
    if (result != CUDA_ERROR_NOT_FOUND || form != SPREADING)
        return ferry_driver_check(result, "cuModuleGetFunction");
    *function = NULL;
    return FERRY_OK;
}

static int load(int gpu, struct ferry_stream *stream, struct ferry_list_entry *scratch, uint64_t deadline)
{
    CUmodule module = NULL;
    struct ferry_list_kernel *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("the list kernel");
    *made = (struct ferry_list_kernel){.gpu = gpu, .next = loaded};
    int status = FERRY_CU(ModuleLoadData, &module, ferry_copy_list_fatbin);
    for (unsigned form = 0; form < FORMS && status == FERRY_OK; form++)
        status = find_form(module, form, &made->forms[form]);
    if (status == FERRY_OK)
        status = test_forms(made, stream, scratch, deadline);
    if (status == FERRY_OK)
        loaded = made;
    else
        free(made);
    return status;
}

int ferry_list_kernel_load(int gpu, struct ferry_stream *stream, struct ferry_list_entry *scratch,
                           uint64_t deadline, const struct ferry_list_kernel **kernel)
{
    pthread_mutex_lock(&loading);
    const struct ferry_list_kernel *found = loaded;
    while (found && found->gpu != gpu)
        found = found->next;
    int status = FERRY_OK;
    if (!found)
        status = FERRY_ON_GPU(gpu, load(gpu, stream, scratch, deadline));
    if (status == FERRY_OK)
        *kernel = found ? found : loaded;
    pthread_mutex_unlock(&loading);
    return status;
}

bool ferry_list_kernel_spreads(const struct ferry_list_kernel *kernel)
{
    return kernel->forms[SPREADING] != NULL;
}

int ferry_list_kernel_launch(const struct ferry_list_kernel *kernel, struct ferry_stream *stream,
                             struct ferry_copy_list *list)
{
    const uint64_t wanted = (list->longest + FERRY_LIST_SLICE - 1) / FERRY_LIST_SLICE;
    const unsigned most = MOST_BLOCKS / list->count;
    const unsigned slices = wanted < most ? (unsigned)wanted : most;
    void *arguments[] = {list->desc_buffer ? (void *)&list->desc_buffer : list->entries, &list->count};
    if (list->desc_buffer)
        return FERRY_CU(LaunchKernel, kernel->forms[DESC_BUFFER],
                        (list->count - 1) / FERRY_DESC_BUFFER_ENTRIES_OF_BLOCK + 1, 1, 1,
                        FERRY_DESC_BUFFER_THREADS, 1, 1, 0, (CUstream)stream, arguments, NULL);
    if (list->is_solo)
        return FERRY_CU(LaunchKernel, kernel->forms[SOLO], 1, 1, 1, FERRY_LIST_THREADS, 1, 1, 0,
                        (CUstream)stream, arguments, NULL);
    const enum form form = list->spreads ? SPREADING : list->count <= FERRY_SHORT_LIST ? SHORT : LONG;
    return FERRY_CU(LaunchKernel, kernel->forms[form], list->count, slices, 1, FERRY_LIST_THREADS, 1, 1, 0,
                    (CUstream)stream, arguments, NULL);
}

int ferry_list_kernel_launch_guarded(const struct ferry_list_kernel *kernel, struct ferry_stream *stream,
                                     struct ferry_copy_list *list)
{
    return FERRY_ON_GPU(kernel->gpu, ferry_list_kernel_launch(kernel, stream, list));
}
