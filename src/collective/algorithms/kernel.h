// Defining a collective's kernels.
#ifndef FERRY_COLLECTIVE_ALGORITHMS_KERNEL_H
#define FERRY_COLLECTIVE_ALGORITHMS_KERNEL_H

#include "finish.h"
#include "kernel_list.h"
#include "one_shot.h"
#include "rounds.h"

#define KERNEL(name, arguments)                                         \
    extern "C" __global__ void __launch_bounds__(FERRY_COLL_THREADS, 1) \
        name(const __grid_constant__ arguments args)

#define COLLECTIVE(name, run, kind, type)                                                         \
    KERNEL(name, ferry_coll_args)                                                                 \
    {                                                                                             \
        __shared__ block_shared shared;                                                           \
        block self = block_of(&args, &shared, {threadIdx.x, blockDim.x}, blockIdx.x, kind, type); \
        finish(&args.dev, run(&self));                                                            \
    }

#define BOTH_ALGORITHMS(name, kind, type)                         \
    COLLECTIVE(ferry_##name##_one_shot, run_one_shot, kind, type) \
    COLLECTIVE(ferry_##name##_rounds, run_rounds, kind, type)

#endif
