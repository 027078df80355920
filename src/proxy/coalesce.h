/*
 * The fast path for the commonest work. Within a batch, a copy with the same kind, channel and regions as the
 * last needs only its ranges checked. Such copies form a *run*: one op with a list of pieces, like an iovec.
 * Their signals follow the run as one.
 */
#ifndef FERRY_PROXY_COALESCE_H
#define FERRY_PROXY_COALESCE_H

#include "proxy/proxy.h"

/* If the trigger that was just decoded is a plain copy, lets later ones be coalesced with it. */
void ferry_coalesce_start(struct ferry_proxy_channel *channel, const struct ferry_slot *trigger);

/* Takes triggers up to the first that cannot be coalesced. Returns their number. */
unsigned ferry_coalesce_take(struct ferry_proxy_thread *thread, struct ferry_ring *ring);

#endif
