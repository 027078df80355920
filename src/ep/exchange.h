/*
 * The kernel between those that move data: it signals this rank's messages, and waits for the peers'. It has
 * one thread for each rank, so other kernels find room beside it, and a mask holds for all of a call or none.
 */
#ifndef FERRY_EP_EXCHANGE_H
#define FERRY_EP_EXCHANGE_H

#include "block.h"

/* A thread's copy of what it needs of one peer. Each read from memory would add to the call's latency. */
struct link {
    struct ferry_ep_peer *peer;
    struct ferry_ep_area *to, *from;
    ferry_u64 sent, awaited, signal;
    ferry_u32 rank;
    int status; /* of the wait for it; FERRY_AGAIN if there is nothing to wait for */
    bool is_far, is_masked, has_failed;
};

#define LINKS (LANES > 1 ? 1 : FERRY_EP_MAX_RANKS)
#define FOR_EACH_LINK() \
    for (struct link *link = links; link < links + LINKS && THREAD + (link - links) < call->ranks; link++)

EP_FN void fail_link(ep_call call, struct link *link, int status, ferry_u32 cause, int64_t value,
                     int64_t limit)
{
    fail(call, status, cause, link->rank, value, limit);
    link->has_failed = true;
}

/* Sets this rank's signal word at the peer, behind the `bytes` at `data`, which lie in the area for it. */
EP_FN void deliver(ep_call call, struct link *link, const void *data, ferry_u64 bytes, ferry_u64 signal)
{
    const struct ferry_ep_peer *peer = link->peer;
    const ferry_u64 area = call->rank * (sizeof(struct ferry_ep_area) + FERRY_EP_SLOTS * call->slot_bytes);
    const ferry_u64 at = ferry_offset(link->to, data);
    int status = FERRY_OK;
    if (FERRY_USUALLY(!link->is_far)) {
        ferry_word_set(&link->to->signal, signal);
        return;
    }
    if (bytes > 0)
        status =
            ferry_put(&peer->port, peer->inbox, area + at, peer->outbox, peer->outbox_offset + at, bytes);
    if (status == FERRY_OK)
        status = ferry_signal_set(&peer->port, peer->inbox, area, signal);
    if (status != FERRY_OK)
        fail_link(call, link, status, FERRY_EP_LOST_PEER, 0, 0);
}

/* A reset's message is only a signal, since the peer may still be reading any slot. */
EP_FN void send_message(ep_call call, struct link *link, ferry_u64 number, ferry_u32 rows)
{
    const bool resets = call->terms.of.kind == FERRY_EP_RESET, sends = !link->is_masked && !link->has_failed;
    link->sent = resets ? number : link->sent + sends;
    link->awaited = sends ? link->sent : 0;
    struct ferry_ep_header *header = (struct ferry_ep_header *)slot_of(call, link->to, link->sent);
    link->peer->awaited[number % 2] = link->awaited;
    if (!sends)
        return;
    link->peer->sent = link->sent;
    if (resets)
        link->peer->mask = FERRY_EP_UNMASKED;
    else
        header->call = number, header->terms = call->terms, header->rows = rows;
    deliver(call, link, header, resets ? 0 : call->rows_offset + (ferry_u64)rows * call->row_bytes,
            2 * link->sent);
}

/*
 * A rank that waits for a silent one is late for its own next call. So that it is not masked for that, it
 * tells its peers after half the deadline, and they then give it a second one.
 */
EP_FN void await_messages(ep_call call, struct link *links)
{
    const ferry_u64 started = ferry_now_ns();
    for (ferry_u32 round = call->masks_failures ? 0 : 1;; round++) {
        const ferry_u64 limit = call->timeout_ns / 2 << round;
        bool is_late = false;
        FOR_EACH_LINK () {
            if (link->status != FERRY_ERR_TIMEOUT || (round == 2 && !(link->signal & FERRY_EP_IS_WAITING)))
                continue;
            const ferry_u64 now = ferry_now_ns(), spent = now > started ? now - started : 0;
            link->status = ferry_word_wait_within(&link->peer->port, &link->from->signal, 2 * link->awaited,
                                                  &link->signal, spent < limit ? limit - spent : 0);
            is_late |= link->status == FERRY_ERR_TIMEOUT;
            if (call->wait_ns)
                call->wait_ns[link->rank] += (int64_t)(ferry_now_ns() - now);
        }
        if (!any_in_block(is_late) || !call->masks_failures || round == 2)
            return;
        FOR_EACH_LINK ()
            if (round == 0 && !link->is_masked)
                deliver(call, link, link->to, 0, 2 * link->sent | FERRY_EP_IS_WAITING);
    }
}

/* Masks the peer if that was asked for, and the failure is not this rank's own. */
EP_FN void lose_peer(ep_call call, struct link *link, int status, enum ferry_ep_cause cause)
{
    if (call->masks_failures && status != FERRY_ERR_ABORTED && status != FERRY_ERR_STUCK)
        link->peer->mask = FERRY_EP_LOST;
    else
        fail_link(call, link, status, cause, 0, 0);
}

/* Gives the next kernel the peer's message, if the wait has ended with a good one. */
EP_FN void accept_message(ep_call call, struct link *link, ferry_u64 number)
{
    const struct ferry_ep_header *header = (struct ferry_ep_header *)slot_of(call, link->from, link->awaited);
    if (link->status != FERRY_OK) {
        lose_peer(call, link, link->status, FERRY_EP_LOST_PEER);
    } else if (link->signal & FERRY_EP_HAS_FAILED &&
               (link->signal - FERRY_EP_HAS_FAILED) / 2 < link->awaited) {
        struct ferry_ep_failure theirs = link->from->failure;
        if ((int)theirs.status == FERRY_ERR_ARGUMENT || (int)theirs.status >= FERRY_AGAIN)
            theirs.status = (ferry_u64)FERRY_ERR_REMOTE;
        /* A peer that cannot communicate counts as dead. Bad input fails all ranks. */
        if (call->masks_failures && theirs.cause == FERRY_EP_LOST_PEER) {
            link->peer->mask = FERRY_EP_LOST;
            return;
        }
        keep_failure(call, theirs);
        link->has_failed = true;
    } else if (call->terms.of.kind != FERRY_EP_RESET) {
        const union ferry_ep_terms terms = header->terms;
        const ferry_u32 rows = header->rows;
        if (header->call != number) {
            lose_peer(call, link, FERRY_ERR_MISMATCH, FERRY_EP_OUT_OF_STEP);
            return;
        }
        FERRY_UNROLL
        for (ferry_u32 i = 0; i < sizeof(terms) / sizeof(terms.word[0]); i++)
            if (terms.word[i] != call->terms.word[i])
                fail_link(call, link, FERRY_ERR_MISMATCH, FERRY_EP_TERM_DIFFERS + i, terms.word[i],
                          call->terms.word[i]);
        if (rows > call->most_rows)
            fail_link(call, link, FERRY_ERR_REMOTE, FERRY_EP_BAD_MESSAGE, 0, 0);
        link->peer->message = link->has_failed ? NULL : (const char *)header;
        link->peer->rows_in = rows;
    }
}

EP_FN void receive_messages(ep_call call, struct link *links, ferry_u64 number)
{
    FOR_EACH_LINK () {
        const bool is_due = link->awaited != 0 && !link->has_failed;
        link->status = is_due && !link->is_masked ? FERRY_OK : FERRY_AGAIN;
        if (link->status == FERRY_OK)
            link->signal = ferry_word_read(&link->from->signal);
        if (link->status == FERRY_OK && link->signal < 2 * link->awaited)
            link->status = FERRY_ERR_TIMEOUT;
        if (is_due && link->is_masked && link->rank != call->rank)
            link->peer->mask = FERRY_EP_LOST;
        link->peer->message = NULL;
    }
    await_messages(call, links);
    start_next_kernel(); /* only now, or its blocks might keep out those of a rank on the same GPU */
    FOR_EACH_LINK ()
        if (link->status != FERRY_AGAIN)
            accept_message(call, link, number);
}

/* Ends the peers' waits for this rank, once it has failed. Its abort does so by itself. */
EP_FN void tell_failure(ep_call call, struct link *links)
{
    struct ferry_ep_state *state = call->state;
    bool has_news = false;
    FOR_EACH_LINK ()
        has_news |= link->has_failed && !state->has_told;
    if (!any_in_block(has_news))
        return;
    FOR_EACH_LINK () {
        if (link->is_masked || (int)state->failure.status == FERRY_ERR_ABORTED)
            continue;
        link->to->failure = state->failure;
        deliver(call, link, &link->to->failure, sizeof(state->failure),
                2 * link->peer->sent | FERRY_EP_HAS_FAILED);
    }
    if (THREAD == 0)
        state->has_told = true;
}

EP_FN void exchange(ep_call call)
{
    struct ferry_ep_state *state = call->state;
    struct link links[LINKS];
    const ferry_u32 kind = call->terms.of.kind;
    const bool resets = kind == FERRY_EP_RESET, has_rows = call->sends && kind <= FERRY_EP_COMBINE;
    /* A kernel that sends rows has waited already, and changes nothing that is read before the next wait. */
    if (!has_rows)
        await_earlier_kernels();
    const ferry_u64 calls = ferry_load_gpu(&state->calls);
    const ferry_u64 own_mask = ferry_load_gpu(&peer_of(call, call->rank)->mask);
    const ferry_u64 even = ferry_load_gpu(&state->in_flight[0]), odd = ferry_load_gpu(&state->in_flight[1]);
    const ferry_u64 number =
        resets ? (calls / FERRY_EP_EPOCH + 1) * FERRY_EP_EPOCH : calls + call->sends - call->age;
    const ferry_u64 in_flight = number % 2 ? odd : even;
    const bool is_in_order =
        call->sends ? resets || !in_flight : !call->receives || (in_flight && in_flight == number);
    FOR_EACH_LINK () {
        link->rank = THREAD + (ferry_u32)(link - links);
        struct ferry_ep_peer *peer = link->peer = peer_of(call, link->rank);
        link->to = peer->to, link->from = peer->from, link->is_far = peer->is_far;
        link->sent = ferry_load_gpu(&peer->sent), link->awaited = ferry_load_gpu(&peer->awaited[number % 2]);
        link->is_masked = (ferry_load_gpu(&peer->mask) | own_mask) != FERRY_EP_UNMASKED && !resets;
    }
    await_earlier_kernels();
    sync_block();
    if (!is_in_order)
        fail(call, FERRY_ERR_ARGUMENT, FERRY_EP_BAD_ORDER, 0, 0, 0);
    FOR_EACH_LINK () {
        const ferry_u32 rows = has_rows ? (ferry_u32)ferry_load_gpu(&link->peer->rows_out) : 0;
        link->has_failed = has_failed(call);
        if (call->sends)
            send_message(call, link, number, rows);
        if (kind == FERRY_EP_GET_MASKS)
            call->masks[link->rank] = link->peer->mask != FERRY_EP_UNMASKED;
        if (kind == FERRY_EP_SET_MASK && link->rank == call->mask_rank && link->peer->mask != FERRY_EP_LOST)
            link->peer->mask = call->is_masked ? FERRY_EP_MASKED : FERRY_EP_UNMASKED;
    }
    if (THREAD == 0 && (call->sends || call->receives)) {
        state->calls = call->sends ? number : calls;
        state->in_flight[number % 2] = call->receives ? 0 : number;
        if (resets)
            state->in_flight[1] = 0;
    }
    if (call->receives)
        receive_messages(call, links, number);
    tell_failure(call, links);
}

#endif
