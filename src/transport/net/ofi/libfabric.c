/*
 * The libfabric back end, for EFA, Slingshot and the other providers: its addresses, its registered memory
 * and its tables. Long ops go by RMA. Small ones go in messages, because a provider in software may tear a
 * word, and the target's thread can add without remote atomics.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/fork.h"
#include "transport/net/nics.h"
#include "transport/net/ofi/ctx.h"

enum { PACKED_BYTES = FERRY_OFI_MESSAGE_BYTES - sizeof(struct ferry_am_header) };

static struct ferry_ofi_endpoint *endpoint_of(struct ferry_am_ctx *ctx)
{
    return &((struct ferry_ofi_ctx *)ctx)->endpoint;
}

static void describe(struct ferry_am_iface *iface, const struct ferry_ofi_endpoint *endpoint)
{
    const uint32_t version = ferry_fi.version();
    iface->traits = (struct ferry_am_traits){.address_format = endpoint->info->addr_format,
                                             .max_payload = PACKED_BYTES,
                                             .has_rma = true,
                                             .needs_wakeup = endpoint->events < 0};
    snprintf(iface->traits.name, sizeof(iface->traits.name), "provider %s", endpoint->provider);
    snprintf(iface->state.description, sizeof(iface->state.description), "libfabric %u.%u, %s on %s",
             FI_MAJOR(version), FI_MINOR(version), endpoint->provider, endpoint->nic);
    iface->does_adds = iface->host.options->nic_atomics != 0;
    iface->stays_on_node = ferry_ofi_tier_of(endpoint->provider) == FERRY_OFI_ONE_NODE;
    /* A provider that calls CUDA takes a copy to be over on return. Only plain memory can be made so. */
    iface->gpu_types = (endpoint->gpu_use != FERRY_OFI_NO_GPU ? 1U << FERRY_TYPE_PLAIN : 0) |
                       (endpoint->gpu_use == FERRY_OFI_GPU_BY_NIC ? 1U << FERRY_TYPE_VMM : 0);
}

static int open_ctx(struct ferry_am_ctx *ctx)
{
    const struct ferry_ofi_endpoint *endpoint = endpoint_of(ctx);
    struct ferry_ofi_handlers handlers;
    ferry_ofi_save_handlers(&handlers);
    const int status = ferry_ofi_open_best((struct ferry_ofi_ctx *)ctx, ctx->iface->argument);
    ferry_ofi_restore_handlers(&handlers);
    if (status != FERRY_OK)
        return status;
    const struct fi_tx_attr *tx = endpoint->info->tx_attr;
    ctx->nic = endpoint->nic;
    ctx->address = endpoint->address;
    ctx->address_bytes = endpoint->address_bytes;
    ctx->max_rma_bytes = endpoint->info->ep_attr->max_msg_size;
    ctx->max_rma_segments = MIN(FERRY_AM_MAX_SEGMENTS, MIN(tx->iov_limit, tx->rma_iov_limit));
    ctx->calls_cuda = endpoint->gpu_use == FERRY_OFI_GPU_BY_ANY_MEANS;
    /* EFA numbers the messages to each address, so a new entry is out of step with a peer that kept its own.
     */
    ctx->keeps_eps = ferry_ofi_tier_of(endpoint->provider) == FERRY_OFI_HARDWARE;
    describe(ctx->iface, endpoint);
    return FERRY_OK;
}

static void shut_down(struct ferry_am_ctx *ctx)
{
    ferry_ofi_endpoint_shut(endpoint_of(ctx));
}

/* ---- The address vector ---- */

/* The provider takes no length, so the address is padded with zeros. */
static int open_ep(struct ferry_am_ep *ep)
{
    const struct ferry_ofi_endpoint *endpoint = endpoint_of(ep->ctx);
    char address[FERRY_OFI_ADDRESS_BYTES] = "";
    if (ep->address_bytes >= sizeof(address))
        return ferry_fail(FERRY_ERR_REMOTE, "rank %d has sent no libfabric address", ep->rank);
    memcpy(address, ep->address, ep->address_bytes);
    const int count = fi_av_insert(endpoint->av, address, 1, &((struct ferry_ofi_ep *)ep)->handle, 0, NULL);
    return count == 1 ? FERRY_OK
                      : ferry_ofi_fail(endpoint->provider, count < 0 ? count : -FI_EADDRNOTAVAIL,
                                       "cannot take the address of rank %d on %s", ep->rank, endpoint->nic);
}

static void close_ep(struct ferry_am_ep *ep)
{
    const struct ferry_ofi_endpoint *endpoint = endpoint_of(ep->ctx);
    if (endpoint->handle)
        fi_av_remove(endpoint->av, &((struct ferry_ofi_ep *)ep)->handle, 1, 0);
}

/* ---- Memory ---- */

static int register_memory(struct ferry_am_mr *mr, struct ferry_blob *rkey)
{
    struct ferry_ofi_endpoint *endpoint = endpoint_of(mr->ctx);
    const uint64_t access = !rkey                  ? FI_SEND | FI_READ | FI_WRITE
                            : mr->memory.read_only ? FI_WRITE | FI_REMOTE_READ
                                                   : FI_WRITE | FI_REMOTE_READ | FI_READ | FI_REMOTE_WRITE;
    struct ferry_ofi_mr *own = malloc(sizeof(*own));
    const int status = own ? ferry_ofi_register(endpoint, mr->memory.base, mr->memory.bytes, access,
                                                mr->is_on_gpu ? mr->ctx->iface->host.gpu : FERRY_NONE, own)
                           : ferry_fail_memory("a key");
    if (status != FERRY_OK) {
        free(own);
        return status;
    }
    const bool has_addresses = endpoint->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    const struct ferry_ofi_rkey packed = {own->key, has_addresses ? 0 : (uintptr_t)mr->memory.base};
    mr->handle = own;
    mr->local_handle = own->descriptor;
    return rkey ? ferry_blob_append(rkey, &packed, sizeof(packed)) : FERRY_OK;
}

static void deregister_memory(struct ferry_am_mr *mr)
{
    ferry_ofi_deregister(mr->handle);
    free(mr->handle);
}

/* ---- The tables ---- */

static const struct ferry_am_backend backend = {
    .ctx_bytes = sizeof(struct ferry_ofi_ctx),
    .ep_bytes = sizeof(struct ferry_ofi_ep),
    .thread_names = {"ferry-libfabric"},
    .mismatch_advice = "set the same FI_PROVIDER",
    .packed_bytes = PACKED_BYTES,
    .min_rkey_bytes = sizeof(struct ferry_ofi_rkey),
    .packs_beside_rma = true,
    .open = open_ctx,
    .close = ferry_ofi_close,
    .polling = {ferry_ofi_progress, ferry_ofi_arm},
    .open_ep = open_ep,
    .close_ep = close_ep,
    .send = ferry_ofi_send,
    .rma = ferry_ofi_rma,
    .register_memory = register_memory,
    .deregister_memory = deregister_memory,
    .shut_down = shut_down,
};

static int start(const struct ferry_transport_host *host, void **state)
{
    const int status = ferry_ofi_load();
    return status == FERRY_OK ? ferry_am_start(&backend, host, NULL, state) : status;
}

static int try_provider(const struct ferry_transport_host *host, int index, ferry_provider_info *info)
{
    struct ferry_ofi_providers providers;
    struct ferry_ofi_handlers handlers;
    void *state = NULL;
    int status = ferry_ofi_load();
    if (status != FERRY_OK)
        return status;
    ferry_ofi_save_handlers(&handlers);
    ferry_forks_block();
    status = ferry_ofi_list_providers(&providers);
    ferry_forks_unblock();
    ferry_ofi_restore_handlers(&handlers);
    if (status != FERRY_OK || (unsigned)index >= providers.count)
        return status;
    snprintf(info->name, sizeof(info->name), "%s", providers.names[index]);
    info->status = ferry_am_start(&backend, host, info->name, &state);
    snprintf(info->detail, sizeof(info->detail), "%s",
             state ? ferry_network_description(state) : ferry_last_error());
    if (state)
        ferry_am_network.destroy(state);
    return FERRY_OK;
}

const struct ferry_transport ferry_libfabric_transport = {
    .name = "libfabric",
    .capabilities = FERRY_CAP_GPU_MEMORY | FERRY_CAP_CONNECTIONLESS | FERRY_CAP_NEAREST_NICS,
    .own_nics = "/sys/{class/cxi/cxi*,bus/pci/drivers/efa/*:*}",
    .check_default = ferry_check_rdma_devices,
    .start = start,
    .try_provider = try_provider,
    FERRY_AM_CALLS,
};
