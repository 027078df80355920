/* What all kernels use. They compile as C too, where one CPU thread is the warp, the block and the grid. */
#ifndef FERRY_EP_BLOCK_H
#define FERRY_EP_BLOCK_H

#include "protocol.h"

#ifdef __CUDACC__
#define EP_FN static __device__ __forceinline__
#define THREAD threadIdx.x
#define THREADS blockDim.x
#define BLOCK blockIdx.x
#define BLOCKS gridDim.x
#define LANES 32U
#define SHARED __shared__
#define sync_block() __syncthreads()
#define any_in_block(condition) __syncthreads_or(condition)
#define increment_shared(word) atomicAdd(word, 1)
/* Rows pass through once, so they are the first to leave the caches. */
#define load_once(from) __builtin_bit_cast(ferry_vector, __ldcs((const uint4 *)(from)))
#define store_once(to, vector) __stcs((uint4 *)(to), __builtin_bit_cast(uint4, vector))
#else
#define EP_FN static inline
#define THREAD 0U
#define THREADS 1U
#define BLOCK 0U
#define BLOCKS 1U
#define LANES 1U
#define SHARED
#define sync_block() ((void)0)
#define any_in_block(condition) (condition)
#define increment_shared(word) (++*(word))
#define load_once ferry_vector_load
#define store_once(to, vector) (*(to) = (vector))
#endif

/* For ferry_kernel_launch_early(). A kernel touches no memory before the first, unless it says why it may. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define await_earlier_kernels() asm volatile("griddepcontrol.wait;" ::: "memory")
#define start_next_kernel() asm volatile("griddepcontrol.launch_dependents;" ::: "memory")
#else
#define await_earlier_kernels() ((void)0)
#define start_next_kernel() ((void)0)
#endif

#define LANE (THREAD % LANES)
#define WARP (THREAD / LANES)
#define WARPS (THREADS / LANES)
#define MOST_WARPS (LANES > 1 ? 32 : 1)
#define FOR_THREADS(i, count) for (ferry_u32 i = THREAD; (i) < (count); (i) += THREADS)
/* A block has a thread for each rank. The last ones do this, while the first ones load something else. */
#define FOR_RANKS(i) \
    for (ferry_u32 i = THREADS - 1 - THREAD; (i) < call->ranks; (i) = LANES > 1 ? NONE : (i) + 1)
#define FOR_LANES(i, count) for (ferry_u32 i = LANE; (i) < (count); (i) += LANES)
/* Neighbours go to different blocks, so that little work still takes all SMs. */
#define FOR_WARPS_OF_GRID(i, count) \
    for (ferry_u32 i = WARP * BLOCKS + BLOCK; (i) < (count); (i) += WARPS * BLOCKS)
#define sync_warp() ferry_warp_sync(~0U)

#define NONE (~0U)

/* A count for each pair of a local expert and a rank, or for each expert and each rank, and their sum. */
enum { MOST_COUNTS = FERRY_EP_MAX_EXPERTS + FERRY_EP_MAX_RANKS + 1 };

typedef const struct ferry_ep_call *ep_call;

EP_FN struct ferry_ep_peer *peer_of(ep_call call, ferry_u32 rank)
{
    return (struct ferry_ep_peer *)(call->state + 1) + rank;
}

EP_FN char *slot_of(ep_call call, struct ferry_ep_area *area, ferry_u64 number)
{
    return (char *)(area + 1) + number % FERRY_EP_SLOTS * call->slot_bytes;
}

EP_FN bool has_failed(ep_call call)
{
    return ferry_load_gpu(&call->state->failure.status) != 0;
}

/* Keeps the first failure. */
EP_FN void keep_failure(ep_call call, struct ferry_ep_failure failure)
{
    if (ferry_cas_gpu(&call->state->failure.status, 0, failure.status) != 0)
        return;
    for (int i = 0; i < 2; i++) {
        struct ferry_ep_failure *kept = i ? call->report : &call->state->failure;
        kept->value = failure.value, kept->limit = failure.limit;
        kept->cause = failure.cause, kept->rank = failure.rank, kept->at = failure.at;
    }
    ferry_release_sys(&call->report->status, failure.status); /* [ep-report] */
}

EP_FN void fail(ep_call call, int status, ferry_u32 cause, ferry_u32 at, int64_t value, int64_t limit)
{
    const struct ferry_ep_failure failure = {(ferry_u64)status, value, limit, cause, call->rank, at};
    keep_failure(call, failure);
}

/* Where the next message to `rank` is built, or NULL if none may be sent. All its loads are independent. */
EP_FN char *next_message(ep_call call, ferry_u32 rank)
{
    const struct ferry_ep_state *state = call->state;
    const struct ferry_ep_peer *peer = peer_of(call, rank);
    const ferry_u64 even = state->in_flight[0], odd = state->in_flight[1];
    const ferry_u64 obstacles = (state->calls % 2 ? even : odd) | peer->mask |
                                peer_of(call, call->rank)->mask | state->failure.status;
    char *message = slot_of(call, peer->to, peer->sent + 1);
    return obstacles ? NULL : message;
}

/* An index of 32 bits comes twice. To extend its sign here would wait for the load. */
EP_FN ferry_u64 index_at(ep_call call, ferry_u32 at)
{
    const ferry_u32 *words = (const ferry_u32 *)call->indices + (at << call->has_wide_indices);
    return (ferry_u64)words[call->has_wide_indices] << 32 | words[0];
}

/* The expert that an index of the token names, or NONE. An index that is not allowed fails the call. */
EP_FN ferry_u32 expert_of(ep_call call, ferry_u64 loaded, ferry_u32 token)
{
    const int64_t index = call->has_wide_indices ? (int64_t)loaded : (int32_t)loaded;
    if (index >= -1 && index < call->terms.of.experts)
        return (ferry_u32)index;
    fail(call, FERRY_ERR_ARGUMENT, FERRY_EP_BAD_INDEX, token, index, call->terms.of.experts);
    return NONE;
}

/* The block replaces each count by the sum of those before it, and appends the sum of all. */
EP_FN void scan(ferry_u32 *counts, ferry_u32 size)
{
    const ferry_u32 each = size / LANES + 1, first = LANE * each;
    sync_block();
    if (WARP == 0) {
        ferry_u32 own = 0;
        for (ferry_u32 i = first; i < first + each && i < size; i++)
            own += counts[i];
        ferry_u32 sum = own;
        for (ferry_u32 distance = 1; distance < LANES; distance *= 2) {
            const ferry_u32 other = ferry_warp_shuffle_u32(~0U, sum, LANE - distance);
            sum += LANE >= distance ? other : 0;
        }
        for (ferry_u32 i = first, before = sum - own; i < first + each && i <= size; i++) {
            const ferry_u32 count = i < size ? counts[i] : 0;
            counts[i] = before;
            before += count;
        }
    }
    sync_block();
}

/* Which of the scanned counts holds item number `item`. */
EP_FN ferry_u32 find(const ferry_u32 *starts, ferry_u32 size, ferry_u32 item)
{
    ferry_u32 low = 0;
    for (ferry_u32 high = size; high - low > 1;) {
        const ferry_u32 middle = (low + high) / 2;
        if (starts[middle] <= item)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* The vectors of a row that a warp takes as one unit of its work. */
struct chunk {
    ferry_u32 row, first, end;
};

EP_FN struct chunk chunk_of(ep_call call, ferry_u32 unit)
{
    const ferry_u32 first = unit % call->chunks * call->chunk;
    const ferry_u32 vectors = call->data_bytes / sizeof(ferry_vector);
    const struct chunk chunk = {unit / call->chunks, first,
                                first + call->chunk < vectors ? first + call->chunk : vectors};
    return chunk;
}

/* A lane's vectors of a row, from `first` on and before `end`. */
struct batch {
    ferry_vector vector[FERRY_EP_IN_FLIGHT];
};

#define BATCH_VECTORS (FERRY_EP_IN_FLIGHT * LANES)

EP_FN void load_batch(struct batch *batch, const char *row, ferry_u32 first, ferry_u32 end)
{
    FERRY_UNROLL
    for (ferry_u32 i = 0; i < FERRY_EP_IN_FLIGHT; i++)
        if (first + i * LANES < end)
            batch->vector[i] = load_once((const ferry_vector *)row + first + i * LANES);
}

EP_FN void store_batch(const struct batch *batch, char *row, ferry_u32 first, ferry_u32 end, bool is_output)
{
    FERRY_UNROLL
    for (ferry_u32 i = 0; i < FERRY_EP_IN_FLIGHT; i++)
        if (first + i * LANES < end && is_output)
            store_once((ferry_vector *)row + first + i * LANES, batch->vector[i]);
        else if (first + i * LANES < end)
            ferry_vector_store((ferry_vector *)row + first + i * LANES, batch->vector[i]);
}

EP_FN float element_of(const ferry_vector *vector, ferry_u32 i)
{
    return ferry_f32_of(i % 2 ? vector->word[i / 2] & 0xffff0000 : vector->word[i / 2] << 16);
}

#endif
