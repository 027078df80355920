#include "proxy/decode.h"

#include "proxy/coalesce.h"
#include "proxy/fanout.h"
#include "proxy/gate.h"
#include "proxy/queue_parts.h"
#include "proxy/transfer.h"

/* A handler's posts leave one entry over for its ticket. */
enum { ROOM_FOR_CALL = FERRY_HANDLER_POSTS + 1 };

static uint32_t span_of(uint32_t opcode)
{
    if (opcode == FERRY_OPCODE_PUT_STRIDED || opcode == FERRY_OPCODE_GET_STRIDED)
        return FERRY_STRIDED_SPAN;
    return opcode == FERRY_OPCODE_CALL ? FERRY_CALL_SPAN : 1;
}

int ferry_decode_check_span(const struct ferry_ring *ring)
{
    const uint32_t opcode = ferry_unpack_opcode(ring->trigger);
    if (ring->collected != span_of(opcode))
        return ferry_refuse("opcode %u does not span %u slots", opcode, ring->collected);
    return FERRY_OK;
}

int ferry_decode_check_open(const struct ferry_proxy_channel *channel)
{
    if (channel->peer_closed)
        return ferry_fail(FERRY_ERR_CLOSED, "a transfer or signal came after rank %d had closed its end",
                          channel->peer);
    return FERRY_OK;
}

int ferry_decode_give_up(const struct ferry_proxy_channel *channel)
{
    const int status = (int)__atomic_load_n(&channel->words->stream_failure, __ATOMIC_RELAXED);
    if (status >= FERRY_AGAIN)
        return ferry_refuse("opcode %u came, but no call on a stream has failed", FERRY_OPCODE_GIVE_UP);
    if (channel->ending != FERRY_OK)
        return FERRY_OK;
    return ferry_fail(status, "a call on a stream ended with %s, so the later ones are skipped",
                      ferry_status_name(status));
}

static int take_for_peer(struct ferry_proxy *proxy, struct ferry_proxy_channel *channel,
                         const struct ferry_slot *trigger, uint64_t *parts_taken)
{
    if (channel->peer_closed)
        return ferry_decode_check_open(channel);
    if (ferry_unpack_opcode(trigger) != FERRY_OPCODE_SIGNAL)
        return ferry_transfer_take(proxy, channel, trigger, parts_taken);
    ferry_queue_signal(channel, ferry_unpack_signal(trigger));
    return FERRY_OK;
}

static int take_call(struct ferry_proxy *proxy, struct ferry_proxy_channel *channel,
                     const struct ferry_ring *ring)
{
    const uint32_t id = ferry_unpack_target(ring->trigger);
    const struct ferry_proxy_handler *handler = ferry_table_find(&proxy->handlers, id);
    if (!handler)
        return ferry_refuse("handler %u was removed or never existed", id);
    thread_of(channel)->calling = channel;
    const ferry_payload payload = ferry_unpack_call(ring->trigger);
    /* The proxy's channel is the first member of the user's. */
    int result =
        handler->function(handler->context, (ferry_channel *)channel, &payload, (ferry_ticket){ring->tail});
    if (result != FERRY_OK && result != FERRY_AGAIN)
        return ferry_fail(result < 0 ? result : FERRY_ERR_TRIGGER, "handler %u returned %d", id, result);
    if (channel->failure == FERRY_OK)
        ferry_queue_ticket(channel, ring->tail, result == FERRY_OK);
    return FERRY_OK;
}

static void warn_of_stale_port(struct ferry_proxy_thread *thread, uint32_t id)
{
    if (!thread->warned_of_stale_port)
        ferry_log(FERRY_LOG_WARN, "dropping triggers for channel %u, which is closed or never existed", id);
    thread->warned_of_stale_port = true;
}

bool ferry_decode(struct ferry_proxy_thread *thread, struct ferry_ring *ring)
{
    struct ferry_proxy *proxy = thread->proxy;
    const uint32_t id = ferry_unpack_channel(ring->trigger);
    const uint32_t opcode = ferry_unpack_opcode(ring->trigger);
    const bool is_call = opcode == FERRY_OPCODE_CALL;
    struct ferry_proxy_channel *channel = ferry_table_find(&proxy->channels, id);
    if (!channel || channel->ring != ring) {
        /* A team's channel has no ring, so that it costs the others nothing. */
        if (channel && channel->fanout && channel->fanout->head == channel && channel->fanout->ring == ring)
            return ferry_fanout_take(channel->fanout, ring);
        warn_of_stale_port(thread, id);
        return true;
    }
    if (channel->failure != FERRY_OK)
        return true;
    /* A member channel's own signals and tickets share their words with the team's pending ones. */
    if (channel->has_fanout && !ferry_fanout_is_settled(channel->fanout))
        return false;
    if (ferry_queue_room(channel) < (is_call ? ROOM_FOR_CALL : FERRY_ROOM_FOR_TRIGGER))
        return false;

    int status = FERRY_OK;
    if (ring->collected != span_of(opcode))
        status = ferry_decode_check_span(ring);
    else if (is_call)
        status = take_call(proxy, channel, ring);
    else if (opcode == FERRY_OPCODE_FLUSH)
        ferry_queue_ticket(channel, ring->tail, true);
    else if (opcode == FERRY_OPCODE_GIVE_UP)
        status = ferry_decode_give_up(channel);
    else
        status = take_for_peer(proxy, channel, ring->trigger, &ring->parts_taken);
    if (status != FERRY_OK && status != FERRY_AGAIN)
        ferry_queue_fail(channel, status);
    /* Even a trigger that has queued nothing must be published as complete. */
    if (channel->goes_direct)
        activate(channel);
    if (status == FERRY_OK && opcode != FERRY_OPCODE_SIGNAL && channel->connection->runs.all)
        ferry_coalesce_start(channel, ring->trigger);
    return status != FERRY_AGAIN;
}

/*
 * The posters of another channel than the handler's cannot know what it has queued there, so that channel
 * leaves the direct path. The handler's ticket waits for that.
 */
static void keep_with_proxy(struct ferry_proxy_channel *channel)
{
    struct ferry_proxy_thread *thread = thread_of(channel);
    if (channel == thread->calling)
        return;
    ferry_direct_leave(channel);
    if (channel->direct.is_due)
        thread->has_gate_work = thread->holds_tickets = thread->calling->holds_tickets = true;
}

int ferry_decode_from_handler(struct ferry_proxy *proxy, struct ferry_proxy_channel *channel,
                              const struct ferry_slot *trigger)
{
    if (channel->failure != FERRY_OK)
        return ferry_fail(channel->failure, "%s",
                          channel->reason ? channel->reason : "the channel has failed");
    if (ferry_queue_room(channel) < FERRY_ROOM_FOR_TRIGGER)
        return ferry_fail(FERRY_AGAIN, "the connection's backlog is full");
    keep_with_proxy(channel);
    int status = take_for_peer(proxy, channel, trigger, &(uint64_t){0});
    if (status != FERRY_OK)
        ferry_queue_fail(channel, status);
    return status;
}
