// The copy kernel. It uses no shared memory, which might not fit beside the application's kernels.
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

// For a block, and at most a piece. All loads here bypass the caches' copies of host memory, which the CPU
// may have changed.
__device__ void copy_vectors(uint64_t to, uint64_t from, unsigned bytes)
{
    const int depth = FERRY_PIECE_BYTES / sizeof(uint4) / FERRY_COPY_THREADS;
    const unsigned count = bytes / sizeof(uint4);
    const uint4 *source = reinterpret_cast<const uint4 *>(from) + threadIdx.x;
    uint4 *target = reinterpret_cast<uint4 *>(ferry_global(to)) + threadIdx.x;
    uint4 words[depth] = {};
#pragma unroll
    for (int i = 0; i < depth; i++)
        if (threadIdx.x + i * FERRY_COPY_THREADS < count)
            words[i] = __ldcv(source + i * FERRY_COPY_THREADS);
#pragma unroll
    for (int i = 0; i < depth; i++)
        if (threadIdx.x + i * FERRY_COPY_THREADS < count)
            target[i * FERRY_COPY_THREADS] = words[i];
}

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

__device__ void copy(ferry_copy_piece piece, const ferry_copy_entry &strides, ferry_crew crew)
{
    if (piece.blocks == 1 && (piece.to | piece.from | piece.bytes) % sizeof(uint4) == 0) {
        copy_vectors(piece.to, piece.from, piece.bytes);
        return;
    }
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
    if (entry.form.kind != FERRY_ENTRY_VALUE)
        ferry_run_atomic_entry(entry);
    else if (entry.bytes == 8 && entry.to % 8 == 0)
        ferry_store_sys(reinterpret_cast<ferry_u64 *>(to), entry.from);
    else
        ferry_store_bytes(to, entry.from, entry.bytes);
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
    if (multicasts && entry->form.is_multicast) {
        spread_piece(crew, entry, index);
        // The members read it through their own addresses, once the batch is reported.
        ferry_fence_aliases();
        __threadfence_system();
        return;
    }
#endif
    if (entry->form.kind <= FERRY_ENTRY_STRIDED)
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

__device__ void announce(const ferry_launch_header &launch)
{
    ferry_store_sys(&launch.queue->started, launch.number + 1);
}

// A long batch is announced at once, so that the host calls for no other help. A short one is announced last,
// since its fences would wait for that store to cross PCIe.
__device__ bool is_announced_first(const ferry_launch_header &launch)
{
    return launch.batch.pieces > 64;
}

// For one thread of each block or warp. Returns the launch's first piece.
__device__ unsigned begin(const ferry_launch_header &launch, bool is_first)
{
    const unsigned first = claim(launch);
    if (is_first && (first > 0 || is_announced_first(launch)))
        announce(launch);
    return first;
}

// For a warp, once its pieces are written.
__device__ void count_pieces(const ferry_launch_header &launch, const ferry_copy_entry *entries,
                             unsigned count)
{
    const ferry_batch_header &batch = launch.batch;
    const unsigned lane = threadIdx.x % 32;
    if (batch.pieces > 1 &&
        !__any_sync(~0U, lane == 0 && ferry_pieces_complete(launch.claims, count, batch.pieces)))
        return;
    ferry_send_batch_signals(batch, entries, {lane, 32});
    __syncwarp();
    if (lane == 0) {
        ferry_batch_report(launch.queue, launch.claims, batch.number, batch.turn, true);
        announce(launch);
    }
}

// Each step of a search misses the cache of arguments. Entries are often alike, and then a guess is right.
__device__ const ferry_copy_entry *find_entry(const ferry_batch_header &batch,
                                              const ferry_copy_entry *entries, unsigned piece)
{
    const unsigned guess = piece * batch.entries / batch.pieces;
    const unsigned end = guess + 1 < batch.entries ? entries[guess + 1].form.first_piece : batch.pieces;
    return entries[guess].form.first_piece <= piece && piece < end
               ? &entries[guess]
               : ferry_entry_of_piece(entries, batch.entries, piece);
}

template <bool multicasts, int capacity> __device__ void run(const Launch<capacity> &launch)
{
    const ferry_batch_header &batch = launch.header.batch;
    const unsigned first = threadIdx.x == 0 ? begin(launch.header, blockIdx.x == 0) : 0;
    unsigned count = 0;
    for (unsigned piece = blockIdx.x; piece < batch.pieces; piece += gridDim.x) {
        const ferry_copy_entry *entry = find_entry(batch, launch.entries, piece);
        if (count == 0 && __syncthreads_or(piece < first))
            continue;
        if (batch.entries > 0)
            run_piece<multicasts>(entry, piece - entry->form.first_piece, {threadIdx.x, FERRY_COPY_THREADS});
        count++;
    }
    __syncthreads();
    if (threadIdx.x < 32 && count > 0)
        count_pieces(launch.header, launch.entries, count);
}

} // namespace

// A launch begins with cold caches, where every line of code or arguments that it needs is a trip to L2. So
// the commonest batch, a copy of whole vectors with at most one signal, has a kernel without branches.
extern "C" __global__ void __launch_bounds__(FERRY_COPY_THREADS, 6)
    ferry_copy_single(const __grid_constant__ Launch<FERRY_SINGLE_LAUNCH> launch)
{
    const ferry_launch_header &header = launch.header;
    const ferry_copy_entry &entry = launch.entries[0], &signal = launch.entries[1];
    const unsigned offset = blockIdx.x * FERRY_PIECE_BYTES;
    if (!__syncthreads_or(threadIdx.x == 0 && blockIdx.x >= begin(header, blockIdx.x == 0)))
        return;
    copy_vectors(entry.to + offset, entry.from + offset, entry.bytes - offset);
    __syncthreads();
    if (threadIdx.x > 0 || (gridDim.x > 1 && !ferry_pieces_complete(header.claims, 1, gridDim.x)))
        return;
    if (header.batch.signals > 0)
        ferry_release_sys(reinterpret_cast<ferry_u64 *>(signal.to), signal.from); // [signal]
    ferry_batch_report(header.queue, header.claims, header.batch.number, header.batch.turn, true);
    announce(header);
}

extern "C" __global__ void __launch_bounds__(FERRY_COPY_THREADS, 6)
    ferry_copy_short(const __grid_constant__ Launch<FERRY_SHORT_LAUNCH> launch)
{
    run<false>(launch);
}

extern "C" __global__ void __launch_bounds__(FERRY_COPY_THREADS, 6)
    ferry_copy_long(const __grid_constant__ Launch<FERRY_LONG_LAUNCH> launch)
{
    run<false>(launch);
}

// Apart from the others, which would take half as many registers again with this in them. Code for a GPU
// without the instructions lacks it, since a newer GPU may run that code and would store nothing.
#if FERRY_HAS_MULTIMEM
extern "C" __global__ void __launch_bounds__(FERRY_COPY_THREADS, 3)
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
    if (index >= launch.batch.pieces)
        return;
    const uint64_t word = lane < 3 ? __ldcv(reinterpret_cast<const uint64_t *>(&entries[index]) + lane) : 0;
    if (!__any_sync(~0U, lane == 0 && index >= begin(launch, index == 0)))
        return;
    __syncwarp();
    const uint64_t words[] = {__shfl_sync(~0U, word, 0), __shfl_sync(~0U, word, 1),
                              __shfl_sync(~0U, word, 2)};
    ferry_copy_entry entry;
    memcpy(&entry, words, sizeof(entry));
    if (launch.batch.entries > 0 && entry.form.kind == FERRY_ENTRY_COPY)
        ferry_copy_together<true>({lane, 32}, reinterpret_cast<char *>(entry.to),
                                  reinterpret_cast<const char *>(entry.from), entry.bytes);
    else if (launch.batch.entries > 0 && lane == 0)
        run_word_entry(entry);
    __syncwarp();
    count_pieces(launch, entries, 1);
}
