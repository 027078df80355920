#include "proxy/gate.h"

#include <assert.h>

#include "proxy/queue_parts.h"

static_assert(offsetof(struct ferry_posters, tickets) - offsetof(struct ferry_posters, signals) ==
                  offsetof(ferry_amounts, tickets),
              "the posters' counts are copied as a ferry_amounts");

#define FOR_EACH_GATE(gate, proxy)                                  \
    for (unsigned each = 0; each < (proxy)->config.threads; each++) \
    LIST_FOREACH(gate, &(proxy)->threads[each].gates, of_thread)

static struct ferry_proxy *proxy_of(const struct ferry_proxy_gate *gate)
{
    return gate->connection->thread->proxy;
}

static uint64_t *state_of(const struct ferry_proxy_gate *gate)
{
    return &((struct ferry_gate *)gate->memory.base)->state;
}

/* ---- The directory ---- */

static bool is_within_reach(const struct ferry_proxy_gate *gate, const struct ferry_memory *memory)
{
    return memory->reach == FERRY_REACH_PINNED ||
           memory->reach == (gate->side == FERRY_SIDE_KERNEL ? FERRY_REACH_GPU : FERRY_REACH_CPU);
}

/* PCIe has no atomic common to GPU and CPU, so each adds only in its own kind of memory. */
static uint64_t rights_of(const struct ferry_proxy_gate *gate, const struct ferry_mapping *mapping)
{
    const bool has_atomics = !mapping->initiator &&
                             (mapping->memory.reach == FERRY_REACH_GPU) == (gate->side == FERRY_SIDE_KERNEL);
    return mapping->memory.read_only ? FERRY_MAY_READ : FERRY_MAY_WRITE | (has_atomics ? FERRY_MAY_ADD : 0);
}

/* This rank's own memory may be in the gates of several proxy threads. */
static void set_slot(struct ferry_proxy_gate *gate, int whose, unsigned slot, struct ferry_mapping *mapping,
                     struct ferry_pair entry)
{
    if (mapping)
        __atomic_fetch_add(&mapping->users, 1, __ATOMIC_RELAXED);
    else
        __atomic_fetch_sub(&gate->mappings[whose][slot]->users, 1, __ATOMIC_RELAXED);
    gate->mappings[whose][slot] = mapping;
    ferry_store_pair_gpu(&gate->directory->entries[whose][slot], entry);
}

/* Memory that is out of reach gets an entry too, so that posters do not look for one again and again. */
static void offer(struct ferry_proxy_gate *gate, struct ferry_proxy_region *region)
{
    const unsigned slot = region->entry.id % FERRY_GATE_SLOTS;
    struct ferry_mapping *const mappings[] = {
        [FERRY_OWN] = &region->own, [FERRY_PEERS] = ferry_mapping_on(region, gate->connection)};
    for (int whose = 0; whose < 2 && !LIST_EMPTY(&gate->channels); whose++) {
        struct ferry_mapping *mapping = mappings[whose];
        if (!mapping || !mapping->usable || gate->mappings[whose][slot])
            continue;
        const struct ferry_pair entry = ferry_dirent_of(
            region->entry.id, (uintptr_t)mapping->memory.base,
            is_within_reach(gate, &mapping->memory) ? mapping->memory.bytes : 0, rights_of(gate, mapping));
        set_slot(gate, whose, slot, mapping, ferry_dirent_stamp(entry, FERRY_IN_DIRECTORY));
    }
}

static void offer_all(struct ferry_proxy_gate *gate)
{
    const struct ferry_table *regions = &proxy_of(gate)->regions;
    for (uint32_t cursor = 0, found = 0; found < regions->count; found++)
        offer(gate, ferry_table_next(regions, &cursor));
}

/* The gate is closed and empty. A slot that falls free goes to another region whose id leads there. */
static void sweep(struct ferry_proxy_gate *gate)
{
    struct ferry_entry *const *regions = proxy_of(gate)->regions.slots;
    const bool is_unused = LIST_EMPTY(&gate->channels);
    for (int whose = 0; whose < 2; whose++)
        for (unsigned slot = 0; slot < FERRY_GATE_SLOTS; slot++) {
            const struct ferry_mapping *mapping = gate->mappings[whose][slot];
            if (!mapping || (mapping->usable && !is_unused))
                continue;
            set_slot(gate, whose, slot, NULL, (struct ferry_pair){{0, 0}});
            for (unsigned i = slot; i < FERRY_TABLE_SLOTS && !is_unused; i += FERRY_GATE_SLOTS)
                if (regions[i])
                    offer(gate, (struct ferry_proxy_region *)regions[i]);
        }
}

/* ---- Opening and closing ---- */

/* No two gates share a generation, so a port that has outlived its gate finds nothing in the next one there.
 */
static void next_generation(struct ferry_proxy_gate *gate)
{
    const uint8_t last_stamp = (uint8_t)gate->generation;
    do
        gate->generation = atomic_fetch_add(&proxy_of(gate)->generations, 1) & INT32_MAX;
    while ((uint8_t)gate->generation == 0 || (uint8_t)gate->generation == last_stamp);
}

static bool permits_gates(const struct ferry_proxy *proxy)
{
    return proxy->draining && !proxy->is_suspended;
}

static void permit(struct ferry_proxy_gate *gate)
{
    if (gate->generation == 0)
        next_generation(gate);
    if (!gate->is_closing && !LIST_EMPTY(&gate->channels) && permits_gates(proxy_of(gate)))
        __atomic_store_n(&gate->directory->permit, gate->generation, __ATOMIC_RELEASE);
}

static bool was_ever_opened(const struct ferry_proxy_gate *gate)
{
    return __atomic_load_n(&gate->directory->opened, __ATOMIC_RELAXED) != 0;
}

/* ---- Counting ---- */

static void make_due(struct ferry_proxy_channel *channel)
{
    struct ferry_direct *direct = &channel->direct;
    direct->wants_counts = true;
    if (direct->is_due)
        return;
    direct->is_due = true;
    direct->next_due = direct->gate->first_due;
    direct->gate->first_due = channel;
    atomic_fetch_add(&proxy_of(direct->gate)->due_channels, 1);
}

static void take_counts(struct ferry_proxy_channel *channel, const uint64_t *counts)
{
    struct ferry_observer *observer = &thread_of(channel)->observer;
    const ferry_amounts before = channel->direct.amounts;
    channel->direct.amounts =
        (ferry_amounts){ferry_load_sys(counts), ferry_load_sys(counts + 1), ferry_load_sys(counts + 2)};
    if (observer->observations)
        ferry_observe_direct(observer, channel, &before);
}

/* Returns whether the channel's counts are up to date. Only the proxy thread `submits`. */
static bool count(struct ferry_proxy_channel *channel, bool submits)
{
    struct ferry_direct *direct = &channel->direct;
    struct ferry_proxy_gate *gate = direct->gate;
    if (direct->is_reading || !direct->wants_counts || (gate->is_closing && !channel->goes_direct))
        return !direct->is_reading && !direct->wants_counts;
    if (gate->side == FERRY_SIDE_HOST) {
        take_counts(channel, &((const struct ferry_posters *)direct->posters.base)->signals);
    } else if (was_ever_opened(gate)) {
        struct ferry_error failure = {FERRY_OK, ""};
        direct->read = (struct ferry_op){.kind = FERRY_OP_PUT,
                                         .to = &direct->counts,
                                         .from = &direct->posters,
                                         .from_offset = offsetof(struct ferry_posters, signals),
                                         .bytes = sizeof(ferry_amounts)};
        const int result =
            submits ? ferry_loopback_submit(&gate->loopback, &direct->read, &failure) : FERRY_AGAIN;
        if (result == FERRY_AGAIN)
            return false;
        direct->is_reading = result == FERRY_IN_FLIGHT;
    }
    direct->wants_counts = false;
    return !direct->is_reading;
}

/* ---- Progress ---- */

static bool take_completions(struct ferry_proxy_gate *gate)
{
    struct ferry_op_queue completed = {NULL, NULL};
    struct ferry_error failure = {FERRY_OK, ""}, stall = {FERRY_OK, ""};
    const bool moved = ferry_loopback_progress(&gate->loopback, &completed, &failure, &stall);
    for (struct ferry_op *op; (op = ferry_op_queue_pop(&completed));) {
        if (op == &gate->drain) {
            gate->is_draining = false;
            gate->must_drain = op->status != FERRY_OK;
            continue;
        }
        struct ferry_proxy_channel *channel =
            (struct ferry_proxy_channel *)((char *)op - offsetof(struct ferry_proxy_channel, direct.read));
        channel->direct.is_reading = false;
        if (op->status == FERRY_OK)
            take_counts(channel, (const uint64_t *)channel->direct.counts.base);
    }
    return moved;
}

static void drain(struct ferry_proxy_gate *gate, bool submits)
{
    struct ferry_error failure = {FERRY_OK, ""};
    if (gate->side == FERRY_SIDE_HOST) {
        /* [left] Pairs with the posters' release: what they did inside the gate has arrived. */
        gate->must_drain = (uint32_t)ferry_acquire_sys(state_of(gate)) != 0;
    } else if (submits && !gate->is_draining) {
        gate->drain =
            (struct ferry_op){.kind = FERRY_OP_DRAIN, .to = &gate->memory, .bytes = sizeof(uint64_t)};
        const int result = ferry_loopback_submit(&gate->loopback, &gate->drain, &failure);
        gate->is_draining = result == FERRY_IN_FLIGHT;
        gate->must_drain = result != FERRY_OK || gate->drain.status != FERRY_OK;
    }
}

/* Does what can be done now, and returns whether more is left. */
static bool advance(struct ferry_proxy_gate *gate, bool submits)
{
    if (gate->must_drain)
        drain(gate, submits);
    if (gate->is_closing && !gate->must_drain) {
        gate->is_closing = false;
        sweep(gate);
        permit(gate);
    }
    for (struct ferry_proxy_channel **link = &gate->first_due, *channel; (channel = *link);) {
        channel->direct.is_due = !count(channel, submits);
        if (channel->direct.is_due) {
            link = &channel->direct.next_due;
        } else {
            *link = channel->direct.next_due;
            atomic_fetch_sub(&proxy_of(gate)->due_channels, 1);
        }
    }
    return gate->is_closing || gate->first_due;
}

static void advance_or_hand_over(struct ferry_proxy_gate *gate)
{
    if (!advance(gate, false))
        return;
    gate->connection->thread->has_gate_work = true;
    ferry_proxy_wake(proxy_of(gate));
}

/* [opening] Pairs with ferry_gate_open(). A gate that no poster has opened needs no drain. */
static void close_gate(struct ferry_proxy_gate *gate)
{
    struct ferry_directory *directory = gate->directory;
    if (!gate->is_closing && ferry_load_sys(&directory->permit) != 0 &&
        ferry_store_then_load_sys(&directory->permit, 0, &directory->opened) == gate->generation) {
        gate->must_drain = true;
        next_generation(gate);
        if (gate->side == FERRY_SIDE_HOST)
            __atomic_fetch_or(state_of(gate), FERRY_GATE_CLOSED, __ATOMIC_SEQ_CST);
    }
    gate->is_closing = true;
    advance_or_hand_over(gate);
}

/* The gate stays open, and what waits for it goes on waiting. Posters at least stop when they see this. */
static void fail_channels(struct ferry_proxy_gate *gate)
{
    while (!LIST_EMPTY(&gate->channels))
        ferry_queue_fail(LIST_FIRST(&gate->channels),
                         ferry_fail(gate->drain.status, "the direct path cannot be closed: %s",
                                    gate->loopback.loops[true].link->failure.reason));
}

static void release_held_tickets(struct ferry_proxy_thread *thread)
{
    struct ferry_proxy_channel *channel;
    thread->holds_tickets = false;
    for (uint32_t cursor = 0; (channel = ferry_table_next(&thread->proxy->channels, &cursor));)
        if (channel->connection && thread_of(channel) == thread && channel->holds_tickets) {
            channel->holds_tickets = false;
            if (channel->first)
                activate(channel);
        }
}

bool ferry_gates_advance(struct ferry_proxy_thread *thread)
{
    struct ferry_proxy_gate *gate;
    bool moved = false;
    bool is_any_closing = false;
    thread->has_gate_work = false;
    LIST_FOREACH(gate, &thread->gates, of_thread)
    if (gate->is_closing || gate->first_due) {
        moved |= gate->side == FERRY_SIDE_KERNEL && take_completions(gate);
        thread->has_gate_work |= advance(gate, true);
        if (gate->must_drain && gate->drain.status != FERRY_OK)
            fail_channels(gate);
        is_any_closing |= gate->is_closing;
    }
    if (thread->holds_tickets && !is_any_closing)
        release_held_tickets(thread);
    return moved;
}

/* ---- For the core ---- */

void ferry_gates_offer(struct ferry_proxy *proxy, struct ferry_proxy_region *region)
{
    struct ferry_proxy_gate *gate;
    FOR_EACH_GATE(gate, proxy)
    offer(gate, region);
}

void ferry_gates_withdraw(struct ferry_proxy *proxy, const struct ferry_proxy_region *region)
{
    struct ferry_proxy_gate *gate;
    FOR_EACH_GATE(gate, proxy)
    for (int whose = 0; whose < 2; whose++) {
        const struct ferry_mapping *mapping = gate->mappings[whose][region->entry.id % FERRY_GATE_SLOTS];
        if (mapping && !mapping->usable)
            close_gate(gate);
    }
}

void ferry_gates_follow_proxy(struct ferry_proxy *proxy)
{
    struct ferry_proxy_gate *gate;
    FOR_EACH_GATE(gate, proxy)
    (permits_gates(proxy) ? permit : close_gate)(gate);
}

bool ferry_gates_are_settled(const void *proxy)
{
    const struct ferry_proxy_gate *gate;
    bool is_any_closing = false;
    FOR_EACH_GATE(gate, (const struct ferry_proxy *)proxy)
    is_any_closing |= gate->is_closing;
    return !is_any_closing;
}

void ferry_direct_join(struct ferry_proxy_channel *channel)
{
    struct ferry_proxy_gate *gate = channel->direct.gate;
    if (!gate || channel->failure != FERRY_OK || channel->peer_closed)
        return;
    const bool is_first = LIST_EMPTY(&gate->channels);
    LIST_INSERT_HEAD(&gate->channels, channel, direct.of_gate);
    channel->goes_direct = true;
    ferry_direct_grant_signals(channel);
    __atomic_store_n(&channel->direct.grant->channel, channel->entry.id, __ATOMIC_RELEASE);
    if (is_first)
        offer_all(gate);
    permit(gate);
}

void ferry_direct_leave(struct ferry_proxy_channel *channel)
{
    if (!channel->goes_direct)
        return;
    channel->goes_direct = false;
    LIST_REMOVE(channel, direct.of_gate);
    __atomic_store_n(&channel->direct.grant->channel, 0, __ATOMIC_RELAXED);
    make_due(channel);
    close_gate(channel->direct.gate);
}

/* The word takes atomics from one side only, which is the waiters'. */
void ferry_direct_grant_signals(const struct ferry_proxy_channel *channel)
{
    const struct ferry_signal_word *behind = channel->goes_direct ? &channel->semaphore->behind : NULL;
    if (!behind || !behind->memory || behind->memory->lacks_atomics ||
        (behind->memory->reach == FERRY_REACH_GPU) != (channel->direct.gate->side == FERRY_SIDE_KERNEL))
        return;
    const char *word = behind->memory->base + behind->offset + FERRY_DIRECT_SIGNALS * sizeof(uint64_t);
    __atomic_store_n(&channel->direct.grant->signal, (uintptr_t)word, __ATOMIC_RELEASE);
}

static void request_counts(struct ferry_proxy *proxy, struct ferry_proxy_channel *only)
{
    struct ferry_proxy_gate *gate;
    struct ferry_proxy_channel *channel;
    if (only && only->goes_direct) {
        make_due(only);
        advance_or_hand_over(only->direct.gate);
    }
    if (only)
        return;
    FOR_EACH_GATE(gate, proxy)
    {
        LIST_FOREACH(channel, &gate->channels, direct.of_gate)
        make_due(channel);
        advance_or_hand_over(gate);
    }
}

void ferry_direct_collect(struct ferry_proxy *proxy, struct ferry_proxy_channel *channel,
                          uint64_t lock_deadline, uint64_t patience_ns)
{
    const bool is_in_handler = ferry_proxy_this_thread(proxy) != NULL;
    if (!is_in_handler && !ferry_proxy_lock_by(proxy, lock_deadline))
        return;
    request_counts(proxy, channel);
    const bool waits = !is_in_handler && (!channel || channel->direct.is_due);
    ferry_proxy_unlock(proxy);
    for (const uint64_t deadline = ferry_deadline(patience_ns);
         waits && atomic_load(&proxy->due_channels) > 0 && !ferry_expired(deadline);) {
        ferry_proxy_wake(proxy);
        ferry_sleep(20 * FERRY_US);
    }
}
