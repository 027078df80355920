/*
 * The poster's half of staging. An op whose memory the transport cannot reach is cut into chunks, which go
 * through a ring of staging memory in up to three legs, many at a time:
 *
 *   own memory <-mover-> local area <-transport-> the desk's area <-the desk-> the peer's memory
 *
 * An end that the transport does reach takes the place of its area. Staged ops land in any order. All of it
 * is under the proxy's lock.
 */
#ifndef FERRY_PROXY_STAGING_INITIATOR_H
#define FERRY_PROXY_STAGING_INITIATOR_H

#include "proxy/staging/cmd_sender.h"
#include "proxy/staging/loopback.h"

enum ferry_leg_kind { FERRY_LEG_LOCAL, FERRY_LEG_CARRY, FERRY_LEG_ORDER, FERRY_LEG_KINDS };

struct ferry_chunk {
    struct ferry_leg leg; /* first; the one under way */
    struct ferry_work *work;
    uint64_t first_block, within; /* where in the op it starts */
    uint64_t blocks, bytes;       /* whole blocks, or a part of one */
    uint64_t place, end;          /* in the areas; the ring's position after it */
    uint8_t legs[FERRY_LEG_KINDS], leg_count, legs_done;
    bool is_last;
};

struct ferry_stage {
    /* The core's to fill in. An area that is not needed yet is empty. */
    struct ferry_proxy_connection *connection;
    uint64_t size, chunk_bytes;
    struct ferry_memory local_area, desks_area;
    struct ferry_mover mover;
    struct ferry_courier courier;
    struct ferry_stage *next;

    struct ferry_op_queue uncut; /* the first one's mark is the bytes that have been cut */
    struct ferry_op_queue ready[FERRY_LEG_ORDER], ordered;
    uint64_t answered;
    uint64_t head, tail;                 /* of the ring of memory */
    uint64_t cut, retired;               /* chunks */
    struct ferry_outcome failure, stall; /* the first fails all later ops too; the proxy clears the second */
    struct ferry_chunk chunks[FERRY_ORDERS];
};

static inline bool ferry_needs_local_area(const struct ferry_proxy_connection *connection,
                                          const struct ferry_window *own)
{
    if (!own)
        return false;
    if (connection->rail >= 0)
        return !own->memory.keys || !own->memory.keys[connection->rail];
    return own->memory.reach == FERRY_REACH_GPU &&
           !(connection->transport->capabilities & FERRY_CAP_GPU_MEMORY);
}

/* A window that is within reach has a stage only if its adds need one. */
static inline bool ferry_needs_desk(const struct ferry_window *peers, enum ferry_op_kind kind)
{
    return peers->stage &&
           (peers->memory.reach == FERRY_REACH_OWNER || kind == FERRY_OP_ADD || kind == FERRY_OP_ADD_BEHIND);
}

/* It is in flight until ferry_stage_progress() hands it back. */
void ferry_stage_submit(struct ferry_stage *stage, struct ferry_work *work);

/* For an op of the connection's that `is_leg`. */
void ferry_stage_leg_landed(struct ferry_op *op);

/* Queues the complete ops. If they failed, `failure` says why. Returns whether anything moved. */
bool ferry_stage_progress(struct ferry_stage *stage, struct ferry_op_queue *completed);

/* One of the two ranks has aborted or gone. The reason is this thread's last error. */
void ferry_stage_lose_desk(struct ferry_stage *stage, int status);

#endif
