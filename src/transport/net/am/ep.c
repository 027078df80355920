/*
 * A context's endpoints, one for each peer address. UCX pairs the nth endpoint that each side makes to the
 * other, and libfabric wants an address only once, so all links and passive endpoints share one.
 */
#include <string.h>

#include "base/shortage.h"
#include "transport/net/am/internal.h"

void ferry_am_ep_fail(struct ferry_am_ep *ep, int status)
{
    ferry_error_keep(&ep->failure, status);
    atomic_store(&ep->has_failed, true);
}

static void close_if_open(struct ferry_am_ep *ep)
{
    const bool was_open = ep->is_open;
    ep->is_open = false;
    if (was_open)
        ep->ctx->iface->backend->close_ep(ep);
}

void ferry_am_ep_abort(struct ferry_am_ep *ep, int status)
{
    ferry_am_ep_fail(ep, status);
    close_if_open(ep);
}

/* Only this thread frees endpoints, so one that has left the list meanwhile still leads on. */
void ferry_am_eps_abort(struct ferry_am_ctx *ctx, const struct ferry_error *why)
{
    for (struct ferry_am_ep **place = &ctx->eps;;) {
        pthread_mutex_lock(&ctx->eps_lock);
        struct ferry_am_ep *ep = *place;
        pthread_mutex_unlock(&ctx->eps_lock);
        if (!ep)
            return;
        ferry_am_ep_abort(ep, ferry_error_raise(why));
        place = &ep->next;
    }
}

/* If the message cannot be sent, the poster's resend, its deadline or the endpoint's failure follows. */
bool ferry_am_ep_notify(struct ferry_am_ep *ep, const struct ferry_am_header *header, char *payload,
                        uint64_t bytes)
{
    const struct ferry_am_segment segment = {.local = payload, .bytes = bytes};
    return !ep->is_open || ep->ctx->is_stopped ||
           ep->ctx->iface->backend->send(ep, header, segment, NULL) != FERRY_AGAIN;
}

/* The target of a link may have replied by now, so only its log can have the cause of a failure. */
static void open_ep(struct ferry_deferred_call *call)
{
    struct ferry_am_ep *ep = FERRY_CONTAINER_OF(call, struct ferry_am_ep, opening);
    if (ep->failure.status != FERRY_OK)
        return;
    const int status = ep->ctx->iface->backend->open_ep(ep);
    ep->is_open = status == FERRY_OK;
    if (ep->is_open)
        return;
    ferry_am_ep_fail(ep, status);
    ferry_log(FERRY_LOG_WARN, "%s", ep->failure.reason);
}

static void close_and_free(struct ferry_deferred_call *call)
{
    struct ferry_am_ep *ep = FERRY_CONTAINER_OF(call, struct ferry_am_ep, closing);
    close_if_open(ep);
    ferry_emergency_free(ep);
}

/* From the emergency pool: if only one of two ranks has had an endpoint, UCX 1.13 can abort over their next
 * ones. */
static struct ferry_am_ep *add(struct ferry_am_ctx *ctx, int rank, struct ferry_packed address)
{
    const size_t bytes = ctx->iface->backend->ep_bytes;
    struct ferry_am_ep *ep = ferry_emergency_alloc(bytes + address.bytes);
    if (!ep)
        return NULL;
    memset(ep, 0, bytes);
    ep->ctx = ctx;
    ep->rank = rank;
    ep->address = memcpy((char *)ep + bytes, address.data, address.bytes);
    ep->address_bytes = address.bytes;
    ep->users = ctx->keeps_eps;
    ep->next = ctx->eps;
    ctx->eps = ep;
    ferry_progress_defer(&ctx->thread, &ep->opening, open_ep);
    return ep;
}

int ferry_am_ep_hold(struct ferry_am_ctx *ctx, int rank, struct ferry_packed address, struct ferry_am_ep **ep)
{
    pthread_mutex_lock(&ctx->eps_lock);
    struct ferry_am_ep *held = ctx->eps;
    while (held &&
           (held->address_bytes != address.bytes || memcmp(held->address, address.data, address.bytes) != 0 ||
            atomic_load(&held->has_failed)))
        held = held->next;
    held = held ? held : add(ctx, rank, address);
    if (held)
        held->users++;
    pthread_mutex_unlock(&ctx->eps_lock);
    if (!held)
        return ferry_fail_memory("an endpoint");
    /* The peer has just spoken, or is a new process at an old address. */
    atomic_store(&held->lost_ns, 0);
    atomic_store(&held->is_silent, false);
    *ep = held;
    return FERRY_OK;
}

/* The close is queued under the lock, so it comes before the next open to the same address. */
void ferry_am_ep_release(struct ferry_am_ep *ep)
{
    struct ferry_am_ctx *ctx = ep->ctx;
    struct ferry_am_ep **place = &ctx->eps;
    pthread_mutex_lock(&ctx->eps_lock);
    if (--ep->users == 0) {
        while (*place != ep)
            place = &(*place)->next;
        *place = ep->next;
        ferry_progress_defer(&ctx->thread, &ep->closing, close_and_free);
    }
    pthread_mutex_unlock(&ctx->eps_lock);
}
