/*
 * Unrolled loops over whole vectors, with many loads in flight. Part of platform.h. In each iteration a
 * loader issues the loads for a thread's `depth` vectors, and then yields them one by one.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_LOOPS_GPU_H
#define FERRY_COLLECTIVE_ALGORITHMS_LOOPS_GPU_H

#include "vectors_gpu.h"

struct iteration {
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
BLOCK_FN void for_each_vector(uint64_t bytes, Loader loader, Storer store)
{
    const uint32_t step = blockDim.x * VECTOR;
    ONE_BY_ONE
    for (uint64_t first = threadIdx.x * VECTOR; first < bytes; first += Loader::depth * step) {
        const iteration iter = {first, step, (uint32_t)least_of(bytes - first, Loader::depth * step)};
        loader.load(iter);
#pragma unroll
        for (int j = 0; j < Loader::depth; j++) {
            if (!iter.has(j))
                break;
            store(iter.at(j), loader.yield(j));
        }
    }
}

/* `targets` is the number of destinations, or 0 if that is not a constant. */
template <int targets, typename Loader>
BLOCK_FN void move_vectors(const places &to, uint64_t bytes, Loader loader)
{
    for_each_vector(bytes, loader, [&](uint64_t at, ferry_vector vector) {
        if (targets == 0 && to.multicast && ferry_multimem_store(to.multicast + to.offset + at, vector))
            return;
#pragma unroll(targets > 0 ? targets : 1)
        for (uint32_t i = 0; i < (targets > 0 ? targets : to.count); i++)
            ferry_vector_store(place_at(&to, i) + at, vector);
    });
}

struct copy_loader {
    static constexpr int depth = 8;
    const char *from;
    uint64_t policy;
    ferry_vector vectors[depth];

    __device__ void load(const iteration &iter)
    {
#pragma unroll
        for (int j = 0; j < depth; j++)
            if (iter.has(j))
                vectors[j] = load_by_policy(from + iter.at(j), policy);
    }

    __device__ ferry_vector yield(int index)
    {
        return vectors[index];
    }
};

template <ferry_datatype type, ferry_reduction reduction> struct switch_reducer {
    static constexpr int depth = 4;
    const char *from;
    uint32_t divisor;
    ferry_vector vectors[depth];

    __device__ void load(const iteration &iter)
    {
#pragma unroll
        for (int j = 0; j < depth; j++)
            if (iter.has(j))
                (void)ferry_multimem_load_reduce(from + iter.at(j), type, reduction, &vectors[j]);
    }

    __device__ ferry_vector yield(int index)
    {
        if (type < FERRY_F32 || !divisor)
            return vectors[index];
        ferry_totals totals = ferry_totals_of(type, vectors[index]);
        ferry_totals_divide(type, &totals, divisor);
        return ferry_vector_of(type, &totals);
    }
};

/* For a constant number of sources. */
template <ferry_datatype type, int sources> struct exact_adder {
    static constexpr int depth = 8 / sources;
    const places &from;
    ferry_vector vectors[depth][sources];

    __device__ void load(const iteration &iter)
    {
#pragma unroll
        for (int i = 0; i < depth * sources; i++)
            if (iter.has(i / sources))
                vectors[i / sources][i % sources] =
                    ferry_vector_load(place_at(&from, i % sources) + iter.at(i / sources));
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
template <ferry_datatype type, int group = 4, bool has_factors = false> struct adder {
    static constexpr int depth = type == FERRY_U8 || type == FERRY_E4M3 || type == FERRY_E5M2 ? 1 : 8 / group;
    const places &from;
    uint32_t divisor;
    ferry_totals totals[depth];
    const uint64_t *factors = nullptr;

    __device__ void take_group(const iteration &iter, uint32_t first)
    {
        ferry_vector vectors[depth][group] = {};
        /* Read first, since a read of the table would queue behind each load of data. */
        const char *sources[group];
#pragma unroll
        for (int i = 0; i < group; i++)
            sources[i] = place_at(&from, min(first + i, from.count - 1));
#pragma unroll
        for (int i = 0; i < depth * group; i++)
            if (iter.has(i / group) && first + i % group < from.count)
                vectors[i / group][i % group] = ferry_vector_load(sources[i % group] + iter.at(i / group));
#pragma unroll
        for (int i = 0; i < depth * group; i++) {
            ferry_totals more = ferry_totals_of(type, vectors[i / group][i % group]);
            if constexpr (has_factors)
                multiply<type>(&more, factors[min(first + i % group, from.count - 1)]);
            if (i % group == 0 && first == 0)
                totals[i / group] = more;
            else if (first + i % group < from.count)
                ferry_totals_fold(type, FERRY_SUM, &totals[i / group], &more);
        }
    }

    __device__ void load(const iteration &iter)
    {
        ONE_BY_ONE
        for (uint32_t first = 0; first < from.count; first += group)
            take_group(iter, first);
    }

    __device__ ferry_vector yield(int index)
    {
        if (type >= FERRY_E4M3 && divisor)
            ferry_totals_divide(type, &totals[index], divisor);
        return result_vector<type>(&totals[index]);
    }
};

#endif
