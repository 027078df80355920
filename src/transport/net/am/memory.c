/* Registering this rank's memory, and keeping the keys to a peer's. */
#include <stdlib.h>
#include <string.h>

#include "transport/net/am/internal.h"

static int remove_mr(void *argument)
{
    struct ferry_am_mr *mr = argument;
    if (mr->handle)
        mr->ctx->iface->backend->deregister_memory(mr);
    ferry_key_remove(&mr->ctx->keys, &mr->memory.entry);
    return FERRY_OK;
}

static int add_mr(void *argument)
{
    struct ferry_am_mr *mr = argument;
    const struct ferry_am_iface *iface = mr->ctx->iface;
    const struct ferry_am_rkey_header header = {mr->memory.entry.key, mr->ctx->side, mr->is_on_gpu,
                                                iface->does_adds && !mr->is_on_gpu};
    struct ferry_error error = {FERRY_OK, ""};
    struct ferry_blob blob;
    blob.bytes = 0;
    ferry_blob_append(&blob, &header, sizeof(header));
    if (iface->backend->register_memory)
        ferry_error_keep(&error, iface->backend->register_memory(mr, &blob));
    void *published = error.status == FERRY_OK ? malloc(blob.bytes) : NULL;
    if (!published) {
        ferry_error_keep(&error, ferry_fail_memory("a key"));
        remove_mr(mr);
        return ferry_error_raise(&error);
    }
    mr->published = (struct ferry_packed){memcpy(published, blob.data, blob.bytes), blob.bytes};
    if (!mr->is_on_gpu)
        ferry_key_insert(&mr->ctx->keys, &mr->memory.entry);
    return FERRY_OK;
}

static void discard(void *argument, bool is_added)
{
    struct ferry_am_mr *mr = argument;
    if (is_added)
        remove_mr(mr);
    free((void *)mr->published.data);
    free(mr);
}

static int prepare_gpu_memory(const struct ferry_am_iface *iface, const struct ferry_memory *memory)
{
    if (iface->gpu_types == 0)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s does not get GPU memory: %s", iface->traits.name,
                          iface->not_direct.reason);
    if (!(iface->gpu_types >> memory->type & 1))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s does not get %s", iface->traits.name,
                          ferry_type_name(memory->type));
    if (memory->type == FERRY_TYPE_PLAIN)
        ferry_gpu_finish_copies_in(iface->host.gpu, memory->base);
    return FERRY_OK;
}

int ferry_am_register(void *state, const struct ferry_memory *memory, void **key)
{
    struct ferry_am_iface *iface = state;
    const bool is_on_gpu = ferry_type_is_on_gpu(memory->type);
    struct ferry_key_entry entry = {.kind = FERRY_KEY_MEMORY};
    int status = is_on_gpu ? prepare_gpu_memory(iface, memory) : FERRY_OK;
    if (status == FERRY_OK)
        status = ferry_token_random(&entry.key);
    if (status != FERRY_OK)
        return status;
    struct ferry_am_mr *mr = malloc(sizeof(*mr));
    if (!mr)
        return ferry_fail_memory("a key");
    *mr = (struct ferry_am_mr){.memory = {entry, memory->base, memory->bytes, memory->read_only},
                               .ctx = iface->ctxs[is_on_gpu && iface->ctxs[FERRY_AM_GPU]],
                               .is_on_gpu = is_on_gpu};
    status = ferry_progress_try(&mr->ctx->thread, &iface->host, add_mr, discard, mr);
    if (status == FERRY_OK)
        *key = mr;
    return status;
}

void ferry_am_deregister(void *state, void *key)
{
    (void)state;
    ferry_progress_call(&((struct ferry_am_mr *)key)->ctx->thread, remove_mr, key);
    discard(key, false);
}

/* ---- A peer's memory. Neither of these waits for a progress thread. ---- */

int ferry_am_rkey_create(struct ferry_am_iface *iface, struct ferry_packed published,
                         struct ferry_am_rkey **rkey)
{
    struct ferry_am_rkey_header header = {.side = FERRY_AM_SIDES};
    if (published.bytes >= sizeof(header) + iface->backend->min_rkey_bytes &&
        published.bytes <= FERRY_BLOB_BYTES)
        memcpy(&header, published.data, sizeof(header));
    if (header.side >= FERRY_AM_SIDES)
        return ferry_fail(FERRY_ERR_REMOTE, "%s: the peer's key is malformed", iface->traits.name);
    struct ferry_am_rkey *made = calloc(1, sizeof(*made) + published.bytes - sizeof(header));
    if (!made)
        return ferry_fail_memory("a key");
    made->header = header;
    memcpy(made->packed, (const char *)published.data + sizeof(header), published.bytes - sizeof(header));
    for (int side = 0; side < FERRY_AM_SIDES && iface->ctxs[side]; side++, made->users++)
        made->uses[side] = (struct ferry_am_rkey_use){.rkey = made, .ctx = iface->ctxs[side]};
    *rkey = made;
    return FERRY_OK;
}

static void release_use(struct ferry_deferred_call *call)
{
    const struct ferry_am_rkey_use *use = (struct ferry_am_rkey_use *)call;
    if (use->handle)
        use->ctx->iface->backend->release_rkey(use->handle);
    if (atomic_fetch_sub(&use->rkey->users, 1) == 1)
        free(use->rkey);
}

void ferry_am_rkey_destroy(void *key)
{
    struct ferry_am_rkey *rkey = key;
    for (unsigned side = 0, sides = rkey->users; side < sides; side++)
        ferry_progress_defer(&rkey->uses[side].ctx->thread, &rkey->uses[side].release, release_use);
}
