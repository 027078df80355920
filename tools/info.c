/*
 * ferry-info: prints the hardware and transports that Ferry finds on this machine, and its settings. It uses
 * only the public API.
 */
#include <dirent.h>
#include <glob.h>
#include <net/if.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/team.h>

static const char usage[] = "Usage: ferry-info [--json]\n"
                            "Shows Ferry's version, the GPUs, NICs, NUMA nodes, transports, providers and "
                            "multicast, and every setting.\n";

/* Both forms are lists of rows. A row is a line of text, or a JSON object. */
static bool json;
static int rows, fields;

static void print_string(const char *text)
{
    putchar('"');
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        if (*c == '"' || *c == '\\')
            printf("\\%c", *c);
        else if (*c < ' ')
            printf("\\u%04x", *c);
        else
            putchar(*c);
    putchar('"');
}

static void begin_list(const char *key, const char *title)
{
    rows = 0;
    if (json)
        printf(",\n \"%s\": [", key);
    else
        printf("\n%s\n", title);
}

static void end_list(const char *if_empty)
{
    if (json)
        printf("%s]", rows > 0 ? "}" : "");
    else if (rows == 0)
        printf("  %s\n", if_empty);
}

/* The line for people. The fields that follow say the same for programs. */
__attribute__((format(printf, 1, 2))) static void row(const char *format, ...)
{
    char line[800];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof(line), format, arguments);
    va_end(arguments);
    if (json)
        printf("%s\n  {", rows > 0 ? "}," : "");
    else
        printf("  %s\n", line);
    rows++;
    fields = 0;
}

static void literal(const char *key, const char *value)
{
    if (json)
        printf("%s\"%s\": %s", fields++ > 0 ? ", " : "", key, value);
}

static void text(const char *key, const char *value)
{
    literal(key, "");
    if (json)
        print_string(value);
}

static void number(const char *key, long long value)
{
    literal(key, "");
    if (json)
        printf("%lld", value);
}

static void show_gpus(void)
{
    int count = 0;
    char none[500];
    ferry_gpu_count(&count);
    snprintf(none, sizeof(none), "none: %s", ferry_last_error());
    begin_list("gpus", "GPUs");
    for (int i = 0; i < count; i++) {
        ferry_gpu_info gpu;
        if (ferry_gpu_query(i, &gpu) != FERRY_OK) {
            row("%d  %s", i, ferry_last_error());
            number("ordinal", i);
            text("error", ferry_last_error());
            continue;
        }
        row("%d  %s, sm_%d%d, %llu MiB, PCI %s, NUMA node %d, %s", i, gpu.name, gpu.major, gpu.minor,
            (unsigned long long)gpu.memory_bytes >> 20, gpu.pci, gpu.numa_node, gpu.uuid);
        number("ordinal", i);
        text("name", gpu.name);
        number("sm", gpu.major * 10LL + gpu.minor);
        number("memory_bytes", (long long)gpu.memory_bytes);
        text("pci", gpu.pci);
        number("numa_node", gpu.numa_node);
        text("uuid", gpu.uuid);
    }
    end_list(none);
}

static void show_nic(const char *name, const char *kind, const char *class)
{
    char path[400];
    char line[16] = "-1";
    snprintf(path, sizeof(path), "/sys/class/%s/%s/device/numa_node", class, name);
    FILE *file = fopen(path, "re");
    const long node = !file || fgets(line, sizeof(line), file) ? strtol(line, NULL, 10) : -1;
    if (file)
        fclose(file);
    row("%-16s %s, NUMA node %ld", name, kind, node);
    text("name", name);
    text("kind", kind);
    number("numa_node", node);
}

static void show_nics(void)
{
    begin_list("nics", "NICs");
    struct if_nameindex *interfaces = if_nameindex();
    for (const struct if_nameindex *next = interfaces; next && next->if_name; next++)
        show_nic(next->if_name, "ip", "net");
    if (interfaces)
        if_freenameindex(interfaces);
    DIR *devices = opendir("/sys/class/infiniband");
    for (const struct dirent *entry; devices && (entry = readdir(devices));)
        if (entry->d_name[0] != '.')
            show_nic(entry->d_name, "rdma", "infiniband");
    if (devices)
        closedir(devices);
    end_list("none");
}

#define NODE_FOLDER "/sys/devices/system/node/node%d"
enum { MOST_NODES = 1024 };

static unsigned count_cpus(int node)
{
    char pattern[80];
    glob_t found = {0};
    snprintf(pattern, sizeof(pattern), NODE_FOLDER "/cpu[0-9]*", node);
    const size_t count = glob(pattern, GLOB_NOSORT, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return (unsigned)count;
}

/* Negative if there is no such node. The file starts with "Node 0 MemTotal: 1024 kB". */
static long long memory_of(int node)
{
    char path[80];
    char text[128] = "";
    snprintf(path, sizeof(path), NODE_FOLDER "/meminfo", node);
    FILE *file = fopen(path, "re");
    if (!file)
        return -1;
    const char *colon = fread(text, 1, sizeof(text) - 1, file) > 0 ? strchr(text, ':') : NULL;
    fclose(file);
    return colon ? 1024 * strtoll(colon + 1, NULL, 10) : 0;
}

static void show_numa_nodes(void)
{
    begin_list("numa_nodes", "NUMA nodes");
    for (int node = 0; node < MOST_NODES; node++) {
        const long long bytes = memory_of(node);
        if (bytes < 0)
            continue;
        const unsigned cpus = count_cpus(node);
        row("%d  %u CPUs, %lld MiB", node, cpus, bytes / (1 << 20));
        number("node", node);
        number("cpus", cpus);
        number("memory_bytes", bytes);
    }
    end_list("none: the kernel does not tell");
}

static int gather_alone(void *context, const void *mine, void *all, size_t bytes)
{
    (void)context;
    memcpy(all, mine, bytes);
    return 0;
}

/* Reports only whether multicast is supported, because a single rank cannot use it. */
static void show_multicast(ferry_comm *comm)
{
    size_t granularity = 0;
    const bool is_supported = comm && ferry_multicast_status(comm) == FERRY_OK &&
                              ferry_team_granularity(comm, &granularity) == FERRY_OK;
    begin_list("multicast", "Multicast");
    if (is_supported)
        row("supported, in steps of %zu KiB; ferry-check tries it", granularity >> 10);
    else
        row("not usable, so teams go by fan-out: %s", ferry_last_error());
    literal("supported", is_supported ? "true" : "false");
    text("reason", is_supported ? "" : ferry_last_error());
    number("granularity", (long long)granularity);
    end_list("none");
}

static void show_providers(ferry_comm *comm)
{
    ferry_provider_info provider;
    const char *name;
    begin_list("providers", "Providers");
    for (int i = 0; comm && (name = ferry_transport_name(i)); i++)
        for (int index = 0;
             ferry_provider_query(comm, name, index, &provider) == FERRY_OK && provider.name[0]; index++) {
            const bool usable = provider.status == FERRY_OK;
            row("%-10s %-8s %s: %s", name, provider.name, usable ? "usable" : "not usable", provider.detail);
            text("transport", name);
            text("name", provider.name);
            literal("usable", usable ? "true" : "false");
            text("reason", usable ? "" : provider.detail);
            text("detail", usable ? provider.detail : "");
        }
    end_list("none");
}

/* A transport is usable if it starts, so start them: alone, even under a launcher. */
static void show_transports(ferry_options options)
{
    ferry_comm *comm = NULL;
    options.log = FERRY_LOG_ERROR;
    if (options.transport[0] != '^')
        ferry_options_set(&options, "FERRY_TRANSPORT", "auto");
    ferry_comm_create_allgather(gather_alone, NULL, 0, 1, &options, &comm);
    begin_list("transports", "Transports");
    const char *name;
    for (int i = 0; (name = ferry_transport_name(i)); i++) {
        char detail[1000] = "";
        const bool usable = comm && ferry_transport_describe(comm, name, detail, sizeof(detail)) == FERRY_OK;
        row("%-10s %s%s", name,
            !usable     ? "not usable: "
            : detail[0] ? "usable: "
                        : "usable",
            usable ? detail : ferry_last_error());
        text("name", name);
        literal("usable", usable ? "true" : "false");
        text("reason", usable ? "" : ferry_last_error());
        text("detail", detail);
    }
    end_list("none");
    show_providers(comm);
    show_multicast(comm);
    ferry_comm_destroy(comm);
}

static void show_settings(const ferry_options *options)
{
    ferry_setting_info setting;
    begin_list("settings", "Settings");
    for (int i = 0; i < ferry_setting_count() && ferry_setting_query(options, i, &setting) == FERRY_OK; i++) {
        row("%-22s %-8s %s", setting.name, setting.value[0] ? setting.value : "-", setting.help);
        text("name", setting.name);
        text("value", setting.value);
        text("default", setting.default_value);
        text("allowed", setting.allowed);
        text("help", setting.help);
    }
    end_list("none");
}

int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "-h") == 0 || strcmp(argv[i], "--help") == 0)
            return fputs(usage, stdout) < 0;
        if (strcmp(argv[i], "--json") != 0) {
            fprintf(stderr, "ferry-info: there is no option %s; allowed: --json, --help\n", argv[i]);
            return 2;
        }
        json = true;
    }
    ferry_options options;
    if (ferry_options_init(&options) != FERRY_OK) {
        fprintf(stderr, "ferry-info: %s\n", ferry_last_error());
        return 2;
    }
    printf(json ? "{\"version\": \"%s\"" : "Ferry %s\n", ferry_version());
    show_gpus();
    show_nics();
    show_numa_nodes();
    show_transports(options);
    show_settings(&options);
    if (json)
        printf("}\n");
    if (fflush(stdout) == 0 && !ferror(stdout))
        return 0;
    fprintf(stderr, "ferry-info: cannot write to standard output\n");
    return 1;
}
