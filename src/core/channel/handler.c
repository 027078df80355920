/* Custom triggers: the table of handlers, and what a handler may call. */
#include <inttypes.h>
#include <stdlib.h>

#include "core/channel/channel.h"
#include "proxy/decode.h"
#include "proxy/queue.h"

int ferry_handler_add(ferry_comm *comm, ferry_handler_fn function, void *context, ferry_handler *handler)
{
    if (!function || !handler)
        return ferry_fail_null(function ? "handler" : "function");
    int status = ferry_comm_check_alive(comm);
    if (status != FERRY_OK)
        return status;
    struct ferry_proxy_handler *made = malloc(sizeof(*made));
    if (!made)
        return ferry_fail_memory("a handler");
    *made = (struct ferry_proxy_handler){.function = function, .context = context};
    ferry_proxy_lock(comm->proxy);
    status = ferry_table_add(&comm->proxy->handlers, &made->entry);
    handler->id = made->entry.id;
    ferry_proxy_unlock(comm->proxy);
    if (status != FERRY_OK)
        free(made);
    return status;
}

int ferry_handler_remove(ferry_comm *comm, ferry_handler handler)
{
    int status = ferry_comm_check(comm);
    if (status != FERRY_OK)
        return status;
    /* It goes even if its calls could not all be run, so that the caller may free its context. */
    status = ferry_comm_catch_up(comm, "removing a handler", ferry_comm_deadline(comm));
    ferry_proxy_lock(comm->proxy);
    struct ferry_proxy_handler *found = ferry_table_find(&comm->proxy->handlers, handler.id);
    if (found)
        ferry_table_remove(&comm->proxy->handlers, &found->entry);
    else
        status =
            ferry_fail(FERRY_ERR_ARGUMENT, "handler %u was removed before, or never existed", handler.id);
    ferry_proxy_unlock(comm->proxy);
    free(found);
    return status;
}

int ferry_ticket_complete(ferry_channel *channel, ferry_ticket ticket, int status)
{
    if (!channel)
        return ferry_fail_null("channel");
    struct ferry_proxy *proxy = channel->comm->proxy;
    int result = ferry_channel_check_thread(channel);
    if (result != FERRY_OK)
        return result;
    ferry_proxy_lock(proxy);
    if (channel->proxy.abandoned)
        result = ferry_fail(channel->proxy.failure, "the channel has failed");
    else if (!ferry_queue_answer(&channel->proxy, ticket.position))
        result = ferry_fail(FERRY_ERR_ARGUMENT, "ticket %" PRIu64 " is not one that waits on this channel",
                            ticket.position);
    else if (status != FERRY_OK)
        ferry_queue_abandon(proxy, &channel->proxy,
                            ferry_fail(status < FERRY_AGAIN ? status : FERRY_ERR_TRIGGER,
                                       "a custom trigger was completed with %d", status));
    ferry_proxy_wake(proxy);
    ferry_proxy_unlock(proxy);
    return result;
}

static int post(ferry_channel *channel, const struct ferry_slot *trigger)
{
    if (!channel)
        return ferry_fail_null("channel");
    if (!ferry_proxy_this_thread(channel->comm->proxy))
        return ferry_fail(FERRY_ERR_ARGUMENT,
                          "only a handler of the channel's communicator may make this call");
    if (ferry_channel_is_memory(channel))
        return ferry_fail(FERRY_ERR_PORT, "a handler posts on port channels, not on memory channels");
    if (channel->of_team)
        return ferry_fail(FERRY_ERR_PORT, "a handler posts on a member's channel, not on a team's");
    if (!channel->proxy.ring)
        return ferry_fail(FERRY_ERR_CLOSED, "the channel is being closed");
    int status = ferry_channel_check_thread(channel);
    return status == FERRY_OK ? ferry_decode_from_handler(channel->comm->proxy, &channel->proxy, trigger)
                              : status;
}

int ferry_handler_put(ferry_channel *channel, ferry_ref to, uint64_t to_offset, ferry_ref from,
                      uint64_t from_offset, uint64_t bytes)
{
    const struct ferry_slot trigger =
        ferry_pack_put(FERRY_OPCODE_PUT, 0, to, to_offset, from, from_offset, bytes);
    return post(channel, &trigger);
}

int ferry_handler_put_inline(ferry_channel *channel, ferry_ref to, uint64_t to_offset, uint64_t value,
                             uint64_t bytes)
{
    const struct ferry_slot trigger = ferry_pack_inline(FERRY_OPCODE_INLINE, 0, to, to_offset, value, bytes);
    return post(channel, &trigger);
}

int ferry_handler_signal(ferry_channel *channel)
{
    const struct ferry_slot trigger = ferry_pack_signal(0, 1);
    return post(channel, &trigger);
}
