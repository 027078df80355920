/* Accesses to all members' memory at once: a multimem instruction, or else a loop over the members. */
#ifndef FERRY_DETAIL_SPREAD_H
#define FERRY_DETAIL_SPREAD_H

#include "await.h"
#include "multimem.h"

FERRY_FN int ferry_team_check(const ferry_team_port *team, ferry_u64 offset, enum ferry_datatype type)
{
    if (team->key != FERRY_PORT_KEY(FERRY_THIS_SIDE))
        return FERRY_ERR_PORT;
    const bool fits = offset < team->bytes && team->bytes - offset >= sizeof(ferry_vector);
    const bool is_aligned = ((ferry_u64)team->own + offset) % sizeof(ferry_vector) == 0;
    return fits && is_aligned && (unsigned)type <= FERRY_F64 ? FERRY_OK : FERRY_ERR_ARGUMENT;
}

FERRY_FN char *ferry_multicast_at(ferry_spread spread, ferry_u64 offset)
{
    return spread.multicast ? spread.multicast + offset : (char *)0;
}

FERRY_FN ferry_vector ferry_spread_load_reduce(ferry_spread from, ferry_u32 size, ferry_u64 offset,
                                               enum ferry_datatype type, enum ferry_reduction reduction)
{
    ferry_vector value = {{0, 0, 0, 0}};
    if (ferry_multimem_load_reduce(ferry_multicast_at(from, offset), type, reduction, &value))
        return value;
    struct ferry_totals totals = ferry_totals_of(type, ferry_vector_load(from.unicast[0] + offset));
    for (ferry_u32 member = 1; member < size; member++) {
        const struct ferry_totals more =
            ferry_totals_of(type, ferry_vector_load(from.unicast[member] + offset));
        ferry_totals_fold(type, reduction, &totals, &more);
    }
    if (reduction == FERRY_AVERAGE)
        ferry_totals_divide(type, &totals, size);
    return ferry_vector_of(type, &totals);
}

FERRY_FN void ferry_spread_store(ferry_spread to, ferry_u32 size, ferry_u64 offset, ferry_vector value)
{
    if (!ferry_multimem_store(ferry_multicast_at(to, offset), value))
        for (ferry_u32 member = 0; member < size; member++)
            ferry_vector_store(to.unicast[member] + offset, value);
}

/* Reduces half a vector into a word, atomically. */
FERRY_FN void ferry_word_reduce(ferry_u64 *word, enum ferry_datatype type, enum ferry_reduction reduction,
                                ferry_u32 low, ferry_u32 high)
{
    const ferry_vector value = {{low, high, 0, 0}};
    const struct ferry_totals more = ferry_totals_of(type, value);
    ferry_u64 found = 0;
    ferry_u64 guess;
    do {
        guess = found;
        const ferry_vector before = {{(ferry_u32)guess, (ferry_u32)(guess >> 32), 0, 0}};
        struct ferry_totals totals = ferry_totals_of(type, before);
        ferry_totals_fold(type, reduction, &totals, &more);
        const ferry_vector after = ferry_vector_of(type, &totals);
        found = ferry_cas_sys(word, guess, (ferry_u64)after.word[1] << 32 | after.word[0]);
    } while (found != guess);
}

FERRY_FN void ferry_spread_reduce(ferry_spread to, ferry_u32 size, ferry_u64 offset, enum ferry_datatype type,
                                  enum ferry_reduction reduction, ferry_vector value)
{
    if (ferry_multimem_reduce(ferry_multicast_at(to, offset), type, reduction, value))
        return;
    for (ferry_u32 member = 0; member < size; member++) {
        ferry_u64 *words = (ferry_u64 *)(to.unicast[member] + offset);
        ferry_word_reduce(words, type, reduction, value.word[0], value.word[1]);
        ferry_word_reduce(words + 1, type, reduction, value.word[2], value.word[3]);
    }
}

/* ---- Barriers. Each member counts its arrivals in a word of its own at every member. ---- */

FERRY_FN ferry_u64 ferry_arrivals_offset(ferry_u32 size, ferry_u32 barrier, ferry_u32 member)
{
    return 2 * FERRY_TEAM_ROW_BYTES(size) * barrier + member * sizeof(ferry_u64);
}

/* [arrival] Makes this thread's ferry_spread_arrive() a release, which pairs with the waiter's acquire. */
FERRY_FN void ferry_fence_before_arrival(ferry_spread flags)
{
#ifdef __CUDA_ARCH__
    if (flags.multicast)
        ferry_fence_aliases();
    asm volatile("fence.acq_rel.sys;" ::: "memory");
#else
    (void)flags; /* the store is a release by itself */
#endif
}

/*
 * Stores this member's arrival at `member`. Any threads may make the calls, one for each member, after
 * ferry_fence_before_arrival(). With multicast, the call for member 0 stores to all.
 */
FERRY_FN void ferry_spread_arrive(ferry_spread flags, ferry_u32 member, ferry_u64 offset, ferry_u64 count)
{
#ifdef __CUDA_ARCH__
    if (!ferry_multimem_store_word(ferry_multicast_at(flags, offset), count, member == 0))
        ferry_store_sys((ferry_u64 *)(flags.unicast[member] + offset), count);
    /* The words are read by unicast. */
    if (flags.multicast)
        ferry_fence_aliases();
#else
    __atomic_store_n((ferry_u64 *)(flags.unicast[member] + offset), count, __ATOMIC_RELEASE);
#endif
}

#endif
