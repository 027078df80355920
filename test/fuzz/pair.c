#include "test/fuzz/pair.h"

#include <stdlib.h>
#include <string.h>

#include <ferry/device.h>
#include <ferry/memory.h>
#include <ferry/multicast.h>
#include <ferry/team.h>

#include "core/bootstrap/oob_private.h"
#include "core/observe/trace.h"
#include "core/observe/wait_chain.h"

#ifdef FERRY_HAS_VERBS
#include "test/verbs/mock/mock.h"

const char *const way_names[WAYS] = {"shm", "verbs"};
#else
const char *const way_names[WAYS] = {"shm", "shm"};
#endif

unsigned long pair_holdings(void)
{
    unsigned long count = (unsigned long)count_descriptors();
#ifdef FERRY_HAS_VERBS
    count += verbs_mock_counts().objects;
#endif
    return count;
}

/* ---- Tampering ---- */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pair_tamper_fn *tamper;

/* The ranks number their requests alike, so the second starts far off. */
enum { SECOND_RANKS_TAGS = 1 << 15 };
static int8_t asked[2 * SECOND_RANKS_TAGS];

__typeof__(ferry_message_create) __real_ferry_message_create, __wrap_ferry_message_create;

void pair_tamper(pair_tamper_fn *function)
{
    pthread_mutex_lock(&lock);
    tamper = function;
    pthread_mutex_unlock(&lock);
}

void pair_resize(struct ferry_message **message, size_t bytes)
{
    struct ferry_message *old = *message;
    struct ferry_header header = old->header;
    header.bytes = bytes;
    *message = __real_ferry_message_create(header, NULL);
    REQUIRE(*message);
    memset((*message)->data, 0, bytes);
    memcpy((*message)->data, old->data, bytes < old->header.bytes ? bytes : old->header.bytes);
    ferry_message_destroy(old);
}

/* Within a process Ferry would use the memory handle's address as it is. */
static void disguise(struct ferry_message *reply)
{
    const struct ferry_token process = ferry_process_token();
    char *found = memmem(reply->data, reply->header.bytes, &process, sizeof(process));
    if (found)
        *found = (char)~*found;
}

/* Only senders come through here: the receiver's call is within the file that has the function. */
struct ferry_message *__wrap_ferry_message_create(struct ferry_header header, const void *data)
{
    struct ferry_message *message = __real_ferry_message_create(header, data);
    if (!message)
        return NULL;
    pthread_mutex_lock(&lock);
    if (header.type == FERRY_MESSAGE_REQUEST)
        asked[header.tag % COUNT(asked)] = (int8_t)header.code;
    if (tamper)
        tamper(&message, header.type == FERRY_MESSAGE_REPLY ? asked[header.tag % COUNT(asked)] : FERRY_NONE);
    pthread_mutex_unlock(&lock);
    if (message->header.type == FERRY_MESSAGE_REPLY)
        disguise(message);
    return message;
}

/* ---- The ranks ---- */

struct errand {
    struct end *end;
    void (*step)(struct end *end);
};

static void *run_errand(void *argument)
{
    const struct errand *errand = argument;
    errand->step(errand->end);
    return NULL;
}

void pair_run(struct end ends[2], void (*step)(struct end *end))
{
    pthread_t thread;
    struct errand errand = {&ends[1], step};
    REQUIRE(pthread_create(&thread, NULL, run_errand, &errand) == 0);
    step(&ends[0]);
    pthread_join(thread, NULL);
}

static bool went_well(struct end *end, int status)
{
    REQUIRE(status <= FERRY_OK);
    ferry_error_keep(&end->outcome, status);
    return status == FERRY_OK;
}

/* The other would wait for this one until the deadline. */
static bool went_well_together(struct end *end, int status)
{
    if (!went_well(end, status))
        ferry_comm_abort(end->comm);
    return status == FERRY_OK;
}

static ferry_options options;
static ferry_id id;

static void join(struct end *end)
{
    ferry_rank_info peer;
    if (!went_well(end, ferry_comm_create_id(&id, end->rank, 2, &options, &end->comm)))
        return;
    pthread_mutex_lock(&end->comm->oob->lock);
    end->comm->oob->last_request += (uint64_t)end->rank * SECOND_RANKS_TAGS;
    pthread_mutex_unlock(&end->comm->oob->lock);
    REQUIRE_OK(ferry_rank_query(end->comm, 1 - end->rank, &peer));
    REQUIRE(memchr(peer.host, 0, sizeof(peer.host)) && memchr(peer.nic, 0, sizeof(peer.nic)) &&
            memchr(peer.gpu_uuid, 0, sizeof(peer.gpu_uuid)));
}

void pair_join(struct end ends[2], int64_t timeout_ms)
{
    ends[0] = (struct end){.rank = 0};
    ends[1] = (struct end){.rank = 1};
    REQUIRE_OK(ferry_options_init(&options));
    options.timeout_ms = timeout_ms;
    REQUIRE_OK(ferry_id_create(&options, &id));
    pair_run(ends, join);
}

void pair_hurry(struct end ends[2], uint64_t timeout_ms)
{
    for (int rank = 0; rank < 2; rank++)
        if (ends[rank].comm)
            ends[rank].comm->timeout_ns = ends[rank].comm->oob->config.timeout_ns = timeout_ms * FERRY_MS;
}

void end_furnish(struct end *end)
{
    const int peer = 1 - end->rank;
    if (!end->comm ||
        !went_well(end, ferry_alloc(end->comm, FERRY_MEMORY_HOST, END_BYTES, (void **)&end->memory[MAPPED])))
        return;
    end->memory[STAGED] = calloc(1, END_BYTES);
    for (int i = 0; i < MEMORIES; i++)
        went_well_together(end, ferry_region_share(end->comm, end->memory[i], END_BYTES, &end->regions[i]));
    for (uint32_t way = 0; way < WAYS; way++) {
        const ferry_channel_options params = {.tag = way, .transport = way_names[way]};
        went_well(end, ferry_channel_open(end->comm, peer, &params, &end->channels[way]));
    }
    went_well(end,
              ferry_memory_channel_open(end->comm, peer, end->regions[MAPPED], NULL, &end->memory_channel));
    went_well_together(end, ferry_team_create(end->comm, END_BYTES, NULL, &end->team));
}

/* Each rank has a word of its own at the end of the other's memory. */
static void post_to(struct end *end, ferry_channel *channel, ferry_region *region)
{
    ferry_region_info peers;
    ferry_ticket ticket = {0};
    const ferry_port port = ferry_channel_port(channel);
    const ferry_ref ref = ferry_region_ref(region);
    if (!went_well(end, ferry_region_query(region, channel, NULL, &peers)))
        return;
    went_well(end, ferry_put_signal(&port, ref, peers.bytes - 8, ref, 0, 8));
    went_well(end, ferry_get(&port, ref, 8, ref, peers.bytes - 8, 8));
    went_well(end, ferry_add(&port, ref, 16, 1));
    if (went_well(end, ferry_flush_begin(&port, &ticket)))
        went_well(end, ferry_ticket_wait_within(&port, ticket, end->comm->timeout_ns));
}

void end_exercise(struct end *end)
{
    for (int way = 0; way < WAYS; way++)
        for (int i = 0; i < MEMORIES && end->channels[way]; i++)
            if (end->regions[i])
                post_to(end, end->channels[way], end->regions[i]);
    if (end->memory_channel) {
        const ferry_memory_port port = ferry_memory_channel_port(end->memory_channel);
        if (port.peer.bytes > 0)
            (void)((volatile char *)port.peer.base)[port.peer.bytes - 1];
        went_well(end, ferry_memory_signal(&port));
    }
    const ferry_team_port team = ferry_team_port_of(end->team);
    if (team.key != 0) {
        (void)((volatile char *)ferry_team_address(end->team, 1 - end->rank))[END_BYTES - 1];
        went_well(end, ferry_team_barrier_within(&team, (ferry_crew){0, 1}, FERRY_TEAM_BARRIERS - 1,
                                                 end->comm->timeout_ns));
    }
    if (end->comm)
        went_well_together(end, ferry_barrier(end->comm));
}

void end_inquire(struct end *end)
{
    struct ferry_rank_wait wait = {.peer = 1 - end->rank, .kind = FERRY_AWAITS_MESSAGE};
    char text[4096];
    FILE *out = fmemopen(text, sizeof(text), "w");
    REQUIRE(out);
    for (int i = 0; i < 8; i++)
        ferry_print_wait_chains(end->comm, &(struct ferry_snapshot){.waits = &wait, .wait_count = 1}, out);
    fclose(out);
    ferry_clock_measure(end->comm);
}

void end_split(struct end *end)
{
    ferry_comm *children[2] = {NULL, NULL};
    ferry_options hurried = options;
    if (!end->comm)
        return;
    hurried.timeout_ms = (int64_t)(end->comm->timeout_ns / FERRY_MS);
    if (went_well_together(end, ferry_comm_split(end->comm, 0, 0, &hurried, &children[0])))
        went_well_together(end, ferry_comm_shrink(end->comm, NULL, 0, &hurried, &children[1]));
    for (size_t i = 0; i < COUNT(children); i++)
        went_well(end, ferry_comm_destroy(children[i]));
}

void end_leave(struct end *end)
{
    went_well(end, ferry_comm_destroy(end->comm));
    REQUIRE_OK(ferry_free(end->memory[MAPPED]));
    free(end->memory[STAGED]);
}
