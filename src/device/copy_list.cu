// The list kernel. Column x of the grid runs entry x. It must use no stack: the driver would have to resize
// local memory for that, which waits for the kernels that are waiting for this one.
#include <ferry/detail/copy.h>
#include <ferry/detail/multimem.h>

#include "copy_list.h"

namespace
{

// Its loads bypass the caches' copies of host memory, which the CPU may have changed.
__device__ void copy(const ferry_list_entry &entry, ferry_crew crew)
{
    ferry_copy_together<true>(crew, reinterpret_cast<char *>(entry.to),
                              reinterpret_cast<const char *>(entry.from), entry.bytes);
}

template <typename Word>
__device__ void copy_blocks(const ferry_list_entry &first, const ferry_list_entry &strides, ferry_crew crew)
{
    const uint64_t width = first.bytes / sizeof(Word);
    for (uint64_t i = crew.member; i < width * strides.bytes; i += crew.size) {
        const uint64_t block = i / width;
        const uint64_t word = i - block * width;
        reinterpret_cast<Word *>(first.to + block * strides.to)[word] =
            __ldcv(reinterpret_cast<const Word *>(first.from + block * strides.from) + word);
    }
}

__device__ void copy_strided(const ferry_list_entry &first, const ferry_list_entry &strides, ferry_crew crew)
{
    const uint64_t all = first.to | first.from | first.bytes | strides.to | strides.from;
    if (all % 16 == 0)
        copy_blocks<uint4>(first, strides, crew);
    else if (all % 4 == 0)
        copy_blocks<unsigned>(first, strides, crew);
    else
        copy_blocks<char>(first, strides, crew);
}

// An aligned word is never torn, as with a stream's store.
__device__ void write_value(const ferry_list_entry &entry)
{
    if (entry.bytes == 8 && entry.to % 8 == 0)
        *reinterpret_cast<uint64_t *>(entry.to) = entry.from;
    else if (entry.bytes == 4 && entry.to % 4 == 0)
        *reinterpret_cast<uint32_t *>(entry.to) = static_cast<uint32_t>(entry.from);
    else
        for (unsigned i = 0; i < entry.bytes; i++)
            reinterpret_cast<char *>(entry.to)[i] = static_cast<char>(entry.from >> 8 * i);
}

// [add] Pairs with the acquire in ferry_await_word(): the stream's earlier work is visible.
__device__ void add(const ferry_list_entry &entry)
{
    ferry_add_release_sys(reinterpret_cast<ferry_u64 *>(entry.to), entry.from);
}

// [signal] Pairs with the waiter's acquire, and [finished] with the proxy's.
__device__ void store(const ferry_list_entry &entry)
{
    if (entry.bytes == 8)
        asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(entry.to), "l"(entry.from) : "memory");
    else
        asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(entry.to),
                     "r"(static_cast<uint32_t>(entry.from))
                     : "memory");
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

__device__ ferry_crew column()
{
    return {blockIdx.y * FERRY_LIST_THREADS + threadIdx.x, gridDim.y * FERRY_LIST_THREADS};
}

// `next` is read only after a strided entry.
__device__ void run_entry(const ferry_list_entry entry, const ferry_list_entry &next, ferry_crew crew)
{
    if (entry.kind == FERRY_ENTRY_COPY)
        copy(entry, crew);
    else if (entry.kind == FERRY_ENTRY_STRIDED)
        copy_strided(entry, next, crew);
    else if (entry.kind == FERRY_ENTRY_VALUE && crew.member == 0)
        write_value(entry);
    else if (entry.kind == FERRY_ENTRY_ADD && crew.member == 0)
        add(entry);
}

__device__ void run_entry(const ferry_list_entry *entries, unsigned index)
{
    run_entry(entries[index], entries[index + 1], column());
}

// Each lane from `first` on has one of its three words.
__device__ ferry_list_entry share_entry(uint64_t word, int first)
{
    const uint64_t last = __shfl_sync(~0U, word, first + 2);
    ferry_list_entry entry = {__shfl_sync(~0U, word, first), __shfl_sync(~0U, word, first + 1), 0, 0};
    entry.bytes = last << 8 >> 8;
    entry.kind = last >> 56;
    return entry;
}

} // namespace

template <int capacity> struct List {
    ferry_list_entry entries[capacity];
};

extern "C" __global__ void __launch_bounds__(FERRY_LIST_THREADS)
    ferry_copy_short_list(const __grid_constant__ List<FERRY_SHORT_LIST> list)
{
    run_entry(list.entries, blockIdx.x);
}

extern "C" __global__ void __launch_bounds__(FERRY_LIST_THREADS)
    ferry_copy_long_list(const __grid_constant__ List<FERRY_LONG_LIST> list)
{
    run_entry(list.entries, blockIdx.x);
}

// A warp reads its entry and the next over PCIe at once. Shared memory might not fit beside a waiting kernel.
extern "C" __global__ void __launch_bounds__(FERRY_DESC_BUFFER_THREADS)
    ferry_copy_desc_buffer(const ferry_list_entry *desc_buffer, unsigned count)
{
    const unsigned index = blockIdx.x * FERRY_DESC_BUFFER_ENTRIES_OF_BLOCK + threadIdx.x / 32;
    const unsigned lane = threadIdx.x % 32;
    if (index >= count)
        return;
    const uint64_t *words = reinterpret_cast<const uint64_t *>(&desc_buffer[index]);
    const uint64_t word = lane < 3 * min(count - index, 2U) ? __ldcv(words + lane) : 0;
    run_entry(share_entry(word, 0), share_entry(word, 3), {lane, 32});
}

// Apart from the others, which would take half as many registers again with this in them. Code for a GPU
// without the instructions lacks it, since a newer GPU may run that code and would store nothing.
#if FERRY_HAS_MULTIMEM
extern "C" __global__ void __launch_bounds__(FERRY_LIST_THREADS)
    ferry_copy_spreading_list(const __grid_constant__ List<FERRY_LONG_LIST> list)
{
    if (list.entries[blockIdx.x].kind < FERRY_ENTRY_SPREAD_COPY) {
        run_entry(list.entries, blockIdx.x);
        return;
    }
    spread_entry(column(), &list.entries[blockIdx.x]);
    // The members read it through their own addresses, once the stream has reported.
    ferry_fence_aliases();
    __threadfence_system();
}
#endif

extern "C" __global__ void __launch_bounds__(FERRY_LIST_THREADS)
    ferry_copy_solo(const __grid_constant__ List<FERRY_SHORT_LIST> list, unsigned count)
{
    unsigned index = 0;
    for (; index < count && list.entries[index].kind != FERRY_ENTRY_STORE; index++)
        run_entry(list.entries, index);
    __syncthreads();
    for (; index < count && threadIdx.x == 0; index++)
        store(list.entries[index]);
}
