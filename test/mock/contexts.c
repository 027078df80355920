/* The mock driver's contexts, and each thread's context stack. */
#include "test/mock/memory.h"
#include "test/mock/mock.h"
#include "test/mock/streams.h"

enum { DEEPEST = 32 };

static _Thread_local CUcontext stack[DEEPEST];
static _Thread_local int depth;

/* A primary context keeps its handle through a reset, and a retain starts it again. */
static struct CUctx_st primaries[MOST_GPUS];
static unsigned long long last_id;

CUcontext current_or_green(void)
{
    return depth > 0 ? stack[depth - 1] : NULL;
}

CUcontext current(void)
{
    CUcontext top = current_or_green();
    return top && top->whole ? top->whole : top;
}

CUcontext primary_of(int gpu)
{
    return primaries[gpu].primary && !primaries[gpu].destroyed ? &primaries[gpu] : NULL;
}

bool context_reaches(CUcontext context, CUcontext owner)
{
    for (int i = 0; i < context->peer_count; i++)
        if (context->peers[i] == owner)
            return true;
    return context == owner;
}

static CUresult push(CUcontext context)
{
    REQUIRE(context, INVALID_CONTEXT);
    if (context->destroyed)
        violation("a destroyed context is made current");
    if (depth == DEEPEST)
        violation("%d contexts were pushed and not popped", DEEPEST);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CALL(DevicePrimaryCtxRetain, 7000, NEEDS_INIT, (CUcontext * context, CUdevice gpu), (context, gpu))
{
    REQUIRE(is_gpu(gpu), INVALID_DEVICE);
    if (!primary_of(gpu))
        primaries[gpu] = (struct CUctx_st){.gpu = gpu, .id = ++last_id, .primary = true};
    *context = &primaries[gpu];
    return CUDA_SUCCESS;
}

CALL(DevicePrimaryCtxGetState, 7000, NEEDS_INIT, (CUdevice gpu, unsigned *flags, int *active),
     (gpu, flags, active))
{
    REQUIRE(is_gpu(gpu), INVALID_DEVICE);
    *flags = 0;
    *active = primary_of(gpu) != NULL;
    return CUDA_SUCCESS;
}

/* Work that has not run is dropped. VMM memory and pools stay. */
static void end(CUcontext context)
{
    context->destroyed = true;
    streams_end(context);
    ranges_end(context);
}

CALL(DevicePrimaryCtxReset, 11000, NEEDS_INIT, (CUdevice gpu), (gpu))
{
    REQUIRE(is_gpu(gpu), INVALID_DEVICE);
    if (primary_of(gpu))
        end(primary_of(gpu));
    return CUDA_SUCCESS;
}

CALL(CtxGetId, 12000, NEEDS_INIT, (CUcontext context, unsigned long long *id), (context, id))
{
    context = context ? context : current_or_green();
    REQUIRE(context, INVALID_CONTEXT);
    if (context->destroyed && !context->primary && context != current())
        violation("the handle of a destroyed context is used");
    REQUIRE(!context->destroyed, CONTEXT_IS_DESTROYED);
    *id = context->id;
    return CUDA_SUCCESS;
}

CALL(CtxCreate, 3020, NEEDS_INIT, (CUcontext * context, unsigned flags, CUdevice gpu), (context, flags, gpu))
{
    REQUIRE(is_gpu(gpu), INVALID_DEVICE);
    *context = mock_alloc(sizeof(**context));
    **context = (struct CUctx_st){.gpu = gpu, .id = ++last_id};
    return push(*context);
}

struct CUctx_st *mock_green_context(int gpu)
{
    CUcontext green = mock_alloc(sizeof(*green));
    pthread_mutex_lock(&lock);
    *green = (struct CUctx_st){.gpu = gpu, .id = ++last_id, .whole = primary_of(gpu)};
    pthread_mutex_unlock(&lock);
    if (!green->whole)
        violation("a green context is made without a primary one");
    return green;
}

CALL(CtxDestroy, 4000, NEEDS_INIT, (CUcontext context), (context))
{
    REQUIRE(context, INVALID_VALUE);
    REQUIRE(!context->primary, INVALID_CONTEXT);
    if (context->destroyed)
        violation("a context is destroyed twice");
    streams_drain(context);
    end(context);
    depth -= current() == context;
    return CUDA_SUCCESS;
}

CALL(CtxGetCurrent, 4000, NEEDS_INIT, (CUcontext * context), (context))
{
    *context = current_or_green();
    return CUDA_SUCCESS;
}

CALL(CtxSetCurrent, 4000, NEEDS_INIT, (CUcontext context), (context))
{
    depth -= depth > 0;
    return context ? push(context) : CUDA_SUCCESS;
}

CALL(CtxPushCurrent, 4000, NEEDS_INIT, (CUcontext context), (context))
{
    return push(context);
}

CALL(CtxPopCurrent, 4000, NEEDS_INIT, (CUcontext * context), (context))
{
    REQUIRE(depth > 0, INVALID_CONTEXT);
    if (context)
        *context = current_or_green();
    depth--;
    return CUDA_SUCCESS;
}

CALL(CtxGetDevice, 2000, NEEDS_CONTEXT, (CUdevice * gpu), (gpu))
{
    *gpu = current()->gpu;
    return CUDA_SUCCESS;
}

/* A GPU is not its own peer, so two contexts on one GPU cannot be joined. */
CALL(CtxEnablePeerAccess, 4000, NEEDS_CONTEXT, (CUcontext peer, unsigned flags), (peer, flags))
{
    CUcontext context = current();
    REQUIRE(peer && !peer->destroyed && peer != context, INVALID_CONTEXT);
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(machine.peer_access && peer->gpu != context->gpu, PEER_ACCESS_UNSUPPORTED);
    REQUIRE(!context_reaches(context, peer), PEER_ACCESS_ALREADY_ENABLED);
    REQUIRE(context->peer_count < MOST_PEERS, TOO_MANY_PEERS);
    context->peers[context->peer_count++] = peer;
    return CUDA_SUCCESS;
}

CALL(ThreadExchangeStreamCaptureMode, 10010, NEEDS_INIT, (CUstreamCaptureMode * mode), (mode))
{
    static _Thread_local CUstreamCaptureMode kept = CU_STREAM_CAPTURE_MODE_GLOBAL;
    const CUstreamCaptureMode before = kept;
    REQUIRE(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
    kept = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}
