#include "core/observe/snapshot.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <ferry/detail/wait_record.h>

#include "core/channel/channel.h"
#include "core/team/team.h"
#include "proxy/gate.h"
#include "proxy/queue.h"

/* The proxy hands over its lock between two batches, so by then a handler is blocking it. */
#define LOCK_TIMEOUT_NS (500 * FERRY_MS)

/* Many ranks may ask at once, so for a second after such a finding the lock gets only a short try. */
#define SHORT_LOCK_TIMEOUT_NS (2 * FERRY_MS)

/* The watchdog renews its finding several times within this. */
#define FRESH_DELAY_NS (500 * FERRY_MS)

static void add_wait(struct ferry_snapshot *snapshot, struct ferry_rank_wait wait)
{
    if (wait.kind == FERRY_AWAITS_NOTHING)
        return;
    if (snapshot->wait_count == snapshot->wait_capacity) {
        const size_t capacity = 2 * snapshot->wait_capacity + 16;
        struct ferry_rank_wait *grown = realloc(snapshot->waits, capacity * sizeof(wait));
        snapshot->lacks_memory |= !grown;
        if (!grown)
            return;
        snapshot->waits = grown;
        snapshot->wait_capacity = capacity;
    }
    snapshot->waits[snapshot->wait_count++] = wait;
}

static int compare_waits(const void *first, const void *second)
{
    const struct ferry_rank_wait *a = first;
    const struct ferry_rank_wait *b = second;
    return a->waited_ms != b->waited_ms ? (a->waited_ms < b->waited_ms) - (a->waited_ms > b->waited_ms)
                                        : a->peer - b->peer;
}

static uint64_t ms_since(uint64_t time_ns)
{
    const uint64_t now = ferry_now_ns();
    return now > time_ns ? (now - time_ns) / FERRY_MS : 0;
}

static bool is_long(uint64_t since_ns)
{
    return since_ns != 0 && ferry_expired(since_ns + ((uint64_t)1 << FERRY_RECORD_TIME_UNIT));
}

static void add_set_up_wait(void *snapshot, const struct ferry_oob_wait *wait)
{
    const uint32_t kind = wait->type == FERRY_MESSAGE_USER      ? FERRY_AWAITS_MESSAGE
                          : wait->type == FERRY_MESSAGE_REQUEST ? FERRY_AWAITS_ANSWER
                                                                : FERRY_AWAITS_SET_UP;
    if (is_long(wait->since_ns))
        add_wait(snapshot, (struct ferry_rank_wait){
                               .peer = wait->peer, .kind = kind, .waited_ms = ms_since(wait->since_ns)});
}

static void snapshot_teams(ferry_comm *comm, struct ferry_snapshot *snapshot)
{
    pthread_mutex_lock(&comm->teams->lock);
    for (const ferry_team *team = comm->teams->first; team; team = team->next)
        for (unsigned i = 0; i < FERRY_TEAM_WAIT_RECORDS; i++) {
            const struct ferry_recorded_wait wait = ferry_wait_record_read(comm, team->failure.address, i);
            const bool names_rank = wait.kind == FERRY_AWAITS_TRANSFER;
            if (wait.amount < (uint64_t)(names_rank ? comm->size : team->size))
                add_wait(snapshot, (struct ferry_rank_wait){.peer = names_rank ? (int)wait.amount
                                                                               : team->ranks[wait.amount],
                                                            .kind = wait.kind,
                                                            .waited_ms = wait.waited_ms});
        }
    pthread_mutex_unlock(&comm->teams->lock);
}

static int compare_slots(const void *id, const void *row)
{
    return (int)(*(const uint32_t *)id % FERRY_TABLE_SLOTS) -
           (int)(((const struct ferry_channel_row *)row)->id % FERRY_TABLE_SLOTS);
}

/* The rows are in the order of the table's slots. */
static struct ferry_channel_row *find_row(const struct ferry_snapshot *snapshot, uint32_t id)
{
    struct ferry_channel_row *row =
        snapshot->rows ? bsearch(&id, snapshot->rows, snapshot->row_count, sizeof(*row), compare_slots)
                       : NULL;
    return row && row->id == id ? row : NULL;
}

static void count_trigger(void *snapshot, uint32_t channel)
{
    struct ferry_channel_row *row = find_row(snapshot, channel);
    if (row)
        row->counters.in_fifo++;
}

static void add_row(struct ferry_snapshot *snapshot, const ferry_channel *channel)
{
    const struct ferry_proxy_channel *state = &channel->proxy;
    struct ferry_channel_row *row = &snapshot->rows[snapshot->row_count++];
    *row = (struct ferry_channel_row){.id = state->entry.id,
                                      .tag = state->tag,
                                      .peer = state->peer,
                                      .ending = state->ending,
                                      .is_memory = !state->semaphore,
                                      .is_open_here = channel->opened_here,
                                      .is_open_there = channel->opened_there,
                                      .transport =
                                          state->connection ? state->connection->transport->name : NULL};
    snprintf(row->reason, sizeof(row->reason), "%s", state->reason ? state->reason : "");
    ferry_channel_count(channel, &row->counters);
    const uint64_t awaited_ns = channel->comm->proxy->awaited_since_ns;
    if (state->first && is_long(awaited_ns))
        add_wait(snapshot, (struct ferry_rank_wait){state->peer, FERRY_AWAITS_COMPLETION, 0,
                                                    ms_since(awaited_ns), state->tag, channel->peers_id});
    add_wait(snapshot, (struct ferry_rank_wait){state->peer, row->counters.awaited, row->counters.missing,
                                                row->counters.waited_ms, state->tag, channel->peers_id});
}

/* Under the proxy's lock. */
static void snapshot_channels(ferry_comm *comm, struct ferry_snapshot *snapshot)
{
    const struct ferry_proxy *proxy = comm->proxy;
    const ferry_channel *channel;
    snapshot->health.is_proxy_stopped = !proxy->draining;
    snapshot->rows = malloc((proxy->channels.count + (size_t)1) * sizeof(*snapshot->rows));
    snapshot->lacks_memory |= !snapshot->rows;
    for (uint32_t cursor = 0; snapshot->rows && (channel = ferry_table_next(&proxy->channels, &cursor));)
        if (!channel->closed_here)
            add_row(snapshot, channel);
    for (unsigned thread = 0; thread < proxy->config.threads; thread++)
        for (int i = 0; i < proxy->ring_count; i++)
            snapshot->in_fifos += ferry_ring_count(&proxy->threads[thread].rings[i], count_trigger, snapshot);
}

static struct ferry_rank_health read_health(const ferry_comm *comm)
{
    const struct ferry_driver_delay *delay = &comm->connections->driver_delay;
    struct ferry_rank_health health = {.is_aborted = atomic_load(&comm->proxy->aborted)};
    if (delay->seen_ns != 0 && !ferry_expired(delay->seen_ns + FRESH_DELAY_NS)) {
        health.driver_ms = delay->late_ns / FERRY_MS;
        health.driver_has_accepted = delay->is_accepted;
    }
    for (unsigned thread = 0; thread < comm->proxy->config.threads; thread++)
        for (int i = 0; i < comm->proxy->ring_count; i++) {
            const uint64_t since_ns = comm->observers->fifos[thread][i].since_ns;
            if (since_ns != 0 && ms_since(since_ns) > health.full_ms)
                health.full_ms = ms_since(since_ns);
        }
    return health;
}

static bool lock_unless_blocked(ferry_comm *comm)
{
    const uint64_t blocked_ns = comm->observers->blocked_ns;
    const bool was_blocked = blocked_ns != 0 && !ferry_expired(blocked_ns + FERRY_SECOND);
    const bool has_it = ferry_proxy_lock_by(
        comm->proxy, ferry_deadline(was_blocked ? SHORT_LOCK_TIMEOUT_NS : LOCK_TIMEOUT_NS));
    if (has_it || !was_blocked)
        comm->observers->blocked_ns = has_it ? 0 : ferry_now_ns();
    return has_it;
}

static bool lock_with_direct_amounts(ferry_comm *comm)
{
    if (!lock_unless_blocked(comm))
        return false;
    ferry_proxy_unlock(comm->proxy);
    ferry_direct_collect(comm->proxy, NULL, ferry_deadline(LOCK_TIMEOUT_NS), FERRY_COLLECTING_NS / 5);
    return lock_unless_blocked(comm);
}

static int take(ferry_comm *comm, bool (*lock)(ferry_comm *), struct ferry_snapshot *snapshot)
{
    *snapshot = (struct ferry_snapshot){.health = read_health(comm)};
    snapshot->health.is_proxy_blocked = !lock(comm);
    if (!snapshot->health.is_proxy_blocked) {
        snapshot_channels(comm, snapshot);
        ferry_proxy_unlock(comm->proxy);
    }
    snapshot_teams(comm, snapshot);
    ferry_oob_list_waits(comm->oob, add_set_up_wait, snapshot);
    if (snapshot->wait_count > 0)
        qsort(snapshot->waits, snapshot->wait_count, sizeof(*snapshot->waits), compare_waits);
    return snapshot->lacks_memory ? ferry_fail_memory("a hang report") : FERRY_OK;
}

int ferry_snapshot_take(ferry_comm *comm, struct ferry_snapshot *snapshot)
{
    return take(comm, lock_with_direct_amounts, snapshot);
}

int ferry_longest_wait_query(ferry_comm *comm, uint64_t *waited_ms)
{
    struct ferry_snapshot snapshot;
    int status = waited_ms ? ferry_comm_check(comm) : ferry_fail_null("waited_ms");
    if (status != FERRY_OK)
        return status;
    status = take(comm, lock_unless_blocked, &snapshot);
    *waited_ms = snapshot.wait_count > 0 ? snapshot.waits[0].waited_ms : 0;
    ferry_snapshot_free(&snapshot);
    return status;
}

void ferry_snapshot_free(struct ferry_snapshot *snapshot)
{
    free(snapshot->waits);
    free(snapshot->rows);
}

struct ferry_wait_status ferry_snapshot_wait_status(const ferry_comm *comm,
                                                    const struct ferry_snapshot *snapshot, int asker,
                                                    uint32_t channel)
{
    const struct ferry_channel_row *row = find_row(snapshot, channel);
    struct ferry_wait_status wait_status;
    memset(&wait_status, 0, sizeof(wait_status));
    wait_status.health = snapshot->health;
    wait_status.process = getpid();
    if (snapshot->wait_count > 0) {
        wait_status.wait = snapshot->waits[0];
        wait_status.waits_for_added_peer = ferry_is_added_peer(comm, wait_status.wait.peer);
    }
    if (row && row->peer == asker && !(row->is_memory && row->is_open_here)) {
        wait_status.has_channel = true;
        wait_status.has_opened = row->is_open_here;
        wait_status.channel = row->counters;
    }
    return wait_status;
}

int ferry_serve_wait_status(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{

    struct ferry_snapshot snapshot;
    if (!atomic_load(&comm->has_started))
        return FERRY_AGAIN;
    const int status = ferry_snapshot_take(comm, &snapshot);
    const struct ferry_wait_status wait_status =
        ferry_snapshot_wait_status(comm, &snapshot, peer, *(const uint32_t *)request);
    FERRY_REPLY_WITH(reply, wait_status);
    ferry_snapshot_free(&snapshot);
    return status;
}
