#include "core/channel/peer_words.h"

int ferry_peer_slot_map(ferry_comm *comm, struct ferry_connection *connection,
                        const struct ferry_open_reply *reply, int fd, uint64_t deadline,
                        struct ferry_signal_word *slot)
{
    if (reply->slot / FERRY_SYNC_SLOTS_PER_CHUNK >= FERRY_MAX_CHUNKS)
        return ferry_fail(FERRY_ERR_DENIED, "the reply from rank %d is malformed", connection->proxy.peer);
    struct ferry_memory *chunk = &connection->chunks[reply->slot / FERRY_SYNC_SLOTS_PER_CHUNK];
    int status = chunk->base
                     ? FERRY_OK
                     : ferry_connection_attach_buffer(comm, connection, &reply->chunk, fd,
                                                      FERRY_SYNC_SLOTS_PER_CHUNK * FERRY_SYNC_SLOT_BYTES,
                                                      deadline, chunk);
    if (status == FERRY_OK) {
        slot->memory = chunk;
        slot->offset = (uint64_t)(reply->slot % FERRY_SYNC_SLOTS_PER_CHUNK) * FERRY_SYNC_SLOT_BYTES;
    }
    return status;
}

int ferry_peer_gpu_words_map(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline)
{
    struct ferry_memory words = {.base = NULL};
    if (connection->gpu_words.base)
        return FERRY_OK;
    int status = ferry_connection_request_buffer(comm, connection, FERRY_REQUEST_WORDS, NULL, 0,
                                                 FERRY_GPU_WORDS_BYTES, deadline, &words);
    /* The control thread reads them. */
    ferry_proxy_lock(comm->proxy);
    connection->gpu_words = words;
    ferry_proxy_unlock(comm->proxy);
    return status;
}

int ferry_serve_words(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    (void)peer;
    (void)request;
    if (!comm->gpu_words)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "rank %d has no GPU", comm->rank);
    return ferry_reply_with_buffer(reply, comm->gpu_words);
}
