/* Sweeps over the types, reductions, algorithms, counts and buffer layouts of the collectives. */
#include "test/collective/sweeps.h"

struct test_call with_layout(struct test_call test, size_t turn)
{
    const unsigned element = formats[test.type].bytes;
    const struct {
        enum place input, output;
        bool in_place;
        unsigned input_skew, output_skew, rank_skew;
    } layouts[LAYOUTS] = {
        {IN_TEAM, IN_TEAM, true, 0, 0, 0},
        {IN_REGISTERED, IN_REGISTERED, false, 16, 48, 0},
        {IN_PLAIN, IN_PLAIN, false, 0, 0, 0},
        {IN_PLAIN, IN_PLAIN, true, 1, 0, 0},
        {IN_MIXED, IN_MIXED, true, 0, 0, 0},
        {IN_TEAM, IN_TEAM, false, 3, 13, 1},
        {IN_TEAM, IN_TEAM, true, 0, 0, 16},
        {IN_TEAM, IN_PLAIN, false, 0, element, 0},
        {IN_PLAIN, IN_TEAM, false, element, 0, 0},
        {IN_REGISTERED, IN_TEAM, false, 0, 0, 0},
        {IN_REGISTERED, IN_REGISTERED, true, 0, 0, element},
    };
    turn %= LAYOUTS;
    test.input = layouts[turn].input;
    test.output = layouts[turn].output;
    test.in_place = layouts[turn].in_place;
    test.input_skew = layouts[turn].input_skew;
    test.output_skew = layouts[turn].output_skew;
    test.rank_skew = layouts[turn].rank_skew;
    return test;
}

/* Each goes once straight between team buffers, and once some other way. */
void sweep_arithmetic(struct fixture *fixture)
{
    enum ferry_algorithm algorithms[4];
    const size_t forced = usable_algorithms(fixture, algorithms) - 1;
    struct batch batch = {.fixture = fixture};
    for (size_t turn = 0; turn < forced * TYPES * REDUCTIONS; turn++) {
        struct test_call test = {.type = (enum ferry_datatype)(turn % TYPES),
                                 .reduction = (enum ferry_reduction)(turn / TYPES % REDUCTIONS),
                                 .algorithm = algorithms[turn / TYPES / REDUCTIONS],
                                 .count = 331};
        batch_add(&batch, with_layout(test, turn % 2));
        test.count = turn % (TEST_IS_SANITIZED ? 25 : 5) == 0 ? 20011 : 131;
        test.has_factor_on_stream = true;
        batch_add(&batch, with_layout(test, 2 + turn % (LAYOUTS - 2)));
    }
    /* Whole vectors, in team buffers and elsewhere, with slices that are full, short and empty. */
    static const size_t vectors[] = {1, 9, 523, 1031, 4099};
    for (size_t turn = 0; turn < 3 * COUNT_OF(vectors) && fixture->info.islands == 1; turn++) {
        struct test_call test = {.type = (enum ferry_datatype)(FERRY_F16 + turn % 3),
                                 .algorithm = FERRY_ALGORITHM_TWO_SHOT,
                                 .blocks = (int)(turn % 2)};
        test.count = vectors[turn / 3] * sizeof(ferry_vector) / formats[test.type].bytes;
        batch_add(&batch, with_layout(test, turn / 2 % 2));
        batch_add(&batch, with_layout(test, 2 + turn % (LAYOUTS - 2)));
    }
    /* On GPUs these go as dense packets, where a NaN of all ones must not pass for a missing packet. */
    static const size_t kibs[] = {260, 1024};
    for (size_t turn = 0; turn < LAYOUTS && suite.gpu_posts && fixture->info.islands == 1; turn++) {
        struct test_call test = {.type = (enum ferry_datatype)(FERRY_F16 + turn % 3)};
        test.count = (kibs[turn % 2] << 10) / formats[test.type].bytes;
        batch_add(&batch, with_layout(test, turn));
    }
    batch_run(&batch);
}

void sweep_layouts(struct fixture *fixture)
{
    static const size_t counts[] = {0, 1, 2, 3, 7, 17, 64, 251, 4096, 8209};
    static const enum ferry_datatype types[] = {FERRY_U8,   FERRY_BF16, FERRY_F32, FERRY_I64,
                                                FERRY_E4M3, FERRY_F16,  FERRY_F64};
    enum ferry_algorithm algorithms[4];
    const size_t usable = usable_algorithms(fixture, algorithms);
    struct batch batch = {.fixture = fixture};
    for (size_t turn = 0; turn < usable * LAYOUTS; turn++) {
        struct test_call test = {.algorithm = algorithms[turn / LAYOUTS]};
        for (size_t i = 0; i < COUNT_OF(counts); i++) {
            test.type = types[(turn + i) % COUNT_OF(types)];
            test.count = counts[i];
            batch_add(&batch, with_layout(test, turn));
        }
        /* Sanitizers, and many ranks on few cores, take long over these. */
        if (!suite.gpu_posts &&
            turn % (size_t)(TEST_IS_SANITIZED ? 2 * LAYOUTS - 2 : fixture->rank->size) != 0)
            continue;
        test.blocks = suite.gpu_posts ? (int)(turn % 3) : 1;
        test.count = SEVERAL_ROUNDS * (test.blocks == 1 ? 1U : 3U) / formats[test.type].bytes;
        batch_add(&batch, with_layout(test, turn));
    }
    batch_run(&batch);
}

static void add_layouts(struct batch *batch, enum ferry_collective_kind kind)
{
    static const size_t counts[] = {0, 1, 13, 64, 4099};
    const size_t ranks = (size_t)batch->fixture->rank->size;
    const bool has_parts = kind != FERRY_REDUCE && kind != FERRY_BROADCAST;
    for (size_t turn = 0; turn < COUNT_OF(counts) * LAYOUTS; turn++) {
        const struct test_call test = {.kind = kind,
                                       .type = (enum ferry_datatype)(turn % TYPES),
                                       .count = counts[turn / LAYOUTS],
                                       .root = (int)(turn % ranks)};
        batch_add(batch, with_layout(test, turn));
    }
    for (size_t turn = 0; turn < 4; turn++) {
        const size_t count = SEVERAL_ROUNDS / 2 / (has_parts ? (ranks + 1) / 2 : 1);
        const struct test_call test = {.kind = kind,
                                       .type = FERRY_BF16,
                                       .count = turn < 2 ? count / 8 * 8 : count,
                                       .root = (int)((ranks - 1 + turn) % ranks),
                                       .blocks = (int)(turn % 2)};
        if (TEST_IS_SANITIZED ? turn == 3 : suite.gpu_posts || ranks < 4 || turn % 3 == 0)
            batch_add(batch, with_layout(test, turn));
    }
}

void sweep_other_collectives(struct fixture *fixture)
{
    struct batch batch = {.fixture = fixture};
    for (size_t turn = 0; turn < (size_t)2 * TYPES * REDUCTIONS; turn++) {
        const struct test_call test = {.kind = turn % 2 ? FERRY_REDUCE : FERRY_REDUCE_SCATTER,
                                       .type = (enum ferry_datatype)(turn / 2 % TYPES),
                                       .reduction = (enum ferry_reduction)(turn / 2 / TYPES),
                                       .count = 53,
                                       .root = (int)(turn / 2 % (size_t)fixture->rank->size)};
        batch_add(&batch, with_layout(test, turn));
    }
    for (enum ferry_collective_kind kind = FERRY_REDUCE; kind < FERRY_BARRIER; kind++) {
        add_layouts(&batch, kind);
        batch_add(&batch, (struct test_call){.kind = FERRY_BARRIER});
    }
    batch_run(&batch);
}

void sweep_briefly(struct fixture *fixture, size_t count)
{
    enum ferry_algorithm algorithms[4];
    const size_t usable = usable_algorithms(fixture, algorithms);
    struct batch batch = {.fixture = fixture};
    for (size_t turn = 0; turn < 2 * usable; turn++) {
        const struct test_call test = {.type = FERRY_BF16, .algorithm = algorithms[turn / 2], .count = count};
        batch_add(&batch, with_layout(test, turn % 2 ? 3 : 1));
    }
    for (enum ferry_collective_kind kind = FERRY_REDUCE; kind < FERRY_BARRIER; kind++)
        batch_add(&batch, with_layout((struct test_call){.kind = kind,
                                                         .type = FERRY_F32,
                                                         .count = count / 8,
                                                         .root = fixture->rank->size - 1},
                                      kind));
    batch_add(&batch, (struct test_call){.kind = FERRY_BARRIER});
    batch_run(&batch);
}
