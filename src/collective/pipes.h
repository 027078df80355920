/*
 * Sends and receives. Each pair of ranks has a pipe each way: a few slots at the receiver, and a count each
 * of those filled and freed. Within an island a pipe has several strands, which take a transfer's chunks in
 * turn. A block serves its strands as they become ready and never waits for one, so they all make progress.
 *
 * Within an island a slot's header announces itself, as a greeting does. Between GPUs so does the data of a
 * short transfer, which goes in packets beside its slot and so needs no fence.
 */
#ifndef FERRY_COLLECTIVE_PIPES_H
#define FERRY_COLLECTIVE_PIPES_H

#include "alarm.h"

/* One end of a strand. One thread looks after it, and the whole block copies for it. */
struct strand {
    const struct ferry_pipe_transfer *transfer; /* NULL once all are done */
    uint64_t at;                                /* in the transfer's data */
    uint64_t moved;                             /* slots, ever */
    uint64_t *kept;                             /* where that is between calls */
    const struct ferry_far_pipe *unflushed;     /* that it has sent to, or NULL */
    uint32_t index;
    bool is_ready;
    bool is_dropped; /* because its peer has gone */
};

BLOCK_FN uint32_t chunk_bytes(const struct ferry_coll_ground *ground,
                              const struct ferry_pipe_transfer *transfer)
{
    return (transfer->is_far ? ground->far_pipe_slots : ground->pipe_slots).part_bytes - FERRY_LINE_BYTES;
}

/* In the scratch memory of `holder`, for its pipes with `member`. */
BLOCK_FN uint64_t *pipe_word_at(const struct ferry_coll_ground *ground, uint32_t holder, uint32_t member,
                                const struct strand *strand, enum ferry_pipe_word word)
{
    const uint32_t part = (member * ground->strands + strand->index) * FERRY_PIPE_WORDS + word;
    return (uint64_t *)(ground->scratch.buffers.unicast[holder] + part_offset(ground->pipe_words, part));
}

BLOCK_FN uint64_t far_slot_offset(const struct ferry_coll_ground *ground, const struct strand *strand,
                                  uint32_t rank, bool is_inbox)
{
    const uint32_t part =
        (2 * rank + is_inbox) * FERRY_PIPE_SLOTS + (uint32_t)strand->moved % FERRY_PIPE_SLOTS;
    return part_offset(ground->far_pipe_slots, part);
}

/* Its first line holds the size and the purpose of the whole transfer. */
BLOCK_FN char *slot_of(const struct ferry_coll_ground *ground, const struct strand *strand)
{
    const struct ferry_pipe_transfer *transfer = strand->transfer;
    if (transfer->is_far)
        return ground->far + far_slot_offset(ground, strand, transfer->peer, transfer->receives);
    const uint32_t sender = transfer->receives ? transfer->member : ground->scratch.member;
    const uint32_t part = (sender * ground->strands + strand->index) * FERRY_PIPE_SLOTS +
                          (uint32_t)strand->moved % FERRY_PIPE_SLOTS;
    char *base = transfer->receives ? ground->scratch.own : ground->scratch.buffers.unicast[transfer->member];
    return base + part_offset(ground->pipe_slots, part);
}

BLOCK_FN bool is_short(const struct ferry_coll_ground *ground, const struct ferry_pipe_transfer *transfer)
{
    return !transfer->is_far && transfer->bytes <= ground->pipe_packets.part_bytes / 2;
}

/* It is never 0, and comes round again after 2^31 slots. */
BLOCK_FN uint32_t slot_flag(const struct ferry_coll_ground *ground, const struct strand *strand)
{
    return (ground->first_flag + (uint32_t)strand->moved) | 1U << 31;
}

BLOCK_FN uint64_t bytes_in_slot(const struct ferry_coll_ground *ground, const struct strand *strand)
{
    return least_of(strand->transfer->bytes - strand->at, chunk_bytes(ground, strand->transfer));
}

/* Finds the first transfer from this one on that has a chunk for the strand. Strand 0 has one of each. */
BLOCK_FN void start_transfer(const struct ferry_exchange_job *job, struct strand *strand, uint32_t index)
{
    do {
        strand->transfer = &job->transfers[index];
        strand->at = (uint64_t)strand->index * chunk_bytes(&job->ground, strand->transfer);
        if (strand->index == 0 || (!strand->transfer->is_far && strand->at < strand->transfer->bytes))
            return;
        index = strand->transfer->next;
    } while (index != 0);
    strand->transfer = 0;
}

BLOCK_FN bool open_strand(const struct ferry_exchange_job *job, struct strand *strand, uint32_t number)
{
    const struct ferry_coll_ground *ground = &job->ground;
    strand->index = number / job->first_count;
    strand->unflushed = 0;
    strand->is_dropped = false;
    start_transfer(job, strand, job->firsts[number % job->first_count]);
    const struct ferry_pipe_transfer *transfer = strand->transfer;
    if (!transfer)
        return true;
    strand->kept = transfer->is_far
                       ? &job->far_pipes[transfer->peer].slots_moved[transfer->receives]
                       : pipe_word_at(ground, ground->scratch.member, transfer->member, strand,
                                      transfer->receives ? FERRY_PIPE_RECEIVED : FERRY_PIPE_SENT);
    strand->moved = claim_count(strand->kept);
    return strand->moved != FERRY_IN_USE || give_up(ground, FERRY_ERR_ARGUMENT, FERRY_CAUSE_OVERLAP, 0);
}

/* Fails the call, but lets the block's other strands finish, since their peers are waiting. Returns true. */
RARE_FN bool drop_strand(const struct ferry_coll_ground *ground, struct strand *strand)
{
    const bool has_aborted = is_lost(ground, ground->scratch.member);
    give_up(ground, has_aborted ? FERRY_ERR_ABORTED : FERRY_ERR_PEER_GONE,
            has_aborted ? FERRY_CAUSE_PIPE : FERRY_CAUSE_LOST_PEER, strand->transfer->peer);
    return_count(strand->kept, strand->moved);
    strand->transfer = 0;
    strand->is_ready = false;
    strand->is_dropped = true;
    return true;
}

/* Sets `is_ready`. Within an island it costs a read of host memory to notice an exit, so not every look does.
 */
BLOCK_FN bool look_at_strand(const struct ferry_exchange_job *job, struct strand *strand, bool notices_exit)
{
    const struct ferry_coll_ground *ground = &job->ground;
    const struct ferry_pipe_transfer *transfer = strand->transfer;
    uint64_t count = 0;
    int status = FERRY_OK;
    strand->is_ready = false;
    if (!transfer)
        return true;
    if (RARELY(transfer->is_lost))
        return drop_strand(ground, strand);
    /* The status comes before the count, which so has all that the peer did before it left. */
    if (RARELY(notices_exit) && !transfer->is_far && ferry_far_acquire(ground->scratch.failure) != FERRY_OK &&
        is_lost(ground, transfer->member))
        status = FERRY_ERR_PEER_GONE;
    if (transfer->is_far) {
        const struct ferry_far_pipe *pipe = &job->far_pipes[transfer->peer];
        status = ferry_read(transfer->receives ? &pipe->data : &pipe->credits, &count);
        count -= ground->first_count;
    } else if (transfer->receives && is_short(ground, transfer) && status == FERRY_OK) {
        count = strand->moved + 1; /* the header tells */
    } else {
        /* [slot] Pairs with the release in hand_over(). */
        count = ferry_far_acquire(pipe_word_at(ground, ground->scratch.member, transfer->member, strand,
                                               transfer->receives ? FERRY_PIPE_FILLED : FERRY_PIPE_FREED));
    }
    strand->is_ready = transfer->receives ? count > strand->moved : count + FERRY_PIPE_SLOTS > strand->moved;
    if (RARELY(status != FERRY_OK) && !(strand->is_ready && transfer->receives))
        return is_mere_exit(ground, status)
                   ? heed_alarms(ground, FERRY_CAUSE_PIPE, transfer->peer) && drop_strand(ground, strand)
                   : lose_port(ground, status, FERRY_CAUSE_PIPE, transfer->peer);
    if (!strand->is_ready || !transfer->receives)
        return true;
    const struct ferry_signature ours = {transfer->bytes, job->purpose};
    const char *slot = slot_of(ground, strand);
    uint64_t header[GREETING_WORDS] = {0};
    for (unsigned i = 0; i < 2 && transfer->is_far; i++)
        header[i] = ferry_far_load((const uint64_t *)slot + i);
    strand->is_ready = transfer->is_far || load_greeting(slot, header, slot_flag(ground, strand));
    const struct ferry_signature theirs = {header[0], header[1]};
    return !strand->is_ready || check_signature(ground, FERRY_CAUSE_SIZES, transfer->peer, ours, theirs);
}

/* Tells the peer that the slot is full, or free again. */
BLOCK_FN int hand_over(const struct ferry_exchange_job *job, const struct strand *strand)
{
    const struct ferry_coll_ground *ground = &job->ground;
    const struct ferry_pipe_transfer *transfer = strand->transfer;
    const uint64_t header[GREETING_WORDS] = {transfer->bytes, job->purpose};
    if (!transfer->is_far) {
        uint64_t *word = pipe_word_at(ground, transfer->member, ground->scratch.member, strand,
                                      transfer->receives ? FERRY_PIPE_FREED : FERRY_PIPE_FILLED);
        if (!transfer->receives)
            store_greeting(slot_of(ground, strand), header, slot_flag(ground, strand));
        if (transfer->receives || is_short(ground, transfer))
            store_unfenced(word, strand->moved + 1);
        else
            store_release(word, strand->moved + 1); /* [slot] */
        return FERRY_OK;
    }
    for (unsigned i = 0; i < 2 && !transfer->receives; i++)
        ((uint64_t *)slot_of(ground, strand))[i] = header[i];
    const struct ferry_far_pipe *pipe = &job->far_pipes[transfer->peer];
    if (transfer->receives)
        return ferry_signal(&pipe->credits);
    return ferry_put_signal(&pipe->data, ground->far_ref, far_slot_offset(ground, strand, ground->rank, true),
                            ground->far_ref, far_slot_offset(ground, strand, transfer->peer, false),
                            FERRY_LINE_BYTES + bytes_in_slot(ground, strand));
}

BLOCK_FN bool advance_strand(const struct ferry_exchange_job *job, struct strand *strand)
{
    const struct ferry_pipe_transfer *transfer = strand->transfer;
    const int status = hand_over(job, strand);
    if (status != FERRY_OK)
        return give_up(&job->ground, status, FERRY_CAUSE_PIPE, transfer->peer);
    if (transfer->is_far && !transfer->receives)
        strand->unflushed = &job->far_pipes[transfer->peer];
    strand->moved++;
    strand->at +=
        (uint64_t)(transfer->is_far ? 1 : job->ground.strands) * chunk_bytes(&job->ground, transfer);
    if (strand->at < transfer->bytes)
        return true;
    strand->transfer = 0;
    if (transfer->next != 0)
        start_transfer(job, strand, transfer->next);
    if (!strand->transfer)
        return_count(strand->kept, strand->moved);
    return true;
}

#ifdef __CUDACC__

/* Two for each vector, half a part apart. */
BLOCK_FN ferry_packet *packets_of(const struct ferry_coll_ground *ground, const struct strand *strand)
{
    const struct ferry_pipe_transfer *transfer = strand->transfer;
    const uint32_t sender = transfer->receives ? transfer->member : ground->scratch.member;
    char *base = transfer->receives ? ground->scratch.own : ground->scratch.buffers.unicast[transfer->member];
    return (ferry_packet *)(base + part_offset(ground->pipe_packets,
                                               sender * FERRY_PIPE_SLOTS +
                                                   (uint32_t)strand->moved % FERRY_PIPE_SLOTS));
}

/* They were sent before the header, so a long wait means that the sender has failed, which it reports. */
BLOCK_FN bool move_packets(const struct ferry_coll_ground *ground, const struct strand *strand)
{
    const struct ferry_pipe_transfer *transfer = strand->transfer;
    const uint32_t at = threadIdx.x * VECTOR;
    if (at >= transfer->bytes)
        return true;
    const uint32_t bytes = (uint32_t)least_of(transfer->bytes - at, VECTOR);
    const uint32_t flag = slot_flag(ground, strand);
    ferry_packet *low = packets_of(ground, strand) + threadIdx.x;
    ferry_packet *high = low + ground->pipe_packets.part_bytes / 2 / sizeof(ferry_packet);
    if (!transfer->receives) {
        const ferry_vector own = load_part(transfer->data + at, bytes);
        ferry_packet_store(low, (uint64_t)own.word[1] << 32 | own.word[0], flag);
        ferry_packet_store(high, (uint64_t)own.word[3] << 32 | own.word[2], flag);
        return true;
    }
    uint64_t words[2], started_ns = 0;
    for (uint32_t looks = 1;
         !(ferry_packet_load(low, flag, &words[0]) & ferry_packet_load(high, flag, &words[1])); looks++)
        if (looks % FERRY_WORD_LOOKS_PER_CHECK == 0 &&
            !has_hope(ground, &started_ns, FERRY_CAUSE_PIPE, transfer->peer))
            return false;
    store_part(
        transfer->data + at,
        {{(uint32_t)words[0], (uint32_t)(words[0] >> 32), (uint32_t)words[1], (uint32_t)(words[1] >> 32)}},
        bytes);
    return true;
}

/* By the receiver, long before their flag returns. */
BLOCK_FN void wipe_old_packets(const struct ferry_coll_ground *ground, const struct strand *strand)
{
    if (!RARELY(slot_flag(ground, strand) % (1U << 30) < FERRY_PIPE_SLOTS) || strand->index != 0 ||
        strand->transfer->is_far || !strand->transfer->receives)
        return;
    synchronise();
    for (uint32_t i = threadIdx.x; i < ground->pipe_packets.part_bytes / VECTOR; i += blockDim.x)
        ((ferry_vector *)packets_of(ground, strand))[i] = ferry_vector{};
    __threadfence_system();
}

#else

/* On a CPU only an empty transfer is short. */
#define move_packets(ground, strand) true
#define wipe_old_packets(ground, strand) ((void)0)

#endif

/* By the whole block. Returns whether any strand was ready. A thread that gives up clears its `is_well`. */
BLOCK_FN bool copy_chunks(const struct ferry_coll_ground *ground, const struct strand *strands,
                          uint32_t count, bool *is_well)
{
    bool has_copied = false;
    for (const struct strand *strand = strands; strand < strands + count; strand++) {
        if (!strand->is_ready)
            continue;
        char *data = strand->transfer->data + strand->at;
        char *slot = slot_of(ground, strand) + FERRY_LINE_BYTES;
        const bool receives = strand->transfer->receives;
        if (is_short(ground, strand->transfer))
            *is_well &= move_packets(ground, strand);
        else
            copy_span(receives ? data : slot, receives ? slot : data, bytes_in_slot(ground, strand));
        wipe_old_packets(ground, strand);
        has_copied = true;
    }
    return has_copied;
}

/* The rails may not lead to the ranks that wait for these strands. */
BLOCK_FN void warn_far_peers(const struct ferry_exchange_job *job, const struct strand *strands,
                             uint32_t count)
{
    const uint64_t alarm = ferry_far_load(&own_alarm(&job->ground)->raised);
    for (const struct strand *strand = strands; strand < strands + count && alarm != 0; strand++)
        if (strand->transfer && strand->transfer->is_far)
            raise_far_alarm(&job->ground, &job->far_pipes[strand->transfer->peer].data, alarm);
}

/*
 * Returns false if one of this thread's strands was dropped. The flush lets this rank exit as soon as its
 * call has ended; if it fails, it is the peer that lacks data.
 */
BLOCK_FN bool close_strands(const struct ferry_coll_ground *ground, const struct strand *strands,
                            uint32_t count, ferry_crew crew)
{
    bool is_well = true;
    for (uint32_t i = crew.member; i < count && ground->survives_exits; i += crew.size) {
        if (strands[i].unflushed)
            flush_port(&strands[i].unflushed->data);
        is_well &= !strands[i].is_dropped;
    }
    return is_well;
}

/* An exit's alarm does not keep sends from starting, so they ask whether this rank itself has stopped. */
BLOCK_FN bool may_start(const struct ferry_coll_ground *ground)
{
    const uint64_t is_stopped = ferry_far_load(&own_alarm(ground)->is_stopped);
    return heed_alarms(ground, FERRY_CAUSE_NONE, 0) && is_stopped == 0;
}

/* `strands` has room for FERRY_TRANSFERS_AT_ONCE, and is shared by the block. Each thread gets its own
 * error. */
BLOCK_FN bool run_exchange(const struct ferry_exchange_job *job, struct strand *strands, ferry_crew crew,
                           uint32_t block, uint32_t blocks)
{
    const uint32_t count = (job->first_count * job->strands - block + blocks - 1) / blocks;
    uint64_t started_ns = 0;
    bool is_well = crew.member != crew.size - 1 || may_start(&job->ground);
    for (uint32_t i = crew.member; i < count; i += crew.size)
        is_well &= open_strand(job, &strands[i], block + i * blocks);
    for (uint64_t looks = 1;; looks++) {
        const bool checks = ferry_check_is_due(looks, FERRY_WORD_LOOKS_PER_CHECK);
        const struct ferry_pipe_transfer *open = 0;
        for (uint32_t i = crew.member; i < count && is_well; i += crew.size) {
            is_well = look_at_strand(job, &strands[i], checks && job->ground.survives_exits);
            open = strands[i].transfer ? strands[i].transfer : open;
        }
        if (is_well && open && checks)
            is_well = has_hope(&job->ground, &started_ns, FERRY_CAUSE_PIPE, open->peer);
        if (!holds_for_all(is_well))
            break;
        if (copy_chunks(&job->ground, strands, count, &is_well))
            looks = started_ns = 0;
        if (holds_for_all(!open))
            return close_strands(&job->ground, strands, count, crew);
        for (uint32_t i = crew.member; i < count && is_well; i += crew.size)
            is_well = !strands[i].is_ready || advance_strand(job, &strands[i]);
        ferry_relax(looks);
    }
    if (crew.member == 0)
        warn_far_peers(job, strands, count);
    return false;
}

#endif
