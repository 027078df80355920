/* Tests how NCCL's variables and ncclConfig_t map to Ferry's settings. */
#include "nccl/settings.h"

#include <stdio.h>
#include <unistd.h>

#include "nccl/comm.h"
#include "test/nccl/fixture.h"

static struct ferry_nccl_settings with(const char *variable, const char *value, const ncclConfig_t *config)
{
    struct ferry_nccl_settings settings;
    setenv(variable, value, true);
    CHECK_OK(ferry_nccl_read_settings(config, &settings));
    return settings;
}

#define OPTIONS_WITH(variable, value) with(variable, value, NULL).options

TEST(nccls_variables_apply_unless_ferrys_are_set)
{
    CHECK_EQUAL(OPTIONS_WITH("FERRY_LOG", "").log, FERRY_LOG_WARN);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_DEBUG", "trace").log, FERRY_LOG_DEBUG);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_DEBUG", "INFO").log, FERRY_LOG_INFO);
    CHECK_EQUAL(OPTIONS_WITH("FERRY_LOG", "error").log, FERRY_LOG_ERROR);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_IB_GID_INDEX", "-1").ib_gid_index, FERRY_AUTO);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_IB_GID_INDEX", "three").ib_gid_index, FERRY_AUTO);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_IB_GID_INDEX", "3").ib_gid_index, 3);
    CHECK_EQUAL(OPTIONS_WITH("FERRY_IB_GID_INDEX", "1").ib_gid_index, 1);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_NVLS_ENABLE", "0").multicast, 0);
    CHECK_EQUAL(OPTIONS_WITH("FERRY_TIMEOUT_MS", "").timeout_ms, FERRY_NONE);
    CHECK_EQUAL(OPTIONS_WITH("FERRY_TIMEOUT_MS", "9").timeout_ms, 9);
    CHECK_EQUAL(strcmp(OPTIONS_WITH("NCCL_IB_HCA", "mlx5,mlx4_0:2").ib_hca, "mlx5,mlx4_0:2"), 0);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_IB_HCA", "mlx5").nic[0], '\0');
    CHECK_EQUAL(strcmp(OPTIONS_WITH("FERRY_IB_HCA", "own").ib_hca, "own"), 0);

    ncclUniqueId id;
    unsetenv("FERRY_SOCKET_IFNAME");
    setenv("NCCL_SOCKET_IFNAME", "nowhere", true);
    NCCL_GIVES(ncclGetUniqueId(&id), ncclInvalidArgument, "\"nowhere\" matches no interface");
    CHECK_EQUAL(strcmp(OPTIONS_WITH("FERRY_SOCKET_IFNAME", "lo").socket_ifname, "lo"), 0);
}

TEST(the_variables_that_turn_a_path_off_have_nccls_meanings)
{
    static const struct {
        const char *value;
        int64_t method, level;
    } gdr[] = {{"LOC", FERRY_GPU_DIRECT_NO, FERRY_AUTO}, {"0", FERRY_GPU_DIRECT_NO, FERRY_AUTO},
               {"PIX", FERRY_AUTO, FERRY_DISTANCE_PIX},  {"2", FERRY_AUTO, FERRY_DISTANCE_PXB},
               {"PXB", FERRY_AUTO, FERRY_DISTANCE_PXB},  {"phb", FERRY_AUTO, FERRY_DISTANCE_PHB},
               {"5", FERRY_AUTO, FERRY_DISTANCE_SYS},    {"far", FERRY_AUTO, FERRY_AUTO}};
    for (size_t i = 0; i < COUNT_OF(gdr); i++) {
        const ferry_options options = OPTIONS_WITH("NCCL_NET_GDR_LEVEL", gdr[i].value);
        CHECK(options.gpu_direct == gdr[i].method && options.gpu_direct_level == gdr[i].level);
    }
    CHECK_EQUAL(OPTIONS_WITH("NCCL_MNNVL_ENABLE", "2").nvlink_fabric, 1);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_MNNVL_ENABLE", "0").nvlink_fabric, 0);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_P2P_DISABLE", "0").p2p_level, FERRY_AUTO);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_P2P_LEVEL", "LOC").p2p_level, FERRY_P2P_LEVEL_NONE);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_P2P_LEVEL", "NVL").p2p_level, FERRY_P2P_LEVEL_NVL);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_P2P_LEVEL", "2").p2p_level, FERRY_P2P_LEVEL_PXB);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_P2P_LEVEL", "SYS").p2p_level, FERRY_P2P_LEVEL_SYS);
    CHECK_EQUAL(OPTIONS_WITH("NCCL_P2P_DISABLE", "1").p2p_level, FERRY_P2P_LEVEL_NONE);
    CHECK_EQUAL(strcmp(OPTIONS_WITH("NCCL_P2P_DISABLE", "1").transport, "auto"), 0);
    CHECK_EQUAL(strcmp(OPTIONS_WITH("NCCL_SHM_DISABLE", "1").transport, "^cuda_ipc,shm"), 0);
    CHECK_EQUAL(strcmp(OPTIONS_WITH("NCCL_IB_DISABLE", "1").transport, "^cuda_ipc,shm,verbs,ucx"), 0);
    CHECK_EQUAL(strcmp(OPTIONS_WITH("NCCL_IB_HCA", "mlx5").ib_hca, "^*"), 0);
    CHECK_EQUAL(strcmp(OPTIONS_WITH("FERRY_TRANSPORT", "auto").transport, "^cuda_ipc,shm,verbs,ucx"), 0);
    CHECK_EQUAL(strcmp(OPTIONS_WITH("FERRY_TRANSPORT", "shm").transport, "shm"), 0);
}

static const char *joined_by; /* NULL for one island */

static void check_path(struct rank *rank)
{
    ferry_coll_info info;
    CHECK_OK(ferry_coll_query(rank->comm->coll, &info));
    CHECK_EQUAL(info.islands, joined_by ? rank->size : 1);
    const bool is_on_host = getenv("NCCL_P2P_DISABLE") && !joined_by;
    CHECK_EQUAL(info.host_islands, is_on_host);
    CHECK_EQUAL(ncclTeamLsa(rank->comm).nRanks, joined_by || is_on_host ? 1 : rank->size);
    CHECK_EQUAL(strcmp(info.transport, joined_by ? joined_by : ""), 0);
    exercise(rank, rank->comm, rank->id, rank->size);
    int *out = series(rank, LOTS, rank->id, 1), *in = series(rank, LOTS, 0, 0);
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclSend(out, LOTS, ncclInt32, 1 - rank->id, rank->comm, rank->stream.handle));
    NCCL_OK(ncclRecv(in, LOTS, ncclInt32, 1 - rank->id, rank->comm, rank->stream.handle));
    NCCL_OK(ncclGroupEnd());
    CHECK(is_series(rank, in, LOTS, 1 - rank->id, 1));
}

/* Without P2P, the ranks are still one island if they may share host memory. */
TEST(ranks_communicate_by_the_paths_that_are_left)
{
    setenv("NCCL_IB_DISABLE", "1", true);
    setenv("NCCL_SHM_DISABLE", "1", true);
    joined_by = on_gpu ? NULL : "tcp";
    run_ranks(2, true, check_path);
    setenv("NCCL_P2P_DISABLE", "1", true);
    joined_by = "tcp";
    run_ranks(2, true, check_path);
    unsetenv("NCCL_SHM_DISABLE");
    joined_by = NULL;
    run_ranks(2, true, check_path);
}

TEST(variables_override_the_config)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.maxCTAs = 4;
    config.trafficClass = 96;
    const struct ferry_nccl_settings alone = with("NCCL_MAX_CTAS", "", &config);
    CHECK(!alone.is_blocking && alone.options.coll_blocks == 4 && alone.options.ib_traffic_class == 96);
    CHECK_EQUAL(with("NCCL_MAX_CTAS", "8", &config).options.coll_blocks, 8);
    config.trafficClass = 3;
    CHECK_EQUAL(with("NCCL_IB_SL", "", &config).options.ib_service_level, 3);
    CHECK_EQUAL(with("NCCL_IB_SL", "5", &config).options.ib_service_level, 5);
    CHECK(with("NCCL_COMM_BLOCKING", "1", &config).is_blocking);
}

TEST(the_log_goes_to_nccl_debug_file)
{
    char folder[] = "/tmp/ferry-XXXXXX";
    char path[64], text[1000] = "";
    CHECK(mkdtemp(folder));
    snprintf(path, sizeof(path), "%s/log.%%p", folder);
    setenv("NCCL_DEBUG_FILE", path, true);
    setenv("NCCL_DEBUG", "WARN", true);
    unsetenv("FERRY_LOG");
    ncclResetDebugInit();
    CHECK_EQUAL(ncclDevCommDestroy(NULL, NULL), ncclInvalidUsage);
    snprintf(path, sizeof(path), "%s/log.%d", folder, (int)getpid());
    FILE *file = fopen(path, "r");
    CHECK(file && fread(text, 1, sizeof(text) - 1, file) > 0);
    CHECK(fclose(file) == 0 && unlink(path) == 0 && rmdir(folder) == 0);
    CHECK(strstr(text, "NCCL version 2.32.7+ferry") && strstr(text, "warning: ncclDevCommDestroy"));
}
