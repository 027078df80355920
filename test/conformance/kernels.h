/* Declares the conformance suite's kernels, and the steps that they execute. */
#ifndef FERRY_TEST_KERNELS_H
#define FERRY_TEST_KERNELS_H

#include "harness/kernel.h"

enum step_op {
    PUT,
    PUT_SIGNAL,
    INLINE,
    INLINE_SIGNAL,
    GET,
    PUT_STRIDED,
    GET_STRIDED,
    PUT_LIST,
    GET_LIST,
    ADD,
    SIGNAL_WORD,
    SIGNAL_SET,
    WORD_WAIT,
    SIGNAL,
    CALL,
    RAW_SLOT,
    FLUSH,
    FLUSH_BEGIN,
    TICKET_TEST,
    TICKET_WAIT,
    WAIT,
    WAIT_UNTIL,
    POLL,
    READ,
    LOAD, /* no call, but a plain read of `word` */
};

/* One call of the kernel API. */
struct step {
    enum step_op op;
    ferry_ref to, from;
    uint64_t to_offset, from_offset, bytes;
    uint64_t value;      /* an inline value, a count or a ticket; what comes back is left here too */
    uint64_t timeout_ms; /* 0 for the default */
    ferry_strides strides;
    ferry_ref list; /* has `bytes` pieces at `from_offset` */
    const void *word;
    ferry_handler handler;
    ferry_payload payload;
    int status;
};

/* The byte at `offset` of a buffer that was filled with `seed`. Never 0. */
FERRY_FN unsigned char pattern_byte(uint64_t seed, uint64_t offset)
{
    return (unsigned char)((seed * 31 + offset * 7 + (offset >> 8) + (offset >> 16)) % 255 + 1);
}

/* One worker takes the steps in order. */
DECLARE_KERNEL(take_steps)
{
    ferry_port port;
    struct step *steps;
    size_t count;
};

/*
 * Every worker takes the same step `times` times, and stops at a failure other than the step's own timeout.
 * Worker w uses port w % ports.
 */
DECLARE_KERNEL(repeat_step)
{
    ferry_port_table table;
    int peer;
    struct step step; /* a call's payload gets the worker and the repetition, an inline put the latter */
    uint64_t to_stride, times;
    uint64_t *successes;
    int *statuses;
};

/*
 * Every worker keeps putting `bytes` to a place of its own, with a flush now and then, until it has seen the
 * channel fail and `stop` is set. A worker that has to give up first leaves FERRY_ERR_TIMEOUT.
 */
DECLARE_KERNEL(keep_putting)
{
    ferry_port port;
    ferry_ref to, from;
    uint64_t bytes, patience_ns;
    const uint64_t *stop;
    int *statuses;
};

/*
 * One block fills each message and posts it with a signal, followed by `bare` more signals. The other waits
 * for one signal at a time, and at once checks the message that the signal is ordered after.
 */
DECLARE_KERNEL(stream_messages)
{
    ferry_port port;
    bool sends;
    ferry_ref region;
    unsigned char *base;
    uint64_t messages, bytes, bare;
    uint64_t *wrong; /* by worker */
    int *statuses;
};

#endif
