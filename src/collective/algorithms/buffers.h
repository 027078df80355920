/* How the collectives of one island reach the members' team buffers and scratch buffers. */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_BUFFERS_H
#define FERRY_COLLECTIVE_ALGORITHMS_BUFFERS_H

#include "block.h"

/* The member `step` places after this one, so that the members do not all start at the same peer. */
BLOCK_FN uint32_t member_after(const struct block *block, uint32_t step)
{
    return block->member + step - (block->member + step < block->members ? 0 : block->members);
}

BLOCK_FN struct places sources_at(const struct block *block, char *const *table, ferry_spread spread,
                                  uint64_t offset)
{
    return all_members(block, table, offset, block->args->reduces_by_multicast ? spread.multicast : 0);
}

BLOCK_FN struct places destinations_at(const struct block *block, char *const *table, ferry_spread spread,
                                       uint64_t offset)
{
    return all_members(block, table, offset, block->args->stores_by_multicast ? spread.multicast : 0);
}

struct round {
    uint64_t at, bytes, buf; /* `buf` is the offset of its scratch buffer */
};

BLOCK_FN void copy_in(const struct block *block, char *to, const char *from, uint64_t bytes)
{
    move_span(to, from, bytes, block->args->outgrows_cache ? EVICT_SOURCE : EVICT_NEITHER);
}

BLOCK_FN void copy_out(const struct block *block, char *to, const char *from, uint64_t bytes)
{
    move_span(to, from, bytes, block->args->outgrows_cache ? EVICT_DESTINATION : EVICT_NEITHER);
}

/* Copies the round's result, from `begin` up to `end`, if this rank has an output. */
BLOCK_FN void keep_result(const struct block *block, struct round round, uint64_t begin, uint64_t end)
{
    const struct ferry_coll_args *args = block->args;
    if (begin < end && (block->kind != FERRY_REDUCE || block->member == args->root))
        copy_out(block, args->output + round.at + begin, args->dev.scratch.own + round.buf + begin,
                 end - begin);
}

/*
 * Returns the sources of a reduction that only this rank makes, at `offset` of the scratch memory. Its own
 * part, at `own`, is copied there only if it cannot be read in place.
 */
BLOCK_FN struct places place_own_part(const struct block *block, const char *own, uint64_t offset,
                                      uint64_t bytes)
{
    const struct ferry_dev_comm *dev = block->dev;
    const bool stays = !block->args->reduces_by_multicast && (uint64_t)own % sizeof(ferry_vector) == 0;
    synchronise(); /* the last round has used the table */
    ONE_BY_ONE
    for (uint32_t member = block->crew.member; member < block->members; member += block->crew.size)
        block->shared->inputs[member] = stays && member == block->member ? (char *)((uint64_t)own - offset)
                                                                         : block->shared->scratch[member];
    if (!stays)
        copy_in(block, dev->scratch.own + offset, own, bytes);
    return sources_at(block, block->shared->inputs, dev->scratch.buffers, offset);
}

/* A multicast store needs an aligned address, which an allgather's parts may not have. */
BLOCK_FN bool spreads_directly(const struct block *block)
{
    const struct ferry_coll_args *args = block->args;
    const bool is_aligned = args->bytes % sizeof(ferry_vector) == 0;
    return (block->kind == FERRY_BROADCAST || (block->kind == FERRY_ALLGATHER && is_aligned)) &&
           args->stores_by_multicast && args->team_output.spread.multicast;
}

#endif
