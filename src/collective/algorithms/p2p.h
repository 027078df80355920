/*
 * Sends and receives. Each pair of ranks has a p2p FIFO each way: a ring at the receiver, and the positions
 * up to which it is filled and freed. A send is done once its data is in the ring. Within an island a FIFO
 * has several p2p channels. The first keeps the ring's order, and the others copy the stripes of long
 * transfers (stripes.h). Each end spreads its call's channels over its blocks as it likes. A block serves
 * whichever of its channels are ready, so all make progress.
 *
 * Between GPUs a short transfer goes as packets, which need no fence, if one of the FIFO's buffers for them
 * is free. It then counts as a record of no length.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_P2P_H
#define FERRY_COLLECTIVE_ALGORITHMS_P2P_H

#include "abort.h"
#include "stripes.h"

/* ---- Opening a channel ---- */

/* Finds the channel's first chunk of its transfer. Returns whether there is one, as always for channel 0. */
BLOCK_FN bool find_first_chunk(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan)
{
    const struct ferry_p2p_transfer *transfer = &chan->transfer;
    chan->stripes = 0;
    chan->waits_locally = false;
    if (is_to_self(chan)) {
        chan->chunk_bytes = FERRY_MAX_RECORD - FERRY_LINE_BYTES;
        chan->at = (uint64_t)chan->index * chan->chunk_bytes;
        return chan->index == 0 || chan->at < transfer->bytes;
    }
    const uint32_t ring_bytes = transfer->ring.part_bytes;
    const struct striping striping =
        striping_of(transfer->bytes, ring_bytes, is_inter(chan) ? 1 : args->areas.channels);
    chan->stripes = (uint8_t)striping.stripes;
    chan->chunk_bytes =
        striping.stripes > 0 ? striping.chunk_bytes : FERRY_RECORD_BYTES(ring_bytes) - FERRY_LINE_BYTES;
    chan->at = chan->index > 0 ? (uint64_t)(chan->index - 1) * chan->chunk_bytes : 0;
    chan->turn = 0;
    chan->waits_locally = chan->index > 0;
    return chan->index <= striping.stripes;
}

/* Takes the first transfer from `index` on with a chunk for the channel. */
BLOCK_FN bool start_transfer(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan,
                             uint32_t index)
{
    const struct ferry_p2p_transfer *transfer = &chan->transfer;
    do {
        if (index < FERRY_TRANSFERS_IN_ARGS)
            chan->transfer = args->transfers[index];
        else
            chan->transfer = args->list[index - FERRY_TRANSFERS_IN_ARGS];
        if (RARELY(transfer->stamp != args->stamp))
            return fail_call(&args->dev, FERRY_ERR_ARGUMENT, FERRY_CAUSE_OVERLAP, 0);
        chan->is_open = find_first_chunk(args, chan);
        index = transfer->next;
    } while (!chan->is_open && index != 0);
    return true;
}

/* Sets the channel's index, and returns its FIFO. The channels 0 of all FIFOs are numbered first. */
BLOCK_FN uint32_t locate_chan(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan,
                              uint32_t number)
{
    const bool is_first = number < args->fifos;
    chan->index = (uint16_t)(is_first ? 0 : 1 + (number - args->fifos) / args->wide_fifos);
    return is_first ? number : (number - args->fifos) % args->wide_fifos;
}

BLOCK_FN void find_island_places(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan)
{
    chan->peers_scratch = args->dev.scratch.buffers.unicast[chan->transfer.member];
    chan->kept = p2p_word_at(args, args->dev.local, chan->transfer.member, chan,
                             chan->transfer.receives ? FERRY_P2P_RECEIVED : FERRY_P2P_SENT);
}

BLOCK_FN bool open_chan(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan,
                        uint32_t number)
{
    const struct ferry_p2p_transfer *transfer = &chan->transfer;
    chan->is_open = chan->is_ready = chan->by_packets = chan->is_unflushed = chan->is_dropped = false;
    if (!start_transfer(args, chan, locate_chan(args, chan, number)))
        return false;
    if (!chan->is_open)
        return true;
    if (is_inter(chan))
        chan->kept = &args->inter_fifos[transfer->peer].positions[transfer->receives];
    else
        find_island_places(args, chan);
    chan->position = claim_count(chan->kept);
    return chan->position != FERRY_IN_USE ||
           fail_call(&args->dev, FERRY_ERR_ARGUMENT, FERRY_CAUSE_OVERLAP, 0);
}

/* ---- Polling. A poll sets `is_ready` if the channel's next record can be copied. ---- */

/* Fails the call, but lets the block's other channels finish, since their peers wait. Returns true. */
RARE_FN bool cancel_chan(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan)
{
    const struct ferry_dev_comm *dev = &args->dev;
    const bool has_aborted = is_lost(dev, dev->scratch.member);
    fail_call(dev, has_aborted ? FERRY_ERR_ABORTED : FERRY_ERR_PEER_GONE,
              has_aborted ? FERRY_CAUSE_P2P : FERRY_CAUSE_LOST_PEER, chan->transfer.peer);
    drop_handovers(args, chan);
    return_count(chan->kept, chan->position);
    chan->is_open = chan->is_ready = false;
    chan->is_dropped = true;
    return true;
}

BLOCK_FN uint16_t *kept_lines(const struct ferry_exchange_args *args, const struct ferry_inter_fifo *fifo,
                              uint64_t position)
{
    return (uint16_t *)(args->dev.inter_buf + fifo->lengths) + ring_offset(position) / FERRY_LINE_BYTES;
}

/* A credit frees one record. */
BLOCK_FN bool has_credit(const struct ferry_exchange_args *args, const struct ferry_p2p_channel *chan,
                         uint64_t credits)
{
    struct ferry_inter_fifo *fifo = &args->inter_fifos[chan->transfer.peer];
    const uint32_t length = length_of(chan);
    uint64_t freed = credits == records_before(chan->position) ? chan->position : fifo->freed;
    while (!has_room(chan->position, freed, length) && records_before(freed) < credits)
        freed = position_after(freed, (uint32_t)*kept_lines(args, fifo, freed) * FERRY_LINE_BYTES,
                               chan->transfer.ring.part_bytes);
    fifo->freed = freed;
    return has_room(chan->position, freed, length);
}

/* Only the deadline is an error. Any other failure has ended the channel, which then reads nothing more. */
RARE_FN int flush_data_ports(struct ferry_inter_fifo *fifo)
{
    for (uint32_t turn = 0; turn < fifo->open_ports; turn++)
        if (fifo->unflushed >> turn & 1 && flush_port(&fifo->data[turn]) == FERRY_ERR_TIMEOUT)
            return FERRY_ERR_TIMEOUT;
    fifo->unflushed = 0;
    return FERRY_OK;
}

/*
 * A send buffer as long as the ring has room whenever the ring has. A shorter one starts again once its
 * records have arrived, which does not take the peer's program.
 */
BLOCK_FN int make_send_room(struct ferry_inter_fifo *fifo, const struct ferry_p2p_channel *chan)
{
    if (fifo->send_buf.part_bytes == chan->transfer.ring.part_bytes) {
        fifo->send_at = ring_offset(chan->position);
        return FERRY_OK;
    }
    const bool are_received = fifo->freed == chan->position;
    if (!are_received && fifo->send_at + length_of(chan) <= fifo->send_buf.part_bytes)
        return FERRY_OK;
    fifo->send_at = 0;
    return are_received ? FERRY_OK : flush_data_ports(fifo);
}

BLOCK_FN uint32_t data_port_of(const struct ferry_inter_fifo *fifo, uint64_t position)
{
    return fifo->ports > 1 ? (uint32_t)(records_before(position) % fifo->ports) : 0;
}

/* Returns the port's status. Out of line, since it is long. */
RARE_FN int poll_between_islands(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan)
{
    struct ferry_inter_fifo *fifo = &args->inter_fifos[chan->transfer.peer];
    const uint32_t turn = data_port_of(fifo, chan->position);
    uint64_t count = 0;
    if (turn >= fifo->open_ports)
        return FERRY_ERR_PEER_GONE;
    const int status = ferry_read(chan->transfer.receives ? &fifo->data[turn] : &fifo->credits, &count);
    count -= args->dev.first_count;
    chan->is_ready = chan->transfer.receives ? count * fifo->ports + turn > records_before(chan->position)
                                             : status == FERRY_OK && has_credit(args, chan, count);
    return chan->is_ready && !chan->transfer.receives ? make_send_room(fifo, chan) : status;
}

BLOCK_FN void poll_sender(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan)
{
    /* [record] Pairs with the store in post_in_island(). */
    const uint64_t freed = ferry_acquire_sys(own_word(args, chan, FERRY_P2P_FREED));
    chan->by_packets = has_packets(args, chan) &&
                       chan->transfer.bytes <= args->areas.packets.part_bytes / 2 &&
                       records_before(chan->position) - records_before(freed) < FERRY_PACKET_BUFS;
    if (chan->stripes > 0)
        chan->is_ready = is_free_up_to(chan->position, position_after_striped(chan), freed);
    else
        chan->is_ready = chan->by_packets || has_room(chan->position, freed, length_of(chan));
}

/*
 * Packets do not raise the filled position, but a later record does. So their header is read again after a
 * position that is ahead.
 */
BLOCK_FN void poll_receiver(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan,
                            uint64_t *header)
{
    const bool may_be_packets = has_packets(args, chan);
    const char *from = packet_header(args, chan);
    const uint32_t flag = packet_flag(&args->dev, chan);
    const uint64_t *word = own_word(args, chan, FERRY_P2P_FILLED);
    const uint64_t position = chan->position;
    bool by_packets = may_be_packets && load_header(from, header, flag);
    /* [record] Pairs with the release in post_in_island(). */
    const bool is_filled = !by_packets && ferry_acquire_sys(word) > position;
    if (is_filled) {
        const uint64_t in_ring =
            ferry_load_sys((const uint64_t *)record_at(args, chan, position) + RECORD_TRANSFER_BYTES);
        by_packets = may_be_packets && load_header(from, header, flag);
        header[RECORD_TRANSFER_BYTES] = by_packets ? header[RECORD_TRANSFER_BYTES] : in_ring;
    }
    chan->by_packets = by_packets;
    chan->is_ready = by_packets || is_filled;
}

BLOCK_FN bool check_sizes(const struct ferry_dev_comm *dev, uint32_t sender, uint64_t sent, uint64_t received)
{
    const struct ferry_signature ours = {received, 0}, theirs = {sent, 0};
    return check_signature(dev, FERRY_CAUSE_SIZES, sender, ours, theirs);
}

/* Call it before reading the position, so that this includes all that the peer did before it left. */
BLOCK_FN bool has_member_left(const struct ferry_dev_comm *dev, uint32_t member)
{
    return ferry_acquire_sys(dev->scratch.failure) != FERRY_OK && is_lost(dev, member);
}

/* Returns whether the call's other channels go on. */
BLOCK_FN bool lose_peer(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan, int status)
{
    const struct ferry_dev_comm *dev = &args->dev;
    return is_tolerated_exit(dev, status)
               ? check_abort(dev, FERRY_CAUSE_P2P, chan->transfer.peer) && cancel_chan(args, chan)
               : fail_on_port(dev, status, FERRY_CAUSE_P2P, chan->transfer.peer);
}

/* Within an island, noticing an exit costs a read of host memory, so few polls do. */
BLOCK_FN bool poll_chan(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan,
                        bool notices_exit)
{
    const struct ferry_dev_comm *dev = &args->dev;
    const struct ferry_p2p_transfer *transfer = &chan->transfer;
    uint64_t header[HEADER_WORDS] = {0};
    int status = FERRY_OK;
    chan->is_ready = chan->is_open && is_to_self(chan);
    if (!chan->is_open)
        return true;
    if (RARELY(transfer->is_lost))
        return cancel_chan(args, chan);
    if (is_to_self(chan))
        return transfer->route == FERRY_TO_SELF ||
               check_sizes(dev, dev->rank, transfer->bytes, transfer->other_bytes);
    if (chan->waits_locally)
        poll_handover(args, chan);
    /* The peer may have sent everything and left. Only a channel that waits for the peer can tell. */
    if (chan->waits_locally)
        return chan->is_ready || !RARELY(notices_exit) ||
               !ferry_load_gpu(&handover_of(args, chan)->is_dropped) || cancel_chan(args, chan);
    if (RARELY(notices_exit) && !is_inter(chan) && has_member_left(dev, transfer->member))
        status = FERRY_ERR_PEER_GONE;
    if (is_inter(chan))
        status = poll_between_islands(args, chan);
    else if (chan->index > 0)
        poll_stripe(args, chan);
    else if (transfer->receives)
        poll_receiver(args, chan, header);
    else
        poll_sender(args, chan);
    if (RARELY(status != FERRY_OK) && !(chan->is_ready && transfer->receives))
        return lose_peer(args, chan, status);
    if (!chan->is_ready || !transfer->receives || chan->index > 0)
        return true;
    if (is_inter(chan))
        header[RECORD_TRANSFER_BYTES] =
            ferry_load_sys((const uint64_t *)record_at(args, chan, chan->position) + RECORD_TRANSFER_BYTES);
    return check_sizes(dev, transfer->peer, header[RECORD_TRANSFER_BYTES], transfer->bytes);
}

/* ---- Telling the peer that a record is full, or free again ---- */

BLOCK_FN void write_record_header(const struct ferry_exchange_args *args,
                                  const struct ferry_p2p_channel *chan)
{
    uint64_t *header = (uint64_t *)record_at(args, chan, chan->position);
    ferry_store_sys(&header[RECORD_TRANSFER_BYTES], chan->transfer.bytes);
}

BLOCK_FN void post_in_island(const struct ferry_exchange_args *args, const struct ferry_p2p_channel *chan,
                             uint64_t next)
{
    const struct ferry_dev_comm *dev = &args->dev;
    const uint64_t header[HEADER_WORDS] = {chan->transfer.bytes};
    uint64_t *word = peers_word(args, chan);
    if (chan->transfer.receives) {
        store_unfenced(word, next); /* [record] */
    } else if (chan->by_packets) {
        store_header(packet_header(args, chan), header, packet_flag(dev, chan));
    } else {
        write_record_header(args, chan);
        store_release(word, next); /* [record] */
    }
}

RARE_FN int post_between_islands(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan)
{
    struct ferry_inter_fifo *fifo = &args->inter_fifos[chan->transfer.peer];
    if (chan->transfer.receives)
        return ferry_post_to_proxy(&fifo->credits, ferry_post_of(FERRY_OPCODE_SIGNAL));
    const uint32_t turn = data_port_of(fifo, chan->position);
    write_record_header(args, chan);
    const int status = put_and_signal(
        &fifo->data[turn], args->dev.inter_ref, chan->transfer.ring.offset + ring_offset(chan->position),
        fifo->send_buf.offset + fifo->send_at, FERRY_LINE_BYTES + bytes_in_record(chan));
    *kept_lines(args, fifo, chan->position) = (uint16_t)(length_of(chan) / FERRY_LINE_BYTES);
    fifo->send_at += length_of(chan);
    fifo->unflushed |= (uint8_t)(1U << turn);
    chan->is_unflushed |= status == FERRY_OK;
    return status;
}

BLOCK_FN bool end_transfer(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan)
{
    chan->is_open = false;
    if (chan->transfer.next != 0 && !start_transfer(args, chan, chan->transfer.next))
        return false;
    if (!chan->is_open)
        return_count(chan->kept, chan->position);
    return true;
}

BLOCK_FN bool advance_chan(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan)
{
    const struct ferry_p2p_transfer *transfer = &chan->transfer;
    if (chan->stripes == 0 && !is_to_self(chan)) {
        const uint32_t length = chan->by_packets ? 0 : length_of(chan);
        const uint64_t next = position_after(chan->position, length, transfer->ring.part_bytes);
        int status = FERRY_OK;
        if (is_inter(chan))
            status = post_between_islands(args, chan);
        else
            post_in_island(args, chan, next);
        if (status != FERRY_OK)
            return fail_call(&args->dev, status, FERRY_CAUSE_P2P, transfer->peer);
        chan->position = next;
    }
    bool is_done;
    if (chan->stripes > 0) {
        is_done = chan->index == 0 ? hand_over(args, chan) : advance_stripe(args, chan);
    } else {
        chan->at += (uint64_t)(is_to_self(chan) ? args->areas.channels : 1) * chan->chunk_bytes;
        is_done = chan->at >= transfer->bytes;
    }
    return !is_done || end_transfer(args, chan);
}

/* ---- Copying ---- */

#ifdef __CUDACC__

/* Two for each vector, half a part apart. */
BLOCK_FN ferry_packet *packets_of(const ferry_exchange_args *args, const ferry_p2p_channel *chan)
{
    const uint32_t part = sender_of(&args->dev, chan) * FERRY_PACKET_BUFS + packet_buf(chan);
    return (ferry_packet *)(receivers_scratch(&args->dev, chan) + part_offset(args->areas.packets, part));
}

BLOCK_FN ferry_packet *second_packet(const ferry_exchange_args *args, ferry_packet *first)
{
    return first + args->areas.packets.part_bytes / 2 / sizeof(ferry_packet);
}

BLOCK_FN void send_vector(const ferry_exchange_args *args, const ferry_p2p_channel *chan, uint32_t index,
                          ferry_vector own)
{
    const uint32_t flag = packet_flag(&args->dev, chan);
    ferry_packet *low = packets_of(args, chan) + index;
    ferry_packet_store(low, (uint64_t)own.word[1] << 32 | own.word[0], flag);
    ferry_packet_store(second_packet(args, low), (uint64_t)own.word[3] << 32 | own.word[2], flag);
}

/* The packets were sent before the header, so a long wait means that the sender has failed. */
BLOCK_FN bool move_as_packets(const ferry_exchange_args *args, const ferry_p2p_channel *chan, uint32_t vector)
{
    const ferry_p2p_transfer *transfer = &chan->transfer;
    const uint32_t at = vector * VECTOR;
    const uint32_t bytes = (uint32_t)least_of(transfer->bytes - at, VECTOR);
    if (!transfer->receives) {
        send_vector(args, chan, vector, load_part(transfer->data + at, bytes));
        return true;
    }
    const uint32_t flag = packet_flag(&args->dev, chan);
    ferry_packet *low = packets_of(args, chan) + vector, *high = second_packet(args, low);
    uint64_t words[2], started_ns = 0;
    for (uint32_t polls = 1;
         !(ferry_packet_load(low, flag, &words[0]) & ferry_packet_load(high, flag, &words[1])); polls++)
        if (polls % FERRY_WORD_POLLS_PER_CHECK == 0 &&
            !may_wait_on(&args->dev, &started_ns, FERRY_CAUSE_P2P, transfer->peer))
            return false;
    store_part(
        transfer->data + at,
        {{(uint32_t)words[0], (uint32_t)(words[0] >> 32), (uint32_t)words[1], (uint32_t)(words[1] >> 32)}},
        bytes);
    return true;
}

BLOCK_FN bool move_packets(const ferry_exchange_args *args, const ferry_p2p_channel *chan)
{
    return threadIdx.x * VECTOR >= chan->transfer.bytes || move_as_packets(args, chan, threadIdx.x);
}

/*
 * The receiver wipes old packets and their header long before their flag recurs. After a handover, the
 * position is already that of the next record, whose packets may have arrived.
 */
BLOCK_FN bool is_wipe_due(const ferry_exchange_args *args, const ferry_p2p_channel *chan)
{
    return RARELY(packet_flag(&args->dev, chan) % (1U << 30) < FERRY_PACKET_BUFS) &&
           has_packets(args, chan) && chan->transfer.receives && !chan->waits_locally;
}

RARE_FN void wipe_packets(ferry_packet *packets, uint32_t bytes, char *header, ferry_crew crew)
{
    ONE_BY_ONE
    for (uint32_t i = crew.member; i < bytes / VECTOR; i += crew.size)
        ((ferry_vector *)packets)[i] = ferry_vector{};
    ONE_BY_ONE
    for (uint32_t i = crew.member; i < FERRY_HEADER_BYTES / VECTOR; i += crew.size)
        ((ferry_vector *)header)[i] = ferry_vector{};
    __threadfence_system();
}

BLOCK_FN void wipe_old_packets(const ferry_exchange_args *args, const ferry_p2p_channel *chan)
{
    if (!is_wipe_due(args, chan))
        return;
    synchronise();
    wipe_packets(packets_of(args, chan), args->areas.packets.part_bytes, packet_header(args, chan),
                 {threadIdx.x, blockDim.x});
}

/* A block advances all its channels together after its copies, so that their fences overlap. */
#define advance_at_once(args, chan) true

#else

BLOCK_FN bool advance_at_once(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chan)
{
    chan->is_ready = false;
    return advance_chan(args, chan);
}

/* A CPU has no packets. */
#define move_packets(args, chan) true
#define wipe_old_packets(args, chan) ((void)0)

#endif

/* The whole block calls it. Returns whether any channel was ready. A thread that fails clears `ok`. */
BLOCK_FN bool copy_chunks(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chans,
                          uint32_t count, bool *ok)
{
    bool has_copied = false;
    for (struct ferry_p2p_channel *chan = chans; chan < chans + count; chan++) {
        if (!chan->is_ready)
            continue;
        if (chan->by_packets) {
            *ok &= move_packets(args, chan);
        } else if (chan->transfer.bytes > 0 && (chan->stripes == 0 || chan->index > 0)) {
            char *data = chan->transfer.data + chan->at;
            char *other = is_to_self(chan)  ? chan->transfer.copy_to + chan->at
                          : chan->index > 0 ? stripe_slot(args, chan)
                                            : record_at(args, chan, chan->position) + FERRY_LINE_BYTES;
            const bool receives = chan->transfer.receives;
            copy_span(receives ? data : other, receives ? other : data, bytes_in_record(chan));
        }
        wipe_old_packets(args, chan);
        *ok = *ok && advance_at_once(args, chan);
        has_copied = true;
    }
    return has_copied;
}

/* ---- All together ---- */

/* The rails may not lead to the ranks that wait for these channels. */
RARE_FN void abort_inter_peers(const struct ferry_exchange_args *args, const struct ferry_p2p_channel *chans,
                               uint32_t count)
{
    const uint64_t abort_flag = ferry_load_sys(&abort_words(&args->dev)->flag);
    for (const struct ferry_p2p_channel *chan = chans; chan < chans + count && abort_flag != 0; chan++)
        if (chan->is_open && is_inter(chan))
            put_abort_flag(&args->dev, args->inter_fifos[chan->transfer.peer].data, abort_flag);
}

/*
 * Returns false if one of this thread's channels was dropped. The flush lets this rank exit as soon as its
 * call has ended. If the flush fails, it is the peer that lacks data.
 */
BLOCK_FN bool close_chans(const struct ferry_exchange_args *args, const struct ferry_p2p_channel *chans,
                          uint32_t count, ferry_crew crew)
{
    bool ok = true;
    for (uint32_t i = crew.member; i < count && args->dev.survives_exits; i += crew.size) {
        if (chans[i].is_unflushed)
            flush_data_ports(&args->inter_fifos[chans[i].transfer.peer]);
        ok &= !chans[i].is_dropped;
    }
    return ok;
}

/* After a failure. If it was a peer's exit, the abort flag does not stop this rank's other blocks. */
BLOCK_FN void abandon_chans(const struct ferry_exchange_args *args, const struct ferry_p2p_channel *chans,
                            uint32_t count, ferry_crew crew)
{
    for (uint32_t i = crew.member; i < count && args->dev.needs_only_its_peers; i += crew.size)
        if (chans[i].is_open)
            drop_handovers(args, &chans[i]);
    if (crew.member == 0)
        abort_inter_peers(args, chans, count);
}

/* Polls this thread's channels. Returns an open one, if possible one that waits for its peer. */
BLOCK_FN const struct ferry_p2p_channel *poll_chans(const struct ferry_exchange_args *args,
                                                    struct ferry_p2p_channel *chans, uint32_t count,
                                                    ferry_crew crew, bool checks, bool *ok)
{
    const struct ferry_p2p_channel *open = 0;
    for (uint32_t i = crew.member; i < count && *ok; i += crew.size) {
        *ok = poll_chan(args, &chans[i], checks && args->dev.survives_exits);
        open = chans[i].is_open && (!open || !chans[i].waits_locally) ? &chans[i] : open;
    }
    return open;
}

/* The block shares `chans`, which has room for its channels. Each thread gets its own result. */
BLOCK_FN bool run_exchange(const struct ferry_exchange_args *args, struct ferry_p2p_channel *chans,
                           ferry_crew crew, uint32_t block, uint32_t blocks)
{
    const uint32_t count = (FERRY_CHANNELS_IN(args) - block + blocks - 1) / blocks;
    uint64_t started_ns = 0;
    bool ok = crew.member != crew.size - 1 || may_start(&args->dev);
    for (uint32_t i = crew.member; i < count; i += crew.size)
        ok &= open_chan(args, &chans[i], block + i * blocks);
    for (uint64_t polls = 1;; polls++) {
        const bool checks = ferry_check_is_due(polls, FERRY_WORD_POLLS_PER_CHECK);
        const struct ferry_p2p_channel *open = poll_chans(args, chans, count, crew, checks, &ok);
        /* The deadline is for the channel that waits for the peer, since a long transfer may outlast it. */
        if (open && open->waits_locally)
            started_ns = 0;
        if (ok && open && checks)
            ok = may_wait_on(&args->dev, &started_ns, FERRY_CAUSE_P2P, open->transfer.peer);
        if (!holds_for_all(ok))
            break;
        if (copy_chunks(args, chans, count, &ok))
            polls = started_ns = 0;
        if (holds_for_all(!open))
            return close_chans(args, chans, count, crew);
        for (uint32_t i = crew.member; i < count && ok; i += crew.size)
            ok = !chans[i].is_ready || advance_chan(args, &chans[i]);
        ferry_relax(polls);
    }
    abandon_chans(args, chans, count, crew);
    return false;
}

#endif
