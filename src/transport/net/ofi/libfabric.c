/* EFA, Slingshot and whatever else libfabric drives. Here are its start, its end, and the tables. */
#include <stdio.h>

#include "transport/net/ofi/link.h"
#include "transport/net/ofi/txq.h"

static int ofi_start(const struct ferry_transport_host *host, void **state)
{
    struct ferry_outcome outcome = {FERRY_OK, ""};
    struct ferry_ofi_rail *rail = NULL;
    void *key = NULL;
    const int status = ferry_ofi_rail_start(host, NULL, &rail);
    if (status != FERRY_OK)
        return status;
    const struct ferry_memory beacon = {
        .base = (char *)&rail->beacon, .bytes = sizeof(rail->beacon), .read_only = true};
    ferry_outcome_keep(&outcome, ferry_ofi_register_memory(rail, &beacon, &key));
    rail->beacon_key = key;
    if (outcome.status == FERRY_OK)
        *state = rail;
    else
        ferry_ofi_rail_destroy(rail);
    return ferry_outcome_raise(&outcome);
}

static void ofi_stop(void *state)
{
    ferry_ofi_lanes_stop(state);
}

static void ofi_destroy(void *state)
{
    struct ferry_ofi_rail *rail = state;
    ferry_ofi_deregister_memory(rail, rail->beacon_key);
    ferry_ofi_rail_destroy(rail);
}

static void ofi_describe(void *state, char *text, size_t capacity)
{
    ferry_ofi_rail_describe(state, text, capacity);
}

static int list_providers(struct ferry_ofi_providers *providers)
{
    struct ferry_ofi_handlers handlers;
    int status = ferry_ofi_load();
    if (status != FERRY_OK)
        return status;
    ferry_ofi_note_handlers(&handlers);
    status = ferry_ofi_list_providers(providers);
    ferry_ofi_restore_handlers(&handlers);
    return status;
}

static int ofi_try_provider(const struct ferry_transport_host *host, int index, ferry_provider_info *info)
{
    struct ferry_ofi_providers providers;
    struct ferry_ofi_rail *rail = NULL;
    const int status = list_providers(&providers);
    if (status != FERRY_OK || (unsigned)index >= providers.count)
        return status;
    snprintf(info->name, sizeof(info->name), "%s", providers.names[index]);
    info->status = ferry_ofi_rail_start(host, info->name, &rail);
    if (!rail) {
        snprintf(info->detail, sizeof(info->detail), "%s", ferry_last_error());
        return FERRY_OK;
    }
    ferry_ofi_rail_describe(rail, info->detail, sizeof(info->detail));
    ferry_ofi_rail_destroy(rail);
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
    .sever = ferry_ofi_sever,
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
