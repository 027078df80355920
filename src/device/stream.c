/* Ferry's own streams: copies, stores and waits with a deadline. */
#include <string.h>

#include "base/clock.h"
#include "base/shortage.h"
#include "device/context.h"

int ferry_stream_create(int gpu, struct ferry_stream **stream)
{
    int least = 0;
    int greatest = 0;
    CUstream created = NULL;
    struct ferry_context_guard guard = ferry_context_enter(gpu);
    int status = guard.status;
    if (status == FERRY_OK)
        status = FERRY_CU(CtxGetStreamPriorityRange, &least, &greatest);
    if (status == FERRY_OK)
        status = FERRY_CU(StreamCreateWithPriority, &created, CU_STREAM_NON_BLOCKING, greatest);
    ferry_context_leave(guard);
    *stream = (struct ferry_stream *)created;
    return status;
}

void ferry_stream_destroy(int gpu, struct ferry_stream *stream)
{
    struct ferry_context_guard guard = ferry_context_enter(gpu);
    if (guard.status == FERRY_OK)
        ferry_driver.StreamDestroy((CUstream)stream);
    ferry_context_leave(guard);
}

int ferry_stream_store(struct ferry_stream *stream, const struct ferry_store *stores, unsigned count)
{
    CUstreamBatchMemOpParams batch[FERRY_MAX_STORES];
    memset(batch, 0, count * sizeof(batch[0]));
    for (unsigned i = 0; i < count; i++) {
        batch[i].writeValue.operation =
            stores[i].bytes == 8 ? CU_STREAM_MEM_OP_WRITE_VALUE_64 : CU_STREAM_MEM_OP_WRITE_VALUE_32;
        batch[i].writeValue.address = (CUdeviceptr)stores[i].to;
        batch[i].writeValue.value64 = stores[i].bytes == 8 ? stores[i].value : (uint32_t)stores[i].value;
    }
    return FERRY_CU(StreamBatchMemOp, (CUstream)stream, count, batch, 0);
}

int ferry_stream_copy(struct ferry_stream *stream, void *to, const void *from, size_t bytes)
{
    return FERRY_CU(MemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, (CUstream)stream);
}

int ferry_stream_copy_strided(struct ferry_stream *stream, void *to, const void *from, size_t bytes,
                              ferry_strides strides)
{
    const CUDA_MEMCPY2D copy = {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                                .srcDevice = (CUdeviceptr)from,
                                .srcPitch = strides.from_stride,
                                .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                                .dstDevice = (CUdeviceptr)to,
                                .dstPitch = strides.to_stride,
                                .WidthInBytes = bytes,
                                .Height = strides.blocks};
    if (strides.from_stride < bytes || (strides.from_stride | strides.to_stride) > INT32_MAX)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "a 2D copy cannot have such strides");
    return FERRY_CU(Memcpy2DAsync, &copy, (CUstream)stream);
}

static int test(CUstream stream, CUevent event)
{
    CUresult result = event ? ferry_driver.EventQuery(event) : ferry_driver.StreamQuery(stream);
    return result == CUDA_ERROR_NOT_READY ? FERRY_AGAIN
                                          : ferry_driver_check(result, "work on Ferry's stream");
}

/*
 * For the event, or without one for the whole stream. Polls, because the driver's own waits have no deadline.
 */
static int await(CUstream stream, CUevent event, uint64_t deadline, void (*pause)(uint64_t spins))
{
    for (uint64_t spins = 0;; spins++) {
        int status = test(stream, event);
        if (status != FERRY_AGAIN)
            return status;
        if (ferry_expired(deadline))
            return ferry_fail(FERRY_ERR_TIMEOUT, "the GPU did not finish a copy before the deadline");
        pause(spins);
    }
}

int ferry_stream_test(struct ferry_stream *stream)
{
    return test((CUstream)stream, NULL);
}

/* Callers take a failure to mean that the work will never run, and free its memory. */
static int await_all(int gpu, struct ferry_stream *stream, uint64_t deadline, void (*pause)(uint64_t spins))
{
    int status;
    unsigned tries = 0;
    do
        status = FERRY_ON_STREAM(gpu, (CUstream)stream, await((CUstream)stream, NULL, deadline, pause));
    while (ferry_should_retry(status, &tries));
    return status;
}

int ferry_stream_wait(int gpu, struct ferry_stream *stream, uint64_t deadline)
{
    return await_all(gpu, stream, deadline, ferry_back_off);
}

int ferry_stream_wait_interruptibly(int gpu, struct ferry_stream *stream, uint64_t deadline)
{
    return await_all(gpu, stream, deadline, ferry_host_relax);
}

/* It waits for an event, since the copy thread may keep the stream from ever running empty. */
static int fill(CUstream stream, void *to, const void *from, size_t bytes, uint64_t deadline)
{
    struct ferry_error error = {FERRY_OK, ""};
    CUevent event = NULL;
    int status = FERRY_CU(EventCreate, &event, CU_EVENT_DISABLE_TIMING);
    if (status != FERRY_OK)
        return status;
    status = from ? ferry_stream_copy((struct ferry_stream *)stream, to, from, bytes)
                  : FERRY_CU(MemsetD8Async, (CUdeviceptr)to, 0, bytes, stream);
    const bool is_queued = status == FERRY_OK;
    if (is_queued)
        status = FERRY_CU(EventRecord, event, stream);
    ferry_error_keep(&error, status == FERRY_OK ? await(stream, event, deadline, ferry_back_off) : status);
    /* The caller will free the memory, which the copy may not have reached yet. */
    if (is_queued && error.status != FERRY_OK)
        await(stream, NULL, deadline, ferry_back_off);
    ferry_driver.EventDestroy(event);
    return ferry_error_raise(&error);
}

int ferry_stream_fill(int gpu, struct ferry_stream *stream, void *to, const void *from, size_t bytes,
                      uint64_t deadline)
{
    return FERRY_ON_GPU(gpu, fill((CUstream)stream, to, from, bytes, deadline));
}
