/* Tests the calls that only answer: windows' addresses, teams, properties and the time estimate. */
#include "test/nccl/fixture.h"

static int lsa_size;

static void check_teams_and_properties(const struct rank *rank)
{
    const ncclTeam_t lsa = ncclTeamLsa(rank->comm), rail = ncclTeamRail(rank->comm);
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    CHECK(lsa.nRanks == lsa_size && lsa.rank == rank->id % lsa_size && lsa.stride == 1);
    CHECK(rail.nRanks == rank->size / lsa_size && rail.rank == rank->id / lsa_size &&
          rail.stride == lsa_size);
    CHECK_EQUAL(ncclTeamRankToWorld(rank->comm, lsa, 0), rank->id - lsa.rank);
    CHECK_EQUAL(ncclTeamRankToWorld(rank->comm, rail, 0), lsa.rank);
    CHECK_EQUAL(ncclTeamRankToLsa(rank->comm, ncclTeamWorld(rank->comm), rank->id - lsa.rank), 0);
    properties.deviceApiSupport = properties.cftCountedSupport = true;
    NCCL_OK(ncclCommQueryProperties(rank->comm, &properties));
    CHECK(properties.rank == rank->id && properties.nRanks == rank->size &&
          properties.nLsaTeams == rail.nRanks);
    CHECK(on_gpu ? properties.cudaDev == 0 && properties.nvmlDev >= 0
                 : properties.cudaDev == -1 && properties.nvmlDev == -1);
    CHECK(properties.hostRmaSupport && !properties.deviceApiSupport && !properties.cftCountedSupport);

    uint64_t hashes[] = {properties.commHash, properties.commHash};
    uint64_t *extremes = buffer_of(rank, hashes, sizeof(hashes));
    NCCL_OK(ncclAllReduce(extremes, extremes, 1, ncclUint64, ncclMin, rank->comm, rank->stream.handle));
    NCCL_OK(
        ncclAllReduce(extremes + 1, extremes + 1, 1, ncclUint64, ncclMax, rank->comm, rank->stream.handle));
    read_back(rank, hashes, extremes, sizeof(hashes));
    CHECK(hashes[0] != 0 && hashes[0] == hashes[1]);
}

/* Each rank reads the second half of its peers' windows, and writes its number to the first. */
static void use_peer_pointers(const struct rank *rank, int flags)
{
    const int first = rank->id / lsa_size * lsa_size;
    int *data = series(rank, 2 * FEW, 100 * rank->id, 1);
    const int *number = series(rank, 1, -rank->id, 0);
    ncclWindow_t window = NULL;
    void *pointer = NULL, *again = NULL;
    NCCL_OK(ncclCommWindowRegister(rank->comm, data, sizeof(int) * 2 * FEW, &window, flags));
    NCCL_OK(ncclWinGetUserPtr(rank->comm, window, &pointer));
    CHECK(pointer == data);
    for (int peer = 0; peer < rank->size; peer++) {
        NCCL_OK(ncclGetPeerDevicePointer(window, FEW * sizeof(int), peer, &pointer));
        CHECK_EQUAL(pointer != NULL, peer >= first && peer < first + lsa_size);
        if (!pointer)
            continue;
        CHECK(is_series(rank, pointer, FEW, 100 * peer + FEW, 1));
        NCCL_OK(ncclGetLsaDevicePointer(window, 0, peer - first, &again));
        CHECK((int *)again + FEW == pointer);
        read_back(rank, (int *)again + rank->id - first, number, sizeof(int));
    }
    test_barrier(rank);
    CHECK(is_series(rank, data, (size_t)lsa_size, -first, -1));
    NCCL_OK(ncclGetLsaMultimemDevicePointer(window, 0, &pointer));
    CHECK(!pointer); /* multicast takes several GPUs */
    if (flags == NCCL_WIN_DEFAULT)
        return;
    const uint64_t start = test_now_ms();
    NCCL_OK(ncclCommWindowDeregister(rank->comm, window));
    CHECK(test_now_ms() - start < 2900); /* a mapping that was left would hold it up for 3 s */
    INVALID(ncclGetPeerDevicePointer(window, 0, 0, &pointer), "deregistered before");
}

static void describe_ranks(struct rank *rank)
{
    check_teams_and_properties(rank);
    use_peer_pointers(rank, NCCL_WIN_COLL_SYMMETRIC);
    use_peer_pointers(rank, NCCL_WIN_DEFAULT);
}

TEST(the_ranks_of_an_lsa_team_have_pointers_to_each_others_windows)
{
    lsa_size = 4;
    run_ranks(4, true, describe_ranks);
    setenv("FERRY_ISLAND_SIZE", "2", true);
    lsa_size = 2;
    run_ranks(4, true, describe_ranks);
    lsa_size = 1; /* the teams have one size, and the islands have 2 ranks and 1 */
    run_ranks(3, true, describe_ranks);
}

TEST_RANKS(a_window_that_cannot_be_mapped_has_no_peer_pointer_but_takes_puts, 2, true)
{
    static int pageable[2];
    const int peer = 1 - rank->id;
    ncclWindow_t window = NULL;
    void *pointer = pageable;
    pageable[0] = 7 + rank->id;
    NCCL_OK(ncclCommWindowRegister(rank->comm, pageable, sizeof(pageable), &window, NCCL_WIN_COLL_SYMMETRIC));
    NCCL_OK(ncclGetPeerDevicePointer(window, 0, peer, &pointer));
    CHECK(!pointer);
    NCCL_GIVES(ncclGetLsaDevicePointer(window, 0, peer, &pointer), ncclInvalidUsage, "cannot be mapped");
    NCCL_OK(ncclPutSignal(pageable, 1, ncclInt32, peer, window, sizeof(int), 0, 0, 0, rank->comm,
                          rank->stream.handle));
    NCCL_OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, peer, 0, 0}, rank->comm, rank->stream.handle));
    stream_finish(&rank->stream);
    CHECK_EQUAL(pageable[1], 7 + peer);
}

TEST_RANKS(a_bad_query_is_refused_by_name, 1, true)
{
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    ncclWindow_t window = NULL;
    void *pointer = NULL;
    NCCL_OK(ncclCommWindowRegister(rank->comm, series(rank, FEW, 0, 0), FEW, &window, NCCL_WIN_DEFAULT));
    INVALID(ncclWinGetUserPtr(NULL, window, &pointer), "comm is NULL");
    INVALID(ncclWinGetUserPtr(rank->comm, NULL, &pointer), "the window is NULL");
    INVALID(ncclWinGetUserPtr(rank->comm, (ncclWindow_t)&pointer, &pointer), "not from this communicator");
    INVALID(ncclGetPeerDevicePointer(window, 0, 0, NULL), "the pointer is NULL");
    INVALID(ncclGetPeerDevicePointer(window, 0, 1, &pointer), "peer is 1");
    INVALID(ncclGetPeerDevicePointer(window, FEW, 0, &pointer), "offset is 1000");
    INVALID(ncclGetLsaDevicePointer(window, 0, -1, &pointer), "lsaRank is -1");
    INVALID(ncclGetLsaMultimemDevicePointer((ncclWindow_t)&pointer, 0, &pointer), "is no window");
    INVALID(ncclCommQueryProperties(rank->comm, NULL), "props is NULL");
    INVALID(ncclCommQueryProperties(NULL, &properties), "comm is NULL");
    NCCL_GIVES(ncclCommQueryProperties(rank->comm, &(ncclCommProperties_t){.size = 40}), ncclInvalidUsage,
               "NCCL_COMM_PROPERTIES_INITIALIZER");
    CHECK(ncclTeamLsa(NULL).nRanks == 0 && strstr(ncclGetLastError(NULL), "ncclTeamLsa: comm is NULL"));

    /* The struct of NCCL 2.29.2 ends there. */
    properties.size = offsetof(ncclCommProperties_t, nLsaTeams);
    properties.nLsaTeams = 77;
    NCCL_OK(ncclCommQueryProperties(rank->comm, &properties));
    CHECK(properties.nRanks == 1 && properties.nLsaTeams == 77);
}

/* ---- The time estimate ---- */

static float estimate_sums(const struct rank *rank, int *data, size_t count, int calls)
{
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    NCCL_OK(ncclGroupStart());
    for (int i = 0; i < calls; i++)
        NCCL_OK(ncclAllReduce(data, data, count, ncclInt32, ncclSum, rank->comm, rank->stream.handle));
    NCCL_OK(ncclGroupSimulateEnd(&info));
    return info.estimatedTime;
}

enum { SHORT_SUMS = 100 };

/* None needs the result of another. */
static float estimate_separate_sums(const struct rank *rank, int *data)
{
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    NCCL_OK(ncclGroupStart());
    for (int i = 0; i < SHORT_SUMS; i++)
        NCCL_OK(ncclAllReduce(data + i, data + i, 1, ncclInt32, ncclSum, rank->comm, rank->stream.handle));
    NCCL_OK(ncclGroupSimulateEnd(&info));
    return info.estimatedTime;
}

TEST_RANKS(an_estimate_counts_one_latency_for_allreduces_that_are_fused, 2, true)
{
    int *data = series(rank, SHORT_SUMS, 0, 0);
    const float one = estimate_sums(rank, data, 1, 1), separate = estimate_separate_sums(rank, data);
    CHECK(separate > one && separate < 3 * one);
    CHECK(estimate_sums(rank, data, 1, SHORT_SUMS) > 50 * one);
}

static void estimate_through_host(struct rank *rank)
{
    enum { PCIE_BYTES_PER_US = 25000 };
    int *data = series(rank, LOTS, 0, 0);
    CHECK(estimate_separate_sums(rank, data) > 50 * estimate_sums(rank, data, 1, 1));
    CHECK(estimate_sums(rank, data, LOTS, 1) > (float)(LOTS * sizeof(int)) / PCIE_BYTES_PER_US);
}

TEST(without_peer_access_an_estimate_fuses_nothing_and_is_no_quicker_than_pcie)
{
    setenv("FERRY_P2P_LEVEL", "none", true);
    run_ranks(2, true, estimate_through_host);
}

static float *long_sums; /* by the number of islands */

/* Only rank 0 estimates, so a call that ran would never end. */
static void estimate(struct rank *rank)
{
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    int *data = series(rank, LOTS, 1, 0);
    if (rank->id == 0) {
        const float few = estimate_sums(rank, data, FEW, 1), lots = estimate_sums(rank, data, LOTS, 1);
        CHECK(few > 0 && lots > 2 * few && estimate_sums(rank, data, LOTS, 3) > 2 * lots);
        CHECK(estimate_sums(rank, data, FEW, 0) == 0);
        long_sums[ncclTeamRail(rank->comm).nRanks] = lots;
        NCCL_OK(ncclGroupStart());
        NCCL_OK(ncclSend(data, LOTS, ncclInt32, 1, rank->comm, rank->stream.handle));
        NCCL_OK(ncclSignal(1, 0, 0, 0, rank->comm, rank->stream.handle));
        NCCL_OK(ncclGroupStart());
        NCCL_OK(ncclGroupSimulateEnd(&info));
        CHECK(info.estimatedTime < 0);
        NCCL_OK(ncclGroupSimulateEnd(&info));
        CHECK(info.estimatedTime > few);

        NCCL_GIVES(ncclGroupSimulateEnd(&info), ncclInvalidUsage, "no group");
        NCCL_OK(ncclGroupStart());
        NCCL_OK(ncclAllReduce(data, data, FEW, ncclInt32, ncclSum, rank->comm, rank->stream.handle));
        INVALID(ncclGroupSimulateEnd(&(ncclSimInfo_t){0}), "NCCL_SIM_INFO_INITIALIZER");
    }
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclAllReduce(data, data, LOTS, ncclInt32, ncclSum, rank->comm, rank->stream.handle));
    NCCL_OK(ncclGroupSimulateEnd(NULL));
    CHECK(is_series(rank, data, LOTS, 2, 0));
}

TEST(a_simulated_group_does_not_run_and_its_time_grows_with_its_work)
{
    long_sums = test_shared_memory(3 * sizeof(float));
    run_ranks(2, true, estimate);
    setenv("FERRY_ISLAND_SIZE", "1", true);
    run_ranks(2, true, estimate);
    CHECK(long_sums[1] > 0 && long_sums[2] > long_sums[1]);
}
