#include "core/connection/iface.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/comm/locality.h"
#include "core/connection/wireup.h"

static struct ferry_iface *find(const struct ferry_ifaces *ifaces, const struct ferry_iface *wanted)
{
    for (unsigned i = 0; i < ifaces->count; i++) {
        struct ferry_iface *iface = ifaces->ifaces[i];
        if (iface->transport == wanted->transport && iface->host.nic_index == wanted->host.nic_index &&
            strcmp(iface->host.nic, wanted->host.nic) == 0)
            return iface;
    }
    return NULL;
}

static int start(ferry_comm *comm, const struct ferry_iface *wanted, struct ferry_iface **iface)
{
    struct ferry_ifaces *ifaces = &comm->ifaces;
    char text[FERRY_REASON_BYTES] = "";
    if (ifaces->count == FERRY_MAX_IFACES)
        return ferry_fail(FERRY_ERR_LIMIT, "a rank uses at most %d NICs, over all transports",
                          FERRY_MAX_IFACES);
    struct ferry_iface *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a NIC");
    *made = *wanted;
    made->host.iface = ifaces->count;
    made->host.aborted = &ifaces->aborted;
    int status = made->transport->start(&made->host, &made->state);
    ferry_error_keep(&made->error, status);
    /* A mistaken name should not use up a place, and a shortage or a delay may pass. */
    if (status == FERRY_ERR_MEMORY || status == FERRY_ERR_TIMEOUT ||
        (status != FERRY_OK && made->host.nic[0])) {
        free(made);
        return status;
    }
    if (status == FERRY_OK)
        made->transport->network->describe(made->state, text, sizeof(text));
    ferry_log(FERRY_LOG_INFO, "rank %d %s %s: %s", comm->rank, status == FERRY_OK ? "uses" : "cannot use",
              made->transport->name, status == FERRY_OK ? text : made->error.reason);
    *iface = ifaces->ifaces[made->host.iface] = made;
    ifaces->count++;
    return FERRY_OK;
}

int ferry_iface_get(ferry_comm *comm, const struct ferry_transport *transport, const char *nic,
                    uint32_t number, struct ferry_iface **iface)
{
    struct ferry_iface wanted = {.transport = transport, .host = ferry_transport_host_of(comm)};
    if (nic && (!nic[0] || strlen(nic) >= sizeof(wanted.host.nic)))
        return ferry_fail(FERRY_ERR_ARGUMENT, "nic is \"%.40s\"; allowed: a name of 1 to %zu characters", nic,
                          sizeof(wanted.host.nic) - 1);
    snprintf(wanted.host.nic, sizeof(wanted.host.nic), "%s", nic ? nic : "");
    wanted.host.nic_index = nic ? 0 : number % (uint32_t)comm->options.nic_count;
    pthread_mutex_lock(&comm->ifaces.starting);
    *iface = find(&comm->ifaces, &wanted);
    int status = *iface ? FERRY_OK : start(comm, &wanted, iface);
    pthread_mutex_unlock(&comm->ifaces.starting);
    return *iface ? ferry_error_raise(&(*iface)->error) : status;
}

/* ---- The end. The service thread makes the calls. ---- */

static int stop_all(ferry_comm *comm, int peer, const void *request, struct ferry_service_reply *reply)
{
    (void)peer, (void)request, (void)reply;
    for (unsigned i = 0; i < comm->ifaces.count; i++)
        if (comm->ifaces.ifaces[i]->error.status == FERRY_OK)
            comm->ifaces.ifaces[i]->transport->stop(comm->ifaces.ifaces[i]->state);
    return FERRY_OK;
}

static int free_all(ferry_comm *comm, int peer, const void *request, struct ferry_service_reply *reply)
{
    (void)peer, (void)request, (void)reply;
    ferry_passive_eps_free(comm);
    for (unsigned i = 0; i < comm->ifaces.count; i++) {
        struct ferry_iface *iface = comm->ifaces.ifaces[i];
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
    if (comm->ifaces.count == 0)
        return status;
    ferry_service_post(comm, call, comm->rank, NULL, 0);
    return ferry_service_drain(comm);
}

int ferry_ifaces_stop(ferry_comm *comm)
{
    return call_on_service(comm, stop_all);
}

int ferry_ifaces_free(ferry_comm *comm)
{
    ferry_keys_forget_buffer(comm, NULL);
    return call_on_service(comm, free_all);
}
