/* Opening an iface's endpoint: the search for the best provider that works. */
#include <stdlib.h>
#include <string.h>

#include "transport/net/ofi/iface.h"

void ferry_ofi_iface_close_endpoint(struct ferry_ofi_iface *iface)
{
    ferry_ofi_endpoint_shut(&iface->endpoint);
    ferry_ofi_deregister(&iface->office.mr);
    ferry_ofi_endpoint_close(&iface->endpoint);
}

static int try_provider(struct ferry_ofi_iface *iface, const char *provider, enum ferry_ofi_gpu_use gpu_use)
{
    struct ferry_error error = {FERRY_OK, ""};
    struct fi_info *info = NULL;
    int status = ferry_ofi_choose_nic(provider, &iface->host, gpu_use != FERRY_OFI_NO_GPU, &info);
    if (status != FERRY_OK)
        return status;
    status = ferry_ofi_endpoint_open(&iface->endpoint, info, gpu_use);
    ferry_error_keep(&error,
                     status == FERRY_OK ? ferry_ofi_mail_expect(&iface->office, &iface->endpoint) : status);
    if (error.status != FERRY_OK)
        ferry_ofi_iface_close_endpoint(iface);
    return ferry_error_raise(&error);
}

static int check_gpu(const struct ferry_transport_host *host)
{
    if (host->gpu < 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this rank has no GPU");
    if (host->options->gpu_direct == FERRY_GPU_DIRECT_NO)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "FERRY_GPU_DIRECT is no");
    /* libfabric has no call that makes a get show in such a GPU. */
    if (host->options->gpu_direct == FERRY_AUTO && !ferry_gpu_rdma_abilities(host->gpu).orders_writes)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this GPU's kernels may see a NIC's writes late");
    return ferry_gpu_adopt_thread(host->gpu);
}

struct search {
    struct ferry_ofi_iface *iface;
    const char *only;
    struct ferry_ofi_providers providers;
    struct ferry_error not_direct[FERRY_OFI_MOST_PROVIDERS];
    struct ferry_error failure; /* the one that tells most */
};

static int try_with_gpu(struct search *search, unsigned index)
{
    struct ferry_ofi_iface *iface = search->iface;
    const char *provider = search->providers.names[index];
    if (iface->not_direct.status != FERRY_OK)
        return ferry_error_raise(&iface->not_direct);
    if (ferry_ofi_uses_sockets(provider))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "sockets do not reach it");
    return try_provider(iface, provider,
                        iface->host.options->gpu_direct == FERRY_AUTO ? FERRY_OFI_GPU_BY_NIC
                                                                      : FERRY_OFI_GPU_BY_ANY_MEANS);
}

/* Returns whether it works. A provider that has no device here says least. */
static bool try_without_gpu(struct search *search, unsigned index)
{
    const int status = try_provider(search->iface, search->providers.names[index], FERRY_OFI_NO_GPU);
    if (status == FERRY_OK) {
        search->iface->not_direct = search->not_direct[index];
        return true;
    }
    const bool is_broken = status == FERRY_ERR_MEMORY || status == FERRY_ERR_SYSTEM;
    ferry_log(is_broken && !search->only ? FERRY_LOG_WARN : FERRY_LOG_INFO, "libfabric passes over %s",
              ferry_last_error());
    if (is_broken && search->failure.status == FERRY_ERR_UNSUPPORTED)
        search->failure.status = FERRY_OK;
    if (status != FERRY_OFI_ABSENT || search->only)
        ferry_error_keep(&search->failure, status == FERRY_OFI_ABSENT ? FERRY_ERR_UNSUPPORTED : status);
    return false;
}

static bool is_candidate(const struct search *search, unsigned index, enum ferry_ofi_tier tier)
{
    const char *provider = search->providers.names[index];
    return ferry_ofi_tier_of(provider) == tier && (!search->only || strcmp(search->only, provider) == 0);
}

/* Within a tier, one that reaches GPU memory wins. */
static bool try_tier(struct search *search, enum ferry_ofi_tier tier)
{
    for (unsigned i = 0; i < search->providers.count; i++) {
        if (!is_candidate(search, i, tier))
            continue;
        ferry_error_keep(&search->not_direct[i], try_with_gpu(search, i));
        if (search->not_direct[i].status == FERRY_OK)
            return true;
    }
    for (unsigned i = 0; i < search->providers.count; i++)
        if (is_candidate(search, i, tier) && try_without_gpu(search, i))
            return true;
    return false;
}

static int choose(struct search *search)
{
    const char *named = getenv("FI_PROVIDER");
    const int status = ferry_ofi_list_providers(&search->providers);
    if (status != FERRY_OK)
        return status;
    ferry_error_keep(&search->iface->not_direct, check_gpu(&search->iface->host));
    /* One that is there and has failed may be replaced by tcp, but by nothing worse. */
    for (enum ferry_ofi_tier tier = 0;
         tier < FERRY_OFI_TIERS && (tier <= FERRY_OFI_TCP || search->failure.status == FERRY_OK); tier++)
        if (try_tier(search, tier))
            return FERRY_OK;
    if (search->failure.status != FERRY_OK)
        return ferry_error_raise(&search->failure);
    return ferry_fail(FERRY_ERR_UNSUPPORTED,
                      "libfabric has no provider%s%.60s that finds a device: %s; ferry-info lists them",
                      named ? " for FI_PROVIDER=" : "", named ? named : "", ferry_fi.strerror(FI_ENODATA));
}

int ferry_ofi_iface_open_endpoint(struct ferry_ofi_iface *iface, const char *provider)
{
    return choose(&(struct search){iface, provider, .failure.status = FERRY_OK});
}
