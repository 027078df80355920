// The collectives' kernels. on_cpu.c runs the same code on a thread.
#include "one_shot.h"
#include "p2p.h"
#include "rounds.h"

// Keeps the stream's later work from using the output of a failed call. Once one call has been held until the
// deadline, none is held any more, or each of those that are queued behind it would take a deadline too.
RARE_FN void hold_stream(const ferry_dev_comm *dev)
{
    enum { PAUSE_NS = 200000 };
    uint64_t *is_stopped = &abort_words(dev)->is_stopped;
    const uint64_t timeout_ns = dev->scratch.timeout_ns;
    ferry_timer timer = ferry_timer_of(timeout_ns, nullptr, nullptr, FERRY_AWAITS_NOTHING);
    ferry_store_sys(&dev->report->has_held, 1);
    while (!is_lost(dev, dev->scratch.member) && ferry_load_sys(is_stopped) == 0) {
        const bool has_timed_out =
            timeout_ns != FERRY_FOREVER && (int)ferry_load_sys(&dev->report->status) == FERRY_ERR_TIMEOUT;
        if (has_timed_out || ferry_timer_expired(&timer, false, 0))
            break;
        __nanosleep(PAUSE_NS);
    }
    ferry_store_sys(is_stopped, 1);
}

// All of a block's threads get here, after a failure too.
BLOCK_FN void finish(const ferry_dev_comm *dev, bool ok)
{
    if (!dev->counts_finished && !dev->holds_stream)
        return;
    ok = holds_for_all(ok);
    if (threadIdx.x != 0)
        return;
    if (RARELY(!ok) && dev->holds_stream)
        hold_stream(dev);
    if (dev->counts_finished) // [call-done]
        asm volatile("red.release.gpu.global.add.u64 [%0], 1;" ::"l"(&abort_words(dev)->finished) : "memory");
}

#define KERNEL(name, run, sum_of)                                                             \
    extern "C" __global__ void __launch_bounds__(FERRY_COLL_THREADS, 1)                       \
        name(const __grid_constant__ ferry_coll_args args)                                    \
    {                                                                                         \
        __shared__ block_shared shared;                                                       \
        block self = block_of(&args, &shared, {threadIdx.x, blockDim.x}, blockIdx.x, sum_of); \
        finish(&args.dev, run(&self));                                                        \
    }

KERNEL(ferry_one_shot, run_one_shot<true>, ANY_CALL)
KERNEL(ferry_one_shot_copy, run_one_shot<false>, ANY_CALL)
KERNEL(ferry_rounds, run_rounds, ANY_CALL)

// A short call spends much of its time fetching instructions, so the usual ones have kernels with no choices
// in them.
KERNEL(ferry_one_shot_f16, run_one_shot<true>, FERRY_F16)
KERNEL(ferry_one_shot_bf16, run_one_shot<true>, FERRY_BF16)
KERNEL(ferry_one_shot_f32, run_one_shot<true>, FERRY_F32)
KERNEL(ferry_rounds_f16, run_rounds, FERRY_F16)
KERNEL(ferry_rounds_bf16, run_rounds, FERRY_BF16)
KERNEL(ferry_rounds_f32, run_rounds, FERRY_F32)

extern "C" __global__ void __launch_bounds__(FERRY_COLL_THREADS, 1)
    ferry_exchange(const __grid_constant__ ferry_exchange_args args)
{
    __shared__ p2p_channel chans[FERRY_TRANSFERS_AT_ONCE];
    finish(&args.dev, run_exchange(&args, chans, {threadIdx.x, blockDim.x}, blockIdx.x, gridDim.x));
}
