#include <stdlib.h>

#include "core/state/comm.h"

void *ferry_comm_add_part(ferry_comm *comm, const struct ferry_request_handler *handlers, size_t bytes,
                          size_t peer_bytes)
{
    for (; handlers->serve || handlers->serve_slowly; handlers++)
        comm->handlers[handlers->kind] = handlers;
    return calloc(1, bytes + (size_t)(comm->size + FERRY_MAX_ADDED_PEERS) * peer_bytes);
}

int ferry_status_for_peer(const ferry_comm *comm, int status)
{
    return status == FERRY_ERR_ABORTED ? ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has aborted", comm->rank)
                                       : status;
}

/*
 * A rank that has aborted may keep its views until after a shrink, for which it needs the peer. So it keeps
 * the peer's teardown waiting only for a grace period, which requests that follow each other share.
 */
static int defer_or_refuse(ferry_comm *comm, int peer, int kind)
{
    struct ferry_peer *peer_state = &comm->peers[peer];
    /* A peer that has aborted has a short deadline of its own. But a drop only looks like an abort. */
    if (!atomic_load(&comm->proxy->aborted) || (peer_state->has_aborted && kind != FERRY_REQUEST_DROP))
        return FERRY_AGAIN;
    const uint64_t now = ferry_now_ns();
    if (now - peer_state->last_deferred_ns > FERRY_AFTER_ABORT_NS)
        peer_state->first_deferred_ns = now;
    peer_state->last_deferred_ns = now;
    if (now - peer_state->first_deferred_ns < FERRY_AFTER_ABORT_NS)
        return FERRY_AGAIN;
    return ferry_fail(FERRY_ERR_REMOTE, "it may still write");
}

int ferry_requests_serve(void *context, const struct ferry_message *request, struct ferry_reply *reply)
{
    ferry_comm *comm = context;
    const int kind = request->header.code;
    const struct ferry_request_handler *handler =
        kind >= 0 && kind < FERRY_REQUEST_KINDS ? comm->handlers[kind] : NULL;
    if (!handler || request->header.bytes != handler->bytes)
        return ferry_fail(FERRY_ERR_DENIED, "a request from rank %d is malformed", request->peer);
    if (handler->sets_up && atomic_load(&comm->proxy->aborted))
        return ferry_status_for_peer(comm, FERRY_ERR_ABORTED);
    if (handler->sets_up && !ferry_peer_is_present(comm, request->peer))
        return ferry_fail(FERRY_ERR_PEER_GONE, "the peer has dropped this rank");
    if (handler->serve_slowly)
        return ferry_service_take(comm, handler->serve_slowly, request);
    if (handler->is_unlocked)
        return handler->serve(comm, request->peer, request->data, reply);
    ferry_proxy_lock(comm->proxy);
    ferry_proxy_handle_abort(comm->proxy);
    int status = handler->serve(comm, request->peer, request->data, reply);
    ferry_proxy_unlock(comm->proxy);
    if (!ferry_is_on_this_node(comm, request->peer))
        ferry_close(&reply->fd);
    return status == FERRY_AGAIN ? defer_or_refuse(comm, request->peer, kind) : status;
}

void ferry_notify(ferry_comm *comm, int peer, enum ferry_request_kind kind, const void *data, size_t bytes)
{
    ferry_oob_post(comm->oob, peer, (struct ferry_header){FERRY_MESSAGE_NOTICE, (int)kind, 0, bytes}, data,
                   -1);
}
