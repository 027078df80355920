/* Choosing the transport by which a peer is reached. */
#include "core/connection/connection.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "core/connection/wireup.h"
#include "transport/choice.h"
#include "transport/net/nics.h"

/* ---- Networks that have failed between two ranks. Both pass over them while anything else works. ---- */

struct ferry_unusable {
    int transport;
    uint32_t nic_index;
    struct ferry_unusable *next;
    char reason[FERRY_REASON_BYTES];
};

static uint32_t nic_index_of(const ferry_comm *comm, int index, uint32_t number)
{
    return number % ferry_iface_nic_count(comm, ferry_transport_at(index));
}

/* These three are called under the proxy's lock. */
static const struct ferry_unusable *find_unusable(const ferry_comm *comm, int peer, int index,
                                                  uint32_t number)
{
    const struct ferry_unusable *entry = comm->connections->peers[peer].unusable;
    while (entry && (entry->transport != index || entry->nic_index != nic_index_of(comm, index, number)))
        entry = entry->next;
    return entry;
}

static void mark_unusable(ferry_comm *comm, int peer, int index, uint32_t number, const char *reason)
{
    struct ferry_unusable *entry = find_unusable(comm, peer, index, number) ? NULL : malloc(sizeof(*entry));
    if (!entry)
        return;
    *entry = (struct ferry_unusable){index, nic_index_of(comm, index, number),
                                     comm->connections->peers[peer].unusable, ""};
    snprintf(entry->reason, sizeof(entry->reason), "%.*s", FERRY_REASON_BYTES - 1, reason);
    comm->connections->peers[peer].unusable = entry;
}

void ferry_select_forget(ferry_comm *comm, int peer)
{
    struct ferry_unusable **first = &comm->connections->peers[peer].unusable;
    for (struct ferry_unusable *entry; (entry = *first); free(entry))
        *first = entry->next;
}

int ferry_serve_unusable(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    struct ferry_unusable_notice notice;
    (void)reply;
    memcpy(&notice, request, sizeof(notice));
    notice.transport[sizeof(notice.transport) - 1] = '\0';
    const int index = ferry_transport_find(notice.transport);
    if (index >= 0)
        mark_unusable(comm, peer, index, notice.number, notice.reason);
    return FERRY_OK;
}

static void give_up_on(ferry_comm *comm, int peer, int index, uint32_t number)
{
    struct ferry_unusable_notice notice = {.number = number};
    snprintf(notice.transport, sizeof(notice.transport), "%s", ferry_transport_name(index));
    snprintf(notice.reason, sizeof(notice.reason), "rank %d found: %s", comm->rank, ferry_last_error());
    ferry_proxy_lock(comm->proxy);
    mark_unusable(comm, peer, index, number, ferry_last_error());
    ferry_proxy_unlock(comm->proxy);
    ferry_notify(comm, peer, FERRY_NOTICE_UNUSABLE, &notice, sizeof(notice));
}

/* ---- Trying one transport ---- */

struct search {
    ferry_comm *comm;
    int peer;
    struct ferry_select_params params;
    bool is_named;
    uint64_t deadline;
    struct ferry_connection *found;
    bool is_new;
    bool excludes_a_network;
    bool has_passed_over; /* a network, for having failed earlier */
    bool is_final;        /* no other transport would fare better */
    char reasons[4 * FERRY_REASON_BYTES];
    size_t networks_from, started_from; /* in that text: the first network, and the first that works here */
    bool has_started;                   /* the transport that was tried last */
};

/* Both ranks tried these at the start, and know each other's results. */
static int check_mapping(const ferry_comm *comm, int peer, int index)
{
    int status = ferry_mapped_status(comm, index);
    if (status == FERRY_OK && !(comm->peer_infos[peer].transports >> index & 1))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "the peer cannot use it");
    return status;
}

static int check_reach(const ferry_comm *comm, int peer, const struct ferry_transport *transport)
{
    if (!transport->network && comm->options.p2p_level == FERRY_P2P_LEVEL_NONE &&
        !ferry_is_on_this_node(comm, peer))
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "the peer is on another node, and FERRY_P2P_LEVEL is none");
    return ferry_transport_reaches(transport, &comm->peer_infos[comm->rank].locality,
                                   &comm->peer_infos[peer].locality);
}

bool ferry_peer_could_map(const ferry_comm *comm, int peer)
{
    const struct ferry_transport *transport;
    for (int index = 0; (transport = ferry_transport_at(index)); index++)
        if (!transport->network && check_mapping(comm, peer, index) == FERRY_OK &&
            check_reach(comm, peer, transport) == FERRY_OK)
            return true;
    return false;
}

static int find_iface(ferry_comm *comm, struct ferry_select_params params, bool is_named,
                      struct ferry_connection *wanted)
{
    if (params.must_map)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "it maps no memory");
    if (params.sibling && params.sibling->iface &&
        params.sibling->iface->transport == wanted->proxy.transport)
        is_named = params.sibling->iface->host.is_named;
    int status =
        ferry_iface_get(comm, wanted->proxy.transport, is_named, params.nic, params.number, &wanted->iface);
    wanted->proxy.iface = wanted->iface ? (int)wanted->iface->host.iface : FERRY_NONE;
    return status;
}

/*
 * A link can fail while it is idle, and the peer may not know. It would then give the next link its end of
 * the old socket. Under the proxy's lock.
 */
static void report_idle_breaks(ferry_comm *comm, int peer)
{
    for (struct ferry_connection *next = comm->connections->peers[peer].first; next; next = next->next) {
        const struct ferry_network *network = next->proxy.transport->network;
        if (next->proxy.is_broken || !network || !network->has_failed ||
            !network->has_failed(next->proxy.link))
            continue;
        next->proxy.is_broken = true;
        ferry_wireup_report_break(comm, &next->proxy);
    }
}

/* A network's link that has failed stays with its channels, and the next channel gets a new one. */
static bool serves(const struct ferry_connection *connection, const struct ferry_connection *wanted)
{
    const struct ferry_proxy_connection *network =
        connection->iface ? &connection->proxy : connection->proxy.network;
    return connection->proxy.transport == wanted->proxy.transport && connection->number == wanted->number &&
           connection->iface == wanted->iface &&
           !(network && network->is_broken && !network->has_peer_exited);
}

/* Finds a connection that serves, or fails if the transport is to be passed over. */
static int find_existing(struct search *search, int index, const struct ferry_connection *wanted,
                         bool is_free_choice)
{
    ferry_comm *comm = search->comm;
    int status = FERRY_OK;
    ferry_proxy_lock(comm->proxy);
    report_idle_breaks(comm, search->peer);
    search->found = comm->connections->peers[search->peer].first;
    while (search->found && !serves(search->found, wanted))
        search->found = search->found->next;
    const struct ferry_unusable *entry = find_unusable(comm, search->peer, index, wanted->number);
    if (!search->found && is_free_choice && entry) {
        search->has_passed_over = true;
        status = ferry_fail(FERRY_ERR_UNSUPPORTED, "%s", entry->reason);
    }
    ferry_proxy_unlock(comm->proxy);
    return status;
}

static int try_transport(struct search *search, int index)
{
    ferry_comm *comm = search->comm;
    const int peer = search->peer;
    const struct ferry_select_params params = search->params;
    const struct ferry_transport *transport = ferry_transport_at(index);
    const bool is_free_choice = !search->is_named && !params.nic;
    const unsigned thread = params.number % comm->proxy->config.threads;
    struct ferry_connection wanted = {.proxy = {.transport = transport,
                                                .thread = &comm->proxy->threads[thread],
                                                .has_other_threads = comm->proxy->config.threads > 1,
                                                .peer = peer,
                                                .iface = FERRY_NONE,
                                                .loops_back = peer == comm->rank},
                                      .number = params.number};
    int status = ferry_choice_allows(params.transport, transport);
    search->excludes_a_network |= status != FERRY_OK && transport->network;
    if (status == FERRY_OK)
        status = transport->network                     ? find_iface(comm, params, search->is_named, &wanted)
                 : params.nic || params.must_be_network ? ferry_fail(FERRY_ERR_UNSUPPORTED, "it uses no NIC")
                                                        : check_mapping(comm, peer, index);
    search->has_started = status == FERRY_OK && transport->network;
    if (status == FERRY_OK)
        status = find_existing(search, index, &wanted, is_free_choice);
    if (status == FERRY_OK && !search->found)
        status = check_reach(comm, peer, transport);
    if (status != FERRY_OK || search->found)
        return status;
    void *state = wanted.iface ? wanted.iface->state : comm->connections->mapped[index].states[thread];
    status = ferry_connection_create(comm, &wanted, state, search->deadline, &search->found);
    search->is_new = status == FERRY_OK;
    search->is_final = status == FERRY_ERR_ABORTED || wanted.fail_cause == FERRY_FAILED_ON_CONTROL_SOCKET ||
                       (status == FERRY_ERR_TIMEOUT && ferry_expired(search->deadline));
    if (wanted.fail_cause == FERRY_FAILED_ON_NETWORK && is_free_choice && !search->is_final)
        give_up_on(comm, peer, index, params.number);
    return status;
}

/* ---- Trying them in turn ---- */

static int try_from(struct search *search, int first)
{
    int status = FERRY_ERR_UNSUPPORTED;
    search->reasons[0] = '\0';
    search->networks_from = search->started_from = 0;
    for (int turn = first; ferry_transport_at(turn) && (!search->is_named || turn == first); turn++) {
        const int index = search->is_named ? turn : ferry_transport_in_turn(turn);
        status = try_transport(search, index);
        if (status == FERRY_OK || search->is_final)
            return status;
        const bool is_first_network = ferry_transport_at(index)->network && search->networks_from == 0;
        search->networks_from = is_first_network ? strlen(search->reasons) : search->networks_from;
        if (search->has_started && search->started_from == 0)
            search->started_from = strlen(search->reasons);
        ferry_append(search->reasons, sizeof(search->reasons), "; %s: %s", ferry_transport_name(index),
                     ferry_last_error());
    }
    return search->is_named ? status : FERRY_ERR_UNSUPPORTED;
}

#define NEEDS_NETWORK "between nodes, cuda_ipc needs a network too: "

/* Where an error has no room for all the reasons, it keeps those that tell most, and the log gets the whole.
 */
static int explain(const struct search *search, int status)
{
    const size_t lead =
        sizeof("cannot reach rank 16384") + (search->params.must_be_network ? sizeof(NEEDS_NETWORK) : 0);
    const bool fits = strlen(search->reasons) + lead < FERRY_REASON_BYTES;
    ferry_log(fits ? FERRY_LOG_INFO : FERRY_LOG_WARN, "rank %d cannot reach rank %d%s", search->comm->rank,
              search->peer, search->reasons);
    return ferry_fail(status, "cannot reach rank %d%s", search->peer,
                      search->reasons + (fits ? 0 : MAX(search->networks_from, search->started_from)));
}

#ifdef FERRY_HAS_UCX
#define WITHOUT_UCX ""
#else
#define WITHOUT_UCX "; ucx: Ferry was built without its headers"
#endif
#ifdef FERRY_HAS_LIBFABRIC
#define WITHOUT_LIBFABRIC ""
#else
#define WITHOUT_LIBFABRIC "; libfabric, which EFA and Slingshot need: Ferry was built without its headers"
#endif

/* Once for a communicator, and not if the user has chosen the transport or the NIC. */
static void warn_if_rdma_is_unused(const struct search *search)
{
    char device[64];
    if (!search->is_named && !search->excludes_a_network && !search->params.nic &&
        !atomic_exchange(&search->comm->connections->has_fallen_back, true) &&
        ferry_find_working_rdma_device(device, sizeof(device)))
        ferry_log(FERRY_LOG_WARN,
                  "rank %d reaches rank %d by tcp, which is slow, although this node has %s%s%s",
                  search->comm->rank, search->peer, device, search->reasons + search->networks_from,
                  WITHOUT_UCX WITHOUT_LIBFABRIC);
}

int ferry_select_connection(ferry_comm *comm, int peer, struct ferry_select_params params, uint64_t deadline,
                            struct ferry_connection **connection)
{
    struct search search = {comm,     peer,         params, ferry_choice_is_named(params.transport),
                            deadline, .found = NULL};
    const int first =
        search.is_named ? ferry_transport_find(params.transport) : ferry_choice_check(params.transport);
    if (first < 0)
        return first;
    if (!ferry_peer_is_present(comm, peer))
        return ferry_fail(FERRY_ERR_PEER_GONE, "peer %d was dropped", peer);
    if (params.number >= FERRY_MAX_CONNECTIONS)
        return ferry_fail(FERRY_ERR_ARGUMENT, "connection is %u; allowed: 0 to %d", params.number,
                          FERRY_MAX_CONNECTIONS - 1);
    int status = try_from(&search, first);
    if (status != FERRY_OK && !search.is_final && search.has_passed_over) {
        ferry_proxy_lock(comm->proxy);
        ferry_select_forget(comm, peer);
        ferry_proxy_unlock(comm->proxy);
        status = try_from(&search, first);
    }
    if (status != FERRY_OK)
        return search.is_final ? status : explain(&search, status);
    if (search.is_new)
        ferry_log(FERRY_LOG_INFO, "rank %d reaches rank %d by %s%s", comm->rank, peer,
                  search.found->proxy.transport->name, search.reasons);
    if (search.is_new && search.found->proxy.transport == &ferry_tcp_transport)
        warn_if_rdma_is_unused(&search);
    *connection = search.found;
    return FERRY_OK;
}

static bool leaves_a_network(const char *choice)
{
    const struct ferry_transport *named =
        ferry_choice_is_named(choice) ? ferry_transport_at(ferry_transport_find(choice)) : NULL;
    return !named || named->network;
}

int ferry_select_network(ferry_comm *comm, struct ferry_connection *connection, const char *transport,
                         uint64_t deadline)
{
    struct ferry_connection *network = NULL;
    if (!connection->proxy.link->reaches_only_gpu || connection->proxy.network)
        return FERRY_OK;
    const struct ferry_select_params params = {transport && leaves_a_network(transport) ? transport
                                               : leaves_a_network(comm->options.transport)
                                                   ? comm->options.transport
                                                   : "auto",
                                               .number = connection->number, .must_be_network = true};
    const int status = ferry_select_connection(comm, connection->proxy.peer, params, deadline, &network);
    if (!network)
        return ferry_fail(status, NEEDS_NETWORK "%s", ferry_last_error());
    ferry_proxy_lock(comm->proxy);
    connection->proxy.network = &network->proxy;
    ferry_proxy_unlock(comm->proxy);
    connection->has_all_regions = false; /* the network has yet to get those that were refused */
    return FERRY_OK;
}
