/* Reading the counters, and the records that long waits leave. */
#ifndef FERRY_CORE_OBSERVE_COUNTERS_H
#define FERRY_CORE_OBSERVE_COUNTERS_H

#include "core/channel/channel.h"

struct ferry_recorded_wait {
    enum ferry_awaited kind; /* nothing, if the record is stale or its wait has failed */
    uint64_t amount, waited_ms;
};

/* The record with that index, behind a failure word. */
struct ferry_recorded_wait ferry_wait_record_read(const ferry_comm *comm, const uint64_t *failure,
                                                  unsigned index);

/* Under the proxy's lock. Adds all but `in_fifo`, and keeps the longer wait. */
void ferry_channel_count(const ferry_channel *channel, ferry_channel_counters *counters);

#endif
