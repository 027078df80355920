/* The mock driver's streams and events. Each stream has a thread, which runs its work in order. */
#include "test/mock/streams.h"

#include <signal.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "test/mock/mock.h"

struct work {
    struct work *next;
    void (*run)(CUcontext, const void *);
    bool is_kernel;
    max_align_t arguments[];
};

struct CUstream_st {
    CUcontext context;
    struct work *first, **last;
    uint64_t submitted, finished;
    bool destroyed;
    pthread_cond_t wake;
    CUstream next;
};

struct CUevent_st {
    CUcontext context;
    unsigned long long context_id;
    CUstream stream; /* NULL until it is recorded */
    uint64_t position;
    bool destroyed;
};

static CUstream streams;
static bool calls_held, streams_held, sms_held;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static pthread_cond_t calls_freed = PTHREAD_COND_INITIALIZER;

void mock_hold_calls(bool hold)
{
    pthread_mutex_lock(&lock);
    calls_held = hold;
    pthread_cond_broadcast(&calls_freed);
    pthread_mutex_unlock(&lock);
}

static void hold_work(bool *held, bool hold)
{
    pthread_mutex_lock(&lock);
    *held = hold;
    for (CUstream stream = streams; stream; stream = stream->next)
        pthread_cond_signal(&stream->wake);
    pthread_mutex_unlock(&lock);
}

void mock_hold_streams(bool hold)
{
    hold_work(&streams_held, hold);
}

void mock_hold_sms(bool hold)
{
    hold_work(&sms_held, hold);
}

/* A destroyed stream still finishes its work. */
static void *serve(void *argument)
{
    CUstream stream = argument;
    for (;;) {
        pthread_mutex_lock(&lock);
        while (stream->first ? streams_held || (sms_held && stream->first->is_kernel) : !stream->destroyed)
            pthread_cond_wait(&stream->wake, &lock);
        struct work *work = stream->first;
        if (!work)
            break;
        stream->first = work->next;
        if (!stream->first)
            stream->last = &stream->first;
        if (work->run && !stream->context->has_faulted)
            work->run(stream->context, work->arguments);
        stream->finished++;
        pthread_cond_broadcast(&progress);
        pthread_mutex_unlock(&lock);
        free(work);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static CUresult create(unsigned flags, CUstream *created)
{
    pthread_t thread;
    sigset_t all;
    sigset_t before;
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
    CUstream stream = mock_alloc(sizeof(*stream));
    *stream = (struct CUstream_st){
        .context = current(), .last = &stream->first, .wake = PTHREAD_COND_INITIALIZER, .next = streams};
    /* The program's signals are not for this thread. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, serve, stream) != 0)
        violation("cannot make a thread for a stream");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_setname_np(thread, "mock-stream"); /* or it would have the name of the thread that created it */
    pthread_detach(thread);
    *created = streams = stream;
    return CUDA_SUCCESS;
}

static CUstream resolve(CUstream stream)
{
    if (!stream || stream == CU_STREAM_LEGACY) {
        if (!current_or_green()->default_stream)
            create(0, &current_or_green()->default_stream);
        return current_or_green()->default_stream;
    }
    if (stream->destroyed)
        violation("a stream is used after it, or its context, was destroyed");
    return stream;
}

CUcontext stream_context(CUstream stream)
{
    return resolve(stream)->context;
}

/* Streams are never freed. */
unsigned long long stream_id(CUstream stream)
{
    return (uintptr_t)resolve(stream);
}

static void enqueue(CUstream stream, struct work *work)
{
    *stream->last = work;
    stream->last = &work->next;
    stream->submitted++;
    pthread_cond_signal(&stream->wake);
}

CUresult stream_submit(CUstream stream, void (*run)(CUcontext, const void *), const void *arguments,
                       size_t bytes, bool touches_primary)
{
    while (calls_held && (current()->primary || touches_primary))
        pthread_cond_wait(&calls_freed, &lock);
    stream = resolve(stream);
    struct work *work = mock_alloc(sizeof(*work) + bytes);
    work->run = run;
    memcpy(work->arguments, arguments, bytes);
    enqueue(stream, work);
    return CUDA_SUCCESS;
}

CUresult stream_submit_kernel(CUstream stream, void (*run)(CUcontext, const void *), const void *arguments,
                              size_t bytes)
{
    const CUresult result = stream_submit(stream, run, arguments, bytes, false);
    ((struct work *)resolve(stream)->last)->is_kernel = true;
    return result;
}

static void drain(CUstream stream)
{
    for (const uint64_t position = stream->submitted; stream->finished < position;)
        pthread_cond_wait(&progress, &lock);
}

void streams_drain(CUcontext context)
{
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream->context == context)
            drain(stream);
}

static void end(CUstream stream)
{
    stream->destroyed = true;
    pthread_cond_signal(&stream->wake);
}

void streams_end(CUcontext context)
{
    for (CUstream stream = streams; stream; stream = stream->next) {
        if (stream->context != context)
            continue;
        for (struct work *work = stream->first; work; work = work->next)
            work->run = NULL;
        end(stream);
    }
}

CALL(CtxGetStreamPriorityRange, 5050, NEEDS_CONTEXT, (int *least, int *greatest), (least, greatest))
{
    if (least)
        *least = 0;
    if (greatest)
        *greatest = -5;
    return CUDA_SUCCESS;
}

CALL(StreamCreate, 2000, NEEDS_CONTEXT, (CUstream * stream, unsigned flags), (stream, flags))
{
    return create(flags, stream);
}

CALL(StreamCreateWithPriority, 5050, NEEDS_CONTEXT, (CUstream * stream, unsigned flags, int priority),
     (stream, flags, priority))
{
    return create(flags, stream);
}

CALL(StreamDestroy, 4000, NEEDS_CONTEXT, (CUstream stream), (stream))
{
    REQUIRE(stream && stream != CU_STREAM_LEGACY, INVALID_HANDLE);
    end(resolve(stream));
    return CUDA_SUCCESS;
}

CALL(StreamQuery, 2000, NEEDS_CONTEXT, (CUstream stream), (stream))
{
    return resolve(stream)->finished < resolve(stream)->submitted ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CALL(StreamGetCaptureInfo, 11030, NEEDS_CONTEXT,
     (CUstream stream, CUstreamCaptureStatus *capture, cuuint64_t *id, CUgraph *graph,
      const CUgraphNode **nodes, size_t *count),
     (stream, capture, id, graph, nodes, count))
{
    REQUIRE(id && !graph && !nodes && !count, NOT_SUPPORTED);
    resolve(stream);
    *capture = CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CALL(StreamGetId, 12000, NEEDS_CONTEXT, (CUstream stream, unsigned long long *id), (stream, id))
{
    *id = stream_id(stream);
    return CUDA_SUCCESS;
}

#if CUDA_VERSION >= 12050
CALL(StreamGetCtx, 12050, NEEDS_CONTEXT, (CUstream stream, CUcontext *context, CUgreenCtx *green),
     (stream, context, green))
{
    *context = stream_context(stream);
    return CUDA_SUCCESS;
}
#endif

CALL(StreamSynchronize, 2000, NEEDS_CONTEXT, (CUstream stream), (stream))
{
    drain(resolve(stream));
    return CUDA_SUCCESS;
}

CALL(CtxSynchronize, 2000, NEEDS_CONTEXT, (void), ())
{
    streams_drain(current());
    return CUDA_SUCCESS;
}

static CUresult check_event(CUevent event)
{
    REQUIRE(event, INVALID_HANDLE);
    if (event->destroyed || event->context->destroyed || event->context->id != event->context_id)
        violation("an event is used after it, or its context, was destroyed");
    return CUDA_SUCCESS;
}

CALL(EventCreate, 2000, NEEDS_CONTEXT, (CUevent * event, unsigned flags), (event, flags))
{
    *event = mock_alloc(sizeof(**event));
    (*event)->context = current();
    (*event)->context_id = current()->id;
    return CUDA_SUCCESS;
}

CALL(EventRecord, 2000, NEEDS_CONTEXT, (CUevent event, CUstream stream), (event, stream))
{
    TRY(check_event(event));
    REQUIRE(stream_context(stream) == event->context, INVALID_HANDLE);
    event->stream = resolve(stream);
    enqueue(event->stream, mock_alloc(sizeof(struct work)));
    event->position = event->stream->submitted;
    return CUDA_SUCCESS;
}

/* Here the caller waits, in place of the stream. */
CALL(StreamWaitEvent, 3020, NEEDS_CONTEXT, (CUstream stream, CUevent event, unsigned flags),
     (stream, event, flags))
{
    TRY(check_event(event));
    REQUIRE(flags == 0, INVALID_VALUE);
    resolve(stream);
    while (event->stream && event->stream->finished < event->position)
        pthread_cond_wait(&progress, &lock);
    return CUDA_SUCCESS;
}

CALL(EventQuery, 2000, NEEDS_INIT, (CUevent event), (event))
{
    TRY(check_event(event));
    return event->stream && event->stream->finished < event->position ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CALL(EventDestroy, 4000, NEEDS_INIT, (CUevent event), (event))
{
    TRY(check_event(event));
    event->destroyed = true;
    return CUDA_SUCCESS;
}
