// The collectives' kernels. on_cpu.c runs the same code on a thread.
#include "one_shot.h"
#include "pipes.h"
#include "rounds.h"

extern "C" __global__ void __launch_bounds__(FERRY_COLL_THREADS, 1)
    ferry_one_shot(const __grid_constant__ ferry_coll_job job)
{
    __shared__ block_shared shared;
    block self = block_of(&job, &shared, {threadIdx.x, blockDim.x}, blockIdx.x);
    run_one_shot(&self);
}

extern "C" __global__ void __launch_bounds__(FERRY_COLL_THREADS, 1)
    ferry_rounds(const __grid_constant__ ferry_coll_job job)
{
    __shared__ block_shared shared;
    block self = block_of(&job, &shared, {threadIdx.x, blockDim.x}, blockIdx.x);
    run_rounds(&self);
}

extern "C" __global__ void __launch_bounds__(FERRY_COLL_THREADS, 1)
    ferry_exchange(const __grid_constant__ ferry_exchange_job job)
{
    __shared__ strand strands[FERRY_TRANSFERS_AT_ONCE];
    run_exchange(&job, strands, {threadIdx.x, blockDim.x}, blockIdx.x, gridDim.x);
}
