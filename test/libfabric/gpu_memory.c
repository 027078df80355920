/* Tests how libfabric reaches GPU memory, on the mock libfabric and the mock driver. */
#include "test/conformance/memory_kinds.h"
#include "test/libfabric/fixture.h"

enum { HALF = 100000 };

static struct {
    int kind;
    const char *reason; /* NULL unless it is staged */
} wanted;

static void exchange_gpu_memory(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share(rank, allocate(rank, wanted.kind, 2 * HALF), 2 * HALF);
    ferry_region_info peers;
    CHECK_OK(ferry_region_query(data.region, channel, NULL, &peers));
    CHECK_EQUAL(peers.way, wanted.reason ? FERRY_WAY_STAGED : FERRY_WAY_NETWORK);
    CHECK_HAS(peers.reason, wanted.reason ? wanted.reason : "");
    exchange(rank, channel, data, HALF);
}

static void expect(const char *providers, int kind, const char *reason)
{
    const unsigned long before = fabric_mock_counts().gpu_writes;
    set("FABRIC_PROVIDERS", providers);
    set("FERRY_STAGING_SIZE", "256k");
    wanted.kind = kind;
    wanted.reason = reason;
    run_pair(exchange_gpu_memory);
    /* Each rank's proof may have made one. */
    const unsigned long proofs = getenv("FERRY_GPU_DIRECT") ? 0 : 2;
    CHECK(kind == MEMORY_MANAGED || (fabric_mock_counts().gpu_writes > before + proofs) == !reason);
    CHECK_EQUAL(fabric_mock_counts().objects, 0);
}

TEST(a_provider_with_gpu_memory_is_preferred)
{
    check_choice("host-only,tcp,efa-like", "efa-like on nic0, GPU memory direct");
    expect("host-only,efa-like", MEMORY_PLAIN, NULL);
    expect("host-only,cxi-like", MEMORY_SEGMENTS, NULL);
    expect("efa-like", MEMORY_MANAGED, "managed memory");
}

TEST(without_such_a_provider_gpu_memory_is_staged_and_the_reason_given)
{
    check_choice("host-only", "GPU memory staged (provider host-only: it does not offer FI_HMEM");
    expect("host-only", MEMORY_PLAIN, "it does not offer FI_HMEM");
    expect("tcp", MEMORY_PLAIN, "sockets do not reach it");
}

TEST(a_provider_that_copies_by_the_driver_has_to_be_asked_for)
{
    expect("copying", MEMORY_PLAIN, "it cannot promise to make no CUDA call");
    set("FERRY_GPU_DIRECT", "peermem");
    expect("copying", MEMORY_PLAIN, NULL);
    expect("copying", MEMORY_SEGMENTS, "provider copying does not get");
}

TEST(gpu_memory_is_not_asked_for_against_the_setting)
{
    set("FERRY_GPU_DIRECT", "no");
    expect("efa-like", MEMORY_PLAIN, "FERRY_GPU_DIRECT is no");
    CHECK_EQUAL(fabric_mock_counts().hmem_queries, 0);
}

/* Sysfs does not know the mock NIC, so it may be anywhere. */
TEST(a_nic_beyond_the_level_gets_no_gpu_memory)
{
    set("FERRY_GPU_DIRECT_LEVEL", "pxb");
    expect("efa-like", MEMORY_PLAIN, "FERRY_GPU_DIRECT_LEVEL is pxb");
}

TEST(gpu_memory_that_registers_and_is_not_reached_is_staged)
{
    set("FABRIC_GPU_ACCESS", "fails");
    expect("efa-like", MEMORY_PLAIN, "nic0 registers GPU memory, but does not reach it: a read ended with");
    set("FABRIC_GPU_ACCESS", "strays");
    expect("cxi-like", MEMORY_PLAIN, "a read has brought other bytes");
    set("FABRIC_GPU_ACCESS", "drops_writes");
    expect("cxi-like", MEMORY_PLAIN, "a write has not arrived");
}
