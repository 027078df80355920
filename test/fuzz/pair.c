/* Implements pair.h. */
#include "test/fuzz/pair.h"

#include <stdlib.h>
#include <string.h>

#include <ferry/device.h>
#include <ferry/memory.h>
#include <ferry/multicast.h>
#include <ferry/team.h>

#include "core/bootstrap/oob_private.h"
#include "core/observe/snapshot.h"
#include "core/observe/trace.h"

#ifdef TEST_HAS_VERBS_MOCK
#include "test/verbs/mock/mock.h"

const char *const transport_names[TRANSPORTS] = {"shm", "verbs"};
#else
const char *const transport_names[TRANSPORTS] = {"shm", "shm"};
#endif

unsigned long pair_count_resources(void)
{
    unsigned long count = (unsigned long)count_descriptors();
#ifdef TEST_HAS_VERBS_MOCK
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
static void hide_process_token(struct ferry_message *reply)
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
        asked[header.tag % COUNT_OF(asked)] = (int8_t)header.code;
    if (tamper)
        tamper(&message,
               header.type == FERRY_MESSAGE_REPLY ? asked[header.tag % COUNT_OF(asked)] : FERRY_NONE);
    pthread_mutex_unlock(&lock);
    if (message->header.type == FERRY_MESSAGE_REPLY)
        hide_process_token(message);
    return message;
}

/* ---- The ranks ---- */

struct step_call {
    struct pair_rank *self;
    void (*step)(struct pair_rank *self);
};

static void *run_step(void *argument)
{
    const struct step_call *call = argument;
    call->step(call->self);
    return NULL;
}

void pair_run(struct pair_rank ranks[2], void (*step)(struct pair_rank *self))
{
    pthread_t thread;
    struct step_call call = {&ranks[1], step};
    REQUIRE(pthread_create(&thread, NULL, run_step, &call) == 0);
    step(&ranks[0]);
    pthread_join(thread, NULL);
}

static bool record_status(struct pair_rank *self, int status)
{
    REQUIRE(status <= FERRY_OK);
    ferry_error_keep(&self->error, status);
    return status == FERRY_OK;
}

/* Aborts after a failure, or the other rank would wait for this one until the deadline. */
static bool check_or_abort(struct pair_rank *self, int status)
{
    if (!record_status(self, status))
        ferry_comm_abort(self->comm);
    return status == FERRY_OK;
}

static ferry_options options;
static ferry_id id;

static void join(struct pair_rank *self)
{
    ferry_rank_info peer;
    if (!record_status(self, ferry_comm_create_id(&id, self->rank, 2, &options, &self->comm)))
        return;
    pthread_mutex_lock(&self->comm->oob->lock);
    self->comm->oob->last_request += (uint64_t)self->rank * SECOND_RANKS_TAGS;
    pthread_mutex_unlock(&self->comm->oob->lock);
    REQUIRE_OK(ferry_rank_query(self->comm, 1 - self->rank, &peer));
    REQUIRE(memchr(peer.host, 0, sizeof(peer.host)) && memchr(peer.nic, 0, sizeof(peer.nic)) &&
            memchr(peer.gpu_uuid, 0, sizeof(peer.gpu_uuid)));
}

void pair_join(struct pair_rank ranks[2], int64_t timeout_ms)
{
    ranks[0] = (struct pair_rank){.rank = 0};
    ranks[1] = (struct pair_rank){.rank = 1};
    REQUIRE_OK(ferry_options_init(&options));
    options.timeout_ms = timeout_ms;
    REQUIRE_OK(ferry_id_create(&options, &id));
    pair_run(ranks, join);
}

void pair_set_timeout(struct pair_rank ranks[2], uint64_t timeout_ms)
{
    for (int rank = 0; rank < 2; rank++)
        if (ranks[rank].comm)
            ranks[rank].comm->timeout_ns = ranks[rank].comm->oob->config.timeout_ns = timeout_ms * FERRY_MS;
}

void step_set_up(struct pair_rank *self)
{
    const int peer = 1 - self->rank;
    if (!self->comm || !record_status(self, ferry_alloc(self->comm, FERRY_MEMORY_HOST, PAIR_BYTES,
                                                        (void **)&self->memory[MAPPED])))
        return;
    self->memory[STAGED] = calloc(1, PAIR_BYTES);
    for (int i = 0; i < MEMORIES; i++)
        check_or_abort(self, ferry_region_share(self->comm, self->memory[i], PAIR_BYTES, &self->regions[i]));
    for (uint32_t transport_index = 0; transport_index < TRANSPORTS; transport_index++) {
        const ferry_channel_options params = {.tag = transport_index,
                                              .transport = transport_names[transport_index]};
        record_status(self, ferry_channel_open(self->comm, peer, &params, &self->channels[transport_index]));
    }
    record_status(self, ferry_memory_channel_open(self->comm, peer, self->regions[MAPPED], NULL,
                                                  &self->memory_channel));
    check_or_abort(self, ferry_team_create(self->comm, PAIR_BYTES, NULL, &self->team));
}

/* Each rank has a word of its own at the end of the other's memory. */
static void post_to(struct pair_rank *self, ferry_channel *channel, ferry_region *region)
{
    ferry_region_info peers;
    ferry_ticket ticket = {0};
    const ferry_port port = ferry_channel_port(channel);
    const ferry_ref ref = ferry_region_ref(region);
    if (!record_status(self, ferry_region_query(region, channel, NULL, &peers)))
        return;
    record_status(self, ferry_put_signal(&port, ref, peers.bytes - 8, ref, 0, 8));
    record_status(self, ferry_get(&port, ref, 8, ref, peers.bytes - 8, 8));
    record_status(self, ferry_add(&port, ref, 16, 1));
    if (record_status(self, ferry_flush_begin(&port, &ticket)))
        record_status(self, ferry_ticket_wait_within(&port, ticket, self->comm->timeout_ns));
}

void step_transfer(struct pair_rank *self)
{
    for (int transport_index = 0; transport_index < TRANSPORTS; transport_index++)
        for (int i = 0; i < MEMORIES && self->channels[transport_index]; i++)
            if (self->regions[i])
                post_to(self, self->channels[transport_index], self->regions[i]);
    if (self->memory_channel) {
        const ferry_memory_port port = ferry_memory_channel_port(self->memory_channel);
        if (port.peer.bytes > 0)
            (void)((volatile char *)port.peer.base)[port.peer.bytes - 1];
        record_status(self, ferry_memory_signal(&port));
    }
    const ferry_team_port team = ferry_team_port_of(self->team);
    if (team.key != 0) {
        (void)((volatile char *)ferry_team_address(self->team, 1 - self->rank))[PAIR_BYTES - 1];
        record_status(self, ferry_team_barrier_within(&team, (ferry_crew){0, 1}, FERRY_TEAM_BARRIERS - 1,
                                                      self->comm->timeout_ns));
    }
    if (self->comm)
        check_or_abort(self, ferry_barrier(self->comm));
}

void step_report(struct pair_rank *self)
{
    struct ferry_rank_wait wait = {.peer = 1 - self->rank, .kind = FERRY_AWAITS_MESSAGE};
    char text[4096];
    FILE *out = fmemopen(text, sizeof(text), "w");
    REQUIRE(out);
    for (int i = 0; i < 8; i++)
        ferry_print_wait_chains(self->comm, &(struct ferry_snapshot){.waits = &wait, .wait_count = 1}, out);
    fclose(out);
    ferry_clock_measure(self->comm);
}

void step_split(struct pair_rank *self)
{
    ferry_comm *children[2] = {NULL, NULL};
    ferry_options short_timeout = options;
    if (!self->comm)
        return;
    short_timeout.timeout_ms = (int64_t)(self->comm->timeout_ns / FERRY_MS);
    if (check_or_abort(self, ferry_comm_split(self->comm, 0, 0, &short_timeout, &children[0])))
        check_or_abort(self, ferry_comm_shrink(self->comm, NULL, 0, &short_timeout, &children[1]));
    for (size_t i = 0; i < COUNT_OF(children); i++)
        record_status(self, ferry_comm_destroy(children[i]));
}

void step_leave(struct pair_rank *self)
{
    record_status(self, ferry_comm_destroy(self->comm));
    REQUIRE_OK(ferry_free(self->memory[MAPPED]));
    free(self->memory[STAGED]);
}
