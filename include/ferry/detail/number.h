/* Single elements: their formats, and how two are reduced. A constant type and reduction fold away. */
#ifndef FERRY_DETAIL_NUMBER_H
#define FERRY_DETAIL_NUMBER_H

#include "platform.h"

FERRY_FN unsigned ferry_element_bytes(enum ferry_datatype type)
{
    if (type <= FERRY_U64)
        return 1U << (unsigned)type / 2;
    return type == FERRY_F64 ? 8 : type == FERRY_F32 ? 4 : type >= FERRY_F16 ? 2 : 1;
}

FERRY_FN bool ferry_is_narrow_float(enum ferry_datatype type)
{
    return type >= FERRY_E4M3 && type <= FERRY_BF16;
}

/* The type in which elements of `type` are accumulated. */
FERRY_FN enum ferry_datatype ferry_wide_type(enum ferry_datatype type)
{
    return ferry_is_narrow_float(type) ? FERRY_F32 : type;
}

#ifdef __CUDA_ARCH__
#define FERRY_BIT_CAST(name, to_type, from_type)   \
    FERRY_FN to_type name(from_type from)          \
    {                                              \
        to_type to;                                \
        ferry_cuda_memcpy(&to, &from, sizeof(to)); \
        return to;                                 \
    }
#else
#define FERRY_BIT_CAST(name, to_type, from_type)  \
    FERRY_FN to_type name(from_type from)         \
    {                                             \
        to_type to;                               \
        __builtin_memcpy(&to, &from, sizeof(to)); \
        return to;                                \
    }
#endif

FERRY_BIT_CAST(ferry_f32_of, float, ferry_u32)
FERRY_BIT_CAST(ferry_bits_of_f32, ferry_u32, float)
FERRY_BIT_CAST(ferry_f64_of, double, ferry_u64)
FERRY_BIT_CAST(ferry_bits_of_f64, ferry_u64, double)

/* ---- Narrow floats. Masks stand in for branches, so that loops over these become vector code. ---- */

FERRY_FN ferry_u32 ferry_pick(bool first, ferry_u32 one, ferry_u32 other)
{
    const ferry_u32 mask = 0U - (ferry_u32)first;
    return (one & mask) | (other & ~mask);
}

struct ferry_float_format {
    ferry_u32 sign, fraction, bias; /* the sign's bit number, and the bits after the point */
    ferry_u32 largest, on_overflow; /* as magnitudes */
};

FERRY_FN struct ferry_float_format ferry_format_of(enum ferry_datatype type)
{
    const struct ferry_float_format e4m3 = {7, 3, 7, 0x7e, 0x7e};
    const struct ferry_float_format e5m2 = {7, 2, 15, 0x7b, 0x7b};
    const struct ferry_float_format f16 = {15, 10, 15, 0x7bff, 0x7c00};
    return type == FERRY_E4M3 ? e4m3 : type == FERRY_E5M2 ? e5m2 : f16;
}

/* The bits of the f32 that equals a narrow float. */
FERRY_FN ferry_u32 ferry_widen(enum ferry_datatype type, ferry_u32 bits)
{
    if (type == FERRY_BF16)
        return bits << 16;
#ifdef __CUDA_ARCH__
    unsigned short half = (unsigned short)(type == FERRY_E5M2 ? bits << 8 : bits);
    if (type != FERRY_E4M3 || __CUDA_ARCH__ >= 900) {
        float value;
#if __CUDA_ARCH__ >= 900
        if (type == FERRY_E4M3)
            asm("{.reg .b32 two; .reg .b16 high; cvt.rn.f16x2.e4m3x2 two, %0; mov.b32 {%0, high}, two;}"
                : "+h"(half));
#endif
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
        return ferry_bits_of_f32(value);
    }
#endif
    const struct ferry_float_format format = ferry_format_of(type);
    const ferry_u32 magnitude = bits & ((1U << format.sign) - 1);
    const ferry_u32 moved = magnitude << (23 - format.fraction);
    const ferry_u32 least_normal = (128 - format.bias) << 23;
    const ferry_u32 subnormal =
        ferry_bits_of_f32(ferry_f32_of(moved + least_normal) - ferry_f32_of(least_normal));
    const ferry_u32 finite =
        ferry_pick(magnitude >> format.fraction == 0, subnormal, moved + ((127 - format.bias) << 23));
    return ferry_pick(magnitude > format.largest, moved | 0x7f800000, finite) | bits >> format.sign << 31;
}

/* Rounds an f32 to the nearest, ties to even. fp8 saturates, and all NaNs become one, as on a GPU. */
FERRY_FN ferry_u32 ferry_narrow(enum ferry_datatype type, ferry_u32 bits)
{
#ifdef __CUDA_ARCH__
    if (type >= FERRY_F16 || __CUDA_ARCH__ >= 900) {
        unsigned short narrow = 0;
        if (type == FERRY_BF16)
            asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow) : "f"(ferry_f32_of(bits)));
        if (type == FERRY_F16)
            asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(ferry_f32_of(bits)));
#if __CUDA_ARCH__ >= 900
        if (type == FERRY_E4M3)
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(narrow) : "f"(ferry_f32_of(bits)));
        if (type == FERRY_E5M2)
            asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(narrow) : "f"(ferry_f32_of(bits)));
#endif
        return narrow;
    }
#endif
    const ferry_u32 magnitude = bits & 0x7fffffff;
    if (type == FERRY_BF16)
        return ferry_pick(magnitude > 0x7f800000, 0x7fff, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    const struct ferry_float_format format = ferry_format_of(type);
    const ferry_u32 lost = 23 - format.fraction;
    /* Added to this, a subnormal is rounded into the lowest bits. */
    const ferry_u32 anchor = (128 - format.bias + lost) << 23;
    const ferry_u32 subnormal = ferry_bits_of_f32(ferry_f32_of(magnitude) + ferry_f32_of(anchor)) - anchor;
    const ferry_u32 normal =
        (magnitude - ((127 - format.bias) << 23) + (1U << (lost - 1)) - 1 + (magnitude >> lost & 1)) >> lost;
    const ferry_u32 rounded = ferry_pick(magnitude < (128 - format.bias) << 23, subnormal, normal);
    const ferry_u32 bounded = ferry_pick(rounded > format.largest, format.on_overflow, rounded);
    return ferry_pick(magnitude > 0x7f800000, (1U << format.sign) - 1, bounded | bits >> 31 << format.sign);
}

/* ---- Reducing. The types are wide ones, and values are their bits. ---- */

/* A product is rounded by itself, since a fused multiply-add would make the bits depend on the compiler. */
#ifdef __CUDA_ARCH__
#define FERRY_TIMES(a, b) \
    (sizeof(a) == 4 ? ferry_cuda_fmul_rn((float)(a), (float)(b)) : ferry_cuda_dmul_rn(a, b))
#else
#define FERRY_TIMES(a, b) ((a) * (b))
#endif

/* Min and max pass over a NaN, and take -0 to be below +0. */
#define FERRY_FLOAT_FOLD(name, bits_type, float_type, value_of, bits_of)                    \
    FERRY_FN bits_type name(enum ferry_reduction reduction, bits_type one, bits_type other) \
    {                                                                                       \
        const float_type a = value_of(one);                                                 \
        const float_type b = value_of(other);                                               \
        if (reduction == FERRY_MIN)                                                         \
            return a == b ? one | other : a < b || b != b ? one : other;                    \
        if (reduction == FERRY_MAX)                                                         \
            return a == b ? one & other : a > b || b != b ? one : other;                    \
        return bits_of(reduction == FERRY_PRODUCT ? (float_type)FERRY_TIMES(a, b) : a + b); \
    }

FERRY_FLOAT_FOLD(ferry_fold_f32, ferry_u32, float, ferry_f32_of, ferry_bits_of_f32)
FERRY_FLOAT_FOLD(ferry_fold_f64, ferry_u64, double, ferry_f64_of, ferry_bits_of_f64)

/* An integer's sign bit, or 0 if it has none. */
FERRY_FN ferry_u64 ferry_sign_of(enum ferry_datatype type)
{
    return (unsigned)type % 2 == 0 ? (ferry_u64)1 << (8 * ferry_element_bytes(type) - 1) : 0;
}

/* The mask of an element's bits. */
FERRY_FN ferry_u64 ferry_mask_of(enum ferry_datatype type)
{
    return ~(ferry_u64)0 >> (64 - 8 * ferry_element_bytes(type));
}

/* Integers wrap around. Averages and pre-multiplied sums are sums here. */
FERRY_FN ferry_u64 ferry_fold(enum ferry_datatype type, enum ferry_reduction reduction, ferry_u64 one,
                              ferry_u64 other)
{
    if (type == FERRY_F32)
        return ferry_fold_f32(reduction, (ferry_u32)one, (ferry_u32)other);
    if (type == FERRY_F64)
        return ferry_fold_f64(reduction, one, other);
    const ferry_u64 sign = ferry_sign_of(type);
    if (reduction == FERRY_MIN || reduction == FERRY_MAX)
        return ((one ^ sign) < (other ^ sign)) == (reduction == FERRY_MIN) ? one : other;
    return (reduction == FERRY_PRODUCT ? one * other : one + other) & ferry_mask_of(type);
}

/* Makes an average of a sum. Floats are multiplied by the reciprocal, and integers round towards zero. */
FERRY_FN ferry_u64 ferry_divide(enum ferry_datatype type, ferry_u64 sum, ferry_u32 count)
{
    if (type == FERRY_F32)
        return ferry_fold_f32(FERRY_PRODUCT, (ferry_u32)sum, ferry_bits_of_f32(1.0F / (float)count));
    if (type == FERRY_F64)
        return ferry_fold_f64(FERRY_PRODUCT, sum, ferry_bits_of_f64(1.0 / count));
    const bool is_negative = (sum & ferry_sign_of(type)) != 0;
    const ferry_u64 magnitude = (is_negative ? 0 - sum : sum) & ferry_mask_of(type);
    const ferry_u64 share = ferry_element_bytes(type) == 8 ? magnitude / count : (ferry_u32)magnitude / count;
    return (is_negative ? 0 - share : share) & ferry_mask_of(type);
}

#endif
