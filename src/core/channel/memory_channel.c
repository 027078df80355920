/* Opening a memory channel. It is matched and closed as a port channel is. */
#include "base/sized.h"
#include "core/channel/channel.h"
#include "core/region/region.h"

struct opening {
    ferry_memory_channel_options options;
    ferry_region *region;
    struct ferry_connection *connection;
    struct ferry_mapping *mapping; /* a view of it, until the channel has that */
    uint64_t deadline;
};

/* What comes before the claim, so that a failure leaves the order of opens alone. */
static int prepare(ferry_comm *comm, int peer, struct opening *opening)
{
    if (opening->region && opening->region->comm != comm)
        return ferry_fail(FERRY_ERR_ARGUMENT, "region is of another communicator");
    int status = ferry_comm_check_side(comm, "side", &opening->options.side);
    if (status == FERRY_OK)
        status = ferry_semaphores_recycle(comm, opening->deadline);
    if (status == FERRY_OK)
        status = ferry_view_connection(comm, peer, opening->options.transport, opening->deadline,
                                       &opening->connection);
    if (status != FERRY_OK)
        return status;
    const struct ferry_proxy_connection *connection = &opening->connection->proxy;
    if (opening->options.side == FERRY_SIDE_KERNEL
            ? !(connection->transport->capabilities & FERRY_CAP_GPU_MEMORY)
            : connection->link->reaches_only_gpu)
        return ferry_fail(FERRY_ERR_UNSUPPORTED, "%s cannot map the memory of rank %d for %s",
                          connection->transport->name, peer,
                          opening->options.side == FERRY_SIDE_KERNEL ? "kernels" : "the host");
    return opening->region ? ferry_view_take(opening->region, opening->connection, opening->options.side,
                                             &opening->mapping)
                           : FERRY_OK;
}

static int make_port(ferry_channel *channel, const struct opening *opening)
{
    ferry_comm *comm = channel->comm;
    const struct ferry_mapping *mapping = channel->view;
    int status = ferry_semaphore_prepare(comm, channel->semaphore, opening->options.side, opening->deadline);
    if (status == FERRY_OK && opening->options.side == FERRY_SIDE_KERNEL)
        status = ferry_sync_pool_pin(&comm->host_slots, channel->words, comm->gpu);
    channel->memory_port = (ferry_memory_port){
        .peer = {mapping ? mapping->memory.base : NULL, mapping ? mapping->memory.bytes : 0},
        .arrived = channel->semaphore->arrived.address,
        .consumed = channel->semaphore->consumed.address,
        .failure = &channel->proxy.words->wait_failure,
        .timeout_ns = comm->timeout_ns,
        .lookout = comm->lookout,
        .key = FERRY_PORT_KEY(opening->options.side)};
    return status;
}

static int open_end(ferry_comm *comm, int peer, void *context, uint64_t deadline, ferry_channel **channel)
{
    struct opening *opening = context;
    opening->deadline = deadline;
    int status = prepare(comm, peer, opening);
    if (status != FERRY_OK)
        return status;
    const struct ferry_end_key key = {opening->options.tag, opening->options.side};
    ferry_proxy_lock(comm->proxy);
    status = ferry_channel_claim(comm, peer, key, NULL, channel);
    if (status == FERRY_OK)
        (*channel)->view = opening->mapping;
    else if (opening->mapping)
        opening->mapping->views--;
    ferry_proxy_unlock(comm->proxy);
    if (status != FERRY_OK)
        return status;
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, make_port(*channel, opening));
    ferry_error_keep(&error,
                     ferry_channel_connect(*channel, opening->connection, NULL, FERRY_SIDE_AUTO, deadline));
    if (error.status != FERRY_OK)
        return ferry_error_raise(&error);
    /* Signals to an end that has been closed go to a word beside `consumed`, which nobody reads. */
    const struct ferry_signal_word *word = &(*channel)->semaphore->at_peer.gauge;
    ferry_memory_port *port = &(*channel)->memory_port;
    port->signalled = word->memory ? (uint64_t *)(word->memory->base + word->offset) : port->consumed + 1;
    return ferry_channel_go_live(*channel, opening->connection, NULL);
}

int ferry_memory_channel_open_sized(ferry_comm *comm, int peer, ferry_region *region,
                                    const ferry_memory_channel_options *options, size_t size,
                                    ferry_channel **channel)
{
    struct opening opening = {.region = region};
    ferry_copy_sized(&opening.options, sizeof(opening.options), options, size);
    return ferry_channel_open_by(open_end, comm, peer, &opening, channel);
}

ferry_memory_port ferry_memory_channel_port(const ferry_channel *channel)
{
    return channel ? channel->memory_port : (ferry_memory_port){.key = 0};
}
