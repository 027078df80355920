/* Suspending and resuming the regions. No other thread changes their table or mappings meanwhile. */
#include "core/region/region.h"
#include "core/staging/staging.h"

/* The application's memory stays where it is, and so keeps its keys. */
static bool is_given_back(const ferry_region *region)
{
    const struct ferry_buffer *buffer = region->proxy.own.memory.buffer;
    return buffer && buffer->owner == region->comm;
}

int ferry_regions_suspend(ferry_comm *comm, uint64_t deadline)
{
    ferry_region *region;
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));)
        for (uint32_t i = 0; i < region->proxy.peer_count; i++)
            if (region->proxy.peers[i])
                ferry_memory_suspend(&region->proxy.peers[i]->memory);
    const int status = ferry_comm_lock(comm, &comm->connections->registering, deadline);
    if (status != FERRY_OK)
        return status;
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));)
        if (is_given_back(region) && region->proxy.own.memory.keys)
            ferry_keys_withdraw(comm, &region->proxy.own.memory);
    pthread_mutex_unlock(&comm->connections->registering);
    return ferry_keys_settle(comm, deadline);
}

int ferry_regions_register_again(ferry_comm *comm, uint64_t deadline)
{
    ferry_region *region;
    uint32_t staged = 0;
    int status = ferry_comm_lock(comm, &comm->connections->registering, deadline);
    if (status != FERRY_OK)
        return status;
    for (uint32_t cursor = 0;
         status == FERRY_OK && (region = ferry_table_next(&comm->proxy->regions, &cursor));)
        if (is_given_back(region))
            status = ferry_keys_add_for_posting(comm, &region->proxy.own.memory, &staged);
    pthread_mutex_unlock(&comm->connections->registering);
    return status == FERRY_OK && staged ? ferry_staging_expect(comm, staged) : status;
}

/* An owner announces a release before it refuses a request, so the proxy will not use such memory. */
static int attach_again(ferry_region *region, struct ferry_mapping *mapping, uint64_t deadline)
{
    if (!mapping || region->is_ending || !ferry_needs_reattaching(&mapping->memory))
        return FERRY_OK;
    const int status = ferry_region_reattach(region, mapping, deadline);
    if (status != FERRY_ERR_CLOSED)
        return status;
    if (mapping->views == 0)
        return FERRY_OK;
    return ferry_fail(status, "rank %d is releasing memory that this rank still has a view of",
                      mapping->peer);
}

int ferry_regions_attach_again(ferry_comm *comm, uint64_t deadline)
{
    ferry_region *region;
    int status = FERRY_OK;
    for (uint32_t cursor = 0; (region = ferry_table_next(&comm->proxy->regions, &cursor));)
        for (uint32_t i = 0; i < region->proxy.peer_count && status == FERRY_OK; i++)
            status = attach_again(region, region->proxy.peers[i], deadline);
    return status;
}
