/* The CPU thread's half of platform.h, which includes it. */
#ifndef FERRY_DETAIL_PLATFORM_CPU_H
#define FERRY_DETAIL_PLATFORM_CPU_H

#define FERRY_THIS_SIDE FERRY_SIDE_HOST
#define FERRY_WARP_SIZE 1
#define FERRY_NO_UNROLL

#ifdef __cplusplus
extern "C" {
#endif
/* In libferry, so that this header needs no system header and no feature macro. */
ferry_u64 ferry_host_now_ns(void);
void ferry_host_relax(ferry_u64 spins);
#ifdef __cplusplus
}
#endif

FERRY_FN ferry_u64 ferry_load_sys(const ferry_u64 *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

FERRY_FN ferry_u64 ferry_acquire_sys(const ferry_u64 *word)
{
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

FERRY_FN void ferry_store_sys(ferry_u64 *word, ferry_u64 value)
{
    __atomic_store_n(word, value, __ATOMIC_RELAXED);
}

FERRY_FN void ferry_release_sys(ferry_u64 *word, ferry_u64 value)
{
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

FERRY_FN ferry_u64 ferry_store_then_load_sys(ferry_u64 *word, ferry_u64 value, const ferry_u64 *other)
{
    __atomic_store_n(word, value, __ATOMIC_SEQ_CST);
    return __atomic_load_n(other, __ATOMIC_SEQ_CST);
}

FERRY_FN struct ferry_pair ferry_acquire_pair_sys(const struct ferry_pair *pair)
{
    struct ferry_pair value;
    for (int i = 0; i < 2; i++)
        value.word[i] = ferry_acquire_sys(&pair->word[i]);
    return value;
}

FERRY_FN struct ferry_pair ferry_load_pair_sys(const struct ferry_pair *pair)
{
    return ferry_acquire_pair_sys(pair);
}

FERRY_FN void ferry_add_sys(ferry_u64 *word, ferry_u64 amount)
{
    __atomic_fetch_add(word, amount, __ATOMIC_RELAXED);
}

FERRY_FN void ferry_add_release_sys(ferry_u64 *word, ferry_u64 amount)
{
    __atomic_fetch_add(word, amount, __ATOMIC_RELEASE);
}

FERRY_FN void ferry_store_packet_sys(ferry_packet *to, ferry_packet packet)
{
    for (int i = 0; i < 2; i++)
        ferry_store_sys(&to->half[i], packet.half[i]);
}

FERRY_FN ferry_packet ferry_load_packet_sys(const ferry_packet *from)
{
    ferry_packet packet;
    for (int i = 0; i < 2; i++)
        packet.half[i] = __atomic_load_n(&from->half[i], __ATOMIC_RELAXED);
    return packet;
}

/* The stores below are releases instead, which ThreadSanitizer can follow. */
FERRY_FN void ferry_fence_sys(void)
{
}

FERRY_FN void ferry_slot_store(struct ferry_slot *slot, const struct ferry_slot *value, ferry_u64 lap_tag)
{
    for (int i = 0; i < 4; i++)
        __atomic_store_n(&slot->word[i], value->word[i] | lap_tag, __ATOMIC_RELEASE);
}

FERRY_FN ferry_u64 ferry_load_gpu(const ferry_u64 *word)
{
    return __atomic_load_n(word, __ATOMIC_RELAXED);
}

FERRY_FN ferry_u64 ferry_acquire_gpu(const ferry_u64 *word)
{
    return ferry_acquire_sys(word);
}

FERRY_FN struct ferry_pair ferry_load_pair_gpu(const struct ferry_pair *pair)
{
    return ferry_acquire_pair_sys(pair);
}

FERRY_FN void ferry_store_pair_gpu(struct ferry_pair *pair, struct ferry_pair value)
{
    for (int i = 0; i < 2; i++)
        ferry_release_sys(&pair->word[i], value.word[i]);
}

FERRY_FN void ferry_store_gpu(ferry_u64 *word, ferry_u64 value)
{
    ferry_store_sys(word, value);
}

FERRY_FN void ferry_release_gpu(ferry_u64 *word, ferry_u64 value)
{
    ferry_release_sys(word, value);
}

FERRY_FN ferry_u64 ferry_add_gpu(ferry_u64 *word, ferry_u64 amount)
{
    return __atomic_fetch_add(word, amount, __ATOMIC_RELAXED);
}

FERRY_FN ferry_u64 ferry_or_gpu(ferry_u64 *word, ferry_u64 bits)
{
    return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
}

FERRY_FN ferry_u64 ferry_cas_gpu(ferry_u64 *word, ferry_u64 expected, ferry_u64 value)
{
    __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}

FERRY_FN void ferry_count_gpu(ferry_u64 *word, ferry_u64 amount)
{
    ferry_add_sys(word, amount);
}

FERRY_FN void ferry_add_release_gpu(ferry_u64 *word, ferry_u64 amount)
{
    ferry_add_release_sys(word, amount);
}

FERRY_FN void ferry_and_gpu(ferry_u64 *word, ferry_u64 mask)
{
    __atomic_fetch_and(word, mask, __ATOMIC_RELAXED);
}

FERRY_FN void ferry_max_gpu(ferry_u64 *word, ferry_u64 value)
{
    ferry_u64 old = ferry_load_gpu(word);
    while (old < value &&
           !__atomic_compare_exchange_n(word, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}

FERRY_FN ferry_u64 ferry_gate_enter(ferry_u64 *state, ferry_u32 count)
{
    return count > 0 ? __atomic_fetch_add(state, count, __ATOMIC_ACQUIRE) : 0;
}

FERRY_FN char *ferry_global(ferry_u64 address)
{
    return (char *)address;
}

FERRY_FN ferry_u64 ferry_cas_sys(ferry_u64 *word, ferry_u64 expected, ferry_u64 value)
{
    return ferry_cas_gpu(word, expected, value);
}

FERRY_FN void ferry_fence_release_sys(void)
{
}

/* The loads of pairs are acquires instead. */
FERRY_FN void ferry_fence_acquire_gpu(void)
{
}

FERRY_FN ferry_u64 ferry_cas_acquire_gpu(ferry_u64 *word, ferry_u64 expected, ferry_u64 value)
{
    __atomic_compare_exchange_n(word, &expected, value, false, __ATOMIC_ACQUIRE, __ATOMIC_ACQUIRE);
    return expected;
}

FERRY_FN ferry_u64 ferry_add_acq_rel_gpu(ferry_u64 *word, ferry_u64 amount)
{
    return __atomic_fetch_add(word, amount, __ATOMIC_ACQ_REL);
}

FERRY_FN ferry_u64 ferry_now_ns(void)
{
    return ferry_host_now_ns();
}

FERRY_FN ferry_u32 ferry_cycles(void)
{
    return (ferry_u32)ferry_now_ns();
}

FERRY_FN void ferry_relax(ferry_u64 polls)
{
    ferry_host_relax(polls);
}

FERRY_FN ferry_u32 ferry_lane(void)
{
    return 0;
}

FERRY_FN ferry_lanes ferry_lanes_here(void)
{
    return 1;
}

FERRY_FN ferry_u32 ferry_lanes_count(ferry_lanes lanes)
{
    return (ferry_u32)__builtin_popcount(lanes);
}

FERRY_FN ferry_u32 ferry_lanes_first(ferry_lanes lanes)
{
    return (ferry_u32)__builtin_ctz(lanes);
}

FERRY_FN ferry_lanes ferry_warp_match(ferry_lanes lanes, ferry_u64 key)
{
    (void)key;
    return lanes;
}

FERRY_FN ferry_lanes ferry_warp_ballot(ferry_lanes lanes, bool condition)
{
    return condition ? lanes : 0;
}

FERRY_FN ferry_u64 ferry_warp_shuffle(ferry_lanes lanes, ferry_u64 value, ferry_u32 source)
{
    (void)lanes;
    (void)source;
    return value;
}

FERRY_FN ferry_u32 ferry_warp_shuffle_u32(ferry_lanes lanes, ferry_u32 value, ferry_u32 source)
{
    return (ferry_u32)ferry_warp_shuffle(lanes, value, source);
}

FERRY_FN void ferry_warp_sync(ferry_lanes lanes)
{
    (void)lanes;
}

#endif
