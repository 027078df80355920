/* Waiting for a counter, with a deadline. */
#ifndef FERRY_DETAIL_AWAIT_H
#define FERRY_DETAIL_AWAIT_H

#include "assist.h"
#include "host_reads.h"
#include "wait_record.h"

/* A CPU thread polls this many times before it first yields its core. */
#define FERRY_SPINNING_POLLS 128U

/* A wait polls this many times between two checks of the clock and of the failure word. */
#define FERRY_POLLS_PER_CHECK 64U

/* No copy is overdue sooner, so a shorter wait spares the read over PCIe that would look for one. */
#define FERRY_POLLS_BEFORE_ASSIST (2 * FERRY_POLLS_PER_CHECK)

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
    bool has_direct;         /* the peer has sent direct signals */
    ferry_u32 behind_polls;  /* polls that are left to spend on the `behind` words alone */
    ferry_u64 count, behind; /* as last acquired: the gauge's count, and the sum of those words */
};

FERRY_FN struct ferry_waiter ferry_waiter_arrive(void)
{
    struct ferry_waiter waiter = {false, false, false, 0, 0, 0};
    return waiter;
}

FERRY_FN ferry_u64 ferry_pair_sum(struct ferry_pair pair)
{
    return pair.word[0] + pair.word[1];
}

/* The source's value, given its gauge's `count`. */
FERRY_FN ferry_u64 ferry_source_total(const struct ferry_source *source, ferry_u64 count)
{
    return source->behind ? count + ferry_pair_sum(ferry_acquire_pair_sys(source->behind)) : count;
}

FERRY_FN ferry_u64 ferry_source_acquire(const struct ferry_source *source)
{
    return ferry_source_total(source, ferry_acquire_sys(&source->gauge->count));
}

#if FERRY_WARP_SIZE > 1

/*
 * Hundreds of threads that poll over PCIe starve the very stores that they wait for. So they elect one
 * reader, which polls the gauge and publishes its count in the watch, and the others follow by polling that.
 */
enum ferry_reader { FERRY_READER_NONE, FERRY_READER_ALONE, FERRY_READER_FOLLOWED };

/* Returns a value that the source has reached. The load is relaxed, so the caller must fence after it. */
FERRY_FN ferry_u64 ferry_source_peek(const struct ferry_source *source)
{
    return ferry_load_gpu(&source->watch->value);
}

/*
 * Signals that follow a put, and direct ones, arrive in GPU memory, which is quick to read. While signals
 * come that way, waiters mostly poll there alone. A read in flight over PCIe would delay the fences on this
 * GPU, and so every put. These polls take about 13 us, which is the longest that a bare signal is delayed by
 * them.
 */
#define FERRY_BEHIND_POLLS 40U

FERRY_FN void ferry_waiter_elect(struct ferry_waiter *waiter, struct ferry_watch *watch, ferry_u64 reader)
{
    if (reader != FERRY_READER_FOLLOWED)
        waiter->reads =
            ferry_cas_gpu(&watch->reader, reader, reader + 1) == reader && reader == FERRY_READER_NONE;
    waiter->is_shared |= !waiter->reads;
}

/* Returns the watch's reader. */
FERRY_FN ferry_u64 ferry_waiter_read(struct ferry_waiter *waiter, const struct ferry_source *source,
                                     ferry_u64 *copy)
{
    /* These two loads are in flight together with the read over PCIe, and so cost nothing. */
    *copy = ferry_load_gpu(&source->watch->value);
    const ferry_u64 reader = ferry_load_gpu(&source->watch->reader);
    const struct ferry_gauge gauge = ferry_gauge_acquire(source->gauge);
    waiter->count = gauge.count;
    if (source->behind && (waiter->has_direct || gauge.hint == gauge.count + 1))
        waiter->behind_polls = FERRY_BEHIND_POLLS;
    return reader;
}

FERRY_FN ferry_u64 ferry_waiter_poll(struct ferry_waiter *waiter, const struct ferry_source *source,
                                     ferry_u64 goal, ferry_u64 polls)
{
    if (source->behind && waiter->behind_polls > 0) {
        waiter->behind_polls--;
        waiter->behind = ferry_pair_sum(ferry_acquire_pair_sys(source->behind));
        return waiter->count + waiter->behind;
    }
    struct ferry_pair behind = {{0, 0}};
    ferry_u64 reader, copy = 0;
    if (source->behind)
        behind = ferry_load_pair_sys(source->behind);
    if (waiter->reads)
        reader = ferry_waiter_read(waiter, source, &copy);
    else /* [publish] Pairs with the release below. */
        waiter->count = ferry_watch_acquire(source->watch, &reader);
    waiter->has_direct = behind.word[FERRY_DIRECT_SIGNALS] != 0;
    if (source->behind && ferry_pair_sum(behind) != waiter->behind)
        waiter->behind = ferry_pair_sum(ferry_acquire_pair_sys(source->behind));
    const ferry_u64 value = waiter->count + waiter->behind;

    if (waiter->reads) {
        /* A lone waiter that got just what it asked for skips the release, which would delay its answer. */
        const bool of_use = waiter->is_shared || reader == FERRY_READER_FOLLOWED || waiter->has_direct ||
                            !ferry_reached(goal, value);
        if (waiter->count != copy && of_use)
            ferry_release_gpu(&source->watch->value, waiter->count); /* [publish] */
    } else if (polls == 1 && waiter->has_direct) {
        waiter->behind_polls = FERRY_BEHIND_POLLS;
    } else if (!ferry_reached(value, goal)) {
        ferry_waiter_elect(waiter, source->watch, reader);
    }
    return value;
}

/* A watch's `failure` is this, or else the even time at which a wait on a word last looked for one. */
enum { FERRY_HAS_FAILED = 1 };

FERRY_FN int ferry_waiter_failure(const struct ferry_waiter *waiter, const struct ferry_source *source)
{
    if (!waiter->reads && ferry_load_gpu(&source->watch->failure) != FERRY_HAS_FAILED)
        return FERRY_OK;
    int failure = ferry_source_failure(source);
    if (failure != FERRY_OK)
        ferry_store_gpu(&source->watch->failure, FERRY_HAS_FAILED);
    return failure;
}

/* Of all the threads that wait on words with one failure word, one reads that in this time. */
#define FERRY_CHECK_NS 100000U

/* Returns whether it is the caller's turn, or there is a failure to be read. */
FERRY_FN bool ferry_check_take(ferry_u64 *check)
{
    const ferry_u64 last = ferry_load_gpu(check);
    const ferry_u64 now = ferry_now_ns() & ~(ferry_u64)FERRY_HAS_FAILED;
    return last == FERRY_HAS_FAILED ||
           (now - last >= FERRY_CHECK_NS && ferry_cas_gpu(check, last, now) == last);
}

FERRY_FN void ferry_check_fail(ferry_u64 *check)
{
    ferry_store_gpu(check, FERRY_HAS_FAILED);
}

FERRY_FN ferry_u64 *ferry_check_of(const struct ferry_source *source)
{
    return &source->watch->failure;
}

FERRY_FN ferry_u64 *ferry_pollers_of(const struct ferry_source *source)
{
    return &source->watch->pollers;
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

FERRY_FN bool ferry_check_take(const ferry_u64 *check)
{
    (void)check;
    return true;
}

FERRY_FN void ferry_check_fail(const ferry_u64 *check)
{
    (void)check;
}

FERRY_FN ferry_u64 *ferry_check_of(const struct ferry_source *source)
{
    (void)source;
    return 0;
}

FERRY_FN ferry_u64 *ferry_pollers_of(const struct ferry_source *source)
{
    return ferry_check_of(source);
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

/*
 * For a check at which the wait goes on. If copies are overdue, the reader makes them and returns true. It
 * has then to start its wait again, and meanwhile another waiter reads.
 */
FERRY_FN bool ferry_waiter_assists(struct ferry_waiter *waiter, const struct ferry_source *source,
                                   const struct ferry_timer *timer, ferry_u64 *polls)
{
    if (FERRY_THIS_SIDE != FERRY_SIDE_KERNEL || !waiter->reads || *polls < FERRY_POLLS_BEFORE_ASSIST)
        return false;
    const ferry_u64 queue = ferry_overdue_queue(timer->record.lookout);
    if (FERRY_USUALLY(queue == 0))
        return false;
    ferry_waiter_leave(waiter, source);
    ferry_assist(queue);
    *waiter = ferry_waiter_arrive();
    *polls = FERRY_POLLS_BEFORE_ASSIST - 8; /* more is likely to be overdue */
    return true;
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
 * For calls that do not wait, but that a kernel's threads may all repeat. Returns the source's failure, and
 * leaves its value in `seen`. The thread that reads for the others also looks for overdue copies, unless the
 * source has reached `*goal`.
 */
FERRY_FN int ferry_source_read(const struct ferry_source *source, const struct ferry_lookout *lookout,
                               const ferry_u64 *goal, ferry_u64 *seen)
{
    struct ferry_reading reading = {0, false, true};
    int status = FERRY_OK;
    if (FERRY_WARP_SIZE > 1)
        reading = ferry_sample_read(&source->watch->sample, &source->gauge->count, source->failure);
    if (!reading.is_valid) {
        /* What arrived just ahead of the failure still counts. */
        status = ferry_source_failure(source);
        reading.count = ferry_acquire_sys(&source->gauge->count);
    }
    *seen = ferry_source_total(source, reading.count);
    if (reading.is_own && !(goal && ferry_reached(*seen, *goal)))
        ferry_assist_sometimes(lookout);
    return status;
}

/* Works as ferry_source_test(), for such calls. */
FERRY_FN int ferry_source_poll(const struct ferry_source *source, const struct ferry_lookout *lookout,
                               ferry_u64 goal, ferry_u64 *seen)
{
    const int failure = ferry_source_read(source, lookout, &goal, seen);
    return ferry_reached(*seen, goal) ? FERRY_OK : failure == FERRY_OK ? FERRY_AGAIN : failure;
}

/* A FIFO's tail or a channel's tickets, such that the compiler drops the code for `behind` words. */
FERRY_FN struct ferry_source ferry_gauge_source(const struct ferry_source *source)
{
    const struct ferry_source plain = {source->gauge, 0, source->failure, source->watch};
    return plain;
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
        if (!ferry_check_is_due(polls, FERRY_POLLS_PER_CHECK))
            continue;
        if (ferry_waiter_gives_up(&waiter, source, timer, goal - *seen)) {
            status = ferry_source_test(source, goal, seen);
            break;
        }
        ferry_waiter_assists(&waiter, source, timer, &polls);
    }
    ferry_waiter_leave(&waiter, source);
    return status == FERRY_AGAIN ? FERRY_ERR_TIMEOUT : status;
}

/* A wait on a plain word polls this many times between two checks. */
#define FERRY_WORD_POLLS_PER_CHECK 256U

/*
 * Pauses between two polls. Returns FERRY_OK, or the status that ends the wait unless one more poll succeeds.
 * `check` is a word in the waiters' own memory, by which they take turns at reading `failure`.
 */
FERRY_FN int ferry_between_polls(ferry_u64 polls, const ferry_u64 *failure, ferry_u64 *check,
                                 struct ferry_pace *pace, struct ferry_timer *timer, ferry_u64 missing)
{
    ferry_relax(polls);
    if (!ferry_pace_pause(pace) && !ferry_check_is_due(polls, FERRY_WORD_POLLS_PER_CHECK))
        return FERRY_OK;
    const bool has_turn = ferry_check_take(check);
    const bool has_expired = ferry_timer_expired(timer, has_turn, missing);
    if (!has_turn && !has_expired)
        return FERRY_OK;
    const int status = (int)ferry_acquire_sys(failure); /* [failure] */
    if (status != FERRY_OK)
        ferry_check_fail(check);
    if (status == FERRY_OK && !has_expired)
        ferry_assist(ferry_overdue_queue(timer->record.lookout));
    ferry_pace_resume(pace);
    return status == FERRY_OK && has_expired ? FERRY_ERR_TIMEOUT : status;
}

/* An acquire empties the SM's L1 cache, which slows its other threads. So a long wait acquires only at its
 * end. */
FERRY_FN bool ferry_word_poll(const ferry_u64 *word, ferry_u64 goal, ferry_u64 polls, ferry_u64 *seen)
{
    if (FERRY_WARP_SIZE > 1 && polls > FERRY_POLLS_PER_CHECK &&
        !ferry_reached(*seen = ferry_load_sys(word), goal))
        return false;
    return ferry_reached(*seen = ferry_acquire_sys(word), goal);
}

/*
 * Works as ferry_await() for a word anywhere, which each waiter polls itself. `pollers` is as in a
 * ferry_pace. The acquire pairs with [add].
 */
FERRY_FN int ferry_await_word(const ferry_u64 *word, ferry_u64 goal, const ferry_u64 *failure,
                              ferry_u64 *check, ferry_u64 *pollers, struct ferry_timer *timer,
                              ferry_u64 *seen)
{
    struct ferry_pace pace = ferry_pace_of(pollers);
    int status = FERRY_OK;
    for (ferry_u64 polls = 1; !ferry_word_poll(word, goal, polls, seen) && status == FERRY_OK; polls++)
        status = ferry_between_polls(polls, failure, check, &pace, timer, goal - *seen);
    ferry_pace_leave(&pace);
    return ferry_reached(*seen, goal) ? FERRY_OK : status;
}

#endif
