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

struct device_list {
    char names[FERRY_MAX_NICS][64];
    unsigned count;
};

/* Lists a device once for each active port. */
static void list_working(const char *sysfs, struct device_list *list)
{
    glob_t found = {0};
    char pattern[PATH_MAX], state[32];
    snprintf(pattern, sizeof(pattern), "%s/class/{infiniband/*/ports/*/state,cxi/*}", sysfs);
    const bool has_some = glob(pattern, GLOB_BRACE, NULL, &found) == 0;
    list->count = 0;
    for (size_t i = 0; has_some && i < found.gl_pathc && list->count < FERRY_MAX_NICS; i++) {
        const char *path = found.gl_pathv[i];
        const char *device = strchr(path + strlen(sysfs) + strlen("/class/"), '/') + 1;
        if (!strchr(device, '/') || (ferry_read_line(path, state, sizeof(state)) && strstr(state, " ACTIVE")))
            snprintf(list->names[list->count++], sizeof(list->names[0]), "%.*s", (int)strcspn(device, "/"),
                     device);
    }
    globfree(&found);
}

bool ferry_find_working_rdma_device(char *name, size_t capacity)
{
    struct device_list list;
    list_working("/sys", &list);
    if (list.count > 0)
        snprintf(name, capacity, "%s", list.names[0]);
    return list.count > 0;
}

/* The NIC indexes go round the nearest NICs, so their number is the first index that repeats index 0's. */
unsigned ferry_count_nearest_nics(const char *sysfs, const char *gpu_pci)
{
    struct device_list list;
    const char *devices[FERRY_MAX_NICS];
    struct ferry_nic_params params = {.sysfs = sysfs, .gpu_pci = gpu_pci};
    if (!gpu_pci[0])
        return 1;
    list_working(sysfs, &list);
    for (unsigned i = 0; i < list.count; i++)
        devices[i] = list.names[i];
    const int first = ferry_nic_nearest(&params, devices, list.count);
    for (params.nic_index = 1; params.nic_index < FERRY_MAX_NICS_OF_A_RANK; params.nic_index++) {
        const int next = ferry_nic_nearest(&params, devices, list.count);
        if (next == first || next < 0 || first < 0)
            break;
    }
    return params.nic_index;
}

bool ferry_port_is_allowed(const ferry_options *options, const char *port)
{
    char filter[sizeof(options->nic) + 1];
    char device[64];
    const size_t length = strcspn(port, ":");
    snprintf(device, sizeof(device), "%.*s", (int)length, port);
    snprintf(filter, sizeof(filter), "%s%s", ferry_is_filter(options->nic) ? "" : "=", options->nic);
    return port[length] == ':' && ferry_filter_passes(options->nic[0] ? filter : options->ib_hca, device,
                                                      (unsigned)strtoul(port + length + 1, NULL, 10));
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
