// The collectives' kernels. on_cpu.c runs the same code on a thread.
#include "one_shot.h"
#include "pipes.h"
#include "rounds.h"

// All of a block's threads get here, after a failure too.
BLOCK_FN void finish(const ferry_coll_ground *ground)
{
    if (!ground->counts_finished)
        return;
    synchronise();
    if (threadIdx.x == 0) // [turn]
        asm volatile("red.release.gpu.global.add.u64 [%0], 1;" ::"l"(&own_alarm(ground)->finished)
                     : "memory");
}

#define KERNEL(name, run, sum_of)                                                            \
    extern "C" __global__ void __launch_bounds__(FERRY_COLL_THREADS, 1)                      \
        name(const __grid_constant__ ferry_coll_job job)                                     \
    {                                                                                        \
        __shared__ block_shared shared;                                                      \
        block self = block_of(&job, &shared, {threadIdx.x, blockDim.x}, blockIdx.x, sum_of); \
        run(&self);                                                                          \
        finish(&job.ground);                                                                 \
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
    ferry_exchange(const __grid_constant__ ferry_exchange_job job)
{
    __shared__ strand strands[FERRY_TRANSFERS_AT_ONCE];
    run_exchange(&job, strands, {threadIdx.x, blockDim.x}, blockIdx.x, gridDim.x);
    finish(&job.ground);
}
