/* What the drop of an added peer does to the regions. */
#include "core/region/region.h"
#include "proxy/gate.h"

/* Where the region holds its first mapping onto the peer from `index` on, or NULL. */
static struct ferry_mapping **next_mapping(const ferry_region *region, int peer, uint32_t *index)
{
    while (*index < region->proxy.peer_count) {
        struct ferry_mapping **place = &region->proxy.peers[(*index)++];
        if (*place && (*place)->peer == peer)
            return place;
    }
    return NULL;
}

bool ferry_regions_revoke_peer(const ferry_comm *comm, int peer)
{
    bool in_use = false;
    ferry_region *region;
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));) {
        struct ferry_mapping **mapping;
        for (uint32_t index = 0; (mapping = next_mapping(region, peer, &index));) {
            (*mapping)->usable = false;
            (*mapping)->revoked = true;
            ferry_gates_withdraw(comm->proxy, &region->proxy);
            in_use |= (*mapping)->users + (*mapping)->views > 0;
        }
    }
    return in_use;
}

int ferry_regions_check_unmapped(ferry_comm *comm, int peer)
{
    int status = FERRY_OK;
    ferry_region *region;
    ferry_proxy_lock(comm->proxy);
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));) {
        struct ferry_mapping **mapping;
        for (uint32_t index = 0; (mapping = next_mapping(region, peer, &index));)
            if ((*mapping)->maps > 0)
                status =
                    ferry_fail(FERRY_ERR_ARGUMENT,
                               "memory of peer %d is still mapped: first call ferry_region_unmap()", peer);
    }
    ferry_proxy_unlock(comm->proxy);
    return status;
}

/* Returns one of its mappings, which it no longer holds, or NULL once there is none. */
static struct ferry_mapping *take_mapping(ferry_region *region, int peer)
{
    uint32_t index = 0;
    if (region->owner == peer)
        region->owners_id = 0;
    for (size_t i = region->importer_count; i-- > 0;)
        if (region->importers[i].rank == peer)
            region->importers[i] = region->importers[--region->importer_count];
    struct ferry_mapping **place = next_mapping(region, peer, &index);
    struct ferry_mapping *mapping = place ? *place : NULL;
    if (place)
        *place = NULL;
    return mapping;
}

static bool no_release_needs(const void *argument)
{
    const struct ferry_regions *regions = argument;
    return regions->mappings == 0 && regions->revocations == 0;
}

/* Unmapping may call the driver, so the lock is let go for that. */
int ferry_regions_free_peer(ferry_comm *comm, int peer, uint64_t deadline)
{
    ferry_region *region;
    ferry_proxy_lock(comm->proxy);
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));) {
        struct ferry_mapping *mapping = take_mapping(region, peer);
        if (!mapping)
            continue;
        ferry_proxy_unlock(comm->proxy);
        ferry_mapping_free(comm, mapping);
        ferry_proxy_lock(comm->proxy);
        cursor--; /* it may have more */
    }
    int status = ferry_proxy_await(comm->proxy, no_release_needs, &comm->regions[peer], deadline);
    ferry_proxy_unlock(comm->proxy);
    if (status == FERRY_ERR_TIMEOUT)
        return ferry_fail(status,
                          "dropping a peer: another thread was still releasing its regions at the deadline");
    return ferry_comm_explain_wait(status, "dropping a peer");
}
