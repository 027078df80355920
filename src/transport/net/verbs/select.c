/* Which of the machine's ports a rank takes. */
#include "transport/net/verbs/port.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/fork.h"
#include "base/shortage.h"
#include "base/text.h"
#include "transport/net/topology.h"

struct port_list {
    const ferry_options *options;
    struct ibv_device **devices;
    const char *filter;
    struct candidate {
        struct ibv_device *device;
        struct ferry_verbs_port port;
    } usable[FERRY_MAX_NICS];
    unsigned count;
    char reasons[FERRY_REASON_BYTES]; /* why the other ports are not usable */
    int status;                       /* of the last such port */
};

static void skip_port(struct port_list *ports, int status)
{
    ferry_log(FERRY_LOG_DEBUG, "verbs: %s", ferry_last_error());
    ferry_append(ports->reasons, sizeof(ports->reasons), "%s%s", ports->reasons[0] ? "; " : "",
                 ferry_last_error());
    ports->status = status;
}

static int open_device(struct ibv_device *device, struct ibv_context **context)
{
    if (device->transport_type != IBV_TRANSPORT_IB)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s is neither InfiniBand nor RoCE", device->name);
    *context = ferry_ibv.open_device(device);
    return *context ? FERRY_OK : ferry_ibv_fail(device->name, "be opened (see /dev/infiniband)", errno);
}

static void scan_port(struct port_list *ports, struct ibv_context *context, struct ibv_device *device,
                      uint8_t number)
{
    if (ports->count == FERRY_MAX_NICS)
        return;
    struct candidate *candidate = &ports->usable[ports->count];
    candidate->device = device;
    const int status = ferry_verbs_read_port(context, number, ports->options, &candidate->port);
    if (status == FERRY_OK)
        ports->count++;
    else
        skip_port(ports, status);
}

/* Port 0 stands for all. */
static void scan_device(struct port_list *ports, struct ibv_device *device, uint64_t port)
{
    struct ibv_context *context = NULL;
    struct ibv_device_attr attributes = {.phys_port_cnt = 0};
    const int status = open_device(device, &context);
    if (status != FERRY_OK) {
        skip_port(ports, status);
        return;
    }
    const int error = ferry_ibv.query_device(context, &attributes);
    if (error != 0)
        skip_port(ports, ferry_ibv_fail(device->name, "be queried", error));
    else if (port > attributes.phys_port_cnt)
        skip_port(ports, ferry_fail(FERRY_ERR_ARGUMENT, "%s has no port %llu; allowed: 1 to %u", device->name,
                                    (unsigned long long)port, attributes.phys_port_cnt));
    for (unsigned number = 1; error == 0 && number <= attributes.phys_port_cnt; number++)
        if ((port == 0 || port == number) && ferry_filter_passes(ports->filter, device->name, number))
            scan_port(ports, context, device, (uint8_t)number);
    ferry_ibv.close_device(context);
}

/* "mlx5_0" or "mlx5_0:1". */
static int scan_name(struct port_list *ports, char *name)
{
    char all[200] = "";
    char *colon = strchr(name, ':');
    uint64_t port = 0;
    if (colon && (!ferry_parse_number(colon + 1, &port) || port == 0))
        return ferry_fail(FERRY_ERR_ARGUMENT, "\"%s\" is no NIC; allowed in FERRY_NIC: mlx5_0 or mlx5_0:1",
                          name);
    if (colon)
        *colon = '\0';
    for (struct ibv_device **device = ports->devices; *device; device++) {
        if (strcmp((*device)->name, name) == 0) {
            const unsigned before = ports->count;
            scan_device(ports, *device, port);
            if (ports->count == before)
                ferry_log(FERRY_LOG_INFO, "verbs: %s", ferry_last_error());
            return FERRY_OK;
        }
        ferry_append(all, sizeof(all), "%s%s", all[0] ? ", " : "", (*device)->name);
    }
    return ferry_fail(FERRY_ERR_UNSUPPORTED, "there is no RDMA device \"%s\"; allowed in FERRY_NIC: %s", name,
                      all);
}

static int scan_names(struct port_list *ports, const char *names)
{
    char list[sizeof(ports->options->nic)] = "";
    char *rest = NULL;
    int status = FERRY_OK;
    ferry_append(list, sizeof(list), "%s", names);
    for (char *name = strtok_r(list, ", ", &rest); name && status == FERRY_OK;
         name = strtok_r(NULL, ", ", &rest))
        status = scan_name(ports, name);
    return status;
}

static int by_name(const void *one, const void *other)
{
    return strverscmp(((const struct candidate *)one)->port.name,
                      ((const struct candidate *)other)->port.name);
}

/* A slow port is for storage or management, and would hold back every collective of the GPUs that took it. */
static void drop_slow_ports(struct port_list *ports)
{
    uint64_t speeds[FERRY_MAX_NICS] = {0};
    unsigned kept = 0;
    for (unsigned i = 0; i < ports->count; i++)
        speeds[i] = ports->usable[i].port.mbit;
    const uint64_t slow = ferry_nic_slow_speed(speeds, ports->count);
    for (unsigned i = 0; i < ports->count; i++)
        if (speeds[i] > slow)
            ports->usable[kept++] = ports->usable[i];
        else
            ferry_log(
                FERRY_LOG_INFO,
                "verbs: passing over %s, as other ports are much faster than its %u Mbit/s; see FERRY_NIC",
                ports->usable[i].port.name, ports->usable[i].port.mbit);
    ports->count = kept;
}

/* Where a machine has both kinds, the slower is for storage or management, and cannot reach the other. */
static void scan_all(struct port_list *ports)
{
    uint64_t mbit[2] = {0, 0}; /* of all InfiniBand ports, and of all RoCE ones */
    unsigned kept = 0;
    for (struct ibv_device **device = ports->devices; *device; device++)
        scan_device(ports, *device, 0);
    for (unsigned i = 0; i < ports->count; i++)
        mbit[ports->usable[i].port.is_roce] += ports->usable[i].port.mbit;
    for (unsigned i = 0; i < ports->count; i++)
        if (ports->usable[i].port.is_roce == (mbit[1] > mbit[0]))
            ports->usable[kept++] = ports->usable[i];
        else
            ferry_log(FERRY_LOG_INFO, "verbs: passing over %s, as the %s ports carry more; see FERRY_NIC",
                      ports->usable[i].port.name, mbit[1] > mbit[0] ? "RoCE" : "InfiniBand");
    ports->count = kept;
    drop_slow_ports(ports);
    qsort(ports->usable, ports->count, sizeof(ports->usable[0]), by_name);
}

static int choose(const struct ferry_transport_host *host, struct port_list *ports)
{
    const char *names = host->nic[0] ? host->nic : host->options->nic;
    const char *devices[FERRY_MAX_NICS];
    if (!ports->devices && ferry_errno_is_shortage())
        return ferry_fail_errno("cannot list the RDMA devices");
    if (!ports->devices || !ports->devices[0])
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "there is no RDMA device: load the NIC's driver and ib_uverbs, "
                          "and give a container /dev/infiniband");
    ports->filter = !names[0] ? host->options->ib_hca : ferry_is_filter(names) ? names : "";
    const bool is_asked = names[0] || ports->filter[0];
    if (!names[0] || ports->filter[0])
        scan_all(ports);
    const int status = ports->filter[0] ? FERRY_OK : scan_names(ports, names);
    if (status != FERRY_OK)
        return status;
    if (ports->count == 0)
        return ferry_fail(ports->status, "%s %s: %s", is_asked && !names[0] ? "FERRY_IB_HCA" : "FERRY_NIC",
                          is_asked ? "names no usable port" : "has no usable port to choose",
                          ports->reasons[0] ? ports->reasons : "its filter passes none");
    for (unsigned i = 0; i < ports->count; i++)
        devices[i] = ports->usable[i].device->name;
    return ferry_nic_nearest(FERRY_NIC_PARAMS(host, is_asked), devices, ports->count);
}

int ferry_verbs_choose_port(const struct ferry_transport_host *host, struct ibv_context **context,
                            struct ferry_verbs_port *port)
{
    struct port_list *ports = calloc(1, sizeof(*ports));
    if (!ports)
        return ferry_fail_memory("the list of NICs");
    ports->options = host->options;
    ports->status = FERRY_ERR_UNSUPPORTED;
    ferry_forks_block();
    ports->devices = ferry_ibv.get_device_list(NULL);
    ferry_forks_unblock();
    const int chosen = choose(host, ports);
    const int status = chosen < 0 ? chosen : open_device(ports->usable[chosen].device, context);
    if (status == FERRY_OK)
        *port = ports->usable[chosen].port;
    if (ports->devices)
        ferry_ibv.free_device_list(ports->devices);
    free(ports);
    return status;
}
