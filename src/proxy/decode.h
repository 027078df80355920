/* Finding a trigger's channel, and dispatching on its opcode. */
#ifndef FERRY_PROXY_DECODE_H
#define FERRY_PROXY_DECODE_H

#include "proxy/proxy.h"

/* These check that the trigger has the right number of slots, and that the peer has not closed its end. */
int ferry_decode_check_span(const struct ferry_ring *ring);
int ferry_decode_check_open(const struct ferry_proxy_channel *channel);

/* What a channel fails with at FERRY_OPCODE_GIVE_UP; FERRY_OK if it has ended already, as its peer knows. */
int ferry_decode_give_up(const struct ferry_proxy_channel *channel);

/* Queues the ring's current trigger. Returns false if its connection has no room for all of it yet. */
bool ferry_decode(struct ferry_proxy_thread *thread, struct ferry_ring *ring);

/* The same for a put or a signal from a handler: FERRY_AGAIN, or the channel's failure if there is one. */
int ferry_decode_from_handler(struct ferry_proxy *proxy, struct ferry_proxy_channel *channel,
                              const struct ferry_slot *trigger);

#endif
