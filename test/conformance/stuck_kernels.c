/* The kernels of stuck.c. */
#include "test/conformance/stuck_kernels.h"

#include <stddef.h>

#define LONGEST_NS 30000000000

WORKER_FN void await_flag(const uint64_t *flag, uint64_t pause_ns)
{
    for (const uint64_t start = ferry_now_ns();
         !ferry_acquire_sys(flag) && ferry_now_ns() - start < LONGEST_NS;)
        worker_pause(pause_ns);
}

WORKER_FN int await_completion(const ferry_port *port, enum way_to_wait way)
{
    ferry_ticket ticket;
    if (way == BY_FLUSH)
        return ferry_flush(port);
    int status = ferry_flush_begin(port, &ticket);
    if (status == FERRY_OK)
        while ((status = ferry_ticket_test(port, ticket)) == FERRY_AGAIN)
            continue;
    return status;
}

WORKER_FN int exchange(const struct wait_for_copies_arguments *in, struct transfer transfer, ferry_u64 *words)
{
    const ferry_port *port = &in->port;
    ferry_u64 seen;
    int status = transfer.bytes == 8
                     ? ferry_put_inline(port, transfer.data, 8, 7, 8)
                     : ferry_put(port, transfer.data, transfer.bytes, transfer.data, 0, transfer.bytes);
    if (status == FERRY_OK)
        status = transfer.way == BY_WORD_WAIT ? ferry_signal_word(port, in->words, 0, 1) : ferry_signal(port);
    if (status == FERRY_OK && (transfer.way == BY_FLUSH || transfer.way == BY_TICKET_TEST))
        status = await_completion(port, transfer.way);
    if (status != FERRY_OK)
        return status;
    if (transfer.way == BY_WORD_WAIT)
        return ferry_word_wait(port, in->word, ++*words, &seen);
    if (transfer.way != BY_POLL)
        return ferry_wait(port, 1);
    while ((status = ferry_poll(port, 1)) == FERRY_AGAIN)
        continue;
    return status;
}

KERNEL(wait_for_copies)
{
    struct wait_state *state = in->state;
    if (self.id == 0) {
        ferry_u64 words = 0;
        ferry_store_sys(&state->started, 1);
        await_flag(&state->go, 0);
        for (unsigned i = 0; i < state->count; i++)
            state->transfers[i].status = exchange(in, state->transfers[i], &words);
        ferry_release_sys(&state->over, 1);
    } else if (self.id % 32 == 0) {
        await_flag(&state->over, 20000000);
    }
    worker_barrier(self);
}

WORKER_FN bool post_and_flush(const struct race_with_launch_arguments *in)
{
    const ferry_port *port = &in->port;
    return ferry_put_signal(port, in->data, offsetof(struct race_memory, target), in->data, 0,
                            sizeof(in->memory->source)) == FERRY_OK &&
           ferry_add(port, in->data, offsetof(struct race_memory, adds), 1) == FERRY_OK &&
           ferry_signal_word(port, in->data, offsetof(struct race_memory, signalled), 1) == FERRY_OK &&
           ferry_flush(port) == FERRY_OK && ferry_poll(port, 1) == FERRY_OK &&
           ferry_poll(port, 1) == FERRY_AGAIN && ferry_load_sys(&in->memory->adds) == in->round &&
           ferry_load_sys(&in->memory->signalled) == in->round;
}

KERNEL(race_with_launch)
{
    struct race_memory *memory = in->memory;
    bool is_right = true;
    if (self.id >= 32) {
        worker_pause(in->busy_ns);
        return;
    }
    for (uint64_t i = self.id; i < RACED_WORDS; i += 32) {
        is_right &= memory->target[i] == 0;
        memory->source[i] = in->round * RACED_WORDS + i;
    }
    worker_barrier(self);
    if (self.id == 0)
        is_right &= post_and_flush(in);
    worker_barrier(self);
    for (uint64_t i = self.id; i < RACED_WORDS; i += 32) {
        is_right &= memory->target[i] == in->round * RACED_WORDS + i;
        memory->target[i] = 0;
    }
    if (!is_right)
        ferry_store_sys(in->errors, in->round);
}

KERNEL(queued)
{
    (void)in;
}

KERNEL(never_launched)
{
    (void)in;
}
