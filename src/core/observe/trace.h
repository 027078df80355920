/* Traces. trace.c collects the events, timeline.c has their clock, and trace_file.c the format. */
#ifndef FERRY_CORE_OBSERVE_TRACE_H
#define FERRY_CORE_OBSERVE_TRACE_H

#include <stdio.h>

#include "core/observe/observers.h"

/* Makes the event rings, unless they exist. Under `switching`. */
int ferry_trace_prepare(ferry_comm *comm);

/* Names FERRY_TRACE's file at the start, so that a wrong folder shows then, and chdir() cannot move it. */
int ferry_trace_resolve_path(ferry_comm *comm);

/* Does nothing without FERRY_TRACE, and logs a failure. */
void ferry_trace_write_by_setting(ferry_comm *comm);

/* ---- timeline.c: a trace has the times of rank 0's clock ---- */

/* Measures the offset, within a second. There is no result if rank 0 does not answer. */
struct ferry_clock_sync ferry_clock_measure(ferry_comm *comm);

struct ferry_timeline {
    struct ferry_clock_sync first, last; /* either may be none */
};

uint64_t ferry_timeline_place(const struct ferry_timeline *timeline, uint64_t time_ns);

ferry_serve_fn ferry_serve_clock;

/* ---- trace_file.c ---- */

struct ferry_trace {
    int rank;
    const char *host;
    struct ferry_timeline timeline;
    struct ferry_event_ring threads[FERRY_MAX_PROXY_THREADS], ranges;
};

/* Locks the file, and goes to where events are added. ferry_trace_file_finish() releases it. */
int ferry_trace_file_open(const char *path, uint64_t communicator, FILE **file);
int ferry_trace_file_finish(FILE *file, const char *path, const struct ferry_trace *trace);

#endif
