/* The kernels of the abort, exit and soak tests. */
#include "test/endings/kernels.h"

#define MINUTE_NS 60000000000ULL

WORKER_FN void await_flag(const uint64_t *word)
{
    const uint64_t began_ns = ferry_now_ns();
    for (uint64_t polls = 1; !ferry_acquire_sys(word) && ferry_now_ns() - began_ns < MINUTE_NS; polls++)
        ferry_relax(polls);
}

WORKER_FN int block_channel(const struct wait_every_kind_arguments *in, const ferry_port *port)
{
    const ferry_payload payload = {{0}};
    ferry_ticket ticket;
    return ferry_call(port, in->blocker, &payload, &ticket);
}

WORKER_FN int flush_blocked_channel(const struct wait_every_kind_arguments *in)
{
    const uint64_t own_part = in->rank * in->staged_bytes;
    int status = ferry_put(&in->flushing, in->direct, 16 * in->rank + 8, in->direct, 16 * in->rank, 8);
    if (status == FERRY_OK)
        status = ferry_put(&in->flushing, in->staged, own_part, in->staged, own_part, in->staged_bytes);
    if (status == FERRY_OK)
        status = block_channel(in, &in->flushing);
    return status == FERRY_OK ? ferry_flush(&in->flushing) : status;
}

WORKER_FN int fill_fifo(const struct wait_every_kind_arguments *in)
{
    int status = block_channel(in, &in->pushing);
    for (uint64_t i = 1; i <= in->pushes && status == FERRY_OK; i++) {
        status = ferry_put_inline(&in->pushing, in->direct, 16 * in->rank, i, 8);
        ferry_store_sys(&in->progress->pushes, i);
    }
    return status == FERRY_OK ? ferry_flush(&in->pushing) : status;
}

WORKER_FN int exchange_with_other_peer(const struct wait_every_kind_arguments *in)
{
    await_flag(&in->progress->go);
    const int status = ferry_signal(&in->other_peer);
    return status == FERRY_OK ? ferry_wait(&in->other_peer, 1) : status;
}

WORKER_FN int wait_by_kind(const struct wait_every_kind_arguments *in, unsigned kind)
{
    const ferry_crew alone = {0, 1};
    const ferry_packet *nothing = &in->progress->nothing;
    uint64_t seen = 0;
    switch (kind) {
    case BY_WAIT:
        return ferry_wait(&in->waiting, 1);
    case BY_WAIT_UNTIL:
        return ferry_wait_until(&in->waiting, 1);
    case BY_WORD_WAIT:
        return ferry_word_wait(&in->waiting, nothing->half, 1, &seen);
    case BY_FLUSH:
        return flush_blocked_channel(in);
    case BY_PUSH:
        return fill_fifo(in);
    case BY_MEMORY_WAIT:
        return ferry_memory_wait(&in->memory, 1);
    case BY_PACKETS_WAIT:
        return ferry_packets_wait(&in->memory, alone, &seen, nothing, sizeof(seen), 1);
    case BY_TEAM_BARRIER:
        return ferry_team_barrier(&in->team, alone, 0);
    default:
        return exchange_with_other_peer(in);
    }
}

KERNEL(wait_every_kind)
{
    if (!(in->kinds >> self.id & 1))
        return;
    ferry_add_release_sys(&in->progress->started[self.id], 1);
    in->progress->statuses[self.id] = wait_by_kind(in, self.id);
    ferry_add_release_sys(&in->progress->ended[self.id], 1);
}

KERNEL(hold_stream)
{
    await_flag(in->release);
}

/* ---- The soak. Most rows are puts, which the proxy can coalesce; a few are inline, and fewer adds. ---- */

WORKER_FN bool is_added(uint64_t row)
{
    return row % 256 == 100;
}

WORKER_FN uint64_t place_of(const struct soak_arguments *in, struct worker self, uint64_t row)
{
    return (self.id / in->width * (in->rows + 1) + row) * in->width + self.id % in->width;
}

WORKER_FN uint64_t stamp_of(uint64_t round, uint64_t place)
{
    return (round + 1) << 32 | place;
}

WORKER_FN int send_round(const struct soak_arguments *in, struct worker self, uint64_t round)
{
    int status = ferry_wait_until(&in->port, round);
    for (uint64_t row = 0; row < in->rows && status == FERRY_OK; row++) {
        const uint64_t place = place_of(in, self, row);
        const uint64_t stamp = in->words[place] = stamp_of(round, place);
        status = is_added(row)    ? ferry_add(&in->port, in->region, 8 * place, stamp)
                 : row % 32 == 15 ? ferry_put_inline(&in->port, in->region, 8 * place, stamp, 8)
                                  : ferry_put(&in->port, in->region, 8 * place, in->region, 8 * place, 8);
    }
    const uint64_t last = place_of(in, self, in->rows);
    return status == FERRY_OK
               ? ferry_put_inline_signal(&in->port, in->region, 8 * last, stamp_of(round, last), 8)
               : status;
}

WORKER_FN int check_round(const struct soak_arguments *in, struct worker self, uint64_t round,
                          uint64_t *wrong)
{
    const int status = ferry_wait_until(&in->port, (round + 1) * self.count);
    for (uint64_t row = 0; row <= in->rows && status == FERRY_OK; row++) {
        const uint64_t place = place_of(in, self, row);
        const uint64_t sum = ((round + 1) * (round + 2) / 2 << 32) + (round + 1) * place;
        *wrong += in->words[place] != (row < in->rows && is_added(row) ? sum : stamp_of(round, place));
    }
    return status;
}

KERNEL(soak)
{
    int status = FERRY_OK;
    uint64_t wrong = 0;
    for (uint64_t round = in->first_round; round < in->first_round + in->rounds; round++) {
        if (status == FERRY_OK)
            status = in->sends ? send_round(in, self, round) : check_round(in, self, round, &wrong);
        worker_barrier(self);
        if (!in->sends && self.id == 0 && status == FERRY_OK)
            status = ferry_signal(&in->port);
    }
    in->wrong[self.id] = wrong;
    in->statuses[self.id] = status;
}
