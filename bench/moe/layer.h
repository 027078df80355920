/* One rank's arrays of a mixture-of-experts layer, with data whose results are known exactly. */
#ifndef FERRY_BENCH_MOE_LAYER_H
#define FERRY_BENCH_MOE_LAYER_H

#include <ferry/ep.h>

#include "bench/common/bench.h"

struct layer {
    const struct bench *bench;
    ferry_ep_shape shape;
    int local, rows; /* this rank's experts, and the rows that each has room for */
    unsigned round;  /* which chooses the data and the routing */
    ferry_ep_dispatch_args dispatch;
    ferry_ep_combine_args combine;
    void *copy_target; /* with room for all the experts' rows */

    int32_t *routes;          /* [ranks][tokens][top_k], on the host */
    uint64_t packed_rows;     /* that this rank's experts get */
    uint64_t crossing_tokens; /* that it sends, once for each other rank that they go to */
    uint64_t crossing_rows;   /* that its experts send back to other ranks */
};

/* None of these is collective. No call may be running on the arrays. */

struct layer layer_create(const struct bench *bench);
void layer_destroy(struct layer *layer);

/* Writes the tokens, their routing and the experts' results for that round. */
void layer_fill(struct layer *layer, unsigned round);

/* After a dispatch and a combine, counts the wrong rows, ranges and counts of both. */
uint64_t layer_count_wrong(const struct layer *layer);

/* The bytes of a token as a dispatch delivers it, with its scales, and those of an expert's result. */
uint64_t layer_token_bytes(const struct layer *layer);
uint64_t layer_result_bytes(const struct layer *layer);

#endif
