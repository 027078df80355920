/*
 * The ring of a p2p channel. It holds records: a line with a header, and then a chunk of a transfer. Where a
 * record starts depends only on the earlier ones, so a receive of the wrong size still finds the header.
 *
 * A position has the number of records so far in its upper bits, so it only grows. Below that are a bit that
 * flips with each lap, and the line at which the next record starts.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_RINGS_H
#define FERRY_COLLECTIVE_ALGORITHMS_RINGS_H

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

BLOCK_FN bool has_room(uint64_t position, uint64_t freed, uint32_t length)
{
    return ((position ^ freed) & RING_LAP) == 0 || ring_offset(position) + length <= ring_offset(freed);
}

#endif
