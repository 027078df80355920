/* The mock libfabric's exports: its version, its providers' descriptions, and the controls for tests. */
#include <stdio.h>

#include "test/libfabric/mock/internal.h"

#define TRANSFERS (FI_MSG | FI_RMA)
#define AS_VERBS (FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)

/* The first two have the modes that fi_efa(7) and fi_cxi(7) give. */
static const struct provider providers[] = {
    {"efa-like", TRANSFERS | FI_HMEM, FI_CONTEXT2, AS_VERBS, 4, 4, 1, 1 << 30, false},
    {"cxi-like", TRANSFERS | FI_HMEM, 0, FI_MR_ALLOCATED | FI_MR_ENDPOINT, 4, 1, 1, 100000, false},
    {"copying", TRANSFERS | FI_HMEM, 0, FI_MR_VIRT_ADDR, 8, 4, 4, 1 << 30, true},
    {"host-only", TRANSFERS, FI_CONTEXT, FI_MR_LOCAL, 1, 4, 4, 1 << 30, false},
    {"verbs", TRANSFERS, 0, AS_VERBS, 4, 4, 4, 1 << 30, false},
    {"psm3", TRANSFERS, 0, 0, 8, 4, 4, 1 << 30, false},
    {"tcp", TRANSFERS, 0, 0, 8, 4, 4, 1 << 30, false},
    {"no-rma", FI_MSG, 0, 0, 8, 1, 1, 1 << 30, false},
    {"raw-keys", TRANSFERS, 0, FI_MR_RAW, 16, 1, 1, 1 << 30, false},
    {"short", TRANSFERS, 0, 0, 8, 1, 1, 8192, false},
    {.name = "no-device"},
};

struct fabric_counts counts;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int (*fault_hook)(const char *call);

int take_lock(void)
{
    return pthread_mutex_lock(&lock);
}

void drop_lock(const int *holding)
{
    (void)holding;
    pthread_mutex_unlock(&lock);
}

struct fabric_counts fabric_mock_counts(void)
{
    HOLD_LOCK;
    return counts;
}

void fabric_mock_set_fault_hook(int (*hook)(const char *call))
{
    HOLD_LOCK;
    fault_hook = hook;
}

int injected_error(const char *call)
{
    return fault_hook ? fault_hook(call) : 0;
}

const struct provider *provider_named(const char *name)
{
    for (size_t i = 0; i < sizeof(providers) / sizeof(providers[0]); i++)
        if (strcmp(providers[i].name, name) == 0)
            return &providers[i];
    violation("there is no provider \"%s\"", name);
}

uint32_t fi_version(void)
{
    const char *minor = getenv("FABRIC_VERSION");
    return FI_VERSION(1, minor ? (uint32_t)strtoul(minor, NULL, 10) : 18);
}

const char *fi_strerror(int errnum)
{
    if (errnum < 0)
        violation("fi_strerror takes a positive code");
    return strerror(errnum);
}

/* ---- Descriptions ---- */

/* In one block, and its strings are constants. */
struct description {
    struct fi_info info;
    struct fi_tx_attr tx;
    struct fi_rx_attr rx;
    struct fi_ep_attr endpoint;
    struct fi_domain_attr domain;
    struct fi_fabric_attr fabric;
    struct fid_nic nic;
    struct fi_link_attr link;
};

static struct fi_info *copy_of(const struct fi_info *original)
{
    struct description *made = mock_alloc(sizeof(*made));
    if (original)
        *made = *(const struct description *)original;
    made->info.next = NULL;
    made->info.tx_attr = &made->tx;
    made->info.rx_attr = &made->rx;
    made->info.ep_attr = &made->endpoint;
    made->info.domain_attr = &made->domain;
    made->info.fabric_attr = &made->fabric;
    made->info.nic = &made->nic;
    made->nic.link_attr = &made->link;
    counts.objects++;
    return &made->info;
}

struct fi_info *fi_dupinfo(const struct fi_info *info)
{
    HOLD_LOCK;
    return injected_error("fi_dupinfo") != 0 ? NULL : copy_of(info);
}

void fi_freeinfo(struct fi_info *info)
{
    HOLD_LOCK;
    for (struct fi_info *next; info; info = next, counts.objects--) {
        next = info->next;
        free(info);
    }
}

static int mr_mode_for(const struct provider *provider, uint64_t caps)
{
    return provider->mr_mode | (caps & FI_HMEM ? FI_MR_HMEM : 0);
}

static bool suits(const struct provider *provider, const struct fi_info *hints)
{
    const char *name = hints->fabric_attr->prov_name;
    return (!name || strcmp(name, provider->name) == 0) && provider->caps != 0 &&
           (hints->caps & ~provider->caps) == 0 && (provider->mode & ~hints->mode) == 0 &&
           (mr_mode_for(provider, hints->caps) & ~hints->domain_attr->mr_mode) == 0;
}

static struct fi_info *describe(const struct provider *provider, uint64_t caps)
{
    struct fi_info *info = copy_of(NULL);
    info->caps = caps;
    info->mode = provider->mode;
    *info->tx_attr = (struct fi_tx_attr){.inject_size = provider->calls_cuda ? 0 : INJECT_BYTES,
                                         .size = QUEUE_DEPTH,
                                         .iov_limit = provider->iov_limit,
                                         .rma_iov_limit = provider->rma_iov_limit};
    info->rx_attr->size = QUEUE_DEPTH;
    *info->ep_attr = (struct fi_ep_attr){.type = FI_EP_RDM, .max_msg_size = provider->most_bytes};
    *info->domain_attr = (struct fi_domain_attr){.name = strcmp(provider->name, "tcp") == 0 ? "lo" : "nic0",
                                                 .mr_mode = mr_mode_for(provider, caps),
                                                 .mr_key_size = provider->key_bytes};
    info->fabric_attr->prov_name = (char *)provider->name;
    return info;
}

/* Appends a description for each of the provider's NICs, and returns the list's new end. */
static struct fi_info **describe_nics(const struct provider *provider, uint64_t caps, struct fi_info **last)
{
    static const char *const names[] = {"nic0", "nic1", "nic2", "nic3"};
    char *speeds = getenv("FABRIC_SPEEDS");
    for (size_t i = 0; i == 0 || (i < 4 && speeds && *speeds++ == ','); i++) {
        *last = describe(provider, caps);
        if (speeds) {
            (*last)->domain_attr->name = (char *)names[i];
            (*last)->nic->link_attr->speed = strtoul(speeds, &speeds, 10);
        }
        last = &(*last)->next;
    }
    return last;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **info)
{
    const char *setting = getenv("FABRIC_PROVIDERS");
    char names[200];
    char *rest = names;
    struct fi_info **last = info;
    *info = NULL;
    BEGIN("fi_getinfo");
    if (version > fi_version() || node || service)
        return -FI_ENOSYS;
    counts.hmem_queries += hints && (hints->caps & FI_HMEM || hints->domain_attr->mr_mode & FI_MR_HMEM);
    snprintf(names, sizeof(names), "%s", setting ? setting : "efa-like");
    for (const char *name; (name = strtok_r(rest, ",", &rest));) {
        const struct provider *provider = provider_named(name);
        if (flags != FI_PROV_ATTR_ONLY && hints && !suits(provider, hints))
            continue;
        if (hints && hints->domain_attr->mr_mode & ~provider->mr_mode & FI_MR_PROV_KEY)
            violation("a provider that takes the caller's keys is let choose its own");
        last = describe_nics(provider, hints ? hints->caps : 0, last);
    }
    return *info ? 0 : -FI_ENODATA;
}
