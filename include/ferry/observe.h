/*
 * Seeing what Ferry does: the log, counters, the hang report, traces and NVTX ranges. docs/observing.md has
 * examples. None of these calls is collective, and all of them work after an abort. One that counts a
 * kernel's direct work waits up to 0.1 s for a copy from the GPU, so a stuck driver does not hold it.
 */
#ifndef FERRY_OBSERVE_H
#define FERRY_OBSERVE_H

#include "ferry.h"

#ifdef __cplusplus
extern "C" {
#endif

/*
 * A function that takes the log, one line at a time. It may run on any thread, including a proxy thread, so
 * it must neither block nor call Ferry.
 */
typedef void (*ferry_log_fn)(void *context, enum ferry_log_level level, const char *line);

/*
 * Sends the whole process's log, up to `level`, to `function`, whatever FERRY_LOG says. With a NULL function,
 * the log goes to standard error again. Once the call has returned, the function that it replaced is no
 * longer running.
 * Errors: FERRY_ERR_ARGUMENT if `level` is unknown.
 */
int ferry_log_set_callback(enum ferry_log_level level, ferry_log_fn function, void *context);

/* What ferry_observe() can switch on. */
enum ferry_observation {
    FERRY_OBSERVE_COUNTERS = 1,
    FERRY_OBSERVE_TRACE = 2,
    FERRY_OBSERVE_NVTX = 4,
};

/*
 * Switches on the ferry_observation flags in `observations`, and switches off the rest. What has been counted
 * or traced so far is kept. FERRY_COUNTERS, FERRY_TRACE and FERRY_NVTX say which are on at the start.
 * Errors: the usage errors; FERRY_ERR_ARGUMENT for an unknown flag; FERRY_ERR_UNSUPPORTED for NVTX in a build
 * without it; FERRY_ERR_MEMORY if there is no room for the trace.
 */
int ferry_observe(ferry_comm *comm, unsigned observations);

/* ---- Counters ---- */

/*
 * An amount of work. The bytes are those of puts, gets and adds. The tickets are flushes and custom triggers,
 * and flushes that are posted together may count as one.
 */
typedef struct ferry_amounts {
    uint64_t signals, bytes, tickets;
} ferry_amounts;

/* What the proxy has done, summed over its threads. */
typedef struct ferry_counters {
    uint64_t triggers;      /* taken from the FIFOs */
    uint64_t transport_ops; /* handed to transports, after coalescing copies and summing signals */

    /* The fields below count only while FERRY_OBSERVE_COUNTERS is on. */
    uint64_t batches;        /* in which the triggers were taken */
    uint64_t busy_ns;        /* that the proxy's threads spent on those */
    uint64_t largest_batch;  /* in triggers */
    ferry_amounts completed; /* on all channels, and on either path */
} ferry_counters;

/*
 * Gives the proxy's counters.
 * Errors: FERRY_ERR_ARGUMENT if a pointer is NULL, or the caller is a forked child, or a handler while there
 * are several proxy threads.
 */
int ferry_counters_query_sized(ferry_comm *comm, ferry_counters *counters, size_t size);
#define ferry_counters_query(comm, counters) \
    ferry_counters_query_sized(comm, counters, sizeof(ferry_counters))

/* The state of a channel's work. These counters are always on. A memory channel has only those of a wait. */
typedef struct ferry_channel_counters {
    uint64_t in_fifo;        /* triggers that the proxy has yet to take */
    ferry_amounts posted;    /* what the proxy has taken, or has gone direct */
    ferry_amounts carried;   /* the part of that which it has submitted to the transport */
    ferry_amounts completed; /* the part that has arrived */
    ferry_amounts dropped;   /* what was under way when the channel failed */

    /* A wait shows in the fields below from 34 ms after its start until about 0.75 s after its end. */
    enum ferry_awaited awaited;
    uint64_t missing; /* the signals, or the amount of a word, that it lacks; at most 2^21 - 1 */
    uint64_t waited_ms;

    /*
     * The part of `posted`, `carried` and `completed` that went direct. That of kernels is copied from the
     * GPU on request, and is as last seen if the copy takes more than 0.1 s.
     */
    ferry_amounts direct;
} ferry_channel_counters;

/*
 * Gives a channel's counters. Those of a team's channel are the sums over its members.
 * Errors: FERRY_ERR_ARGUMENT if a pointer is NULL, or the caller is a forked child or a handler on another
 * proxy thread than the channel's.
 */
int ferry_channel_counters_query_sized(ferry_channel *channel, ferry_channel_counters *counters, size_t size);
#define ferry_channel_counters_query(channel, counters) \
    ferry_channel_counters_query_sized(channel, counters, sizeof(ferry_channel_counters))

/* ---- The hang report ---- */

/*
 * Gives a report, for people to read, of who is waiting for whom, and of the state of the proxy and of each
 * channel. Ferry asks the ranks that this one waits for, and their programs need take no part. The call
 * returns within 5 s. Release the text with `free`.
 * Errors: the usage errors; FERRY_ERR_MEMORY.
 */
int ferry_hang_report(ferry_comm *comm, char **text);

/*
 * Gives the time so far of this rank's longest wait, or 0 if it has none. These are the waits of the hang
 * report, with the delays of `ferry_channel_counters`. The call asks neither a peer nor the CUDA driver, so a
 * watchdog may repeat it.
 * Errors: the usage errors; FERRY_ERR_MEMORY.
 */
int ferry_longest_wait_query(ferry_comm *comm, uint64_t *waited_ms);

/* ---- Traces and ranges ---- */

/*
 * Moves this rank's trace events into a JSON file for Perfetto, which all ranks of the communicator may
 * share. If the file holds this communicator's trace, the events are added to it. If it holds another
 * communicator's, it is replaced.
 *
 * A NULL `path` means the file that FERRY_TRACE implies. ferry_comm_destroy() and an automatic hang report
 * write that file too.
 * Errors: the usage errors; FERRY_ERR_ARGUMENT if the file exists and is no trace of Ferry's, or `path` is
 * NULL and FERRY_TRACE is not set; FERRY_ERR_TIMEOUT if another process keeps the file locked for a minute;
 * FERRY_ERR_SYSTEM or FERRY_ERR_MEMORY if the file cannot be written.
 */
int ferry_trace_write(ferry_comm *comm, const char *path);

/* A span of one thread's time that has begun. Use none of its fields. */
typedef struct ferry_range {
    ferry_comm *comm;
    const char *name;
    uint64_t begin_ns;
    unsigned observations;
} ferry_range;

/*
 * Begins a named span of the calling thread's time, for the trace and for NVTX. Keep `name` valid until the
 * range ends. A trace shows its first 43 bytes.
 */
ferry_range ferry_range_begin(ferry_comm *comm, const char *name);

/* Ends a range. A thread must end its ranges in reverse order, and before the communicator is destroyed. */
void ferry_range_end(const ferry_range *range);

#ifdef __cplusplus
}
#endif

#endif
