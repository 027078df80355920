#include "core/connection/iface.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/comm/locality.h"
#include "core/connection/wireup.h"

static struct ferry_rail *find(const struct ferry_rails *rails, const struct ferry_rail *wanted)
{
    for (unsigned i = 0; i < rails->count; i++) {
        struct ferry_rail *rail = rails->rails[i];
        if (rail->transport == wanted->transport && rail->host.nic_index == wanted->host.nic_index &&
            strcmp(rail->host.nic, wanted->host.nic) == 0)
            return rail;
    }
    return NULL;
}

static int start(ferry_comm *comm, const struct ferry_rail *wanted, struct ferry_rail **rail)
{
    struct ferry_rails *rails = &comm->rails;
    char text[FERRY_REASON_BYTES] = "";
    if (rails->count == FERRY_MAX_RAILS)
        return ferry_fail(FERRY_ERR_LIMIT, "a rank uses at most %d NICs, over all transports",
                          FERRY_MAX_RAILS);
    struct ferry_rail *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a NIC");
    *made = *wanted;
    made->host.rail = rails->count;
    made->host.aborted = &rails->aborted;
    int status = made->transport->start(&made->host, &made->state);
    ferry_outcome_keep(&made->outcome, status);
    /* A mistaken name should not use up a place, and a shortage or a delay may pass. */
    if (status == FERRY_ERR_MEMORY || status == FERRY_ERR_TIMEOUT ||
        (status != FERRY_OK && made->host.nic[0])) {
        free(made);
        return status;
    }
    if (status == FERRY_OK)
        made->transport->network->describe(made->state, text, sizeof(text));
    ferry_log(FERRY_LOG_INFO, "rank %d %s %s: %s", comm->rank, status == FERRY_OK ? "uses" : "cannot use",
              made->transport->name, status == FERRY_OK ? text : made->outcome.reason);
    *rail = rails->rails[made->host.rail] = made;
    rails->count++;
    return FERRY_OK;
}

int ferry_rail_get(ferry_comm *comm, const struct ferry_transport *transport, const char *nic,
                   uint32_t number, struct ferry_rail **rail)
{
    struct ferry_rail wanted = {.transport = transport, .host = ferry_member_host(comm)};
    if (nic && (!nic[0] || strlen(nic) >= sizeof(wanted.host.nic)))
        return ferry_fail(FERRY_ERR_ARGUMENT, "nic is \"%.40s\"; allowed: a name of 1 to %zu characters", nic,
                          sizeof(wanted.host.nic) - 1);
    snprintf(wanted.host.nic, sizeof(wanted.host.nic), "%s", nic ? nic : "");
    wanted.host.nic_index = nic ? 0 : number % (uint32_t)comm->options.nic_count;
    pthread_mutex_lock(&comm->rails.starting);
    *rail = find(&comm->rails, &wanted);
    int status = *rail ? FERRY_OK : start(comm, &wanted, rail);
    pthread_mutex_unlock(&comm->rails.starting);
    return *rail ? ferry_outcome_raise(&(*rail)->outcome) : status;
}

/* ---- The end. The clerk makes the calls. ---- */

static int stop_all(ferry_comm *comm, int peer, const void *request, struct ferry_slow_reply *reply)
{
    (void)peer, (void)request, (void)reply;
    for (unsigned i = 0; i < comm->rails.count; i++)
        if (comm->rails.rails[i]->outcome.status == FERRY_OK)
            comm->rails.rails[i]->transport->stop(comm->rails.rails[i]->state);
    return FERRY_OK;
}

static int free_all(ferry_comm *comm, int peer, const void *request, struct ferry_slow_reply *reply)
{
    (void)peer, (void)request, (void)reply;
    ferry_acceptors_free(comm);
    for (unsigned i = 0; i < comm->rails.count; i++) {
        struct ferry_rail *rail = comm->rails.rails[i];
        if (rail->outcome.status == FERRY_OK)
            rail->transport->network->destroy(rail->state);
        free(rail);
    }
    return FERRY_OK;
}

/* The request in hand may be starting the first rail. */
static int call_on_clerk(ferry_comm *comm, ferry_slow_fn *call)
{
    const int status = ferry_clerk_drain(comm);
    if (comm->rails.count == 0)
        return status;
    ferry_clerk_post(comm, call, comm->rank, NULL, 0);
    return ferry_clerk_drain(comm);
}

int ferry_rails_stop(ferry_comm *comm)
{
    return call_on_clerk(comm, stop_all);
}

int ferry_rails_free(ferry_comm *comm)
{
    ferry_keys_forget_buffer(comm, NULL);
    return call_on_clerk(comm, free_all);
}
