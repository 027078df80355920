/* Dividing a list of port operations into launches of algorithms/port_ops.h. */
#include <assert.h>

#include "base/range.h"
#include "collective/algorithms/port_ops.h"
#include "collective/coll.h"

static_assert(sizeof(struct ferry_port_ops_args) <= 4096, "a kernel's arguments have a limit");

static int check_ops(const ferry_coll *coll, const ferry_port_op *ops, size_t count)
{
    if (count > 0 && !ops)
        return ferry_fail_null("ops");
    for (size_t i = 0; i < count; i++) {
        if (!ops[i].channel)
            return ferry_fail(FERRY_ERR_ARGUMENT, "the channel of operation %zu is NULL", i);
        if ((unsigned)ops[i].peer >= coll->dev.size)
            return ferry_fail(FERRY_ERR_ARGUMENT, "the peer of operation %zu is %d; allowed: 0 to %u", i,
                              ops[i].peer, coll->dev.size - 1);
        const ferry_port port = ferry_channel_port(ops[i].channel);
        if (port.fifo.key != FERRY_PORT_KEY(coll->side) || port.waiter_key != FERRY_PORT_KEY(coll->side))
            return ferry_fail(
                FERRY_ERR_PORT,
                "operation %zu takes a port channel whose poster and waiter are the coll's side", i);
    }
    return FERRY_OK;
}

/* Only one channel orders its puts, so a put to the same peer on another waits for the next launch. */
static bool fits_launch(const ferry_port_op *first, const ferry_port_op *op)
{
    if (op - first == FERRY_PORT_OPS_AT_ONCE || (op->signals > 0) != (first->signals > 0))
        return false;
    for (const ferry_port_op *earlier = first; earlier < op && op->signals == 0; earlier++)
        if (earlier->peer == op->peer && earlier->channel != op->channel)
            return false;
    return true;
}

/* Each peer's puts go to one block, which keeps their order. One block's threads make all the waits. */
static uint32_t assign_blocks(const ferry_coll *coll, struct ferry_port_ops_args *args)
{
    uint32_t peers = 0;
    for (uint32_t i = 0; i < args->count && args->steps[i].op.signals == 0; i++) {
        uint32_t first = 0;
        while (args->steps[first].op.peer != args->steps[i].op.peer)
            first++;
        args->steps[i].block = first < i ? args->steps[first].block : peers++ % coll->blocks;
    }
    return (uint32_t)ferry_clamp(peers, 1, coll->blocks);
}

static int launch(ferry_coll *coll, const ferry_port_op *ops, uint32_t count, ferry_cuda_stream stream)
{
    struct ferry_port_ops_args args = {.dev = coll->dev, .count = count};
    bool copies = false;
    args.dev.needs_only_its_peers = coll->dev.survives_exits;
    for (uint32_t i = 0; i < count; i++) {
        args.steps[i] = (struct ferry_port_step){ferry_channel_port(ops[i].channel), ops[i], 0};
        copies |= ops[i].bytes > 0;
    }
    const uint32_t blocks = assign_blocks(coll, &args);
    if (ferry_coll_is_on_gpu(coll))
        return ferry_ordered_launch(coll, coll->kernels.port_ops, blocks,
                                    copies ? FERRY_COLL_THREADS : FERRY_PORT_OPS_AT_ONCE, stream, &args.dev);
    return run_port_ops(&args, ferry_block(), 0) ? FERRY_OK : ferry_coll_status(coll);
}

int ferry_coll_run_port_ops(ferry_coll *coll, const ferry_port_op *ops, size_t count,
                            ferry_cuda_stream stream)
{
    int status = ferry_coll_check_caller(coll);
    if (status != FERRY_OK)
        return status;
    FERRY_RANGE(coll->comm, "puts, signals and waits");
    status = check_ops(coll, ops, count);
    if (status == FERRY_OK)
        status = ferry_coll_check_p2p(coll);
    for (size_t first = 0, end = 0; first < count && status == FERRY_OK; first = end) {
        while (end < count && fits_launch(&ops[first], &ops[end]))
            end++;
        status = ferry_coll_launched(coll, launch(coll, ops + first, (uint32_t)(end - first), stream));
    }
    return status;
}
