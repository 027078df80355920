/*
 * Seeing what Ferry does: the log, counters, the hang report, traces and NVTX. docs/observing.md shows them.
 * None of these calls is collective or calls the CUDA driver, and all work after an abort.
 */
#ifndef FERRY_OBSERVE_H
#define FERRY_OBSERVE_H

#include "ferry.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Runs on any thread, the proxy's too, for one line at a time. It must not block, nor call Ferry. */
typedef void (*ferry_log_fn)(void *context, enum ferry_log_level level, const char *line);

/*
 * Sends the whole process's log up to `level` there, whatever FERRY_LOG says, and with NULL to standard error
 * again. Once it has returned, the function that it replaces is not running.
 */
int ferry_log_set_callback(enum ferry_log_level level, ferry_log_fn function, void *context);

enum ferry_observation {
    FERRY_OBSERVE_COUNTERS = 1,
    FERRY_OBSERVE_TRACE = 2,
    FERRY_OBSERVE_NVTX = 4,
};

/*
 * Switches on those in `observations`, and the rest off. FERRY_COUNTERS, FERRY_TRACE and FERRY_NVTX say which
 * are on at the start. What has been counted or traced stays.
 */
int ferry_observe(ferry_comm *comm, unsigned observations);

/* ---- Counters ---- */

/* Bytes are those of puts, gets and adds. Tickets are flushes and custom triggers, which may be merged. */
typedef struct ferry_amounts {
    uint64_t signals, bytes, tickets;
} ferry_amounts;

typedef struct ferry_counters {
    uint64_t triggers;      /* taken from the FIFOs */
    uint64_t transport_ops; /* handed to transports, after joining and summing */

    /* The rest counts only while FERRY_OBSERVE_COUNTERS is on. */
    uint64_t batches;        /* in which the triggers were taken */
    uint64_t busy_ns;        /* that the proxy's threads spent on those */
    uint64_t largest_batch;  /* in triggers */
    ferry_amounts completed; /* on all channels */
} ferry_counters;

int ferry_counters_query_sized(ferry_comm *comm, ferry_counters *counters, size_t size);
#define ferry_counters_query(comm, counters) \
    ferry_counters_query_sized(comm, counters, sizeof(ferry_counters))

/* These always count. A memory channel has only the last three. */
typedef struct ferry_channel_counters {
    uint64_t in_fifo;        /* triggers that the proxy has yet to take */
    ferry_amounts posted;    /* what it has taken, */
    ferry_amounts carried;   /* of that, what it has handed to the transport, */
    ferry_amounts completed; /* and what has landed */
    ferry_amounts dropped;   /* was under way when the channel failed */

    /* A wait that has lasted for 34 ms shows here, until about 0.75 s after its end. */
    enum ferry_awaited awaited;
    uint64_t missing; /* signals, or what a word lacks; at most 2^21 - 1 */
    uint64_t waited_ms;
} ferry_channel_counters;

/* A team's channel has the sums over its members. */
int ferry_channel_counters_query_sized(ferry_channel *channel, ferry_channel_counters *counters, size_t size);
#define ferry_channel_counters_query(channel, counters) \
    ferry_channel_counters_query_sized(channel, counters, sizeof(ferry_channel_counters))

/* ---- The hang report ---- */

/*
 * Who is waiting for whom, and the state of the proxy and of each channel, as lines for people. It asks the
 * ranks that are awaited, whose programs take no part, and returns within 5 s. free() releases the text.
 */
int ferry_hang_report(ferry_comm *comm, char **text);

/* ---- Traces and ranges ---- */

/*
 * Moves this rank's events into a JSON file for Perfetto, which the communicator's ranks may share. It is
 * added to if it is that communicator's trace, replaced if it is another's, and refused if it is no trace.
 * NULL is the file that FERRY_TRACE implies, which ferry_comm_destroy() and an automatic hang report write.
 */
int ferry_trace_write(ferry_comm *comm, const char *path);

/* Use no field of it. */
typedef struct ferry_range {
    ferry_comm *comm;
    const char *name;
    uint64_t begin_ns;
    unsigned observations;
} ferry_range;

/*
 * A span of the calling thread's time, for the trace and for NVTX. A thread ends its ranges in reverse order,
 * before the communicator goes, and keeps the name until then. A trace has its first 43 bytes.
 */
ferry_range ferry_range_begin(ferry_comm *comm, const char *name);
void ferry_range_end(const ferry_range *range);

#ifdef __cplusplus
}
#endif

#endif
