/*
 * Collective calls whose results are compared with the reference. They are queued in batches, with no waiting
 * in between.
 */
#ifndef FERRY_TEST_BATCH_H
#define FERRY_TEST_BATCH_H

#include "test/collective/fixture.h"

/* Few enough that the launches of a batch do not fill the driver's queue. */
enum { MOST_CALLS = 48 };

/* One call and the layout of its buffers. It is the same on all ranks. */
struct test_call {
    enum ferry_collective_kind kind;
    enum ferry_datatype type;
    enum ferry_reduction reduction;
    enum ferry_algorithm algorithm;
    size_t count;
    int root, blocks;
    bool in_place, is_reproducible, has_factor_on_stream;
    enum place input, output; /* in place, only the first counts */
    unsigned input_skew, output_skew;
    unsigned rank_skew; /* adds to both for each rank */
    enum data data;
    uint64_t seed;     /* 0 for a new one */
    unsigned delay_us; /* of one rank */
};

struct entry {
    struct test_call test;
    struct span input, output;  /* the same, in place */
    size_t input_at, output_at; /* in bytes, within their data */
    size_t factor_image;
};

struct batch {
    struct fixture *fixture;
    /* Every call has the same buffers, which are written just before it and read just after. */
    bool reuses_buffers;
    /* NULL, or a stream whose kernels occupy the GPU, so that a call's blocks start at different times. */
    const struct stream *competitor;
    size_t group_calls; /* how many calls this rank makes as one group; 0 for none */
    size_t count, used;
    struct entry entries[MOST_CALLS];
};

/* Both are collective. batch_add() first runs the batch if it is full, and batch_run() empties it. */
void batch_add(struct batch *batch, struct test_call test);
void batch_run(struct batch *batch);

/* The steps of batch_run(). batch_queue() is not collective, and can be captured. */
void batch_write_inputs(const struct batch *batch);
void batch_queue(const struct batch *batch);
void batch_verify(const struct batch *batch);

/* A batch of one. */
void run_and_check(struct fixture *fixture, struct test_call test);

/* Lists the algorithms that can be forced here, followed by auto, and returns their number. */
size_t usable_algorithms(const struct fixture *fixture, enum ferry_algorithm algorithms[static 4]);

#endif
