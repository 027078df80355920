/* EFA, Slingshot and whatever else libfabric drives. Here are its start, its end, and the tables. */
#include <stdio.h>

#include "transport/net/ofi/link.h"
#include "transport/net/ofi/txq.h"

static int ofi_start(const struct ferry_transport_host *host, void **state)
{
    struct ferry_error error = {FERRY_OK, ""};
    struct ferry_ofi_iface *iface = NULL;
    void *key = NULL;
    const int status = ferry_ofi_iface_start(host, NULL, &iface);
    if (status != FERRY_OK)
        return status;
    const struct ferry_memory beacon = {
        .base = (char *)&iface->beacon, .bytes = sizeof(iface->beacon), .read_only = true};
    ferry_error_keep(&error, ferry_ofi_register_memory(iface, &beacon, &key));
    iface->beacon_key = key;
    if (error.status == FERRY_OK)
        *state = iface;
    else
        ferry_ofi_iface_destroy(iface);
    return ferry_error_raise(&error);
}

static void ofi_stop(void *state)
{
    ferry_ofi_lanes_stop(state);
}

static void ofi_destroy(void *state)
{
    struct ferry_ofi_iface *iface = state;
    ferry_ofi_deregister_memory(iface, iface->beacon_key);
    ferry_ofi_iface_destroy(iface);
}

static void ofi_describe(void *state, char *text, size_t capacity)
{
    ferry_ofi_iface_describe(state, text, capacity);
}

static int list_providers(struct ferry_ofi_providers *providers)
{
    struct ferry_ofi_handlers handlers;
    int status = ferry_ofi_load();
    if (status != FERRY_OK)
        return status;
    ferry_ofi_save_handlers(&handlers);
    status = ferry_ofi_list_providers(providers);
    ferry_ofi_restore_handlers(&handlers);
    return status;
}

static int ofi_try_provider(const struct ferry_transport_host *host, int index, ferry_provider_info *info)
{
    struct ferry_ofi_providers providers;
    struct ferry_ofi_iface *iface = NULL;
    const int status = list_providers(&providers);
    if (status != FERRY_OK || (unsigned)index >= providers.count)
        return status;
    snprintf(info->name, sizeof(info->name), "%s", providers.names[index]);
    info->status = ferry_ofi_iface_start(host, info->name, &iface);
    if (!iface) {
        snprintf(info->detail, sizeof(info->detail), "%s", ferry_last_error());
        return FERRY_OK;
    }
    ferry_ofi_iface_describe(iface, info->detail, sizeof(info->detail));
    ferry_ofi_iface_destroy(iface);
    return FERRY_OK;
}

static const struct ferry_network network = {
    .has_own_nics = ferry_ofi_has_own_nics,
    .try_provider = ofi_try_provider,
    .describe = ofi_describe,
    .greet = ferry_ofi_greet,
    .accept = ferry_ofi_accept,
    .establish = ferry_ofi_establish,
    .dismiss = ferry_ofi_dismiss,
    .needs_posters_help = true,
    .abort_link = ferry_ofi_abort_link,
    .register_memory = ferry_ofi_register_memory,
    .deregister_memory = ferry_ofi_deregister_memory,
    .publish = ferry_ofi_publish,
    .attach = ferry_ofi_attach,
    .detach = ferry_ofi_detach,
    .destroy = ofi_destroy,
};

const struct ferry_transport ferry_libfabric_transport = {
    .name = "libfabric",
    .capabilities = FERRY_CAP_GPU_MEMORY,
    .start = ofi_start,
    .stop = ofi_stop,
    .reaches = ferry_transport_any_node,
    .connect = ferry_ofi_connect,
    .disconnect = ferry_ofi_disconnect,
    .network = &network,
    .submit = ferry_ofi_submit,
    .progress = ferry_ofi_progress,
};
