/* The kernels that run and time a cell's copies, and that fill and check their data. */
#include "bench/bandwidth/transfer_kernels.h"

/* Enough repeats to hide the proxy's round trip, and so few that no transfer starves another. */
#define MAX_IN_FLIGHT 4

struct transfer {
    ferry_port port;
    uint64_t dst_offset, repeats;
    ferry_ticket tickets[MAX_IN_FLIGHT];
};

WORKER_FN int first_failure(int earlier, int later)
{
    return earlier == FERRY_OK ? later : earlier;
}

WORKER_FN void transfer_begin(const struct run_transfers_arguments *in, unsigned index,
                              struct transfer *transfer)
{
    const struct cell_copy copy = cell_copy_at(&in->cell, index);
    const int peer = copy.producer == copy.from ? copy.to : copy.from;
    transfer->port = in->cell.pattern == PATTERN_MULTICAST
                         ? in->to_team
                         : *ferry_port_find(&in->ports, peer, CHANNEL_DATA + copy.channel);
    transfer->dst_offset = destination_offset(in->part_bytes, copy.destination);
    transfer->repeats = 0;
}

/* Repeats write the same bytes, so each needs a flush behind it to keep it in order. */
WORKER_FN int transfer_repeat(const struct run_transfers_arguments *in, struct transfer *transfer)
{
    const ferry_port *port = &transfer->port;
    ferry_ticket *ticket = &transfer->tickets[transfer->repeats % MAX_IN_FLIGHT];
    const uint64_t from = source_offset(transfer->repeats);
    int status = transfer->repeats < MAX_IN_FLIGHT ? FERRY_OK : ferry_ticket_wait(port, *ticket);
    if (status != FERRY_OK)
        return status;
    status = in->cell.pattern == PATTERN_READ
                 ? ferry_get(port, in->data, transfer->dst_offset, in->data, from, in->bytes)
                 : ferry_put(port, in->data, transfer->dst_offset, in->data, from, in->bytes);
    transfer->repeats++;
    return status == FERRY_OK ? ferry_flush_begin(port, ticket) : status;
}

WORKER_FN int transfer_end(const struct transfer *transfer)
{
    return ferry_ticket_wait(&transfer->port, transfer->tickets[(transfer->repeats - 1) % MAX_IN_FLIGHT]);
}

WORKER_FN int transfer_timed(const struct run_transfers_arguments *in, struct transfer *transfer,
                             uint64_t *took_ns)
{
    const uint64_t start = ferry_now_ns();
    int status = transfer_repeat(in, transfer);
    while (status == FERRY_OK && transfer->repeats < in->iters)
        status = transfer_repeat(in, transfer);
    status = status == FERRY_OK ? transfer_end(transfer) : status;
    *took_ns = ferry_now_ns() - start;
    return status;
}

WORKER_FN const ferry_port *to_producer(const struct run_transfers_arguments *in, unsigned index,
                                        unsigned channel)
{
    return ferry_port_find(&in->ports, cell_copy_at(&in->cell, index).producer, channel);
}

WORKER_FN int await_others(const struct run_transfers_arguments *in)
{
    int status = FERRY_OK;
    for (unsigned index = 1; index < cell_count(&in->cell) && status == FERRY_OK; index++)
        status = ferry_wait(to_producer(in, index, CHANNEL_READY), 1);
    return status;
}

WORKER_FN int signal_others(const struct run_transfers_arguments *in, unsigned channel)
{
    int status = FERRY_OK;
    for (unsigned index = 1; index < cell_count(&in->cell); index++)
        status = first_failure(status, ferry_signal(to_producer(in, index, channel)));
    return status;
}

/* Copy 0 is released by a signal too, or it would have a head start. */
WORKER_FN int release_all(const struct run_transfers_arguments *in)
{
    int status = await_others(in);
    status = first_failure(status, signal_others(in, CHANNEL_GO));
    return first_failure(status, ferry_signal(to_producer(in, 0, CHANNEL_GO)));
}

WORKER_FN int run_together(const struct run_transfers_arguments *in, unsigned index,
                           struct transfer *transfer, uint64_t *took_ns)
{
    int status = index == 0 ? release_all(in) : ferry_signal(to_producer(in, 0, CHANNEL_READY));
    status = status == FERRY_OK ? ferry_wait(to_producer(in, 0, CHANNEL_GO), 1) : status;
    return status == FERRY_OK ? transfer_timed(in, transfer, took_ns) : status;
}

/* The others are stopped even after a failure, as they have no deadline of their own. */
WORKER_FN int run_among_others(const struct run_transfers_arguments *in, struct transfer *transfer,
                               uint64_t *took_ns)
{
    int status = await_others(in);
    status = status == FERRY_OK ? transfer_timed(in, transfer, took_ns) : status;
    return first_failure(status, signal_others(in, CHANNEL_STOP));
}

WORKER_FN int interfere(const struct run_transfers_arguments *in, struct transfer *transfer)
{
    const ferry_port *stop = to_producer(in, 0, CHANNEL_STOP);
    int status = transfer_repeat(in, transfer);
    status = first_failure(status, ferry_signal(to_producer(in, 0, CHANNEL_READY)));
    while (status == FERRY_OK) {
        status = ferry_poll(stop, 1);
        if (status == FERRY_OK)
            return transfer_end(transfer);
        status = status == FERRY_AGAIN ? transfer_repeat(in, transfer) : status;
    }
    return status;
}

KERNEL(run_transfers)
{
    const unsigned index = in->first + self.id;
    uint64_t took_ns = 0;
    struct transfer transfer;
    transfer_begin(in, index, &transfer);
    if (!in->others_interfere)
        in->statuses[self.id] = run_together(in, index, &transfer, &took_ns);
    else
        in->statuses[self.id] =
            index == 0 ? run_among_others(in, &transfer, &took_ns) : interfere(in, &transfer);
    in->results[index].repeats = transfer.repeats;
    in->results[index].took_ns = took_ns;
}

/* None of its bytes is 0. */
WORKER_FN uint64_t source_word(uint64_t seed, uint64_t index)
{
    const uint64_t mixed = (index + seed * 0xd1342543de82ef95) * 0x9e3779b97f4a7c15;
    return (mixed ^ mixed >> 32) | 0x0101010101010101;
}

/* Counts the bytes that differ among the first `bytes` of a word. */
WORKER_FN uint64_t count_differing(uint64_t difference, uint64_t bytes)
{
    uint64_t count = 0;
    for (; difference != 0 && bytes > 0; difference >>= 8, bytes--)
        count += (difference & 0xff) != 0;
    return count;
}

KERNEL(span_verifier)
{
    const struct span_verifier_arguments span = *in; /* which no store to the words can change */
    uint64_t wrong = 0;
    for (uint64_t at = self.id; at * 8 < span.bytes; at += self.count) {
        const uint64_t word = span.step == SPAN_CLEAR ? 0 : source_word(span.seed, span.offset / 8 + at);
        if (span.step == SPAN_CHECK)
            wrong += count_differing(span.words[at] ^ word, span.bytes - at * 8);
        else
            span.words[at] = word;
    }
    span.wrong[self.id] = wrong;
}
