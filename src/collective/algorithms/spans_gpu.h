/* Copying and reducing spans of memory with a whole block. Part of platform.h. */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_SPANS_GPU_H
#define FERRY_COLLECTIVE_ALGORITHMS_SPANS_GPU_H

#include "wide_gpu.h"

BLOCK_FN void store_in_all(const places &to, uint64_t at, ferry_vector vector, uint32_t bytes)
{
    if (bytes == VECTOR && to.multicast && ferry_multimem_store(to.multicast + to.offset + at, vector))
        return;
    ONE_BY_ONE
    for (uint32_t i = 0; i < to.count; i++)
        store_part(place_at(&to, i) + at, vector, bytes);
}

/* Any reduction, from byte `first` on. A tail is read as a whole vector, which cannot fault. */
template <ferry_datatype type>
BLOCK_FN void reduce_singly(const arithmetic &how, const places &to, const places &from, uint64_t first,
                            uint64_t bytes)
{
    for (uint64_t at = first + threadIdx.x * VECTOR; at < bytes; at += blockDim.x * VECTOR) {
        ferry_totals totals = {};
        if (ferry_is_narrow_float(type) && from.is_wide) {
            ONE_BY_ONE
            for (uint32_t i = 0; i < from.count; i++)
                accumulate<type>(how, &totals, load_wide<type>(place_at(&from, i), at), i);
        } else {
            ferry_vector next = ferry_vector_load(place_at(&from, 0) + at);
            ONE_BY_ONE
            for (uint32_t i = 0; i < from.count; i++) {
                const ferry_vector now = next;
                if (i + 1 < from.count)
                    next = ferry_vector_load(place_at(&from, i + 1) + at);
                accumulate<type>(how, &totals, ferry_totals_of(type, now), i);
            }
        }
        if (ferry_is_narrow_float(type) && to.is_wide) {
            store_wide<type>(place_at(&to, 0), at, totals);
            continue;
        }
        store_in_all(to, at, final_vector<type>(how, &totals), (uint32_t)least_of(bytes - at, VECTOR));
    }
}

template <ferry_datatype type, ferry_reduction reduction>
BLOCK_FN bool try_switch(const arithmetic &how, const places &to, const places &from, uint64_t bytes)
{
    /* The switch rounds a sum of narrow floats, so their average would be rounded twice. */
    const bool averages = reduction == FERRY_SUM && type >= FERRY_F32 && how.reduction == FERRY_AVERAGE;
    if (!ferry_multimem_reduces(type, reduction) || (how.reduction != reduction && !averages))
        return false;
    move_vectors<0>(to, bytes,
                    switch_reducer<type, reduction>{from.multicast + from.offset, how.divisor, {}});
    return true;
}

template <ferry_datatype type>
RARE_FN bool reduce_in_switch(arithmetic how, places to, places from, uint64_t bytes)
{
    return try_switch<type, FERRY_SUM>(how, to, from, bytes) ||
           try_switch<type, FERRY_MIN>(how, to, from, bytes) ||
           try_switch<type, FERRY_MAX>(how, to, from, bytes);
}

/* A call saves the registers that the function uses, so each of these loops is a function of its own. */
template <ferry_datatype type, int group>
RARE_FN void sum_vectors(places to, places from, uint32_t divisor, uint64_t bytes)
{
    move_vectors<0>(to, bytes, adder<type, group>{from, divisor, {}});
}

template <ferry_datatype type>
BLOCK_FN void sum_quickly(const arithmetic &how, const places &to, const places &from, uint64_t bytes)
{
    /* Two sources would leave half of the loads in flight unused. */
    if constexpr (type >= FERRY_F16 && type <= FERRY_F32)
        if (from.count == 2)
            return sum_vectors<type, 2>(to, from, how.divisor, bytes);
    /* A signed type's sum is that of the unsigned one, which comes next. */
    if constexpr (type >= FERRY_E4M3 || type % 2 == 1)
        sum_vectors<type, 4>(to, from, how.divisor, bytes);
}

template <ferry_datatype type, int members>
BLOCK_FN bool try_exact_sum(const places &to, const places &from, uint64_t bytes)
{
    if (from.count != members)
        return false;
    move_vectors<members>(to, bytes, exact_adder<type, members>{from, {}});
    return true;
}

BLOCK_FN bool has_fast_path(const arithmetic &how, const places &to, const places &from)
{
    return !how.factors && !from.is_wide && !to.is_wide && (uint64_t)place_at(&to, 0) % VECTOR == 0;
}

/* For whole vectors on the fast path. Returns false if the reduction is no sum. */
BLOCK_FN bool try_sum(const arithmetic &how, const places &to, const places &from, uint64_t bytes)
{
    const bool is_integer = how.type < FERRY_E4M3;
    if (how.reduction != FERRY_SUM && (how.reduction != FERRY_AVERAGE || is_integer))
        return false;
    WITH_TYPE(how.type | is_integer, sum_quickly<TYPE>(how, to, from, bytes))
    return true;
}

/* The fast path for whole vectors. Returns false if it does not cover this reduction. */
BLOCK_FN bool reduce_quickly(const arithmetic &how, const places &to, const places &from, uint64_t bytes)
{
    bool is_done = false;
    if (!has_fast_path(how, to, from))
        return try_wide_or_with_factors(how, to, from, bytes);
    if (from.multicast)
        WITH_TYPE(how.type, is_done = reduce_in_switch<TYPE>(how, to, from, bytes))
    return is_done || try_sum(how, to, from, bytes);
}

template <ferry_datatype type> RARE_FN void sum_tail(places to, places from, uint64_t first, uint64_t bytes)
{
    reduce_singly<type>({type, FERRY_SUM, nullptr, 0}, to, from, first, bytes);
}

/* Replaces ferry_reduce_span() in the kernels for plain sums. */
template <ferry_datatype type> BLOCK_FN void sum_span(const places &to, const places &from, uint64_t bytes)
{
    const arithmetic how = {type, FERRY_SUM, nullptr, 0};
    const uint64_t whole = bytes / VECTOR * VECTOR;
    const bool is_done = to.multicast ? from.multicast && try_switch<type, FERRY_SUM>(how, to, from, whole)
                                      : try_exact_sum<type, 2>(to, from, whole) ||
                                            try_exact_sum<type, 4>(to, from, whole) ||
                                            try_exact_sum<type, 8>(to, from, whole);
    if (!is_done)
        move_vectors<0>(to, whole, adder<type>{from, 0, {}});
    if (RARELY(whole < bytes))
        sum_tail<type>(to, from, whole, bytes);
}

template <ferry_datatype type>
RARE_FN void reduce_rest(arithmetic how, places to, places from, uint64_t first, uint64_t bytes)
{
    reduce_singly<type>(how, to, from, first, bytes);
}

/* The usual cases of the next function, without the many registers that it saves. Returns false for others.
 */
BLOCK_FN bool reduce_in_one_step(const arithmetic &how, const places &to, const places &from, uint64_t bytes)
{
    if (from.multicast || how.factors || bytes % VECTOR != 0)
        return false;
    if (!has_fast_path(how, to, from) || !try_sum(how, to, from, bytes))
        WITH_TYPE(how.type, reduce_rest<TYPE>(how, to, from, 0, bytes))
    return true;
}

/* Reduces the sources in their order, and stores the result in every destination. */
RARE_FN void ferry_reduce_span(arithmetic how, places to, places from, uint64_t bytes)
{
    const uint64_t whole = bytes / VECTOR * VECTOR;
    const uint64_t done = reduce_quickly(how, to, from, whole) ? whole : 0;
    if (done < bytes)
        WITH_TYPE(how.type, reduce_rest<TYPE>(how, to, from, done, bytes))
}

static __device__ __noinline__ void move_span(char *to, const char *from, uint64_t bytes,
                                              enum eviction eviction)
{
    const uint64_t whole = ((uint64_t)to | (uint64_t)from) % VECTOR == 0 ? bytes / VECTOR * VECTOR : 0;
    const uint64_t policy = cache_policy(eviction == EVICT_DESTINATION);
    for_each_vector(whole, copy_loader{from, cache_policy(eviction == EVICT_SOURCE), {}},
                    [&](uint64_t at, ferry_vector vector) { store_by_policy(to + at, vector, policy); });
    if (whole < bytes)
        ferry_copy_together<true>({threadIdx.x, blockDim.x}, to + whole, from + whole, bytes - whole);
}

/* Copies to every destination, by multicast if they have it. The source may have any alignment. */
RARE_FN void ferry_copy_to_all(places to, const char *from, uint64_t bytes)
{
    const uint64_t whole = (uint64_t)from % VECTOR == 0 ? bytes / VECTOR * VECTOR : 0;
    move_vectors<0>(to, whole, copy_loader{from, cache_policy(false), {}});
    ONE_BY_ONE
    for (uint64_t at = whole + threadIdx.x * VECTOR; at < bytes; at += blockDim.x * VECTOR) {
        const uint32_t part = (uint32_t)least_of(bytes - at, VECTOR);
        store_in_all(to, at, load_part(from + at, part), part);
    }
}

BLOCK_FN void copy_span(char *to, const char *from, uint64_t bytes)
{
    move_span(to, from, bytes, EVICT_NEITHER);
}

#endif
