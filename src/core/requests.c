#include "core/requests.h"

#include <assert.h>
#include <string.h>

#include "core/channel.h"
#include "core/peer_words.h"
#include "core/region.h"
#include "core/staging.h"

static const struct {
    ferry_serve_fn *serve;
    size_t bytes;
    bool builds; /* and so is refused after an abort */
} kinds[FERRY_REQUEST_KINDS] = {
    [FERRY_REQUEST_OPEN] = {ferry_serve_open, sizeof(struct ferry_open_request), true},
    [FERRY_REQUEST_CLOSE] = {ferry_serve_close, sizeof(uint32_t), false},
    [FERRY_NOTICE_FAILED] = {ferry_serve_failed, sizeof(struct ferry_failure_notice), false},
    [FERRY_REQUEST_ATTACH] = {ferry_serve_attach, sizeof(struct ferry_region_pair), true},
    [FERRY_NOTICE_DETACH] = {ferry_serve_detach, sizeof(struct ferry_region_pair), false},
    [FERRY_REQUEST_REVOKE] = {ferry_serve_revoke, sizeof(uint32_t), false},
    [FERRY_REQUEST_WORDS] = {ferry_serve_words, 0, true},
    [FERRY_REQUEST_SEGMENT] = {ferry_serve_segment, sizeof(struct ferry_segment_request), true},
    [FERRY_REQUEST_DESK] = {ferry_serve_desk, sizeof(struct ferry_desk_request), true},
    [FERRY_NOTICE_SIGNAL] = {ferry_serve_signal, sizeof(struct ferry_signal_notice), false},
    [FERRY_NOTICE_RECEIPT] = {ferry_serve_receipt, sizeof(uint32_t), false},
};

static int serve(void *context, const struct ferry_message *request, struct ferry_reply *reply)
{
    ferry_comm *comm = context;
    const int kind = request->header.code;
    if (kind < 0 || kind >= FERRY_REQUEST_KINDS || request->header.bytes != kinds[kind].bytes)
        return ferry_fail(FERRY_ERR_DENIED, "a request from rank %d is malformed", request->peer);
    if (kinds[kind].builds && atomic_load(&comm->proxy->aborted))
        return ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has aborted", comm->rank);
    ferry_proxy_lock(comm->proxy);
    ferry_proxy_heed_abort(comm->proxy);
    int status = kinds[kind].serve(comm, request->peer, request->data, reply);
    ferry_proxy_unlock(comm->proxy);
    if (comm->members[request->peer].info.node != comm->members[comm->rank].info.node)
        ferry_close(&reply->fd);
    return status;
}

static void peer_gone(void *context, int peer)
{
    ferry_comm *comm = context;
    ferry_proxy_lock(comm->proxy);
    ferry_proxy_heed_abort(comm->proxy);
    ferry_channels_lose_peer(comm, peer);
    ferry_proxy_end_staging(comm->proxy, peer,
                            ferry_fail(FERRY_ERR_PEER_GONE, "rank %d has exited or aborted", peer));
    ferry_proxy_unlock(comm->proxy);
}

struct ferry_mesh_service ferry_comm_service(ferry_comm *comm)
{
    return (struct ferry_mesh_service){serve, peer_gone, comm};
}

int ferry_request_end(ferry_comm *comm, int peer, enum ferry_request_kind kind, uint32_t id,
                      uint64_t deadline)
{
    const struct ferry_request request = {.kind = (int)kind, .data = &id, .bytes = sizeof(id)};
    int status = ferry_mesh_request(comm->mesh, peer, &request, deadline);
    return status == FERRY_ERR_PEER_GONE ? FERRY_OK : status;
}

int ferry_reply_with_buffer(struct ferry_reply *reply, const struct ferry_buffer *buffer)
{
    struct ferry_offer offer;
    static_assert(sizeof(offer) <= sizeof(reply->data), "an offer must fit in a reply");
    int status = ferry_memory_offer_buffer(buffer, &offer, &reply->fd);
    memcpy(reply->data, &offer, sizeof(offer));
    reply->bytes = sizeof(offer);
    return status;
}

int ferry_attach_buffer(const struct ferry_proxy_connection *connection, const struct ferry_offer *offer,
                        int fd, struct ferry_memory *memory)
{
    const struct ferry_supplier supplier = {fd, NULL};
    struct ferry_memory attached;
    if (offer->buffer.segments > 1)
        return ferry_fail(FERRY_ERR_DENIED, "the reply from rank %d is malformed", connection->peer);
    int status = connection->transport->attach(connection->link, offer, &supplier, &attached);
    if (status == FERRY_OK)
        *memory = attached;
    return status;
}

int ferry_request_memory(ferry_comm *comm, const struct ferry_proxy_connection *connection,
                         enum ferry_request_kind kind, const void *data, size_t bytes, uint64_t deadline,
                         struct ferry_memory *memory)
{
    struct ferry_offer offer;
    int fd = -1;
    const struct ferry_request request = {(int)kind, data, bytes, &offer, sizeof(offer), &fd};
    int status = ferry_mesh_request(comm->mesh, connection->peer, &request, deadline);
    if (status == FERRY_OK)
        status = ferry_attach_buffer(connection, &offer, fd, memory);
    ferry_close(&fd);
    return status;
}

void ferry_notify(ferry_comm *comm, int peer, enum ferry_request_kind kind, const void *data, size_t bytes)
{
    ferry_mesh_post(comm->mesh, peer, (struct ferry_header){FERRY_MESSAGE_NOTICE, (int)kind, 0, bytes}, data,
                    -1);
}
