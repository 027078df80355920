/* Tests the Config forms of the collectives, and the config structs of other releases. */
#include "device/user_stream.h"
#include "test/nccl/fixture.h"

/* Element i of rank r's input is 1000 r + i, and the root is rank 1. */
static void make_each_call(const struct rank *rank, size_t count, const ncclCollConfig_t *config)
{
    ncclComm_t comm = rank->comm;
    cudaStream_t stream = rank->stream.handle;
    const int own = rank->id * (int)count;
    const int *in = series(rank, 2 * count, 1000 * rank->id, 1);
    int *out = series(rank, 2 * count, 0, 0);
    NCCL_OK(ncclAllReduceConfig(in, out, count, ncclInt32, ncclSum, comm, stream, config));
    CHECK(is_series(rank, out, count, 1000, 2));
    NCCL_OK(ncclReduceConfig(in, out, count, ncclInt32, ncclMin, 1, comm, stream, config));
    CHECK(rank->id == 1 ? is_series(rank, out, count, 0, 1) : is_series(rank, out, count, 1000, 2));
    NCCL_OK(ncclReduceScatterConfig(in, out, count, ncclInt32, ncclSum, comm, stream, config));
    CHECK(is_series(rank, out, count, 1000 + 2 * own, 2));
    NCCL_OK(ncclBroadcastConfig(in, out, count, ncclInt32, 1, comm, stream, config));
    CHECK(is_series(rank, out, count, 1000, 1));
    NCCL_OK(ncclAllGatherConfig(in + 1, out, count, ncclInt32, comm, stream, config));
    CHECK(is_series(rank, out, count, 1, 1) && is_series(rank, out + count, count, 1001, 1));
    NCCL_OK(ncclGatherConfig(in + 2, out, count, ncclInt32, 1, comm, stream, config));
    CHECK(is_series(rank, out, count, 1 + rank->id, 1) &&
          is_series(rank, out + count, count, 1001 + rank->id, 1));
    NCCL_OK(ncclAlltoAllConfig(in, out, count, ncclInt32, comm, stream, config));
    CHECK(is_series(rank, out, count, own, 1) && is_series(rank, out + count, count, 1000 + own, 1));
    NCCL_OK(ncclScatterConfig(in, out, count, ncclInt32, 1, comm, stream, config));
    CHECK(is_series(rank, out, count, 1000 + own, 1));
}

TEST_RANKS(each_collective_takes_a_config, 2, true)
{
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    make_each_call(rank, FEW, NULL);
    make_each_call(rank, FEW, &config);
    config.minCTAs = config.maxCTAs = 2;
    config.algSelection = "ring";
    config.forceAlgSelection = 0;
    make_each_call(rank, LOTS / 8, &config);
}

/* The ranks compare their number of blocks, which shows that the limit took effect. */
TEST_RANKS(a_configs_max_ctas_limits_the_blocks, 2, true)
{
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    int *data = series(rank, LOTS, 1, 0);
    config.maxCTAs = 1 + rank->id;
    const ncclResult_t queued =
        ncclAllReduceConfig(data, data, LOTS, ncclInt32, ncclSum, rank->comm, rank->stream.handle, &config);
    NCCL_GIVES(final_result(rank, queued), on_gpu ? ncclInvalidUsage : ncclSuccess, NULL);
}

/* Rank 1 is late. So an event behind rank 0's first call is not complete, and the second call's is behind it.
 */
static void record_launch(struct rank *rank)
{
    const struct rank follower = {.stream = stream_create(true)};
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    int *data = series(rank, FEW, 1, 0);
    CHECK_EQUAL(ferry_stream_record(0, follower.stream.handle, &config.launchCompletionEvent), FERRY_OK);
    for (int is_grouped = 0; is_grouped < 2; is_grouped++) {
        if (rank->id == 1)
            test_barrier(rank);
        NCCL_OK(ncclAllReduce(data, data, FEW, ncclInt32, ncclSum, rank->comm, rank->stream.handle));
        NCCL_OK(is_grouped ? ncclGroupStart() : ncclSuccess);
        NCCL_OK(ncclAllReduceConfig(data, data, FEW, ncclInt32, ncclSum, rank->comm, rank->stream.handle,
                                    &config));
        NCCL_OK(is_grouped ? ncclGroupEnd() : ncclSuccess);
        CHECK_EQUAL(ferry_stream_await_event(0, follower.stream.handle, config.launchCompletionEvent),
                    FERRY_OK);
        if (rank->id == 0) {
            CHECK(!stream_ends_within(&follower, 50));
            test_barrier(rank);
        }
        CHECK(stream_ends_within(&follower, 10000));
    }
    CHECK(is_series(rank, data, FEW, 16, 0));
}

TEST(a_configs_launch_event_is_recorded)
{
    if (!on_gpu)
        test_skip("CPU ranks have no events");
    run_ranks(2, true, record_launch);
}

TEST_RANKS(a_bad_config_of_a_collective_is_refused_by_name, 1, true)
{
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    int *data = series(rank, FEW, 1, 0);
#define GATHER_WITH(config) \
    ncclAllGatherConfig(data, data, 1, ncclInt32, rank->comm, rank->stream.handle, config)
    INVALID(GATHER_WITH(&(ncclCollConfig_t){.size = sizeof(config)}), "NCCL_COLLCONFIG_INITIALIZER");
    config.algSelection = "tree";
    INVALID(GATHER_WITH(&config), "ncclAllGatherConfig: the config's algSelection is \"tree\"");
    config.forceAlgSelection = 2;
    INVALID(GATHER_WITH(&config), "forceAlgSelection is 2");
    config.forceAlgSelection = 0;
    config.CTAPolicy = 4;
    INVALID(GATHER_WITH(&config), "CTAPolicy is 4");
    config.size = offsetof(ncclCollConfig_t, CTAPolicy);
    NCCL_OK(GATHER_WITH(&config));
}

/* Each release's struct ends in padding or in a later release's field, and junk lies from there on. */
TEST_RANKS(a_communicators_config_is_read_as_far_as_its_release_knew, 1, true)
{
    static const struct {
        unsigned version;
        size_t known;
    } releases[] = {{21403, offsetof(ncclConfig_t, cgaClusterSize)},
                    {22105, offsetof(ncclConfig_t, trafficClass)},
                    {22705, offsetof(ncclConfig_t, nChannelsPerNetPeer)},
                    {22809, offsetof(ncclConfig_t, graphUsageMode)},
                    {22907, offsetof(ncclConfig_t, maxP2pPeers)},
                    {23004, offsetof(ncclConfig_t, graphStreamOrdering)},
                    {23007, offsetof(ncclConfig_t, launchOrderImplicit)},
                    {23100, offsetof(ncclConfig_t, nvlsHostMode)}};
    ncclComm_t child = NULL;
    for (size_t i = 0; i < sizeof(releases) / sizeof(*releases); i++) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        memset((char *)&config + releases[i].known, 0xee, sizeof(config) - releases[i].known);
        INVALID(ncclCommSplit(rank->comm, 0, 0, &child, &config), "the config's");
        config.size = (releases[i].known + 7) / 8 * 8;
        config.version = releases[i].version;
        NCCL_OK(ncclCommSplit(rank->comm, 0, 0, &child, &config));
        NCCL_OK(ncclCommDestroy(child));
    }

    struct {
        ncclConfig_t known;
        int later[4];
    } future = {NCCL_CONFIG_INITIALIZER, {-5, -5, -5, -5}};
    future.known.size = sizeof(future);
    future.known.version += 100;
    NCCL_OK(ncclCommSplit(rank->comm, 0, 0, &child, &future.known));
    NCCL_OK(ncclCommDestroy(child));
}
