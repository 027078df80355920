/*
 * Sends and receives. Each pair of ranks has a p2p FIFO each way: a few slots at the receiver, and counts of
 * those filled and freed. Within an island a FIFO has several p2p channels, which take a transfer's chunks
 * round robin. A block serves whichever of its channels are ready, so all make progress.
 *
 * Within an island a slot's header carries its own flag. Between GPUs so does the data of a short transfer,
 * which goes in packets beside its slot and needs no fence.
 */
#ifndef FERRY_COLLECTIVE_P2PS_H
#define FERRY_COLLECTIVE_P2PS_H

#include "abort.h"

/* One end of a p2p channel. One thread polls it, and the whole block copies for it. */
struct p2p_channel {
    const struct ferry_p2p_transfer *transfer; /* NULL once all are done */
    uint64_t at;                               /* in the transfer's data */
    uint64_t moved;                            /* slots, in all calls so far */
    uint64_t *kept;                            /* where that is between calls */
    const struct ferry_inter_fifo *unflushed;  /* that it has sent to, or NULL */
    uint32_t index;
    bool is_ready;
    bool is_dropped; /* because its peer has gone */
};

BLOCK_FN uint32_t chunk_bytes(const struct ferry_dev_comm *dev, const struct ferry_p2p_transfer *transfer)
{
    return (transfer->is_inter ? dev->inter_slots : dev->p2p_slots).part_bytes - FERRY_LINE_BYTES;
}

/* A counter in the scratch memory of `holder`, for its FIFOs with `member`. */
BLOCK_FN uint64_t *p2p_word_at(const struct ferry_dev_comm *dev, uint32_t holder, uint32_t member,
                               const struct p2p_channel *chan, enum ferry_p2p_word word)
{
    const uint32_t part = (member * dev->p2p_channels + chan->index) * FERRY_P2P_WORDS + word;
    return (uint64_t *)(dev->scratch.buffers.unicast[holder] + part_offset(dev->p2p_words, part));
}

BLOCK_FN uint64_t inter_slot_offset(const struct ferry_dev_comm *dev, const struct p2p_channel *chan,
                                    uint32_t rank, bool is_recv)
{
    const uint32_t part = (2 * rank + is_recv) * FERRY_P2P_SLOTS + (uint32_t)chan->moved % FERRY_P2P_SLOTS;
    return part_offset(dev->inter_slots, part);
}

/* Its first line holds the size and the purpose of the whole transfer. */
BLOCK_FN char *slot_of(const struct ferry_dev_comm *dev, const struct p2p_channel *chan)
{
    const struct ferry_p2p_transfer *transfer = chan->transfer;
    if (transfer->is_inter)
        return dev->inter_buf + inter_slot_offset(dev, chan, transfer->peer, transfer->receives);
    const uint32_t sender = transfer->receives ? transfer->member : dev->scratch.member;
    const uint32_t part = (sender * dev->p2p_channels + chan->index) * FERRY_P2P_SLOTS +
                          (uint32_t)chan->moved % FERRY_P2P_SLOTS;
    char *base = transfer->receives ? dev->scratch.own : dev->scratch.buffers.unicast[transfer->member];
    return base + part_offset(dev->p2p_slots, part);
}

BLOCK_FN bool is_short(const struct ferry_dev_comm *dev, const struct ferry_p2p_transfer *transfer)
{
    return !transfer->is_inter && transfer->bytes <= dev->p2p_packets.part_bytes / 2;
}

/* It is never 0, and comes round again after 2^31 slots. */
BLOCK_FN uint32_t slot_flag(const struct ferry_dev_comm *dev, const struct p2p_channel *chan)
{
    return (dev->first_flag + (uint32_t)chan->moved) | 1U << 31;
}

BLOCK_FN uint64_t bytes_in_slot(const struct ferry_dev_comm *dev, const struct p2p_channel *chan)
{
    return least_of(chan->transfer->bytes - chan->at, chunk_bytes(dev, chan->transfer));
}

/* Finds the first transfer from `index` on with a chunk for the channel. Channel 0 has one of each. */
BLOCK_FN void start_transfer(const struct ferry_exchange_args *args, struct p2p_channel *chan, uint32_t index)
{
    do {
        chan->transfer = &args->transfers[index];
        chan->at = (uint64_t)chan->index * chunk_bytes(&args->dev, chan->transfer);
        if (chan->index == 0 || (!chan->transfer->is_inter && chan->at < chan->transfer->bytes))
            return;
        index = chan->transfer->next;
    } while (index != 0);
    chan->transfer = 0;
}

BLOCK_FN bool open_chan(const struct ferry_exchange_args *args, struct p2p_channel *chan, uint32_t number)
{
    const struct ferry_dev_comm *dev = &args->dev;
    chan->index = number / args->first_count;
    chan->unflushed = 0;
    chan->is_dropped = false;
    start_transfer(args, chan, args->firsts[number % args->first_count]);
    const struct ferry_p2p_transfer *transfer = chan->transfer;
    if (!transfer)
        return true;
    chan->kept = transfer->is_inter ? &args->inter_fifos[transfer->peer].slots_moved[transfer->receives]
                                    : p2p_word_at(dev, dev->scratch.member, transfer->member, chan,
                                                  transfer->receives ? FERRY_P2P_RECEIVED : FERRY_P2P_SENT);
    chan->moved = claim_count(chan->kept);
    return chan->moved != FERRY_IN_USE || fail_call(dev, FERRY_ERR_ARGUMENT, FERRY_CAUSE_OVERLAP, 0);
}

/* Fails the call, but lets the block's other channels finish, since their peers wait. Returns true. */
RARE_FN bool cancel_chan(const struct ferry_dev_comm *dev, struct p2p_channel *chan)
{
    const bool has_aborted = is_lost(dev, dev->scratch.member);
    fail_call(dev, has_aborted ? FERRY_ERR_ABORTED : FERRY_ERR_PEER_GONE,
              has_aborted ? FERRY_CAUSE_P2P : FERRY_CAUSE_LOST_PEER, chan->transfer->peer);
    return_count(chan->kept, chan->moved);
    chan->transfer = 0;
    chan->is_ready = false;
    chan->is_dropped = true;
    return true;
}

/* Sets `is_ready`. Within an island, noticing an exit costs a read of host memory, so few polls do. */
BLOCK_FN bool poll_chan(const struct ferry_exchange_args *args, struct p2p_channel *chan, bool notices_exit)
{
    const struct ferry_dev_comm *dev = &args->dev;
    const struct ferry_p2p_transfer *transfer = chan->transfer;
    uint64_t count = 0;
    int status = FERRY_OK;
    chan->is_ready = false;
    if (!transfer)
        return true;
    if (RARELY(transfer->is_lost))
        return cancel_chan(dev, chan);
    /* Read before the count, so that the count includes all that the peer did before it left. */
    if (RARELY(notices_exit) && !transfer->is_inter && ferry_acquire_sys(dev->scratch.failure) != FERRY_OK &&
        is_lost(dev, transfer->member))
        status = FERRY_ERR_PEER_GONE;
    if (transfer->is_inter) {
        const struct ferry_inter_fifo *fifo = &args->inter_fifos[transfer->peer];
        status = ferry_read(transfer->receives ? &fifo->data : &fifo->credits, &count);
        count -= dev->first_count;
    } else if (transfer->receives && is_short(dev, transfer) && status == FERRY_OK) {
        count = chan->moved + 1; /* the header tells */
    } else {
        /* [slot] Pairs with the release in post_slot(). */
        count = ferry_acquire_sys(p2p_word_at(dev, dev->scratch.member, transfer->member, chan,
                                              transfer->receives ? FERRY_P2P_FILLED : FERRY_P2P_FREED));
    }
    chan->is_ready = transfer->receives ? count > chan->moved : count + FERRY_P2P_SLOTS > chan->moved;
    if (RARELY(status != FERRY_OK) && !(chan->is_ready && transfer->receives))
        return is_tolerated_exit(dev, status)
                   ? check_abort(dev, FERRY_CAUSE_P2P, transfer->peer) && cancel_chan(dev, chan)
                   : fail_on_port(dev, status, FERRY_CAUSE_P2P, transfer->peer);
    if (!chan->is_ready || !transfer->receives)
        return true;
    const struct ferry_signature ours = {transfer->bytes, args->purpose};
    const char *slot = slot_of(dev, chan);
    uint64_t header[HEADER_WORDS] = {0};
    for (unsigned i = 0; i < 2 && transfer->is_inter; i++)
        header[i] = ferry_load_sys((const uint64_t *)slot + i);
    chan->is_ready = transfer->is_inter || load_header(slot, header, slot_flag(dev, chan));
    const struct ferry_signature theirs = {header[0], header[1]};
    return !chan->is_ready || check_signature(dev, FERRY_CAUSE_SIZES, transfer->peer, ours, theirs);
}

/* Tells the peer that the slot is full, or free again. */
BLOCK_FN int post_slot(const struct ferry_exchange_args *args, const struct p2p_channel *chan)
{
    const struct ferry_dev_comm *dev = &args->dev;
    const struct ferry_p2p_transfer *transfer = chan->transfer;
    const uint64_t header[HEADER_WORDS] = {transfer->bytes, args->purpose};
    if (!transfer->is_inter) {
        uint64_t *word = p2p_word_at(dev, transfer->member, dev->scratch.member, chan,
                                     transfer->receives ? FERRY_P2P_FREED : FERRY_P2P_FILLED);
        if (!transfer->receives)
            store_header(slot_of(dev, chan), header, slot_flag(dev, chan));
        if (transfer->receives || is_short(dev, transfer))
            store_unfenced(word, chan->moved + 1);
        else
            store_release(word, chan->moved + 1); /* [slot] */
        return FERRY_OK;
    }
    for (unsigned i = 0; i < 2 && !transfer->receives; i++)
        ((uint64_t *)slot_of(dev, chan))[i] = header[i];
    const struct ferry_inter_fifo *fifo = &args->inter_fifos[transfer->peer];
    if (transfer->receives)
        return ferry_post_to_proxy(&fifo->credits, ferry_post_of(FERRY_OPCODE_SIGNAL));
    return ferry_post_to_proxy(
        &fifo->data, ferry_post_of_copy(FERRY_OPCODE_PUT_SIGNAL, dev->inter_ref,
                                        inter_slot_offset(dev, chan, dev->rank, true), dev->inter_ref,
                                        inter_slot_offset(dev, chan, transfer->peer, false),
                                        FERRY_LINE_BYTES + bytes_in_slot(dev, chan)));
}

BLOCK_FN bool advance_chan(const struct ferry_exchange_args *args, struct p2p_channel *chan)
{
    const struct ferry_p2p_transfer *transfer = chan->transfer;
    const int status = post_slot(args, chan);
    if (status != FERRY_OK)
        return fail_call(&args->dev, status, FERRY_CAUSE_P2P, transfer->peer);
    if (transfer->is_inter && !transfer->receives)
        chan->unflushed = &args->inter_fifos[transfer->peer];
    chan->moved++;
    chan->at +=
        (uint64_t)(transfer->is_inter ? 1 : args->dev.p2p_channels) * chunk_bytes(&args->dev, transfer);
    if (chan->at < transfer->bytes)
        return true;
    chan->transfer = 0;
    if (transfer->next != 0)
        start_transfer(args, chan, transfer->next);
    if (!chan->transfer)
        return_count(chan->kept, chan->moved);
    return true;
}

#ifdef __CUDACC__

/* Two for each vector, half a part apart. */
BLOCK_FN ferry_packet *packets_of(const struct ferry_dev_comm *dev, const struct p2p_channel *chan)
{
    const struct ferry_p2p_transfer *transfer = chan->transfer;
    const uint32_t sender = transfer->receives ? transfer->member : dev->scratch.member;
    char *base = transfer->receives ? dev->scratch.own : dev->scratch.buffers.unicast[transfer->member];
    return (ferry_packet *)(base +
                            part_offset(dev->p2p_packets,
                                        sender * FERRY_P2P_SLOTS + (uint32_t)chan->moved % FERRY_P2P_SLOTS));
}

/* The packets were sent before the header, so a long wait means that the sender has failed. */
BLOCK_FN bool move_packets(const struct ferry_dev_comm *dev, const struct p2p_channel *chan)
{
    const struct ferry_p2p_transfer *transfer = chan->transfer;
    const uint32_t at = threadIdx.x * VECTOR;
    if (at >= transfer->bytes)
        return true;
    const uint32_t bytes = (uint32_t)least_of(transfer->bytes - at, VECTOR);
    const uint32_t flag = slot_flag(dev, chan);
    ferry_packet *low = packets_of(dev, chan) + threadIdx.x;
    ferry_packet *high = low + dev->p2p_packets.part_bytes / 2 / sizeof(ferry_packet);
    if (!transfer->receives) {
        const ferry_vector own = load_part(transfer->data + at, bytes);
        ferry_packet_store(low, (uint64_t)own.word[1] << 32 | own.word[0], flag);
        ferry_packet_store(high, (uint64_t)own.word[3] << 32 | own.word[2], flag);
        return true;
    }
    uint64_t words[2], started_ns = 0;
    for (uint32_t polls = 1;
         !(ferry_packet_load(low, flag, &words[0]) & ferry_packet_load(high, flag, &words[1])); polls++)
        if (polls % FERRY_WORD_POLLS_PER_CHECK == 0 &&
            !may_wait_on(dev, &started_ns, FERRY_CAUSE_P2P, transfer->peer))
            return false;
    store_part(
        transfer->data + at,
        {{(uint32_t)words[0], (uint32_t)(words[0] >> 32), (uint32_t)words[1], (uint32_t)(words[1] >> 32)}},
        bytes);
    return true;
}

/* The receiver wipes old packets long before their flag recurs. */
BLOCK_FN void wipe_old_packets(const struct ferry_dev_comm *dev, const struct p2p_channel *chan)
{
    if (!RARELY(slot_flag(dev, chan) % (1U << 30) < FERRY_P2P_SLOTS) || chan->index != 0 ||
        chan->transfer->is_inter || !chan->transfer->receives)
        return;
    synchronise();
    for (uint32_t i = threadIdx.x; i < dev->p2p_packets.part_bytes / VECTOR; i += blockDim.x)
        ((ferry_vector *)packets_of(dev, chan))[i] = ferry_vector{};
    __threadfence_system();
}

#else

/* On a CPU only an empty transfer is short. */
#define move_packets(dev, chan) true
#define wipe_old_packets(dev, chan) ((void)0)

#endif

/* The whole block calls it. Returns whether any channel was ready. A thread that fails clears `ok`. */
BLOCK_FN bool copy_chunks(const struct ferry_dev_comm *dev, const struct p2p_channel *chans, uint32_t count,
                          bool *ok)
{
    bool has_copied = false;
    for (const struct p2p_channel *chan = chans; chan < chans + count; chan++) {
        if (!chan->is_ready)
            continue;
        char *data = chan->transfer->data + chan->at;
        char *slot = slot_of(dev, chan) + FERRY_LINE_BYTES;
        const bool receives = chan->transfer->receives;
        if (is_short(dev, chan->transfer))
            *ok &= move_packets(dev, chan);
        else
            copy_span(receives ? data : slot, receives ? slot : data, bytes_in_slot(dev, chan));
        wipe_old_packets(dev, chan);
        has_copied = true;
    }
    return has_copied;
}

/* The rails may not lead to the ranks that wait for these channels. */
BLOCK_FN void abort_inter_peers(const struct ferry_exchange_args *args, const struct p2p_channel *chans,
                                uint32_t count)
{
    const uint64_t abort_flag = ferry_load_sys(&abort_words(&args->dev)->flag);
    for (const struct p2p_channel *chan = chans; chan < chans + count && abort_flag != 0; chan++)
        if (chan->transfer && chan->transfer->is_inter)
            put_abort_flag(&args->dev, &args->inter_fifos[chan->transfer->peer].data, abort_flag);
}

/*
 * Returns false if one of this thread's channels was dropped. The flush lets this rank exit as soon as its
 * call has ended. If the flush fails, it is the peer that lacks data.
 */
BLOCK_FN bool close_chans(const struct ferry_dev_comm *dev, const struct p2p_channel *chans, uint32_t count,
                          ferry_crew crew)
{
    bool ok = true;
    for (uint32_t i = crew.member; i < count && dev->survives_exits; i += crew.size) {
        if (chans[i].unflushed)
            flush_port(&chans[i].unflushed->data);
        ok &= !chans[i].is_dropped;
    }
    return ok;
}

/* The block shares `chans`, which has room for FERRY_TRANSFERS_AT_ONCE. Each thread gets its own result. */
BLOCK_FN bool run_exchange(const struct ferry_exchange_args *args, struct p2p_channel *chans, ferry_crew crew,
                           uint32_t block, uint32_t blocks)
{
    const uint32_t count = (args->first_count * args->p2p_channels - block + blocks - 1) / blocks;
    uint64_t started_ns = 0;
    bool ok = crew.member != crew.size - 1 || may_start(&args->dev);
    for (uint32_t i = crew.member; i < count; i += crew.size)
        ok &= open_chan(args, &chans[i], block + i * blocks);
    for (uint64_t polls = 1;; polls++) {
        const bool checks = ferry_check_is_due(polls, FERRY_WORD_POLLS_PER_CHECK);
        const struct ferry_p2p_transfer *open = 0;
        for (uint32_t i = crew.member; i < count && ok; i += crew.size) {
            ok = poll_chan(args, &chans[i], checks && args->dev.survives_exits);
            open = chans[i].transfer ? chans[i].transfer : open;
        }
        if (ok && open && checks)
            ok = may_wait_on(&args->dev, &started_ns, FERRY_CAUSE_P2P, open->peer);
        if (!holds_for_all(ok))
            break;
        if (copy_chunks(&args->dev, chans, count, &ok))
            polls = started_ns = 0;
        if (holds_for_all(!open))
            return close_chans(&args->dev, chans, count, crew);
        for (uint32_t i = crew.member; i < count && ok; i += crew.size)
            ok = !chans[i].is_ready || advance_chan(args, &chans[i]);
        ferry_relax(polls);
    }
    if (crew.member == 0)
        abort_inter_peers(args, chans, count);
    return false;
}

#endif
