/*
 * The owner's half of staging. A peer that cannot reach some of this rank's memory fills or empties a staging
 * area here, and commands this rank's proxy to copy between that and the region. All of it is under the
 * proxy's lock.
 */
#ifndef FERRY_PROXY_STAGING_TARGET_H
#define FERRY_PROXY_STAGING_TARGET_H

#include "proxy/staging/commands.h"
#include "proxy/staging/loopback.h"
#include "proxy/tables.h"

struct ferry_staging_target {
    /* The core's to fill in. */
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

/* A peer that has given up no longer waits for its commands, so a close does: for those posted by now. */
void ferry_targets_mark_cmds(struct ferry_staging_target *targets, int peer);
bool ferry_targets_are_quiet(const struct ferry_staging_target *targets, int peer);

#endif
