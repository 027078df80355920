/* Tests that libferry-nccl.so refuses bad input and unsupported calls, with errors that name them. */
#include "test/nccl/fixture.h"

TEST_RANKS(a_bad_start_is_refused_by_name, 1, false)
{
    ncclComm_t comm = NULL;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    const ncclUniqueId id = rank->unique_id;
    INVALID(ncclGetVersion(NULL), "version is NULL");
    INVALID(ncclGetUniqueId(NULL), "uniqueId is NULL");
    INVALID(ncclCommInitRank(NULL, 1, id, 0), "comm is NULL");
    INVALID(ncclCommInitRank(&comm, 0, id, 0), "nranks 0");
    INVALID(ncclCommInitRank(&comm, 2, id, -1), "rank is -1");
    INVALID(ncclCommInitRank(&comm, 1 << 20, id, 0), "1 to 16384");
    INVALID(ncclCommInitRank(&comm, 1, (ncclUniqueId){"junk"}, 0), "the id is damaged");
    INVALID(ncclCommInitRankConfig(&comm, 1, id, 0, &(ncclConfig_t){.blocking = 1}),
            "NCCL_CONFIG_INITIALIZER");
    config.blocking = 2;
    INVALID(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "blocking is 2");
    config.blocking = config.maxCTAs = 1;
    config.minCTAs = 2;
    INVALID(ncclCommInitRankConfig(&comm, 1, id, 0, &config), "minCTAs is 2");
    INVALID(ncclCommInitRankScalable(&comm, 1, 0, 0, &rank->unique_id, NULL), "nId is 0");
    INVALID(ncclCommInitAll(&comm, -1, NULL), "ndev is -1");
    if (on_gpu)
        INVALID(ncclCommInitAll(&comm, 1, (int[]){999}), "is 999");
    CHECK(!comm);
    NCCL_OK(ncclCommDestroy(NULL));
    NCCL_OK(ncclCommAbort(NULL));

    /* A config from an older release ends before the field that is wrong. */
    config.size = offsetof(ncclConfig_t, cgaClusterSize);
    NCCL_OK(ncclCommInitRankConfig(&rank->comm, 1, id, 0, &config));
    NCCL_GIVES(ncclCommInitRank(&comm, 2, id, 1), ncclRemoteError, "the id was used");
}

static void refuse_operators(ncclComm_t comm, int *data)
{
    ncclComm_t other = NULL;
    ncclRedOp_t op = ncclSum, others = ncclSum;
    int factor = 2;
    INVALID(ncclRedOpCreatePreMulSum(&op, NULL, ncclInt32, ncclScalarDevice, comm), "scalar is NULL");
    INVALID(ncclRedOpCreatePreMulSum(&op, &factor, ncclInt32, 2, comm), "residence is 2");
    INVALID(ncclRedOpDestroy(ncclSum, comm), "op is 0");
    NCCL_OK(ncclCommInitAll(&other, 1, NULL));
    NCCL_OK(ncclRedOpCreatePreMulSum(&op, &factor, ncclInt32, ncclScalarHostImmediate, comm));
    NCCL_OK(ncclRedOpCreatePreMulSum(&others, &factor, ncclInt32, ncclScalarHostImmediate, other));
    INVALID(ncclAllReduce(data, data, 1, ncclInt32, others, comm, NULL), "on this communicator");
    INVALID(ncclAllReduce(data, data, 1, ncclFloat32, op, comm, NULL), "created for datatype 2");
    NCCL_OK(ncclRedOpDestroy(op, comm));
    INVALID(ncclAllReduce(data, data, 1, ncclInt32, op, comm, NULL), "not destroyed");
    NCCL_OK(ncclCommDestroy(other));
    INVALID(ncclBcast(data, 1, ncclInt32, 0, other, NULL), "was destroyed");
}

TEST_RANKS(a_bad_call_is_refused_by_name_and_changes_nothing, 2, true)
{
    ncclComm_t comm = rank->comm, child = NULL;
    int *data = series(rank, FEW, 1, 0);
    uint64_t junk[64] = {0};
    void *handle = NULL;
    INVALID(ncclAllReduce(data, data, 1, ncclInt32, ncclSum, NULL, NULL), "ncclAllReduce: comm is NULL");
    INVALID(ncclAllReduce(data, data, 1, ncclInt32, ncclSum, (ncclComm_t)junk, NULL), "not a communicator");
    INVALID(ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, comm, NULL), "datatype is 12");
    INVALID(ncclAllReduce(data, data, 0, ncclInt32, ncclNumOps, comm, NULL), "op is 5");
    INVALID(ncclAllReduce(NULL, data, 1, ncclInt32, ncclSum, comm, NULL), "input is NULL");
    INVALID(ncclAllReduce(data, data + 1, 9, ncclInt32, ncclSum, comm, NULL), "overlap");
    INVALID(ncclAllGather(data, data, SIZE_MAX, ncclInt32, comm, NULL), "count is");
    INVALID(ncclGather(data, data, 0, ncclInt32, 2, comm, NULL), "root is 2");
    INVALID(ncclSend(data, 1, ncclInt32, -1, comm, NULL), "peer is -1");
    INVALID(ncclSend(data, SIZE_MAX / 2, ncclInt32, 0, comm, NULL), "count is");
    INVALID(ncclRecv(NULL, 1, ncclInt32, 0, comm, NULL), "recvbuff is NULL");
    NCCL_GIVES(ncclSend(data, 1, ncclInt32, rank->id, comm, NULL), ncclInvalidUsage, "one group");
    INVALID(ncclCommCount(comm, NULL), "is NULL");
    INVALID(ncclCommGetAsyncError(comm, NULL), "asyncError is NULL");
    INVALID(ncclCommSplit(comm, -2, 0, &child, NULL), "color is -2");
    INVALID(ncclCommShrink(comm, &rank->id, 1, &child, NULL, 0), "not the caller");
    INVALID(ncclCommShrink(comm, NULL, 0, &child, NULL, 0), "excludeRanksCount is 0");
    INVALID(ncclCommShrink(comm, (int[]){1 - rank->id}, 1, &child, NULL, 4), "shrinkFlags is 4");
    INVALID(ncclCommRevoke(comm, 1), "revokeFlags is 1");
    INVALID(ncclCommRegister(comm, NULL, 1, &handle), "buff is NULL");
    INVALID(ncclMemAlloc(NULL, 1), "ptr is NULL");
    INVALID(ncclMemFree(junk), "not from ncclMemAlloc");
    refuse_operators(comm, data);

    NCCL_GIVES(ncclGroupEnd(), ncclInvalidUsage, "no group");
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclAllReduce(data, data, FEW, ncclInt32, ncclSum, comm, rank->stream.handle));
    INVALID(ncclBroadcast(data, NULL, 1, ncclInt32, 0, comm, NULL), "output is NULL");
    INVALID(ncclGroupEnd(), "output is NULL");
    CHECK(is_series(rank, data, FEW, 1, 0));
    exercise(rank, comm, rank->id, 2);
}

TEST_RANKS(ranks_that_disagree_are_told_what_differs, 2, true)
{
    int *data = series(rank, FEW, 1, 0);
    NCCL_GIVES(final_result(rank, ncclAllReduce(data, data, 5 + (size_t)rank->id, ncclInt32, ncclSum,
                                                rank->comm, rank->stream.handle)),
               ncclInvalidUsage, NULL);
    CHECK(strstr(ncclGetLastError(NULL), "differs in the count") ||
          strstr(ncclGetLastError(NULL), "MISMATCH"));
}

static void refuse_among_siblings(struct rank *rank)
{
    enum { PART = (1 << 20) + 1 };
    static int pageable[2][FEW];
    ncclComm_t comms[2];
    const struct stream streams[] = {stream_create(true), stream_create(true)};
    int *data[] = {series(rank, 2 * PART, 1, 0), series(rank, 2 * PART, 2, 0)};
    NCCL_OK(ncclCommInitAll(comms, 2, (int[2]){0}));
    NCCL_OK(ncclGroupStart());
    for (int id = 0; id < 2; id++)
        NCCL_OK(
            ncclAllReduce(pageable[id], data[id], FEW, ncclInt32, ncclSum, comms[id], streams[id].handle));
    NCCL_GIVES(ncclGroupEnd(), ncclInvalidUsage, "pageable");
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclSend(data[0], FEW, ncclInt32, 1, comms[0], streams[0].handle));
    NCCL_OK(ncclRecv(pageable[1], FEW, ncclInt32, 0, comms[1], streams[1].handle));
    NCCL_GIVES(ncclGroupEnd(), ncclInvalidUsage, "pageable");
    NCCL_OK(ncclGroupStart());
    for (int id = 0; id < 2; id++)
        NCCL_OK(ncclAlltoAll(data[id], data[id], PART, ncclInt32, comms[id], streams[id].handle));
    NCCL_GIVES(ncclGroupEnd(), ncclInvalidUsage, "at most 4 MiB");

    NCCL_OK(ncclGroupStart());
    for (int id = 0; id < 2; id++)
        NCCL_OK(ncclAlltoAll(data[id], data[id], PART - 1, ncclInt32, comms[id], streams[id].handle));
    NCCL_OK(ncclGroupEnd());
    for (int id = 0; id < 2; id++)
        stream_finish(&streams[id]);
    for (int id = 0; id < 2; id++) {
        CHECK(is_series(rank, data[id], PART - 1, 1, 0) &&
              is_series(rank, data[id] + PART - 1, PART - 1, 2, 0));
        NCCL_OK(ncclCommDestroy(comms[id]));
    }
}

TEST(a_group_of_several_ranks_refuses_what_would_block_its_thread)
{
    if (!on_gpu)
        test_skip("CPU ranks get a thread each");
    setenv("FERRY_ISLAND_SIZE", "1", true);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", true);
    run_ranks(1, false, refuse_among_siblings);
}

#define LACKS(name, ...) NCCL_GIVES(name(__VA_ARGS__), ncclInvalidUsage, #name)

TEST_RANKS(what_is_not_supported_fails_with_its_name, 2, true)
{
    ncclComm_t comm = rank->comm;
    const ncclTeam_t world = ncclTeamWorld(comm);
    CHECK(world.nRanks == 2 && world.rank == rank->id && ncclTeamRankToWorld(comm, world, 1) == 1);
    LACKS(ncclDevCommCreate, comm, NULL, NULL);
    LACKS(ncclDevCommDestroy, comm, NULL);
    LACKS(ncclLsaBarrierCreateRequirement, world, 1, NULL, NULL);
    LACKS(ncclGinBarrierCreateRequirement, comm, world, 1, NULL, NULL);
    LACKS(ncclLLA2ACreateRequirement, 1, 1, NULL, NULL);
    CHECK(ncclLLA2ACalcSlots(1, 1) == -1 && strstr(ncclGetLastError(NULL), "ncclLLA2ACalcSlots"));
    LACKS(ncclGinOutboxCreateRequirement, 1, 1, NULL, NULL);
    LACKS(ncclGinInboxA2ACreateRequirement, world, 1, 1, NULL, NULL);
    LACKS(ncclGetMultimemDevicePointer, NULL, 0, (ncclMultimemHandle_t){NULL}, NULL);
    LACKS(ncclGetMultimemDeviceLeInfo, NULL, 0, NULL, NULL);
    LACKS(ncclGetCftDeviceLeInfo, NULL, 0, 0, world, NULL, NULL);
    LACKS(ncclGetPeerDeviceLeInfo, NULL, 0, 0, NULL, NULL);
    CHECK(ncclTeamCft(comm, 0).nRanks == 0 && strstr(ncclGetLastError(NULL), "ncclTeamCft:"));
    CHECK(ncclTeamCftMultimem(comm).nRanks == 0 && strstr(ncclGetLastError(NULL), "ncclTeamCftMultimem"));
    LACKS(ncclParamBind, NULL, "NCCL_DEBUG");
    LACKS(ncclParamGetI32, NULL, NULL);
    LACKS(ncclParamGetParameter, "NCCL_DEBUG", NULL, NULL);
    ncclParamDumpAll();
    CHECK(strstr(ncclGetLastError(NULL), "ncclParamDumpAll"));

    ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    NCCL_OK(ncclSetEncryption(&encryption));
    encryption.mode = NCCL_ENCRYPTION_MODE_PSK;
    LACKS(ncclSetEncryption, &encryption);
    encryption.mode = 2;
    INVALID(ncclSetEncryption(&encryption), "mode is 2");
    INVALID(ncclSetEncryption(&(ncclEncryptionConfig_t){0}), "NCCL_ENCRYPTION_CONFIG_INITIALIZER");
    INVALID(ncclSetEncryption(NULL), "config is NULL");
    exercise(rank, comm, rank->id, 2);
}
