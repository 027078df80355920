/*
 * The multimem instructions: all that differs between a team with multicast and one without. Each function
 * returns false, having done nothing, if the address is NULL or the GPU has no such instruction.
 */
#ifndef FERRY_DETAIL_MULTIMEM_H
#define FERRY_DETAIL_MULTIMEM_H

#include "vector.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && FERRY_CUDA_RELEASE >= 1202

#define FERRY_HAS_MULTIMEM 1

/* Each of these is a case of a switch over the type and the reduction. */
#define FERRY_CASE(type, reduction) case (unsigned)FERRY_##type * 8 + (unsigned)FERRY_##reduction
#define FERRY_LOAD_REDUCE "multimem.ld_reduce.relaxed.sys.global."
#define FERRY_REDUCE_INTO "multimem.red.relaxed.sys.global."

#define FERRY_LOAD_WHOLE(type, reduction, form)                                     \
    FERRY_CASE(type, reduction)                                                     \
        : asm volatile(FERRY_LOAD_REDUCE form " {%0, %1, %2, %3}, [%4];"            \
                       : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3]) \
                       : "l"(from)                                                  \
                       : "memory");                                                 \
    return true

#define FERRY_LOAD_WORDS(type, reduction, form)                                                          \
    FERRY_CASE(type, reduction)                                                                          \
        : for (int i = 0; i < 4; i++) asm volatile(FERRY_LOAD_REDUCE form " %0, [%1];" : "=r"(word[i]) : \
                                                   "l"(from + 4 * i) : "memory");                        \
    return true

#define FERRY_LOAD_PAIRS(type, reduction, form)                                                    \
    FERRY_CASE(type, reduction)                                                                    \
        : for (int i = 0; i < 4; i += 2) asm volatile(                                             \
              "{.reg .b64 pair; " FERRY_LOAD_REDUCE form " pair, [%2]; mov.b64 {%0, %1}, pair;}" : \
              "=r"(word[i]), "=r"(word[i + 1]) : "l"(from + 4 * i) : "memory");                    \
    return true

#if defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM103_ALL)
#define FERRY_MULTIMEM_HAS_FP8 1
#else
#define FERRY_MULTIMEM_HAS_FP8 0
#endif

/*
 * Whether ferry_multimem_load_reduce() has an instruction for these. The NVSwitch sums fp8 in f16 at best, so
 * that is left to the loop over the members.
 */
FERRY_FN bool ferry_multimem_reduces(enum ferry_datatype type, enum ferry_reduction reduction)
{
    const bool compares = reduction == FERRY_MIN || reduction == FERRY_MAX;
    if (type == FERRY_E4M3 || type == FERRY_E5M2)
        return compares && FERRY_MULTIMEM_HAS_FP8;
    return type >= FERRY_I32 && (reduction == FERRY_SUM || (compares && type < FERRY_F32));
}

FERRY_FN bool ferry_multimem_load_reduce(const char *from, enum ferry_datatype type,
                                         enum ferry_reduction reduction, ferry_vector *value)
{
    ferry_u32 *word = value->word;
    switch (from ? (unsigned)type * 8 + (unsigned)reduction : ~0U) {
        FERRY_LOAD_WHOLE(F32, SUM, "add.v4.f32");
        FERRY_LOAD_WHOLE(F16, SUM, "add.acc::f32.v4.f16x2");
        FERRY_LOAD_WHOLE(F16, MIN, "min.v4.f16x2");
        FERRY_LOAD_WHOLE(F16, MAX, "max.v4.f16x2");
        FERRY_LOAD_WHOLE(BF16, SUM, "add.acc::f32.v4.bf16x2");
        FERRY_LOAD_WHOLE(BF16, MIN, "min.v4.bf16x2");
        FERRY_LOAD_WHOLE(BF16, MAX, "max.v4.bf16x2");
#if FERRY_MULTIMEM_HAS_FP8
        FERRY_LOAD_WHOLE(E4M3, MIN, "min.v4.e4m3x4");
        FERRY_LOAD_WHOLE(E4M3, MAX, "max.v4.e4m3x4");
        FERRY_LOAD_WHOLE(E5M2, MIN, "min.v4.e5m2x4");
        FERRY_LOAD_WHOLE(E5M2, MAX, "max.v4.e5m2x4");
#endif
        FERRY_LOAD_WORDS(I32, SUM, "add.s32");
        FERRY_LOAD_WORDS(I32, MIN, "min.s32");
        FERRY_LOAD_WORDS(I32, MAX, "max.s32");
        FERRY_LOAD_WORDS(U32, SUM, "add.u32");
        FERRY_LOAD_WORDS(U32, MIN, "min.u32");
        FERRY_LOAD_WORDS(U32, MAX, "max.u32");
        FERRY_LOAD_PAIRS(I64, SUM, "add.u64");
        FERRY_LOAD_PAIRS(I64, MIN, "min.s64");
        FERRY_LOAD_PAIRS(I64, MAX, "max.s64");
        FERRY_LOAD_PAIRS(U64, SUM, "add.u64");
        FERRY_LOAD_PAIRS(U64, MIN, "min.u64");
        FERRY_LOAD_PAIRS(U64, MAX, "max.u64");
        FERRY_LOAD_PAIRS(F64, SUM, "add.f64");
    default:
        return false;
    }
}

#define FERRY_REDUCE_WHOLE(type, reduction, form)                                                 \
    FERRY_CASE(type, reduction)                                                                   \
        : asm volatile(FERRY_REDUCE_INTO form " [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(word[0]), \
                       "r"(word[1]), "r"(word[2]), "r"(word[3])                                   \
                       : "memory");                                                               \
    return true

#define FERRY_REDUCE_WORDS(type, reduction, form)                                                         \
    FERRY_CASE(type, reduction)                                                                           \
        : for (int i = 0; i < 4; i++) asm volatile(FERRY_REDUCE_INTO form " [%0], %1;" ::"l"(to + 4 * i), \
                                                   "r"(word[i]) : "memory");                              \
    return true

#define FERRY_REDUCE_PAIRS(type, reduction, form)                                                      \
    FERRY_CASE(type, reduction)                                                                        \
        : for (int i = 0; i < 4;                                                                       \
               i += 2) asm volatile("{.reg .b64 pair; mov.b64 pair, {%1, %2}; " FERRY_REDUCE_INTO form \
                                    " [%0], pair;}" ::"l"(to + 4 * i),                                 \
                                    "r"(word[i]), "r"(word[i + 1]) : "memory");                        \
    return true

FERRY_FN bool ferry_multimem_reduce(char *to, enum ferry_datatype type, enum ferry_reduction reduction,
                                    ferry_vector value)
{
    const ferry_u32 *word = value.word;
    switch (to ? (unsigned)type * 8 + (unsigned)reduction : ~0U) {
        FERRY_REDUCE_WHOLE(F32, SUM, "add.v4.f32");
        FERRY_REDUCE_WHOLE(F16, SUM, "add.v4.f16x2");
        FERRY_REDUCE_WHOLE(BF16, SUM, "add.v4.bf16x2");
        FERRY_REDUCE_WORDS(I32, SUM, "add.s32");
        FERRY_REDUCE_WORDS(I32, MIN, "min.s32");
        FERRY_REDUCE_WORDS(I32, MAX, "max.s32");
        FERRY_REDUCE_WORDS(U32, SUM, "add.u32");
        FERRY_REDUCE_WORDS(U32, MIN, "min.u32");
        FERRY_REDUCE_WORDS(U32, MAX, "max.u32");
        FERRY_REDUCE_PAIRS(I64, SUM, "add.u64");
        FERRY_REDUCE_PAIRS(I64, MIN, "min.s64");
        FERRY_REDUCE_PAIRS(I64, MAX, "max.s64");
        FERRY_REDUCE_PAIRS(U64, SUM, "add.u64");
        FERRY_REDUCE_PAIRS(U64, MIN, "min.u64");
        FERRY_REDUCE_PAIRS(U64, MAX, "max.u64");
        FERRY_REDUCE_PAIRS(F64, SUM, "add.f64");
    default:
        return false;
    }
}

/* Stores raw bytes as four floats, since there is no form for four integers. */
FERRY_FN bool ferry_multimem_store(char *to, ferry_vector value)
{
    if (to)
        asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to),
                     "r"(value.word[0]), "r"(value.word[1]), "r"(value.word[2]), "r"(value.word[3])
                     : "memory");
    return to != 0;
}

/* Of the threads that call it together, only the one that `leads` stores. */
FERRY_FN bool ferry_multimem_store_word(char *to, ferry_u64 value, bool leads)
{
    if (to && leads)
        asm volatile("multimem.st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
    return to != 0;
}

/* Stores the bits of `mask` in a 4-byte word. A bit that already has its value never changes meanwhile. */
FERRY_FN bool ferry_multimem_store_bits(char *to, ferry_u32 value, ferry_u32 mask)
{
    if (to && mask == ~0U) {
        asm volatile("multimem.st.relaxed.sys.global.b32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
    } else if (to) {
        asm volatile(FERRY_REDUCE_INTO "and.b32 [%0], %1;" ::"l"(to), "r"(value | ~mask) : "memory");
        asm volatile(FERRY_REDUCE_INTO "or.b32 [%0], %1;" ::"l"(to), "r"(value & mask) : "memory");
    }
    return to != 0;
}

#else

#define FERRY_HAS_MULTIMEM 0
#define ferry_multimem_reduces(type, reduction) false
#define ferry_multimem_load_reduce(from, type, reduction, value) ((void)(from), false)
#define ferry_multimem_reduce(to, type, reduction, value) ((void)(to), false)
#define ferry_multimem_store(to, value) ((void)(to), false)
#define ferry_multimem_store_word(to, value, leads) ((void)(to), false)
#define ferry_multimem_store_bits(to, value, mask) ((void)(to), false)

#endif

/*
 * Orders accesses through a multicast address with those through the unicast ones. Code without the multimem
 * instructions needs it too, since other members' code may have them.
 */
#if defined(__CUDA_ARCH__) && FERRY_CUDA_RELEASE >= 1200
FERRY_FN void ferry_fence_aliases(void)
{
    asm volatile("fence.proxy.alias;" ::: "memory");
}
#else
#define ferry_fence_aliases() ((void)0)
#endif

#endif
