/* Tests ncclCommGetUniqueId() and ncclCommGrow(). */
#include <unistd.h>

#include "nccl/comm.h"
#include "test/nccl/fixture.h"

static struct {
    ncclUniqueId id;
    uint64_t hashes[8];
} * shared;

static void run_growing_ranks(int size, void (*body)(struct rank *))
{
    shared = test_shared_memory(sizeof(*shared));
    run_ranks(size, false, body);
}

static ncclConfig_t *non_blocking(void)
{
    static ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return &config;
}

/* The first `size` ranks get a communicator. */
static void start_parent(struct rank *rank, int size)
{
    if (rank->id < size)
        NCCL_OK(ncclCommInitRank(&rank->comm, size, rank->unique_id, rank->id));
}

static void coordinate(const struct rank *rank, int coordinator)
{
    test_barrier(rank);
    if (rank->id == coordinator)
        NCCL_OK(ncclCommGetUniqueId(rank->comm, &shared->id));
    test_barrier(rank);
}

static ncclResult_t grow(const struct rank *rank, int size, ncclComm_t *grown, ncclConfig_t *config)
{
    return ncclCommGrow(rank->comm, size, rank->comm ? NULL : &shared->id, rank->comm ? -1 : rank->id, grown,
                        config);
}

static void adopt(struct rank *rank, ncclComm_t grown, int id, int size)
{
    NCCL_OK(ncclCommDestroy(rank->comm));
    rank->comm = grown;
    exercise(rank, grown, id, size);
}

static void grow_twice_and_split(struct rank *rank)
{
    ncclComm_t grown = NULL, half = NULL;
    const ncclUniqueId junk = {"junk"};
    start_parent(rank, 2);
    coordinate(rank, 1);
    if (rank->id < 3) {
        NCCL_OK(grow(rank, 3, &grown, NULL));
        if (rank->comm)
            exercise(rank, rank->comm, rank->id, 2);
        adopt(rank, grown, rank->id, 3);
    }
    coordinate(rank, 2);
    NCCL_OK(ncclCommGrow(rank->comm, 4, rank->id == 0 ? &junk : &shared->id, rank->comm ? -1 : 3, &grown,
                         &(ncclConfig_t)NCCL_CONFIG_INITIALIZER));
    adopt(rank, grown, rank->id, 4);
    /* A group orders its communicators by this number, so all ranks must have the same. */
    shared->hashes[rank->id] = grown->hash;
    test_barrier(rank);
    CHECK(grown->hash != 0 && grown->hash == shared->hashes[0]);
    NCCL_OK(ncclCommSplit(grown, rank->id % 2, 0, &half, NULL));
    adopt(rank, half, rank->id / 2, 2);
}

TEST(a_communicator_grows_twice_and_then_splits)
{
    run_growing_ranks(4, grow_twice_and_split);
    setenv("FERRY_ISLAND_SIZE", "1", true);
    run_growing_ranks(4, grow_twice_and_split);
}

/* Process 3 takes the place of rank 2. */
static void replace_a_rank(struct rank *rank)
{
    ncclComm_t next = NULL;
    start_parent(rank, 3);
    if (rank->comm)
        exercise(rank, rank->comm, rank->id, 3);
    if (rank->id == 2)
        _exit(0);
    if (rank->comm) {
        int *data = series(rank, FEW, 0, 0);
        await_exit(2);
        NCCL_GIVES(ncclAllReduce(data, data, FEW, ncclInt32, ncclSum, rank->comm, rank->stream.handle),
                   ncclRemoteError, "rank 2");
        NCCL_OK(ncclCommShrink(rank->comm, (int[]){2}, 1, &next, NULL, NCCL_SHRINK_ABORT));
        NCCL_GIVES(ncclCommGrow(rank->comm, 4, NULL, -1, &(ncclComm_t){NULL}, NULL), ncclRemoteError,
                   "shrink it");
        NCCL_OK(ncclCommAbort(rank->comm));
        rank->comm = next;
    }
    if (rank->id == 0) {
        NCCL_OK(ncclCommGetUniqueId(rank->comm, &shared->id));
        __atomic_store_n(&shared->hashes[0], 1, __ATOMIC_RELEASE); /* [id] */
    }
    /* [id] The fixture's barrier would wait for the rank that has died. */
    while (!rank->comm && !__atomic_load_n(&shared->hashes[0], __ATOMIC_ACQUIRE))
        test_sleep_ms(1);
    NCCL_OK(ncclCommGrow(rank->comm, 3, rank->comm ? NULL : &shared->id, rank->comm ? -1 : 2, &next, NULL));
    adopt(rank, next, rank->id < 2 ? rank->id : 2, 3);
}

TEST(a_job_that_has_shrunk_after_a_death_grows_back)
{
    run_growing_ranks(4, replace_a_rank);
}

/* PyTorch's abort() revokes a process group that may be reconfigured. */
static void revoke_and_grow(struct rank *rank)
{
    ncclComm_t grown = NULL;
    start_parent(rank, 2);
    test_barrier(rank);
    NCCL_OK(ncclCommRevoke(rank->comm, 0));
    coordinate(rank, 0);
    NCCL_OK(grow(rank, 3, &grown, NULL));
    NCCL_OK(ncclCommAbort(rank->comm));
    rank->comm = grown;
    exercise(rank, grown, rank->id, 3);
}

TEST(a_communicator_that_all_its_ranks_have_revoked_grows)
{
    run_growing_ranks(3, revoke_and_grow);
}

static void grow_in_the_background(struct rank *rank)
{
    ncclComm_t grown = NULL;
    ncclResult_t state = ncclSuccess;
    start_parent(rank, 2);
    coordinate(rank, 0);
    if (rank->comm) {
        NCCL_OK(grow(rank, 3, &grown, non_blocking()));
        NCCL_OK(ncclCommGetAsyncError(grown, &state));
        CHECK_EQUAL(state, ncclInProgress);
        exercise(rank, rank->comm, rank->id, 2);
    }
    test_barrier(rank);
    if (!rank->comm)
        NCCL_OK(grow(rank, 3, &grown, non_blocking()));
    NCCL_OK(async_result_after(grown, ncclInProgress));
    adopt(rank, grown, rank->id, 3);
}

TEST(a_non_blocking_grow_runs_beside_the_parents_calls)
{
    run_growing_ranks(3, grow_in_the_background);
}

static void give_up_and_try_again(struct rank *rank)
{
    ncclComm_t grown = NULL;
    unsetenv("FERRY_TIMEOUT_MS");
    start_parent(rank, 2);
    coordinate(rank, 0);
    NCCL_OK(grow(rank, 4, &grown, non_blocking()));
    test_barrier(rank);
    if (rank->id != 1)
        NCCL_GIVES(async_result_after(grown, ncclInProgress), ncclRemoteError,
                   rank->comm ? "rank 1 has cancelled the grow" : NULL);
    else
        test_sleep_ms(300);
    NCCL_OK(ncclCommAbort(grown));
    if (rank->comm) {
        NCCL_OK(async_result_after(rank->comm, ncclInProgress));
        exercise(rank, rank->comm, rank->id, 2);
    }
    coordinate(rank, 1);
    NCCL_OK(grow(rank, 3, &grown, NULL));
    adopt(rank, grown, rank->id, 3);
}

TEST(an_abort_of_a_grow_whose_new_rank_never_comes_leaves_the_parent_usable)
{
    run_growing_ranks(3, give_up_and_try_again);
}

static void outlast_the_deadline(struct rank *rank)
{
    ncclComm_t grown = NULL;
    start_parent(rank, 2);
    coordinate(rank, 1);
    setenv("FERRY_TIMEOUT_MS", "1000", true);
    NCCL_GIVES(grow(rank, 3, &grown, &(ncclConfig_t)NCCL_CONFIG_INITIALIZER), ncclRemoteError,
               "rank 2 did not arrive");
    CHECK(!grown);
    NCCL_OK(async_result_after(rank->comm, ncclInProgress));
    exercise(rank, rank->comm, rank->id, 2);
}

TEST(a_blocking_grow_fails_at_the_deadline_and_leaves_the_parent_usable)
{
    run_growing_ranks(2, outlast_the_deadline);
}

TEST_RANKS(one_thread_grows_all_ranks_in_a_group, 1, false)
{
    ncclComm_t parents[2], grown[3];
    ncclUniqueId id;
    NCCL_OK(ncclGroupStart());
    for (int i = 0; i < 2; i++)
        NCCL_OK(ncclCommInitRank(&parents[i], 2, rank->unique_id, i));
    NCCL_OK(ncclGroupEnd());
    NCCL_OK(ncclCommGetUniqueId(parents[1], &id));
    NCCL_OK(ncclGroupStart());
    NCCL_OK(ncclCommGrow(parents[1], 3, &id, -1, &grown[1], NULL));
    NCCL_GIVES(ncclCommGrow(parents[0], 3, NULL, 0, &grown[0], NULL), ncclInvalidArgument, "rank is 0");
    NCCL_GIVES(ncclGroupEnd(), ncclInvalidArgument, "rank is 0");
    CHECK(!grown[0] && !grown[1]);

    NCCL_OK(ncclGroupStart());
    for (int i = 0; i < 3; i++)
        NCCL_OK(
            ncclCommGrow(i < 2 ? parents[i] : NULL, 3, i > 0 ? &id : NULL, i < 2 ? -1 : 2, &grown[i], NULL));
    NCCL_OK(ncclGroupEnd());
    for (int i = 0; i < 2; i++)
        NCCL_OK(ncclCommDestroy(parents[i]));
    for (int i = 0; i < 3; i++) {
        CHECK(ncclTeamWorld(grown[i]).rank == i && ncclTeamWorld(grown[i]).nRanks == 3);
        NCCL_OK(ncclCommDestroy(grown[i]));
    }
}

#define INVALID(call, words) NCCL_GIVES(call, ncclInvalidArgument, words)

TEST_RANKS(a_grow_refuses_bad_arguments_and_an_id_serves_once, 1, true)
{
    ncclComm_t grown[2];
    ncclUniqueId id, other;
    INVALID(ncclCommGetUniqueId(NULL, &id), "comm is NULL");
    INVALID(ncclCommGetUniqueId(rank->comm, NULL), "uniqueId is NULL");
    INVALID(ncclCommGrow(rank->comm, 2, NULL, -1, grown, NULL), "no rank has an id");
    NCCL_OK(ncclCommGetUniqueId(rank->comm, &id));
    NCCL_GIVES(ncclCommGetUniqueId(rank->comm, &other), ncclInvalidUsage, "previous id has not been used");
    INVALID(ncclCommGrow(rank->comm, 2, &id, -1, NULL, NULL), "newcomm is NULL");
    INVALID(ncclCommGrow(rank->comm, 1, &id, -1, grown, NULL), "nRanks is 1");
    INVALID(ncclCommGrow(rank->comm, 2, &id, 1, grown, NULL), "rank is 1; allowed: -1");
    INVALID(ncclCommGrow(rank->comm, 2, &id, -1, grown, &(ncclConfig_t){0}), "NCCL_CONFIG_INITIALIZER");
    INVALID(ncclCommGrow(NULL, 2, NULL, 1, grown, NULL), "uniqueId is NULL");
    INVALID(ncclCommGrow(NULL, 2, &id, -1, grown, NULL), "rank is -1");
    INVALID(ncclCommGrow(NULL, 2, &id, 0, grown, NULL), "rank is 0");
    INVALID(ncclCommGrow(NULL, 2, &id, 2, grown, NULL), "rank is 2");
    INVALID(ncclCommGrow(NULL, 2, &(ncclUniqueId){"junk"}, 1, grown, NULL), "the id is damaged");

    NCCL_OK(ncclCommGrow(NULL, 2, &id, 1, &grown[1], non_blocking()));
    NCCL_OK(ncclCommGrow(rank->comm, 2, &id, -1, &grown[0], NULL));
    NCCL_OK(async_result_after(grown[1], ncclInProgress));
    for (int i = 0; i < 2; i++)
        NCCL_OK(ncclCommDestroy(grown[i]));
    NCCL_GIVES(ncclCommGrow(rank->comm, 2, &id, -1, grown, NULL), ncclRemoteError, "the id was used");

    /* The end of the communicator fails a rank that waits with its id. */
    NCCL_OK(ncclCommGetUniqueId(rank->comm, &id));
    NCCL_OK(ncclCommGrow(NULL, 2, &id, 1, &grown[1], non_blocking()));
    NCCL_OK(ncclCommDestroy(rank->comm));
    rank->comm = grown[1];
    NCCL_GIVES(async_result_after(grown[1], ncclInProgress), ncclRemoteError, NULL);
}
