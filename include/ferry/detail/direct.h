/*
 * The direct path, on which the posting threads do short work to a mapped peer themselves. They leave all
 * that is in doubt to the proxy, so only the proxy ever refuses a post.
 */
#ifndef FERRY_DETAIL_DIRECT_H
#define FERRY_DETAIL_DIRECT_H

#include "gate.h"
#include "lanes.h"
#include "packets.h"

/* The longest copy that goes direct, for each thread that makes the call and in all. */
#define FERRY_DIRECT_BYTES 4096U
#define FERRY_DIRECT_MOST_BYTES (1U << 20)

/* In place of an opcode. Through the proxy, a packet is two inline puts. */
enum { FERRY_POST_PACKET = 0 };

/* A call's arguments. Its opcode is a constant, so the compiler keeps only the code for that one. */
struct ferry_post {
    ferry_u32 opcode;
    ferry_ref to, from;
    ferry_u32 flag; /* of a packet */
    ferry_u64 to_offset, from_offset, bytes, value;
    bool is_for_crew; /* a warp's or a block's first thread makes it for all */
};

FERRY_FN bool ferry_post_copies(const struct ferry_post *post)
{
    return post->opcode == FERRY_OPCODE_PUT || post->opcode == FERRY_OPCODE_PUT_SIGNAL ||
           post->opcode == FERRY_OPCODE_GET;
}

FERRY_FN bool ferry_post_signals(const struct ferry_post *post)
{
    return post->opcode == FERRY_OPCODE_SIGNAL || post->opcode == FERRY_OPCODE_PUT_SIGNAL ||
           post->opcode == FERRY_OPCODE_INLINE_SIGNAL;
}

FERRY_FN bool ferry_post_has_data(const struct ferry_post *post)
{
    return post->opcode != FERRY_OPCODE_SIGNAL && post->opcode != FERRY_OPCODE_FLUSH;
}

FERRY_FN bool ferry_post_is_inline(const struct ferry_post *post)
{
    return post->opcode == FERRY_OPCODE_INLINE || post->opcode == FERRY_OPCODE_INLINE_SIGNAL;
}

FERRY_FN bool ferry_post_adds(const struct ferry_post *post)
{
    return post->opcode == FERRY_OPCODE_ADD || post->opcode == FERRY_OPCODE_SIGNAL_WORD;
}

/* Those that it needs at its destination. */
FERRY_FN enum ferry_rights ferry_post_rights(const struct ferry_post *post)
{
    return ferry_post_adds(post) ? FERRY_MAY_ADD : FERRY_MAY_WRITE;
}

FERRY_FN enum ferry_whose ferry_post_writes(const struct ferry_post *post)
{
    return post->opcode == FERRY_OPCODE_GET ? FERRY_OWN : FERRY_PEERS;
}

FERRY_FN enum ferry_whose ferry_post_reads(const struct ferry_post *post)
{
    return post->opcode == FERRY_OPCODE_GET ? FERRY_PEERS : FERRY_OWN;
}

FERRY_FN ferry_u32 ferry_post_limit(const struct ferry_post *post, ferry_u32 threads)
{
    if (ferry_post_is_inline(post))
        return sizeof(post->value);
    return threads < FERRY_DIRECT_MOST_BYTES / FERRY_DIRECT_BYTES ? threads * FERRY_DIRECT_BYTES
                                                                  : FERRY_DIRECT_MOST_BYTES;
}

/* Whether it is worth entering the gate. */
FERRY_FN bool ferry_direct_may_take(const ferry_port *port, const struct ferry_post *post, ferry_u32 threads)
{
    /* With no branch between them, the two loads from a port in global memory are in flight together. */
    return (port->gate != 0) & (port->fifo.key == FERRY_PORT_KEY(FERRY_THIS_SIDE)) &
           (post->bytes <= ferry_post_limit(post, threads));
}

/* ---- Entering ---- */

FERRY_FN ferry_u32 ferry_now_us(void)
{
    return (ferry_u32)(ferry_now_ns() >> 10);
}

/* What a post has learnt at the gate. */
struct ferry_admission {
    ferry_u64 to, from;   /* where it finds its memory, if it goes direct */
    ferry_u64 signal;     /* the peer's word for signals, or 0 */
    ferry_u32 checked_us; /* when a poster last looked for a failure */
    bool checks;          /* the caller is to see for its lanes whether that is long ago */
};

/* The proxy refuses a word that is not aligned, and is quicker at a long copy between unlike alignments. */
FERRY_FN bool ferry_alignment_suits(const struct ferry_post *post, const struct ferry_admission *admission,
                                    ferry_u32 threads)
{
    if (ferry_post_copies(post))
        return (admission->to ^ admission->from) % 16 == 0 ||
               (ferry_u32)post->bytes <= ferry_post_limit(post, threads) / 8;
    return !ferry_post_has_data(post) || ferry_post_is_inline(post) ||
           (admission->to & (post->bytes - 1)) == 0;
}

/*
 * Enters the gate for `lanes`, which post on one channel, and finds the addresses. Returns false, and has
 * left again, unless all of their posts can go direct. `threads` will make each post. The loads do not wait
 * for the gate's answer, since what they read says which generation it is of.
 */
FERRY_FN bool ferry_direct_admit(const ferry_port *port, ferry_lanes lanes, const struct ferry_post *post,
                                 ferry_u32 threads, struct ferry_admission *admission)
{
    /* If the port is in global memory, a field that is read after an acquire costs a trip to L2. */
    struct ferry_gate *gate = port->gate;
    struct ferry_posters *posters = port->posters;
    const ferry_u32 channel = port->channel;
    const ferry_u32 led = ferry_lanes_led(lanes);
    const ferry_u32 bytes = (ferry_u32)post->bytes;
    FERRY_NO_UNROLL
    for (ferry_u32 next_to_renew = 0;;) {
        struct ferry_pair to = {{0, 0}}, from = {{0, 0}};
        const struct ferry_pair granted = ferry_load_pair_gpu(&posters->granted);
        if (ferry_post_has_data(post))
            to = ferry_load_pair_gpu(&gate->entries[ferry_post_writes(post)][post->to.id % FERRY_GATE_SLOTS]);
        if (ferry_post_copies(post))
            from =
                ferry_load_pair_gpu(&gate->entries[ferry_post_reads(post)][post->from.id % FERRY_GATE_SLOTS]);
        admission->checked_us = (ferry_u32)ferry_load_gpu(&posters->checked_us);
        /* Closing the gate takes a moment. A CPU can afford to see a failure meanwhile. */
        bool suits = FERRY_WARP_SIZE > 1 || ferry_load_sys(port->flushed.failure) == 0;
        const struct ferry_pair positions = ferry_load_pair_gpu(&posters->positions);
        /* It comes last, since ptxas may wait for its answer before it issues anything else. */
        const ferry_u64 state = ferry_gate_enter(&gate->state, led);
        ferry_fence_acquire_gpu(); /* [complete] */
        const int generation = ferry_gate_generation(ferry_lanes_broadcast(lanes, state));
        /* The clock is slow to read. While posts overlap, one in eight is enough. */
        admission->checks =
            FERRY_WARP_SIZE > 1 && led > 0 &&
            (post->opcode == FERRY_OPCODE_FLUSH || (ferry_u32)state == 0 || ferry_cycles() / 16 % 8 == 0);

        bool is_current = generation > 0;
        is_current &= ferry_nothing_outstanding(positions);
        is_current &= granted.word[FERRY_PASS] == ferry_pass_of(generation, channel);
        admission->to = ferry_dirent_address(to.word[0], post->to_offset);
        admission->from = ferry_dirent_address(from.word[0], post->from_offset);
        admission->signal = granted.word[FERRY_SIGNAL];
        if (ferry_post_has_data(post)) {
            is_current &= ferry_dirent_is_of(to, (ferry_u32)generation);
            suits &= ferry_dirent_allows(to, post->to.id, post->to_offset, bytes, ferry_post_rights(post));
        }
        if (ferry_post_copies(post)) {
            is_current &= ferry_dirent_is_of(from, (ferry_u32)generation);
            suits &= ferry_dirent_allows(from, post->from.id, post->from_offset, bytes, FERRY_MAY_READ);
        }
        suits &= ferry_alignment_suits(post, admission, threads);
        if (FERRY_USUALLY(!ferry_lanes_where(lanes, !(is_current & suits))))
            return true;

        if (led > 0)
            ferry_count_gpu(&gate->state, 0 - (ferry_u64)led);
        /* What one lane renews usually serves all. No lane tries twice. */
        const ferry_lanes stale = ferry_lanes_where(lanes, !is_current);
        if (stale == 0 || ferry_lanes_first(stale) < next_to_renew)
            return false;
        next_to_renew = ferry_lanes_first(stale) + 1;
        const bool gets = post->opcode == FERRY_OPCODE_GET;
        const bool is_of_use = ferry_lane() + 1 == next_to_renew &&
                               ferry_gate_renew(gate, posters, channel, gets ? post->to.id : post->from.id,
                                                gets ? post->from.id : post->to.id, generation);
        if (!ferry_lanes_where(lanes, is_of_use))
            return false;
    }
}

/* ---- The work ---- */

/* Up to this size, a lane is quicker on its own. */
#define FERRY_UNPOOLED_BYTES 64U

/* The least one that is not below `number`, which is from 1 to 16. */
FERRY_FN ferry_u32 ferry_power_of_two_from(ferry_u32 number)
{
    number--;
    number |= number >> 1;
    return (number | number >> 2) + 1;
}

/* Makes each lane's copy, with the help of the others. */
FERRY_FN void ferry_direct_pool(ferry_lanes lanes, ferry_u64 to, ferry_u64 from, ferry_u32 bytes,
                                ferry_u32 total)
{
    ferry_crew crew = {0, 1};
    ferry_lanes owners = 0; /* the lanes whose copies the caller has yet to share in */
    if (!ferry_lanes_alone(lanes) && total > ferry_lanes_count(lanes) * FERRY_UNPOOLED_BYTES) {
        ferry_lanes_sync(lanes);
        crew.member = (ferry_u32)ferry_lanes_before(lanes, ferry_lane());
        crew.size = ferry_lanes_count(lanes);
        owners = lanes;
        /* A whole warp splits into crews for short copies, so that each lane has all its loads in flight. */
        if (lanes == ~0U && total <= 16 * 32 * FERRY_UNPOOLED_BYTES) {
            crew.size = ferry_power_of_two_from((total - 1) / (32 * FERRY_UNPOOLED_BYTES) + 1);
            crew.member &= crew.size - 1;
            owners = ((1U << crew.size) - 1) << (ferry_lane() - crew.member);
        }
    }
    FERRY_NO_UNROLL
    do {
        ferry_u64 target = to, source = from;
        ferry_u32 length = bytes;
        if (owners) {
            const ferry_u32 owner = ferry_lanes_first(owners);
            target = ferry_lanes_pick(lanes, to, owner);
            source = ferry_lanes_pick(lanes, from, owner);
            length = ferry_lanes_pick_u32(lanes, bytes, owner);
        }
        ferry_copy_short(crew, target, source, length);
        owners &= owners - 1;
    } while (owners);
}

/* For a post that has a value in place of a source. */
FERRY_FN void ferry_direct_store(const struct ferry_post *post, ferry_u64 to)
{
    ferry_u64 *word = (ferry_u64 *)ferry_global(to);
    if (post->opcode == FERRY_POST_PACKET)
        ferry_store_packet_sys((ferry_packet *)word, ferry_packet_of(post->value, post->flag));
    else if (post->opcode == FERRY_OPCODE_ADD)
        ferry_add_sys(word, post->value);
    else if (post->opcode == FERRY_OPCODE_SIGNAL_WORD)
        ferry_add_release_sys(word, post->value); /* [add] */
    else if (post->opcode == FERRY_OPCODE_SIGNAL_SET)
        ferry_release_sys(word, post->value); /* [add] */
    else if (post->bytes == sizeof(*word) && to % sizeof(*word) == 0)
        ferry_store_sys(word, post->value);
    else
        ferry_store_bytes(ferry_global(to), post->value, (ferry_u32)post->bytes);
}

/* ---- Leaving ---- */

/* What the direct path leaves for the proxy to do. */
enum ferry_rest { FERRY_REST_NONE, FERRY_REST_SIGNAL, FERRY_REST_ALL };

/* Signals or flushes for the lanes, which have moved `bytes` in all. Counts that, and leaves the gate. */
FERRY_FN enum ferry_rest ferry_direct_finish(const ferry_port *port, ferry_lanes lanes,
                                             const struct ferry_post *post, ferry_u64 signal, ferry_u32 bytes)
{
    struct ferry_gate *gate = port->gate;
    struct ferry_posters *posters = port->posters;
    const ferry_u64 count = ferry_lanes_led(lanes);
    const bool leads = count > 0;
    ferry_lanes_sync(lanes);
    if (ferry_post_signals(post) && signal != 0 && leads)
        ferry_add_release_sys((ferry_u64 *)signal, count); /* [signal] */
    if (post->opcode == FERRY_OPCODE_FLUSH) {
        if (leads)
            ferry_count_gpu(&posters->tickets, 1);
        ferry_fence_sys();
    }
    /* No lane's next post may pass the signal. */
    const bool has_signalled = ferry_post_signals(post) && ferry_lanes_share_u32(lanes, signal != 0);
    if (leads) {
        if (ferry_post_has_data(post))
            ferry_count_gpu(&posters->bytes, bytes);
        if (has_signalled)
            ferry_count_gpu(&posters->signals, count);
        /* [left] Pairs with the acquire of whoever finds the closed gate empty: the work has arrived. */
        if (post->opcode == FERRY_OPCODE_FLUSH && FERRY_THIS_SIDE == FERRY_SIDE_KERNEL)
            ferry_count_gpu(&gate->state, 0 - count); /* its fence makes this a release */
        else
            ferry_add_release_gpu(&gate->state, 0 - count);
    }
    return ferry_post_signals(post) && !has_signalled ? FERRY_REST_SIGNAL : FERRY_REST_NONE;
}

/* ---- Checking for a failure ---- */

/*
 * The proxy closes the gate of a channel that has failed, but that takes the GPU's help. So a kernel's posts
 * look for a failure themselves, unless one of them has done so within this time.
 */
#define FERRY_POST_CHECK_US 1000U
#define FERRY_FLUSH_CHECK_US 32U

enum ferry_verdict { FERRY_IS_SOUND, FERRY_IS_FAILED, FERRY_IS_BEING_CHECKED };

/*
 * A failure takes the channel off the direct path for good. The caller also makes overdue copies, since a
 * release may be waiting for the gate to be closed while this kernel, which only posts, holds up the driver.
 */
FERRY_FN enum ferry_verdict ferry_posters_check(const ferry_port *port)
{
    struct ferry_posters *posters = port->posters;
    if (ferry_cas_gpu(&posters->checker, 0, 1) != 0)
        return FERRY_IS_BEING_CHECKED;
    const ferry_u32 now = ferry_now_us();
    const ferry_u64 overdue_queue = ferry_overdue_queue(posters->lookout);
    const bool is_sound = ferry_load_sys(posters->failure) == 0;
    if (is_sound)
        ferry_store_gpu(&posters->checked_us, now);
    else
        ferry_max_gpu(&posters->positions.word[FERRY_POSTED], ~(ferry_u64)0);
    ferry_release_gpu(&posters->checker, 0); /* [unlock] */
    ferry_assist(overdue_queue);
    return is_sound ? FERRY_IS_SOUND : FERRY_IS_FAILED;
}

FERRY_FN bool ferry_check_is_old(const struct ferry_admission *admission, ferry_u32 most_us)
{
    return admission->checks && ferry_now_us() - admission->checked_us >= most_us;
}

/* After a post, outside the gate. */
FERRY_FN void ferry_direct_check(const ferry_port *port, const struct ferry_admission *admission)
{
    if (!FERRY_USUALLY(!ferry_check_is_old(admission, FERRY_POST_CHECK_US)))
        ferry_posters_check(port);
}

/* After a flush, outside the gate. Returns whether the channel may have failed. */
FERRY_FN bool ferry_direct_doubts(const ferry_port *port, const struct ferry_admission *admission)
{
    if (!ferry_check_is_old(admission, FERRY_FLUSH_CHECK_US))
        return false;
    const enum ferry_verdict verdict = ferry_posters_check(port);
    if (verdict != FERRY_IS_BEING_CHECKED)
        return verdict == FERRY_IS_FAILED;
    ferry_await_zero(&port->posters->checker);
    ferry_acquire_gpu(&port->posters->checker); /* [unlock] */
    const ferry_u32 checked_us = (ferry_u32)ferry_load_gpu(&port->posters->checked_us);
    return ferry_now_us() - checked_us >= FERRY_FLUSH_CHECK_US;
}

/* ---- Whole posts ---- */

/* The lanes that are making the same call on the same channel at this instant share one visit to the gate. */
FERRY_FN enum ferry_rest ferry_direct_post(const ferry_port *port, const struct ferry_post *post,
                                           struct ferry_admission *admission)
{
    if (!ferry_direct_may_take(port, post, 1))
        return FERRY_REST_ALL;
    const ferry_lanes lanes =
        ferry_lanes_alike(ferry_lanes_here(), (ferry_u64)post->opcode << 56 ^ (ferry_u64)port->posters);
    if (!ferry_direct_admit(port, lanes, post, 1, admission))
        return FERRY_REST_ALL;
    const ferry_u32 bytes = (ferry_u32)post->bytes;
    /* A single word is the commonest copy. Its load is in flight while the lanes compare their work. */
    const bool is_word = FERRY_THIS_SIDE == FERRY_SIDE_KERNEL && ferry_post_copies(post) && bytes == 8 &&
                         ((ferry_u32)admission->to | (ferry_u32)admission->from) % 8 == 0;
    const ferry_u64 word = is_word ? *(const ferry_any_word *)ferry_global(admission->from) : 0;
    const bool are_words = ferry_post_copies(post) && !ferry_lanes_where(lanes, !is_word);
    const ferry_u32 total = are_words                   ? 8 * ferry_lanes_count(lanes)
                            : ferry_post_has_data(post) ? ferry_lanes_sum(lanes, bytes)
                                                        : 0;
    if (ferry_post_copies(post) && !FERRY_USUALLY(are_words))
        ferry_direct_pool(lanes, admission->to, admission->from, bytes, total);
    else if (ferry_post_copies(post))
        *(ferry_any_word *)ferry_global(admission->to) = word;
    else if (ferry_post_has_data(post))
        ferry_direct_store(post, admission->to);
    const enum ferry_rest rest = ferry_direct_finish(port, lanes, post, admission->signal, total);
    return post->opcode == FERRY_OPCODE_FLUSH &&
                   ferry_lanes_where(lanes, ferry_direct_doubts(port, admission))
               ? FERRY_REST_ALL
               : rest;
}

#endif
