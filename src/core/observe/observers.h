/* What a communicator keeps for <ferry/observe.h>. */
#ifndef FERRY_CORE_OBSERVE_OBSERVERS_H
#define FERRY_CORE_OBSERVE_OBSERVERS_H

#include "base/thread_pool.h"
#include "core/state/comm.h"

#include <limits.h>

/* This rank's clock against rank 0's, at one time. */
struct ferry_clock_sync {
    uint64_t at_ns; /* 0 if there is none */
    int64_t offset_ns;
};

struct ferry_full_fifo {
    uint64_t tail;
    _Atomic uint64_t since_ns; /* 0 unless it is full and stands still */
};

struct ferry_monitor {
    struct ferry_pool_task task;
    unsigned quiet_ticks, gap;
    bool has_reported; /* this hang */
    uint64_t next_report_ns;
};

struct ferry_observers {
    pthread_mutex_t switching; /* held across requests and writing; taken before the proxy's */
    struct ferry_clock_sync first_sync;
    char trace_path[PATH_MAX + sizeof(((ferry_options *)NULL)->trace) + 32]; /* absolute, or empty */

    /* The monitor's. */
    struct ferry_full_fifo fifos[FERRY_MAX_PROXY_THREADS][2];
    _Atomic uint64_t blocked_ns; /* when the proxy was last found so */
    struct ferry_monitor monitor;
    atomic_bool stops;
};

struct ferry_observers *ferry_observers_create(ferry_comm *comm);

/* With the proxy, and before the start's commit. The other two follow even a failure. */
int ferry_observers_start(ferry_comm *comm);

/* After the commit. */
void ferry_observers_sync_clock(ferry_comm *comm);

/* Before the proxy and the OOB layer halt, and after the last kernel. */
void ferry_observers_stop(ferry_comm *comm);
void ferry_observers_free(ferry_comm *comm);

/* ---- monitor.c ---- */

/* ferry_monitor_stop() follows even a failure. */
int ferry_monitor_start(ferry_comm *comm);
void ferry_monitor_stop(ferry_comm *comm);

/* ---- report.c ---- */

/* A brief one has only a few channels, and none that is at rest. free() releases the text. */
int ferry_report_compose(ferry_comm *comm, bool is_brief, char **text);

#endif
