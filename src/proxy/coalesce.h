/*
 * The fast path for the commonest work. Within a batch, the copies that follow one of their kind, on its
 * channel and between its regions, need only their ranges checked. They go to the transport as one op, a run,
 * and their signals as one behind it.
 */
#ifndef FERRY_PROXY_COALESCE_H
#define FERRY_PROXY_COALESCE_H

#include "proxy/proxy.h"

/* The trigger has just been queued the long way. If it is a plain copy, others may follow it. */
void ferry_coalesce_start(struct ferry_proxy_channel *channel, const struct ferry_slot *trigger);

/* Takes triggers up to the first that needs the long way. Returns their number. */
unsigned ferry_coalesce_take(struct ferry_proxy_thread *thread, struct ferry_ring *ring);

#endif
