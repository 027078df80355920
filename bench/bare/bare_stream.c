/* Implements the baselines' stream on the CUDA driver API. */
#include "bench/bare/bare_stream.h"

#include "harness/gpu.h"

#ifdef HARNESS_HAS_CUDA

#include <stdlib.h>

#include "harness/driver.h"

struct bare_stream {
    CUcontext context;
    CUstream handle;
    /* Found once: DRIVER() looks its call up every time, which would count towards the baseline. */
    PFN_cuMemcpyAsync_v4000 copy;
    PFN_cuStreamWriteValue64_v11070 write;
    PFN_cuStreamQuery_v2000 query;
};

struct bare_stream *bare_stream_create(void)
{
    struct bare_stream *stream = harness_alloc(1, sizeof(*stream));
    int lowest = 0;
    int highest = 0;
    DRIVER(CtxGetCurrent, 4000, &stream->context);
    /* The priority of Ferry's own streams. */
    DRIVER(CtxGetStreamPriorityRange, 5050, &lowest, &highest);
    DRIVER(StreamCreateWithPriority, 5050, &stream->handle, CU_STREAM_NON_BLOCKING, highest);
    stream->copy = (PFN_cuMemcpyAsync_v4000)harness_driver_find("cuMemcpyAsync", 4000);
    stream->write = (PFN_cuStreamWriteValue64_v11070)harness_driver_find("cuStreamWriteValue64", 11070);
    stream->query = (PFN_cuStreamQuery_v2000)harness_driver_find("cuStreamQuery", 2000);
    return stream;
}

void bare_stream_adopt(const struct bare_stream *stream)
{
    DRIVER(CtxSetCurrent, 4000, stream->context);
}

void bare_stream_destroy(struct bare_stream *stream)
{
    DRIVER(StreamDestroy, 4000, stream->handle);
    free(stream);
}

void bare_stream_copy(const struct bare_stream *stream, void *to, const void *from, size_t bytes)
{
    harness_driver_check(stream->copy((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream->handle),
                         "cuMemcpyAsync");
}

void bare_stream_write(const struct bare_stream *stream, uint64_t *word, uint64_t value)
{
    harness_driver_check(
        stream->write(stream->handle, (CUdeviceptr)word, value, CU_STREAM_WRITE_VALUE_DEFAULT),
        "cuStreamWriteValue64");
}

void bare_stream_await(const struct bare_stream *stream, uint64_t timeout_ns)
{
    const uint64_t start = ferry_now_ns();
    CUresult state;
    while ((state = stream->query(stream->handle)) == CUDA_ERROR_NOT_READY)
        if (ferry_now_ns() - start > timeout_ns)
            harness_die("a bare copy", "it did not end in time");
    harness_driver_check(state, "a bare copy");
}

#else

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define ABSENT() harness_die(__func__, "built without CUDA")

struct bare_stream *bare_stream_create(void)
{
    ABSENT();
}

void bare_stream_adopt(const struct bare_stream *stream)
{
    ABSENT();
}

void bare_stream_destroy(struct bare_stream *stream)
{
    ABSENT();
}

void bare_stream_copy(const struct bare_stream *stream, void *to, const void *from, size_t bytes)
{
    ABSENT();
}

void bare_stream_write(const struct bare_stream *stream, uint64_t *word, uint64_t value)
{
    ABSENT();
}

void bare_stream_await(const struct bare_stream *stream, uint64_t timeout_ns)
{
    ABSENT();
}

#endif
