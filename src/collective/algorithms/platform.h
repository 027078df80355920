/* All that the algorithms need to know about running as a block of GPU threads, or as one CPU thread. */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_PLATFORM_H
#define FERRY_COLLECTIVE_ALGORITHMS_PLATFORM_H

#define FERRY_BLOCKED_POST_FN FERRY_FN
#include <ferry/device.h>

#include "args.h"

/* Addresses of the same span in several memories. They are multiples of 16, except in a lone destination. */
struct places {
    char *const *table; /* of their bases */
    uint64_t offset;
    char *multicast; /* their common base, or NULL */
    uint32_t stride, count;
    bool has_table; /* or else they are `stride` apart */
    bool is_wide;   /* narrow floats lie there as f32 */
};

struct arithmetic {
    enum ferry_datatype type;
    enum ferry_reduction reduction;
    const uint64_t *factors; /* by source, in the wide type; or NULL */
    uint32_t divisor;        /* or 0 */
};

/* Which end of a copy a GPU's cache should evict first. */
enum eviction { EVICT_NEITHER, EVICT_SOURCE, EVICT_DESTINATION };

#define RARELY(condition) __builtin_expect(!!(condition), 0)

enum { HEADER_WORDS = 4 };

#ifdef __CUDACC__
#define BLOCK_FN static __device__ __forceinline__
#define RARE_FN static __device__ __noinline__ __attribute__((unused))
#define ONE_BY_ONE _Pragma("unroll 1") /* keeps the code short */
#else
#define BLOCK_FN static inline
#define RARE_FN static __attribute__((cold, unused))
#define ONE_BY_ONE
#endif

BLOCK_FN uint64_t least_of(uint64_t one, uint64_t other)
{
    return one < other ? one : other;
}

BLOCK_FN char *place_at(const struct places *places, uint32_t index)
{
    const uint64_t base =
        places->has_table ? (uint64_t)places->table[index] : (uint64_t)index * places->stride;
    return (char *)(base + places->offset);
}

BLOCK_FN uint64_t part_offset(struct ferry_area area, uint32_t index)
{
    return area.offset + index * area.part_bytes;
}

#ifdef __CUDACC__

BLOCK_FN void synchronise(void)
{
    __syncthreads();
}

/* Synchronises too. */
BLOCK_FN bool holds_for_all(bool condition)
{
    return __syncthreads_and(condition);
}

/* Takes a count, and leaves FERRY_IN_USE. The ends of kernels order it with the last call. */
BLOCK_FN uint64_t claim_count(uint64_t *count)
{
    return atomicExch((unsigned long long *)count, FERRY_IN_USE);
}

BLOCK_FN void return_count(uint64_t *count, uint64_t value)
{
    ferry_store_sys(count, value);
}

BLOCK_FN void store_release(uint64_t *word, uint64_t value)
{
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

/* For a word that is ordered after no store, only after loads whose values the block has used. */
BLOCK_FN void store_unfenced(uint64_t *word, uint64_t value)
{
    ferry_store_sys(word, value);
}

/* No fence: a header is ordered only after earlier kernels' stores, and this block's earlier loads. */
BLOCK_FN void store_header(char *to, const uint64_t *words, uint32_t flag)
{
#pragma unroll
    for (int i = 0; i < HEADER_WORDS; i++)
        ferry_packet_store((ferry_packet *)to + i, words[i], flag);
}

BLOCK_FN bool load_header(const char *from, uint64_t *words, uint32_t flag)
{
    bool has_arrived = true;
#pragma unroll
    for (int i = 0; i < HEADER_WORDS; i++)
        has_arrived &= ferry_packet_load((const ferry_packet *)from + i, flag, &words[i]);
    return has_arrived;
}

#include "spans_gpu.h"

#else

#include <string.h>

BLOCK_FN void synchronise(void)
{
}

BLOCK_FN bool holds_for_all(bool condition)
{
    return condition;
}

/* [count] Pairs with the release below, in case the last call was another thread's. */
BLOCK_FN uint64_t claim_count(uint64_t *count)
{
    return __atomic_exchange_n(count, FERRY_IN_USE, __ATOMIC_ACQUIRE);
}

BLOCK_FN void store_release(uint64_t *word, uint64_t value)
{
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

BLOCK_FN void store_unfenced(uint64_t *word, uint64_t value)
{
    store_release(word, value);
}

BLOCK_FN void return_count(uint64_t *count, uint64_t value)
{
    store_release(count, value); /* [count] */
}

BLOCK_FN void store_header(char *to, const uint64_t *words, uint32_t flag)
{
    memcpy(to, words, HEADER_WORDS * sizeof(*words));
    store_release((uint64_t *)to + HEADER_WORDS, flag); /* [header] */
}

/* [header] Pairs with the release above: all that the sender wrote before is visible. */
BLOCK_FN bool load_header(const char *from, uint64_t *words, uint32_t flag)
{
    if (ferry_acquire_sys((const uint64_t *)from + HEADER_WORDS) != flag)
        return false;
    memcpy(words, from, HEADER_WORDS * sizeof(*words));
    return true;
}

/* In spans_cpu.c. All of a collective's data passes through these, so a test can count it. */
void ferry_copy_span(char *to, const char *from, uint64_t bytes);
void ferry_copy_to_all(struct places to, const char *from, uint64_t bytes);
void ferry_reduce_span(struct arithmetic how, struct places to, struct places from, uint64_t bytes);

BLOCK_FN void copy_span(char *to, const char *from, uint64_t bytes)
{
    ferry_copy_span(to, from, bytes);
}

BLOCK_FN void move_span(char *to, const char *from, uint64_t bytes, enum eviction eviction)
{
    (void)eviction;
    copy_span(to, from, bytes);
}

#endif

#endif
