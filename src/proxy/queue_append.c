/* Adding to a channel's queue, where adjacent puts are joined and signals summed. */
#include "proxy/queue_parts.h"

static struct ferry_work *append(struct ferry_proxy_channel *channel, enum ferry_work_kind kind)
{
    struct ferry_work_pool *own = &channel->connection->backlog;
    struct ferry_work *work = ferry_work_alloc(own->available > 0 ? own : &thread_of(channel)->overflow);
    work->next = NULL;
    work->channel = channel;
    work->kind = kind;
    work->state = FERRY_WORK_NEW;
    work->amount = 0;
    work->by_network = false;
    channel->batch_key.header = 0;
    *(channel->first ? &channel->last->next : &channel->first) = work;
    channel->last = work;
    if (!channel->cursor)
        channel->cursor = work;
    activate(channel);
    return work;
}

/* The last entry, if it is of this kind and may still be changed. */
static struct ferry_work *open_tail(const struct ferry_proxy_channel *channel, enum ferry_work_kind kind)
{
    struct ferry_work *last = channel->first ? channel->last : NULL;
    bool open =
        last && last->kind == kind && (last->state == FERRY_WORK_NEW || last->state == FERRY_WORK_HELD);
    return open ? last : NULL;
}

static bool continues(const struct ferry_transfer_args *args, const struct ferry_work *before)
{
    const struct ferry_op *op = &before->op;
    return args->to_offset == op->to_offset + op->bytes && args->from_offset == op->from_offset + op->bytes &&
           args->from && args->to == before->to && args->from == before->from && !args->strides &&
           op->strides.blocks == 0 && !args->pieces && !op->pieces;
}

void ferry_queue_transfer(struct ferry_proxy_channel *channel, const struct ferry_transfer_args *args)
{
    struct ferry_work *work = open_tail(channel, FERRY_WORK_TRANSFER);
    if (work && continues(args, work)) {
        work->op.bytes += args->bytes;
        channel->batch_key.header = 0;
        activate(channel);
        return;
    }
    channel->batch_key.transfer = work = append(channel, FERRY_WORK_TRANSFER);
    /* Field by field: an initialiser would first clear it with a string instruction, which takes longer. */
    work->op.kind = args->kind;
    work->op.status = FERRY_OK;
    work->op.to = &args->to->memory;
    work->op.from = args->from ? &args->from->memory : NULL;
    work->op.to_offset = args->to_offset;
    work->op.from_offset = args->from_offset;
    work->op.bytes = args->bytes;
    work->op.value = args->value;
    work->op.strides = args->strides ? *args->strides : (ferry_strides){0, 0, 0};
    work->op.pieces = args->pieces;
    work->op.is_signalled = work->op.is_hop = false;
    work->initiator = args->initiator;
    work->goes_last = args->goes_last;
    work->by_network = args->by_network;
    work->to = args->to;
    work->from = args->from;
    count_user(channel, args->to, 1);
    if (args->from)
        count_user(channel, args->from, 1);
}

void ferry_queue_signal(struct ferry_proxy_channel *channel, uint64_t count)
{
    /* A channel's first signal in a batch skips the queue, to save a pass. Later ones are summed. */
    if (!channel->first && channel->signalled_in != thread_of(channel)->batch &&
        store_signal(channel, count)) {
        channel->signalled_in = thread_of(channel)->batch;
        channel->completed.signals += count;
        if (thread_of(channel)->observer.observations)
            ferry_observe_signals(&thread_of(channel)->observer, channel, count);
        return;
    }
    struct ferry_work *work = open_tail(channel, FERRY_WORK_SIGNAL);
    (work ? work : append(channel, FERRY_WORK_SIGNAL))->amount += count;
}

void ferry_queue_ticket(struct ferry_proxy_channel *channel, uint64_t position, bool answered)
{
    struct ferry_work *work = answered ? open_tail(channel, FERRY_WORK_TICKET) : NULL;
    if (!work)
        work = append(channel, FERRY_WORK_TICKET);
    work->amount = position;
    if (!answered)
        work->state = FERRY_WORK_UNANSWERED;
}

bool ferry_queue_answer(struct ferry_proxy_channel *channel, uint64_t position)
{
    for (struct ferry_work *work = channel->cursor; work; work = work->next)
        if (work->state == FERRY_WORK_UNANSWERED && work->amount == position) {
            work->state = FERRY_WORK_NEW;
            activate(channel);
            return true;
        }
    return false;
}
