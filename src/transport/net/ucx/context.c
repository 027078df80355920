/* A UCP context: the choice of its devices, transports and settings. */
#include "transport/net/ucx/worker.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/interface.h"
#include "base/text.h"
#include "transport/net/nics.h"

enum { VALUE_BYTES = 256, USUAL_SEGMENT_BYTES = 64 << 10 };

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* What the environment or UCX's files have made of a setting, or "". Printing is the only way to ask. */
static int read_setting(const ucp_config_t *config, const char *name, char value[VALUE_BYTES])
{
    char *text = NULL;
    size_t bytes = 0;
    char start[64];
    FILE *stream = open_memstream(&text, &bytes);
    value[0] = '\0';
    if (!stream)
        return ferry_fail_memory("UCX's settings");
    bool is_whole = fputc('\n', stream) != EOF;
    ferry_ucp.config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG);
    is_whole &= fclose(stream) == 0;
    const int length = snprintf(start, sizeof(start), "\nUCX_%s=", name);
    const char *line = text ? strstr(text, start) : NULL;
    if (line)
        snprintf(value, VALUE_BYTES, "%.*s", (int)strcspn(line + length, "\n"), line + length);
    free(text);
    return is_whole ? FERRY_OK : ferry_fail_memory("UCX's settings");
}

static int change_setting(ucp_config_t *config, const char *name, const char *value)
{
    const ucs_status_t status = ferry_ucp.config_modify(config, name, value);
    return status == UCS_OK ? FERRY_OK : ferry_ucx_fail(status, "UCX refuses %s=%s", name, value);
}

/* ---- Devices ---- */

static bool has_rdma_devices(void)
{
    return ferry_check_rdma_devices() == FERRY_OK;
}

/* UCX knows an RDMA device only with a port. */
static void add_port(char device[VALUE_BYTES])
{
    char path[VALUE_BYTES + 32];
    snprintf(path, sizeof(path), "/sys/class/infiniband/%s", device);
    if (access(path, F_OK) == 0)
        ferry_append(device, VALUE_BYTES, ":1");
}

/* Turns a filter into the RDMA ports that it passes, which may be none. */
static void list_nics(const ferry_options *options, char *list, size_t capacity)
{
    const char *setting = options->nic[0] ? options->nic : options->ib_hca;
    const bool is_filter = options->nic[0] ? ferry_is_filter(setting) : setting[0] != '\0';
    glob_t found = {0};
    snprintf(list, capacity, "%s", is_filter ? "" : setting);
    if (!is_filter || glob("/sys/class/infiniband/*/ports/*", 0, NULL, &found) != 0)
        found.gl_pathc = 0;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char *name = found.gl_pathv[i] + strlen("/sys/class/infiniband/");
        const unsigned port = (unsigned)strtoul(strrchr(name, '/') + 1, NULL, 10);
        name[strcspn(name, "/")] = '\0';
        if (ferry_filter_passes(setting, name, port))
            ferry_append(list, capacity, "%s%s:%u", list[0] ? "," : "", name, port);
    }
    globfree(&found);
}

/* `device` gets what UCX is left to choose from. */
static int choose_device(ucp_config_t *config, const struct ferry_transport_host *host,
                         char device[VALUE_BYTES])
{
    const ferry_options *options = host->options;
    struct ferry_address unused;
    char nics[1024];
    int status = read_setting(config, "NET_DEVICES", device);
    if (status != FERRY_OK)
        return status;
    list_nics(options, nics, sizeof(nics));
    /* Left to itself, UCX would take the very NICs that a filter has kept out. */
    const bool excludes_rdma = (options->nic[0] || options->ib_hca[0]) && !nics[0];
    /* Beside RDMA devices, the control sockets' interface is the slow one. Loopback asks for no other. */
    const bool follows_sockets =
        excludes_rdma || strcmp(options->socket_ifname + (options->socket_ifname[0] == '='), "lo") == 0 ||
        (options->socket_ifname[0] && !has_rdma_devices());
    if (!host->nic[0] && (getenv("UCX_NET_DEVICES") || !(nics[0] || follows_sockets)))
        return FERRY_OK;
    if (ferry_pick_nic(host, nics, device, VALUE_BYTES))
        add_port(device);
    else
        status = ferry_address_of_interface(options->socket_ifname, &unused, device, VALUE_BYTES);
    return status == FERRY_OK ? change_setting(config, "NET_DEVICES", device) : status;
}

/* ---- Transports ---- */

static bool is_for_gpus(const char *transport)
{
    return starts_with(transport, "cuda") || starts_with(transport, "gdr_copy") ||
           starts_with(transport, "rocm") || starts_with(transport, "ze_");
}

/* By a transport's name, or a resource's, which is that, a slash and a device. */
static bool is_for_one_node(const char *name)
{
    static const char *const local[] = {"sm", "shm", "mm", "sysv", "posix", "cma", "knem", "xpmem"};
    for (size_t i = 0; i < FERRY_COUNT(local); i++)
        if (strcspn(name, "/") == strlen(local[i]) && starts_with(name, local[i]))
            return true;
    return false;
}

/*
 * UCX's TCP port lets anyone write this process's memory. So the user must have named the transport, and on a
 * node with RDMA also TCP itself, or a device that has nothing else.
 */
static bool may_use_tcp(const struct ferry_transport_host *host, const char *transports, const char *device)
{
    const bool is_listed = transports[0] != '^' && strstr(transports, "tcp");
    char path[VALUE_BYTES + 32];
    snprintf(path, sizeof(path), "/sys/class/net/%s/type", device);
    return host->is_named && (is_listed || !has_rdma_devices() || access(path, F_OK) == 0);
}

/* Within a node Ferry has its own, and a word that the kernel copies between processes may tear. */
static int choose_transports(ucp_config_t *config, const struct ferry_transport_host *host,
                             const char *device, enum ferry_am_side side)
{
    char given[VALUE_BYTES];
    char chosen[VALUE_BYTES + 16] = "";
    char *rest = NULL;
    const int status = read_setting(config, "TLS", given);
    if (status != FERRY_OK)
        return status;
    const bool has_tcp = may_use_tcp(host, given, device);
    const bool is_host = side == FERRY_AM_HOST;
    if (strcmp(given, "all") == 0)
        ferry_append(chosen, sizeof(chosen), "^sm,%s%s", is_host ? "cuda" : "cuda_ipc",
                     has_tcp ? "" : ",tcp");
    else if (given[0] == '^')
        ferry_append(chosen, sizeof(chosen), "%s%s%s", given, is_host ? ",sm,cuda" : "",
                     has_tcp ? "" : ",tcp");
    else
        for (const char *name = strtok_r(given, ",", &rest); name; name = strtok_r(NULL, ",", &rest))
            if (!(is_host && (is_for_gpus(name) || is_for_one_node(name))) &&
                (has_tcp || !strstr(name, "tcp")))
                ferry_append(chosen, sizeof(chosen), "%s%s", chosen[0] ? "," : "", name);
    return change_setting(config, "TLS", chosen[0] ? chosen : "self");
}

/* ---- The context ---- */

static void add_resource(struct ferry_ucx_context *context, const char *resource)
{
    const char *slash = strchr(resource, '/');
    char all[sizeof(context->devices) + 4];
    char entry[VALUE_BYTES];
    if (!slash || starts_with(resource, "self/") || is_for_one_node(resource) || is_for_gpus(resource))
        return;
    context->has_only_tcp &= starts_with(resource, "tcp/");
    snprintf(all, sizeof(all), " %s,", context->devices);
    snprintf(entry, sizeof(entry), " %s,", slash + 1);
    if (!strstr(all, entry))
        ferry_append(context->devices, sizeof(context->devices), "%s%s", context->devices[0] ? ", " : "",
                     slash + 1);
}

/* UCX lists them as "#  resource 1 : md 1 dev 1 flags -- tcp/lo". */
static int list_devices(struct ferry_ucx_context *context)
{
    char *text = NULL;
    char *rest = NULL;
    size_t bytes = 0;
    FILE *stream = open_memstream(&text, &bytes);
    if (!stream)
        return ferry_fail_memory("the list of UCX's devices");
    ferry_ucp.context_print_info(context->handle, stream);
    fclose(stream);
    context->has_only_tcp = true;
    for (char *line = text ? strtok_r(text, "\n", &rest) : NULL; line; line = strtok_r(NULL, "\n", &rest)) {
        const char *last = strrchr(line, ' ');
        if (last && strstr(line, " resource "))
            add_resource(context, last + 1);
    }
    free(text);
    return FERRY_OK;
}

/* Ferry's default for a setting of one of UCX's transports, unless the user has set it. */
static int prefer(ucp_config_t *config, const char *prefix, const char *name, const char *value)
{
    char variable[64];
    snprintf(variable, sizeof(variable), "UCX_%s%s", prefix, name);
    /* Older releases take a name only without its prefix. */
    const char *key = ferry_ucx_is_at_least(17) ? variable + strlen("UCX_") : name;
    return getenv(variable) ? FERRY_OK : change_setting(config, key, value);
}

static int configure_tcp(ucp_config_t *config, struct ferry_ucx_context *context)
{
    /* Otherwise one peer that does not answer would hold the thread in connect() for minutes. */
    int status = prefer(config, "TCP_", "CONN_NB", "y");
    /* TCP's own puts land piecemeal, so a word could tear, and go on after the endpoint is closed. */
    if (status == FERRY_OK)
        status = prefer(config, "TCP_", "PUT_ENABLE", "n");
    context->segment_bytes = USUAL_SEGMENT_BYTES;
    if (status != FERRY_OK || getenv("UCX_TCP_TX_SEG_SIZE") || getenv("UCX_TCP_RX_SEG_SIZE"))
        return status;
    /* Shorter segments cost more system calls, and longer ones leave the receiver's cache. */
    context->segment_bytes = 2 * USUAL_SEGMENT_BYTES;
    status = prefer(config, "TCP_", "RX_SEG_SIZE", "128k");
    return status == FERRY_OK ? prefer(config, "TCP_", "TX_SEG_SIZE", "128k") : status;
}

static int configure(ucp_config_t *config, struct ferry_ucx_context *context, enum ferry_am_side side)
{
    char protocols[VALUE_BYTES];
    int status = read_setting(config, "PROTO_ENABLE", protocols);
    if (status != FERRY_OK)
        return status;
    if (side == FERRY_AM_GPU && protocols[0] == 'n')
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "UCX_PROTO_ENABLE is off");
    status = configure_tcp(config, context);
    /* It would let a signal pass its data on the way to memory. */
    if (status == FERRY_OK && has_rdma_devices())
        status = prefer(config, "IB_", "PCI_RELAXED_ORDERING", "0");
    if (status != FERRY_OK)
        return status;
    /*
     * The cache keeps released memory open to the NIC, and its hook in munmap() can hang a forked child. The
     * new protocols use our keys, and TCP registers nothing.
     */
    const bool needs_cache = has_rdma_devices() && !(ferry_ucx_is_at_least(16) && protocols[0] != 'n');
    if (side == FERRY_AM_HOST && !needs_cache && !getenv("UCX_RCACHE_ENABLE"))
        status = change_setting(config, "RCACHE_ENABLE", "n");
    return status;
}

static int create(struct ferry_ucx_context *context, const ucp_config_t *config, bool adds,
                  const char *device)
{
    const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_NAME,
                                 .features = UCP_FEATURE_RMA | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP |
                                             (adds ? UCP_FEATURE_AMO64 : 0),
                                 .name = "ferry"};
    const ucs_status_t status = ferry_ucp.init_version(1, 13, &params, config, &context->handle);
    const int listing = status == UCS_OK ? list_devices(context) : FERRY_OK;
    if (status != UCS_OK)
        context->handle = NULL;
    if (listing != FERRY_OK || context->devices[0])
        return listing;
    if (status != UCS_OK && status != UCS_ERR_NO_DEVICE)
        return ferry_ucx_fail(status, "cannot start UCX on the device \"%s\"", device);
    return ferry_fail(FERRY_ERR_UNSUPPORTED,
                      "UCX has no network device for \"%s\"; see FERRY_NIC, FERRY_SOCKET_IFNAME, "
                      "UCX_NET_DEVICES and UCX_TLS%s",
                      device, ferry_ucx_warning());
}

static int check_for_cuda(const struct ferry_ucx_context *context)
{
    ucp_context_attr_t attributes = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    if (ferry_ucp.context_query(context->handle, &attributes) != UCS_OK ||
        !(attributes.memory_types & UCS_BIT(UCS_MEMORY_TYPE_CUDA)))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this UCX has no CUDA support, or UCX_TLS leaves it out");
    return FERRY_OK;
}

int ferry_ucx_context_open(struct ferry_ucx_context *context, const struct ferry_transport_host *host,
                           enum ferry_am_side side)
{
    ucp_config_t *config = NULL;
    char device[VALUE_BYTES];
    const ucs_status_t read = ferry_ucp.config_read(NULL, NULL, &config);
    if (read != UCS_OK)
        return ferry_ucx_fail(read, "UCX cannot read its settings");
    int status = choose_device(config, host, device);
    if (status == FERRY_OK)
        status = configure(config, context, side);
    if (status == FERRY_OK)
        status = choose_transports(config, host, device, side);
    if (status == FERRY_OK)
        status = create(context, config, host->options->nic_atomics == 1, device);
    ferry_ucp.config_release(config);
    return status == FERRY_OK && side == FERRY_AM_GPU ? check_for_cuda(context) : status;
}
