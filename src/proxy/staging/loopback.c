/* Staging's copies within this rank. */
#include "proxy/staging/staging.h"

int ferry_loopback_create(const struct ferry_loopback_config *config, struct ferry_loopback *loopback)
{
    const struct ferry_loopback_transport transports[] = {config->for_host, config->for_gpu};
    int status = FERRY_OK;
    for (int i = 0; i < 2; i++) {
        struct ferry_loop *loop = &loopback->loops[i];
        *loop = (struct ferry_loop){.transport = transports[i].transport};
        if (loop->transport && status == FERRY_OK)
            status = loop->transport->connect(transports[i].state, config->locality, config->locality,
                                              &loop->link);
    }
    return status;
}

void ferry_loopback_destroy(struct ferry_loopback *loopback)
{
    for (int i = 0; i < 2; i++)
        if (loopback->loops[i].link)
            ferry_link_destroy(loopback->loops[i].transport, loopback->loops[i].link);
}

int ferry_loopback_submit(struct ferry_loopback *loopback, struct ferry_op *op, struct ferry_error *failure)
{
    const bool takes_gpu =
        op->to->reach == FERRY_REACH_GPU || (op->from && op->from->reach == FERRY_REACH_GPU);
    struct ferry_loop *loop = &loopback->loops[takes_gpu];
    if (!loop->link) {
        ferry_error_keep(failure,
                         ferry_fail(FERRY_ERR_UNSUPPORTED, "no transport can copy this GPU's memory"));
        return FERRY_OK;
    }
    op->is_hop = true;
    return loop->transport->submit(loop->link, op);
}

bool ferry_loopback_progress(struct ferry_loopback *loopback, struct ferry_op_queue *completed,
                             struct ferry_error *failure, struct ferry_error *stall)
{
    bool moved = false;
    for (struct ferry_loop *loop = loopback->loops; loop < loopback->loops + 2 && loop->link; loop++) {
        struct ferry_op_queue done = {NULL, NULL};
        moved |= loop->transport->progress(loop->link, &done);
        for (struct ferry_op *op; (op = ferry_op_queue_pop(&done));) {
            if (op->status != FERRY_OK)
                ferry_error_keep(failure, ferry_error_raise(&loop->link->failure));
            ferry_op_queue_push(completed, op);
        }
        if (loop->link->stall.status != FERRY_OK)
            *stall = loop->link->stall;
        loop->link->stall.status = FERRY_OK;
    }
    return moved;
}
