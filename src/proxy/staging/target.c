/* The target's half of staging: it copies between its area and this rank's regions, on a peer's commands. */
#include "proxy/staging/staging.h"

static bool fits(const struct ferry_memory *memory, uint64_t offset, uint64_t stride,
                 const struct ferry_staging_cmd *cmd)
{
    uint64_t end;
    return !__builtin_mul_overflow(cmd->blocks - 1, stride, &end) &&
           !__builtin_add_overflow(end, offset, &end) && !__builtin_add_overflow(end, cmd->bytes, &end) &&
           end <= memory->bytes;
}

/* The peer has checked it too, so this only fails if the peer is broken. */
static bool is_sound(const struct ferry_staging_target *target, const struct ferry_staging_cmd *cmd,
                     const struct ferry_memory *memory)
{
    if (cmd->blocks == 0 || cmd->bytes == 0 || !fits(memory, cmd->offset, cmd->stride, cmd) ||
        (memory->read_only && cmd->kind != FERRY_OP_GET))
        return false;
    if (cmd->kind == FERRY_OP_PUT || cmd->kind == FERRY_OP_GET)
        return fits(&target->area, cmd->place, cmd->bytes, cmd);
    if (cmd->kind == FERRY_OP_ADD)
        return cmd->blocks == 1 && cmd->bytes == 8 && ((uintptr_t)memory->base + cmd->offset) % 8 == 0;
    return cmd->kind == FERRY_OP_INLINE && cmd->blocks == 1 && cmd->bytes <= 8;
}

static struct ferry_op op_for(const struct ferry_staging_target *target, const struct ferry_staging_cmd *cmd,
                              const struct ferry_memory *memory)
{
    const uint64_t blocks = cmd->blocks > 1 ? cmd->blocks : 0;
    if (cmd->kind == FERRY_OP_GET)
        return (struct ferry_op){.kind = FERRY_OP_PUT,
                                 .to = &target->area,
                                 .from = memory,
                                 .to_offset = cmd->place,
                                 .from_offset = cmd->offset,
                                 .bytes = cmd->bytes,
                                 .strides = {blocks, cmd->bytes, cmd->stride}};
    return (struct ferry_op){.kind = (enum ferry_op_kind)cmd->kind,
                             .to = memory,
                             .from = cmd->kind == FERRY_OP_PUT ? &target->area : NULL,
                             .to_offset = cmd->offset,
                             .from_offset = cmd->place,
                             .bytes = cmd->bytes,
                             .value = cmd->value,
                             .strides = {blocks, cmd->stride, cmd->bytes}};
}

/* Returns false if there is no room for it now. */
static bool take(struct ferry_staging_target *target, const struct ferry_table *regions)
{
    const struct ferry_staging_cmd cmd = target->cmd_ring->cmds[target->taken % FERRY_STAGING_CMDS];
    struct ferry_staged_op *staged = &target->ops[target->taken % FERRY_STAGING_CMDS];
    struct ferry_proxy_region *region = ferry_table_find(regions, cmd.region);
    staged->done = true;
    if (!region || region->refuses_cmds || !is_sound(target, &cmd, &region->own.memory))
        ferry_error_keep(
            &target->failure,
            ferry_fail(FERRY_ERR_TRIGGER, "a staging command does not fit region %u", cmd.region));
    if (!region || target->failure.status != FERRY_OK)
        return true;
    staged->op = op_for(target, &cmd, &region->own.memory);
    const int result = ferry_loopback_submit(&target->loopback, &staged->op, &target->failure);
    if (result == FERRY_IN_FLIGHT) {
        staged->done = false;
        staged->region = region;
        region->cmds++;
    }
    return result != FERRY_AGAIN;
}

static void answer(struct ferry_staging_target *target, const struct ferry_error *stall)
{
    struct ferry_cmd_ring *cmd_ring = target->cmd_ring;
    if (target->failure.status != FERRY_OK && !(target->error_bits & FERRY_ANSWER_FAILED)) {
        cmd_ring->failure = target->failure;
        target->error_bits |= FERRY_ANSWER_FAILED;
    }
    if (stall->status != FERRY_OK) {
        cmd_ring->stall = *stall;
        target->error_bits += FERRY_ANSWER_STALL;
    }
    while (target->done != target->taken && target->ops[target->done % FERRY_STAGING_CMDS].done)
        target->done++;
    const uint64_t word = target->done << FERRY_ANSWER_SHIFT | target->error_bits;
    /* [word] Pairs with the initiator's get: the copies have completed, and the reasons are written. */
    if (__atomic_load_n(&cmd_ring->answer, __ATOMIC_RELAXED) != word)
        __atomic_store_n(&cmd_ring->answer, word, __ATOMIC_RELEASE);
}

bool ferry_target_serve(struct ferry_staging_target *target, const struct ferry_table *regions)
{
    const uint64_t posted = ferry_target_posted(target);
    const uint64_t taken = target->taken;
    if (posted == target->done)
        return false;
    while (target->taken != posted && target->taken - target->done < FERRY_STAGING_CMDS &&
           take(target, regions))
        target->taken++;

    struct ferry_op_queue completed = {NULL, NULL};
    struct ferry_error stall;
    stall.status = FERRY_OK;
    const bool moved = ferry_loopback_progress(&target->loopback, &completed, &target->failure, &stall);
    for (struct ferry_op *op; (op = ferry_op_queue_pop(&completed));) {
        struct ferry_staged_op *staged = (struct ferry_staged_op *)op;
        staged->done = true;
        staged->region->cmds--;
    }
    answer(target, &stall);
    return moved || target->taken != taken;
}

void ferry_targets_mark_cmds(struct ferry_staging_target *targets, int peer)
{
    for (struct ferry_staging_target *target = targets; target; target = target->next)
        if (target->peer == peer)
            target->marked = __atomic_load_n(&target->cmd_ring->posted, __ATOMIC_RELAXED);
}

bool ferry_targets_are_quiet(const struct ferry_staging_target *targets, int peer)
{
    for (const struct ferry_staging_target *target = targets; target; target = target->next)
        if (target->peer == peer &&
            !ferry_reached(target->done, target->closed ? target->taken : target->marked))
            return false;
    return true;
}
