/*
 * The step between islands. The ranks of a rail hold the same slice of their islands' data. Each reduces one
 * piece of it for all, and sends the result back. A result shows that its inputs have been read, so the
 * buffers need no second copy and no round has to flush.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_RAILS_H
#define FERRY_COLLECTIVE_ALGORITHMS_RAILS_H

#include "block.h"

BLOCK_FN uint64_t rail_offset(const struct block *block, struct ferry_area area, uint32_t island)
{
    return part_offset(area, block->index * block->dev->islands + island);
}

BLOCK_FN const ferry_port *rail_to(const struct block *block, uint32_t island)
{
    return &block->dev->rails[block->index * block->dev->islands + island];
}

BLOCK_FN struct slice piece_of(const struct block *block, uint64_t bytes, uint32_t island)
{
    return slice_of(bytes, block->dev->islands, island, sizeof(ferry_vector));
}

RARE_FN bool await_rail(const struct ferry_dev_comm *dev, const ferry_port *rail, uint32_t island)
{
    uint64_t started_ns = 0;
    int status;
    while ((status = ferry_wait_within(rail, 1, ABORT_CHECK_NS)) == FERRY_ERR_TIMEOUT)
        if (!may_wait_on(dev, &started_ns, FERRY_CAUSE_ISLAND, island))
            return false;
    return status == FERRY_OK || fail_on_port(dev, status, FERRY_CAUSE_ISLAND, island);
}

/* Sends each island its partial piece, or else this island's result, and waits for the same from them. */
BLOCK_FN bool exchange_pieces(const struct block *block, uint64_t bytes, bool are_results)
{
    const struct ferry_dev_comm *dev = block->dev;
    const uint32_t widening =
        block->args->widens ? 4 / ferry_element_bytes((enum ferry_datatype)block->args->type) : 1;
    const uint64_t own_buf = rail_offset(block, are_results ? dev->result_bufs : dev->recv_bufs, dev->island);
    bool ok = true;
    synchronise();
    if (!are_results && block->shared->is_symmetric && block->crew.member < dev->islands)
        ok = handle_abort(dev, abort_flag_after_reading(block), FERRY_CAUSE_NONE, 0);
    for (uint32_t island = block->crew.member; island < dev->islands && ok; island += block->crew.size) {
        if (island == dev->island)
            continue;
        const uint64_t from = are_results ? own_buf : rail_offset(block, dev->send_bufs, island);
        const uint64_t length = are_results
                                    ? piece_of(block, bytes, dev->island).bytes
                                    : FERRY_SIGNATURE_BYTES + widening * piece_of(block, bytes, island).bytes;
        if (!are_results)
            *(struct ferry_signature *)(dev->inter_buf + from) = block->args->signature;
        const int status = put_and_signal(rail_to(block, island), dev->inter_ref, own_buf, from, length);
        ok = status == FERRY_OK || fail_call(dev, status, FERRY_CAUSE_ISLAND, island);
    }
    for (uint32_t island = block->crew.member; island < dev->islands && ok; island += block->crew.size) {
        if (island == dev->island)
            continue;
        const uint64_t *header =
            (const uint64_t *)(dev->inter_buf + rail_offset(block, dev->recv_bufs, island));
        ok = await_rail(dev, rail_to(block, island), island);
        if (ok && !are_results) {
            const struct ferry_signature theirs = {ferry_load_sys(&header[0]), ferry_load_sys(&header[1])};
            ok = check_signature(dev, FERRY_CAUSE_ISLAND, island, block->args->signature, theirs);
        }
    }
    return holds_for_all(ok);
}

/* Lets this rank exit as soon as its call has ended. If a flush fails, it is the peer that lacks data. */
BLOCK_FN void flush_rails(const struct block *block)
{
    const struct ferry_dev_comm *dev = block->dev;
    for (uint32_t island = block->crew.member; island < dev->islands && block->member < dev->owners;
         island += block->crew.size)
        if (island != dev->island)
            flush_port(rail_to(block, island));
}

BLOCK_FN struct places advanced(struct places places, uint64_t bytes)
{
    places.offset += bytes;
    return places;
}

/* The steps of reduce_over_rail() without data, in which a call that only copies compares its signature. */
BLOCK_FN bool compare_over_rail(const struct block *block)
{
    bool ok = true;
    ONE_BY_ONE
    for (int step = 0; step < 2 && ok; step++)
        ok = exchange_pieces(block, 0, step == 1);
    return ok;
}

/* Reduces `bytes` in this island's `from` with the same in the other islands', into `to`. */
BLOCK_FN bool reduce_over_rail(const struct block *block, struct places to, struct places from,
                               uint64_t bytes)
{
    const struct arithmetic plain_copy = {FERRY_U8, FERRY_SUM, 0, 0};
    const struct ferry_dev_comm *dev = block->dev;
    struct arithmetic within = arithmetic_of(block);
    struct arithmetic across = within;
    within.divisor = 0;
    across.factors = 0;
    for (uint32_t island = 0; island < dev->islands; island++) {
        const struct slice piece = piece_of(block, bytes, island);
        const struct ferry_area bufs = island == dev->island ? dev->recv_bufs : dev->send_bufs;
        struct places buf =
            one_place(dev->inter_buf + rail_offset(block, bufs, island) + FERRY_SIGNATURE_BYTES);
        buf.is_wide = block->args->widens;
        if (block->members == 1 && !within.factors && !buf.is_wide)
            copy_span(place_at(&buf, 0), place_at(&from, 0) + piece.begin, piece.bytes);
        else
            ferry_reduce_span(within, buf, advanced(from, piece.begin), piece.bytes);
    }
    if (!exchange_pieces(block, bytes, false))
        return false;

    struct places recv_bufs =
        one_place(dev->inter_buf + rail_offset(block, dev->recv_bufs, 0) + FERRY_SIGNATURE_BYTES);
    recv_bufs.stride = dev->recv_bufs.part_bytes;
    recv_bufs.count = dev->islands;
    recv_bufs.is_wide = block->args->widens;
    ferry_reduce_span(across, one_place(dev->inter_buf + rail_offset(block, dev->result_bufs, dev->island)),
                      recv_bufs, piece_of(block, bytes, dev->island).bytes);
    if (!exchange_pieces(block, bytes, true))
        return false;

    for (uint32_t island = 0; island < dev->islands; island++) {
        const struct slice piece = piece_of(block, bytes, island);
        const char *result = dev->inter_buf + rail_offset(block, dev->result_bufs, island);
        if (to.count == 1)
            copy_span(place_at(&to, 0) + piece.begin, result, piece.bytes);
        else
            ferry_reduce_span(plain_copy, advanced(to, piece.begin), one_place(result), piece.bytes);
    }
    return true;
}

#endif
