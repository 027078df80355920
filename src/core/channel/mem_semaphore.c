#include "core/channel/mem_semaphore.h"

#include <stdlib.h>

#include "core/channel/peer_words.h"

static void push(struct ferry_tally **stack, struct ferry_tally *tally)
{
    tally->next_spare = *stack;
    *stack = tally;
}

static struct ferry_tally *pop(struct ferry_tally **stack)
{
    struct ferry_tally *tally = *stack;
    if (tally)
        *stack = tally->next_spare;
    return tally;
}

static uint64_t *gpu_word(char *gpu_words, uint32_t index)
{
    return (uint64_t *)(gpu_words + FERRY_BEHIND_WORDS_BYTES + (size_t)index * FERRY_TALLY_WORD_BYTES);
}

static int take_word(ferry_comm *comm, struct ferry_tally *tally)
{
    if (tally->side == FERRY_SIDE_HOST) {
        int status = ferry_sync_pool_take(&comm->signal_slots, &tally->arrived);
        if (status == FERRY_OK)
            *(uint64_t *)tally->arrived.address = 0;
        return status;
    }
    if (!comm->gpu_words)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "side is FERRY_SIDE_KERNEL, but rank %d has no GPU",
                          comm->rank);
    if (comm->tallies.fresh == FERRY_TALLY_WORDS)
        return ferry_fail(FERRY_ERR_LIMIT, "rank %d has no room for another memory channel", comm->rank);
    tally->arrived.index = comm->tallies.fresh++;
    tally->arrived.address = gpu_word(comm->gpu_words->base, tally->arrived.index);
    return FERRY_OK;
}

int ferry_tally_create(ferry_comm *comm, enum ferry_side side, struct ferry_tally **tally)
{
    *tally = side == FERRY_SIDE_KERNEL ? pop(&comm->tallies.zeroed) : NULL;
    if (*tally)
        return FERRY_OK;
    struct ferry_tally *made = calloc(1, sizeof(*made));
    if (!made)
        return ferry_fail_memory("a semaphore");
    made->side = side;
    int status = take_word(comm, made);
    if (status == FERRY_OK)
        *tally = made;
    else
        free(made);
    return status;
}

static struct ferry_sync_pool *consumers_slots(ferry_comm *comm, const struct ferry_tally *tally)
{
    return tally->side == FERRY_SIDE_KERNEL ? &comm->gpu_slots : &comm->host_slots;
}

void ferry_tally_unprepare(ferry_comm *comm, struct ferry_tally *tally)
{
    ferry_sync_pool_give_back(consumers_slots(comm, tally), tally->consumed);
    tally->consumed.address = NULL;
}

void ferry_tally_release(ferry_comm *comm, struct ferry_tally *tally)
{
    if (!tally)
        return;
    ferry_tally_unprepare(comm, tally);
    if (tally->side == FERRY_SIDE_KERNEL) {
        push(&comm->tallies.used, tally);
        return;
    }
    ferry_sync_pool_give_back(&comm->signal_slots, tally->arrived);
    free(tally);
}

void ferry_tallies_free(ferry_comm *comm)
{
    while (comm->tallies.used || comm->tallies.zeroed)
        free(pop(comm->tallies.used ? &comm->tallies.used : &comm->tallies.zeroed));
}

int ferry_tally_export(ferry_comm *comm, const struct ferry_tally *tally, struct ferry_open_reply *reply,
                       int *fd)
{
    reply->slot = tally->arrived.index;
    if (tally->side == FERRY_SIDE_KERNEL)
        return FERRY_OK;
    return ferry_memory_export_buffer(ferry_sync_pool_buffer(&comm->signal_slots, tally->arrived),
                                      &reply->chunk, fd);
}

static int zero(const ferry_comm *comm, struct ferry_sync_slot slot, uint64_t deadline)
{
    return ferry_stream_fill(comm->gpu, comm->stream, slot.address, NULL, sizeof(uint64_t), deadline);
}

int ferry_tallies_recycle(ferry_comm *comm, uint64_t deadline)
{
    int status = FERRY_OK;
    ferry_proxy_lock(comm->proxy);
    for (struct ferry_tally *tally; status == FERRY_OK && (tally = pop(&comm->tallies.used));) {
        ferry_proxy_unlock(comm->proxy);
        status = zero(comm, tally->arrived, deadline);
        ferry_proxy_lock(comm->proxy);
        push(status == FERRY_OK ? &comm->tallies.zeroed : &comm->tallies.used, tally);
    }
    ferry_proxy_unlock(comm->proxy);
    return status;
}

int ferry_tally_prepare(ferry_comm *comm, struct ferry_tally *tally, uint64_t deadline)
{
    int status = ferry_sync_pool_take(consumers_slots(comm, tally), &tally->consumed);
    if (status != FERRY_OK)
        return status;
    if (tally->side == FERRY_SIDE_HOST) {
        *(uint64_t *)tally->consumed.address = 0;
        return FERRY_OK;
    }
    return zero(comm, tally->consumed, deadline);
}

int ferry_tally_connect(ferry_comm *comm, enum ferry_side side, struct ferry_connection *connection,
                        const struct ferry_open_reply *reply, int fd, uint64_t deadline, uint64_t **word)
{
    struct ferry_signal_word slot = {NULL, 0, 0};
    if (side == FERRY_SIDE_HOST) {
        int status = ferry_peer_slot_map(comm, connection, reply, fd, deadline, &slot);
        if (slot.memory)
            *word = (uint64_t *)(slot.memory->base + slot.offset);
        return status;
    }
    if (reply->slot >= FERRY_TALLY_WORDS)
        return ferry_fail(FERRY_ERR_DENIED, "the reply from rank %d is malformed", connection->proxy.peer);
    int status = ferry_peer_gpu_words_map(comm, connection, deadline);
    if (status == FERRY_OK)
        *word = gpu_word(connection->gpu_words.base, reply->slot);
    return status;
}
