/*
 * A rank dies within a start, a split or a shrink, before each of its sends in turn. The survivors must
 * agree, although each destroys what it has made and exits as soon as its own call has returned.
 */
#include <stdatomic.h>

#include "test/startup/send_hook.h"

enum { RANKS = 4, LAST_SENDS = 2 * (RANKS - 1) /* of rank 0: two results to each other rank */ };

static struct results {
    atomic_uint dead; /* a bit for each rank */
    int statuses[RANKS];
    unsigned members[RANKS]; /* of what each has made, by their ranks in the job */
} * results;

static enum call { START, SPLIT, SHRINK } call;

/* The second victim counts only its sends after the first has died. */
static struct victim {
    int rank, sends;
} victims[2];

static int own_rank;

static void die_when_due(void)
{
    struct victim *victim = &victims[own_rank != victims[0].rank];
    if ((victim != victims && results->dead == 0) || victim->sends-- > 0)
        return;
    test_sleep_ms(10); /* lets the ranks that need nothing more from this one return and exit */
    results->dead |= 1U << own_rank;
    _exit(0);
}

static int colour_of(int rank)
{
    return call == SPLIT && rank == RANKS - 1;
}

static void make_and_leave(int rank)
{
    ferry_comm *parent = call == START ? NULL : job_join(rank);
    ferry_comm *made = NULL;
    job_sync();
    own_rank = rank;
    before_send = rank == victims[0].rank || rank == victims[1].rank ? die_when_due : NULL;
    results->statuses[rank] =
        call == START   ? ferry_comm_create_allgather(job_allgather, &rank, rank, RANKS, NULL, &made)
        : call == SPLIT ? ferry_comm_split(parent, colour_of(rank), 0, NULL, &made)
                        : ferry_comm_shrink(parent, NULL, 0, NULL, &made);
    before_send = NULL;
    for (int member = 0; made && member < ferry_comm_size(made); member++) {
        ferry_rank_info info;
        CHECK_OK(ferry_rank_query(made, member, &info));
        results->members[rank] |= 1U << (parent ? info.parent_rank : member);
    }
    CHECK_OK(ferry_comm_destroy(made));
    CHECK_OK(ferry_comm_destroy(parent));
}

/* Returns the ranks that have died. */
static unsigned run(struct victim first, struct victim second)
{
    results = results ? results : test_shared_memory(sizeof(*results));
    memset(results, 0, sizeof(*results));
    victims[0] = first;
    victims[1] = second;
    job_run_processes(RANKS, make_and_leave);
    for (int rank = 0; rank < RANKS; rank++) {
        const int status = results->statuses[rank];
        if (results->dead >> rank & 1)
            continue;
        CHECK(status == FERRY_OK || (call != SHRINK && results->dead != 0 && status != FERRY_ERR_TIMEOUT));
        for (int other = 0; other < rank; other++)
            if (!(results->dead >> other & 1) && colour_of(other) == colour_of(rank) &&
                results->members[other] != results->members[rank])
                test_fail(__FILE__, __LINE__,
                          "ranks %d and %d have %#x and %#x after rank %d died at send %d", other, rank,
                          results->members[other], results->members[rank], first.rank, first.sends);
    }
    return results->dead;
}

/* Returns how many sends it made when it survived. */
static int kill_at_each_send(int rank)
{
    int sends = 0;
    while (run((struct victim){rank, sends}, (struct victim){FERRY_NONE, 0}) != 0)
        sends++;
    CHECK(sends >= 2);
    return sends;
}

static void sweep(enum call chosen)
{
    call = chosen;
    kill_at_each_send(0);
    kill_at_each_send(1);
}

TEST(the_survivors_of_a_start_all_succeed_or_all_fail)
{
    sweep(START);
}

STRESS;
TEST(the_survivors_of_one_colour_of_a_split_all_succeed_or_all_fail)
{
    sweep(SPLIT);
}

TEST(the_survivors_of_a_shrink_all_get_the_same_list)
{
    sweep(SHRINK);
}

STRESS;
TEST(the_survivors_agree_even_if_the_rank_that_takes_over_from_rank_0_dies_too)
{
    call = START;
    const int all_sends = kill_at_each_send(0);
    for (int first = all_sends > LAST_SENDS ? all_sends - LAST_SENDS : 0; first < all_sends; first++)
        for (int second = 0; run((struct victim){0, first}, (struct victim){1, second}) == 3;)
            second++;
}
