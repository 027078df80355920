/* What the application can learn of a region's mappings: their ways, and their addresses. */
#include <stdio.h>

#include "core/region/region.h"
#include "core/staging/staging.h"

/* ---- Ways ---- */

static ferry_region_info describe(const struct ferry_mapping *mapping, int rank)
{
    ferry_region_info info = {.way = FERRY_WAY_NONE};
    if (!mapping) {
        snprintf(info.reason, sizeof(info.reason), "rank %d has no memory in the region", rank);
        return info;
    }
    info.way = mapping->usable ? (enum ferry_way)mapping->memory.way : FERRY_WAY_NONE;
    info.bytes = mapping->memory.bytes;
    snprintf(info.memory, sizeof(info.memory), "%s",
             info.bytes > 0 ? ferry_type_name(mapping->memory.type) : "");
    if (!mapping->usable && !mapping->refused)
        snprintf(info.reason, sizeof(info.reason), "rank %d has released its memory", rank);
    else if (mapping->reason)
        snprintf(info.reason, sizeof(info.reason), "%s", mapping->reason);
    return info;
}

void ferry_region_describe(ferry_region *region, const struct ferry_proxy_connection *connection,
                           ferry_region_info *own, ferry_region_info *peers)
{
    ferry_comm *comm = region->comm;
    ferry_proxy_lock(comm->proxy);
    *own = describe(region->is_imported ? NULL : &region->proxy.own, comm->rank);
    const struct ferry_mapping *mapped = ferry_mapping_on(&region->proxy, connection);
    connection = ferry_connection_for(&region->proxy, connection);
    *peers = describe(ferry_mapping_on(&region->proxy, connection), connection->peer);
    if (peers->way == FERRY_WAY_NETWORK && mapped && mapped->refused && mapped->reason)
        snprintf(peers->reason, sizeof(peers->reason), "%s", mapped->reason);
    if (own->bytes > 0 && ferry_needs_local_area(connection, &region->proxy.own)) {
        const char *refusal = connection->iface >= 0
                                  ? ferry_keys_refusal(&region->proxy.own.memory, (unsigned)connection->iface)
                                  : NULL;
        own->way = FERRY_WAY_STAGED;
        snprintf(own->reason, sizeof(own->reason), "%s",
                 refusal ? refusal : "the transport does not reach GPU memory");
    }
    ferry_proxy_unlock(comm->proxy);
}

/* ---- Views ---- */

static int check_viewable(const struct ferry_proxy_connection *connection,
                          const struct ferry_mapping *mapping, enum ferry_side side)
{
    const ferry_region_info info = describe(mapping, connection->peer);
    const bool in_kernel = side == FERRY_SIDE_KERNEL;
    if (!mapping || (!mapping->usable && !mapping->refused))
        return ferry_fail(mapping ? FERRY_ERR_CLOSED : FERRY_ERR_ARGUMENT, "%s", info.reason);
    if (info.way == FERRY_WAY_NONE || info.way == FERRY_WAY_STAGED)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s cannot map the %s of rank %d: %s",
                          connection->transport->name, info.memory[0] ? info.memory : "memory",
                          connection->peer, info.reason);
    if (info.bytes > 0 && mapping->memory.reach == (in_kernel ? FERRY_REACH_CPU : FERRY_REACH_GPU))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s cannot reach the %s of rank %d, as %s maps it",
                          in_kernel ? "a kernel" : "the host", info.memory, connection->peer,
                          connection->transport->name);
    if (mapping->memory.read_only)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "the memory of rank %d is read-only", connection->peer);
    return FERRY_OK;
}

int ferry_view_connection(ferry_comm *comm, int peer, const char *transport, uint64_t deadline,
                          struct ferry_connection **connection)
{
    int status = ferry_select_connection(
        comm, peer,
        (struct ferry_select_params){transport ? transport : comm->options.transport, .must_map = true},
        deadline, connection);
    if (status != FERRY_OK)
        return status;
    if (!((*connection)->proxy.transport->capabilities & FERRY_CAP_MAPS))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "rank %d is reached by %s, which maps no memory", peer,
                          (*connection)->proxy.transport->name);
    return ferry_regions_attach(comm, *connection, deadline);
}

int ferry_view_take(ferry_region *region, const struct ferry_connection *connection, enum ferry_side side,
                    struct ferry_mapping **mapping)
{
    ferry_proxy_lock(region->comm->proxy);
    struct ferry_mapping *found = ferry_mapping_on(&region->proxy, &connection->proxy);
    int status = check_viewable(&connection->proxy, found, side);
    if (status == FERRY_OK && found) {
        found->views++;
        *mapping = found;
    }
    ferry_proxy_unlock(region->comm->proxy);
    return status;
}

int ferry_region_map(ferry_region *region, int owner, enum ferry_side side, ferry_view *view)
{
    struct ferry_connection *connection = NULL;
    struct ferry_mapping *mapping = NULL;
    if (!region || !view)
        return ferry_fail_null(region ? "view" : "region");
    ferry_comm *comm = region->comm;
    *view = (ferry_view){NULL, 0};
    int status = ferry_comm_check_alive(comm);
    if (status == FERRY_OK)
        status = ferry_comm_check_peer(comm, owner);
    if (status == FERRY_OK)
        status = ferry_comm_check_side(comm, "side", &side);
    if (status != FERRY_OK)
        return status;
    const uint64_t deadline = ferry_comm_deadline(comm);
    status = ferry_comm_lock(comm, &comm->peers[owner].setup, deadline);
    if (status != FERRY_OK)
        return status;
    status = ferry_view_connection(comm, owner, NULL, deadline, &connection);
    if (status == FERRY_OK)
        status = ferry_view_take(region, connection, side, &mapping);
    if (mapping) {
        ferry_proxy_lock(comm->proxy);
        mapping->maps++;
        ferry_proxy_unlock(comm->proxy);
        *view = (ferry_view){mapping->memory.base, mapping->memory.bytes};
    }
    pthread_mutex_unlock(&comm->peers[owner].setup);
    return status;
}

int ferry_region_unmap(ferry_region *region, int owner)
{
    if (!region)
        return ferry_fail_null("region");
    const int status = ferry_comm_check_process(region->comm);
    if (status != FERRY_OK)
        return status;
    struct ferry_mapping *found = NULL;
    ferry_proxy_lock(region->comm->proxy);
    for (uint32_t i = 0; i < region->proxy.peer_count; i++) {
        struct ferry_mapping *mapping = region->proxy.peers[i];
        found = mapping && mapping->peer == owner && mapping->maps > 0 ? mapping : found;
    }
    if (found) {
        found->maps--;
        found->views--;
    }
    ferry_proxy_unlock(region->comm->proxy);
    return found ? FERRY_OK
                 : ferry_fail(FERRY_ERR_ARGUMENT, "the region's memory on rank %d is not mapped", owner);
}
