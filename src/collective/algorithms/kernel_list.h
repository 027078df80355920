/*
 * The collectives that have kernels. Each has its own, so that a profile names it: ferry_NAME_rounds, and
 * with data ferry_NAME_one_shot. Those that go pair by pair have ferry_NAME_send_recv too, for several
 * islands. Where the scratch memory is on the host, there is ferry_NAME_host.
 */
#ifndef FERRY_COLLECTIVE_ALGORITHMS_KERNEL_LIST_H
#define FERRY_COLLECTIVE_ALGORITHMS_KERNEL_LIST_H

#define FERRY_EACH_REDUCING(X)    \
    X(allreduce, FERRY_ALLREDUCE) \
    X(reduce, FERRY_REDUCE)       \
    X(reduce_scatter, FERRY_REDUCE_SCATTER)

#define FERRY_EACH_REPLICATING(X) X(broadcast, FERRY_BROADCAST) X(allgather, FERRY_ALLGATHER)

#define FERRY_EACH_PAIRWISE(X) X(alltoall, FERRY_ALLTOALL) X(gather, FERRY_GATHER) X(scatter, FERRY_SCATTER)

/* Allreduces within an island. These are in sums.cu, and have ferry_NAME_dense too. */
#define FERRY_EACH_PLAIN_SUM(X)       \
    X(allreduce_sum_f16, FERRY_F16)   \
    X(allreduce_sum_bf16, FERRY_BF16) \
    X(allreduce_sum_f32, FERRY_F32)

#endif
