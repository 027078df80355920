// The copy kernel. It must use no stack, since the driver would resize local memory for that, which waits for
// running kernels; and no shared memory, which might not fit beside them.
#include <ferry/detail/assist.h>
#include <ferry/detail/copy.h>

#include "copy_launch.h"

template <int capacity> struct Launch {
    ferry_launch_header header;
    ferry_copy_entry entries[capacity];
};

static_assert(sizeof(Launch<FERRY_LONG_LAUNCH>) <= 4096, "a kernel takes no more arguments");

namespace
{

template <typename Word>
__device__ void copy_blocks(ferry_copy_piece piece, const ferry_copy_entry &strides, ferry_crew crew)
{
    const unsigned width = piece.bytes / sizeof(Word);
    for (unsigned i = crew.member; i < width * piece.blocks; i += crew.size) {
        const unsigned block = i / width;
        const unsigned word = i - block * width;
        reinterpret_cast<Word *>(piece.to + block * strides.to)[word] =
            __ldcv(reinterpret_cast<const Word *>(piece.from + block * strides.from) + word);
    }
}

// Its loads bypass the caches' copies of host memory, which the CPU may have changed.
__device__ void copy(ferry_copy_piece piece, const ferry_copy_entry &strides, ferry_crew crew)
{
    if (piece.blocks == 1) {
        ferry_copy_together<true>(crew, reinterpret_cast<char *>(piece.to),
                                  reinterpret_cast<const char *>(piece.from), piece.bytes);
        return;
    }
    const uint64_t all = piece.to | piece.from | piece.bytes | strides.to | strides.from;
    if (all % 16 == 0)
        copy_blocks<uint4>(piece, strides, crew);
    else if (all % 4 == 0)
        copy_blocks<unsigned>(piece, strides, crew);
    else
        copy_blocks<char>(piece, strides, crew);
}

// An entry that is no copy. An aligned word is never torn.
__device__ void run_word_entry(const ferry_copy_entry &entry)
{
    char *to = ferry_global(entry.to);
    if (entry.kind != FERRY_ENTRY_VALUE)
        ferry_run_atomic_entry(entry);
    else if (entry.bytes == 8 && entry.to % 8 == 0)
        ferry_store_sys(reinterpret_cast<ferry_u64 *>(to), entry.from);
    else
        ferry_store_bytes(to, entry.from, static_cast<unsigned>(entry.bytes));
}

#if FERRY_HAS_MULTIMEM

#define SPREAD_FN __device__ __forceinline__

SPREAD_FN ferry_vector load_vector(uint64_t from)
{
    const uint4 value = __ldcv(reinterpret_cast<const uint4 *>(from));
    return {{value.x, value.y, value.z, value.w}};
}

SPREAD_FN uint32_t load_word(uint64_t from)
{
    return __ldcv(reinterpret_cast<const unsigned *>(from));
}

SPREAD_FN uint32_t load_byte(uint64_t from)
{
    return __ldcv(reinterpret_cast<const unsigned char *>(from));
}

// Here the helpers return false only for a null address.
SPREAD_FN void spread_vector(uint64_t to, ferry_vector value)
{
    (void)ferry_multimem_store(reinterpret_cast<char *>(to), value);
}

SPREAD_FN void spread_pair(uint64_t to, uint64_t value)
{
    (void)ferry_multimem_store_word(reinterpret_cast<char *>(to), value, true);
}

SPREAD_FN void spread_bits(uint64_t to, uint32_t value, uint32_t mask)
{
    (void)ferry_multimem_store_bits(reinterpret_cast<char *>(to), value, mask);
}

#include "spread_list.h"

#endif

template <bool multicasts>
__device__ void run_piece(const ferry_copy_entry *entry, unsigned index, ferry_crew crew)
{
#if FERRY_HAS_MULTIMEM
    if (multicasts && entry->is_multicast) {
        spread_piece(crew, entry, index);
        // The members read it through their own addresses, once the batch is reported.
        ferry_fence_aliases();
        __threadfence_system();
        return;
    }
#endif
    if (entry->kind <= FERRY_ENTRY_STRIDED)
        copy(ferry_piece_of_entry(entry, index), entry[1], crew);
    else if (crew.member == 0)
        run_word_entry(*entry);
}

__device__ unsigned claim(const ferry_launch_header &launch)
{
    unsigned first;
    do
        first = ferry_claim_rest(&launch);
    while (first == FERRY_LAUNCH_IS_EARLY);
    return first;
}

// For a warp, once a piece is written.
__device__ void count_piece(const ferry_launch_header &launch, const ferry_copy_entry *entries)
{
    const ferry_batch_header &batch = launch.batch;
    const unsigned lane = threadIdx.x % 32;
    if (batch.pieces > 1 &&
        !__any_sync(~0U, lane == 0 && ferry_pieces_complete(launch.claims, 1, batch.pieces)))
        return;
    ferry_send_batch_signals(batch, entries, {lane, 32});
    __syncwarp();
    if (lane == 0)
        ferry_batch_report(launch.queue, launch.claims, batch.number, batch.turn, true);
}

// So the host calls for no other help. It is not the first thread, whose claim would wait behind the store.
__device__ void announce(const ferry_launch_header &launch)
{
    if (blockIdx.x == 0 && threadIdx.x == blockDim.x - 1)
        ferry_store_sys(&launch.queue->started, launch.number + 1);
}

// A block for each piece.
template <bool multicasts, int capacity> __device__ void run(const Launch<capacity> &launch)
{
    const ferry_batch_header &batch = launch.header.batch;
    announce(launch.header);
    if (!__syncthreads_or(threadIdx.x == 0 && blockIdx.x >= claim(launch.header)))
        return;
    if (batch.entries > 0) {
        const ferry_copy_entry *entry = ferry_entry_of_piece(launch.entries, batch.entries, blockIdx.x);
        run_piece<multicasts>(entry, blockIdx.x - entry->first_piece, {threadIdx.x, FERRY_COPY_THREADS});
    }
    __syncthreads();
    if (threadIdx.x < 32)
        count_piece(launch.header, launch.entries);
}

} // namespace

extern "C" __global__ void __launch_bounds__(FERRY_COPY_THREADS)
    ferry_copy_short(const __grid_constant__ Launch<FERRY_SHORT_LAUNCH> launch)
{
    run<false>(launch);
}

extern "C" __global__ void __launch_bounds__(FERRY_COPY_THREADS)
    ferry_copy_long(const __grid_constant__ Launch<FERRY_LONG_LAUNCH> launch)
{
    run<false>(launch);
}

// Apart from the others, which would take half as many registers again with this in them. Code for a GPU
// without the instructions lacks it, since a newer GPU may run that code and would store nothing.
#if FERRY_HAS_MULTIMEM
extern "C" __global__ void __launch_bounds__(FERRY_COPY_THREADS)
    ferry_copy_multicast(const __grid_constant__ Launch<FERRY_LONG_LAUNCH> launch)
{
    run<true>(launch);
}
#endif

// A warp for each entry, which is one piece. It reads the entry over PCIe while it claims.
extern "C" __global__ void __launch_bounds__(32 * FERRY_COPY_WARPS)
    ferry_copy_queued(const __grid_constant__ ferry_launch_header launch)
{
    const ferry_copy_entry *entries =
        launch.queue->batches[launch.batch.number % FERRY_QUEUE_BATCHES].entries;
    const unsigned index = blockIdx.x * FERRY_COPY_WARPS + threadIdx.x / 32;
    const unsigned lane = threadIdx.x % 32;
    announce(launch);
    if (index >= launch.batch.pieces)
        return;
    const uint64_t word = lane < 4 ? __ldcv(reinterpret_cast<const uint64_t *>(&entries[index]) + lane) : 0;
    if (!__any_sync(~0U, lane == 0 && index >= claim(launch)))
        return;
    __syncwarp();
    ferry_copy_entry entry = {__shfl_sync(~0U, word, 0),
                              __shfl_sync(~0U, word, 1),
                              __shfl_sync(~0U, word, 2),
                              0,
                              0,
                              0,
                              false,
                              false};
    entry.kind = static_cast<unsigned char>(__shfl_sync(~0U, word, 3) >> 32);
    if (launch.batch.entries > 0 && entry.kind == FERRY_ENTRY_COPY)
        ferry_copy_together<true>({lane, 32}, reinterpret_cast<char *>(entry.to),
                                  reinterpret_cast<const char *>(entry.from),
                                  static_cast<unsigned>(entry.bytes));
    else if (launch.batch.entries > 0 && lane == 0)
        run_word_entry(entry);
    __syncwarp();
    count_piece(launch, entries);
}
