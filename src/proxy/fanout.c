#include "proxy/fanout.h"

#include "proxy/decode.h"
#include "proxy/queue.h"
#include "proxy/transfer.h"

static struct ferry_proxy_thread *thread_of(const struct ferry_fanout *fanout)
{
    return fanout->head->connection->thread;
}

static void mark_channels(struct ferry_fanout *fanout, struct ferry_fanout *mark)
{
    fanout->head->fanout = mark;
    fanout->head->has_fanout = mark != NULL;
    for (unsigned member = 0; member < fanout->size; member++) {
        fanout->member_channels[member]->fanout = mark;
        fanout->member_channels[member]->has_fanout = mark != NULL;
    }
}

void ferry_fanout_add(struct ferry_fanout *fanout)
{
    fanout->head->ring = NULL;
    fanout->head->words->flushed_at_all = fanout->head->words->flushed;
    fanout->next = thread_of(fanout)->fanouts;
    fanout->is_due = true; /* a member channel may have failed already */
    thread_of(fanout)->fanouts = fanout;
    mark_channels(fanout, fanout);
}

void ferry_fanout_remove(struct ferry_fanout *fanout)
{
    if (!fanout->head->fanout)
        return;
    struct ferry_fanout **link = &thread_of(fanout)->fanouts;
    while (*link != fanout)
        link = &(*link)->next;
    *link = fanout->next;
    mark_channels(fanout, NULL);
}

static uint64_t flushed_on(const struct ferry_proxy_channel *channel)
{
    return __atomic_load_n(&channel->words->flushed.count, __ATOMIC_RELAXED);
}

static bool members_are_idle(const struct ferry_fanout *fanout)
{
    for (unsigned member = 0; member < fanout->size; member++)
        if (fanout->member_channels[member]->first)
            return false;
    return true;
}

/* ---- Signals and flushes ---- */

/* Returns false if a member channel has no room, and goes on from `*member` next time. */
static bool send_to_members(struct ferry_fanout *fanout, struct ferry_pending_signal signal, unsigned *member)
{
    for (; *member < fanout->size; ++*member) {
        struct ferry_proxy_channel *channel = fanout->member_channels[*member];
        if (channel->failure != FERRY_OK)
            continue;
        if (ferry_queue_room(channel) < FERRY_ROOM_FOR_TRIGGER)
            return false;
        if (signal.signals > 0)
            ferry_queue_signal(channel, signal.signals);
        if (signal.flushes)
            ferry_queue_ticket(channel, signal.position, true);
    }
    *member = 0;
    if (signal.flushes) {
        fanout->last_flush = signal.position;
        fanout->is_flushing = fanout->is_due = true;
    }
    return true;
}

/* The head has room for a ticket. If the list is full, the new signal merges into the last one. */
static void defer_behind_head(struct ferry_fanout *fanout, struct ferry_pending_signal signal)
{
    const bool is_full = fanout->pending_count == FERRY_FANOUT_PENDING_SIGNALS;
    fanout->pending_count += !is_full;
    struct ferry_pending_signal *last =
        &fanout->pending[(fanout->first_pending + fanout->pending_count - 1) % FERRY_FANOUT_PENDING_SIGNALS];
    if (is_full) {
        signal.signals += last->signals;
        signal.flushes |= last->flushes;
    }
    *last = signal;
    ferry_queue_ticket(fanout->head, signal.position, true);
    fanout->is_due = true;
}

static int take_pending_signal(struct ferry_fanout *fanout, struct ferry_pending_signal signal)
{
    if (ferry_fanout_is_settled(fanout))
        return send_to_members(fanout, signal, &fanout->members_served) ? FERRY_OK : FERRY_AGAIN;
    if (ferry_queue_room(fanout->head) == 0)
        return FERRY_AGAIN;
    defer_behind_head(fanout, signal);
    return FERRY_OK;
}

/* ---- Data ---- */

/* A put or an add, taken apart. */
struct request {
    enum ferry_opcode opcode; /* without its signal */
    bool signals, has_source;
    struct ferry_put_fields fields;
};

static int read_request(const struct ferry_fanout *fanout, const struct ferry_slot *trigger,
                        struct request *request)
{
    const uint32_t whole = ferry_unpack_opcode(trigger);
    const uint32_t opcode = whole == FERRY_OPCODE_PUT_SIGNAL      ? FERRY_OPCODE_PUT
                            : whole == FERRY_OPCODE_INLINE_SIGNAL ? FERRY_OPCODE_INLINE
                                                                  : whole;
    const bool has_source =
        opcode == FERRY_OPCODE_PUT || opcode == FERRY_OPCODE_PUT_STRIDED || opcode == FERRY_OPCODE_PUT_LIST;
    *request = (struct request){(enum ferry_opcode)opcode, opcode != whole, has_source,
                                has_source ? ferry_unpack_put(trigger) : ferry_unpack_inline(trigger)};
    if (!has_source && opcode != FERRY_OPCODE_INLINE && opcode != FERRY_OPCODE_ADD &&
        opcode != FERRY_OPCODE_SIGNAL_WORD && opcode != FERRY_OPCODE_SIGNAL_SET)
        return ferry_refuse("a team's channel takes puts, adds, signals and flushes, and not opcode %u",
                            opcode);
    /* All members' buffers have one size, so the first member's range check holds for all. */
    if (request->fields.to != fanout->region)
        return ferry_refuse("the destination on a team's channel is region %u; allowed: the team's, %u",
                            request->fields.to, fanout->region);
    return FERRY_OK;
}

static bool suits_multicast(const struct ferry_fanout *fanout, const struct request *request)
{
    if (!fanout->multicast.usable || !request->has_source)
        return fanout->multicast.usable && request->opcode == FERRY_OPCODE_INLINE;
    const struct ferry_proxy_region *source =
        ferry_table_find(&thread_of(fanout)->proxy->regions, request->fields.from);
    return source && fanout->head->connection->link->multicast_sources >> source->own.memory.type & 1;
}

static struct ferry_slot without_signal(const struct request *request)
{
    const struct ferry_put_fields *put = &request->fields;
    return request->has_source ? ferry_pack_put(request->opcode, 0, (ferry_ref){put->to}, put->to_offset,
                                                (ferry_ref){put->from}, put->from_offset, put->bytes)
                               : ferry_pack_inline(request->opcode, 0, (ferry_ref){put->to}, put->to_offset,
                                                   put->value, put->bytes);
}

static int multicast(struct ferry_fanout *fanout, struct ferry_ring *ring, const struct request *request)
{
    struct ferry_proxy *proxy = thread_of(fanout)->proxy;
    if ((fanout->has_fanned_out && !members_are_idle(fanout)) ||
        ferry_queue_room(fanout->head) < FERRY_ROOM_FOR_TRIGGER)
        return FERRY_AGAIN;
    fanout->has_fanned_out = false;
    const struct ferry_slot bare = without_signal(request);
    /* The mapping is in the table only for this call, so no other trigger can name a multicast address. */
    struct ferry_proxy_region *region = ferry_table_find(&proxy->regions, fanout->region);
    struct ferry_mapping **place = &region->peers[fanout->head->connection->index];
    struct ferry_mapping *unicast = *place;
    *place = &fanout->multicast;
    int status = ferry_transfer_take(proxy, fanout->head, request->signals ? &bare : ring->trigger,
                                     &ring->parts_taken);
    *place = unicast;
    if (status == FERRY_OK && request->signals)
        defer_behind_head(fanout, (struct ferry_pending_signal){ring->tail, 1, false});
    return status;
}

static bool is_in_place(const struct ferry_fanout *fanout, const struct request *request)
{
    const struct ferry_put_fields *put = &request->fields;
    return request->opcode == FERRY_OPCODE_PUT && put->from == put->to &&
           put->from_offset == put->to_offset &&
           put->to_offset + put->bytes <= fanout->multicast.memory.bytes;
}

/* What one member's buffer refuses must not be written to the others. */
static int check_buffers(const struct ferry_fanout *fanout, const struct request *request)
{
    const struct ferry_proxy_region *region =
        ferry_table_find(&thread_of(fanout)->proxy->regions, fanout->region);
    const bool is_word = !request->has_source && request->opcode != FERRY_OPCODE_INLINE;
    for (unsigned member = 0; member < fanout->size; member++) {
        const struct ferry_proxy_channel *channel = fanout->member_channels[member];
        const struct ferry_proxy_connection *connection = ferry_connection_for(region, channel->connection);
        const struct ferry_mapping *mapping = region->peers[connection->index];
        if (mapping->refused)
            return ferry_refuse("%s cannot reach the team's buffer on rank %d: %s",
                                connection->transport->name, channel->peer,
                                mapping->reason ? mapping->reason : "");
        if (mapping->memory.read_only)
            return ferry_refuse("the team's buffer on rank %d is read-only", channel->peer);
        if (is_word && ((uintptr_t)mapping->memory.base + request->fields.to_offset) % sizeof(uint64_t) != 0)
            return ferry_refuse("%s word is not aligned to 8 bytes on rank %d",
                                request->opcode == FERRY_OPCODE_SIGNAL_SET ? "a set's" : "an add's",
                                channel->peer);
    }
    return FERRY_OK;
}

static int fan_out(struct ferry_fanout *fanout, struct ferry_ring *ring, const struct request *request)
{
    if (!ferry_fanout_is_settled(fanout))
        return FERRY_AGAIN;
    if (fanout->members_served == 0 && check_buffers(fanout, request) != FERRY_OK)
        return FERRY_ERR_TRIGGER;
    fanout->has_fanned_out = true;
    for (; fanout->members_served < fanout->size; fanout->members_served++, ring->parts_taken = 0) {
        struct ferry_proxy_channel *channel = fanout->member_channels[fanout->members_served];
        int status = FERRY_OK;
        if (ferry_queue_room(channel) < FERRY_ROOM_FOR_TRIGGER)
            return FERRY_AGAIN;
        if (fanout->members_served != fanout->own || !is_in_place(fanout, request))
            status =
                ferry_transfer_take(thread_of(fanout)->proxy, channel, ring->trigger, &ring->parts_taken);
        else if (request->signals)
            ferry_queue_signal(channel, 1);
        if (status != FERRY_OK)
            return status;
    }
    fanout->members_served = 0;
    return FERRY_OK;
}

/* ---- Taking a trigger ---- */

static int failure_of(const struct ferry_proxy_channel *channel)
{
    if (channel->failure == FERRY_OK)
        return FERRY_OK;
    return ferry_fail(channel->failure, "%s", channel->reason ? channel->reason : "a channel has failed");
}

/* A member that has had its share of this trigger may have closed its end since. */
static int check_channels(const struct ferry_fanout *fanout, bool must_be_open)
{
    int status = failure_of(fanout->head);
    for (unsigned member = 0; member < fanout->size && status == FERRY_OK; member++) {
        status = failure_of(fanout->member_channels[member]);
        if (status == FERRY_OK && must_be_open && member >= fanout->members_served)
            status = ferry_decode_check_open(fanout->member_channels[member]);
    }
    return status;
}

/* The head is not ordered with the member channels, so a trigger that switches paths waits in the FIFO. */
static int take(struct ferry_fanout *fanout, struct ferry_ring *ring)
{
    const uint32_t opcode = ferry_unpack_opcode(ring->trigger);
    struct request request;
    int status = check_channels(fanout, opcode != FERRY_OPCODE_FLUSH);
    if (status == FERRY_OK)
        status = ferry_decode_check_span(ring);
    if (status != FERRY_OK)
        return status;
    if (opcode == FERRY_OPCODE_FLUSH)
        return take_pending_signal(fanout, (struct ferry_pending_signal){ring->tail, 0, true});
    if (opcode == FERRY_OPCODE_GIVE_UP)
        return ferry_decode_give_up(fanout->head);
    if (opcode == FERRY_OPCODE_SIGNAL)
        return take_pending_signal(
            fanout, (struct ferry_pending_signal){ring->tail, ferry_unpack_signal(ring->trigger), false});
    status = read_request(fanout, ring->trigger, &request);
    if (status != FERRY_OK)
        return status;
    return suits_multicast(fanout, &request) ? multicast(fanout, ring, &request)
                                             : fan_out(fanout, ring, &request);
}

bool ferry_fanout_take(struct ferry_fanout *fanout, struct ferry_ring *ring)
{
    const int status = fanout->failure.status == FERRY_OK ? take(fanout, ring) : FERRY_OK;
    if (status != FERRY_OK && status != FERRY_AGAIN) {
        ferry_error_keep(&fanout->failure, status);
        fanout->is_due = true;
    }
    return status != FERRY_AGAIN;
}

/* ---- Advancing ---- */

static bool release_pending_signals(struct ferry_fanout *fanout)
{
    const unsigned before = fanout->pending_count;
    while (fanout->pending_count > 0) {
        const struct ferry_pending_signal first = fanout->pending[fanout->first_pending];
        if (!ferry_reached(flushed_on(fanout->head), first.position) ||
            !send_to_members(fanout, first, &fanout->members_signalled))
            break;
        fanout->first_pending = (fanout->first_pending + 1) % FERRY_FANOUT_PENDING_SIGNALS;
        fanout->pending_count--;
    }
    return fanout->pending_count != before;
}

static bool publish_flushes(struct ferry_fanout *fanout)
{
    uint64_t *published = &fanout->head->words->flushed_at_all.count;
    uint64_t least = fanout->last_flush;
    for (unsigned member = 0; member < fanout->size; member++)
        least = ferry_reached(flushed_on(fanout->member_channels[member]), least)
                    ? least
                    : flushed_on(fanout->member_channels[member]);
    fanout->is_flushing = least != fanout->last_flush;
    if (least == __atomic_load_n(published, __ATOMIC_RELAXED))
        return false;
    __atomic_store_n(published, least, __ATOMIC_RELEASE); /* [ticket] */
    return true;
}

/*
 * The member channels fail, which ends the members' waits, and the head does once they have delivered what
 * came before. Returns whether it has.
 */
static bool fail_in_order(struct ferry_fanout *fanout)
{
    bool is_abandoned = fanout->head->abandoned;
    for (unsigned member = 0; member < fanout->size; member++)
        is_abandoned |= fanout->member_channels[member]->abandoned;
    if (!is_abandoned && !ferry_fanout_is_settled(fanout))
        return false;
    fanout->pending_count = 0;
    for (unsigned member = 0; member < fanout->size; member++)
        if (fanout->member_channels[member]->failure == FERRY_OK)
            ferry_queue_fail(fanout->member_channels[member], ferry_error_raise(&fanout->failure));
    if (!is_abandoned && !members_are_idle(fanout))
        return false;
    ferry_queue_abandon(thread_of(fanout)->proxy, fanout->head, ferry_error_raise(&fanout->failure));
    return true;
}

static bool advance(struct ferry_fanout *fanout)
{
    bool moved = release_pending_signals(fanout);
    if (fanout->is_flushing)
        moved |= publish_flushes(fanout);
    if (fanout->failure.status == FERRY_OK)
        ferry_error_keep(&fanout->failure, check_channels(fanout, false));
    fanout->is_due = fanout->failure.status != FERRY_OK ? !fail_in_order(fanout)
                                                        : fanout->pending_count > 0 || fanout->is_flushing;
    return moved;
}

bool ferry_fanouts_advance(struct ferry_proxy_thread *thread)
{
    bool moved = false;
    for (struct ferry_fanout *fanout = thread->fanouts; fanout; fanout = fanout->next)
        moved |= fanout->is_due && advance(fanout);
    return moved;
}
