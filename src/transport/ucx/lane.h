/*
 * A link's ops on one wire: a ring from the proxy to the worker's thread, and two counts back. The thread
 * works on copies, so it never touches an op.
 */
#ifndef FERRY_TRANSPORT_UCX_LANE_H
#define FERRY_TRANSPORT_UCX_LANE_H

#include "transport/ucx/keys.h"
#include "transport/ucx/wire.h"

struct ferry_ucx_lane;

/*
 * Takes over the hold on the wire, even if it fails. Its ops go by mail, unless `letter_bytes` is 0. Neither
 * this nor the next waits for the thread.
 */
int ferry_ucx_lane_create(struct ferry_ucx_wire *wire, uint32_t letter_bytes, struct ferry_ucx_lane **lane);

/* Ops that are still in flight take the wire with them. */
void ferry_ucx_lane_destroy(struct ferry_ucx_lane *lane);

/* The rest is for whoever drives the link. `own` may be NULL. Returns false if there is no room. */
bool ferry_ucx_lane_add(struct ferry_ucx_lane *lane, struct ferry_op *op,
                        const struct ferry_ucx_own_key *own);

/* Hands over what was added, and queues what has ended. Returns whether ops are left. */
bool ferry_ucx_lane_progress(struct ferry_ucx_lane *lane, struct ferry_op_queue *completed,
                             struct ferry_outcome *failure);

void ferry_ucx_lane_sever(struct ferry_ucx_lane *lane);

/* Reads a word of the peer's. Until the lane is destroyed it keeps the key, and after a failure is of no use.
 */
int ferry_ucx_lane_prove(struct ferry_ucx_lane *lane, struct ferry_ucx_peer_key *key, uint64_t address,
                         uint64_t deadline);

#endif
