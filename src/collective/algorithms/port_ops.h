/* One launch of port operations: either puts and signals, or waits. */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_PORT_OPS_H
#define FERRY_COLLECTIVE_ALGORITHMS_PORT_OPS_H

#include "abort.h"

enum { FERRY_PORT_OPS_AT_ONCE = 12 };

struct ferry_port_step {
    ferry_port port;
    ferry_port_op op;
    uint32_t block; /* that makes it */
};

struct ferry_port_ops_args {
    struct ferry_dev_comm dev;
    uint32_t count;
    struct ferry_port_step steps[FERRY_PORT_OPS_AT_ONCE];
};

BLOCK_FN bool has_left(int status)
{
    return status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_CLOSED;
}

BLOCK_FN bool conclude_step(const struct ferry_dev_comm *dev, const struct ferry_port_step *step, int status)
{
    return status == FERRY_OK ||
           fail_on_port(dev, has_left(status) ? FERRY_ERR_PEER_GONE : status,
                        has_left(status) ? FERRY_CAUSE_LOST_PEER : FERRY_CAUSE_P2P, (uint32_t)step->op.peer);
}

/* The whole block calls it. */
BLOCK_FN int post_step(const struct ferry_port_step *step, ferry_crew crew)
{
    const ferry_port_op *op = &step->op;
    if (op->bytes > 0)
        return ferry_put_signal_block(&step->port, op->to, op->to_offset, op->from, op->from_offset,
                                      op->bytes);
    return crew.member == 0 ? ferry_signal(&step->port) : FERRY_OK;
}

/*
 * Each thread gets its own result. A peer may leave as soon as it has seen the signal, which can be before
 * the flush has ended. So only a peer that had left before the post fails a put.
 */
BLOCK_FN bool run_port_ops(const struct ferry_port_ops_args *args, ferry_crew crew, uint32_t block)
{
    const struct ferry_dev_comm *dev = &args->dev;
    const bool waits = args->steps[0].op.signals > 0;
    bool ok = true;
    if (!holds_for_all(crew.member != 0 || may_start(dev)))
        return false;
    for (uint32_t i = crew.member; i < args->count; i += crew.size) {
        const struct ferry_port_step *step = &args->steps[i];
        uint64_t total = 0;
        if (step->block == block)
            ok &= conclude_step(dev, step,
                                waits ? ferry_wait(&step->port, step->op.signals)
                                      : ferry_read(&step->port, &total));
    }
    if (waits)
        return ok;
    ONE_BY_ONE
    for (uint32_t i = 0; i < args->count; i++)
        if (args->steps[i].block == block)
            ok &= conclude_step(dev, &args->steps[i], post_step(&args->steps[i], crew));
    synchronise();
    for (uint32_t i = crew.member; i < args->count; i += crew.size) {
        const int status = args->steps[i].block == block ? ferry_flush(&args->steps[i].port) : FERRY_OK;
        ok &= has_left(status) || conclude_step(dev, &args->steps[i], status);
    }
    return ok;
}

#endif
