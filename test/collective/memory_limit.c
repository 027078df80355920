/* Tests that a coll takes less than 64 MiB in a job of any shape. Most are too large to start, so it lays
 * them out. */
#include <stdio.h>
#include <stdlib.h>

#include "collective/plan/steps.h"
#include "test/collective/fixture.h"

enum { KIB = 1 << 10, MIB = 1 << 20, GPU_GRAIN = 2 * MIB, MOST_JOB = 16384 };

struct shape_of_job {
    uint32_t ranks, island_size; /* the last island has what is left */
    uint32_t blocks, nics;
};

/* As on a GPU of the first island. It follows islands.c, and the sum that ferry_coll_query() makes. */
static uint64_t lay_out(ferry_coll *coll, struct shape_of_job job)
{
    static struct ferry_island_coords coords[MOST_JOB];
    const uint32_t members = MIN(job.ranks, job.island_size);
    const uint32_t islands = (job.ranks + members - 1) / members;
    const uint32_t smallest = job.ranks - (islands - 1) * members;
    *coll = (ferry_coll){.side = FERRY_SIDE_KERNEL,
                         .blocks = islands > 1 ? MIN(job.blocks, 16) : job.blocks,
                         .coords = coords,
                         .largest_island = members,
                         .dev = {.size = job.ranks, .islands = islands, .owners = smallest},
                         .inter.connections = job.nics};
    for (uint32_t rank = 0; rank < job.ranks; rank++)
        coords[rank] = (struct ferry_island_coords){.island = rank / members, .member = rank % members};
    ferry_layout_scratch(coll, smallest);
    const uint64_t of_smallest = coll->island_bytes;
    ferry_layout_scratch(coll, members);
    const uint64_t island_bytes = MAX(of_smallest, coll->island_bytes);
    if (islands == 1)
        return island_bytes;
    const uint64_t inter_bytes = ferry_layout_inter(coll, island_bytes);
    return island_bytes + ferry_round_up(inter_bytes, GPU_GRAIN) +
           ferry_round_up(ferry_inter_table_bytes(coll), GPU_GRAIN);
}

static void check_limit(struct shape_of_job job)
{
    ferry_coll coll;
    const uint64_t bytes = lay_out(&coll, job);
    if (bytes >= 64 * MIB)
        fprintf(stderr, "%u ranks in islands of %u, with %u blocks and %u NICs, take %u MiB\n", job.ranks,
                job.island_size, job.blocks, job.nics, (unsigned)(bytes / MIB));
    CHECK(bytes < 64 * MIB);
    if (job.ranks > job.island_size && job.island_size > 1)
        CHECK(ferry_layout_least_record(&coll) <=
              FERRY_RECORD_BYTES(coll.p2p[FERRY_FOR_COLLECTIVE].in_island.usual.part_bytes));
    /* What is left must still do for the calls that need most. Uneven islands may have to go by roots. */
    for (uint8_t kind = 0; kind <= FERRY_ALLGATHER && job.ranks > job.island_size; kind++) {
        struct ferry_plan plan = {.args = {.bytes = MIB, .kind = kind, .type = FERRY_E4M3}};
        const bool has_parts = kind == FERRY_REDUCE_SCATTER || kind == FERRY_ALLGATHER;
        ferry_hierarchical_shape(&coll, 1, &plan);
        CHECK(!plan.goes_by_roots || (has_parts && job.ranks % job.island_size != 0));
    }
}

TEST(scratch_memory_stays_under_64_mib_in_jobs_of_every_size)
{
    static const uint32_t island_sizes[] = {1, 2, 3, 4, 8, 15, 16, 17, 32, 64, 72, FERRY_MAX_ISLAND};
    static const uint32_t large[] = {144,  255,  256,  576,          1024,    2049,
                                     4096, 4097, 8192, MOST_JOB - 1, MOST_JOB};
    for (uint32_t ranks = 1; ranks <= FERRY_MAX_ISLAND; ranks++)
        for (uint32_t blocks = 1; blocks <= 128; blocks *= 2)
            check_limit((struct shape_of_job){ranks, ranks, blocks, 1});
    for (size_t i = 0; i < COUNT_OF(island_sizes); i++) {
        for (uint32_t ranks = 2; ranks <= 130; ranks++)
            check_limit((struct shape_of_job){ranks, island_sizes[i], 32, 8});
        for (size_t j = 0; j < COUNT_OF(large); j++)
            check_limit((struct shape_of_job){large[j], island_sizes[i], 32, 8});
    }
}

/* The data in a message of a long f32 allreduce, with four NICs for each GPU. */
static uint32_t message_bytes(uint32_t islands, uint32_t island_size)
{
    struct ferry_plan plan = {.args = {.bytes = 1 << 30, .type = FERRY_F32}};
    ferry_coll coll;
    lay_out(&coll, (struct shape_of_job){islands * island_size, island_size, 32, 4});
    ferry_hierarchical_shape(&coll, coll.rail_blocks, &plan);
    CHECK((uint64_t)2 * coll.rail_blocks * coll.dev.scratch_bufs.part_bytes <= coll.scratch_bufs_bytes);
    return plan.args.pieces.message_bytes;
}

TEST(messages_between_many_islands_have_the_lengths_that_the_docs_give)
{
    for (uint32_t island_size = 1; island_size <= 8; island_size *= 2)
        for (uint32_t islands = 2; islands <= 193; islands++)
            CHECK(message_bytes(islands, island_size) >= (islands <= 17 ? 23 : 7) * KIB);
}

/* For sends of 64 KiB from the last rank of the first island to the next rank. */
static void check_room(uint32_t ranks, uint32_t island_size, uint32_t long_sends)
{
    ferry_coll coll;
    lay_out(&coll, (struct shape_of_job){ranks, island_size, 32, 8});
    const uint32_t ring_bytes = ferry_layout_inter_ring(&coll, &coll.p2p[FERRY_FOR_CALLER].between_islands,
                                                        island_size - 1, island_size)
                                    .part_bytes;
    const uint32_t room = (ring_bytes - FERRY_RECORD_BYTES(ring_bytes)) / (64 * KIB + FERRY_LINE_BYTES);
    if (room < long_sends)
        fprintf(stderr, "%u ranks in islands of %u have room for %u sends\n", ranks, island_size, room);
    CHECK(room >= long_sends);
}

TEST(unreceived_sends_have_the_room_that_the_docs_give)
{
    static const struct {
        uint32_t most_ranks, largest_island, long_sends;
    } rows[] = {{256, 8, 12}, {1024, 8, 8}, {4096, 8, 4}, {1024, 72, 2}};
    for (uint32_t ranks = 2; ranks <= 16; ranks++)
        for (uint32_t island_size = 1; island_size < ranks; island_size++)
            check_room(ranks, island_size, ranks % island_size == 0 || island_size <= 8 ? 12 : 4);
    check_room(32, 16, 12);
    check_room(144, 72, 12);
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        for (uint32_t size = 1; size <= rows[i].largest_island; size = size == 64 ? 72 : 2 * size)
            for (uint32_t islands = rows[i].most_ranks / size; islands > 1; islands -= islands / 16 + 1)
                check_room(islands * size, size, rows[i].long_sends);
}
