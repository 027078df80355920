/*
 * The state that ferry-bench allreduce and decode share: a coll, a stream, a buffer to reduce in place, and
 * its verification.
 */
#ifndef FERRY_BENCH_ALLREDUCE_REDUCER_H
#define FERRY_BENCH_ALLREDUCE_REDUCER_H

#include <ferry/collective.h>

#include "bench/allreduce/test_data.h"
#include "bench/common/report.h"
#include "harness/stream.h"

struct reducer {
    struct bench *bench;
    ferry_coll *coll;
    ferry_coll_info info;
    struct stream stream;
    uint64_t factor;
    bool kernels_reach_buffer;
    struct test_data *test_data; /* these two are where the buffer's verifiers are */
    ferry_u64 *errors;
    void *buffer;
    uint64_t buffer_bytes;
    ferry_team *team; /* NULL with --memory */
};

/* Takes the type, reduction and algorithm from the flags. The reducer has no buffer yet. */
void reducer_open(struct reducer *reducer, struct bench *bench);
void reducer_close(struct reducer *reducer);

/* False on all ranks if one has no room. */
bool reducer_take_buffer(struct reducer *reducer, uint64_t bytes);
void reducer_drop_buffer(struct reducer *reducer);

/* Not collective. An allreduce of the buffer's first `bytes`, and its plan. */
ferry_collective reducer_call(const struct reducer *reducer, uint64_t bytes);
ferry_coll_plan reducer_plan(const struct reducer *reducer, const ferry_collective *call);

void reducer_queue(const struct reducer *reducer, const ferry_collective *call, uint64_t times);

/* Not collective. Waits for the stream, and ends this rank if a call has failed. */
void reducer_finish(const struct reducer *reducer);

/* The largest of the ranks' `errors`, which start again from 0. */
uint64_t reducer_collect_errors(const struct reducer *reducer);

/* Makes the call on fresh data, in a graph with --graph. Returns the wrong elements of the worst rank. */
uint64_t reducer_verify(const struct reducer *reducer, const ferry_collective *call);

/* Ends every rank unless `wrong` is 0. */
void reducer_require_correct(const struct reducer *reducer, uint64_t wrong, uint64_t bytes);

/* Not collective. What is reduced and where, for a title and for a record. */
void reducer_describe(const struct reducer *reducer, char *text, size_t capacity);
void reducer_record(const struct reducer *reducer, struct record *record);

#endif
