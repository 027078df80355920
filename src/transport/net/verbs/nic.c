#include "transport/net/verbs/nic.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/text.h"

/* A page of its own: on old kernels, a forked child lacks the pages that are registered. */
static int make_scratch(struct ferry_verbs_nic *nic)
{
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    nic->scratch = aligned_alloc(page, page);
    if (!nic->scratch)
        return ferry_fail_memory("a NIC");
    *nic->scratch = (struct ferry_verbs_scratch){0, 0};
    return ferry_verbs_register_host(
        nic, nic->scratch, sizeof(*nic->scratch),
        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ, &nic->scratch_mr);
}

static int create_objects(struct ferry_verbs_nic *nic)
{
    const int events = nic->context->async_fd;
    const int flags = fcntl(events, F_GETFL);
    if (flags < 0 || fcntl(events, F_SETFL, flags | O_NONBLOCK) != 0)
        return ferry_ibv_fail(nic->port.name, "report events without blocking", errno);
    const int error = ferry_ibv.query_device(nic->context, &nic->limits);
    if (error != 0)
        return ferry_ibv_fail(nic->port.name, "be queried", error);
    nic->pd = ferry_ibv.alloc_pd(nic->context);
    if (!nic->pd)
        return ferry_ibv_fail(nic->port.name, "make a protection domain", errno);
    nic->idle_cq = ferry_ibv.create_cq(nic->context, 1, NULL, NULL, 0);
    if (!nic->idle_cq)
        return ferry_ibv_fail(nic->port.name, "make a completion queue", errno);
    return make_scratch(nic);
}

static void describe(struct ferry_verbs_nic *nic)
{
    char *text = nic->state.description;
    const size_t capacity = sizeof(nic->state.description);
    const struct ferry_verbs_port *port = &nic->port;
    snprintf(text, capacity, "%s, ", port->name);
    if (!port->is_roce)
        ferry_append(text, capacity, "LID %u, ", port->lid);
    ferry_verbs_show_gid(&port->gids[!port->gids[0].exists], text, capacity);
    ferry_append(text, capacity, ", MTU %u", ferry_verbs_mtu_bytes(port->mtu));
    if (nic->has_dmabuf || nic->has_peermem)
        ferry_append(text, capacity, ", GPU memory by %s", nic->has_dmabuf ? "dma-buf" : "peer memory");
    else if (nic->gpu >= 0)
        ferry_append(text, capacity, ", GPU memory staged (%s)", nic->no_gpu_direct.reason);
}

int ferry_verbs_start(const struct ferry_transport_host *host, void **state)
{
    int status = ferry_ibv_load();
    if (status != FERRY_OK)
        return status;
    struct ferry_verbs_nic *nic = calloc(1, sizeof(*nic));
    if (!nic)
        return ferry_fail_memory("a NIC");
    nic->options = *host->options;
    nic->iface = host->iface;
    nic->gpu = host->gpu;
    pthread_mutex_init(&nic->lock, NULL);
    status = ferry_verbs_choose_port(host, &nic->context, &nic->port);
    if (status == FERRY_OK)
        status = create_objects(nic);
    if (status != FERRY_OK) {
        ferry_verbs_destroy(nic);
        return status;
    }
    ferry_verbs_try_gpu_direct(nic, host);
    describe(nic);
    ferry_append(nic->state.rail, sizeof(nic->state.rail), "%s:%u", nic->context->device->name,
                 nic->port.number);
    *state = nic;
    return FERRY_OK;
}

/* Each event is acknowledged at once, or it would block its queue pair's destruction. */
void ferry_verbs_log_events(const struct ferry_verbs_nic *nic)
{
    struct ibv_async_event event;
    while (ferry_ibv.get_async_event(nic->context, &event) == 0) {
        const enum ibv_event_type type = event.event_type;
        ferry_ibv.ack_async_event(&event);
        ferry_log(FERRY_LOG_INFO, "verbs: %s has reported: %s", nic->port.name,
                  ferry_ibv.event_type_str(type));
    }
}

void ferry_verbs_destroy(void *state)
{
    struct ferry_verbs_nic *nic = state;
    if (nic->scratch_mr)
        ferry_ibv.dereg_mr(nic->scratch_mr);
    if (nic->idle_cq)
        ferry_ibv.destroy_cq(nic->idle_cq);
    if (nic->pd)
        ferry_ibv.dealloc_pd(nic->pd);
    if (nic->context)
        ferry_ibv.close_device(nic->context);
    pthread_mutex_destroy(&nic->lock);
    free(nic->scratch);
    free(nic);
}
