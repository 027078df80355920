/*
 * The kernel API for port channels. This header also includes <ferry/memory.h> and <ferry/multicast.h>. It
 * compiles under nvcc, NVRTC and clang, and as plain C, where a CPU thread takes the place of the kernel.
 * `FERRY_FN` marks an inline function that kernels and CPU threads can both call.
 *
 * Any number of threads may use one port at once. A transfer has arrived when the peer can see its data, or
 * for a get when this rank can. docs/contracts.md says what is ordered after what.
 */
#ifndef FERRY_DEVICE_H
#define FERRY_DEVICE_H

#include "detail/post.h"
#include "detail/semaphore.h"
#include "memory.h"
#include "multicast.h"

/* ---- Posting ---- */

/*
 * Short work to a peer whose memory is mapped is done at once, by the threads that post it: the direct path.
 * Any other post queues a trigger in the FIFO, and waits if that is full. So a post fails only when the FIFO
 * does. If the proxy later refuses the trigger, the channel fails. Its flushes and waits then return the
 * status, and ferry_channel_status() gives the reason. A post that is not valid never goes direct.
 */

/*
 * Post errors:
 *   FERRY_ERR_PORT if the caller is not on the channel's poster side, was compiled for another
 *     FERRY_TRIGGER_VERSION, or is a forked child;
 *   FERRY_ERR_TIMEOUT if the FIFO stays full, with no progress, for a whole deadline, which fails all of its
 *     channels;
 *   FERRY_ERR_ABORTED if the FIFO is full and this rank has aborted.
 */

/*
 * Returns the offset of `place` in a region that starts at `base`. If the ranks lay the region out alike,
 * that is the offset on the peer too.
 */
FERRY_FN ferry_u64 ferry_offset(const void *base, const void *place)
{
    return (ferry_u64)((const char *)place - (const char *)base);
}

/*
 * Stands for two arguments of any call, a region and an offset: those of `pointer`, which points into this
 * rank's memory in the ferry_heap `heap`. Where the call takes the peer's memory, it means the same offset
 * there.
 */
#define FERRY_AT(heap, pointer) (heap).ref, ferry_offset((heap).base, pointer)

/*
 * Posts a copy of `bytes` from this rank's region `from` to the peer's region `to`. Do not change the source
 * until a flush has returned.
 * Errors: the post errors.
 */
FERRY_FN int ferry_put(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_ref from,
                       ferry_u64 from_offset, ferry_u64 bytes)
{
    return ferry_post_by_thread(
        port, ferry_post_of_copy(FERRY_OPCODE_PUT, to, to_offset, from, from_offset, bytes));
}

/*
 * Posts a write of the low `bytes` of `value`, at most 8, to the peer's region `to`, at any alignment.
 * Errors: the post errors.
 */
FERRY_FN int ferry_put_inline(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_u64 value,
                              ferry_u64 bytes)
{
    return ferry_post_by_thread(port, ferry_post_of_value(FERRY_OPCODE_INLINE, to, to_offset, value, bytes));
}

/*
 * Posts a signal, which adds 1 to the peer's semaphore once every earlier put, get and add on this channel
 * has arrived.
 * Errors: the post errors.
 */
FERRY_FN int ferry_signal(const ferry_port *port)
{
    return ferry_post_by_thread(port, ferry_post_of(FERRY_OPCODE_SIGNAL));
}

/*
 * Posts a ferry_put() and then a ferry_signal(), in one trigger.
 * Errors: the post errors.
 */
FERRY_FN int ferry_put_signal(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_ref from,
                              ferry_u64 from_offset, ferry_u64 bytes)
{
    return ferry_post_by_thread(
        port, ferry_post_of_copy(FERRY_OPCODE_PUT_SIGNAL, to, to_offset, from, from_offset, bytes));
}

/*
 * Posts a ferry_put_inline() and then a ferry_signal(), in one trigger.
 * Errors: the post errors.
 */
FERRY_FN int ferry_put_inline_signal(const ferry_port *port, ferry_ref to, ferry_u64 to_offset,
                                     ferry_u64 value, ferry_u64 bytes)
{
    return ferry_post_by_thread(port,
                                ferry_post_of_value(FERRY_OPCODE_INLINE_SIGNAL, to, to_offset, value, bytes));
}

/*
 * Posts a copy of `bytes` from the peer's region `from` to this rank's region `to`. You can read the data
 * once a flush has returned.
 * Errors: the post errors.
 */
FERRY_FN int ferry_get(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_ref from,
                       ferry_u64 from_offset, ferry_u64 bytes)
{
    return ferry_post_by_thread(
        port, ferry_post_of_copy(FERRY_OPCODE_GET, to, to_offset, from, from_offset, bytes));
}

/*
 * Posts a ferry_put() of `strides.blocks` blocks of `bytes` each. The memory between them is not touched.
 * Errors: the post errors.
 */
FERRY_FN int ferry_put_strided(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_ref from,
                               ferry_u64 from_offset, ferry_u64 bytes, ferry_strides strides)
{
    const struct ferry_slot slot =
        ferry_pack_put(FERRY_OPCODE_PUT_STRIDED, port->channel, to, to_offset, from, from_offset, bytes);
    return ferry_post_slot(port, slot, &strides);
}

/*
 * Posts a ferry_get() of `strides.blocks` blocks of `bytes` each. The memory between them is not touched.
 * Errors: the post errors.
 */
FERRY_FN int ferry_get_strided(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_ref from,
                               ferry_u64 from_offset, ferry_u64 bytes, ferry_strides strides)
{
    const struct ferry_slot slot =
        ferry_pack_put(FERRY_OPCODE_GET_STRIDED, port->channel, to, to_offset, from, from_offset, bytes);
    return ferry_post_slot(port, slot, &strides);
}

/*
 * Posts a ferry_put() for each ferry_piece in an array of `count`, which lies at `list_offset` in this rank's
 * region `list`. The proxy reads the array, so it must be host memory. Do not change it until a flush has
 * returned.
 * Errors: the post errors.
 */
FERRY_FN int ferry_put_list(const ferry_port *port, ferry_ref to, ferry_ref from, ferry_ref list,
                            ferry_u64 list_offset, ferry_u64 count)
{
    const struct ferry_slot slot =
        ferry_pack_put(FERRY_OPCODE_PUT_LIST, port->channel, to, list_offset, from, list.id, count);
    return ferry_post_slot(port, slot, 0);
}

/*
 * Posts a ferry_get() for each ferry_piece in an array, which is given as for ferry_put_list().
 * Errors: the post errors.
 */
FERRY_FN int ferry_get_list(const ferry_port *port, ferry_ref to, ferry_ref from, ferry_ref list,
                            ferry_u64 list_offset, ferry_u64 count)
{
    const struct ferry_slot slot =
        ferry_pack_put(FERRY_OPCODE_GET_LIST, port->channel, to, list_offset, from, list.id, count);
    return ferry_post_slot(port, slot, 0);
}

/*
 * Posts an addition of `value` to an aligned 64-bit word in the peer's region `to`. The addition is atomic
 * with those of all other ranks, and is ordered as a put is.
 * Errors: the post errors.
 */
FERRY_FN int ferry_add(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_u64 value)
{
    return ferry_post_by_thread(port, ferry_post_of_value(FERRY_OPCODE_ADD, to, to_offset, value, 8));
}

/*
 * Posts a ferry_add() that takes effect only once every earlier put on this channel is visible to the peer.
 * The peer waits for it with ferry_word_wait().
 * Errors: the post errors.
 */
FERRY_FN int ferry_signal_word(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_u64 value)
{
    return ferry_post_by_thread(port, ferry_post_of_value(FERRY_OPCODE_SIGNAL_WORD, to, to_offset, value, 8));
}

/*
 * Works as ferry_signal_word(), but sets the word to `value`. Sets on one channel take effect in order. Do
 * not mix them with other channels' sets or adds on the same word.
 * Errors: the post errors.
 */
FERRY_FN int ferry_signal_set(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_u64 value)
{
    return ferry_post_by_thread(port, ferry_post_of_value(FERRY_OPCODE_SIGNAL_SET, to, to_offset, value, 8));
}

/*
 * Posts a custom trigger, which has the proxy run `handler` with `payload`. The ticket completes when the
 * handler is done, and what it has posted has arrived.
 * Errors: the post errors.
 */
FERRY_FN int ferry_call(const ferry_port *port, ferry_handler handler, const ferry_payload *payload,
                        ferry_ticket *ticket)
{
    struct ferry_slot slots[FERRY_CALL_SPAN];
    ferry_pack_call(slots, port->channel, handler, payload);
    return ferry_post_slots(port, slots, FERRY_CALL_SPAN, false, ticket);
}

/* ---- Posting by a warp or a block ---- */

/*
 * All 32 threads of a warp, or all threads of a block, make these calls together, with the same arguments,
 * and get the same status. Each call synchronises them when it starts and when it ends, so it is ordered
 * after what any of them did before. To a mapped peer they share a copy of up to 4 KiB for each thread, and
 * 1 MiB in all. Otherwise they post one trigger. On a CPU, a warp and a block are the calling thread.
 */

/*
 * Makes one ferry_put() for the whole warp.
 * Errors: the post errors.
 */
FERRY_FN int ferry_put_warp(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_ref from,
                            ferry_u64 from_offset, ferry_u64 bytes)
{
    return ferry_post_by_warp(port,
                              ferry_post_of_copy(FERRY_OPCODE_PUT, to, to_offset, from, from_offset, bytes));
}

/*
 * Makes one ferry_put_signal() for the whole warp.
 * Errors: the post errors.
 */
FERRY_FN int ferry_put_signal_warp(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_ref from,
                                   ferry_u64 from_offset, ferry_u64 bytes)
{
    return ferry_post_by_warp(
        port, ferry_post_of_copy(FERRY_OPCODE_PUT_SIGNAL, to, to_offset, from, from_offset, bytes));
}

/*
 * Makes one ferry_get() for the whole warp.
 * Errors: the post errors.
 */
FERRY_FN int ferry_get_warp(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_ref from,
                            ferry_u64 from_offset, ferry_u64 bytes)
{
    return ferry_post_by_warp(port,
                              ferry_post_of_copy(FERRY_OPCODE_GET, to, to_offset, from, from_offset, bytes));
}

/*
 * Makes one ferry_put() for the whole block.
 * Errors: the post errors.
 */
FERRY_FN int ferry_put_block(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_ref from,
                             ferry_u64 from_offset, ferry_u64 bytes)
{
    return ferry_post_by_block(port,
                               ferry_post_of_copy(FERRY_OPCODE_PUT, to, to_offset, from, from_offset, bytes));
}

/*
 * Makes one ferry_put_signal() for the whole block.
 * Errors: the post errors.
 */
FERRY_FN int ferry_put_signal_block(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_ref from,
                                    ferry_u64 from_offset, ferry_u64 bytes)
{
    return ferry_post_by_block(
        port, ferry_post_of_copy(FERRY_OPCODE_PUT_SIGNAL, to, to_offset, from, from_offset, bytes));
}

/*
 * Makes one ferry_get() for the whole block.
 * Errors: the post errors.
 */
FERRY_FN int ferry_get_block(const ferry_port *port, ferry_ref to, ferry_u64 to_offset, ferry_ref from,
                             ferry_u64 from_offset, ferry_u64 bytes)
{
    return ferry_post_by_block(port,
                               ferry_post_of_copy(FERRY_OPCODE_GET, to, to_offset, from, from_offset, bytes));
}

/* ---- Flushing ---- */

/*
 * Flushes and tickets belong to the channel's poster side, and signals and words to its waiter side. A wait
 * that merely times out changes nothing, and what arrived before the channel ended still satisfies a wait.
 */

/*
 * Wait errors:
 *   FERRY_ERR_PORT if the caller is on the wrong side, was compiled for another FERRY_TRIGGER_VERSION, or is
 *     a forked child;
 *   FERRY_ERR_TIMEOUT if the deadline, or the call's own timeout, passes;
 *   the channel errors.
 */

/*
 * Starts a flush without waiting for it. The ticket completes when everything that was posted earlier on this
 * channel has arrived.
 * Errors: the post errors.
 */
FERRY_FN int ferry_flush_begin(const ferry_port *port, ferry_ticket *ticket)
{
    return ferry_post_flush(port, ticket);
}

/*
 * Returns FERRY_OK if the ticket is complete, and does not wait.
 * Errors: FERRY_AGAIN if it is not complete yet; FERRY_ERR_PORT if the caller is not on the poster side; the
 * channel errors.
 */
FERRY_FN int ferry_ticket_test(const ferry_port *port, ferry_ticket ticket)
{
    ferry_u64 seen;
    if (port->fifo.key != FERRY_PORT_KEY(FERRY_THIS_SIDE))
        return FERRY_ERR_PORT;
    if (ticket.position == port->first_position) /* its flush went direct */
        return FERRY_OK;
    const struct ferry_source flushed = ferry_gauge_source(&port->flushed);
    return ferry_source_poll(&flushed, port->lookout, ticket.position, &seen);
}

/*
 * Works as ferry_ticket_wait(), with `timeout_ns` or FERRY_FOREVER in place of the deadline.
 * Errors: the wait errors.
 */
FERRY_FN int ferry_ticket_wait_within(const ferry_port *port, ferry_ticket ticket, ferry_u64 timeout_ns)
{
    ferry_u64 seen;
    struct ferry_timer timer = ferry_port_timer(port, timeout_ns, FERRY_AWAITS_FLUSH);
    if (port->fifo.key != FERRY_PORT_KEY(FERRY_THIS_SIDE))
        return FERRY_ERR_PORT;
    const struct ferry_source flushed = ferry_gauge_source(&port->flushed);
    return ferry_await(&flushed, ticket.position, &timer, &seen);
}

/*
 * Waits until the ticket of a ferry_flush_begin() or a ferry_call() is complete. After a timeout you can wait
 * for the same ticket again.
 * Errors: the wait errors.
 */
FERRY_FN int ferry_ticket_wait(const ferry_port *port, ferry_ticket ticket)
{
    return ferry_ticket_wait_within(port, ticket, port->fifo.timeout_ns);
}

/*
 * Waits until everything that was posted earlier on this channel has arrived. The sources can then be reused.
 * Errors: the post errors; the wait errors.
 */
FERRY_FN int ferry_flush(const ferry_port *port)
{
    ferry_ticket ticket = {0};
    int status = ferry_flush_begin(port, &ticket);
    return status == FERRY_OK && ticket.position != port->first_position ? ferry_ticket_wait(port, ticket)
                                                                         : status;
}

/* ---- Waiting for signals ---- */

/*
 * Each channel has a semaphore that counts the peer's signals. A thread that has seen a signal also sees the
 * data that the peer put on the channel before it.
 */

/*
 * Works as ferry_wait(), with `timeout_ns` or FERRY_FOREVER in place of the deadline.
 * Errors: the wait errors; FERRY_ERR_ARGUMENT if `count` exceeds FERRY_MAX_WAIT.
 */
FERRY_FN int ferry_wait_within(const ferry_port *port, ferry_u64 count, ferry_u64 timeout_ns)
{
    struct ferry_timer timer = ferry_port_timer(port, timeout_ns, FERRY_AWAITS_SIGNALS);
    int status = ferry_semaphore_check(port, count);
    return status == FERRY_OK && count > 0 ? ferry_semaphore_wait(port, count, &timer) : status;
}

/*
 * Waits for `count` signals, and consumes them. A wait that fails consumes none.
 * Errors: the wait errors; FERRY_ERR_ARGUMENT if `count` exceeds FERRY_MAX_WAIT.
 */
FERRY_FN int ferry_wait(const ferry_port *port, ferry_u64 count)
{
    return ferry_wait_within(port, count, port->fifo.timeout_ns);
}

/*
 * Consumes `count` signals if that many have arrived, and does not wait.
 * Errors: FERRY_AGAIN if too few have arrived; FERRY_ERR_PORT if the caller is not on the waiter side;
 * FERRY_ERR_ARGUMENT if `count` exceeds FERRY_MAX_WAIT; the channel errors.
 */
FERRY_FN int ferry_poll(const ferry_port *port, ferry_u64 count)
{
    int status = ferry_semaphore_check(port, count);
    while (status == FERRY_OK && count > 0) {
        ferry_u64 goal, seen;
        status = ferry_semaphore_test(port, true, count, &goal, &seen);
        if (status == FERRY_OK && ferry_semaphore_take(port->consumed, goal - count, count, seen))
            break;
    }
    return status;
}

/*
 * Works as ferry_wait_until(), with `timeout_ns` or FERRY_FOREVER in place of the deadline.
 * Errors: the wait errors.
 */
FERRY_FN int ferry_wait_until_within(const ferry_port *port, ferry_u64 total, ferry_u64 timeout_ns)
{
    ferry_u64 seen;
    struct ferry_timer timer = ferry_port_timer(port, timeout_ns, FERRY_AWAITS_SIGNALS);
    int status = ferry_semaphore_check(port, 0);
    return status == FERRY_OK ? ferry_await(&port->arrived, total, &timer, &seen) : status;
}

/*
 * Waits until `total` signals have arrived since the semaphore was made. It consumes none.
 * Errors: the wait errors.
 */
FERRY_FN int ferry_wait_until(const ferry_port *port, ferry_u64 total)
{
    return ferry_wait_until_within(port, total, port->fifo.timeout_ns);
}

/*
 * Gives the number of signals that have arrived since the semaphore was made, and consumes none. `total` is
 * valid even if the channel has ended.
 * Errors: FERRY_ERR_PORT if the caller is not on the waiter side; the channel errors.
 */
FERRY_FN int ferry_read(const ferry_port *port, ferry_u64 *total)
{
    const int status = ferry_semaphore_check(port, 0);
    *total = 0;
    return status == FERRY_OK ? ferry_source_read(&port->arrived, port->lookout, 0, total) : status;
}

/* ---- Words ---- */

/*
 * Works as ferry_signal_set() on a word that the caller has mapped, such as one in a peer's ferry_view. A
 * thread that sees the value also sees the caller's earlier stores, and those that a barrier or a kernel's
 * end has ordered before this call. The word must be aligned to 8 bytes.
 */
FERRY_FN void ferry_word_set(ferry_u64 *word, ferry_u64 value)
{
    ferry_release_sys(word, value); /* [add] */
}

/*
 * Returns an aligned word in this rank's memory without waiting. The caller then sees the data that the
 * word's signals have announced, as after a ferry_word_wait().
 */
FERRY_FN ferry_u64 ferry_word_read(const ferry_u64 *word)
{
    return ferry_acquire_sys(word); /* [add] */
}

/*
 * Works as ferry_word_wait(), with `timeout_ns` or FERRY_FOREVER in place of the deadline.
 * Errors: the wait errors; FERRY_ERR_ARGUMENT if `word` is NULL or not aligned to 8 bytes.
 */
FERRY_FN int ferry_word_wait_within(const ferry_port *port, const ferry_u64 *word, ferry_u64 goal,
                                    ferry_u64 *seen, ferry_u64 timeout_ns)
{
    struct ferry_timer timer = ferry_port_timer(port, timeout_ns, FERRY_AWAITS_WORD);
    int status = ferry_semaphore_check(port, 0);
    *seen = 0;
    if (status == FERRY_OK && (!word || (ferry_u64)word % sizeof(*word) != 0))
        return FERRY_ERR_ARGUMENT;
    return status == FERRY_OK
               ? ferry_await_word(word, goal, port->arrived.failure, ferry_check_of(&port->arrived),
                                  ferry_pollers_of(&port->arrived), &timer, seen)
               : status;
}

/*
 * Waits until `word`, in this rank's memory, has reached `goal` modulo 2^64, and leaves its value in `seen`.
 * Peers raise it with ferry_signal_word(), ferry_signal_set() or ferry_word_set(). Whatever ends a wait on
 * `port` ends this one too.
 *
 * Every caller polls the word itself. Warps that wait for words in host memory pause between their polls, the
 * longer the more of them there are, so a word in GPU memory is seen sooner.
 * Errors: the wait errors; FERRY_ERR_ARGUMENT if `word` is NULL or not aligned to 8 bytes.
 */
FERRY_FN int ferry_word_wait(const ferry_port *port, const ferry_u64 *word, ferry_u64 goal, ferry_u64 *seen)
{
    return ferry_word_wait_within(port, word, goal, seen, port->fifo.timeout_ns);
}

/* ---- Packets on a port ---- */

/*
 * These carry the packets of <ferry/memory.h> over any port channel. All threads of the crew make a call with
 * the same arguments, and each gets the status of its own share. Through the proxy a packet takes two
 * triggers, so they suit a few words.
 */

/*
 * Posts `bytes` of data as packets to the peer's region `to`, where they take FERRY_PACKETS_BYTES() and must
 * start at a multiple of 16. `from` is any memory that the threads can read, and is free again on return.
 * Errors: the post errors; FERRY_ERR_ARGUMENT if `flag` is 0, `from` is NULL, `to_offset` is not a multiple
 * of 16, the packets would end beyond 64 TiB, or `crew.member` is not below `crew.size`.
 */
FERRY_FN int ferry_port_packets_put(const ferry_port *port, ferry_crew crew, ferry_ref to,
                                    ferry_u64 to_offset, const void *from, ferry_u64 bytes, ferry_u32 flag)
{
    const ferry_u64 most = (ferry_u64)1 << 46;
    int status = FERRY_OK;
    if (flag == 0 || (!from && bytes > 0) || to_offset % sizeof(ferry_packet) != 0 ||
        crew.member >= crew.size || to_offset > most || bytes > (most - to_offset) / 2)
        return FERRY_ERR_ARGUMENT;
    for (ferry_u64 i = crew.member; 8 * i < bytes && status == FERRY_OK; i += crew.size)
        status = ferry_post_packet(port, to, to_offset + i * sizeof(ferry_packet),
                                   ferry_word_of_bytes((const char *)from + 8 * i, bytes - 8 * i), flag);
    return status;
}

/*
 * Works as ferry_port_packets_wait(), with `timeout_ns` or FERRY_FOREVER in place of the deadline.
 * Errors: the wait errors; FERRY_ERR_ARGUMENT as for ferry_packets_wait().
 */
FERRY_FN int ferry_port_packets_wait_within(const ferry_port *port, ferry_crew crew, void *to,
                                            const void *packets, ferry_u64 bytes, ferry_u32 flag,
                                            ferry_u64 timeout_ns)
{
    struct ferry_timer timer = ferry_port_timer(port, timeout_ns, FERRY_AWAITS_PACKETS);
    const int status = ferry_semaphore_check(port, 0);
    return status == FERRY_OK
               ? ferry_await_packets(crew, to, packets, bytes, flag, ferry_check_of(&port->arrived),
                                     ferry_pollers_of(&port->arrived), &timer)
               : status;
}

/*
 * Works as ferry_packets_wait(). Whatever ends a wait on `port` ends this one too.
 * Errors: the wait errors; FERRY_ERR_ARGUMENT as for ferry_packets_wait().
 */
FERRY_FN int ferry_port_packets_wait(const ferry_port *port, ferry_crew crew, void *to, const void *packets,
                                     ferry_u64 bytes, ferry_u32 flag)
{
    return ferry_port_packets_wait_within(port, crew, to, packets, bytes, flag, port->fifo.timeout_ns);
}

/* ---- Port tables ---- */

/* Returns how many ports to `peer` the table has, or 0 if the table is for the other side. */
FERRY_FN ferry_u32 ferry_port_count(const ferry_port_table *table, int peer)
{
    if (table->key != FERRY_PORT_KEY(FERRY_THIS_SIDE) || (ferry_u32)peer >= table->ranks)
        return 0;
    return table->first[peer + 1] - table->first[peer];
}

/*
 * Returns the table's port number `index` to `peer`, or a null pointer if there is none. Copy the port before
 * you use it in a hot loop.
 */
FERRY_FN const ferry_port *ferry_port_find(const ferry_port_table *table, int peer, ferry_u32 index)
{
    return index < ferry_port_count(table, peer) ? &table->ports[table->first[peer] + index] : 0;
}

#endif
