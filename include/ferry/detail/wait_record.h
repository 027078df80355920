/*
 * A wait that has grown long says so in host memory, again and again, for the hang report. A note is one word
 * behind the failure word that ends the wait. Nobody takes it back: it goes stale as the lookout ticks on.
 */
#ifndef FERRY_DETAIL_WAIT_RECORD_H
#define FERRY_DETAIL_WAIT_RECORD_H

#include "trigger.h"

/* From the lowest: the kind of wait, the lookout's tick, the time so far, and an amount. */
enum {
    FERRY_RECORD_KIND_BITS = 3,
    FERRY_RECORD_TICK_BITS = 20,
    FERRY_RECORD_TIME_BITS = 20,
    FERRY_RECORD_AMOUNT_BITS = 21,
    FERRY_RECORD_TICK_SHIFT = FERRY_RECORD_KIND_BITS,
    FERRY_RECORD_TIME_SHIFT = FERRY_RECORD_TICK_SHIFT + FERRY_RECORD_TICK_BITS,
    FERRY_RECORD_AMOUNT_SHIFT = FERRY_RECORD_TIME_SHIFT + FERRY_RECORD_TIME_BITS,
    FERRY_RECORD_TIME_UNIT = 25, /* 2 to this power nanoseconds, 34 ms; a shorter wait leaves no note */
    FERRY_TEAM_WAIT_RECORDS = 7, /* a channel has one */
};

struct ferry_wait_record {
    struct ferry_lookout *lookout; /* NULL for a wait that leaves none */
    const ferry_u64 *failure;
    enum ferry_awaited kind;
    ferry_u32 subject; /* in a team, the member or rank that is awaited; it takes the place of the amount */
};

FERRY_FN void ferry_wait_record_write(const struct ferry_wait_record *record, ferry_u64 missing,
                                      ferry_u64 waited_ns, ferry_u64 now_ns)
{
#ifdef __CUDA_ARCH__
    /* It takes two reads over PCIe, so it is left for only one millisecond in eight. */
    if (now_ns & 7U << 20)
        return;
#endif
    (void)now_ns;
    if (waited_ns >> FERRY_RECORD_TIME_UNIT == 0 || !record->lookout)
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
