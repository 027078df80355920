/*
 * The expected result of a reduction, computed by code that shares nothing with the library. Elements are
 * passed as bit patterns.
 */
#ifndef FERRY_TEST_REFERENCE_H
#define FERRY_TEST_REFERENCE_H

#include <ferry/collective.h>

enum { TYPES = FERRY_F64 + 1, REDUCTIONS = FERRY_PREMULTIPLIED_SUM + 1, MOST_RANKS = 8 };

struct number_format {
    unsigned bytes;
    bool is_signed;
    int fraction_bits; /* 0 for an integer */
};

extern const struct number_format formats[TYPES];

static inline bool is_float(enum ferry_datatype type)
{
    return formats[type].fraction_bits > 0;
}

static inline uint64_t sign_bit(enum ferry_datatype type)
{
    return (uint64_t)1 << (8 * formats[type].bytes - 1);
}

static inline uint64_t all_bits(enum ferry_datatype type)
{
    return 2 * sign_bit(type) - 1;
}

/* The largest finite float. */
uint64_t largest_float(enum ferry_datatype type);

/* The nearest float, or the even one of two. */
uint64_t float_from(enum ferry_datatype type, double value);

bool is_nan(enum ferry_datatype type, uint64_t element);

struct reduction {
    enum ferry_datatype type;
    enum ferry_reduction reduction;
    int ranks, island_size;
    uint64_t factors[MOST_RANKS];
};

/* `elements` has one from each rank. */
uint64_t reduce(const struct reduction *how, const uint64_t *elements);

#endif
