/* Streams, timing events and graphs through the CUDA runtime, or their synchronous CPU equivalents. */
#include "harness/stream.h"

#include <string.h>

#include "harness/gpu.h"

#ifdef HARNESS_HAS_CUDA

#include <cuda_runtime_api.h>

#define CUDA(call) check(call, #call)

static void check(cudaError_t error, const char *call)
{
    if (error != cudaSuccess)
        harness_die(call, cudaGetErrorString(error));
}

#else

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define CUDA(call) harness_die(#call, "built without CUDA")

#endif

struct stream stream_create(bool on_gpu)
{
    struct stream stream = {.handle = NULL};
    if (on_gpu)
        CUDA(cudaStreamCreateWithFlags(&stream.handle, cudaStreamNonBlocking));
    for (unsigned mark = 0; on_gpu && mark < STREAM_MARKS; mark++)
        CUDA(cudaEventCreate(&stream.events[mark]));
    return stream;
}

void stream_destroy(struct stream *stream)
{
    if (!stream->handle)
        return;
    for (unsigned mark = 0; mark < STREAM_MARKS; mark++)
        CUDA(cudaEventDestroy(stream->events[mark]));
    CUDA(cudaStreamDestroy(stream->handle));
}

void stream_launch(const struct stream *stream, const struct kernel *kernel, struct shape shape,
                   void *arguments)
{
    if (stream->handle && shape.on_gpu)
        CUDA(cudaLaunchKernel(*kernel->on_gpu, (dim3){shape.blocks, 1, 1}, (dim3){shape.threads, 1, 1},
                              &arguments, 0, stream->handle));
    else
        kernel->on_cpu(arguments, (struct worker){0, 1, NULL});
}

void stream_copy(const struct stream *stream, void *to, const void *from, size_t bytes)
{
    if (stream->handle)
        CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream->handle));
    else
        memcpy(to, from, bytes);
}

void stream_finish(const struct stream *stream)
{
    if (stream->handle)
        CUDA(cudaStreamSynchronize(stream->handle));
}

void stream_mark(struct stream *stream, unsigned mark)
{
    if (stream->handle)
        CUDA(cudaEventRecord(stream->events[mark], stream->handle));
    else
        stream->marks_ns[mark] = ferry_now_ns();
}

uint64_t stream_ns_between(const struct stream *stream, unsigned first, unsigned last)
{
    float ms = 0;
    if (!stream->handle)
        return stream->marks_ns[last] - stream->marks_ns[first];
    CUDA(cudaEventElapsedTime(&ms, stream->events[first], stream->events[last]));
    return (uint64_t)((double)ms * 1e6);
}

void stream_begin_capture(const struct stream *stream)
{
    CUDA(cudaStreamBeginCapture(stream->handle, cudaStreamCaptureModeGlobal));
}

stream_graph stream_end_capture(const struct stream *stream)
{
    struct CUgraph_st *captured __attribute__((unused)) = NULL;
    stream_graph graph = NULL;
    CUDA(cudaStreamEndCapture(stream->handle, &captured));
    CUDA(cudaGraphInstantiateWithFlags(&graph, captured, 0));
    CUDA(cudaGraphDestroy(captured));
    return graph;
}

void stream_replay(const struct stream *stream, stream_graph graph)
{
    CUDA(cudaGraphLaunch(graph, stream->handle));
}

void stream_graph_destroy(stream_graph graph)
{
    if (graph)
        CUDA(cudaGraphExecDestroy(graph));
}
