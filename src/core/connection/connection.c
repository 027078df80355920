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
        status = proxy->transport->connect(state, &comm->peer_infos[comm->rank].locality,
                                           &comm->peer_infos[proxy->peer].locality, &proxy->link);
    if (status != FERRY_OK)
        return status;
    if (connection->iface)
        status = ferry_wireup_establish(comm, connection, deadline);
    if (status == FERRY_OK && proxy->link->longest_in_run > 0)
        return ferry_run_pool_create(FERRY_BACKLOG + comm->proxy->config.ring.slots, &proxy->runs);
    /* A peer that has come and gone may have left signals here. Nothing can be posted to it. */
    proxy->has_peer_exited = status == FERRY_ERR_PEER_GONE;
    return proxy->has_peer_exited ? FERRY_OK : status;
}

/* Those of dropped added peers come first, since regions have a table by this index. */
static uint32_t take_index(ferry_comm *comm)
{
    struct ferry_added_peers *added_peers = &comm->added_peers;
    return added_peers->spare_count > 0 ? added_peers->spare_indexes[--added_peers->spare_count]
                                        : comm->connection_count++;
}

int ferry_connection_create(ferry_comm *comm, struct ferry_connection *wanted, void *state, uint64_t deadline,
                            struct ferry_connection **connection)
{
    struct ferry_peer *peer_state = &comm->peers[wanted->proxy.peer];
    struct ferry_error error = {FERRY_OK, ""};
    struct ferry_connection *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a connection");
    *made = *wanted;
    ferry_error_keep(&error, connect_link(comm, made, state, deadline));
    if (error.status != FERRY_OK) {
        wanted->fail_cause = made->fail_cause;
        destroy(made);
        return ferry_error_raise(&error);
    }
    ferry_proxy_lock(comm->proxy);
    made->proxy.index = take_index(comm);
    made->next = peer_state->connections;
    peer_state->connections = *connection = made;
    ferry_proxy_unlock(comm->proxy);
    return FERRY_OK;
}

/* ---- The peer's memory ---- */

int ferry_connection_attach(ferry_comm *comm, const struct ferry_connection *connection,
                            const struct ferry_mem_handle *mem_handle,
                            const struct ferry_segment_source *segment_source, uint32_t region,
                            uint64_t deadline, struct ferry_memory *memory)
{
    const struct ferry_proxy_connection *proxy = &connection->proxy;
    if (connection->iface)
        return ferry_wireup_attach(comm, connection, mem_handle, region, deadline, memory);
    int status = proxy->transport->attach(proxy->link, mem_handle, segment_source, memory);
    memory->lacks_atomics = proxy->link->lacks_atomics && ferry_type_is_on_gpu(mem_handle->buffer.type);
    return status;
}

int ferry_connection_attach_buffer(ferry_comm *comm, const struct ferry_connection *connection,
                                   const struct ferry_mem_handle *mem_handle, int fd, uint64_t least_bytes,
                                   uint64_t deadline, struct ferry_memory *memory)
{
    const struct ferry_segment_source segment_source = {fd, NULL};
    struct ferry_memory attached;
    if (mem_handle->buffer.segments > 1 || mem_handle->offset != 0 || mem_handle->bytes < least_bytes)
        return ferry_fail(FERRY_ERR_DENIED, "the reply from rank %d is malformed", connection->proxy.peer);
    int status =
        ferry_connection_attach(comm, connection, mem_handle, &segment_source, 0, deadline, &attached);
    if (status == FERRY_OK)
        *memory = attached;
    return status;
}

int ferry_connection_request_buffer(ferry_comm *comm, const struct ferry_connection *connection,
                                    enum ferry_request_kind kind, const void *data, size_t bytes,
                                    uint64_t least_bytes, uint64_t deadline, struct ferry_memory *memory)
{
    struct ferry_mem_handle mem_handle;
    int fd = -1;
    const struct ferry_request request = {(int)kind,          data, bytes, &mem_handle,
                                          sizeof(mem_handle), &fd,  false};
    int status = ferry_oob_request(comm->oob, connection->proxy.peer, &request, deadline);
    if (status == FERRY_OK)
        status =
            ferry_connection_attach_buffer(comm, connection, &mem_handle, fd, least_bytes, deadline, memory);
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

void ferry_connections_abort_link(ferry_comm *comm, int peer)
{
    for (struct ferry_connection *next = comm->peers[peer].connections; next; next = next->next)
        if (next->iface && !next->proxy.has_peer_exited) {
            next->proxy.has_peer_exited = true;
            next->proxy.transport->network->abort_link(next->proxy.link);
        }
}

void ferry_connections_free(struct ferry_peer *peer_state)
{
    while (peer_state->connections) {
        struct ferry_connection *connection = peer_state->connections;
        peer_state->connections = connection->next;
        destroy(connection);
    }
}
