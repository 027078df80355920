/* Where a p2p channel finds its words, its records and its packets. */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_P2P_PLACES_H
#define FERRY_COLLECTIVE_ALGORITHMS_P2P_PLACES_H

#include "rings.h"

BLOCK_FN bool is_inter(const struct ferry_p2p_channel *chan)
{
    return chan->transfer.route == FERRY_BETWEEN_ISLANDS;
}

BLOCK_FN bool is_to_self(const struct ferry_p2p_channel *chan)
{
    return chan->transfer.route >= FERRY_TO_SELF;
}

BLOCK_FN uint32_t bytes_in_record(const struct ferry_p2p_channel *chan)
{
    return (uint32_t)least_of(chan->transfer.bytes - chan->at, chan->chunk_bytes);
}

BLOCK_FN uint32_t length_of(const struct ferry_p2p_channel *chan)
{
    return record_length(bytes_in_record(chan));
}

BLOCK_FN uint32_t sender_of(const struct ferry_dev_comm *dev, const struct ferry_p2p_channel *chan)
{
    return chan->transfer.receives ? chan->transfer.member : dev->scratch.member;
}

BLOCK_FN char *receivers_scratch(const struct ferry_dev_comm *dev, const struct ferry_p2p_channel *chan)
{
    return chan->transfer.receives ? dev->scratch.own : chan->peers_scratch;
}

/* A word in a rank's scratch memory, of its FIFOs with `member`. */
BLOCK_FN uint64_t *p2p_word_at(const struct ferry_exchange_args *args, char *scratch, uint32_t member,
                               const struct ferry_p2p_channel *chan, enum ferry_p2p_word word)
{
    return (uint64_t *)(scratch + part_offset(args->areas.words, member * FERRY_P2P_WORDS + word)) +
           chan->index;
}

BLOCK_FN uint64_t *own_word(const struct ferry_exchange_args *args, const struct ferry_p2p_channel *chan,
                            enum ferry_p2p_word word)
{
    return p2p_word_at(args, args->dev.scratch.own, chan->transfer.member, chan, word);
}

/* The word at the peer by which this end says that it has filled a part of the ring, or freed it. */
BLOCK_FN uint64_t *peers_word(const struct ferry_exchange_args *args, const struct ferry_p2p_channel *chan)
{
    return p2p_word_at(args, chan->peers_scratch, args->dev.scratch.member, chan,
                       chan->transfer.receives ? FERRY_P2P_FREED : FERRY_P2P_FILLED);
}

/* Between islands, a sender has only its next record, in its send buffer. */
BLOCK_FN char *record_at(const struct ferry_exchange_args *args, const struct ferry_p2p_channel *chan,
                         uint64_t position)
{
    const uint32_t offset = chan->transfer.ring.offset + ring_offset(position);
    if (!is_inter(chan))
        return receivers_scratch(&args->dev, chan) + offset;
    const struct ferry_inter_fifo *fifo = &args->inter_fifos[chan->transfer.peer];
    return args->dev.inter_buf + (chan->transfer.receives ? offset : fifo->send_buf.offset + fifo->send_at);
}

BLOCK_FN bool has_packets(const struct ferry_exchange_args *args, const struct ferry_p2p_channel *chan)
{
    return args->areas.packets.part_bytes > 0 && chan->index == 0 && chan->transfer.route == FERRY_IN_ISLAND;
}

BLOCK_FN uint32_t packet_buf(const struct ferry_p2p_channel *chan)
{
    return (uint32_t)records_before(chan->position) % FERRY_PACKET_BUFS;
}

BLOCK_FN char *packet_header(const struct ferry_exchange_args *args, const struct ferry_p2p_channel *chan)
{
    const struct ferry_dev_comm *dev = &args->dev;
    return (char *)p2p_word_at(args, receivers_scratch(dev, chan), sender_of(dev, chan), chan,
                               FERRY_P2P_PACKET_HEADERS) +
           packet_buf(chan) * (size_t)FERRY_HEADER_BYTES;
}

/* It is never 0, and comes round again after 2^31 records. */
BLOCK_FN uint32_t packet_flag(const struct ferry_dev_comm *dev, const struct ferry_p2p_channel *chan)
{
    return (dev->first_flag + (uint32_t)records_before(chan->position)) | 1U << 31;
}

#endif
