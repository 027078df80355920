/*
 * The poster's half of staging. An op whose memory the transport cannot reach is cut into chunks, which go
 * through a ring of staging memory in up to three hops, many at a time:
 *
 *   own memory <-mover-> local area <-transport-> the staging target's area <-the staging target-> the peer's
 * memory
 *
 * An end that the transport does reach takes the place of its area. Staged ops land in any order. All of it
 * is under the proxy's lock.
 */
#ifndef FERRY_PROXY_STAGING_INITIATOR_H
#define FERRY_PROXY_STAGING_INITIATOR_H

#include "proxy/staging/cmd_sender.h"
#include "proxy/staging/loopback.h"

enum ferry_hop_kind { FERRY_HOP_LOCAL, FERRY_HOP_LINK, FERRY_HOP_COMMAND, FERRY_HOP_KINDS };

struct ferry_chunk {
    struct ferry_hop hop; /* first; the one under way */
    struct ferry_work *work;
    uint64_t first_block, within; /* where in the op it starts */
    uint64_t blocks, bytes;       /* whole blocks, or a part of one */
    uint64_t place, end;          /* in the areas; the ring's position after it */
    uint8_t hops[FERRY_HOP_KINDS], hop_count, hops_done;
    bool is_last;
};

struct ferry_staging_initiator {
    /* The core's to fill in. An area that is not needed yet is empty. */
    struct ferry_proxy_connection *connection;
    uint64_t size, chunk_bytes;
    struct ferry_memory local_area, target_area;
    struct ferry_loopback loopback;
    struct ferry_cmd_sender cmd_sender;
    struct ferry_staging_initiator *next;

    struct ferry_op_queue uncut; /* the first one's mark is the bytes that have been cut */
    struct ferry_op_queue ready[FERRY_HOP_COMMAND], sent_cmds;
    uint64_t answered;
    uint64_t head, tail;               /* of the ring of memory */
    uint64_t cut, retired;             /* chunks */
    struct ferry_error failure, stall; /* the first fails all later ops too; the proxy clears the second */
    struct ferry_chunk chunks[FERRY_STAGING_CMDS];
};

static inline bool ferry_needs_local_area(const struct ferry_proxy_connection *connection,
                                          const struct ferry_mapping *own)
{
    if (!own)
        return false;
    if (connection->iface >= 0)
        return !own->memory.keys || !own->memory.keys[connection->iface];
    return own->memory.reach == FERRY_REACH_GPU &&
           !(connection->transport->capabilities & FERRY_CAP_GPU_MEMORY);
}

/* A mapping that is within reach has a staging initiator only if its adds need one. */
static inline bool ferry_needs_staging_target(const struct ferry_mapping *peers, enum ferry_op_kind kind)
{
    return peers->initiator &&
           (peers->memory.reach == FERRY_REACH_OWNER || kind == FERRY_OP_ADD || kind == FERRY_OP_ADD_BEHIND);
}

/* It is in flight until ferry_initiator_progress() hands it back. */
void ferry_initiator_submit(struct ferry_staging_initiator *initiator, struct ferry_work *work);

/* For an op of the connection's that `is_hop`. */
void ferry_initiator_hop_completed(struct ferry_op *op);

/* Queues the complete ops. If they failed, `failure` says why. Returns whether anything moved. */
bool ferry_initiator_progress(struct ferry_staging_initiator *initiator, struct ferry_op_queue *completed);

/* One of the two ranks has aborted or gone. The reason is this thread's last error. */
void ferry_initiator_lose_target(struct ferry_staging_initiator *initiator, int status);

#endif
