/* Tests that a member's death faults the others' multicast accesses, and that no orderly leave does. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include <ferry/suspend.h>

#include "core/bootstrap/allgather.h"
#include "harness/driver.h"
#include "nccl/abi.h"
#include "test/conformance/teams.h"
#include "test/mock/mock.h"

enum { BYTES = 4096, GRANULARITY = 4 << 20, SHORT_DEADLINE_MS = 2500 };

/* Shared by the ranks, for when they have no communicator. */
static struct {
    atomic_int step;
    _Atomic pid_t leaver;
} * shared;

static void await_step(int step)
{
    while (shared->step < step)
        test_sleep_ms(1);
}

static bool has_leaver_ended(void)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/exe", (int)shared->leaver);
    return access(path, F_OK) != 0;
}

static void await_leavers_end(void)
{
    while (!has_leaver_ended())
        test_sleep_ms(1);
}

/* The last rank leaves. The deadline is the suite's if `timeout_ms` is 0. */
static void run_with_leaver(int size, int timeout_ms, void (*body)(struct rank *))
{
    ferry_options options = suite_options();
    options.timeout_ms = timeout_ms ? timeout_ms : options.timeout_ms;
    shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    run_ranks(size, &options, body);
}

static ferry_team *make_multicast_team(const struct rank *rank)
{
    if (rank->id == rank->size - 1)
        shared->leaver = getpid();
    ferry_team *team = make_team(rank, BYTES, (ferry_team_options){.side = FERRY_SIDE_KERNEL});
    CHECK(team_info(team).multicast);
    barrier(rank);
    return team;
}

static void check_store(const ferry_team *team)
{
    static uint64_t value;
    const ferry_team_info info = team_info(team);
    const size_t offset = (size_t)info.member * sizeof(value);
    CHECK(mock_multicast_store((char *)info.multicast + offset, ++value));
    CHECK_EQUAL(word_at((char *)info.buffer + offset), value);
}

/* For far longer than an exit takes that nothing delays. */
static void keep_storing(const ferry_team *team)
{
    for (int i = 0; i < 10; i++) {
        test_sleep_ms(20);
        check_store(team);
    }
}

static void destroy(struct rank *rank, bool succeeds)
{
    const int status = ferry_comm_destroy(rank->comm);
    rank->comm = NULL;
    CHECK_EQUAL(status == FERRY_OK, succeeds);
}

/* ---- A death ---- */

static bool death_faults;

static void access_after_a_death(struct rank *rank)
{
    ferry_team *team = make_multicast_team(rank);
    ferry_channel *channel = open_team_channel(team);
    check_store(team);
    barrier(rank);
    if (rank->id == 1)
        _exit(0);
    await_leavers_end();

    /* Once a rank knows of the death, its proxy makes no access. */
    CHECK_STATUS(DO(ferry_team_channel_member(channel, 1), WAIT, .value = 1), FERRY_ERR_PEER_GONE);
    DO(channel, INLINE, ferry_team_ref(team), .value = 5, .bytes = 8);
    CHECK_STATUS(DO(channel, FLUSH), FERRY_ERR_PEER_GONE);
    DRIVER(StreamSynchronize, 2000, NULL);

    CHECK_EQUAL(mock_multicast_store(team_info(team).multicast, 1), !death_faults);
    CHECK_EQUAL(DRIVER_TRY(StreamSynchronize, 2000, NULL),
                death_faults ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS);
    destroy(rank, true);
}

TEST(a_members_death_faults_the_next_multicast_access)
{
    death_faults = true;
    run_with_leaver(2, 0, access_after_a_death);
}

TEST(the_mock_can_pass_over_a_dead_member)
{
    setenv("MOCK_DEATH_FAULTS", "0", 1);
    run_with_leaver(2, 0, access_after_a_death);
}

/* ---- Leaving ---- */

static enum { ABORTS, ABORTS_AND_DESTROYS, TIMES_OUT } way;
static bool survivor_dies;

static void leave(struct rank *rank)
{
    if (way != TIMES_OUT)
        CHECK_OK(ferry_comm_abort(rank->comm));
    if (way != ABORTS)
        destroy(rank, false);
    shared->step = 1;
}

static void shrink_while_a_member_exits(struct rank *rank)
{
    ferry_team *team = make_multicast_team(rank);
    ferry_comm *smaller = NULL;
    if (rank->id == 2) {
        leave(rank);
        exit(0);
    }
    await_step(1);
    keep_storing(team);
    CHECK_OK(ferry_comm_abort(rank->comm));
    CHECK_OK(ferry_comm_shrink(rank->comm, NULL, 0, NULL, &smaller));
    CHECK_EQUAL(ferry_comm_size(smaller), 2);
    check_store(team);
    CHECK_OK(ferry_barrier(smaller));
    ferry_comm_destroy(rank->comm);
    rank->comm = smaller;
}

TEST(an_exit_after_an_abort_waits_for_the_other_members)
{
    way = ABORTS;
    run_with_leaver(3, 0, shrink_while_a_member_exits);
}

STRESS;
TEST(an_exit_after_an_abort_and_a_destroy_waits_for_the_other_members)
{
    way = ABORTS_AND_DESTROYS;
    run_with_leaver(3, 0, shrink_while_a_member_exits);
}

/* Two teams share the object. Rank 1 goes on after the first has been destroyed. */
static void give_back_once_the_member_is_done(struct rank *rank)
{
    ferry_team *first = make_multicast_team(rank), *second = make_multicast_team(rank);
    if (rank->id == 0) {
        leave(rank);
        await_step(2);
        CHECK_EQUAL(mock_count("cuMulticastUnbind"), 0);
        shared->step = 3;
        while (mock_outstanding() > 0)
            test_sleep_ms(1);
        CHECK_EQUAL(mock_count("cuMulticastUnbind"), mock_count("cuMulticastBindMem"));
        shared->step = 4;
        return;
    }
    await_step(1);
    check_store(first);
    CHECK_OK(ferry_team_destroy(first));
    keep_storing(second);
    shared->step = 2;
    await_step(3);
    if (survivor_dies)
        _exit(0);
    CHECK_OK(ferry_team_destroy(second));
    await_step(4);
    destroy(rank, true);
}

STRESS;
TEST(what_a_destroy_leaves_bound_is_given_back_when_the_member_destroys_its_teams)
{
    way = ABORTS_AND_DESTROYS;
    run_with_leaver(2, 0, give_back_once_the_member_is_done);
}

STRESS;
TEST(what_a_destroy_leaves_bound_is_given_back_when_the_member_dies)
{
    way = ABORTS_AND_DESTROYS;
    survivor_dies = true;
    run_with_leaver(2, 0, give_back_once_the_member_is_done);
}

static void outlast_the_exit(struct rank *rank)
{
    make_multicast_team(rank);
    if (rank->id == 1) {
        leave(rank);
        exit(0);
    }
    await_leavers_end();
    destroy(rank, true);
}

STRESS;
TEST(an_exit_waits_for_a_member_no_longer_than_the_deadline)
{
    way = TIMES_OUT;
    run_with_leaver(2, SHORT_DEADLINE_MS, outlast_the_exit);
}

static void *release_streams_after_the_destroy(void *unused)
{
    await_step(2);
    mock_hold_streams(false);
    return unused;
}

/* The mock ends a process whose store reaches a member that has unbound its memory. */
static void destroy_with_a_put_under_way(struct rank *rank)
{
    ferry_team *team = make_multicast_team(rank);
    pthread_t releaser;
    if (rank->id == 1) {
        await_step(1);
        test_sleep_ms(2500); /* until the other has given up on its put */
        CHECK_OK(ferry_comm_abort(rank->comm));
        destroy(rank, false);
        shared->step = 2;
        await_step(3);
        return;
    }
    ferry_channel *channel = open_team_channel(team);
    const unsigned long launches = mock_count("cuLaunchKernel");
    mock_hold_streams(true);
    CHECK_OK(DO(channel, INLINE, ferry_team_ref(team), .value = 5, .bytes = 8));
    while (mock_count("cuLaunchKernel") == launches)
        test_sleep_ms(1);
    CHECK(pthread_create(&releaser, NULL, release_streams_after_the_destroy, NULL) == 0);
    CHECK_OK(ferry_comm_abort(rank->comm));
    shared->step = 1;
    destroy(rank, false);
    CHECK(pthread_join(releaser, NULL) == 0);
    shared->step = 3;
}

STRESS;
TEST(a_member_stays_bound_for_a_put_that_a_destroy_has_given_up_on)
{
    run_with_leaver(2, 0, destroy_with_a_put_under_way);
}

/* ---- A suspend or a resume that only one rank completes ---- */

/* So many agreements from now, this rank times out: after the others have its part, or else at once. */
static struct {
    int countdown;
    bool takes_part;
} timeout;

__typeof__(ferry_oob_allgather) __real_ferry_oob_allgather, __wrap_ferry_oob_allgather;

int __wrap_ferry_oob_allgather(struct ferry_oob *oob, int status, const void *mine, void *all, size_t bytes)
{
    if (timeout.countdown == 0 || --timeout.countdown > 0)
        return __real_ferry_oob_allgather(oob, status, mine, all, bytes);
    if (timeout.takes_part)
        CHECK_OK(__real_ferry_oob_allgather(oob, status, mine, all, bytes));
    return FERRY_ERR_TIMEOUT;
}

/* Rank 0 is suspended, and rank 1 is not. */
static void use_beside_a_suspended_member(struct rank *rank, const ferry_team *team)
{
    CHECK_EQUAL(timeout.countdown, 0);
    barrier(rank);
    if (rank->id == 1)
        check_store(team);
    barrier(rank);
}

static void suspend_partly(struct rank *rank)
{
    enum { AGREEMENTS = 3 }; /* up to the one that decides */
    const ferry_team *team = make_multicast_team(rank);
    timeout.takes_part = rank->id == 1;
    timeout.countdown = rank->id == 1 ? AGREEMENTS : AGREEMENTS + 1;
    CHECK_STATUS(ferry_comm_suspend(rank->comm), rank->id == 1 ? FERRY_ERR_TIMEOUT : FERRY_OK);
    use_beside_a_suspended_member(rank, team);
}

TEST(a_suspend_stays_bound_for_a_member_that_has_missed_the_decision)
{
    run_with_leaver(2, 0, suspend_partly);
}

static void resume_partly(struct rank *rank)
{
    enum { AGREEMENTS = 5 };
    const ferry_team *team = make_multicast_team(rank);
    CHECK_OK(ferry_comm_suspend(rank->comm));
    timeout.takes_part = true;
    timeout.countdown = rank->id == 0 ? AGREEMENTS : 0;
    CHECK_STATUS(ferry_comm_resume(rank->comm), rank->id == 0 ? FERRY_ERR_TIMEOUT : FERRY_OK);
    use_beside_a_suspended_member(rank, team);
}

TEST(a_resume_that_misses_the_decision_stays_bound_for_the_other_members)
{
    run_with_leaver(2, 0, resume_partly);
}

/* ---- The NCCL library ---- */

static ncclResult_t (*end_nccl)(ncclComm_t comm);

static void exit_after_ending_nccl(struct rank *rank)
{
    ncclUniqueId own = {{0}}, ids[2];
    ncclComm_t comm = NULL;
    ncclWindow_t window = NULL;
    void *buffer = NULL, *multicast = NULL;
    setenv("FERRY_SOCKET_IFNAME", "lo", 1);
    mock_skip_kernels();
    CHECK(rank->id != 0 || ncclGetUniqueId(&own) == ncclSuccess);
    CHECK_OK(ferry_allgather(rank->comm, &own, ids, sizeof(own)));
    CHECK_EQUAL(ncclCommInitRank(&comm, rank->size, ids[0], rank->id), ncclSuccess);
    CHECK_EQUAL(ncclMemAlloc(&buffer, GRANULARITY), ncclSuccess);
    CHECK_EQUAL(ncclCommWindowRegister(comm, buffer, GRANULARITY, &window, NCCL_WIN_COLL_SYMMETRIC),
                ncclSuccess);
    CHECK_EQUAL(ncclGetLsaMultimemDevicePointer(window, 0, &multicast), ncclSuccess);
    CHECK(multicast);
    barrier(rank);
    if (rank->id == 1) {
        CHECK_EQUAL(end_nccl(comm), ncclSuccess);
        shared->step = 1;
        exit(0);
    }
    await_step(1);
    for (int i = 0; i < 20; i++) {
        test_sleep_ms(20);
        CHECK(mock_multicast_store(multicast, 1));
    }
    CHECK_EQUAL(ncclCommDestroy(comm), ncclSuccess);
    CHECK_EQUAL(ncclMemFree(buffer), ncclSuccess);
    destroy(rank, true);
}

TEST(an_exit_after_an_nccl_destroy_waits_for_the_island)
{
    end_nccl = ncclCommDestroy;
    run_with_leaver(2, 0, exit_after_ending_nccl);
}

TEST(an_exit_after_an_nccl_abort_waits_for_the_island)
{
    end_nccl = ncclCommAbort;
    run_with_leaver(2, 0, exit_after_ending_nccl);
}
