/* The conformance suite's kernels, which make the kernel API calls that a case describes as steps. */
#include "test/conformance/kernels.h"

WORKER_FN int post_raw_slot(const ferry_port *port, const struct step *step)
{
    ferry_ticket ticket;
    struct ferry_slot slot = {{step->value | (uint64_t)port->channel << FERRY_CHANNEL_SHIFT, 0, 0, 0}};
    return ferry_post_slots(port, &slot, 1, false, &ticket);
}

WORKER_FN int take_step(const ferry_port *port, struct step *step)
{
    const uint64_t timeout_ns =
        step->timeout_ms == FERRY_FOREVER ? FERRY_FOREVER : step->timeout_ms * 1000000;
    ferry_ticket ticket = {step->value};
    int status = FERRY_OK;
    switch (step->op) {
    case PUT:
        return ferry_put(port, step->to, step->to_offset, step->from, step->from_offset, step->bytes);
    case PUT_SIGNAL:
        return ferry_put_signal(port, step->to, step->to_offset, step->from, step->from_offset, step->bytes);
    case INLINE:
        return ferry_put_inline(port, step->to, step->to_offset, step->value, step->bytes);
    case INLINE_SIGNAL:
        return ferry_put_inline_signal(port, step->to, step->to_offset, step->value, step->bytes);
    case GET:
        return ferry_get(port, step->to, step->to_offset, step->from, step->from_offset, step->bytes);
    case PUT_STRIDED:
        return ferry_put_strided(port, step->to, step->to_offset, step->from, step->from_offset, step->bytes,
                                 step->strides);
    case GET_STRIDED:
        return ferry_get_strided(port, step->to, step->to_offset, step->from, step->from_offset, step->bytes,
                                 step->strides);
    case PUT_LIST:
        return ferry_put_list(port, step->to, step->from, step->list, step->from_offset, step->bytes);
    case GET_LIST:
        return ferry_get_list(port, step->to, step->from, step->list, step->from_offset, step->bytes);
    case ADD:
        return ferry_add(port, step->to, step->to_offset, step->value);
    case SIGNAL_WORD:
        return ferry_signal_word(port, step->to, step->to_offset, step->value);
    case SIGNAL_SET:
        return ferry_signal_set(port, step->to, step->to_offset, step->value);
    case WORD_WAIT:
        return timeout_ns ? ferry_word_wait_within(port, (const uint64_t *)step->word, step->value,
                                                   &step->value, timeout_ns)
                          : ferry_word_wait(port, (const uint64_t *)step->word, step->value, &step->value);
    case LOAD:
        step->value = *(const uint64_t *)step->word;
        return FERRY_OK;
    case SIGNAL:
        return ferry_signal(port);
    case RAW_SLOT:
        return post_raw_slot(port, step);
    case FLUSH:
        return ferry_flush(port);
    case TICKET_TEST:
        return ferry_ticket_test(port, ticket);
    case TICKET_WAIT:
        return timeout_ns ? ferry_ticket_wait_within(port, ticket, timeout_ns)
                          : ferry_ticket_wait(port, ticket);
    case WAIT:
        return timeout_ns ? ferry_wait_within(port, step->value, timeout_ns) : ferry_wait(port, step->value);
    case WAIT_UNTIL:
        return timeout_ns ? ferry_wait_until_within(port, step->value, timeout_ns)
                          : ferry_wait_until(port, step->value);
    case POLL:
        return ferry_poll(port, step->value);
    case READ:
        return ferry_read(port, &step->value);
    case CALL:
        status = ferry_call(port, step->handler, &step->payload, &ticket);
        break;
    case FLUSH_BEGIN:
        status = ferry_flush_begin(port, &ticket);
        break;
    }
    step->value = ticket.position;
    return status;
}

KERNEL(take_steps)
{
    for (size_t i = 0; i < in->count; i++) {
        struct step step = in->steps[i];
        in->steps[i].status = take_step(&in->port, &step);
        in->steps[i].value = step.value;
    }
}

WORKER_FN bool may_go_on(const struct step *step, int status)
{
    return status == FERRY_OK || status == FERRY_AGAIN ||
           (status == FERRY_ERR_TIMEOUT && step->timeout_ms > 0);
}

KERNEL(repeat_step)
{
    const unsigned ports = ferry_port_count(&in->table, in->peer);
    const ferry_port *found = ports > 0 ? ferry_port_find(&in->table, in->peer, self.id % ports) : NULL;
    in->statuses[self.id] = FERRY_ERR_PORT;
    if (!found)
        return;
    const ferry_port port = *found;
    int status = FERRY_OK;
    uint64_t successes = 0;
    for (uint64_t i = 0; i < in->times && may_go_on(&in->step, status); i++) {
        struct step step = in->step;
        step.to_offset += self.id * in->to_stride;
        step.payload.word[0] = self.id;
        step.payload.word[FERRY_PAYLOAD_WORDS - 1] = i;
        if (step.op == INLINE || step.op == INLINE_SIGNAL)
            step.value = i + 1;
        status = take_step(&port, &step);
        successes += status == FERRY_OK;
    }
    in->successes[self.id] = successes;
    in->statuses[self.id] = status;
}

KERNEL(keep_putting)
{
    enum { PUTS_PER_FLUSH = 16 };
    const uint64_t deadline = ferry_now_ns() + in->patience_ns;
    int status = FERRY_OK;
    while (status == FERRY_OK || ferry_load_sys(in->stop) == 0) {
        for (int i = 0; i < PUTS_PER_FLUSH; i++)
            ferry_put(&in->port, in->to, self.id * in->bytes, in->from, 0, in->bytes);
        status = ferry_flush(&in->port);
        if (ferry_now_ns() > deadline) {
            status = FERRY_ERR_TIMEOUT;
            break;
        }
    }
    in->statuses[self.id] = status;
}

WORKER_FN int post_message(const struct stream_messages_arguments *in, uint64_t offset)
{
    int status = ferry_put_signal(&in->port, in->region, offset, in->region, offset, in->bytes);
    for (uint64_t i = 0; i < in->bare && status == FERRY_OK; i++)
        status = ferry_signal(&in->port);
    return status;
}

/* Consumes the bare signals before the message, and its own. The count may never fall. */
WORKER_FN int await_message(const struct stream_messages_arguments *in, uint64_t message, uint64_t *count,
                            uint64_t *wrong)
{
    int status = FERRY_OK;
    for (uint64_t i = 0; i <= (message > 0 ? in->bare : 0) && status == FERRY_OK; i++) {
        const uint64_t before = *count;
        status = ferry_wait(&in->port, 1);
        ferry_read(&in->port, count);
        *wrong += !ferry_reached(*count, before);
    }
    return status;
}

KERNEL(stream_messages)
{
    int status = FERRY_OK;
    uint64_t wrong = 0;
    uint64_t count = 0;
    ferry_read(&in->port, &count);
    for (uint64_t message = 0; message < in->messages; message++) {
        const uint64_t offset = message * in->bytes;
        if (!in->sends && self.id == 0 && status == FERRY_OK)
            status = await_message(in, message, &count, &wrong);
        worker_barrier(self);
        /* From the end, which a copy reaches last. */
        for (uint64_t i = self.id; i < in->bytes; i += self.count) {
            const uint64_t at = offset + in->bytes - 1 - i;
            if (in->sends)
                in->base[at] = pattern_byte(0, at);
            else
                wrong += in->base[at] != pattern_byte(0, at);
        }
        worker_barrier(self);
        if (in->sends && self.id == 0 && status == FERRY_OK)
            status = post_message(in, offset);
    }
    in->wrong[self.id] = wrong;
    in->statuses[self.id] = status;
}
