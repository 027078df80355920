#include "transport/net/ofi/provider.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/interface.h"
#include "base/once.h"
#include "base/text.h"
#include "transport/net/topology.h"

/* ---- Kinds of provider ---- */

/* `names` ends with NULL. */
static bool is_among(const char *provider, const char *const *names)
{
    const size_t length = strcspn(provider, ";");
    while (*names && !(strlen(*names) == length && strncmp(provider, *names, length) == 0))
        names++;
    return *names != NULL;
}

#define IS_AMONG(provider, ...) is_among(provider, (const char *const[]){__VA_ARGS__, NULL})

enum ferry_ofi_tier ferry_ofi_tier_of(const char *provider)
{
    return IS_AMONG(provider, "shm", "sm2")                     ? FERRY_OFI_ONE_NODE
           : IS_AMONG(provider, "udp", "sockets", "ucx", "lnx") ? FERRY_OFI_LAST_RESORT
           : IS_AMONG(provider, "tcp", "net")                   ? FERRY_OFI_TCP
                                                                : FERRY_OFI_HARDWARE;
}

bool ferry_ofi_uses_sockets(const char *provider)
{
    return IS_AMONG(provider, "tcp", "net", "udp", "sockets");
}

/* Intel MPI's mlx runs over UCX. */
bool ferry_ofi_falls_back_to_sockets(const char *provider)
{
    return IS_AMONG(provider, "psm3", "mlx");
}

/* Layers and hooks are listed as providers too. */
static bool is_core(const char *provider)
{
    return strncmp(provider, "ofi_", 4) != 0 && strncmp(provider, "off_", 4) != 0;
}

static int list(struct ferry_ofi_providers *providers)
{
    struct fi_info *all = NULL;
    const int code = ferry_fi.getinfo(ferry_fi.api, NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &all);
    providers->count = 0;
    if (code != 0 && code != -FI_ENODATA)
        return ferry_ofi_fail("list", code, "fi_getinfo");
    for (enum ferry_ofi_tier tier = 0; tier < FERRY_OFI_TIERS; tier++)
        for (const struct fi_info *info = all; info && providers->count < FERRY_OFI_MAX_PROVIDERS;
             info = info->next) {
            const char *name = info->fabric_attr->prov_name;
            if (name && is_core(name) && ferry_ofi_tier_of(name) == tier)
                snprintf(providers->names[providers->count++], FERRY_OFI_NAME_BYTES, "%s", name);
        }
    ferry_fi.freeinfo(all);
    return FERRY_OK;
}

static int start_providers(void)
{
    struct ferry_ofi_providers unused;
    return list(&unused);
}

/* The first fi_getinfo() starts the providers under a lock, which a forked child must not find taken. */
int ferry_ofi_list_providers(struct ferry_ofi_providers *providers)
{
    static struct ferry_once once;
    providers->count = 0;
    const int status = ferry_once_run(&once, start_providers);
    return status == FERRY_OK ? list(providers) : status;
}

/* ---- Querying ---- */

/* Each need includes those before it. Asking for less tells what a provider lacks. */
enum need { A_DEVICE, RELIABLE_DATAGRAMS, TRANSFERS, OUR_MODES, GPU_MEMORY };

static void fill_hints(struct fi_info *hints, enum need need)
{
    const int registration = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_ENDPOINT;
    hints->mode = need >= OUR_MODES ? FI_CONTEXT | FI_CONTEXT2 : ~(uint64_t)0;
    hints->ep_attr->type = need >= RELIABLE_DATAGRAMS ? FI_EP_RDM : FI_EP_UNSPEC;
    hints->caps = (need >= TRANSFERS ? FI_MSG | FI_RMA : 0) | (need >= GPU_MEMORY ? FI_HMEM : 0);
    hints->domain_attr->mr_mode = registration | (need >= GPU_MEMORY ? FI_MR_HMEM : 0) |
                                  (need >= OUR_MODES ? 0 : FI_MR_RAW | FI_MR_MMU_NOTIFY | FI_MR_RMA_EVENT);
    if (need < OUR_MODES)
        return;
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
}

static int get_info(const char *provider, enum need need, struct fi_info **infos)
{
    char name[FERRY_OFI_NAME_BYTES];
    struct fi_info *hints = ferry_fi.dupinfo(NULL);
    *infos = NULL;
    if (!hints)
        return -FI_ENOMEM;
    snprintf(name, sizeof(name), "%s", provider);
    fill_hints(hints, need);
    hints->fabric_attr->prov_name = name;
    /* Or else EFA reaches the ranks of its node through /dev/shm, which containers do not share. */
    hints->caps |= need >= TRANSFERS && IS_AMONG(provider, "efa") ? FI_REMOTE_COMM : 0;
    int code = ferry_fi.getinfo(ferry_fi.api, NULL, NULL, 0, hints, infos);
    /* Only where it is demanded: keys that Slingshot chooses are cached, and so outlive their regions. */
    hints->domain_attr->mr_mode |= FI_MR_PROV_KEY;
    if (code == -FI_ENODATA)
        code = ferry_fi.getinfo(ferry_fi.api, NULL, NULL, 0, hints, infos);
    hints->fabric_attr->prov_name = NULL;
    ferry_fi.freeinfo(hints);
    return code == 0 && !*infos ? -FI_ENODATA : code;
}

static int explain_missing(const char *provider, enum need unmet)
{
    static const char *const lacks[] = {
        "it finds no device", "it has no reliable datagram endpoint",
        "it does not offer both FI_MSG and FI_RMA",
        "it lacks FI_DELIVERY_COMPLETE, or demands a mode that Ferry does not have",
        "it does not offer FI_HMEM"};
    struct fi_info *infos = NULL;
    while (unmet > A_DEVICE && get_info(provider, unmet - 1, &infos) == -FI_ENODATA)
        unmet--;
    ferry_fi.freeinfo(infos);
    ferry_ofi_set_error(provider, -FI_ENODATA, "%s%s", lacks[unmet],
                        unmet == A_DEVICE && getenv("FI_PROVIDER") ? ", or FI_PROVIDER leaves it out" : "");
    return unmet == A_DEVICE ? FERRY_OFI_ABSENT : FERRY_ERR_UNSUPPORTED;
}

/* ---- The NIC ---- */

static const char *device_of(const struct fi_info *info)
{
    const struct fid_nic *nic = info->nic;
    return nic && nic->device_attr && nic->device_attr->name ? nic->device_attr->name
                                                             : info->domain_attr->name;
}

/* What a NIC's name must pass. A filter in FERRY_NIC is about RDMA devices. */
static int make_filter(const char *provider, const struct ferry_transport_host *host, char *filter,
                       size_t capacity)
{
    const ferry_options *options = host->options;
    const char *names = host->nic[0] ? host->nic : options->nic;
    struct ferry_address unused;
    filter[0] = '\0';
    if (!host->nic[0] && ferry_ofi_tier_of(provider) == FERRY_OFI_ONE_NODE)
        return FERRY_OK;
    if (!names[0] && IS_AMONG(provider, "verbs", "psm3", "ucx")) {
        ferry_append(filter, capacity, "%s", options->ib_hca);
        return FERRY_OK;
    }
    if (!ferry_ofi_uses_sockets(provider) || (names[0] && !ferry_is_filter(names))) {
        ferry_append(filter, capacity, "%s%s", names[0] && !ferry_is_filter(names) ? "=" : "", names);
        return FERRY_OK;
    }
    if (getenv("FI_TCP_IFACE") && IS_AMONG(provider, "tcp"))
        return FERRY_OK;
    filter[0] = '=';
    return ferry_address_of_interface(options->socket_ifname, &unused, filter + 1, capacity - 1);
}

struct nic_list {
    unsigned count;
    struct fi_info *infos[FERRY_MAX_NICS];
    const char *devices[FERRY_MAX_NICS];
};

/* Takes the first entry for each device, but IPv4 before IPv6. EFA's direct fabric lacks long messages. */
static void consider(struct nic_list *list, struct fi_info *info, const char *filter)
{
    const char *device = device_of(info);
    unsigned at = 0;
    if (!device || (info->fabric_attr->name && strcmp(info->fabric_attr->name, "efa-direct") == 0) ||
        !(ferry_filter_passes(filter, device, 1) ||
          (filter[0] == '=' && ferry_filter_passes(filter, info->domain_attr->name, 1))))
        return;
    while (at < list->count && strcmp(list->devices[at], device) != 0)
        at++;
    if (at < list->count
            ? list->infos[at]->addr_format != FI_SOCKADDR_IN6 || info->addr_format != FI_SOCKADDR_IN
            : at == FERRY_MAX_NICS)
        return;
    list->infos[at] = info;
    list->devices[at] = device;
    list->count += at == list->count;
}

/* Unless a NIC does not tell its speed. */
static void drop_slow_nics(struct nic_list *list)
{
    uint64_t speeds[FERRY_MAX_NICS] = {0};
    unsigned kept = 0;
    for (unsigned i = 0; i < list->count; i++) {
        const struct fid_nic *nic = list->infos[i]->nic;
        speeds[i] = nic && nic->link_attr ? nic->link_attr->speed : 0;
        if (speeds[i] == 0)
            return;
    }
    const uint64_t slow = ferry_nic_slow_speed(speeds, list->count);
    for (unsigned i = 0; i < list->count; i++) {
        if (speeds[i] <= slow) {
            ferry_log(FERRY_LOG_INFO,
                      "libfabric: passing over %s, as other NICs are much faster; see FERRY_NIC",
                      list->devices[i]);
            continue;
        }
        list->infos[kept] = list->infos[i];
        list->devices[kept++] = list->devices[i];
    }
    list->count = kept;
}

static int pick(const char *provider, const struct ferry_transport_host *host, bool with_gpu,
                struct fi_info *infos, struct fi_info **info)
{
    struct nic_list list = {.count = 0};
    char filter[sizeof(host->options->nic) + sizeof(host->nic)];
    const int status = make_filter(provider, host, filter, sizeof(filter));
    if (status != FERRY_OK)
        return status;
    for (struct fi_info *next = infos; next; next = next->next)
        consider(&list, next, filter);
    if (list.count == 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED,
                          "provider %s has no NIC \"%.60s\", but has %s; see FERRY_NIC and FERRY_IB_HCA",
                          provider, filter + (filter[0] == '='), device_of(infos));
    if (!host->options->nic[0] || ferry_is_filter(host->options->nic))
        drop_slow_nics(&list);
    const struct ferry_nic_params *params = FERRY_NIC_PARAMS(host, filter[0] != '\0');
    const int chosen = ferry_nic_nearest(params, list.devices, list.count);
    if (chosen < 0)
        return chosen;
    if (with_gpu && ferry_nic_check_distance(params, list.devices[chosen], host->options,
                                             ferry_gpu_rdma_abilities(host->gpu).is_coherent) != FERRY_OK)
        return FERRY_ERR_UNSUPPORTED;
    *info = ferry_fi.dupinfo(list.infos[chosen]);
    return *info ? FERRY_OK : ferry_fail_memory("a provider's description");
}

int ferry_ofi_choose_nic(const char *provider, const struct ferry_transport_host *host, bool with_gpu,
                         struct fi_info **info)
{
    const enum need need = with_gpu ? GPU_MEMORY : OUR_MODES;
    struct fi_info *infos = NULL;
    const int code = get_info(provider, need, &infos);
    if (code != 0)
        return code == -FI_ENODATA ? explain_missing(provider, need)
                                   : ferry_ofi_fail(provider, code, "fi_getinfo");
    const int status = pick(provider, host, with_gpu, infos, info);
    ferry_fi.freeinfo(infos);
    return status;
}
