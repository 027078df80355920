/*
 * A broadcast or a reduce whose data crosses the root's link only once, without multicast. The other members
 * share the slices, and the root has none. Both run on team buffers, or through the scratch memory.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_ROOTED_H
#define FERRY_COLLECTIVE_ALGORITHMS_ROOTED_H

#include "buffers.h"

/* Within these limits, the root's extra traffic takes less time than a second barrier. */
enum { MOST_READ_BY_ROOT = 4, MOST_BYTES_READ_BY_ROOT = 4 << 20, MOST_BYTES_STORED_BY_ROOT = 2 << 20 };

/* Whether the root of a reduce reads all inputs itself. `multicast` is their address, or NULL. */
BLOCK_FN bool root_reduces_alone(const struct block *block, const char *multicast)
{
    return (block->args->reduces_by_multicast && multicast) ||
           (block->members <= MOST_READ_BY_ROOT &&
            block->args->bytes * block->members <= MOST_BYTES_READ_BY_ROOT);
}

BLOCK_FN bool reduces_by_slices(const struct block *block, bool is_direct)
{
    const ferry_spread inputs = is_direct ? block->args->team_input.spread : block->dev->scratch.buffers;
    return block->kind == FERRY_REDUCE && block->members > 2 && !root_reduces_alone(block, inputs.multicast);
}

BLOCK_FN bool broadcasts_by_relays(const struct block *block, bool is_direct)
{
    const struct ferry_coll_args *args = block->args;
    if (block->kind != FERRY_BROADCAST || args->relays == 0)
        return false;
    return is_direct ? !spreads_directly(block) && args->bytes * block->members > MOST_BYTES_STORED_BY_ROOT
                     : !args->spreads_input;
}

/* It has no bytes after the last. */
BLOCK_FN struct round round_numbered(const struct block *block, uint32_t number)
{
    const uint64_t at = least_of(block->begin + number * block->args->round_bytes, block->end);
    const struct round round = {at, least_of(block->end - at, block->args->round_bytes),
                                part_offset(block->dev->scratch_bufs, 2 * block->index + number % 2)};
    return round;
}

/* Copies a round's slices from the root's input to their relays, or from those to this rank's output. */
BLOCK_FN void relay_slices(const struct block *block, struct round round, bool is_direct)
{
    const struct ferry_coll_args *args = block->args;
    for (uint32_t step = 0; step < args->relays; step++) {
        const uint32_t index = (block->member + step) % args->relays;
        const uint32_t other = (block->index * args->relays + index) % (block->members - 1);
        const uint32_t relay = other + (other >= args->root);
        const struct slice slice = slice_of(round.bytes, args->relays, index, FERRY_LINE_BYTES);
        char *at_relay = is_direct ? block->shared->outputs[relay] + args->team_output.offset + round.at
                                   : block->shared->scratch[relay] + round.buf;
        if (block->member == args->root)
            copy_in(block, at_relay + slice.begin, args->input + round.at + slice.begin, slice.bytes);
        else if (!is_direct || relay != block->member)
            copy_out(block, args->output + round.at + slice.begin, at_relay + slice.begin, slice.bytes);
    }
}

/* A scatter and an allgather. The root scatters the next round while the others gather this one. */
BLOCK_FN bool broadcast_by_relays(struct block *block, bool is_direct)
{
    const struct ferry_coll_args *args = block->args;
    const bool is_root = block->member == args->root;
    for (uint32_t number = 0;; number++) {
        const struct round round = round_numbered(block, number);
        if (round.bytes == 0)
            return !is_direct || barrier_after(block, true);
        if (is_root)
            relay_slices(block, round, is_direct);
        if (!barrier(block))
            return false;
        if (!is_root)
            relay_slices(block, round, is_direct);
        else if (args->output != args->input)
            copy_out(block, args->output + round.at, args->input + round.at, round.bytes);
    }
}

/* What this member reduces of a round. The root's slice is empty. */
BLOCK_FN struct slice slice_for_root(const struct block *block, struct round round)
{
    const uint32_t root = block->args->root;
    const uint32_t index = block->member == root ? block->members : block->member - (block->member > root);
    return slice_of(round.bytes, block->members - 1, index, FERRY_LINE_BYTES);
}

/* Copies in the slices that the other members reduce. */
BLOCK_FN void offer_slices(const struct block *block, struct round round)
{
    const struct slice own = slice_for_root(block, round);
    const uint64_t after = own.begin + own.bytes;
    const char *input = block->args->input + round.at;
    char *buf = block->dev->scratch.own + round.buf;
    if (own.begin > 0)
        copy_in(block, buf, input, own.begin);
    if (after < round.bytes)
        copy_in(block, buf + after, input + after, round.bytes - after);
}

/* The result goes to the root's scratch buffer, since its output need not be in a team. */
BLOCK_FN void reduce_slice(const struct block *block, struct round round, bool is_direct)
{
    const struct ferry_coll_args *args = block->args;
    const struct slice own = slice_for_root(block, round);
    const uint64_t at = round.at + own.begin, offset = round.buf + own.begin;
    const struct places from =
        is_direct ? all_members(block, block->shared->inputs, args->team_input.offset + at, 0)
                  : place_own_part(block, args->input + at, offset, own.bytes);
    synchronise();
    reduce_span(block, one_place(block->shared->scratch[args->root] + offset), from, own.bytes);
}

/*
 * A reduce-scatter and a gather, as a pipeline with one barrier for each round. In a step, all copy a round
 * in, the others reduce the round before it, and the root copies out the one before that.
 */
BLOCK_FN bool reduce_by_slices(struct block *block, bool is_direct)
{
    const bool is_root = block->member == block->args->root;
    for (uint32_t step = is_direct;; step++) {
        const bool is_last = step > 0 && round_numbered(block, step - 1).bytes == 0;
        if (is_root && step >= 2) {
            const struct round reduced = round_numbered(block, step - 2);
            keep_result(block, reduced, 0, reduced.bytes);
            synchronise(); /* before that buffer is filled again */
        }
        if (is_last)
            return true;
        if (!is_root && step >= 1)
            reduce_slice(block, round_numbered(block, step - 1), is_direct);
        if (!is_direct)
            offer_slices(block, round_numbered(block, step));
        if (!barrier_after(block, is_direct))
            return false;
    }
}

#endif
