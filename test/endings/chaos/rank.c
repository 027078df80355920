/*
 * A rank trades with its neighbours until something fails. Then the survivors make a communicator of their
 * own, where nothing may fail, and trade some more. Whatever a call reports as delivered is checked.
 */
#include <ferry/collective.h>

#include "test/endings/chaos/chaos.h"
#include "test/network/installed.h"

enum { SHORT_DEADLINE_MS = 400, ELEMENTS = SLOT_BYTES / 8 / MOST_RANKS, LATER_TRADES = 3 };

enum purpose { MESSAGE, SHOWN, SUMMAND, PASSED, LENGTH };

struct life {
    struct board *board;
    int which;
    int rank, size;
    int seats[MOST_RANKS]; /* by rank */
    ferry_comm *comm;
    struct boxes *boxes;
    ferry_ref ref;
    ferry_port next, previous;
    ferry_coll *coll;
    uint64_t input[MOST_RANKS * ELEMENTS], output[MOST_RANKS * ELEMENTS];
};

static struct seat *seat_of(const struct life *life, int rank)
{
    return &life->board->seats[life->seats[(rank + life->size) % life->size]];
}

/* ---- Data that differs by round, life, purpose, rank, trade and place ---- */

static uint64_t key_of(const struct life *life, enum purpose purpose, int rank, uint64_t trade)
{
    const uint64_t from = (uint64_t)((rank + life->size) % life->size);
    return scramble(scramble(life->board->plan.seed) +
                    (trade << 16 | from << 8 | purpose << 1 | (unsigned)life->which));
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
static size_t length_of(const struct life *life, int rank, uint64_t trade, size_t most)
{
    const uint64_t key = key_of(life, LENGTH, rank, trade);
    return 1 + ((key >> 8) % most >> key % 12);
}

static void write_bytes(unsigned char *to, size_t bytes, uint64_t key)
{
    for (size_t i = 0; i < bytes; i++)
        to[i] = byte_of(key, i);
}

static void check_bytes(const struct life *life, const char *what, const unsigned char *data, size_t first,
                        size_t bytes, uint64_t key)
{
    for (size_t i = 0; i < bytes; i++)
        if (data[i] != byte_of(key, first + i))
            test_fail(__FILE__, __LINE__, "rank %d in life %d: byte %zu of %zu is wrong in %s", life->rank,
                      life->which, i, bytes, what);
    life->board->checked_bytes += bytes;
}

static void check_message(const struct life *life, const char *what, const struct boxes *at, int from,
                          uint64_t trade)
{
    check_bytes(life, what, at->in[trade % SLOTS], 0, length_of(life, from, trade, SLOT_BYTES),
                key_of(life, MESSAGE, from, trade));
}

/* ---- One trade. Its allreduce keeps the ranks a trade apart at most, so a slot is free in time. ---- */

static int send_message(struct life *life, uint64_t trade)
{
    const size_t bytes = length_of(life, life->rank, trade, SLOT_BYTES);
    const size_t slot = offsetof(struct boxes, in) + trade % SLOTS * SLOT_BYTES;
    const size_t piece = 1 + bytes / (1 + trade % 3 * 20);
    int status = FERRY_OK;
    write_bytes(life->boxes->out, bytes, key_of(life, MESSAGE, life->rank, trade));
    /* From the end, so that the proxy cannot join them. */
    for (size_t end = bytes, first; end > 0 && status == FERRY_OK; end = first) {
        first = end > piece ? end - piece : 0;
        status = (first > 0 ? ferry_put : ferry_put_signal)(&life->next, life->ref, slot + first, life->ref,
                                                            first, end - first);
    }
    if (status == FERRY_OK)
        status = ferry_flush(&life->next);
    if (status != FERRY_OK)
        return status;
    seat_of(life, life->rank)->flushed[life->which] = trade + 1;
    if (life->board->plan.has_memory_on_board)
        check_message(life, "a flushed put", &seat_of(life, life->rank + 1)->boxes[life->which], life->rank,
                      trade);
    return FERRY_OK;
}

static int receive_message(const struct life *life, uint64_t trade)
{
    const int status = ferry_wait(&life->previous, 1);
    if (status == FERRY_OK)
        check_message(life, "a signalled put", life->boxes, life->rank - 1, trade);
    return status;
}

static int fetch(const struct life *life, uint64_t trade)
{
    const size_t bytes = length_of(life, life->rank + 1, trade, SLOT_BYTES);
    const size_t first = key_of(life, SHOWN, life->rank, trade) % (SLOT_BYTES - bytes + 1);
    int status = ferry_get(&life->next, life->ref, offsetof(struct boxes, fetched), life->ref,
                           offsetof(struct boxes, shown) + first, bytes);
    if (status == FERRY_OK)
        status = ferry_flush(&life->next);
    if (status == FERRY_OK)
        check_bytes(life, "a get", life->boxes->fetched, first, bytes,
                    key_of(life, SHOWN, life->rank + 1, 0));
    return status;
}

static int sum(struct life *life, uint64_t trade)
{
    const size_t count = length_of(life, 0, trade, COUNT(life->input));
    uint64_t keys = 0;
    for (int rank = 0; rank < life->size; rank++)
        keys += key_of(life, SUMMAND, rank, trade);
    const uint64_t key = key_of(life, SUMMAND, life->rank, trade);
    for (size_t i = 0; i < count; i++)
        life->input[i] = word_of(key, i);
    const int status =
        ferry_coll_allreduce(life->coll, life->input, life->output, count, FERRY_U64, FERRY_SUM, NULL);
    if (status != FERRY_OK)
        return status;
    for (size_t i = 0; i < count; i++)
        CHECK_EQUAL(life->output[i], word_of(keys, i * (size_t)life->size));
    life->board->checked_bytes += count * sizeof(uint64_t);
    return FERRY_OK;
}

/* An allgather, or a send to the next rank with a receive from the previous. */
static int pass_on(struct life *life, uint64_t trade)
{
    const size_t bytes = length_of(life, 1, trade, ELEMENTS * sizeof(uint64_t));
    const int previous = (life->rank + life->size - 1) % life->size;
    const bool gathers = trade % 2 == 0;
    unsigned char *output = (unsigned char *)life->output;
    const ferry_transfer transfers[] = {{(life->rank + 1) % life->size, false, life->input, bytes},
                                        {previous, true, output + (size_t)previous * bytes, bytes}};
    write_bytes((unsigned char *)life->input, bytes, key_of(life, PASSED, life->rank, trade));
    const int status = gathers ? ferry_coll_allgather(life->coll, life->input, output, bytes, FERRY_U8, NULL)
                               : ferry_coll_exchange(life->coll, transfers, COUNT(transfers), NULL);
    for (int rank = 0; rank < life->size && status == FERRY_OK; rank++)
        if (gathers || rank == previous)
            check_bytes(life, gathers ? "an allgather" : "a receive", output + (size_t)rank * bytes, 0, bytes,
                        key_of(life, PASSED, rank, trade));
    return status;
}

static int trade_once(struct life *life, uint64_t trade)
{
    int status = send_message(life, trade);
    if (status == FERRY_OK)
        status = fetch(life, trade);
    if (status == FERRY_OK)
        status = receive_message(life, trade);
    if (status == FERRY_OK)
        status = sum(life, trade);
    return status == FERRY_OK ? pass_on(life, trade) : status;
}

/* The poster may have died since, and this rank may never have waited for it. */
static void check_last_flush(const struct life *life)
{
    const uint64_t flushed = seat_of(life, life->rank - 1)->flushed[life->which];
    if (flushed > 0)
        check_message(life, "a put that its poster has flushed", life->boxes, life->rank - 1, flushed - 1);
}

/* ---- Set-up ---- */

static void enter(const struct life *life, enum phase phase)
{
    if (life->which == FIRST_LIFE)
        seat_of(life, life->rank)->phase = phase;
}

static ferry_options options_of(const struct life *life)
{
    const struct plan *plan = &life->board->plan;
    ferry_options options;
    CHECK_OK(ferry_options_init(&options));
    CHECK_OK(ferry_options_set(&options, "FERRY_TRANSPORT", plan->forces_network ? network() : "auto"));
    options.island_size = plan->island_size;
    options.fifo_size = plan->fifo_size;
    options.staging_size = 64 << 10;
    options.spin_us = 200;
    if (life->which == FIRST_LIFE && !is_noticed_at_once(plan))
        options.timeout_ms = SHORT_DEADLINE_MS;
    return options;
}

static int create(struct life *life)
{
    const ferry_options options = options_of(life);
    struct board *board = life->board;
    if (life->rank == 0) {
        CHECK_OK(ferry_id_create(&options, &board->ids[life->which]));
        board->has_id[life->which] = true;
    }
    while (!board->has_id[life->which])
        usleep(200);
    return ferry_comm_create_id(&board->ids[life->which], life->rank, life->size, &options, &life->comm);
}

static int share_boxes(struct life *life)
{
    ferry_region *region = NULL;
    void *memory = &seat_of(life, life->rank)->boxes[life->which];
    if (!life->board->plan.has_memory_on_board)
        CHECK_OK(ferry_alloc(life->comm, FERRY_MEMORY_HOST, sizeof(struct boxes), &memory));
    life->boxes = memory;
    write_bytes(life->boxes->shown, SLOT_BYTES, key_of(life, SHOWN, life->rank, 0));
    const int status = ferry_region_share(life->comm, memory, sizeof(struct boxes), &region);
    life->ref = ferry_region_ref(region);
    return status;
}

/* A channel's tag is the rank that posts on it. */
static int open_ring(struct life *life)
{
    const int previous = (life->rank + life->size - 1) % life->size;
    ferry_channel *channel = NULL;
    int status = ferry_channel_open(life->comm, (life->rank + 1) % life->size,
                                    &(ferry_channel_options){.tag = (uint32_t)life->rank}, &channel);
    life->next = ferry_channel_port(channel);
    if (status == FERRY_OK)
        status = ferry_channel_open(life->comm, previous, &(ferry_channel_options){.tag = (uint32_t)previous},
                                    &channel);
    life->previous = ferry_channel_port(channel);
    return status;
}

static int live(struct life *life, uint64_t trades)
{
    enter(life, SHARING);
    int status = share_boxes(life);
    if (status == FERRY_OK) {
        enter(life, OPENING);
        status = open_ring(life);
    }
    if (status == FERRY_OK) {
        enter(life, MAKING_COLL);
        status = ferry_coll_create(life->comm, NULL, &life->coll);
    }
    for (uint64_t trade = 0; trade < trades && status == FERRY_OK; trade++) {
        enter(life, TRADING);
        status = trade_once(life, trade);
    }
    return status;
}

/* ---- The end, and the survivors' new start ---- */

static void check_excuse(const struct life *life, int status)
{
    const bool is_of_a_peer =
        status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_REMOTE || status == FERRY_ERR_CLOSED;
    const bool may_be_late = !is_noticed_at_once(&life->board->plan);
    /* A link that has lost its peer may say so before the control socket does. */
    if (!((is_of_a_peer || status == FERRY_ERR_SYSTEM) && (may_be_late || life->board->struck_ms != 0)) &&
        !(status == FERRY_ERR_TIMEOUT && may_be_late))
        test_fail(__FILE__, __LINE__, "rank %d got %s: %s", life->rank, ferry_status_name(status),
                  ferry_last_error());
}

/* Returns the first failure. */
static int end(const struct life *life)
{
    const int of_coll = ferry_coll_destroy(life->coll);
    const int of_comm = ferry_comm_destroy(life->comm);
    if (life->boxes) {
        check_last_flush(life);
        if (!life->board->plan.has_memory_on_board)
            CHECK_OK(ferry_free(life->boxes));
    }
    return of_coll != FERRY_OK ? of_coll : of_comm;
}

static bool all_say_yes(const struct life *life, bool of_shrink)
{
    bool all = true;
    for (int rank = 0; rank < life->size; rank++) {
        const struct seat *seat = seat_of(life, rank);
        while ((of_shrink ? seat->has_shrunk : seat->has_comm) == UNKNOWN)
            usleep(200);
        all &= (of_shrink ? seat->has_shrunk : seat->has_comm) == YES;
    }
    return all;
}

/* The shrink has its parent's deadline, so a survivor may miss a short one. They then meet by an id. */
static void recover(const struct life *first, struct life *second)
{
    const struct plan *plan = &first->board->plan;
    const ferry_options options = options_of(second);
    bool has_shrunk = false;
    if (all_say_yes(second, false)) {
        const int status =
            ferry_comm_shrink(first->comm, &plan->victim, plan->mishap != KILL, &options, &second->comm);
        has_shrunk = status == FERRY_OK && ferry_comm_size(second->comm) == second->size;
        if (is_noticed_at_once(plan)) {
            CHECK_OK(status);
            CHECK(has_shrunk);
        } else if (status != FERRY_OK) {
            check_excuse(first, status);
        }
    }
    seat_of(second, second->rank)->has_shrunk = has_shrunk ? YES : NO;
    if (!all_say_yes(second, true)) {
        ferry_comm_destroy(second->comm);
        CHECK_OK(create(second));
    }
    CHECK_EQUAL(ferry_comm_rank(second->comm), second->rank);
}

void chaos_rank(struct board *board, int rank)
{
    static struct life first, second;
    const struct plan *plan = &board->plan;
    struct seat *seat = &board->seats[rank];
    first = (struct life){board, FIRST_LIFE, rank, .size = plan->size};
    second = (struct life){board, SECOND_LIFE, rank - (rank > plan->victim), .size = plan->size - 1};
    for (int other = 0; other < MOST_RANKS; other++) {
        first.seats[other] = other;
        second.seats[other] = other + (other >= plan->victim);
    }
    int status = create(&first);
    seat->has_comm = status == FERRY_OK ? YES : NO;
    if (status == FERRY_OK)
        status = live(&first, UINT64_MAX);
    seat->failed_ms = test_now_ms();
    seat->phase = FAILED;
    check_excuse(&first, status);
    if (first.comm)
        CHECK_OK(ferry_comm_abort(first.comm));
    while (board->struck_ms == 0 || (rank == plan->victim && plan->mishap == KILL))
        usleep(200);
    if (rank != plan->victim)
        recover(&first, &second);
    seat->phase = RECOVERING;
    status = end(&first);
    if (is_noticed_at_once(plan))
        CHECK_OK(status);
    if (rank != plan->victim) {
        CHECK_OK(live(&second, LATER_TRADES));
        CHECK_OK(ferry_barrier(second.comm));
        CHECK_OK(end(&second));
    }
    seat->phase = DONE;
}
