/*
 * The short way for the commonest work. Within a batch, the puts that follow one on its channel and between
 * its regions need only their ranges checked, and go to the transport as one op: a run.
 */
#ifndef FERRY_PROXY_RUN_H
#define FERRY_PROXY_RUN_H

#include "proxy/proxy.h"

/* The trigger has just been queued the long way. If it is a plain put, others may follow it. */
void ferry_run_lead(struct ferry_proxy_channel *channel, const struct ferry_slot *trigger);

/* Takes triggers up to the first that needs the long way. Returns their number. */
unsigned ferry_run_take(struct ferry_lane *lane, struct ferry_ring *ring);

#endif
