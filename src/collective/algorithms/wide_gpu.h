/*
 * Quick sums of f16, bf16 and f32 that the plain adder does not cover: to and from the f32 partials that
 * cross between islands, and with factors. Part of platform.h.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_WIDE_GPU_H
#define FERRY_COLLECTIVE_ALGORITHMS_WIDE_GPU_H

#include "loops_gpu.h"

/* Yields the totals before they are divided or rounded. */
template <ferry_datatype type, int group, bool has_factors>
struct totals_adder : adder<type, group, has_factors> {
    __device__ ferry_totals yield(int index)
    {
        return this->totals[index];
    }
};

template <ferry_datatype type, bool has_factors>
RARE_FN void sum_to_wide(char *to, places from, const uint64_t *factors, uint64_t bytes)
{
    for_each_vector(bytes, totals_adder<type, 4, has_factors>{{from, 0, {}, factors}},
                    [&](uint64_t at, const ferry_totals &totals) { store_wide<type>(to, at, totals); });
}

/* A thread takes one vector of f32 and stores half a vector, so that a warp's loads are contiguous. */
template <ferry_datatype type, int group>
RARE_FN void sum_from_wide(places to, places from, uint32_t divisor, uint64_t bytes)
{
    for_each_vector(2 * bytes, totals_adder<FERRY_F32, group, false>{{from, 0, {}}},
                    [&](uint64_t at, ferry_totals totals) {
                        if (divisor)
                            ferry_totals_divide(FERRY_F32, &totals, divisor);
                        const ferry_vector narrow = ferry_vector_of(type, &totals);
                        ONE_BY_ONE
                        for (uint32_t i = 0; i < to.count; i++)
                            *(uint2 *)ferry_global((uint64_t)place_at(&to, i) + at / 2) = {narrow.word[0],
                                                                                           narrow.word[1]};
                    });
}

template <ferry_datatype type>
RARE_FN void sum_with_factors(places to, places from, const uint64_t *factors, uint64_t bytes)
{
    move_vectors<0>(to, bytes, adder<type, 4, true>{from, 0, {}, factors});
}

/* Only narrow floats are ever wide, and then at one end. Factors apply only to the ranks' own data. */
template <ferry_datatype type>
BLOCK_FN void sum_wide_or_with_factors(const arithmetic &how, const places &to, const places &from,
                                       uint64_t bytes)
{
    if constexpr (type != FERRY_F32) {
        if (from.is_wide && from.count == 2)
            return sum_from_wide<type, 2>(to, from, how.divisor, bytes);
        if (from.is_wide)
            return sum_from_wide<type, 4>(to, from, how.divisor, bytes);
        if (to.is_wide && how.factors)
            return sum_to_wide<type, true>(place_at(&to, 0), from, how.factors, bytes);
        if (to.is_wide)
            return sum_to_wide<type, false>(place_at(&to, 0), from, nullptr, bytes);
    }
    sum_with_factors<type>(to, from, how.factors, bytes);
}

/* For whole vectors. Returns false if this file does not cover the reduction. */
BLOCK_FN bool try_wide_or_with_factors(const arithmetic &how, const places &to, const places &from,
                                       uint64_t bytes)
{
    const bool is_sum = how.reduction == FERRY_SUM || how.reduction == FERRY_AVERAGE ||
                        how.reduction == FERRY_PREMULTIPLIED_SUM;
    if (!is_sum || how.type < FERRY_F16 || how.type > FERRY_F32 ||
        !(how.factors || from.is_wide || to.is_wide) || (uint64_t)place_at(&to, 0) % VECTOR != 0)
        return false;
    WITH_SUM_TYPE(how.type, sum_wide_or_with_factors<TYPE>(how, to, from, bytes))
    return true;
}

#endif
