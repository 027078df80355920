/*
 * Messages between islands. A rail joins the owners with the same member number, and each of the first
 * `rail_blocks` blocks has a channel to every other island on it. Every algorithm between islands sends its
 * data through this file, so that calls can follow each other in any order:
 *
 * - A block numbers its messages over all calls. Its message n goes to every other island, with one signal,
 *   even if it has no data. It lies in slot n % FERRY_RAIL_SLOTS at both ends.
 * - A block may fill and send message n once it has awaited message n - RAIL_LAG and has finished reading it.
 *   That message shows that the slots of n are free at both ends, so there are no credits and no flushes.
 * - A call's first message carries its signature. So ranks that chose different algorithms find the mismatch.
 * - Between calls, a block has awaited and read as many messages as it has sent, and no signal is left. Its
 *   last RAIL_LAG messages may still be on their way, so nothing else may write their slots.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_RAILS_H
#define FERRY_COLLECTIVE_ALGORITHMS_RAILS_H

#include "block.h"

enum { RAIL_LAG = FERRY_RAIL_SLOTS / 2 };

BLOCK_FN const ferry_port *rail_to(const struct block *block, uint32_t island)
{
    return &block->dev->rails[block->index * block->dev->islands + island];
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

/* ---- Slots. Only owners call what follows, with all threads of the block. ---- */

/* The number of the call's first message. It is kept behind the block's counts, in a word that fused.h uses
 * if there is only one island. */
BLOCK_FN uint64_t first_message(const struct block *block)
{
    return ferry_load_sys((const uint64_t *)(kept_counts(block) + 1));
}

/* The index of `island` among the islands other than `self`. */
BLOCK_FN uint32_t index_among_others(uint32_t island, uint32_t self)
{
    return island - (island > self);
}

/* The offset of a slot's data in the inter-island buffer. The signature comes just before it. */
BLOCK_FN uint64_t slot_offset(const struct block *block, uint64_t message, bool is_inbound, uint32_t other)
{
    const uint32_t slot = (2 * block->index + is_inbound) * FERRY_RAIL_SLOTS + message % FERRY_RAIL_SLOTS;
    return part_offset(block->dev->rail_slots, slot * (block->dev->islands - 1) + other) +
           FERRY_SIGNATURE_BYTES;
}

/* Where to write the part of a message that is for `island` alone. */
BLOCK_FN char *slot_to(const struct block *block, uint64_t message, uint32_t island)
{
    const struct ferry_dev_comm *dev = block->dev;
    return dev->inter_buf + slot_offset(block, message, false, index_among_others(island, dev->island));
}

/* Where to write the part that is the same for all. It shares the first island's slot, from `at` on. */
BLOCK_FN char *slot_to_all(const struct block *block, uint64_t message, uint64_t at)
{
    return block->dev->inter_buf + slot_offset(block, message, false, 0) + at;
}

BLOCK_FN char *slot_from(const struct block *block, uint64_t message, uint32_t island)
{
    const struct ferry_dev_comm *dev = block->dev;
    return dev->inter_buf + slot_offset(block, message, true, index_among_others(island, dev->island));
}

/* The data of every island's message, in island order, with `own` for this island. Synchronises. */
BLOCK_FN struct places all_islands(const struct block *block, uint64_t message, char *own)
{
    const struct ferry_dev_comm *dev = block->dev;
    char **table = dev->rail_sources + block->index * dev->islands;
    const struct places places = {table, 0, 0, 0, dev->islands, true, false};
    synchronise();
    ONE_BY_ONE
    for (uint32_t island = block->crew.member; island < dev->islands; island += block->crew.size)
        table[island] = island == dev->island ? own : slot_from(block, message, island);
    synchronise();
    return places;
}

/* ---- Sending and awaiting ---- */

/* What one island gets: `own_bytes` from slot_to(), and `common_bytes` from slot_to_all() at `common_at`. */
struct message_parts {
    uint32_t own_bytes, common_at, common_bytes;
};

RARE_FN int put_only(const ferry_port *port, ferry_ref ref, uint64_t to, uint64_t from, uint64_t bytes)
{
    return ferry_post_to_proxy(port, ferry_post_of_copy(FERRY_OPCODE_PUT, ref, to, ref, from, bytes));
}

/* One thread calls it for each other island, after the block has synchronised. */
BLOCK_FN bool send_message(const struct block *block, uint64_t message, bool is_first, uint32_t island,
                           struct message_parts parts)
{
    const struct ferry_dev_comm *dev = block->dev;
    const uint32_t other = index_among_others(island, dev->island);
    const uint64_t to = slot_offset(block, message, true, index_among_others(dev->island, island));
    const uint64_t own = slot_offset(block, message, false, other);
    const uint64_t common = slot_offset(block, message, false, 0) + parts.common_at;
    const uint32_t header = is_first ? FERRY_SIGNATURE_BYTES : 0;
    const ferry_port *rail = rail_to(block, island);
    uint64_t last_to = to - header, last_from = own - header, last_bytes = header + parts.own_bytes;
    int status = FERRY_OK;
    if (is_first)
        *(struct ferry_signature *)(dev->inter_buf + last_from) = block->args->signature;
    if (other == 0 && parts.own_bytes == parts.common_at) {
        last_bytes += parts.common_bytes;
    } else if (parts.common_bytes > 0) {
        status = last_bytes > 0 ? put_only(rail, dev->inter_ref, last_to, last_from, last_bytes) : FERRY_OK;
        last_to = to + parts.common_at;
        last_from = common;
        last_bytes = parts.common_bytes;
    }
    if (status == FERRY_OK)
        status = put_and_signal(rail, dev->inter_ref, last_to, last_from, last_bytes);
    return status == FERRY_OK || fail_call(dev, status, FERRY_CAUSE_ISLAND, island);
}

/* Waits for the message from every other island. Synchronises, and fails too if a thread's `ok` is false. */
BLOCK_FN bool await_message(const struct block *block, uint64_t message, bool is_first, bool ok)
{
    const struct ferry_dev_comm *dev = block->dev;
    ONE_BY_ONE
    for (uint32_t island = block->crew.member; island < dev->islands && ok; island += block->crew.size) {
        if (island == dev->island)
            continue;
        ok = await_rail(dev, rail_to(block, island), island);
        if (ok && is_first) {
            const uint64_t *data = (const uint64_t *)slot_from(block, message, island);
            const struct ferry_signature theirs = {ferry_load_sys(data - 2), ferry_load_sys(data - 1)};
            ok = check_signature(dev, FERRY_CAUSE_ISLAND, island, block->args->signature, theirs);
        }
    }
    return holds_for_all(ok);
}

/* Call it after the call's last await_message(), with the number of the next call's first message. */
BLOCK_FN void keep_next_message(const struct block *block, uint64_t message)
{
    if (block->crew.member == 0)
        ferry_store_sys((uint64_t *)(kept_counts(block) + 1), message);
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

#endif
