/*
 * Tests how verbs reaches GPU memory (dma-buf, nvidia_peermem or staging), on the mock NIC and the mock
 * driver.
 */
#include <ferry/collective.h>
#include <ferry/suspend.h>

#include "test/conformance/memory_kinds.h"
#include "test/conformance/pair.h"
#include "test/verbs/mock/mock.h"

enum { HALF = 100000 };
enum way { DMABUF, PEERMEM, STAGED };

static struct {
    int kind;
    const char *reason; /* NULL unless it is staged */
} wanted;

static void exchange_gpu_memory(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    unsigned char *memory = allocate(rank, wanted.kind, 2 * HALF + 1000);
    const struct buffer data = share(rank, memory + 1000, 2 * HALF); /* which starts within a page */
    ferry_region_info peers;
    CHECK_OK(ferry_region_query(data.region, channel, NULL, &peers));
    CHECK_EQUAL(peers.way, wanted.reason ? FERRY_WAY_STAGED : FERRY_WAY_NETWORK);
    CHECK_HAS(peers.reason, wanted.reason ? wanted.reason : "");
    exchange(rank, channel, data, HALF);
}

static void expect(const char *dmabuf, const char *peermem, int kind, enum way way, const char *reason)
{
    const struct verbs_counts before = verbs_mock_counts();
    set("VERBS_DMABUF", dmabuf);
    set("VERBS_PEERMEM", peermem);
    set("FERRY_STAGING_SIZE", "256k");
    wanted.kind = kind;
    wanted.reason = reason;
    run_pair(exchange_gpu_memory);
    const struct verbs_counts after = verbs_mock_counts();
    /* Each rank's proof may have made one. */
    CHECK(kind == MEMORY_MANAGED || (after.dmabuf_regions > before.dmabuf_regions + 2) == (way == DMABUF));
    CHECK_EQUAL(after.peermem_regions > before.peermem_regions + 2, way == PEERMEM);
    CHECK(after.relaxed_regions == 0 && after.objects == 0);
}

TEST(the_best_way_that_works_is_taken)
{
    expect("1", "1", MEMORY_PLAIN, DMABUF, NULL);
    expect("1", "0", MEMORY_PLAIN, DMABUF, NULL);
    expect("0", "1", MEMORY_PLAIN, PEERMEM, NULL);
    expect("0", "0", MEMORY_PLAIN, STAGED, "nvidia_peermem");
}

TEST(a_dmabuf_that_fails_late_is_followed_by_the_other_ways)
{
    expect("2", "1", MEMORY_PLAIN, PEERMEM, NULL);
    expect("2", "0", MEMORY_PLAIN, STAGED, "by dma-buf");
}

TEST(a_driver_without_dmabuf_leaves_peer_memory)
{
    set("MOCK_DMABUF", "0");
    expect("1", "1", MEMORY_PLAIN, PEERMEM, NULL);
}

TEST(a_way_that_is_named_is_not_replaced_by_the_other)
{
    set("FERRY_GPU_DIRECT", "peermem");
    expect("1", "1", MEMORY_PLAIN, PEERMEM, NULL);
    expect("1", "0", MEMORY_PLAIN, STAGED, "nvidia_peermem");
    set("FERRY_GPU_DIRECT", "dmabuf");
    expect("0", "1", MEMORY_PLAIN, STAGED, "FERRY_GPU_DIRECT is dmabuf, which the NIC lacks");
    set("FERRY_GPU_DIRECT", "no");
    expect("1", "1", MEMORY_PLAIN, STAGED, "FERRY_GPU_DIRECT is no");
}

TEST(one_dmabuf_spans_segments_and_managed_memory_is_staged)
{
    expect("1", "1", MEMORY_SEGMENTS, DMABUF, NULL);
    expect("1", "1", MEMORY_MANAGED, STAGED, "managed memory");
}

TEST(gpu_memory_that_registers_and_is_not_reached_is_staged)
{
    set("VERBS_GPU_ACCESS", "fails");
    expect("1", "1", MEMORY_PLAIN, STAGED, "registers GPU memory, but does not reach it: a read ended with");
    set("VERBS_GPU_ACCESS", "strays");
    expect("0", "1", MEMORY_PLAIN, STAGED, "a read has brought other bytes");
    set("VERBS_GPU_ACCESS", "drops_writes");
    expect("1", "0", MEMORY_PLAIN, STAGED, "a write has not arrived");
}

static void exchange_with_one_end_staged(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share(rank, allocate(rank, MEMORY_PLAIN, 2 * HALF), 2 * HALF);
    ferry_region_info own, peers;
    CHECK_OK(ferry_region_query(data.region, channel, &own, &peers));
    CHECK_EQUAL(own.way == FERRY_WAY_STAGED, rank->id == 1);
    CHECK_EQUAL(peers.way, rank->id == 0 ? FERRY_WAY_STAGED : FERRY_WAY_NETWORK);
    exchange(rank, channel, data, HALF);
}

TEST(a_nic_that_does_not_reach_its_gpu_leaves_the_peers_direct)
{
    set("VERBS_DEVICES", "a,b");
    set("VERBS_DMABUF", "1");
    set("VERBS_b_GPU_ACCESS", "fails");
    set("FERRY_STAGING_SIZE", "256k");
    run_pair(exchange_with_one_end_staged);
}

/* Sysfs does not know the mock NIC, so it may be anywhere. */
TEST(a_nic_beyond_the_level_gets_no_gpu_memory)
{
    set("FERRY_GPU_DIRECT_LEVEL", "phb");
    expect("1", "1", MEMORY_PLAIN, STAGED, "FERRY_GPU_DIRECT_LEVEL is phb");
}

static const char *transport_left;

static void stage_without_cuda_ipc(struct rank *rank)
{
    ferry_team *team = NULL;
    ferry_team_info info;
    ferry_channel *channel = open_to(rank, rank->peer);
    CHECK_HAS(ferry_channel_transport(channel), transport_left);
    exchange(rank, channel, share(rank, allocate(rank, MEMORY_PLAIN, 2 * HALF), 2 * HALF), HALF);
    CHECK_OK(ferry_team_create(rank->comm, HALF, &(ferry_team_options){.side = FERRY_SIDE_KERNEL}, &team));
    CHECK_OK(ferry_team_query(team, &info));
    CHECK(!info.is_mapped);
    CHECK_HAS(info.reason, "maps no memory");
    CHECK_OK(ferry_team_destroy(team));
}

/* Staging copies within a rank by the very transports that are excluded between ranks. */
TEST(gpu_memory_is_staged_though_the_mapping_transports_are_excluded)
{
    const char *const cases[][2] = {
        {"^cuda_ipc", "shm"}, {"^cuda_ipc,shm", "verbs"}, {"^cuda_ipc,shm,verbs,ucx", "tcp"}};
    set("FERRY_GPU_DIRECT", "no");
    set("FERRY_STAGING_SIZE", "256k");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ferry_options options = suite_options();
        CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", cases[i][0]));
        transport_left = cases[i][1];
        run_pair_with(&options, stage_without_cuda_ipc);
    }
}

/* A coll's buffer between islands is on the GPU here, so the NIC must let go of it. */
static void suspend_with_a_coll(struct rank *rank)
{
    ferry_coll *coll = NULL;
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share(rank, allocate(rank, FERRY_GPU, 2 * HALF), 2 * HALF);
    CHECK_OK(ferry_coll_create(rank->comm, NULL, &coll));
    for (int cycle = 0; cycle < 3; cycle++) {
        exchange(rank, channel, data, HALF);
        barrier(rank);
        const struct verbs_counts before = verbs_mock_counts();
        CHECK_OK(ferry_comm_suspend(rank->comm));
        CHECK(verbs_mock_counts().objects < before.objects);
        CHECK_OK(ferry_comm_resume(rank->comm));
        CHECK_EQUAL(verbs_mock_counts().objects, before.objects);
        CHECK(verbs_mock_counts().dmabuf_regions > before.dmabuf_regions);
    }
    exchange(rank, channel, data, HALF);
    CHECK_OK(ferry_coll_destroy(coll));
}

TEST(a_suspend_deregisters_ferrys_gpu_memory_and_a_resume_registers_it_again)
{
    set("VERBS_DMABUF", "1");
    run_pair(suspend_with_a_coll);
    CHECK_EQUAL(verbs_mock_counts().objects, 0);
}
