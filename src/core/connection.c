#include "core/connection.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/text.h"
#include "core/crossing.h"
#include "core/guests.h"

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
    if (status != FERRY_OK || !connection->rail)
        return status;
    /* A peer that has come and gone may have left signals here. Nothing can be posted to it. */
    status = ferry_crossing_establish(comm, connection, deadline);
    if (status == FERRY_OK && proxy->link->longest_in_run > 0)
        return ferry_run_pool_create(FERRY_BACKLOG + comm->proxy->config.ring.slots, &proxy->runs);
    proxy->is_severed = status == FERRY_ERR_PEER_GONE;
    return proxy->is_severed ? FERRY_OK : status;
}

static int create(ferry_comm *comm, const struct ferry_connection *wanted, void *state, uint64_t deadline,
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
        destroy(made);
        return ferry_outcome_raise(&outcome);
    }
    ferry_proxy_lock(comm->proxy);
    made->proxy.index = ferry_take_connection_index(comm);
    made->proxy.lane->has_runs |= made->proxy.runs.all != NULL;
    made->next = contact->connections;
    contact->connections = *connection = made;
    ferry_proxy_unlock(comm->proxy);
    return FERRY_OK;
}

/* ---- Choosing ---- */

/* Both ranks tried these at the start, and know each other's results. */
static int check_mapping(const ferry_comm *comm, int peer, int index)
{
    int status = ferry_outcome_raise(&comm->transports[index].outcome);
    if (status == FERRY_OK && !(comm->members[peer].transports >> index & 1))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "the peer cannot use it");
    return status;
}

/* Under the proxy's lock. */
static void note_unusable(struct ferry_contact *contact, int index, const char *reason)
{
    if (!contact->unusable)
        contact->unusable = calloc(FERRY_MAX_TRANSPORTS, sizeof(*contact->unusable));
    if (contact->unusable && !contact->unusable[index])
        contact->unusable[index] = strndup(reason, FERRY_REASON_BYTES - 1);
}

int ferry_serve_unusable(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    struct ferry_unusable_notice notice;
    (void)reply;
    memcpy(&notice, request, sizeof(notice));
    notice.transport[sizeof(notice.transport) - 1] = '\0';
    const int index = ferry_transport_find(notice.transport);
    if (index >= 0)
        note_unusable(&comm->contacts[peer], index, notice.reason);
    return FERRY_OK;
}

/* A network that has failed between two ranks is passed over by both from then on, unless it is named. */
static void give_up_on(ferry_comm *comm, int peer, int index)
{
    struct ferry_unusable_notice notice = {"", ""};
    snprintf(notice.transport, sizeof(notice.transport), "%s", ferry_transport_name(index));
    snprintf(notice.reason, sizeof(notice.reason), "rank %d found: %s", comm->rank, ferry_last_error());
    ferry_proxy_lock(comm->proxy);
    note_unusable(&comm->contacts[peer], index, ferry_last_error());
    ferry_proxy_unlock(comm->proxy);
    ferry_notify(comm, peer, FERRY_NOTICE_UNUSABLE, &notice, sizeof(notice));
}

static int check_not_given_up(ferry_comm *comm, int peer, int index)
{
    const struct ferry_contact *contact = &comm->contacts[peer];
    ferry_proxy_lock(comm->proxy);
    int status = contact->unusable && contact->unusable[index]
                     ? ferry_fail(FERRY_ERR_UNSUPPORTED, "%s", contact->unusable[index])
                     : FERRY_OK;
    ferry_proxy_unlock(comm->proxy);
    return status;
}

static int find_rail(ferry_comm *comm, struct ferry_route_wish wish, struct ferry_connection *wanted)
{
    if (wish.must_map)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "it maps no memory");
    int status = ferry_rail_get(comm, wanted->proxy.transport, wish.nic, wish.number, &wanted->rail);
    wanted->proxy.rail = wanted->rail ? (int)wanted->rail->host.rail : FERRY_NONE;
    return status;
}

/* FERRY_AGAIN means that there is such a connection already. */
static int try_transport(ferry_comm *comm, int peer, int index, struct ferry_route_wish wish,
                         uint64_t deadline, struct ferry_connection **connection)
{
    const struct ferry_transport *transport = ferry_transport_at(index);
    const bool is_free_choice = strcasecmp(wish.transport, "auto") == 0 && !wish.nic && transport->network;
    const unsigned lane = wish.number % comm->proxy->config.lanes;
    struct ferry_connection wanted = {.proxy = {.transport = transport,
                                                .lane = &comm->proxy->lanes[lane],
                                                .has_other_lanes = comm->proxy->config.lanes > 1,
                                                .peer = peer,
                                                .rail = FERRY_NONE,
                                                .loops_back = peer == comm->rank},
                                      .number = wish.number};
    int status = transport->network ? find_rail(comm, wish, &wanted)
                 : wish.nic         ? ferry_fail(FERRY_ERR_UNSUPPORTED, "it uses no NIC")
                                    : check_mapping(comm, peer, index);
    if (status != FERRY_OK)
        return status;
    for (*connection = comm->contacts[peer].connections; *connection; *connection = (*connection)->next)
        if ((*connection)->proxy.transport == transport && (*connection)->number == wish.number &&
            (*connection)->rail == wanted.rail)
            return FERRY_AGAIN;
    status = is_free_choice ? check_not_given_up(comm, peer, index) : FERRY_OK;
    if (status == FERRY_OK)
        status = transport->reaches(&comm->members[comm->rank].site, &comm->members[peer].site);
    if (status != FERRY_OK)
        return status;
    status = create(comm, &wanted, wanted.rail ? wanted.rail->state : comm->transports[index].states[lane],
                    deadline, connection);
    if (status != FERRY_OK && is_free_choice && status != FERRY_ERR_ABORTED && !ferry_expired(deadline))
        give_up_on(comm, peer, index);
    return status;
}

int ferry_connection_get(ferry_comm *comm, int peer, struct ferry_route_wish wish, uint64_t deadline,
                         struct ferry_connection **connection)
{
    char losers[4 * FERRY_REASON_BYTES] = "";
    const bool any = strcasecmp(wish.transport, "auto") == 0;
    const int first = any ? 0 : ferry_transport_find(wish.transport);
    if (first < 0)
        return first;
    if (!ferry_peer_is_present(comm, peer))
        return ferry_fail(FERRY_ERR_PEER_GONE, "peer %d was dropped", peer);
    if (wish.number >= FERRY_MAX_CONNECTIONS)
        return ferry_fail(FERRY_ERR_ARGUMENT, "connection is %u; allowed: 0 to %d", wish.number,
                          FERRY_MAX_CONNECTIONS - 1);
    int status = FERRY_ERR_UNSUPPORTED;
    for (int index = first; ferry_transport_at(index) && (any || index == first); index++) {
        status = try_transport(comm, peer, index, wish, deadline, connection);
        if (status == FERRY_OK)
            ferry_log(FERRY_LOG_INFO, "rank %d reaches rank %d by %s%s", comm->rank, peer,
                      ferry_transport_name(index), losers);
        if (status == FERRY_OK || status == FERRY_AGAIN)
            return FERRY_OK;
        if (status == FERRY_ERR_ABORTED || (status == FERRY_ERR_TIMEOUT && ferry_expired(deadline)))
            return status;
        ferry_append(losers, sizeof(losers), "; %s: %s", ferry_transport_name(index), ferry_last_error());
    }
    ferry_log(FERRY_LOG_INFO, "rank %d cannot reach rank %d%s", comm->rank, peer, losers);
    return ferry_fail(any ? FERRY_ERR_UNSUPPORTED : status, "cannot reach rank %d%s", peer, losers);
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
                                   const struct ferry_offer *offer, int fd, uint64_t deadline,
                                   struct ferry_memory *memory)
{
    const struct ferry_supplier supplier = {fd, NULL};
    struct ferry_memory attached;
    if (offer->buffer.segments > 1)
        return ferry_fail(FERRY_ERR_DENIED, "the reply from rank %d is malformed", connection->proxy.peer);
    int status = ferry_connection_attach(comm, connection, offer, &supplier, 0, deadline, &attached);
    if (status == FERRY_OK)
        *memory = attached;
    return status;
}

int ferry_connection_request_buffer(ferry_comm *comm, const struct ferry_connection *connection,
                                    enum ferry_request_kind kind, const void *data, size_t bytes,
                                    uint64_t deadline, struct ferry_memory *memory)
{
    struct ferry_offer offer;
    int fd = -1;
    const struct ferry_request request = {(int)kind, data, bytes, &offer, sizeof(offer), &fd, false};
    int status = ferry_mesh_request(comm->mesh, connection->proxy.peer, &request, deadline);
    if (status == FERRY_OK)
        status = ferry_connection_attach_buffer(comm, connection, &offer, fd, deadline, memory);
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

void ferry_contact_free(struct ferry_contact *contact)
{
    while (contact->connections) {
        struct ferry_connection *connection = contact->connections;
        contact->connections = connection->next;
        destroy(connection);
    }
    for (int i = 0; contact->unusable && i < FERRY_MAX_TRANSPORTS; i++)
        free(contact->unusable[i]);
    free(contact->unusable);
    contact->unusable = NULL;
}
