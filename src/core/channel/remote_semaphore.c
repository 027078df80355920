/* Finding the peer's words of a semaphore, which this rank's signals go to. */
#include "core/channel/channel.h"

static int map_slot(ferry_comm *comm, struct ferry_connection *connection,
                    const struct ferry_open_reply *reply, int fd, uint64_t deadline,
                    struct ferry_signal_word *word)
{
    struct ferry_memory *chunk = &connection->chunks[reply->slot / FERRY_SYNC_SLOTS_PER_CHUNK];
    word->memory = chunk;
    word->offset = (uint64_t)(reply->slot % FERRY_SYNC_SLOTS_PER_CHUNK) * FERRY_SYNC_SLOT_BYTES;
    return chunk->base ? FERRY_OK
                       : ferry_connection_attach_buffer(comm, connection, &reply->chunk, fd,
                                                        FERRY_SYNC_CHUNK_BYTES, deadline, chunk);
}

int ferry_semaphores_resume(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline)
{
    struct ferry_memory words;
    if (!ferry_needs_reattaching(&connection->gpu_words))
        return FERRY_OK;
    const int status = ferry_connection_request_buffer(comm, connection, FERRY_REQUEST_WORDS, NULL, 0,
                                                       FERRY_GPU_WORDS_BYTES, deadline, &words);
    return status == FERRY_OK
               ? ferry_connection_reattach(comm, &connection->proxy, &connection->gpu_words, words)
               : status;
}

static void map_behind_words(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline)
{
    const int peer = connection->proxy.peer;
    if (connection->asked_for_words || comm->peer_infos[peer].info.gpu < 0 ||
        !(connection->proxy.transport->capabilities & FERRY_CAP_ORDERED))
        return;
    connection->asked_for_words = true;
    if (ferry_connection_attach_words(comm, connection, deadline) != FERRY_OK)
        ferry_log(FERRY_LOG_INFO, "signals to the kernels of rank %d go through host memory: %s", peer,
                  ferry_last_error());
}

/* Once both ranks have opened, signals may follow their puts. Until then they wait for them. */
static void find_behind_word(struct ferry_semaphore *semaphore)
{
    const struct ferry_connection *connection = semaphore->connection;
    const struct ferry_signal_word *gauge = &semaphore->at_peer.gauge;
    struct ferry_signal_word *behind = &semaphore->at_peer.behind;
    if (semaphore->at_peer.follows_to_gauge)
        return;
    /* The word must be on the link of the puts, which between trays does not reach host memory. */
    if (connection && semaphore->peers_waiter == FERRY_SIDE_HOST && !connection->proxy.network) {
        behind->memory = gauge->memory;
        behind->offset = gauge->offset + offsetof(struct ferry_arrivals, behind);
    } else if (connection && semaphore->peers_waiter == FERRY_SIDE_KERNEL && connection->gpu_words.base) {
        behind->memory = &connection->gpu_words;
        behind->offset = ferry_behind_words_offset(semaphore->peers_slot);
    } else if (connection && semaphore->peers_waiter == FERRY_SIDE_KERNEL && gauge->memory &&
               connection->proxy.transport->network) {
        semaphore->at_peer.follows_to_gauge = true;
    }
}

void ferry_semaphore_learn_waiter(struct ferry_semaphore *semaphore, enum ferry_side peers_waiter)
{
    semaphore->peers_waiter = peers_waiter;
    find_behind_word(semaphore);
}

int ferry_semaphore_connect(ferry_comm *comm, struct ferry_semaphore *semaphore,
                            struct ferry_connection *connection, const struct ferry_open_reply *reply, int fd,
                            uint64_t deadline)
{
    const bool is_on_gpu = semaphore->maps_for == FERRY_SIDE_KERNEL;
    struct ferry_signal_word gauge = {NULL, 0, 0};
    int status = FERRY_OK;
    if (semaphore->connection)
        return FERRY_OK;
    if (reply->slot >= FERRY_GPU_WORDS)
        return ferry_fail(FERRY_ERR_DENIED, "the reply from rank %d is malformed", semaphore->peer);
    if (is_on_gpu) {
        gauge = (struct ferry_signal_word){&connection->gpu_words, ferry_memory_word_offset(reply->slot), 0};
        status = ferry_connection_attach_words(comm, connection, deadline);
    } else {
        struct ferry_connection *network = ferry_connection_network(connection);
        status = map_slot(comm, network ? network : connection, reply, fd, deadline, &gauge);
    }
    if (status != FERRY_OK)
        return status;
    if (!semaphore->maps_for)
        map_behind_words(comm, connection, deadline);

    ferry_proxy_lock(comm->proxy);
    semaphore->connection = connection;
    semaphore->peers_slot = reply->slot;
    semaphore->at_peer.gauge.memory = gauge.memory;
    semaphore->at_peer.gauge.offset = gauge.offset;
    find_behind_word(semaphore);
    ferry_proxy_unlock(comm->proxy);
    return FERRY_OK;
}
