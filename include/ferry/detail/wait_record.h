/*
 * Wait records, from which the hang report learns who is waiting. A wait that has grown long keeps rewriting
 * one word of host memory, which lies after the failure word that would end the wait. Nobody clears a record.
 * It holds the monitor thread's tick, and goes stale as that advances.
 */
#ifndef FERRY_DETAIL_WAIT_RECORD_H
#define FERRY_DETAIL_WAIT_RECORD_H

#include "trigger.h"

/* A record's fields, from the lowest bit: the kind of wait, the tick, the time so far, and an amount. */
enum {
    FERRY_RECORD_KIND_BITS = 3,
    FERRY_RECORD_TICK_BITS = 20,
    FERRY_RECORD_TIME_BITS = 20,
    FERRY_RECORD_AMOUNT_BITS = 21,
    FERRY_RECORD_TICK_SHIFT = FERRY_RECORD_KIND_BITS,
    FERRY_RECORD_TIME_SHIFT = FERRY_RECORD_TICK_SHIFT + FERRY_RECORD_TICK_BITS,
    FERRY_RECORD_AMOUNT_SHIFT = FERRY_RECORD_TIME_SHIFT + FERRY_RECORD_TIME_BITS,
    FERRY_RECORD_TIME_UNIT = 25, /* 2 to this power nanoseconds, or 34 ms; shorter waits write none */
    FERRY_TEAM_WAIT_RECORDS = 7, /* a channel has only one */
};

struct ferry_wait_record {
    struct ferry_lookout *lookout; /* NULL for a wait that writes no record */
    const ferry_u64 *failure;
    enum ferry_awaited kind;
    ferry_u32 subject; /* in a team, the member or rank that is awaited; it takes the place of the amount */
};

FERRY_FN void ferry_wait_record_write(const struct ferry_wait_record *record, ferry_u64 missing,
                                      ferry_u64 waited_ns, ferry_u64 now_ns)
{
#ifdef __CUDA_ARCH__
    /* Writing a record takes two reads over PCIe, so a kernel does so in only one millisecond of eight. */
    if (now_ns & 7U << 20)
        return;
#endif
    (void)now_ns;
    if (waited_ns >> FERRY_RECORD_TIME_UNIT == 0 || !record->lookout || record->kind == FERRY_AWAITS_NOTHING)
        return;
    const ferry_u64 amount = record->kind < FERRY_AWAITS_BARRIER ? missing : record->subject;
    const ferry_u64 tick = ferry_bits(ferry_load_sys(&record->lookout->tick), 0, FERRY_RECORD_TICK_BITS);
    ferry_store_sys((ferry_u64 *)record->failure + 1 + record->subject % FERRY_TEAM_WAIT_RECORDS,
                    (ferry_u64)record->kind | tick << FERRY_RECORD_TICK_SHIFT |
                        ferry_saturate(waited_ns >> FERRY_RECORD_TIME_UNIT, FERRY_RECORD_TIME_BITS)
                            << FERRY_RECORD_TIME_SHIFT |
                        ferry_saturate(amount, FERRY_RECORD_AMOUNT_BITS) << FERRY_RECORD_AMOUNT_SHIFT);
    if (waited_ns >= ferry_load_sys(&record->lookout->patience_ns))
        ferry_store_sys(&record->lookout->bell, 1);
}

#endif
