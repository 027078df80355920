/*
 * The collectives that use barriers: straight between team buffers, or else in rounds through the scratch
 * memory. A block has two scratch buffers, so that it can fill one while other ranks read the other.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_ROUNDS_H
#define FERRY_COLLECTIVE_ALGORITHMS_ROUNDS_H

#include "hierarchical.h"
#include "rooted.h"

#ifdef __CUDACC__
#include "dense_packets.h"
#endif

/* ---- Between team buffers ---- */

BLOCK_FN void reduce_directly(const struct block *block)
{
    const struct ferry_coll_args *args = block->args;
    struct slice slice = {0, block->end - block->begin};
    struct places to = one_place(args->output + block->begin);
    uint64_t from = args->team_input.offset + block->begin;
    if (block->kind == FERRY_ALLREDUCE) {
        slice = slice_at(slice.bytes, args->slice_bytes, block->member);
        to = destinations_at(block, block->shared->outputs, args->team_output.spread,
                             args->team_output.offset + block->begin + slice.begin);
    }
    from += block->kind == FERRY_REDUCE_SCATTER ? block->member * args->bytes : slice.begin;
    if (block->kind != FERRY_REDUCE || block->member == args->root)
        reduce_span(block, to, sources_at(block, block->shared->inputs, args->team_input.spread, from),
                    slice.bytes);
}

BLOCK_FN void copy_directly(const struct block *block)
{
    const struct ferry_coll_args *args = block->args;
    const bool has_root = block->kind != FERRY_ALLGATHER && block->kind != FERRY_ALLTOALL;
    const uint64_t own_part = (has_root ? 0 : block->member * args->bytes) + block->begin;
    if (has_root && block->member != args->root)
        return;
    if (spreads_directly(block)) {
        ferry_copy_to_all(destinations_at(block, block->shared->outputs, args->team_output.spread,
                                          args->team_output.offset + own_part),
                          args->input + block->begin, block->end - block->begin);
        return;
    }
    for (uint32_t step = 0; step < block->members; step++) {
        const uint32_t member = member_after(block, step);
        char *to = block->shared->outputs[member] + args->team_output.offset + own_part;
        const char *from =
            args->input + (block->kind == FERRY_SCATTER ? member * args->bytes : 0) + block->begin;
        if (block->kind == FERRY_ALLTOALL || block->kind == FERRY_GATHER) {
            to = args->output + member * args->bytes + block->begin;
            from = block->shared->inputs[member] + args->team_input.offset + own_part;
        }
        if (to != from)
            copy_span(to, from, block->end - block->begin);
    }
}

/* ---- Through the scratch memory ---- */

/* Points the tables at the scratch buffers. Returns whether this rank's entries are its own buffers. */
BLOCK_FN bool point_at_scratch(const struct block *block, struct round round)
{
    const struct ferry_coll_args *args = block->args;
    const bool skips_own = !args->stores_by_multicast &&
                           ((uint64_t)args->input | (uint64_t)args->output) % sizeof(ferry_vector) == 0;
    ONE_BY_ONE
    for (uint32_t member = block->crew.member; member < block->members; member += block->crew.size) {
        const bool is_skipped = skips_own && member == block->member;
        const uint64_t buf = (uint64_t)block->shared->scratch[member];
        block->shared->inputs[member] =
            (char *)(is_skipped ? (uint64_t)args->input + round.at - round.buf : buf);
        block->shared->outputs[member] =
            (char *)(is_skipped ? (uint64_t)args->output + round.at - round.buf : buf);
    }
    return skips_own;
}

/*
 * Two shots: each owner reduces a slice of all scratch buffers, and stores the result in them, or only at the
 * root. Nobody else reads one after the second barrier, so the same serves every round and stays cached.
 */
BLOCK_FN bool reduce_round(struct block *block, struct round round)
{
    const struct ferry_dev_comm *dev = block->dev;
    round.buf = part_offset(dev->scratch_bufs, 2 * block->index);
    const struct slice own = slice_of(round.bytes, dev->owners, block->member, FERRY_LINE_BYTES);
    const uint64_t offset = round.buf + own.begin;
    const struct places from = sources_at(block, block->shared->inputs, dev->scratch.buffers, offset);
    const struct places to = destinations_at(block, block->shared->outputs, dev->scratch.buffers, offset);
    const bool skips_own = point_at_scratch(block, round);
    const uint64_t before = skips_own ? own.begin : round.bytes;
    const uint64_t after = skips_own ? own.begin + own.bytes : round.bytes;
    char *buf = dev->scratch.own + round.buf;
    if (before > 0)
        copy_in(block, buf, block->args->input + round.at, before);
    if (after < round.bytes)
        copy_in(block, buf + after, block->args->input + round.at + after, round.bytes - after);
    if (!barrier(block))
        return false;
    if (block->kind == FERRY_REDUCE)
        reduce_span(block, one_place(block->shared->outputs[block->args->root] + offset), from, own.bytes);
    else
        reduce_span(block, to, from, own.bytes);
    if (!barrier(block))
        return false;
    keep_result(block, round, 0, before);
    keep_result(block, round, after, round.bytes);
    synchronise(); /* before the next round fills the buffer */
    return true;
}

/* A reduce that the root makes alone. It reads all scratch buffers, while the others fill their next. */
BLOCK_FN bool collect_round(struct block *block, struct round round)
{
    const struct ferry_coll_args *args = block->args;
    if (block->member != args->root) {
        copy_in(block, args->dev.scratch.own + round.buf, args->input + round.at, round.bytes);
        return barrier(block);
    }
    const struct places from = place_own_part(block, args->input + round.at, round.buf, round.bytes);
    if (!barrier(block))
        return false;
    reduce_span(block, one_place(args->output + round.at), from, round.bytes);
    return true;
}

/* A broadcast, an allgather or a gather: the same data for everyone who takes it. */
BLOCK_FN bool gather_round(struct block *block, struct round round)
{
    const struct ferry_coll_args *args = block->args;
    const bool is_from_all = block->kind != FERRY_BROADCAST;
    const bool is_root = block->member == args->root;
    const bool gives = block->kind == FERRY_ALLGATHER || is_root == (block->kind == FERRY_BROADCAST);
    const uint32_t steps = block->kind == FERRY_GATHER && !is_root ? 0 : is_from_all ? block->members : 1;
    if (gives)
        copy_in(block, args->dev.scratch.own + round.buf, args->input + round.at, round.bytes);
    if (!barrier(block))
        return false;
    for (uint32_t step = 0; step < steps; step++) {
        const uint32_t member = is_from_all ? member_after(block, step) : args->root;
        char *to = args->output + (is_from_all ? member * args->bytes : 0) + round.at;
        const char *from =
            member == block->member ? args->input + round.at : block->shared->scratch[member] + round.buf;
        if (to != from)
            copy_out(block, to, from, round.bytes);
    }
    return true;
}

/* Copies in the other members' parts of an input that has a part for each. */
BLOCK_FN void copy_parts_in(const struct block *block, struct round round)
{
    const struct ferry_coll_args *args = block->args;
    for (uint32_t member = 0; member < block->members; member++)
        if (member != block->member)
            copy_in(block, args->dev.scratch.own + round.buf + member * args->round_bytes,
                    args->input + member * args->bytes + round.at, round.bytes);
}

BLOCK_FN bool reduce_scatter_round(struct block *block, struct round round)
{
    const struct ferry_coll_args *args = block->args;
    copy_parts_in(block, round);
    const struct places from = place_own_part(block, args->input + block->member * args->bytes + round.at,
                                              round.buf + block->member * args->round_bytes, round.bytes);
    if (!barrier(block))
        return false;
    reduce_span(block, one_place(args->output + round.at), from, round.bytes);
    return true;
}

/* A broadcast or an allgather by multicast, into a part of every member's scratch buffer. */
BLOCK_FN bool spread_round(struct block *block, struct round round)
{
    const struct ferry_coll_args *args = block->args;
    const bool is_from_all = block->kind == FERRY_ALLGATHER;
    const uint64_t own_part = round.buf + (is_from_all ? block->member * args->round_bytes : 0);
    if (is_from_all || block->member == args->root)
        ferry_copy_to_all(destinations_at(block, block->shared->scratch, args->dev.scratch.buffers, own_part),
                          args->input + round.at, round.bytes);
    if (!barrier(block))
        return false;
    for (uint32_t part = 0; part < (is_from_all ? block->members : 1); part++) {
        char *to = args->output + part * args->bytes + round.at;
        const char *from = block->member == (is_from_all ? part : args->root)
                               ? args->input + round.at
                               : args->dev.scratch.own + round.buf + part * args->round_bytes;
        if (to != from)
            copy_out(block, to, from, round.bytes);
    }
    return true;
}

BLOCK_FN bool scatter_round(struct block *block, struct round round)
{
    const struct ferry_coll_args *args = block->args;
    if (block->member == args->root) {
        const char *from = args->input + block->member * args->bytes + round.at;
        copy_parts_in(block, round);
        if (args->output + round.at != from)
            copy_out(block, args->output + round.at, from, round.bytes);
    }
    if (!barrier(block))
        return false;
    if (block->member != args->root)
        copy_out(block, args->output + round.at,
                 block->shared->scratch[args->root] + round.buf + block->member * args->round_bytes,
                 round.bytes);
    return true;
}

/* The part of a scratch buffer of `holder` that is for its exchange with `other`. */
BLOCK_FN char *pair_part(const struct block *block, uint32_t holder, uint32_t other)
{
    return block->shared->scratch[holder] + part_offset(block->dev->scratch_bufs, 2 * block->index) +
           other * block->args->round_bytes;
}

/*
 * Two members share two parts, and each writes into the one that it read in the last round. So one buffer and
 * one barrier suffice, which keeps the data in the cache. Even rounds load from the peer, and odd ones store.
 */
BLOCK_FN bool alltoall_round(struct block *block, struct round round, bool is_odd)
{
    const struct ferry_coll_args *args = block->args;
    const uint32_t own = block->member;
    const char *input = args->input + round.at;
    char *output = args->output + round.at;
    for (uint32_t step = 1; step < block->members; step++) {
        const uint32_t member = member_after(block, step);
        copy_in(block, is_odd ? pair_part(block, member, own) : pair_part(block, own, member),
                input + member * args->bytes, round.bytes);
    }
    if (output != input)
        copy_out(block, output + own * args->bytes, input + own * args->bytes, round.bytes);
    if (!barrier(block))
        return false;
    for (uint32_t step = 1; step < block->members; step++) {
        const uint32_t member = member_after(block, step);
        copy_out(block, output + member * args->bytes,
                 is_odd ? pair_part(block, own, member) : pair_part(block, member, own), round.bytes);
    }
    synchronise(); /* before the next round fills those parts */
    return true;
}

/* ---- All together ---- */

BLOCK_FN bool loop_rounds(struct block *block)
{
    const struct ferry_coll_args *args = block->args;
    struct round round = {block->begin, 0, 0};
    bool ok = true;
    for (uint32_t number = 0; ok && round.at < block->end; number++) {
        round.bytes = least_of(block->end - round.at, args->round_bytes);
        round.buf = part_offset(args->dev.scratch_bufs, 2 * block->index + number % 2);
        if (block->kind == FERRY_REDUCE && root_reduces_alone(block, args->dev.scratch.buffers.multicast))
            ok = collect_round(block, round);
        else if (block->kind <= FERRY_REDUCE)
            ok = reduce_round(block, round);
        else if ((block->kind == FERRY_BROADCAST || block->kind == FERRY_ALLGATHER) && args->spreads_input)
            ok = spread_round(block, round);
        else if (block->kind == FERRY_BROADCAST || block->kind == FERRY_ALLGATHER ||
                 block->kind == FERRY_GATHER)
            ok = gather_round(block, round);
        else if (block->kind == FERRY_REDUCE_SCATTER)
            ok = reduce_scatter_round(block, round);
        else if (block->kind == FERRY_ALLTOALL)
            ok = alltoall_round(block, round, number % 2 == 1);
        else if (block->kind == FERRY_SCATTER)
            ok = scatter_round(block, round);
        round.at += round.bytes;
    }
    return ok;
}

/* A member's header says that its buffers are ready, and that it is done with the last call's scratch. */
BLOCK_FN bool run_rounds(struct block *block)
{
    if (!enter(block) || !holds_for_all(exchange_headers(block, block->crew)))
        return false;
    const bool is_direct = block->kind != FERRY_BARRIER && block->shared->is_symmetric;
#if ONLY_PLAIN_SUMS
    if (block->args->gathers_by_packets && is_direct) {
        if (!sum_with_packets(block))
            return false;
        end_round(block);
        const uint64_t abort_flag = block->crew.member == 0 ? abort_flag_after_reading(block) : 0;
        leave(block); /* overlaps that load; a set flag stops later calls anyway */
        return handle_abort(block->dev, abort_flag, FERRY_CAUSE_NONE, 0);
    }
    if (RARELY(block->args->sums_densely && !is_direct))
        WITH_SUM_TYPE(block->type, return run_dense_after_headers<TYPE>(block->args, block->shared))
#endif
    end_round(block);
    if (HAS_RAILS(block))
        return run_hierarchical(*block);
    bool ok = true;
    if (reduces_by_slices(block, is_direct)) {
        ok = block->args->bytes == 0 || reduce_by_slices(block, is_direct);
    } else if (broadcasts_by_relays(block, is_direct)) {
        ok = broadcast_by_relays(block, is_direct);
    } else if (is_direct) {
        if (block->kind <= FERRY_REDUCE_SCATTER)
            reduce_directly(block);
        else
            copy_directly(block);
        ok = barrier_after(block, true);
    } else if (block->args->bytes > 0) {
        ok = loop_rounds(block);
    }
    return ok && leave(block);
}

#endif
