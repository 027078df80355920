/*
 * An ordered queue of work for GPU and CPU ranks: a non-blocking CUDA stream, or else the calling thread,
 * which runs each item at once. Any error exits the program.
 */
#ifndef FERRY_HARNESS_STREAM_H
#define FERRY_HARNESS_STREAM_H

#include <ferry/stream.h>

#include "harness/launch.h"

enum { STREAM_MARKS = 32 };

struct stream {
    ferry_cuda_stream handle; /* NULL on the CPU */
    struct CUevent_st *events[STREAM_MARKS];
    uint64_t marks_ns[STREAM_MARKS];
};

struct stream stream_create(bool on_gpu);
void stream_destroy(struct stream *stream);

/* Unless both the stream and the shape are the GPU's, the calling thread is the only worker. */
void stream_launch(const struct stream *stream, const struct kernel *kernel, struct shape shape,
                   void *arguments);
void stream_copy(const struct stream *stream, void *to, const void *from, size_t bytes);
void stream_finish(const struct stream *stream);

/* Records when the stream reaches this point. The times can be read after stream_finish(). */
void stream_mark(struct stream *stream, unsigned mark);
uint64_t stream_ns_between(const struct stream *stream, unsigned first, unsigned last);

/* On a GPU only. The capture is in global mode, the strictest. */
typedef struct CUgraphExec_st *stream_graph;
void stream_begin_capture(const struct stream *stream);
stream_graph stream_end_capture(const struct stream *stream);
void stream_replay(const struct stream *stream, stream_graph graph);

/* NULL is allowed. */
void stream_graph_destroy(stream_graph graph);

#endif
