/* The caller's own messages and collectives over the control sockets. */
#include "core/bootstrap/allgather.h"
#include "core/comm/lifecycle.h"

int ferry_barrier(ferry_comm *comm)
{
    return ferry_allgather(comm, NULL, NULL, 0);
}

int ferry_allgather(ferry_comm *comm, const void *mine, void *all, size_t bytes)
{
    FERRY_RANGE(comm, bytes > 0 ? "ferry_allgather" : "ferry_barrier");
    /* Ranks can wait for each other before they resume. */
    int status = bytes > 0 ? ferry_comm_check_alive(comm) : ferry_comm_check_not_ended(comm);
    if (status != FERRY_OK)
        return status;
    if (bytes > 0 && (!mine || !all))
        status = ferry_fail_null(mine ? "all" : "mine");
    return ferry_oob_allgather(comm->oob, status, mine, all, bytes);
}

static int check_message(const ferry_comm *comm, int peer, const void *data, size_t bytes)
{
    int status = ferry_comm_check_alive(comm);
    if (status == FERRY_OK)
        status = ferry_comm_check_peer(comm, peer);
    return status == FERRY_OK && bytes > 0 && !data ? ferry_fail_null("data") : status;
}

int ferry_serve_received(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    const struct ferry_volume received = ferry_oob_received(comm->oob, peer);
    (void)request;
    FERRY_REPLY_WITH(reply, received);
    return FERRY_OK;
}

/* The peer is asked only when the limit is reached, so other sends and receives pay nothing for it. */
static int ask_for_credit(ferry_comm *comm, int peer, uint64_t deadline)
{
    struct ferry_volume received;
    const struct ferry_request request = {
        .kind = FERRY_REQUEST_RECEIVED, .reply = &received, .reply_bytes = sizeof(received)};
    const int status = ferry_oob_request(comm->oob, peer, &request, deadline);
    if (status == FERRY_OK)
        ferry_oob_credit(comm->oob, peer, received);
    return status;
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
    const uint64_t deadline = ferry_comm_deadline(comm);
    status = ferry_oob_try_send(comm->oob, peer, header, data, deadline);
    if (status != FERRY_ERR_LIMIT)
        return status;
    status = ask_for_credit(comm, peer, deadline);
    return status == FERRY_OK ? ferry_oob_try_send(comm->oob, peer, header, data, deadline) : status;
}

int ferry_recv(ferry_comm *comm, int peer, uint32_t tag, void *data, size_t capacity, size_t *bytes)
{
    FERRY_RANGE(comm, "ferry_recv");
    struct ferry_header wanted = {FERRY_MESSAGE_USER, FERRY_OK, tag, capacity};
    struct ferry_message *message = NULL;
    int status = check_message(comm, peer, data, capacity);
    if (status == FERRY_OK)
        status = ferry_oob_receive(comm->oob, peer, &wanted, ferry_comm_deadline(comm), &message);
    if (status == FERRY_OK && wanted.bytes > 0 && data)
        memcpy(data, message->data, wanted.bytes);
    if (bytes)
        *bytes = status == FERRY_OK || wanted.bytes > capacity ? wanted.bytes : 0;
    ferry_message_destroy(message);
    return status;
}
