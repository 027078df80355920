#include "transport/net/ucx/ep.h"

#include <string.h>

#include "base/shortage.h"

static void note_failure(struct ferry_ucx_wire *wire, int status)
{
    ferry_error_keep(&wire->failure, status);
    atomic_store(&wire->failed, true);
}

/* UCX calls it from progress, where the endpoint may not be closed. */
static void on_error(void *argument, ucp_ep_h endpoint, ucs_status_t status)
{
    struct ferry_ucx_wire *wire = argument;
    (void)endpoint;
    ferry_ucx_set_error(status, "the connection to rank %d over %s has failed", wire->peer,
                        wire->worker->context.devices);
    note_failure(wire, FERRY_ERR_PEER_GONE);
}

static void open_endpoint(struct ferry_ucx_wire *wire)
{
    const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                  UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                    .address = (const ucp_address_t *)wire->address,
                                    .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                    .err_handler = {on_error, wire}};
    const ucs_status_t status = ferry_ucp.ep_create(wire->worker->handle, &params, &wire->endpoint);
    if (status == UCS_OK)
        return;
    wire->endpoint = NULL;
    note_failure(wire, ferry_ucx_fail(status, "cannot reach rank %d over %s (FERRY_NIC chooses the device)",
                                      wire->peer, wire->worker->context.devices));
}

/* By force, which needs no peer. Whatever was to land has been flushed. */
static void close_endpoint(struct ferry_ucx_wire *wire)
{
    const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                        .flags = UCP_EP_CLOSE_FLAG_FORCE};
    if (wire->worker->office.debt.endpoint == wire->endpoint)
        ferry_ucx_mail_settle(&wire->worker->office.debt, true);
    void *request = ferry_ucp.ep_close_nbx(wire->endpoint, &params);
    if (UCS_PTR_IS_PTR(request))
        ferry_ucp.request_free(request);
    if (wire->connecting)
        ferry_ucp.request_free(wire->connecting);
    wire->endpoint = NULL;
    wire->connecting = NULL;
}

bool ferry_ucx_wire_tend(struct ferry_ucx_wire *wire)
{
    if (wire->failure.status == FERRY_OK && !wire->endpoint)
        open_endpoint(wire);
    if (wire->failure.status != FERRY_OK && wire->endpoint)
        close_endpoint(wire);
    return wire->failure.status == FERRY_OK;
}

bool ferry_ucx_wire_is_connected(struct ferry_ucx_wire *wire)
{
    static const ucp_request_param_t plain = {.op_attr_mask = 0};
    if (wire->is_connected)
        return true;
    void *flush = wire->connecting ? wire->connecting : ferry_ucp.ep_flush_nbx(wire->endpoint, &plain);
    const ucs_status_t status =
        UCS_PTR_IS_PTR(flush) ? ferry_ucp.request_check_status(flush) : UCS_PTR_STATUS(flush);
    wire->connecting = status == UCS_INPROGRESS ? flush : NULL;
    if (UCS_PTR_IS_PTR(flush) && !wire->connecting)
        ferry_ucp.request_free(flush);
    if (UCS_STATUS_IS_ERR(status))
        on_error(wire, wire->endpoint, status);
    wire->is_connected = status == UCS_OK;
    return wire->is_connected;
}

void ferry_ucx_wire_cut(struct ferry_ucx_wire *wire, int status)
{
    note_failure(wire, status);
    ferry_ucx_wire_tend(wire);
}

/* Only this thread frees wires, so one that has been unlisted meanwhile still leads on. */
void ferry_ucx_wire_cut_all(struct ferry_ucx_worker *worker, const struct ferry_error *why)
{
    for (struct ferry_ucx_wire **place = &worker->wires;;) {
        pthread_mutex_lock(&worker->thread.lock);
        struct ferry_ucx_wire *wire = *place;
        pthread_mutex_unlock(&worker->thread.lock);
        if (!wire)
            return;
        ferry_ucx_wire_cut(wire, ferry_error_raise(why));
        place = &wire->next;
    }
}

/* A passive endpoint has answered by now, so only the log can have the cause. Its poster sees a broken link.
 */
static void begin(struct ferry_deferred_call *chore)
{
    struct ferry_ucx_wire *wire = FERRY_CONTAINER_OF(chore, struct ferry_ucx_wire, opening);
    if (!ferry_ucx_wire_tend(wire))
        ferry_log(FERRY_LOG_WARN, "ucx: %s", wire->failure.reason);
}

static void end(struct ferry_deferred_call *chore)
{
    struct ferry_ucx_wire *wire = FERRY_CONTAINER_OF(chore, struct ferry_ucx_wire, ending);
    if (wire->endpoint)
        close_endpoint(wire);
    ferry_emergency_free(wire);
}

static struct ferry_ucx_wire *find(const struct ferry_ucx_worker *worker, const void *address, size_t bytes)
{
    struct ferry_ucx_wire *wire = worker->wires;
    while (wire && (wire->address_bytes != bytes || memcmp(wire->address, address, bytes) != 0 ||
                    atomic_load(&wire->failed)))
        wire = wire->next;
    return wire;
}

static struct ferry_ucx_wire *add(struct ferry_ucx_worker *worker, int peer, const void *address,
                                  size_t bytes)
{
    /* If only one of two ranks has had an endpoint, UCX 1.13 can fail an assertion over their next ones. */
    struct ferry_ucx_wire *wire = ferry_emergency_alloc(sizeof(*wire) + bytes);
    if (!wire)
        return NULL;
    memset(wire, 0, sizeof(*wire));
    wire->worker = worker;
    wire->peer = peer;
    wire->address_bytes = bytes;
    memcpy(wire->address, address, bytes);
    wire->next = worker->wires;
    worker->wires = wire;
    return wire;
}

int ferry_ucx_wire_hold(struct ferry_ucx_worker *worker, int peer, const void *address, size_t bytes,
                        struct ferry_ucx_wire **wire)
{
    pthread_mutex_lock(&worker->thread.lock);
    struct ferry_ucx_wire *held = find(worker, address, bytes);
    if (!held)
        held = add(worker, peer, address, bytes);
    const bool is_new = held && held->users++ == 0;
    pthread_mutex_unlock(&worker->thread.lock);
    if (!held)
        return ferry_fail_memory("a UCX endpoint");
    if (is_new)
        ferry_progress_defer(&worker->thread, &held->opening, begin);
    *wire = held;
    return FERRY_OK;
}

void ferry_ucx_wire_release(struct ferry_ucx_wire *wire)
{
    struct ferry_ucx_worker *worker = wire->worker;
    struct ferry_ucx_wire **place = &worker->wires;
    pthread_mutex_lock(&worker->thread.lock);
    const bool was_last = --wire->users == 0;
    while (was_last && *place != wire)
        place = &(*place)->next;
    if (was_last)
        *place = wire->next;
    pthread_mutex_unlock(&worker->thread.lock);
    if (was_last)
        ferry_progress_defer(&worker->thread, &wire->ending, end);
}
