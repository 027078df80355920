#include "core/region/region.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "core/bootstrap/allgather.h"
#include "core/connection/wireup.h"
#include "core/staging/staging.h"
#include "proxy/gate.h"

struct blob_content {
    int32_t owner;
    uint32_t region;
    struct ferry_token mac;             /* by the communicator's key */
    struct ferry_token for_added_peers; /* by the owner's secret, if the owner exported it */
};

static_assert(sizeof(struct blob_content) <= sizeof(ferry_region_blob), "a blob must hold its content");

struct ferry_regions *ferry_regions_create(ferry_comm *comm)
{
    static const struct ferry_request_handler handlers[] = {
        {FERRY_REQUEST_ATTACH, sizeof(struct ferry_region_pair), ferry_serve_attach, .sets_up = true},
        {FERRY_REQUEST_SEGMENT, sizeof(struct ferry_segment_request), ferry_serve_segment, .sets_up = true},
        {FERRY_REQUEST_EXTENSION, sizeof(struct ferry_segment_request), NULL, ferry_serve_extension,
         .sets_up = true},
        {FERRY_NOTICE_DETACH, sizeof(struct ferry_region_pair), .serve = ferry_serve_detach},
        {FERRY_REQUEST_REVOKE, sizeof(uint32_t), .serve = ferry_serve_revoke},
        {0}};
    return ferry_comm_add_part(comm, handlers, 0, sizeof(struct ferry_regions));
}

/* It is in no table any more. */
static void free_region(ferry_region *region)
{
    for (uint32_t i = 0; i < region->proxy.peer_count; i++)
        ferry_mapping_free(region->comm, region->proxy.peers[i]);
    ferry_keys_release(region->comm, &region->proxy.own.memory);
    free(region->proxy.peers);
    free(region->importers);
    free(region->ids);
    free(region);
}

/* A region is in the table only once every connection has a key or a local area for it. */
static int enter(ferry_region *region, const struct blob_content *owner)
{
    ferry_comm *comm = region->comm;
    struct ferry_memory *memory = &region->proxy.own.memory;
    for (;;) {
        uint32_t staged = memory->reach == FERRY_REACH_GPU ? FERRY_MAPS_NO_GPU_MEMORY : 0;
        int status = ferry_comm_lock(comm, &comm->connections->registering, ferry_comm_deadline(comm));
        if (status != FERRY_OK)
            return status;
        status = ferry_keys_add_for_posting(comm, memory, &staged);
        if (status == FERRY_OK && !(staged & ~comm->staging->has_local_areas))
            break;
        pthread_mutex_unlock(&comm->connections->registering);
        if (status == FERRY_OK)
            status = ferry_staging_expect(comm, staged);
        if (status != FERRY_OK)
            return status;
    }
    ferry_proxy_lock(comm->proxy);
    int status = ferry_table_add(&comm->proxy->regions, &region->proxy.entry);
    region->owner = owner ? owner->owner : comm->rank;
    region->owners_id = owner ? owner->region : region->proxy.entry.id;
    if (status == FERRY_OK)
        ferry_gates_offer(comm->proxy, &region->proxy);
    ferry_proxy_unlock(comm->proxy);
    pthread_mutex_unlock(&comm->connections->registering);
    return status;
}

/* The memory is the caller's, unless `owner` is another region's. */
static int create(ferry_comm *comm, void *pointer, size_t bytes, const struct blob_content *owner,
                  ferry_region **region)
{
    ferry_region *made = calloc(1, sizeof(*made));
    if (!made)
        return ferry_fail_memory("a region");
    made->comm = comm;
    made->is_imported = owner != NULL;
    made->proxy.own.usable = !owner;
    int status = ferry_memory_identify(pointer, bytes, comm->gpu, &made->proxy.own.memory, &made->mem_handle);
    if (status == FERRY_OK)
        status = enter(made, owner);
    if (status == FERRY_OK)
        *region = made;
    else
        free_region(made);
    return status;
}

int ferry_region_join(ferry_region *region, uint32_t *ids)
{
    ferry_comm *comm = region->comm;
    const uint64_t deadline = ferry_comm_deadline(comm);
    int status = FERRY_OK;
    ferry_proxy_lock(comm->proxy);
    region->ids = ids;
    ferry_proxy_unlock(comm->proxy);
    const int last = ids ? comm->size - 1 : region->owner;
    for (int peer = ids ? 0 : region->owner; peer <= last && status == FERRY_OK; peer++) {

        if (ids && ids[peer] == 0)
            continue;
        status = ferry_comm_lock(comm, &comm->peers[peer].setup, deadline);
        if (status != FERRY_OK)
            break;
        for (struct ferry_connection *next = comm->connections->peers[peer].first; next && status == FERRY_OK;
             next = next->next)
            status = next->has_all_regions ? ferry_region_attach(region, next, deadline) : FERRY_OK;
        pthread_mutex_unlock(&comm->peers[peer].setup);
    }
    return status;
}

/* It leaves the table only without keys, and until then an iface that starts to post may give it another. */
static int leave_table(ferry_region *region, uint64_t deadline)
{
    ferry_comm *comm = region->comm;
    for (;;) {
        int status = ferry_keys_settle(comm, deadline);
        if (status == FERRY_OK)
            status = ferry_comm_lock(comm, &comm->connections->registering, deadline);
        if (status != FERRY_OK)
            return status;
        if (!region->proxy.own.memory.keys)
            break;
        ferry_keys_withdraw(comm, &region->proxy.own.memory);
        pthread_mutex_unlock(&comm->connections->registering);
    }
    ferry_proxy_lock(comm->proxy);
    ferry_table_remove(&comm->proxy->regions, &region->proxy.entry);
    ferry_proxy_unlock(comm->proxy);
    pthread_mutex_unlock(&comm->connections->registering);
    return FERRY_OK;
}

static int release(ferry_region *region, uint64_t deadline)
{
    int status = ferry_region_withdraw(region, deadline);
    if (status == FERRY_OK)
        status = ferry_wireup_settle(region->comm, deadline);
    if (status == FERRY_OK)
        status = leave_table(region, deadline);
    if (status == FERRY_OK)
        free_region(region);
    return status;
}

/* Hands over a region that was set up with `status`, or undoes it. */
static int conclude(int status, ferry_region *made, ferry_region **region)
{
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, status);
    /* If even that fails, the region goes with its communicator. */
    if (status != FERRY_OK && made)
        release(made, ferry_comm_deadline(made->comm));
    if (region)
        *region = status == FERRY_OK ? made : NULL;
    return ferry_error_raise(&error);
}

static int add(ferry_comm *comm, void *pointer, size_t bytes, const struct blob_content *owner,
               ferry_region **region)
{
    ferry_region *made = NULL;
    int status = region ? create(comm, pointer, bytes, owner, &made) : ferry_fail_null("region");
    if (status == FERRY_OK)
        status = ferry_region_join(made, NULL);
    return conclude(status, made, region);
}

int ferry_region_register(ferry_comm *comm, void *pointer, size_t bytes, ferry_region **region)
{
    FERRY_RANGE(comm, "ferry_region_register");
    int status = ferry_comm_check_alive(comm);
    return status == FERRY_OK ? add(comm, pointer, bytes, NULL, region) : conclude(status, NULL, region);
}

int ferry_region_share(ferry_comm *comm, void *pointer, size_t bytes, ferry_region **region)
{
    FERRY_RANGE(comm, "ferry_region_share");
    int status = ferry_comm_check_alive(comm);
    if (status != FERRY_OK)
        return conclude(status, NULL, region);
    ferry_region *made = NULL;
    uint32_t *ids = calloc((size_t)comm->size, sizeof(*ids));
    status = !region ? ferry_fail_null("region")
             : !ids  ? ferry_fail_memory("a region")
                     : create(comm, pointer, bytes, NULL, &made);
    const uint32_t id = made ? made->proxy.entry.id : 0;
    status = ferry_oob_allgather(comm->oob, status, &id, ids, sizeof(id));
    if (status == FERRY_OK && made)
        status = ferry_oob_allgather(comm->oob, ferry_region_join(made, ids), NULL, NULL, 0);
    else
        free(ids);
    return conclude(status, made, region);
}

static struct ferry_token mac_of(const ferry_comm *comm, const struct blob_content *content)
{
    return ferry_token_mac(comm->key, content, offsetof(struct blob_content, mac));
}

int ferry_region_export(const ferry_region *region, ferry_region_blob *blob)
{
    if (!region || !blob)
        return ferry_fail_null(region ? "blob" : "region");
    const ferry_comm *comm = region->comm;
    if (ferry_is_added_peer(comm, region->owner))
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "the region is an added peer's, and only that peer can export it");
    struct blob_content content = {.owner = region->owner, .region = region->owners_id};
    content.mac = mac_of(comm, &content);
    if (region->owner == comm->rank)
        content.for_added_peers = ferry_token_mac(comm->secret, &content, offsetof(struct blob_content, mac));
    memset(blob, 0, sizeof(*blob));
    memcpy(blob, &content, sizeof(content));
    return FERRY_OK;
}

/* Gives the owner the number that it has here. */
static int open_blob(ferry_comm *comm, const ferry_region_blob *blob, struct blob_content *content)
{
    memcpy(content, blob, sizeof(*content));
    if (!ferry_token_equal(content->mac, mac_of(comm, content)))
        content->owner = ferry_added_peer_of_mac(comm, content, offsetof(struct blob_content, mac),
                                                 content->for_added_peers);
    else if (content->owner < 0 || content->owner >= comm->size)
        content->owner = FERRY_NONE;
    if (content->owner == FERRY_NONE)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "the blob is damaged, or is from another communicator and not from an added peer");
    return FERRY_OK;
}

int ferry_region_import(ferry_comm *comm, const ferry_region_blob *blob, ferry_region **region)
{
    FERRY_RANGE(comm, "ferry_region_import");
    struct blob_content content, again;
    int status = blob ? ferry_comm_check_alive(comm) : ferry_fail_null("blob");
    if (status == FERRY_OK)
        status = open_blob(comm, blob, &content);
    if (status != FERRY_OK)
        return conclude(status, NULL, region);
    status = add(comm, NULL, 0, &content, region);
    /* A drop in another thread may have missed the region, and the number may be another's by now. */
    if (status == FERRY_OK && (open_blob(comm, blob, &again) != FERRY_OK || again.owner != content.owner))
        return conclude(ferry_fail(FERRY_ERR_PEER_GONE, "peer %d was dropped", content.owner), *region,
                        region);
    return status;
}

ferry_ref ferry_region_ref(const ferry_region *region)
{
    return (ferry_ref){region ? region->proxy.entry.id : 0};
}

ferry_heap ferry_region_heap(const ferry_region *region)
{
    return (ferry_heap){region ? region->proxy.own.memory.base : NULL, ferry_region_ref(region)};
}

static int check_unmapped(ferry_region *region)
{
    int status = FERRY_OK;
    ferry_proxy_lock(region->comm->proxy);
    for (uint32_t i = 0; i < region->proxy.peer_count; i++) {
        const struct ferry_mapping *mapping = region->proxy.peers[i];
        if (mapping && mapping->views > 0)
            status = ferry_fail(FERRY_ERR_ARGUMENT,
                                "the region's memory on rank %d is still mapped: first %s", mapping->peer,
                                mapping->maps > 0 ? "call ferry_region_unmap()" : "close the memory channel");
    }
    ferry_proxy_unlock(region->comm->proxy);
    return status;
}

int ferry_region_release(ferry_region *region)
{
    FERRY_RANGE(region ? region->comm : NULL, "ferry_region_release");
    if (!region)
        return FERRY_OK;
    ferry_comm *comm = region->comm;
    const uint64_t deadline = ferry_comm_deadline(comm);
    int status = ferry_comm_check(comm);
    if (status == FERRY_OK)
        status = check_unmapped(region);
    if (status == FERRY_OK)
        status = ferry_comm_catch_up(comm, "releasing a region", deadline);
    return status == FERRY_OK ? release(region, deadline) : status;
}

void ferry_regions_unmap(ferry_comm *comm)
{
    ferry_region *region;
    ferry_proxy_lock(comm->proxy);
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));)
        for (uint32_t i = 0; i < region->proxy.peer_count; i++) {
            struct ferry_mapping *mapping = region->proxy.peers[i];
            if (mapping) {
                mapping->views -= mapping->maps;
                mapping->maps = 0;
            }
        }
    ferry_proxy_unlock(comm->proxy);
}

void ferry_regions_announce_release(ferry_comm *comm)
{
    ferry_region *region;
    ferry_proxy_lock(comm->proxy);
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));)
        ferry_region_announce_release(region);
    ferry_proxy_unlock(comm->proxy);
}

int ferry_regions_withdraw(ferry_comm *comm, uint64_t deadline)
{
    struct ferry_error error = {FERRY_OK, ""};
    ferry_region *region;
    /* Unmapping may wait for kernels, so that is left until every peer has been told. */
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));)
        ferry_error_keep(&error, ferry_region_withdraw(region, deadline));
    return ferry_error_raise(&error);
}

void ferry_regions_free(ferry_comm *comm)
{
    ferry_region *region;
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));)
        free_region(region);
}
