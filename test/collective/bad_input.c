/* Tests that a collective refuses bad input with an error that names it, and changes nothing. */
#include <string.h>

#include "test/collective/sweeps.h"

/* ferry_coll_explain() must refuse the call as ferry_coll_run() does. */
static void refuse(struct fixture *fixture, const char *what, ferry_collective call, int wanted,
                   const char *words)
{
    ferry_coll_plan plan;
    fixture_expect(fixture, what, ferry_coll_explain(fixture->coll, &call, &plan), wanted, words);
    fixture_expect(fixture, what, ferry_coll_run(fixture->coll, &call, fixture->stream.handle), wanted,
                   words);
}

/* `changes` are assignments to the fields of `call`, which starts as a copy of `good`. */
#define REFUSE(changes, wanted, words)                  \
    do {                                                \
        ferry_collective call = good;                   \
        changes;                                        \
        refuse(fixture, #changes, call, wanted, words); \
    } while (0)

static ferry_collective good_call(struct fixture *fixture)
{
    unsigned char *data = fixture_arena(fixture, IN_TEAM);
    return (ferry_collective){.type = FERRY_F32, .input = data, .output = data + 4096, .count = 16};
}

static void refuse_arguments(struct fixture *fixture, ferry_collective good)
{
    const int bad = FERRY_ERR_ARGUMENT;
    REFUSE(call.kind = FERRY_BARRIER + 1, bad, "kind");
    REFUSE(call.type = FERRY_F64 + 1, bad, "type");
    REFUSE(call.type = (enum ferry_datatype)(-1), bad, "type");
    REFUSE(call.reduction = FERRY_PREMULTIPLIED_SUM + 1, bad, "reduction");
    REFUSE(call.algorithm = FERRY_ALGORITHM_HIERARCHICAL + 1, bad, "algorithm");
    REFUSE(call.reduction = FERRY_PREMULTIPLIED_SUM, bad, "factor");
    REFUSE(call.blocks = -1, bad, "blocks");
    REFUSE(call.input = NULL, bad, "input");
    REFUSE(call.output = NULL, bad, "output");
    REFUSE(call.count = SIZE_MAX / 2, FERRY_ERR_LIMIT, "count");
    REFUSE(call.kind = FERRY_REDUCE; call.root = -1, bad, "root");
    REFUSE(call.kind = FERRY_BROADCAST; call.root = fixture->rank->size, bad, "root");
    REFUSE(call.kind = FERRY_ALLTOALL; call.input = (char *)call.output + 4, bad, "overlap");
    REFUSE(call.input = (char *)call.output + 4, bad, "overlap");
}

static void refuse_algorithms(struct fixture *fixture, ferry_collective good)
{
    if (fixture->info.islands == 1) {
        REFUSE(call.algorithm = FERRY_ALGORITHM_HIERARCHICAL, FERRY_ERR_UNSUPPORTED, "hierarchical");
    } else {
        REFUSE(call.algorithm = FERRY_ALGORITHM_TWO_SHOT, FERRY_ERR_UNSUPPORTED, "two-shot");
    }
    if (fixture->info.islands > 1 || !fixture->info.has_multicast)
        REFUSE(call.algorithm = FERRY_ALGORITHM_MULTICAST, FERRY_ERR_UNSUPPORTED, "multicast");
}

static void refuse_transfers(struct fixture *fixture, void *data)
{
    const struct rank *rank = fixture->rank;
    ferry_coll *coll = fixture->coll;
    ferry_cuda_stream stream = fixture->stream.handle;
    const ferry_transfer second_is_bad[] = {{rank->peer, 0, data, 8}, {rank->size, 1, data, 8}};
    const int bad = FERRY_ERR_ARGUMENT;
    fixture_expect(fixture, "a send to rank -1", ferry_coll_send(coll, -1, data, 8, stream), bad, "-1");
    fixture_expect(fixture, "a receive into NULL", ferry_coll_recv(coll, rank->peer, NULL, 8, stream), bad,
                   NULL);
    fixture_expect(fixture, "a lone send to oneself", ferry_coll_send(coll, rank->id, data, 8, stream), bad,
                   NULL);
    fixture_expect(fixture, "a group at NULL", ferry_coll_exchange(coll, NULL, 1, stream), bad, NULL);
    fixture_expect(fixture, "a group with a bad peer", ferry_coll_exchange(coll, second_is_bad, 2, stream),
                   bad, NULL);
}

static void refuse_null(struct fixture *fixture, ferry_collective good)
{
    ferry_coll *coll = NULL;
    CHECK_STATUS(ferry_coll_create(NULL, NULL, &coll), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(ferry_coll_run(NULL, &good, NULL), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(ferry_coll_run(fixture->coll, NULL, NULL), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(ferry_coll_explain(fixture->coll, &good, NULL), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(ferry_coll_query(fixture->coll, NULL), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(ferry_coll_status(NULL), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(ferry_coll_wait_replays(NULL), FERRY_ERR_ARGUMENT);
    CHECK_STATUS(ferry_coll_wait_replays(fixture->coll), FERRY_ERR_ARGUMENT); /* it does not order streams */
    CHECK_OK(ferry_coll_destroy(NULL));
}

static void refuse_gpu_memory_on_the_host(struct fixture *fixture, ferry_collective good)
{
    const ferry_coll_options options = {.side = FERRY_SIDE_HOST};
    ferry_coll *coll = NULL;
    CHECK_OK(ferry_coll_create(fixture->comm, &options, &coll));
    const int status = ferry_coll_run(coll, &good, NULL);
    CHECK(status == FERRY_ERR_ARGUMENT || status == FERRY_ERR_UNSUPPORTED);
    CHECK(strstr(ferry_last_error(), "GPU"));
    CHECK_OK(ferry_coll_barrier(coll, NULL));
    CHECK_OK(ferry_coll_destroy(coll));
}

static void check_plans(struct fixture *fixture, ferry_collective call)
{
    enum ferry_algorithm algorithms[4];
    const size_t usable = usable_algorithms(fixture, algorithms);
    ferry_coll_plan plan = {.blocks = 0};
    call.output = fixture_arena(fixture, IN_TEAM);
    call.count = ARENA_BYTES / sizeof(float);
    for (size_t i = 0; i < usable; i++) {
        call.algorithm = algorithms[i];
        call.blocks = (int)i + 1;
        CHECK_OK(ferry_coll_explain(fixture->coll, &call, &plan));
        CHECK(plan.algorithm != FERRY_ALGORITHM_AUTO &&
              (plan.algorithm == call.algorithm || i == usable - 1));
        CHECK(plan.blocks >= 1 && plan.blocks <= call.blocks && plan.blocks <= fixture->info.blocks);
    }
    CHECK(plan.skips_scratch || fixture->info.islands > 1 || fixture->info.host_islands > 0);
    call.input = call.output = fixture_arena(fixture, IN_PLAIN);
    CHECK_OK(ferry_coll_explain(fixture->coll, &call, &plan));
    CHECK(!plan.skips_scratch);
}

TEST_RANKS(bad_input_is_refused_by_name_and_changes_nothing, 2)
{
    for (int island_size = 0; island_size <= 1; island_size++) {
        struct fixture fixture = fixture_open(rank, (struct setup){.island_size = island_size});
        const ferry_collective good = good_call(&fixture);
        /* On one rank only, which would be out of step afterwards if a refused call counted. */
        if (rank->id == 1) {
            refuse_arguments(&fixture, good);
            refuse_algorithms(&fixture, good);
            refuse_transfers(&fixture, good.output);
            refuse_null(&fixture, good);
        }
        if (suite.gpu_posts && island_size == 0)
            refuse_gpu_memory_on_the_host(&fixture, good);
        check_plans(&fixture, good);
        sweep_briefly(&fixture, 101);
        sweep_transfers(&fixture);
        fixture_close(&fixture);
    }
}

TEST(name_and_size_lookups_refuse_values_past_the_last)
{
    for (enum ferry_datatype type = FERRY_I8; type <= FERRY_F64; type++)
        CHECK_EQUAL(ferry_datatype_bytes(type), formats[type].bytes);
    CHECK(strcmp(ferry_datatype_name(FERRY_BF16), "bf16") == 0);
    CHECK(strcmp(ferry_reduction_name(FERRY_SUM), "sum") == 0);
    CHECK(strcmp(ferry_algorithm_name(FERRY_ALGORITHM_TWO_SHOT), "two-shot") == 0);
    CHECK(!ferry_datatype_name(FERRY_F64 + 1) && ferry_datatype_bytes(FERRY_F64 + 1) == 0);
    CHECK(!ferry_reduction_name(FERRY_PREMULTIPLIED_SUM + 1));
    CHECK(!ferry_algorithm_name(FERRY_ALGORITHM_HIERARCHICAL + 1));
}
