/*
 * The monitor ticks four times a second, on the process's thread pool. A tick ages the wait records, and logs
 * a hang report if a wait has grown long. Only the report takes the proxy's lock.
 */
#ifndef FERRY_CORE_OBSERVE_MONITOR_H
#define FERRY_CORE_OBSERVE_MONITOR_H

#include "core/state/comm.h"

/* ferry_monitor_stop() follows even a failure. */
int ferry_monitor_start(ferry_comm *comm);
void ferry_monitor_stop(ferry_comm *comm);

#endif
