/*
 * A region's memory as a connection reaches it. The importer asks the owner for a memory handle, and the
 * owner notes who asked. On release the owner revokes each of them, and an importer answers once its puts
 * have landed. It unmaps only at its own release, because unmapping may wait for its kernels.
 */
#include <stdlib.h>
#include <string.h>

#include "core/connection/wireup.h"
#include "core/region/region.h"
#include "core/staging/staging.h"
#include "device/registry.h"
#include "proxy/gate.h"

/* ---- The importer ---- */

/* 0 if the rank has no part in the region. */
static uint32_t id_at(const ferry_region *region, int rank)
{
    if (region->ids)
        return rank < region->comm->size ? region->ids[rank] : 0;
    return rank == region->owner ? region->owners_id : 0;
}

static int place_mapping(struct ferry_proxy_region *region, uint32_t index, struct ferry_mapping **mapping)
{
    if (index >= region->peer_count) {
        struct ferry_mapping **grown = realloc(region->peers, (index + 1) * sizeof(struct ferry_mapping *));
        if (!grown)
            return ferry_fail_memory("a region");
        region->peers = grown;
        while (region->peer_count <= index)
            grown[region->peer_count++] = NULL;
    }
    if (region->peers[index])
        return FERRY_OK;
    region->peers[index] = *mapping = calloc(1, sizeof(**mapping));
    return *mapping ? FERRY_OK : ferry_fail_memory("a region");
}

void ferry_mapping_free(ferry_comm *comm, struct ferry_mapping *mapping)
{
    if (!mapping)
        return;
    ferry_connection_detach(mapping->connection, &mapping->memory);
    comm->regions[mapping->peer].mappings--;
    free(mapping->reason);
    free(mapping);
}

/* What becomes of a memory handle. */
struct attachment {
    struct ferry_segment_source segment_source; /* first, so that a fetch leads back here */
    ferry_comm *comm;
    struct ferry_connection *connection;
    struct ferry_region_pair pair;
    uint64_t deadline;

    struct ferry_memory memory;
    struct ferry_staging_initiator *initiator;
    struct ferry_error fail_cause; /* to mapping it */
};

static int request_segment(const struct ferry_segment_source *segment_source, enum ferry_request_kind kind,
                           uint64_t index, struct ferry_part *part)
{
    const struct attachment *attachment = (const struct attachment *)segment_source;
    const struct ferry_segment_request wanted = {attachment->pair.region, index};
    const struct ferry_request request = {
        (int)kind, &wanted, sizeof(wanted), &part->segment, sizeof(part->segment), .reply_fd = &part->fd};
    return ferry_oob_request(attachment->comm->oob, attachment->connection->proxy.peer, &request,
                             attachment->deadline);
}

static int fetch_segment(const struct ferry_segment_source *segment_source, uint64_t index,
                         struct ferry_part *part)
{
    return request_segment(segment_source, FERRY_REQUEST_SEGMENT, index, part);
}

static int fetch_extension(const struct ferry_segment_source *segment_source, uint64_t index,
                           struct ferry_part *part)
{
    return request_segment(segment_source, FERRY_REQUEST_EXTENSION, index, part);
}

static bool says_gone(int status)
{
    return status == FERRY_ERR_CLOSED || status == FERRY_ERR_PEER_GONE;
}

static int attach(struct attachment *attachment, const struct ferry_mem_handle *mem_handle)
{
    return ferry_connection_attach(attachment->comm, attachment->connection, mem_handle,
                                   &attachment->segment_source, attachment->pair.region, attachment->deadline,
                                   &attachment->memory);
}

static int map_or_use_staging(struct attachment *attachment, const struct ferry_mem_handle *mem_handle)
{
    const struct ferry_proxy_connection *connection = &attachment->connection->proxy;
    enum ferry_staging_need need =
        ferry_type_is_on_gpu(mem_handle->buffer.type) ? FERRY_STAGING_GPU_MEMORY : FERRY_STAGING_HOST_MEMORY;
    int status = attach(attachment, mem_handle);
    if (says_gone(status) || status == FERRY_ERR_TIMEOUT || status == FERRY_ERR_ABORTED)
        return status;
    if (status == FERRY_OK && !attachment->memory.lacks_atomics)
        return FERRY_OK;
    /* Staging takes the peer's host memory, so this is left to the connection's network. */
    if (status != FERRY_OK && connection->link->reaches_only_gpu)
        return FERRY_ERR_UNSUPPORTED;
    if (status == FERRY_OK) {
        need = FERRY_STAGING_ADDS;
        status = ferry_fail(FERRY_ERR_UNSUPPORTED,
                            "its owner does the adds, since the link has no atomics that would do");
    } else {
        attachment->memory = ferry_memory_out_of_reach(mem_handle);
    }
    ferry_error_keep(&attachment->fail_cause, status);
    status = ferry_staging_for_peers_memory(attachment->comm, attachment->connection, need,
                                            attachment->deadline, &attachment->initiator);
    if (status != FERRY_OK)
        return ferry_fail(status, "%s; %s", attachment->fail_cause.reason, ferry_last_error());
    ferry_log(need == FERRY_STAGING_ADDS ? FERRY_LOG_DEBUG : FERRY_LOG_INFO,
              "rank %d stages for %zu bytes of %s on rank %d: %s", attachment->comm->rank,
              (size_t)mem_handle->bytes, ferry_type_name(mem_handle->buffer.type), connection->peer,
              attachment->fail_cause.reason);
    return FERRY_OK;
}

static int import_mem_handle(struct attachment *attachment,
                             int (*use)(struct attachment *, const struct ferry_mem_handle *))
{
    struct ferry_mem_handle mem_handle;
    struct ferry_error error = {FERRY_OK, ""};
    const struct ferry_request request = {
        FERRY_REQUEST_ATTACH, &attachment->pair,  sizeof(attachment->pair),
        &mem_handle,          sizeof(mem_handle), .reply_fd = &attachment->segment_source.first_fd};
    int status = ferry_oob_request(attachment->comm->oob, attachment->connection->proxy.peer, &request,
                                   attachment->deadline);
    ferry_error_keep(&error, status == FERRY_OK ? use(attachment, &mem_handle) : status);
    ferry_close(&attachment->segment_source.first_fd);
    if (error.status != FERRY_OK)
        ferry_connection_detach(&attachment->connection->proxy, &attachment->memory);
    return ferry_error_raise(&error);
}

static int attach_once(ferry_region *region, struct ferry_connection *connection, uint64_t deadline)
{
    const uint32_t index = connection->proxy.index;
    const int peer = connection->proxy.peer;
    struct ferry_mapping *mapping = NULL;
    struct attachment attachment = {{-1, fetch_segment}, region->comm, connection, .deadline = deadline};

    /* The mapping is in place before the owner is asked, so that a revocation cannot miss it. */
    ferry_proxy_lock(region->comm->proxy);
    attachment.pair = (struct ferry_region_pair){id_at(region, peer), region->proxy.entry.id};
    int status = place_mapping(&region->proxy, index, &mapping);
    if (mapping) {
        mapping->connection = &connection->proxy;
        mapping->peer = peer;
        region->comm->regions[peer].mappings++;
        mapping->owners_id = attachment.pair.region;
    }
    ferry_proxy_unlock(region->comm->proxy);
    if (!mapping)
        return status;
    status = import_mem_handle(&attachment, map_or_use_staging);

    ferry_proxy_lock(region->comm->proxy);
    const bool is_refusal = mapping->revoked || status == FERRY_ERR_UNSUPPORTED || says_gone(status);
    if (status == FERRY_OK) {
        mapping->memory = attachment.memory;
        mapping->initiator = attachment.initiator;
        mapping->reason = attachment.initiator ? strdup(attachment.fail_cause.reason) : NULL;
        mapping->usable = !mapping->revoked && !region->is_ending;
        ferry_gates_offer(region->comm->proxy, &region->proxy);
    } else if (is_refusal) {
        mapping->refused = true;
        mapping->reason = strdup(ferry_last_error());
    } else {
        region->proxy.peers[index] = NULL;
        region->comm->regions[peer].mappings--;
        free(mapping);
    }
    ferry_proxy_unlock(region->comm->proxy);
    if (status == FERRY_OK || is_refusal)
        return FERRY_OK;
    return ferry_fail(status, "%s cannot reach the memory of rank %d: %s", connection->proxy.transport->name,
                      peer, ferry_last_error());
}

int ferry_region_attach(ferry_region *region, struct ferry_connection *connection, uint64_t deadline)
{
    ferry_comm *comm = region->comm;
    struct ferry_connection *network = ferry_connection_network(connection);
    int status = attach_once(region, connection, deadline);
    if (status != FERRY_OK || !network)
        return status;
    ferry_proxy_lock(comm->proxy);
    const struct ferry_mapping *mapping = ferry_mapping_on(&region->proxy, &connection->proxy);
    const bool needs_network = mapping && mapping->refused && !mapping->revoked;
    if (needs_network)
        ferry_log(FERRY_LOG_INFO, "rank %d reaches region %u on rank %d by %s: %s", comm->rank,
                  region->proxy.entry.id, mapping->peer, network->proxy.transport->name,
                  mapping->reason ? mapping->reason : "");
    ferry_proxy_unlock(comm->proxy);
    if (needs_network)
        status = ferry_staging_for_own_memory(comm, network);
    return needs_network && status == FERRY_OK ? attach_once(region, network, deadline) : status;
}

int ferry_regions_attach(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline)
{
    ferry_region *region;
    int status = ferry_staging_for_own_memory(comm, connection);
    if (status != FERRY_OK || connection->has_all_regions)
        return status;
    ferry_proxy_lock(comm->proxy);
    for (uint32_t cursor = 0;
         status == FERRY_OK && (region = ferry_table_next(&comm->proxy->regions, &cursor));) {
        if (region->is_ending || id_at(region, connection->proxy.peer) == 0)
            continue;
        region->attachers++;
        ferry_proxy_unlock(comm->proxy);
        status = ferry_region_attach(region, connection, deadline);
        ferry_proxy_lock(comm->proxy);
        region->attachers--;
    }
    ferry_proxy_unlock(comm->proxy);
    connection->has_all_regions = status == FERRY_OK;
    return status;
}

static struct attachment attachment_of(const ferry_region *region, const struct ferry_mapping *mapping,
                                       uint64_t deadline)
{
    return (struct attachment){{-1, fetch_segment},
                               region->comm,
                               (struct ferry_connection *)mapping->connection,
                               {mapping->owners_id, region->proxy.entry.id},
                               .deadline = deadline};
}

int ferry_region_reattach(ferry_region *region, struct ferry_mapping *mapping, uint64_t deadline)
{
    struct attachment attachment = attachment_of(region, mapping, deadline);
    const int status = import_mem_handle(&attachment, attach);
    if (status != FERRY_OK)
        return status;
    return ferry_connection_reattach(region->comm, mapping->connection, &mapping->memory, attachment.memory);
}

/* NULL after the last. */
static const struct ferry_mapping *next_viewed(ferry_region *region, uint32_t *index)
{
    const struct ferry_mapping *found = NULL;
    ferry_proxy_lock(region->comm->proxy);
    for (; !found && *index < region->proxy.peer_count; ++*index)
        if (region->proxy.peers[*index] && region->proxy.peers[*index]->maps > 0)
            found = region->proxy.peers[*index];
    ferry_proxy_unlock(region->comm->proxy);
    return found;
}

int ferry_region_extend(ferry_region *region, uint64_t deadline)
{
    struct ferry_buffer *own = region->proxy.own.memory.buffer;
    int status = ferry_buffer_map(own, own->part_count, NULL, NULL);
    const struct ferry_mapping *mapping;
    for (uint32_t index = 0; status == FERRY_OK && (mapping = next_viewed(region, &index));) {
        struct ferry_buffer *theirs = mapping->memory.buffer;
        struct attachment attachment = attachment_of(region, mapping, deadline);
        attachment.segment_source.fetch = fetch_extension;
        status = ferry_buffer_map(theirs, theirs->part_count, &attachment.segment_source, NULL);
    }
    return status;
}

int ferry_serve_revoke(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    const struct ferry_proxy_region *region =
        ferry_table_find(&comm->proxy->regions, *(const uint32_t *)request);
    uint64_t users = 0;
    (void)reply;
    for (uint32_t i = 0; region && i < region->peer_count; i++) {
        struct ferry_mapping *mapping = region->peers[i];
        if (mapping && mapping->peer == peer) {
            mapping->usable = false;
            mapping->revoked = true;
            ferry_gates_withdraw(comm->proxy, region);
            users += mapping->users + mapping->views;
        }
    }
    return users == 0 ? FERRY_OK : FERRY_AGAIN;
}

/* ---- The owner ---- */

/* Its index, or the count if it is not there. */
static size_t find_importer(const ferry_region *region, struct ferry_importer importer)
{
    size_t i = 0;
    while (i < region->importer_count &&
           (region->importers[i].rank != importer.rank || region->importers[i].region != importer.region))
        i++;
    return i;
}

static void forget_importer(ferry_region *region, struct ferry_importer importer)
{
    size_t i = find_importer(region, importer);
    if (i < region->importer_count)
        region->importers[i] = region->importers[--region->importer_count];
}

int ferry_serve_attach(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    const struct ferry_region_pair *pair = request;
    const struct ferry_importer importer = {peer, pair->senders_region};
    ferry_region *region = ferry_table_find(&comm->proxy->regions, pair->region);
    if (!region || region->is_ending)
        return ferry_fail(FERRY_ERR_CLOSED, "its owner has released it");
    if (find_importer(region, importer) == region->importer_count) {
        struct ferry_importer *grown =
            realloc(region->importers, (region->importer_count + 1) * sizeof(importer));
        if (!grown)
            return ferry_fail_memory("a region");
        region->importers = grown;
        grown[region->importer_count++] = importer;
    }
    struct ferry_part first;
    const struct ferry_buffer *buffer = region->proxy.own.memory.buffer;
    int status = ferry_buffer_part(buffer, 0, &first);
    struct ferry_mem_handle mem_handle = region->mem_handle;
    /* A resume gives it new memory. */
    if (buffer && buffer->name.type == FERRY_TYPE_VMM)
        mem_handle.buffer.first = first.segment;
    FERRY_REPLY_WITH(reply, mem_handle);
    reply->fd = first.fd;
    return status;
}

int ferry_serve_segment(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    const struct ferry_segment_request *wanted = request;
    const ferry_region *region = ferry_table_find(&comm->proxy->regions, (uint32_t)wanted->region);
    struct ferry_part part;
    (void)peer;
    if (!region || region->is_ending)
        return ferry_fail(FERRY_ERR_CLOSED, "its owner has released it");
    int status = ferry_buffer_part(region->proxy.own.memory.buffer, wanted->index, &part);
    FERRY_REPLY_WITH(reply, part.segment);
    reply->fd = part.fd;
    return status;
}

int ferry_serve_extension(ferry_comm *comm, int peer, const void *request, struct ferry_service_reply *reply)
{
    const struct ferry_segment_request *wanted = request;
    struct ferry_part part = {.fd = -1};
    (void)peer;
    ferry_proxy_lock(comm->proxy);
    const ferry_region *region = ferry_table_find(&comm->proxy->regions, (uint32_t)wanted->region);
    struct ferry_buffer *buffer = region && !region->is_ending ? region->proxy.own.memory.buffer : NULL;
    if (buffer)
        buffer = ferry_registry_find(&buffer->name, buffer->gpu);
    ferry_proxy_unlock(comm->proxy);
    if (!buffer)
        return ferry_fail(FERRY_ERR_CLOSED, "its owner has released it");
    const int status = ferry_buffer_export_extension(buffer, &part);
    ferry_buffer_release(buffer);
    if (status != FERRY_OK)
        return ferry_fail(status, "rank %d cannot extend its buffer: %s", comm->rank, ferry_last_error());
    reply->bytes = sizeof(reply->segment);
    reply->segment = part.segment;
    reply->fd = part.fd;
    return FERRY_OK;
}

int ferry_serve_detach(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    const struct ferry_region_pair *pair = request;
    ferry_region *region = ferry_table_find(&comm->proxy->regions, pair->region);
    (void)reply;
    if (region)
        forget_importer(region, (struct ferry_importer){peer, pair->senders_region});
    return FERRY_OK;
}

/* ---- Release, in both roles ---- */

static bool has_no_users(const void *argument)
{
    const struct ferry_proxy_region *region = argument;
    if (((const ferry_region *)region)->attachers > 0)
        return false;
    for (uint32_t i = 0; i < region->peer_count; i++)
        if (region->peers[i] && region->peers[i]->users > 0)
            return false;
    return region->own.users == 0;
}

static bool has_no_cmds(const void *region)
{
    return ((const struct ferry_proxy_region *)region)->cmds == 0;
}

static void detach_from_owners(ferry_region *region)
{
    for (uint32_t i = 0; i < region->proxy.peer_count; i++) {
        const struct ferry_mapping *mapping = region->proxy.peers[i];
        if (mapping && !mapping->revoked) {
            const struct ferry_region_pair pair = {id_at(region, mapping->peer), region->proxy.entry.id};
            ferry_notify(region->comm, mapping->peer, FERRY_NOTICE_DETACH, &pair, sizeof(pair));
        }
    }
}

void ferry_region_announce_release(ferry_region *region)
{
    if (region->is_ending)
        return;
    region->is_ending = true;
    region->proxy.own.usable = false;
    for (uint32_t i = 0; i < region->proxy.peer_count; i++)
        if (region->proxy.peers[i])
            region->proxy.peers[i]->usable = false;
    ferry_gates_withdraw(region->comm->proxy, &region->proxy);
    for (size_t i = 0; i < region->importer_count; i++)
        ferry_notify(region->comm, region->importers[i].rank, FERRY_REQUEST_REVOKE,
                     &region->importers[i].region, sizeof(uint32_t));
}

int ferry_region_withdraw(ferry_region *region, uint64_t deadline)
{
    ferry_comm *comm = region->comm;
    ferry_proxy_lock(comm->proxy);
    ferry_region_announce_release(region);
    int status = ferry_proxy_await(comm->proxy, has_no_users, &region->proxy, deadline);
    status = ferry_comm_explain_wait(status, "releasing a region");
    if (status == FERRY_OK)
        detach_from_owners(region);

    while (status == FERRY_OK && region->importer_count > 0) {
        const struct ferry_importer importer = region->importers[region->importer_count - 1];
        /* So that an added peer's number is not given to another meanwhile. */
        comm->regions[importer.rank].revocations++;
        ferry_proxy_unlock(comm->proxy);
        bool has_gone = false;
        status = ferry_request_end(comm, importer.rank, FERRY_REQUEST_REVOKE, importer.region, deadline,
                                   &has_gone);
        ferry_proxy_lock(comm->proxy);
        comm->regions[importer.rank].revocations--;
        if (status == FERRY_OK)
            forget_importer(region, importer);
        else if (status == FERRY_ERR_TIMEOUT && !has_gone)
            ferry_set_error("%s; it may still have the region mapped, or puts to it that do not land",
                            ferry_last_error());
    }
    /* An importer that has died may have left some. */
    if (status == FERRY_OK) {
        region->proxy.refuses_cmds = true;
        status = ferry_comm_explain_wait(
            ferry_proxy_await(comm->proxy, has_no_cmds, &region->proxy, deadline), "releasing a region");
    }
    ferry_proxy_unlock(comm->proxy);
    return status;
}
