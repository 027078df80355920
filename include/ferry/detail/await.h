/* Waiting for a counter, with a deadline. */
#ifndef FERRY_DETAIL_AWAIT_H
#define FERRY_DETAIL_AWAIT_H

#include "wait_record.h"

/* A CPU thread polls this many times before it first yields its core. */
#define FERRY_SPINNING_POLLS 128U

/* A wait polls this many times between two checks of the clock and of the failure word. */
#define FERRY_POLLS_PER_CHECK 32U

/* A CPU thread that has begun to yield may lose its core for milliseconds, so it checks at every poll. */
FERRY_FN bool ferry_check_is_due(ferry_u64 polls, ferry_u32 period)
{
#if FERRY_WARP_SIZE == 1
    if (polls >= FERRY_SPINNING_POLLS)
        return true;
#endif
    return polls % period == 0;
}

/* The clock is first read at the first check, so a short wait never pays for it. */
struct ferry_timer {
    ferry_u64 timeout_ns;
    ferry_u64 started_ns;
    struct ferry_wait_record record;
};

FERRY_FN struct ferry_timer ferry_timer_of(ferry_u64 timeout_ns, struct ferry_lookout *lookout,
                                           const ferry_u64 *failure, enum ferry_awaited kind)
{
    const struct ferry_timer timer = {timeout_ns, 0, {lookout, failure, kind, 0}};
    return timer;
}

FERRY_FN struct ferry_timer ferry_port_timer(const ferry_port *port, ferry_u64 timeout_ns,
                                             enum ferry_awaited kind)
{
    return ferry_timer_of(timeout_ns, port->lookout, port->arrived.failure, kind);
}

/* Returns whether the timeout has passed. If it `records`, a long wait also writes its wait record. */
FERRY_FN bool ferry_timer_expired(struct ferry_timer *timer, bool records, ferry_u64 missing)
{
    ferry_u64 now = ferry_now_ns();
    /* The GPU's clock can be set back. */
    if (timer->started_ns == 0 || now < timer->started_ns)
        timer->started_ns = now;
    if (records)
        ferry_wait_record_write(&timer->record, missing, now - timer->started_ns, now);
    return now - timer->started_ns >= timer->timeout_ns;
}

/* [failure] Pairs with the proxy's release of the failure word: the gauge's last value is visible. */
FERRY_FN int ferry_source_failure(const struct ferry_source *source)
{
    return (int)ferry_acquire_sys(source->failure);
}

/* One thread's part in a wait that others may share. */
struct ferry_waiter {
    bool reads;
    bool is_shared;
    ferry_u32 behind_polls; /* polls that are left to spend on the `behind` word alone */
    ferry_u64 behind;       /* as last acquired */
    struct ferry_gauge gauge;
};

FERRY_FN struct ferry_waiter ferry_waiter_arrive(void)
{
    struct ferry_waiter waiter = {false, false, 0, 0, {0, 0}};
    return waiter;
}

FERRY_FN ferry_u64 ferry_source_acquire(const struct ferry_source *source)
{
    ferry_u64 count = ferry_acquire_sys(&source->gauge->count);
    return source->behind ? count + ferry_acquire_sys(source->behind) : count;
}

#if FERRY_WARP_SIZE > 1

/*
 * Hundreds of threads that poll over PCIe starve the very stores that they wait for. So they elect one
 * reader, which polls the gauge and publishes its value in the watch, and the others follow by polling that.
 */
enum ferry_reader { FERRY_READER_NONE, FERRY_READER_ALONE, FERRY_READER_FOLLOWED };

/* Returns a value that the source has reached. The load is relaxed, so the caller must fence after it. */
FERRY_FN ferry_u64 ferry_source_peek(const struct ferry_source *source)
{
    return ferry_load_gpu(&source->watch->value);
}

FERRY_FN ferry_u64 ferry_waiter_follow(struct ferry_waiter *waiter, struct ferry_watch *watch, ferry_u64 goal)
{
    ferry_u64 reader;
    /* [publish] Pairs with the release in ferry_waiter_read(). */
    const ferry_u64 value = ferry_watch_acquire(watch, &reader);
    if (ferry_reached(value, goal))
        return value;
    if (reader != FERRY_READER_FOLLOWED)
        waiter->reads =
            ferry_cas_gpu(&watch->reader, reader, reader + 1) == reader && reader == FERRY_READER_NONE;
    waiter->is_shared |= !waiter->reads;
    return value;
}

/* These take about 8 us, which is the longest that a bare signal is delayed after one that came with data. */
#define FERRY_BEHIND_POLLS 24U

/*
 * A signal that follows a put arrives in GPU memory, in the `behind` word, which is quick to read. While
 * signals come that way, the reader mostly polls that word alone. A read in flight over PCIe would delay the
 * fences in this GPU's streams, and so every put.
 */
FERRY_FN ferry_u64 ferry_waiter_measure(struct ferry_waiter *waiter, const struct ferry_source *source)
{
    if (!source->behind)
        return ferry_acquire_sys(&source->gauge->count);
    if (waiter->behind_polls > 0) {
        waiter->behind = ferry_acquire_sys(source->behind);
        waiter->behind_polls--;
    } else {
        const ferry_u64 behind_now = ferry_load_sys(source->behind);
        waiter->gauge = ferry_gauge_acquire(source->gauge);
        if (behind_now != waiter->behind)
            waiter->behind = ferry_acquire_sys(source->behind);
        waiter->behind_polls = waiter->gauge.hint == waiter->gauge.count + 1 ? FERRY_BEHIND_POLLS : 0;
    }
    return waiter->gauge.count + waiter->behind;
}

FERRY_FN ferry_u64 ferry_waiter_read(struct ferry_waiter *waiter, const struct ferry_source *source,
                                     ferry_u64 goal)
{
    /* These two loads are in flight together with the read over PCIe, and so cost nothing. */
    ferry_u64 copy = ferry_load_gpu(&source->watch->value);
    ferry_u64 reader = ferry_load_gpu(&source->watch->reader);
    ferry_u64 value = ferry_waiter_measure(waiter, source);
    /* A lone waiter that got just what it asked for skips the release, which would delay its answer. */
    bool of_use = waiter->is_shared || reader == FERRY_READER_FOLLOWED || !ferry_reached(goal, value);
    if (value != copy && of_use)
        ferry_release_gpu(&source->watch->value, value); /* [publish] */
    return value;
}

FERRY_FN ferry_u64 ferry_waiter_poll(struct ferry_waiter *waiter, const struct ferry_source *source,
                                     ferry_u64 goal, ferry_u64 polls)
{
    (void)polls;
    return waiter->reads ? ferry_waiter_read(waiter, source, goal)
                         : ferry_waiter_follow(waiter, source->watch, goal);
}

FERRY_FN int ferry_waiter_failure(const struct ferry_waiter *waiter, const struct ferry_source *source)
{
    if (!waiter->reads && ferry_load_gpu(&source->watch->failure) == 0)
        return FERRY_OK;
    int failure = ferry_source_failure(source);
    if (failure != FERRY_OK)
        ferry_cas_gpu(&source->watch->failure, 0, 1);
    return failure;
}

/* Relaxed is enough: any value that the copy has held is a true lower bound, whoever stores it last. */
FERRY_FN void ferry_waiter_leave(const struct ferry_waiter *waiter, const struct ferry_source *source)
{
    if (waiter->reads)
        ferry_store_gpu(&source->watch->reader, FERRY_READER_NONE);
}

#else /* CPU caches already give each waiter a copy. */

FERRY_FN ferry_u64 ferry_source_peek(const struct ferry_source *source)
{
    return ferry_source_acquire(source);
}

FERRY_FN ferry_u64 ferry_waiter_poll(struct ferry_waiter *waiter, const struct ferry_source *source,
                                     ferry_u64 goal, ferry_u64 polls)
{
    (void)goal;
    waiter->reads = true;
    if (polls > 1)
        ferry_relax(polls);
    return ferry_source_acquire(source);
}

FERRY_FN int ferry_waiter_failure(const struct ferry_waiter *waiter, const struct ferry_source *source)
{
    (void)waiter;
    return ferry_source_failure(source);
}

FERRY_FN void ferry_waiter_leave(const struct ferry_waiter *waiter, const struct ferry_source *source)
{
    (void)waiter;
    (void)source;
}

#endif

FERRY_FN bool ferry_waiter_gives_up(const struct ferry_waiter *waiter, const struct ferry_source *source,
                                    struct ferry_timer *timer, ferry_u64 missing)
{
    return ferry_waiter_failure(waiter, source) != FERRY_OK ||
           ferry_timer_expired(timer, waiter->reads, missing);
}

/* Returns FERRY_OK if the source has reached `goal` by now, else its failure, or else FERRY_AGAIN. */
FERRY_FN int ferry_source_test(const struct ferry_source *source, ferry_u64 goal, ferry_u64 *seen)
{
    *seen = ferry_source_acquire(source);
    if (ferry_reached(*seen, goal))
        return FERRY_OK;
    int failure = ferry_source_failure(source);
    if (failure == FERRY_OK)
        return FERRY_AGAIN;
    /* What arrived just ahead of the failure still counts. */
    *seen = ferry_source_acquire(source);
    return ferry_reached(*seen, goal) ? FERRY_OK : failure;
}

/*
 * Waits until the gauge reaches `goal`, and leaves its last value in `seen`. The acquire on the gauge pairs
 * with [slot-free] for a FIFO's tail, [ticket] for a flush and [signal] for a semaphore.
 */
FERRY_FN int ferry_await(const struct ferry_source *source, ferry_u64 goal, struct ferry_timer *timer,
                         ferry_u64 *seen)
{
    struct ferry_waiter waiter = ferry_waiter_arrive();
    int status = FERRY_OK;
    for (ferry_u64 polls = 1;; polls++) {
        *seen = ferry_waiter_poll(&waiter, source, goal, polls);
        if (ferry_reached(*seen, goal))
            break;
        if (ferry_check_is_due(polls, FERRY_POLLS_PER_CHECK) &&
            ferry_waiter_gives_up(&waiter, source, timer, goal - *seen)) {
            status = ferry_source_test(source, goal, seen);
            break;
        }
    }
    ferry_waiter_leave(&waiter, source);
    return status == FERRY_AGAIN ? FERRY_ERR_TIMEOUT : status;
}

/* A wait on a plain word polls this many times between two checks, each of which is a read over PCIe. */
#define FERRY_WORD_POLLS_PER_CHECK 256U

/*
 * Pauses between two polls. Returns FERRY_OK, or the status that ends the wait unless one more poll succeeds.
 */
FERRY_FN int ferry_between_polls(ferry_u64 polls, const ferry_u64 *failure, struct ferry_timer *timer,
                                 ferry_u64 missing)
{
    ferry_relax(polls);
    if (!ferry_check_is_due(polls, FERRY_WORD_POLLS_PER_CHECK))
        return FERRY_OK;
    const int status = (int)ferry_acquire_sys(failure); /* [failure] */
    return status == FERRY_OK && ferry_timer_expired(timer, true, missing) ? FERRY_ERR_TIMEOUT : status;
}

/*
 * Works as ferry_await() for a word anywhere, which each waiter polls itself. The acquire pairs with [add].
 */
FERRY_FN int ferry_await_word(const ferry_u64 *word, ferry_u64 goal, const ferry_u64 *failure,
                              struct ferry_timer *timer, ferry_u64 *seen)
{
    int status = FERRY_OK;
    for (ferry_u64 polls = 1;; polls++) {
        *seen = ferry_acquire_sys(word);
        if (ferry_reached(*seen, goal))
            return FERRY_OK;
        if (status != FERRY_OK)
            return status;
        status = ferry_between_polls(polls, failure, timer, goal - *seen);
    }
}

#endif
