#include "core/state/requests.h"

#include <assert.h>
#include <string.h>

#include "core/bootstrap/allgather.h"
#include "core/channel/channel.h"
#include "core/channel/peer_words.h"
#include "core/comm/added_peers.h"
#include "core/comm/commit.h"
#include "core/connection/select.h"
#include "core/connection/wireup.h"
#include "core/observe/snapshot.h"
#include "core/observe/trace.h"
#include "core/region/region.h"
#include "core/staging/staging.h"
#include "core/team/team.h"

static const struct {
    ferry_serve_fn *serve;
    size_t bytes;
    bool builds;                    /* and so is refused after an abort */
    ferry_service_fn *serve_slowly; /* in place of the first */
} kinds[FERRY_REQUEST_KINDS] = {
    [FERRY_REQUEST_OPEN] = {ferry_serve_open, sizeof(struct ferry_open_request), true, NULL},
    [FERRY_REQUEST_CLOSE] = {ferry_serve_close, sizeof(uint32_t), false, NULL},
    [FERRY_NOTICE_FAILED] = {ferry_serve_failed, sizeof(struct ferry_failure_notice), false, NULL},
    [FERRY_REQUEST_ATTACH] = {ferry_serve_attach, sizeof(struct ferry_region_pair), true, NULL},
    [FERRY_NOTICE_DETACH] = {ferry_serve_detach, sizeof(struct ferry_region_pair), false, NULL},
    [FERRY_REQUEST_REVOKE] = {ferry_serve_revoke, sizeof(uint32_t), false, NULL},
    [FERRY_REQUEST_WORDS] = {ferry_serve_words, 0, true, NULL},
    [FERRY_REQUEST_SEGMENT] = {ferry_serve_segment, sizeof(struct ferry_segment_request), true, NULL},
    [FERRY_REQUEST_STAGING] = {NULL, sizeof(struct ferry_staging_request), true, ferry_serve_staging},
    [FERRY_REQUEST_CONNECT] = {NULL, sizeof(struct ferry_connect_request), true, ferry_serve_connect},
    [FERRY_REQUEST_DISMISS] = {NULL, sizeof(uint32_t), false, ferry_serve_dismiss},
    [FERRY_NOTICE_BROKEN] = {NULL, sizeof(uint32_t), false, ferry_serve_broken},
    [FERRY_REQUEST_KEY] = {NULL, sizeof(struct ferry_key_request), true, ferry_serve_key},
    [FERRY_NOTICE_UNUSABLE] = {ferry_serve_unusable, sizeof(struct ferry_unusable_notice), false, NULL},
    [FERRY_REQUEST_DROP] = {ferry_serve_drop, 0, false, NULL},
    [FERRY_REQUEST_COMMIT] = {ferry_serve_commit, sizeof(uint32_t), false, NULL},
    [FERRY_REQUEST_RECEIVED] = {ferry_serve_received, 0, false, NULL},
    [FERRY_REQUEST_WAIT_STATUS] = {ferry_serve_wait_status, sizeof(uint32_t), false, NULL},
    [FERRY_REQUEST_CLOCK] = {ferry_serve_clock, 0, false, NULL},
    [FERRY_NOTICE_SIGNAL] = {ferry_serve_signal, sizeof(struct ferry_signal_notice), false, NULL},
    [FERRY_NOTICE_LOSS] = {ferry_serve_loss, sizeof(struct ferry_loss_notice), false, NULL},
    [FERRY_NOTICE_SIGNAL_ACK] = {ferry_serve_signal_ack, sizeof(uint32_t), false, NULL},
};

size_t ferry_request_bytes(int kind)
{
    return kind >= 0 && kind < FERRY_REQUEST_KINDS ? kinds[kind].bytes : 0;
}

/* And so is answered even while a handler blocks the proxy. */
static bool only_looks(int kind)
{
    return kind == FERRY_REQUEST_COMMIT || kind == FERRY_REQUEST_RECEIVED ||
           kind == FERRY_REQUEST_WAIT_STATUS || kind == FERRY_REQUEST_CLOCK;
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

static int serve(void *context, const struct ferry_message *request, struct ferry_reply *reply)
{
    ferry_comm *comm = context;
    const int kind = request->header.code;
    if (kind < 0 || kind >= FERRY_REQUEST_KINDS || request->header.bytes != ferry_request_bytes(kind))
        return ferry_fail(FERRY_ERR_DENIED, "a request from rank %d is malformed", request->peer);
    if (kinds[kind].builds && atomic_load(&comm->proxy->aborted))
        return ferry_status_for_peer(comm, FERRY_ERR_ABORTED);
    if (kinds[kind].builds && !ferry_peer_is_present(comm, request->peer))
        return ferry_fail(FERRY_ERR_PEER_GONE, "the peer has dropped this rank");
    if (kinds[kind].serve_slowly)
        return ferry_service_take(comm, kinds[kind].serve_slowly, request);
    if (only_looks(kind))
        return kinds[kind].serve(comm, request->peer, request->data, reply);
    ferry_proxy_lock(comm->proxy);
    ferry_proxy_handle_abort(comm->proxy);
    int status = kinds[kind].serve(comm, request->peer, request->data, reply);
    ferry_proxy_unlock(comm->proxy);
    if (!ferry_is_on_this_node(comm, request->peer))
        ferry_close(&reply->fd);
    return status == FERRY_AGAIN ? defer_or_refuse(comm, request->peer, kind) : status;
}

static void peer_gone(void *context, int peer, bool has_hung_up)
{
    ferry_comm *comm = context;
    *(has_hung_up ? &comm->peers[peer].has_hung_up : &comm->peers[peer].has_aborted) = true;
    ferry_teams_lose(comm, peer, FERRY_ERR_PEER_GONE);
    ferry_oob_fail_early(comm->oob, peer);
    ferry_proxy_lock(comm->proxy);
    ferry_proxy_handle_abort(comm->proxy);
    ferry_channels_lose_peer(comm, peer);
    /* One that has only aborted still lets ops land. */
    if (has_hung_up)
        ferry_connections_abort_link(comm, peer);
    ferry_proxy_end_staging(
        comm->proxy, peer,
        ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has %s", peer, ferry_peer_gone_text(comm, peer)));
    ferry_proxy_unlock(comm->proxy);
}

struct ferry_oob_callbacks ferry_comm_oob_callbacks(ferry_comm *comm)
{
    return (struct ferry_oob_callbacks){serve, peer_gone, comm};
}

int ferry_request_end(ferry_comm *comm, int peer, enum ferry_request_kind kind, uint32_t id,
                      uint64_t deadline, bool *has_gone)
{
    const struct ferry_request request = {.kind = (int)kind, .data = &id, .bytes = kinds[kind].bytes};
    int status = ferry_oob_request(comm->oob, peer, &request, deadline);
    if (has_gone)
        *has_gone = status == FERRY_ERR_PEER_GONE;
    if (status == FERRY_ERR_REMOTE)
        return ferry_fail(
            FERRY_ERR_PEER_GONE,
            "%s %d has aborted, and still has memory of this rank mapped, or puts to it that do not land",
            ferry_is_added_peer(comm, peer) ? "peer" : "rank", peer);
    /* What it sent before it went may still be on the wire, and must not land after this. */
    return status == FERRY_ERR_PEER_GONE ? ferry_passive_eps_shut_out(comm, peer, deadline) : status;
}

int ferry_reply_with_buffer(struct ferry_reply *reply, const struct ferry_buffer *buffer)
{
    struct ferry_mem_handle mem_handle;
    static_assert(sizeof(mem_handle) <= sizeof(reply->data), "an offer must fit in a reply");
    int status = ferry_memory_export_buffer(buffer, &mem_handle, &reply->fd);
    memcpy(reply->data, &mem_handle, sizeof(mem_handle));
    reply->bytes = sizeof(mem_handle);
    return status;
}

void ferry_notify(ferry_comm *comm, int peer, enum ferry_request_kind kind, const void *data, size_t bytes)
{
    ferry_oob_post(comm->oob, peer, (struct ferry_header){FERRY_MESSAGE_NOTICE, (int)kind, 0, bytes}, data,
                   -1);
}
