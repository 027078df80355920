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
#define ferry_warp_shuffle_u32(...) ((ferry_u32)ferry_warp_shuffle(__VA_ARGS__))
#define ferry_warp_sync(lanes) ((void)emulated_instruction(WARP_SYNC, lanes, 0, 0))
#define ferry_relax(polls) ((void)(polls))

/* Other lanes may get in before any access to a shared word. */
#define ferry_load_sys(...) (emulated_yield(), ferry_load_sys(__VA_ARGS__))
#define ferry_acquire_sys(...) (emulated_yield(), ferry_acquire_sys(__VA_ARGS__))
#define ferry_store_sys(...) (emulated_yield(), ferry_store_sys(__VA_ARGS__))
#define ferry_add_release_sys(...) (emulated_yield(), ferry_add_release_sys(__VA_ARGS__))
#define ferry_slot_store(...) (emulated_yield(), ferry_slot_store(__VA_ARGS__))
#define ferry_load_gpu(...) (emulated_yield(), ferry_load_gpu(__VA_ARGS__))
#define ferry_add_gpu(...) (emulated_yield(), ferry_add_gpu(__VA_ARGS__))
#define ferry_or_gpu(...) (emulated_yield(), ferry_or_gpu(__VA_ARGS__))
#define ferry_cas_gpu(...) (emulated_yield(), ferry_cas_gpu(__VA_ARGS__))
#define ferry_release_sys(...) (emulated_yield(), ferry_release_sys(__VA_ARGS__))
#define ferry_store_then_load_sys(...) (emulated_yield(), ferry_store_then_load_sys(__VA_ARGS__))
#define ferry_load_pair_sys(...) (emulated_yield(), ferry_load_pair_sys(__VA_ARGS__))
#define ferry_acquire_pair_sys(...) (emulated_yield(), ferry_acquire_pair_sys(__VA_ARGS__))
#define ferry_acquire_gpu(...) (emulated_yield(), ferry_acquire_gpu(__VA_ARGS__))
#define ferry_store_gpu(...) (emulated_yield(), ferry_store_gpu(__VA_ARGS__))
#define ferry_release_gpu(...) (emulated_yield(), ferry_release_gpu(__VA_ARGS__))
#define ferry_load_pair_gpu(...) (emulated_yield(), ferry_load_pair_gpu(__VA_ARGS__))
#define ferry_store_pair_gpu(...) (emulated_yield(), ferry_store_pair_gpu(__VA_ARGS__))
#define ferry_count_gpu(...) (emulated_yield(), ferry_count_gpu(__VA_ARGS__))
#define ferry_add_release_gpu(...) (emulated_yield(), ferry_add_release_gpu(__VA_ARGS__))
#define ferry_and_gpu(...) (emulated_yield(), ferry_and_gpu(__VA_ARGS__))
#define ferry_max_gpu(...) (emulated_yield(), ferry_max_gpu(__VA_ARGS__))
#define ferry_gate_enter(...) (emulated_yield(), ferry_gate_enter(__VA_ARGS__))

/* These exist only on a GPU. PTX does not make a load of two words atomic as a whole. */

static inline struct ferry_gauge ferry_gauge_acquire(const struct ferry_gauge *gauge)
{
    const ferry_u64 count = ferry_acquire_sys(&gauge->count);
    return (struct ferry_gauge){count, ferry_acquire_sys(&gauge->hint)};
}

static inline ferry_u64 ferry_watch_acquire(const struct ferry_watch *watch, ferry_u64 *reader)
{
    const ferry_u64 value = ferry_acquire_sys(&watch->value);
    *reader = ferry_acquire_sys(&watch->reader);
    return value;
}

#endif
#endif
