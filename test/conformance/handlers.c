/* Tests custom triggers and their handlers on the proxy thread. */
#include <stdatomic.h>

#include <ferry/collective.h>

#include "test/conformance/ranks.h"

struct handler_state {
    ferry_comm *comm;
    ferry_ref data;
    int answer;
    _Atomic uint64_t ticket;
    atomic_int accepted, refusal;
};

static ferry_handler add(const struct rank *rank, ferry_handler_fn function, struct handler_state *state)
{
    ferry_handler handler;
    CHECK_OK(ferry_handler_add(rank->comm, function, state, &handler));
    return handler;
}

/* Sends the payload's last word and a block of the region, then a signal. */
static int forward(void *context, ferry_channel *channel, const ferry_payload *payload, ferry_ticket ticket)
{
    const struct handler_state *state = context;
    (void)ticket;
    CHECK_OK(ferry_handler_put(channel, state->data, 1000, state->data, 0, payload->word[0]));
    CHECK_OK(ferry_handler_put_inline(channel, state->data, 2000, payload->word[5], 8));
    CHECK_FAILS(ferry_barrier(state->comm), FERRY_ERR_ARGUMENT, "a handler must not");
    return ferry_handler_signal(channel);
}

TEST_RANKS(a_handlers_posts_have_arrived_when_its_ticket_completes, 2)
{
    ferry_channel *channel = open_to(rank, rank->peer);
    const struct buffer data = share_data(rank, 2008);
    struct handler_state state = {.comm = rank->comm, .data = data.ref};
    const ferry_handler handler = add(rank, forward, &state);
    uint64_t ticket = 0;
    fill(data.base, 1000, 8);
    CHECK_OK(
        DO_GET(channel, &ticket, CALL, .handler = handler, .payload = {{1000, 0, 0, 0, 0, ~(uint64_t)5}}));
    CHECK_OK(DO(channel, TICKET_WAIT, .value = ticket));
    barrier(rank);
    CHECK_OK(DO(channel, POLL, .value = 1));
    CHECK(holds(data.base + 1000, 1000, 8, 0));
    CHECK_EQUAL(word_at(data.base + 2000), ~(uint64_t)5);
    CHECK_FAILS(ferry_handler_signal(channel), FERRY_ERR_ARGUMENT, "only a handler");
    CHECK_OK(ferry_handler_remove(rank->comm, handler));
    CHECK_FAILS(ferry_handler_remove(rank->comm, handler), FERRY_ERR_ARGUMENT, "removed before");
}

struct bystanders {
    ferry_coll *coll;
    ferry_comm *other_comm;
};

#define CHECK_REFUSED(call) CHECK_FAILS(call, FERRY_ERR_ARGUMENT, "a handler must not")

static int try_to_block(void *context, ferry_channel *channel, const ferry_payload *payload,
                        ferry_ticket ticket)
{
    const struct bystanders *with = context;
    ferry_team *team = NULL;
    ferry_coll *coll = NULL;
    int words[2] = {0, 0};
    const ferry_transfer both_ends[] = {{0, false, &words[0], sizeof(int)},
                                        {0, true, &words[1], sizeof(int)}};
    (void)channel, (void)payload, (void)ticket;
    CHECK_REFUSED(ferry_coll_barrier(with->coll, NULL));
    CHECK_REFUSED(ferry_coll_allreduce(with->coll, words, words, 2, FERRY_I32, FERRY_SUM, NULL));
    CHECK_REFUSED(ferry_coll_exchange(with->coll, both_ends, 2, NULL));
    CHECK_REFUSED(ferry_coll_wait(with->coll));
    CHECK_REFUSED(ferry_coll_wait_replays(with->coll));
    CHECK_REFUSED(ferry_coll_register(with->coll, NULL, 4096, &team));
    CHECK_REFUSED(ferry_coll_destroy(with->coll));
    CHECK_REFUSED(ferry_coll_create(with->other_comm, NULL, &coll));
    CHECK_REFUSED(ferry_barrier(with->other_comm));
    CHECK_REFUSED(ferry_comm_create_address("127.0.0.1:1", NULL, 0, 1, NULL, &(ferry_comm *){NULL}));
    CHECK_REFUSED(ferry_alloc_on(FERRY_NONE, FERRY_MEMORY_HOST, 4096, &(void *){NULL}));
    return ferry_coll_status(with->coll);
}

TEST_RANKS(a_handlers_blocking_calls_are_refused_and_change_nothing, 1)
{
    struct bystanders with;
    ferry_channel *channel = open_to(rank, 0);
    ferry_handler handler;
    uint64_t ticket = 0;
    const ferry_coll_options options = {.side = FERRY_SIDE_HOST, .orders_streams = true};
    CHECK_OK(ferry_coll_create(rank->comm, &options, &with.coll));
    CHECK_OK(ferry_comm_split(rank->comm, 0, 0, NULL, &with.other_comm));
    CHECK_OK(ferry_handler_add(rank->comm, try_to_block, &with, &handler));
    CHECK_OK(DO_GET(channel, &ticket, CALL, .handler = handler));
    CHECK_OK(DO(channel, TICKET_WAIT, .value = ticket));
    CHECK_OK(ferry_coll_barrier(with.coll, NULL));
    CHECK_OK(ferry_coll_destroy(with.coll));
    CHECK_OK(ferry_comm_destroy(with.other_comm));
}

static int answer(void *context, ferry_channel *channel, const ferry_payload *payload, ferry_ticket ticket)
{
    struct handler_state *state = context;
    (void)channel;
    (void)payload;
    state->ticket = ticket.position;
    return state->answer;
}

TEST_RANKS(a_ticket_can_be_completed_later_from_another_thread, 1)
{
    struct handler_state state = {.answer = FERRY_AGAIN};
    const ferry_handler handler = add(rank, answer, &state);
    ferry_channel *other = open_with(rank, 0, (ferry_channel_options){.path = FERRY_PATH_PROXY});
    for (int result = FERRY_OK; result >= FERRY_ERR_SYSTEM; result += FERRY_ERR_SYSTEM) {
        ferry_channel *channel = open_to(rank, 0);
        uint64_t ticket = 0;
        CHECK_OK(DO_GET(channel, &ticket, CALL, .handler = handler));
        CHECK_OK(DO(channel, SIGNAL));
        CHECK_OK(DO(other, FLUSH));
        CHECK_EQUAL(state.ticket, ticket);
        CHECK_STATUS(DO(channel, TICKET_TEST, .value = ticket), FERRY_AGAIN);
        CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
        CHECK_FAILS(ferry_ticket_complete(other, (ferry_ticket){ticket}, result), FERRY_ERR_ARGUMENT,
                    "ticket");
        CHECK_OK(ferry_ticket_complete(channel, (ferry_ticket){ticket}, result));
        CHECK_STATUS(DO(channel, TICKET_WAIT, .value = ticket), result);
        CHECK_STATUS(DO(channel, WAIT, .value = 1), result);
    }
}

TEST_RANKS(a_handler_that_fails_fails_its_channel, 1)
{
    struct handler_state state = {.answer = FERRY_ERR_LIMIT};
    ferry_channel *channel = open_to(rank, 0);
    uint64_t ticket = 0;
    CHECK_OK(DO_GET(channel, &ticket, CALL, .handler = add(rank, answer, &state)));
    CHECK_STATUS(DO(channel, TICKET_WAIT, .value = ticket), FERRY_ERR_LIMIT);
    CHECK_FAILS(ferry_channel_status(channel), FERRY_ERR_LIMIT, "handler 1 returned");
}

static int flood(void *context, ferry_channel *channel, const ferry_payload *payload, ferry_ticket ticket)
{
    struct handler_state *state = context;
    (void)payload;
    (void)ticket;
    int status;
    while ((status = ferry_handler_put_inline(channel, state->data, 0, 1, 8)) == FERRY_OK)
        state->accepted++;
    state->refusal = status;
    return FERRY_OK;
}

static void flood_the_backlog(struct rank *rank)
{
    ferry_channel *channel = open_to(rank, 0);
    struct handler_state state = {.data = share_data(rank, 8).ref};
    ferry_counters counters;
    CHECK_OK(DO(channel, CALL, .handler = add(rank, flood, &state)));
    CHECK_OK(DO(channel, FLUSH));
    CHECK_STATUS(state.refusal, FERRY_AGAIN);
    CHECK(state.accepted >= FERRY_HANDLER_POSTS);
    CHECK_OK(ferry_counters_query(rank->comm, &counters));
    CHECK_EQUAL(counters.transport_ops, state.accepted);
}

TEST(a_handler_gets_again_from_a_full_backlog_without_blocking)
{
    ferry_options options = suite_options();
    options.fifo_size = 64;
    run_ranks(1, &options, flood_the_backlog);
}
