/* Tests ranks that exit, with and without masking, and a replacement that joins. */
#include <stdatomic.h>
#include <unistd.h>

#include "test/ep/fixture.h"

/* The eps number the first four ranks backwards, because the case's own process must not exit. */
enum { RANKS = 4, SPARE = RANKS, FIRST_TO_GO = 1, SECOND_TO_GO = 0 };
enum meeting { BEFORE_FIRST_EXIT, BEFORE_SECOND_EXIT, AT_THE_END, MEETINGS };

static atomic_int *arrivals;
static int island_size;

/* Outside Ferry, whose barrier an exit right behind it could fail on slower ranks. */
static void await_ranks(enum meeting meeting, int count)
{
    while (atomic_load(&arrivals[meeting]) < count)
        test_sleep_ms(1);
}

static void meet(enum meeting meeting, int count)
{
    atomic_fetch_add(&arrivals[meeting], 1);
    await_ranks(meeting, count);
}

/* Two eps on one communicator, so that one exit shows both behaviours. */
struct member {
    struct rank *rank;
    ferry_comm *comm;
    struct fixture masking, strict;
    stream_graph graph;
};

static struct setup setup_for(bool masks_failures)
{
    return (struct setup){.island_size = island_size, .options.masks_failures = masks_failures};
}

static void open_eps(struct member *member)
{
    fixture_open_on(&member->masking, member->comm, setup_for(true));
    fixture_open_on(&member->strict, member->comm, setup_for(false));
}

static void end(struct member *member)
{
    await_ranks(AT_THE_END, RANKS - 1);
    stream_graph_destroy(member->graph);
    fixture_leave(&member->masking);
    fixture_leave(&member->strict);
    ferry_comm_destroy(member->comm);
    ferry_comm_destroy(member->rank->comm);
    member->rank->comm = NULL;
}

/* A thread cannot die alone, so it aborts. */
static void go(struct member *member)
{
    if (suite.processes)
        _exit(0);
    CHECK_OK(ferry_comm_abort(member->comm));
    end(member);
}

static void queue_step(const struct fixture *fixture)
{
    CHECK_OK(ferry_ep_dispatch(fixture->ep, &fixture->batches[0].dispatch, fixture->stream.handle));
    CHECK_OK(ferry_ep_combine(fixture->ep, &fixture->batches[0].combine, fixture->stream.handle));
}

/* On a GPU, a rank's first step makes the graph that all its later ones replay. */
static void replay_step(struct member *member, uint64_t seed, rank_set absent)
{
    struct fixture *fixture = &member->masking;
    struct batch *batch = &fixture->batches[0];
    batch_load(batch, (struct plan){small_shape, FERRY_EP_FP8, .seed = seed}, absent);
    if (suite.gpu_posts && !member->graph) {
        stream_begin_capture(&fixture->stream);
        queue_step(fixture);
        member->graph = stream_end_capture(&fixture->stream);
    }
    if (member->graph)
        stream_replay(&fixture->stream, member->graph);
    else
        queue_step(fixture);
    apply_dispatch(&batch->layout, batch->expected, absent);
    apply_combine(&batch->layout, batch->expected, absent);
    check_masks(fixture, absent);
}

static void step_together(struct member *member, uint64_t seed)
{
    for (uint64_t i = 0; i < 3; i++) {
        replay_step(member, seed + i, 0);
        step(&member->strict, full_plan(small_shape, seed + i), 0);
    }
}

static void check_gone(const struct fixture *fixture, int status, int gone)
{
    CHECK_STATUS(result_of(fixture, status), FERRY_ERR_PEER_GONE);
    check_error_has("rank %d", gone);
}

static void go_on_after_the_first_exit(struct member *member)
{
    struct fixture *strict = &member->strict;
    struct batch *batch = &strict->batches[0];
    for (uint64_t seed = 10; seed < 16; seed++)
        replay_step(member, seed, 1U << FIRST_TO_GO);
    CHECK_OK(ferry_ep_reset(member->masking.ep, member->masking.stream.handle));
    replay_step(member, 16, 1U << FIRST_TO_GO);

    batch_load(batch, full_plan(small_shape, 17), 0);
    check_gone(strict, ferry_ep_dispatch(strict->ep, &batch->dispatch, strict->stream.handle), FIRST_TO_GO);
    batch_check_failed_dispatch(batch);
    check_gone(strict, ferry_ep_barrier(strict->ep, strict->stream.handle), FIRST_TO_GO);
}

/* The spare takes the number of the rank that has gone. */
static void replace(struct member *member)
{
    const bool is_spare = member->rank->id == SPARE;
    const int gone = RANKS - 1 - FIRST_TO_GO;
    const struct setup setup = setup_for(true);
    ferry_comm *living = NULL, *old = member->comm;
    CHECK_OK(ferry_comm_shrink(member->rank->comm, &gone, 1, NULL, &living));
    member->comm = make_comm(living, &setup, is_spare ? FIRST_TO_GO : member->masking.id);
    if (is_spare) {
        open_eps(member);
    } else {
        CHECK_OK(ferry_ep_reconnect(member->masking.ep, member->comm));
        CHECK_OK(ferry_ep_reconnect(member->strict.ep, member->comm));
    }
    CHECK_OK(ferry_barrier(living));
    ferry_comm_destroy(old);
    CHECK_OK(ferry_comm_destroy(living));
    CHECK_OK(ferry_barrier(member->comm));
}

/* This rank exits with the others' tokens, and never returns their results. */
static void exit_between_dispatch_and_combine(struct member *member)
{
    struct batch *masking = &member->masking.batches[0], *strict = &member->strict.batches[0];
    for (int i = 0; i < 2; i++) {
        struct batch *batch = i == 0 ? masking : strict;
        batch_load(batch, full_plan(small_shape, 30), 0);
        batch_dispatch(batch, NULL);
        batch_check(batch);
    }
    meet(BEFORE_SECOND_EXIT, RANKS);
    if (member->masking.id == SECOND_TO_GO) {
        go(member);
        return;
    }
    batch_combine(masking, NULL, 1U << SECOND_TO_GO);
    check_masks(&member->masking, 1U << SECOND_TO_GO);
    replay_step(member, 31, 1U << SECOND_TO_GO);
    check_gone(&member->strict,
               ferry_ep_combine(member->strict.ep, &strict->combine, member->strict.stream.handle),
               SECOND_TO_GO);
    batch_check_failed_combine(strict, 0);
    meet(AT_THE_END, RANKS - 1);
    end(member);
}

static void lose_and_replace(struct rank *rank)
{
    const struct setup setup = setup_for(true);
    struct member member = {
        rank, .comm = make_comm(rank->comm, &setup, rank->id == SPARE ? FERRY_NONE : RANKS - 1 - rank->id)};
    if (member.comm) {
        open_eps(&member);
        step_together(&member, 0);
        meet(BEFORE_FIRST_EXIT, RANKS);
        if (member.masking.id == FIRST_TO_GO) {
            go(&member);
            return;
        }
        go_on_after_the_first_exit(&member);
    }
    replace(&member);
    step_together(&member, 20);
    exit_between_dispatch_and_combine(&member);
}

static void run_with_islands_of(int size)
{
    skip_if_no_rank_may_die();
    arrivals = test_shared_memory(MEETINGS * sizeof(*arrivals));
    island_size = size;
    run_ranks(RANKS + 1, NULL, lose_and_replace);
}

TEST(an_exit_is_an_error_or_else_is_masked_and_a_replacement_joins)
{
    run_with_islands_of(0);
}

TEST(an_exit_and_a_replacement_among_near_and_far_peers)
{
    run_with_islands_of(2);
}
