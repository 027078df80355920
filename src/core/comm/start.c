/* Making a communicator. Every way to start comes down to two allgathers, and a commit on the new sockets. */

#include <assert.h>
#include <stdlib.h>

#include "base/agree.h"
#include "base/settings.h"
#include "base/shortage.h"
#include "core/bootstrap/allgather.h"
#include "core/bootstrap/rendezvous.h"
#include "core/channel/channel.h"
#include "core/comm/addresses.h"
#include "core/comm/locality.h"
#include "core/connection/wireup.h"
#include "core/observe/observers.h"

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

/* Even a rank with no memory takes part in the first round. It never reads what it gathers. */
static int decline(const struct ferry_start_params *params)
{
    static struct introduction unread[FERRY_MAX_RANKS];
    const struct introduction mine = {
        .status = FERRY_AGREE_NO_MEMORY, .rank = params->self.rank, .version = FERRY_PROTOCOL_VERSION};
    params->allgather(params->context, &mine, unread, sizeof(mine));
    return ferry_fail_memory("a communicator");
}

static int introduce(ferry_comm *comm, const struct ferry_start_params *params, const ferry_options *options,
                     struct ferry_rank_records *records)
{
    const struct introduction *all = records->all;
    struct ferry_error error = {FERRY_OK, ""};
    struct introduction mine = {.rank = comm->rank,
                                .version = FERRY_PROTOCOL_VERSION,
                                .cpu_words = ferry_locality_cpu_words(),
                                .node = ferry_node_token()};
    if (ferry_token_equal(mine.node, (struct ferry_token){{0, 0}}))
        ferry_error_keep(&error, FERRY_ERR_SYSTEM);
    ferry_error_keep(&error, ferry_options_resolve(options, &comm->options));
    ferry_error_keep(&error, ferry_token_random(&mine.nonce));
    ferry_error_keep(&error, ferry_token_random(&comm->secret));
    const struct ferry_token key = ferry_token_with_secret(params->self.key, comm->options.secret);
    mine.counter_start = comm->options.counter_start;
    mine.proof = proof_of(key, mine.nonce);
    int status = ferry_agree(params->allgather, params->context, comm->size, &error, &mine.status,
                             records->all, sizeof(mine));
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
        comm->peer_infos[rank].locality.node = all[rank].node;
        comm->peer_infos[rank].counter_start = all[0].counter_start;
        if (all[rank].cpu_words > records->cpu_words && all[rank].cpu_words <= FERRY_CPU_WORDS)
            records->cpu_words = all[rank].cpu_words;
    }
    if (status != FERRY_OK)
        return status;
    /* Someone who overhears the rendezvous learns the nonce, but not the key. */
    comm->key = ferry_token_mac(key, &all[0].nonce, sizeof(all[0].nonce));
    comm->options.counter_start = all[0].counter_start;
    comm->timeout_ns = ferry_options_timeout_ns(&comm->options);
    ferry_log_set_level((enum ferry_log_level)comm->options.log);
    return FERRY_OK;
}

/* Room for a record of any round. */
union record {
    struct introduction introduction;
    char record[sizeof(struct ferry_rank_record) + sizeof(struct ferry_cpus)];
    struct ferry_error error;
};

static_assert(sizeof(union record) * FERRY_MAX_RANKS <= FERRY_MAX_SPLIT,
              "a split's records must fit in a message");

static int swap_rank_records(ferry_comm *comm, const struct ferry_start_params *params,
                             const struct ferry_rank_records *records, struct ferry_rank_record *mine)
{
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, ferry_locality_find(comm, params->parent.comm));
    ferry_locality_write_record(comm, records->cpu_words, mine);
    int status = ferry_agree(params->allgather, params->context, comm->size, &error, &mine->status,
                             records->all, ferry_rank_record_bytes(records));
    if (status == FERRY_OK)
        ferry_locality_read_records(comm, records);
    return status;
}

/* All that needs the params' allgather. `comm` is to be passed to finish(), whatever the result.
 * `rendezvous` may be NULL. */
static int begin(const struct ferry_start_params *params, const ferry_options *options,
                 struct ferry_oob *rendezvous, ferry_comm **comm)
{
    const size_t size = (size_t)params->self.size;
    ferry_comm *made = *comm = ferry_comm_allocate(params->self.rank, params->self.size);
    if (!made)
        return decline(params);
    struct ferry_rank_records records = {malloc(size * sizeof(union record)), 0};
    void *record = calloc(1, sizeof(union record));
    int status = records.all && record ? introduce(made, params, options, &records) : decline(params);
    if (status == FERRY_OK && rendezvous)
        ferry_addresses_learn(made, rendezvous);
    if (status == FERRY_OK)
        status = swap_rank_records(made, params, &records, record);
    ferry_direct_pools_init(made);
    free(records.all);
    free(record);
    return status;
}

static int start_proxy(ferry_comm *comm)
{
    const struct ferry_proxy_config config = {.ring = {.slots = (uint64_t)comm->options.fifo_size,
                                                       .start = comm->options.counter_start,
                                                       .timeout_ns = comm->timeout_ns,
                                                       .gpu = comm->gpu,
                                                       .stream = comm->stream,
                                                       .lookout = comm->lookout,
                                                       .numa_node = comm->backoff_config.numa_node},
                                              .backoff_config = &comm->backoff_config,
                                              .threads = (unsigned)comm->options.proxy_threads,
                                              .draining = comm->options.proxy_autostart,
                                              .on_failure = ferry_channel_report_failure,
                                              .on_break = ferry_wireup_report_break,
                                              .context = comm};
    const int status = ferry_proxy_create(&config, &comm->proxy);
    return status == FERRY_OK ? ferry_observers_start(comm) : status;
}

static int start_oob(ferry_comm *comm, struct ferry_token abort_key)
{
    const struct ferry_oob_config config = {
        .self = {comm->rank, comm->size, comm->key},
        .timeout_ns = comm->timeout_ns,
        .keepalive_ns = ferry_options_keepalive_ns(&comm->options),
        .listeners = ferry_listeners_take(&comm->lifecycle->listeners),
        .secret = comm->secret,
        .abort_key = abort_key,
        .callbacks = comm->proxy
                         ? (struct ferry_oob_callbacks){ferry_requests_serve, ferry_comm_lose_peer, comm}
                         : (struct ferry_oob_callbacks){NULL, NULL, NULL}};
    const int status = ferry_oob_create(&config, &comm->oob);
    for (int rank = 0; rank < comm->size && status == FERRY_OK; rank++)
        ferry_oob_set_addresses(comm->oob, rank, ferry_addresses_of(comm, rank));
    return status;
}

static int agree(ferry_comm *comm, const struct ferry_start_params *params, int status)
{
    struct ferry_error error = {FERRY_OK, ""};
    ferry_error_keep(&error, ferry_commit(comm, params, status));
    ferry_error_keep(&error, ferry_oob_clear_abort_key(comm->oob));
    atomic_store(&comm->has_started, error.status == FERRY_OK);
    if (error.status == FERRY_OK)
        ferry_observers_sync_clock(comm);
    return ferry_error_raise(&error);
}

static int finish(const struct ferry_start_params *params, int status, ferry_comm *made, ferry_comm **comm)
{
    struct ferry_error error = {FERRY_OK, ""};
    if (status == FERRY_OK) {
        ferry_error_keep(&error, start_proxy(made));
        status = start_oob(made, params->abort_key);
    }
    if (status == FERRY_OK)
        status = agree(made, params, ferry_error_raise(&error));
    ferry_error_keep(&error, status);
    if (status == FERRY_OK)
        *comm = made;
    else if (made)
        ferry_comm_free(made, 0);
    return ferry_error_raise(&error);
}

int ferry_comm_start(const struct ferry_start_params *params, const ferry_options *options, ferry_comm **comm)
{
    ferry_comm *made = NULL;
    const int status = begin(params, options, NULL, &made);
    return finish(params, status, made, comm);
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
    if (status == FERRY_OK)
        status = ferry_thread_may_block();
    if (status != FERRY_OK)
        return status;
    struct callback callback = {allgather, context};
    const struct ferry_start_params params = {
        {rank, size, {{0, 0}}}, gather_by_callback, &callback, {{0, 0}}, {NULL, NULL, NULL}};
    return ferry_comm_start(&params, options, comm);
}

/* ---- From a rendezvous ---- */

static int gather_by_oob(void *oob, const void *mine, void *all, size_t bytes)
{
    return ferry_oob_allgather(oob, FERRY_OK, mine, all, bytes);
}

/* A rank whose options were refused still comes, to fail the others. It is patient for only this long. */
enum { BAD_NEWS_TIMEOUT_MS = 10000 };

struct arrival {
    const ferry_options *given;
    ferry_options options;
    struct ferry_error error;
    struct ferry_rendezvous rendezvous;
    struct ferry_parent parent;
};

static int prepare(const ferry_options *given, struct arrival *arrival, ferry_comm **comm)
{
    *arrival = (struct arrival){.given = given};
    if (!comm)
        return ferry_fail_null("comm");
    *comm = NULL;
    ferry_error_keep(&arrival->error, ferry_options_resolve(given, &arrival->options));
    if (arrival->error.status != FERRY_OK &&
        ferry_options_timeout_ns(&arrival->options) > BAD_NEWS_TIMEOUT_MS * FERRY_MS)
        arrival->options.timeout_ms = BAD_NEWS_TIMEOUT_MS;
    ferry_log_set_level((enum ferry_log_level)arrival->options.log);
    return ferry_thread_may_block();
}

static int attend(struct arrival *arrival, ferry_comm **comm)
{
    struct ferry_oob *oob = NULL;
    ferry_comm *made = NULL;
    const uint64_t timeout_ns = ferry_options_timeout_ns(&arrival->options);
    arrival->rendezvous.self.key =
        ferry_token_with_secret(arrival->rendezvous.self.key, arrival->options.secret);
    int status = FERRY_OK;
    unsigned tries = 0;
    /* An id's listener is closed by a failure, which tells the others. */
    do
        status = ferry_rendezvous_open(&arrival->rendezvous, timeout_ns,
                                       ferry_options_keepalive_ns(&arrival->options), &oob);
    while (arrival->rendezvous.listeners.count == 0 && ferry_should_retry(status, &tries));
    if (status != FERRY_OK)
        return status;
    const struct ferry_start_params params = {arrival->rendezvous.self, gather_by_oob, oob,
                                              arrival->rendezvous.abort_key, arrival->parent};
    status = ferry_rendezvous_prepare_tree(&arrival->rendezvous, arrival->options.socket_ifname, oob);
    if (status == FERRY_OK)
        status = begin(&params, arrival->given, oob, &made);
    /* Before the commit, so that a rank which goes on to its next communicator cannot find this rendezvous.
     */
    ferry_rendezvous_close(oob, status);
    ferry_rendezvous_explain(&arrival->rendezvous, status);
    return finish(&params, status, made, comm);
}

/* `status` is that of finding the rendezvous. A refused setting is reported first, since it may be the cause.
 */
static int create_at(int status, struct arrival *arrival, ferry_comm **comm)
{
    ferry_error_keep(&arrival->error, status == FERRY_OK ? attend(arrival, comm) : status);
    return ferry_error_raise(&arrival->error);
}

int ferry_comm_create(const ferry_options *options, ferry_comm **comm)
{
    struct arrival arrival;
    int status = prepare(options, &arrival, comm);
    if (status == FERRY_OK)
        status = ferry_rendezvous_of_launcher(&arrival.options, &arrival.rendezvous);
    return create_at(status, &arrival, comm);
}

int ferry_comm_create_address(const char *address, const char *secret, int rank, int size,
                              const ferry_options *options, ferry_comm **comm)
{
    struct arrival arrival;
    int status = prepare(options, &arrival, comm);
    if (status == FERRY_OK)
        status = ferry_rendezvous_at(address, secret, rank, size, &arrival.options, &arrival.rendezvous);
    return create_at(status, &arrival, comm);
}

int ferry_comm_start_by_id(const ferry_id *id, int rank, int size, struct ferry_parent parent,
                           const ferry_options *options, ferry_comm **comm)
{
    struct arrival arrival;
    int status = prepare(options, &arrival, comm);
    arrival.parent = parent;
    if (status == FERRY_OK)
        status = ferry_rendezvous_of_id(id, rank, size, &arrival.rendezvous);
    if (status == FERRY_OK && arrival.rendezvous.has_bootstrap_root)
        status = ferry_bootstrap_root_ask(&arrival.rendezvous, &arrival.options);
    return create_at(status, &arrival, comm);
}

int ferry_comm_create_id(const ferry_id *id, int rank, int size, const ferry_options *options,
                         ferry_comm **comm)
{
    return ferry_comm_start_by_id(id, rank, size, (struct ferry_parent){NULL, NULL, NULL}, options, comm);
}
