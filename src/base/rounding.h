/* Rounding up to whole units, such as pages. */
#ifndef FERRY_BASE_ROUNDING_H
#define FERRY_BASE_ROUNDING_H

#include <stdint.h>

static inline uint64_t ferry_divide_up(uint64_t amount, uint64_t unit)
{
    return (amount + unit - 1) / unit; /* NOLINT(clang-analyzer-core.*): no unit is 0 */
}

static inline uint64_t ferry_round_up(uint64_t amount, uint64_t unit)
{
    return ferry_divide_up(amount, unit) * unit;
}

#endif
