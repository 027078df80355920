#include "transport/net/nics.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "transport/net/topology.h"

/* If that cannot be found out, the safe answer is that there are some. */
int ferry_check_rdma_devices(void)
{
    glob_t found = {0};
    const bool has_some = glob("/sys/class/{infiniband,cxi}/*", GLOB_BRACE, NULL, &found) != GLOB_NOMATCH;
    globfree(&found);
    return has_some ? FERRY_OK : ferry_fail(FERRY_ERR_UNSUPPORTED, "there is no RDMA device");
}

static bool is_allowed(const ferry_options *options, const char *device, unsigned port)
{
    char filter[sizeof(options->nic) + 1];
    snprintf(filter, sizeof(filter), "%s%s", ferry_is_filter(options->nic) ? "" : "=", options->nic);
    return ferry_filter_passes(options->nic[0] ? filter : options->ib_hca, device, port);
}

bool ferry_port_is_allowed(const ferry_options *options, const char *port)
{
    char device[64];
    const size_t length = strcspn(port, ":");
    snprintf(device, sizeof(device), "%.*s", (int)length, port);
    return port[length] == ':' && is_allowed(options, device, (unsigned)strtoul(port + length + 1, NULL, 10));
}

struct port_list {
    struct port {
        char device[64];
        unsigned number;
        uint64_t mbit; /* 0 if it is unknown */
        bool is_roce, is_wanted;
    } ports[FERRY_MAX_NICS];
    unsigned count;
};

/* `state` is the path of the port's file of that name. */
static bool read_beside(const char *state, const char *name, char *line, size_t capacity)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%.*s/%s", (int)(strrchr(state, '/') - state), state, name);
    return ferry_read_line(path, line, capacity);
}

static void list_working(const char *sysfs, struct port_list *list)
{
    glob_t found = {0};
    char pattern[PATH_MAX], line[32];
    snprintf(pattern, sizeof(pattern), "%s/class/{infiniband/*/ports/*/state,cxi/*}", sysfs);
    const bool has_some = glob(pattern, GLOB_BRACE, NULL, &found) == 0;
    list->count = 0;
    for (size_t i = 0; has_some && i < found.gl_pathc && list->count < FERRY_MAX_NICS; i++) {
        const char *path = found.gl_pathv[i];
        const char *device = strchr(path + strlen(sysfs) + strlen("/class/"), '/') + 1;
        const char *ports = strchr(device, '/');
        if (ports && !(ferry_read_line(path, line, sizeof(line)) && strstr(line, " ACTIVE")))
            continue;
        struct port *port = &list->ports[list->count++];
        *port = (struct port){.number = ports ? (unsigned)strtoul(ports + strlen("/ports/"), NULL, 10) : 1};
        snprintf(port->device, sizeof(port->device), "%.*s", (int)strcspn(device, "/"), device);
        if (ports && read_beside(path, "rate", line, sizeof(line)))
            port->mbit = 1000 * strtoul(line, NULL, 10);
        port->is_roce =
            ports && read_beside(path, "link_layer", line, sizeof(line)) && strstr(line, "Ethernet");
    }
    globfree(&found);
}

bool ferry_find_working_rdma_device(char *name, size_t capacity)
{
    struct port_list list;
    list_working("/sys", &list);
    if (list.count > 0)
        snprintf(name, capacity, "%s", list.ports[0].device);
    return list.count > 0;
}

/* Keeps all if none is wanted: the settings then name NICs in another way, or the speeds are unknown. */
static void keep_wanted(struct port_list *list)
{
    unsigned kept = 0;
    for (unsigned i = 0; i < list->count; i++)
        if (list->ports[i].is_wanted)
            list->ports[kept++] = list->ports[i];
    list->count = kept > 0 ? kept : list->count;
}

/* Leaves the ports among which verbs and libfabric choose. */
static void narrow_ports(const ferry_options *options, struct port_list *list)
{
    uint64_t of_kind[2] = {0, 0}, speeds[FERRY_MAX_NICS] = {0};
    for (struct port *port = list->ports; port < list->ports + list->count; port++)
        port->is_wanted = is_allowed(options, port->device, port->number);
    keep_wanted(list);
    if (options->nic[0] && !ferry_is_filter(options->nic))
        return;
    for (unsigned i = 0; i < list->count; i++)
        of_kind[list->ports[i].is_roce] += list->ports[i].mbit;
    for (unsigned i = 0; i < list->count; i++)
        speeds[i] = list->ports[i].is_roce == (of_kind[1] > of_kind[0]) ? list->ports[i].mbit : 0;
    const uint64_t slow = ferry_nic_slow_speed(speeds, list->count);
    for (unsigned i = 0; i < list->count; i++)
        list->ports[i].is_wanted = speeds[i] > slow;
    keep_wanted(list);
}

/* The NIC indexes go round the nearest NICs, so their number is the first index that repeats index 0's. */
unsigned ferry_count_nearest_nics(const char *sysfs, const char *gpu_pci, const ferry_options *options)
{
    struct port_list list;
    const char *devices[FERRY_MAX_NICS];
    struct ferry_nic_params params = {.sysfs = sysfs, .gpu_pci = gpu_pci};
    if (!gpu_pci[0])
        return 1;
    list_working(sysfs, &list);
    narrow_ports(options, &list);
    for (unsigned i = 0; i < list.count; i++)
        devices[i] = list.ports[i].device;
    const int first = ferry_nic_nearest(&params, devices, list.count);
    for (params.nic_index = 1; params.nic_index < FERRY_MAX_NICS_OF_A_RANK; params.nic_index++) {
        const int next = ferry_nic_nearest(&params, devices, list.count);
        if (next == first || next < 0 || first < 0)
            break;
    }
    return params.nic_index;
}

bool ferry_pick_nic(const struct ferry_transport_host *host, const char *list, char *name, size_t capacity)
{
    unsigned index =
        (unsigned)MAX(host->local_rank, 0) * (unsigned)MAX(host->options->nic_count, 1) + host->nic_index;
    unsigned count = 1;
    list = host->nic[0] ? host->nic : list;
    if (!list[0])
        return false;
    for (const char *at = list; *at; at++)
        count += *at == ',';
    for (index %= count; index > 0; index--)
        list += strcspn(list, ",") + 1;
    list += strspn(list, " ");
    snprintf(name, capacity, "%.*s", (int)strcspn(list, ", "), list);
    return true;
}
