/*
 * The order in which requests show. The transport is driven directly, and the NIC does one thing in each
 * poll, so that every state that a kernel could see is looked at.
 */
#include <stdlib.h>

#include "device/gpu.h"
#include "harness/job.h"
#include "harness/memory.h"
#include "test/support/check.h"
#include "test/verbs/double/double.h"
#include "transport/network.h"

enum { BYTES = 4096, MOST_POLLS = 10000 };
enum place { HOST, GPU, PLACES };

static const struct ferry_transport *const verbs = &ferry_verbs_transport;

static struct {
    void *state;
    struct ferry_link *link;
    struct ferry_memory own[PLACES], peers[PLACES];
} rig;

static void map(enum place place, bool for_peer)
{
    struct ferry_memory *memory = for_peer ? &rig.peers[place] : &rig.own[place];
    struct ferry_blob blob;
    void **keys = harness_alloc(1, sizeof(void *));
    *memory = (struct ferry_memory){
        .base = harness_memory_alloc(place == GPU ? MEMORY_PLAIN : MEMORY_PINNED, BYTES),
        .bytes = BYTES,
        .type = place == GPU ? FERRY_TYPE_PLAIN : FERRY_TYPE_PINNED,
        .keys = keys};
    CHECK_OK(verbs->network->register_memory(rig.state, memory, &keys[0]));
    if (!for_peer)
        return;
    CHECK_OK(verbs->network->publish(rig.state, keys[0], &blob));
    CHECK_OK(verbs->network->attach(rig.link, &blob, memory));
    free(keys);
}

static void set_up(bool gpu_orders, int64_t depth, int peer)
{
    ferry_options options;
    struct ferry_blob greeting, answer;
    void *acceptor = NULL;
    setenv("VERBS_STEPS", "1", 1);
    setenv("VERBS_DMABUF", "1", 1);
    setenv("VERBS_GPU_ORDER", gpu_orders ? "1" : "0", 1);
    setenv("DOUBLE_WRITE_ORDERING", gpu_orders ? "100" : "0", 1);
    CHECK_OK(ferry_options_init(&options));
    options.ib_queue_depth = depth;
    options.nic_atomics = 1;
    CHECK_OK(ferry_gpu_open(0));
    CHECK_OK(verbs->start(&(struct ferry_transport_host){.options = &options}, &rig.state));
    CHECK_OK(verbs->connect(rig.state, &(struct ferry_site){.rank = 0}, &(struct ferry_site){.rank = peer},
                            &rig.link));
    CHECK_OK(verbs->network->greet(rig.link, &greeting));
    CHECK_OK(verbs->network->accept(rig.state, 0, &greeting, &answer, &acceptor));
    CHECK_OK(verbs->network->establish(rig.link, &answer, FERRY_FOREVER));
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
                                .to = gets ? &rig.own[place] : &rig.peers[place],
                                .from = gets                   ? &rig.peers[HOST]
                                        : kind == FERRY_OP_PUT ? &rig.own[HOST]
                                                               : NULL,
                                .to_offset = offset,
                                .from_offset = offset + 8,
                                .bytes = 8,
                                .value = value};
    set_word(op.to, offset, 0);
    if (op.from)
        set_word(op.from, op.from_offset, value);
    return op;
}

static bool shows(const struct ferry_op *op)
{
    return word(op->to, op->to_offset) == op->value;
}

/* With `vouches`, the last op may show only when all do. The first `head_start` get a chain of their own. */
static void run(struct ferry_op *ops, int count, int head_start, bool vouches)
{
    struct ferry_op_queue completed = {NULL, NULL};
    int done = 0;
    for (int i = 0; i < count; i++) {
        if (i == head_start)
            verbs->progress(rig.link, &completed);
        CHECK_EQUAL(verbs->submit(rig.link, &ops[i]), FERRY_IN_FLIGHT);
    }
    for (int poll = 0; done < count; poll++) {
        CHECK(poll < MOST_POLLS);
        verbs->progress(rig.link, &completed);
        for (struct ferry_op *op; (op = ferry_op_queue_pop(&completed)); done++)
            CHECK(op->status == FERRY_OK && shows(op));
        for (int i = 0; vouches && i < count - 1 && shows(&ops[count - 1]); i++)
            CHECK(shows(&ops[i]));
    }
}

static void try_every_flag_behind_every_pair(bool gpu_orders, int64_t depth)
{
    static const enum ferry_op_kind data[] = {FERRY_OP_PUT, FERRY_OP_GET, FERRY_OP_ADD};
    static const enum ferry_op_kind flags[] = {FERRY_OP_SIGNAL_BEHIND, FERRY_OP_ADD_BEHIND, FERRY_OP_INLINE};
    set_up(gpu_orders, depth, 1);
    for (unsigned i = 0; i < 6 * 6 * 6; i++) {
        struct ferry_op ops[] = {prepare(data[i % 3], i / 3 % 2, 0, 1),
                                 prepare(data[i / 6 % 3], i / 18 % 2, 16, 2),
                                 prepare(flags[i / 36 % 3], i / 108, 32, 3)};
        ops[2].fenced = ops[2].kind == FERRY_OP_INLINE;
        run(ops, 3, depth == 4 ? 0 : 2 * (int)gpu_orders, true);
    }
}

TEST(no_flag_shows_before_its_data)
{
    try_every_flag_behind_every_pair(true, 512);
}

TEST(no_flag_shows_before_its_data_on_a_gpu_that_orders_nothing)
{
    try_every_flag_behind_every_pair(false, 512);
}

TEST(no_flag_shows_before_its_data_with_a_queue_of_4_and_no_inline_room)
{
    setenv("VERBS_INLINE", "0", 1);
    try_every_flag_behind_every_pair(false, 4);
}

TEST(a_flag_beside_its_data_costs_no_fence)
{
    set_up(true, 512, 1);
    for (enum place place = HOST; place < PLACES; place++)
        for (int round = 0; round < 2; round++) {
            struct ferry_op ops[] = {
                prepare(FERRY_OP_PUT, place, 0, 1), prepare(FERRY_OP_SIGNAL_BEHIND, place, 16, 2),
                prepare(FERRY_OP_PUT, place, 32, 3), prepare(FERRY_OP_SIGNAL_BEHIND, place, 48, 4)};
            ops[2].fenced = true;
            run(ops, 4, 2, true);
        }
    CHECK_EQUAL(verbs_double_counts().fences, 0);
    CHECK_EQUAL(verbs_double_counts().reads, 4); /* one for each chain to the GPU */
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
    struct ferry_op put = prepare(FERRY_OP_PUT, HOST, 8, 2);
    put.fenced = true;
    struct ferry_op ops[] = {prepare(FERRY_OP_GET, HOST, 0, 1), put};
    run(ops, 2, 0, false);
}

TEST(on_a_link_to_oneself_a_fenced_put_sends_what_an_earlier_one_has_written)
{
    set_up(true, 512, 0);
    for (unsigned i = 0; i < 2 * PLACES; i++) {
        struct ferry_op ops[] = {prepare(FERRY_OP_PUT, i / 2, 0, 7), prepare(FERRY_OP_PUT, HOST, 16, 7)};
        void *key = NULL;
        struct ferry_memory source = *ops[0].to;
        CHECK_OK(verbs->network->register_memory(rig.state, &source, &key));
        source.keys = &key;
        ops[1].from = &source;
        ops[1].from_offset = 0;
        ops[1].fenced = true;
        run(ops, 2, (int)i % 2, false);
        verbs->network->deregister_memory(rig.state, key);
    }
}
