/* Tests what is specific to staged transfers. With TEST_DATA set, all other cases are staged too. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "test/conformance/memory_kinds.h"

/* Between processes, no transport maps these. */
static int staged_kind(void)
{
    return suite.has_gpu ? MEMORY_MANAGED : MEMORY_PAGEABLE;
}

static void run_with_staging(const char *size, void (*body)(struct rank *))
{
    ferry_options options = suite_options();
    CHECK_OK(ferry_options_set(&options, "FERRY_STAGING_SIZE", size));
    run_ranks(2, &options, body);
}

/* Each step reads what the one before wrote, with only a ticket between them that nobody waits for. */
static void chain_transfers(struct rank *rank)
{
    enum { BYTES = 300001, HOPS = 6 };
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer staged = share_kind(rank, staged_kind(), (size_t)HOPS * BYTES);
    const struct buffer direct = share(rank, alloc_host(rank, (size_t)HOPS * BYTES), (size_t)HOPS * BYTES);
    struct step steps[4 * HOPS];
    size_t count = 0;
    fill(direct.base, BYTES, rank->id == 0 ? 9 : 0);
    barrier(rank);
    for (uint64_t at = 0; at + BYTES < (uint64_t)HOPS * BYTES; at += BYTES) {
        const ferry_ref there = at / BYTES % 3 == 1 ? direct.ref : staged.ref;
        steps[count++] = (struct step){.op = PUT, there, direct.ref, at, at, BYTES};
        steps[count++] = (struct step){.op = FLUSH_BEGIN};
        steps[count++] = (struct step){.op = GET, direct.ref, there, at + BYTES, at, BYTES};
        steps[count++] = (struct step){.op = SIGNAL};
    }
    steps[count++] = (struct step){.op = FLUSH};
    CHECK_OK(rank->id == 0 ? take_steps(rank, channel, steps, count) : DO(channel, WAIT, .value = HOPS - 1));
    CHECK(holds(rank->id == 0 ? direct.base + (size_t)(HOPS - 1) * BYTES : staged.base + (size_t)3 * BYTES,
                BYTES, 9, 0));
}

TEST(staged_and_direct_transfers_keep_their_order_on_one_channel)
{
    run_with_staging("64k", chain_transfers);
}

static void check_blocks(const unsigned char *memory, size_t bytes, uint64_t first, uint64_t stride,
                         struct step put, uint64_t seed)
{
    unsigned char *image = harness_alloc(bytes, 1);
    for (uint64_t block = 0; block < put.strides.blocks; block++)
        for (uint64_t i = 0; i < put.bytes; i++)
            image[first + block * stride + i] = pattern_byte(seed, block * put.strides.from_stride + i);
    CHECK_EQUAL(first_difference(memory, image, bytes), bytes);
    free(image);
}

/* One long block, blocks longer than a chunk, and many to a chunk; always more chunks than the command ring
 * has slots. */
static void copy_layouts(struct rank *rank)
{
    enum { BYTES = 1 << 20 };
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer remote = share_kind(rank, staged_kind(), BYTES);
    const struct buffer local = share_data(rank, 2 * (size_t)BYTES);
    const struct step puts[] = {
        {PUT_STRIDED, remote.ref, local.ref, 9, 0, BYTES - 9, .strides = {1, 0, 0}},
        {PUT_STRIDED, remote.ref, local.ref, 9, 0, 2049, .strides = {300, 3099, 2050}},
        {PUT_STRIDED, remote.ref, local.ref, 9, 0, 61, .strides = {15000, 67, 64}}};
    for (size_t i = 0; i < 3; i++) {
        const ferry_strides back = {puts[i].strides.blocks, puts[i].bytes + 1, puts[i].strides.to_stride};
        fill(local.base, BYTES, 1 + i);
        fill(local.base + BYTES, BYTES, 0);
        fill(remote.base, BYTES, 0);
        barrier(rank);
        CHECK_OK(take_step(rank, channel, puts[i], NULL));
        CHECK_OK(DO(channel, FLUSH));
        CHECK_OK(
            DO(channel, GET_STRIDED, local.ref, remote.ref, BYTES + 2, 9, puts[i].bytes, .strides = back));
        CHECK_OK(DO(channel, FLUSH));
        barrier(rank);
        check_blocks(remote.base, BYTES, 9, puts[i].strides.to_stride, puts[i], 1 + i);
        check_blocks(local.base + BYTES, BYTES, 2, back.to_stride, puts[i], 1 + i);
    }
}

TEST(any_layout_passes_through_a_tiny_staging_area)
{
    /* Through a GPU and a network, each chunk has many hops. */
    run_with_staging(suite.is_slow_machine || (suite.is_network && suite.has_gpu) ? "32k" : "4k",
                     copy_layouts);
}

static pid_t swap_process_ids(const struct rank *rank)
{
    const pid_t mine = getpid();
    pid_t all[3];
    CHECK_OK(ferry_allgather(rank->comm, &mine, all, sizeof(mine)));
    return all[1];
}

static void stop_one_owner(struct rank *rank)
{
    enum { BYTES = 1 << 20 };
    const struct buffer remote = share_kind(rank, staged_kind(), BYTES);
    const struct buffer local = share_data(rank, BYTES);
    ferry_channel *channel = open_to(rank, rank->id == 0 ? 1 : 0);
    ferry_channel *healthy = rank->id == 0 ? open_to(rank, 2) : NULL;
    const pid_t victim = swap_process_ids(rank);
    uint64_t ticket = 0;
    if (rank->id == 0) {
        CHECK(kill(victim, SIGSTOP) == 0);
        test_sleep_ms(100);
        CHECK_OK(DO(channel, PUT_SIGNAL, remote.ref, local.ref, .bytes = BYTES));
        CHECK_OK(DO_GET(channel, &ticket, FLUSH_BEGIN));
        CHECK_OK(DO(healthy, PUT_SIGNAL, remote.ref, local.ref, .bytes = BYTES));
        CHECK_OK(DO(healthy, FLUSH));
        CHECK_STATUS(DO(channel, TICKET_WAIT, .value = ticket, .timeout_ms = 50), FERRY_ERR_TIMEOUT);
        CHECK(kill(victim, SIGCONT) == 0);
        CHECK_OK(DO(channel, TICKET_WAIT, .value = ticket));
    } else {
        CHECK_OK(ferry_recv(rank->comm, 0, 0, NULL, 0, NULL));
        CHECK_OK(DO(channel, POLL, .value = 1));
    }
    for (int other = 1; other <= 2 && rank->id == 0; other++)
        CHECK_OK(ferry_send(rank->comm, other, 0, NULL, 0));
}

TEST(a_stopped_owner_blocks_only_the_staging_to_itself)
{
    if (!suite.processes)
        test_skip("only a process can be stopped");
    if (suite.is_network && !suite.has_gpu)
        test_skip("a NIC reaches all of a CPU rank's memory");
    run_ranks(3, NULL, stop_one_owner);
}

static int aborting_rank;

/* Rank 0 stages without a pause. Once the owner's release has returned, its memory stays as it is. */
static void end_midway(struct rank *rank)
{
    enum { BYTES = 2 << 20 };
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer remote = share_kind(rank, staged_kind(), BYTES);
    const struct buffer local = share_data(rank, BYTES);
    const struct step put = {.op = PUT_SIGNAL, remote.ref, local.ref, .bytes = BYTES};
    fill(local.base, BYTES, 5);
    barrier(rank);
    if (rank->id == 0) {
        struct step steps[] = {put, put, put, put, put, put, {.op = FLUSH}};
        int status = take_steps(rank, channel, steps, aborting_rank == 0 ? 6 : 7);
        CHECK_OK(aborting_rank == 0 ? DO(channel, WAIT, .value = 1) : FERRY_OK);
        CHECK_OK(aborting_rank == 0 ? ferry_comm_abort(rank->comm) : FERRY_OK);
        while (status == FERRY_OK)
            status = take_steps(rank, channel, steps, 7);
        CHECK_STATUS(status, aborting_rank == 0 ? FERRY_ERR_ABORTED : FERRY_ERR_PEER_GONE);
    } else {
        CHECK_OK(DO(channel, WAIT, .value = 1));
        CHECK_OK(aborting_rank == 1 ? ferry_comm_abort(rank->comm) : DO(channel, SIGNAL));
        CHECK_STATUS(DO(channel, WAIT, .value = 1 << 30),
                     aborting_rank == 1 ? FERRY_ERR_ABORTED : FERRY_ERR_PEER_GONE);
        CHECK_OK(ferry_region_release(remote.region));
        fill(remote.base, BYTES, 0);
        test_sleep_ms(50);
        CHECK(holds(remote.base, BYTES, 0, 0));
    }
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

TEST(the_posters_abort_ends_its_staged_transfers)
{
    run_with_staging("64k", end_midway);
}

TEST(the_owners_abort_ends_the_staged_transfers_to_it)
{
    aborting_rank = 1;
    run_with_staging("64k", end_midway);
}

static void exit_midway(struct rank *rank)
{
    enum { BYTES = 2 << 20 };
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer remote = share_kind(rank, staged_kind(), BYTES);
    struct step steps[] = {
        {.op = GET, remote.ref, remote.ref, .bytes = BYTES}, {.op = SIGNAL}, {.op = FLUSH}};
    int status = rank->id == 1 ? DO(channel, WAIT, .value = 2) : FERRY_OK;
    if (rank->id == 1)
        _exit(status != FERRY_OK);
    while (status == FERRY_OK)
        status = take_steps(rank, channel, steps, 3);
    /* A network may notice before the control socket does, and words its error differently. */
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_PEER_GONE, "rank 1 ");
    CHECK_OK(ferry_comm_destroy(rank->comm));
    rank->comm = NULL;
}

TEST(the_owners_exit_ends_the_staged_transfers_from_it)
{
    if (!suite.processes)
        test_skip("only a process can exit");
    if (suite.has_gpu)
        test_skip("under MPS, an exit with copies running can take the other ranks with it");
    skip_if_no_rank_may_die();
    run_with_staging("64k", exit_midway);
}
