#include "proxy/run.h"

#include "proxy/flow.h"

#define EXTENT (((uint64_t)1 << FERRY_EXTENT_BITS) - 1)

/* The entry that the trigger has just made or joined, if a run can follow it. */
static const struct ferry_work *leader_of(const struct ferry_proxy_channel *channel,
                                          const struct ferry_slot *trigger)
{
    const struct ferry_work *last = channel->last;
    if (ferry_unpack_opcode(trigger) != FERRY_OPCODE_PUT || (trigger->word[3] & EXTENT) == 0 ||
        channel->failure != FERRY_OK)
        return NULL;
    return last->stage ? NULL : last;
}

/* Stops at the first slot that is anything else, and leaves that to be taken the long way. */
static unsigned collect(struct ferry_ring *ring, const struct ferry_work *leader, uint64_t longest,
                        ferry_piece *pieces, uint64_t *total)
{
    const uint64_t mask = ((uint64_t)1 << ring->fifo.shift) - 1;
    const uint64_t tag = ferry_lap_tag(ring->tail, ring->fifo.shift);
    const uint64_t to_lap_end = mask + 1 - (ring->tail & mask);
    /* What is the same in all of them, with the lap tag. Only the extents are left after an XOR with this. */
    const uint64_t header = ring->trigger->word[0] | tag;
    const uint64_t low_id = (ring->trigger->word[2] & ~EXTENT) | tag;
    const uint64_t high_id = (ring->trigger->word[3] & ~EXTENT) | tag;
    const uint64_t to_bytes = leader->to->memory.bytes;
    const uint64_t from_bytes = leader->from->memory.bytes;
    const struct ferry_slot *slot = &ring->far->slots[ring->tail & mask];
    const ferry_piece *end = pieces + (to_lap_end < FERRY_RUN_PIECES ? to_lap_end : FERRY_RUN_PIECES);
    uint64_t next_to = leader->op.to_offset + leader->op.bytes;
    uint64_t sum = 0;
    ferry_piece *piece = pieces;
    for (; piece < end && __atomic_load_n(&slot->word[0], __ATOMIC_ACQUIRE) == header; piece++, slot++) {
        /* [slot-ready] A stale word has the top bit set here, and another region's id some other high bits.
         */
        const uint64_t to = __atomic_load_n(&slot->word[1], __ATOMIC_ACQUIRE) ^ tag;
        const uint64_t from = __atomic_load_n(&slot->word[2], __ATOMIC_ACQUIRE) ^ low_id;
        const uint64_t bytes = __atomic_load_n(&slot->word[3], __ATOMIC_ACQUIRE) ^ high_id;
        /* One that may continue the last is left to be joined. */
        if (bytes - 1 >= longest || (to | from) > EXTENT || to + bytes > to_bytes ||
            from + bytes > from_bytes || to == next_to)
            break;
        *piece = (ferry_piece){to, from, bytes};
        next_to = to + bytes;
        sum += bytes;
    }
    *total = sum;
    return (unsigned)(piece - pieces);
}

unsigned ferry_run_take(struct ferry_proxy_channel *channel, struct ferry_ring *ring)
{
    struct ferry_proxy_connection *connection = channel->connection;
    const struct ferry_work *leader = leader_of(channel, ring->trigger);
    ferry_piece *pieces = leader ? ferry_run_borrow(&connection->runs) : NULL;
    if (!pieces)
        return 0;
    struct ferry_move move = {.kind = FERRY_OP_RUN, .to = leader->to, .from = leader->from, .pieces = pieces};
    const unsigned count = collect(ring, leader, connection->link->longest_in_run, pieces, &move.bytes);
    if (count == 0) {
        ferry_run_give_back(&connection->runs, pieces);
        return 0;
    }
    move.value = count;
    ferry_flow_transfer(channel, &move);
    connection->lane->counters.transport_ops += count - 1;
    ring->tail += count;
    return count;
}
