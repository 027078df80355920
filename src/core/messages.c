/* The caller's own messages and collectives over the control sockets. */
#include <string.h>

#include "base/range.h"
#include "core/comm.h"

int ferry_barrier(ferry_comm *comm)
{
    return ferry_allgather(comm, NULL, NULL, 0);
}

int ferry_allgather(ferry_comm *comm, const void *mine, void *all, size_t bytes)
{
    FERRY_RANGE(comm, bytes > 0 ? "ferry_allgather" : "ferry_barrier");
    int status = ferry_comm_check_alive(comm);
    if (status != FERRY_OK)
        return status;
    if (bytes > 0 && (!mine || !all))
        status = ferry_fail_null(mine ? "all" : "mine");
    return ferry_mesh_allgather(comm->mesh, status, mine, all, bytes);
}

static int check_message(const ferry_comm *comm, int peer, const void *data, size_t bytes)
{
    int status = ferry_comm_check_alive(comm);
    if (status == FERRY_OK)
        status = ferry_comm_check_peer(comm, peer);
    return status == FERRY_OK && bytes > 0 && !data ? ferry_fail_null("data") : status;
}

int ferry_send(ferry_comm *comm, int peer, uint32_t tag, const void *data, size_t bytes)
{
    FERRY_RANGE(comm, "ferry_send");
    int status = check_message(comm, peer, data, bytes);
    if (status != FERRY_OK)
        return status;
    if (bytes > FERRY_MAX_MESSAGE)
        return ferry_fail(FERRY_ERR_LIMIT, "bytes is %zu; a message holds at most 1 GiB", bytes);
    struct ferry_header header = {FERRY_MESSAGE_USER, FERRY_OK, tag, bytes};
    return ferry_mesh_try_send(comm->mesh, peer, header, data, ferry_comm_deadline(comm));
}

int ferry_recv(ferry_comm *comm, int peer, uint32_t tag, void *data, size_t capacity, size_t *bytes)
{
    FERRY_RANGE(comm, "ferry_recv");
    struct ferry_header wanted = {FERRY_MESSAGE_USER, FERRY_OK, tag, capacity};
    struct ferry_message *message = NULL;
    int status = check_message(comm, peer, data, capacity);
    if (status == FERRY_OK)
        status = ferry_mesh_receive(comm->mesh, peer, &wanted, ferry_comm_deadline(comm), &message);
    if (status == FERRY_OK && wanted.bytes > 0 && data)
        memcpy(data, message->data, wanted.bytes);
    if (bytes)
        *bytes = status == FERRY_OK || wanted.bytes > capacity ? wanted.bytes : 0;
    ferry_message_destroy(message);
    return status;
}
