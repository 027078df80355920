/* Tests which way (enum ferry_way) reaches each kind of memory, and which pointers are refused. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "test/conformance/memory_kinds.h"

static const struct {
    const char *memory;
    enum ferry_way between_processes;
    const char *reason;
} expected[KINDS] = {
    [MEMORY_PAGEABLE] = {"pageable host memory", FERRY_WAY_STAGED, "only if it is from ferry_alloc"},
    [MEMORY_PINNED] = {"pinned host memory", FERRY_WAY_STAGED, "only if it is from ferry_alloc"},
    [MEMORY_PLAIN] = {"cudaMalloc memory", FERRY_WAY_LEGACY_IPC, ""},
    [MEMORY_MANAGED] = {"managed memory", FERRY_WAY_STAGED, "no way to share"},
    [MEMORY_POOL] = {"pool memory", FERRY_WAY_STAGED, "does not export"},
    [MEMORY_EXPORTABLE_POOL] = {"pool memory", FERRY_WAY_POOL, ""},
    [MEMORY_VMM] = {"VMM memory", FERRY_WAY_STAGED, "no handle type"},
    [MEMORY_SEGMENTS] = {"VMM memory", FERRY_WAY_DESCRIPTOR, ""},
    [MEMORY_FABRIC_SEGMENTS] = {"VMM memory", FERRY_WAY_FABRIC, ""},
    [FERRY_HOST] = {"shared host memory", FERRY_WAY_SHARED_MEMORY, ""},
    [FERRY_GPU] = {"VMM memory", FERRY_WAY_DESCRIPTOR, ""},
};

static bool shares_gpu_with_peer(const struct rank *rank)
{
    ferry_rank_info info;
    CHECK_OK(ferry_rank_query(rank->comm, rank->peer, &info));
    return info.gpu_ranks == rank->size;
}

static void check_way(const struct rank *rank, int kind, const ferry_region_info *peers)
{
    if (suite.is_network) {
        CHECK(peers->way == FERRY_WAY_NETWORK ||
              (!is_on_host(kind) && peers->way == FERRY_WAY_STAGED && peers->reason[0]));
    } else if (!is_on_host(kind) && !suite.moves_gpu_memory) {
        CHECK(peers->way == FERRY_WAY_STAGED && strstr(peers->reason, "does not reach GPU memory"));
    } else if (!is_on_host(kind) && !shares_gpu_with_peer(rank)) {
        /* Between two GPUs it depends on their link. */
        CHECK(peers->way != FERRY_WAY_NONE && (peers->way != FERRY_WAY_STAGED || peers->reason[0]));
    } else {
        CHECK_EQUAL(peers->way,
                    suite.processes || (kind == MEMORY_PAGEABLE && getenv("REORDER_NEEDS_STAGING"))
                        ? expected[kind].between_processes
                        : FERRY_WAY_ADDRESS);
        CHECK(peers->way == FERRY_WAY_STAGED ? strstr(peers->reason, expected[kind].reason) != NULL
                                             : !peers->reason[0]);
    }
}

TEST_RANKS(a_region_says_which_way_it_took_and_why, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    FOR_EACH_KIND (kind) {
        const size_t bytes = 10000 + (size_t)rank->id;
        const struct buffer data = share_kind(rank, kind, bytes);
        ferry_region_info own, peers;
        CHECK_OK(ferry_region_query(data.region, channel, &own, &peers));
        CHECK(own.bytes == bytes && peers.bytes == 10000 + (size_t)rank->peer);
        CHECK(strcmp(own.memory, expected[kind].memory) == 0 && strcmp(peers.memory, own.memory) == 0);
        const bool is_reached = is_on_host(kind) || suite.moves_gpu_memory || peers.way == FERRY_WAY_NETWORK;
        CHECK_EQUAL(own.way, is_reached ? FERRY_WAY_ADDRESS : FERRY_WAY_STAGED);
        check_way(rank, kind, &peers);
        unshare_kind(rank, kind, data, bytes);
    }
}

TEST_RANKS(a_region_says_where_there_is_no_memory, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 8);
    ferry_region *private = NULL;
    ferry_region_info info;
    CHECK_OK(ferry_region_register(rank->comm, data.base, 8, &private));
    CHECK_OK(ferry_region_query(private, channel, NULL, &info));
    CHECK(info.way == FERRY_WAY_NONE && strstr(info.reason, "has no memory in the region"));
    CHECK_FAILS(ferry_region_query(private, NULL, &info, NULL), FERRY_ERR_ARGUMENT, "channel is NULL");
    CHECK_OK(rank->id == 1 ? ferry_region_release(data.region) : FERRY_OK);
    barrier(rank);
    if (rank->id == 0) {
        CHECK_OK(ferry_region_query(data.region, channel, NULL, &info));
        CHECK(info.way == FERRY_WAY_NONE && strstr(info.reason, "rank 1 has released"));
    }
}

/* The range spans many handles where the memory has them, and so do its slices, which start anywhere. */
TEST_RANKS(a_long_range_and_its_slices_are_reached_whole, 2)
{
    const size_t bytes = suite.is_slow_machine ? 9 << 20 : 21 << 20;
    const size_t slice_bytes = bytes / 4;
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer from = share_data(rank, bytes);
    fill(from.base, bytes, 1 + (uint64_t)rank->id);
    FOR_EACH_KIND (kind) {
        const struct buffer whole = share_kind(rank, kind, bytes);
        const struct buffer slice = share(rank, whole.base + bytes - slice_bytes - 3, slice_bytes);
        CHECK_OK(DO(channel, PUT_SIGNAL, whole.ref, from.ref, .bytes = bytes));
        CHECK_OK(DO(channel, PUT_SIGNAL, slice.ref, from.ref, 0, 77, slice_bytes));
        CHECK_OK(DO(channel, WAIT, .value = 2));
        CHECK(holds(whole.base, bytes - slice_bytes - 3, 1 + (uint64_t)rank->peer, 0));
        CHECK(holds(slice.base, slice_bytes, 1 + (uint64_t)rank->peer, 77));
        CHECK(holds(slice.base + slice_bytes, 3, 1 + (uint64_t)rank->peer, bytes - 3));
        barrier(rank);
        CHECK_OK(ferry_region_release(slice.region));
        unshare_kind(rank, kind, whole, bytes);
    }
}

TEST_RANKS(freed_memory_and_a_range_past_its_allocation_are_refused, 1)
{
    enum { BYTES = 4 << 20 };
    ferry_region *region = NULL;
    FOR_EACH_KIND (kind) {
        unsigned char *memory = allocate(rank, kind, BYTES);
        /* Pageable memory has no end that anyone could tell from its neighbour's start. */
        if (kind != MEMORY_PAGEABLE)
            CHECK_FAILS(ferry_region_register(rank->comm, memory + 1, (size_t)8 * BYTES, &region),
                        FERRY_ERR_ARGUMENT,
                        kind == MEMORY_PINNED ? "are pinned together" : "run past their allocation");
        deallocate(rank, kind, memory, BYTES);
        CHECK_FAILS(ferry_region_register(rank->comm, memory, BYTES, &region), FERRY_ERR_ARGUMENT,
                    "have they been freed?");
        CHECK_FAILS(ferry_region_register(rank->comm, memory + BYTES / 2, 8, &region), FERRY_ERR_ARGUMENT,
                    "have they been freed?");
    }
}

/* The poster keeps its mapping of the old memory. */
static void replace_a_segment(struct rank *rank)
{
    enum { BYTES = 7 << 20 };
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer old = share_kind(rank, MEMORY_SEGMENTS, BYTES);
    if (rank->id == 1) {
        CHECK_OK(ferry_region_release(old.region));
        harness_memory_remap_segment(old.base);
    }
    const struct buffer data = share(rank, old.base, BYTES);
    fill(data.base, BYTES, rank->id == 0 ? 6 : 0);
    barrier(rank);
    CHECK_OK(rank->id == 0 ? DO(channel, PUT_SIGNAL, data.ref, data.ref, .bytes = BYTES)
                           : DO(channel, WAIT, .value = 1));
    CHECK(holds(data.base, BYTES, 6, 0));
}

TEST(new_memory_at_an_old_address_is_not_taken_for_the_old)
{
    if (!suite.has_gpu)
        test_skip("it takes VMM memory");
    run_ranks(2, NULL, replace_a_segment);
}

static void register_what_cannot_be_read(struct rank *rank)
{
    enum { PAGE = 65536 };
    const int file = memfd_create("short", 0);
    const struct buffer data = share_kind(rank, FERRY_HOST, 8);
    ferry_region *region = NULL;
    CHECK(ftruncate(file, PAGE) == 0);
    void *mapped = mmap(NULL, 2 * (size_t)PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK_OK(ferry_region_register(rank->comm, mapped, PAGE, &region));
    CHECK_FAILS(ferry_region_register(rank->comm, mapped, PAGE + 1, &region), FERRY_ERR_ARGUMENT,
                "neither mapped");
    CHECK_OK(ferry_free(data.base));
    CHECK_FAILS(ferry_region_register(rank->comm, data.base, 8, &region), FERRY_ERR_ARGUMENT,
                "ferry_free() has been given");
}

TEST(memory_past_the_end_of_its_file_or_given_to_ferry_free_is_refused)
{
    test_skip_if_emulated("QEMU ignores the madvise() that finds the end of a file");
    run_ranks(1, NULL, register_what_cannot_be_read);
}

TEST_RANKS(another_communicators_region_is_refused, 1)
{
    const ferry_options options = suite_options();
    const struct buffer data = share_data(rank, 8);
    struct rank other = *rank;
    ferry_region *region = NULL;
    ferry_channel *channel = NULL;
    ferry_region_blob blob;
    CHECK_OK(ferry_comm_create_allgather(test_allgather_over_comm, rank->comm, 0, 1, &options, &other.comm));
    CHECK_OK(ferry_region_export(data.region, &blob));
    CHECK_FAILS(ferry_region_import(other.comm, &blob, &region), FERRY_ERR_ARGUMENT, "another communicator");
    CHECK_FAILS(ferry_region_query(data.region, open_to(&other, 0), NULL, NULL), FERRY_ERR_ARGUMENT,
                "different communicators");
    CHECK_FAILS(ferry_memory_channel_open(other.comm, 0, data.region, NULL, &channel), FERRY_ERR_ARGUMENT,
                "another communicator");
    CHECK_OK(ferry_comm_destroy(other.comm));
}
