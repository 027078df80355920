#include "proxy/staging/cmd_sender.h"

#include <stddef.h>

#define AT(field) offsetof(struct ferry_order_book, field)

static struct ferry_order_book *copy_of(const struct ferry_courier *courier)
{
    return (struct ferry_order_book *)courier->copy.base;
}

int ferry_leg_submit(struct ferry_proxy_connection *connection, struct ferry_leg *leg)
{
    leg->op.is_leg = true;
    const int result = connection->transport->submit(connection->link, &leg->op);
    connection->in_flight += result == FERRY_IN_FLIGHT;
    return result;
}

void ferry_courier_write(struct ferry_courier *courier, const struct ferry_order *order)
{
    copy_of(courier)->orders[courier->written++ % FERRY_ORDERS] = *order;
}

static struct ferry_op between_books(const struct ferry_courier *courier, enum ferry_op_kind kind,
                                     uint64_t offset, uint64_t bytes)
{
    const bool gets = kind == FERRY_OP_GET;
    return (struct ferry_op){.kind = kind,
                             .to = gets ? &courier->copy : &courier->book,
                             .from = gets ? &courier->book : &courier->copy,
                             .to_offset = offset,
                             .from_offset = offset,
                             .bytes = bytes};
}

/* Returns false if there is nothing to do. Each errand starts once the last has landed, which orders them. */
static bool choose_errand(struct ferry_courier *courier)
{
    struct ferry_op *op = &courier->leg.op;
    const uint64_t first = courier->sent % FERRY_ORDERS;
    const uint64_t unsent = courier->written - courier->sent;
    if ((uint8_t)copy_of(courier)->answer != courier->alarms) {
        courier->errand = FERRY_ERRAND_ALARMS;
        *op = between_books(courier, FERRY_OP_GET, AT(failure), AT(orders) - AT(failure));
    } else if (courier->told != courier->sent) {
        courier->errand = FERRY_ERRAND_COUNT;
        *op = (struct ferry_op){.kind = FERRY_OP_SIGNAL,
                                .to = &courier->book,
                                .to_offset = AT(posted),
                                .bytes = sizeof(uint64_t),
                                .value = courier->sent};
    } else if (unsent > 0) {
        courier->errand = FERRY_ERRAND_ORDERS;
        *op = between_books(courier, FERRY_OP_PUT, AT(orders) + first * sizeof(struct ferry_order),
                            (unsent < FERRY_ORDERS - first ? unsent : FERRY_ORDERS - first) *
                                sizeof(struct ferry_order));
    } else {
        courier->errand = FERRY_ERRAND_ANSWER;
        *op = between_books(courier, FERRY_OP_GET, AT(answer), sizeof(uint64_t));
    }
    return courier->done != courier->written || courier->errand == FERRY_ERRAND_ALARMS;
}

static void relay(const struct ferry_courier *courier, struct ferry_outcome *theirs,
                  struct ferry_outcome *ours)
{
    const int status = theirs->status < FERRY_AGAIN ? theirs->status : FERRY_ERR_REMOTE;
    ferry_outcome_keep(ours, ferry_fail(status, "staging on rank %d: %.*s", courier->connection->peer,
                                        (int)sizeof(theirs->reason), theirs->reason));
}

static void heed_alarms(struct ferry_courier *courier, struct ferry_outcome *failure,
                        struct ferry_outcome *stall)
{
    struct ferry_order_book *copy = copy_of(courier);
    const unsigned news = (uint8_t)copy->answer ^ courier->alarms;
    if (news & FERRY_ANSWER_FAILED)
        relay(courier, &copy->failure, failure);
    if (news >= FERRY_ANSWER_STALL)
        relay(courier, &copy->stall, stall);
    courier->alarms = (uint8_t)copy->answer;
}

void ferry_courier_return(struct ferry_courier *courier, struct ferry_outcome *failure,
                          struct ferry_outcome *stall)
{
    const uint64_t answer = copy_of(courier)->answer;
    courier->in_flight = false;
    if (courier->leg.op.status != FERRY_OK) {
        ferry_outcome_keep(failure, ferry_outcome_raise(&courier->connection->link->failure));
        courier->lost = true;
        return;
    }
    if (courier->errand == FERRY_ERRAND_ORDERS)
        courier->sent += courier->leg.op.bytes / sizeof(struct ferry_order);
    else if (courier->errand == FERRY_ERRAND_COUNT)
        courier->told = courier->sent;
    else if (courier->errand == FERRY_ERRAND_ALARMS)
        heed_alarms(courier, failure, stall);
    /* An answer counts once its alarms are known. Its count has lost the top bits. */
    if ((uint8_t)answer == courier->alarms)
        courier->done += (answer - (courier->done << FERRY_ANSWER_SHIFT)) >> FERRY_ANSWER_SHIFT;
}

void ferry_courier_run(struct ferry_courier *courier, struct ferry_outcome *failure,
                       struct ferry_outcome *stall)
{
    struct ferry_op *op = &courier->leg.op;
    while (!courier->in_flight && !courier->lost && choose_errand(courier)) {
        int result = FERRY_OK;
        if (courier->connection->transport->capabilities & FERRY_CAP_MAPS)
            ferry_op_carry_on_cpu(op, 0, op->bytes);
        else
            result = ferry_leg_submit(courier->connection, &courier->leg);
        courier->in_flight = result == FERRY_IN_FLIGHT;
        if (result == FERRY_OK)
            ferry_courier_return(courier, failure, stall);
        if (result != FERRY_OK || courier->errand == FERRY_ERRAND_ANSWER)
            break;
    }
}
