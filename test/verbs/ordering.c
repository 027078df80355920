/*
 * Tests the order in which requests become visible. The transport is driven directly, and the mock NIC takes
 * one step in each poll, so every state that a kernel could see is checked.
 */
#include <stdlib.h>
#include <string.h>

#include "device/gpu.h"
#include "harness/launch.h"
#include "harness/memory.h"
#include "test/support/check.h"
#include "test/verbs/mock/mock.h"
#include "transport/net/gpu_probe.h"
#include "transport/net/network.h"

enum { BYTES = 4096, MOST_POLLS = 10000 };
enum place { HOST, GPU, PLACES };

static const struct ferry_transport *const verbs = &ferry_verbs_transport;

/* The NIC's, as in VERBS_ATOMICS. */
static const char *atomics = "hca";

static struct {
    void *state;
    struct ferry_link *link;
    struct ferry_memory own[PLACES], peers[PLACES];
} fixture;

static void map(enum place place, bool for_peer)
{
    struct ferry_memory *memory = for_peer ? &fixture.peers[place] : &fixture.own[place];
    struct ferry_blob blob;
    void **keys = harness_alloc(1, sizeof(void *));
    *memory = (struct ferry_memory){
        .base = harness_memory_alloc(place == GPU ? MEMORY_PLAIN : MEMORY_PINNED, BYTES),
        .bytes = BYTES,
        .type = place == GPU ? FERRY_TYPE_PLAIN : FERRY_TYPE_PINNED,
        .keys = keys};
    CHECK_OK(verbs->network->register_memory(fixture.state, memory, &keys[0]));
    if (!for_peer)
        return;
    ferry_blob_set(&blob, keys[0]);
    CHECK_OK(verbs->network->attach(fixture.link, &blob, memory));
    free(keys);
}

static void set_up(bool gpu_orders, int64_t depth, int peer)
{
    ferry_options options;
    struct ferry_blob request, reply;
    void *passive_ep = NULL;
    setenv("VERBS_STEPS", "1", 1);
    setenv("VERBS_DMABUF", "1", 1);
    setenv("VERBS_ATOMICS", atomics, 1);
    setenv("VERBS_GPU_ORDER", gpu_orders ? "1" : "0", 1);
    setenv("MOCK_WRITE_ORDERING", gpu_orders ? "100" : "0", 1);
    CHECK_OK(ferry_options_init(&options));
    options.ib_queue_depth = depth;
    options.nic_atomics = 1;
    CHECK_OK(ferry_gpu_open(0));
    struct ferry_gpu_probe *probe = harness_memory_alloc(MEMORY_PLAIN, sizeof(*probe));
    harness_copy(true, probe, &(struct ferry_gpu_probe){.pattern = FERRY_GPU_PROBE_PATTERN}, sizeof(*probe));
    CHECK_OK(verbs->start(&(struct ferry_transport_host){.options = &options, .gpu_probe = probe},
                          &fixture.state));
    CHECK_OK(verbs->connect(fixture.state, &(struct ferry_locality){.rank = 0},
                            &(struct ferry_locality){.rank = peer}, &fixture.link));
    ferry_blob_set(&request, &fixture.link->conn_info);
    CHECK_OK(verbs->network->accept(fixture.state, 0, &request, &reply, &passive_ep));
    CHECK_OK(verbs->network->establish(fixture.link, &reply,
                                       &(struct ferry_wait_limit){.deadline = FERRY_FOREVER}));
    for (unsigned i = 0; i < 2 * PLACES; i++)
        map(i / 2, i % 2);
}

static uint64_t word(const struct ferry_memory *memory, uint64_t offset)
{
    uint64_t value = 0;
    harness_copy(true, &value, memory->base + offset, sizeof(value));
    return value;
}

static void set_word(const struct ferry_memory *memory, uint64_t offset, uint64_t value)
{
    harness_copy(true, memory->base + offset, &value, sizeof(value));
}

/* It leaves `value` in the word at `offset`. Its source is the word behind that. */
static struct ferry_op prepare(enum ferry_op_kind kind, enum place place, uint64_t offset, uint64_t value)
{
    const bool gets = kind == FERRY_OP_GET;
    const struct ferry_op op = {.kind = kind,
                                .to = gets ? &fixture.own[place] : &fixture.peers[place],
                                .from = gets                   ? &fixture.peers[HOST]
                                        : kind == FERRY_OP_PUT ? &fixture.own[HOST]
                                                               : NULL,
                                .to_offset = offset,
                                .from_offset = offset + 8,
                                .bytes = 8,
                                .value = value,
                                .increment = value};
    set_word(op.to, offset, 0);
    if (op.from)
        set_word(op.from, op.from_offset, value);
    return op;
}

static bool is_visible(const struct ferry_op *op)
{
    return word(op->to, op->to_offset) == op->value;
}

/* With `last_is_flag`, the last op may be visible only when all are. The first `head_start` get a chain of
 * their own. */
static void run(struct ferry_op *ops, int count, int head_start, bool last_is_flag)
{
    struct ferry_op_queue completed = {NULL, NULL};
    int done = 0;
    for (int i = 0; i < count; i++) {
        if (i == head_start)
            verbs->progress(fixture.link, &completed);
        CHECK_EQUAL(verbs->submit(fixture.link, &ops[i]), FERRY_IN_FLIGHT);
    }
    for (int poll = 0; done < count; poll++) {
        CHECK(poll < MOST_POLLS);
        verbs->progress(fixture.link, &completed);
        for (struct ferry_op *op; (op = ferry_op_queue_pop(&completed)); done++)
            CHECK(op->status == FERRY_OK && is_visible(op));
        for (int i = 0; last_is_flag && i < count - 1 && is_visible(&ops[count - 1]); i++)
            CHECK(is_visible(&ops[i]));
    }
}

/* The mock's order is random, so a case that it could get right by chance is repeated. */
enum { ROUNDS = 16 };

static bool takes(enum ferry_op_kind kind, enum place place)
{
    const bool adds = kind == FERRY_OP_ADD || kind == FERRY_OP_ADD_BEHIND;
    return !adds || strcmp(atomics, "hca") == 0 || (strcmp(atomics, "glob") == 0 && place == HOST);
}

static void try_every_flag_behind_every_pair(bool gpu_orders, int64_t depth)
{
    static const enum ferry_op_kind data[] = {FERRY_OP_PUT, FERRY_OP_GET, FERRY_OP_ADD};
    static const enum ferry_op_kind flags[] = {FERRY_OP_SIGNAL_BEHIND, FERRY_OP_ADD_BEHIND};
    set_up(gpu_orders, depth, 1);
    for (unsigned i = 0; i < 6 * 6 * 4 * 6; i++) {
        const enum place places[] = {i / 3 % 2, i / 18 % 2, i / 72 % 2};
        struct ferry_op ops[] = {prepare(data[i % 3], places[0], 0, 1),
                                 prepare(data[i / 6 % 3], places[1], 16, 2),
                                 prepare(flags[i / 36 % 2], places[2], 32, 3)};
        if (takes(ops[0].kind, places[0]) && takes(ops[1].kind, places[1]) && takes(ops[2].kind, places[2]))
            run(ops, 3, (int)(i / 144 % 3), true);
    }
}

TEST(no_flag_is_visible_before_its_data)
{
    try_every_flag_behind_every_pair(true, 512);
}

TEST(no_flag_is_visible_before_its_data_on_a_gpu_that_orders_nothing)
{
    try_every_flag_behind_every_pair(false, 512);
}

TEST(no_flag_is_visible_before_its_data_with_a_queue_of_4_and_no_inline_room)
{
    setenv("VERBS_INLINE", "0", 1);
    try_every_flag_behind_every_pair(false, 4);
}

TEST(no_flag_is_visible_before_its_data_on_a_nic_without_atomics)
{
    atomics = "none";
    try_every_flag_behind_every_pair(true, 512);
}

TEST(no_flag_is_visible_before_its_data_where_the_gpu_refuses_the_nics_atomics)
{
    atomics = "glob";
    try_every_flag_behind_every_pair(true, 512);
}

/* Runs them all, and reads the word at `offset` after every poll. Returns its last value. */
static uint64_t run_while_word_rises(struct ferry_op *ops, int count, enum place place, uint64_t offset)
{
    struct ferry_op_queue completed = {NULL, NULL};
    uint64_t last = 0;
    for (int poll = 0, sent = 0, done = 0; done < count; poll++) {
        CHECK(poll < MOST_POLLS);
        for (int i = 0; i < 1 + count / 3 && sent < count; i++)
            CHECK_EQUAL(verbs->submit(fixture.link, &ops[sent++]), FERRY_IN_FLIGHT);
        verbs->progress(fixture.link, &completed);
        for (struct ferry_op *op; (op = ferry_op_queue_pop(&completed)); done++)
            CHECK_OK(op->status);
        CHECK(word(&fixture.peers[place], offset) >= last);
        last = word(&fixture.peers[place], offset);
    }
    return last;
}

static void signal_one_word_many_times(void)
{
    enum { SIGNALS = 40, INCREMENT = 3 };
    set_up(true, 512, 1);
    for (enum place place = HOST; place < PLACES; place++) {
        struct ferry_op ops[SIGNALS];
        for (uint64_t i = 0; i < SIGNALS; i++) {
            ops[i] = prepare(FERRY_OP_SIGNAL_BEHIND, place, 0, (i + 1) * INCREMENT);
            ops[i].increment = INCREMENT;
        }
        CHECK_EQUAL(run_while_word_rises(ops, SIGNALS, place, 0), SIGNALS * INCREMENT);
    }
}

/* A kernel's gauge takes both kinds of signal if the NIC does not reach the GPU. */
static void signal_behind_a_bare_signal(void)
{
    set_up(true, 512, 1);
    for (int round = 0; round < ROUNDS; round++) {
        struct ferry_op ops[] = {prepare(FERRY_OP_SIGNAL, HOST, 0, 1),
                                 prepare(FERRY_OP_SIGNAL_BEHIND, HOST, 0, 2)};
        ops[1].increment = 1;
        CHECK_EQUAL(verbs->submit(fixture.link, &ops[0]), FERRY_IN_FLIGHT);
        CHECK_EQUAL(verbs->submit(fixture.link, &ops[1]), FERRY_IN_FLIGHT);
        struct ferry_op_queue completed = {NULL, NULL};
        for (int poll = 0; completed.last != &ops[1]; poll++) {
            CHECK(poll < MOST_POLLS);
            verbs->progress(fixture.link, &completed);
        }
        CHECK_EQUAL(word(&fixture.peers[HOST], 0), 2);
    }
}

TEST(no_signal_passes_a_bare_one)
{
    signal_behind_a_bare_signal();
}

TEST(no_signal_passes_a_bare_one_on_a_nic_without_atomics)
{
    atomics = "none";
    signal_behind_a_bare_signal();
}

TEST(a_count_never_falls)
{
    signal_one_word_many_times();
}

TEST(a_count_never_falls_on_a_nic_without_atomics)
{
    atomics = "none";
    signal_one_word_many_times();
}

TEST(signalled_puts_to_different_places_cost_no_fence)
{
    enum { PUTS = 20 };
    set_up(true, 512, 1);
    const unsigned long reads = verbs_mock_counts().reads;
    for (enum place place = HOST; place < PLACES; place++)
        for (int round = 0; round < 2; round++) {
            struct ferry_op ops[2 * PUTS];
            for (uint64_t i = 0; i < PUTS; i++) {
                const uint64_t offset = i * 7 % PUTS * 32;
                ops[2 * i] = prepare(FERRY_OP_PUT, place, offset, 1);
                ops[2 * i].fenced = i > 0;
                ops[2 * i + 1] = prepare(FERRY_OP_SIGNAL_BEHIND, place, offset + 16, 2);
            }
            run(ops, 2 * PUTS, 2, false);
        }
    CHECK_EQUAL(verbs_mock_counts().fences, 0);
    CHECK_EQUAL(verbs_mock_counts().reads - reads, 4); /* one for each chain to the GPU */
}

/* A put, an inline put or a run, of which only the last piece goes to `offset`. */
static struct ferry_op write_in_form(unsigned form, enum place place, uint64_t offset, uint64_t value,
                                     ferry_piece pieces[2])
{
    struct ferry_op op = prepare(form == 0 ? FERRY_OP_INLINE : FERRY_OP_PUT, place, offset, value);
    op.from_offset = 8 * value;
    set_word(&fixture.own[HOST], op.from_offset, value);
    pieces[0] = (ferry_piece){offset + 8 * value, op.from_offset, 8};
    pieces[1] = (ferry_piece){offset, op.from_offset, 8};
    if (form == 2) {
        op.pieces = pieces;
        op.value = 2;
        op.bytes = 16;
    }
    return op;
}

/*
 * With many writes before the two or between them, the link no longer knows each one's place. A get before
 * them brings a fence that does not cover the first.
 */
static void overwrite_across_a_fence(int64_t depth)
{
    enum { OTHERS = 50, AT = 2048 };
    set_up(true, depth, 1);
    for (unsigned i = 0; i < 3 * 3 * PLACES * 4 * 4; i++) {
        const enum place place = i / 9 % 2;
        const unsigned variant = i / 18 % 4;
        struct ferry_op ops[OTHERS + 3];
        ferry_piece pieces[2][2];
        int count = 0;
        for (uint64_t other = 0; variant == 1 && other < OTHERS; other++)
            ops[count++] = prepare(FERRY_OP_INLINE, place, 64 + 8 * other, 1);
        if (variant == 3)
            ops[count++] = prepare(FERRY_OP_GET, HOST, 1024, 1);
        ops[count++] = write_in_form(i % 3, place, AT, 1, pieces[0]);
        ops[count] = prepare(FERRY_OP_INLINE, place, 0, 1);
        ops[count++].fenced = true;
        for (uint64_t other = 0; variant == 2 && other < OTHERS; other++)
            ops[count++] = prepare(FERRY_OP_INLINE, place, 64 + 8 * other, 1);
        ops[count++] = write_in_form(i / 3 % 3, place, AT, 2, pieces[1]);
        CHECK_EQUAL(run_while_word_rises(ops, count, place, AT), 2);
    }
}

TEST(a_write_after_a_fence_replaces_one_from_before_it)
{
    overwrite_across_a_fence(512);
}

TEST(a_write_after_a_fence_replaces_one_from_before_it_with_a_queue_of_4)
{
    overwrite_across_a_fence(4);
}

static void pose_as_soft_roce(void)
{
    setenv("VERBS_VENDOR", "16777215", 1);
}

TEST(on_soft_roce_a_later_write_replaces_an_earlier_one_with_no_fence)
{
    pose_as_soft_roce();
    overwrite_across_a_fence(512);
    CHECK_EQUAL(verbs_mock_counts().fences, 0);
}

TEST(on_soft_roce_no_flag_is_visible_before_its_data)
{
    pose_as_soft_roce();
    try_every_flag_behind_every_pair(true, 512);
}

TEST(a_fenced_get_or_add_finds_what_an_earlier_put_has_written)
{
    set_up(false, 512, 1);
    for (unsigned i = 0; i < PLACES * ROUNDS; i++) {
        const enum place place = i % 2;
        struct ferry_op ops[] = {prepare(FERRY_OP_PUT, place, 0, 7), prepare(FERRY_OP_GET, HOST, 32, 7),
                                 prepare(FERRY_OP_ADD, place, 0, 2)};
        ops[1].from = ops[0].to;
        ops[1].from_offset = 0;
        ops[1].fenced = ops[2].fenced = true;
        CHECK_EQUAL(run_while_word_rises(ops, 3, place, 0), 9);
        CHECK(is_visible(&ops[1]));
    }
}

TEST(a_fenced_put_sends_what_an_earlier_get_has_fetched)
{
    set_up(false, 512, 1);
    for (unsigned i = 0; i < 2 * PLACES; i++) {
        struct ferry_op ops[] = {prepare(FERRY_OP_GET, i / 2, 0, 7), prepare(FERRY_OP_INLINE, HOST, 16, 1),
                                 prepare(FERRY_OP_PUT, HOST, 32, 7)};
        ops[1].fenced = true;
        ops[2].from = ops[0].to;
        ops[2].from_offset = 0;
        run(ops, 3, (int)i % 2, false);
    }
}

TEST(a_fenced_put_does_not_overwrite_what_an_earlier_get_is_to_fetch)
{
    set_up(true, 512, 1);
    for (int round = 0; round < ROUNDS; round++) {
        struct ferry_op put = prepare(FERRY_OP_PUT, HOST, 8, 2);
        put.fenced = true;
        struct ferry_op ops[] = {prepare(FERRY_OP_GET, HOST, 0, 1), put};
        run(ops, 2, 0, false);
    }
}

TEST(on_a_link_to_oneself_a_fenced_put_sends_what_an_earlier_one_has_written)
{
    set_up(true, 512, 0);
    for (unsigned i = 0; i < 2 * PLACES; i++) {
        struct ferry_op ops[] = {prepare(FERRY_OP_PUT, i / 2, 0, 7), prepare(FERRY_OP_PUT, HOST, 16, 7)};
        void *key = NULL;
        struct ferry_memory source = *ops[0].to;
        CHECK_OK(verbs->network->register_memory(fixture.state, &source, &key));
        source.keys = &key;
        ops[1].from = &source;
        ops[1].from_offset = 0;
        ops[1].fenced = true;
        run(ops, 2, (int)i % 2, false);
        verbs->network->deregister_memory(fixture.state, key);
    }
}
