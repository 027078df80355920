// The collectives' kernels. on_cpu.c runs the same code on a thread. The kernels are many, so whatever is
// long is a function that they share.
#include "fused.h"
#include "kernel.h"
#include "one_shot_rails.h"
#include "p2p_crews.h"
#include "through_host.h"

#define EXCHANGE(name)                                                                                   \
    KERNEL(name, ferry_exchange_args)                                                                    \
    {                                                                                                    \
        __shared__ ferry_p2p_channel chans[FERRY_CHANNELS_OF_A_BLOCK];                                   \
        finish(&args.dev, run_exchange(&args, chans, {threadIdx.x, blockDim.x}, blockIdx.x, gridDim.x)); \
    }

#define ALL_ALGORITHMS(name, kind, type) \
    BOTH_ALGORITHMS(name, kind, type) COLLECTIVE(ferry_##name##_host, run_through_host, kind, type)
#define REDUCING(name, kind) ALL_ALGORITHMS(name, kind, (ferry_datatype)args.type)
#define COPYING(name, kind) ALL_ALGORITHMS(name, kind, FERRY_U8)
#define PAIRWISE(name, kind) COPYING(name, kind) EXCHANGE(ferry_##name##_send_recv)

FERRY_EACH_REDUCING(REDUCING)
FERRY_EACH_REPLICATING(COPYING)
FERRY_EACH_PAIRWISE(PAIRWISE)
COLLECTIVE(ferry_barrier_rounds, run_rounds, FERRY_BARRIER, FERRY_U8)
EXCHANGE(ferry_send_recv)

KERNEL(ferry_allreduce_one_shot_rails, ferry_coll_args)
{
    __shared__ block_shared shared;
    __shared__ shots_shared of_shots;
    block self = block_of(&args, &shared, {threadIdx.x, blockDim.x}, blockIdx.x, FERRY_ALLREDUCE,
                          (ferry_datatype)args.type);
    finish(&args.dev, run_one_shot_on_rails(&self, &of_shots));
}

KERNEL(ferry_send_recv_crews, ferry_exchange_args)
{
    __shared__ crew_shared shared[FERRY_CREWS_OF_A_BLOCK];
    finish(&args.dev, run_crews(&args, shared));
}

KERNEL(ferry_send_recv_list, ferry_list_args)
{
    args.to[threadIdx.x] = args.transfers[threadIdx.x];
    finish(&args.dev, true);
}

KERNEL(ferry_allreduce_fused, ferry_fused_args)
{
    __shared__ block_shared shared;
    // Each thread searches these, and threads that read different arguments take turns.
    __shared__ ferry_fused_call calls[FERRY_MOST_FUSED];
    block self =
        block_of(&args.rest, &shared, {threadIdx.x, blockDim.x}, blockIdx.x, FERRY_ALLREDUCE, FERRY_U8);
    // The address is hidden from the compiler, so that these are loads from global memory, all at once.
    const uint64_t *from = (const uint64_t *)args.calls;
    asm("" : "+l"(from));
    for (uint32_t i = threadIdx.x; i < args.count * (sizeof(*calls) / sizeof(*from)); i += blockDim.x)
        ((uint64_t *)calls)[i] = from[i];
    finish(&args.rest.dev, run_fused(&self, &args, calls));
}
