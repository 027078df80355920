/*
 * The kernel between those that move data: it signals this rank's messages, and waits for the peers'. It has
 * one block, so every other kernel finds room beside it, and a rank is masked for all of a call or for none.
 */
#ifndef FERRY_EP_EXCHANGE_H
#define FERRY_EP_EXCHANGE_H

#include <stddef.h>

#include "block.h"

/* Sets this rank's signal word at a peer, behind the `bytes` at `data`, which lie in the area for that peer.
 */
EP_FN void deliver(ep_call call, ferry_u32 rank, const void *data, ferry_u64 bytes, ferry_u64 signal)
{
    const struct ferry_ep_peer *peer = peer_of(call, rank);
    if (rank == call->rank)
        return;
    if (!peer->is_far) {
        ferry_release_sys(&peer->to->signal, signal); /* [add] */
        return;
    }
    const ferry_u64 area = call->rank * (sizeof(struct ferry_ep_area) + FERRY_EP_SLOTS * call->slot_bytes);
    const ferry_u64 offset = bytes ? ferry_offset(peer->to, data) : 0;
    int status = bytes ? ferry_put(&peer->port, peer->inbox, area + offset, peer->outbox,
                                   peer->outbox_offset + offset, bytes)
                       : FERRY_OK;
    if (status == FERRY_OK)
        status = ferry_signal_set(&peer->port, peer->inbox, area, signal);
    if (status != FERRY_OK)
        fail(call, status, FERRY_EP_LOST_PEER, rank, 0, 0);
}

/* A reset's message is only a signal, since the peer may still be reading any slot. */
EP_FN void send_messages(ep_call call)
{
    struct ferry_ep_state *state = call->state;
    const bool resets = call->terms.of.kind == FERRY_EP_RESET;
    const ferry_u64 number = resets ? (state->calls / FERRY_EP_EPOCH + 1) * FERRY_EP_EPOCH : state->calls + 1;
    if (!resets && THREAD == 0 && state->in_flight[number % 2] != 0)
        fail(call, FERRY_ERR_ARGUMENT, FERRY_EP_BAD_ORDER, 0, 0, 0);
    FOR_THREADS (rank, call->ranks) {
        struct ferry_ep_peer *peer = peer_of(call, rank);
        struct ferry_ep_header *header = resets ? NULL : (struct ferry_ep_header *)next_message(call, rank);
        const ferry_u32 rows = call->terms.of.kind <= FERRY_EP_COMBINE ? peer->rows_out : 0;
        const ferry_u64 sent = resets ? number : peer->sent + 1;
        const bool sends = resets ? !has_failed(call) : header != NULL;
        peer->awaited[number % 2] = sends ? sent : 0;
        if (!sends)
            continue;
        peer->sent = sent;
        if (header)
            header->call = number, header->terms = call->terms, header->rows = rows;
        else
            peer->mask = FERRY_EP_UNMASKED;
        deliver(call, rank, header, header ? call->rows_offset + (ferry_u64)rows * call->row_bytes : 0,
                2 * sent);
    }
    sync_block();
    if (THREAD == 0) {
        state->calls = state->in_flight[number % 2] = number;
        if (resets)
            state->in_flight[1] = 0;
    }
    sync_block();
}

/* The state of the wait for one peer. It is FERRY_AGAIN if there is nothing to wait for. */
struct wait {
    ferry_u64 signal;
    int status;
};

/*
 * A rank that waits for a silent one is late for its own next call. So that it is not masked for that, it
 * tells its peers after half the deadline, and they then give it a second one.
 */
EP_FN void await_messages(ep_call call, ferry_u32 parity, struct wait *waits)
{
    const ferry_u64 started = ferry_now_ns();
    for (ferry_u32 round = call->masks_failures ? 0 : 1;; round++) {
        const ferry_u64 limit = call->timeout_ns / 2 << round;
        bool is_late = false;
        FOR_THREADS (rank, call->ranks) {
            struct wait *wait = &waits[rank];
            if (wait->status != FERRY_ERR_TIMEOUT || (round == 2 && !(wait->signal & FERRY_EP_IS_WAITING)))
                continue;
            const struct ferry_ep_peer *peer = peer_of(call, rank);
            const ferry_u64 now = ferry_now_ns(), spent = now > started ? now - started : 0;
            wait->status = ferry_word_wait_within(&peer->port, &peer->from->signal, 2 * peer->awaited[parity],
                                                  &wait->signal, spent < limit ? limit - spent : 0);
            is_late |= wait->status == FERRY_ERR_TIMEOUT;
            if (call->wait_ns)
                call->wait_ns[rank] += (int64_t)(ferry_now_ns() - now);
        }
        if (!any_in_block(is_late) || !call->masks_failures || round == 2)
            return;
        FOR_THREADS (rank, round == 0 ? call->ranks : 0)
            if (!is_masked(call, rank))
                deliver(call, rank, NULL, 0, 2 * peer_of(call, rank)->sent | FERRY_EP_IS_WAITING);
    }
}

/* Masks the peer if that was asked for, and the failure is not this rank's own. */
EP_FN void lose_peer(ep_call call, ferry_u32 rank, int status, enum ferry_ep_cause cause)
{
    if (call->masks_failures && status != FERRY_ERR_ABORTED && status != FERRY_ERR_STUCK)
        peer_of(call, rank)->mask = FERRY_EP_LOST;
    else
        fail(call, status, cause, rank, 0, 0);
}

/* Gives the peer its message, if the wait has ended with a good one. */
EP_FN void accept_message(ep_call call, ferry_u32 rank, ferry_u64 number, struct wait wait)
{
    struct ferry_ep_peer *peer = peer_of(call, rank);
    const ferry_u64 awaited = peer->awaited[number % 2];
    if (wait.status != FERRY_OK) {
        lose_peer(call, rank, wait.status, FERRY_EP_LOST_PEER);
        return;
    }
    if (wait.signal & FERRY_EP_HAS_FAILED && (wait.signal - FERRY_EP_HAS_FAILED) / 2 < awaited) {
        struct ferry_ep_failure theirs = peer->from->failure;
        if ((int)theirs.status == FERRY_ERR_ARGUMENT || (int)theirs.status >= FERRY_AGAIN)
            theirs.status = (ferry_u64)FERRY_ERR_REMOTE;
        keep_failure(call, theirs);
        return;
    }
    if (call->terms.of.kind == FERRY_EP_RESET)
        return;
    const struct ferry_ep_header *header = (const struct ferry_ep_header *)slot_of(call, peer->from, awaited);
    const union ferry_ep_terms terms = header->terms;
    const ferry_u32 rows = header->rows;
    if (header->call != number) {
        lose_peer(call, rank, FERRY_ERR_MISMATCH, FERRY_EP_OUT_OF_STEP);
        return;
    }
    FERRY_UNROLL
    for (ferry_u32 i = 0; i < sizeof(terms) / sizeof(terms.word[0]); i++)
        if (terms.word[i] != call->terms.word[i])
            fail(call, FERRY_ERR_MISMATCH, FERRY_EP_TERM_DIFFERS + i, rank, terms.word[i],
                 call->terms.word[i]);
    if (rows > call->most_rows)
        fail(call, FERRY_ERR_REMOTE, FERRY_EP_BAD_MESSAGE, rank, 0, 0);
    peer->message = (const char *)header;
    peer->rows_in = rows;
}

EP_FN void receive_messages(ep_call call)
{
    SHARED struct wait waits[FERRY_EP_MAX_RANKS];
    const ferry_u64 number = call->state->calls - call->age;
    const bool is_in_flight = number != 0 && call->state->in_flight[number % 2] == number;
    if (!is_in_flight && THREAD == 0)
        fail(call, FERRY_ERR_ARGUMENT, FERRY_EP_BAD_ORDER, 0, 0, 0);
    FOR_THREADS (rank, call->ranks) {
        struct ferry_ep_peer *peer = peer_of(call, rank);
        const bool is_due = is_in_flight && peer->awaited[number % 2] != 0 && !has_failed(call);
        const struct wait wait = {0, !is_due || is_masked(call, rank) ? FERRY_AGAIN
                                     : rank == call->rank             ? FERRY_OK
                                                                      : FERRY_ERR_TIMEOUT};
        if (is_due && wait.status == FERRY_AGAIN && rank != call->rank)
            peer->mask = FERRY_EP_LOST;
        waits[rank] = wait;
        peer->message = NULL;
        peer->rows_in = 0;
    }
    await_messages(call, (ferry_u32)(number % 2), waits);
    FOR_THREADS (rank, call->ranks)
        if (waits[rank].status != FERRY_AGAIN)
            accept_message(call, rank, number, waits[rank]);
    if (THREAD == 0)
        call->state->in_flight[number % 2] = 0;
}

/* Lays out each expert's rows, from the tables of a dispatch's messages. */
EP_FN void write_ranges(ep_call call)
{
    SHARED ferry_u32 starts[MOST_COUNTS];
    const ferry_u32 ranks = call->ranks, pairs = call->local * ranks;
    sync_block();
    bool is_bad = has_failed(call);
    FOR_THREADS (pair, pairs) {
        const char *message = peer_of(call, pair % ranks)->message;
        starts[pair] =
            message ? ((const ferry_u32 *)(message + sizeof(struct ferry_ep_header)))[pair / ranks] : 0;
        if (starts[pair] > call->terms.of.max_tokens) {
            fail(call, FERRY_ERR_REMOTE, FERRY_EP_BAD_MESSAGE, pair % ranks, 0, 0);
            is_bad = true;
        }
    }
    if (any_in_block(is_bad)) {
        FOR_THREADS (pair, pairs)
            starts[pair] = peer_of(call, pair % ranks)->rows_in = 0;
    }
    scan(starts, pairs);
    FOR_THREADS (pair, pairs) {
        const ferry_u32 first = starts[pair - pair % ranks];
        call->ranges[pair] = (int64_t)(starts[pair] - first) << 32 | (starts[pair + 1] - starts[pair]);
        if (pair % ranks < ranks - 1)
            continue;
        call->counts[pair / ranks] = (int32_t)(starts[pair + 1] - first);
        if (call->total_counts)
            ((ferry_u32 *)call->total_counts)[pair / ranks] += starts[pair + 1] - first;
    }
}

/* Ends the peers' waits for this rank, once. Its abort does so by itself. */
EP_FN void tell_failure(ep_call call)
{
    struct ferry_ep_state *state = call->state;
    sync_block();
    if (!any_in_block(has_failed(call) && !state->has_told))
        return;
    FOR_THREADS (rank, (int)state->failure.status == FERRY_ERR_ABORTED ? 0 : call->ranks) {
        struct ferry_ep_peer *peer = peer_of(call, rank);
        if (is_masked(call, rank))
            continue;
        peer->to->failure = state->failure;
        deliver(call, rank, &peer->to->failure, sizeof(state->failure), 2 * peer->sent | FERRY_EP_HAS_FAILED);
    }
    if (THREAD == 0)
        state->has_told = true;
}

EP_FN void exchange(ep_call call)
{
    const ferry_u32 kind = call->terms.of.kind;
    if (kind == FERRY_EP_SET_MASK && THREAD == 0 && peer_of(call, call->mask_rank)->mask != FERRY_EP_LOST)
        peer_of(call, call->mask_rank)->mask = call->is_masked ? FERRY_EP_MASKED : FERRY_EP_UNMASKED;
    FOR_THREADS (rank, kind == FERRY_EP_GET_MASKS ? call->ranks : 0)
        call->masks[rank] = peer_of(call, rank)->mask != FERRY_EP_UNMASKED;
    if (call->sends)
        send_messages(call);
    if (call->receives)
        receive_messages(call);
    if (call->receives && kind == FERRY_EP_DISPATCH)
        write_ranges(call);
    tell_failure(call);
}

#endif
