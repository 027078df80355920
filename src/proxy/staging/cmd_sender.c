#include "proxy/staging/cmd_sender.h"

#include <stddef.h>

#define AT(field) offsetof(struct ferry_cmd_ring, field)

static struct ferry_cmd_ring *copy_of(const struct ferry_cmd_sender *sender)
{
    return (struct ferry_cmd_ring *)sender->copy.base;
}

int ferry_hop_submit(struct ferry_proxy_connection *connection, struct ferry_hop *hop)
{
    hop->op.is_hop = true;
    const int result = connection->transport->submit(connection->link, &hop->op);
    connection->in_flight += result == FERRY_IN_FLIGHT;
    return result;
}

void ferry_cmd_sender_write(struct ferry_cmd_sender *sender, const struct ferry_staging_cmd *cmd)
{
    copy_of(sender)->cmds[sender->written++ % FERRY_STAGING_CMDS] = *cmd;
}

static struct ferry_op between_cmd_rings(const struct ferry_cmd_sender *sender, enum ferry_op_kind kind,
                                         uint64_t offset, uint64_t bytes)
{
    const bool gets = kind == FERRY_OP_GET;
    return (struct ferry_op){.kind = kind,
                             .to = gets ? &sender->copy : &sender->cmd_ring,
                             .from = gets ? &sender->cmd_ring : &sender->copy,
                             .to_offset = offset,
                             .from_offset = offset,
                             .bytes = bytes};
}

/* Returns false if there is nothing to do. Each step starts once the last has landed, which commands them. */
static bool choose_step(struct ferry_cmd_sender *sender)
{
    struct ferry_op *op = &sender->hop.op;
    const uint64_t first = sender->sent % FERRY_STAGING_CMDS;
    const uint64_t unsent = sender->written - sender->sent;
    if ((uint8_t)copy_of(sender)->answer != sender->error_bits) {
        sender->step = FERRY_STEP_ERROR_BITS;
        *op = between_cmd_rings(sender, FERRY_OP_GET, AT(failure), AT(cmds) - AT(failure));
    } else if (sender->announced != sender->sent) {
        sender->step = FERRY_STEP_COUNT;
        *op = (struct ferry_op){.kind = FERRY_OP_SIGNAL,
                                .to = &sender->cmd_ring,
                                .to_offset = AT(posted),
                                .bytes = sizeof(uint64_t),
                                .value = sender->sent};
    } else if (unsent > 0) {
        sender->step = FERRY_STEP_CMDS;
        *op = between_cmd_rings(sender, FERRY_OP_PUT, AT(cmds) + first * sizeof(struct ferry_staging_cmd),
                                (unsent < FERRY_STAGING_CMDS - first ? unsent : FERRY_STAGING_CMDS - first) *
                                    sizeof(struct ferry_staging_cmd));
    } else {
        sender->step = FERRY_STEP_ANSWER;
        *op = between_cmd_rings(sender, FERRY_OP_GET, AT(answer), sizeof(uint64_t));
    }
    return sender->done != sender->written || sender->step == FERRY_STEP_ERROR_BITS;
}

static void copy_error(const struct ferry_cmd_sender *sender, struct ferry_error *theirs,
                       struct ferry_error *ours)
{
    const int status = theirs->status < FERRY_AGAIN ? theirs->status : FERRY_ERR_REMOTE;
    ferry_error_keep(ours, ferry_fail(status, "staging on rank %d: %.*s", sender->connection->peer,
                                      (int)sizeof(theirs->reason), theirs->reason));
}

static void handle_error_bits(struct ferry_cmd_sender *sender, struct ferry_error *failure,
                              struct ferry_error *stall)
{
    struct ferry_cmd_ring *copy = copy_of(sender);
    const unsigned changed = (uint8_t)copy->answer ^ sender->error_bits;
    if (changed & FERRY_ANSWER_FAILED)
        copy_error(sender, &copy->failure, failure);
    if (changed >= FERRY_ANSWER_STALL)
        copy_error(sender, &copy->stall, stall);
    sender->error_bits = (uint8_t)copy->answer;
}

void ferry_cmd_sender_complete(struct ferry_cmd_sender *sender, struct ferry_error *failure,
                               struct ferry_error *stall)
{
    const uint64_t answer = copy_of(sender)->answer;
    sender->in_flight = false;
    if (sender->hop.op.status != FERRY_OK) {
        ferry_error_keep(failure, ferry_error_raise(&sender->connection->link->failure));
        sender->lost = true;
        return;
    }
    if (sender->step == FERRY_STEP_CMDS)
        sender->sent += sender->hop.op.bytes / sizeof(struct ferry_staging_cmd);
    else if (sender->step == FERRY_STEP_COUNT)
        sender->announced = sender->sent;
    else if (sender->step == FERRY_STEP_ERROR_BITS)
        handle_error_bits(sender, failure, stall);
    /* An answer counts once its error bits are known. Its count has lost the top bits. */
    if ((uint8_t)answer == sender->error_bits)
        sender->done += (answer - (sender->done << FERRY_ANSWER_SHIFT)) >> FERRY_ANSWER_SHIFT;
}

void ferry_cmd_sender_run(struct ferry_cmd_sender *sender, struct ferry_error *failure,
                          struct ferry_error *stall)
{
    struct ferry_op *op = &sender->hop.op;
    while (!sender->in_flight && !sender->lost && choose_step(sender)) {
        int result = FERRY_OK;
        if (sender->connection->transport->capabilities & FERRY_CAP_MAPS)
            ferry_op_carry_on_cpu(op, 0, op->bytes);
        else
            result = ferry_hop_submit(sender->connection, &sender->hop);
        sender->in_flight = result == FERRY_IN_FLIGHT;
        if (result == FERRY_OK)
            ferry_cmd_sender_complete(sender, failure, stall);
        if (result != FERRY_OK || sender->step == FERRY_STEP_ANSWER)
            break;
    }
}
