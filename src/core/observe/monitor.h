/*
 * The monitor's thread ticks four times a second, which makes the waits' notes go stale, and logs a hang
 * report when a wait has grown long. It takes no lock of the proxy's until then.
 */
#ifndef FERRY_CORE_OBSERVE_MONITOR_H
#define FERRY_CORE_OBSERVE_MONITOR_H

#include "core/state/comm.h"

/* ferry_monitor_stop() follows even a failure. */
int ferry_monitor_start(ferry_comm *comm);
void ferry_monitor_stop(ferry_comm *comm);

#endif
