#include "transport/net/ofi/keys.h"

#include <stdlib.h>
#include <string.h>

static int check_gpu_memory(const struct ferry_ofi_iface *iface, const struct ferry_memory *memory)
{
    const struct ferry_ofi_endpoint *endpoint = &iface->endpoint;
    if (endpoint->gpu_use == FERRY_OFI_NO_GPU)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "provider %s does not get GPU memory: %s",
                          endpoint->provider, iface->not_direct.reason);
    /* A provider that calls CUDA takes a copy to be over on return. Only plain memory can be made so. */
    if (memory->type == FERRY_TYPE_PLAIN)
        ferry_gpu_finish_copies_in(iface->host.gpu, memory->base);
    else if (memory->type != FERRY_TYPE_VMM || endpoint->gpu_use != FERRY_OFI_GPU_BY_NIC)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "provider %s does not get %s", endpoint->provider,
                          ferry_type_name(memory->type));
    return FERRY_OK;
}

static int add(void *argument)
{
    struct ferry_ofi_own_key *key = argument;
    struct ferry_ofi_iface *iface = key->iface;
    const struct ferry_grant *grant = &key->grant;
    const bool is_on_gpu = key->published.is_on_gpu;
    const uint64_t access = FI_WRITE | FI_REMOTE_READ | (grant->read_only ? 0 : FI_READ | FI_REMOTE_WRITE);
    const int status = ferry_ofi_register(&iface->endpoint, grant->base, grant->bytes, access,
                                          is_on_gpu ? iface->host.gpu : FERRY_NONE, &key->mr);
    if (status != FERRY_OK)
        return status;
    key->published.key = key->mr.key;
    key->published.origin =
        iface->endpoint.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? 0 : (uintptr_t)grant->base;
    key->published.grant = grant->addressee.key;
    if (!is_on_gpu)
        ferry_directory_list(&iface->office.directory, &key->grant.addressee);
    return FERRY_OK;
}

static int take_away(void *argument)
{
    struct ferry_ofi_own_key *key = argument;
    ferry_directory_unlist(&key->iface->office.directory, &key->grant.addressee);
    ferry_ofi_deregister(&key->mr);
    return FERRY_OK;
}

static void discard(void *key, bool is_added)
{
    if (is_added)
        take_away(key);
    free(key);
}

int ferry_ofi_register_memory(void *state, const struct ferry_memory *memory, void **key)
{
    struct ferry_ofi_iface *iface = state;
    const bool is_on_gpu = ferry_type_is_on_gpu(memory->type);
    int status = is_on_gpu ? check_gpu_memory(iface, memory) : FERRY_OK;
    if (status != FERRY_OK)
        return status;
    struct ferry_ofi_own_key *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a key");
    *made = (struct ferry_ofi_own_key){
        .iface = iface,
        .grant = {.base = memory->base, .bytes = memory->bytes, .read_only = memory->read_only},
        .published.is_on_gpu = is_on_gpu};
    status = ferry_token_random(&made->grant.addressee.key);
    if (status == FERRY_OK)
        status = ferry_progress_try(&iface->worker, &iface->host, add, discard, made);
    else
        free(made);
    if (status == FERRY_OK)
        *key = made;
    return status;
}

void ferry_ofi_deregister_memory(void *state, void *key)
{
    ferry_progress_call(&((struct ferry_ofi_iface *)state)->worker, take_away, key);
    free(key);
}

int ferry_ofi_publish(void *state, void *key, struct ferry_blob *blob)
{
    (void)state;
    blob->bytes = sizeof(struct ferry_ofi_peer_key);
    memcpy(blob->data, &((const struct ferry_ofi_own_key *)key)->published, blob->bytes);
    return FERRY_OK;
}

int ferry_ofi_peer_key_create(const struct ferry_blob *blob, struct ferry_ofi_peer_key **key)
{
    if (blob->bytes != sizeof(**key))
        return ferry_fail(FERRY_ERR_REMOTE, "the peer's key is not one of libfabric's");
    *key = malloc(sizeof(**key));
    if (!*key)
        return ferry_fail_memory("a key");
    memcpy(*key, blob->data, sizeof(**key));
    return FERRY_OK;
}
