/* Consuming signals. The semaphore counts arrivals, and the waiters count what they have consumed. */
#ifndef FERRY_DETAIL_SEMAPHORE_H
#define FERRY_DETAIL_SEMAPHORE_H

#include "await.h"
#include "lanes.h"

/* A memory channel has no watch. Its waits and polls keep their words this many after `consumed`. */
enum {
    FERRY_CHECK_WORD = 2,
    FERRY_POLLERS_WORD,
    FERRY_SAMPLE_WORD,
    FERRY_WAITERS_WORDS = FERRY_SAMPLE_WORD + sizeof(struct ferry_sample) / sizeof(ferry_u64)
};

FERRY_FN int ferry_demand_check(ferry_u32 waiter_key, ferry_u64 count)
{
    if (waiter_key != FERRY_PORT_KEY(FERRY_THIS_SIDE))
        return FERRY_ERR_PORT;
    return count > FERRY_MAX_WAIT ? FERRY_ERR_ARGUMENT : FERRY_OK;
}

FERRY_FN int ferry_semaphore_check(const ferry_port *port, ferry_u64 count)
{
    return ferry_demand_check(port->waiter_key, count);
}

/*
 * Consumes `count` of the `arrived` signals, or none. `guess` is an earlier value of `*consumed`. Lanes that
 * want the same count share one compare-and-swap, which serves as many of them as it can. They use the first
 * lane's values, which may be older than the caller's. So false means only that the caller must poll again.
 */
FERRY_FN bool ferry_semaphore_take(ferry_u64 *consumed, ferry_u64 guess, ferry_u64 count, ferry_u64 arrived)
{
    const ferry_lanes group =
        ferry_lanes_alike(ferry_lanes_alike(ferry_lanes_here(), (ferry_u64)consumed), count);
    const ferry_u64 ahead = ferry_lanes_before(group, ferry_lane());
    guess = ferry_lanes_share(group, guess);
    arrived = ferry_lanes_share(group, arrived);
    for (;;) {
        bool served = ferry_reached(arrived, guess + (ahead + 1) * count);
        ferry_u64 takers = ferry_lanes_count(ferry_lanes_where(group, served));
        if (takers == 0)
            return false;
        ferry_u64 found = ahead == 0 ? ferry_cas_gpu(consumed, guess, guess + takers * count) : 0;
        found = ferry_lanes_share(group, found);
        if (found == guess)
            return served;
        guess = found;
    }
}

/*
 * A wait for the very next signal reserves it in advance, so that no atomic stands between seeing the signal
 * and returning. `*consumed` then runs one ahead of the arrivals, which keeps a second reservation out.
 */
struct ferry_demand {
    ferry_u64 goal; /* the arrivals that would serve it */
    bool reserved;
};

FERRY_FN void ferry_semaphore_reserve(ferry_u64 *consumed, struct ferry_demand *demand)
{
    const ferry_u64 found = ferry_cas_gpu(consumed, demand->goal - 1, demand->goal);
    demand->reserved = found + 1 == demand->goal;
    demand->goal = found + 1;
}

/* Works as ferry_source_test() for `count` unconsumed signals. `goal` gets the arrivals that are needed. */
FERRY_FN int ferry_semaphore_test(const ferry_port *port, bool is_poll, ferry_u64 count, ferry_u64 *goal,
                                  ferry_u64 *seen)
{
    *goal = ferry_load_gpu(port->consumed) + count;
    const int status = is_poll ? ferry_source_poll(&port->arrived, port->lookout, *goal, seen)
                               : ferry_source_test(&port->arrived, *goal, seen);
    if (status == FERRY_OK || status == FERRY_AGAIN)
        return status;
    /* A failure tells the caller that none are left, but a reservation may have been undone meanwhile. */
    *goal = ferry_load_gpu(port->consumed) + count;
    return ferry_reached(*seen, *goal) ? FERRY_OK : status;
}

/*
 * The last poll of a wait that gives up. Nobody can consume past a reservation before its signal has arrived,
 * so a reservation that cannot be undone has been met. The poll comes after the undoing, because other
 * waiters may have been told that a signal which came meanwhile was taken.
 */
FERRY_FN int ferry_semaphore_last_poll(const ferry_port *port, ferry_u64 count, struct ferry_demand *demand,
                                       ferry_u64 *seen)
{
    if (demand->reserved && ferry_cas_gpu(port->consumed, demand->goal, demand->goal - 1) != demand->goal) {
        *seen = ferry_source_acquire(&port->arrived);
        return FERRY_OK;
    }
    demand->reserved = false;
    const int status = ferry_semaphore_test(port, false, count, &demand->goal, seen);
    return status == FERRY_AGAIN ? FERRY_ERR_TIMEOUT : status;
}

FERRY_FN int ferry_semaphore_wait(const ferry_port *port, ferry_u64 count, struct ferry_timer *timer)
{
    struct ferry_demand demand = {ferry_load_gpu(port->consumed) + count, false};
    struct ferry_waiter waiter = ferry_waiter_arrive();
    int status = FERRY_OK;
    for (ferry_u64 polls = 1; status == FERRY_OK; polls++) {
        ferry_u64 seen = ferry_waiter_poll(&waiter, &port->arrived, demand.goal, polls);
        if (ferry_check_is_due(polls, FERRY_POLLS_PER_CHECK) && !ferry_reached(seen, demand.goal)) {
            /* Another thread's reservation may have been undone. */
            if (!demand.reserved)
                demand.goal = ferry_load_gpu(port->consumed) + count;
            if (ferry_waiter_gives_up(&waiter, &port->arrived, timer, demand.goal - seen)) {
                status = ferry_semaphore_last_poll(port, count, &demand, &seen);
            } else if (ferry_waiter_assists(&waiter, &port->arrived, timer, &polls)) {
                continue;
            }
        }
        if (ferry_reached(seen, demand.goal)) {
            if (demand.reserved || ferry_semaphore_take(port->consumed, demand.goal - count, count, seen))
                break;
            demand.goal = ferry_load_gpu(port->consumed) + count;
        } else if (status == FERRY_OK && count == 1 && !demand.reserved && seen + 1 == demand.goal) {
            ferry_semaphore_reserve(port->consumed, &demand);
        }
    }
    ferry_waiter_leave(&waiter, &port->arrived);
    return status;
}

#endif
