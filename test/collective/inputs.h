/* The ranks' inputs. Any rank can compute any other's from the seed. */
#ifndef FERRY_TEST_INPUTS_H
#define FERRY_TEST_INPUTS_H

#include "test/collective/reference.h"

/*
 * Inputs are periodic, to keep the reference quick. The period is prime, so data at a wrong offset never
 * matches.
 */
enum { PERIOD = 1021, HALF_PATTERNS = 65536 };

enum data {
    ASSORTED,      /* mostly of like size, so that order and rounding show; also any bits, and the extremes */
    WHOLE_NUMBERS, /* small, and so exact in any order */
    EVERY_PATTERN, /* of 16 bits, on every rank, in an order of its own */
    LONE_PATTERNS, /* the same on one rank, and -0 on the others, so that a sum is that rank's */
};

struct inputs {
    enum data data;
    enum ferry_datatype type;
    int ranks;
    uint64_t seed;
};

uint64_t scramble(uint64_t one, uint64_t other);

size_t inputs_period(const struct inputs *inputs);
uint64_t inputs_element(const struct inputs *inputs, int rank, size_t index);
uint64_t inputs_factor(const struct inputs *inputs, int rank);

/* These write `count` elements, from number `first` on. */
void inputs_write(const struct inputs *inputs, int rank, size_t first, size_t count, unsigned char *to);
void inputs_write_reduced(const struct inputs *inputs, const struct reduction *how, size_t first,
                          size_t count, unsigned char *to);

#endif
