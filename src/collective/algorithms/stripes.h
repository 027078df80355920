/*
 * Copying a striped record (rings.h) with several blocks. At each end, channel 0 takes the record as it does
 * any other, hands it over to the channels of its stripes, and goes on once they have all finished. A stripe
 * counts its own chunks with the same stripe at the other end.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_STRIPES_H
#define FERRY_COLLECTIVE_ALGORITHMS_STRIPES_H

#include "p2p_places.h"

/* What the channels of one end of a FIFO tell each other. */
struct handover {
    /* From the top: the transfer's tag, its record's line, and its unfinished stripes. One word needs no
     * fence. */
    uint64_t record;
    uint64_t is_dropped; /* one of the channels has given up, so the others must not wait for it */
};

enum { HANDOVER_LINE = 1 << 8 };

BLOCK_FN struct handover *handover_of(const struct ferry_exchange_args *args,
                                      const struct ferry_p2p_channel *chan)
{
    const uint32_t row = (uint32_t)chan->transfer.member * FERRY_P2P_WORDS + FERRY_P2P_HANDOVERS;
    return (struct handover *)(args->dev.local + part_offset(args->areas.words, row)) +
           chan->transfer.receives;
}

BLOCK_FN void drop_handovers(const struct ferry_exchange_args *args, const struct ferry_p2p_channel *chan)
{
    if (chan->transfer.route == FERRY_IN_ISLAND)
        ferry_store_gpu(&handover_of(args, chan)->is_dropped, 1);
}

/* No two transfers of a FIFO have the same in one call. */
BLOCK_FN uint32_t tag_of(const struct ferry_p2p_channel *chan)
{
    return chan->transfer.next;
}

BLOCK_FN uint64_t position_after_striped(const struct ferry_p2p_channel *chan)
{
    const struct striping striping = {chan->stripes, chan->chunk_bytes};
    return position_after_stripes(chan->position, chan->transfer.bytes, striping,
                                  chan->transfer.ring.part_bytes);
}

BLOCK_FN char *stripe_slot(const struct ferry_exchange_args *args, const struct ferry_p2p_channel *chan)
{
    const struct ferry_area ring = chan->transfer.ring;
    const uint32_t slot = chan->turn % SLOTS_OF_A_STRIPE * chan->stripes + chan->index - 1;
    return receivers_scratch(&args->dev, chan) + ring.offset +
           chunk_offset(chan->record, slot, chan->chunk_bytes, ring.part_bytes);
}

/* ---- Polling ---- */

/* An earlier call's word may have the same tag, but it has no unfinished stripes. */
BLOCK_FN void poll_handover(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan)
{
    /* [handover] Pairs with the store in hand_over(), and the release in advance_stripe(). */
    const uint64_t word = ferry_acquire_gpu(&handover_of(args, chan)->record);
    if (chan->index == 0) {
        chan->is_ready = word % HANDOVER_LINE == 0;
    } else if (word % HANDOVER_LINE != 0 && word >> 32 == tag_of(chan)) {
        chan->record = (uint32_t)word / HANDOVER_LINE * FERRY_LINE_BYTES;
        chan->waits_locally = false;
    }
}

/* A stripe's slots are free at first, since channel 0 has waited for room for the whole record. */
BLOCK_FN void poll_stripe(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan)
{
    const bool receives = chan->transfer.receives;
    const uint64_t *word = own_word(args, chan, receives ? FERRY_P2P_FILLED : FERRY_P2P_FREED);
    /* [chunk] Pairs with the stores in advance_stripe(). */
    if (receives)
        chan->is_ready = ferry_acquire_sys(word) > chan->position;
    else
        chan->is_ready =
            chan->turn < SLOTS_OF_A_STRIPE || ferry_acquire_sys(word) + SLOTS_OF_A_STRIPE > chan->position;
}

/* ---- Advancing. These return whether the channel has finished its part of the transfer. ---- */

/* Channel 0 comes here twice: when the record can be copied, and when it has been. */
BLOCK_FN bool hand_over(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan)
{
    if (chan->waits_locally) {
        if (chan->transfer.receives)
            store_unfenced(peers_word(args, chan), chan->position); /* [record] */
        return true;
    }
    const uint64_t next = position_after_striped(chan);
    const uint32_t line = ring_offset(chan->position) / FERRY_LINE_BYTES;
    store_unfenced(&handover_of(args, chan)->record, /* [handover] */
                   (uint64_t)tag_of(chan) << 32 | (line * HANDOVER_LINE + chan->stripes));
    if (!chan->transfer.receives) {
        uint64_t *header = (uint64_t *)record_at(args, chan, chan->position);
        ferry_store_sys(&header[RECORD_TRANSFER_BYTES], chan->transfer.bytes);
        store_release(peers_word(args, chan), next); /* [record] */
    }
    chan->position = next;
    chan->waits_locally = true;
    return false;
}

BLOCK_FN bool advance_stripe(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan)
{
    chan->position++;
    chan->turn++;
    if (chan->transfer.receives)
        store_unfenced(peers_word(args, chan), chan->position); /* [chunk] */
    else
        store_release(peers_word(args, chan), chan->position); /* [chunk] */
    chan->at += (uint64_t)chan->stripes * chan->chunk_bytes;
    if (chan->at < chan->transfer.bytes)
        return false;
    ferry_add_release_gpu(&handover_of(args, chan)->record, ~(uint64_t)0); /* [handover] */
    return true;
}

#endif
