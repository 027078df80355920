/* Making a communicator. Every way to start comes down to two allgathers, and a vote over the new sockets. */
#include "core/comm/start.h"

#include <assert.h>
#include <stdlib.h>

#include "base/settings.h"
#include "base/shortage.h"
#include "core/bootstrap/root.h"
#include "core/channel/channel.h"
#include "core/comm/commit.h"
#include "core/comm/locality.h"
#include "core/connection/wireup.h"

/* Its layout stays the same in every version, so that a mismatch can be reported. */
struct introduction {
    int32_t status, rank;
    uint32_t version, cpu_words;
    struct ferry_token node, nonce;
    uint64_t counter_start;
    struct ferry_token proof; /* so that ranks with different secrets are told so here */
};

static struct ferry_token proof_of(struct ferry_token key, struct ferry_token nonce)
{
    static const char purpose[] = "an introduction to the other ranks";
    return ferry_token_mac(ferry_token_mac(key, purpose, sizeof(purpose)), &nonce, sizeof(nonce));
}

/* In the place of a status: the rank has no room for the others' reasons, so none are gathered. */
enum { HAS_NO_MEMORY = INT32_MIN };

/* Even a rank with no memory takes part in the first round. It never reads what it gathers. */
static int decline(const struct ferry_founders *founders)
{
    static struct introduction unread[FERRY_MAX_RANKS];
    const struct introduction mine = {
        .status = HAS_NO_MEMORY, .rank = founders->self.rank, .version = FERRY_PROTOCOL_VERSION};
    founders->allgather(founders->context, &mine, unread, sizeof(mine));
    return ferry_fail_memory("a communicator");
}

static int32_t status_in(const void *all, size_t bytes, int rank)
{
    return *(const int32_t *)((const char *)all + (size_t)rank * bytes);
}

/* Reasons are long, so they are gathered only once some rank has failed. */
static int explain_failure(const struct ferry_founders *founders, const struct ferry_outcome *mine,
                           int failed, struct ferry_outcome *all)
{
    int status = founders->allgather(founders->context, mine, all, sizeof(*mine));
    return ferry_fail(FERRY_ERR_REMOTE, "rank %d failed to start: %.*s", failed, FERRY_REASON_BYTES - 1,
                      status == FERRY_OK ? all[failed].reason : ferry_last_error());
}

/* Both records begin with a status. A rank that has failed still takes part, so that all fail together. */
static int exchange(const struct ferry_founders *founders, const struct ferry_outcome *outcome, int32_t *mine,
                    void *all, size_t bytes)
{
    *mine = outcome->status;
    int status = founders->allgather(founders->context, mine, all, bytes);
    for (int rank = 0; rank < founders->self.size && status == FERRY_OK; rank++)
        if (status_in(all, bytes, rank) == HAS_NO_MEMORY)
            status = ferry_fail(FERRY_ERR_REMOTE, "rank %d failed to start: out of memory", rank);
    for (int rank = 0; rank < founders->self.size && status == FERRY_OK; rank++)
        if (status_in(all, bytes, rank) != FERRY_OK)
            status = explain_failure(founders, outcome, rank, all);
    return outcome->status != FERRY_OK ? ferry_outcome_raise(outcome) : status;
}

static int introduce(ferry_comm *comm, const struct ferry_founders *founders, const ferry_options *options,
                     struct ferry_cards *cards)
{
    const struct introduction *all = cards->all;
    struct ferry_outcome outcome = {FERRY_OK, ""};
    struct introduction mine = {.rank = comm->rank,
                                .version = FERRY_PROTOCOL_VERSION,
                                .cpu_words = ferry_member_cpu_words(),
                                .node = ferry_node_token()};
    if (ferry_token_equal(mine.node, (struct ferry_token){{0, 0}}))
        ferry_outcome_keep(&outcome, FERRY_ERR_SYSTEM);
    ferry_outcome_keep(&outcome, ferry_options_resolve(options, &comm->options));
    ferry_outcome_keep(&outcome, ferry_token_random(&mine.nonce));
    ferry_outcome_keep(&outcome, ferry_token_random(&comm->guests.secret));
    const struct ferry_token key = ferry_token_with_secret(founders->self.key, comm->options.secret);
    mine.counter_start = comm->options.counter_start;
    mine.proof = proof_of(key, mine.nonce);
    int status = exchange(founders, &outcome, &mine.status, cards->all, sizeof(mine));
    for (int rank = 0; rank < comm->size && status == FERRY_OK; rank++) {
        if (all[rank].rank != rank)
            status = ferry_fail(FERRY_ERR_ARGUMENT, "the allgather put rank %d in the place of rank %d",
                                all[rank].rank, rank);
        else if (all[rank].version != all[0].version)
            status = ferry_fail(FERRY_ERR_DENIED, "rank %d speaks protocol version %u, and rank 0 version %u",
                                rank, all[rank].version, all[0].version);
        else if (!ferry_token_equal(all[rank].proof, proof_of(key, all[rank].nonce)))
            status = ferry_fail(FERRY_ERR_DENIED, "rank %d holds another secret than rank %d (FERRY_SECRET)",
                                rank, comm->rank);
        comm->members[rank].site.node = all[rank].node;
        comm->members[rank].counter_start = all[0].counter_start;
        if (all[rank].cpu_words > cards->cpu_words && all[rank].cpu_words <= FERRY_CPU_WORDS)
            cards->cpu_words = all[rank].cpu_words;
    }
    if (status != FERRY_OK)
        return status;
    /* Someone who overhears the meeting learns the nonce, but not the key. */
    comm->key = ferry_token_mac(key, &all[0].nonce, sizeof(all[0].nonce));
    comm->options.counter_start = all[0].counter_start;
    comm->timeout_ns = ferry_options_timeout_ns(&comm->options);
    ferry_log_set_level((enum ferry_log_level)comm->options.log);
    return FERRY_OK;
}

/* Room for a record of any round. */
union record {
    struct introduction introduction;
    char card[sizeof(struct ferry_card) + sizeof(struct ferry_cpus)];
    struct ferry_outcome outcome;
};

static_assert(sizeof(union record) * FERRY_MAX_RANKS <= FERRY_MAX_FOUNDING,
              "a split's records must fit in a message");

static int swap_cards(ferry_comm *comm, const struct ferry_founders *founders,
                      const struct ferry_cards *cards, struct ferry_card *mine)
{
    struct ferry_outcome outcome = {FERRY_OK, ""};
    ferry_outcome_keep(&outcome, ferry_member_settle(comm, founders->parent));
    ferry_member_write_card(comm, cards->cpu_words, mine);
    int status = exchange(founders, &outcome, &mine->status, cards->all, ferry_card_bytes(cards));
    if (status == FERRY_OK)
        ferry_member_read_cards(comm, cards);
    return status;
}

/* All that needs the founders' allgather. `comm` is to be passed to finish(), whatever the result. */
static int begin(const struct ferry_founders *founders, const ferry_options *options, ferry_comm **comm)
{
    const size_t size = (size_t)founders->self.size;
    ferry_comm *made = *comm = malloc(sizeof(*made));
    if (!made)
        return decline(founders);
    *made = (ferry_comm){.rank = founders->self.rank,
                         .size = founders->self.size,
                         .peer_count = founders->self.size,
                         .gpu = FERRY_NONE,
                         .process = ferry_process_token(),
                         .members = ferry_peer_array_create(founders->self.size, sizeof(*made->members)),
                         .contacts = ferry_peer_array_create(founders->self.size, sizeof(*made->contacts)),
                         .guests = {.lock = PTHREAD_MUTEX_INITIALIZER},
                         .teams = {.lock = PTHREAD_MUTEX_INITIALIZER},
                         .listeners = {-1, -1},
                         .clerk = FERRY_CLERK_INITIALIZER,
                         .observers = FERRY_OBSERVERS_INITIALIZER,
                         .rails = FERRY_RAILS_INITIALIZER,
                         .aborting = PTHREAD_MUTEX_INITIALIZER};
    for (size_t rank = 0; rank < size && made->contacts; rank++)
        pthread_mutex_init(&made->contacts[rank].setup, NULL);
    struct ferry_cards cards = {malloc(size * sizeof(union record)), 0};
    void *card = calloc(1, sizeof(union record));
    int status = cards.all && card && made->members && made->contacts
                     ? introduce(made, founders, options, &cards)
                     : decline(founders);
    if (status == FERRY_OK)
        status = swap_cards(made, founders, &cards, card);
    ferry_cells_init(&made->host_cells, FERRY_NONE, made->pace.numa_node);
    ferry_cells_init(&made->signal_cells, FERRY_NONE, made->pace.numa_node);
    ferry_cells_init(&made->gpu_cells, made->gpu, made->pace.numa_node);
    free(cards.all);
    free(card);
    return status;
}

static int start_proxy(ferry_comm *comm)
{
    const struct ferry_proxy_config config = {.ring = {.slots = (uint64_t)comm->options.fifo_size,
                                                       .start = comm->options.counter_start,
                                                       .timeout_ns = comm->timeout_ns,
                                                       .gpu = comm->gpu,
                                                       .stream = comm->stream,
                                                       .numa_node = comm->pace.numa_node},
                                              .pace = &comm->pace,
                                              .lanes = (unsigned)comm->options.proxy_threads,
                                              .draining = comm->options.proxy_autostart,
                                              .on_failure = ferry_channel_report_failure,
                                              .on_break = ferry_crossing_report_break,
                                              .context = comm,
                                              .mail_signal = ferry_channel_mail_signal};
    const int status = ferry_proxy_create(&config, &comm->proxy);
    return status == FERRY_OK ? ferry_observers_start(comm) : status;
}

static int start_mesh(ferry_comm *comm, struct ferry_token id_key)
{
    const struct ferry_mesh_config config = {
        .self = {comm->rank, comm->size, comm->key},
        .timeout_ns = comm->timeout_ns,
        .keepalive_ns = ferry_options_keepalive_ns(&comm->options),
        .listeners = {comm->listeners[0], comm->listeners[1]},
        .secret = comm->guests.secret,
        .id_key = id_key,
        .service = comm->proxy ? ferry_comm_service(comm) : (struct ferry_mesh_service){NULL, NULL, NULL}};
    comm->listeners[0] = comm->listeners[1] = -1;
    int status = ferry_mesh_create(&config, &comm->mesh);
    for (int rank = 0; rank < comm->size && status == FERRY_OK; rank++) {
        const struct ferry_member *member = &comm->members[rank];
        bool is_local = member->info.node == comm->members[comm->rank].info.node;
        ferry_mesh_set_address(comm->mesh, rank, is_local ? member->local_address : member->network_address);
    }
    return status;
}

static int vote(ferry_comm *comm, const struct ferry_founders *founders, int status)
{
    struct ferry_outcome outcome = {FERRY_OK, ""};
    ferry_outcome_keep(&outcome, ferry_start_vote(comm, founders, status));
    ferry_outcome_keep(&outcome, ferry_mesh_outlive_id(comm->mesh));
    atomic_store(&comm->has_started, outcome.status == FERRY_OK);
    if (outcome.status == FERRY_OK)
        ferry_observers_fix_clock(comm);
    return ferry_outcome_raise(&outcome);
}

static int finish(const struct ferry_founders *founders, int status, ferry_comm *made, ferry_comm **comm)
{
    struct ferry_outcome outcome = {FERRY_OK, ""};
    if (status == FERRY_OK) {
        ferry_outcome_keep(&outcome, start_proxy(made));
        status = start_mesh(made, founders->id_key);
    }
    if (status == FERRY_OK)
        status = vote(made, founders, ferry_outcome_raise(&outcome));
    ferry_outcome_keep(&outcome, status);
    if (status == FERRY_OK)
        *comm = made;
    else if (made)
        ferry_comm_free(made, 0);
    return ferry_outcome_raise(&outcome);
}

int ferry_comm_found(const struct ferry_founders *founders, const ferry_options *options, ferry_comm **comm)
{
    ferry_comm *made = NULL;
    const int status = begin(founders, options, &made);
    return finish(founders, status, made, comm);
}

/* ---- From the caller's allgather ---- */

struct callback {
    ferry_allgather_fn function;
    void *context;
};

static int gather_by_callback(void *context, const void *mine, void *all, size_t bytes)
{
    const struct callback *callback = context;
    int result = callback->function(callback->context, mine, all, bytes);
    return result == 0 ? FERRY_OK
                       : ferry_fail(FERRY_ERR_SYSTEM, "the caller's allgather returned %d", result);
}

int ferry_comm_create_allgather(ferry_allgather_fn allgather, void *context, int rank, int size,
                                const ferry_options *options, ferry_comm **comm)
{
    if (!comm)
        return ferry_fail_null("comm");
    *comm = NULL;
    int status = allgather ? ferry_check_rank(rank, size) : ferry_fail_null("allgather");
    if (status != FERRY_OK)
        return status;
    struct callback callback = {allgather, context};
    const struct ferry_founders founders = {
        {rank, size, {{0, 0}}}, gather_by_callback, &callback, {{0, 0}}, NULL, NULL};
    return ferry_comm_found(&founders, options, comm);
}

/* ---- From a meeting ---- */

static int gather_by_mesh(void *mesh, const void *mine, void *all, size_t bytes)
{
    return ferry_mesh_allgather(mesh, FERRY_OK, mine, all, bytes);
}

/* A rank whose options were refused still comes, to fail the others. It is patient for only this long. */
#define BAD_NEWS_TIMEOUT_NS (10 * FERRY_SECOND)

struct arrival {
    const ferry_options *given;
    ferry_options options;
    struct ferry_outcome outcome;
    struct ferry_meeting meeting;
};

static int prepare(const ferry_options *given, struct arrival *arrival, ferry_comm **comm)
{
    *arrival = (struct arrival){.given = given};
    if (!comm)
        return ferry_fail_null("comm");
    *comm = NULL;
    ferry_outcome_keep(&arrival->outcome, ferry_options_resolve(given, &arrival->options));
    ferry_log_set_level((enum ferry_log_level)arrival->options.log);
    return FERRY_OK;
}

static int attend(struct arrival *arrival, ferry_comm **comm)
{
    struct ferry_mesh *mesh = NULL;
    ferry_comm *made = NULL;
    uint64_t timeout_ns = ferry_options_timeout_ns(&arrival->options);
    if (arrival->outcome.status != FERRY_OK && timeout_ns > BAD_NEWS_TIMEOUT_NS)
        timeout_ns = BAD_NEWS_TIMEOUT_NS;
    arrival->meeting.self.key = ferry_token_with_secret(arrival->meeting.self.key, arrival->options.secret);
    int status = FERRY_OK;
    unsigned tries = 0;
    /* An id's listener is closed by a failure, which tells the others. */
    do
        status = ferry_meeting_open(&arrival->meeting, timeout_ns,
                                    ferry_options_keepalive_ns(&arrival->options), &mesh);
    while (arrival->meeting.listener < 0 && ferry_shortage_may_pass(status, &tries));
    if (status != FERRY_OK)
        return status;
    const struct ferry_founders founders = {arrival->meeting.self,   gather_by_mesh, mesh,
                                            arrival->meeting.id_key, NULL,           NULL};
    status = ferry_meeting_prepare_relays(&arrival->meeting, arrival->options.socket_ifname, mesh);
    if (status == FERRY_OK)
        status = begin(&founders, arrival->given, &made);
    /* Before the vote, so that a rank which goes on to its next communicator cannot find this meeting. */
    ferry_meeting_close(mesh, status);
    return finish(&founders, status, made, comm);
}

/* `status` is that of finding the meeting. A refused setting is reported first, since it may be the cause. */
static int create_at(int status, struct arrival *arrival, ferry_comm **comm)
{
    ferry_outcome_keep(&arrival->outcome, status == FERRY_OK ? attend(arrival, comm) : status);
    return ferry_outcome_raise(&arrival->outcome);
}

int ferry_comm_create(const ferry_options *options, ferry_comm **comm)
{
    struct arrival arrival;
    int status = prepare(options, &arrival, comm);
    if (status == FERRY_OK)
        status = ferry_meeting_of_launcher(&arrival.options, &arrival.meeting);
    return create_at(status, &arrival, comm);
}

int ferry_comm_create_address(const char *address, const char *secret, int rank, int size,
                              const ferry_options *options, ferry_comm **comm)
{
    struct arrival arrival;
    int status = prepare(options, &arrival, comm);
    if (status == FERRY_OK)
        status = ferry_meeting_at(address, secret, rank, size, &arrival.options, &arrival.meeting);
    return create_at(status, &arrival, comm);
}

int ferry_comm_create_id(const ferry_id *id, int rank, int size, const ferry_options *options,
                         ferry_comm **comm)
{
    struct arrival arrival;
    int status = prepare(options, &arrival, comm);
    if (status == FERRY_OK)
        status = ferry_meeting_of_id(id, rank, size, &arrival.meeting);
    if (status == FERRY_OK && arrival.meeting.has_porter)
        status = ferry_porter_ask(&arrival.meeting, &arrival.options);
    return create_at(status, &arrival, comm);
}
