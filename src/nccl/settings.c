#include "nccl/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/status.h"
#include "base/text.h"
#include "device/gpu.h"
#include "nccl/conf.h"

/* NULL if it is empty. */
static const char *text_of(const char *variable)
{
    const char *value = ferry_nccl_getenv(variable);
    return value && value[0] ? value : NULL;
}

/* NCCL goes on with its default where it cannot use a value. */
static void set_option(ferry_options *options, const char *setting, const char *value, const char *source)
{
    if (!text_of(setting) && ferry_options_set(options, setting, value) != FERRY_OK)
        ferry_nccl_warn_of(source, "is ignored: %s", ferry_last_error());
}

static void set_number(ferry_options *options, const char *setting, long value, const char *source)
{
    char text[24];
    snprintf(text, sizeof(text), "%ld", value);
    set_option(options, setting, text, source);
}

/* As NCCL reads it, so that the same line has the same effect: "true" is 0, and "0x10" is 16. */
static long number_of(const char *variable, long if_unset)
{
    const char *value = text_of(variable);
    char *end = NULL;
    if (!value)
        return if_unset;
    const long number = strtol(value, &end, 0);
    if (end[strspn(end, " \t\r")] != '\0')
        ferry_nccl_warn_of(variable, "is \"%.40s\", which counts as %ld, as it does in NCCL", value, number);
    return number;
}

/* NCCL's distances between two devices, nearest first. */
enum level { LOC, NVL, NVB, C2C, PIX, PXB, P2C, PXN, PHB, SYS, NO_LEVEL };

static enum level level_of(const char *variable)
{
    static const char *const names[] = {"LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS"};
    static const enum level by_number[] = {LOC, PIX, PXB, PHB};
    const char *value = text_of(variable);
    uint64_t number = 0;
    if (!value)
        return NO_LEVEL;
    for (enum level level = LOC; level <= SYS; level++)
        if (ferry_text_equal(value, names[level]))
            return level;
    if (ferry_parse_number(value, &number))
        return number < FERRY_COUNT(by_number) ? by_number[number] : SYS;
    ferry_nccl_warn_of(variable, "is ignored: it is \"%.40s\"; allowed: LOC, NVL, PIX, PXB, PHB, SYS, 0 to 5",
                       value);
    return NO_LEVEL;
}

static void read_gdr_level(ferry_options *options)
{
    static const char variable[] = "NCCL_NET_GDR_LEVEL";
    const enum level level = level_of(variable);
    if (level < PIX)
        set_option(options, "FERRY_GPU_DIRECT", "no", variable);
    else if (level != NO_LEVEL)
        set_option(options, "FERRY_GPU_DIRECT_LEVEL",
                   level == PIX  ? "pix"
                   : level < PHB ? "pxb"
                   : level < SYS ? "phb"
                                 : "sys",
                   variable);
}

static void read_p2p_level(ferry_options *options)
{
    static const char *const levels[] = {
        [LOC] = "none", [NVL] = "nvl", [NVB] = "nvl", [C2C] = "nvl", [PIX] = "pix",
        [PXB] = "pxb",  [P2C] = "pxb", [PXN] = "pxb", [PHB] = "phb", [SYS] = "sys"};
    const bool is_disabled = number_of("NCCL_P2P_DISABLE", 0) == 1;
    const enum level level = is_disabled ? LOC : level_of("NCCL_P2P_LEVEL");
    if (level != NO_LEVEL)
        set_option(options, "FERRY_P2P_LEVEL", levels[level],
                   is_disabled ? "NCCL_P2P_DISABLE" : "NCCL_P2P_LEVEL");
}

/* The variables by which a site keeps NCCL off a path that is broken. */
static void read_paths(ferry_options *options)
{
    char excluded[sizeof(options->transport)] = "";
    const char *nics = text_of("NCCL_IB_HCA");
    if (nics)
        set_option(options, "FERRY_IB_HCA", nics, "NCCL_IB_HCA");
    read_p2p_level(options);
    /* Without peer access, cuda_ipc would carry its data through shared host memory too. */
    if (number_of("NCCL_SHM_DISABLE", 0) == 1)
        ferry_append(excluded, sizeof(excluded), "%s,shm",
                     options->p2p_level == FERRY_P2P_LEVEL_NONE ? ",cuda_ipc" : "");
    /* UCX would take the same NICs. So would libfabric, but that also serves EFA and Slingshot. */
    if (number_of("NCCL_IB_DISABLE", 0) != 0) {
        ferry_append(excluded, sizeof(excluded), ",verbs,ucx");
        set_option(options, "FERRY_IB_HCA", "^*", "NCCL_IB_DISABLE");
    }
    /* FERRY_TRANSPORT=auto says no more than its absence does. */
    if (excluded[0] && ferry_text_equal(options->transport, "auto"))
        snprintf(options->transport, sizeof(options->transport), "^%s", excluded + 1);
    if (number_of("NCCL_MNNVL_ENABLE", 1) == 0)
        set_option(options, "FERRY_NVLINK_FABRIC", "no", "NCCL_MNNVL_ENABLE");
    if (number_of("NCCL_NVLS_ENABLE", 1) == 0)
        set_option(options, "FERRY_MULTICAST", "no", "NCCL_NVLS_ENABLE");
    read_gdr_level(options);
}

static void read_variables(struct ferry_nccl_settings *settings)
{
    /* -1 leaves each of these to the library. */
    static const char *const numbers[][2] = {
        {"NCCL_IB_GID_INDEX", "FERRY_IB_GID_INDEX"}, {"NCCL_IB_TC", "FERRY_IB_TRAFFIC_CLASS"},
        {"NCCL_IB_SL", "FERRY_IB_SERVICE_LEVEL"},    {"NCCL_IB_TIMEOUT", "FERRY_IB_TIMEOUT"},
        {"NCCL_MAX_CTAS", "FERRY_COLL_BLOCKS"},
    };
    ferry_options *options = &settings->options;
    for (size_t i = 0; i < FERRY_COUNT(numbers); i++) {
        const char *value = text_of(numbers[i][0]);
        if (value && strcmp(value, "-1") != 0)
            set_option(options, numbers[i][1], value, numbers[i][0]);
    }
    const char *interfaces = text_of("NCCL_SOCKET_IFNAME");
    const char *blocking = text_of("NCCL_COMM_BLOCKING");
    if (interfaces)
        set_option(options, "FERRY_SOCKET_IFNAME", interfaces, "NCCL_SOCKET_IFNAME");
    if (blocking && (strcmp(blocking, "0") == 0 || strcmp(blocking, "1") == 0))
        settings->is_blocking = blocking[0] == '1';
    const long contexts = number_of("NCCL_NUM_RMA_CTX", -1);
    if (contexts >= 0)
        settings->signal_limits.contexts = (int)MIN(contexts, INT_MAX);
    options->log = ferry_nccl_log_level();
    /* NCCL has no deadline, and programs that want one abort. */
    set_option(options, "FERRY_TIMEOUT_MS", "never", "the default");
    read_paths(options);
}

static int check_config(const ncclConfig_t *config)
{
    const struct {
        const char *name;
        int value, least, most;
    } fields[] = {
#define FIELD(name, least, most) {#name, config->name, least, most}
        FIELD(blocking, 0, 1),
        FIELD(cgaClusterSize, 0, INT_MAX),
        FIELD(maxCTAs, 1, INT_MAX),
        FIELD(minCTAs, 1, config->maxCTAs > 0 ? config->maxCTAs : INT_MAX),
        FIELD(splitShare, 0, 1),
        FIELD(shrinkShare, 0, 1),
        FIELD(collnetEnable, 0, 1),
        FIELD(CTAPolicy, 0, 3),
        FIELD(nvlsCTAs, 1, INT_MAX),
        FIELD(nChannelsPerNetPeer, 1, INT_MAX),
        FIELD(nvlinkCentricSched, 0, 1),
        FIELD(graphUsageMode, 0, 2),
        FIELD(numRmaCtx, 0, INT_MAX),
        FIELD(maxP2pPeers, 1, INT_MAX),
        FIELD(graphStreamOrdering, 0, 1),
        FIELD(launchOrderImplicit, 0, 1),
        FIELD(numRmaSig, 0, INT_MAX),
        FIELD(rmaEagerInit, 0, 1),
        FIELD(hostCftMode, 1, 3),
        FIELD(nvlsHostMode, 0, INT_MAX),
#undef FIELD
    };
    for (size_t i = 0; i < FERRY_COUNT(fields); i++)
        if (fields[i].value != NCCL_UNSET &&
            (fields[i].value < fields[i].least || fields[i].value > fields[i].most))
            return ferry_fail(FERRY_ERR_ARGUMENT, "the config's %s is %d; allowed: %d to %d", fields[i].name,
                              fields[i].value, fields[i].least, fields[i].most);
    return FERRY_OK;
}

/* Some releases end in padding, where the next have a field. */
static size_t config_bytes_of(unsigned version)
{
    static const struct {
        unsigned version;
        size_t first_new_field;
    } releases[] = {
        {21700, offsetof(ncclConfig_t, cgaClusterSize)},
        {22600, offsetof(ncclConfig_t, trafficClass)},
        {22800, offsetof(ncclConfig_t, nChannelsPerNetPeer)},
        {22900, offsetof(ncclConfig_t, graphUsageMode)},
        {23000, offsetof(ncclConfig_t, maxP2pPeers)},
        {23005, offsetof(ncclConfig_t, graphStreamOrdering)},
        {23100, offsetof(ncclConfig_t, launchOrderImplicit)},
    };
    for (size_t i = 0; i < FERRY_COUNT(releases); i++)
        if (version < releases[i].version)
            return releases[i].first_new_field;
    return sizeof(ncclConfig_t);
}

static int read_config(const ncclConfig_t *given, struct ferry_nccl_settings *settings)
{
    enum { MOST_BLOCKS = 128, HIGHEST_SERVICE_LEVEL = 15 };
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    if (given->size < offsetof(ncclConfig_t, blocking) || given->magic != NCCL_CONFIG_MAGIC)
        return ferry_fail(FERRY_ERR_ARGUMENT, "the config is not from NCCL_CONFIG_INITIALIZER");
    memcpy(&config, given, MIN(given->size, config_bytes_of(given->version)));
    const int status = check_config(&config);
    if (status != FERRY_OK)
        return status;
    settings->is_blocking = config.blocking != 0;
    if (config.numRmaCtx != NCCL_UNSET)
        settings->signal_limits.contexts = config.numRmaCtx;
    if (config.numRmaSig != NCCL_UNSET)
        settings->signal_limits.indexes = config.numRmaSig;
    if (config.maxCTAs != NCCL_UNSET)
        set_number(&settings->options, "FERRY_COLL_BLOCKS",
                   config.maxCTAs < MOST_BLOCKS ? config.maxCTAs : MOST_BLOCKS, "the config's maxCTAs");
    if (config.nvlsHostMode > 0)
        set_option(&settings->options, "FERRY_MULTICAST", "no", "the config's nvlsHostMode");
    if (config.trafficClass >= 0)
        set_number(&settings->options, "FERRY_IB_TRAFFIC_CLASS", config.trafficClass,
                   "the config's trafficClass");
    if (config.trafficClass >= 0 && config.trafficClass <= HIGHEST_SERVICE_LEVEL)
        set_number(&settings->options, "FERRY_IB_SERVICE_LEVEL", config.trafficClass,
                   "the config's trafficClass");
    return FERRY_OK;
}

/* As in CUDA's runtime, a thread that has chosen none is on the first. */
static int choose_gpu(int64_t *gpu)
{
    int count = 0;
    const int status = ferry_gpu_count(&count);
    const int current = status == FERRY_OK ? ferry_gpu_current() : FERRY_NONE;
    *gpu = status != FERRY_OK ? FERRY_NONE : current >= 0 ? current : 0;
    /* A driver that is there but fails is no reason to take the caller's pointers for the host's. */
    return status == FERRY_ERR_UNSUPPORTED ? FERRY_OK : status;
}

static int read_all(const ncclConfig_t *config, struct ferry_nccl_settings *settings)
{
    ferry_nccl_start_log();
    settings->is_blocking = true;
    settings->signal_limits = (struct ferry_nccl_signal_limits){1, 1};
    int status = ferry_options_init(&settings->options);
    if (status == FERRY_OK)
        status = ferry_nccl_conf_read();
    if (status != FERRY_OK)
        return status;
    ferry_nccl_conf_log();
    ferry_nccl_conf_apply(&settings->options);
    if (config)
        status = read_config(config, settings);
    if (status == FERRY_OK)
        read_variables(settings);
    return status;
}

bool ferry_nccl_mixes_graphs(void)
{
    const char *value = text_of("NCCL_GRAPH_MIXING_SUPPORT");
    char *end = NULL;
    const long number = value ? strtol(value, &end, 0) : 1;
    if (value && end == value)
        ferry_nccl_warn_of("NCCL_GRAPH_MIXING_SUPPORT", "is ignored: it is \"%s\"; allowed: 0, 1", value);
    return number != 0 || end == value;
}

int ferry_nccl_read_options(ferry_options *options)
{
    struct ferry_nccl_settings settings;
    const int status = read_all(NULL, &settings);
    *options = settings.options;
    return status;
}

int ferry_nccl_read_settings(const ncclConfig_t *config, struct ferry_nccl_settings *settings)
{
    const int status = read_all(config, settings);
    return status == FERRY_OK && settings->options.gpu == FERRY_AUTO ? choose_gpu(&settings->options.gpu)
                                                                     : status;
}
