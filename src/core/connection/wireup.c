#include "core/connection/wireup.h"

#include <stdio.h>
#include <stdlib.h>

#include "core/comm/added_peers.h"
#include "core/state/requests.h"

/* An abort lets a first transfer go on for so long, since UCX can crash if a healthy wire-up is cut short. */
#define WIREUP_NS FERRY_SECOND

struct ferry_acceptor {
    const struct ferry_rail *rail;
    void *acceptor;
    int peer;
    uint32_t id;
    struct ferry_acceptor *next;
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
    uint64_t spared_until;
    bool is_in_vain; /* since the peer has gone */
};

static int check_first_transfer(void *context)
{
    struct first_transfer *transfer = context;
    const ferry_comm *comm = transfer->comm;
    const struct ferry_contact *contact = &comm->contacts[transfer->peer];
    if (!contact->has_hung_up && !ferry_expired(transfer->spared_until))
        return FERRY_OK;
    transfer->is_in_vain =
        contact->has_hung_up || contact->has_aborted || !ferry_peer_is_present(comm, transfer->peer);
    return transfer->is_in_vain ? FERRY_ERR_PEER_GONE : ferry_comm_status(comm);
}

int ferry_crossing_establish(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline)
{
    const struct ferry_proxy_connection *proxy = &connection->proxy;
    const struct ferry_network *network = proxy->transport->network;
    struct ferry_connect_request greeting = {.number = connection->number};
    struct ferry_connect_reply reply = {.rail = 0};
    const struct ferry_request request = {
        FERRY_REQUEST_CONNECT, &greeting, sizeof(greeting), &reply, sizeof(reply), NULL, true};
    snprintf(greeting.transport, sizeof(greeting.transport), "%s", proxy->transport->name);
    snprintf(greeting.nic, sizeof(greeting.nic), "%s", connection->rail->host.nic);
    int status = network->greet(proxy->link, &greeting.greeting);
    if (status != FERRY_OK)
        return status;
    status = ferry_mesh_request(comm->mesh, proxy->peer, &request, deadline);
    connection->obstacle = status == FERRY_OK ? FERRY_OBSTACLE_NETWORK : FERRY_OBSTACLE_CONTROL_SOCKET;
    if (status != FERRY_OK)
        return status;
    if (reply.status != FERRY_OK)
        return ferry_fail(reply.status < 0 ? reply.status : FERRY_ERR_REMOTE, "on rank %d, %.*s", proxy->peer,
                          FERRY_REASON_BYTES, (const char *)reply.answer.data);
    connection->peers_rail = reply.rail;
    connection->peers_acceptor = reply.acceptor;
    status = check_blob(&reply.answer, proxy->peer);
    struct first_transfer transfer = {comm, proxy->peer, ferry_deadline(WIREUP_NS), false};
    if (status == FERRY_OK)
        status = network->establish(proxy->link, &reply.answer,
                                    &(struct ferry_wait_limit){deadline, check_first_transfer, &transfer});
    if (status == FERRY_OK)
        return FERRY_OK;
    if (transfer.is_in_vain) {
        network->sever(proxy->link);
        return ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has %s", proxy->peer,
                          ferry_peer_fate(comm, proxy->peer));
    }

    /* The control socket tells a broken network from a peer that has just left. */
    struct ferry_outcome failure = {FERRY_OK, ""};
    const struct ferry_request dismissal = {
        .kind = FERRY_REQUEST_DISMISS, .data = &reply.acceptor, .bytes = sizeof(reply.acceptor)};
    ferry_outcome_keep(&failure, status == FERRY_ERR_PEER_GONE ? FERRY_ERR_SYSTEM : status);
    status = ferry_mesh_request(comm->mesh, proxy->peer, &dismissal, deadline);
    return status == FERRY_ERR_PEER_GONE ? status : ferry_outcome_raise(&failure);
}

int ferry_crossing_attach(ferry_comm *comm, const struct ferry_connection *connection,
                          const struct ferry_offer *offer, uint32_t region, uint64_t deadline,
                          struct ferry_memory *memory)
{
    const struct ferry_proxy_connection *proxy = &connection->proxy;
    const struct ferry_key_request wanted = {connection->peers_rail, region, offer->buffer.type, 0,
                                             offer->buffer.serial};
    struct ferry_blob blob = {.bytes = 0};
    const struct ferry_request request = {
        FERRY_REQUEST_KEY, &wanted, sizeof(wanted), &blob, sizeof(blob), NULL, true};
    *memory = ferry_memory_out_of_reach(offer);
    memory->reach = FERRY_REACH_NETWORK;
    memory->way = FERRY_WAY_NETWORK;
    if (offer->bytes == 0)
        return FERRY_OK;
    int status = ferry_mesh_request(comm->mesh, proxy->peer, &request, deadline);
    if (status == FERRY_OK)
        status = check_blob(&blob, proxy->peer);
    return status == FERRY_OK ? proxy->transport->network->attach(proxy->link, &blob, memory) : status;
}

void ferry_crossing_report_break(void *comm, struct ferry_proxy_connection *connection)
{
    const struct ferry_connection *whole = (struct ferry_connection *)connection;
    if (whole->rail && !connection->is_severed)
        ferry_notify(comm, connection->peer, FERRY_NOTICE_BROKEN, &whole->peers_acceptor,
                     sizeof(whole->peers_acceptor));
}

/* ---- The peer ---- */

static int accept_on(ferry_comm *comm, const struct ferry_rail *rail, int peer,
                     const struct ferry_blob *greeting, struct ferry_connect_reply *reply)
{
    struct ferry_acceptor *made = calloc(1, sizeof(*made));
    if (!made)
        return ferry_fail_memory("a connection");
    int status =
        rail->transport->network->accept(rail->state, peer, greeting, &reply->answer, &made->acceptor);
    if (status != FERRY_OK) {
        free(made);
        return status;
    }
    made->rail = rail;
    made->peer = peer;
    reply->rail = rail->host.rail;
    pthread_mutex_lock(&comm->rails.registering);
    reply->acceptor = made->id = ++comm->last_acceptor;
    made->next = comm->acceptors;
    comm->acceptors = made;
    pthread_mutex_unlock(&comm->rails.registering);
    return FERRY_OK;
}

/* A NIC that the poster has named is best answered by its namesake. */
static int find_rail(ferry_comm *comm, int peer, const struct ferry_connect_request *wanted,
                     struct ferry_rail **rail)
{
    char name[sizeof(wanted->transport) + 1];
    char nic[sizeof(wanted->nic) + 1];
    snprintf(name, sizeof(name), "%.*s", (int)sizeof(wanted->transport), wanted->transport);
    snprintf(nic, sizeof(nic), "%.*s", (int)sizeof(wanted->nic), wanted->nic);
    const struct ferry_transport *transport = ferry_transport_at(ferry_transport_find(name));
    if (!transport || !transport->network)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "this build has no network transport %s", name);
    const int status = check_blob(&wanted->greeting, peer);
    if (status != FERRY_OK ||
        (nic[0] && ferry_rail_get(comm, transport, nic, wanted->number, rail) == FERRY_OK))
        return status;
    return ferry_rail_get(comm, transport, NULL, wanted->number, rail);
}

/* A refusal goes inside the reply, so that the poster can tell it from trouble with the control socket. */
int ferry_serve_connect(ferry_comm *comm, int peer, const void *request, struct ferry_slow_reply *reply)
{
    const struct ferry_connect_request *wanted = request;
    struct ferry_connect_reply *connected = &reply->connected;
    struct ferry_rail *rail = NULL;
    connected->status = ferry_status_for_peer(comm, find_rail(comm, peer, wanted, &rail));
    if (rail && connected->status == FERRY_OK)
        connected->status = accept_on(comm, rail, peer, &wanted->greeting, connected);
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
    struct ferry_acceptor *unlisted = NULL;
    pthread_mutex_lock(&comm->rails.registering);
    for (struct ferry_acceptor **link = &comm->acceptors; *link;) {
        struct ferry_acceptor *found = *link;
        if ((peer != FERRY_NONE && found->peer != peer) || (id != 0 && found->id != id)) {
            link = &found->next;
            continue;
        }
        *link = found->next;
        found->next = unlisted;
        unlisted = found;
    }
    pthread_mutex_unlock(&comm->rails.registering);
    for (struct ferry_acceptor *found; (found = unlisted); free(found)) {
        unlisted = found->next;
        found->rail->transport->network->dismiss(found->rail->state, found->acceptor, by_force);
    }
}

int ferry_serve_dismiss(ferry_comm *comm, int peer, const void *request, struct ferry_slow_reply *reply)
{
    (void)reply;
    dismiss(comm, peer, *(const uint32_t *)request, false);
    return FERRY_OK;
}

int ferry_serve_broken(ferry_comm *comm, int peer, const void *request, struct ferry_slow_reply *reply)
{
    (void)reply;
    dismiss(comm, peer, *(const uint32_t *)request, true);
    return FERRY_OK;
}

int ferry_crossing_settle(ferry_comm *comm, uint64_t deadline)
{
    return ferry_clerk_await_by(comm, FERRY_NONE, ferry_serve_broken, deadline);
}

int ferry_acceptors_shut_out(ferry_comm *comm, int peer, uint64_t deadline)
{
    if (comm->rails.count > 0)
        ferry_clerk_post(comm, ferry_serve_broken, peer, &(uint32_t){0}, sizeof(uint32_t));
    return ferry_crossing_settle(comm, deadline);
}

bool ferry_acceptors_can_shut_out(ferry_comm *comm, int peer)
{
    bool can = true;
    pthread_mutex_lock(&comm->rails.registering);
    for (const struct ferry_acceptor *next = comm->acceptors; next; next = next->next)
        can &= next->peer != peer || !next->rail->transport->network->needs_posters_help;
    pthread_mutex_unlock(&comm->rails.registering);
    return can;
}

void ferry_acceptors_free(ferry_comm *comm)
{
    dismiss(comm, FERRY_NONE, 0, true);
}
