/* A link's ops on one wire: the worker takes them from a submit queue, and sends them in batches. */
#ifndef FERRY_TRANSPORT_NET_UCX_TXQ_H
#define FERRY_TRANSPORT_NET_UCX_TXQ_H

#include "transport/net/submit_queue.h"
#include "transport/net/ucx/ep.h"
#include "transport/net/ucx/keys.h"

/*
 * Takes over the hold on the wire, even if it fails. Its ops go by mail, unless `letter_bytes` is 0. Neither
 * this nor the next waits for the thread.
 */
int ferry_ucx_lane_create(struct ferry_ucx_wire *wire, uint32_t letter_bytes,
                          struct ferry_submit_queue **lane);

/* Ops that are still in flight take the wire with them. */
void ferry_ucx_lane_destroy(struct ferry_submit_queue *lane);

/* Reads a word of the peer's. The lane keeps the key until destroyed, and is of no use after a failure. */
int ferry_ucx_lane_prove(struct ferry_submit_queue *lane, struct ferry_ucx_peer_key *key, uint64_t address,
                         const struct ferry_wait_limit *limit);

#endif
