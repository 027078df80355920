/*
 * The ring of a p2p channel. It holds records: a line with a header, and then a chunk of a transfer. Where a
 * record starts depends only on the earlier ones, so a receive of the wrong size still finds the header.
 *
 * A position has the number of records so far in its upper bits, so it only grows. Below that are a bit that
 * flips with each lap, and the line at which the next record starts.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_RINGS_H
#define FERRY_COLLECTIVE_ALGORITHMS_RINGS_H

#include <assert.h>

#include "platform.h"

enum { RING_LAP = 1 << 15, RING_RECORD = 1 << 16 };

/* The words of a record's header. */
enum { RECORD_TRANSFER_BYTES };

BLOCK_FN uint64_t records_before(uint64_t position)
{
    return position / RING_RECORD;
}

BLOCK_FN uint32_t ring_offset(uint64_t position)
{
    return (uint32_t)position % RING_LAP * FERRY_LINE_BYTES;
}

BLOCK_FN uint32_t record_length(uint32_t chunk_bytes)
{
    return (chunk_bytes + 2 * FERRY_LINE_BYTES - 1) / FERRY_LINE_BYTES * FERRY_LINE_BYTES;
}

/* A new lap starts once the rest of the ring might be too short for a record. */
BLOCK_FN uint64_t position_after(uint64_t position, uint32_t length, uint32_t ring_bytes)
{
    const uint64_t next = position + RING_RECORD + length / FERRY_LINE_BYTES;
    return ring_offset(next) + FERRY_RECORD_BYTES(ring_bytes) <= ring_bytes
               ? next
               : (next ^ RING_LAP) / RING_LAP * RING_LAP;
}

static_assert(FERRY_MAX_RING < RING_LAP * FERRY_LINE_BYTES, "a position holds any offset");

BLOCK_FN bool has_room(uint64_t position, uint64_t freed, uint32_t length)
{
    return ((position ^ freed) & RING_LAP) == 0 || ring_offset(position) + length <= ring_offset(freed);
}

/*
 * A long transfer within an island is one striped record: a header, and then slots of one chunk each. A slot
 * that would cross the end of the ring starts a new lap. The chunks go round the stripes, and each stripe
 * takes its two slots in turn. So the record fills the ring at most, and stripes need not wait for each
 * other.
 */

enum { SLOTS_OF_A_STRIPE = 2, LEAST_STRIPED_CHUNK = 32 << 10 };

struct striping {
    uint32_t stripes, chunk_bytes; /* both 0 if the transfer goes as ordinary records */
};

/* It depends only on what both ends know. One slot's worth of the ring may be lost at its end. */
BLOCK_FN struct striping striping_of(uint64_t bytes, uint32_t ring_bytes, uint32_t channels)
{
    struct striping striping = {0, 0};
    if (bytes <= FERRY_MAX_RECORD - FERRY_LINE_BYTES ||
        ring_bytes < 2 * FERRY_LINE_BYTES + LEAST_STRIPED_CHUNK)
        return striping;
    const uint32_t room = ring_bytes - FERRY_LINE_BYTES;
    const uint32_t most =
        (uint32_t)least_of(channels - 1, (room / LEAST_STRIPED_CHUNK - 1) / SLOTS_OF_A_STRIPE);
    if (most < 2)
        return striping;
    const uint32_t part = (uint32_t)least_of(bytes, ring_bytes);
    const uint32_t lines = (uint32_t)least_of((part - 1) / (most * FERRY_LINE_BYTES) + 1,
                                              room / ((SLOTS_OF_A_STRIPE * most + 1) * FERRY_LINE_BYTES));
    striping.chunk_bytes = lines * FERRY_LINE_BYTES > LEAST_STRIPED_CHUNK ? lines * FERRY_LINE_BYTES
                                                                          : (uint32_t)LEAST_STRIPED_CHUNK;
    striping.stripes = (uint32_t)least_of(most, (part - 1) / striping.chunk_bytes + 1);
    return striping;
}

/* Of a slot of the striped record at offset `record`. */
BLOCK_FN uint32_t chunk_offset(uint32_t record, uint32_t slot, uint32_t chunk_bytes, uint32_t ring_bytes)
{
    const uint32_t first = record + FERRY_LINE_BYTES;
    const uint32_t in_this_lap = (ring_bytes - first) / chunk_bytes;
    return slot < in_this_lap ? first + slot * chunk_bytes : (slot - in_this_lap) * chunk_bytes;
}

BLOCK_FN uint64_t position_after_stripes(uint64_t position, uint64_t bytes, struct striping striping,
                                         uint32_t ring_bytes)
{
    const uint32_t record = ring_offset(position);
    const uint32_t last_slot =
        (uint32_t)least_of(SLOTS_OF_A_STRIPE * striping.stripes - 1,
                           ((uint32_t)least_of(bytes, ring_bytes) - 1) / striping.chunk_bytes);
    const uint32_t end =
        chunk_offset(record, last_slot, striping.chunk_bytes, ring_bytes) + striping.chunk_bytes;
    if (end > record)
        return position_after(position, end - record, ring_bytes);
    return ((position + RING_RECORD) ^ RING_LAP) / RING_LAP * RING_LAP + end / FERRY_LINE_BYTES;
}

/* Whether all from `position` up to `next` is free. A ring with nothing in it has room for any record. */
BLOCK_FN bool is_free_up_to(uint64_t position, uint64_t next, uint64_t freed)
{
    const int laps_ahead = !!((position ^ freed) & RING_LAP) + !!((next ^ position) & RING_LAP);
    return laps_ahead == 0 || (laps_ahead == 1 && ring_offset(next) <= ring_offset(freed));
}

#endif
