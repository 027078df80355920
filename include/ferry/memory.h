/*
 * The kernel API for memory channels, which <ferry/device.h> includes. The threads themselves load and store
 * the peer's memory, and no proxy is involved.
 *
 * A call that takes a ferry_crew must be made by all threads of that crew, with the same arguments. The call
 * does not synchronise them. So synchronise them yourself, between their copies and the signal that is to be
 * ordered after those. Copies and signals do not notice that the channel has ended, but waits do.
 */
#ifndef FERRY_MEMORY_H
#define FERRY_MEMORY_H

#include "detail/packets.h"
#include "detail/semaphore.h"

/* ---- Crews ---- */

/*
 * Any numbering of threads makes a crew, such as {0, 1} for a lone thread. These two calls give the usual
 * ones.
 */

#ifdef FERRY_CUDA

/* Returns the crew of the caller's warp, all 32 threads of which must take part. */
FERRY_GPU_FN ferry_crew ferry_warp(void)
{
    const ferry_crew crew = {ferry_lane(), 32};
    return crew;
}

/* Returns the crew of the caller's thread block. */
FERRY_GPU_FN ferry_crew ferry_block(void)
{
    return ferry_crew_of_block();
}

#else

/* A CPU thread is a warp of one. */
FERRY_FN ferry_crew ferry_warp(void)
{
    const ferry_crew crew = {0, 1};
    return crew;
}

/* A CPU thread is a block of one. */
FERRY_FN ferry_crew ferry_block(void)
{
    return ferry_warp();
}

#endif

/* ---- Copies ---- */

/*
 * Copies take any alignment, and are fastest if the two addresses are equal modulo 16. A copy that is refused
 * moves nothing.
 */

/*
 * Copy errors:
 *   FERRY_ERR_PORT if the caller is not on the channel's side, or was compiled for another
 *     FERRY_TRIGGER_VERSION;
 *   FERRY_ERR_ARGUMENT if the range runs past the peer's memory, the local pointer is NULL, or `crew.member`
 *     is not below `crew.size`.
 */

/*
 * Copies `bytes` to `to_offset` in the peer's memory, from any memory that the threads can read.
 * Errors: the copy errors.
 */
FERRY_FN int ferry_memory_put(const ferry_memory_port *port, ferry_crew crew, ferry_u64 to_offset,
                              const void *from, ferry_u64 bytes)
{
    int status = ferry_copy_check(port, crew, from, bytes, to_offset, bytes);
    if (status == FERRY_OK)
        ferry_copy_share(crew, (char *)port->peer.base + to_offset, from, bytes);
    return status;
}

/*
 * Copies `bytes` from `from_offset` in the peer's memory, to any memory that the threads can write.
 * Errors: the copy errors.
 */
FERRY_FN int ferry_memory_get(const ferry_memory_port *port, ferry_crew crew, void *to, ferry_u64 from_offset,
                              ferry_u64 bytes)
{
    int status = ferry_copy_check(port, crew, to, bytes, from_offset, bytes);
    if (status == FERRY_OK)
        ferry_copy_share(crew, to, (const char *)port->peer.base + from_offset, bytes);
    return status;
}

/* ---- The semaphore ---- */

/*
 * Memory port errors:
 *   FERRY_ERR_PORT if the caller is not on the channel's side, was compiled for another
 *     FERRY_TRIGGER_VERSION, or is a forked child;
 *   FERRY_ERR_ABORTED if this rank has aborted;
 *   FERRY_ERR_PEER_GONE if the peer has exited, aborted or dropped this rank;
 *   FERRY_ERR_CLOSED if the peer has closed its end;
 *   FERRY_ERR_REMOTE if the peer's open with this tag has timed out.
 */

/*
 * Adds 1 to the peer's semaphore. A peer that sees the signal also sees this thread's earlier stores, and
 * those of the threads that it has synchronised with. Only this GPU adds to the semaphore, so the link
 * between the GPUs needs no atomics.
 * Errors: FERRY_ERR_PORT if the caller is not on the channel's side.
 */
FERRY_FN int ferry_memory_signal(const ferry_memory_port *port)
{
    if (port->key != FERRY_PORT_KEY(FERRY_THIS_SIDE))
        return FERRY_ERR_PORT;
    ferry_add_release_sys(port->signalled, 1); /* [add] */
    return FERRY_OK;
}

/*
 * Works as ferry_memory_wait_until(), with `timeout_ns` or FERRY_FOREVER in place of the deadline.
 * Errors: the memory port errors; FERRY_ERR_TIMEOUT.
 */
FERRY_FN int ferry_memory_wait_until_within(const ferry_memory_port *port, ferry_u64 total,
                                            ferry_u64 timeout_ns)
{
    ferry_u64 seen;
    struct ferry_timer timer = ferry_timer_of(timeout_ns, port->lookout, port->failure, FERRY_AWAITS_SIGNALS);
    if (port->key != FERRY_PORT_KEY(FERRY_THIS_SIDE))
        return FERRY_ERR_PORT;
    return ferry_await_word(port->arrived, total, port->failure, port->consumed + FERRY_CHECK_WORD, 0, &timer,
                            &seen);
}

/*
 * Waits until `total` signals have arrived since the channel was opened. It consumes none.
 * Errors: the memory port errors; FERRY_ERR_TIMEOUT at the deadline.
 */
FERRY_FN int ferry_memory_wait_until(const ferry_memory_port *port, ferry_u64 total)
{
    return ferry_memory_wait_until_within(port, total, port->timeout_ns);
}

/*
 * Works as ferry_memory_wait(), with `timeout_ns` or FERRY_FOREVER in place of the deadline.
 * Errors: the memory port errors; FERRY_ERR_TIMEOUT; FERRY_ERR_ARGUMENT if `count` exceeds FERRY_MAX_WAIT.
 */
FERRY_FN int ferry_memory_wait_within(const ferry_memory_port *port, ferry_u64 count, ferry_u64 timeout_ns)
{
    struct ferry_timer timer = ferry_timer_of(timeout_ns, port->lookout, port->failure, FERRY_AWAITS_SIGNALS);
    int status = ferry_demand_check(port->key, count);
    if (status != FERRY_OK || count == 0)
        return status;
    ferry_u64 consumed = ferry_load_gpu(port->consumed);
    struct ferry_pace pace = ferry_pace_of(0);
    /* The count runs through the whole wait, so that one which keeps losing signals still times out. */
    for (ferry_u64 polls = 1;;) {
        const ferry_u64 seen = ferry_acquire_sys(port->arrived); /* [add] */
        if (ferry_reached(seen, consumed + count)) {
            if (ferry_semaphore_take(port->consumed, consumed, count, seen))
                return FERRY_OK;
            consumed = ferry_load_gpu(port->consumed);
        } else if (status != FERRY_OK) {
            return status;
        } else {
            status = ferry_between_polls(polls++, port->failure, port->consumed + FERRY_CHECK_WORD, &pace,
                                         &timer, consumed + count - seen);
        }
    }
}

/*
 * Waits for `count` signals, and consumes them. A wait that fails consumes none.
 * Errors: the memory port errors; FERRY_ERR_TIMEOUT at the deadline; FERRY_ERR_ARGUMENT if `count` exceeds
 * FERRY_MAX_WAIT.
 */
FERRY_FN int ferry_memory_wait(const ferry_memory_port *port, ferry_u64 count)
{
    return ferry_memory_wait_within(port, count, port->timeout_ns);
}

/*
 * Gives the number of signals that have arrived since the channel was opened, and consumes none. `total` is
 * valid even if the channel has ended.
 * Errors: the memory port errors.
 */
FERRY_FN int ferry_memory_read(const ferry_memory_port *port, ferry_u64 *total)
{
    *total = 0;
    if (port->key != FERRY_PORT_KEY(FERRY_THIS_SIDE))
        return FERRY_ERR_PORT;
    struct ferry_reading reading = {0, false, true};
    if (FERRY_WARP_SIZE > 1)
        reading = ferry_sample_read((struct ferry_sample *)(port->consumed + FERRY_SAMPLE_WORD),
                                    port->arrived, port->failure);
    if (reading.is_own)
        ferry_assist_sometimes(port->lookout);
    const int status = reading.is_valid ? FERRY_OK : (int)ferry_acquire_sys(port->failure); /* [failure] */
    *total = ferry_acquire_sys(port->arrived);
    return status;
}

/*
 * Consumes `count` signals if that many have arrived, and does not wait.
 * Errors: FERRY_AGAIN if too few have arrived; the memory port errors; FERRY_ERR_ARGUMENT if `count` exceeds
 * FERRY_MAX_WAIT.
 */
FERRY_FN int ferry_memory_poll(const ferry_memory_port *port, ferry_u64 count)
{
    int status = ferry_demand_check(port->key, count);
    while (status == FERRY_OK && count > 0) {
        const ferry_u64 consumed = ferry_load_gpu(port->consumed);
        ferry_u64 total = ferry_acquire_sys(port->arrived); /* [add] */
        if (!ferry_reached(total, consumed + count)) {
            const int failure = ferry_memory_read(port, &total);
            if (!ferry_reached(total, consumed + count))
                return failure == FERRY_OK ? FERRY_AGAIN : failure;
        }
        if (ferry_semaphore_take(port->consumed, consumed, count, total))
            break;
    }
    return status;
}

/* ---- Packets ---- */

/*
 * A packet holds 8 bytes of data beside a flag, as in NCCL's LL protocol. The receiver polls the packet
 * itself, so there is no fence and no signal. The arrival of a packet says nothing about any other store.
 *
 * Choose a flag that the destination does not hold yet, such as the round's number from 1 on. Overwrite a
 * packet only once the peer has read it.
 */

/* The memory that the packets for `bytes` of data take. */
#define FERRY_PACKETS_BYTES(bytes) (((bytes) + 7) / 8 * sizeof(ferry_packet))

/* Stores one packet with `value` and `flag` at `to`. */
FERRY_FN void ferry_packet_store(ferry_packet *to, ferry_u64 value, ferry_u32 flag)
{
    ferry_store_packet_sys(to, ferry_packet_of(value, flag));
}

/* Loads one packet, and returns whether it has `flag`. Only then is `value` valid. */
FERRY_FN bool ferry_packet_load(const ferry_packet *from, ferry_u32 flag, ferry_u64 *value)
{
    return ferry_packet_read(from, flag, value);
}

/*
 * Stores `bytes` of data as packets at `to_offset` in the peer's memory, where they take
 * FERRY_PACKETS_BYTES().
 * Errors: the copy errors; FERRY_ERR_ARGUMENT if `flag` is 0, or the destination's address is not a multiple
 * of 16.
 */
FERRY_FN int ferry_packets_put(const ferry_memory_port *port, ferry_crew crew, ferry_u64 to_offset,
                               const void *from, ferry_u64 bytes, ferry_u32 flag)
{
    int status = ferry_copy_check(port, crew, from, bytes, to_offset,
                                  bytes > port->peer.bytes ? bytes : FERRY_PACKETS_BYTES(bytes));
    if (status != FERRY_OK)
        return status;
    if (flag == 0 || ((ferry_u64)port->peer.base + to_offset) % sizeof(ferry_packet) != 0)
        return FERRY_ERR_ARGUMENT;
    ferry_packet *to = (ferry_packet *)((char *)port->peer.base + to_offset);
    for (ferry_u64 i = crew.member; 8 * i < bytes; i += crew.size)
        ferry_packet_store(&to[i], ferry_word_of_bytes((const char *)from + 8 * i, bytes - 8 * i), flag);
    return FERRY_OK;
}

/*
 * Works as ferry_packets_wait(), with `timeout_ns` or FERRY_FOREVER in place of the deadline.
 * Errors: the memory port errors; FERRY_ERR_TIMEOUT; FERRY_ERR_ARGUMENT as for ferry_packets_wait().
 */
FERRY_FN int ferry_packets_wait_within(const ferry_memory_port *port, ferry_crew crew, void *to,
                                       const void *packets, ferry_u64 bytes, ferry_u32 flag,
                                       ferry_u64 timeout_ns)
{
    struct ferry_timer timer = ferry_timer_of(timeout_ns, port->lookout, port->failure, FERRY_AWAITS_PACKETS);
    if (port->key != FERRY_PORT_KEY(FERRY_THIS_SIDE))
        return FERRY_ERR_PORT;
    return ferry_await_packets(crew, to, packets, bytes, flag, port->consumed + FERRY_CHECK_WORD,
                               port->consumed + FERRY_POLLERS_WORD, &timer);
}

/*
 * Waits until the packets for `bytes` of data have arrived with `flag` at `packets`, in this rank's memory,
 * and unpacks them to `to`. Each thread of the crew gets the status of its own share.
 * Errors: the memory port errors; FERRY_ERR_TIMEOUT at the deadline; FERRY_ERR_ARGUMENT if `flag` is 0, a
 * pointer is NULL, `packets` is not a multiple of 16, or `crew.member` is not below `crew.size`.
 */
FERRY_FN int ferry_packets_wait(const ferry_memory_port *port, ferry_crew crew, void *to, const void *packets,
                                ferry_u64 bytes, ferry_u32 flag)
{
    return ferry_packets_wait_within(port, crew, to, packets, bytes, flag, port->timeout_ns);
}

#endif
