/* How the scratch memory and the inter-island buffer are divided. */
#include "collective/coll.h"

enum { KIB = 1 << 10, MIB = 1 << 20 };

/* A rank takes less than 64 MiB, and a GPU allocates in grains. */
enum { GRAIN = 2 * MIB, MOST_BYTES = 64 * MIB - GRAIN };

/* Beyond this many ranks, even the shortest rings between islands leave little room for the rest. */
enum { HUGE_JOB = 4096, BLOCKS_IN_HUGE_JOB = 4 };

/* A ring holds any records whose lengths add up to its own size less one record of the greatest size. */
enum {
    SHALLOW_RING = 2 * FERRY_MAX_RECORD,
    LEAST_RING = 4 * FERRY_LINE_BYTES,
    LONG_SEND = 64 * KIB + FERRY_LINE_BYTES,
    DEEP_RING = 12 * LONG_SEND + FERRY_MAX_RECORD, /* for a dozen sends of 64 KiB */
    DEEPEST_RING = 10 * FERRY_MAX_RECORD,          /* for one of 1 MiB */
    MOST_WITH_DEEPEST_RINGS = 4,
    MOST_WITH_DEEP_RINGS = 16,
    CPU_STRIPES = 4, /* they gain nothing on one thread, but CPU ranks keep the same protocol */
};

/* Dense packets are for islands up to this size. All their parts have room for 32 full blocks. */
enum { MOST_WITH_DENSE = 8, ALL_DENSE_PARTS = 64 * (64 * KIB + MOST_WITH_DENSE * FERRY_LINE_BYTES) };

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
    return (struct ferry_ring_set){.usual = take(end, ranks - 1, MIN(ring_bytes, FERRY_MAX_RING), total),
                                   .ranks = ranks};
}

/* How many of the ranks that are less than `ahead` ahead of one are a power of two away, either way round. */
static uint32_t deep_rings_before(uint32_t ranks, uint32_t ahead)
{
    uint32_t count = 0;
    for (uint32_t distance = 1; 2 * distance <= ranks; distance *= 2)
        count += (uint32_t)(distance < ahead) + (2 * distance < ranks && ranks - distance < ahead);
    return count;
}

/*
 * The program's own sends get deep rings. Among many ranks, those are only for the distances that are powers
 * of two, as between neighbours and between a pipeline's stages.
 */
static struct ferry_ring_set take_deep_rings(uint64_t *end, uint32_t ranks, uint32_t extra_bytes,
                                             uint64_t usual_total)
{
    const bool is_deepest = ranks <= MOST_WITH_DEEPEST_RINGS && extra_bytes == 0;
    if (ranks <= MOST_WITH_DEEP_RINGS)
        return take_rings(end, ranks, is_deepest ? DEEPEST_RING : DEEP_RING + extra_bytes, UINT32_MAX);
    /* The pairs with a deep ring need no other. */
    uint64_t unused = *end;
    struct ferry_ring_set set = take_rings(&unused, ranks, SHALLOW_RING, usual_total);
    *end += (uint64_t)(ranks - 1 - deep_rings_before(ranks, ranks)) * set.usual.part_bytes;
    const uint64_t powers = 32 - (uint32_t)__builtin_clz(ranks / 2);
    set.deep = take(end, 2 * powers, DEEP_RING, UINT32_MAX);
    return set;
}

static bool is_power_of_two_apart(uint32_t ahead, uint32_t ranks)
{
    const uint32_t distance = MIN(ahead, ranks - ahead);
    return (distance & (distance - 1)) == 0;
}

struct ferry_area ferry_layout_ring(const struct ferry_ring_set *set, uint32_t sender, uint32_t receiver)
{
    const uint32_t ahead = (receiver + set->ranks - sender) % set->ranks;
    const uint32_t distance = MIN(ahead, set->ranks - ahead);
    const bool is_deep = set->deep.part_bytes > 0 && is_power_of_two_apart(ahead, set->ranks);
    const struct ferry_area area = is_deep ? set->deep : set->usual;
    const uint32_t skipped = set->deep.part_bytes > 0 ? deep_rings_before(set->ranks, ahead) : 0;
    const uint32_t part =
        is_deep ? 2 * (uint32_t)__builtin_ctz(distance) + (ahead > distance) : ahead - 1 - skipped;
    return (struct ferry_area){area.offset + part * area.part_bytes, area.part_bytes};
}

/* A FIFO has a channel for each block that can help, if all members' still fit in one launch. */
static uint32_t count_channels(const ferry_coll *coll, uint32_t members)
{
    const uint64_t most =
        ferry_clamp(coll->blocks * FERRY_CHANNELS_OF_A_BLOCK / 4 / members, 1, 1 + FERRY_MOST_STRIPES);
    if (!ferry_coll_is_on_gpu(coll))
        return 1 + CPU_STRIPES;
    return coll->blocks == 1 ? 1 : (uint32_t)MIN(1 + coll->blocks, most);
}

static void take_fifo_words(ferry_coll *coll, uint64_t *end, uint32_t members, enum ferry_purpose purpose)
{
    struct ferry_p2p_layout *p2p = &coll->p2p[purpose];
    p2p->areas.channels = count_channels(coll, members);
    p2p->areas.words = take(end, (uint64_t)members * FERRY_P2P_WORDS,
                            ferry_round_up(p2p->areas.channels * sizeof(uint64_t), FERRY_LINE_BYTES), MIB);
}

/*
 * What a small island adds to each ring for the stripes of long sends, less the room for their words. With
 * several islands, a collective's sends within one need only keep up with those over the network.
 */
static uint32_t extra_ring_bytes(const ferry_coll *coll, uint32_t members, enum ferry_purpose purpose)
{
    const uint32_t all_rings = coll->dev.size > HUGE_JOB ? 1 : purpose == FERRY_FOR_CALLER ? 32 : 8;
    return (uint32_t)(ferry_clamp(all_rings / members, 1, coll->blocks) - 1) * (SHALLOW_RING - KIB);
}

/* What the usual rings of one purpose may take together. */
static uint64_t island_rings_bytes(const ferry_coll *coll, uint32_t members)
{
    return members == coll->dev.size ? 8 * MIB : coll->dev.size > HUGE_JOB ? MIB : 4 * MIB;
}

static void take_island_fifos(ferry_coll *coll, uint64_t *end, uint32_t members, enum ferry_purpose purpose)
{
    struct ferry_p2p_layout *p2p = &coll->p2p[purpose];
    const uint32_t extra_bytes = extra_ring_bytes(coll, members, purpose);
    const bool is_huge = coll->dev.size > HUGE_JOB;
    const uint64_t total = island_rings_bytes(coll, members);
    p2p->areas.packets =
        take(end, (uint64_t)members * FERRY_PACKET_BUFS, ferry_coll_is_on_gpu(coll) ? 16 * KIB : 0, MIB);
    p2p->in_island = purpose == FERRY_FOR_CALLER && !is_huge
                         ? take_deep_rings(end, members, extra_bytes, total)
                         : take_rings(end, members, SHALLOW_RING + extra_bytes, total);
}

/* A part holds a block's share, and among more than two members a copy of one slice from each too. */
static uint64_t dense_part_bytes(const ferry_coll *coll, uint32_t members)
{
    if (members != coll->dev.size || members < 2 || members > MOST_WITH_DENSE ||
        !ferry_coll_is_on_gpu(coll) || coll->dev.is_on_host)
        return 0;
    const uint64_t slice_bytes =
        ferry_round_up(ferry_divide_up(FERRY_DENSE_BLOCK_BYTES, members), FERRY_LINE_BYTES);
    return FERRY_DENSE_BLOCK_BYTES + (members == 2 ? 0 : members * slice_bytes);
}

uint64_t ferry_layout_scratch(ferry_coll *coll, uint32_t members)
{
    struct ferry_dev_comm *dev = &coll->dev;
    const bool is_whole = members == dev->size;
    const bool on_gpu = ferry_coll_is_on_gpu(coll);
    const uint64_t blocks = coll->blocks =
        MIN(coll->blocks, dev->size > HUGE_JOB ? BLOCKS_IN_HUGE_JOB : UINT32_MAX);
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
    const uint64_t team_bytes = ferry_round_up(end + FERRY_TEAM_FLAG_BYTES(members) + 16 * KIB, GRAIN);
    coll->scratch_bufs_bytes = 0;
    const uint64_t buf_bytes = is_whole && dev->is_on_host ? 128 * KIB : on_gpu ? 512 * KIB : 256 * KIB;
    dev->scratch_bufs = take(&coll->scratch_bufs_bytes, 2 * blocks, buf_bytes,
                             is_whole ? MIN(32 * MIB, MOST_BYTES - team_bytes) : 12 * MIB);
    coll->dense = take(&coll->scratch_bufs_bytes, 2 * blocks, dense_part_bytes(coll, members),
                       MIN(ALL_DENSE_PARTS, MOST_BYTES - team_bytes - coll->scratch_bufs_bytes));
    coll->island_bytes = team_bytes + ferry_round_up(coll->scratch_bufs_bytes, GRAIN);
    return end;
}

enum { ALL_SLOTS = 12 * MIB };

/*
 * Fewer blocks have longer messages, so the proxy has fewer to post. A few blocks stay as long as they can,
 * for their copies and because each takes one NIC. Islands of one rank load nothing from other GPUs, and need
 * few. A slot also holds a widened vector for each member without a rail.
 */
static uint32_t count_rail_blocks(const ferry_coll *coll, uint64_t slots)
{
    enum { LEAST_SLOT = 8 * KIB, WIDEST_VECTOR = 64 };
    enum { FEW_BLOCKS = 4, BLOCKS_OF_A_LONE_RANK = 8 };
    const uint64_t for_railless = (uint64_t)(coll->largest_island - coll->dev.owners) * WIDEST_VECTOR;
    const uint32_t few = MAX(coll->inter.connections, FEW_BLOCKS);
    const uint64_t long_slot = coll->largest_island > 1 ? 24 * KIB : 128 * KIB;
    uint32_t blocks = MIN(coll->blocks, coll->largest_island > 1 ? UINT32_MAX : BLOCKS_OF_A_LONE_RANK);
    while (blocks > 1 &&
           ALL_SLOTS / (slots * blocks) < for_railless + (blocks >= 2 * few ? long_slot : LEAST_SLOT))
        blocks /= 2;
    return MAX(blocks, 1);
}

static void take_rail_slots(ferry_coll *coll, uint64_t *end)
{
    struct ferry_dev_comm *dev = &coll->dev;
    const uint64_t slots = 2 * FERRY_RAIL_SLOTS * (uint64_t)(dev->islands - 1);
    coll->rail_blocks = count_rail_blocks(coll, slots);
    /* The other blocks never use scratch buffers. */
    dev->scratch_bufs.part_bytes =
        (uint32_t)(coll->scratch_bufs_bytes / 2 / coll->rail_blocks / FERRY_LINE_BYTES * FERRY_LINE_BYTES);
    /* The data starts at a line, except among many thousands of islands. */
    const uint64_t room = MIN(ALL_SLOTS / slots / coll->rail_blocks, 256 * KIB);
    const uint64_t grain = room < FERRY_LINE_BYTES ? sizeof(ferry_vector) : FERRY_LINE_BYTES;
    dev->rail_slots = (struct ferry_area){(uint32_t)*end + FERRY_LINE_BYTES - FERRY_SIGNATURE_BYTES,
                                          (uint32_t)(room / grain * grain)};
    *end += FERRY_LINE_BYTES +
            ferry_round_up(coll->rail_blocks * slots * dev->rail_slots.part_bytes, FERRY_LINE_BYTES);
}

/* ---- The rings between islands, which get what the rest has left ---- */

/* The first of these that fits is taken. Speed goes first, and then the room for sends that are not received.
 */
static const struct ring_sizes {
    uint32_t long_sends;        /* that a deep ring holds */
    uint32_t send_buf_bytes;    /* but no more than the ring, and no less than a record */
    uint32_t usual, collective; /* for all ranks' rings together */
} ring_sizes[] = {
    {12, DEEPEST_RING, 8 * MIB, 8 * MIB},
    {12, 512 * KIB, 8 * MIB, 8 * MIB},
    {12, 512 * KIB, 8 * MIB, 4 * MIB},
    {12, 256 * KIB, 8 * MIB, 4 * MIB},
    {12, 0, 8 * MIB, 4 * MIB},
    {12, 0, 4 * MIB, 4 * MIB},
    {12, 0, 2 * MIB, 4 * MIB},
    {8, 0, 2 * MIB, 4 * MIB},
    {4, 0, 2 * MIB, 4 * MIB},
    {2, 0, 2 * MIB, 2 * MIB},
    {0, 0, MIB, MIB},
};

static bool is_remote(const ferry_coll *coll, uint32_t rank, uint32_t behind)
{
    return coll->coords[(rank + coll->dev.size - behind) % coll->dev.size].island !=
           coll->coords[rank].island;
}

/* The most ranks on other islands that are a power of two away from one rank. */
static uint32_t most_deep_peers(const ferry_coll *coll)
{
    const uint32_t ranks = coll->dev.size;
    uint32_t most = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        uint32_t peers = 0;
        for (uint32_t distance = 1; 2 * distance <= ranks; distance *= 2)
            peers += (uint32_t)is_remote(coll, rank, distance) +
                     (2 * distance < ranks && is_remote(coll, rank, ranks - distance));
        most = MAX(most, peers);
    }
    return most;
}

struct ferry_area ferry_layout_inter_ring(const ferry_coll *coll, const struct ferry_ring_set *set,
                                          uint32_t sender, uint32_t receiver)
{
    const uint32_t ahead = (receiver + set->ranks - sender) % set->ranks;
    const bool has_deep = set->deep.part_bytes > 0;
    const bool is_deep = has_deep && is_power_of_two_apart(ahead, set->ranks);
    struct ferry_area ring = is_deep ? set->deep : set->usual;
    for (uint32_t nearer = 1; nearer < ahead; nearer++)
        if (is_remote(coll, receiver, nearer) &&
            (has_deep && is_power_of_two_apart(nearer, set->ranks)) == is_deep)
            ring.offset += ring.part_bytes;
    return ring;
}

static uint32_t share_of_rings(uint32_t ranks, uint32_t total, uint32_t most)
{
    return (uint32_t)ferry_clamp(total / MAX(ranks - 1, 1) / FERRY_LINE_BYTES * FERRY_LINE_BYTES, LEAST_RING,
                                 most);
}

/* The lengths of a purpose's usual and deep rings. It may have no deep ones. */
static struct ferry_ring_set ring_lengths(uint32_t ranks, enum ferry_purpose purpose,
                                          const struct ring_sizes *sizes)
{
    const uint32_t deep = sizes->long_sends * LONG_SEND + FERRY_MAX_RECORD;
    struct ferry_ring_set set = {.ranks = ranks};
    if (purpose == FERRY_FOR_COLLECTIVE) {
        set.usual.part_bytes = share_of_rings(ranks, sizes->collective, 2 * SHALLOW_RING);
    } else if (ranks <= MOST_WITH_DEEP_RINGS && sizes->long_sends > 0) {
        set.usual.part_bytes = ranks <= MOST_WITH_DEEPEST_RINGS ? DEEPEST_RING : deep;
    } else {
        set.usual.part_bytes = share_of_rings(ranks, sizes->usual, SHALLOW_RING);
        set.deep.part_bytes = sizes->long_sends > 0 ? deep : 0;
    }
    return set;
}

static uint32_t send_buf_bytes(uint32_t ring_bytes, const struct ring_sizes *sizes)
{
    return (uint32_t)ferry_clamp(sizes->send_buf_bytes, FERRY_RECORD_BYTES(ring_bytes), ring_bytes);
}

static void take_inter_fifos(ferry_coll *coll, uint64_t *end, enum ferry_purpose purpose,
                             const struct ring_sizes *sizes, uint32_t deep_peers)
{
    struct ferry_p2p_layout *p2p = &coll->p2p[purpose];
    struct ferry_ring_set *rings = &p2p->between_islands;
    const uint32_t peers = coll->dev.size - coll->dev.owners;
    *rings = p2p->send_bufs = ring_lengths(coll->dev.size, purpose, sizes);
    rings->usual = take(end, peers, rings->usual.part_bytes, UINT32_MAX);
    rings->deep = take(end, deep_peers, rings->deep.part_bytes, UINT32_MAX);
    const uint64_t lines = (*end - rings->usual.offset) / FERRY_LINE_BYTES;
    p2p->send_bufs.usual = take(end, peers, send_buf_bytes(rings->usual.part_bytes, sizes), UINT32_MAX);
    p2p->send_bufs.deep = take(end, deep_peers, send_buf_bytes(rings->deep.part_bytes, sizes), UINT32_MAX);
    p2p->lengths =
        take(end, 1, ferry_round_up(lines * sizeof(uint16_t), FERRY_LINE_BYTES), UINT32_MAX).offset;
}

uint64_t ferry_layout_inter(ferry_coll *coll, uint64_t most_island_bytes)
{
    uint64_t end = FERRY_LINE_BYTES; /* for the abort words */
    take_rail_slots(coll, &end);
    const uint64_t others = most_island_bytes + ferry_round_up(ferry_inter_table_bytes(coll), GRAIN);
    const uint64_t first_ring = end;
    const uint32_t deep_peers = most_deep_peers(coll);
    for (size_t i = 0; i == 0 || (i < FERRY_COUNT(ring_sizes) && others + end > MOST_BYTES); i++) {
        end = first_ring;
        for (enum ferry_purpose purpose = 0; purpose < FERRY_PURPOSES; purpose++)
            take_inter_fifos(coll, &end, purpose, &ring_sizes[i], deep_peers);
    }
    return end;
}

uint32_t ferry_layout_least_record(const ferry_coll *coll)
{
    const uint32_t members = coll->largest_island;
    const uint32_t in_island = (uint32_t)island_rings_bytes(coll, members) / MAX(members - 1, 1);
    const uint32_t ring_bytes =
        MIN(in_island, coll->p2p[FERRY_FOR_COLLECTIVE].between_islands.usual.part_bytes);
    return FERRY_RECORD_BYTES(ring_bytes);
}
