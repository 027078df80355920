/*
 * Staging moves data between memory that a transport cannot reach. The *initiator*, at the rank that posts,
 * cuts an op into chunks. Each chunk takes up to three *hops*, and many chunks are under way at once:
 *
 *   own memory <-loopback-> local area <-transport-> target's area <-target's loopback-> peer's memory
 *
 * A hop is skipped where the transport reaches that end directly. For the last hop, the initiator sends a
 * command to the *target* at the peer. Staged ops complete in any order. All of it runs under the proxy's
 * lock.
 */
#ifndef FERRY_PROXY_STAGING_STAGING_H
#define FERRY_PROXY_STAGING_STAGING_H

#include "proxy/tables.h"

/*
 * ---- Commands ----
 * The ring lies in the target's memory. The initiator puts commands there and gets the answer, so the target
 * needs no connection of its own. A change to these structs needs a new protocol version.
 */

enum { FERRY_STAGING_CMDS = 512 };

/* A copy between the target's area and one of its regions, or a value for the region. */
struct ferry_staging_cmd {
    alignas(64) uint32_t kind; /* FERRY_OP_PUT is towards the region */
    uint32_t region;
    uint64_t offset, stride; /* in the region */
    uint64_t place;          /* in the area, where the blocks are packed */
    uint64_t bytes, blocks, value;
};

/* The answer counts the commands that are done, above a byte of error bits. */
enum { FERRY_ANSWER_FAILED = 1, FERRY_ANSWER_STALL = 2, FERRY_ANSWER_SHIFT = 8 };

struct ferry_cmd_ring {
    alignas(64) uint64_t posted; /* commands, since the start */
    alignas(64) uint64_t answer;
    alignas(64) struct ferry_error failure; /* from then on, commands count as done and do nothing */
    struct ferry_error stall;               /* the last; each adds FERRY_ANSWER_STALL to the error bits */
    struct ferry_staging_cmd cmds[FERRY_STAGING_CMDS];
};

/* ---- The loopback: a link from this rank to itself, for each kind of memory ---- */

/* A started transport that is ordered and takes strides. */
struct ferry_loopback_transport {
    const struct ferry_transport *transport; /* or NULL */
    void *state;
};

struct ferry_loopback_config {
    struct ferry_loopback_transport for_host, for_gpu;
    const struct ferry_locality *locality;
};

struct ferry_loopback {
    struct ferry_loop {
        const struct ferry_transport *transport;
        struct ferry_link *link; /* or NULL */
    } loops[2];                  /* for host memory, and for the GPU's */
};

/* Neither makes a driver call that can wait. */
int ferry_loopback_create(const struct ferry_loopback_config *config, struct ferry_loopback *loopback);
void ferry_loopback_destroy(struct ferry_loopback *loopback);

/* As a transport's. A failed op leaves its reason in `failure`, and a stall is left in `stall`. */
int ferry_loopback_submit(struct ferry_loopback *loopback, struct ferry_op *op, struct ferry_error *failure);
bool ferry_loopback_progress(struct ferry_loopback *loopback, struct ferry_op_queue *completed,
                             struct ferry_error *failure, struct ferry_error *stall);

/* ---- The target ---- */

struct ferry_staging_target {
    /* Set by the core. */
    int peer;
    struct ferry_cmd_ring *cmd_ring;
    struct ferry_memory area;
    struct ferry_loopback loopback;
    bool closed; /* one of the two ranks has aborted or gone, so no more commands are taken */
    struct ferry_staging_target *next;

    uint64_t taken, done;
    uint64_t marked; /* commands that a close waits for */
    uint8_t error_bits;
    struct ferry_error failure;
    struct ferry_staged_op {
        struct ferry_op op; /* first, so that a completed op leads back here */
        struct ferry_proxy_region *region;
        bool done;
    } ops[FERRY_STAGING_CMDS];
};

/* [signal] Pairs with the initiator's signal: the commands, and the data for them, have arrived. */
static inline uint64_t ferry_target_posted(const struct ferry_staging_target *target)
{
    return target->closed ? target->taken : __atomic_load_n(&target->cmd_ring->posted, __ATOMIC_ACQUIRE);
}

/* Takes commands, and answers those that are done. Returns whether anything moved. */
bool ferry_target_serve(struct ferry_staging_target *target, const struct ferry_table *regions);

/* A peer that has failed does not wait for its commands, so a close marks and awaits those posted so far. */
void ferry_targets_mark_cmds(struct ferry_staging_target *targets, int peer);
bool ferry_targets_are_quiet(const struct ferry_staging_target *targets, int peer);

/* ---- The initiator ---- */

/* An op that staging has submitted for itself. */
struct ferry_hop {
    struct ferry_op op; /* first, so that a completed op leads back here */
    struct ferry_staging_initiator *initiator;
};

enum ferry_cmd_step { FERRY_STEP_CMDS, FERRY_STEP_COUNT, FERRY_STEP_ANSWER, FERRY_STEP_ERROR_BITS };

struct ferry_cmd_sender {
    struct ferry_hop hop;
    struct ferry_proxy_connection *connection;
    struct ferry_memory cmd_ring, copy; /* the target's, and this rank's copy of it */
    enum ferry_cmd_step step;
    bool in_flight;
    uint64_t written, sent, announced, done; /* commands */
    uint8_t error_bits;                      /* that have been handled */
    bool lost;                               /* no more answers will come */
};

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
    /* Set by the core. An area that is not needed yet is empty. */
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

/* A mapping that the transport reaches has an initiator only if its adds need one. */
static inline bool ferry_needs_staging_target(const struct ferry_mapping *peers, enum ferry_op_kind kind)
{
    return peers->initiator &&
           (peers->memory.reach == FERRY_REACH_OWNER || kind == FERRY_OP_ADD || kind == FERRY_OP_ADD_BEHIND);
}

/* It is in flight until ferry_initiator_progress() hands it back. */
void ferry_initiator_submit(struct ferry_staging_initiator *initiator, struct ferry_work *work);

/* Takes a completed op that has `is_hop` set. */
void ferry_initiator_hop_completed(struct ferry_op *op);

/* Queues the complete ops. If they failed, `failure` says why. Returns whether anything moved. */
bool ferry_initiator_progress(struct ferry_staging_initiator *initiator, struct ferry_op_queue *completed);

/* One of the two ranks has aborted or gone. The reason is this thread's last error. */
void ferry_initiator_lose_target(struct ferry_staging_initiator *initiator, int status);

#endif
