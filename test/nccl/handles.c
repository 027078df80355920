/* Tests that a destroyed handle is refused, and is never mistaken for a newer object. */
#include "test/nccl/fixture.h"

enum { ROUNDS = 20 };

TEST_RANKS(a_stale_communicator_is_refused, 1, false)
{
    ncclComm_t stale[ROUNDS];
    int count = 0;
    for (int round = 0; round < ROUNDS; round++) {
        NCCL_OK(ncclCommInitAll(&rank->comm, 1, NULL));
        for (int i = 0; i < round; i++) {
            NCCL_GIVES(ncclCommCount(stale[i], &count), ncclInvalidArgument, "was destroyed");
            NCCL_GIVES(ncclCommDestroy(stale[i]), ncclInvalidArgument, "was destroyed");
            NCCL_GIVES(ncclCommAbort(stale[i]), ncclInvalidArgument, "was destroyed");
        }
        exercise(rank, rank->comm, 0, 1);
        stale[round] = rank->comm;
        NCCL_OK(round % 2 ? ncclCommAbort(rank->comm) : ncclCommDestroy(rank->comm));
    }
    rank->comm = NULL;
}

TEST_RANKS(a_stale_registration_is_refused, 1, true)
{
    void *handles[ROUNDS];
    int *data = series(rank, FEW, 0, 0);
    for (int round = 0; round < ROUNDS; round++) {
        NCCL_OK(ncclCommRegister(rank->comm, data, FEW, &handles[round]));
        for (int i = 0; i < round; i++)
            NCCL_GIVES(ncclCommDeregister(rank->comm, handles[i]), ncclInvalidUsage, "deregistered before");
        NCCL_OK(ncclCommDeregister(rank->comm, handles[round]));
    }
}

TEST_RANKS(a_stale_operator_is_refused, 1, true)
{
    ncclRedOp_t stale, fresh;
    int *data = series(rank, FEW, 1, 0);
    NCCL_OK(ncclRedOpCreatePreMulSum(&stale, &(int){2}, ncclInt32, ncclScalarHostImmediate, rank->comm));
    NCCL_OK(ncclRedOpDestroy(stale, rank->comm));
    NCCL_OK(ncclRedOpCreatePreMulSum(&fresh, &(int){3}, ncclInt32, ncclScalarHostImmediate, rank->comm));
    NCCL_GIVES(ncclAllReduce(data, data, FEW, ncclInt32, stale, rank->comm, rank->stream.handle),
               ncclInvalidArgument, "not destroyed");
    NCCL_GIVES(ncclRedOpDestroy(stale, rank->comm), ncclInvalidArgument, "not destroyed");
    NCCL_OK(ncclAllReduce(data, data, FEW, ncclInt32, fresh, rank->comm, rank->stream.handle));
    CHECK(is_series(rank, data, FEW, 3, 0));
}
