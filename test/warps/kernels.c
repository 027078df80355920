/* The kernels of the warp divergence tests. */
#include "test/warps/intrinsics.h"

#include "test/warps/kernels.h"

WORKER_FN uint64_t source_offset(unsigned thread)
{
    return thread * sizeof(struct thread_words) + offsetof(struct thread_words, source);
}

WORKER_FN uint64_t destination_offset(unsigned thread)
{
    return thread * sizeof(struct thread_words) + offsetof(struct thread_words, destination);
}

WORKER_FN int post(const ferry_port *port, ferry_ref region, enum posting posting, unsigned thread,
                   uint64_t stamp)
{
    const ferry_strides halves = {2, 4, 4};
    const uint64_t to = destination_offset(thread);
    int status = FERRY_OK;
    if (posting == POST_PUT)
        return ferry_put_signal(port, region, to, region, source_offset(thread), 8);
    if (posting == POST_INLINE)
        return ferry_put_inline_signal(port, region, to, stamp, 8);
    if (posting == POST_STRIDED)
        status = ferry_put_strided(port, region, to, region, source_offset(thread), 4, halves);
    return status == FERRY_OK ? ferry_signal(port) : status;
}

WORKER_FN int flush(const ferry_port *port, enum flushing flushing, uint64_t deadline)
{
    ferry_ticket ticket = {0};
    int status = ferry_flush_begin(port, &ticket);
    if (status != FERRY_OK || flushing != FLUSH_AND_TEST)
        return status == FERRY_OK ? ferry_ticket_wait(port, ticket) : status;
    do
        status = ferry_ticket_test(port, ticket);
    while (status == FERRY_AGAIN && ferry_now_ns() < deadline);
    return status;
}

/* A put is always flushed, since the next round writes to the same words. */
WORKER_FN int send_by_port(const struct diverge_arguments *in, struct action action, unsigned thread,
                           unsigned round, uint64_t deadline)
{
    const ferry_port *port = &in->ports[action.channel];
    const bool puts = action.posting != POST_SIGNAL;
    const uint64_t stamp = random_state(in->seed, (uint64_t)round << 16 | thread);
    int status = FERRY_OK;
    in->words[thread].source = stamp;
    for (unsigned i = 0; i < action.count && status == FERRY_OK; i++)
        status = post(port, in->region, action.posting, thread, stamp);
    if (status == FERRY_OK && (puts || in->waits_for_arrival || action.flushing != FLUSH_NEVER))
        status = flush(port, action.flushing, deadline);
    if (status == FERRY_OK && puts && ferry_load_sys(&in->words[thread].destination) != stamp)
        return FLUSH_WAS_EARLY;
    return status;
}

WORKER_FN int send_in_memory(const ferry_memory_port *port, unsigned count)
{
    int status = FERRY_OK;
    for (unsigned i = 0; i < count && status == FERRY_OK; i++)
        status = ferry_memory_signal(port);
    /* The adds may go through another mapping than this thread's loads do. */
    ferry_fence_sys();
    return status;
}

WORKER_FN int try_to_consume(const struct diverge_arguments *in, struct action action)
{
    const uint64_t timeout_ns = action.consuming == CONSUME_WAIT ? in->timeout_ns : 0;
    if (action.channel < PORTS)
        return action.consuming == CONSUME_POLL
                   ? ferry_poll(&in->ports[action.channel], action.count)
                   : ferry_wait_within(&in->ports[action.channel], action.count, timeout_ns);
    const ferry_memory_port *port = &in->memory_ports[action.channel - PORTS];
    return action.consuming == CONSUME_POLL ? ferry_memory_poll(port, action.count)
                                            : ferry_memory_wait_within(port, action.count, timeout_ns);
}

WORKER_FN int consume(const struct diverge_arguments *in, struct action action, uint64_t deadline)
{
    const bool have_arrived = in->waits_for_arrival || action.channel >= PORTS;
    for (;;) {
        const int status = try_to_consume(in, action);
        if (status != FERRY_AGAIN && status != FERRY_ERR_TIMEOUT)
            return status;
        if (have_arrived)
            return SIGNALS_WERE_MISSED;
        if (ferry_now_ns() >= deadline)
            return status;
    }
}

KERNEL(diverge)
{
    struct thread_result result = {FERRY_OK, 0};
    while (result.status == FERRY_OK && result.rounds < in->rounds) {
        const struct action action = choose_action(in->seed, self.id, result.rounds);
        const uint64_t deadline = ferry_now_ns() + in->timeout_ns;
        if (action.count > 0)
            result.status = action.channel < PORTS
                                ? send_by_port(in, action, self.id, result.rounds, deadline)
                                : send_in_memory(&in->memory_ports[action.channel - PORTS], action.count);
        if (action.count > 0 && result.status == FERRY_OK)
            result.status = consume(in, action, deadline);
        result.rounds += result.status == FERRY_OK;
    }
    in->thread_results[self.id] = result;
}

KERNEL(signal_and_wait)
{
    struct thread_result result = {FERRY_OK, 0};
    while (result.status == FERRY_OK && result.rounds < in->rounds) {
        result.status =
            in->puts ? post(&in->port, in->region, POST_PUT, self.id, 0) : ferry_signal(&in->port);
        if (result.status == FERRY_OK && in->flushes)
            result.status = ferry_flush(&in->port);
        if (result.status == FERRY_OK)
            result.status = ferry_wait(&in->port, 1);
        result.rounds += result.status == FERRY_OK;
    }
    in->thread_results[self.id] = result;
}
