/* Tests the documented limits, and a communicator's memory use. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "test/conformance/ranks.h"

enum { LIMIT = 65536 };

static void fill_the_tables(struct rank *rank)
{
    const ferry_channel_options on_host = {.poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    uint64_t *words = alloc_host(rank, 8 * (size_t)LIMIT);
    ferry_region *region = NULL;
    ferry_channel *channel = NULL;
    for (size_t i = 0; i < LIMIT; i++)
        CHECK_OK(ferry_region_register(rank->comm, &words[i], 8, &region));
    const ferry_ref last = ferry_region_ref(region);
    CHECK_FAILS(ferry_region_register(rank->comm, words, 8, &region), FERRY_ERR_LIMIT,
                "at most 65536 regions");
    for (size_t i = 0; i < LIMIT; i++)
        channel = open_with(rank, 0, on_host);
    const ferry_port port = ferry_channel_port(channel);
    CHECK_FAILS(ferry_channel_open(rank->comm, 0, &on_host, &channel), FERRY_ERR_LIMIT,
                "at most 65536 channels");
    CHECK_OK(ferry_put_inline_signal(&port, last, 0, 12, 8));
    CHECK_OK(ferry_wait(&port, 1));
    CHECK_EQUAL(words[LIMIT - 1], 12);
}

STRESS;
TEST(there_is_room_for_65536_regions_and_channels)
{
    run_ranks(1, NULL, fill_the_tables);
}

static unsigned char *reserve(size_t bytes)
{
    void *memory =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static void put_at_large_offsets(struct rank *rank)
{
    const size_t bytes = ((size_t)1 << 40) + 4096;
    const uint64_t offsets[] = {((uint64_t)1 << 32) + 1, ((uint64_t)1 << 40) + 1};
    unsigned char *memory = reserve(bytes);
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share(rank, memory, bytes);
    for (uint64_t i = 0; i < 2; i++) {
        fill(memory + offsets[i], 100, i + 1);
        CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, offsets[i] + 100, offsets[i], 100));
        CHECK_OK(DO(channel, WAIT, .value = 1));
        CHECK(holds(memory + offsets[i] + 100, 100, i + 1, 0));
    }
    CHECK(holds(memory, 4096, 0, 0));
}

TEST(offsets_past_4_gib_and_1_tib_reach_the_right_bytes)
{
    if (TEST_IS_SANITIZED)
        test_skip("the sanitizers leave no room for a mapping of 1 TiB");
    run_ranks(2, NULL, put_at_large_offsets);
}

static long read_kib(const char *path, const char *key)
{
    char line[200];
    long kib = -1;
    FILE *file = fopen(path, "re");
    CHECK(file != NULL);
    while (fgets(line, sizeof(line), file))
        if (strncmp(line, key, strlen(key)) == 0)
            kib = strtol(line + strlen(key), NULL, 10);
    fclose(file);
    CHECK(kib >= 0);
    return kib;
}

#define GIB ((size_t)1 << 30)

/* A marker straddles each GiB boundary of the put, and its end. */
static void put_more_than_4_gib(struct rank *rank)
{
    enum { MARK = 64 };
    const size_t bytes = 4 * GIB + 1;
    const size_t to = GIB + 1;
    unsigned char *memory = suite.moves_gpu_memory ? alloc_data(rank, 6 * GIB) : reserve(6 * GIB);
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share(rank, memory, 6 * GIB);
    if (rank->id == 0) {
        for (size_t i = 1; i <= 4; i++)
            fill(memory + i * GIB - MARK / 2, MARK, i);
        fill(memory, MARK, 5);
        CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, to, 0, bytes));
        CHECK_OK(DO(channel, FLUSH));
        return;
    }
    CHECK_OK(DO(channel, WAIT, .value = 1));
    CHECK(holds(memory + to - MARK, MARK, 0, 0) && holds(memory + to, MARK, 5, 0));
    for (size_t i = 1; i <= 4; i++)
        CHECK(holds(memory + to + i * GIB - MARK / 2, i < 4 ? MARK : MARK / 2 + 1, i, 0));
    CHECK(holds(memory + to + bytes, MARK, 0, 0));
}

STRESS;
TEST(a_put_of_4_gib_and_a_byte_arrives_whole)
{
    if (TEST_IS_SANITIZED)
        test_skip("the sanitizers' shadow of 12 GiB would not fit");
    if (!suite.moves_gpu_memory && read_kib("/proc/meminfo", "MemAvailable:") < 6 << 20)
        test_skip("it needs 6 GiB of free memory");
    run_ranks(2, NULL, put_more_than_4_gib);
}

static long resident_kib(void)
{
    return read_kib("/proc/self/status", "VmRSS:");
}

/* The first communicator has paid for CUDA's context, and starts the one that is measured. */
static void measure_memory(struct rank *rank)
{
    const ferry_options options = suite_options();
    struct rank second = *rank;
    ferry_channel *channels[16];
    CHECK_OK(DO(open_to(rank, rank->id), FLUSH));
    barrier(rank);
    const long host_before = resident_kib();
    const long gpu_before = suite.has_gpu ? (long)(harness_gpu_free_bytes() >> 10) : 0;
    barrier(rank);
    CHECK_OK(ferry_comm_create_allgather(test_allgather_over_comm, rank->comm, rank->id, rank->size, &options,
                                         &second.comm));
    for (int i = 1; i < rank->size; i++) {
        channels[i] = open_to(&second, (rank->id + i) % rank->size);
        CHECK_OK(DO(channels[i], SIGNAL));
    }
    for (int i = 1; i < rank->size; i++)
        CHECK_OK(DO(channels[i], WAIT, .value = 1));
    barrier(rank);
    const long host_kib = resident_kib() - host_before;
    const long gpu_kib =
        suite.has_gpu ? (gpu_before - (long)(harness_gpu_free_bytes() >> 10)) / rank->size : 0;
    if (rank->id == 0)
        printf("# a communicator with 8 peers: %ld KiB on the host, %ld KiB on the GPU\n", host_kib, gpu_kib);
    CHECK(host_kib < 16 << 10 && gpu_kib < 16 << 10);
    barrier(rank);
    CHECK_OK(ferry_comm_destroy(second.comm));
}

TEST(a_communicator_with_8_peers_takes_under_16_mib)
{
    if (TEST_IS_SANITIZED)
        test_skip("the sanitizers' own memory would be counted");
    run_ranks(9, NULL, measure_memory);
}
