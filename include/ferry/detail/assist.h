/*
 * A waiting kernel makes its rank's overdue copies, because the driver may be holding them back for this very
 * kernel. This is in every kernel that waits, so it is written to be small, and only fast enough.
 */
#ifndef FERRY_DETAIL_ASSIST_H
#define FERRY_DETAIL_ASSIST_H

#include "copy_queue.h"
#include "multimem.h"

#ifdef __CUDACC__

/* An entry that is no copy. An aligned word is never torn. */
static __device__ __forceinline__ void ferry_run_word_entry(const ferry_copy_entry &entry)
{
    ferry_u64 *word = (ferry_u64 *)entry.to;
    if (entry.kind == FERRY_ENTRY_ADD) {
        ferry_add_release_sys(word, entry.from); /* [add] */
    } else if (entry.kind == FERRY_ENTRY_DRAIN) {
        atomicOr((unsigned long long *)word, 1ULL << 63);
        while ((ferry_u32)ferry_acquire_gpu(word) != 0)
            continue;
    } else if (entry.bytes == 8 && entry.to % 8 == 0) {
        ferry_store_sys(word, entry.from);
    } else if (entry.bytes == 4 && entry.to % 4 == 0) {
        *(volatile ferry_u32 *)word = (ferry_u32)entry.from;
    } else {
#pragma unroll 1
        for (ferry_u32 i = 0; i < (ferry_u32)entry.bytes; i++)
            ((char *)word)[i] = (char)(entry.from >> 8 * i);
    }
}

/* For a thread, or a warp whose first lane has seen the batch complete. */
static __device__ __forceinline__ void
ferry_send_batch_signals(const ferry_batch_header &header, const ferry_copy_entry *entries, ferry_crew crew)
{
    if (header.add_to && crew.member == 0)
        ferry_add_release_sys((ferry_u64 *)header.add_to, header.add_amount); /* [add] */
    if (crew.size > 1)
        __syncwarp();
    if (crew.member < header.signals)
        ferry_fence_sys(); /* [signal] */
#pragma unroll 1
    for (ferry_u32 i = header.entries + crew.member; i < header.entries + header.signals; i += crew.size)
        ferry_store_sys((ferry_u64 *)entries[i].to, entries[i].from);
}

#endif

#ifdef __CUDA_ARCH__

/* The loads bypass the caches' copies of host memory, which the CPU may have changed. */
static __device__ __forceinline__ void ferry_assist_copy(ferry_u64 to, ferry_u64 from, ferry_u32 bytes)
{
    const ferry_u64 end = to + bytes;
#pragma unroll 1
    for (ferry_u32 step; to != end; to += step, from += step) {
        const ferry_u32 low = (ferry_u32)(to | from), left = (ferry_u32)(end - to);
        step = low % 16 == 0 && left >= 48 ? 48 : low % 4 == 0 && left >= 4 ? 4 : 1;
        if (step == 48) {
            asm volatile("prefetch.global.L2 [%0];" ::"l"(left > 1024 ? from + 1024 : from));
            const uint4 *source = (const uint4 *)from;
            const uint4 first = __ldcv(source), second = __ldcv(source + 1), third = __ldcv(source + 2);
            ((uint4 *)to)[0] = first, ((uint4 *)to)[1] = second, ((uint4 *)to)[2] = third;
        } else if (step == 4) {
            *(ferry_u32 *)to = __ldcv((const ferry_u32 *)from);
        } else {
            *(char *)to = __ldcv((const char *)from);
        }
    }
}

/* The same to a multicast address, whose narrowest store is an aligned word. `from` may be the value. */
static __device__ __forceinline__ void ferry_assist_multicast(ferry_u64 to, ferry_u64 from, ferry_u32 bytes,
                                                              bool is_value)
{
    ferry_u32 word = 0, mask = 0;
    if (is_value && bytes == 8 && to % 8 == 0 && ferry_multimem_store_word((char *)to, from, true))
        return;
#pragma unroll 1
    for (ferry_u32 i = 0; i < bytes; i++, to++) {
        const ferry_u32 shift = 8 * ((ferry_u32)to % 4);
        word |= (is_value ? (ferry_u32)(from >> 8 * i) & 0xff : __ldcv((const unsigned char *)from + i))
                << shift;
        mask |= 0xffU << shift;
        if ((shift == 24 || i + 1 == bytes) && ferry_multimem_store_bits((char *)(to / 4 * 4), word, mask))
            word = mask = 0;
    }
}

static __device__ __forceinline__ void ferry_assist_piece(const ferry_batch *batch, ferry_u32 index)
{
    const ferry_copy_entry *entry = ferry_entry_of_piece(batch->entries, batch->header.entries, index);
    const bool is_multicast = FERRY_HAS_MULTIMEM && entry->is_multicast;
    if (entry->kind > FERRY_ENTRY_STRIDED && !is_multicast) {
        ferry_run_word_entry(*entry);
        return;
    }
    ferry_copy_piece piece = ferry_piece_of_entry(entry, index - entry->first_piece);
#pragma unroll 1
    for (;; piece.to += entry[1].to, piece.from += entry[1].from) {
        if (is_multicast)
            ferry_assist_multicast(piece.to, piece.from, piece.bytes, entry->kind == FERRY_ENTRY_VALUE);
        else
            ferry_assist_copy(piece.to, piece.from, piece.bytes);
        if (--piece.blocks == 0)
            break;
    }
    if (is_multicast) {
        ferry_fence_aliases();
        ferry_fence_sys();
    }
}

/* Does a few pieces, so that the caller soon sees whether its own wait is over. */
static __device__ __noinline__ void ferry_assist_queue(ferry_copy_queue *queue)
{
    enum { MOST_PIECES = 8 };
#pragma unroll 1
    for (int i = 0; i < MOST_PIECES; i++) {
        ferry_u32 piece;
        const ferry_batch *batch = ferry_claim_piece(queue, queue->claims, FERRY_HAS_MULTIMEM, &piece);
        if (!batch)
            return;
        /* Once this piece is counted, another thread may finish the batch. */
        const ferry_u32 pieces = batch->header.pieces;
        if (batch->header.entries > 0)
            ferry_assist_piece(batch, piece);
        if (ferry_pieces_complete(queue->claims, 1, pieces)) {
            ferry_send_batch_signals(batch->header, batch->entries, ferry_crew{0, 1});
            ferry_batch_report(queue, queue->claims, batch->header.number, batch->header.turn, false);
        }
    }
}

#endif

/* For waits to call now and then. It costs one read over PCIe. A CPU thread cannot help. */
FERRY_FN void ferry_assist(const struct ferry_lookout *lookout)
{
#ifdef __CUDA_ARCH__
    const ferry_u64 queue = lookout ? ferry_load_sys(&lookout->overdue_queue) : 0;
    if (queue != 0)
        ferry_assist_queue((ferry_copy_queue *)queue);
#endif
    (void)lookout;
}

/* For calls that do not wait, but that a kernel may repeat. Most of the time it spares them that read. */
FERRY_FN void ferry_assist_sometimes(const struct ferry_lookout *lookout)
{
    if (FERRY_THIS_SIDE == FERRY_SIDE_KERNEL && (ferry_now_ns() >> 14) % 4 == 0)
        ferry_assist(lookout);
}

FERRY_FN void ferry_port_assist(const ferry_port *port)
{
    ferry_assist_sometimes(port->lookout);
}

#endif
