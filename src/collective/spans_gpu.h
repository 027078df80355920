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
            ONE_BY_ONE
            for (uint32_t i = 0; i < from.count; i++)
                take_in<type>(how, &totals, load_wide<type>(place_at(&from, i), at), i);
        } else {
            ferry_vector next = ferry_vector_load(place_at(&from, 0) + at);
            ONE_BY_ONE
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
        ONE_BY_ONE
        for (uint32_t i = 0; i < to.count; i++)
            store_part(place_at(&to, i) + at, result, part);
    }
}

/*
 * ---- Copies, sums and what the switch reduces: whole vectors, with many loads in flight ----
 *
 * A loader is the primitive that multicast replaces. It issues the loads for a thread's `depth` vectors, and
 * then yields them one by one.
 */

struct trip {
    uint64_t first;
    uint32_t step, left;

    __device__ bool has(int index) const
    {
        return index == 0 || index * step < left;
    }

    __device__ uint64_t at(int index) const
    {
        return first + index * step;
    }
};

template <typename Loader, typename Storer>
BLOCK_FN void go_in_trips(uint64_t bytes, Loader loader, Storer store)
{
    const uint32_t step = blockDim.x * VECTOR;
    ONE_BY_ONE
    for (uint64_t first = threadIdx.x * VECTOR; first < bytes; first += Loader::depth * step) {
        const trip trip = {first, step, (uint32_t)least_of(bytes - first, Loader::depth * step)};
        loader.load(trip);
#pragma unroll
        for (int j = 0; j < Loader::depth; j++) {
            if (!trip.has(j))
                break;
            store(trip.at(j), loader.yield(j));
        }
    }
}

/* `fan` is the number of destinations, or 0 if that is not a constant. */
template <int fan, typename Loader>
BLOCK_FN void move_in_trips(const places &to, uint64_t bytes, Loader loader)
{
    go_in_trips(bytes, loader, [&](uint64_t at, ferry_vector vector) {
        if (fan == 0 && to.multicast && ferry_multimem_store(to.multicast + to.offset + at, vector))
            return;
#pragma unroll(fan > 0 ? fan : 1)
        for (uint32_t i = 0; i < (fan > 0 ? fan : to.count); i++)
            ferry_vector_store(place_at(&to, i) + at, vector);
    });
}

struct copier {
    static constexpr int depth = 8;
    const char *from;
    ferry_vector vectors[depth];

    __device__ void load(const trip &trip)
    {
#pragma unroll
        for (int j = 0; j < depth; j++)
            if (trip.has(j))
                vectors[j] = ferry_vector_load(from + trip.at(j));
    }

    __device__ ferry_vector yield(int index)
    {
        return vectors[index];
    }
};

template <ferry_datatype type, ferry_reduction reduction> struct switch_reducer {
    static constexpr int depth = 4;
    const char *from;
    ferry_vector vectors[depth];

    __device__ void load(const trip &trip)
    {
#pragma unroll
        for (int j = 0; j < depth; j++)
            if (trip.has(j))
                (void)ferry_multimem_load_reduce(from + trip.at(j), type, reduction, &vectors[j]);
    }

    __device__ ferry_vector yield(int index)
    {
        return vectors[index];
    }
};

/* For a constant number of sources. */
template <ferry_datatype type, int sources> struct exact_adder {
    static constexpr int depth = 8 / sources;
    const places &from;
    ferry_vector vectors[depth][sources];

    __device__ void load(const trip &trip)
    {
#pragma unroll
        for (int i = 0; i < depth * sources; i++)
            if (trip.has(i / sources))
                vectors[i / sources][i % sources] =
                    ferry_vector_load(place_at(&from, i % sources) + trip.at(i / sources));
    }

    __device__ ferry_vector yield(int index)
    {
        ferry_totals totals = ferry_totals_of(type, vectors[index][0]);
#pragma unroll
        for (int i = 1; i < sources; i++) {
            const ferry_totals more = ferry_totals_of(type, vectors[index][i]);
            ferry_totals_fold(type, FERRY_SUM, &totals, &more);
        }
        return ferry_vector_of(type, &totals);
    }
};

/* For any number, a group at a time. */
template <ferry_datatype type> struct adder {
    static constexpr int depth = type == FERRY_U8 || type == FERRY_E4M3 || type == FERRY_E5M2 ? 1 : 2;
    static constexpr int group = 4;
    const places &from;
    uint32_t divisor;
    ferry_totals totals[depth];

    __device__ void take_group(const trip &trip, uint32_t first)
    {
        ferry_vector vectors[depth][group] = {};
#pragma unroll
        for (int i = 0; i < depth * group; i++)
            if (trip.has(i / group) && first + i % group < from.count)
                vectors[i / group][i % group] =
                    ferry_vector_load(place_at(&from, first + i % group) + trip.at(i / group));
#pragma unroll
        for (int i = 0; i < depth * group; i++) {
            const ferry_totals more = ferry_totals_of(type, vectors[i / group][i % group]);
            if (i % group == 0 && first == 0)
                totals[i / group] = more;
            else if (first + i % group < from.count)
                ferry_totals_fold(type, FERRY_SUM, &totals[i / group], &more);
        }
    }

    __device__ void load(const trip &trip)
    {
        ONE_BY_ONE
        for (uint32_t first = 0; first < from.count; first += group)
            take_group(trip, first);
    }

    __device__ ferry_vector yield(int index)
    {
        if (type >= FERRY_E4M3 && divisor)
            ferry_totals_divide(type, &totals[index], divisor);
        return ferry_vector_of(type, &totals[index]);
    }
};

template <ferry_datatype type, ferry_reduction reduction>
BLOCK_FN bool try_switch(const arithmetic &how, const places &to, const places &from, uint64_t bytes)
{
    if (!ferry_multimem_reduces(type, reduction) || how.reduction != reduction)
        return false;
    move_in_trips<0>(to, bytes, switch_reducer<type, reduction>{from.multicast + from.offset, {}});
    return true;
}

template <ferry_datatype type>
BLOCK_FN bool reduce_in_switch(const arithmetic &how, const places &to, const places &from, uint64_t bytes)
{
    return try_switch<type, FERRY_SUM>(how, to, from, bytes) ||
           try_switch<type, FERRY_MIN>(how, to, from, bytes) ||
           try_switch<type, FERRY_MAX>(how, to, from, bytes);
}

template <ferry_datatype type>
BLOCK_FN void sum_quickly(const arithmetic &how, const places &to, const places &from, uint64_t bytes)
{
    /* A signed type's sum is that of the unsigned one, which comes next. */
    if constexpr (type >= FERRY_E4M3 || type % 2 == 1)
        move_in_trips<0>(to, bytes, adder<type>{from, how.divisor, {}});
}

template <ferry_datatype type, int members>
BLOCK_FN bool try_exact_sum(const places &to, const places &from, uint64_t bytes)
{
    if (from.count != members)
        return false;
    move_in_trips<members>(to, bytes, exact_adder<type, members>{from, {}});
    return true;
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

template <ferry_datatype type> RARE_FN void sum_tail(places to, places from, uint64_t first, uint64_t bytes)
{
    reduce_singly<type>({type, FERRY_SUM, nullptr, 0}, to, from, first, bytes);
}

/* In place of the next, for a sum from all members to all. */
template <ferry_datatype type> BLOCK_FN void sum_span(const places &to, const places &from, uint64_t bytes)
{
    const arithmetic how = {type, FERRY_SUM, nullptr, 0};
    const uint64_t whole = bytes / VECTOR * VECTOR;
    const bool is_done = to.multicast ? from.multicast && try_switch<type, FERRY_SUM>(how, to, from, whole)
                                      : try_exact_sum<type, 2>(to, from, whole) ||
                                            try_exact_sum<type, 4>(to, from, whole) ||
                                            try_exact_sum<type, 8>(to, from, whole);
    if (!is_done)
        sum_quickly<type>(how, to, from, whole);
    if (RARELY(whole < bytes))
        sum_tail<type>(to, from, whole, bytes);
}

/* Reduces the sources in their order, and stores the result in every destination. */
static __device__ __noinline__ void ferry_reduce_span(arithmetic how, places to, places from, uint64_t bytes)
{
    const uint64_t whole = bytes / VECTOR * VECTOR;
    const uint64_t done = reduce_quickly(how, to, from, whole) ? whole : 0;
    if (done < bytes)
        WITH_TYPE(how.type, reduce_singly<TYPE>(how, to, from, done, bytes))
}

static __device__ __noinline__ void copy_span(char *to, const char *from, uint64_t bytes)
{
    const uint64_t whole = ((uint64_t)to | (uint64_t)from) % VECTOR == 0 ? bytes / VECTOR * VECTOR : 0;
    move_in_trips<1>({nullptr, (uint64_t)to, nullptr, 0, 1, false, false}, whole, copier{from, {}});
    if (whole < bytes)
        ferry_copy_together<true>({threadIdx.x, blockDim.x}, to + whole, from + whole, bytes - whole);
}

#endif
