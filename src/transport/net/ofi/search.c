/* The search for the best provider that works. */
#include <stdlib.h>
#include <string.h>

#include "transport/net/ofi/ctx.h"

void ferry_ofi_close(struct ferry_am_ctx *ctx)
{
    struct ferry_ofi_ctx *ofi = (struct ferry_ofi_ctx *)ctx;
    ferry_ofi_endpoint_shut(&ofi->endpoint);
    ferry_ofi_deregister(&ofi->buf_mr);
    ferry_ofi_endpoint_close(&ofi->endpoint);
    free(ofi->buf_memory);
    ofi->buf_memory = NULL;
}

static int try_provider(struct ferry_ofi_ctx *ofi, const char *provider, enum ferry_ofi_gpu_use gpu_use)
{
    struct ferry_error error = {FERRY_OK, ""};
    struct fi_info *info = NULL;
    int status = ferry_ofi_choose_nic(provider, &ofi->am.iface->host, gpu_use != FERRY_OFI_NO_GPU, &info);
    if (status != FERRY_OK)
        return status;
    status = ferry_ofi_endpoint_open(&ofi->endpoint, info, gpu_use);
    /* Any other provider may copy by the driver, and so wait for the kernels that are running. */
    if (status == FERRY_OK && gpu_use == FERRY_OFI_GPU_BY_NIC)
        status = ferry_ofi_prove_gpu_direct(&ofi->endpoint, &ofi->am.iface->host);
    ferry_error_keep(&error, status == FERRY_OK ? ferry_ofi_create_bufs(ofi) : status);
    if (error.status != FERRY_OK)
        ferry_ofi_close(&ofi->am);
    return ferry_error_raise(&error);
}

struct search {
    struct ferry_ofi_ctx *ofi;
    struct ferry_am_iface *iface;
    const char *only;
    struct ferry_ofi_providers providers;
    struct ferry_error not_direct[FERRY_OFI_MAX_PROVIDERS];
    struct ferry_error failure; /* the most informative so far */
};

static int try_with_gpu(struct search *search, unsigned index)
{
    const struct ferry_am_iface *iface = search->iface;
    const char *provider = search->providers.names[index];
    if (iface->not_direct.status != FERRY_OK)
        return ferry_error_raise(&iface->not_direct);
    if (ferry_ofi_uses_sockets(provider))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "sockets do not reach it");
    return try_provider(search->ofi, provider,
                        iface->host.options->gpu_direct == FERRY_AUTO ? FERRY_OFI_GPU_BY_NIC
                                                                      : FERRY_OFI_GPU_BY_ANY_MEANS);
}

/* Returns whether it works. That a provider has no device here is the least informative failure. */
static bool try_without_gpu(struct search *search, unsigned index)
{
    const int status = try_provider(search->ofi, search->providers.names[index], FERRY_OFI_NO_GPU);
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
    if (ferry_ofi_tier_of(provider) != tier)
        return false;
    return search->only ? strcmp(search->only, provider) == 0
                        : search->iface->host.is_named || !ferry_ofi_falls_back_to_sockets(provider);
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

/* Strangers can reach the providers in software. Naming libfabric allows tcp, and the rest need their own
 * names. */
static enum ferry_ofi_tier last_tier(const struct search *search, const char *named)
{
    if (search->only || (search->iface->host.is_named && named && named[0] && named[0] != '^'))
        return FERRY_OFI_TIERS - 1;
    return search->iface->host.is_named ? FERRY_OFI_TCP : FERRY_OFI_HARDWARE;
}

static int choose(struct search *search)
{
    const char *named = getenv("FI_PROVIDER");
    const int status = ferry_ofi_list_providers(&search->providers);
    if (status != FERRY_OK)
        return status;
    if (search->iface->not_direct.status == FERRY_OK)
        ferry_error_keep(&search->iface->not_direct, ferry_am_use_gpu(&search->iface->host));
    /* One that is there and has failed may be replaced by tcp, but by nothing worse. */
    for (enum ferry_ofi_tier tier = 0;
         tier <= last_tier(search, named) && (tier <= FERRY_OFI_TCP || search->failure.status == FERRY_OK);
         tier++)
        if (try_tier(search, tier))
            return FERRY_OK;
    if (search->failure.status != FERRY_OK)
        return ferry_error_raise(&search->failure);
    return ferry_fail(FERRY_ERR_UNSUPPORTED,
                      "libfabric has no provider%s%.60s that finds a device: %s; ferry-info lists them",
                      named ? " for FI_PROVIDER=" : "", named ? named : "", ferry_fi.strerror(FI_ENODATA));
}

int ferry_ofi_open_best(struct ferry_ofi_ctx *ofi, const char *only)
{
    return choose(&(struct search){ofi, ofi->am.iface, only, .failure.status = FERRY_OK});
}
