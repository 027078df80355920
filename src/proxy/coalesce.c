#include "proxy/coalesce.h"

#include "proxy/queue.h"

#define EXTENT (((uint64_t)1 << FERRY_EXTENT_BITS) - 1)

/* The first signal of a run waits for all its bytes. */
enum { MOST_SIGNALLED_BYTES = 1 << 20 };

void ferry_coalesce_start(struct ferry_proxy_channel *channel, const struct ferry_slot *trigger)
{
    const struct ferry_proxy_connection *connection = channel->connection;
    const uint32_t opcode = ferry_unpack_opcode(trigger);
    const bool signals = opcode == FERRY_OPCODE_PUT_SIGNAL;
    const uint64_t bytes = trigger->word[3] & EXTENT;
    struct ferry_work *transfer = channel->batch_key.transfer;
    if ((opcode != FERRY_OPCODE_PUT && opcode != FERRY_OPCODE_GET && !signals) || bytes == 0 ||
        bytes > connection->link->longest_in_run)
        return;
    /* A team's member channel must check before each trigger that the fan-out has settled. */
    if (channel->has_fanout || transfer->initiator || transfer->by_network ||
        !connection->transport->takes_run(connection->link, &transfer->op, signals))
        return;
    channel->batch_key = (struct ferry_batch_key){.header = trigger->word[0],
                                                  .low_id = trigger->word[2] & ~EXTENT,
                                                  .high_id = trigger->word[3] & ~EXTENT,
                                                  .to_bytes = transfer->to->memory.bytes,
                                                  .from_bytes = transfer->from->memory.bytes,
                                                  .longest = connection->link->longest_in_run,
                                                  .next_to = transfer->op.to_offset + transfer->op.bytes,
                                                  .transfer = transfer,
                                                  .signal = signals ? channel->last : NULL};
    connection->thread->has_batch_keys = true;
}

/* Queues an empty run, and a signal of 0 if it will have some. Returns false if there is no room for them. */
static bool open_run(struct ferry_proxy_channel *channel)
{
    struct ferry_batch_key *key = &channel->batch_key;
    const struct ferry_work *before = key->transfer;
    const uint64_t header = key->header;
    ferry_piece *pieces = ferry_queue_room(channel) >= FERRY_ROOM_FOR_TRIGGER
                              ? ferry_run_alloc(&channel->connection->runs)
                              : NULL;
    if (!pieces)
        return false;
    const struct ferry_transfer_args args = {
        .kind = before->op.kind, .to = before->to, .from = before->from, .pieces = pieces};
    ferry_queue_transfer(channel, &args);
    if (key->signal) {
        key->transfer->op.is_signalled = true;
        ferry_queue_signal(channel, 0);
        key->signal = channel->last;
    }
    channel->connection->runs.pieces--; /* the queue entry already counts for the first piece */
    key->header = header;
    key->next = pieces;
    key->end = pieces + FERRY_RUN_PIECES;
    return true;
}

/* The piece starts where the last one ends. Adding it to a run would leave one long put in short pieces. */
static bool extend_first(struct ferry_batch_key *key, ferry_piece piece)
{
    struct ferry_op *op = &key->transfer->op;
    if (op->pieces || piece.from_offset != op->from_offset + op->bytes)
        return false;
    op->bytes += piece.bytes;
    key->next_to += piece.bytes;
    return true;
}

static inline void count_signal(struct ferry_batch_key *key)
{
    key->signal->amount++;
    if (key->transfer->op.bytes >= MOST_SIGNALLED_BYTES)
        key->end = key->next;
}

/* [slot-ready] After these XORs, a stale word has its top bit set, and another region's id some high bits. */
static inline ferry_piece read_piece(const struct ferry_slot *slot, uint64_t tag,
                                     const struct ferry_batch_key *key)
{
    return (ferry_piece){__atomic_load_n(&slot->word[1], __ATOMIC_ACQUIRE) ^ tag,
                         __atomic_load_n(&slot->word[2], __ATOMIC_ACQUIRE) ^ tag ^ key->low_id,
                         __atomic_load_n(&slot->word[3], __ATOMIC_ACQUIRE) ^ tag ^ key->high_id};
}

static inline bool fits(const struct ferry_batch_key *key, ferry_piece piece)
{
    return piece.bytes - 1 < key->longest && (piece.to_offset | piece.from_offset) <= EXTENT &&
           piece.to_offset + piece.bytes <= key->to_bytes &&
           piece.from_offset + piece.bytes <= key->from_bytes;
}

unsigned ferry_coalesce_take(struct ferry_proxy_thread *thread, struct ferry_ring *ring)
{
    const uint64_t size = (uint64_t)1 << ring->fifo.shift;
    const uint64_t tag = ferry_lap_tag(ring->tail, ring->fifo.shift);
    const uint64_t to_lap_end = size - ring->tail % size;
    const struct ferry_table *channels = &thread->proxy->channels;
    const struct ferry_slot *first = &ring->shared->slots[ring->tail % size];
    const struct ferry_slot *end = first + MIN(to_lap_end, FERRY_RUN_PIECES);
    const struct ferry_slot *slot = first;
    for (; slot < end; slot++) {
        const struct ferry_slot head = {{__atomic_load_n(&slot->word[0], __ATOMIC_ACQUIRE) ^ tag}};
        struct ferry_proxy_channel *channel = ferry_table_find(channels, ferry_unpack_channel(&head));
        if (!channel || channel->ring != ring || channel->batch_key.header != head.word[0])
            break;
        struct ferry_batch_key *key = &channel->batch_key;
        const ferry_piece piece = read_piece(slot, tag, key);
        if (!fits(key, piece))
            break;
        if (piece.to_offset == key->next_to && !key->signal) {
            if (extend_first(key, piece))
                continue;
            break;
        }
        if (key->next == key->end && !open_run(channel))
            break;
        *key->next++ = piece;
        key->next_to = piece.to_offset + piece.bytes;
        key->transfer->op.bytes += piece.bytes;
        key->transfer->op.value++;
        channel->connection->runs.pieces++;
        if (key->signal)
            count_signal(key);
    }
    ring->tail += (uint64_t)(slot - first);
    return (unsigned)(slot - first);
}
