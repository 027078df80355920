#include "proxy/fanout.h"

#include "proxy/decode.h"
#include "proxy/queue.h"
#include "proxy/transfer.h"

static struct ferry_lane *lane_of(const struct ferry_fan *fan)
{
    return fan->head->connection->lane;
}

static void mark_channels(struct ferry_fan *fan, struct ferry_fan *mark)
{
    fan->head->fan = mark;
    fan->head->has_fan = mark != NULL;
    for (unsigned member = 0; member < fan->size; member++) {
        fan->legs[member]->fan = mark;
        fan->legs[member]->has_fan = mark != NULL;
    }
}

void ferry_fan_add(struct ferry_fan *fan)
{
    fan->head->ring = NULL;
    fan->head->words->flushed_at_all = fan->head->words->flushed;
    fan->next = lane_of(fan)->fans;
    fan->is_due = true; /* a leg may have failed already */
    lane_of(fan)->fans = fan;
    mark_channels(fan, fan);
}

void ferry_fan_remove(struct ferry_fan *fan)
{
    if (!fan->head->fan)
        return;
    struct ferry_fan **link = &lane_of(fan)->fans;
    while (*link != fan)
        link = &(*link)->next;
    *link = fan->next;
    mark_channels(fan, NULL);
}

static uint64_t flushed_on(const struct ferry_proxy_channel *channel)
{
    return __atomic_load_n(&channel->words->flushed.count, __ATOMIC_RELAXED);
}

static bool legs_are_idle(const struct ferry_fan *fan)
{
    for (unsigned member = 0; member < fan->size; member++)
        if (fan->legs[member]->first)
            return false;
    return true;
}

/* ---- Signals and flushes ---- */

/* Returns false if a leg has no room, and goes on from `*member` next time. */
static bool send_down(struct ferry_fan *fan, struct ferry_follower follower, unsigned *member)
{
    for (; *member < fan->size; ++*member) {
        struct ferry_proxy_channel *leg = fan->legs[*member];
        if (leg->failure != FERRY_OK)
            continue;
        if (ferry_flow_room(leg) < FERRY_ROOM_FOR_TRIGGER)
            return false;
        if (follower.signals > 0)
            ferry_flow_signal(leg, follower.signals);
        if (follower.flushes)
            ferry_flow_ticket(leg, follower.position, true);
    }
    *member = 0;
    if (follower.flushes) {
        fan->last_flush = follower.position;
        fan->is_flushing = fan->is_due = true;
    }
    return true;
}

/* The head has room for a ticket. When the followers are many, the last one stands for the new one too. */
static void follow_head(struct ferry_fan *fan, struct ferry_follower follower)
{
    const bool is_full = fan->follower_count == FERRY_FAN_FOLLOWERS;
    fan->follower_count += !is_full;
    struct ferry_follower *last =
        &fan->followers[(fan->first_follower + fan->follower_count - 1) % FERRY_FAN_FOLLOWERS];
    if (is_full) {
        follower.signals += last->signals;
        follower.flushes |= last->flushes;
    }
    *last = follower;
    ferry_flow_ticket(fan->head, follower.position, true);
    fan->is_due = true;
}

static int take_follower(struct ferry_fan *fan, struct ferry_follower follower)
{
    if (ferry_fan_is_settled(fan))
        return send_down(fan, follower, &fan->legs_served) ? FERRY_OK : FERRY_AGAIN;
    if (ferry_flow_room(fan->head) == 0)
        return FERRY_AGAIN;
    follow_head(fan, follower);
    return FERRY_OK;
}

/* ---- Data ---- */

/* A put or an add, taken apart. */
struct order {
    enum ferry_opcode opcode; /* without its signal */
    bool signals, has_source;
    struct ferry_put_fields fields;
};

static int read_order(const struct ferry_fan *fan, const struct ferry_slot *trigger, struct order *order)
{
    const uint32_t whole = ferry_unpack_opcode(trigger);
    const uint32_t opcode = whole == FERRY_OPCODE_PUT_SIGNAL      ? FERRY_OPCODE_PUT
                            : whole == FERRY_OPCODE_INLINE_SIGNAL ? FERRY_OPCODE_INLINE
                                                                  : whole;
    const bool has_source =
        opcode == FERRY_OPCODE_PUT || opcode == FERRY_OPCODE_PUT_STRIDED || opcode == FERRY_OPCODE_PUT_LIST;
    *order = (struct order){(enum ferry_opcode)opcode, opcode != whole, has_source,
                            has_source ? ferry_unpack_put(trigger) : ferry_unpack_inline(trigger)};
    if (!has_source && opcode != FERRY_OPCODE_INLINE && opcode != FERRY_OPCODE_ADD &&
        opcode != FERRY_OPCODE_SIGNAL_WORD)
        return ferry_refuse("a team's channel takes puts, adds, signals and flushes, and not opcode %u",
                            opcode);
    /* All members' buffers are of one size, so what the first leg lets through is in range on all. */
    if (order->fields.to != fan->region)
        return ferry_refuse("the destination on a team's channel is region %u; allowed: the team's, %u",
                            order->fields.to, fan->region);
    return FERRY_OK;
}

static bool suits_multicast(const struct ferry_fan *fan, const struct order *order)
{
    if (!fan->multicast.usable || !order->has_source)
        return fan->multicast.usable && order->opcode == FERRY_OPCODE_INLINE;
    const struct ferry_proxy_region *source =
        ferry_table_find(&lane_of(fan)->proxy->regions, order->fields.from);
    return source && fan->head->connection->link->multicast_sources >> source->own.memory.type & 1;
}

static struct ferry_slot without_signal(const struct order *order)
{
    const struct ferry_put_fields *put = &order->fields;
    return order->has_source ? ferry_pack_put(order->opcode, 0, (ferry_ref){put->to}, put->to_offset,
                                              (ferry_ref){put->from}, put->from_offset, put->bytes)
                             : ferry_pack_inline(order->opcode, 0, (ferry_ref){put->to}, put->to_offset,
                                                 put->value, put->bytes);
}

static int multicast(struct ferry_fan *fan, struct ferry_ring *ring, const struct order *order)
{
    struct ferry_proxy *proxy = lane_of(fan)->proxy;
    if ((fan->has_fanned_out && !legs_are_idle(fan)) || ferry_flow_room(fan->head) < FERRY_ROOM_FOR_TRIGGER)
        return FERRY_AGAIN;
    fan->has_fanned_out = false;
    const struct ferry_slot bare = without_signal(order);
    /* The window is in the table only for this call, so no other trigger can name a multicast address. */
    struct ferry_proxy_region *region = ferry_table_find(&proxy->regions, fan->region);
    struct ferry_window **place = &region->peers[fan->head->connection->index];
    struct ferry_window *unicast = *place;
    *place = &fan->multicast;
    int status =
        ferry_transfer_take(proxy, fan->head, order->signals ? &bare : ring->trigger, &ring->parts_taken);
    *place = unicast;
    if (status == FERRY_OK && order->signals)
        follow_head(fan, (struct ferry_follower){ring->tail, 1, false});
    return status;
}

static bool is_in_place(const struct ferry_fan *fan, const struct order *order)
{
    const struct ferry_put_fields *put = &order->fields;
    return order->opcode == FERRY_OPCODE_PUT && put->from == put->to && put->from_offset == put->to_offset &&
           put->to_offset + put->bytes <= fan->multicast.memory.bytes;
}

/* What one member's buffer refuses must not land in the others. */
static int check_buffers(const struct ferry_fan *fan, const struct order *order)
{
    const struct ferry_proxy_region *region = ferry_table_find(&lane_of(fan)->proxy->regions, fan->region);
    const bool adds = order->opcode == FERRY_OPCODE_ADD || order->opcode == FERRY_OPCODE_SIGNAL_WORD;
    for (unsigned member = 0; member < fan->size; member++) {
        const struct ferry_proxy_channel *leg = fan->legs[member];
        const struct ferry_window *window = region->peers[leg->connection->index];
        if (window->refused)
            return ferry_refuse("%s cannot reach the team's buffer on rank %d: %s",
                                leg->connection->transport->name, leg->peer,
                                window->reason ? window->reason : "");
        if (window->memory.read_only)
            return ferry_refuse("the team's buffer on rank %d is read-only", leg->peer);
        if (adds && ((uintptr_t)window->memory.base + order->fields.to_offset) % sizeof(uint64_t) != 0)
            return ferry_refuse("an add's word is not aligned to 8 bytes on rank %d", leg->peer);
    }
    return FERRY_OK;
}

static int fan_out(struct ferry_fan *fan, struct ferry_ring *ring, const struct order *order)
{
    if (!ferry_fan_is_settled(fan))
        return FERRY_AGAIN;
    if (fan->legs_served == 0 && check_buffers(fan, order) != FERRY_OK)
        return FERRY_ERR_TRIGGER;
    fan->has_fanned_out = true;
    for (; fan->legs_served < fan->size; fan->legs_served++, ring->parts_taken = 0) {
        struct ferry_proxy_channel *leg = fan->legs[fan->legs_served];
        int status = FERRY_OK;
        if (ferry_flow_room(leg) < FERRY_ROOM_FOR_TRIGGER)
            return FERRY_AGAIN;
        if (fan->legs_served != fan->own || !is_in_place(fan, order))
            status = ferry_transfer_take(lane_of(fan)->proxy, leg, ring->trigger, &ring->parts_taken);
        else if (order->signals)
            ferry_flow_signal(leg, 1);
        if (status != FERRY_OK)
            return status;
    }
    fan->legs_served = 0;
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
static int check_channels(const struct ferry_fan *fan, bool must_be_open)
{
    int status = failure_of(fan->head);
    for (unsigned member = 0; member < fan->size && status == FERRY_OK; member++) {
        status = failure_of(fan->legs[member]);
        if (status == FERRY_OK && must_be_open && member >= fan->legs_served)
            status = ferry_intake_check_open(fan->legs[member]);
    }
    return status;
}

/* Nothing orders the head with the legs, so a trigger that changes between them waits in the FIFO. */
static int take(struct ferry_fan *fan, struct ferry_ring *ring)
{
    const uint32_t opcode = ferry_unpack_opcode(ring->trigger);
    struct order order;
    int status = check_channels(fan, opcode != FERRY_OPCODE_FLUSH);
    if (status == FERRY_OK)
        status = ferry_intake_check_span(ring);
    if (status != FERRY_OK)
        return status;
    if (opcode == FERRY_OPCODE_FLUSH)
        return take_follower(fan, (struct ferry_follower){ring->tail, 0, true});
    if (opcode == FERRY_OPCODE_GIVE_UP)
        return ferry_intake_give_up(fan->head);
    if (opcode == FERRY_OPCODE_SIGNAL)
        return take_follower(fan,
                             (struct ferry_follower){ring->tail, ferry_unpack_signal(ring->trigger), false});
    status = read_order(fan, ring->trigger, &order);
    if (status != FERRY_OK)
        return status;
    return suits_multicast(fan, &order) ? multicast(fan, ring, &order) : fan_out(fan, ring, &order);
}

bool ferry_fan_take(struct ferry_fan *fan, struct ferry_ring *ring)
{
    const int status = fan->failure.status == FERRY_OK ? take(fan, ring) : FERRY_OK;
    if (status != FERRY_OK && status != FERRY_AGAIN) {
        ferry_outcome_keep(&fan->failure, status);
        fan->is_due = true;
    }
    return status != FERRY_AGAIN;
}

/* ---- Advancing ---- */

static bool release_followers(struct ferry_fan *fan)
{
    const unsigned before = fan->follower_count;
    while (fan->follower_count > 0) {
        const struct ferry_follower first = fan->followers[fan->first_follower];
        if (!ferry_reached(flushed_on(fan->head), first.position) ||
            !send_down(fan, first, &fan->legs_followed))
            break;
        fan->first_follower = (fan->first_follower + 1) % FERRY_FAN_FOLLOWERS;
        fan->follower_count--;
    }
    return fan->follower_count != before;
}

static bool publish_flushes(struct ferry_fan *fan)
{
    uint64_t *published = &fan->head->words->flushed_at_all.count;
    uint64_t least = fan->last_flush;
    for (unsigned member = 0; member < fan->size; member++)
        least = ferry_reached(flushed_on(fan->legs[member]), least) ? least : flushed_on(fan->legs[member]);
    fan->is_flushing = least != fan->last_flush;
    if (least == __atomic_load_n(published, __ATOMIC_RELAXED))
        return false;
    __atomic_store_n(published, least, __ATOMIC_RELEASE); /* [ticket] */
    return true;
}

/*
 * The legs fail, which ends the members' waits, and the head does once they have delivered what came before.
 * Returns whether it has.
 */
static bool wind_down(struct ferry_fan *fan)
{
    bool is_abandoned = fan->head->abandoned;
    for (unsigned member = 0; member < fan->size; member++)
        is_abandoned |= fan->legs[member]->abandoned;
    if (!is_abandoned && !ferry_fan_is_settled(fan))
        return false;
    fan->follower_count = 0;
    for (unsigned member = 0; member < fan->size; member++)
        if (fan->legs[member]->failure == FERRY_OK)
            ferry_flow_fail(fan->legs[member], ferry_outcome_raise(&fan->failure));
    if (!is_abandoned && !legs_are_idle(fan))
        return false;
    ferry_flow_abandon(lane_of(fan)->proxy, fan->head, ferry_outcome_raise(&fan->failure));
    return true;
}

static bool advance(struct ferry_fan *fan)
{
    bool moved = release_followers(fan);
    if (fan->is_flushing)
        moved |= publish_flushes(fan);
    if (fan->failure.status == FERRY_OK)
        ferry_outcome_keep(&fan->failure, check_channels(fan, false));
    fan->is_due =
        fan->failure.status != FERRY_OK ? !wind_down(fan) : fan->follower_count > 0 || fan->is_flushing;
    return moved;
}

bool ferry_fans_advance(struct ferry_lane *lane)
{
    bool moved = false;
    for (struct ferry_fan *fan = lane->fans; fan; fan = fan->next)
        moved |= fan->is_due && advance(fan);
    return moved;
}
