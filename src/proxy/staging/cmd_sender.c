#include "proxy/staging/cmd_sender.h"

#include <stddef.h>

#define AT(field) offsetof(struct ferry_cmd_ring, field)

static struct ferry_cmd_ring *copy_of(const struct ferry_cmd_sender *cmd_sender)
{
    return (struct ferry_cmd_ring *)cmd_sender->copy.base;
}

int ferry_hop_submit(struct ferry_proxy_connection *connection, struct ferry_hop *hop)
{
    hop->op.is_hop = true;
    const int result = connection->transport->submit(connection->link, &hop->op);
    connection->in_flight += result == FERRY_IN_FLIGHT;
    return result;
}

void ferry_cmd_sender_write(struct ferry_cmd_sender *cmd_sender, const struct ferry_staging_cmd *cmd)
{
    copy_of(cmd_sender)->cmds[cmd_sender->written++ % FERRY_STAGING_CMDS] = *cmd;
}

static struct ferry_op between_cmd_rings(const struct ferry_cmd_sender *cmd_sender, enum ferry_op_kind kind,
                                         uint64_t offset, uint64_t bytes)
{
    const bool gets = kind == FERRY_OP_GET;
    return (struct ferry_op){.kind = kind,
                             .to = gets ? &cmd_sender->copy : &cmd_sender->cmd_ring,
                             .from = gets ? &cmd_sender->cmd_ring : &cmd_sender->copy,
                             .to_offset = offset,
                             .from_offset = offset,
                             .bytes = bytes};
}

/* Returns false if there is nothing to do. Each step starts once the last has landed, which commands them. */
static bool choose_step(struct ferry_cmd_sender *cmd_sender)
{
    struct ferry_op *op = &cmd_sender->hop.op;
    const uint64_t first = cmd_sender->sent % FERRY_STAGING_CMDS;
    const uint64_t unsent = cmd_sender->written - cmd_sender->sent;
    if ((uint8_t)copy_of(cmd_sender)->answer != cmd_sender->error_bits) {
        cmd_sender->step = FERRY_STEP_ERROR_BITS;
        *op = between_cmd_rings(cmd_sender, FERRY_OP_GET, AT(failure), AT(cmds) - AT(failure));
    } else if (cmd_sender->told != cmd_sender->sent) {
        cmd_sender->step = FERRY_STEP_COUNT;
        *op = (struct ferry_op){.kind = FERRY_OP_SIGNAL,
                                .to = &cmd_sender->cmd_ring,
                                .to_offset = AT(posted),
                                .bytes = sizeof(uint64_t),
                                .value = cmd_sender->sent};
    } else if (unsent > 0) {
        cmd_sender->step = FERRY_STEP_CMDS;
        *op = between_cmd_rings(cmd_sender, FERRY_OP_PUT, AT(cmds) + first * sizeof(struct ferry_staging_cmd),
                                (unsent < FERRY_STAGING_CMDS - first ? unsent : FERRY_STAGING_CMDS - first) *
                                    sizeof(struct ferry_staging_cmd));
    } else {
        cmd_sender->step = FERRY_STEP_ANSWER;
        *op = between_cmd_rings(cmd_sender, FERRY_OP_GET, AT(answer), sizeof(uint64_t));
    }
    return cmd_sender->done != cmd_sender->written || cmd_sender->step == FERRY_STEP_ERROR_BITS;
}

static void relay(const struct ferry_cmd_sender *cmd_sender, struct ferry_error *theirs,
                  struct ferry_error *ours)
{
    const int status = theirs->status < FERRY_AGAIN ? theirs->status : FERRY_ERR_REMOTE;
    ferry_error_keep(ours, ferry_fail(status, "staging on rank %d: %.*s", cmd_sender->connection->peer,
                                      (int)sizeof(theirs->reason), theirs->reason));
}

static void handle_error_bits(struct ferry_cmd_sender *cmd_sender, struct ferry_error *failure,
                              struct ferry_error *stall)
{
    struct ferry_cmd_ring *copy = copy_of(cmd_sender);
    const unsigned news = (uint8_t)copy->answer ^ cmd_sender->error_bits;
    if (news & FERRY_ANSWER_FAILED)
        relay(cmd_sender, &copy->failure, failure);
    if (news >= FERRY_ANSWER_STALL)
        relay(cmd_sender, &copy->stall, stall);
    cmd_sender->error_bits = (uint8_t)copy->answer;
}

void ferry_cmd_sender_return(struct ferry_cmd_sender *cmd_sender, struct ferry_error *failure,
                             struct ferry_error *stall)
{
    const uint64_t answer = copy_of(cmd_sender)->answer;
    cmd_sender->in_flight = false;
    if (cmd_sender->hop.op.status != FERRY_OK) {
        ferry_error_keep(failure, ferry_error_raise(&cmd_sender->connection->link->failure));
        cmd_sender->lost = true;
        return;
    }
    if (cmd_sender->step == FERRY_STEP_CMDS)
        cmd_sender->sent += cmd_sender->hop.op.bytes / sizeof(struct ferry_staging_cmd);
    else if (cmd_sender->step == FERRY_STEP_COUNT)
        cmd_sender->told = cmd_sender->sent;
    else if (cmd_sender->step == FERRY_STEP_ERROR_BITS)
        handle_error_bits(cmd_sender, failure, stall);
    /* An answer counts once its error bits are known. Its count has lost the top bits. */
    if ((uint8_t)answer == cmd_sender->error_bits)
        cmd_sender->done += (answer - (cmd_sender->done << FERRY_ANSWER_SHIFT)) >> FERRY_ANSWER_SHIFT;
}

void ferry_cmd_sender_run(struct ferry_cmd_sender *cmd_sender, struct ferry_error *failure,
                          struct ferry_error *stall)
{
    struct ferry_op *op = &cmd_sender->hop.op;
    while (!cmd_sender->in_flight && !cmd_sender->lost && choose_step(cmd_sender)) {
        int result = FERRY_OK;
        if (cmd_sender->connection->transport->capabilities & FERRY_CAP_MAPS)
            ferry_op_carry_on_cpu(op, 0, op->bytes);
        else
            result = ferry_hop_submit(cmd_sender->connection, &cmd_sender->hop);
        cmd_sender->in_flight = result == FERRY_IN_FLIGHT;
        if (result == FERRY_OK)
            ferry_cmd_sender_return(cmd_sender, failure, stall);
        if (result != FERRY_OK || cmd_sender->step == FERRY_STEP_ANSWER)
            break;
    }
}
