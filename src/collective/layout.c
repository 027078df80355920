/* How the scratch memory and the far memory are divided. Together they stay under 64 MiB. */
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
    struct ferry_coll_ground *ground = &coll->ground;
    const bool is_whole = members == ground->size;
    const bool on_gpu = ferry_coll_is_on_gpu(coll);
    const uint64_t blocks = coll->blocks;
    uint64_t end = FERRY_LINE_BYTES; /* of the alarm */
    ground->strands = (uint32_t)ferry_clamp(32 / members, 1, blocks);
    const uint64_t strands = (uint64_t)members * ground->strands;

    ground->counts = take(&end, blocks, FERRY_LINE_BYTES, MIB);
    ground->greetings =
        take(&end, 2 * blocks * members, on_gpu ? FERRY_GREETING_BYTES : FERRY_LINE_BYTES, 2 * MIB);
    ground->pipe_words = take(&end, strands * FERRY_PIPE_WORDS, FERRY_LINE_BYTES, MIB);
    ground->pipe_slots = take(&end, strands * FERRY_PIPE_SLOTS, 128 * KIB, 8 * MIB);
    ground->pipe_packets = take(&end, (uint64_t)members * FERRY_PIPE_SLOTS, on_gpu ? 16 * KIB : 0, MIB);
    ground->packets = take(&end, 2 * blocks * members, is_whole ? 16 * KIB : 0, 16 * MIB);
    /* A CPU's two stages should stay in its cache. */
    ground->stages = take(&end, 2 * blocks, on_gpu ? 512 * KIB : 256 * KIB, is_whole ? 32 * MIB : 12 * MIB);
    return end;
}

uint64_t ferry_layout_far(ferry_coll *coll)
{
    struct ferry_coll_ground *ground = &coll->ground;
    const uint64_t boxes = (uint64_t)coll->blocks * ground->islands;
    uint64_t end = FERRY_LINE_BYTES; /* of the alarm */
    ground->outboxes = take(&end, boxes, 512 * KIB, 4 * MIB);
    ground->inboxes = take(&end, boxes, 512 * KIB, 4 * MIB);
    ground->results = take(&end, boxes, 512 * KIB, 4 * MIB);
    ground->far_pipe_slots = take(&end, 2 * (uint64_t)ground->size * FERRY_PIPE_SLOTS, 256 * KIB, 16 * MIB);
    return end;
}
