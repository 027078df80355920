/* One rank misses the deadline of a collective call, and every rank tries again after a timeout. */
#include <signal.h>
#include <stdatomic.h>

#include <ferry/collective.h>
#include <ferry/team.h>

#include "test/startup/send_hook.h"

enum { RANKS = 3, TIMEOUT_MS = 500, MAX_TRIES = 20 };

static atomic_int *timeouts; /* of each rank so far */
static int late, missed;     /* the rank, and how many of the others' tries it misses */
static bool is_stopped;      /* meanwhile, rather than busy */
static int (*call)(ferry_comm *comm, int step);

static void prepare(void)
{
    set_number("FERRY_TIMEOUT_MS", TIMEOUT_MS);
    timeouts = test_shared_memory(RANKS * sizeof(*timeouts));
}

/* A loaded machine may miss so short a deadline anywhere. */
static ferry_comm *join(int rank)
{
    for (;;) {
        ferry_comm *comm = NULL;
        int all[RANKS];
        const int status = ferry_comm_create_allgather(job_allgather, &rank, rank, RANKS, NULL, &comm);
        job_allgather(&rank, &status, all, sizeof(status));
        if (all[0] == FERRY_OK && all[1] == FERRY_OK && all[2] == FERRY_OK)
            return comm;
        ferry_comm_destroy(comm);
    }
}

static void await_timeouts(int rank, int count)
{
    for (int other = 0; other < RANKS; other++)
        while (other != rank && timeouts[other] < count)
            test_sleep_ms(5);
}

static void take_two_steps(int rank)
{
    ferry_comm *comm = join(rank);
    pid_t pids[RANKS];
    job_allgather(&rank, &(pid_t){getpid()}, pids, sizeof(pid_t));
    if (rank == late && is_stopped)
        raise(SIGSTOP);
    if (rank == late)
        await_timeouts(rank, missed);
    else if (is_stopped)
        test_sleep_ms(100);
    for (int step = 1; step <= 2; step++) {
        int status = FERRY_OK;
        while ((status = call(comm, step)) == FERRY_ERR_TIMEOUT) {
            CHECK(++timeouts[rank] < MAX_TRIES);
            if (is_stopped && timeouts[rank] == missed)
                CHECK(kill(pids[late], SIGCONT) == 0);
        }
        CHECK_OK(status);
    }
    job_sync();
    CHECK_OK(ferry_comm_destroy(comm));
}

static void run(int (*chosen)(ferry_comm *comm, int step), int late_rank, int missed_tries)
{
    prepare();
    call = chosen;
    late = late_rank;
    missed = missed_tries;
    job_run_processes(RANKS, take_two_steps);
}

static int gather_steps(ferry_comm *comm, int step)
{
    int all[RANKS];
    const int status = ferry_allgather(comm, &step, all, sizeof(step));
    for (int rank = 0; rank < RANKS && status == FERRY_OK; rank++)
        CHECK_EQUAL(all[rank], step);
    return status;
}

STRESS;
TEST(an_allgather_that_is_tried_again_gives_its_own_rounds_data)
{
    run(gather_steps, 0, 2);
    run(gather_steps, 2, 2);
}

TEST(an_allgather_can_be_tried_again_after_rank_0_was_stopped)
{
    is_stopped = true;
    run(gather_steps, 0, 1);
}

/* A region's size tells which step it is of. */
static int share_region(ferry_comm *comm, int step)
{
    static char memory[2];
    ferry_region *region = NULL;
    ferry_channel *channel = NULL;
    ferry_region_info peers;
    const int status = ferry_region_share(comm, memory, (size_t)step, &region);
    if (status != FERRY_OK || ferry_comm_rank(comm) == 2)
        return status;
    CHECK_OK(ferry_channel_open(comm, 1 - ferry_comm_rank(comm), NULL, &channel));
    CHECK_OK(ferry_region_query(region, channel, NULL, &peers));
    CHECK_EQUAL(peers.bytes, step);
    return FERRY_OK;
}

TEST(a_share_that_is_tried_again_pairs_the_right_memory)
{
    run(share_region, 0, 1);
}

static int check_child(int status, ferry_comm *child, int step)
{
    if (status != FERRY_OK)
        return status;
    while ((status = gather_steps(child, step)) == FERRY_ERR_TIMEOUT)
        continue;
    CHECK_OK(status);
    return ferry_comm_destroy(child);
}

static int split(ferry_comm *comm, int step)
{
    ferry_comm *child = NULL;
    const int status = ferry_comm_split(comm, step, 0, NULL, &child);
    return check_child(status, child, step);
}

TEST(a_split_can_be_tried_again)
{
    run(split, 0, 1);
}

/* The late rank is told at once that the others have given up. */
static int shrink(ferry_comm *comm, int step)
{
    ferry_comm *child = NULL;
    const int status = ferry_comm_shrink(comm, NULL, 0, NULL, &child);
    if (ferry_comm_rank(comm) == late && timeouts[late] < missed)
        CHECK_FAILS(status, FERRY_ERR_REMOTE, "has given up");
    return status == FERRY_ERR_REMOTE ? FERRY_ERR_TIMEOUT : check_child(status, child, step);
}

STRESS;
TEST(a_rank_that_is_two_shrinks_late_catches_up)
{
    run(shrink, 0, 2);
}

/* Teams of different steps would differ in size, which is an error. */
static int make_team(ferry_comm *comm, int step)
{
    ferry_team *team = NULL;
    return ferry_team_create(comm, 4096 * (size_t)step, NULL, &team);
}

TEST(a_teams_creation_can_be_tried_again)
{
    run(make_team, 0, 2);
}

/* Rank 1 cannot even reach rank 2 to say that it has given up. */
STRESS;
TEST(a_teams_creation_can_be_tried_again_after_a_member_was_stopped)
{
    is_stopped = true;
    run(make_team, 2, 2);
}

static int make_coll(ferry_comm *comm, int step)
{
    ferry_coll *coll = NULL;
    int status = ferry_coll_create(comm, NULL, &coll);
    if (status != FERRY_OK)
        return status;
    while ((status = gather_steps(comm, step)) == FERRY_ERR_TIMEOUT)
        continue;
    CHECK_OK(status);
    return ferry_coll_destroy(coll);
}

TEST(a_colls_creation_can_be_tried_again)
{
    run(make_coll, 0, 1);
}

/* ---- A rank that is held up after the point where the call has succeeded for it ---- */

static int sends_left;

static void stall_when_due(void)
{
    if (sends_left-- == 0)
        await_timeouts(late, 1);
}

static void miss_a_result(int rank)
{
    ferry_comm *comm = join(rank);
    ferry_comm *child = NULL;
    int all[RANKS];
    before_send = rank == 0 ? stall_when_due : NULL;
    CHECK_STATUS(gather_steps(comm, 1), rank == 0 ? FERRY_OK : FERRY_ERR_TIMEOUT);
    timeouts[rank]++;
    for (int step = rank == 0 ? 2 : 1, tries = 0; tries < 2; tries++) {
        job_sync();
        CHECK_FAILS(ferry_allgather(comm, &step, all, sizeof(step)),
                    rank == 0 ? FERRY_ERR_REMOTE : FERRY_ERR_MISMATCH, "had succeeded on others");
    }
    job_sync();
    CHECK_OK(ferry_comm_shrink(comm, NULL, 0, NULL, &child));
    job_finish(child, rank);
    CHECK_OK(ferry_comm_destroy(comm));
}

STRESS;
TEST(after_an_allgather_that_succeeded_on_only_some_ranks_none_succeeds)
{
    prepare();
    set_number("FERRY_TIMEOUT_MS", 2 * TIMEOUT_MS);
    job_run_processes(RANKS, miss_a_result);
}

static void count_send(void)
{
    sends_left++;
}

/* The first team makes the sockets, and the second shows how many sends a team takes. */
static void miss_the_last_agreement(int rank)
{
    ferry_comm *comm = join(rank);
    ferry_team *team = NULL;
    CHECK_OK(make_team(comm, 1));
    before_send = count_send;
    CHECK_OK(make_team(comm, 1));
    sends_left -= RANKS - 1;
    before_send = rank == late ? stall_when_due : NULL;
    job_sync();
    const int status = ferry_team_create(comm, 4096, NULL, &team);
    timeouts[rank]++;
    CHECK(status == FERRY_ERR_TIMEOUT || (status == FERRY_OK && rank == late));
    for (const uint64_t began = test_now_ms(); team && ferry_team_status(team) == FERRY_OK; test_sleep_ms(5))
        CHECK(test_now_ms() - began < 10000);
    CHECK_OK(ferry_team_destroy(team));
    job_sync();
    CHECK_OK(ferry_comm_destroy(comm));
}

STRESS;
TEST(a_team_that_the_others_have_given_up_on_fails_on_the_late_member_too)
{
    prepare();
    set_number("FERRY_TIMEOUT_MS", 2 * TIMEOUT_MS);
    late = 2;
    job_run_processes(RANKS, miss_the_last_agreement);
}
