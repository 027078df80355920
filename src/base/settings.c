/* The table of settings, which the parser, ferry-info and the check of the docs all read. */
#include "base/settings.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/sized.h"
#include "base/status.h"
#include "base/text.h"

enum form { NUMBER, POWER_OF_TWO, WORDS_ONLY, TEXT, SECRET };

struct word {
    const char *text;
    int64_t value;
};

struct setting {
    const char *name;
    size_t offset, bytes;
    const char *default_value;
    enum form form;
    uint64_t least, most;
    const struct word *words; /* ends with a NULL text */
    const char *help;
};

static const struct word auto_or_none[] = {{"auto", FERRY_AUTO}, {"none", FERRY_NONE}, {NULL, 0}};
static const struct word just_auto[] = {{"auto", FERRY_AUTO}, {NULL, 0}};
static const struct word never[] = {{"never", FERRY_NONE}, {NULL, 0}};
static const struct word yes_or_no[] = {{"yes", 1}, {"no", 0}, {NULL, 0}};
static const struct word copies[] = {
    {"auto", FERRY_AUTO}, {"engine", FERRY_COPY_ENGINE}, {"kernel", FERRY_COPY_KERNEL}, {NULL, 0}};
static const struct word paths[] = {{"auto", FERRY_PATH_AUTO}, {"proxy", FERRY_PATH_PROXY}, {NULL, 0}};
static const struct word auto_or_never[] = {{"auto", FERRY_AUTO}, {"never", FERRY_NONE}, {NULL, 0}};
static const struct word gpu_directs[] = {{"auto", FERRY_AUTO},
                                          {"dmabuf", FERRY_GPU_DIRECT_DMABUF},
                                          {"peermem", FERRY_GPU_DIRECT_PEERMEM},
                                          {"no", FERRY_GPU_DIRECT_NO},
                                          {"yes", FERRY_AUTO},
                                          {NULL, 0}};
static const struct word auto_yes_or_no[] = {{"auto", FERRY_AUTO}, {"yes", 1}, {"no", 0}, {NULL, 0}};
static const struct word distances[] = {{"auto", FERRY_AUTO},        {"pix", FERRY_DISTANCE_PIX},
                                        {"pxb", FERRY_DISTANCE_PXB}, {"phb", FERRY_DISTANCE_PHB},
                                        {"sys", FERRY_DISTANCE_SYS}, {NULL, 0}};
static const struct word p2p_levels[] = {{"auto", FERRY_AUTO},         {"none", FERRY_P2P_LEVEL_NONE},
                                         {"nvl", FERRY_P2P_LEVEL_NVL}, {"pix", FERRY_P2P_LEVEL_PIX},
                                         {"pxb", FERRY_P2P_LEVEL_PXB}, {"phb", FERRY_P2P_LEVEL_PHB},
                                         {"sys", FERRY_P2P_LEVEL_SYS}, {NULL, 0}};
static const struct word algorithms[] = {{"auto", FERRY_ALGORITHM_AUTO},
                                         {"one-shot", FERRY_ALGORITHM_ONE_SHOT},
                                         {"two-shot", FERRY_ALGORITHM_TWO_SHOT},
                                         {"multicast", FERRY_ALGORITHM_MULTICAST},
                                         {"hierarchical", FERRY_ALGORITHM_HIERARCHICAL},
                                         {NULL, 0}};
static const struct word levels[] = {{"error", FERRY_LOG_ERROR},
                                     {"warn", FERRY_LOG_WARN},
                                     {"info", FERRY_LOG_INFO},
                                     {"debug", FERRY_LOG_DEBUG},
                                     {NULL, 0}};

#define FIELD(name) offsetof(ferry_options, name), sizeof(((ferry_options *)NULL)->name)

static const struct setting settings[] = {
    {"FERRY_FIFO_SIZE", FIELD(fifo_size), "16384", POWER_OF_TWO, 2, 1 << 20, NULL,
     "The number of slots in each FIFO between kernels or CPU threads and the proxy. A slot takes 32 bytes."},
    {"FERRY_TIMEOUT_MS", FIELD(timeout_ms), "600000", NUMBER, 1, 1000000000, never,
     "How long a wait, a flush, a post to a full FIFO or a set-up call may take before it fails."},
    {"FERRY_KEEPALIVE_MS", FIELD(keepalive_ms), "auto", NUMBER, 2000, 1000000000, auto_or_never,
     "How long a peer's node may be silent before Ferry treats the peer as gone. auto is FERRY_TIMEOUT_MS "
     "plus one minute, or 10 minutes if that setting is never."},
    {"FERRY_TRANSPORT", FIELD(transport), "auto", TEXT, 0, 0, NULL,
     "The transport for channels that do not name one. auto picks the best one that reaches the peer."
     " A list after ^, such as ^shm,verbs, means auto, and that no channel or team may use those "
     "transports."},
    {"FERRY_PATH", FIELD(path), "auto", WORDS_ONLY, 0, 0, paths,
     "With auto, the threads that post short work to a mapped peer do it themselves. With proxy, every post "
     "goes through the proxy."},
    {"FERRY_COPY", FIELD(copy), "auto", WORDS_ONLY, 0, 0, copies,
     "Whether cuda_ipc copies with Ferry's copy kernel, which a waiting kernel can stand in for, or only "
     "with the CUDA driver's calls (engine), which take no SM between two GPUs. engine also turns off "
     "the direct path for kernels. auto is the kernel."},
    {"FERRY_STUCK_MS", FIELD(stuck_ms), "auto", NUMBER, 1, 1000000000, auto_or_never,
     "How long the CUDA driver may hold up a copy before its channel fails. auto is 60000, or half of "
     "FERRY_TIMEOUT_MS if that is less."},
    {"FERRY_STAGING_SIZE", FIELD(staging_size), "16777216", POWER_OF_TWO, 4096, 1 << 28, NULL,
     "The size in bytes of a staging area in host memory. A staging area on a GPU is four times as large."},
    {"FERRY_NIC", FIELD(nic), "", TEXT, 0, 0, NULL,
     "The NICs that Ferry may use: a list with optional ports, such as mlx5_0:1,mlx5_1, or a filter, such "
     "as mlx5* or ^mlx5_2. By default it uses those nearest to the GPU."},
    {"FERRY_NIC_COUNT", FIELD(nic_count), "auto", NUMBER, 1, 8, just_auto,
     "How many NICs a rank uses. A channel's connection number selects one of them. auto is all of the GPU's "
     "nearest NICs with verbs and libfabric, two progress threads with tcp if the rank has a GPU and cores "
     "to spare, and otherwise one."},
    {"FERRY_NIC_ATOMICS", FIELD(nic_atomics), "auto", WORDS_ONLY, 0, 0, auto_yes_or_no,
     "Whether the NIC performs atomic adds. auto lets it if they are also atomic with respect to other "
     "writers. Use yes only if just one NIC adds to each word."},
    {"FERRY_GPU_DIRECT", FIELD(gpu_direct), "auto", WORDS_ONLY, 0, 0, gpu_directs,
     "How a NIC accesses GPU memory. auto and yes try dma-buf and then peer memory. With no, the data is "
     "staged through host memory."},
    {"FERRY_GPU_DIRECT_LEVEL", FIELD(gpu_direct_level), "auto", WORDS_ONLY, 0, 0, distances,
     "The greatest distance between a NIC and a GPU at which FERRY_GPU_DIRECT=auto lets the NIC access GPU"
     " memory: one PCI switch (pix), several (pxb), one NUMA node (phb) or any (sys). auto is pxb, or phb "
     "for a GPU that is coherent with its CPU, or sys where the PCI topology is hidden."},
    {"FERRY_IB_HCA", FIELD(ib_hca), "", TEXT, 0, 0, NULL,
     "The InfiniBand and RoCE NICs that Ferry may use, unless FERRY_NIC is set. The syntax is that of "
     "FERRY_SOCKET_IFNAME, and each name may end in :port. It does not affect EFA or Slingshot."},
    {"FERRY_IB_GID_INDEX", FIELD(ib_gid_index), "auto", NUMBER, 0, 255, just_auto,
     "The index in the port's GID table. auto picks a routable RoCE v2 GID."},
    {"FERRY_IB_MTU", FIELD(ib_mtu), "auto", POWER_OF_TWO, 256, 4096, just_auto,
     "The largest packet size in bytes. auto uses the smaller MTU of the two ports."},
    {"FERRY_IB_PKEY", FIELD(ib_pkey), "auto", NUMBER, 1, 65535, just_auto,
     "The partition key. auto uses the first one in the port's table."},
    {"FERRY_IB_TRAFFIC_CLASS", FIELD(ib_traffic_class), "0", NUMBER, 0, 255, NULL,
     "The traffic class of routed packets."},
    {"FERRY_IB_SERVICE_LEVEL", FIELD(ib_service_level), "0", NUMBER, 0, 15, NULL,
     "The InfiniBand service level."},
    {"FERRY_IB_TIMEOUT", FIELD(ib_timeout), "20", NUMBER, 1, 31, NULL,
     "The NIC resends an unacknowledged packet after 4.096 us times 2 to this power, up to 6 times."},
    {"FERRY_IB_QUEUE_DEPTH", FIELD(ib_queue_depth), "512", NUMBER, 4, 32768, NULL,
     "The number of work requests that each send queue holds."},
    {"FERRY_P2P_LEVEL", FIELD(p2p_level), "auto", WORDS_ONLY, 0, 0, p2p_levels,
     "The greatest distance at which a GPU maps another rank's GPU memory. Beyond it, collectives go "
     "through host memory and channels are staged. auto limits only the collectives, to NCCL's default."},
    {"FERRY_NVLINK_FABRIC", FIELD(nvlink_fabric), "yes", WORDS_ONLY, 0, 0, yes_or_no,
     "Whether ranks on different nodes may map each other's GPU memory over multi-node NVLink."},
    {"FERRY_MULTICAST", FIELD(multicast), "auto", WORDS_ONLY, 0, 0, auto_yes_or_no,
     "Whether teams use NVLink multicast. auto uses it where it works. With yes, it is an error if "
     "multicast cannot be set up."},
    {"FERRY_ALGORITHM", FIELD(algorithm), "auto", WORDS_ONLY, 0, 0, algorithms,
     "The algorithm for allreduces that do not name one. auto chooses by size and topology."},
    {"FERRY_REPRODUCIBLE", FIELD(reproducible), "no", WORDS_ONLY, 0, 0, yes_or_no,
     "With yes, the result for an element of a reduction has the same bits regardless of the count and of "
     "the element's position."},
    {"FERRY_CHECK_CALLS", FIELD(check_calls), "no", WORDS_ONLY, 0, 0, yes_or_no,
     "With yes, the ranks compare the arguments of each collective before they queue it, and refuse it if "
     "they differ."},
    {"FERRY_COLL_BLOCKS", FIELD(coll_blocks), "32", NUMBER, 1, 128, NULL,
     "The largest number of thread blocks that a collective's kernel uses."},
    {"FERRY_ISLAND_SIZE", FIELD(island_size), "128", NUMBER, 1, 128, NULL,
     "The largest number of ranks in an island, within which a collective's ranks map each other's memory. "
     "Islands communicate over port channels."},
    {"FERRY_PROXY_THREADS", FIELD(proxy_threads), "1", NUMBER, 1, 8, NULL,
     "How many proxy threads a rank has, each with its own FIFOs. A channel's connection number selects one"
     " of them."},
    {"FERRY_GPU", FIELD(gpu), "auto", NUMBER, 0, 1023, auto_or_none,
     "The rank's GPU. auto uses the calling thread's current GPU, or else picks one by local rank. Without "
     "a GPU, auto means none."},
    {"FERRY_NUMA_NODE", FIELD(numa_node), "auto", NUMBER, 0, 1023, auto_or_none,
     "The NUMA node for the proxy and its memory. auto uses the GPU's node."},
    {"FERRY_PROXY_AUTOSTART", FIELD(proxy_autostart), "yes", WORDS_ONLY, 0, 0, yes_or_no,
     "With no, the proxy leaves all triggers in the FIFO until you call ferry_proxy_start()."},
    {"FERRY_SPIN_US", FIELD(spin_us), "100000", NUMBER, 0, 1000000000, NULL,
     "How long the proxy keeps spinning after its last work, before it starts to sleep."},
    {"FERRY_SLEEP_US", FIELD(sleep_us), "auto", NUMBER, 1, 100000, just_auto,
     "How long an idle proxy sleeps between polls. auto is 250, or longer where polling that often would "
     "use 2% of a core."},
    {"FERRY_LOG", FIELD(log), "warn", WORDS_ONLY, 0, 0, levels,
     "The most detailed level of message that the process writes to standard error."},
    {"FERRY_REPORT_MS", FIELD(report_ms), "auto", NUMBER, 1, 1000000000, auto_or_never,
     "How long a wait lasts before Ferry logs a hang report. auto is 30000, or half of FERRY_TIMEOUT_MS if "
     "that is less."},
    {"FERRY_COUNTERS", FIELD(counters), "no", WORDS_ONLY, 0, 0, yes_or_no,
     "Whether the proxy also counts its batches, its busy time and the work that has completed."},
    {"FERRY_TRACE", FIELD(trace), "", TEXT, 0, 0, NULL,
     "A path prefix that turns tracing on. Each communicator writes its trace to PREFIX-ID.json."},
    {"FERRY_TRACE_EVENTS", FIELD(trace_events), "131072", POWER_OF_TWO, 16, 1 << 26, NULL,
     "How many of its latest events each proxy thread keeps for a trace. An event takes 40 bytes."},
    {"FERRY_NVTX", FIELD(nvtx), "no", WORDS_ONLY, 0, 0, yes_or_no,
     "Whether Ferry marks its calls and the proxy's batches as NVTX ranges."},
    {"FERRY_ADDRESS", FIELD(address), "", TEXT, 0, 0, NULL,
     "The host:port at which rank 0 listens during start-up. It overrides the address that Ferry derives "
     "from the launcher."},
    {"FERRY_SECRET", FIELD(secret), "", SECRET, 0, 0, NULL,
     "A secret that all ranks must have, however they start. It replaces the key that Ferry derives from "
     "the launcher."},
    {"FERRY_SOCKET_IFNAME", FIELD(socket_ifname), "", TEXT, 0, 0, NULL,
     "The network interfaces for control sockets between nodes, and for the address in an id. List name "
     "prefixes, such as eth,ib. A leading = means exact names, and a leading ^ excludes them."},
    {"FERRY_COUNTER_START", FIELD(counter_start), "0", NUMBER, 0, UINT64_MAX, NULL,
     "The initial value of a port channel's counters, for testing wrap-around. A semaphore is the sum of "
     "two counters, so it starts at twice this value."},
};

enum { SETTING_COUNT = FERRY_COUNT(settings) };

static bool is_text(const struct setting *setting)
{
    return setting->form == TEXT || setting->form == SECRET;
}

/* A duration's name ends with its unit. 0 for any other setting. */
static uint64_t time_unit_of(const struct setting *setting)
{
    const char *suffix = strrchr(setting->name, '_');
    return strcmp(suffix, "_MS") == 0 ? FERRY_MS : strcmp(suffix, "_US") == 0 ? FERRY_US : 0;
}

static bool in_range(const struct setting *setting, uint64_t value)
{
    return setting->form != WORDS_ONLY && value >= setting->least && value <= setting->most &&
           (setting->form != POWER_OF_TWO || (value & (value - 1)) == 0);
}

static const char *word_for(const struct setting *setting, uint64_t value)
{
    for (const struct word *word = setting->words; word && word->text; word++)
        if ((uint64_t)word->value == value)
            return word->text;
    return NULL;
}

static void describe_allowed(const struct setting *setting, char *text, size_t capacity)
{
    text[0] = '\0';
    if (is_text(setting))
        ferry_append(text, capacity, "up to %zu characters", setting->bytes - 1);
    else if (setting->form != WORDS_ONLY)
        ferry_append(text, capacity, "%s%" PRIu64 " to %" PRIu64,
                     setting->form == POWER_OF_TWO ? "a power of two from " : "", setting->least,
                     setting->most);
    for (const struct word *word = setting->words; word && word->text; word++)
        ferry_append(text, capacity, "%s%s", text[0] ? ", " : "", word->text);
}

static int refuse(const struct setting *setting, const char *value)
{
    char allowed[160];
    describe_allowed(setting, allowed, sizeof(allowed));
    if (time_unit_of(setting) > 0)
        ferry_append(allowed, sizeof(allowed),
                     ", or a time in that range with a unit, such as us, ms, s or min");
    return ferry_fail(FERRY_ERR_ARGUMENT, "%s cannot be \"%.80s\"; allowed: %s", setting->name,
                      setting->form == SECRET ? "(hidden)" : value, allowed);
}

static bool parse_value(const struct setting *setting, const char *text, uint64_t *value)
{
    bool is_yes = false;
    const char *spelling = !ferry_parse_yes_or_no(text, &is_yes) ? text : is_yes ? "yes" : "no";
    for (const struct word *word = setting->words; word && word->text; word++) {
        *value = (uint64_t)word->value;
        if (ferry_text_equal(spelling, word->text))
            return true;
    }
    const uint64_t unit_ns = time_unit_of(setting);
    const bool parsed = unit_ns > 0                     ? ferry_parse_duration(text, unit_ns, value)
                        : setting->form == POWER_OF_TWO ? ferry_parse_size(text, value)
                                                        : ferry_parse_number(text, value);
    return parsed && in_range(setting, *value);
}

static int assign(ferry_options *options, const struct setting *setting, const char *given)
{
    char *field = (char *)options + setting->offset;
    char text[sizeof(options->address) + 1];
    uint64_t value = 0;

    /* Blanks and a carriage return come along from files of variables; in a secret they count. */
    const char *blanks = setting->form == SECRET ? "" : " \t\r\n";
    snprintf(text, sizeof(text), "%s", given + strspn(given, blanks));
    size_t length = strlen(text);
    while (length > 0 && strchr(blanks, text[length - 1]))
        text[--length] = '\0';
    if (length == 0)
        length = (size_t)snprintf(text, sizeof(text), "%s", setting->default_value);

    if (is_text(setting) ? length >= setting->bytes : !parse_value(setting, text, &value))
        return refuse(setting, given);
    if (is_text(setting))
        ferry_copy_sized(field, setting->bytes, text, length);
    else
        memcpy(field, &value, sizeof(value));
    return FERRY_OK;
}

/* A name that was cut short is nearer than any misspelling, however much of it is missing. */
static int distance(const char *name, const struct setting *setting)
{
    const int edits = ferry_edit_distance(name, setting->name);
    return edits > 1 && ferry_text_starts_with(setting->name, name) ? 1 : edits;
}

static const struct setting *nearest(const char *name)
{
    const struct setting *best = &settings[0];
    for (int i = 1; i < SETTING_COUNT; i++)
        if (distance(name, &settings[i]) < distance(name, best))
            best = &settings[i];
    return best;
}

static void warn_of_unknown_variables(void)
{
    for (char **entry = environ; entry && *entry; entry++) {
        char name[64];
        if (!ferry_text_starts_with(*entry, "FERRY_"))
            continue;
        snprintf(name, sizeof(name), "%.*s", (int)strcspn(*entry, "="), *entry);
        const char *known = nearest(name)->name;
        if (strcmp(name, known) != 0)
            ferry_log(FERRY_LOG_WARN, "%s is not a setting and is ignored; the nearest is %s", name, known);
    }
}

static void fall_back(ferry_options *options, const struct setting *setting, int status,
                      struct ferry_error *first)
{
    ferry_error_keep(first, status);
    if (status != FERRY_OK)
        assign(options, setting, "");
}

static int read_environment(ferry_options *options)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct ferry_error error = {FERRY_OK, ""};
    *options = (ferry_options){.size = sizeof(*options)};
    pthread_once(&once, warn_of_unknown_variables);
    for (int i = 0; i < SETTING_COUNT; i++) {
        const char *value = getenv(settings[i].name);
        fall_back(options, &settings[i], assign(options, &settings[i], value ? value : ""), &error);
    }
    return ferry_error_raise(&error);
}

int ferry_options_init_sized(ferry_options *options, size_t size)
{
    ferry_options full;
    if (!options)
        return ferry_fail_null("options");
    if (size < sizeof(options->size))
        return ferry_fail(FERRY_ERR_ARGUMENT, "%zu is not the size of ferry_options", size);
    int status = read_environment(&full);
    full.size = status == FERRY_OK ? size : 0;
    ferry_copy_sized(options, size, &full, sizeof(full));
    return status;
}

static int check_initialised(const ferry_options *options)
{
    if (!options)
        return ferry_fail_null("options");
    if (options->size < sizeof(options->size) || options->size > 65536)
        return ferry_fail(FERRY_ERR_ARGUMENT, "options were not filled in by ferry_options_init()");
    return FERRY_OK;
}

int ferry_options_set(ferry_options *options, const char *name, const char *value)
{
    if (!name || !value)
        return ferry_fail_null(name ? "value" : "name");
    int status = check_initialised(options);
    if (status != FERRY_OK)
        return status;
    const struct setting *setting = nearest(name);
    if (!ferry_text_equal(name, setting->name))
        return ferry_fail(FERRY_ERR_ARGUMENT, "%.80s is not a setting; the nearest is %s", name,
                          setting->name);
    if (setting->offset + setting->bytes > options->size)
        return ferry_fail(FERRY_ERR_ARGUMENT, "%s is newer than this program's ferry.h", setting->name);
    return assign(options, setting, value);
}

/* Returns whether the value is an allowed one. */
static bool show(const ferry_options *options, const struct setting *setting, char *text, size_t capacity)
{
    const char *field = (const char *)options + setting->offset;
    if (is_text(setting)) {
        snprintf(text, capacity, "%.*s", (int)setting->bytes,
                 setting->form == SECRET && field[0] ? "(hidden)" : field);
        return strnlen(field, setting->bytes) < setting->bytes;
    }
    uint64_t value = 0;
    memcpy(&value, field, sizeof(value));
    const char *word = word_for(setting, value);
    if (word)
        snprintf(text, capacity, "%s", word);
    else if (in_range(setting, value))
        snprintf(text, capacity, "%" PRIu64, value);
    else
        snprintf(text, capacity, "%" PRId64, (int64_t)value);
    return word || in_range(setting, value);
}

int ferry_options_resolve(const ferry_options *given, ferry_options *options)
{
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, given ? check_initialised(given) : FERRY_OK);
    const size_t given_size = given && error.status == FERRY_OK ? given->size : 0;
    if (given_size < sizeof(*options))
        ferry_error_keep(&error, read_environment(options));
    if (given_size > 0)
        memcpy(options, given, MIN(given_size, sizeof(*options)));
    options->size = sizeof(*options);
    for (int i = 0; i < SETTING_COUNT; i++) {
        char value[96];
        if (!show(options, &settings[i], value, sizeof(value)))
            fall_back(options, &settings[i], refuse(&settings[i], value), &error);
    }
    return ferry_error_raise(&error);
}

static uint64_t time_ns(int64_t ms, uint64_t auto_ns)
{
    return ms == FERRY_AUTO ? auto_ns : ms == FERRY_NONE ? FERRY_FOREVER : (uint64_t)ms * FERRY_MS;
}

int ferry_side_resolve(int gpu, const char *name, enum ferry_side *side)
{
    if (*side == FERRY_SIDE_AUTO)
        *side = gpu >= 0 ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST;
    if (*side != FERRY_SIDE_KERNEL && *side != FERRY_SIDE_HOST)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "%s is %d; allowed: FERRY_SIDE_AUTO, FERRY_SIDE_KERNEL, FERRY_SIDE_HOST", name,
                          (int)*side);
    if (*side == FERRY_SIDE_KERNEL && gpu < 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s is FERRY_SIDE_KERNEL, but this rank has no GPU", name);
    return FERRY_OK;
}

uint64_t ferry_options_timeout_ns(const ferry_options *options)
{
    return time_ns(options->timeout_ms, FERRY_FOREVER);
}

/* Beyond the deadline, so that a network outage which the waits would outlast does no harm. */
uint64_t ferry_options_keepalive_ns(const ferry_options *options)
{
    const uint64_t timeout_ns = ferry_options_timeout_ns(options);
    return time_ns(options->keepalive_ms,
                   timeout_ns == FERRY_FOREVER ? 600 * FERRY_SECOND : timeout_ns + 60 * FERRY_SECOND);
}

uint64_t ferry_options_report_ns(const ferry_options *options)
{
    return time_ns(options->report_ms, MIN(ferry_options_timeout_ns(options) / 2, 30 * FERRY_SECOND));
}

/* Short of the deadline, so that a waiting kernel gets the cause rather than a timeout. */
uint64_t ferry_options_stuck_ns(const ferry_options *options)
{
    return time_ns(options->stuck_ms, MIN(ferry_options_timeout_ns(options) / 2, 60 * FERRY_SECOND));
}

int ferry_setting_count(void)
{
    return SETTING_COUNT;
}

int ferry_setting_query_sized(const ferry_options *options, int index, ferry_setting_info *info, size_t size)
{
    ferry_options resolved;
    if (!info)
        return ferry_fail_null("info");
    if (index < 0 || index >= SETTING_COUNT)
        return ferry_fail(FERRY_ERR_ARGUMENT, "index is %d; allowed: 0 to %d", index, SETTING_COUNT - 1);
    int status = ferry_options_resolve(options, &resolved);
    if (status != FERRY_OK)
        return status;
    const struct setting *setting = &settings[index];
    ferry_setting_info full = {
        .name = setting->name, .default_value = setting->default_value, .help = setting->help};
    describe_allowed(setting, full.allowed, sizeof(full.allowed));
    show(&resolved, setting, full.value, sizeof(full.value));
    ferry_copy_sized(info, size, &full, sizeof(full));
    return FERRY_OK;
}
