/*
 * An allreduce with one network hop. The ranks of a rail send each other their islands' whole slices, and
 * each reduces them all, in island order. A shot is one message of rails.h, and a usual call has only one.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_ONE_SHOT_RAILS_H
#define FERRY_COLLECTIVE_ALGORITHMS_ONE_SHOT_RAILS_H

#include "rails.h"

/* Both are by island. */
struct shots_shared {
    char *partials[FERRY_MAX_SHOT_ISLANDS];
    ferry_ticket flushes[FERRY_MAX_SHOT_ISLANDS];
};

/* Each thread has its own. */
struct shots {
    struct shots_shared *shared;
    uint64_t message;
    uint64_t abort_flag; /* that other islands had set when the call began; only thread 0 has it */
};

/* Whether this rank's input is its island's partial result as it stands. */
BLOCK_FN bool sends_its_input(const struct block *block)
{
    return block->members == 1 && !block->args->widens && block->reduction != FERRY_PREMULTIPLIED_SUM;
}

/* If it fails, the ticket is one that is complete from the start. */
RARE_FN ferry_ticket begin_flush(const ferry_port *port)
{
    const struct ferry_post flush = ferry_post_of(FERRY_OPCODE_FLUSH);
    ferry_ticket ticket = {0};
    if (ferry_post_rest(port, &flush, FERRY_REST_ALL, &ticket) != FERRY_OK)
        ticket.position = port->first_position;
    return ticket;
}

RARE_FN void await_flush(const ferry_port *port, ferry_ticket ticket)
{
    if (ticket.position != port->first_position)
        ferry_ticket_wait(port, ticket);
}

/* Writes this island's partial result for the peers, and lists where all islands' will lie. */
BLOCK_FN void prepare_shot(const struct block *block, const struct shots *shots, struct places from,
                           uint64_t bytes)
{
    const struct ferry_dev_comm *dev = block->dev;
    char *slot = slot_to_all(block, shots->message, 0);
    struct places to = one_place(slot);
    struct arithmetic within = arithmetic_of(block);
    /* The slot may be in host memory, so the input is quicker to read again. */
    char *own = sends_its_input(block) && from.offset % sizeof(ferry_vector) == 0 ? place_at(&from, 0) : slot;
    ONE_BY_ONE
    for (uint32_t island = block->crew.member; island < dev->islands; island += block->crew.size)
        shots->shared->partials[island] =
            island == dev->island ? own : slot_from(block, shots->message, island);
    if (block->crew.member == 0)
        *(struct ferry_signature *)(slot - FERRY_SIGNATURE_BYTES) = block->args->signature;
    to.is_wide = block->args->widens;
    within.divisor = 0;
    if (sends_its_input(block))
        copy_span(slot, place_at(&from, 0), bytes);
    else
        ferry_reduce_span(within, to, from, bytes);
}

/*
 * All islands get the same signature and data, so each takes one trigger, and over tcp one system call. The
 * flush that lets a rank exit begins here, so that it is under way while the peers' shots come in.
 */
BLOCK_FN bool exchange_shots(const struct block *block, const struct shots *shots, uint64_t bytes,
                             bool flushes)
{
    const struct ferry_dev_comm *dev = block->dev;
    const uint64_t from = slot_offset(block, shots->message, false, 0);
    const uint32_t widening = block->args->widens ? 4 / ferry_element_bytes(block->type) : 1;
    bool ok = holds_for_all(handle_abort(dev, shots->abort_flag, FERRY_CAUSE_NONE, 0));
    ONE_BY_ONE
    for (uint32_t island = block->crew.member; island < dev->islands && ok; island += block->crew.size) {
        if (island == dev->island)
            continue;
        const uint64_t to = slot_offset(block, shots->message, true, index_among_others(dev->island, island));
        const int status =
            put_and_signal(rail_to(block, island), dev->inter_ref, to - FERRY_SIGNATURE_BYTES,
                           from - FERRY_SIGNATURE_BYTES, FERRY_SIGNATURE_BYTES + widening * bytes);
        ok = status == FERRY_OK || fail_call(dev, status, FERRY_CAUSE_ISLAND, island);
        if (ok && flushes)
            shots->shared->flushes[island] = begin_flush(rail_to(block, island));
    }
    return await_message(block, shots->message, false, ok);
}

BLOCK_FN bool check_shot(const struct block *block, const struct shots *shots, uint32_t island)
{
    const uint64_t *data = (const uint64_t *)slot_from(block, shots->message, island);
    const struct ferry_signature theirs = {ferry_load_sys(data - 2), ferry_load_sys(data - 1)};
    return check_signature(block->dev, FERRY_CAUSE_ISLAND, island, block->args->signature, theirs);
}

/* Reduces `bytes` in this island's `from` with the same in the other islands', into `to`. */
BLOCK_FN bool run_shot(const struct block *block, const struct shots *shots, struct places to,
                       struct places from, uint64_t bytes, bool is_last)
{
    const struct ferry_dev_comm *dev = block->dev;
    const struct places partials = {shots->shared->partials, 0, 0, 0, dev->islands, true,
                                    block->args->widens};
    struct arithmetic across = arithmetic_of(block);
    bool ok = true;
    prepare_shot(block, shots, from, bytes);
    if (!exchange_shots(block, shots, bytes, is_last && dev->survives_exits))
        return false;
    /*
     * A mismatch leaves the output undefined, so the signatures are read together with the data, not ahead of
     * it. The last threads do that, since a short call leaves them idle.
     */
    ONE_BY_ONE
    for (uint32_t island = block->crew.size - 1 - block->crew.member; island < dev->islands && ok;
         island += block->crew.size)
        ok = island == dev->island || check_shot(block, shots, island);
    across.factors = 0;
    ferry_reduce_span(across, to, partials, bytes);
    return holds_for_all(ok);
}

/* Each owner reduces a slice of the members' scratch buffers, and stores the result in all of them. */
BLOCK_FN bool run_shot_round(struct block *block, const struct shots *shots, uint64_t at, uint64_t bytes)
{
    const struct ferry_coll_args *args = block->args;
    const struct ferry_dev_comm *dev = block->dev;
    const bool is_direct = sends_its_input(block);
    const struct slice own = slice_of(bytes, dev->owners, block->member, FERRY_LINE_BYTES);
    const uint64_t buf = part_offset(dev->scratch_bufs, 2 * block->index);
    struct places from = one_place(args->input + at), to = one_place(args->output + at);
    if (!is_direct) {
        from = to = all_members(block, block->shared->scratch, buf + own.begin, 0);
        copy_span(dev->scratch.own + buf, args->input + at, bytes);
        if (!barrier(block))
            return false;
    }
    if (block->member < dev->owners && !run_shot(block, shots, to, from, own.bytes, at + bytes == block->end))
        return false;
    if (is_direct)
        return true;
    if (!barrier(block))
        return false;
    copy_span(args->output + at, dev->scratch.own + buf, bytes);
    synchronise(); /* before the next round fills the buffer */
    return true;
}

/* If a flush fails, it is the peer that lacks data. */
BLOCK_FN void end_shots(const struct block *block, const struct shots *shots)
{
    const struct ferry_dev_comm *dev = block->dev;
    keep_next_message(block, shots->message);
    ONE_BY_ONE
    for (uint32_t island = block->crew.member; dev->survives_exits && island < dev->islands;
         island += block->crew.size)
        if (island != dev->island)
            await_flush(rail_to(block, island), shots->shared->flushes[island]);
}

BLOCK_FN bool run_one_shot_on_rails(struct block *block, struct shots_shared *shared)
{
    const struct ferry_dev_comm *dev = block->dev;
    /* In flight together with the loads of enter(). A rank that has failed has left its shot behind. */
    struct shots shots = {shared, first_message(block),
                          block->crew.member == 0 ? ferry_load_sys((const uint64_t *)dev->inter_buf) : 0};
    uint64_t at = block->begin;
    if (!enter(block) || (!sends_its_input(block) && !holds_for_all(exchange_headers(block, block->crew))))
        return false;
    end_round(block);
    ONE_BY_ONE
    do {
        const uint64_t bytes = least_of(block->end - at, block->args->round_bytes);
        if (!run_shot_round(block, &shots, at, bytes))
            return false;
        shots.message++;
        at += bytes;
    } while (at < block->end);
    if (block->member < dev->owners)
        end_shots(block, &shots);
    return leave(block);
}

#endif
