/* Declares the kernels in which threads, warps or blocks each make calls of their own. */
#ifndef FERRY_TEST_CREW_KERNELS_H
#define FERRY_TEST_CREW_KERNELS_H

#include "test/conformance/kernels.h"

enum crew_kind { BY_THREAD, BY_WARP, BY_BLOCK, CREW_KINDS };

/* Each byte of a piece's source gets pattern_byte(seed, its offset), unless the seed is 0. */
FERRY_FN void fill_share(ferry_crew crew, unsigned char *base, ferry_piece piece, uint64_t seed)
{
    for (uint64_t i = crew.member; i < piece.bytes && seed != 0; i += crew.size)
        base[piece.from_offset + i] = pattern_byte(seed, piece.from_offset + i);
}

/*
 * The crews share out the pieces. For each, a crew fills the source, and with no barrier of its own makes a
 * PUT_SIGNAL or GET, or if it is a warp or a block a PUT. On a CPU, every worker is a crew.
 */
DECLARE_KERNEL(copy_by_crews)
{
    ferry_port port;
    ferry_heap heap;
    enum crew_kind kind;
    enum step_op op;
    const ferry_piece *pieces;
    uint64_t count, seed;
    int *statuses;
};

/* All workers put packets together, or else wait for them together. */
DECLARE_KERNEL(carry_packets)
{
    ferry_port port;
    bool sends;
    ferry_ref region;
    uint64_t offset;
    const void *packets; /* at that offset in this rank's memory */
    void *data;
    uint64_t bytes, timeout_ns;
    uint32_t flag;
    int *statuses;
};

#endif
