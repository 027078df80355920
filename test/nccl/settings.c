/* Tests how NCCL's variables and ncclConfig_t map to Ferry's settings. */
#include "nccl/settings.h"

#include <stdio.h>
#include <unistd.h>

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
    CHECK_EQUAL(strcmp(OPTIONS_WITH("NCCL_IB_HCA", "mlx5,mlx4_0:2").nic, "mlx5*,mlx4_0*:2"), 0);
    CHECK_EQUAL(strcmp(OPTIONS_WITH("NCCL_IB_HCA", "^=mlx5_1").nic, "^=mlx5_1"), 0);
    CHECK_EQUAL(strcmp(OPTIONS_WITH("FERRY_NIC", "own").nic, "own"), 0);

    ncclUniqueId id;
    unsetenv("FERRY_SOCKET_IFNAME");
    setenv("NCCL_SOCKET_IFNAME", "nowhere", true);
    NCCL_GIVES(ncclGetUniqueId(&id), ncclInvalidArgument, "\"nowhere\" matches no interface");
    CHECK_EQUAL(strcmp(OPTIONS_WITH("FERRY_SOCKET_IFNAME", "lo").socket_ifname, "lo"), 0);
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
