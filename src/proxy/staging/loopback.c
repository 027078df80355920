#include "proxy/staging/loopback.h"

int ferry_mover_create(const struct ferry_mover_config *config, struct ferry_mover *mover)
{
    const struct ferry_carrier carriers[] = {config->for_host, config->for_gpu};
    int status = FERRY_OK;
    for (int i = 0; i < 2; i++) {
        struct ferry_loop *loop = &mover->loops[i];
        *loop = (struct ferry_loop){.transport = carriers[i].transport};
        if (loop->transport && status == FERRY_OK)
            status = loop->transport->connect(carriers[i].state, config->site, config->site, &loop->link);
    }
    return status;
}

void ferry_mover_destroy(struct ferry_mover *mover)
{
    for (int i = 0; i < 2; i++)
        if (mover->loops[i].link)
            mover->loops[i].transport->disconnect(mover->loops[i].link);
}

int ferry_mover_submit(struct ferry_mover *mover, struct ferry_op *op, struct ferry_outcome *failure)
{
    const bool takes_gpu =
        op->to->reach == FERRY_REACH_GPU || (op->from && op->from->reach == FERRY_REACH_GPU);
    struct ferry_loop *loop = &mover->loops[takes_gpu];
    if (!loop->link) {
        ferry_outcome_keep(failure,
                           ferry_fail(FERRY_ERR_UNSUPPORTED, "no transport can copy this GPU's memory"));
        return FERRY_OK;
    }
    op->is_leg = true;
    return loop->transport->submit(loop->link, op);
}

bool ferry_mover_progress(struct ferry_mover *mover, struct ferry_op_queue *completed,
                          struct ferry_outcome *failure, struct ferry_outcome *stall)
{
    bool moved = false;
    for (struct ferry_loop *loop = mover->loops; loop < mover->loops + 2 && loop->link; loop++) {
        struct ferry_op_queue landed = {NULL, NULL};
        moved |= loop->transport->progress(loop->link, &landed);
        for (struct ferry_op *op; (op = ferry_op_queue_pop(&landed));) {
            if (op->status != FERRY_OK)
                ferry_outcome_keep(failure, ferry_outcome_raise(&loop->link->failure));
            ferry_op_queue_push(completed, op);
        }
        if (loop->link->stall.status != FERRY_OK)
            *stall = loop->link->stall;
        loop->link->stall.status = FERRY_OK;
    }
    return moved;
}
