/* The GPU thread's half of platform.h, which includes it. */
#ifndef FERRY_DETAIL_PLATFORM_GPU_H
#define FERRY_DETAIL_PLATFORM_GPU_H

#define FERRY_THIS_SIDE FERRY_SIDE_KERNEL
#define FERRY_WARP_SIZE 32
#define FERRY_NO_UNROLL _Pragma("unroll 1")

/*
 * The suffixes are PTX's scopes. A `_sys` access is for a word that is shared with the proxy, the copy engine
 * or another GPU. A `_gpu` access is for one that only this side's threads share.
 */

FERRY_FN ferry_u64 ferry_acquire_sys(const ferry_u64 *word)
{
    ferry_u64 value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

FERRY_FN ferry_u64 ferry_load_sys(const ferry_u64 *word)
{
    ferry_u64 value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

/* Both words come in one PCIe read. */
FERRY_FN struct ferry_gauge ferry_gauge_acquire(const struct ferry_gauge *gauge)
{
    struct ferry_gauge value;
    asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(value.count), "=l"(value.hint)
                 : "l"(gauge)
                 : "memory");
    return value;
}

FERRY_FN void ferry_store_sys(ferry_u64 *word, ferry_u64 value)
{
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

FERRY_FN void ferry_release_sys(ferry_u64 *word, ferry_u64 value)
{
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

/* Of two threads that each store one word and then load the other, at least one sees the other's store. */
FERRY_FN ferry_u64 ferry_store_then_load_sys(ferry_u64 *word, ferry_u64 value, const ferry_u64 *other)
{
    ferry_store_sys(word, value);
    asm volatile("fence.sc.sys;" ::: "memory");
    return ferry_acquire_sys(other);
}

FERRY_FN struct ferry_pair ferry_load_pair_sys(const struct ferry_pair *pair)
{
    struct ferry_pair value;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(value.word[0]), "=l"(value.word[1])
                 : "l"(pair)
                 : "memory");
    return value;
}

FERRY_FN struct ferry_pair ferry_acquire_pair_sys(const struct ferry_pair *pair)
{
    struct ferry_pair value;
    asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(value.word[0]), "=l"(value.word[1])
                 : "l"(pair)
                 : "memory");
    return value;
}

FERRY_FN void ferry_add_sys(ferry_u64 *word, ferry_u64 amount)
{
    asm volatile("red.relaxed.sys.global.add.u64 [%0], %1;" ::"l"(word), "l"(amount) : "memory");
}

FERRY_FN void ferry_add_release_sys(ferry_u64 *word, ferry_u64 amount)
{
    asm volatile("red.release.sys.global.add.u64 [%0], %1;" ::"l"(word), "l"(amount) : "memory");
}

/* Returns what the word held. */
FERRY_FN ferry_u64 ferry_cas_sys(ferry_u64 *word, ferry_u64 expected, ferry_u64 value)
{
    return ferry_cuda_atomic_cas_system((unsigned long long *)word, expected, value);
}

/* Each half of a packet is atomic by itself. */
FERRY_FN void ferry_store_packet_sys(ferry_packet *to, ferry_packet packet)
{
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(packet.half[0]),
                 "l"(packet.half[1])
                 : "memory");
}

FERRY_FN ferry_packet ferry_load_packet_sys(const ferry_packet *from)
{
    ferry_packet packet;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(packet.half[0]), "=l"(packet.half[1])
                 : "l"(from)
                 : "memory");
    return packet;
}

/* What this thread has written is visible everywhere before its later stores, such as that of a slot. */
FERRY_FN void ferry_fence_sys(void)
{
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

FERRY_FN void ferry_slot_store(struct ferry_slot *slot, const struct ferry_slot *value, ferry_u64 lap_tag)
{
    for (int i = 0; i < 4; i += 2)
        asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(&slot->word[i]),
                     "l"(value->word[i] | lap_tag), "l"(value->word[i + 1] | lap_tag)
                     : "memory");
}

FERRY_FN ferry_u64 ferry_load_gpu(const ferry_u64 *word)
{
    ferry_u64 value;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

FERRY_FN ferry_u64 ferry_acquire_gpu(const ferry_u64 *word)
{
    ferry_u64 value;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

FERRY_FN struct ferry_pair ferry_load_pair_gpu(const struct ferry_pair *pair)
{
    struct ferry_pair value;
    asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(value.word[0]), "=l"(value.word[1])
                 : "l"(pair)
                 : "memory");
    return value;
}

FERRY_FN void ferry_store_pair_gpu(struct ferry_pair *pair, struct ferry_pair value)
{
    asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1, %2};" ::"l"(pair), "l"(value.word[0]),
                 "l"(value.word[1])
                 : "memory");
}

/* Returns the watch's value. Its reader comes in the same load. */
FERRY_FN ferry_u64 ferry_watch_acquire(const struct ferry_watch *watch, ferry_u64 *reader)
{
    ferry_u64 value;
    asm volatile("ld.acquire.gpu.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(value), "=l"(*reader)
                 : "l"(watch)
                 : "memory");
    return value;
}

FERRY_FN void ferry_store_gpu(ferry_u64 *word, ferry_u64 value)
{
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

FERRY_FN void ferry_release_gpu(ferry_u64 *word, ferry_u64 value)
{
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

FERRY_FN ferry_u64 ferry_add_gpu(ferry_u64 *word, ferry_u64 amount)
{
    ferry_u64 old;
    asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
                 : "=l"(old)
                 : "l"(word), "l"(amount)
                 : "memory");
    return old;
}

/* Returns what the word held. */
FERRY_FN ferry_u64 ferry_or_gpu(ferry_u64 *word, ferry_u64 bits)
{
    ferry_u64 old;
    asm volatile("atom.relaxed.gpu.global.or.b64 %0, [%1], %2;"
                 : "=l"(old)
                 : "l"(word), "l"(bits)
                 : "memory");
    return old;
}

/* Adds, and does not wait for the result. */
FERRY_FN void ferry_count_gpu(ferry_u64 *word, ferry_u64 amount)
{
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(word), "l"(amount) : "memory");
}

FERRY_FN void ferry_add_release_gpu(ferry_u64 *word, ferry_u64 amount)
{
    asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(word), "l"(amount) : "memory");
}

FERRY_FN void ferry_and_gpu(ferry_u64 *word, ferry_u64 mask)
{
    asm volatile("red.relaxed.gpu.global.and.b64 [%0], %1;" ::"l"(word), "l"(mask) : "memory");
}

FERRY_FN void ferry_max_gpu(ferry_u64 *word, ferry_u64 value)
{
    asm volatile("red.relaxed.gpu.global.max.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

/*
 * Adds `count` unless that is 0. Neither an acquire nor a branch may follow the addition, or the loads after
 * it would not be in flight with it.
 */
FERRY_FN ferry_u64 ferry_gate_enter(ferry_u64 *state, ferry_u32 count)
{
    ferry_u64 old = 0;
    asm volatile(
        "{ .reg .pred adds; setp.ne.u32 adds, %2, 0; @adds atom.relaxed.gpu.global.add.u64 %0, [%1], %3; }"
        : "+l"(old)
        : "l"(state), "r"(count), "l"((ferry_u64)count)
        : "memory");
    return old;
}

/* Tells the compiler that an address is in global memory. */
FERRY_FN char *ferry_global(ferry_u64 address)
{
    return ferry_cuda_global(address);
}

/* Returns what the word held. */
FERRY_FN ferry_u64 ferry_cas_gpu(ferry_u64 *word, ferry_u64 expected, ferry_u64 value)
{
    ferry_u64 old;
    asm volatile("atom.relaxed.gpu.global.cas.b64 %0, [%1], %2, %3;"
                 : "=l"(old)
                 : "l"(word), "l"(expected), "l"(value)
                 : "memory");
    return old;
}

/* Half a fence, where there is one. A release leaves the SM's L1 cache alone, and an acquire takes no trip to
 * L2. */
#if __CUDA_ARCH__ >= 900 && FERRY_CUDA_RELEASE >= 1208
#define FERRY_FENCE(half, scope) asm volatile("fence." half "." scope ";" ::: "memory")
#else
#define FERRY_FENCE(half, scope) asm volatile("fence.acq_rel." scope ";" ::: "memory")
#endif

FERRY_FN void ferry_fence_release_sys(void)
{
    FERRY_FENCE("release", "sys");
}

FERRY_FN void ferry_fence_acquire_gpu(void)
{
    FERRY_FENCE("acquire", "gpu");
}

FERRY_FN ferry_u64 ferry_cas_acquire_gpu(ferry_u64 *word, ferry_u64 expected, ferry_u64 value)
{
    ferry_u64 old;
    asm volatile("atom.acquire.gpu.global.cas.b64 %0, [%1], %2, %3;"
                 : "=l"(old)
                 : "l"(word), "l"(expected), "l"(value)
                 : "memory");
    return old;
}

FERRY_FN ferry_u64 ferry_add_acq_rel_gpu(ferry_u64 *word, ferry_u64 amount)
{
    ferry_u64 old;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
                 : "=l"(old)
                 : "l"(word), "l"(amount)
                 : "memory");
    return old;
}

FERRY_FN ferry_u64 ferry_now_ns(void)
{
    ferry_u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

/* Times what is too short for the clock, whose tick may be a microsecond. */
FERRY_FN ferry_u32 ferry_cycles(void)
{
    ferry_u32 cycles;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(cycles)::"memory");
    return cycles;
}

/* Pauses between two polls of a wait. */
FERRY_FN void ferry_relax(ferry_u64 polls)
{
    (void)polls;
}

FERRY_FN ferry_u32 ferry_lane(void)
{
    ferry_u32 lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

FERRY_FN ferry_lanes ferry_lanes_here(void)
{
    return ferry_cuda_activemask();
}

FERRY_FN ferry_u32 ferry_lanes_count(ferry_lanes lanes)
{
    return (ferry_u32)ferry_cuda_popc(lanes);
}

FERRY_FN ferry_u32 ferry_lanes_first(ferry_lanes lanes)
{
    return (ferry_u32)ferry_cuda_ffs((int)lanes) - 1;
}

/* The bare instructions, which only lanes.h uses. A match or a ballot may report lanes outside `lanes`. */

FERRY_FN ferry_lanes ferry_warp_match(ferry_lanes lanes, ferry_u64 key)
{
    return ferry_cuda_match_any(lanes, (unsigned long long)key);
}

FERRY_FN ferry_lanes ferry_warp_ballot(ferry_lanes lanes, bool condition)
{
    return ferry_cuda_ballot(lanes, condition);
}

FERRY_FN ferry_u64 ferry_warp_shuffle(ferry_lanes lanes, ferry_u64 value, ferry_u32 source)
{
    return ferry_cuda_shfl(lanes, (unsigned long long)value, (int)source);
}

FERRY_FN ferry_u32 ferry_warp_shuffle_u32(ferry_lanes lanes, ferry_u32 value, ferry_u32 source)
{
    return ferry_cuda_shfl(lanes, value, (int)source);
}

#if __CUDA_ARCH__ >= 800
#define FERRY_WARP_SUM(lanes, value) ferry_cuda_reduce_add(lanes, value)
#endif

FERRY_FN void ferry_warp_sync(ferry_lanes lanes)
{
    ferry_cuda_syncwarp(lanes);
}

#endif
