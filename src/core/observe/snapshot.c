#include "core/observe/snapshot.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <ferry/detail/note.h>

#include "core/comm/added_peers.h"
#include "core/observe/counters.h"
#include "core/team/team.h"
#include "proxy/queue_stats.h"

/* The proxy hands over its lock between two batches, so by then a handler is blocking it. */
#define LOCK_PATIENCE_NS (500 * FERRY_MS)

/* Many ranks may ask at once, so for a second after such a finding a glance will do. */
#define GLANCE_NS (2 * FERRY_MS)

/* The watchdog renews its finding several times within this. */
#define FRESH_DELAY_NS (500 * FERRY_MS)

static void add_wait(struct ferry_survey *survey, struct ferry_rank_wait wait)
{
    if (wait.kind == FERRY_AWAITS_NOTHING)
        return;
    if (survey->wait_count == survey->wait_capacity) {
        const size_t capacity = 2 * survey->wait_capacity + 16;
        struct ferry_rank_wait *grown = realloc(survey->waits, capacity * sizeof(wait));
        survey->lacks_memory |= !grown;
        if (!grown)
            return;
        survey->waits = grown;
        survey->wait_capacity = capacity;
    }
    survey->waits[survey->wait_count++] = wait;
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
    return since_ns != 0 && ferry_expired(since_ns + ((uint64_t)1 << FERRY_NOTE_TIME_UNIT));
}

static void add_set_up_wait(void *survey, const struct ferry_mesh_wait *wait)
{
    const uint32_t kind = wait->type == FERRY_MESSAGE_USER      ? FERRY_AWAITS_MESSAGE
                          : wait->type == FERRY_MESSAGE_REQUEST ? FERRY_AWAITS_ANSWER
                                                                : FERRY_AWAITS_SET_UP;
    if (is_long(wait->since_ns))
        add_wait(survey, (struct ferry_rank_wait){
                             .peer = wait->peer, .kind = kind, .waited_ms = ms_since(wait->since_ns)});
}

static void survey_teams(ferry_comm *comm, struct ferry_survey *survey)
{
    pthread_mutex_lock(&comm->teams.lock);
    for (const ferry_team *team = comm->teams.first; team; team = team->next)
        for (unsigned i = 0; i < FERRY_TEAM_NOTES; i++) {
            const struct ferry_noted_wait wait = ferry_note_read(comm, team->failure.address, i);
            const bool names_rank = wait.kind == FERRY_AWAITS_TRANSFER;
            if (wait.amount < (uint64_t)(names_rank ? comm->size : team->size))
                add_wait(survey, (struct ferry_rank_wait){.peer = names_rank ? (int)wait.amount
                                                                             : team->ranks[wait.amount],
                                                          .kind = wait.kind,
                                                          .waited_ms = wait.waited_ms});
        }
    pthread_mutex_unlock(&comm->teams.lock);
}

static int compare_slots(const void *id, const void *row)
{
    return (int)(*(const uint32_t *)id % FERRY_TABLE_SLOTS) -
           (int)(((const struct ferry_channel_row *)row)->id % FERRY_TABLE_SLOTS);
}

/* The rows are in the order of the table's slots. */
static struct ferry_channel_row *find_row(const struct ferry_survey *survey, uint32_t id)
{
    struct ferry_channel_row *row =
        survey->rows ? bsearch(&id, survey->rows, survey->row_count, sizeof(*row), compare_slots) : NULL;
    return row && row->id == id ? row : NULL;
}

static void count_trigger(void *survey, uint32_t channel)
{
    struct ferry_channel_row *row = find_row(survey, channel);
    if (row)
        row->counters.in_fifo++;
}

static void add_row(struct ferry_survey *survey, const ferry_channel *channel)
{
    const struct ferry_proxy_channel *state = &channel->proxy;
    struct ferry_channel_row *row = &survey->rows[survey->row_count++];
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
        add_wait(survey, (struct ferry_rank_wait){state->peer, FERRY_AWAITS_LANDING, 0, ms_since(awaited_ns),
                                                  state->tag, channel->peers_id});
    add_wait(survey, (struct ferry_rank_wait){state->peer, row->counters.awaited, row->counters.missing,
                                              row->counters.waited_ms, state->tag, channel->peers_id});
}

/* Under the proxy's lock. */
static void survey_channels(ferry_comm *comm, struct ferry_survey *survey)
{
    const struct ferry_proxy *proxy = comm->proxy;
    const ferry_channel *channel;
    survey->condition.is_proxy_stopped = !proxy->draining;
    survey->rows = malloc((proxy->channels.count + (size_t)1) * sizeof(*survey->rows));
    survey->lacks_memory |= !survey->rows;
    for (uint32_t cursor = 0; survey->rows && (channel = ferry_table_next(&proxy->channels, &cursor));)
        if (!channel->closed_here)
            add_row(survey, channel);
    for (unsigned lane = 0; lane < proxy->config.lanes; lane++)
        for (int i = 0; i < proxy->ring_count; i++)
            survey->in_fifos += ferry_census_ring(&proxy->lanes[lane].rings[i], count_trigger, survey);
}

static struct ferry_condition read_condition(const ferry_comm *comm)
{
    const struct ferry_driver_delay *delay = &comm->observers.driver_delay;
    struct ferry_condition condition = {.is_aborted = atomic_load(&comm->proxy->aborted)};
    if (delay->seen_ns != 0 && !ferry_expired(delay->seen_ns + FRESH_DELAY_NS)) {
        condition.driver_ms = delay->late_ns / FERRY_MS;
        condition.driver_has_accepted = delay->is_accepted;
    }
    for (unsigned lane = 0; lane < comm->proxy->config.lanes; lane++)
        for (int i = 0; i < comm->proxy->ring_count; i++) {
            const uint64_t since_ns = comm->observers.fifos[lane][i].since_ns;
            if (since_ns != 0 && ms_since(since_ns) > condition.full_ms)
                condition.full_ms = ms_since(since_ns);
        }
    return condition;
}

static bool lock_unless_blocked(ferry_comm *comm)
{
    const uint64_t blocked_ns = comm->observers.blocked_ns;
    const bool glances = blocked_ns != 0 && !ferry_expired(blocked_ns + FERRY_SECOND);
    const bool has_it =
        ferry_proxy_lock_by(comm->proxy, ferry_deadline(glances ? GLANCE_NS : LOCK_PATIENCE_NS));
    if (has_it || !glances)
        comm->observers.blocked_ns = has_it ? 0 : ferry_now_ns();
    return has_it;
}

int ferry_survey_take(ferry_comm *comm, struct ferry_survey *survey)
{
    *survey = (struct ferry_survey){.condition = read_condition(comm)};
    survey->condition.is_proxy_blocked = !lock_unless_blocked(comm);
    if (!survey->condition.is_proxy_blocked) {
        survey_channels(comm, survey);
        ferry_proxy_unlock(comm->proxy);
    }
    survey_teams(comm, survey);
    ferry_mesh_list_waits(comm->mesh, add_set_up_wait, survey);
    if (survey->wait_count > 0)
        qsort(survey->waits, survey->wait_count, sizeof(*survey->waits), compare_waits);
    return survey->lacks_memory ? ferry_fail_memory("a hang report") : FERRY_OK;
}

void ferry_survey_free(struct ferry_survey *survey)
{
    free(survey->waits);
    free(survey->rows);
}

struct ferry_plight ferry_survey_plight(const ferry_comm *comm, const struct ferry_survey *survey, int asker,
                                        uint32_t channel)
{
    const struct ferry_channel_row *row = find_row(survey, channel);
    struct ferry_plight plight;
    memset(&plight, 0, sizeof(plight));
    plight.condition = survey->condition;
    plight.process = getpid();
    if (survey->wait_count > 0) {
        plight.wait = survey->waits[0];
        plight.waits_for_guest = ferry_is_guest(comm, plight.wait.peer);
    }
    if (row && row->peer == asker && !(row->is_memory && row->is_open_here)) {
        plight.has_channel = true;
        plight.has_opened = row->is_open_here;
        plight.channel = row->counters;
    }
    return plight;
}

int ferry_serve_plight(ferry_comm *comm, int peer, const void *request, struct ferry_reply *reply)
{
    static_assert(sizeof(struct ferry_plight) <= sizeof(reply->data), "a plight must fit in a reply");
    struct ferry_survey survey;
    if (!atomic_load(&comm->has_started))
        return FERRY_AGAIN;
    const int status = ferry_survey_take(comm, &survey);
    const struct ferry_plight plight = ferry_survey_plight(comm, &survey, peer, *(const uint32_t *)request);
    memcpy(reply->data, &plight, sizeof(plight));
    reply->bytes = sizeof(plight);
    ferry_survey_free(&survey);
    return status;
}
