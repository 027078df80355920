#include "core/connection/connection.h"

#include <stdlib.h>

#include "core/connection/wireup.h"

/* ---- Making one ---- */

static void destroy(struct ferry_connection *connection)
{
    for (int i = 0; i < FERRY_MAX_CHUNKS; i++)
        ferry_connection_detach(&connection->proxy, &connection->chunks[i]);
    ferry_connection_detach(&connection->proxy, &connection->gpu_words);
    if (connection->proxy.link)
        connection->proxy.transport->disconnect(connection->proxy.link);
    ferry_work_pool_destroy(&connection->proxy.backlog);
    ferry_run_pool_destroy(&connection->proxy.runs);
    free(connection);
}

static int connect_link(ferry_comm *comm, struct ferry_connection *connection, void *state, uint64_t deadline)
{
    struct ferry_proxy_connection *proxy = &connection->proxy;
    int status = ferry_work_pool_create(FERRY_BACKLOG, &proxy->backlog);
    if (status == FERRY_OK)
        status = proxy->transport->connect(state, &comm->members[comm->rank].site,
                                           &comm->members[proxy->peer].site, &proxy->link);
    if (status != FERRY_OK)
        return status;
    if (connection->rail)
        status = ferry_crossing_establish(comm, connection, deadline);
    if (status == FERRY_OK && proxy->link->longest_in_run > 0)
        return ferry_run_pool_create(FERRY_BACKLOG + comm->proxy->config.ring.slots, &proxy->runs);
    /* A peer that has come and gone may have left signals here. Nothing can be posted to it. */
    proxy->is_severed = status == FERRY_ERR_PEER_GONE;
    return proxy->is_severed ? FERRY_OK : status;
}

/* Those of dropped guests come first, since regions have a table by this index. */
static uint32_t take_index(ferry_comm *comm)
{
    struct ferry_guests *guests = &comm->guests;
    return guests->spare_count > 0 ? guests->spare_indexes[--guests->spare_count] : comm->connection_count++;
}

int ferry_connection_create(ferry_comm *comm, struct ferry_connection *wanted, void *state, uint64_t deadline,
                            struct ferry_connection **connection)
{
    struct ferry_contact *contact = &comm->contacts[wanted->proxy.peer];
    struct ferry_outcome outcome = {FERRY_OK, ""};
    struct ferry_connection *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a connection");
    *made = *wanted;
    ferry_outcome_keep(&outcome, connect_link(comm, made, state, deadline));
    if (outcome.status != FERRY_OK) {
        wanted->obstacle = made->obstacle;
        destroy(made);
        return ferry_outcome_raise(&outcome);
    }
    ferry_proxy_lock(comm->proxy);
    made->proxy.index = take_index(comm);
    made->next = contact->connections;
    contact->connections = *connection = made;
    ferry_proxy_unlock(comm->proxy);
    return FERRY_OK;
}

/* ---- The peer's memory ---- */

int ferry_connection_attach(ferry_comm *comm, const struct ferry_connection *connection,
                            const struct ferry_offer *offer, const struct ferry_supplier *supplier,
                            uint32_t region, uint64_t deadline, struct ferry_memory *memory)
{
    const struct ferry_proxy_connection *proxy = &connection->proxy;
    if (connection->rail)
        return ferry_crossing_attach(comm, connection, offer, region, deadline, memory);
    int status = proxy->transport->attach(proxy->link, offer, supplier, memory);
    memory->lacks_atomics = proxy->link->lacks_atomics && ferry_type_is_on_gpu(offer->buffer.type);
    return status;
}

int ferry_connection_attach_buffer(ferry_comm *comm, const struct ferry_connection *connection,
                                   const struct ferry_offer *offer, int fd, uint64_t least_bytes,
                                   uint64_t deadline, struct ferry_memory *memory)
{
    const struct ferry_supplier supplier = {fd, NULL};
    struct ferry_memory attached;
    if (offer->buffer.segments > 1 || offer->offset != 0 || offer->bytes < least_bytes)
        return ferry_fail(FERRY_ERR_DENIED, "the reply from rank %d is malformed", connection->proxy.peer);
    int status = ferry_connection_attach(comm, connection, offer, &supplier, 0, deadline, &attached);
    if (status == FERRY_OK)
        *memory = attached;
    return status;
}

int ferry_connection_request_buffer(ferry_comm *comm, const struct ferry_connection *connection,
                                    enum ferry_request_kind kind, const void *data, size_t bytes,
                                    uint64_t least_bytes, uint64_t deadline, struct ferry_memory *memory)
{
    struct ferry_offer offer;
    int fd = -1;
    const struct ferry_request request = {(int)kind, data, bytes, &offer, sizeof(offer), &fd, false};
    int status = ferry_mesh_request(comm->mesh, connection->proxy.peer, &request, deadline);
    if (status == FERRY_OK)
        status = ferry_connection_attach_buffer(comm, connection, &offer, fd, least_bytes, deadline, memory);
    ferry_close(&fd);
    return status;
}

void ferry_connection_detach(const struct ferry_proxy_connection *connection, struct ferry_memory *memory)
{
    if (memory->reach == FERRY_REACH_NETWORK && memory->key)
        connection->transport->network->detach(connection->link, memory->key);
    ferry_memory_release(memory);
}

/* ---- Endings ---- */

void ferry_connections_sever(ferry_comm *comm, int peer)
{
    for (struct ferry_connection *next = comm->contacts[peer].connections; next; next = next->next)
        if (next->rail && !next->proxy.is_severed) {
            next->proxy.is_severed = true;
            next->proxy.transport->network->sever(next->proxy.link);
        }
}

void ferry_connections_free(struct ferry_contact *contact)
{
    while (contact->connections) {
        struct ferry_connection *connection = contact->connections;
        contact->connections = connection->next;
        destroy(connection);
    }
}
