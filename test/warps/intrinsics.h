/*
 * Include this first, and <ferry/device.h> compiles for emulated warps: the code for several lanes and the
 * elected reader are those of a GPU. Only the bare instructions of <ferry/detail/platform.h> are replaced.
 */
#ifndef FERRY_TEST_INTRINSICS_H
#define FERRY_TEST_INTRINSICS_H
#ifndef __CUDACC__

#ifdef FERRY_DETAIL_PLATFORM_H
#error "intrinsics.h must come before Ferry's headers"
#endif

#include <ferry/detail/platform.h>

#include "test/warps/emulator.h"

#undef FERRY_WARP_SIZE
#define FERRY_WARP_SIZE 32

#define ferry_lane() emulated_lane()
#define ferry_lanes_here() emulated_activemask()
#define ferry_warp_match(lanes, key) ((ferry_lanes)emulated_instruction(WARP_MATCH, lanes, key, 0))
#define ferry_warp_ballot(lanes, condition) \
    ((ferry_lanes)emulated_instruction(WARP_BALLOT, lanes, condition, 0))
#define ferry_warp_shuffle(lanes, value, source) emulated_instruction(WARP_SHUFFLE, lanes, value, source)
#define ferry_warp_sync(lanes) ((void)emulated_instruction(WARP_SYNC, lanes, 0, 0))
#define ferry_relax(polls) ((void)(polls))

/* Other lanes may get in before any access to a shared word. */
#define ferry_far_load(...) (emulated_yield(), ferry_far_load(__VA_ARGS__))
#define ferry_far_acquire(...) (emulated_yield(), ferry_far_acquire(__VA_ARGS__))
#define ferry_far_store(...) (emulated_yield(), ferry_far_store(__VA_ARGS__))
#define ferry_far_add_release(...) (emulated_yield(), ferry_far_add_release(__VA_ARGS__))
#define ferry_slot_store(...) (emulated_yield(), ferry_slot_store(__VA_ARGS__))
#define ferry_near_load(...) (emulated_yield(), ferry_near_load(__VA_ARGS__))
#define ferry_near_add(...) (emulated_yield(), ferry_near_add(__VA_ARGS__))
#define ferry_near_swap_if(...) (emulated_yield(), ferry_near_swap_if(__VA_ARGS__))

/* These exist only on a GPU. PTX does not make a load of two words atomic as a whole. */

static inline struct ferry_gauge ferry_gauge_acquire(const struct ferry_gauge *gauge)
{
    const ferry_u64 count = ferry_far_acquire(&gauge->count);
    return (struct ferry_gauge){count, ferry_far_acquire(&gauge->hint)};
}

static inline ferry_u64 ferry_watch_acquire(const struct ferry_watch *watch, ferry_u64 *reader)
{
    const ferry_u64 value = ferry_far_acquire(&watch->value);
    *reader = ferry_far_acquire(&watch->reader);
    return value;
}

static inline void ferry_near_store(ferry_u64 *word, ferry_u64 value)
{
    ferry_far_store(word, value);
}

static inline void ferry_near_release(ferry_u64 *word, ferry_u64 value)
{
    emulated_yield();
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

#endif
#endif
