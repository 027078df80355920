#include "device/user_stream.h"

#include <string.h>

#include "device/context.h"

static int identify(CUstream stream, struct ferry_stream_identity *identity)
{
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t capture = 0;
    unsigned long long number = 0;
    int status = FERRY_CU(StreamGetCaptureInfo, stream, &state, &capture, NULL, NULL, NULL);
    if (status == FERRY_OK && state == CU_STREAM_CAPTURE_STATUS_NONE)
        status = FERRY_CU(StreamGetId, stream, &number);
    *identity =
        (struct ferry_stream_identity){state != CU_STREAM_CAPTURE_STATUS_NONE ? capture + 1 : 0, number};
    return status;
}

int ferry_stream_identify(int gpu, struct CUstream_st *stream, struct ferry_stream_identity *identity)
{
    CUcontext current = NULL;
    /* Only the default streams depend on which context it is. */
    if (stream > CU_STREAM_PER_THREAD && ferry_driver.CtxGetCurrent(&current) == CUDA_SUCCESS && current)
        return identify(stream, identity);
    return FERRY_ON_STREAM(gpu, stream, identify(stream, identity));
}

static int record(CUstream leader, CUevent *event)
{
    const int status = *event ? FERRY_OK : FERRY_CU(EventCreate, event, CU_EVENT_DISABLE_TIMING);
    return status == FERRY_OK ? FERRY_CU(EventRecord, *event, leader) : status;
}

static int follow(CUstream stream, CUstream leader)
{
    CUevent event = NULL;
    int status = record(leader, &event);
    if (status == FERRY_OK)
        status = FERRY_CU(StreamWaitEvent, stream, event, 0);
    if (event)
        ferry_driver.EventDestroy(event);
    return status;
}

int ferry_stream_follow(int gpu, struct CUstream_st *stream, struct CUstream_st *leader)
{
    /* A default stream decides the context. Otherwise it is the leader that has to be in the event's. */
    CUstream decisive = stream <= CU_STREAM_PER_THREAD ? stream : leader;
    return FERRY_ON_STREAM(gpu, decisive, follow(stream, leader));
}

int ferry_stream_record(int gpu, struct CUstream_st *leader, struct CUevent_st **event)
{
    return FERRY_ON_STREAM(gpu, leader, record(leader, event));
}

int ferry_stream_await_event(int gpu, struct CUstream_st *stream, struct CUevent_st *event)
{
    return FERRY_ON_STREAM(gpu, stream, FERRY_CU(StreamWaitEvent, stream, event, 0));
}

void ferry_gpu_destroy_event(int gpu, struct CUevent_st *event)
{
    FERRY_UNDO_ON_GPU(gpu, FERRY_CU(EventDestroy, event));
}

int ferry_capture_await_event(int gpu, struct CUstream_st *stream, struct CUevent_st *event)
{
    return FERRY_ON_STREAM(gpu, stream, FERRY_CU(StreamWaitEvent, stream, event, CU_EVENT_WAIT_EXTERNAL));
}

static int move_record_node(CUstream stream, CUevent event, struct ferry_record_node *captured)
{
    CUstreamCaptureStatus state = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t capture = 0;
    CUgraph graph = NULL;
    const CUgraphNode *leaves = NULL;
    size_t count = 0;
    int status = FERRY_CU(StreamGetCaptureInfo, stream, &state, &capture, &graph, &leaves, &count);
    if (status != FERRY_OK)
        return status;
    if (state != CU_STREAM_CAPTURE_STATUS_ACTIVE || count != 1)
        return ferry_fail(FERRY_ERR_CUDA, "the stream's capture changed during the call");
    CUgraphNode kernel = leaves[0];
    status = captured->node ? FERRY_CU(GraphAddDependencies, graph, &kernel, &captured->node, 1)
                            : FERRY_CU(GraphAddEventRecordNode, &captured->node, graph, &kernel, 1, event);
    if (status == FERRY_OK && captured->after)
        status = FERRY_CU(GraphRemoveDependencies, graph, &captured->after, &captured->node, 1);
    captured->after = kernel;
    return status;
}

int ferry_capture_record(int gpu, struct CUstream_st *stream, struct CUevent_st *event,
                         struct ferry_record_node *captured)
{
    return FERRY_ON_STREAM(gpu, stream, move_record_node(stream, event, captured));
}

int ferry_stream_await_count(int gpu, struct CUstream_st *stream, const uint64_t *count, uint64_t goal)
{
    CUstreamBatchMemOpParams wait;
    memset(&wait, 0, sizeof(wait));
    wait.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_64;
    wait.waitValue.address = (CUdeviceptr)count;
    wait.waitValue.value64 = goal;
    wait.waitValue.flags = CU_STREAM_WAIT_VALUE_GEQ;
    return FERRY_ON_STREAM(gpu, stream, FERRY_CU(StreamBatchMemOp, stream, 1, &wait, 0));
}

int ferry_gpu_wait(int gpu)
{
    return FERRY_ON_GPU(gpu, ferry_driver_check(ferry_driver.CtxSynchronize(), "cuCtxSynchronize"));
}
