// Defining a collective's kernels.
#ifndef FERRY_COLLECTIVE_ALGORITHMS_KERNEL_H
#define FERRY_COLLECTIVE_ALGORITHMS_KERNEL_H

#include "finish.h"
#include "kernel_list.h"
#include "one_shot.h"
#include "rounds.h"

#define KERNEL_OF(threads, name, arguments) \
    extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ arguments args)
#define KERNEL(name, arguments) KERNEL_OF(FERRY_COLL_THREADS, name, arguments)

#define COLLECTIVE(name, run, kind, type) COLLECTIVE_OF(FERRY_COLL_THREADS, name, run, kind, type)
#define COLLECTIVE_OF(threads, name, run, kind, type)                                             \
    KERNEL_OF(threads, name, ferry_coll_args)                                                     \
    {                                                                                             \
        __shared__ block_shared shared;                                                           \
        block self = block_of(&args, &shared, {threadIdx.x, blockDim.x}, blockIdx.x, kind, type); \
        finish(&args.dev, run(&self));                                                            \
    }

#define BOTH_ALGORITHMS(name, kind, type)                         \
    COLLECTIVE(ferry_##name##_one_shot, run_one_shot, kind, type) \
    COLLECTIVE(ferry_##name##_rounds, run_rounds, kind, type)

#endif
