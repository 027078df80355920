/*
 * The inputs of a dispatch and its combine, and the bytes that they must leave. This follows <ferry/ep.h>,
 * and shares no code with the library. Any rank can work out every rank's inputs from the plan.
 */
#ifndef FERRY_TEST_EP_REFERENCE_H
#define FERRY_TEST_EP_REFERENCE_H

#include <ferry/ep.h>

enum { GUARD = 0x7b, FIRST_TOTAL = 1000, FORMATS = FERRY_EP_FP8_UE8M0 + 1 };

enum routing {
    ROUTE_ANYWHERE,   /* a token may name an expert twice */
    ROUTE_WITH_GAPS,  /* a third of the indices are -1, and all those of some tokens */
    ROUTE_ONE_EXPERT, /* the last */
    ROUTE_ONE_RANK,   /* to as many of rank 0's experts as a token can name */
    ROUTE_NOWHERE,
    ROUTINGS
};

enum load { LOAD_FULL, LOAD_RANDOM, LOAD_NONE_ON_RANK_0, LOAD_NONE, LOADS };

struct plan {
    ferry_ep_shape shape;
    enum ferry_ep_format format;
    enum routing routing;
    enum load load;
    bool has_wide_indices; /* on the even ranks, and else on the odd ones */
    bool combines_fewer;   /* the combine has -1 for more indices */
    bool keeps_statistics;
    uint64_t seed;
};

enum array {
    TOKENS,
    INDICES,
    PACKED,
    SCALES,
    COUNTS,
    SOURCES,
    RANGES,
    TOTALS,
    RESULTS,
    COMBINE_INDICES,
    WEIGHTS,
    SUMS,
    WAITS,
    MASKS,
    ARRAYS
};

extern const char *const array_names[ARRAYS];

/* One rank's arrays in an image. Guard bytes are between them, and none is better aligned than it must be. */
struct layout {
    struct plan plan;
    int rank, ranks, local, rows, tokens;
    enum ferry_datatype index_type;
    size_t offset[ARRAYS], bytes[ARRAYS], total;
};

/* A set of ranks, with a bit for each. */
typedef uint32_t rank_set;

uint64_t hash(uint64_t seed, uint64_t value);

struct layout layout_of(struct plan plan, int rank, int ranks);

/* An index of the dispatch. */
int expert_of(const struct layout *layout, int rank, int token, int k);

void write_index(const struct layout *layout, unsigned char *image, enum array array, int at, int64_t index);

/* Fills an image with guard bytes and inputs. The results are for a dispatch that lacks the `absent`. */
void write_inputs(const struct layout *layout, unsigned char *image, rank_set absent);

/* These change an image as the call would. */
void apply_dispatch(const struct layout *layout, unsigned char *image, rank_set absent);
void apply_combine(const struct layout *layout, unsigned char *image, rank_set absent);

#endif
