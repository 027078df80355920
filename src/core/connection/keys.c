#include <stdlib.h>

#include "core/region/region.h"
#include "core/staging/staging.h"
#include "device/registry.h"

/* What a memory's `keys` point to. */
struct keyring {
    void *keys[FERRY_MAX_RAILS];
    struct ferry_outcome *refusals[FERRY_MAX_RAILS];
};

/* One of Ferry's own buffers, such as a semaphore's, that a peer has asked for. */
struct ferry_exposure {
    struct ferry_memory memory;
    struct ferry_exposure *next;
};

static struct keyring *keyring_of(const struct ferry_memory *memory)
{
    return (struct keyring *)memory->keys;
}

/* As opposed to a wait for the library that has ended without an answer. */
static bool is_refusal(int status)
{
    return status != FERRY_OK && status != FERRY_ERR_TIMEOUT && status != FERRY_ERR_ABORTED;
}

int ferry_keys_add(ferry_comm *comm, const struct ferry_rail *rail, struct ferry_memory *memory)
{
    const unsigned index = rail->host.rail;
    struct keyring *keyring = memory->keys ? keyring_of(memory) : calloc(1, sizeof(*keyring));
    struct ferry_outcome *refusal = NULL;
    void *key = NULL;
    if (!keyring)
        return ferry_fail_memory("a region's keys");
    if (memory->keys && (keyring->keys[index] || keyring->refusals[index]))
        return keyring->keys[index] ? FERRY_OK : ferry_outcome_raise(keyring->refusals[index]);
    int status = rail->transport->network->register_memory(rail->state, memory, &key);
    if (is_refusal(status) && (refusal = calloc(1, sizeof(*refusal))))
        ferry_outcome_keep(refusal, status);
    ferry_proxy_lock(comm->proxy);
    keyring->keys[index] = status == FERRY_OK ? key : NULL;
    keyring->refusals[index] = refusal;
    memory->keys = (void **)keyring;
    ferry_proxy_unlock(comm->proxy);
    return status;
}

static int add_or_stage(ferry_comm *comm, const struct ferry_rail *rail, struct ferry_memory *memory,
                        uint32_t *missing)
{
    const int status = memory->bytes > 0 ? ferry_keys_add(comm, rail, memory) : FERRY_OK;
    if (!is_refusal(status))
        return status;
    *missing |= 1U << rail->host.rail;
    return FERRY_OK;
}

int ferry_keys_add_for_posting(ferry_comm *comm, struct ferry_memory *memory, uint32_t *missing)
{
    int status = FERRY_OK;
    for (unsigned i = 0; i < comm->rails.count && status == FERRY_OK; i++)
        if (comm->rails.rails[i]->posts)
            status = add_or_stage(comm, comm->rails.rails[i], memory, missing);
    return status;
}

int ferry_keys_add_regions(ferry_comm *comm, struct ferry_rail *rail)
{
    int status = FERRY_OK;
    uint32_t missing = 0;
    ferry_region *region;
    for (uint32_t cursor = 0;
         status == FERRY_OK && !rail->posts && (region = ferry_table_next(&comm->proxy->regions, &cursor));)
        status = add_or_stage(comm, rail, &region->proxy.own.memory, &missing);
    comm->wants_local_areas |= missing;
    rail->posts = status == FERRY_OK;
    return status;
}

bool ferry_keys_cover_regions(const ferry_comm *comm, const struct ferry_rail *rail)
{
    const ferry_region *region;
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));) {
        const struct ferry_memory *memory = &region->proxy.own.memory;
        if (memory->bytes > 0 && !(memory->keys && ferry_own_key(memory, rail->host.rail)))
            return false;
    }
    return true;
}

const char *ferry_keys_refusal(const struct ferry_memory *memory, unsigned rail)
{
    return memory->keys && keyring_of(memory)->refusals[rail] ? keyring_of(memory)->refusals[rail]->reason
                                                              : NULL;
}

static int deregister(ferry_comm *comm, int peer, const void *request, struct ferry_slow_reply *reply)
{
    struct keyring *keyring = *(void *const *)request;
    (void)peer, (void)reply;
    for (unsigned i = 0; i < FERRY_MAX_RAILS; i++) {
        if (keyring->keys[i])
            comm->rails.rails[i]->transport->network->deregister_memory(comm->rails.rails[i]->state,
                                                                        keyring->keys[i]);
        free(keyring->refusals[i]);
    }
    free(keyring);
    return FERRY_OK;
}

void ferry_keys_withdraw(ferry_comm *comm, struct ferry_memory *memory)
{
    void *keyring = keyring_of(memory);
    ferry_proxy_lock(comm->proxy);
    memory->keys = NULL;
    ferry_proxy_unlock(comm->proxy);
    ferry_clerk_post(comm, deregister, comm->rank, &keyring, sizeof(keyring));
}

int ferry_keys_settle(ferry_comm *comm, uint64_t deadline)
{
    return ferry_clerk_await_by(comm, FERRY_NONE, deregister, deadline);
}

static bool has_a_key(const struct keyring *keyring)
{
    for (unsigned i = 0; i < FERRY_MAX_RAILS; i++)
        if (keyring->keys[i])
            return true;
    return false;
}

void ferry_keys_release(ferry_comm *comm, struct ferry_memory *memory)
{
    void *keyring = keyring_of(memory);
    if (keyring && has_a_key(keyring)) {
        ferry_clerk_post(comm, deregister, comm->rank, &keyring, sizeof(keyring));
        if (ferry_clerk_drain(comm) != FERRY_OK)
            memory->buffer = NULL;
    } else if (keyring) {
        deregister(comm, comm->rank, &keyring, NULL);
    }
    ferry_memory_release(memory);
}

void ferry_keys_forget_buffer(ferry_comm *comm, const struct ferry_buffer *buffer)
{
    struct ferry_exposure *unlisted = NULL;
    pthread_mutex_lock(&comm->rails.registering);
    for (struct ferry_exposure **link = &comm->rails.exposures; *link;) {
        struct ferry_exposure *exposure = *link;
        if (buffer && exposure->memory.buffer != buffer) {
            link = &exposure->next;
            continue;
        }
        *link = exposure->next;
        exposure->next = unlisted;
        unlisted = exposure;
    }
    pthread_mutex_unlock(&comm->rails.registering);
    for (struct ferry_exposure *exposure; (exposure = unlisted); free(exposure)) {
        unlisted = exposure->next;
        ferry_keys_release(comm, &exposure->memory);
    }
}

/* The process has other buffers too: FIFOs, the application's, and other communicators'. */
static struct ferry_buffer *find_offered(ferry_comm *comm, int peer, const struct ferry_key_request *request)
{
    const struct ferry_buffer_name name = {
        .process = ferry_process_token(), .serial = request->serial, .type = request->type};
    struct ferry_buffer *buffer =
        ferry_registry_find(&name, ferry_type_is_on_gpu(name.type) ? comm->gpu : FERRY_NONE);
    if (!buffer || buffer == comm->gpu_words || ferry_cells_have(&comm->signal_cells, buffer) ||
        ferry_desks_have(comm, peer, buffer))
        return buffer;
    ferry_buffer_release(buffer);
    return NULL;
}

static int expose(ferry_comm *comm, int peer, const struct ferry_key_request *request,
                  struct ferry_memory **memory)
{
    struct ferry_buffer *buffer = find_offered(comm, peer, request);
    struct ferry_exposure *exposure = comm->rails.exposures;
    if (!buffer)
        return ferry_fail(FERRY_ERR_CLOSED, "its owner has freed it, or has never offered it");
    while (exposure && exposure->memory.buffer != buffer)
        exposure = exposure->next;
    if (!exposure && (exposure = malloc(sizeof(*exposure)))) {
        *exposure =
            (struct ferry_exposure){ferry_memory_of_buffer(buffer, FERRY_NONE), comm->rails.exposures};
        comm->rails.exposures = exposure;
    } else {
        ferry_buffer_release(buffer);
    }
    if (!exposure)
        return ferry_fail_memory("a key");
    /* Nothing can stand in for these buffers, so a refusal is worth another try. */
    if (exposure->memory.keys) {
        free(keyring_of(&exposure->memory)->refusals[request->rail]);
        keyring_of(&exposure->memory)->refusals[request->rail] = NULL;
    }
    *memory = &exposure->memory;
    return FERRY_OK;
}

static int find_region(const ferry_comm *comm, uint32_t id, struct ferry_memory **memory)
{
    ferry_region *region = ferry_table_find(&comm->proxy->regions, id);
    if (!region || region->proxy.own.memory.bytes == 0)
        return ferry_fail(FERRY_ERR_CLOSED, "its owner has released it");
    *memory = &region->proxy.own.memory;
    return FERRY_OK;
}

int ferry_serve_key(ferry_comm *comm, int peer, const void *request, struct ferry_slow_reply *reply)
{
    const struct ferry_key_request *wanted = request;
    struct ferry_memory *memory = NULL;
    if (wanted->rail >= comm->rails.count || comm->rails.rails[wanted->rail]->outcome.status != FERRY_OK)
        return ferry_fail(FERRY_ERR_DENIED, "a request from rank %d is malformed", peer);
    const struct ferry_rail *rail = comm->rails.rails[wanted->rail];
    pthread_mutex_lock(&comm->rails.registering);
    int status = wanted->region != 0 ? find_region(comm, wanted->region, &memory)
                                     : expose(comm, peer, wanted, &memory);
    if (memory)
        status = ferry_keys_add(comm, rail, memory);
    if (memory && status == FERRY_OK)
        status =
            rail->transport->network->publish(rail->state, ferry_own_key(memory, wanted->rail), &reply->blob);
    pthread_mutex_unlock(&comm->rails.registering);
    reply->bytes = offsetof(struct ferry_blob, data) + reply->blob.bytes;
    return status;
}
