/* A launch of the copy kernel, which runs one batch of <ferry/detail/copy_queue.h>. The mock driver shares
 * it. */
#ifndef FERRY_DEVICE_COPY_LAUNCH_H
#define FERRY_DEVICE_COPY_LAUNCH_H

#include <ferry/detail/copy_queue.h>

enum {
    /* Entries and signals that are passed by value, and so are not read over PCIe. */
    FERRY_LONG_LAUNCH = 168, /* what fits in a kernel's 4 KiB of arguments */
    FERRY_SHORT_LAUNCH = 6,  /* a launch takes longer the more arguments it has */
    FERRY_SINGLE_LAUNCH = 2,
    FERRY_COPY_THREADS = 256,
    FERRY_COPY_MOST_BLOCKS = 2048,
    /* A longer batch has only short entries, which a warp each reads from the queue. */
    FERRY_COPY_WARPS = 4,
};

struct ferry_launch_header {
    struct ferry_batch_header batch;
    struct ferry_copy_queue *queue;
    struct ferry_claims *claims;
    ferry_u64 number; /* among the launches */
};

/* A kernel takes as many of the entries as its form has room for. */
struct ferry_copy_launch {
    struct ferry_launch_header header;
    struct ferry_copy_entry entries[FERRY_LONG_LAUNCH];
};

/* In a long batch a block has several pieces, so that it spends less of its time on claiming and counting. */
FERRY_FN ferry_u32 ferry_copy_blocks(ferry_u32 pieces)
{
    const ferry_u32 each = (pieces - 1) / FERRY_COPY_MOST_BLOCKS + 1;
    return (pieces - 1) / (each < 4 ? each : 4) + 1;
}

FERRY_FN bool ferry_launch_is_single(const struct ferry_copy_launch *launch)
{
    const struct ferry_batch_header *batch = &launch->header.batch;
    const struct ferry_copy_entry *entry = launch->entries;
    return batch->entries == 1 && batch->signals <= 1 && !batch->has_adds && !batch->has_multicast &&
           batch->pieces <= FERRY_COPY_MOST_BLOCKS && entry->form.kind == FERRY_ENTRY_COPY &&
           (entry->to | entry->from | entry->bytes) % 16 == 0;
}

#define FERRY_LAUNCH_IS_NEEDLESS (~0U)
#define FERRY_LAUNCH_IS_EARLY (~1U)

/*
 * Claims the rest of the batch for the launch, and returns the first piece of that. Every block of the launch
 * gets the same answer while there is work left. An early one tries again: the batch before is nearly done.
 */
FERRY_FN ferry_u32 ferry_claim_rest(const struct ferry_launch_header *launch)
{
    struct ferry_copy_queue *queue = launch->queue;
    const ferry_u64 usual = ferry_claim_of_turn(launch->batch.turn);
    /* [turn] The usual case takes one trip to L2. */
    const ferry_u64 claim =
        ferry_cas_acquire_gpu(&launch->claims->claim, usual, usual | FERRY_CLAIM_LAUNCHED);
    if (FERRY_USUALLY(claim == usual))
        return 0;
    const bool has_turn = ferry_claim_is_of_turn(claim, launch->batch.turn);
    if (has_turn && claim & FERRY_CLAIM_LAUNCHED)
        return ferry_claimed_pieces(claim);
    if (claim & FERRY_CLAIM_ASK && ferry_is_withdrawn(queue, &queue->started, launch->number + 1,
                                                      &queue->withdrawn_launches, launch->number))
        return FERRY_LAUNCH_IS_NEEDLESS;
    /* Once the copy thread has given up, the batch before may never finish. */
    if (!has_turn)
        return ferry_load_sys(&queue->finished) > launch->batch.number ||
                       ferry_load_sys(&queue->withdrawn_launches) > launch->number
                   ? FERRY_LAUNCH_IS_NEEDLESS
                   : FERRY_LAUNCH_IS_EARLY;
    const ferry_u64 launched = claim | FERRY_CLAIM_LAUNCHED;
    const ferry_u64 found = ferry_cas_gpu(&launch->claims->claim, claim, launched);
    return found == claim || found == launched ? ferry_claimed_pieces(claim) : FERRY_LAUNCH_IS_EARLY;
}

#endif
