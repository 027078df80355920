/* Opening a port channel. */
#include <assert.h>

#include "base/sized.h"
#include "core/channel/channel.h"
#include "core/region/region.h"
#include "transport/choice.h"

static_assert(sizeof(struct ferry_watch) == FERRY_SYNC_SLOT_BYTES, "a watch fills a sync slot");

/* An open with its defaults filled in. */
struct opening {
    ferry_channel_options options;
    struct ferry_connection *connection;
    struct ferry_ring *ring;
    uint64_t deadline;
};

static int check_sibling(const ferry_comm *comm, const struct opening *opening)
{
    const ferry_channel *sibling = opening->options.share_semaphore;
    if (sibling &&
        (sibling->comm != comm || sibling->proxy.connection != &opening->connection->proxy ||
         ferry_channel_is_memory(sibling) || sibling->semaphore->waiter != opening->options.waiter))
        return ferry_fail(
            FERRY_ERR_ARGUMENT,
            "share_semaphore must be a port channel with the same peer, transport, connection and waiter");
    return FERRY_OK;
}

/* A shortage may have put the sibling on a lesser transport than this channel would get. */
static const char *transport_for(const ferry_comm *comm, const ferry_channel_options *options)
{
    const ferry_channel *sibling = options->share_semaphore;
    const char *asked = options->transport ? options->transport : comm->options.transport;
    const struct ferry_proxy_connection *connection = sibling ? sibling->proxy.connection : NULL;
    return connection && !ferry_choice_is_named(asked) ? connection->transport->name : asked;
}

/* What comes before the claim, so that a failure leaves the order of opens alone. */
static int prepare(ferry_comm *comm, int peer, struct opening *opening)
{
    ferry_channel_options *options = &opening->options;
    const ferry_channel *sibling = options->share_semaphore;
    const struct ferry_select_params params = {
        transport_for(comm, options), options->nic, options->connection,
        .sibling = sibling ? (const struct ferry_connection *)sibling->proxy.connection : NULL};
    int status = ferry_comm_check_side(comm, "poster", &options->poster);
    if (status == FERRY_OK)
        status = ferry_comm_check_side(comm, "waiter", &options->waiter);
    if (status == FERRY_OK && options->path != FERRY_PATH_AUTO && options->path != FERRY_PATH_PROXY)
        status = ferry_fail(FERRY_ERR_ARGUMENT, "path is %lld; allowed: FERRY_PATH_AUTO, FERRY_PATH_PROXY",
                            (long long)options->path);
    if (status != FERRY_OK)
        return status;
    opening->ring = &comm->proxy->threads[params.number % comm->proxy->config.threads]
                         .rings[options->poster == FERRY_SIDE_KERNEL];
    status = ferry_proxy_ring_status(opening->ring);
    if (status == FERRY_OK)
        status = ferry_select_connection(comm, peer, params, opening->deadline, &opening->connection);
    if (status == FERRY_OK)
        status = check_sibling(comm, opening);
    if (status == FERRY_OK)
        status = ferry_select_network(comm, opening->connection, options->transport, opening->deadline);
    return status == FERRY_OK ? ferry_regions_attach(comm, opening->connection, opening->deadline) : status;
}

static int set_up_for_kernels(ferry_channel *channel, uint64_t first_ticket, uint64_t deadline)
{
    ferry_comm *comm = channel->comm;
    const struct ferry_watch watches[] = {{.value = first_ticket}, {.value = comm->options.counter_start}};
    int status = ferry_sync_pool_pin(&comm->host_slots, channel->words, comm->gpu);
    for (int i = 0; i < 2 && status == FERRY_OK; i++) {
        status = ferry_sync_pool_take(&comm->gpu_slots, &channel->watches[i]);
        if (status == FERRY_OK)
            status = ferry_stream_fill(comm->gpu, comm->stream, channel->watches[i].address, &watches[i],
                                       sizeof(watches[i]), deadline);
    }
    return status;
}

static int make_port(ferry_channel *channel, const struct opening *opening)
{
    const bool kernel_posts = opening->options.poster == FERRY_SIDE_KERNEL;
    const bool kernel_waits = opening->options.waiter == FERRY_SIDE_KERNEL;
    /* Tickets are ring positions, and a ring never gets 2^63 away from its start. */
    const uint64_t first_ticket = channel->comm->options.counter_start;
    int status = ferry_semaphore_prepare(channel->comm, channel->semaphore, opening->options.waiter,
                                         opening->deadline);
    if (status == FERRY_OK && (kernel_posts || kernel_waits))
        status = set_up_for_kernels(channel, first_ticket, opening->deadline);
    if (status != FERRY_OK)
        return status;
    struct ferry_channel_words *words = channel->proxy.words;
    words->flushed.count = first_ticket;
    channel->port = (ferry_port){
        .fifo = opening->ring->fifo,
        .channel = channel->proxy.entry.id,
        .waiter_key = FERRY_PORT_KEY(opening->options.waiter),
        .flushed = {&words->flushed, NULL, &words->post_failure,
                    kernel_posts ? channel->watches[0].address : NULL},
        .arrived = ferry_semaphore_source(channel->comm, channel->semaphore),
        .consumed = channel->semaphore->consumed.address,
        .lookout = channel->comm->lookout,
        .first_position = first_ticket,
    };
    channel->port.arrived.failure = &words->wait_failure;
    channel->port.arrived.watch = kernel_waits ? channel->watches[1].address : NULL;
    if (!opening->connection || opening->options.path == FERRY_PATH_PROXY ||
        channel->comm->options.path == FERRY_PATH_PROXY)
        return FERRY_OK;
    return ferry_direct_set_up(channel, &opening->connection->proxy, opening->options.poster,
                               opening->deadline);
}

static int open_end(ferry_comm *comm, int peer, void *context, uint64_t deadline, ferry_channel **channel)
{
    struct opening *opening = context;
    opening->deadline = deadline;
    int status = prepare(comm, peer, opening);
    if (status != FERRY_OK)
        return status;
    ferry_proxy_lock(comm->proxy);
    status = ferry_channel_claim(comm, peer, (struct ferry_end_key){opening->options.tag, FERRY_SIDE_AUTO},
                                 opening->options.share_semaphore, channel);
    ferry_proxy_unlock(comm->proxy);
    if (status != FERRY_OK)
        return status;
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, make_port(*channel, opening));
    const enum ferry_side waiter = error.status == FERRY_OK ? opening->options.waiter : FERRY_SIDE_AUTO;
    ferry_error_keep(&error, ferry_channel_connect(*channel, opening->connection,
                                                   opening->options.share_semaphore, waiter, deadline));
    return error.status == FERRY_OK ? ferry_channel_go_live(*channel, opening->connection, opening->ring)
                                    : ferry_error_raise(&error);
}

/* Lets this rank consume the signals of a peer that has left. The end has no connection. */
static int open_end_of_lost_peer(ferry_comm *comm, int peer, void *context, uint64_t deadline,
                                 ferry_channel **channel)
{
    struct opening *opening = context;
    opening->deadline = deadline;
    opening->connection = NULL;
    ferry_proxy_lock(comm->proxy);
    int status = ferry_channel_claim_signalled(comm, peer, opening->options.tag, channel);
    ferry_proxy_unlock(comm->proxy);
    if (status == FERRY_OK)
        status = make_port(*channel, opening);
    return status == FERRY_OK ? ferry_channel_go_live(*channel, NULL, opening->ring) : status;
}

int ferry_channel_open_sized(ferry_comm *comm, int peer, const ferry_channel_options *options, size_t size,
                             ferry_channel **channel)
{
    struct opening opening = {.connection = NULL};
    ferry_copy_sized(&opening.options, sizeof(opening.options), options, size);
    const int status = ferry_channel_open_by(open_end, comm, peer, &opening, channel);
    /* A sibling can still read a shared semaphore, and a team's channel needs every member. */
    const bool stands_alone = !opening.options.share_semaphore && opening.options.tag < FERRY_TEAM_TAGS;
    if (status != FERRY_ERR_PEER_GONE || !opening.ring || !stands_alone)
        return status;
    return ferry_channel_open_by(open_end_of_lost_peer, comm, peer, &opening, channel);
}

ferry_port ferry_channel_port(const ferry_channel *channel)
{
    return channel ? channel->port : (ferry_port){.channel = 0};
}
