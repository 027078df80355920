#include "device/context.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

enum owner { PRIMARY, APPLICATION };

/* Never freed. A reset keeps the handle of a primary context and changes its id, so it gets a new entry. */
struct context {
    int number;
    enum owner owner;
    CUcontext handle;
    unsigned long long id;
    /* The handle of a destroyed context must not be used, so an allocation in it tells that it is gone. */
    CUdeviceptr marker;
    unsigned long long marker_id;
    atomic_bool is_lost;
    struct context *next;
};

static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;
static struct context *_Atomic newest;

/* ---- What the driver says ---- */

static CUcontext current_handle(void)
{
    CUcontext handle = NULL;
    return ferry_driver.CtxGetCurrent(&handle) == CUDA_SUCCESS ? handle : NULL;
}

static bool current_is_on(int gpu)
{
    CUdevice device = 0;
    return ferry_driver.CtxGetDevice(&device) == CUDA_SUCCESS && device == ferry_gpu_ordinal(gpu);
}

static CUresult (*get_stream_context)(CUstream stream, CUcontext *context, void **green);

static void find_stream_call(void)
{
    ferry_driver_find("cuStreamGetCtx", 12050, &get_stream_context);
}

/* For a stream of a green context it is the primary one. NULL before CUDA 12.5. */
static CUcontext context_of(CUstream stream)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    CUcontext context = NULL;
    void *green = NULL;
    pthread_once(&once, find_stream_call);
    return get_stream_context && get_stream_context(stream, &context, &green) == CUDA_SUCCESS ? context
                                                                                              : NULL;
}

static CUresult get_buffer_id(CUdeviceptr pointer, unsigned long long *id)
{
    CUpointer_attribute wanted = CU_POINTER_ATTRIBUTE_BUFFER_ID;
    void *answer = id;
    *id = 0;
    return ferry_driver.PointerGetAttributes(1, &wanted, &answer, pointer);
}

/* Other errors, such as a kernel's fault, are left for the next call to report. */
static bool has_ended(const struct context *context)
{
    unsigned long long id = 0;
    if (context->marker && current_handle() != context->handle &&
        get_buffer_id(context->marker, &id) == CUDA_SUCCESS && id != context->marker_id)
        return true;
    const CUresult result = ferry_driver.CtxGetId(context->handle, &id);
    return result == CUDA_SUCCESS
               ? id != context->id
               : result == CUDA_ERROR_CONTEXT_IS_DESTROYED || result == CUDA_ERROR_INVALID_CONTEXT;
}

static bool is_alive(struct context *context)
{
    if (!context->is_lost && has_ended(context))
        context->is_lost = true;
    return !context->is_lost;
}

/* ---- Adding one ---- */

static int place_marker(struct context *context)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    ferry_driver.ThreadExchangeStreamCaptureMode(&mode);
    int status = FERRY_CU(MemAlloc, &context->marker, 1);
    if (status == FERRY_OK) {
        status =
            ferry_driver_check(get_buffer_id(context->marker, &context->marker_id), "cuPointerGetAttributes");
        if (status != FERRY_OK)
            ferry_driver.MemFree(context->marker);
    }
    ferry_driver.ThreadExchangeStreamCaptureMode(&mode);
    return status;
}

/* Call it under `adding`. A context of the application's must be current. */
static int find_or_add(int ordinal, enum owner owner, CUcontext handle, struct context **found)
{
    unsigned long long id = 0;
    int status = FERRY_CU(CtxGetId, handle, &id);
    if (status != FERRY_OK)
        return status;
    for (*found = newest; *found; *found = (*found)->next)
        if ((*found)->handle == handle && (*found)->id == id && !(*found)->is_lost)
            return FERRY_OK;
    const int serial = newest ? newest->number / FERRY_MAX_GPUS + 1 : 1;
    if (serial > INT_MAX / FERRY_MAX_GPUS)
        return ferry_fail(FERRY_ERR_LIMIT, "this process has used Ferry in %d CUDA contexts", serial - 1);
    struct context *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a CUDA context");
    *made = (struct context){serial * FERRY_MAX_GPUS + ordinal, owner, handle, id, .next = newest};
    status = owner == APPLICATION ? place_marker(made) : FERRY_OK;
    if (status == FERRY_OK)
        atomic_store(&newest, *found = made);
    else
        free(made);
    return status;
}

static struct context *find_alive(int ordinal, enum owner owner)
{
    struct context *context = newest;
    while (context &&
           (context->owner != owner || ferry_gpu_ordinal(context->number) != ordinal || !is_alive(context)))
        context = context->next;
    return context;
}

/*
 * The thread's context if the application has created that on this GPU, and else the primary one. That is
 * never released: the last release would destroy the memory that the application has allocated since.
 */
static int choose(int ordinal, struct context **found)
{
    unsigned flags = 0;
    int is_active = 0;
    unsigned long long id = 0;
    CUcontext current = current_handle();
    if (current &&
        (!current_is_on(ordinal) || ferry_driver.CtxGetId(current, &id) == CUDA_ERROR_CONTEXT_IS_DESTROYED))
        current = NULL;
    *found = find_alive(ordinal, PRIMARY);
    CUcontext primary = *found ? (*found)->handle : NULL;
    if (primary && (!current || current == primary))
        return FERRY_OK;
    /* A program with a context of its own should not pay for a primary one. */
    int status = FERRY_CU(DevicePrimaryCtxGetState, ordinal, &flags, &is_active);
    if (status == FERRY_OK && !primary && (is_active || !current))
        status = FERRY_CU(DevicePrimaryCtxRetain, &primary, ordinal);
    if (status != FERRY_OK)
        return status;
    const bool is_primary = !current || (primary && (current == primary || context_of(NULL) == primary));
    pthread_mutex_lock(&adding);
    status = find_or_add(ordinal, is_primary ? PRIMARY : APPLICATION, is_primary ? primary : current, found);
    pthread_mutex_unlock(&adding);
    return status;
}

/* ---- Finding one ---- */

static struct context *numbered(int gpu)
{
    struct context *context = newest;
    while (context && context->number != gpu)
        context = context->next;
    return context;
}

static int find(int gpu, struct context **found)
{
    if (gpu < FERRY_MAX_GPUS)
        return choose(gpu, found);
    *found = numbered(gpu);
    if (*found && is_alive(*found))
        return FERRY_OK;
    return ferry_fail(
        FERRY_ERR_CUDA,
        "the communicator's CUDA context on GPU %d has been reset or destroyed (cudaDeviceReset, "
        "cuCtxDestroy); destroy the communicator, and make a new one",
        ferry_gpu_ordinal(gpu));
}

int ferry_gpu_find_context(int gpu, int *context)
{
    struct context *found = NULL;
    const int status = find(gpu, &found);
    if (status == FERRY_OK)
        *context = found->number;
    return status;
}

int ferry_context_handle(int gpu, CUcontext *handle)
{
    struct context *found = NULL;
    const int status = find(gpu, &found);
    if (status == FERRY_OK)
        *handle = found->handle;
    return status;
}

int ferry_gpu_check(int gpu)
{
    struct context *found = NULL;
    return gpu < FERRY_MAX_GPUS ? FERRY_OK : find(gpu, &found);
}

bool ferry_gpu_is_lost(int gpu)
{
    struct context *context = numbered(gpu);
    return context && !is_alive(context);
}

bool ferry_context_is_current(int gpu)
{
    struct context *context = numbered(gpu);
    return context && context->handle == current_handle() && is_alive(context);
}

int ferry_context_for_freeing(int gpu)
{
    return ferry_gpu_is_lost(gpu) ? ferry_gpu_ordinal(gpu) : gpu;
}

/* ---- The calling thread's ---- */

int ferry_gpu_current(void)
{
    CUdevice device = 0;
    if (ferry_driver_load() != FERRY_OK)
        return FERRY_NONE;
    if (ferry_driver.CtxGetDevice(&device) == CUDA_SUCCESS)
        return device;
    /* A reset leaves the thread on its GPU, as the runtime's next call would show. */
    CUcontext handle = current_handle();
    for (const struct context *context = newest; context; context = context->next)
        if (context->owner == PRIMARY && context->handle == handle)
            return ferry_gpu_ordinal(context->number);
    return FERRY_NONE;
}

int ferry_gpu_open(int gpu)
{
    CUcontext current = NULL;
    int status = ferry_driver_load();
    if (status == FERRY_OK)
        status = FERRY_CU(CtxGetCurrent, &current);
    if (status != FERRY_OK || current)
        return status;
    status = ferry_context_handle(gpu, &current);
    return status == FERRY_OK ? FERRY_CU(CtxSetCurrent, current) : status;
}

static struct ferry_context_guard begin_guard(int status, CUcontext to_push)
{
    /* Another thread's global-mode graph capture would otherwise forbid our allocations. */
    struct ferry_context_guard guard = {status, to_push != NULL, CU_STREAM_CAPTURE_MODE_RELAXED};
    if (guard.status == FERRY_OK && to_push)
        guard.status = FERRY_CU(CtxPushCurrent, to_push);
    if (guard.status == FERRY_OK)
        ferry_driver.ThreadExchangeStreamCaptureMode(&guard.capture_mode);
    return guard;
}

struct ferry_context_guard ferry_context_enter(int gpu)
{
    CUcontext handle = NULL;
    const int status = ferry_context_handle(gpu, &handle);
    return begin_guard(status, handle);
}

void ferry_context_leave(struct ferry_context_guard guard)
{
    CUcontext popped = NULL;
    if (guard.status != FERRY_OK)
        return;
    ferry_driver.ThreadExchangeStreamCaptureMode(&guard.capture_mode);
    if (guard.has_pushed)
        ferry_driver.CtxPopCurrent(&popped);
}

int ferry_gpu_adopt_thread(int gpu)
{
    return ferry_context_enter(gpu).status;
}

/* ---- The application's streams ---- */

static int refuse_stream(void)
{
    return ferry_fail(FERRY_ERR_ARGUMENT,
                      "the stream belongs to another CUDA context than the communicator, which works in the "
                      "one that was current on its GPU when it was made");
}

/*
 * A default stream is that of the current context. In another context on the same GPU, a push would put the
 * call on a stream that the caller's own work is not on. A green context is part of the primary one, and
 * stays.
 */
struct ferry_context_guard ferry_context_enter_for(int gpu, CUstream stream)
{
    CUcontext handle = NULL;
    const int status = ferry_context_handle(gpu, &handle);
    CUcontext current = stream <= CU_STREAM_PER_THREAD ? current_handle() : NULL;
    if (status != FERRY_OK || !current || current == handle || !current_is_on(gpu))
        return begin_guard(status, handle);
    return begin_guard(context_of(NULL) == handle ? FERRY_OK : refuse_stream(), NULL);
}

int ferry_context_explain(int gpu, CUstream stream, int status)
{
    const struct context *context = status == FERRY_ERR_CUDA ? numbered(gpu) : NULL;
    CUcontext theirs = context ? context_of(stream) : NULL;
    return theirs && theirs != context->handle ? refuse_stream() : status;
}
