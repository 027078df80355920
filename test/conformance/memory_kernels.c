#include "test/conformance/memory_kernels.h"

struct trade {
    uint64_t round, from, to, bytes;
};

/* In some rounds all of the data looks like no packet at all, or like the flag. */
WORKER_FN unsigned char traded_byte(uint64_t sender, struct trade trade, uint64_t i)
{
    if (trade.round % 7 == 3)
        return i % 4 == 0 && trade.round % 2 ? (unsigned char)trade.round : 0;
    return pattern_byte(2 * trade.round + sender, i);
}

/* Narrows a copy to this worker's warp's part of it, in odd rounds. */
WORKER_FN ferry_crew crew_for(struct worker self, struct trade *trade)
{
#ifdef __CUDACC__
    if (trade->round % 2 == 0)
        return ferry_block();
    const uint64_t first = trade->bytes * (self.id / 32) / (self.count / 32);
    trade->bytes = trade->bytes * (self.id / 32 + 1) / (self.count / 32) - first;
    trade->from += first;
    trade->to += first;
    return ferry_warp();
#else
    (void)trade;
    return (ferry_crew){self.id, self.count};
#endif
}

WORKER_FN int meet_peer(const ferry_memory_port *port, struct worker self, int status)
{
    worker_barrier(self);
    if (self.id == 0 && status == FERRY_OK)
        status = ferry_memory_signal(port);
    if (self.id == 0 && status == FERRY_OK)
        status = ferry_memory_wait(port, 1);
    worker_barrier(self);
    return status;
}

/* Counts the wrong bytes in a box, and clears it. */
WORKER_FN uint64_t empty_box(unsigned char *box, struct worker self, uint64_t sender, struct trade trade)
{
    uint64_t wrong = 0;
    for (uint64_t at = self.id; at < trade.to + trade.bytes + 64; at += self.count) {
        wrong += box[at] != (at - trade.to < trade.bytes ? traded_byte(sender, trade, at - trade.to) : 0);
        box[at] = 0;
    }
    return wrong;
}

WORKER_FN int trade_copies(const struct trade_in_memory_arguments *in, struct worker self, struct trade whole,
                           uint64_t *wrong)
{
    struct trade part = whole;
    const ferry_crew crew = crew_for(self, &part);
    unsigned char *gotten = in->base + (uint64_t)2 * BOX_BYTES;
    int status = ferry_memory_put(&in->port, crew, BOX_BYTES + part.to, in->base + part.from, part.bytes);
    status = meet_peer(&in->port, self, status);
    *wrong += empty_box(in->base + BOX_BYTES, self, 1 - in->rank, whole);
    if (status == FERRY_OK)
        status = ferry_memory_get(&in->port, crew, gotten + part.to, part.from, part.bytes);
    status = meet_peer(&in->port, self, status);
    *wrong += empty_box(gotten, self, 1 - in->rank, whole);
    return status;
}

/* Two places take turns. The peer has read a round's packets before it sends the next round's. */
WORKER_FN int trade_packets(const struct trade_in_memory_arguments *in, struct worker self,
                            struct trade trade, uint64_t *wrong)
{
    const ferry_crew crew = {self.id, self.count};
    const uint64_t place = PACKETS_AT + trade.round % 2 * 2 * BOX_BYTES;
    const ferry_u32 flag = (ferry_u32)trade.round;
    int status = ferry_packets_put(&in->port, crew, place, in->base + trade.from, trade.bytes, flag);
    if (status == FERRY_OK)
        status = ferry_packets_wait(&in->port, crew, in->base + BOX_BYTES + trade.to, in->base + place,
                                    trade.bytes, flag);
    worker_barrier(self);
    *wrong += empty_box(in->base + BOX_BYTES, self, 1 - in->rank, trade);
    return status;
}

KERNEL(trade_in_memory)
{
    struct verdict verdict = {FERRY_OK, 0};
    for (uint64_t round = 1; round <= in->rounds; round++) {
        const struct trade trade = {round, round % 17, round % 3 == 0 ? round % 17 : round * 4 % 23,
                                    1 + (round * 7919 % (BOX_BYTES - 100) >> round % 5 * 3)};
        for (uint64_t i = self.id; i < trade.bytes; i += self.count)
            in->base[trade.from + i] = traded_byte(in->rank, trade, i);
        worker_barrier(self);
        const int status = in->by_packets ? trade_packets(in, self, trade, &verdict.count)
                                          : trade_copies(in, self, trade, &verdict.count);
        verdict.status = verdict.status == FERRY_OK ? status : verdict.status;
    }
    in->verdicts[self.id] = verdict;
}

WORKER_FN int take_memory_step(const struct step_in_memory_arguments *in, ferry_crew crew, uint64_t *total)
{
    const ferry_memory_port *port = &in->port;
    const uint64_t timeout_ns = in->timeout_ms * 1000000;
    switch (in->verb) {
    case PUT:
        return ferry_memory_put(port, crew, in->offset, in->own, in->bytes);
    case GET:
        return ferry_memory_get(port, crew, in->own, in->offset, in->bytes);
    case PACKETS_PUT:
        return ferry_packets_put(port, crew, in->offset, in->own, in->bytes, (ferry_u32)in->value);
    case PACKETS_WAIT:
        return ferry_packets_wait_within(port, crew, in->own, in->own + in->offset, in->bytes,
                                         (ferry_u32)in->value, timeout_ns ? timeout_ns : FERRY_FOREVER);
    case SIGNAL:
        return ferry_memory_signal(port);
    case WAIT:
        return timeout_ns ? ferry_memory_wait_within(port, in->value, timeout_ns)
                          : ferry_memory_wait(port, in->value);
    case WAIT_UNTIL:
        return ferry_memory_wait_until(port, in->value);
    case POLL:
        return ferry_memory_poll(port, in->value);
    default:
        return ferry_memory_read(port, total);
    }
}

KERNEL(step_in_memory)
{
    const ferry_crew crew = {self.id, self.count};
    struct verdict verdict = {FERRY_OK, 0};
    for (uint64_t i = 0; i < in->times; i++) {
        verdict.status = take_memory_step(in, crew, &verdict.count);
        verdict.count += in->verb != READ && verdict.status == FERRY_OK;
    }
    in->verdicts[self.id] = verdict;
}
