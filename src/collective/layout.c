/* How the scratch memory and the inter-island buffer are divided. */
#include "collective/coll.h"

enum { KIB = 1 << 10, MIB = 1 << 20 };

/* A ring holds any records whose lengths add up to its own size less one record of the greatest size. */
enum {
    SHALLOW_RING = 2 * FERRY_MAX_RECORD,
    DEEP_RING = 12 * (64 * KIB + FERRY_LINE_BYTES) + FERRY_MAX_RECORD, /* for a dozen sends of 64 KiB */
    DEEPEST_RING = 10 * FERRY_MAX_RECORD,                              /* for one of 1 MiB */
    MOST_WITH_DEEPEST_RINGS = 4,
    MOST_WITH_DEEP_RINGS = 16,
};

/* Appends `parts` that fill at most `total`. */
static struct ferry_area take(uint64_t *end, uint64_t parts, uint64_t part_bytes, uint64_t total)
{
    if (parts * part_bytes > total)
        part_bytes = total / parts / FERRY_LINE_BYTES * FERRY_LINE_BYTES;
    const struct ferry_area area = {(uint32_t)*end, (uint32_t)part_bytes};
    *end += parts * part_bytes;
    return area;
}

/* Each of `ranks` has a ring for each of the others. */
static struct ferry_ring_set take_rings(uint64_t *end, uint32_t ranks, uint32_t ring_bytes, uint64_t total)
{
    return (struct ferry_ring_set){.usual = take(end, ranks - 1, ring_bytes, total), .ranks = ranks};
}

/*
 * The program's own sends get deep rings. Among many ranks, those are only for the distances that are powers
 * of two, as between neighbours and between a pipeline's stages.
 */
static struct ferry_ring_set take_deep_rings(uint64_t *end, uint32_t ranks, uint32_t channels)
{
    const bool is_deepest = ranks <= MOST_WITH_DEEPEST_RINGS && channels == 1;
    if (ranks <= MOST_WITH_DEEP_RINGS)
        return take_rings(end, ranks, is_deepest ? DEEPEST_RING : DEEP_RING, UINT32_MAX);
    struct ferry_ring_set set = take_rings(end, ranks, SHALLOW_RING, 8 * MIB);
    const uint64_t powers = 32 - (uint32_t)__builtin_clz(ranks / 2);
    set.deep = take(end, 2 * powers, DEEP_RING, UINT32_MAX);
    return set;
}

struct ferry_area ferry_layout_ring(const struct ferry_ring_set *set, uint32_t sender, uint32_t receiver)
{
    const uint32_t ahead = (receiver + set->ranks - sender) % set->ranks;
    const uint32_t distance = MIN(ahead, set->ranks - ahead);
    const bool is_deep = set->deep.part_bytes > 0 && (distance & (distance - 1)) == 0;
    const struct ferry_area area = is_deep ? set->deep : set->usual;
    const uint32_t part = is_deep ? 2 * (uint32_t)__builtin_ctz(distance) + (ahead > distance) : ahead - 1;
    return (struct ferry_area){area.offset + part * area.part_bytes, area.part_bytes};
}

static void take_fifo_words(ferry_coll *coll, uint64_t *end, uint32_t members, enum ferry_purpose purpose)
{
    struct ferry_p2p_layout *p2p = &coll->p2p[purpose];
    const uint64_t channels = p2p->areas.channels = (uint32_t)ferry_clamp(32 / members, 1, coll->blocks);
    p2p->areas.words = take(end, members * channels * FERRY_P2P_WORDS, FERRY_LINE_BYTES, MIB);
}

static void take_island_fifos(ferry_coll *coll, uint64_t *end, uint32_t members, enum ferry_purpose purpose)
{
    struct ferry_p2p_layout *p2p = &coll->p2p[purpose];
    const uint64_t channels = p2p->areas.channels;
    p2p->areas.packets =
        take(end, (uint64_t)members * FERRY_PACKET_BUFS, ferry_coll_is_on_gpu(coll) ? 16 * KIB : 0, MIB);
    p2p->areas.more_rings = take(end, (members - 1) * (channels - 1), SHALLOW_RING, UINT32_MAX);
    p2p->in_island = purpose == FERRY_FOR_CALLER ? take_deep_rings(end, members, p2p->areas.channels)
                                                 : take_rings(end, members, SHALLOW_RING, 8 * MIB);
}

uint64_t ferry_layout_scratch(ferry_coll *coll, uint32_t members)
{
    struct ferry_dev_comm *dev = &coll->dev;
    const bool is_whole = members == dev->size;
    const bool on_gpu = ferry_coll_is_on_gpu(coll);
    const uint64_t blocks = coll->blocks;
    uint64_t end = FERRY_LINE_BYTES; /* for the abort words */

    dev->counts = take(&end, blocks, FERRY_LINE_BYTES, MIB);
    take_fifo_words(coll, &end, members, FERRY_FOR_CALLER);
    if (!is_whole)
        take_fifo_words(coll, &end, members, FERRY_FOR_COLLECTIVE);
    coll->local_bytes = end;
    dev->headers = take(&end, 2 * blocks * members, on_gpu ? FERRY_HEADER_BYTES : FERRY_LINE_BYTES, 2 * MIB);
    take_island_fifos(coll, &end, members, FERRY_FOR_CALLER);
    if (!is_whole)
        take_island_fifos(coll, &end, members, FERRY_FOR_COLLECTIVE);
    /* The longest one shot fills 4 MiB, and a block's least share of it 2 KiB. */
    dev->packets = take(&end, 2 * blocks * members, is_whole ? 16 * KIB : 0,
                        ferry_clamp(2 * blocks * members * 2 * KIB, 4 * MIB, 16 * MIB));
    /* These are the team's extension. A CPU's two should stay in its cache. */
    coll->scratch_bufs_bytes = 0;
    const uint64_t buf_bytes = is_whole && dev->is_on_host ? 128 * KIB : on_gpu ? 512 * KIB : 256 * KIB;
    dev->scratch_bufs =
        take(&coll->scratch_bufs_bytes, 2 * blocks, buf_bytes, is_whole ? 32 * MIB : 12 * MIB);
    return end;
}

/*
 * Fewer blocks have longer messages. Islands of one rank load nothing from other GPUs, and need few. A slot
 * must hold a widened vector for each member without a rail.
 */
static void take_rail_slots(ferry_coll *coll, uint64_t *end)
{
    enum { ALL_SLOTS = 12 * MIB, LEAST_SLOT = 2 * KIB, BLOCKS_OF_A_LONE_RANK = 8, WIDEST_VECTOR = 64 };
    struct ferry_dev_comm *dev = &coll->dev;
    const uint64_t slots = 2 * FERRY_RAIL_SLOTS * (uint64_t)(dev->islands - 1);
    const uint64_t least = LEAST_SLOT + (uint64_t)(coll->largest_island - dev->owners) * WIDEST_VECTOR;
    const uint64_t most_blocks =
        MIN(coll->blocks, coll->largest_island > 1 ? UINT32_MAX : BLOCKS_OF_A_LONE_RANK);
    coll->rail_blocks = (uint32_t)ferry_clamp(ALL_SLOTS / (slots * least), 1, most_blocks);
    /* The data starts at a line, except among many thousands of islands. */
    const uint64_t room = MIN(ALL_SLOTS / (coll->rail_blocks * slots), 256 * KIB);
    const uint64_t grain = room < FERRY_LINE_BYTES ? sizeof(ferry_vector) : FERRY_LINE_BYTES;
    dev->rail_slots = (struct ferry_area){(uint32_t)*end + FERRY_LINE_BYTES - FERRY_SIGNATURE_BYTES,
                                          (uint32_t)(room / grain * grain)};
    *end += FERRY_LINE_BYTES +
            ferry_round_up(coll->rail_blocks * slots * dev->rail_slots.part_bytes, FERRY_LINE_BYTES);
}

uint64_t ferry_layout_inter(ferry_coll *coll)
{
    struct ferry_dev_comm *dev = &coll->dev;
    uint64_t end = FERRY_LINE_BYTES; /* for the abort words */
    take_rail_slots(coll, &end);
    const uint64_t first_ring = end;
    coll->p2p[FERRY_FOR_CALLER].between_islands = take_deep_rings(&end, dev->size, 1);
    coll->p2p[FERRY_FOR_COLLECTIVE].between_islands = take_rings(&end, dev->size, 2 * SHALLOW_RING, 8 * MIB);
    for (int purpose = 0; purpose < FERRY_PURPOSES; purpose++)
        coll->p2p[purpose].areas.sender_offset = (uint32_t)(end - first_ring);
    return end + (end - first_ring);
}
