/* Vectors: loading and storing them, and reducing them element by element. */
#ifndef FERRY_DETAIL_VECTOR_H
#define FERRY_DETAIL_VECTOR_H

#include "number.h"

#ifdef __CUDA_ARCH__
#define FERRY_UNROLL _Pragma("unroll")
#else
#define FERRY_UNROLL
#endif

/* Loads from any GPU's memory or the host's, bypassing this SM's cache. */
FERRY_FN ferry_vector ferry_vector_load(const void *from)
{
    ferry_vector value;
#ifdef __CUDA_ARCH__
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3])
                 : "l"(from)
                 : "memory");
#else
    __builtin_memcpy(&value, from, sizeof(value));
#endif
    return value;
}

FERRY_FN void ferry_vector_store(void *to, ferry_vector value)
{
#ifdef __CUDA_ARCH__
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.word[0]), "r"(value.word[1]),
                 "r"(value.word[2]), "r"(value.word[3])
                 : "memory");
#else
    __builtin_memcpy(to, &value, sizeof(value));
#endif
}

FERRY_FN unsigned ferry_elements_in_vector(enum ferry_datatype type)
{
    return 16 / ferry_element_bytes(type);
}

/* A vector's elements in their wide type. */
struct ferry_totals {
    ferry_u64 element[16];
};

FERRY_FN struct ferry_totals ferry_totals_of(enum ferry_datatype type, ferry_vector vector)
{
    struct ferry_totals totals = {{0}};
    const unsigned bytes = ferry_element_bytes(type);
    FERRY_UNROLL
    for (unsigned i = 0; i < ferry_elements_in_vector(type); i++) {
        const ferry_u32 low =
            vector.word[i * bytes / 4] >> i * bytes % 4 * 8 & (ferry_u32)ferry_mask_of(type);
        if (bytes == 8)
            totals.element[i] = (ferry_u64)vector.word[2 * i + 1] << 32 | low;
        else
            totals.element[i] = ferry_is_narrow_float(type) ? ferry_widen(type, low) : low;
    }
    return totals;
}

FERRY_FN ferry_vector ferry_vector_of(enum ferry_datatype type, const struct ferry_totals *totals)
{
    ferry_vector vector = {{0, 0, 0, 0}};
    const unsigned bytes = ferry_element_bytes(type);
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    /* Converting two at once is several times as fast. */
    if (type == FERRY_F16 || type == FERRY_BF16) {
        FERRY_UNROLL
        for (int i = 0; i < 4; i++) {
            const float low = ferry_f32_of((ferry_u32)totals->element[2 * i]);
            const float high = ferry_f32_of((ferry_u32)totals->element[2 * i + 1]);
            if (type == FERRY_F16)
                asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(vector.word[i]) : "f"(high), "f"(low));
            else
                asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(vector.word[i]) : "f"(high), "f"(low));
        }
        return vector;
    }
#endif

    FERRY_UNROLL
    for (unsigned i = 0; i < ferry_elements_in_vector(type); i++) {
        const ferry_u32 low = (ferry_u32)totals->element[i];
        vector.word[i * bytes / 4] |= (ferry_is_narrow_float(type) ? ferry_narrow(type, low) : low)
                                      << i * bytes % 4 * 8;
        if (bytes == 8)
            vector.word[2 * i + 1] = (ferry_u32)(totals->element[i] >> 32);
    }
    return vector;
}

FERRY_FN void ferry_totals_fold(enum ferry_datatype type, enum ferry_reduction reduction,
                                struct ferry_totals *totals, const struct ferry_totals *more)
{
    FERRY_UNROLL
    for (unsigned i = 0; i < ferry_elements_in_vector(type); i++)
        totals->element[i] =
            ferry_fold(ferry_wide_type(type), reduction, totals->element[i], more->element[i]);
}

FERRY_FN void ferry_totals_divide(enum ferry_datatype type, struct ferry_totals *totals, ferry_u32 count)
{
    FERRY_UNROLL
    for (unsigned i = 0; i < ferry_elements_in_vector(type); i++)
        totals->element[i] = ferry_divide(ferry_wide_type(type), totals->element[i], count);
}

#endif
