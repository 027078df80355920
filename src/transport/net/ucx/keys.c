#include "transport/net/ucx/keys.h"

#include <stdlib.h>
#include <string.h>

/* A blob is these, and then UCX's key. */
enum { AT_SIDE, AT_TAKES_ADDS, AT_GRANT, HEADER_BYTES = AT_GRANT + sizeof(struct ferry_token) };

static int map(void *argument)
{
    struct ferry_ucx_own_key *key = argument;
    const struct ferry_grant *memory = &key->grant;
    ucp_context_h context = key->worker->context.handle;
    const ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE |
                      (memory->read_only ? UCP_MEM_MAP_PARAM_FIELD_PROT : 0),
        .address = memory->base,
        .length = memory->bytes,
        .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ,
        .memory_type = key->worker->side == FERRY_UCX_GPU ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
    ucs_status_t status = ferry_ucp.mem_map(context, &params, &key->handle);
    if (status != UCS_OK)
        return ferry_ucx_fail(status, "UCX cannot register %zu bytes with %s (see ulimit -l)", params.length,
                              key->worker->context.devices);
    status = ferry_ucp.rkey_pack(context, key->handle, &key->packed, &key->packed_bytes);
    if (status == UCS_OK && key->worker->side == FERRY_UCX_HOST)
        ferry_directory_list(&key->worker->office.directory, &key->grant.addressee);
    if (status == UCS_OK)
        return FERRY_OK;
    ferry_ucp.mem_unmap(context, key->handle);
    return ferry_ucx_fail(status, "UCX cannot make a key for the memory");
}

/* UCX's own emulated put lands wherever it says, key or not. So the wires of departed peers end first. */
static int unmap(void *argument)
{
    const struct ferry_ucx_own_key *key = argument;
    ferry_progress_drain(&key->worker->thread);
    ferry_directory_unlist(&key->worker->office.directory, &key->grant.addressee);
    ferry_ucp.rkey_buffer_release(key->packed);
    ferry_ucp.mem_unmap(key->worker->context.handle, key->handle);
    return FERRY_OK;
}

static void discard(void *key, bool is_mapped)
{
    if (is_mapped)
        unmap(key);
    free(key);
}

int ferry_ucx_register(struct ferry_ucx_worker *worker, const struct ferry_memory *memory,
                       struct ferry_ucx_own_key **key)
{
    struct ferry_ucx_own_key *made = calloc(1, sizeof(*made));
    if (!made)
        return ferry_fail_memory("a key");
    made->worker = worker;
    made->grant =
        (struct ferry_grant){.base = memory->base, .bytes = memory->bytes, .read_only = memory->read_only};
    int status = ferry_token_random(&made->grant.addressee.key);
    if (status == FERRY_OK)
        status = ferry_progress_try(&worker->thread, worker->host, map, discard, made);
    else
        free(made);
    if (status == FERRY_OK)
        *key = made;
    return status;
}

void ferry_ucx_deregister(struct ferry_ucx_own_key *key)
{
    ferry_progress_call(&key->worker->thread, unmap, key);
    free(key);
}

/* UCX would do an add in software on a GPU's address too. Its new protocols have none in error mode PEER. */
bool ferry_ucx_does_adds(const struct ferry_ucx_worker *worker)
{
    return worker->side == FERRY_UCX_HOST && worker->host->options->nic_atomics == 1 &&
           (worker->context.has_only_tcp || !ferry_ucx_is_at_least(16));
}

int ferry_ucx_publish(const struct ferry_ucx_own_key *key, struct ferry_blob *blob)
{
    const struct ferry_ucx_worker *worker = key->worker;
    if (key->packed_bytes > FERRY_BLOB_BYTES - HEADER_BYTES)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "UCX's key has %zu bytes; name fewer devices",
                          key->packed_bytes);
    blob->data[AT_SIDE] = (unsigned char)worker->side;
    blob->data[AT_TAKES_ADDS] = ferry_ucx_does_adds(worker);
    memcpy(blob->data + AT_GRANT, &key->grant.addressee.key, sizeof(struct ferry_token));
    memcpy(blob->data + HEADER_BYTES, key->packed, key->packed_bytes);
    blob->bytes = HEADER_BYTES + key->packed_bytes;
    return FERRY_OK;
}

int ferry_ucx_peer_key_create(const struct ferry_blob *blob, struct ferry_ucx_peer_key **key)
{
    if (blob->bytes <= HEADER_BYTES || blob->bytes > FERRY_BLOB_BYTES ||
        blob->data[AT_SIDE] >= FERRY_UCX_SIDES)
        return ferry_fail(FERRY_ERR_REMOTE, "the peer's key is not one of UCX's");
    struct ferry_ucx_peer_key *made = calloc(1, sizeof(*made) + blob->bytes - HEADER_BYTES);
    if (!made)
        return ferry_fail_memory("a key");
    made->side = blob->data[AT_SIDE];
    made->takes_adds = blob->data[AT_TAKES_ADDS];
    memcpy(&made->grant, blob->data + AT_GRANT, sizeof(made->grant));
    memcpy(made->packed, blob->data + HEADER_BYTES, blob->bytes - HEADER_BYTES);
    *key = made;
    return FERRY_OK;
}

static void forget(struct ferry_deferred_call *chore)
{
    const struct ferry_ucx_unpacked *unpacked = (struct ferry_ucx_unpacked *)chore;
    if (unpacked->handle)
        ferry_ucp.rkey_destroy(unpacked->handle);
    if (atomic_fetch_sub(&unpacked->key->users, 1) == 1)
        free(unpacked->key);
}

void ferry_ucx_peer_key_destroy(struct ferry_ucx_peer_key *key,
                                struct ferry_ucx_worker *const workers[FERRY_UCX_SIDES])
{
    const unsigned sides = workers[FERRY_UCX_GPU] ? 2 : 1;
    atomic_store(&key->users, sides);
    for (unsigned side = 0; side < sides; side++) {
        key->unpacked[side].key = key;
        ferry_progress_defer(&workers[side]->thread, &key->unpacked[side].ending, forget);
    }
}
