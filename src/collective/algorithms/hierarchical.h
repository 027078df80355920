/*
 * The hierarchical algorithm: a pipeline of rounds between islands. pieces.h divides a round. A piece crosses
 * the rails in up to two phases:
 *
 * 1. Each island sends its partial to the piece's holder, which reduces the partials in island order. In a
 *    relayed broadcast, only the root's island has partials.
 * 2. The holder sends the result to the islands that want it, whose owners deliver it to their members.
 *
 * In each step, an owner awaits the message that was sent `lag` steps ago, and then sends one that has the
 * partials of a new round and the result of an earlier one. So the network carries one message while the
 * island works on the next. The members stage a round in their scratch buffers before a step, and find an
 * earlier round's results in the same place after it. Only one owner touches each byte there.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_HIERARCHICAL_H
#define FERRY_COLLECTIVE_ALGORITHMS_HIERARCHICAL_H

#include "pieces.h"
#include "rails.h"

struct pipeline {
    uint64_t first_message;
    uint32_t rounds, lag;
    uint32_t result_delay, delivery_delay; /* in steps after a round's first */
    bool in_root_island;

    /* These are the same on all members. */
    bool reads_teams, writes_teams;
    bool stages_input, stages_output;

    /* Whether an owner's own segments skip its scratch buffer. */
    bool reads_own_input, writes_own_output;
};

BLOCK_FN bool is_aligned(const struct block *block, const char *buffer)
{
    return ((uint64_t)buffer | (has_parts(block) ? block->args->bytes : 0)) % sizeof(ferry_vector) == 0;
}

BLOCK_FN struct pipeline pipeline_of(const struct block *block)
{
    const struct ferry_coll_args *args = block->args;
    const enum ferry_collective_kind kind = block->kind;
    const bool has_data = args->bytes > 0;
    const bool reduces = kind <= FERRY_REDUCE_SCATTER;
    const bool delivers_to_all = kind == FERRY_ALLREDUCE || !reduces;
    const bool has_railless = block->members > block->dev->owners;
    struct pipeline line;
    line.first_message = first_message(block);
    line.rounds = has_data ? (uint32_t)((block->end - block->begin - 1) / args->round_bytes) + 1 : 1;
    line.lag = (uint32_t)least_of(line.rounds, RAIL_LAG);
    line.result_delay = args->pieces.sends_partials ? line.lag : 0;
    line.delivery_delay = line.result_delay + (args->pieces.sends_results || !has_data ? line.lag : 0);
    line.in_root_island = block->dev->island == args->pieces.root_island;
    line.reads_teams = block->shared->is_symmetric && reduces;
    line.writes_teams = block->shared->is_symmetric && delivers_to_all;
    line.stages_input = has_data && (reduces                   ? !line.reads_teams
                                     : kind == FERRY_ALLGATHER ? has_railless
                                                               : line.in_root_island);
    line.stages_output = block->members > 1 && has_data &&
                         (kind == FERRY_REDUCE_SCATTER ? has_railless
                          : kind == FERRY_REDUCE       ? line.in_root_island
                          : kind == FERRY_BROADCAST    ? !line.in_root_island && !line.writes_teams
                                                       : !line.writes_teams);
    line.reads_own_input = !args->reduces_by_multicast && is_aligned(block, args->input);
    line.writes_own_output =
        !delivers_to_all || (!args->stores_by_multicast && is_aligned(block, args->output));
    return line;
}

/* ---- What each member does ---- */

/* Copies between the caller's buffer and the scratch buffer, except an own segment that an owner skips. */
BLOCK_FN void stage_segment(const struct block *block, struct segment segment, bool is_input, bool skips_own)
{
    const struct ferry_coll_args *args = block->args;
    const bool is_one_part = block->kind == (is_input ? FERRY_ALLGATHER : FERRY_REDUCE_SCATTER);
    const uint64_t at = is_one_part ? segment.in_part : segment.at;
    char *scratch = args->dev.scratch.own + segment.in_scratch;
    if (segment.bytes == 0 ||
        (skips_own && segment.member == block->member && block->member < args->dev.owners))
        return;
    move_span(is_input ? scratch : args->output + at, is_input ? args->input + at : scratch, segment.bytes,
              !args->outgrows_cache ? EVICT_NEITHER
              : is_input            ? EVICT_SOURCE
                                    : EVICT_DESTINATION);
}

BLOCK_FN void stage_round(const struct block *block, uint32_t round, bool is_input, bool skips_own)
{
    const struct ferry_dev_comm *dev = block->dev;
    const bool is_one_part = block->kind == (is_input ? FERRY_ALLGATHER : FERRY_REDUCE_SCATTER);
    const uint32_t islands = has_parts(block) && !is_one_part ? dev->islands : 1;
    ONE_BY_ONE
    for (uint32_t island = 0; island < islands; island++) {
        const uint32_t count = is_one_part ? 1 : has_parts(block) ? island_size(block, island) : dev->owners;
        ONE_BY_ONE
        for (uint32_t i = 0; i < count; i++) {
            struct segment segment = slice_segment(block, round, i);
            if (has_parts(block))
                segment = in_part_of(
                    block, is_one_part ? dev->island : island,
                    segment_at(block, round, 0, block->args->pieces.bytes, is_one_part ? block->member : i));
            stage_segment(block, segment, is_input, skips_own || is_one_part);
        }
    }
}

/*
 * A broadcast within the root's island. The root stores each byte at one member, where the others then read
 * it. An owner gets its slice, and all share the root's.
 */
BLOCK_FN void spread_from_root(const struct block *block, uint32_t round)
{
    const struct ferry_coll_args *args = block->args;
    const uint32_t root = args->pieces.root_member;
    ONE_BY_ONE
    for (uint32_t owner = 0; owner < args->dev.owners; owner++) {
        const struct segment slice = slice_segment(block, round, owner);
        const uint32_t shares = owner == root ? block->members - 1 : 1;
        ONE_BY_ONE
        for (uint32_t i = 0; i < shares; i++) {
            const struct slice share = slice_of(slice.bytes, shares, i, FERRY_LINE_BYTES);
            const uint64_t at = slice.at + share.begin;
            char *scratch = block->shared->scratch[owner == root ? i + (i >= root) : owner] +
                            slice.in_scratch + share.begin;
            copy_span(block->member == root ? scratch : args->output + at,
                      block->member == root ? args->input + at : scratch, share.bytes);
        }
        if (block->member == root && args->output != args->input)
            copy_span(args->output + slice.at, args->input + slice.at, slice.bytes);
    }
}

/* ---- What an owner does ---- */

/* This island's partial or result of a round, which stays in the scratch memory until a later step. */
BLOCK_FN char *kept_piece(const struct block *block, uint32_t round, bool is_result)
{
    const struct ferry_piece_shape *shape = &block->args->pieces;
    const uint32_t entry = round % FERRY_KEPT_PIECES * shape->message_bytes;
    return block->dev->scratch.own + round_in_scratch(block) + shape->kept_at + entry +
           (is_result ? shape->result_at : 0);
}

/* The segment in all members' scratch buffers, or with `own` in place of this rank's. Synchronises. */
BLOCK_FN struct places in_all_scratch(const struct block *block, char **table, struct segment segment,
                                      const char *own, bool by_multicast)
{
    synchronise();
    ONE_BY_ONE
    for (uint32_t member = block->crew.member; member < block->members; member += block->crew.size)
        table[member] = own && member == block->member ? (char *)((uint64_t)own - segment.in_scratch)
                                                       : block->shared->scratch[member];
    synchronise();
    return all_members(block, table, segment.in_scratch,
                       by_multicast ? block->dev->scratch.buffers.multicast : 0);
}

BLOCK_FN void reduce_members(const struct block *block, const struct pipeline *line, char *piece,
                             struct segment segment)
{
    const struct ferry_coll_args *args = block->args;
    const bool skips_own = line->reads_own_input && segment.member == block->member;
    struct arithmetic how = arithmetic_of(block);
    struct places to = one_place(piece + segment.in_piece * args->pieces.widening);
    const struct places from =
        line->reads_teams
            ? all_members(block, block->shared->inputs, args->team_input.offset + segment.at,
                          args->reduces_by_multicast ? args->team_input.spread.multicast : 0)
            : in_all_scratch(block, block->shared->inputs, segment, skips_own ? args->input + segment.at : 0,
                             args->reduces_by_multicast);
    /* An average's partials are plain sums, which the switch can make. */
    how.reduction = how.divisor ? FERRY_SUM : how.reduction;
    how.divisor = 0;
    to.is_wide = args->widens;
    if (block->members == 1 && !how.factors && !to.is_wide)
        copy_span(place_at(&to, 0), place_at(&from, 0), segment.bytes);
    else
        ferry_reduce_span(how, to, from, segment.bytes);
}

/* Where an owner finds a segment of a collective that only copies. */
BLOCK_FN const char *copied_from(const struct block *block, struct segment segment)
{
    const bool is_staged = block->kind == FERRY_ALLGATHER ? segment.member != block->member
                                                          : segment.member != block->args->pieces.root_member;
    return is_staged ? block->shared->scratch[segment.member] + segment.in_scratch
                     : block->args->input + segment.in_part;
}

/* Collects this island's partials. Without a first phase, its one piece is the result. */
BLOCK_FN void collect_pieces(const struct block *block, const struct pipeline *line, uint32_t round)
{
    const struct ferry_dev_comm *dev = block->dev;
    const bool sends_partials = block->args->pieces.sends_partials;
    ONE_BY_ONE
    for (uint32_t step = 0; step < (sends_partials ? dev->islands : 1); step++) {
        const uint32_t island = (dev->island + step) % dev->islands;
        char *piece = step == 0 ? kept_piece(block, round, !sends_partials)
                                : slot_to(block, line->first_message + round, island);
        ONE_BY_ONE
        for (uint32_t i = 0; i < segments_of(block, island); i++) {
            const struct segment segment = piece_segment(block, round, island, i);
            if (block->kind <= FERRY_REDUCE_SCATTER)
                reduce_members(block, line, piece, segment);
            else
                copy_span(piece + segment.in_piece, copied_from(block, segment), segment.bytes);
        }
    }
}

/* Makes the result of this island's piece, and puts it in the step's message if others want it. */
BLOCK_FN void finish_piece(const struct block *block, const struct pipeline *line, uint32_t round)
{
    const struct ferry_coll_args *args = block->args;
    const uint64_t partials = line->first_message + round;
    const uint32_t bytes = piece_bytes(block, round, args->dev.island);
    char *result = kept_piece(block, round, true);
    if (block->kind <= FERRY_REDUCE_SCATTER) {
        struct arithmetic how = arithmetic_of(block);
        struct places from = all_islands(block, partials, kept_piece(block, round, false));
        how.reduction = how.factors ? FERRY_SUM : how.reduction;
        how.factors = 0;
        from.is_wide = args->widens;
        ferry_reduce_span(how, one_place(result), from, bytes);
    } else if (args->pieces.sends_partials) {
        copy_span(result, slot_from(block, partials, args->pieces.root_island), bytes);
    }
    synchronise();
    if (args->pieces.sends_results)
        copy_span(slot_to_all(block, partials + line->result_delay, args->pieces.result_at), result, bytes);
}

BLOCK_FN void deliver_segment(const struct block *block, const struct pipeline *line, const char *from,
                              struct segment segment)
{
    const struct ferry_coll_args *args = block->args;
    if (block->kind == FERRY_REDUCE || block->kind == FERRY_REDUCE_SCATTER || block->members == 1) {
        const uint32_t member = block->kind == FERRY_REDUCE ? args->pieces.root_member : segment.member;
        char *to = member == block->member || block->members == 1
                       ? args->output + (block->kind == FERRY_REDUCE_SCATTER ? segment.in_part : segment.at)
                       : block->shared->scratch[member] + segment.in_scratch;
        copy_span(to, from, segment.bytes);
        return;
    }
    const bool skips_own = line->writes_own_output && segment.member == block->member;
    const struct places to =
        line->writes_teams
            ? all_members(block, block->shared->outputs, args->team_output.offset + segment.at,
                          args->stores_by_multicast ? args->team_output.spread.multicast : 0)
            : in_all_scratch(block, block->shared->outputs, segment,
                             skips_own ? args->output + segment.at : 0, args->stores_by_multicast);
    ferry_copy_to_all(to, from, segment.bytes);
}

BLOCK_FN bool wants_results(const struct block *block, uint32_t island)
{
    const bool is_roots = island == block->args->pieces.root_island;
    return block->kind == FERRY_REDUCE ? is_roots : block->kind != FERRY_BROADCAST || !is_roots;
}

BLOCK_FN void deliver_pieces(const struct block *block, const struct pipeline *line, uint32_t round)
{
    const struct ferry_dev_comm *dev = block->dev;
    const struct ferry_piece_shape *shape = &block->args->pieces;
    const uint64_t results = line->first_message + round + line->result_delay;
    ONE_BY_ONE
    for (uint32_t step = 0; step < (shape->sends_results ? dev->islands : 1); step++) {
        const uint32_t island = (dev->island + step) % dev->islands;
        const char *piece =
            step == 0 ? kept_piece(block, round, true) : slot_from(block, results, island) + shape->result_at;
        ONE_BY_ONE
        for (uint32_t i = 0; i < segments_of(block, island); i++) {
            const struct segment segment = piece_segment(block, round, island, i);
            deliver_segment(block, line, piece + segment.in_piece, segment);
        }
    }
}

BLOCK_FN bool has_partials(const struct block *block, const struct pipeline *line)
{
    return block->args->bytes > 0 && (block->kind != FERRY_BROADCAST || line->in_root_island);
}

BLOCK_FN bool send_step(const struct block *block, const struct pipeline *line, uint32_t step)
{
    const struct ferry_dev_comm *dev = block->dev;
    const struct ferry_piece_shape *shape = &block->args->pieces;
    const bool with_partials = shape->sends_partials && has_partials(block, line) && step < line->rounds;
    const bool with_result = shape->sends_results && step >= line->result_delay;
    bool ok = true;
    if (line->reads_teams && block->crew.member < dev->islands)
        ok = handle_abort(dev, abort_flag_after_reading(block), FERRY_CAUSE_NONE, 0);
    ONE_BY_ONE
    for (uint32_t island = block->crew.member; island < dev->islands && ok; island += block->crew.size) {
        if (island == dev->island)
            continue;
        const struct message_parts parts = {
            with_partials ? piece_bytes(block, step, island) * shape->widening : 0, shape->result_at,
            with_result && wants_results(block, island)
                ? piece_bytes(block, step - line->result_delay, dev->island)
                : 0};
        ok = send_message(block, line->first_message + step, step == 0, island, parts);
    }
    return holds_for_all(ok);
}

/* The message is sent last, because it says that the awaited one has been read. */
BLOCK_FN bool run_rail_step(const struct block *block, const struct pipeline *line, uint32_t step)
{
    const struct ferry_dev_comm *dev = block->dev;
    const bool has_data = block->args->bytes > 0;
    if (step >= line->lag &&
        !await_message(block, line->first_message + step - line->lag, step == line->lag, true))
        return false;
    if (step < line->rounds && has_partials(block, line))
        collect_pieces(block, line, step);
    synchronise();
    if (has_data && step >= line->result_delay && step - line->result_delay < line->rounds &&
        holds_piece(block, dev->island))
        finish_piece(block, line, step - line->result_delay);
    if (has_data && step >= line->delivery_delay && wants_results(block, dev->island))
        deliver_pieces(block, line, step - line->delivery_delay);
    synchronise();
    return step + line->lag >= line->rounds + line->delivery_delay || send_step(block, line, step);
}

/* ---- All together ---- */

BLOCK_FN bool island_barrier(struct block *block)
{
    synchronise();
    return block->members == 1 || barrier(block);
}

BLOCK_FN bool run_step(struct block *block, const struct pipeline *line, uint32_t step)
{
    const bool loads = line->stages_input && step < line->rounds;
    const bool unloads = line->stages_output && step >= line->delivery_delay;
    const bool spreads = loads && block->kind == FERRY_BROADCAST;
    const bool is_root = block->member == block->args->pieces.root_member;
    if (spreads && is_root)
        spread_from_root(block, step);
    else if (loads && !spreads)
        stage_round(block, step, true, line->reads_own_input);
    /* The members have filled their buffers, and have emptied them of the last results. */
    if ((loads || (unloads && step > line->delivery_delay)) && !island_barrier(block))
        return false;
    if (block->member < block->dev->owners && !run_rail_step(block, line, step))
        return false;
    if (spreads && !is_root)
        spread_from_root(block, step);
    /* The owners have stored the results, and nobody reads the buffers any more. */
    if ((unloads || (loads && step + 1 < line->rounds)) && !island_barrier(block))
        return false;
    if (unloads && (block->kind != FERRY_REDUCE || is_root))
        stage_round(block, step - line->delivery_delay, false, line->writes_own_output);
    synchronise(); /* before the next step fills the buffer */
    return true;
}

/*
 * The rest of a call, after its headers. Even with no bytes there is a message, which carries the signature.
 * It is out of line, so that all kernels share it and their paths within an island keep their registers.
 */
RARE_FN bool run_hierarchical(struct block block)
{
    const struct pipeline line = pipeline_of(&block);
    const uint32_t steps = line.rounds + line.delivery_delay;
    /* A rank that comes too late might find all that it needs, from islands that have given up. */
    bool ok = holds_for_all(block.crew.member != 0 || check_abort(block.dev, FERRY_CAUSE_NONE, 0));
    ONE_BY_ONE
    for (uint32_t step = 0; step < steps && ok; step++)
        ok = run_step(&block, &line, step);
    /* Every member learns whether the islands agree, and that its buffers are its own again. */
    if (!ok || (!line.stages_output && !island_barrier(&block)))
        return false;
    keep_next_message(&block, line.first_message + steps - line.lag);
    if (block.dev->survives_exits)
        flush_rails(&block);
    return leave(&block);
}

#endif
