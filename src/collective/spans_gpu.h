/* Copying and reducing spans of memory with a whole block. Part of platform.h. */
#ifndef FERRY_COLLECTIVE_SPANS_GPU_H
#define FERRY_COLLECTIVE_SPANS_GPU_H

/* Runs `statement` with the constant TYPE set to `type`. */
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

constexpr uint32_t VECTOR = sizeof(ferry_vector);

static __device__ __noinline__ void copy_span(char *to, const char *from, uint64_t bytes)
{
    ferry_copy_together<true>({threadIdx.x, blockDim.x}, to, from, bytes);
}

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

/* ---- Any arithmetic, a vector at a time ---- */

template <ferry_datatype type>
BLOCK_FN void take_in(const arithmetic &how, ferry_totals *totals, ferry_totals more, uint32_t source)
{
    if (how.factors) {
        const uint64_t factor = how.factors[source];
#pragma unroll
        for (unsigned i = 0; i < ferry_elements_in_vector(type); i++)
            more.element[i] = ferry_fold(ferry_wide_type(type), FERRY_PRODUCT, more.element[i], factor);
    }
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

template <ferry_datatype type> BLOCK_FN ferry_vector conclude(const arithmetic &how, ferry_totals *totals)
{
    if (how.divisor)
        ferry_totals_divide(type, totals, how.divisor);
    return ferry_vector_of(type, totals);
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

/* From byte `first` on. A tail is read as a whole vector, which cannot fault, and is stored by unicast. */
template <ferry_datatype type>
BLOCK_FN void reduce_singly(const arithmetic &how, const places &to, const places &from, uint64_t first,
                            uint64_t bytes)
{
    for (uint64_t at = first + threadIdx.x * VECTOR; at < bytes; at += blockDim.x * VECTOR) {
        ferry_totals totals = {};
        if (ferry_is_narrow_float(type) && from.is_wide) {
#pragma unroll 1
            for (uint32_t i = 0; i < from.count; i++)
                take_in<type>(how, &totals, load_wide<type>(place_at(&from, i), at), i);
        } else {
            ferry_vector next = ferry_vector_load(place_at(&from, 0) + at);
#pragma unroll 1
            for (uint32_t i = 0; i < from.count; i++) {
                const ferry_vector now = next;
                if (i + 1 < from.count)
                    next = ferry_vector_load(place_at(&from, i + 1) + at);
                take_in<type>(how, &totals, ferry_totals_of(type, now), i);
            }
        }
        if (ferry_is_narrow_float(type) && to.is_wide) {
            store_wide<type>(place_at(&to, 0), at, totals);
            continue;
        }
        const ferry_vector result = conclude<type>(how, &totals);
        const uint32_t part = (uint32_t)least_of(bytes - at, VECTOR);
        if (part == VECTOR && to.multicast && ferry_multimem_store(to.multicast + to.offset + at, result))
            continue;
#pragma unroll 1
        for (uint32_t i = 0; i < to.count; i++)
            store_part(place_at(&to, i) + at, result, part);
    }
}

/* ---- Sums, and what the switch reduces, with many loads in flight ---- */

/* A thread's vectors in one trip over a span: `depth` of them, a block's worth apart. */
template <int depth> struct trip {
    uint64_t first;
    uint32_t step, count;
    ferry_vector vectors[depth];
};

/* The primitive that multicast replaces. It takes `group` sources at a time. */
template <ferry_datatype type, int depth, int group>
BLOCK_FN void sum_by_loop(const arithmetic &how, const places &from, trip<depth> *trip)
{
    ferry_totals totals[depth] = {};
#pragma unroll 1
    for (uint32_t source = 0; source < (group == 2 ? group : from.count); source += group) {
        ferry_vector loaded[group][depth] = {};
#pragma unroll
        for (int i = 0; i < group; i++) {
            const bool exists = group == 2 || source + i < from.count;
            const char *base = place_at(&from, exists ? source + i : 0) + trip->first;
#pragma unroll
            for (int j = 0; j < depth; j++)
                if (exists && j < trip->count)
                    loaded[i][j] = ferry_vector_load(base + j * trip->step);
        }
#pragma unroll
        for (int j = 0; j < depth; j++) {
#pragma unroll
            for (int i = 0; i < group; i++) {
                const ferry_totals more = ferry_totals_of(type, loaded[i][j]);
                if (i == 0 && source == 0)
                    totals[j] = more;
                else if (group == 2 || source + i < from.count)
                    ferry_totals_fold(type, FERRY_SUM, &totals[j], &more);
            }
        }
    }
#pragma unroll
    for (int j = 0; j < depth; j++) {
        if (type >= FERRY_E4M3 && how.divisor)
            ferry_totals_divide(type, &totals[j], how.divisor);
        trip->vectors[j] = ferry_vector_of(type, &totals[j]);
    }
}

template <ferry_datatype type, ferry_reduction reduction, int depth>
BLOCK_FN void reduce_by_switch(const places &from, trip<depth> *trip)
{
#pragma unroll
    for (int j = 0; j < depth; j++)
        if (j < trip->count)
            (void)ferry_multimem_load_reduce(from.multicast + from.offset + trip->first + j * trip->step,
                                             type, reduction, &trip->vectors[j]);
}

template <int depth> BLOCK_FN void store_trip(const places &to, const trip<depth> &trip)
{
    bool is_stored = false;
#pragma unroll
    for (int j = 0; j < depth; j++)
        if (to.multicast && j < trip.count)
            is_stored =
                ferry_multimem_store(to.multicast + to.offset + trip.first + j * trip.step, trip.vectors[j]);
#pragma unroll 1
    for (uint32_t i = 0; i < to.count && !is_stored; i++) {
        char *base = place_at(&to, i) + trip.first;
#pragma unroll
        for (int j = 0; j < depth; j++)
            if (j < trip.count)
                ferry_vector_store(base + j * trip.step, trip.vectors[j]);
    }
}

template <int depth, typename Load> BLOCK_FN void reduce_in_trips(const places &to, uint64_t bytes, Load load)
{
    const uint32_t step = blockDim.x * VECTOR;
#pragma unroll 1
    for (uint64_t first = threadIdx.x * VECTOR; first < bytes; first += depth * step) {
        trip<depth> trip = {first, step, 1, {}};
        const uint32_t left = (uint32_t)least_of(bytes - first, depth * step);
#pragma unroll
        for (int j = 1; j < depth; j++)
            trip.count += j * step < left;
        load(&trip);
        store_trip(to, trip);
    }
}

template <ferry_datatype type, ferry_reduction reduction>
BLOCK_FN bool try_switch(const arithmetic &how, const places &to, const places &from, uint64_t bytes)
{
    if (!ferry_multimem_reduces(type, reduction) || how.reduction != reduction)
        return false;
    reduce_in_trips<4>(to, bytes, [&](trip<4> *trip) { reduce_by_switch<type, reduction>(from, trip); });
    return true;
}

template <ferry_datatype type>
BLOCK_FN bool reduce_in_switch(const arithmetic &how, const places &to, const places &from, uint64_t bytes)
{
    return try_switch<type, FERRY_SUM>(how, to, from, bytes) ||
           try_switch<type, FERRY_MIN>(how, to, from, bytes) ||
           try_switch<type, FERRY_MAX>(how, to, from, bytes);
}

/* Each shape is a lot of code, so only the types of most work have one for two sources. */
template <ferry_datatype type>
BLOCK_FN void sum_quickly(const arithmetic &how, const places &to, const places &from, uint64_t bytes)
{
    constexpr int depth = type == FERRY_U8 || type == FERRY_E4M3 || type == FERRY_E5M2 ? 1 : 2;
    if constexpr (type >= FERRY_F16 && type <= FERRY_F32)
        if (from.count == 2)
            return reduce_in_trips<4>(to, bytes,
                                      [&](trip<4> *trip) { sum_by_loop<type, 4, 2>(how, from, trip); });
    /* A signed type's sum is that of the unsigned one, which comes next. */
    if constexpr (type >= FERRY_E4M3 || type % 2 == 1)
        reduce_in_trips<depth>(to, bytes,
                               [&](trip<depth> *trip) { sum_by_loop<type, depth, 4>(how, from, trip); });
}

/* Whether it could do these whole vectors. */
BLOCK_FN bool reduce_quickly(const arithmetic &how, const places &to, const places &from, uint64_t bytes)
{
    const bool is_integer = how.type < FERRY_E4M3;
    bool is_done = false;
    if (how.factors || from.is_wide || to.is_wide || (uint64_t)place_at(&to, 0) % VECTOR != 0)
        return false;
    if (from.multicast)
        WITH_TYPE(how.type, is_done = reduce_in_switch<TYPE>(how, to, from, bytes))
    if (is_done || (how.reduction != FERRY_SUM && (how.reduction != FERRY_AVERAGE || is_integer)))
        return is_done;
    WITH_TYPE(how.type | is_integer, sum_quickly<TYPE>(how, to, from, bytes))
    return true;
}

/* Reduces the sources in their order, and stores the result in every destination. */
static __device__ __noinline__ void ferry_reduce_span(arithmetic how, places to, places from, uint64_t bytes)
{
    const uint64_t whole = bytes / VECTOR * VECTOR;
    const uint64_t done = reduce_quickly(how, to, from, whole) ? whole : 0;
    if (done < bytes)
        WITH_TYPE(how.type, reduce_singly<TYPE>(how, to, from, done, bytes))
}

#endif
