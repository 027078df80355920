/*
 * Sweeps over sends and receives. Every rank has the whole list of messages, and picks its own sends and
 * receives from it.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "test/collective/sweeps.h"

enum { MANY = FERRY_TRANSFERS_AT_ONCE + 9, MOST_MESSAGES = MANY * MOST_RANKS, LARGE = 3000017 };

enum order { ONE_BY_ONE, AS_LISTED, SENDS_FIRST, RECEIVES_FIRST };

struct message {
    int from, to;
    size_t bytes;
};

struct end {
    ferry_transfer transfer;
    struct span span;
    struct inputs inputs;
    size_t message;
};

struct message_list {
    struct fixture *fixture;
    size_t count;
    struct message messages[MOST_MESSAGES];
};

static void add_message(struct message_list *list, int from, int to, size_t bytes)
{
    CHECK(list->count < MOST_MESSAGES);
    list->messages[list->count++] = (struct message){from, to % list->fixture->rank->size, bytes};
}

/* Returns how many there are. */
static size_t find_ends(const struct message_list *list, enum order order, struct end *ends)
{
    struct fixture *fixture = list->fixture;
    const bool is_sorted = order >= SENDS_FIRST;
    size_t count = 0;
    size_t used = 0;
    for (size_t turn = 0; turn < 2 * list->count; turn++) {
        const size_t index = is_sorted ? turn - (turn < list->count ? 0 : list->count) : turn / 2;
        const bool receives = is_sorted ? (turn < list->count) == (order == RECEIVES_FIRST) : turn % 2 == 1;
        const struct message *message = &list->messages[index];
        const uint64_t random = scramble(fixture->seeds, turn);
        if ((receives ? message->to : message->from) != fixture->rank->id)
            continue;
        const struct span span = span_make(fixture, (enum place)(random % IN_MIXED), used, used,
                                           random >> 63 ? (random >> 8) % GUARD_BYTES : 0, message->bytes);
        ends[count++] = (struct end){{receives ? message->from : message->to, receives,
                                      message->bytes > 0 ? span.data : NULL, message->bytes},
                                     span,
                                     {ASSORTED, FERRY_U8, 1, fixture->seeds + index},
                                     index};
        used += span.room;
    }
    return count;
}

static int queue_ends(const struct fixture *fixture, enum order order, const struct end *ends, size_t count)
{
    ferry_transfer *transfers = harness_alloc(count, sizeof(*transfers));
    int status = FERRY_OK;
    for (size_t i = 0; i < count; i++)
        transfers[i] = ends[i].transfer;
    if (order != ONE_BY_ONE)
        status = ferry_coll_exchange(fixture->coll, transfers, count, fixture->stream.handle);
    for (size_t i = 0; order == ONE_BY_ONE && i < count && status == FERRY_OK; i++) {
        const ferry_transfer one = transfers[i];
        status = one.receives
                     ? ferry_coll_recv(fixture->coll, one.peer, one.data, one.bytes, fixture->stream.handle)
                     : ferry_coll_send(fixture->coll, one.peer, one.data, one.bytes, fixture->stream.handle);
    }
    free(transfers);
    return status;
}

static void verify_end(struct fixture *fixture, const struct end *end, const char *name)
{
    const ferry_transfer *transfer = &end->transfer;
    const size_t bytes = transfer->receives ? transfer->bytes : 0;
    const unsigned char *got = fixture->after + end->span.image + end->span.data_offset;
    unsigned char *wanted = harness_alloc(bytes, 1);
    char what[200];
    snprintf(what, sizeof(what), "%s, message %zu of %zu bytes %s rank %d, at +%zu", name, end->message,
             transfer->bytes, transfer->receives ? "from" : "to", transfer->peer,
             end->span.data_offset - GUARD_BYTES);
    span_check_untouched(fixture, &end->span, 0, bytes, what);
    inputs_write(&end->inputs, 0, 0, bytes, wanted);
    if (memcmp(got, wanted, bytes) != 0) {
        size_t at = 0;
        while (got[at] == wanted[at])
            at++;
        report_mismatch(fixture, "%s: byte %zu is %#x, not %#x", what, at, got[at], wanted[at]);
    }
    free(wanted);
}

static void deliver(struct message_list *list, enum order order, const char *name)
{
    struct fixture *fixture = list->fixture;
    struct end *ends = harness_alloc(2 * list->count, sizeof(*ends));
    const size_t count = find_ends(list, order, ends);
    for (size_t i = 0; i < count; i++) {
        unsigned char *data = span_clear(fixture, &ends[i].span);
        if (!ends[i].transfer.receives)
            inputs_write(&ends[i].inputs, 0, 0, ends[i].transfer.bytes, data);
        span_upload(fixture, &ends[i].span);
    }
    int status = queue_ends(fixture, order, ends, count);
    for (size_t i = 0; i < count; i++)
        span_download(fixture, &ends[i].span);
    status = fixture_result(fixture, status);
    fixture_expect(fixture, name, status, FERRY_OK, NULL);
    CHECK_EQUAL(status, FERRY_OK);
    for (size_t i = 0; i < count; i++)
        verify_end(fixture, &ends[i], name);
    free(ends);
    fixture->seeds += list->count;
    list->count = 0;
}

static void add_ring(struct message_list *list, size_t bytes)
{
    for (int rank = 0; rank < list->fixture->rank->size; rank++)
        add_message(list, rank, rank + 1, bytes);
}

void sweep_transfers(struct fixture *fixture)
{
    static const size_t sizes[] = {1, 0, 8192, 17, 100003, 8193, 0, 16};
    const int ranks = fixture->rank->size;
    struct message_list list = {.fixture = fixture};
    fixture_arena(fixture, IN_MIXED);

    deliver(&list, AS_LISTED, "an empty group");
    for (size_t i = 0; ranks > 1 && i < COUNT_OF(sizes); i++)
        add_ring(&list, sizes[i]);
    if (ranks > 1)
        add_message(&list, ranks - 1, 0, SEVERAL_ROUNDS);
    deliver(&list, ONE_BY_ONE, "a ring of single calls");

    /* Each of these stalls unless a group's sends and receives go on together. */
    add_ring(&list, LARGE);
    deliver(&list, SENDS_FIRST, "a ring that sends first");
    add_ring(&list, 5003);
    deliver(&list, RECEIVES_FIRST, "a ring that receives first");

    for (int pair = 0; pair < ranks * ranks; pair++)
        add_message(&list, pair / ranks, pair % ranks, sizes[(size_t)pair % COUNT_OF(sizes)]);
    deliver(&list, RECEIVES_FIRST, "all pairs, and each rank with itself");

    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        add_message(&list, 0, ranks - 1, sizes[i]);
        add_message(&list, ranks - 1, 0, sizes[COUNT_OF(sizes) - 1 - i]);
    }
    deliver(&list, SENDS_FIRST, "several each way between the first rank and the last");

    for (enum order order = AS_LISTED; order <= RECEIVES_FIRST; order++) {
        for (int i = 0; i < MANY * ranks; i++)
            add_message(&list, i % ranks, i % ranks + i / ranks % 3, (size_t)(i * 37 % 301));
        deliver(&list, order, "more than go at once");
    }
    run_and_check(fixture, (struct test_call){.type = FERRY_I32, .count = 101});
}

void sweep_long_transfers(struct fixture *fixture)
{
    struct message_list list = {.fixture = fixture};
    fixture_arena(fixture, IN_MIXED);
    /* Rank 0 has two peers in its call, and they have one. The records start all over the rings. */
    for (uint64_t turn = 0; turn < (TEST_IS_SANITIZED ? 3 : 8); turn++) {
        for (uint64_t i = 0; i < 4; i++) {
            const size_t bytes = 100000 + scramble(turn, i) % (i == 0 && turn % 2 ? 4400000 : 600000);
            add_message(&list, 0, 1, bytes);
            add_message(&list, 0, 1, bytes % 20000);
        }
        add_message(&list, fixture->rank->size - 1, 0, 130944 + turn);
        deliver(&list, fixture->rank->id == (int)(turn % 3) ? ONE_BY_ONE : AS_LISTED,
                "long and short in turn");
    }
}

void check_long_transfers_survive_an_abort(const struct rank *rank)
{
    enum { SENT = 500009 };
    const ferry_coll_options options = {.side = suite.gpu_posts ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST,
                                        .flags = FERRY_COLL_SURVIVES_EXITS};
    struct fixture fixture = fixture_open(rank, (struct setup){.island_size = rank->size});
    CHECK_OK(ferry_coll_destroy(fixture.coll));
    CHECK_OK(ferry_coll_create(fixture.comm, &options, &fixture.coll));
    unsigned char *data = fixture_arena(&fixture, IN_PLAIN);
    fill(data, rank->id == 0 ? ARENA_BYTES : LARGE, rank->id == 0 ? 0 : (uint64_t)rank->id);
    barrier(rank);
    if (rank->id == 2) {
        CHECK_OK(
            fixture_result(&fixture, ferry_coll_send(fixture.coll, 0, data, SENT, fixture.stream.handle)));
        CHECK_OK(ferry_comm_abort(fixture.comm));
    }
    while (ferry_coll_check(fixture.coll) == FERRY_OK)
        test_sleep_ms(1);
    barrier(rank);
    if (rank->id == 1)
        CHECK_OK(
            fixture_result(&fixture, ferry_coll_send(fixture.coll, 0, data, LARGE, fixture.stream.handle)));
    if (rank->id == 0) {
        const ferry_transfer receives[] = {
            {2, true, data, SENT}, {2, true, data + SENT, SENT}, {1, true, data + 2 * (size_t)SENT, LARGE}};
        CHECK_STATUS(fixture_result(&fixture, ferry_coll_exchange(fixture.coll, receives, COUNT_OF(receives),
                                                                  fixture.stream.handle)),
                     FERRY_ERR_PEER_GONE);
        CHECK(holds(receives[0].data, SENT, 2, 0) && holds(receives[2].data, LARGE, 1, 0));
    }
    barrier(rank);
    fixture_abandon(&fixture);
    barrier(rank);
}
