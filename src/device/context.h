/*
 * The CUDA contexts that Ferry works in. Each has a number that is never used again, so whatever is kept with
 * a number cannot be taken for part of a later context. Only this folder includes it.
 */
#ifndef FERRY_DEVICE_CONTEXT_H
#define FERRY_DEVICE_CONTEXT_H

#include "device/driver.h"

/* Fails if the context was reset or destroyed. */
int ferry_context_handle(int gpu, CUcontext *handle);

/* Whether the context is alive and current on the calling thread, so that a call needs no guard. */
bool ferry_context_is_current(int gpu);

/* VMM memory and pools outlive their context. This gives one in which they can still be freed. */
int ferry_context_for_freeing(int gpu);

/* Makes a context current on the calling thread. ferry_context_leave() follows even a failed enter. */
struct ferry_context_guard {
    int status;
    bool has_pushed;
    CUstreamCaptureMode capture_mode;
};

struct ferry_context_guard ferry_context_enter(int gpu);
void ferry_context_leave(struct ferry_context_guard guard);

/* The same for calls on a stream of the application's, which may be a default one. */
struct ferry_context_guard ferry_context_enter_for(int gpu, CUstream stream);

/* Returns `status`, unless that is a failure and the stream is another context's. Then it says so. */
int ferry_context_explain(int gpu, CUstream stream, int status);

/* These run a call that returns a ferry_status with the GPU's context current, and yield that status. */
#define FERRY_GUARDED(enter, call)                                            \
    __extension__({                                                           \
        const struct ferry_context_guard guard = enter;                       \
        const int guarded = guard.status == FERRY_OK ? (call) : guard.status; \
        ferry_context_leave(guard);                                           \
        guarded;                                                              \
    })
#define FERRY_ON_GPU(gpu, call) FERRY_GUARDED(ferry_context_enter(gpu), call)
#define FERRY_ON_STREAM(gpu, stream, call) \
    FERRY_GUARDED(ferry_context_enter_for(gpu, stream), ferry_context_explain(gpu, stream, call))

/* For freeing. That fails only where it is harmless: at exit, or after a fault or a reset. */
#define FERRY_UNDO_ON_GPU(gpu, call)                                                       \
    do {                                                                                   \
        if (FERRY_ON_GPU(gpu, call) != FERRY_OK)                                           \
            ferry_log(FERRY_LOG_INFO, "while giving back memory: %s", ferry_last_error()); \
    } while (0)

#endif
