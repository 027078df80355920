/* Tests puts and gets by warps, blocks and many threads at once, and packets on a port. */
#include <stdlib.h>
#include <string.h>

#include "test/conformance/crew_kernels.h"
#include "test/conformance/ranks.h"

enum { MOST_WORKERS = 192, MOST_PIECES = 256, HALF = 3 << 19 };

/* Sources lie in the region's first half, and destinations in the second. */
struct copies {
    ferry_channel *channel;
    struct buffer data;
    ferry_piece *pieces;
    uint64_t count, end, bytes;
    int *statuses;
};

static struct copies set_up(const struct rank *rank)
{
    return (struct copies){.channel = open_to(rank, rank->peer),
                           .data = share_with_workers(rank, 2 * (size_t)HALF),
                           .pieces = alloc_host(rank, MOST_PIECES * sizeof(ferry_piece)),
                           .statuses = alloc_host(rank, MOST_WORKERS * sizeof(int))};
}

static struct shape shape_of_crews(void)
{
    return suite.gpu_posts ? (struct shape){true, 2, MOST_WORKERS / 2} : (struct shape){false, 1, 3};
}

static void run_and_expect(const struct kernel *kernel, const void *arguments, int *statuses, int expected)
{
    const struct shape shape = shape_of_crews();
    for (unsigned id = 0; id < MOST_WORKERS; id++)
        statuses[id] = FERRY_AGAIN;
    launch_run(kernel, shape, arguments);
    for (unsigned id = 0; id < shape.blocks * shape.threads; id++)
        CHECK_STATUS(statuses[id], expected);
}

static void run_copies(const struct copies *copies, enum crew_kind kind, enum step_op op, uint64_t seed,
                       int expected)
{
    const struct copy_by_crews_arguments arguments = {ferry_channel_port(copies->channel),
                                                      ferry_region_heap(copies->data.region),
                                                      kind,
                                                      op,
                                                      copies->pieces,
                                                      copies->count,
                                                      seed,
                                                      copies->statuses};
    CHECK(arguments.heap.base == copies->data.base);
    run_and_expect(&copy_by_crews_kernel, &arguments, copies->statuses, expected);
}

static void plan_piece(struct copies *copies, uint64_t bytes, uint64_t to_shift, uint64_t from_shift)
{
    CHECK(copies->count < MOST_PIECES && copies->end + bytes + 32 <= HALF);
    copies->pieces[copies->count++] =
        (ferry_piece){HALF + copies->end + to_shift, copies->end + from_shift, bytes};
    copies->end += (bytes + 47) / 16 * 16;
    copies->bytes += bytes;
}

/* The pieces have arrived from the peer, and no byte between them has changed. */
static void check_pieces(const struct copies *copies, uint64_t seed)
{
    unsigned char *image = harness_alloc(copies->end, 1);
    for (const ferry_piece *piece = copies->pieces; piece < copies->pieces + copies->count; piece++)
        for (uint64_t i = 0; i < piece->bytes; i++)
            image[piece->to_offset - HALF + i] = pattern_byte(seed, piece->from_offset + i);
    CHECK_EQUAL(first_difference(copies->data.base + HALF, image, copies->end), copies->end);
    free(image);
}

/* Both ranks make the planned copies, which ends the plan. Returns what went direct. */
static uint64_t copy_and_check(const struct rank *rank, struct copies *copies, enum crew_kind kind,
                               enum step_op op)
{
    const uint64_t seed = 1 + 2 * (copies->bytes % 50 + op + kind);
    ferry_channel_counters before, after;
    fill(copies->data.base, copies->end, op == GET ? seed + (uint64_t)rank->id : 0);
    fill(copies->data.base + HALF, copies->end, 0);
    /* After this, no worker has to wait for another to learn that nothing is outstanding. */
    CHECK_OK(DO(copies->channel, FLUSH));
    CHECK_OK(ferry_channel_counters_query(copies->channel, &before));
    barrier(rank);
    run_copies(copies, kind, op, op == GET ? 0 : seed + (uint64_t)rank->id, FERRY_OK);
    if (op == PUT)
        CHECK_OK(DO(copies->channel, SIGNAL));
    CHECK_OK(DO(copies->channel, op == GET ? FLUSH : WAIT, .value = op == PUT ? 1 : copies->count));
    check_pieces(copies, seed + (uint64_t)rank->peer);
    CHECK_OK(DO(copies->channel, FLUSH));
    barrier(rank);
    CHECK_STATUS(DO(copies->channel, POLL, .value = 1), FERRY_AGAIN);
    CHECK_OK(ferry_channel_counters_query(copies->channel, &after));
    CHECK_EQUAL(after.completed.bytes - before.completed.bytes, copies->bytes);
    copies->count = copies->end = copies->bytes = 0;
    return after.direct.bytes - before.direct.bytes;
}

static const uint64_t shifts[][2] = {{0, 0}, {3, 3}, {8, 0}, {1, 2}};

TEST_RANKS(a_warp_or_a_block_puts_and_gets_any_size_at_any_alignment, 2)
{
    static const uint64_t short_sizes[] = {0, 1, 8, 15, 16, 100, 512};
    static const uint64_t long_sizes[] = {4096, 14336, 16385, 131073};
    static const enum step_op ops[] = {PUT, PUT_SIGNAL, GET};
    struct copies copies = set_up(rank);
    for (enum crew_kind kind = BY_WARP; kind < CREW_KINDS; kind++)
        for (size_t op = 0; op < COUNT_OF(ops); op++) {
            for (size_t i = 0; i < 4 * COUNT_OF(short_sizes); i++)
                plan_piece(&copies, short_sizes[i / 4], shifts[i % 4][0], shifts[i % 4][1]);
            check_direct(copies.channel, copy_and_check(rank, &copies, kind, ops[op]) > 0, true);

            /* A post that goes through the proxy takes those after it along, so these come in order of size.
             */
            for (size_t i = 0; i < 4 * COUNT_OF(long_sizes); i++)
                plan_piece(&copies, long_sizes[i / 4], shifts[i % 4][0], shifts[i % 4][1]);
            copy_and_check(rank, &copies, kind, ops[op]);
        }
}

/* On the direct path, the lanes of a warp pool such copies, in a way that depends on their mean size. */
TEST_RANKS(threads_that_post_together_each_get_their_own_copy, 2)
{
    static const uint64_t means[] = {8, 65, 200, 1024, 2048};
    struct copies copies = set_up(rank);
    unsigned seed = 1;
    for (size_t i = 0; i < 2 * COUNT_OF(means); i++) {
        const uint64_t mean = means[i / 2];
        /* The last warp is not full. */
        for (int piece = 0; piece < 4 * 32 + 11; piece++) {
            const uint64_t bytes = piece < 32 ? mean : (uint64_t)rand_r(&seed) % (2 * mean);
            const uint64_t shift = piece < 64 ? 0 : (uint64_t)rand_r(&seed) % 16;
            plan_piece(&copies, bytes, shift, bytes <= 512 && piece % 2 ? 0 : shift);
        }
        check_direct(copies.channel, copy_and_check(rank, &copies, BY_THREAD, i % 2 ? GET : PUT_SIGNAL) > 0,
                     true);
    }
}

TEST_RANKS(a_lone_threads_put_is_whole_at_every_short_size, 2)
{
    static const uint64_t sizes[] = {48, 64, 80, 128, 511, 576, 1024, 1111, 4096};
    struct copies copies = set_up(rank);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        plan_piece(&copies, sizes[i], i % 2 * 5, i % 2 * 5);
        check_direct(copies.channel, copy_and_check(rank, &copies, BY_THREAD, PUT_SIGNAL), sizes[i]);
    }
}

TEST_RANKS(a_bad_range_from_a_warp_or_a_block_moves_nothing_and_fails_the_channel, 1)
{
    struct copies copies = set_up(rank);
    fill(copies.data.base, 256, 1);
    for (int i = 0; i < 4; i++) {
        const enum step_op op = i % 2 ? GET : PUT_SIGNAL;
        copies.channel = open_to(rank, 0);
        copies.count = 1;
        copies.pieces[0] = (ferry_piece){HALF, 0, 256};
        run_copies(&copies, i < 2 ? BY_WARP : BY_BLOCK, op, 0, FERRY_OK);
        copies.pieces[0].to_offset = 2 * HALF - 240;
        run_copies(&copies, i < 2 ? BY_WARP : BY_BLOCK, op, 0, FERRY_OK);
        CHECK_STATUS(DO(copies.channel, FLUSH), FERRY_ERR_TRIGGER);
        CHECK_FAILS(ferry_channel_status(copies.channel), FERRY_ERR_TRIGGER, "runs past its destination");
        CHECK(holds(copies.data.base + 2 * (size_t)HALF - 240, 240, 0, 0));
    }
}

TEST_RANKS(every_thread_of_a_crew_hears_that_its_port_is_of_another_version, 1)
{
    const struct copies copies = set_up(rank);
    struct copy_by_crews_arguments arguments = {.port = ferry_channel_port(copies.channel),
                                                .heap = ferry_region_heap(copies.data.region),
                                                .op = PUT_SIGNAL,
                                                .pieces = copies.pieces,
                                                .count = MOST_PIECES,
                                                .statuses = copies.statuses};
    arguments.port.fifo.key += 1U << 8;
    for (arguments.kind = BY_THREAD; arguments.kind < CREW_KINDS; arguments.kind++)
        run_and_expect(&copy_by_crews_kernel, &arguments, copies.statuses, FERRY_ERR_PORT);
    CHECK_OK(DO(copies.channel, FLUSH));
    CHECK_STATUS(DO(copies.channel, POLL, .value = 1), FERRY_AGAIN);
}

/* ---- Packets ---- */

/* So many that every worker has a share. */
enum { PACKET_DATA = 8 * MOST_WORKERS + 5 };

static struct carry_packets_arguments packets_on(const struct rank *rank, const ferry_channel *channel)
{
    const struct buffer packets = share_with_workers(rank, 16 + FERRY_PACKETS_BYTES(PACKET_DATA));
    return (struct carry_packets_arguments){.port = ferry_channel_port(channel),
                                            .region = packets.ref,
                                            .offset = 16,
                                            .packets = packets.base + 16,
                                            .data = alloc_host(rank, PACKET_DATA + 8),
                                            .bytes = PACKET_DATA,
                                            .flag = 1,
                                            .statuses = alloc_host(rank, MOST_WORKERS * sizeof(int))};
}

static void carry(struct carry_packets_arguments arguments, bool sends, int expected)
{
    arguments.sends = sends;
    run_and_expect(&carry_packets_kernel, &arguments, arguments.statuses, expected);
}

TEST_RANKS(packets_on_a_port_bring_their_data_with_no_signal, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    struct carry_packets_arguments arguments = packets_on(rank, channel);
    for (arguments.flag = 1; arguments.flag <= 3; arguments.flag++) {
        fill(arguments.data, PACKET_DATA, rank->id == 0 ? arguments.flag : 0);
        barrier(rank);
        carry(arguments, rank->id == 0, FERRY_OK);
        CHECK(holds(arguments.data, PACKET_DATA, arguments.flag, 0));
        CHECK(holds((char *)arguments.data + PACKET_DATA, 8, 0, 0));
    }
    arguments.timeout_ns = 1000000;
    carry(arguments, false, FERRY_ERR_TIMEOUT);
    barrier(rank);
    arguments.timeout_ns = FERRY_FOREVER;
    if (rank->id == 0)
        CHECK_OK(ferry_channel_close(channel));
    else
        carry(arguments, false, FERRY_ERR_CLOSED);
}

TEST_RANKS(packets_on_a_port_refuse_wrong_arguments_and_a_range_past_the_end, 1)
{
    ferry_channel *channel = open_to(rank, 0);
    const struct carry_packets_arguments right = packets_on(rank, channel);
    struct carry_packets_arguments wrong[] = {right, right, right, right};
    wrong[0].flag = 0;
    wrong[1].data = NULL;
    wrong[2].offset = 8;
    wrong[2].packets = (const char *)right.packets + 8;
    wrong[3].offset = UINT64_MAX - 15;
    wrong[3].packets = NULL;
    for (size_t i = 0; i < 2 * COUNT_OF(wrong); i++)
        carry(wrong[i / 2], i % 2, FERRY_ERR_ARGUMENT);
    CHECK_OK(DO(channel, FLUSH));

    struct carry_packets_arguments past = right;
    past.offset += FERRY_PACKETS_BYTES(PACKET_DATA);
    carry(past, true, FERRY_OK);
    CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_TRIGGER);
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_TRIGGER, "runs past its destination");
    CHECK(holds(right.packets, FERRY_PACKETS_BYTES(PACKET_DATA), 0, 0));
}
