/*
 * A waiting kernel makes its rank's overdue copies, because the driver may be holding them back for this very
 * kernel. This is in every kernel that waits, so it is written to be small, and only fast enough.
 */
#ifndef FERRY_DETAIL_ASSIST_H
#define FERRY_DETAIL_ASSIST_H

#include "copy_queue.h"
#include "multimem.h"

#ifdef FERRY_CUDA

/* An add or a drain. */
FERRY_GPU_FN void ferry_run_atomic_entry(const ferry_copy_entry &entry)
{
    ferry_u64 *word = (ferry_u64 *)ferry_global(entry.to);
    if (entry.form.kind == FERRY_ENTRY_ADD) {
        ferry_add_release_sys(word, entry.from); /* [add] */
        return;
    }
    ferry_cuda_atomic_or((unsigned long long *)word, 1ULL << 63);
    while ((ferry_u32)ferry_acquire_gpu(word) != 0) /* [left] */
        continue;
}

/* For a thread, or a warp whose first lane has seen the batch complete. */
FERRY_GPU_FN void ferry_send_batch_signals(const ferry_batch_header &header, const ferry_copy_entry *entries,
                                           ferry_crew crew)
{
    const ferry_copy_entry *signals = entries + header.entries;
    FERRY_NO_UNROLL
    for (ferry_u32 i = 0; header.has_adds && crew.member == 0 && i < header.signals; i++)
        if (signals[i].form.kind == FERRY_ENTRY_ADD)
            ferry_add_release_sys((ferry_u64 *)signals[i].to, signals[i].from); /* [add] */
    if (crew.size > 1)
        ferry_cuda_syncwarp(~0U);
    if (crew.member < header.signals)
        ferry_fence_release_sys(); /* [signal] */
    FERRY_NO_UNROLL
    for (ferry_u32 i = crew.member; i < header.signals; i += crew.size)
        if (signals[i].form.kind == FERRY_ENTRY_VALUE)
            ferry_store_sys((ferry_u64 *)signals[i].to, signals[i].from);
}

#endif

#ifdef __CUDA_ARCH__

/*
 * Copies a few bytes, and returns how many. An aligned word is never torn. A multicast address takes no store
 * that is narrower than a word.
 */
FERRY_GPU_FN ferry_u32 ferry_assist_step(char *to, const char *from, ferry_u32 left, bool is_multicast)
{
    const ferry_u32 low = (ferry_u32)(ferry_u64)to | (ferry_u32)(ferry_u64)from;
    if (low % 16 == 0 && left >= 32 && !is_multicast) {
        asm volatile("prefetch.global.L1 [%0 + 1024];" ::"l"(from));
        const ferry_cuda_uint4 first = ((const ferry_cuda_uint4 *)from)[0],
                               second = ((const ferry_cuda_uint4 *)from)[1];
        ((ferry_cuda_uint4 *)to)[0] = first, ((ferry_cuda_uint4 *)to)[1] = second;
        return 32;
    }
    if (low % 8 == 0 && left >= 8) {
        const ferry_u64 word = *(const ferry_u64 *)from;
        if (!is_multicast || !ferry_multimem_store_word(to, word, true))
            ferry_store_sys((ferry_u64 *)to, word);
        return 8;
    }
    const bool is_word = low % 4 == 0 && left >= 4;
    const ferry_u32 value = is_word ? *(const ferry_u32 *)from : *(const unsigned char *)from;
    const ferry_u32 shift = 8 * ((ferry_u32)(ferry_u64)to % 4);
    if (is_multicast)
        (void)ferry_multimem_store_bits(to - shift / 8, value << shift, is_word ? ~0U : 0xffU << shift);
    else if (is_word)
        *(volatile ferry_u32 *)to = value;
    else
        *to = (char)value;
    return is_word ? 4 : 1;
}

/* Its loads follow the acquires of the claim, so they may use the caches. */
FERRY_GPU_FN void ferry_assist_entry(const ferry_copy_entry *entry, ferry_u32 index)
{
    const bool is_multicast = FERRY_HAS_MULTIMEM && entry->form.is_multicast;
    ferry_copy_piece piece = ferry_piece_of_entry(entry, index);
    if (entry->form.kind == FERRY_ENTRY_VALUE)
        piece.from = (ferry_u64)&entry->from;
    FERRY_NO_UNROLL
    for (;;) {
        FERRY_NO_UNROLL
        while (piece.bytes > 0) {
            const ferry_u32 step = ferry_assist_step(ferry_global(piece.to), ferry_global(piece.from),
                                                     piece.bytes, is_multicast);
            piece.to += step, piece.from += step, piece.bytes -= step;
        }
        if (--piece.blocks == 0)
            break;
        piece.bytes = entry->bytes;
        piece.to += entry[1].to - piece.bytes;
        piece.from += entry[1].from - piece.bytes;
    }
    if (is_multicast) {
        ferry_fence_aliases();
        ferry_fence_sys();
    }
}

/*
 * Does a few pieces, so that the caller soon sees whether its own wait is over. Whatever it keeps in a
 * register costs every kernel that waits one more, so it reads the batch again after each copy.
 */
FERRY_RARE_GPU_FN void ferry_assist_queue(ferry_u64 address)
{
    enum { MOST_PIECES = 8 };
    ferry_copy_queue *queue = (ferry_copy_queue *)ferry_global(address);
    FERRY_NO_UNROLL
    for (int i = 0; i < MOST_PIECES; i++) {
        ferry_u32 piece;
        const ferry_batch *batch = ferry_claim_piece(queue, queue->claims, FERRY_HAS_MULTIMEM, &piece);
        if (!batch)
            return;
        const ferry_copy_entry *entry = ferry_entry_of_piece(batch->entries, batch->header.entries, piece);
        if (batch->header.entries > 0 && entry->form.kind > FERRY_ENTRY_VALUE)
            ferry_run_atomic_entry(*entry);
        else if (batch->header.entries > 0)
            ferry_assist_entry(entry, piece - entry->form.first_piece);
        /* Once this piece is counted, another thread may finish the batch. */
        if (ferry_pieces_complete(queue->claims, 1, batch->header.pieces)) {
            ferry_send_batch_signals(batch->header, batch->entries, ferry_crew{0, 1});
            ferry_batch_report(queue, queue->claims, batch->header.number, batch->header.turn, false);
        }
    }
}

#endif

/* The queue that waiting kernels should serve, or 0. It costs one read over PCIe. A CPU thread cannot help.
 */
FERRY_FN ferry_u64 ferry_overdue_queue(const struct ferry_lookout *lookout)
{
    return FERRY_THIS_SIDE == FERRY_SIDE_KERNEL && lookout ? ferry_load_sys(&lookout->overdue_queue) : 0;
}

/* ptxas gives the call registers that no caller has live, so callers should hold as little as they can. */
FERRY_FN void ferry_assist(ferry_u64 overdue_queue)
{
#ifdef __CUDA_ARCH__
    if (!FERRY_USUALLY(overdue_queue == 0))
        ferry_assist_queue(overdue_queue);
#endif
    (void)overdue_queue;
}

/* For calls that do not wait, but that a kernel may repeat. Most of the time it spares them that read. */
FERRY_FN void ferry_assist_sometimes(const struct ferry_lookout *lookout)
{
    if (FERRY_THIS_SIDE == FERRY_SIDE_KERNEL && (ferry_now_ns() >> 14) % 4 == 0)
        ferry_assist(ferry_overdue_queue(lookout));
}

#endif
