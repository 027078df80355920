// The collectives' kernels. on_cpu.c runs the same code on a thread.
#include "finish.h"
#include "one_shot.h"
#include "p2p.h"
#include "rounds.h"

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
