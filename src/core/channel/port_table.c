#include <stdlib.h>

#include "core/channel/channel.h"

struct ferry_table_storage {
    void *memory; /* the ports, then the index */
    bool on_gpu;
    struct ferry_table_storage *next;
};

/* The index covers the ranks, and the added peers up to the last that has a port. */
static uint32_t count_peers(const ferry_comm *comm, ferry_channel *const *channels, size_t count)
{
    int peers = comm->size;
    for (size_t i = 0; i < count; i++)
        peers = channels[i]->proxy.peer < peers ? peers : channels[i]->proxy.peer + 1;
    return (uint32_t)peers;
}

/* A counting sort by peer, which keeps each peer's order. */
static void lay_out(uint32_t peers, ferry_channel *const *channels, size_t count, ferry_port *ports)
{
    uint32_t *first = (uint32_t *)(ports + count);
    for (size_t i = 0; i < count; i++)
        first[channels[i]->proxy.peer]++;
    for (uint32_t rank = 1; rank <= peers; rank++)
        first[rank] += first[rank - 1];
    for (size_t i = count; i-- > 0;)
        ports[--first[channels[i]->proxy.peer]] = channels[i]->port;
}

static int check_channels(const ferry_comm *comm, ferry_channel *const *channels, size_t count)
{
    if (count > 0 && !channels)
        return ferry_fail_null("channels");
    if (count > FERRY_TABLE_SLOTS)
        return ferry_fail(FERRY_ERR_LIMIT, "count is %zu; allowed: 0 to %d", count, FERRY_TABLE_SLOTS);
    for (size_t i = 0; i < count; i++)
        if (!channels[i] || channels[i]->comm != comm || ferry_channel_is_memory(channels[i]))
            return ferry_fail(FERRY_ERR_ARGUMENT, "channels[%zu] is not a port channel of this communicator",
                              i);
    return FERRY_OK;
}

static void free_storage(const ferry_comm *comm, struct ferry_table_storage *storage)
{
    if (storage->on_gpu && storage->memory)
        ferry_gpu_free(comm->gpu, storage->memory);
    else
        free(storage->memory);
    free(storage);
}

static int fill(ferry_comm *comm, ferry_channel *const *channels, size_t count,
                struct ferry_table_storage *storage)
{
    const uint32_t peers = count_peers(comm, channels, count);
    const size_t bytes = count * sizeof(ferry_port) + (peers + 1) * sizeof(uint32_t);
    ferry_port *ports = calloc(1, bytes);
    if (!ports)
        return ferry_fail_memory("a port table");
    lay_out(peers, channels, count, ports);
    if (!storage->on_gpu) {
        storage->memory = ports;
        return FERRY_OK;
    }
    int status = ferry_gpu_alloc(comm->gpu, bytes, &storage->memory);
    if (status == FERRY_OK)
        status = ferry_stream_fill(comm->gpu, comm->stream, storage->memory, ports, bytes,
                                   ferry_comm_deadline(comm));
    free(ports);
    return status;
}

int ferry_port_table_create(ferry_comm *comm, ferry_channel *const *channels, size_t count,
                            enum ferry_side side, ferry_port_table *table)
{
    int status = table ? ferry_comm_check_alive(comm) : ferry_fail_null("table");
    if (status == FERRY_OK)
        status = ferry_comm_check_side(comm, "side", &side);
    if (status == FERRY_OK)
        status = check_channels(comm, channels, count);
    if (status != FERRY_OK)
        return status;
    struct ferry_table_storage *storage = calloc(1, sizeof(*storage));
    if (!storage)
        return ferry_fail_memory("a port table");
    storage->on_gpu = side == FERRY_SIDE_KERNEL;
    status = fill(comm, channels, count, storage);
    if (status != FERRY_OK) {
        free_storage(comm, storage);
        return status;
    }
    const ferry_port *ports = storage->memory;
    *table = (ferry_port_table){ports, (const uint32_t *)(ports + count), count_peers(comm, channels, count),
                                FERRY_PORT_KEY(side)};
    ferry_proxy_lock(comm->proxy);
    storage->next = comm->channels->port_tables;
    comm->channels->port_tables = storage;
    ferry_proxy_unlock(comm->proxy);
    return FERRY_OK;
}

int ferry_port_table_destroy(ferry_comm *comm, ferry_port_table table)
{
    int status = ferry_comm_check(comm);
    if (status != FERRY_OK || !table.ports)
        return status;
    ferry_proxy_lock(comm->proxy);
    struct ferry_table_storage **link = &comm->channels->port_tables;
    while (*link && (*link)->memory != table.ports)
        link = &(*link)->next;
    struct ferry_table_storage *storage = *link;
    if (storage)
        *link = storage->next;
    ferry_proxy_unlock(comm->proxy);
    if (!storage)
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "the table is not this communicator's, or was destroyed before");
    free_storage(comm, storage);
    return FERRY_OK;
}

void ferry_port_tables_free(ferry_comm *comm)
{
    while (comm->channels->port_tables) {
        struct ferry_table_storage *storage = comm->channels->port_tables;
        comm->channels->port_tables = storage->next;
        free_storage(comm, storage);
    }
}
