/* Submitting and retiring a channel's queued work, in the order that the contracts require. */
#include "proxy/gate.h"
#include "proxy/queue_parts.h"
#include "proxy/staging/staging.h"

/* A signal may merge into the next across a put of up to this size, until this many have merged. */
enum { SMALL_PUT = 16 << 10, MOST_MERGED = 64 };

static struct ferry_proxy_connection *connection_of(const struct ferry_work *work)
{
    return work->by_network ? work->channel->connection->network : work->channel->connection;
}

/* Of the path that the channel's transfers in flight take. */
static bool is_ordered(const struct ferry_proxy_channel *channel)
{
    const struct ferry_proxy_connection *connection =
        channel->by_network ? channel->connection->network : channel->connection;
    return connection->transport->capabilities & FERRY_CAP_ORDERED && !channel->staging;
}

static void keep_busy(struct ferry_proxy_connection *connection)
{
    if (connection->busy)
        return;
    connection->busy = true;
    connection->next_busy = connection->thread->busy;
    connection->thread->busy = connection;
}

static void stall(struct ferry_proxy_channel *channel)
{
    struct ferry_proxy_connection *connection = channel->connection;
    if (channel->stalled)
        return;
    channel->stalled = true;
    channel->next_stalled = NULL;
    *(connection->first_stalled ? &connection->last_stalled->next_stalled : &connection->first_stalled) =
        channel;
    connection->last_stalled = channel;
    keep_busy(connection);
}

/* ---- Submitting ---- */

static struct ferry_staging_initiator *initiator_of(const struct ferry_work *work)
{
    return work->kind == FERRY_WORK_TRANSFER ? work->initiator : NULL;
}

static void abandon_for(struct ferry_proxy_channel *channel, const struct ferry_proxy_connection *connection,
                        const struct ferry_error *error)
{
    ferry_queue_abandon(thread_of(channel)->proxy, channel,
                        ferry_fail(error->status, "%s: %s", connection->transport->name, error->reason));
}

static bool goes_to_gauge(const struct ferry_proxy_semaphore *semaphore, enum ferry_op_kind kind)
{
    return kind == FERRY_OP_SIGNAL || semaphore->follows_to_gauge;
}

static void complete(struct ferry_work *work)
{
    struct ferry_proxy_channel *channel = work->channel;
    work->state = FERRY_WORK_DONE;
    if (work->kind == FERRY_WORK_TRANSFER && --channel->transfers_in_flight == 0)
        channel->fenced = false;
    if (work->kind == FERRY_WORK_SIGNAL && goes_to_gauge(channel->semaphore, work->op.kind))
        channel->semaphore->in_flight--;
    if (work->op.status != FERRY_OK)
        abandon_for(channel, connection_of(work),
                    initiator_of(work) ? &work->initiator->failure : &connection_of(work)->link->failure);
}

static bool submit(struct ferry_work *work)
{
    struct ferry_proxy_channel *channel = work->channel;
    struct ferry_proxy_connection *connection = connection_of(work);
    int result = FERRY_IN_FLIGHT;
    if (initiator_of(work))
        ferry_initiator_submit(work->initiator, work);
    else
        result = connection->transport->submit(connection->link, &work->op);
    if (result == FERRY_AGAIN) {
        stall(channel);
        return false;
    }
    thread_of(channel)->observer.counters.transport_ops += ferry_op_pieces(&work->op);
    work->state = FERRY_WORK_IN_FLIGHT;
    channel->transfers_in_flight += work->kind == FERRY_WORK_TRANSFER;
    if (result == FERRY_IN_FLIGHT) {
        connection->in_flight++;
        keep_busy(connection);
    } else {
        complete(work);
    }
    return true;
}

/* Tells the waiters to poll the word in their own memory. The next direct signal cancels the hint. */
static void leave_hint(const struct ferry_signal_word *word)
{
    ferry_store_signal(word->memory, word->offset + offsetof(struct ferry_gauge, hint), word->total + 1);
}

static bool submit_signal(struct ferry_work *work, enum ferry_op_kind kind)
{
    struct ferry_proxy_semaphore *semaphore = work->channel->semaphore;
    const bool to_gauge = goes_to_gauge(semaphore, kind);
    struct ferry_signal_word *word = to_gauge ? &semaphore->gauge : &semaphore->behind;
    if (kind == FERRY_OP_SIGNAL && semaphore->in_flight > 0) {
        stall(work->channel);
        return false;
    }
    work->by_network = to_gauge && work->channel->connection->network;
    work->op = (struct ferry_op){.kind = kind,
                                 .to = word->memory,
                                 .to_offset = word->offset,
                                 .bytes = sizeof(uint64_t),
                                 .value = word->total + work->amount,
                                 .increment = work->amount};
    semaphore->in_flight += to_gauge;
    if (!submit(work)) {
        semaphore->in_flight -= to_gauge;
        return false;
    }
    word->total += work->amount;
    if (!to_gauge && stores_signals(work->channel))
        leave_hint(&semaphore->gauge);
    return true;
}

static bool submit_ordered(struct ferry_work *work)
{
    work->op.fenced = work->channel->fenced;
    if (!submit(work))
        return false;
    work->channel->fenced = false;
    return true;
}

/*
 * Where ops complete in any order, a put may still start ahead of an earlier signal, unless it touches what
 * the transfers before that signal do.
 */
static bool submit_unordered(struct ferry_work *work)
{
    struct ferry_proxy_channel *channel = work->channel;
    struct ferry_extent *written = &channel->written;
    if (work->op.kind == FERRY_OP_ADD_BEHIND) {
        if (channel->transfers_in_flight > 0)
            return false;
        work->op.kind = FERRY_OP_ADD;
    }
    work->op.fenced = false;
    const bool is_one_range = work->op.kind != FERRY_OP_GET && work->op.strides.blocks == 0;
    const struct ferry_mapping *mapping = is_one_range ? work->to : NULL;
    const uint64_t begin = work->op.to_offset;
    const uint64_t end = begin + work->op.bytes;
    if (channel->fenced && (channel->connection->loops_back || !mapping || written->mapping != mapping ||
                            (begin < written->end && end > written->begin)))
        return false;
    if (channel->transfers_in_flight == 0)
        *written = (struct ferry_extent){mapping, begin, end};
    if (!submit(work))
        return false;
    written->mapping = written->mapping == mapping ? mapping : NULL;
    written->begin = begin < written->begin ? begin : written->begin;
    written->end = end > written->end ? end : written->end;
    return true;
}

/* Nothing orders two links or staging areas, so a channel's transfers in flight all take one path. */
static bool submit_transfer(struct ferry_work *work)
{
    struct ferry_proxy_channel *channel = work->channel;
    const bool changes_path = channel->staging != work->initiator || channel->by_network != work->by_network;
    if ((changes_path || work->goes_last) && channel->transfers_in_flight > 0)
        return false;
    channel->by_network = work->by_network;
    channel->staging = work->initiator;
    return is_ordered(channel) ? submit_ordered(work) : submit_unordered(work);
}

/* Behind puts, each signal costs the transport an op. "Signal, small put, signal" needs only the last. */
static bool merge_into_next(struct ferry_work *signal)
{
    struct ferry_work *put = signal->next;
    if (!put || put->kind != FERRY_WORK_TRANSFER || put->op.bytes > SMALL_PUT || put->op.strides.blocks > 0 ||
        put->initiator || put->by_network || !put->next || put->next->kind != FERRY_WORK_SIGNAL ||
        signal->amount >= MOST_MERGED)
        return false;
    put->next->amount += signal->amount;
    signal->amount = 0;
    signal->state = FERRY_WORK_DONE;
    return true;
}

/* Returns whether the cursor may pass the entry. */
static bool start(struct ferry_work *work)
{
    struct ferry_proxy_channel *channel = work->channel;
    if (channel->abandoned) {
        work->state = FERRY_WORK_DONE;
        return true;
    }
    if (work->state == FERRY_WORK_UNANSWERED)
        return false;
    if (work->kind == FERRY_WORK_TRANSFER)
        return submit_transfer(work);
    channel->fenced = channel->transfers_in_flight > 0;
    if (work->kind == FERRY_WORK_SIGNAL && channel->fenced && is_ordered(channel) && !channel->by_network &&
        !channel->connection->link->is_on_cpu &&
        (channel->semaphore->behind.memory || channel->semaphore->follows_to_gauge))
        return merge_into_next(work) || submit_signal(work, FERRY_OP_SIGNAL_BEHIND);
    work->state = FERRY_WORK_HELD;
    return true;
}

/* ---- Retiring ---- */

static bool finish_signal(struct ferry_work *work)
{
    /* There is no gauge if the peer had closed its end before this rank opened. */
    if (store_signal(work->channel, work->amount) || !work->channel->semaphore->gauge.memory)
        return true;
    return submit_signal(work, FERRY_OP_SIGNAL) && work->state == FERRY_WORK_DONE;
}

/* For the oldest entry: all before it have completed. Returns whether it is done too. */
static bool finish(struct ferry_work *work)
{
    if (work->state != FERRY_WORK_HELD)
        return work->state == FERRY_WORK_DONE;
    if (work->channel->abandoned)
        return true;
    if (work->kind == FERRY_WORK_SIGNAL)
        return finish_signal(work);
    if (work->channel->holds_tickets)
        return false;
    if (work->channel->goes_direct)
        ferry_direct_publish(work->channel, work->amount);
    /* [ticket] Pairs with the acquire in ferry_await(): the puts' sources have been read. */
    __atomic_store_n(&work->channel->words->flushed.count, work->amount, __ATOMIC_RELEASE);
    return true;
}

static void retire(struct ferry_proxy_channel *channel)
{
    struct ferry_work *work;
    while ((work = channel->first) != channel->cursor && finish(work)) {
        ferry_work_count(work, channel->abandoned ? &channel->dropped : &channel->completed);
        if (work->kind == FERRY_WORK_TRANSFER) {
            count_user(channel, work->to, (uint64_t)-1);
            if (work->from)
                count_user(channel, work->from, (uint64_t)-1);
            if (work->op.pieces)
                ferry_run_free(&channel->connection->runs, &work->op);
        }
        channel->first = work->next;
        ferry_work_free(work);
    }
}

static void take_turn(struct ferry_proxy_channel *channel)
{
    channel->batch_key.header = 0;
    retire(channel);
    while (channel->cursor && start(channel->cursor)) {
        channel->cursor = channel->cursor->next;
        retire(channel);
    }
    if (channel->goes_direct && !channel->first)
        ferry_direct_publish(channel, ferry_ring_taken(channel->ring));
    if (channel->failure != FERRY_OK && !channel->first)
        ferry_queue_report_failure(thread_of(channel)->proxy, channel);
}

static void advance(struct ferry_proxy_channel *channel)
{
    struct ferry_observer *observer = &thread_of(channel)->observer;
    if (!observer->observations) {
        take_turn(channel);
        return;
    }
    const ferry_amounts before = channel->completed;
    ferry_observe_turn(observer, channel);
    take_turn(channel);
    ferry_observe_progress(observer, channel, &before);
}

static bool advance_active(struct ferry_proxy_thread *thread)
{
    bool any = thread->first_active != NULL;
    while (thread->first_active) {
        struct ferry_proxy_channel *channel = thread->first_active;
        thread->first_active = channel->next_active;
        channel->active = false;
        advance(channel);
    }
    return any;
}

/* Stalled channels take turns. The first that finds no room ends the round, so a round stays cheap. */
static void retry_stalled(struct ferry_proxy_connection *connection)
{
    struct ferry_proxy_channel *channel;
    do {
        channel = connection->first_stalled;
        connection->first_stalled = channel->next_stalled;
        channel->stalled = false;
        advance(channel);
    } while (!channel->stalled && connection->first_stalled);
}

static bool is_held_up(const struct ferry_proxy_channel *channel,
                       const struct ferry_proxy_connection *connection,
                       const struct ferry_staging_initiator *initiator)
{
    if (initiator)
        return channel->staging == initiator && channel->transfers_in_flight > 0;
    if (channel->first && channel->first->state == FERRY_WORK_IN_FLIGHT &&
        connection_of(channel->first) == connection)
        return true;
    return channel->stalled && channel->connection == connection;
}

/* Fails the channels that wait for the initiator, or for the link if it is NULL. Their ops may yet arrive. */
static void report_stall(const struct ferry_proxy_connection *connection,
                         const struct ferry_staging_initiator *initiator, struct ferry_error *stall)
{
    struct ferry_proxy_channel *channel;
    for (uint32_t cursor = 0; (channel = ferry_table_next(&connection->thread->proxy->channels, &cursor));)
        if (channel->connection && channel->connection->thread == connection->thread && !channel->abandoned &&
            is_held_up(channel, connection, initiator))
            abandon_for(channel, connection, stall);
    stall->status = FERRY_OK;
}

static void complete_all(struct ferry_proxy_connection *connection, struct ferry_op_queue *completed)
{
    for (struct ferry_op *op; (op = ferry_op_queue_pop(completed));) {
        struct ferry_work *work = (struct ferry_work *)op;
        connection->in_flight--;
        if (op->is_hop) {
            ferry_initiator_hop_completed(op);
        } else {
            complete(work);
            activate(work->channel);
        }
    }
}

static bool progress(struct ferry_proxy_connection *connection)
{
    struct ferry_op_queue completed = {NULL, NULL};
    bool moved = connection->transport->progress(connection->link, &completed);
    if (connection->link->failure.status != FERRY_OK && !connection->is_broken) {
        const struct ferry_proxy_config *config = &connection->thread->proxy->config;
        connection->is_broken = true;
        config->on_break(config->context, connection);
    }
    complete_all(connection, &completed);
    if (connection->link->stall.status != FERRY_OK)
        report_stall(connection, NULL, &connection->link->stall);
    for (int i = 0; i < FERRY_STAGING_KINDS; i++) {
        struct ferry_staging_initiator *initiator = connection->initiators[i];
        if (!initiator)
            continue;
        moved |= ferry_initiator_progress(initiator, &completed);
        complete_all(connection, &completed);
        if (initiator->stall.status != FERRY_OK)
            report_stall(connection, initiator, &initiator->stall);
    }
    if (connection->first_stalled)
        retry_stalled(connection);
    return moved;
}

bool ferry_queue_run(struct ferry_proxy_thread *thread)
{
    bool moved = advance_active(thread);
    for (struct ferry_proxy_connection **link = &thread->busy; *link;) {
        struct ferry_proxy_connection *connection = *link;
        moved |= progress(connection);
        /* Its channels may have put another connection at the head of the list. */
        while (*link != connection)
            link = &(*link)->next_busy;
        connection->busy = connection->in_flight > 0 || connection->first_stalled;
        if (connection->busy)
            link = &connection->next_busy;
        else
            *link = connection->next_busy;
    }
    return advance_active(thread) || moved;
}

void ferry_queue_count(const struct ferry_proxy_channel *channel, ferry_channel_counters *counters)
{
    ferry_amounts *const with_direct[] = {&counters->posted, &counters->carried, &counters->completed,
                                          &counters->direct};
    for (size_t i = 0; i < sizeof(with_direct) / sizeof(with_direct[0]); i++)
        ferry_amounts_add(with_direct[i], channel->direct.amounts);
    ferry_amounts_add(&counters->posted, channel->completed);
    ferry_amounts_add(&counters->posted, channel->dropped);
    ferry_amounts_add(&counters->carried, channel->completed);
    ferry_amounts_add(&counters->completed, channel->completed);
    ferry_amounts_add(&counters->dropped, channel->dropped);
    for (const struct ferry_work *work = channel->first; work; work = work->next) {
        const bool is_done = work->state == FERRY_WORK_DONE;
        ferry_work_count(work, &counters->posted);
        if (channel->abandoned)
            ferry_work_count(work, &counters->dropped);
        else if (is_done || work->state == FERRY_WORK_IN_FLIGHT)
            ferry_work_count(work, &counters->carried);
        if (is_done && !channel->abandoned)
            ferry_work_count(work, &counters->completed);
    }
}
