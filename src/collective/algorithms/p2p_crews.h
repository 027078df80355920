/*
 * A quicker way for a GPU to run the usual group: it stays in the island, and each FIFO has one transfer of
 * one record. Each channel gets a crew of warps to itself, which can simply wait, with the channel in its
 * registers. The crew's first thread leads: it polls, and tells the peer. The other end may run p2p.h.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_P2P_CREWS_H
#define FERRY_COLLECTIVE_ALGORITHMS_P2P_CREWS_H

#include "p2p.h"

/* What a leader has found out for its crew. */
struct crew_shared {
    uint64_t position;
    uint32_t record;
    bool by_packets;
};

struct channel_crew : ferry_crew {
    uint32_t barrier;
    crew_shared *shared;
};

/* Synchronises the crew too. */
BLOCK_FN bool holds_for_crew(const channel_crew &crew, bool condition)
{
    uint32_t holds;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.and.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
        : "=r"(holds)
        : "r"((uint32_t)condition), "r"(crew.barrier), "r"(crew.size)
        : "memory");
    return holds;
}

RARE_FN void copy_unaligned(ferry_crew crew, char *to, const char *from, uint32_t bytes)
{
    ferry_copy_together<true>(crew, to, from, bytes);
}

BLOCK_FN void copy_by_crew(ferry_crew crew, char *to, const char *from, uint32_t bytes)
{
    enum { DEPTH = 8 };
    const uint32_t whole = ((uint64_t)to | (uint64_t)from) % VECTOR == 0 ? bytes / VECTOR * VECTOR : 0;
    ONE_BY_ONE
    for (uint32_t at = crew.member * VECTOR; at < whole;) {
        /* Hidden from the compiler, which would keep each multiple in registers for the whole kernel. */
        uint32_t step = crew.size * VECTOR;
        asm volatile("" : "+r"(step));
        const char *source = from + at;
        char *target = to + at;
        ferry_vector vectors[DEPTH] = {};
#pragma unroll
        for (int i = 0; i < DEPTH; i++, source += step)
            if (i == 0 || at + i * step < whole)
                vectors[i] = ferry_vector_load(source);
#pragma unroll
        for (int i = 0; i < DEPTH && at < whole; i++, at += step, target += step)
            ferry_vector_store(target, vectors[i]);
    }
    if (RARELY(whole < bytes))
        copy_unaligned(crew, to + whole, from + whole, bytes - whole);
}

BLOCK_FN void copy_chunk(const ferry_p2p_channel *chan, ferry_crew crew, char *in_ring)
{
    char *data = chan->transfer.data + chan->at;
    const bool receives = chan->transfer.receives;
    copy_by_crew(crew, receives ? data : in_ring, receives ? in_ring : data, bytes_in_record(chan));
}

/* ---- The leader's part ---- */

RARE_FN bool check_start(const ferry_dev_comm *dev, uint64_t position)
{
    return may_start(dev) &&
           (position != FERRY_IN_USE || fail_call(dev, FERRY_ERR_ARGUMENT, FERRY_CAUSE_OVERLAP, 0));
}

/* It takes a copy, so that the channel can stay in registers. */
RARE_FN void give_up(const ferry_exchange_args *args, ferry_p2p_channel chan)
{
    if (chan.waits_locally)
        cancel_chan(args, &chan);
    else
        lose_peer(args, &chan, FERRY_ERR_PEER_GONE);
}

/* Calls `poll` until it returns true. With `opens`, the first call's loads go together with the claim. */
template <bool opens, typename Poll>
BLOCK_FN bool await_chan(const ferry_exchange_args *args, ferry_p2p_channel *chan, Poll poll)
{
    const ferry_dev_comm *dev = &args->dev;
    uint64_t started_ns = 0, is_stopped = 0, abort_flag = 0;
    bool has_left = false;
    if (opens) {
        chan->position = claim_count(chan->kept);
        is_stopped = ferry_load_sys(&local_words(dev)->is_stopped);
        abort_flag = ferry_load_sys(&abort_words(dev)->flag);
    }
    ONE_BY_ONE
    for (uint32_t polls = 1;; polls++) {
        const bool is_ready = poll();
        /* With several islands, there is another abort flag to read. */
        const bool is_doubtful =
            is_stopped | abort_flag | (chan->position == FERRY_IN_USE) | (uint64_t)dev->inter_buf;
        if (opens && RARELY(is_doubtful) && polls == 1 && !check_start(dev, chan->position))
            return false;
        if (is_ready)
            return true;
        if (RARELY(has_left)) {
            give_up(args, *chan);
            return false;
        }
        if (!RARELY(polls % FERRY_WORD_POLLS_PER_CHECK == 0))
            continue;
        /* Only a channel that waits for the peer has a deadline, or can tell what the peer's exit means. */
        started_ns = chan->waits_locally ? 0 : started_ns;
        has_left = dev->survives_exits &&
                   (chan->waits_locally ? ferry_load_gpu(&handover_of(args, chan)->is_dropped) != 0
                                        : has_member_left(dev, chan->transfer.member));
        if (!has_left && !may_wait_on(dev, &started_ns, FERRY_CAUSE_P2P, chan->transfer.peer))
            return false;
    }
}

/* Opens channel 0, and waits until its record can be copied. */
BLOCK_FN bool await_record(const ferry_exchange_args *args, ferry_p2p_channel *chan)
{
    uint64_t header[HEADER_WORDS] = {0};
    if (!chan->transfer.receives)
        return await_chan<true>(args, chan, [&] { return poll_sender(args, chan), chan->is_ready; });
    return await_chan<true>(args, chan, [&] { return poll_receiver(args, chan, header), chan->is_ready; }) &&
           check_sizes(&args->dev, chan->transfer.peer, header[RECORD_TRANSFER_BYTES], chan->transfer.bytes);
}

BLOCK_FN void wipe_alone(const ferry_exchange_args *args, const ferry_p2p_channel *chan)
{
    if (is_wipe_due(args, chan))
        wipe_packets(packets_of(args, chan), args->areas.packets.part_bytes, packet_header(args, chan),
                     {0, 1});
}

BLOCK_FN bool lead_stripes(const ferry_exchange_args *args, ferry_p2p_channel *chan)
{
    if (!await_record(args, chan))
        return false;
    wipe_alone(args, chan);
    hand_over(args, chan);
    return await_chan<false>(args, chan, [&] { return poll_handover(args, chan), chan->is_ready; }) &&
           hand_over(args, chan);
}

/* ---- The whole crew's part ---- */

template <bool is_short>
BLOCK_FN bool run_record(const ferry_exchange_args *args, ferry_p2p_channel *chan, const channel_crew &crew)
{
    const ferry_p2p_transfer *transfer = &chan->transfer;
    /* What may go as packets is loaded while the leader polls. */
    const bool is_loaded = is_short && !transfer->receives && transfer->bytes <= crew.size * VECTOR &&
                           (uint64_t)transfer->data % VECTOR == 0 &&
                           (crew.member + 1) * VECTOR <= transfer->bytes;
    const ferry_vector first =
        is_loaded ? ferry_vector_load(transfer->data + crew.member * VECTOR) : ferry_vector{};
    bool ok = true;
    if (crew.member == 0) {
        ok = await_record(args, chan);
        crew.shared->position = chan->position;
        crew.shared->by_packets = chan->by_packets;
    }
    if (!holds_for_crew(crew, ok))
        return false;
    chan->position = crew.shared->position;
    chan->by_packets = crew.shared->by_packets;
    if (chan->by_packets && is_loaded) {
        send_vector(args, chan, crew.member, first);
    } else if (chan->by_packets) {
        ONE_BY_ONE
        for (uint32_t i = crew.member; i * VECTOR < chan->transfer.bytes && ok; i += crew.size)
            ok = move_as_packets(args, chan, i);
    } else {
        copy_chunk(chan, crew, record_at(args, chan, chan->position) + FERRY_LINE_BYTES);
    }
    ok = holds_for_crew(crew, ok);
    if (!ok || crew.member != 0)
        return ok;
    const uint64_t next = position_after(chan->position, chan->by_packets ? 0 : length_of(chan),
                                         chan->transfer.ring.part_bytes);
    wipe_alone(args, chan);
    post_in_island(args, chan, next);
    chan->position = next;
    return true;
}

BLOCK_FN bool run_stripe(const ferry_exchange_args *args, ferry_p2p_channel *chan, const channel_crew &crew)
{
    bool ok = true;
    if (crew.member == 0) {
        ok = await_chan<true>(args, chan, [&] { return poll_handover(args, chan), !chan->waits_locally; });
        crew.shared->record = chan->record;
    }
    ONE_BY_ONE
    while (chan->at < chan->transfer.bytes) {
        if (crew.member == 0 && ok)
            ok = await_chan<false>(args, chan, [&] { return poll_stripe(args, chan), chan->is_ready; });
        if (!holds_for_crew(crew, ok))
            return false;
        chan->record = crew.shared->record;
        copy_chunk(chan, crew, stripe_slot(args, chan));
        holds_for_crew(crew, true);
        if (crew.member == 0) {
            advance_stripe(args, chan);
        } else {
            chan->turn++;
            chan->at += (uint64_t)chan->stripes * chan->chunk_bytes;
        }
    }
    return true;
}

BLOCK_FN bool run_own_copy(const ferry_exchange_args *args, ferry_p2p_channel *chan, const channel_crew &crew)
{
    if (!holds_for_crew(crew, crew.member != 0 || may_start(&args->dev)))
        return false;
    ONE_BY_ONE
    for (; chan->at < chan->transfer.bytes; chan->at += (uint64_t)args->areas.channels * chan->chunk_bytes)
        copy_by_crew(crew, chan->transfer.copy_to + chan->at, chan->transfer.data + chan->at,
                     bytes_in_record(chan));
    return true;
}

/* With `is_short`, no transfer has stripes and each has a block, which saves many instructions. */
template <bool is_short>
BLOCK_FN bool run_channel(const ferry_exchange_args *args, uint32_t number, const channel_crew &crew)
{
    ferry_p2p_channel chan = {};
    const ferry_p2p_transfer *given = &args->transfers[is_short ? number : locate_chan(args, &chan, number)];
    /* Field by field, or the compiler would piece the bit fields together byte by byte. */
    chan.transfer.data = given->data;
    chan.transfer.copy_to = given->copy_to;
    chan.transfer.bytes = given->bytes;
    chan.transfer.peer = given->peer;
    chan.transfer.member = given->member;
    chan.transfer.route = given->route;
    chan.transfer.receives = given->receives;
    chan.chunk_bytes = FERRY_MAX_RECORD - FERRY_LINE_BYTES;
    if (!is_short && !find_first_chunk(args, &chan))
        return true;
    if (is_to_self(&chan))
        return run_own_copy(args, &chan, crew);
    chan.transfer.route = FERRY_IN_ISLAND; /* as it was, but now the compiler knows */
    find_island_places(args, &chan);
    const bool ok = chan.stripes == 0 ? run_record<is_short>(args, &chan, crew)
                    : chan.index > 0  ? run_stripe(args, &chan, crew)
                                      : crew.member != 0 || lead_stripes(args, &chan);
    if (crew.member == 0 && ok)
        return_count(chan.kept, chan.position);
    else if (crew.member == 0 && args->dev.needs_only_its_peers)
        drop_handovers(args, &chan);
    return ok;
}

/* A FIFO's two directions have neighbouring numbers, so a block first sends and then receives. */
BLOCK_FN bool run_crews(const ferry_exchange_args *args, crew_shared *shared)
{
    if (args->wide_fifos == 0 && args->fifos == gridDim.x)
        return run_channel<true>(args, blockIdx.x, {{threadIdx.x, blockDim.x}, 1, shared});
    const uint32_t channels = FERRY_CHANNELS_IN(args);
    const uint32_t crews = channels <= gridDim.x ? 1 : (channels + gridDim.x - 1) / gridDim.x;
    const uint32_t size = crews == 1 ? blockDim.x : blockDim.x / FERRY_WARP_SIZE / crews * FERRY_WARP_SIZE;
    const uint32_t index = crews == 1 ? 0 : threadIdx.x / size;
    const uint32_t number = blockIdx.x * crews + index;
    return index >= crews || number >= channels ||
           run_channel<false>(args, number, {{threadIdx.x - index * size, size}, 1 + index, &shared[index]});
}

#endif
