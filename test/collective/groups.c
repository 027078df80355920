/* Tests groups of collective calls, whose small allreduces are fused. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <ferry/observe.h>

#include "test/collective/sweeps.h"

/* ---- Results, against the reference ---- */

static void add_assorted(struct batch *batch, size_t turn)
{
    static const size_t counts[] = {256, 1, 0, 37, 1021, 4, 331, 9};
    struct test_call test = {.type = (enum ferry_datatype)(turn % TYPES),
                             .reduction = (enum ferry_reduction)(turn / TYPES % FERRY_PREMULTIPLIED_SUM),
                             .count = counts[scramble(turn, 0) % COUNT_OF(counts)],
                             .is_reproducible = turn % 7 == 0,
                             .delay_us = turn % 40 == 0 ? 200 : 0};
    if (turn % 23 == 0) { /* several rounds */
        test.algorithm = FERRY_ALGORITHM_ONE_SHOT;
        test.count = 20011;
        test.blocks = (int)(turn % 3);
    }
    batch_add(batch, with_layout(test, turn));
}

static void sweep_group(struct fixture *fixture, size_t group_calls)
{
    struct batch batch = {.fixture = fixture, .group_calls = group_calls};
    for (size_t turn = 0; turn < (size_t)TYPES * FERRY_PREMULTIPLIED_SUM; turn++)
        add_assorted(&batch, turn);
    batch_run(&batch);
    /* The calls that cannot be fused keep their places between the others. */
    for (size_t turn = 0; turn < MOST_CALLS; turn++) {
        const struct test_call others[] = {
            {.kind = FERRY_ALLGATHER, .type = FERRY_U16, .count = 11},
            {.type = FERRY_F32, .count = 70001, .blocks = 2},
            {.type = FERRY_BF16, .reduction = FERRY_PREMULTIPLIED_SUM, .count = 50},
            {.kind = FERRY_BARRIER}};
        if (turn % 6 == 3)
            batch_add(&batch, others[turn / 6 % COUNT_OF(others)]);
        else
            add_assorted(&batch, turn + 1);
    }
    batch_run(&batch);
}

TEST_RANKS(fused_allreduces_change_no_bit_however_the_ranks_group_them, 3)
{
    static const size_t group_calls[][3] = {
        {MOST_CALLS, MOST_CALLS, MOST_CALLS}, {2, 2, 2}, {MOST_CALLS, 1, 5}, {6, 6, 4}};
    struct fixture fixture = fixture_open(rank, (struct setup){.counter_start = (1U << 30) - 5});
    for (size_t i = 0; i < COUNT_OF(group_calls); i++)
        sweep_group(&fixture, group_calls[i][rank->id]);
    fixture_close(&fixture);
}

TEST_RANKS(a_group_runs_across_islands_and_with_checking, 3)
{
    const struct setup setups[] = {{.island_size = 2}, {.checks_calls = true}};
    for (size_t i = 0; i < COUNT_OF(setups); i++) {
        struct fixture fixture = fixture_open(rank, setups[i]);
        sweep_group(&fixture, rank->id == 1 ? 7 : MOST_CALLS);
        fixture_close(&fixture);
    }
}

TEST_RANKS(fused_allreduces_take_pageable_memory_and_a_single_rank, 1)
{
    struct fixture fixture =
        fixture_open(rank, (struct setup){.has_user_kind = true, .user_kind = MEMORY_PAGEABLE});
    sweep_group(&fixture, MOST_CALLS);
    fixture_close(&fixture);
}

static void replay_groups(struct rank *rank)
{
    struct fixture fixture = fixture_open(rank, (struct setup){0});
    struct batch batch = {.fixture = &fixture, .group_calls = MOST_CALLS};
    for (size_t turn = 1; turn < MOST_CALLS; turn++)
        add_assorted(&batch, turn);
    stream_begin_capture(&fixture.stream);
    batch_queue(&batch);
    stream_graph graph = stream_end_capture(&fixture.stream);
    for (int turn = 0; turn < 12; turn++) {
        for (size_t i = 0; i < batch.count; i++)
            batch.entries[i].test.seed = ++fixture.seeds;
        batch_write_inputs(&batch);
        batch.group_calls = 1;
        if (turn % 4 == rank->id)
            batch_queue(&batch);
        else
            stream_replay(&fixture.stream, graph);
        batch_verify(&batch);
    }
    stream_graph_destroy(graph);
    fixture_close(&fixture);
}

TEST(a_fused_launch_replays_with_new_input_and_beside_single_calls)
{
    if (!suite.gpu_posts || !suite.processes)
        test_skip("a global capture needs GPU ranks with a process each");
    run_ranks(3, NULL, replay_groups);
}

/* ---- Groups of sums, on rows of integers ---- */

enum { ROWS = 250, ROW = 256, ROW_BYTES = ROW * sizeof(int), ALL_BYTES = ROWS * ROW_BYTES };

struct sums {
    struct fixture fixture;
    int *rows;
    ferry_collective calls[ROWS];
};

/* Element i starts as i + rank, and call r sums row r in place. */
static void reset_sums(struct sums *sums)
{
    int *image = (int *)sums->fixture.before;
    sums->rows = (int *)fixture_arena(&sums->fixture, IN_PLAIN);
    for (int i = 0; i < ROWS * ROW; i++)
        image[i] = i + sums->fixture.rank->id;
    for (size_t row = 0; row < ROWS; row++)
        sums->calls[row] = (ferry_collective){.type = FERRY_I32,
                                              .input = sums->rows + row * ROW,
                                              .output = sums->rows + row * ROW,
                                              .count = ROW};
    stream_copy(&sums->fixture.stream, sums->rows, image, ALL_BYTES);
    stream_finish(&sums->fixture.stream);
}

static int run_sums(struct sums *sums, size_t count)
{
    const struct fixture *fixture = &sums->fixture;
    return fixture_result(fixture,
                          ferry_coll_run_group(fixture->coll, sums->calls, count, fixture->stream.handle));
}

/* Whether a row holds what two ranks get from summing row `source` that many times. */
static bool has_sum(struct sums *sums, int row, int source, int times)
{
    int *image = (int *)sums->fixture.after;
    stream_copy(&sums->fixture.stream, image, sums->rows + (size_t)row * ROW, ROW_BYTES);
    stream_finish(&sums->fixture.stream);
    for (int i = 0; i < ROW; i++) {
        const int first = source * ROW + i;
        if (image[i] != (times == 0 ? first + sums->fixture.rank->id : (2 * first + 1) << (times - 1)))
            return false;
    }
    return true;
}

/* Each launch is a range in the trace. */
static int count_in_trace(const struct fixture *fixture, const char *name)
{
    char path[64];
    char *text = harness_alloc(ARENA_BYTES, 1);
    int count = 0;
    snprintf(path, sizeof(path), "groups-%d-%d.json", (int)getpid(), fixture->rank->id);
    CHECK_OK(ferry_trace_write(fixture->comm, path));
    FILE *file = fopen(path, "r");
    CHECK(file && fread(text, 1, ARENA_BYTES - 1, file) > 0);
    fclose(file);
    remove(path);
    for (const char *at = text; (at = strstr(at, name)); at++)
        count++;
    free(text);
    return count;
}

TEST_RANKS(a_hundred_small_allreduces_are_one_launch, 2)
{
    struct sums sums = {.fixture = fixture_open(rank, (struct setup){0})};
    const int launches = sums.fixture.info.islands == 1 && sums.fixture.info.host_islands == 0 ? 1 : 100;
    reset_sums(&sums);
    CHECK_OK(ferry_observe(sums.fixture.comm, FERRY_OBSERVE_TRACE));
    CHECK_OK(run_sums(&sums, 100));
    CHECK_EQUAL(count_in_trace(&sums.fixture, "allreduce"), launches);
    CHECK_OK(run_sums(&sums, ROWS));
    for (int row = 0; row < ROWS; row++)
        CHECK(has_sum(&sums, row, row, row < 100 ? 2 : 1));
    fixture_close(&sums.fixture);
}

TEST_RANKS(calls_of_a_group_that_share_memory_keep_their_order, 2)
{
    struct sums sums = {.fixture = fixture_open(rank, (struct setup){0})};
    reset_sums(&sums);
    int *rows = sums.rows;
    sums.calls[2] = sums.calls[4] = sums.calls[0];                  /* row 0 is summed three times */
    sums.calls[6].input = rows + 5 * ROW;                           /* reads an earlier output */
    sums.calls[8].input = rows + 9 * ROW;                           /* reads what a later call overwrites */
    sums.calls[11].output = rows + 10 * ROW;                        /* overwrites an earlier output */
    sums.calls[14].output = rows + (rank->id == 0 ? 13 : 14) * ROW; /* the same on one rank only */
    CHECK_OK(run_sums(&sums, 20));
    CHECK(has_sum(&sums, 0, 0, 3) && has_sum(&sums, 2, 2, 0) && has_sum(&sums, 6, 5, 2));
    CHECK(has_sum(&sums, 8, 9, 1) && has_sum(&sums, 9, 9, 1) && has_sum(&sums, 10, 11, 1));
    CHECK(has_sum(&sums, 13, rank->id == 0 ? 14 : 13, 1) && has_sum(&sums, 19, 19, 1));
    fixture_close(&sums.fixture);
}

TEST_RANKS(a_group_with_a_bad_call_is_refused_whole, 2)
{
    struct sums sums = {.fixture = fixture_open(rank, (struct setup){0})};
    ferry_coll *coll = sums.fixture.coll;
    reset_sums(&sums);
    sums.calls[70].output = NULL;
    if (rank->id == 1) {
        CHECK_FAILS(run_sums(&sums, 100), FERRY_ERR_ARGUMENT, "call 70 of the group: output");
        CHECK_FAILS(ferry_coll_run_group(coll, NULL, 1, NULL), FERRY_ERR_ARGUMENT, "calls");
        CHECK_FAILS(ferry_coll_run_group(NULL, sums.calls, 1, NULL), FERRY_ERR_ARGUMENT, "coll");
        CHECK_OK(ferry_coll_run_group(coll, NULL, 0, NULL));
    }
    CHECK_OK(run_sums(&sums, 70));
    CHECK(has_sum(&sums, 0, 0, 1) && has_sum(&sums, 69, 69, 1));
    fixture_close(&sums.fixture);
}

/* The rank that notices first says how they differ, and the other may only hear of it. */
static void expect_mismatch(struct sums *sums, const char *words)
{
    const int status = run_sums(sums, 100);
    const bool was_told = strstr(ferry_last_error(), "a call failed on rank") != NULL;
    fixture_expect(&sums->fixture, words, status, FERRY_ERR_MISMATCH, was_told ? NULL : words);
    fixture_renew(&sums->fixture);
    reset_sums(sums);
}

TEST_RANKS(ranks_that_disagree_on_one_call_of_a_group_learn_how, 2)
{
    struct sums sums = {.fixture = fixture_open(rank, (struct setup){0})};
    reset_sums(&sums);
    sums.calls[0].count -= (size_t)rank->id;
    expect_mismatch(&sums, "255");
    /* The sum of the counts is the same. */
    sums.calls[50 + rank->id].count = 200;
    expect_mismatch(&sums, "200");
    sums.calls[99].reduction = rank->id ? FERRY_MAX : FERRY_SUM;
    expect_mismatch(&sums, "max");
    sums.calls[1].type = rank->id ? FERRY_F32 : FERRY_I32;
    expect_mismatch(&sums, "f32");
    CHECK_OK(run_sums(&sums, 100));
    CHECK(has_sum(&sums, 99, 99, 1));
    fixture_close(&sums.fixture);
}

/* All blocks of the launch must end, also those that have no share of its first call. */
TEST_RANKS(an_abort_ends_a_fused_launch, 2)
{
    struct sums sums = {.fixture = fixture_open(rank, (struct setup){0})};
    reset_sums(&sums);
    barrier(rank);
    if (rank->id == 1) {
        test_sleep_ms(30);
        CHECK_OK(ferry_comm_abort(sums.fixture.comm));
    } else {
        CHECK_STATUS(run_sums(&sums, 100), FERRY_ERR_PEER_GONE);
        CHECK_STATUS(run_sums(&sums, 100), FERRY_ERR_PEER_GONE);
    }
    barrier(rank);
    fixture_abandon(&sums.fixture);
    barrier(rank);
}
