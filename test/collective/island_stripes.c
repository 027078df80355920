/*
 * Runs sends and receives on CPU ranks as a GPU does: with its rings and stripes, and with a thread for each
 * block. The linker sends the library's calls that lay out the scratch memory and run the blocks here.
 */
#include <pthread.h>
#include <stdlib.h>

#include "collective/algorithms/p2p.h"
#include "collective/coll.h"
#include "test/collective/sweeps.h"

enum { KIB = 1 << 10, MIB = 1 << 20, GPU_BLOCKS = 32, MOST_THREADS = 3 };

static _Thread_local uint32_t channels_of_last_call;

static uint64_t lay_out_for_gpu(ferry_coll *coll, uint32_t members);

WRAPPER(uint64_t, ferry_layout_scratch, ferry_coll *coll, uint32_t members)
{
    const ferry_coll on_cpu = *coll;
    const uint64_t bytes = lay_out_for_gpu(coll, members);
    coll->side = on_cpu.side;
    coll->blocks = on_cpu.blocks;
    coll->p2p[FERRY_FOR_CALLER].areas.packets.part_bytes = 0; /* a CPU has no packets */
    return bytes;
}

static uint64_t lay_out_for_gpu(ferry_coll *coll, uint32_t members)
{
    coll->side = FERRY_SIDE_KERNEL;
    coll->blocks = GPU_BLOCKS;
    return __real_ferry_layout_scratch(coll, members);
}

struct cpu_block {
    const struct ferry_exchange_args *args;
    uint32_t index, count;
    bool ok;
    pthread_t thread;
};

static void *run_block(void *given)
{
    struct cpu_block *block = given;
    struct ferry_p2p_channel *chans = harness_alloc(FERRY_CHANNELS_IN(block->args), sizeof(*chans));
    block->ok = run_exchange(block->args, chans, (ferry_crew){0, 1}, block->index, block->count);
    free(chans);
    return NULL;
}

/* The two ends of a transfer have different numbers of blocks. */
WRAPPER(bool, ferry_exchange_on_cpu, const struct ferry_exchange_args *args, struct ferry_p2p_channel *chans)
{
    struct cpu_block blocks[MOST_THREADS];
    const uint32_t count = MIN(MOST_THREADS - args->dev.rank % 2, FERRY_CHANNELS_IN(args));
    bool ok = true;
    (void)chans;
    channels_of_last_call = FERRY_CHANNELS_IN(args);
    for (uint32_t i = 0; i < count; i++) {
        blocks[i] = (struct cpu_block){.args = args, .index = i, .count = count};
        CHECK(pthread_create(&blocks[i].thread, NULL, run_block, &blocks[i]) == 0);
    }
    for (uint32_t i = 0; i < count; i++) {
        CHECK(pthread_join(blocks[i].thread, NULL) == 0);
        ok &= blocks[i].ok;
    }
    return ok;
}

TEST_RANKS(blocks_share_every_kind_of_group, 3)
{
    struct fixture fixture = fixture_open(rank, (struct setup){0});
    if (!TEST_IS_SANITIZED)
        sweep_transfers(&fixture);
    sweep_long_transfers(&fixture);
    fixture_close(&fixture);
}

TEST_RANKS(blocks_finish_what_a_rank_has_sent_before_its_abort_and_drop_the_rest, 3)
{
    check_long_transfers_survive_an_abort(rank);
}

TEST_RANKS(only_fifos_with_a_long_transfer_take_more_channels, 3)
{
    struct fixture fixture = fixture_open(rank, (struct setup){0});
    unsigned char *data = fixture_arena(&fixture, IN_PLAIN);
    const ferry_transfer transfers[] = {{1, false, data, MIB}, {2, false, data, KIB}};
    if (rank->id == 0)
        CHECK_OK(ferry_coll_exchange(fixture.coll, transfers, 2, NULL));
    else
        CHECK_OK(ferry_coll_recv(fixture.coll, 0, data, transfers[rank->id - 1].bytes, NULL));
    CHECK_EQUAL(channels_of_last_call, rank->id == 0 ? 33 : rank->id == 1 ? 32 : 1);
    fixture_close(&fixture);
}

/* ---- The rings of islands that are too large to start here ---- */

static int compare_offsets(const void *one, const void *other)
{
    const struct ferry_area *a = one, *b = other;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

/* Wherever a record starts in an empty ring, there is room for it, and its slots stay within the ring. */
static void check_records_fit(uint32_t ring_bytes, uint32_t channels)
{
    uint64_t position = 0;
    for (uint64_t turn = 0; turn < 50; turn++) {
        const uint64_t bytes = 128 * KIB + scramble(ring_bytes, turn) % (2 * (uint64_t)ring_bytes);
        const struct striping striping = striping_of(bytes, ring_bytes, channels);
        if (striping.stripes == 0)
            return;
        const uint64_t next = position_after_stripes(position, bytes, striping, ring_bytes);
        CHECK(striping.stripes < channels && is_free_up_to(position, next, position));
        CHECK(ring_offset(next) + FERRY_RECORD_BYTES(ring_bytes) <= ring_bytes);
        const uint32_t record = ring_offset(position);
        for (uint32_t slot = 0; slot < 2 * striping.stripes && (uint64_t)slot * striping.chunk_bytes < bytes;
             slot++) {
            const uint32_t at = chunk_offset(record, slot, striping.chunk_bytes, ring_bytes);
            CHECK(at + striping.chunk_bytes <= (at > record ? ring_bytes : record));
        }
        position = next;
    }
}

TEST(in_an_island_of_any_size_rings_lie_apart_and_neighbours_get_many_blocks)
{
    for (uint32_t members = 2; members <= FERRY_MAX_ISLAND; members++) {
        ferry_coll coll = {.dev.size = members};
        struct ferry_area rings[FERRY_MAX_ISLAND];
        const uint64_t end = lay_out_for_gpu(&coll, members);
        const struct ferry_p2p_layout *p2p = &coll.p2p[FERRY_FOR_CALLER];
        for (uint32_t sender = 1; sender < members; sender++)
            rings[sender - 1] = ferry_layout_ring(&p2p->in_island, sender, 0);
        CHECK(striping_of(4 * MIB, rings[0].part_bytes, p2p->areas.channels).stripes >=
              (members <= 72 ? 13 : 7));
        CHECK(2 * members * p2p->areas.channels <= GPU_BLOCKS * FERRY_CHANNELS_OF_A_BLOCK);
        qsort(rings, members - 1, sizeof(*rings), compare_offsets);
        for (uint32_t i = 0; i + 1 < members; i++) {
            CHECK(rings[i].offset + rings[i].part_bytes <= (i + 2 < members ? rings[i + 1].offset : end));
            check_records_fit(rings[i].part_bytes, p2p->areas.channels);
        }
    }
}
