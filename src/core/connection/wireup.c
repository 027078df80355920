#include "core/connection/wireup.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/connection/keys.h"
#include "transport/net/nics.h"

/* An abort lets a first transfer go on for so long, since UCX can crash if a healthy wire-up is cut short. */
#define WIREUP_NS FERRY_SECOND

/* While the peer has another NIC to try, a first transfer gets so long. That allows for one lost packet. */
#define BRIEF_NS (1500 * FERRY_MS)

struct ferry_passive_ep {
    const struct ferry_iface *iface;
    void *passive_ep;
    int peer;
    uint32_t id;
    struct ferry_passive_ep *next;
};

/* ---- The poster ---- */

static int check_blob(const struct ferry_blob *blob, int peer)
{
    return blob->bytes <= sizeof(blob->data)
               ? FERRY_OK
               : ferry_fail(FERRY_ERR_DENIED, "a blob from rank %d is malformed", peer);
}

struct first_transfer {
    const ferry_comm *comm;
    int peer;
    uint64_t grace_end;
    bool has_peer_gone; /* since the peer has gone */
};

static int check_first_transfer(void *context)
{
    struct first_transfer *transfer = context;
    const ferry_comm *comm = transfer->comm;
    const struct ferry_peer *peer_state = &comm->peers[transfer->peer];
    if (!peer_state->has_hung_up && !ferry_expired(transfer->grace_end))
        return FERRY_OK;
    transfer->has_peer_gone =
        peer_state->has_hung_up || peer_state->has_aborted || !ferry_peer_is_present(comm, transfer->peer);
    return transfer->has_peer_gone ? FERRY_ERR_PEER_GONE : ferry_comm_status(comm);
}

struct attempt {
    bool keeps_rail, is_last;
    bool has_two_nics; /* as the peer has replied */
};

static int establish(ferry_comm *comm, struct ferry_connection *connection, struct attempt *attempt,
                     uint64_t deadline)
{
    const struct ferry_proxy_connection *proxy = &connection->proxy;
    const struct ferry_network *network = proxy->transport->network;
    struct ferry_connect_request conn_req = {.is_named = connection->iface->host.is_named,
                                             .number = connection->number,
                                             .keeps_rail = attempt->keeps_rail};
    struct ferry_connect_reply reply = {.iface = 0};
    const struct ferry_request request = {FERRY_REQUEST_CONNECT, &conn_req,
                                          sizeof(conn_req),      &reply,
                                          sizeof(reply),         .reply_may_be_shorter = true};
    snprintf(conn_req.transport, sizeof(conn_req.transport), "%s", proxy->transport->name);
    snprintf(conn_req.nic, sizeof(conn_req.nic), "%s", connection->iface->host.nic);
    if (!conn_req.nic[0])
        memcpy(conn_req.rail, ferry_network_rail(connection->iface->state), sizeof(conn_req.rail));
    ferry_blob_set(&conn_req.conn_info, &proxy->link->conn_info);
    int status = ferry_oob_request(comm->oob, proxy->peer, &request, deadline);
    connection->fail_cause = status == FERRY_OK ? FERRY_FAILED_ON_NETWORK : FERRY_FAILED_ON_CONTROL_SOCKET;
    if (status != FERRY_OK)
        return status;
    attempt->has_two_nics = reply.has_two_nics != 0;
    if (reply.status != FERRY_OK)
        return ferry_fail(reply.status < 0 ? reply.status : FERRY_ERR_REMOTE, "on rank %d, %.*s", proxy->peer,
                          FERRY_REASON_BYTES, (const char *)reply.answer.data);
    connection->peers_iface = reply.iface;
    connection->peers_passive_ep = reply.passive_ep;
    status = check_blob(&reply.answer, proxy->peer);
    struct first_transfer transfer = {comm, proxy->peer, ferry_deadline(WIREUP_NS), false};
    const uint64_t soon = ferry_deadline(BRIEF_NS);
    const struct ferry_wait_limit limit = {attempt->has_two_nics && !attempt->is_last ? MIN(soon, deadline)
                                                                                      : deadline,
                                           check_first_transfer, &transfer};
    if (status == FERRY_OK)
        status = network->establish(proxy->link, &reply.answer, &limit);
    if (status == FERRY_OK)
        return FERRY_OK;
    if (transfer.has_peer_gone) {
        network->abort_link(proxy->link);
        return ferry_fail_peer_gone(comm, proxy->peer);
    }

    /* The control socket tells a broken network from a peer that has just left. */
    struct ferry_error failure = {FERRY_OK, ""};
    const struct ferry_request dismissal = {
        .kind = FERRY_REQUEST_DISMISS, .data = &reply.passive_ep, .bytes = sizeof(reply.passive_ep)};
    ferry_error_keep(&failure, status == FERRY_ERR_PEER_GONE ? FERRY_ERR_SYSTEM : status);
    status = ferry_oob_request(comm->oob, proxy->peer, &dismissal, deadline);
    failure.status = status == FERRY_ERR_TIMEOUT ? status : failure.status;
    return status == FERRY_ERR_PEER_GONE ? status : ferry_error_raise(&failure);
}

/* A link that has failed is of no further use, so each attempt has a new one. */
static int try_link(ferry_comm *comm, struct ferry_connection *connection, struct attempt *attempt,
                    uint64_t deadline)
{
    struct ferry_proxy_connection *proxy = &connection->proxy;
    if (proxy->link)
        ferry_link_destroy(proxy->transport, proxy->link);
    proxy->link = NULL;
    connection->fail_cause = FERRY_FAILED_HERE;
    const int status =
        proxy->transport->connect(connection->iface->state, &comm->peer_infos[comm->rank].locality,
                                  &comm->peer_infos[proxy->peer].locality, &proxy->link);
    return status == FERRY_OK ? establish(comm, connection, attempt, deadline) : status;
}

static bool may_go_on(const struct ferry_connection *connection, int status, uint64_t deadline)
{
    return status != FERRY_OK && status != FERRY_ERR_PEER_GONE && status != FERRY_ERR_ABORTED &&
           connection->fail_cause == FERRY_FAILED_ON_NETWORK && !ferry_expired(deadline);
}

/* One peer may have a bad NIC, or have lost packets. A NIC on this rail is usually far from a peer's GPU. */
static bool is_second_on_rail(ferry_comm *comm, int peer)
{
    int first = 0;
    return !atomic_compare_exchange_strong(&comm->connections->first_on_rail, &first, peer + 1) &&
           first != peer + 1;
}

int ferry_wireup_connect(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline)
{
    struct ferry_error first_failure = {FERRY_OK, ""};
    struct attempt usual = {.keeps_rail = comm->connections->keeps_rails};
    struct attempt other = {.keeps_rail = !usual.keeps_rail};
    int status = try_link(comm, connection, &usual, deadline);
    /* Ports that do not match are a mistake in the settings, and no sign of separate rails. */
    if (!usual.has_two_nics || !may_go_on(connection, status, deadline) ||
        (status == FERRY_ERR_UNSUPPORTED && !usual.keeps_rail))
        return status;
    ferry_error_keep(&first_failure, status);
    status = try_link(comm, connection, &other, deadline);
    if (status == FERRY_OK && other.keeps_rail && !is_second_on_rail(comm, connection->proxy.peer)) {
        ferry_log(FERRY_LOG_INFO, "rank %d reaches rank %d only along its own rail: %s", comm->rank,
                  connection->proxy.peer, first_failure.reason);
    } else if (status == FERRY_OK) {
        comm->connections->keeps_rails = other.keeps_rail;
        ferry_log(FERRY_LOG_INFO, "rank %d now asks its peers for %s: %s", comm->rank,
                  other.keeps_rail ? "their NICs on its own rail" : "their own choice of NIC",
                  first_failure.reason);
    }
    if (!may_go_on(connection, status, deadline))
        return status;
    usual.is_last = true;
    return first_failure.status == FERRY_ERR_TIMEOUT ? try_link(comm, connection, &usual, deadline)
                                                     : ferry_error_raise(&first_failure);
}

int ferry_wireup_attach(ferry_comm *comm, const struct ferry_connection *connection,
                        const struct ferry_mem_handle *mem_handle, uint32_t region, uint64_t deadline,
                        struct ferry_memory *memory)
{
    const struct ferry_proxy_connection *proxy = &connection->proxy;
    const struct ferry_key_request wanted = {connection->peers_iface, region, mem_handle->buffer.type, 0,
                                             mem_handle->buffer.serial};
    struct ferry_blob blob = {.bytes = 0};
    const struct ferry_request request = {
        FERRY_REQUEST_KEY, &wanted, sizeof(wanted), &blob, sizeof(blob), .reply_may_be_shorter = true};
    *memory = ferry_memory_out_of_reach(mem_handle);
    memory->reach = FERRY_REACH_NETWORK;
    memory->way = FERRY_WAY_NETWORK;
    if (mem_handle->bytes == 0)
        return FERRY_OK;
    int status = ferry_oob_request(comm->oob, proxy->peer, &request, deadline);
    if (status == FERRY_OK)
        status = check_blob(&blob, proxy->peer);
    return status == FERRY_OK ? proxy->transport->network->attach(proxy->link, &blob, memory) : status;
}

void ferry_wireup_report_break(void *comm, struct ferry_proxy_connection *connection)
{
    const struct ferry_connection *whole = (struct ferry_connection *)connection;
    if (whole->iface && !connection->has_peer_exited)
        ferry_notify(comm, connection->peer, FERRY_NOTICE_BROKEN, &whole->peers_passive_ep,
                     sizeof(whole->peers_passive_ep));
}

/* ---- The peer ---- */

static int accept_on(ferry_comm *comm, const struct ferry_iface *iface, int peer,
                     const struct ferry_blob *conn_info, struct ferry_connect_reply *reply)
{
    struct ferry_passive_ep *made = calloc(1, sizeof(*made));
    if (!made)
        return ferry_fail_memory("a connection");
    int status =
        iface->transport->network->accept(iface->state, peer, conn_info, &reply->answer, &made->passive_ep);
    if (status != FERRY_OK) {
        free(made);
        /* An old socket may just have closed. The poster would take this code for the exit of this rank. */
        return status == FERRY_ERR_PEER_GONE ? FERRY_ERR_SYSTEM : status;
    }
    made->iface = iface;
    made->peer = peer;
    reply->iface = iface->host.iface;
    pthread_mutex_lock(&comm->connections->registering);
    reply->passive_ep = made->id = ++comm->connections->last_passive_ep;
    made->next = comm->connections->passive_eps;
    comm->connections->passive_eps = made;
    pthread_mutex_unlock(&comm->connections->registering);
    return FERRY_OK;
}

/* A NIC that the poster has named is best answered by its namesake. */
static int find_iface(ferry_comm *comm, int peer, const struct ferry_connect_request *wanted,
                      struct ferry_iface **iface)
{
    char name[sizeof(wanted->transport) + 1];
    char nic[sizeof(wanted->nic) + 1];
    snprintf(name, sizeof(name), "%.*s", (int)sizeof(wanted->transport), wanted->transport);
    snprintf(nic, sizeof(nic), "%.*s", (int)sizeof(wanted->nic), wanted->nic);
    const struct ferry_transport *transport = ferry_transport_at(ferry_transport_find(name));
    if (!transport || !transport->network)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this build has no network transport %s", name);
    const bool is_named = wanted->is_named != 0;
    const int status = check_blob(&wanted->conn_info, peer);
    if (status != FERRY_OK ||
        (nic[0] && ferry_iface_get(comm, transport, is_named, nic, wanted->number, iface) == FERRY_OK))
        return status;
    return ferry_iface_get(comm, transport, is_named, NULL, wanted->number, iface);
}

/* Replaces this rank's own choice with its iface on the poster's rail, if the poster asks for that. */
static int follow_rail(ferry_comm *comm, const struct ferry_connect_request *wanted,
                       struct ferry_connect_reply *reply, struct ferry_iface **iface)
{
    const struct ferry_transport *transport = (*iface)->transport;
    const char *own_rail = ferry_network_rail((*iface)->state);
    char rail[sizeof(wanted->rail) + 1];
    snprintf(rail, sizeof(rail), "%.*s", (int)sizeof(wanted->rail), wanted->rail);
    reply->has_two_nics =
        own_rail[0] && strcmp(rail, own_rail) != 0 && ferry_port_is_allowed(&comm->options, rail);
    if (!reply->has_two_nics || !wanted->keeps_rail)
        return FERRY_OK;
    for (unsigned i = 0; i < comm->connections->iface_count; i++) {
        *iface = comm->connections->ifaces[i];
        if ((*iface)->transport == transport && (*iface)->error.status == FERRY_OK &&
            strcmp(ferry_network_rail((*iface)->state), rail) == 0)
            return FERRY_OK;
    }
    return ferry_iface_get(comm, transport, wanted->is_named != 0, rail, wanted->number, iface);
}

/* A refusal goes inside the reply, so that the poster can tell it from trouble with the control socket. */
int ferry_serve_connect(ferry_comm *comm, int peer, const void *request, struct ferry_service_reply *reply)
{
    const struct ferry_connect_request *wanted = request;
    struct ferry_connect_reply *connected = &reply->connected;
    struct ferry_iface *iface = NULL;
    connected->has_two_nics = false;
    int status = find_iface(comm, peer, wanted, &iface);
    if (iface && status == FERRY_OK)
        status = follow_rail(comm, wanted, connected, &iface);
    connected->status = ferry_status_for_peer(comm, status);
    if (iface && connected->status == FERRY_OK)
        connected->status = accept_on(comm, iface, peer, &wanted->conn_info, connected);
    if (connected->status != FERRY_OK)
        connected->answer.bytes =
            (uint64_t)snprintf((char *)connected->answer.data, FERRY_BLOB_BYTES, "%s", ferry_last_error()) +
            1;
    reply->bytes = offsetof(struct ferry_connect_reply, answer.data) + connected->answer.bytes;
    return FERRY_OK;
}

/* An id of 0 stands for all. The library may hang, so it is called under no lock. */
static void dismiss(ferry_comm *comm, int peer, uint32_t id, bool by_force)
{
    struct ferry_passive_ep *unlisted = NULL;
    pthread_mutex_lock(&comm->connections->registering);
    for (struct ferry_passive_ep **link = &comm->connections->passive_eps; *link;) {
        struct ferry_passive_ep *found = *link;
        if ((peer != FERRY_NONE && found->peer != peer) || (id != 0 && found->id != id)) {
            link = &found->next;
            continue;
        }
        *link = found->next;
        found->next = unlisted;
        unlisted = found;
    }
    pthread_mutex_unlock(&comm->connections->registering);
    for (struct ferry_passive_ep *found; (found = unlisted); free(found)) {
        unlisted = found->next;
        found->iface->transport->network->dismiss(found->iface->state, found->passive_ep, by_force);
    }
}

int ferry_serve_dismiss(ferry_comm *comm, int peer, const void *request, struct ferry_service_reply *reply)
{
    (void)reply;
    dismiss(comm, peer, *(const uint32_t *)request, false);
    return FERRY_OK;
}

int ferry_serve_broken(ferry_comm *comm, int peer, const void *request, struct ferry_service_reply *reply)
{
    (void)reply;
    dismiss(comm, peer, *(const uint32_t *)request, true);
    return FERRY_OK;
}

int ferry_wireup_settle(ferry_comm *comm, uint64_t deadline)
{
    return ferry_service_await_by(comm, FERRY_NONE, ferry_serve_broken, deadline);
}

int ferry_passive_eps_shut_out(ferry_comm *comm, int peer, uint64_t deadline)
{
    if (comm->connections->iface_count > 0)
        ferry_service_post(comm, ferry_serve_broken, peer, &(uint32_t){0}, sizeof(uint32_t));
    return ferry_wireup_settle(comm, deadline);
}

bool ferry_passive_eps_can_shut_out(ferry_comm *comm, int peer)
{
    bool can = true;
    pthread_mutex_lock(&comm->connections->registering);
    for (const struct ferry_passive_ep *next = comm->connections->passive_eps; next; next = next->next)
        can &= next->peer != peer || !(next->iface->transport->capabilities & FERRY_CAP_CONNECTIONLESS);
    pthread_mutex_unlock(&comm->connections->registering);
    return can;
}

void ferry_passive_eps_free(ferry_comm *comm)
{
    dismiss(comm, FERRY_NONE, 0, true);
}

int ferry_request_end(ferry_comm *comm, int peer, enum ferry_request_kind kind, uint32_t id,
                      uint64_t deadline, bool *has_gone)
{
    const struct ferry_request request = {
        .kind = (int)kind, .data = &id, .bytes = comm->handlers[kind]->bytes};
    ferry_thread_note_peer_wait(true);
    int status = ferry_oob_request(comm->oob, peer, &request, deadline);
    ferry_thread_note_peer_wait(false);
    if (has_gone)
        *has_gone = status == FERRY_ERR_PEER_GONE;
    if (status == FERRY_ERR_REMOTE)
        return ferry_fail(
            FERRY_ERR_PEER_GONE,
            "%s %d has aborted, and still has memory of this rank mapped, or puts to it that do not land",
            ferry_is_added_peer(comm, peer) ? "peer" : "rank", peer);
    /* What it sent before it went may still be on the wire, and must not land after this. */
    return status == FERRY_ERR_PEER_GONE ? ferry_passive_eps_shut_out(comm, peer, deadline) : status;
}
