/* The kernels of the memory channel tests. */
#include "test/conformance/memory_kernels.h"

struct exchange {
    uint64_t round, from, to, bytes;
};

/* In some rounds all of the data is zero, like an empty packet, or equals the packets' flag. */
WORKER_FN unsigned char exchanged_byte(uint64_t sender, struct exchange exchange, uint64_t i)
{
    if (exchange.round % 7 == 3)
        return i % 4 == 0 && exchange.round % 2 ? (unsigned char)exchange.round : 0;
    return pattern_byte(2 * exchange.round + sender, i);
}

/* Narrows a copy to this worker's warp's part of it, in odd rounds. */
WORKER_FN ferry_crew crew_for(struct worker self, struct exchange *exchange)
{
#ifdef __CUDACC__
    if (exchange->round % 2 == 0)
        return ferry_block();
    const uint64_t first = exchange->bytes * (self.id / 32) / (self.count / 32);
    exchange->bytes = exchange->bytes * (self.id / 32 + 1) / (self.count / 32) - first;
    exchange->from += first;
    exchange->to += first;
    return ferry_warp();
#else
    (void)exchange;
    return (ferry_crew){self.id, self.count};
#endif
}

WORKER_FN int sync_with_peer(const ferry_memory_port *port, struct worker self, int status)
{
    worker_barrier(self);
    if (self.id == 0 && status == FERRY_OK)
        status = ferry_memory_signal(port);
    if (self.id == 0 && status == FERRY_OK)
        status = ferry_memory_wait(port, 1);
    worker_barrier(self);
    return status;
}

/* Counts the wrong bytes in a buffer, and clears it. */
WORKER_FN uint64_t check_and_clear(unsigned char *buffer, struct worker self, uint64_t sender,
                                   struct exchange exchange)
{
    uint64_t wrong = 0;
    for (uint64_t at = self.id; at < exchange.to + exchange.bytes + 64; at += self.count) {
        wrong += buffer[at] !=
                 (at - exchange.to < exchange.bytes ? exchanged_byte(sender, exchange, at - exchange.to) : 0);
        buffer[at] = 0;
    }
    return wrong;
}

WORKER_FN int exchange_copies(const struct exchange_in_memory_arguments *in, struct worker self,
                              struct exchange whole, uint64_t *wrong)
{
    struct exchange part = whole;
    const ferry_crew crew = crew_for(self, &part);
    unsigned char *fetched = in->base + (uint64_t)2 * BUFFER_BYTES;
    int status = ferry_memory_put(&in->port, crew, BUFFER_BYTES + part.to, in->base + part.from, part.bytes);
    status = sync_with_peer(&in->port, self, status);
    *wrong += check_and_clear(in->base + BUFFER_BYTES, self, 1 - in->rank, whole);
    if (status == FERRY_OK)
        status = ferry_memory_get(&in->port, crew, fetched + part.to, part.from, part.bytes);
    status = sync_with_peer(&in->port, self, status);
    *wrong += check_and_clear(fetched, self, 1 - in->rank, whole);
    return status;
}

/* Two packet buffers alternate. The peer has read a round's packets before it sends the next round's. */
WORKER_FN int exchange_packets(const struct exchange_in_memory_arguments *in, struct worker self,
                               struct exchange exchange, uint64_t *wrong)
{
    const ferry_crew crew = {self.id, self.count};
    const uint64_t place = PACKETS_AT + exchange.round % 2 * 2 * BUFFER_BYTES;
    const ferry_u32 flag = (ferry_u32)exchange.round;
    int status = ferry_packets_put(&in->port, crew, place, in->base + exchange.from, exchange.bytes, flag);
    if (status == FERRY_OK)
        status = ferry_packets_wait(&in->port, crew, in->base + BUFFER_BYTES + exchange.to, in->base + place,
                                    exchange.bytes, flag);
    worker_barrier(self);
    *wrong += check_and_clear(in->base + BUFFER_BYTES, self, 1 - in->rank, exchange);
    return status;
}

KERNEL(exchange_in_memory)
{
    struct worker_result result = {FERRY_OK, 0};
    for (uint64_t round = 1; round <= in->rounds; round++) {
        const struct exchange exchange = {round, round % 17, round % 3 == 0 ? round % 17 : round * 4 % 23,
                                          1 + (round * 7919 % (BUFFER_BYTES - 100) >> round % 5 * 3)};
        for (uint64_t i = self.id; i < exchange.bytes; i += self.count)
            in->base[exchange.from + i] = exchanged_byte(in->rank, exchange, i);
        worker_barrier(self);
        const int status = in->by_packets ? exchange_packets(in, self, exchange, &result.count)
                                          : exchange_copies(in, self, exchange, &result.count);
        result.status = result.status == FERRY_OK ? status : result.status;
    }
    in->results[self.id] = result;
}

WORKER_FN int take_memory_step(const struct step_in_memory_arguments *in, ferry_crew crew, uint64_t *total)
{
    const ferry_memory_port *port = &in->port;
    const uint64_t timeout_ns = in->timeout_ms * 1000000;
    switch (in->op) {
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
    struct worker_result result = {FERRY_OK, 0};
    for (uint64_t i = 0; i < in->times; i++) {
        result.status = take_memory_step(in, crew, &result.count);
        result.count += in->op != READ && result.status == FERRY_OK;
    }
    in->results[self.id] = result;
}
