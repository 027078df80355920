#include "core/connection/iface.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/settings.h"
#include "core/connection/keys.h"
#include "core/connection/wireup.h"
#include "transport/choice.h"
#include "transport/net/gpu_probe.h"
#include "transport/net/route.h"

static_assert(sizeof(struct ferry_gpu_probe) <= FERRY_SYNC_SLOT_BYTES &&
                  offsetof(struct ferry_gpu_probe, marks) + FERRY_MAX_IFACES < sizeof(struct ferry_gpu_probe),
              "the probe fits in a sync slot, with a mark for each iface and one for queries");

static int find_route(void *comm, int peer, struct ferry_route *route)
{
    return ferry_oob_route(((ferry_comm *)comm)->oob, peer, &route->local, &route->key);
}

struct ferry_transport_host ferry_transport_host_of(ferry_comm *comm)
{
    struct ferry_transport_host host = {.gpu = comm->gpu,
                                        .stream = comm->stream,
                                        .backoff_config = &comm->backoff_config,
                                        .timeout_ns = comm->timeout_ns,
                                        .stuck_ns = ferry_options_stuck_ns(&comm->options),
                                        .lookout = comm->lookout,
                                        .options = &comm->options,
                                        .delay = &comm->connections->driver_delay,
                                        .iface = FERRY_MAX_IFACES, /* none yet */
                                        .gpu_probe = comm->connections->gpu_probe,
                                        .local_rank = comm->peer_infos[comm->rank].info.local_rank,
                                        .find_route = find_route,
                                        .context = comm};
    memcpy(host.gpu_pci, comm->gpu_pci, sizeof(host.gpu_pci));
    return host;
}

static int start_for_each_thread(ferry_comm *comm, const struct ferry_transport *transport,
                                 struct ferry_mapped_transport *mapped)
{
    struct ferry_transport_host host = ferry_transport_host_of(comm);
    for (; mapped->started < comm->options.proxy_threads; mapped->started++) {
        host.stream = comm->connections->streams[mapped->started];
        host.claims = comm->connections->claims[mapped->started];
        int status = transport->start ? transport->start(&host, &mapped->states[mapped->started]) : FERRY_OK;
        if (status != FERRY_OK)
            return status;
    }
    return FERRY_OK;
}

static int take_claims(ferry_comm *comm)
{
    int status = FERRY_OK;
    for (int thread = 0; comm->gpu >= 0 && thread < comm->options.proxy_threads && status == FERRY_OK;
         thread++) {
        struct ferry_sync_slot slot = {NULL, 0};
        status = ferry_sync_pool_take(&comm->gpu_slots, &slot);
        if (status == FERRY_OK)
            status = ferry_stream_fill(comm->gpu, comm->stream, slot.address, NULL, FERRY_SYNC_SLOT_BYTES,
                                       ferry_deadline(comm->timeout_ns));
        comm->connections->claims[thread] = slot.address;
    }
    return status;
}

/* Now, because an iface may start while the driver waits for a kernel. */
static int make_gpu_probe(ferry_comm *comm)
{
    static const struct ferry_gpu_probe contents = {.pattern = FERRY_GPU_PROBE_PATTERN};
    struct ferry_sync_slot slot = {NULL, 0};
    const int status = ferry_sync_pool_take(&comm->gpu_slots, &slot);
    if (status != FERRY_OK)
        return status;
    comm->connections->gpu_probe = slot.address;
    return ferry_stream_fill(comm->gpu, comm->stream, slot.address, &contents, sizeof(contents),
                             ferry_deadline(comm->timeout_ns));
}

int ferry_mapped_status(const ferry_comm *comm, int index)
{
    const int status = ferry_choice_allows(comm->options.transport, ferry_transport_at(index));
    return status == FERRY_OK ? ferry_error_raise(&comm->connections->mapped[index].error) : status;
}

int ferry_transports_start(ferry_comm *comm)
{
    const struct ferry_transport *transport;
    const char *choice = comm->options.transport;
    int status = take_claims(comm);
    if (status == FERRY_OK && comm->gpu >= 0)
        status = make_gpu_probe(comm);
    if (status != FERRY_OK)
        return status;
    for (int i = 0; (transport = ferry_transport_at(i)); i++) {
        struct ferry_mapped_transport *mapped = &comm->connections->mapped[i];
        if (transport->network)
            continue;
        /* One that is excluded starts too, because staging uses it for copies within this rank. */
        ferry_error_keep(&mapped->error, start_for_each_thread(comm, transport, mapped));
        comm->peer_infos[comm->rank].transports |= (uint32_t)(ferry_mapped_status(comm, i) == FERRY_OK) << i;
        if (mapped->error.status != FERRY_OK)
            ferry_log(FERRY_LOG_INFO, "%s is not usable: %s", transport->name, mapped->error.reason);
    }
    status =
        ferry_choice_is_named(choice) ? ferry_transport_status(comm, choice) : ferry_choice_check(choice);
    if (status != FERRY_OK)
        return ferry_fail(status, "FERRY_TRANSPORT cannot be %s: %s", choice, ferry_last_error());
    return FERRY_OK;
}

/* ---- Ifaces ---- */

static struct ferry_iface *find(const struct ferry_connections *connections, const struct ferry_iface *wanted)
{
    for (unsigned i = 0; i < connections->iface_count; i++) {
        struct ferry_iface *iface = connections->ifaces[i];
        if (iface->transport == wanted->transport && iface->host.nic_index == wanted->host.nic_index &&
            iface->host.is_named == wanted->host.is_named && strcmp(iface->host.nic, wanted->host.nic) == 0)
            return iface;
    }
    return NULL;
}

static int start(ferry_comm *comm, const struct ferry_iface *wanted, struct ferry_iface **iface)
{
    struct ferry_connections *connections = comm->connections;
    if (connections->iface_count == FERRY_MAX_IFACES)
        return ferry_fail(FERRY_ERR_LIMIT, "a rank uses at most %d NICs, over all transports",
                          FERRY_MAX_IFACES);
    struct ferry_iface *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a NIC");
    *made = *wanted;
    made->host.iface = connections->iface_count;
    made->host.aborted = &comm->aborted;
    const struct ferry_transport *transport = made->transport;
    int status = transport->check_default && !made->host.is_named ? transport->check_default() : FERRY_OK;
    if (status == FERRY_OK)
        status = transport->start(&made->host, &made->state);
    ferry_error_keep(&made->error, status);
    /* A mistaken name should not use up a place, and a shortage or a delay may pass. tcp has no fallback. */
    const bool is_worth_retrying =
        transport == &ferry_tcp_transport && (status == FERRY_ERR_SYSTEM || status == FERRY_ERR_LIMIT);
    if (status == FERRY_ERR_MEMORY || status == FERRY_ERR_TIMEOUT || is_worth_retrying ||
        (status != FERRY_OK && made->host.nic[0])) {
        free(made);
        return status;
    }
    ferry_log(FERRY_LOG_INFO, "rank %d %s %s: %s", comm->rank, status == FERRY_OK ? "uses" : "cannot use",
              made->transport->name,
              status == FERRY_OK ? ferry_network_description(made->state) : made->error.reason);
    *iface = connections->ifaces[made->host.iface] = made;
    connections->iface_count++;
    return FERRY_OK;
}

uint32_t ferry_iface_nic_count(const ferry_comm *comm, const struct ferry_transport *transport)
{
    const bool is_counted = comm->nic_count_is_for_tcp
                                ? transport == &ferry_tcp_transport
                                : (transport->capabilities & FERRY_CAP_NEAREST_NICS) != 0;
    return comm->options.nic_count != FERRY_AUTO || is_counted ? comm->nic_count : 1;
}

int ferry_iface_get(ferry_comm *comm, const struct ferry_transport *transport, bool is_named, const char *nic,
                    uint32_t number, struct ferry_iface **iface)
{
    struct ferry_iface wanted = {.transport = transport, .host = ferry_transport_host_of(comm)};
    if (nic && (!nic[0] || strlen(nic) >= sizeof(wanted.host.nic)))
        return ferry_fail(FERRY_ERR_ARGUMENT, "nic is \"%.40s\"; allowed: a name of 1 to %zu characters", nic,
                          sizeof(wanted.host.nic) - 1);
    if (ferry_choice_allows(comm->options.transport, transport) != FERRY_OK)
        return FERRY_ERR_UNSUPPORTED;
    snprintf(wanted.host.nic, sizeof(wanted.host.nic), "%s", nic ? nic : "");
    wanted.host.is_named = is_named && transport->check_default;
    wanted.host.nic_index = nic ? 0 : number % ferry_iface_nic_count(comm, transport);
    pthread_mutex_lock(&comm->connections->starting);
    *iface = find(comm->connections, &wanted);
    int status = *iface ? FERRY_OK : start(comm, &wanted, iface);
    pthread_mutex_unlock(&comm->connections->starting);
    return *iface ? ferry_error_raise(&(*iface)->error) : status;
}

/* ---- The end. The service thread makes the calls. ---- */

static int stop_all(ferry_comm *comm, int peer, const void *request, struct ferry_service_reply *reply)
{
    (void)peer, (void)request, (void)reply;
    for (unsigned i = 0; i < comm->connections->iface_count; i++)
        if (comm->connections->ifaces[i]->error.status == FERRY_OK)
            comm->connections->ifaces[i]->transport->stop(comm->connections->ifaces[i]->state);
    return FERRY_OK;
}

static int free_all(ferry_comm *comm, int peer, const void *request, struct ferry_service_reply *reply)
{
    (void)peer, (void)request, (void)reply;
    ferry_passive_eps_free(comm);
    for (unsigned i = 0; i < comm->connections->iface_count; i++) {
        struct ferry_iface *iface = comm->connections->ifaces[i];
        if (iface->error.status == FERRY_OK)
            iface->transport->network->destroy(iface->state);
        free(iface);
    }
    return FERRY_OK;
}

/* The request in hand may be starting the first iface. */
static int call_on_service(ferry_comm *comm, ferry_service_fn *call)
{
    const int status = ferry_service_drain(comm);
    if (comm->connections->iface_count == 0)
        return status;
    ferry_service_post(comm, call, comm->rank, NULL, 0);
    return ferry_service_drain(comm);
}

int ferry_transports_stop(ferry_comm *comm)
{
    const int status = call_on_service(comm, stop_all);
    for (int i = 0; i < FERRY_MAX_TRANSPORTS; i++)
        for (unsigned thread = 0; thread < comm->connections->mapped[i].started; thread++)
            if (ferry_transport_at(i)->stop)
                ferry_transport_at(i)->stop(comm->connections->mapped[i].states[thread]);
    return status;
}

int ferry_transports_free(ferry_comm *comm)
{
    struct ferry_connections *connections = comm->connections;
    for (int peer = 0; peer < comm->peer_count; peer++)
        ferry_connections_free_peer(comm, peer);
    free(connections->spare_indexes);
    for (int thread = 1; thread < FERRY_MAX_PROXY_THREADS && connections->streams[thread]; thread++)
        ferry_stream_destroy(comm->gpu, connections->streams[thread]);
    ferry_keys_forget_buffer(comm, NULL);
    return call_on_service(comm, free_all);
}
