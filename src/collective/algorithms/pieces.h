/*
 * Which bytes of a round go where, in the hierarchical algorithm. Each owner has a piece of the round for
 * each island that holds one. That island reduces the piece, or forwards it.
 *
 * - In an allreduce, a reduce and a broadcast, a round is a slice for each owner, cut into equal pieces.
 * - In a reduce-scatter and an allgather, a round takes some bytes of every rank's part. An island's piece
 *   has those of its owner on this rail, and then a share of those of each member that has no rail.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_PIECES_H
#define FERRY_COLLECTIVE_ALGORITHMS_PIECES_H

#include "block.h"

/* Contiguous bytes of a piece, or of a round. */
struct segment {
    uint64_t at;         /* in the caller's buffer that has all the data */
    uint64_t in_part;    /* in the buffer that has only one rank's part */
    uint32_t in_scratch; /* in a member's scratch memory */
    uint32_t in_piece;
    uint32_t bytes;
    uint32_t member; /* whose part it is; or, without parts, whose slice */
};

BLOCK_FN bool has_parts(const struct block *block)
{
    return block->kind == FERRY_REDUCE_SCATTER || block->kind == FERRY_ALLGATHER;
}

BLOCK_FN uint32_t island_size(const struct block *block, uint32_t island)
{
    return block->dev->island_starts[island + 1] - block->dev->island_starts[island];
}

BLOCK_FN bool holds_piece(const struct block *block, uint32_t island)
{
    const struct ferry_piece_shape *shape = &block->args->pieces;
    return shape->holders == block->dev->islands ||
           (island == shape->root_island ? !shape->is_relayed : shape->is_relayed);
}

BLOCK_FN uint32_t segments_of(const struct block *block, uint32_t island)
{
    return has_parts(block) ? 1 + island_size(block, island) - block->dev->owners
                            : holds_piece(block, island);
}

/* A block's two scratch buffers act as one. A round comes first, and then what an owner keeps. */
BLOCK_FN uint32_t round_in_scratch(const struct block *block)
{
    return (uint32_t)part_offset(block->dev->scratch_bufs, 2 * block->index);
}

/* Up to `bytes` of a round, from `first` on. */
BLOCK_FN struct segment segment_at(const struct block *block, uint32_t round, uint32_t first, uint32_t bytes,
                                   uint32_t member)
{
    const uint64_t round_bytes = block->args->round_bytes;
    const uint64_t begin = block->begin + round * round_bytes;
    const uint64_t end = least_of(begin + round_bytes, block->end);
    const uint64_t at = least_of(begin + first, end);
    const struct segment segment = {
        at, at, round_in_scratch(block) + first, 0, (uint32_t)least_of(bytes, end - at), member};
    return segment;
}

BLOCK_FN struct segment slice_segment(const struct block *block, uint32_t round, uint32_t owner)
{
    const uint32_t bytes = block->args->pieces.holders * block->args->pieces.bytes;
    return segment_at(block, round, owner * bytes, bytes, owner);
}

/* Moves a segment of a round into the part of its member of `island`. */
BLOCK_FN struct segment in_part_of(const struct block *block, uint32_t island, struct segment segment)
{
    const uint32_t position = block->dev->island_starts[island] + segment.member;
    segment.at += block->dev->ranks_by_island[position] * block->args->bytes;
    segment.in_scratch += position * block->args->pieces.bytes;
    return segment;
}

/* One of the segments_of() this owner's piece for `island`. */
BLOCK_FN struct segment piece_segment(const struct block *block, uint32_t round, uint32_t island,
                                      uint32_t index)
{
    const struct ferry_piece_shape *shape = &block->args->pieces;
    if (!has_parts(block)) {
        const uint32_t holder = shape->is_relayed     ? island - (island > shape->root_island)
                                : shape->holders == 1 ? 0
                                                      : island;
        return segment_at(block, round, (block->member * shape->holders + holder) * shape->bytes,
                          shape->bytes, block->member);
    }
    if (index == 0)
        return in_part_of(block, island, segment_at(block, round, 0, shape->bytes, block->member));
    struct segment share = segment_at(block, round, block->member * shape->share_bytes, shape->share_bytes,
                                      block->dev->owners + index - 1);
    share.in_piece = shape->bytes + (index - 1) * shape->share_bytes;
    return in_part_of(block, island, share);
}

/* Up to the end of its last segment. */
BLOCK_FN uint32_t piece_bytes(const struct block *block, uint32_t round, uint32_t island)
{
    const uint32_t segments = segments_of(block, island);
    if (segments == 0)
        return 0;
    const struct segment last = piece_segment(block, round, island, segments - 1);
    return last.in_piece + last.bytes;
}

#endif
