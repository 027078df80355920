#include "core/staging/staging.h"

#include <stdlib.h>

/* A copy within a GPU is so quick that only long ones make up for their driver calls. */
static const struct {
    uint64_t sizes; /* of FERRY_STAGING_SIZE */
    uint64_t chunks;
} areas[FERRY_STAGES] = {[FERRY_STAGE_ON_HOST] = {1, 4}, [FERRY_STAGE_ON_GPU] = {4, 2}};

static struct ferry_carrier carrier_of(const ferry_comm *comm, size_t lane,
                                       const struct ferry_transport *transport)
{
    const struct ferry_transport_instance *instance =
        &comm->transports[ferry_transport_find(transport->name)];
    return (struct ferry_carrier){instance->outcome.status == FERRY_OK ? transport : NULL,
                                  instance->states[lane]};
}

int ferry_staging_create_mover(const ferry_comm *comm, size_t lane, struct ferry_mover *mover)
{
    const struct ferry_mover_config config = {carrier_of(comm, lane, &ferry_shm_transport),
                                              carrier_of(comm, lane, &ferry_cuda_ipc_transport),
                                              &comm->members[comm->rank].site};
    return ferry_mover_create(&config, mover);
}

static void free_stage(ferry_comm *comm, struct ferry_stage *stage)
{
    ferry_mover_destroy(&stage->mover);
    ferry_connection_detach(stage->connection, &stage->desks_area);
    ferry_connection_detach(stage->connection, &stage->courier.book);
    ferry_keys_release(comm, &stage->local_area);
    ferry_keys_release(comm, &stage->courier.copy);
    free(stage);
}

static struct ferry_stage *unlist_stage(ferry_comm *comm, int peer)
{
    ferry_proxy_lock(comm->proxy);
    struct ferry_stage **link = &comm->proxy->stages;
    while (*link && peer != FERRY_NONE && (*link)->connection->peer != peer)
        link = &(*link)->next;
    struct ferry_stage *stage = *link;
    if (stage)
        *link = stage->next;
    ferry_proxy_unlock(comm->proxy);
    return stage;
}

void ferry_stages_free(ferry_comm *comm, int peer)
{
    for (struct ferry_stage *stage; (stage = unlist_stage(comm, peer));)
        free_stage(comm, stage);
}

/* It is listed before it has a desk, so that the peer's exit cannot miss it. */
static int get_stage(ferry_comm *comm, struct ferry_proxy_connection *connection, int place,
                     struct ferry_stage **stage)
{
    *stage = connection->stages[place];
    if (*stage)
        return FERRY_OK;
    struct ferry_stage *made = calloc(1, sizeof(*made));
    if (!made)
        return ferry_fail_memory("staging");
    made->connection = made->courier.connection = connection;
    made->courier.leg.stage = made;
    made->size = (uint64_t)comm->options.staging_size * areas[place].sizes;
    made->chunk_bytes = made->size / areas[place].chunks;
    int status =
        ferry_staging_create_mover(comm, (size_t)(connection->lane - comm->proxy->lanes), &made->mover);
    if (status != FERRY_OK) {
        free_stage(comm, made);
        return status;
    }
    ferry_proxy_lock(comm->proxy);
    made->next = comm->proxy->stages;
    comm->proxy->stages = connection->stages[place] = *stage = made;
    ferry_proxy_unlock(comm->proxy);
    return FERRY_OK;
}

static int create_on_host(ferry_comm *comm, const struct ferry_connection *connection, size_t bytes, int gpu,
                          struct ferry_memory *memory)
{
    struct ferry_buffer *buffer = NULL;
    struct ferry_outcome outcome = {FERRY_OK, ""};
    int status = ferry_buffer_create_host(bytes, gpu, comm->pace.numa_node, &buffer);
    if (status != FERRY_OK)
        return status;
    *memory = ferry_memory_of_buffer(buffer, gpu);
    if (!connection->rail)
        return FERRY_OK;
    pthread_mutex_lock(&comm->rails.registering);
    ferry_outcome_keep(&outcome, ferry_keys_add(comm, connection->rail, memory));
    pthread_mutex_unlock(&comm->rails.registering);
    if (outcome.status != FERRY_OK)
        ferry_keys_release(comm, memory);
    return ferry_outcome_raise(&outcome);
}

/* The proxy looks at none of this before a window that needs it names the stage. */
static int stage_with_desk(ferry_comm *comm, struct ferry_connection *connection, int place, bool with_area,
                           uint64_t deadline, struct ferry_stage **stage)
{
    int status = get_stage(comm, &connection->proxy, place, stage);
    if (status != FERRY_OK)
        return status;
    struct ferry_memory *parts[] = {&(*stage)->courier.book, &(*stage)->desks_area};
    const uint64_t sizes[] = {sizeof(struct ferry_order_book), (*stage)->size};
    for (uint32_t part = 0; part <= with_area && status == FERRY_OK; part++) {
        const struct ferry_desk_request request = {connection->proxy.index, place == FERRY_STAGE_ON_GPU, part,
                                                   (uint32_t)(*stage)->size};
        if (!parts[part]->base)
            status = ferry_connection_request_buffer(comm, connection, FERRY_REQUEST_DESK, &request,
                                                     sizeof(request), sizes[part], deadline, parts[part]);
    }
    if (status == FERRY_OK && !(*stage)->courier.copy.base)
        status = create_on_host(comm, connection, sizeof(struct ferry_order_book), FERRY_NONE,
                                &(*stage)->courier.copy);
    return status;
}

int ferry_staging_for_peers_memory(ferry_comm *comm, struct ferry_connection *connection,
                                   enum ferry_staging_need need, uint64_t deadline,
                                   struct ferry_stage **stage)
{
    const struct ferry_link *link = connection->proxy.link;
    if (link->reaches_only_gpu)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "staging takes the peer's host memory");
    /* An area on the GPU is many times faster, but the desk's copy out of it takes an SM. */
    if (need == FERRY_STAGES_GPU_MEMORY && link->copies_by_kernel && !connection->has_no_area_on_gpu) {
        if (stage_with_desk(comm, connection, FERRY_STAGE_ON_GPU, true, deadline, stage) == FERRY_OK)
            return FERRY_OK;
        connection->has_no_area_on_gpu = true;
        ferry_log(FERRY_LOG_INFO, "staging for rank %d goes through the host: %s", connection->proxy.peer,
                  ferry_last_error());
    }
    return stage_with_desk(comm, connection, FERRY_STAGE_ON_HOST, need != FERRY_STAGES_ADDS, deadline, stage);
}

static uint32_t bit_of(const struct ferry_connection *connection)
{
    if (connection->rail)
        return 1U << connection->rail->host.rail;
    return connection->proxy.transport->capabilities & FERRY_CAP_GPU_MEMORY ? 0 : FERRY_MAPS_NO_GPU_MEMORY;
}

/* The regions that wanted local areas may have gone since, or never come to be. */
static bool can_do_without(ferry_comm *comm, const struct ferry_connection *connection)
{
    pthread_mutex_lock(&comm->rails.registering);
    const bool can =
        connection->rail && comm->expecting == 0 && ferry_keys_cover_regions(comm, connection->rail);
    if (can) {
        comm->wants_local_areas &= ~bit_of(connection);
        comm->has_local_areas &= ~bit_of(connection);
    }
    pthread_mutex_unlock(&comm->rails.registering);
    return can;
}

static int register_regions(ferry_comm *comm, struct ferry_rail *rail)
{
    int status = ferry_comm_lock(comm, &comm->rails.registering, ferry_comm_deadline(comm));
    if (status != FERRY_OK)
        return status;
    status = ferry_keys_add_regions(comm, rail);
    pthread_mutex_unlock(&comm->rails.registering);
    return status;
}

int ferry_staging_for_own_memory(ferry_comm *comm, struct ferry_connection *connection)
{
    struct ferry_stage *stage = NULL;
    int status = connection->rail ? register_regions(comm, connection->rail) : FERRY_OK;
    if (status != FERRY_OK || !(comm->wants_local_areas & bit_of(connection)))
        return status;
    status = get_stage(comm, &connection->proxy, FERRY_STAGE_ON_HOST, &stage);
    if (stage && !stage->local_area.base)
        status = create_on_host(comm, connection, stage->size, comm->gpu, &stage->local_area);
    if (status == FERRY_OK || can_do_without(comm, connection))
        return FERRY_OK;
    return ferry_fail(status,
                      "a region has to be staged, and there is no area of FERRY_STAGING_SIZE for that: %s",
                      ferry_last_error());
}

/* An open that is making the first connection may wait long for its peer, and sees to the area itself. */
static int equip(ferry_comm *comm, struct ferry_contact *contact)
{
    ferry_proxy_lock(comm->proxy);
    const bool is_connected = contact->connections != NULL;
    ferry_proxy_unlock(comm->proxy);
    if (!is_connected)
        return FERRY_OK;
    int status = ferry_comm_lock(comm, &contact->setup, ferry_comm_deadline(comm));
    if (status != FERRY_OK)
        return status;
    for (struct ferry_connection *next = contact->connections; next && status == FERRY_OK; next = next->next)
        status = ferry_staging_for_own_memory(comm, next);
    pthread_mutex_unlock(&contact->setup);
    return status;
}

int ferry_staging_expect(ferry_comm *comm, uint32_t connections)
{
    int status = FERRY_OK;
    pthread_mutex_lock(&comm->rails.registering);
    comm->expecting++;
    comm->wants_local_areas |= connections;
    pthread_mutex_unlock(&comm->rails.registering);
    for (int peer = 0; peer < comm->peer_count && status == FERRY_OK; peer++)
        status = equip(comm, &comm->contacts[peer]);
    pthread_mutex_lock(&comm->rails.registering);
    comm->expecting--;
    if (status == FERRY_OK)
        comm->has_local_areas |= connections;
    pthread_mutex_unlock(&comm->rails.registering);
    return status;
}
