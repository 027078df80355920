/*
 * Work in order, for both producers: a non-blocking CUDA stream, or else the calling thread, which does each
 * piece at once. A fault ends the program.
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

/* Notes when the stream gets here. The times can be read once it has finished. */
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
