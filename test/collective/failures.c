/*
 * Tests ranks that disagree, exit, abort or never make the call. A failure that went undetected would show as
 * FERRY_ERR_TIMEOUT.
 */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "test/collective/sweeps.h"

/* Without peer access, SOME goes as packets in many blocks, of which only the first has a header. */
enum { FEW = 16, SOME = 10000, LOTS = 200000, DEADLINE_MS = 1000 };

#define CALL(...)                      \
    {                                  \
        .type = FERRY_F32, __VA_ARGS__ \
    }

static const struct disagreement {
    const char *name, *words;
    ferry_collective most, odd;
} disagreements[] = {
    {"another kind", "allgather", CALL(.count = FEW), CALL(.kind = FERRY_ALLGATHER, .count = FEW)},
    {"a barrier", "barrier", CALL(.count = LOTS), CALL(.kind = FERRY_BARRIER)},
    {"one element more", "17", CALL(.count = FEW), CALL(.count = FEW + 1)},
    {"far more elements", "200000", CALL(.count = FEW), CALL(.count = LOTS)},
    {"one element less", "199999", CALL(.count = LOTS), CALL(.count = LOTS - 1)},
    {"no elements", NULL, CALL(.count = FEW), CALL(.count = 0)},
    {"another type", "i32", CALL(.count = FEW), {.type = FERRY_I32, .count = FEW}},
    {"another reduction", "max", CALL(.count = LOTS), CALL(.count = LOTS, .reduction = FERRY_MAX)},
    {"another root of a broadcast", "root", CALL(.kind = FERRY_BROADCAST, .count = FEW),
     CALL(.kind = FERRY_BROADCAST, .count = FEW, .root = 1)},
    {"another root of a reduce", "root", CALL(.kind = FERRY_REDUCE, .count = FEW),
     CALL(.kind = FERRY_REDUCE, .count = FEW, .root = 1)},
    {"another algorithm", "two-shot", CALL(.count = FEW, .algorithm = FERRY_ALGORITHM_ONE_SHOT),
     CALL(.count = FEW, .algorithm = FERRY_ALGORITHM_TWO_SHOT)},
    {"fewer blocks", "10000", CALL(.count = SOME), CALL(.count = FEW)},
};

static int run_in_team(struct fixture *fixture, ferry_collective call)
{
    unsigned char *data = fixture_arena(fixture, IN_TEAM);
    call.input = data;
    call.output = data + ARENA_BYTES / 2;
    return ferry_coll_run(fixture->coll, &call, fixture->stream.handle);
}

static void check_stays_failed(struct fixture *fixture, int status)
{
    fixture_expect(fixture, "the status afterwards", ferry_coll_status(fixture->coll), status, NULL);
    fixture_expect(fixture, "the next call",
                   fixture_result(fixture, ferry_coll_barrier(fixture->coll, fixture->stream.handle)), status,
                   NULL);
}

static void check_disagreement(struct fixture *fixture, const struct disagreement *about, int odd_rank)
{
    char odd_name[24];
    const int status = run_in_team(fixture, fixture->rank->id == odd_rank ? about->odd : about->most);
    snprintf(odd_name, sizeof(odd_name), "rank %d", odd_rank);
    if (fixture->setup.checks_calls) {
        fixture_expect(fixture, about->name, status, FERRY_ERR_MISMATCH, odd_name);
        fixture_expect(fixture, about->name, status, FERRY_ERR_MISMATCH, about->words);
        run_and_check(fixture, (struct test_call){.type = FERRY_F32, .count = 101});
    } else {
        fixture_expect(fixture, about->name, fixture_result(fixture, status), FERRY_ERR_MISMATCH, NULL);
        check_stays_failed(fixture, FERRY_ERR_MISMATCH);
        fixture_renew(fixture);
    }
}

/* The sender may be done before the receiver objects. */
static void send_another_size(struct fixture *fixture, size_t sent, size_t received)
{
    const int last = fixture->rank->size - 1;
    const struct span span = span_make(fixture, IN_TEAM, 0, 0, 0, fixture->rank->id == 0 ? sent : received);
    span_clear(fixture, &span);
    if (fixture->rank->id == 0)
        inputs_write(&(struct inputs){ASSORTED, FERRY_U8, 1, 1}, 0, 0, sent,
                     fixture->before + span.data_offset);
    span_upload(fixture, &span);
    if (fixture->rank->id == 0)
        fixture_result(fixture,
                       ferry_coll_send(fixture->coll, last, span.data, sent, fixture->stream.handle));
    if (fixture->rank->id == last) {
        const int status = ferry_coll_recv(fixture->coll, 0, span.data, received, fixture->stream.handle);
        fixture_expect(fixture, "a receive of another size", fixture_result(fixture, status),
                       FERRY_ERR_MISMATCH, NULL);
        span_download(fixture, &span);
        stream_finish(&fixture->stream);
        span_check_untouched(fixture, &span, 0, received, "a receive of another size");
    }
    fixture_renew(fixture);
}

static void disagree(const struct rank *rank, struct setup setup)
{
    struct fixture fixture = fixture_open(rank, setup);
    for (size_t i = 0; i < COUNT_OF(disagreements); i++)
        if (!disagreements[i].odd.algorithm || fixture.info.islands == 1)
            check_disagreement(&fixture, &disagreements[i], (int)(i % (size_t)rank->size));
    if (!setup.checks_calls) {
        send_another_size(&fixture, 1000, 999);
        send_another_size(&fixture, 0, 8);
        send_another_size(&fixture, 200000, 400000);
    }
    run_and_check(&fixture, (struct test_call){.type = FERRY_F32, .count = 101});
    fixture_close(&fixture);
}

TEST_RANKS(ranks_that_disagree_all_fail_and_checking_says_how, 3)
{
    disagree(rank, (struct setup){.checks_calls = false});
    disagree(rank, (struct setup){.checks_calls = true});
}

TEST_RANKS(a_disagreement_is_found_across_islands, 3)
{
    disagree(rank, (struct setup){.island_size = 2});
}

/* Each rank has just made both calls, so its buffers hold signatures that are equal to its own. */
TEST_RANKS(one_shot_against_hierarchical_is_found_across_islands, 3)
{
    const ferry_collective calls[] = {CALL(.count = FEW, .algorithm = FERRY_ALGORITHM_ONE_SHOT),
                                      CALL(.count = FEW, .algorithm = FERRY_ALGORITHM_HIERARCHICAL)};
    for (int island_size = 1; island_size <= 2; island_size++) {
        struct fixture fixture = fixture_open(rank, (struct setup){.island_size = island_size});
        for (size_t odd = 0; odd < COUNT_OF(calls); odd++) {
            for (size_t turn = 0; turn < 8; turn++)
                CHECK_OK(fixture_result(&fixture, run_in_team(&fixture, calls[turn % 2])));
            barrier(rank);
            const struct disagreement about = {"another algorithm", NULL, calls[1 - odd], calls[odd]};
            check_disagreement(&fixture, &about, rank->size - 1);
        }
        fixture_close(&fixture);
    }
}

/* Rank 0 fails in a transfer with itself, while the last rank waits for one from it. */
static void fail_a_transfer(const struct rank *rank, struct setup setup)
{
    struct fixture fixture = fixture_open(rank, setup);
    unsigned char *data = fixture_arena(&fixture, IN_TEAM);
    const ferry_transfer unequal[] = {{0, false, data, 8}, {0, true, data + 8, 9}};
    if (rank->id == 0)
        fixture_expect(
            &fixture, "unequal ends",
            fixture_result(&fixture, ferry_coll_exchange(fixture.coll, unequal, 2, fixture.stream.handle)),
            FERRY_ERR_MISMATCH, "8 bytes");
    barrier(rank);
    if (setup.checks_calls)
        fixture_expect(&fixture, "a checked call", ferry_coll_barrier(fixture.coll, fixture.stream.handle),
                       FERRY_ERR_MISMATCH, "rank 0");
    if (rank->id == 1 && fixture.info.island_size > 1)
        fixture_expect(
            &fixture, "a send",
            fixture_result(&fixture, ferry_coll_send(fixture.coll, 0, data, 8, fixture.stream.handle)),
            FERRY_ERR_MISMATCH, "rank 0");
    if (rank->id == rank->size - 1)
        fixture_expect(
            &fixture, "a receive",
            fixture_result(&fixture, ferry_coll_recv(fixture.coll, 0, data, 8, fixture.stream.handle)),
            FERRY_ERR_MISMATCH, "rank 0");
    CHECK_OK(ferry_coll_destroy(fixture.coll));
    fixture.coll = NULL;
    barrier(rank);
    fixture_abandon(&fixture);
    barrier(rank);
}

TEST_RANKS(a_failed_transfer_reaches_ranks_that_had_no_part_in_it, 4)
{
    fail_a_transfer(rank, (struct setup){.checks_calls = true});
    fail_a_transfer(rank, (struct setup){.island_size = 2});
}

static void expect_loss(struct fixture *fixture, const char *what, int status, int cause)
{
    const bool is_of_a_peer = status == FERRY_ERR_PEER_GONE || status == FERRY_ERR_REMOTE;
    fixture_expect(fixture, what, status, is_of_a_peer ? status : cause, NULL);
    fixture_expect(fixture, "the status afterwards", ferry_coll_status(fixture->coll), status, NULL);
    CHECK(fixture_result(fixture, ferry_coll_barrier(fixture->coll, fixture->stream.handle)) != FERRY_OK);
}

static struct fixture open_and_use(const struct rank *rank, struct setup setup)
{
    struct fixture fixture = fixture_open(rank, setup);
    run_and_check(&fixture, (struct test_call){.type = FERRY_F32, .count = 101});
    return fixture;
}

static void abort_while_others_wait(const struct rank *rank, int island_size, size_t count)
{
    struct fixture fixture = open_and_use(rank, (struct setup){.island_size = island_size});
    barrier(rank);
    if (rank->id == 1) {
        test_sleep_ms(30);
        CHECK_OK(ferry_comm_abort(fixture.comm));
    } else {
        const int status =
            fixture_result(&fixture, run_in_team(&fixture, (ferry_collective)CALL(.count = count)));
        expect_loss(&fixture, "a call that rank 1 aborted", status, FERRY_ERR_ABORTED);
    }
    barrier(rank);
    fixture_abandon(&fixture);
    barrier(rank);
}

/* Whichever rank's deadline comes first tells the others. */
static void wait_for_a_missing_rank(const struct rank *rank, int island_size, size_t count)
{
    const int slowness = TEST_IS_SANITIZED || suite.gpu_posts ? 2 : 1;
    struct fixture fixture =
        open_and_use(rank, (struct setup){.island_size = island_size, .timeout_ms = slowness * DEADLINE_MS});
    int status = FERRY_OK;
    int statuses[MOST_RANKS];
    bool one_timed_out = false;
    const ferry_collective missed = CALL(.count = count);
    fixture_arena(&fixture, IN_TEAM);
    if (rank->id != 1) {
        status = fixture_result(&fixture, run_in_team(&fixture, missed));
        fixture_expect(&fixture, "a call without rank 1", status,
                       status == FERRY_ERR_REMOTE ? status : FERRY_ERR_TIMEOUT,
                       rank->id == 0 && fixture.info.island_size > 1 ? "rank 1" : NULL);
        check_stays_failed(&fixture, status);
    }
    fill(fixture_arena(&fixture, IN_TEAM), ARENA_BYTES, 1 + (uint64_t)rank->id);
    CHECK_OK(ferry_allgather(rank->comm, &status, statuses, sizeof(status)));
    /* Rank 1 finds the others' call headers, but must no longer touch their buffers. */
    if (rank->id == 1)
        fixture_expect(&fixture, "a call that comes too late",
                       fixture_result(&fixture, run_in_team(&fixture, missed)), FERRY_ERR_TIMEOUT, NULL);
    barrier(rank);
    CHECK(rank->id == 1 || holds(fixture_arena(&fixture, IN_TEAM), ARENA_BYTES, 1 + (uint64_t)rank->id, 0));
    for (int other = 0; other < rank->size; other++)
        one_timed_out |= statuses[other] == FERRY_ERR_TIMEOUT;
    CHECK(one_timed_out);
    fixture_abandon(&fixture);
    barrier(rank);
}

/* The rank that leaves has no kernel running. With threads, there is no exit to try. */
static void exit_while_others_wait(struct rank *rank, int island_size, size_t count)
{
    if (!suite.processes)
        return;
    struct fixture fixture = open_and_use(rank, (struct setup){.island_size = island_size});
    barrier(rank);
    if (rank->id == 1) {
        test_sleep_ms(30);
        _exit(0);
    }
    expect_loss(&fixture, "a call that rank 1 left",
                fixture_result(&fixture, run_in_team(&fixture, (ferry_collective)CALL(.count = count))),
                FERRY_ERR_PEER_GONE);
    fixture_abandon(&fixture);
    ferry_comm_destroy(rank->comm);
    rank->comm = NULL;
}

static int sum_in_place(struct fixture *fixture, unsigned char *data, size_t count)
{
    return fixture_result(fixture, ferry_coll_allreduce(fixture->coll, data, data, count, FERRY_F32,
                                                        FERRY_SUM, fixture->stream.handle));
}

/* On GPUs these are dense packets, whose kernel watches its waits in a way of its own after the first call.
 */
TEST_RANKS(a_mismatch_and_an_abort_end_a_sum_of_plain_memory, 3)
{
    const struct test_call first = {
        .type = FERRY_F32, .count = 1 << 16, .input = IN_PLAIN, .output = IN_PLAIN};
    struct fixture fixture = open_and_use(rank, (struct setup){.island_size = 0});
    run_and_check(&fixture, first);
    unsigned char *data = fixture_arena(&fixture, IN_PLAIN);
    fixture_expect(&fixture, "four elements less",
                   sum_in_place(&fixture, data, first.count - (rank->id == 1 ? 4 : 0)), FERRY_ERR_MISMATCH,
                   NULL);
    fixture_renew(&fixture);
    run_and_check(&fixture, first);
    data = fixture_arena(&fixture, IN_PLAIN);
    barrier(rank);
    if (rank->id == 1) {
        test_sleep_ms(30);
        CHECK_OK(ferry_comm_abort(fixture.comm));
    } else {
        expect_loss(&fixture, "a sum that rank 1 aborted", sum_in_place(&fixture, data, first.count),
                    FERRY_ERR_ABORTED);
    }
    barrier(rank);
    fixture_abandon(&fixture);
    barrier(rank);
}

TEST_RANKS(an_abort_the_deadline_and_an_exit_end_a_call, 3)
{
    abort_while_others_wait(rank, 0, FEW);
    abort_while_others_wait(rank, 0, SOME);
    abort_while_others_wait(rank, 0, LOTS);
    wait_for_a_missing_rank(rank, 0, LOTS);
    exit_while_others_wait(rank, 0, LOTS);
}

TEST_RANKS(an_abort_the_deadline_and_exits_end_a_call_across_islands_too, 3)
{
    abort_while_others_wait(rank, 2, LOTS);
    wait_for_a_missing_rank(rank, 2, LOTS);
    exit_while_others_wait(rank, 2, LOTS);
}

TEST_RANKS(an_abort_the_deadline_and_exits_end_one_shot_across_islands_too, 3)
{
    abort_while_others_wait(rank, 1, FEW);
    abort_while_others_wait(rank, 2, FEW);
    wait_for_a_missing_rank(rank, 2, FEW);
    exit_while_others_wait(rank, 1, FEW);
}

/* Rank 1 stalls at its first access to its own buffer, until rank 0 has given up and overwritten its own. */
static struct {
    unsigned char *own;
    const volatile unsigned char *rank_0s;
} stall;

static void wait_until_rank_0_overwrites(int signal)
{
    (void)signal;
    while (stall.rank_0s[ARENA_BYTES - 1] != GUARD)
        usleep(1000);
    mprotect(stall.own, ARENA_BYTES, PROT_READ | PROT_WRITE);
}

static void read_from_a_member_that_gives_up(struct rank *rank)
{
    struct fixture fixture = open_and_use(rank, (struct setup){.timeout_ms = DEADLINE_MS});
    unsigned char *data = fixture_arena(&fixture, IN_TEAM);
    memset(data, 0, ARENA_BYTES);
    if (rank->id == 1) {
        stall.own = data;
        stall.rank_0s = ferry_team_address(fixture.arenas[IN_TEAM].team, 0);
        CHECK(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = wait_until_rank_0_overwrites}, NULL) == 0);
        CHECK(mprotect(data, ARENA_BYTES, PROT_NONE) == 0);
    }
    barrier(rank);
    const int status = run_in_team(&fixture, (ferry_collective)CALL(.count = LOTS));
    fixture_expect(&fixture, "a call with a stalled member", status, FERRY_ERR_TIMEOUT, NULL);
    if (rank->id == 0)
        memset(data, GUARD, ARENA_BYTES);
    barrier(rank);
    fixture_abandon(&fixture);
}

TEST(a_call_fails_if_a_member_has_given_up_and_overwritten_what_it_was_reading)
{
    if (suite.gpu_posts || !suite.processes)
        test_skip("only a CPU rank in a process of its own can be stalled in the middle of a call");
    run_ranks(2, NULL, read_from_a_member_that_gives_up);
}

/* This holds even for a call that has nothing to wait for. */
TEST_RANKS(a_call_after_an_abort_fails, 1)
{
    struct fixture fixture = open_and_use(rank, (struct setup){.island_size = 0});
    CHECK_OK(ferry_comm_abort(fixture.comm));
    const int status = fixture_result(&fixture, run_in_team(&fixture, (ferry_collective)CALL(.count = FEW)));
    fixture_expect(&fixture, "a call after an abort", status, FERRY_ERR_ABORTED, NULL);
    fixture_abandon(&fixture);
}
