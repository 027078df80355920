#include "core/connection/connection.h"

#include <stdlib.h>

#include "core/connection/keys.h"
#include "core/connection/wireup.h"

struct ferry_connections *ferry_connections_create(ferry_comm *comm)
{
    static const struct ferry_request_handler handlers[] = {
        {FERRY_REQUEST_CONNECT, sizeof(struct ferry_connect_request), NULL, ferry_serve_connect,
         .sets_up = true},
        {FERRY_REQUEST_KEY, sizeof(struct ferry_key_request), NULL, ferry_serve_key, .sets_up = true},
        {FERRY_REQUEST_DISMISS, sizeof(uint32_t), .serve_slowly = ferry_serve_dismiss},
        {FERRY_NOTICE_BROKEN, sizeof(uint32_t), .serve_slowly = ferry_serve_broken},
        {FERRY_NOTICE_UNUSABLE, sizeof(struct ferry_unusable_notice), .serve = ferry_serve_unusable},
        {FERRY_REQUEST_PROOF, 0, ferry_serve_proof, .sets_up = true},
        {0}};
    struct ferry_connections *made =
        ferry_comm_add_part(comm, handlers, sizeof(*made), sizeof(made->peers[0]));
    if (made) {
        pthread_mutex_init(&made->starting, NULL);
        pthread_mutex_init(&made->registering, NULL);
    }
    return made;
}

/* ---- Making one ---- */

static void destroy(struct ferry_connection *connection)
{
    for (int i = 0; i < FERRY_MAX_CHUNKS; i++)
        ferry_connection_detach(&connection->proxy, &connection->chunks[i]);
    ferry_connection_detach(&connection->proxy, &connection->gpu_words);
    if (connection->proxy.link)
        ferry_link_destroy(connection->proxy.transport, connection->proxy.link);
    ferry_work_pool_destroy(&connection->proxy.backlog);
    ferry_run_pool_destroy(&connection->proxy.runs);
    free(connection);
}

/*
 * The driver may import a fabric handle, and refuse only to map it. The proof is a mapping that the
 * connection keeps, because unmapping can wait for this rank's kernels.
 */
static int prove_fabric(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline)
{
    const int status = ferry_connection_attach_words(comm, connection, deadline);
    if (status == FERRY_OK || status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_ABORTED)
        return status;
    connection->fail_cause =
        status == FERRY_ERR_TIMEOUT ? FERRY_FAILED_ON_CONTROL_SOCKET : FERRY_FAILED_ON_NETWORK;
    return ferry_fail(status, "the peer's fabric handle cannot be mapped: %s", ferry_last_error());
}

static int connect_link(ferry_comm *comm, struct ferry_connection *connection, void *state, uint64_t deadline)
{
    struct ferry_proxy_connection *proxy = &connection->proxy;
    int status = ferry_work_pool_create(FERRY_BACKLOG, &proxy->backlog);
    if (status != FERRY_OK)
        return status;
    status = connection->iface
                 ? ferry_wireup_connect(comm, connection, deadline)
                 : proxy->transport->connect(state, &comm->peer_infos[comm->rank].locality,
                                             &comm->peer_infos[proxy->peer].locality, &proxy->link);
    if (!proxy->link)
        return status;
    if (status == FERRY_OK && proxy->link->reaches_only_gpu)
        status = prove_fabric(comm, connection, deadline);
    if (status == FERRY_OK && proxy->link->longest_in_run > 0)
        return ferry_run_pool_create(FERRY_BACKLOG + comm->proxy->config.ring.slots, &proxy->runs);
    /* A peer that has come and gone may have left signals here. Nothing can be posted to it. */
    proxy->has_peer_exited = status == FERRY_ERR_PEER_GONE;
    return proxy->has_peer_exited ? FERRY_OK : status;
}

/* Those of dropped peers are used again, since each region has a table by this index. */
static uint32_t take_index(struct ferry_connections *connections)
{
    return connections->spare_count > 0 ? connections->spare_indexes[--connections->spare_count]
                                        : connections->used_indexes++;
}

static void give_back_index(ferry_comm *comm, uint32_t index)
{
    struct ferry_connections *connections = comm->connections;
    ferry_proxy_lock(comm->proxy);
    uint32_t *grown = realloc(connections->spare_indexes, (connections->spare_count + 1) * sizeof(index));
    if (grown) {
        connections->spare_indexes = grown;
        grown[connections->spare_count++] = index;
    }
    ferry_proxy_unlock(comm->proxy);
}

int ferry_connection_create(ferry_comm *comm, struct ferry_connection *wanted, void *state, uint64_t deadline,
                            struct ferry_connection **connection)
{
    struct ferry_connection **first = &comm->connections->peers[wanted->proxy.peer].first;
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
    made->proxy.index = take_index(comm->connections);
    made->next = *first;
    *first = *connection = made;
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
    *memory = ferry_memory_out_of_reach(mem_handle);
    int status = ferry_peer_access_check(comm, connection, mem_handle, deadline);
    if (status == FERRY_OK)
        status = proxy->transport->attach(proxy->link, mem_handle, segment_source, memory);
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
    const struct ferry_request request = {(int)kind,          data,           bytes, &mem_handle,
                                          sizeof(mem_handle), .reply_fd = &fd};
    int status = ferry_oob_request(comm->oob, connection->proxy.peer, &request, deadline);
    if (status == FERRY_OK)
        status =
            ferry_connection_attach_buffer(comm, connection, &mem_handle, fd, least_bytes, deadline, memory);
    ferry_close(&fd);
    return status;
}

int ferry_connection_attach_words(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline)
{
    struct ferry_memory words = {.base = NULL};
    if (connection->gpu_words.base)
        return FERRY_OK;
    int status = ferry_connection_request_buffer(comm, connection, FERRY_REQUEST_WORDS, NULL, 0,
                                                 FERRY_GPU_WORDS_BYTES, deadline, &words);
    /* The control thread reads them. */
    ferry_proxy_lock(comm->proxy);
    connection->gpu_words = words;
    ferry_proxy_unlock(comm->proxy);
    return status;
}

int ferry_connection_reattach(ferry_comm *comm, const struct ferry_proxy_connection *connection,
                              struct ferry_memory *memory, struct ferry_memory imported)
{
    struct ferry_memory old = *memory;
    if (imported.base != old.base || imported.bytes != old.bytes) {
        ferry_connection_detach(connection, &imported);
        return ferry_fail(FERRY_ERR_DENIED, "the reply from rank %d is malformed", connection->peer);
    }
    ferry_proxy_lock(comm->proxy);
    *memory = imported;
    ferry_proxy_unlock(comm->proxy);
    ferry_connection_detach(connection, &old);
    return FERRY_OK;
}

void ferry_connection_detach(const struct ferry_proxy_connection *connection, struct ferry_memory *memory)
{
    if (memory->reach == FERRY_REACH_NETWORK && memory->key && connection->transport->network->detach)
        connection->transport->network->detach(memory->key);
    ferry_memory_release(memory);
}

/* ---- Endings ---- */

void ferry_connections_abort_link(ferry_comm *comm, int peer)
{
    for (struct ferry_connection *next = comm->connections->peers[peer].first; next; next = next->next)
        if (next->iface && !next->proxy.has_peer_exited) {
            next->proxy.has_peer_exited = true;
            next->proxy.transport->network->abort_link(next->proxy.link);
        }
}

void ferry_connections_free_peer(ferry_comm *comm, int peer)
{
    struct ferry_connection **first = &comm->connections->peers[peer].first;
    for (struct ferry_connection *connection; (connection = *first); destroy(connection)) {
        *first = connection->next;
        if (comm->proxy)
            give_back_index(comm, connection->proxy.index);
    }
    ferry_select_forget(comm, peer);
    ferry_memory_release(&comm->connections->peers[peer].access.words);
    comm->connections->peers[peer].access.verdict = FERRY_ACCESS_UNPROVEN;
}
