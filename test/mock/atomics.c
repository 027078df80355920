/* Tests adds and reductions into another GPU's memory, over links with and without atomics. */
#include <pthread.h>
#include <stdlib.h>

#include <ferry/device.h>

#include "test/conformance/teams.h"

static bool has_atomics;

static void see_other_gpus(void)
{
    setenv("MOCK_GPU_SET", "1", 1);
}

/* The mock runs no kernel, so the CPU makes the call on a copy of the port that points to host memory. */
static int try_reduce(const struct rank *rank, void *pointer)
{
    ferry_team *team =
        make_team(rank, 64, (ferry_team_options){.side = FERRY_SIDE_KERNEL, .pointer = pointer});
    ferry_team_port port = ferry_team_port_of(team);
    ferry_vector totals[2] = {{{0}}, {{0}}};
    char *const addresses[] = {(char *)&totals[0], (char *)&totals[1]};
    CHECK(team_info(team).is_mapped && port.size == 2);
    port.key = FERRY_PORT_KEY(FERRY_SIDE_HOST);
    port.buffers.unicast = addresses;
    const int status = ferry_team_reduce(&port, 0, FERRY_U32, FERRY_SUM, (ferry_vector){{7}});
    CHECK_EQUAL(totals[0].word[0] + totals[1].word[0], status == FERRY_OK ? 14 : 0);
    CHECK_OK(ferry_team_destroy(team));
    return status;
}

static void add_and_reduce(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 64);
    ferry_region_info peers;
    CHECK_OK(DO(channel, ADD, data.ref, .value = 3));
    CHECK_OK(DO(channel, FLUSH));
    barrier(rank);
    CHECK_EQUAL(word_at(data.base), 3);
    CHECK_OK(ferry_region_query(data.region, channel, NULL, &peers));
    CHECK_EQUAL(strstr(peers.reason, "its owner does the adds") == NULL, has_atomics);
    CHECK_STATUS(try_reduce(rank, NULL), has_atomics ? FERRY_OK : FERRY_ERR_UNSUPPORTED);
}

static void run_with_invisible_gpu(const char *link_has_atomics, const char *nvml_finds_gpus, bool are_known)
{
    setenv("MOCK_PEER_ATOMICS", link_has_atomics, 1);
    setenv("MOCK_NVML", nvml_finds_gpus, 1);
    has_atomics = are_known;
    CHECK(pthread_atfork(NULL, NULL, see_other_gpus) == 0);
    run_ranks(2, NULL, add_and_reduce);
}

TEST(atomics_to_an_invisible_gpu_are_used_if_nvml_reports_them)
{
    run_with_invisible_gpu("1", "1", true);
}

TEST(atomics_to_an_invisible_gpu_are_avoided_if_nvml_denies_them)
{
    run_with_invisible_gpu("0", "1", false);
}

TEST(atomics_to_an_invisible_gpu_are_avoided_if_nothing_is_known)
{
    run_with_invisible_gpu("0", "0", false);
}

TEST(atomics_between_visible_gpus_are_avoided_if_the_driver_denies_them)
{
    setenv("MOCK_GPUS", "2", 1);
    setenv("MOCK_PEER_ATOMICS", "0", 1);
    run_ranks(2, NULL, add_and_reduce);
}

TEST(atomics_within_one_gpu_need_no_link)
{
    setenv("MOCK_PEER_ATOMICS", "0", 1);
    has_atomics = true;
    run_ranks(2, NULL, add_and_reduce);
}

static void reduce_into_host_memory(struct rank *rank)
{
    CHECK_OK(try_reduce(rank, NULL));
    CHECK_STATUS(try_reduce(rank, rank->id == 1 ? alloc_host(rank, 64) : NULL), FERRY_ERR_UNSUPPORTED);
}

TEST(atomics_between_gpus_do_not_extend_to_host_memory)
{
    setenv("MOCK_GPUS", "2", 1);
    run_ranks(2, NULL, reduce_into_host_memory);
}
