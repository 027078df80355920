/* Ordering work on the application's streams, and in the graphs that they capture. */
#ifndef FERRY_DEVICE_USER_STREAM_H
#define FERRY_DEVICE_USER_STREAM_H

#include <stdbool.h>
#include <stdint.h>

struct CUevent_st;
struct CUgraphNode_st;
struct CUstream_st;

/* Ids that are never reused, unlike a stream's handle. */
struct ferry_stream_identity {
    uint64_t capture; /* or 0 */
    uint64_t stream;  /* outside a capture */
};

int ferry_stream_identify(int gpu, struct CUstream_st *stream, struct ferry_stream_identity *identity);

/* The stream's later work waits for the leader's work so far. The leader may be capturing. */
int ferry_stream_follow(int gpu, struct CUstream_st *stream, struct CUstream_st *leader);

/* The same in two steps, between which the leader may be destroyed. `*event` is made if it is NULL. */
int ferry_stream_record(int gpu, struct CUstream_st *leader, struct CUevent_st **event);
int ferry_stream_await_event(int gpu, struct CUstream_st *stream, struct CUevent_st *event);
void ferry_gpu_destroy_event(int gpu, struct CUevent_st *event);

/* For a capturing stream: each replay waits here for the event, as recorded at that replay's launch. */
int ferry_capture_await_event(int gpu, struct CUstream_st *stream, struct CUevent_st *event);

/* The node of a graph that records an event, and the node that it follows. All zeros before there is one. */
struct ferry_record_node {
    struct CUgraphNode_st *node, *after;
};

/*
 * Each replay records the event behind the kernel that has just been captured. A graph has one such node,
 * which a later call moves on, and no other node waits for it.
 */
int ferry_capture_record(int gpu, struct CUstream_st *stream, struct CUevent_st *event,
                         struct ferry_record_node *captured);

/* Its later work waits until a count in GPU memory has reached `goal`. */
int ferry_stream_await_count(int gpu, struct CUstream_st *stream, const uint64_t *count, uint64_t goal);

/* For all that this process has queued there, with no deadline. */
int ferry_gpu_wait(int gpu);

#endif
