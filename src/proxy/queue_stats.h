/* Counting what is under way, by walking the queues, so that the fast path need count only what is done. */
#ifndef FERRY_PROXY_QUEUE_STATS_H
#define FERRY_PROXY_QUEUE_STATS_H

#include "proxy/proxy.h"

/* Under the proxy's lock. Adds to the four amounts. */
void ferry_queue_count(const struct ferry_proxy_channel *channel, ferry_channel_counters *counters);

/* Likewise. Calls `count` with the channel's id for each trigger that is ready, and returns how many are. */
uint64_t ferry_ring_count(const struct ferry_ring *ring, void (*count)(void *context, uint32_t channel),
                          void *context);

/* With no lock. Whether producers would have to wait, and the position that they would wait to move. */
bool ferry_ring_is_full(const struct ferry_ring *ring, uint64_t *tail);

#endif
