/*
 * The copy queue: batches of copies that the proxy has written to pinned memory, and that any thread of this
 * rank's GPU may claim. test/model/claim.pml models the claims.
 *
 * A batch is cut into pieces. Usually a launch of the copy kernel claims them all at once. While that launch
 * is overdue, waiting kernels claim them one by one, and the launch gets what they have left. Whoever
 * completes the last piece sends the batch's signals, reports it, and gives the next batch its turn.
 */
#ifndef FERRY_DETAIL_COPY_QUEUE_H
#define FERRY_DETAIL_COPY_QUEUE_H

#include "platform.h"

enum ferry_entry_kind {
    FERRY_ENTRY_COPY,
    FERRY_ENTRY_STRIDED, /* the next entry has its two strides, and the number of blocks as its `bytes` */
    FERRY_ENTRY_VALUE,   /* writes the low `bytes` of `from` */
    FERRY_ENTRY_ADD,     /* adds `from` to a word */
    FERRY_ENTRY_DRAIN,   /* sets a word's top bit, and waits until its low half is zero */
};

struct ferry_entry_form {
    ferry_u32 kind : 3;
    ferry_u32 log_bytes : 5; /* rounded up */
    ferry_u32 is_multicast : 1;
    ferry_u32 takes_stream_store : 1; /* for the host */
    ferry_u32 first_piece : 22;
};

/* It is small, since a launch has room for 4 KiB of them. */
struct ferry_copy_entry {
    ferry_u64 to, from;
    ferry_u32 bytes;
    struct ferry_entry_form form;
};

enum {
    FERRY_PIECE_SHIFT = 14,
    FERRY_PIECE_BYTES = 1 << FERRY_PIECE_SHIFT,
    FERRY_BATCH_ENTRIES = 1024,
    FERRY_BATCH_SIGNALS = 128,
    FERRY_QUEUE_BATCHES = 16,
};

/* Its entries run in no order. Its signals lie after them and follow them: adds in turn, and then values. */
struct ferry_batch_header {
    ferry_u64 number;
    ferry_u32 turn;   /* among the batches that kernels may claim */
    ferry_u32 pieces; /* at least one */
    ferry_u32 entries, signals;
    bool has_multicast, has_adds;
};

struct ferry_batch {
    struct ferry_batch_header header;
    struct ferry_copy_entry entries[FERRY_BATCH_ENTRIES + FERRY_BATCH_SIGNALS];
};

/*
 * In GPU memory. From its lowest bit, `claim` has the pieces that waiting kernels have claimed, whether a
 * launch has claimed the rest, whose turn it is, and a byte that makes launches ask the host first.
 */
struct ferry_claims {
    ferry_u64 claim;
    ferry_u64 done; /* pieces */
};

#define FERRY_CLAIM_LAUNCHED ((ferry_u64)1 << 24)
#define FERRY_CLAIM_ASK ((ferry_u64)1 << 56)

FERRY_FN ferry_u64 ferry_claim_of_turn(ferry_u32 turn)
{
    return (ferry_u64)(turn << 1) << 24;
}

FERRY_FN ferry_u32 ferry_claimed_pieces(ferry_u64 claim)
{
    return (ferry_u32)(claim % FERRY_CLAIM_LAUNCHED);
}

FERRY_FN bool ferry_claim_is_of_turn(ferry_u64 claim, ferry_u32 turn)
{
    return ((ferry_u32)(claim >> 24) ^ turn << 1) >> 1 == 0;
}

/* In pinned memory. Each group has a cache line. */
struct ferry_copy_queue {
    /* The proxy's. */
    struct ferry_claims *claims;
    ferry_u64 overdue; /* 0, or ferry_overdue_of() the batch that waiting kernels should claim */

    /* The kernels'. */
    __attribute__((aligned(64))) ferry_u64 finished; /* the number of the last batch, plus 1 */
    ferry_u64 started;                               /* likewise, of the last launch */
    ferry_u64 assisted;                              /* not 0, and new for each piece of a waiting kernel */

    /* The copy thread's, for handing a batch to the copy engine. */
    __attribute__((aligned(64))) ferry_u64 is_deciding;
    ferry_u64 withdrawn_batches, withdrawn_launches; /* those with lower numbers must do nothing */

    struct ferry_batch batches[FERRY_QUEUE_BATCHES];
};

/*
 * All that a claim depends on is in this one word. The batch's own header will not do: its place may hold a
 * longer batch as soon as it is reported, while `claim` is still of its turn.
 */
FERRY_FN ferry_u64 ferry_overdue_of(const struct ferry_batch_header *header)
{
    return (ferry_u64)header->turn << 32 | header->pieces << 8 | header->number % FERRY_QUEUE_BATCHES;
}

/*
 * PCIe gives the GPU and the host no common atomic, so they settle who runs a batch as in Dekker's algorithm.
 * The caller stores `mark`, and learns whether `number` is withdrawn. If not, the host will see the mark.
 */
FERRY_FN bool ferry_is_withdrawn(struct ferry_copy_queue *queue, ferry_u64 *mark, ferry_u64 value,
                                 const ferry_u64 *withdrawn, ferry_u64 number)
{
    /* [decided] Pairs with the release in the copy thread's withdraw(). */
    for (ferry_u64 is_deciding = ferry_store_then_load_sys(mark, value, &queue->is_deciding); is_deciding;)
        is_deciding = ferry_acquire_sys(&queue->is_deciding);
    return ferry_load_sys(withdrawn) > number;
}

/* Returns whether the batch is complete with these pieces. [piece] It pairs with itself. */
FERRY_FN bool ferry_pieces_complete(struct ferry_claims *claims, ferry_u32 count, ferry_u32 pieces)
{
    return ferry_add_acq_rel_gpu(&claims->done, count) + count == pieces;
}

/* After the batch's signals. Only a launch may end the asking: it knows that no withdrawn one is left. */
FERRY_FN void ferry_batch_report(struct ferry_copy_queue *queue, struct ferry_claims *claims,
                                 ferry_u64 number, ferry_u32 turn, bool is_launch)
{
    ferry_store_gpu(&claims->done, 0);
    /* [finished] Pairs with the acquire in ferry_copy_queue_finished(), and [turn] with those of `claim`. */
    ferry_fence_release_sys();
    ferry_store_sys(&queue->finished, number + 1);
    /* The next batch's report must not pass this one. After a launch, the stream and the host see to that. */
    if (is_launch)
        ferry_store_gpu(&claims->claim, ferry_claim_of_turn(turn + 1));
    else
        ferry_release_gpu(&claims->claim, ferry_claim_of_turn(turn + 1) | FERRY_CLAIM_ASK);
}

/* For a waiting kernel: claims a piece of the overdue batch, and returns that batch. NULL if it gets none. */
FERRY_FN const struct ferry_batch *ferry_claim_piece(struct ferry_copy_queue *queue,
                                                     struct ferry_claims *claims, bool can_multicast,
                                                     ferry_u32 *piece)
{
    /* [overdue] Pairs with the proxy's release: the batch is written, and all before it have finished. */
    const ferry_u64 overdue = ferry_acquire_sys(&queue->overdue);
    const struct ferry_batch *batch = &queue->batches[overdue % FERRY_QUEUE_BATCHES];
    const ferry_u64 number = batch->header.number;
    const ferry_u64 claim = ferry_acquire_gpu(&claims->claim); /* [turn] */
    *piece = ferry_claimed_pieces(claim);
    /* Until the swap has succeeded, the batch may have finished, and its place may hold another. */
    if (!ferry_claim_is_of_turn(claim, (ferry_u32)(overdue >> 32)) || claim & FERRY_CLAIM_LAUNCHED ||
        *piece >= (ferry_u32)overdue >> 8 || (batch->header.has_multicast && !can_multicast) ||
        ferry_cas_gpu(&claims->claim, claim, claim + 1) != claim ||
        ferry_is_withdrawn(queue, &queue->assisted, claim + 1, &queue->withdrawn_batches, number))
        return 0;
    return batch;
}

/* The entry that a piece is of. There is at least one. */
FERRY_FN const struct ferry_copy_entry *ferry_entry_of_piece(const struct ferry_copy_entry *entries,
                                                             ferry_u32 count, ferry_u32 piece)
{
    ferry_u32 low = 0;
    while (count > 1) {
        const ferry_u32 half = count / 2;
        low += entries[low + half].form.first_piece <= piece ? half : 0;
        count -= half;
    }
    return &entries[low];
}

/* A piece of a copy: part of one block, or several whole blocks. It may have none. */
struct ferry_copy_piece {
    ferry_u64 to, from;
    ferry_u32 bytes, blocks;
};

/* Powers of two spare the kernels a division. An entry has at most 1 GiB, and twice that once rounded up. */
FERRY_FN struct ferry_copy_piece ferry_piece_of_entry(const struct ferry_copy_entry *entry, ferry_u32 index)
{
    const bool is_strided = entry->form.kind == FERRY_ENTRY_STRIDED;
    const ferry_u32 log_bytes = entry->form.log_bytes;
    const ferry_u32 packed = index << FERRY_PIECE_SHIFT;
    const ferry_u32 block = packed >> log_bytes;
    const ferry_u32 within = packed - (block << log_bytes);
    const ferry_u32 left = entry->bytes > within ? entry->bytes - within : 0;
    const ferry_u32 most = log_bytes < FERRY_PIECE_SHIFT ? (ferry_u32)FERRY_PIECE_BYTES >> log_bytes : 1;
    struct ferry_copy_piece piece = {entry->to + within, entry->from + within,
                                     left < FERRY_PIECE_BYTES ? left : (ferry_u32)FERRY_PIECE_BYTES, 1};
    if (is_strided) {
        const ferry_u32 blocks = entry[1].bytes - block;
        piece.to += block * entry[1].to;
        piece.from += block * entry[1].from;
        piece.blocks = blocks < most ? blocks : most;
    }
    return piece;
}

#endif
