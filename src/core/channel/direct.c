/* Giving a port channel a direct path: the memory that its posters and the proxy share. */
#include <assert.h>
#include <stdlib.h>

#include "core/channel/channel.h"
#include "core/staging/staging.h"
#include "proxy/gate.h"

enum { POSTERS_BYTES = 128 };

/* A channel's slot in host memory. */
struct granted {
    struct ferry_grant grant;
    ferry_amounts counts; /* as last copied from the GPU */
};

static_assert(sizeof(struct granted) <= POSTERS_BYTES && sizeof(struct ferry_posters) <= POSTERS_BYTES &&
                  sizeof(struct ferry_directory) <= sizeof(struct ferry_gate),
              "each must fit in a slot of its pool");

struct gate {
    struct ferry_proxy_gate proxy; /* first: the proxy's lists hold it */
    struct ferry_direct_slots slots;
};

void ferry_direct_pools_init(ferry_comm *comm)
{
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        const int gpu = on_gpu ? comm->gpu : FERRY_NONE;
        const int node = comm->backoff_config.numa_node;
        ferry_sync_pool_init(&comm->channels->gate_pools[on_gpu], sizeof(struct ferry_gate), gpu, node);
        ferry_sync_pool_init(&comm->channels->poster_pools[on_gpu], POSTERS_BYTES, gpu, node);
    }
}

void ferry_direct_pools_destroy(ferry_comm *comm)
{
    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        ferry_sync_pool_destroy(&comm->channels->gate_pools[on_gpu]);
        ferry_sync_pool_destroy(&comm->channels->poster_pools[on_gpu]);
    }
}

static int take_slots(const ferry_comm *comm, struct ferry_sync_pool *pools, enum ferry_side side,
                      struct ferry_direct_slots *slots)
{
    slots->is_on_gpu = side == FERRY_SIDE_KERNEL;
    int status = ferry_sync_pool_take(&pools[0], &slots->proxys);
    if (status == FERRY_OK && slots->is_on_gpu)
        status = ferry_sync_pool_pin(&pools[0], slots->proxys, comm->gpu);
    return status == FERRY_OK ? ferry_sync_pool_take(&pools[slots->is_on_gpu], &slots->posters) : status;
}

static void give_back_slots(struct ferry_sync_pool *pools, struct ferry_direct_slots *slots)
{
    ferry_sync_pool_give_back(&pools[0], slots->proxys);
    ferry_sync_pool_give_back(&pools[slots->is_on_gpu], slots->posters);
    *slots = (struct ferry_direct_slots){.is_on_gpu = false};
}

/* Gives the posters' slot its first `bytes`. */
static int fill(const ferry_comm *comm, const struct ferry_direct_slots *slots, const void *start,
                size_t bytes, uint64_t deadline)
{
    if (slots->is_on_gpu)
        return ferry_stream_fill(comm->gpu, comm->stream, slots->posters.address, start, bytes, deadline);
    memcpy(slots->posters.address, start, bytes);
    return FERRY_OK;
}

static struct ferry_memory memory_at(void *base, size_t bytes, bool is_on_gpu)
{
    return (struct ferry_memory){.base = base,
                                 .bytes = bytes,
                                 .reach = is_on_gpu ? FERRY_REACH_GPU : FERRY_REACH_PINNED,
                                 .type = is_on_gpu ? FERRY_TYPE_PLAIN : FERRY_TYPE_PINNED};
}

static void free_gate(ferry_comm *comm, struct gate *gate)
{
    ferry_loopback_destroy(&gate->proxy.loopback);
    give_back_slots(comm->channels->gate_pools, &gate->slots);
    free(gate);
}

static int make_gate(ferry_comm *comm, struct ferry_proxy_connection *connection, enum ferry_side side,
                     uint64_t deadline)
{
    struct gate *gate = calloc(1, sizeof(*gate));
    if (!gate)
        return ferry_fail_memory("a channel");
    int status = take_slots(comm, comm->channels->gate_pools, side, &gate->slots);
    const struct ferry_gate start = {.state = FERRY_GATE_CLOSED, .directory = gate->slots.proxys.address};
    if (status == FERRY_OK)
        status = fill(comm, &gate->slots, &start, offsetof(struct ferry_gate, entries), deadline);
    if (status == FERRY_OK && side == FERRY_SIDE_KERNEL)
        status = ferry_staging_create_loopback(comm, (size_t)(connection->thread - comm->proxy->threads),
                                               &gate->proxy.loopback);
    if (status != FERRY_OK) {
        free_gate(comm, gate);
        return status;
    }
    memset(start.directory, 0, sizeof(*start.directory));
    gate->proxy.connection = connection;
    gate->proxy.side = side;
    gate->proxy.memory = memory_at(gate->slots.posters.address, sizeof(start), gate->slots.is_on_gpu);
    gate->proxy.directory = start.directory;
    ferry_proxy_lock(comm->proxy);
    connection->gates[side == FERRY_SIDE_KERNEL] = &gate->proxy;
    LIST_INSERT_HEAD(&connection->thread->gates, &gate->proxy, of_thread);
    ferry_proxy_unlock(comm->proxy);
    return FERRY_OK;
}

/* Closing a gate on the GPU takes the copy kernel. */
static bool has_direct_path(const struct ferry_proxy_connection *connection, enum ferry_side poster)
{
    return connection->transport->capabilities & FERRY_CAP_MAPS &&
           (poster == FERRY_SIDE_KERNEL ? connection->link->copies_by_kernel
                                        : !connection->link->reaches_only_gpu);
}

int ferry_direct_set_up(ferry_channel *channel, struct ferry_proxy_connection *connection,
                        enum ferry_side poster, uint64_t deadline)
{
    ferry_comm *comm = channel->comm;
    struct ferry_direct_slots *slots = &channel->direct_slots;
    struct ferry_proxy_gate *const *gate = &connection->gates[poster == FERRY_SIDE_KERNEL];
    if (!has_direct_path(connection, poster))
        return FERRY_OK;
    int status = *gate ? FERRY_OK : make_gate(comm, connection, poster, deadline);
    if (status == FERRY_ERR_LIMIT) {
        ferry_log(FERRY_LOG_INFO, "a channel to rank %d has no direct path: %s", connection->peer,
                  ferry_last_error());
        return FERRY_OK;
    }
    if (status == FERRY_OK)
        status = take_slots(comm, comm->channels->poster_pools, poster, slots);
    if (status != FERRY_OK)
        return status;
    struct granted *granted = slots->proxys.address;
    *granted = (struct granted){.grant.complete = 0};
    status = fill(comm, slots,
                  &(struct ferry_posters){.grant = &granted->grant,
                                          .failure = channel->port.flushed.failure,
                                          .lookout = channel->port.lookout},
                  sizeof(struct ferry_posters), deadline);
    if (status != FERRY_OK)
        return status;
    ferry_proxy_lock(comm->proxy);
    channel->proxy.direct =
        (struct ferry_direct){.gate = *gate,
                              .grant = &granted->grant,
                              .posters = memory_at(slots->posters.address, POSTERS_BYTES, slots->is_on_gpu),
                              .counts = memory_at(&granted->counts, sizeof(granted->counts), false)};
    ferry_proxy_unlock(comm->proxy);
    channel->port.gate = (struct ferry_gate *)(*gate)->memory.base;
    channel->port.posters = slots->posters.address;
    return FERRY_OK;
}

void ferry_direct_undo(ferry_channel *channel)
{
    give_back_slots(channel->comm->channels->poster_pools, &channel->direct_slots);
    channel->proxy.direct.gate = NULL;
}

void ferry_direct_free_gates(ferry_comm *comm, int peer)
{
    for (struct ferry_connection *next = comm->connections->peers[peer].first; next; next = next->next)
        for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
            struct ferry_proxy_gate *gate = next->proxy.gates[on_gpu];
            next->proxy.gates[on_gpu] = NULL;
            if (!gate)
                continue;
            LIST_REMOVE(gate, of_thread);
            free_gate(comm, (struct gate *)gate);
        }
}
