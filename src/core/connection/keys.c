#include "core/connection/keys.h"

#include <stdlib.h>

#include "device/registry.h"
#include "proxy/staging/staging.h"

/* What a memory's `keys` point to. */
struct mr_set {
    void *keys[FERRY_MAX_IFACES];
    struct ferry_error *refusals[FERRY_MAX_IFACES];
};

/* One of Ferry's own buffers, such as a semaphore's, that a peer has asked for. */
struct ferry_internal_mr {
    struct ferry_memory memory;
    struct ferry_internal_mr *next;
};

static struct mr_set *mr_set_of(const struct ferry_memory *memory)
{
    return (struct mr_set *)memory->keys;
}

/* As opposed to a wait for the library that has ended without an answer. */
static bool is_refusal(int status)
{
    return status != FERRY_OK && status != FERRY_ERR_TIMEOUT && status != FERRY_ERR_ABORTED;
}

int ferry_keys_add(ferry_comm *comm, const struct ferry_iface *iface, struct ferry_memory *memory)
{
    const unsigned index = iface->host.iface;
    struct mr_set *mr_set = memory->keys ? mr_set_of(memory) : calloc(1, sizeof(*mr_set));
    struct ferry_error *refusal = NULL;
    void *key = NULL;
    if (!mr_set)
        return ferry_fail_memory("a region's keys");
    if (memory->keys && (mr_set->keys[index] || mr_set->refusals[index]))
        return mr_set->keys[index] ? FERRY_OK : ferry_error_raise(mr_set->refusals[index]);
    int status = iface->transport->network->register_memory(iface->state, memory, &key);
    if (is_refusal(status) && (refusal = calloc(1, sizeof(*refusal))))
        ferry_error_keep(refusal, status);
    ferry_proxy_lock(comm->proxy);
    mr_set->keys[index] = status == FERRY_OK ? key : NULL;
    mr_set->refusals[index] = refusal;
    memory->keys = (void **)mr_set;
    ferry_proxy_unlock(comm->proxy);
    return status;
}

static int add_or_use_staging(ferry_comm *comm, const struct ferry_iface *iface, struct ferry_memory *memory,
                              uint32_t *missing)
{
    const int status = memory->bytes > 0 ? ferry_keys_add(comm, iface, memory) : FERRY_OK;
    if (!is_refusal(status))
        return status;
    *missing |= 1U << iface->host.iface;
    return FERRY_OK;
}

int ferry_keys_add_for_posting(ferry_comm *comm, struct ferry_memory *memory, uint32_t *missing)
{
    int status = FERRY_OK;
    for (unsigned i = 0; i < comm->connections->iface_count && status == FERRY_OK; i++)
        if (comm->connections->ifaces[i]->posts)
            status = add_or_use_staging(comm, comm->connections->ifaces[i], memory, missing);
    return status;
}

int ferry_keys_add_regions(ferry_comm *comm, struct ferry_iface *iface, uint32_t *missing)
{
    int status = FERRY_OK;
    struct ferry_proxy_region *region;
    for (uint32_t cursor = 0;
         status == FERRY_OK && !iface->posts && (region = ferry_table_next(&comm->proxy->regions, &cursor));)
        status = add_or_use_staging(comm, iface, &region->own.memory, missing);
    iface->posts = status == FERRY_OK;
    return status;
}

bool ferry_keys_cover_regions(const ferry_comm *comm, const struct ferry_iface *iface)
{
    const struct ferry_proxy_region *region;
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));) {
        const struct ferry_memory *memory = &region->own.memory;
        if (memory->bytes > 0 && !(memory->keys && ferry_own_key(memory, iface->host.iface)))
            return false;
    }
    return true;
}

const char *ferry_keys_refusal(const struct ferry_memory *memory, unsigned iface)
{
    return memory->keys && mr_set_of(memory)->refusals[iface] ? mr_set_of(memory)->refusals[iface]->reason
                                                              : NULL;
}

static int deregister(ferry_comm *comm, int peer, const void *request, struct ferry_service_reply *reply)
{
    struct mr_set *mr_set = *(void *const *)request;
    (void)peer, (void)reply;
    for (unsigned i = 0; i < FERRY_MAX_IFACES; i++) {
        if (mr_set->keys[i])
            comm->connections->ifaces[i]->transport->network->deregister_memory(
                comm->connections->ifaces[i]->state, mr_set->keys[i]);
        free(mr_set->refusals[i]);
    }
    free(mr_set);
    return FERRY_OK;
}

void ferry_keys_withdraw(ferry_comm *comm, struct ferry_memory *memory)
{
    void *mr_set = mr_set_of(memory);
    ferry_proxy_lock(comm->proxy);
    memory->keys = NULL;
    ferry_proxy_unlock(comm->proxy);
    ferry_service_post(comm, deregister, comm->rank, &mr_set, sizeof(mr_set));
}

int ferry_keys_settle(ferry_comm *comm, uint64_t deadline)
{
    return ferry_service_await_by(comm, FERRY_NONE, deregister, deadline);
}

static bool has_a_key(const struct mr_set *mr_set)
{
    for (unsigned i = 0; i < FERRY_MAX_IFACES; i++)
        if (mr_set->keys[i])
            return true;
    return false;
}

void ferry_keys_release(ferry_comm *comm, struct ferry_memory *memory)
{
    void *mr_set = mr_set_of(memory);
    if (mr_set && has_a_key(mr_set)) {
        ferry_service_post(comm, deregister, comm->rank, &mr_set, sizeof(mr_set));
        if (ferry_service_drain(comm) != FERRY_OK)
            memory->buffer = NULL;
    } else if (mr_set) {
        deregister(comm, comm->rank, &mr_set, NULL);
    }
    ferry_memory_release(memory);
}

void ferry_keys_forget_buffer(ferry_comm *comm, const struct ferry_buffer *buffer)
{
    struct ferry_internal_mr *unlisted = NULL;
    pthread_mutex_lock(&comm->connections->registering);
    for (struct ferry_internal_mr **link = &comm->connections->internal_mrs; *link;) {
        struct ferry_internal_mr *internal_mr = *link;
        if (buffer && internal_mr->memory.buffer != buffer) {
            link = &internal_mr->next;
            continue;
        }
        *link = internal_mr->next;
        internal_mr->next = unlisted;
        unlisted = internal_mr;
    }
    pthread_mutex_unlock(&comm->connections->registering);
    for (struct ferry_internal_mr *internal_mr; (internal_mr = unlisted); free(internal_mr)) {
        unlisted = internal_mr->next;
        ferry_keys_release(comm, &internal_mr->memory);
    }
}

static bool is_of_staging_target(ferry_comm *comm, int peer, const struct ferry_buffer *buffer)
{
    bool is = false;
    ferry_proxy_lock(comm->proxy);
    for (const struct ferry_staging_target *target = comm->proxy->targets; target; target = target->next)
        is |= target->peer == peer &&
              (target->area.buffer == buffer || (char *)target->cmd_ring == buffer->base);
    ferry_proxy_unlock(comm->proxy);
    return is;
}

/* The process has other buffers too: FIFOs, the application's, and other communicators'. */
static struct ferry_buffer *find_exported(ferry_comm *comm, int peer, const struct ferry_key_request *request)
{
    const struct ferry_buffer_name name = {
        .process = ferry_process_token(), .serial = request->serial, .type = request->type};
    struct ferry_buffer *buffer =
        ferry_registry_find(&name, ferry_type_is_on_gpu(name.type) ? comm->gpu : FERRY_NONE);
    if (!buffer || buffer == comm->gpu_words || ferry_sync_pool_has(&comm->signal_slots, buffer) ||
        is_of_staging_target(comm, peer, buffer))
        return buffer;
    ferry_buffer_release(buffer);
    return NULL;
}

static int find_internal_mr(ferry_comm *comm, int peer, const struct ferry_key_request *request,
                            struct ferry_memory **memory)
{
    struct ferry_buffer *buffer = find_exported(comm, peer, request);
    struct ferry_internal_mr *internal_mr = comm->connections->internal_mrs;
    if (!buffer)
        return ferry_fail(FERRY_ERR_CLOSED, "its owner has freed it, or has never exported it");
    while (internal_mr && internal_mr->memory.buffer != buffer)
        internal_mr = internal_mr->next;
    if (!internal_mr && (internal_mr = malloc(sizeof(*internal_mr)))) {
        *internal_mr = (struct ferry_internal_mr){ferry_memory_of_buffer(buffer, FERRY_NONE),
                                                  comm->connections->internal_mrs};
        comm->connections->internal_mrs = internal_mr;
    } else {
        ferry_buffer_release(buffer);
    }
    if (!internal_mr)
        return ferry_fail_memory("a key");
    /* Nothing can stand in for these buffers, so a refusal is worth another try. */
    if (internal_mr->memory.keys) {
        free(mr_set_of(&internal_mr->memory)->refusals[request->iface]);
        mr_set_of(&internal_mr->memory)->refusals[request->iface] = NULL;
    }
    *memory = &internal_mr->memory;
    return FERRY_OK;
}

static int find_region(const ferry_comm *comm, uint32_t id, struct ferry_memory **memory)
{
    struct ferry_proxy_region *region = ferry_table_find(&comm->proxy->regions, id);
    if (!region || region->own.memory.bytes == 0)
        return ferry_fail(FERRY_ERR_CLOSED, "its owner has released it");
    *memory = &region->own.memory;
    return FERRY_OK;
}

int ferry_serve_key(ferry_comm *comm, int peer, const void *request, struct ferry_service_reply *reply)
{
    const struct ferry_key_request *wanted = request;
    struct ferry_memory *memory = NULL;
    if (wanted->iface >= comm->connections->iface_count ||
        comm->connections->ifaces[wanted->iface]->error.status != FERRY_OK)
        return ferry_fail(FERRY_ERR_DENIED, "a request from rank %d is malformed", peer);
    const struct ferry_iface *iface = comm->connections->ifaces[wanted->iface];
    pthread_mutex_lock(&comm->connections->registering);
    int status = wanted->region != 0 ? find_region(comm, wanted->region, &memory)
                                     : find_internal_mr(comm, peer, wanted, &memory);
    if (memory)
        status = ferry_keys_add(comm, iface, memory);
    if (memory && status == FERRY_OK)
        ferry_blob_set(&reply->blob, ferry_own_key(memory, wanted->iface));
    pthread_mutex_unlock(&comm->connections->registering);
    reply->bytes = offsetof(struct ferry_blob, data) + reply->blob.bytes;
    return status;
}
