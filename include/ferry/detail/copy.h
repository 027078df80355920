/* Copying a range with several threads, each of which calls with the same arguments. */
#ifndef FERRY_DETAIL_COPY_H
#define FERRY_DETAIL_COPY_H

#include "platform.h"

typedef ferry_u64 __attribute__((may_alias)) ferry_any_word;

#ifdef FERRY_CUDA

/* `fresh` loads bypass the caches, and are for global memory only. */
template <bool fresh, typename Word> FERRY_GPU_FN Word ferry_copy_load(const Word *word)
{
    return fresh ? ferry_cuda_ldcv(word) : *word;
}

/* Several loads are in flight before the first store. */
template <bool fresh, typename Word>
FERRY_GPU_FN void ferry_copy_words(ferry_crew crew, Word *to, const Word *from, ferry_u64 count)
{
    const int depth = 4;
    const ferry_u64 step = crew.size;
    for (ferry_u64 first = crew.member; first < count; first += depth * step) {
        Word words[depth] = {};
#pragma unroll
        for (int i = 0; i < depth; i++)
            if (first + i * step < count)
                words[i] = ferry_copy_load<fresh>(from + first + i * step);
#pragma unroll
        for (int i = 0; i < depth; i++)
            if (first + i * step < count)
                to[first + i * step] = words[i];
    }
}

/* The two addresses are aligned alike, so all but the ends goes in whole words. */
template <bool fresh, typename Word>
FERRY_GPU_FN void ferry_copy_range(ferry_crew crew, char *to, const char *from, ferry_u64 bytes)
{
    const ferry_u64 unaligned = (0 - (ferry_u64)to) % sizeof(Word);
    const ferry_u64 head = unaligned < bytes ? unaligned : bytes;
    const ferry_u64 tail = (bytes - head) % sizeof(Word);
    ferry_copy_words<fresh>(crew, (Word *)(to + head), (const Word *)(from + head),
                            (bytes - head) / sizeof(Word));
    for (ferry_u64 i = crew.member; i < head + tail; i += crew.size) {
        const ferry_u64 at = i < head ? i : bytes - tail + i - head;
        to[at] = ferry_copy_load<fresh>(from + at);
    }
}

template <bool fresh>
FERRY_GPU_FN void ferry_copy_together(ferry_crew crew, char *to, const char *from, ferry_u64 bytes)
{
    const ferry_u64 difference = (ferry_u64)to ^ (ferry_u64)from;
    if (difference % 16 == 0)
        ferry_copy_range<fresh, ferry_cuda_uint4>(crew, to, from, bytes);
    else if (difference % 4 == 0)
        ferry_copy_range<fresh, unsigned>(crew, to, from, bytes);
    else
        ferry_copy_words<fresh>(crew, to, from, bytes);
}

/* As ferry_copy_words() for less than 2 GiB, in fewer registers. */
template <typename Word>
FERRY_GPU_FN void ferry_copy_few(ferry_crew crew, ferry_u64 to, ferry_u64 from, ferry_u32 bytes)
{
    const int depth = 4;
    const int step = (int)(crew.size * sizeof(Word));
    const int first = (int)(crew.member * sizeof(Word));
    int left = (int)bytes - first;
    to += first;
    from += first;
    FERRY_NO_UNROLL
    for (; left > 0; left -= depth * step) {
        Word words[depth] = {};
#pragma unroll
        for (int i = 0; i < depth; i++, from += step)
            if (left > i * step)
                words[i] = *(const Word *)ferry_global(from);
#pragma unroll
        for (int i = 0; i < depth; i++, to += step)
            if (left > i * step)
                *(Word *)ferry_global(to) = words[i];
    }
}

/*
 * A lone thread's copy of a multiple of 64 bytes, between addresses that are multiples of 16. Its registers
 * hold few loads. So it first loads a word of each 32-byte sector, which brings them all to L1 in one trip.
 */
FERRY_GPU_FN void ferry_copy_alone(ferry_u64 to, ferry_u64 from, int bytes)
{
    const int sectors = 16;
    FERRY_NO_UNROLL
    for (int done = 0; done < bytes; done += 64, to += 64, from += 64) {
        if (done % (sectors * 32) == 0 && bytes - done > 64) {
            ferry_u32 mix = 0;
#pragma unroll
            for (int i = 0; i < sectors; i += 2)
                if (bytes - done > i * 32)
                    mix ^= *(const ferry_u32 *)ferry_global(from + i * 32) ^
                           *(const ferry_u32 *)ferry_global(from + i * 32 + 32);
            /* Without a use, the compiler would drop the loads. */
            if (mix == 0x9e3779b9)
                ferry_cuda_nanosleep(0);
        }
        const ferry_cuda_uint4 *source = (const ferry_cuda_uint4 *)ferry_global(from);
        ferry_cuda_uint4 *target = (ferry_cuda_uint4 *)ferry_global(to);
        const ferry_cuda_uint4 words[] = {source[0], source[1], source[2], source[3]};
#pragma unroll
        for (int i = 0; i < 4; i++)
            target[i] = words[i];
    }
}

/* For the ends of a copy, or for all of one whose addresses differ modulo 16. */
FERRY_RARE_GPU_FN void ferry_copy_unaligned(ferry_crew crew, ferry_u64 to, ferry_u64 from, ferry_u32 bytes)
{
    if (((ferry_u32)to | (ferry_u32)from | bytes) % 4 == 0)
        ferry_copy_few<unsigned>(crew, to, from, bytes);
    else
        ferry_copy_few<char>(crew, to, from, bytes);
}

FERRY_GPU_FN ferry_crew ferry_crew_of_block(void)
{
    const ferry_crew crew = {ferry_cuda_thread(x) +
                                 ferry_cuda_threads(x) *
                                     (ferry_cuda_thread(y) + ferry_cuda_threads(y) * ferry_cuda_thread(z)),
                             ferry_cuda_threads(x) * ferry_cuda_threads(y) * ferry_cuda_threads(z)};
    return crew;
}

#endif

/* Checks a copy of `bytes` at `own`, which take `room` bytes at `offset` in the peer's memory. */
FERRY_FN int ferry_copy_check(const ferry_memory_port *port, ferry_crew crew, const void *own,
                              ferry_u64 bytes, ferry_u64 offset, ferry_u64 room)
{
    if (port->key != FERRY_PORT_KEY(FERRY_THIS_SIDE))
        return FERRY_ERR_PORT;
    const bool fits = offset <= port->peer.bytes && room <= port->peer.bytes - offset;
    return fits && crew.member < crew.size && (own || bytes == 0) ? FERRY_OK : FERRY_ERR_ARGUMENT;
}

FERRY_FN void ferry_copy_share(ferry_crew crew, void *to, const void *from, ferry_u64 bytes)
{
#ifdef __CUDA_ARCH__
    ferry_copy_together<false>(crew, (char *)to, (const char *)from, bytes);
#else /* CPU threads are fastest if each copies one contiguous part. */
    const ferry_u64 share = (bytes / crew.size + 64) / 64 * 64;
    const ferry_u64 first = share * crew.member;
    if (first < bytes)
        __builtin_memmove((char *)to + first, (const char *)from + first,
                          bytes - first < share ? bytes - first : share);
#endif
}

/* The copy of the direct path. Both addresses are in global memory. */
FERRY_FN void ferry_copy_short(ferry_crew crew, ferry_u64 to, ferry_u64 from, ferry_u32 bytes)
{
#ifdef __CUDA_ARCH__
    if (bytes == 8 && ((ferry_u32)to | (ferry_u32)from) % 8 == 0) {
        if (crew.member == 0)
            *(ferry_any_word *)ferry_global(to) = *(const ferry_any_word *)ferry_global(from);
        return;
    }
    const ferry_u32 head =
        ((ferry_u32)to ^ (ferry_u32)from) % 16 ? bytes : ferry_cuda_min((0 - (ferry_u32)to) % 16, bytes);
    if (head > 0)
        ferry_copy_unaligned(crew, to, from, head);
    to += head, from += head, bytes -= head;
    const ferry_u32 tail = bytes % 16;
    bytes -= tail;
    if (tail > 0)
        ferry_copy_unaligned(crew, to + bytes, from + bytes, tail);
    if (crew.size == 1) {
        const ferry_u32 rest = bytes % 64;
        ferry_copy_alone(to + rest, from + rest, (int)(bytes - rest));
        bytes = rest;
    }
    ferry_copy_few<ferry_cuda_uint4>(crew, to, from, bytes);
#else /* A get of an aligned word is one load, so that it can poll. */
    if (bytes != 8 || (to | from) % 8 != 0)
        ferry_copy_share(crew, ferry_global(to), ferry_global(from), bytes);
    else if (crew.member == 0)
        ferry_store_sys((ferry_u64 *)ferry_global(to),
                        ferry_acquire_sys((const ferry_u64 *)ferry_global(from)));
#endif
}

/* Stores the low `bytes` of `value`, and an aligned 32-bit word in one piece. */
FERRY_FN void ferry_store_bytes(char *to, ferry_u64 value, ferry_u32 bytes)
{
    typedef volatile ferry_u32 __attribute__((may_alias)) half_word;
    if (bytes == 4 && (ferry_u64)to % 4 == 0) {
        *(half_word *)to = (ferry_u32)value;
        return;
    }
    FERRY_NO_UNROLL
    for (ferry_u32 i = 0; i < bytes; i++)
        to[i] = (char)(value >> 8 * i);
}

/* Loads the first 8 of `bytes`, or all if there are fewer, at any alignment. */
FERRY_FN ferry_u64 ferry_word_of_bytes(const char *from, ferry_u64 bytes)
{
    ferry_u64 word = 0;
    if (bytes >= 8 && (ferry_u64)from % 8 == 0)
        return *(const ferry_any_word *)from;
    for (unsigned i = 0; i < 8 && i < bytes; i++)
        word |= (ferry_u64)(unsigned char)from[i] << 8 * i;
    return word;
}

FERRY_FN void ferry_word_to_bytes(char *to, ferry_u64 word, ferry_u64 bytes)
{
    if (bytes >= 8 && (ferry_u64)to % 8 == 0)
        *(ferry_any_word *)to = word;
    else
        for (unsigned i = 0; i < 8 && i < bytes; i++)
            to[i] = (char)(word >> 8 * i);
}

#endif
