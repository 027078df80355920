#include "core/staging/staging.h"

#include <stdlib.h>

struct ferry_staging *ferry_staging_create(ferry_comm *comm)
{
    static const struct ferry_request_handler handlers[] = {{FERRY_REQUEST_STAGING,
                                                             sizeof(struct ferry_staging_request), NULL,
                                                             ferry_serve_staging, .sets_up = true},
                                                            {0}};
    return ferry_comm_add_part(comm, handlers, sizeof(struct ferry_staging), 0);
}

/* A copy within a GPU is so quick that only long ones make up for their driver calls. */
static const struct {
    uint64_t sizes; /* of FERRY_STAGING_SIZE */
    uint64_t chunks;
} areas[FERRY_STAGING_KINDS] = {[FERRY_STAGING_ON_HOST] = {1, 4}, [FERRY_STAGING_ON_GPU] = {4, 2}};

static struct ferry_loopback_transport loopback_transport_of(const ferry_comm *comm, size_t thread,
                                                             const struct ferry_transport *transport)
{
    const struct ferry_mapped_transport *instance =
        &comm->connections->mapped[ferry_transport_find(transport->name)];
    return (struct ferry_loopback_transport){instance->error.status == FERRY_OK ? transport : NULL,
                                             instance->states[thread]};
}

int ferry_staging_create_loopback(const ferry_comm *comm, size_t thread, struct ferry_loopback *loopback)
{
    const struct ferry_loopback_config config = {
        loopback_transport_of(comm, thread, &ferry_shm_transport),
        loopback_transport_of(comm, thread, &ferry_cuda_ipc_transport),
        &comm->peer_infos[comm->rank].locality};
    return ferry_loopback_create(&config, loopback);
}

static void free_initiator(ferry_comm *comm, struct ferry_staging_initiator *initiator)
{
    ferry_loopback_destroy(&initiator->loopback);
    ferry_connection_detach(initiator->connection, &initiator->target_area);
    ferry_connection_detach(initiator->connection, &initiator->cmd_sender.cmd_ring);
    ferry_keys_release(comm, &initiator->local_area);
    ferry_keys_release(comm, &initiator->cmd_sender.copy);
    free(initiator);
}

static struct ferry_staging_initiator *unlist_initiator(ferry_comm *comm, int peer)
{
    ferry_proxy_lock(comm->proxy);
    struct ferry_staging_initiator **link = &comm->proxy->initiators;
    while (*link && peer != FERRY_NONE && (*link)->connection->peer != peer)
        link = &(*link)->next;
    struct ferry_staging_initiator *initiator = *link;
    if (initiator)
        *link = initiator->next;
    ferry_proxy_unlock(comm->proxy);
    return initiator;
}

void ferry_staging_free(ferry_comm *comm, int peer)
{
    for (struct ferry_staging_initiator *initiator; (initiator = unlist_initiator(comm, peer));)
        free_initiator(comm, initiator);
    ferry_targets_free(comm, peer);
}

/* An initiator is listed before it has a target, so that the peer's exit cannot miss it. */
static int get_initiator(ferry_comm *comm, struct ferry_proxy_connection *connection, int place,
                         struct ferry_staging_initiator **initiator)
{
    *initiator = connection->initiators[place];
    if (*initiator)
        return FERRY_OK;
    struct ferry_staging_initiator *made = calloc(1, sizeof(*made));
    if (!made)
        return ferry_fail_memory("staging");
    made->connection = made->cmd_sender.connection = connection;
    made->cmd_sender.hop.initiator = made;
    made->size = (uint64_t)comm->options.staging_size * areas[place].sizes;
    made->chunk_bytes = made->size / areas[place].chunks;
    int status = ferry_staging_create_loopback(comm, (size_t)(connection->thread - comm->proxy->threads),
                                               &made->loopback);
    if (status != FERRY_OK) {
        free_initiator(comm, made);
        return status;
    }
    ferry_proxy_lock(comm->proxy);
    made->next = comm->proxy->initiators;
    comm->proxy->initiators = connection->initiators[place] = *initiator = made;
    ferry_proxy_unlock(comm->proxy);
    return FERRY_OK;
}

static int create_on_host(ferry_comm *comm, const struct ferry_connection *connection, size_t bytes, int gpu,
                          struct ferry_memory *memory)
{
    struct ferry_buffer *buffer = NULL;
    struct ferry_error error = {FERRY_OK, ""};
    int status = ferry_buffer_create_host(bytes, gpu, comm->backoff_config.numa_node, &buffer);
    if (status != FERRY_OK)
        return status;
    *memory = ferry_memory_of_buffer(buffer, gpu);
    if (!connection->iface)
        return FERRY_OK;
    pthread_mutex_lock(&comm->connections->registering);
    ferry_error_keep(&error, ferry_keys_add(comm, connection->iface, memory));
    pthread_mutex_unlock(&comm->connections->registering);
    if (error.status != FERRY_OK)
        ferry_keys_release(comm, memory);
    return ferry_error_raise(&error);
}

/* This needs no lock: the proxy reads none of it until a mapping points to the initiator. */
static int initiator_with_target(ferry_comm *comm, struct ferry_connection *connection, int place,
                                 bool with_area, uint64_t deadline,
                                 struct ferry_staging_initiator **initiator)
{
    int status = get_initiator(comm, &connection->proxy, place, initiator);
    if (status != FERRY_OK)
        return status;
    struct ferry_memory *parts[] = {&(*initiator)->cmd_sender.cmd_ring, &(*initiator)->target_area};
    const uint64_t sizes[] = {sizeof(struct ferry_cmd_ring), (*initiator)->size};
    for (uint32_t part = 0; part <= with_area && status == FERRY_OK; part++) {
        const struct ferry_staging_request request = {connection->proxy.index, place == FERRY_STAGING_ON_GPU,
                                                      part, (uint32_t)(*initiator)->size};
        if (!parts[part]->base)
            status = ferry_connection_request_buffer(comm, connection, FERRY_REQUEST_STAGING, &request,
                                                     sizeof(request), sizes[part], deadline, parts[part]);
    }
    if (status == FERRY_OK && !(*initiator)->cmd_sender.copy.base)
        status = create_on_host(comm, connection, sizeof(struct ferry_cmd_ring), FERRY_NONE,
                                &(*initiator)->cmd_sender.copy);
    return status;
}

int ferry_staging_for_peers_memory(ferry_comm *comm, struct ferry_connection *connection,
                                   enum ferry_staging_need need, uint64_t deadline,
                                   struct ferry_staging_initiator **initiator)
{
    const struct ferry_link *link = connection->proxy.link;
    /* An area on the GPU is many times faster, but the target's copy out of it takes an SM. */
    if (need == FERRY_STAGING_GPU_MEMORY && link->copies_by_kernel && !connection->has_no_area_on_gpu) {
        if (initiator_with_target(comm, connection, FERRY_STAGING_ON_GPU, true, deadline, initiator) ==
            FERRY_OK)
            return FERRY_OK;
        connection->has_no_area_on_gpu = true;
        ferry_log(FERRY_LOG_INFO, "staging for rank %d goes through the host: %s", connection->proxy.peer,
                  ferry_last_error());
    }
    return initiator_with_target(comm, connection, FERRY_STAGING_ON_HOST, need != FERRY_STAGING_ADDS,
                                 deadline, initiator);
}

int ferry_staging_resume(ferry_comm *comm, const struct ferry_connection *connection, uint64_t deadline)
{
    struct ferry_staging_initiator *initiator = connection->proxy.initiators[FERRY_STAGING_ON_GPU];
    struct ferry_memory area;
    if (!initiator || !initiator->target_area.is_suspended)
        return FERRY_OK;
    const struct ferry_staging_request request = {connection->proxy.index, true, true,
                                                  (uint32_t)initiator->size};
    const int status = ferry_connection_request_buffer(comm, connection, FERRY_REQUEST_STAGING, &request,
                                                       sizeof(request), initiator->size, deadline, &area);
    return status == FERRY_OK
               ? ferry_connection_reattach(comm, &connection->proxy, &initiator->target_area, area)
               : status;
}

static uint32_t bit_of(const struct ferry_connection *connection)
{
    if (connection->iface)
        return 1U << connection->iface->host.iface;
    return connection->proxy.transport->capabilities & FERRY_CAP_GPU_MEMORY ? 0 : FERRY_MAPS_NO_GPU_MEMORY;
}

/* The regions that wanted local areas may have gone since, or never come to be. */
static bool can_do_without(ferry_comm *comm, const struct ferry_connection *connection)
{
    pthread_mutex_lock(&comm->connections->registering);
    const bool can = connection->iface && comm->staging->expecting == 0 &&
                     ferry_keys_cover_regions(comm, connection->iface);
    if (can) {
        comm->staging->wants_local_areas &= ~bit_of(connection);
        comm->staging->has_local_areas &= ~bit_of(connection);
    }
    pthread_mutex_unlock(&comm->connections->registering);
    return can;
}

static int register_regions(ferry_comm *comm, struct ferry_iface *iface)
{
    int status = ferry_comm_lock(comm, &comm->connections->registering, ferry_comm_deadline(comm));
    if (status != FERRY_OK)
        return status;
    uint32_t missing = 0;
    status = ferry_keys_add_regions(comm, iface, &missing);
    comm->staging->wants_local_areas |= missing;
    pthread_mutex_unlock(&comm->connections->registering);
    return status;
}

int ferry_staging_for_own_memory(ferry_comm *comm, struct ferry_connection *connection)
{
    struct ferry_staging_initiator *initiator = NULL;
    connection->carries_data = true;
    int status = connection->iface ? register_regions(comm, connection->iface) : FERRY_OK;
    if (status != FERRY_OK || !(comm->staging->wants_local_areas & bit_of(connection)))
        return status;
    status = get_initiator(comm, &connection->proxy, FERRY_STAGING_ON_HOST, &initiator);
    if (initiator && !initiator->local_area.base)
        status = create_on_host(comm, connection, initiator->size, comm->gpu, &initiator->local_area);
    if (status == FERRY_OK || can_do_without(comm, connection))
        return FERRY_OK;
    return ferry_fail(status,
                      "a region has to be staged, and there is no area of FERRY_STAGING_SIZE for that: %s",
                      ferry_last_error());
}

/* An open that is making the first connection may wait long for its peer, and sees to the area itself. */
static int add_local_areas(ferry_comm *comm, int peer)
{
    ferry_proxy_lock(comm->proxy);
    const bool is_connected = comm->connections->peers[peer].first != NULL;
    ferry_proxy_unlock(comm->proxy);
    if (!is_connected)
        return FERRY_OK;
    int status = ferry_comm_lock(comm, &comm->peers[peer].setup, ferry_comm_deadline(comm));
    if (status != FERRY_OK)
        return status;
    for (struct ferry_connection *next = comm->connections->peers[peer].first; next && status == FERRY_OK;
         next = next->next)
        status = next->carries_data ? ferry_staging_for_own_memory(comm, next) : FERRY_OK;
    pthread_mutex_unlock(&comm->peers[peer].setup);
    return status;
}

int ferry_staging_expect(ferry_comm *comm, uint32_t connections)
{
    int status = FERRY_OK;
    pthread_mutex_lock(&comm->connections->registering);
    comm->staging->expecting++;
    comm->staging->wants_local_areas |= connections;
    pthread_mutex_unlock(&comm->connections->registering);
    for (int peer = 0; peer < comm->peer_count && status == FERRY_OK; peer++)
        status = add_local_areas(comm, peer);
    pthread_mutex_lock(&comm->connections->registering);
    comm->staging->expecting--;
    if (status == FERRY_OK)
        comm->staging->has_local_areas |= connections;
    pthread_mutex_unlock(&comm->connections->registering);
    return status;
}
