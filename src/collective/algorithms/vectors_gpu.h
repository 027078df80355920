/* What one GPU thread does with one vector. Part of platform.h. */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_VECTORS_GPU_H
#define FERRY_COLLECTIVE_ALGORITHMS_VECTORS_GPU_H

/* Runs a statement with the constant TYPE set to `type`. */
#define TYPE_CASE(constant, ...)                  \
    case constant: {                              \
        constexpr ferry_datatype TYPE = constant; \
        __VA_ARGS__;                              \
    } break;
#define WITH_TYPE(type, ...)               \
    switch (type) {                        \
        TYPE_CASE(FERRY_I8, __VA_ARGS__)   \
        TYPE_CASE(FERRY_U8, __VA_ARGS__)   \
        TYPE_CASE(FERRY_I16, __VA_ARGS__)  \
        TYPE_CASE(FERRY_U16, __VA_ARGS__)  \
        TYPE_CASE(FERRY_I32, __VA_ARGS__)  \
        TYPE_CASE(FERRY_U32, __VA_ARGS__)  \
        TYPE_CASE(FERRY_I64, __VA_ARGS__)  \
        TYPE_CASE(FERRY_U64, __VA_ARGS__)  \
        TYPE_CASE(FERRY_E4M3, __VA_ARGS__) \
        TYPE_CASE(FERRY_E5M2, __VA_ARGS__) \
        TYPE_CASE(FERRY_F16, __VA_ARGS__)  \
        TYPE_CASE(FERRY_BF16, __VA_ARGS__) \
        TYPE_CASE(FERRY_F32, __VA_ARGS__)  \
        TYPE_CASE(FERRY_F64, __VA_ARGS__)  \
    }

/* The same for the types whose sums have kernels of their own. */
#define WITH_SUM_TYPE(type, ...)           \
    switch ((int)(type)) {                 \
        TYPE_CASE(FERRY_F16, __VA_ARGS__)  \
        TYPE_CASE(FERRY_BF16, __VA_ARGS__) \
        TYPE_CASE(FERRY_F32, __VA_ARGS__)  \
    }

constexpr uint32_t VECTOR = sizeof(ferry_vector);

/* ---- Up to a vector of the caller's memory, at any alignment ---- */

RARE_FN ferry_vector load_bytes(const char *from, uint32_t bytes)
{
    const uint64_t low = ferry_word_of_bytes(from, bytes);
    const uint64_t high = bytes > 8 ? ferry_word_of_bytes(from + 8, bytes - 8) : 0;
    return {{(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)}};
}

RARE_FN void store_bytes(char *to, ferry_vector value, uint32_t bytes)
{
    ferry_word_to_bytes(to, (uint64_t)value.word[1] << 32 | value.word[0], bytes);
    if (bytes > 8)
        ferry_word_to_bytes(to + 8, (uint64_t)value.word[3] << 32 | value.word[2], bytes - 8);
}

BLOCK_FN ferry_vector load_part(const char *from, uint32_t bytes)
{
    return bytes == VECTOR && (uint64_t)from % VECTOR == 0 ? ferry_vector_load(from)
                                                           : load_bytes(from, bytes);
}

BLOCK_FN void store_part(char *to, ferry_vector value, uint32_t bytes)
{
    if (bytes == VECTOR && (uint64_t)to % VECTOR == 0)
        ferry_vector_store(to, value);
    else
        store_bytes(to, value, bytes);
}

/* ---- As ferry_vector_load() and ferry_vector_store(), with a policy for the L2 cache ---- */

BLOCK_FN uint64_t cache_policy(bool evicts_first)
{
    uint64_t policy;
    if (evicts_first)
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

BLOCK_FN ferry_vector load_by_policy(const char *from, uint64_t policy)
{
    ferry_vector value;
    asm volatile("ld.relaxed.sys.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3])
                 : "l"(from), "l"(policy)
                 : "memory");
    return value;
}

BLOCK_FN void store_by_policy(char *to, ferry_vector value, uint64_t policy)
{
    asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(value.word[0]),
                 "r"(value.word[1]), "r"(value.word[2]), "r"(value.word[3]), "l"(policy)
                 : "memory");
}

/* ---- Any arithmetic, a vector at a time ---- */

template <ferry_datatype type> BLOCK_FN void multiply(ferry_totals *totals, uint64_t factor)
{
#pragma unroll
    for (unsigned i = 0; i < ferry_elements_in_vector(type); i++)
        totals->element[i] = ferry_fold(ferry_wide_type(type), FERRY_PRODUCT, totals->element[i], factor);
}

template <ferry_datatype type>
BLOCK_FN void accumulate(const arithmetic &how, ferry_totals *totals, ferry_totals more, uint32_t source)
{
    if (how.factors)
        multiply<type>(&more, how.factors[source]);
    if (source == 0)
        *totals = more;
    else if (how.reduction == FERRY_MIN)
        ferry_totals_fold(type, FERRY_MIN, totals, &more);
    else if (how.reduction == FERRY_MAX)
        ferry_totals_fold(type, FERRY_MAX, totals, &more);
    else if (how.reduction == FERRY_PRODUCT)
        ferry_totals_fold(type, FERRY_PRODUCT, totals, &more);
    else
        ferry_totals_fold(type, FERRY_SUM, totals, &more);
}

/*
 * All NaNs become one, as on a CPU rank. A GPU does that by itself, except in f64. There the NaN that a sum
 * keeps depends on the order of its operands, which the compiler chooses anew in each loop.
 */
template <ferry_datatype type> BLOCK_FN ferry_vector result_vector(ferry_totals *totals)
{
    if constexpr (type == FERRY_F64) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            if ((totals->element[i] & INT64_MAX) > 0x7ff0000000000000)
                totals->element[i] = INT64_MAX;
    }
    return ferry_vector_of(type, totals);
}

template <ferry_datatype type> BLOCK_FN ferry_vector final_vector(const arithmetic &how, ferry_totals *totals)
{
    if (how.divisor)
        ferry_totals_divide(type, totals, how.divisor);
    return result_vector<type>(totals);
}

/* `at` counts the narrow bytes, in these two. */
template <ferry_datatype type> BLOCK_FN ferry_totals load_wide(const char *base, uint64_t at)
{
    ferry_totals totals = {};
#pragma unroll
    for (unsigned i = 0; i < ferry_elements_in_vector(type); i += 4) {
        const ferry_vector four =
            ferry_vector_load(base + (at / ferry_element_bytes(type) + i) * sizeof(float));
#pragma unroll
        for (unsigned j = 0; j < 4; j++)
            totals.element[i + j] = four.word[j];
    }
    return totals;
}

template <ferry_datatype type> BLOCK_FN void store_wide(char *base, uint64_t at, const ferry_totals &totals)
{
#pragma unroll
    for (unsigned i = 0; i < ferry_elements_in_vector(type); i += 4) {
        ferry_vector four;
#pragma unroll
        for (unsigned j = 0; j < 4; j++)
            four.word[j] = (uint32_t)totals.element[i + j];
        ferry_vector_store(base + (at / ferry_element_bytes(type) + i) * sizeof(float), four);
    }
}

#endif
