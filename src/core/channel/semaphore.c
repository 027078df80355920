#include "core/channel/semaphore.h"

#include <stdlib.h>

#include "core/channel/peer_words.h"
#include "core/comm/added_peers.h"

/* The `arrived` sync slot. */
struct arrivals {
    struct ferry_gauge gauge;
    uint64_t behind; /* when the host waits */
};

int ferry_semaphore_create(ferry_comm *comm, int peer, struct ferry_semaphore **semaphore)
{
    const uint64_t start = comm->options.counter_start;
    struct ferry_semaphore *made = calloc(1, sizeof(*made));
    int status =
        made ? ferry_sync_pool_take(&comm->signal_slots, &made->arrived) : ferry_fail_memory("a semaphore");
    if (status != FERRY_OK) {
        free(made);
        return status;
    }
    made->peer = peer;
    made->channels = 1;
    made->at_peer.direct.total = made->at_peer.behind.total = comm->peer_infos[peer].counter_start;
    *(struct arrivals *)made->arrived.address = (struct arrivals){{start, start}, start};
    *semaphore = made;
    return FERRY_OK;
}

static struct ferry_sync_pool *waiters_slots(ferry_comm *comm, const struct ferry_semaphore *semaphore)
{
    return semaphore->waiter == FERRY_SIDE_KERNEL ? &comm->gpu_slots : &comm->host_slots;
}

void ferry_semaphore_unprepare(ferry_comm *comm, struct ferry_semaphore *semaphore)
{
    ferry_sync_pool_give_back(waiters_slots(comm, semaphore), semaphore->consumed);
    semaphore->consumed.address = NULL;
    semaphore->waiter = FERRY_SIDE_AUTO;
}

void ferry_semaphore_release(ferry_comm *comm, struct ferry_semaphore *semaphore)
{
    if (!semaphore || --semaphore->channels > 0)
        return;
    if (!semaphore->is_quarantined)
        ferry_sync_pool_give_back(&comm->signal_slots, semaphore->arrived);
    else if (ferry_is_added_peer(comm, semaphore->peer))
        ferry_added_peer_quarantine(comm, semaphore->peer, semaphore->arrived, NULL);
    ferry_semaphore_unprepare(comm, semaphore);
    free(semaphore);
}

/* ---- Where signals arrive ---- */

static uint64_t *behind_word(const ferry_comm *comm, const struct ferry_semaphore *semaphore)
{
    if (semaphore->waiter == FERRY_SIDE_KERNEL)
        return (uint64_t *)comm->gpu_words->base + semaphore->arrived.index;
    return &((struct arrivals *)semaphore->arrived.address)->behind;
}

struct ferry_source ferry_semaphore_source(const ferry_comm *comm, const struct ferry_semaphore *semaphore)
{
    return (struct ferry_source){.gauge = semaphore->arrived.address, .behind = behind_word(comm, semaphore)};
}

bool ferry_semaphore_has_early_signals(const ferry_comm *comm, const struct ferry_semaphore *semaphore)
{
    const struct ferry_gauge *gauge = semaphore->arrived.address;
    return __atomic_load_n(&gauge->count, __ATOMIC_RELAXED) != comm->options.counter_start;
}

int ferry_semaphore_prepare(ferry_comm *comm, struct ferry_semaphore *semaphore, enum ferry_side waiter,
                            uint64_t deadline)
{
    const uint64_t none_yet = ferry_semaphore_start(comm);
    if (semaphore->consumed.address)
        return FERRY_OK;
    semaphore->waiter = waiter;
    int status = ferry_sync_pool_take(waiters_slots(comm, semaphore), &semaphore->consumed);
    if (status != FERRY_OK)
        return status;
    if (waiter == FERRY_SIDE_HOST) {
        *(uint64_t *)semaphore->consumed.address = none_yet;
        return FERRY_OK;
    }
    status = ferry_buffer_pin(ferry_sync_pool_buffer(&comm->signal_slots, semaphore->arrived), comm->gpu);
    if (status == FERRY_OK)
        status = ferry_stream_fill(comm->gpu, comm->stream, semaphore->consumed.address, &none_yet,
                                   sizeof(none_yet), deadline);
    if (status == FERRY_OK)
        status = ferry_stream_fill(comm->gpu, comm->stream, behind_word(comm, semaphore),
                                   &comm->options.counter_start, sizeof(uint64_t), deadline);
    return status;
}

int ferry_semaphore_export(ferry_comm *comm, const struct ferry_semaphore *semaphore,
                           struct ferry_open_reply *reply, int *fd)
{
    reply->slot = semaphore->arrived.index;
    return ferry_memory_export_buffer(ferry_sync_pool_buffer(&comm->signal_slots, semaphore->arrived),
                                      &reply->chunk, fd);
}

/* ---- Where they go ---- */

/* Once both ranks have opened, signals may follow their puts. Until then they wait for them. */
static void find_peers_behind_word(struct ferry_semaphore *semaphore)
{
    const struct ferry_connection *connection = semaphore->connection;
    const struct ferry_signal_word *direct = &semaphore->at_peer.direct;
    struct ferry_signal_word *behind = &semaphore->at_peer.behind;
    if (connection && semaphore->peers_waiter == FERRY_SIDE_HOST) {
        behind->memory = direct->memory;
        behind->offset = direct->offset + offsetof(struct arrivals, behind);
    } else if (connection && semaphore->peers_waiter == FERRY_SIDE_KERNEL && connection->gpu_words.base) {
        behind->memory = &connection->gpu_words;
        behind->offset =
            semaphore->peers_slot % (FERRY_MAX_CHUNKS * FERRY_SYNC_SLOTS_PER_CHUNK) * sizeof(uint64_t);
    }
}

void ferry_semaphore_learn_waiter(struct ferry_semaphore *semaphore, enum ferry_side peers_waiter)
{
    semaphore->peers_waiter = peers_waiter;
    find_peers_behind_word(semaphore);
}

static void map_behind_words(ferry_comm *comm, struct ferry_connection *connection, uint64_t deadline)
{
    const int peer = connection->proxy.peer;
    if (connection->asked_for_words || comm->peer_infos[peer].info.gpu < 0 ||
        !(connection->proxy.transport->capabilities & FERRY_CAP_ORDERED))
        return;
    connection->asked_for_words = true;
    if (ferry_peer_gpu_words_map(comm, connection, deadline) != FERRY_OK)
        ferry_log(FERRY_LOG_INFO, "signals to the kernels of rank %d wait for their puts to complete: %s",
                  peer, ferry_last_error());
}

int ferry_semaphore_connect(ferry_comm *comm, struct ferry_semaphore *semaphore,
                            struct ferry_connection *connection, const struct ferry_open_reply *reply, int fd,
                            uint64_t deadline)
{
    if (semaphore->connection)
        return FERRY_OK;
    struct ferry_signal_word gauge = {NULL, 0, 0};
    int status = connection->proxy.link->reaches_only_gpu
                     ? FERRY_OK
                     : ferry_peer_slot_map(comm, connection, reply, fd, deadline, &gauge);
    if (status != FERRY_OK)
        return status;
    map_behind_words(comm, connection, deadline);

    ferry_proxy_lock(comm->proxy);
    semaphore->connection = connection;
    semaphore->peers_slot = reply->slot;
    semaphore->at_peer.direct.memory = gauge.memory;
    semaphore->at_peer.direct.offset = gauge.offset;
    find_peers_behind_word(semaphore);
    ferry_proxy_unlock(comm->proxy);
    return FERRY_OK;
}
