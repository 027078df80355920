/*
 * One rank of the chaos test. It exchanges data with its neighbours until a call fails. The survivors then
 * create a communicator of their own, on which nothing may fail, and continue. All data that a call reports
 * as delivered is checked.
 */
#include <ferry/collective.h>

#include "harness/memory.h"
#include "test/endings/chaos/chaos.h"
#include "test/network/installed.h"

/* Ranks take turns on a GPU, and need longer to start. */
enum { SHORT_DEADLINE_MS = 400, SHORT_GPU_DEADLINE_MS = 3000 };

enum { ELEMENTS = SLOT_BYTES / 8 / MOST_RANKS, LATER_ITERATIONS = 3 };

enum purpose { MESSAGE, FOR_GETS, SUMMAND, PASSED, LENGTH };

struct session {
    struct shared_state *shared;
    int which;
    int rank, size;
    int original_ranks[MOST_RANKS]; /* each rank's number before the fault */
    ferry_comm *comm;
    struct buffers *buffers;
    ferry_ref ref;
    ferry_port next, previous;
    ferry_coll *coll;
    uint64_t input[MOST_RANKS * ELEMENTS], output[MOST_RANKS * ELEMENTS];
};

static struct rank_state *state_of(const struct session *session, int rank)
{
    return &session->shared->ranks[session->original_ranks[(rank + session->size) % session->size]];
}

/* ---- Data that differs by round, session, purpose, rank, iteration and place ---- */

static uint64_t key_of(const struct session *session, enum purpose purpose, int rank, uint64_t iteration)
{
    const uint64_t from = (uint64_t)((rank + session->size) % session->size);
    return scramble(scramble(session->shared->plan.seed) +
                    (iteration << 16 | from << 8 | purpose << 1 | (unsigned)session->which));
}

static uint64_t word_of(uint64_t key, size_t index)
{
    return key + index * 0x9e3779b97f4a7c15;
}

static unsigned char byte_of(uint64_t key, size_t offset)
{
    return (unsigned char)(word_of(key, offset) >> 56);
}

/* From 1 to `most`, and as often short as long. */
static size_t length_of(const struct session *session, int rank, uint64_t iteration, size_t most)
{
    const uint64_t key = key_of(session, LENGTH, rank, iteration);
    return 1 + ((key >> 8) % most >> key % 12);
}

static void write_bytes(unsigned char *to, size_t bytes, uint64_t key)
{
    for (size_t i = 0; i < bytes; i++)
        to[i] = byte_of(key, i);
}

static void check_bytes(const struct session *session, const char *what, const unsigned char *data,
                        size_t first, size_t bytes, uint64_t key)
{
    for (size_t i = 0; i < bytes; i++)
        if (data[i] != byte_of(key, first + i))
            test_fail(__FILE__, __LINE__, "rank %d in session %d: byte %zu of %zu is wrong in %s",
                      session->rank, session->which, i, bytes, what);
    session->shared->checked_bytes += bytes;
}

static void check_message(const struct session *session, const char *what, const struct buffers *at, int from,
                          uint64_t iteration)
{
    check_bytes(session, what, at->in[iteration % SLOTS], 0, length_of(session, from, iteration, SLOT_BYTES),
                key_of(session, MESSAGE, from, iteration));
}

/* ---- One iteration. Its allreduce keeps the ranks an iteration apart at most, so a slot is free in time.
 * ---- */

static int send_message(struct session *session, uint64_t iteration)
{
    const size_t bytes = length_of(session, session->rank, iteration, SLOT_BYTES);
    const size_t slot = offsetof(struct buffers, in) + iteration % SLOTS * SLOT_BYTES;
    const size_t piece = 1 + bytes / (1 + iteration % 3 * 20);
    int status = FERRY_OK;
    write_bytes(session->buffers->out, bytes, key_of(session, MESSAGE, session->rank, iteration));
    /* From the end, so that the proxy cannot coalesce them. */
    for (size_t end = bytes, first; end > 0 && status == FERRY_OK; end = first) {
        first = end > piece ? end - piece : 0;
        status = (first > 0 ? ferry_put : ferry_put_signal)(&session->next, session->ref, slot + first,
                                                            session->ref, first, end - first);
    }
    if (status == FERRY_OK)
        status = ferry_flush(&session->next);
    if (status != FERRY_OK)
        return status;
    state_of(session, session->rank)->flushed[session->which] = iteration + 1;
    if (session->shared->plan.has_shared_buffers)
        check_message(session, "a flushed put",
                      &state_of(session, session->rank + 1)->buffers[session->which], session->rank,
                      iteration);
    return FERRY_OK;
}

static int receive_message(const struct session *session, uint64_t iteration)
{
    const int status = ferry_wait(&session->previous, 1);
    if (status == FERRY_OK)
        check_message(session, "a signalled put", session->buffers, session->rank - 1, iteration);
    return status;
}

static int fetch(const struct session *session, uint64_t iteration)
{
    const size_t bytes = length_of(session, session->rank + 1, iteration, SLOT_BYTES);
    const size_t first = key_of(session, FOR_GETS, session->rank, iteration) % (SLOT_BYTES - bytes + 1);
    int status = ferry_get(&session->next, session->ref, offsetof(struct buffers, fetched), session->ref,
                           offsetof(struct buffers, for_gets) + first, bytes);
    if (status == FERRY_OK)
        status = ferry_flush(&session->next);
    if (status == FERRY_OK)
        check_bytes(session, "a get", session->buffers->fetched, first, bytes,
                    key_of(session, FOR_GETS, session->rank + 1, 0));
    return status;
}

static int sum(struct session *session, uint64_t iteration)
{
    const size_t count = length_of(session, 0, iteration, COUNT_OF(session->input));
    uint64_t keys = 0;
    for (int rank = 0; rank < session->size; rank++)
        keys += key_of(session, SUMMAND, rank, iteration);
    const uint64_t key = key_of(session, SUMMAND, session->rank, iteration);
    for (size_t i = 0; i < count; i++)
        session->input[i] = word_of(key, i);
    const int status = ferry_coll_allreduce(session->coll, session->input, session->output, count, FERRY_U64,
                                            FERRY_SUM, NULL);
    if (status != FERRY_OK)
        return status;
    for (size_t i = 0; i < count; i++)
        CHECK_EQUAL(session->output[i], word_of(keys, i * (size_t)session->size));
    session->shared->checked_bytes += count * sizeof(uint64_t);
    return FERRY_OK;
}

/* An allgather, or a send to the next rank with a receive from the previous. */
static int pass_on(struct session *session, uint64_t iteration)
{
    const size_t bytes = length_of(session, 1, iteration, ELEMENTS * sizeof(uint64_t));
    const int previous = (session->rank + session->size - 1) % session->size;
    const bool gathers = iteration % 2 == 0;
    unsigned char *output = (unsigned char *)session->output;
    const ferry_transfer transfers[] = {{(session->rank + 1) % session->size, false, session->input, bytes},
                                        {previous, true, output + (size_t)previous * bytes, bytes}};
    write_bytes((unsigned char *)session->input, bytes, key_of(session, PASSED, session->rank, iteration));
    const int status =
        gathers ? ferry_coll_allgather(session->coll, session->input, output, bytes, FERRY_U8, NULL)
                : ferry_coll_exchange(session->coll, transfers, COUNT_OF(transfers), NULL);
    for (int rank = 0; rank < session->size && status == FERRY_OK; rank++)
        if (gathers || rank == previous)
            check_bytes(session, gathers ? "an allgather" : "a receive", output + (size_t)rank * bytes, 0,
                        bytes, key_of(session, PASSED, rank, iteration));
    return status;
}

static int run_iteration(struct session *session, uint64_t iteration)
{
    int status = send_message(session, iteration);
    if (status == FERRY_OK)
        status = fetch(session, iteration);
    if (status == FERRY_OK)
        status = receive_message(session, iteration);
    if (status == FERRY_OK)
        status = sum(session, iteration);
    return status == FERRY_OK ? pass_on(session, iteration) : status;
}

/* The poster may have died since, and this rank may never have waited for it. */
static void check_last_flush(const struct session *session)
{
    const uint64_t flushed = state_of(session, session->rank - 1)->flushed[session->which];
    if (flushed > 0)
        check_message(session, "a put that its poster has flushed", session->buffers, session->rank - 1,
                      flushed - 1);
}

/* ---- Set-up ---- */

static void enter(const struct session *session, enum phase phase)
{
    if (session->which == BEFORE_FAULT)
        state_of(session, session->rank)->phase = phase;
}

static ferry_options options_of(const struct session *session)
{
    const struct plan *plan = &session->shared->plan;
    ferry_options options;
    CHECK_OK(ferry_options_init(&options));
    CHECK_OK(
        ferry_options_set(&options, "FERRY_TRANSPORT", plan->forces_network ? network() : network_choice()));
    options.island_size = plan->island_size;
    options.fifo_size = plan->fifo_size;
    options.staging_size = 64 << 10;
    options.spin_us = 200;
    if (session->which == BEFORE_FAULT && !is_noticed_at_once(plan))
        options.timeout_ms = plan->has_gpu ? SHORT_GPU_DEADLINE_MS : SHORT_DEADLINE_MS;
    return options;
}

static int create(struct session *session)
{
    const ferry_options options = options_of(session);
    struct shared_state *shared = session->shared;
    if (session->rank == 0) {
        CHECK_OK(ferry_id_create(&options, &shared->ids[session->which]));
        shared->has_id[session->which] = true;
    }
    while (!shared->has_id[session->which])
        usleep(200);
    return ferry_comm_create_id(&shared->ids[session->which], session->rank, session->size, &options,
                                &session->comm);
}

static int share_buffers(struct session *session)
{
    ferry_region *region = NULL;
    void *memory = &state_of(session, session->rank)->buffers[session->which];
    if (session->shared->plan.has_gpu) {
        CHECK_OK(ferry_bind_thread(session->comm));
        memory = harness_memory_alloc(MEMORY_MANAGED, sizeof(struct buffers));
    } else if (!session->shared->plan.has_shared_buffers) {
        CHECK_OK(ferry_alloc(session->comm, FERRY_MEMORY_HOST, sizeof(struct buffers), &memory));
    }
    session->buffers = memory;
    write_bytes(session->buffers->for_gets, SLOT_BYTES, key_of(session, FOR_GETS, session->rank, 0));
    const int status = ferry_region_share(session->comm, memory, sizeof(struct buffers), &region);
    session->ref = ferry_region_ref(region);
    return status;
}

/* A channel's tag is the rank that posts on it. */
static int open_channel(const struct session *session, int peer, int poster, ferry_port *port)
{
    const ferry_channel_options options = {
        .tag = (uint32_t)poster, .poster = FERRY_SIDE_HOST, .waiter = FERRY_SIDE_HOST};
    ferry_channel *channel = NULL;
    const int status = ferry_channel_open(session->comm, peer, &options, &channel);
    *port = ferry_channel_port(channel);
    return status;
}

static int open_ring(struct session *session)
{
    const int previous = (session->rank + session->size - 1) % session->size;
    const int status =
        open_channel(session, (session->rank + 1) % session->size, session->rank, &session->next);
    return status == FERRY_OK ? open_channel(session, previous, previous, &session->previous) : status;
}

static int run_session(struct session *session, uint64_t iterations)
{
    enter(session, SHARING);
    int status = share_buffers(session);
    if (status == FERRY_OK) {
        enter(session, OPENING);
        status = open_ring(session);
    }
    if (status == FERRY_OK) {
        enter(session, MAKING_COLL);
        status = ferry_coll_create(session->comm, NULL, &session->coll);
    }
    for (uint64_t iteration = 0; iteration < iterations && status == FERRY_OK; iteration++) {
        enter(session, EXCHANGING);
        status = run_iteration(session, iteration);
    }
    return status;
}

/* ---- The end, and the survivors' new start ---- */

static void check_error_is_allowed(const struct session *session, int status)
{
    const bool is_of_a_peer =
        status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_REMOTE || status == FERRY_ERR_CLOSED;
    const bool may_be_late = !is_noticed_at_once(&session->shared->plan);
    /* A link that has lost its peer may say so before the control socket does. */
    if (!((is_of_a_peer || status == FERRY_ERR_SYSTEM) && (may_be_late || session->shared->fault_ms != 0)) &&
        !(status == FERRY_ERR_TIMEOUT && may_be_late))
        test_fail(__FILE__, __LINE__, "rank %d got %s: %s", session->rank, ferry_status_name(status),
                  ferry_last_error());
}

/* Returns the first failure. */
static int end(const struct session *session)
{
    const int of_coll = ferry_coll_destroy(session->coll);
    const int of_comm = ferry_comm_destroy(session->comm);
    if (session->buffers) {
        check_last_flush(session);
        if (session->shared->plan.has_gpu)
            harness_memory_free(MEMORY_MANAGED, session->buffers, sizeof(struct buffers));
        else if (!session->shared->plan.has_shared_buffers)
            CHECK_OK(ferry_free(session->buffers));
    }
    return of_coll != FERRY_OK ? of_coll : of_comm;
}

static bool all_say_yes(const struct session *session, bool of_shrink)
{
    bool all = true;
    for (int rank = 0; rank < session->size; rank++) {
        const struct rank_state *state = state_of(session, rank);
        while ((of_shrink ? state->has_shrunk : state->has_comm) == UNKNOWN)
            usleep(200);
        all &= (of_shrink ? state->has_shrunk : state->has_comm) == YES;
    }
    return all;
}

/* The shrink has its parent's deadline, so a survivor may miss a short one. They then start from a new id. */
static void recover(const struct session *first, struct session *second)
{
    const struct plan *plan = &first->shared->plan;
    const ferry_options options = options_of(second);
    bool has_shrunk = false;
    if (all_say_yes(second, false)) {
        const int status =
            ferry_comm_shrink(first->comm, &plan->victim, plan->fault != KILL, &options, &second->comm);
        has_shrunk = status == FERRY_OK && ferry_comm_size(second->comm) == second->size;
        if (is_noticed_at_once(plan)) {
            CHECK_OK(status);
            CHECK(has_shrunk);
        } else if (status != FERRY_OK) {
            check_error_is_allowed(first, status);
        }
    }
    state_of(second, second->rank)->has_shrunk = has_shrunk ? YES : NO;
    if (!all_say_yes(second, true)) {
        ferry_comm_destroy(second->comm);
        CHECK_OK(create(second));
    }
    CHECK_EQUAL(ferry_comm_rank(second->comm), second->rank);
}

void chaos_rank(struct shared_state *shared, int rank)
{
    static struct session first, second;
    const struct plan *plan = &shared->plan;
    struct rank_state *state = &shared->ranks[rank];
    first = (struct session){shared, BEFORE_FAULT, rank, .size = plan->size};
    second = (struct session){shared, AFTER_FAULT, rank - (rank > plan->victim), .size = plan->size - 1};
    for (int other = 0; other < MOST_RANKS; other++) {
        first.original_ranks[other] = other;
        second.original_ranks[other] = other + (other >= plan->victim);
    }
    int status = create(&first);
    state->has_comm = status == FERRY_OK ? YES : NO;
    if (status == FERRY_OK)
        status = run_session(&first, UINT64_MAX);
    state->failed_ms = test_now_ms();
    state->phase = FAILED;
    check_error_is_allowed(&first, status);
    if (first.comm)
        CHECK_OK(ferry_comm_abort(first.comm));
    while (shared->fault_ms == 0 || (rank == plan->victim && plan->fault == KILL))
        usleep(200);
    if (rank != plan->victim)
        recover(&first, &second);
    state->phase = RECOVERING;
    status = end(&first);
    if (is_noticed_at_once(plan))
        CHECK_OK(status);
    if (rank != plan->victim) {
        CHECK_OK(run_session(&second, LATER_ITERATIONS));
        CHECK_OK(ferry_barrier(second.comm));
        CHECK_OK(end(&second));
    }
    state->phase = DONE;
}
