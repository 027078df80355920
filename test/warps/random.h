/* Seeded random numbers that are the same in a kernel and on the host. */
#ifndef FERRY_TEST_RANDOM_H
#define FERRY_TEST_RANDOM_H

#include <ferry/device.h>

/* The high bits of a linear congruential generator, with Knuth's constants. */
FERRY_FN uint32_t random_next(uint64_t *state)
{
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 32);
}

/* A state for each pair of numbers, unlike those of its neighbours. */
FERRY_FN uint64_t random_state(uint64_t seed, uint64_t index)
{
    uint64_t state = random_next(&seed) + (index << 32);
    random_next(&state);
    return state ^ state >> 29;
}

#endif
