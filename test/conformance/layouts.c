/* Tests strided and list copies, as puts and as gets. */
#include <stdlib.h>
#include <string.h>

#include "test/conformance/memory_kinds.h"

/* Each rank takes the step and flushes. Afterwards the peer's data has arrived too. */
static void exchange(const struct rank *rank, ferry_channel *channel, struct step step)
{
    struct step steps[] = {step, {.op = FLUSH}};
    barrier(rank);
    CHECK_OK(take_steps(rank, channel, steps, 2));
    barrier(rank);
}

static void check_strided(const struct rank *rank, ferry_channel *channel, struct buffer to, size_t bytes,
                          struct step step)
{
    unsigned char *image = harness_alloc(bytes, 1);
    for (uint64_t block = 0; block < step.strides.blocks; block++)
        for (uint64_t i = 0; i < step.bytes; i++)
            image[step.to_offset + block * step.strides.to_stride + i] = pattern_byte(
                1 + (uint64_t)rank->peer, step.from_offset + block * step.strides.from_stride + i);
    fill(to.base, bytes, 0);
    exchange(rank, channel, step);
    CHECK_EQUAL(first_difference(to.base, image, bytes), bytes);
    free(image);
}

TEST_RANKS(a_strided_copy_moves_its_blocks_and_leaves_the_gaps, 2)
{
    enum { BYTES = 16384 };
    const struct step layouts[] = {
        {.to_offset = 48,
         .from_offset = 16,
         .bytes = 32,
         .strides = {20, 64, 96}}, /* a gap before the first */
        {.to_offset = 13,
         .from_offset = 7,
         .bytes = 100,
         .strides = {30, 100, 100}},                                              /* contiguous after it */
        {.to_offset = 4, .from_offset = 8, .bytes = 12, .strides = {17, 12, 40}}, /* gathered */
        {.to_offset = 1, .from_offset = 2, .bytes = 3, .strides = {19, 801, 3}},  /* scattered */
        {.to_offset = 8, .from_offset = 5, .bytes = 9, .strides = {6, 11, 0}},    /* one block, repeated */
        {.to_offset = BYTES - 5, .bytes = 5, .strides = {1, UINT64_MAX, UINT64_MAX}},
        {.to_offset = BYTES, .from_offset = BYTES, .bytes = 5, .strides = {0, 8, 8}},
    };
    ferry_channel *channel = open_to(rank, rank->peer);
    FOR_EACH_KIND (kind) {
        const struct buffer to = share(rank, allocate(rank, kind, BYTES), BYTES);
        const struct buffer from = share_data(rank, BYTES);
        fill(from.base, BYTES, 1 + (uint64_t)rank->id);
        for (size_t i = 0; i < 2 * sizeof(layouts) / sizeof(layouts[0]); i++) {
            struct step step = layouts[i / 2];
            step.op = i % 2 ? GET_STRIDED : PUT_STRIDED;
            step.to = to.ref;
            step.from = from.ref;
            check_strided(rank, channel, to, BYTES, step);
        }
        CHECK_OK(ferry_region_release(to.region));
        deallocate(rank, kind, to.base, BYTES);
    }
}

static void outgrow_the_backlog(struct rank *rank)
{
    enum { PARTS = 5000, BYTES = 16 * PARTS };
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer to = share_data(rank, BYTES);
    const struct buffer from = share_data(rank, BYTES);
    const struct buffer list =
        share(rank, alloc_host(rank, 1 + PARTS * sizeof(ferry_piece)), 1 + PARTS * sizeof(ferry_piece));
    unsigned char *image = harness_alloc(BYTES, 1);
    fill(from.base, BYTES, 1 + (uint64_t)rank->id);
    check_strided(rank, channel, to, BYTES,
                  (struct step){.op = PUT_STRIDED, to.ref, from.ref, .bytes = 8, .strides = {PARTS, 16, 8}});

    for (uint64_t i = 0; i < PARTS; i++) {
        const ferry_piece piece = {16 * (PARTS - 1 - i), 15 * i, i % 17};
        memcpy(list.base + 1 + i * sizeof(piece), &piece, sizeof(piece));
        for (uint64_t j = 0; j < piece.bytes; j++)
            image[piece.to_offset + j] = pattern_byte(1 + (uint64_t)rank->peer, piece.from_offset + j);
    }
    for (enum step_op op = PUT_LIST; op <= GET_LIST; op++) {
        fill(to.base, BYTES, 0);
        exchange(rank, channel,
                 (struct step){op, to.ref, from.ref, .list = list.ref, .from_offset = 1, .bytes = PARTS});
        CHECK_EQUAL(first_difference(to.base, image, BYTES), BYTES);
    }
    free(image);
}

TEST(one_trigger_may_have_more_parts_than_the_backlog_holds)
{
    ferry_options options = suite_options();
    options.fifo_size = 2;
    run_ranks(2, &options, outgrow_the_backlog);
}

/* After the signal, the peer may overwrite the memory that was read. */
TEST_RANKS(a_signal_is_ordered_after_the_gets_before_it, 2)
{
    enum { BYTES = 4 << 20 };
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, BYTES);
    fill(data.base, BYTES, rank->id == 1 ? 3 : 0);
    barrier(rank);
    if (rank->id == 0) {
        struct step steps[] = {
            {.op = GET, data.ref, data.ref, .bytes = BYTES}, {.op = SIGNAL}, {.op = FLUSH}};
        CHECK_OK(take_steps(rank, channel, steps, 3));
        CHECK(holds(data.base, BYTES, 3, 0));
    } else {
        CHECK_OK(DO(channel, WAIT, .value = 1));
        fill(data.base + BYTES - 64, 64, 0);
    }
}
