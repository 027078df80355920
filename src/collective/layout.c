/* How the scratch memory and the inter-island buffer are divided. Together they stay under 64 MiB. */
#include "collective/coll.h"

enum { KIB = 1 << 10, MIB = 1 << 20 };

/* Appends `parts` that fill at most `total`. */
static struct ferry_area take(uint64_t *end, uint64_t parts, uint64_t part_bytes, uint64_t total)
{
    if (parts * part_bytes > total)
        part_bytes = total / parts / FERRY_LINE_BYTES * FERRY_LINE_BYTES;
    const struct ferry_area area = {(uint32_t)*end, (uint32_t)part_bytes};
    *end += parts * part_bytes;
    return area;
}

uint64_t ferry_layout_scratch(ferry_coll *coll, uint32_t members)
{
    struct ferry_dev_comm *dev = &coll->dev;
    const bool is_whole = members == dev->size;
    const bool on_gpu = ferry_coll_is_on_gpu(coll);
    const uint64_t blocks = coll->blocks;
    uint64_t end = FERRY_LINE_BYTES; /* for the abort words */
    dev->p2p_channels = (uint32_t)ferry_clamp(32 / members, 1, blocks);
    const uint64_t chans = (uint64_t)members * dev->p2p_channels;

    dev->counts = take(&end, blocks, FERRY_LINE_BYTES, MIB);
    dev->headers = take(&end, 2 * blocks * members, on_gpu ? FERRY_HEADER_BYTES : FERRY_LINE_BYTES, 2 * MIB);
    dev->p2p_words = take(&end, chans * FERRY_P2P_WORDS, FERRY_LINE_BYTES, MIB);
    dev->p2p_slots = take(&end, chans * FERRY_P2P_SLOTS, 128 * KIB, 8 * MIB);
    dev->p2p_packets = take(&end, (uint64_t)members * FERRY_P2P_SLOTS, on_gpu ? 16 * KIB : 0, MIB);
    dev->packets = take(&end, 2 * blocks * members, is_whole ? 16 * KIB : 0, 16 * MIB);
    /* A CPU's two scratch buffers should stay in its cache. */
    dev->scratch_bufs =
        take(&end, 2 * blocks, on_gpu ? 512 * KIB : 256 * KIB, is_whole ? 32 * MIB : 12 * MIB);
    return end;
}

uint64_t ferry_layout_inter(ferry_coll *coll)
{
    struct ferry_dev_comm *dev = &coll->dev;
    const uint64_t bufs = (uint64_t)coll->blocks * dev->islands;
    uint64_t end = FERRY_LINE_BYTES; /* for the abort words */
    dev->send_bufs = take(&end, bufs, 512 * KIB, 4 * MIB);
    dev->recv_bufs = take(&end, bufs, 512 * KIB, 4 * MIB);
    dev->result_bufs = take(&end, bufs, 512 * KIB, 4 * MIB);
    dev->inter_slots = take(&end, 2 * (uint64_t)dev->size * FERRY_P2P_SLOTS, 256 * KIB, 16 * MIB);
    return end;
}
