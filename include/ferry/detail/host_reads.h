/*
 * Keeps a kernel's threads from crowding PCIe, where their reads would starve the stores that they wait for.
 * Calls that poll share their reads, and waits on a word of the caller's pause between theirs.
 */
#ifndef FERRY_DETAIL_HOST_READS_H
#define FERRY_DETAIL_HOST_READS_H

#include "lanes.h"

/* ---- Sharing a read ---- */

/* No thread waits for another's read for longer than this many polls. It reads for itself instead. */
#define FERRY_SAMPLE_POLLS 1024U

struct ferry_reading {
    ferry_u64 count;
    bool is_valid; /* if not, the caller must read for itself: there may be a failure */
    bool is_own;   /* the caller has made it */
};

/* For the thread that has made the round odd. All three loads are in flight together. */
FERRY_FN struct ferry_reading ferry_sample_renew(struct ferry_sample *sample, const ferry_u64 *counter,
                                                 const ferry_u64 *failure)
{
    const ferry_u64 before = ferry_load_gpu(&sample->count);
    const ferry_u64 status = ferry_load_sys(failure);
    const struct ferry_reading reading = {ferry_acquire_sys(counter), status == 0, true};
    if (reading.count == before && reading.is_valid) {
        ferry_count_gpu(&sample->round, 1);
        return reading;
    }
    ferry_store_gpu(&sample->failure, status);
    ferry_release_gpu(&sample->count, reading.count); /* [sample] */
    ferry_add_release_gpu(&sample->round, 1);         /* [round] */
    return reading;
}

/* A round that is under way may have read before what the caller knows of, so only the next one serves. */
FERRY_FN struct ferry_reading ferry_sample_await(struct ferry_sample *sample, const ferry_u64 *counter,
                                                 const ferry_u64 *failure)
{
    struct ferry_reading reading = {0, false, false};
    ferry_u32 round = (ferry_u32)ferry_or_gpu(&sample->round, 1);
    const ferry_u32 first = round;
    FERRY_NO_UNROLL
    for (ferry_u32 polls = 0; round % 2 != 0; polls++) {
        if (polls == FERRY_SAMPLE_POLLS)
            return reading;
        round = (ferry_u32)ferry_acquire_gpu(&sample->round); /* [round] */
        if (round - first >= 3) {
            reading.is_valid = ferry_load_gpu(&sample->failure) == 0;
            reading.count = ferry_acquire_gpu(&sample->count); /* [sample] */
            return reading;
        }
        if (round % 2 == 0)
            round = (ferry_u32)ferry_or_gpu(&sample->round, 1);
    }
    return ferry_sample_renew(sample, counter, failure);
}

/* Acquires a value that `counter` has held during this call. Of all callers, one at a time reads the words.
 */
FERRY_FN struct ferry_reading ferry_sample_read(struct ferry_sample *sample, const ferry_u64 *counter,
                                                const ferry_u64 *failure)
{
    struct ferry_reading reading = {0, false, false};
    const ferry_lanes lanes = ferry_lanes_alike(ferry_lanes_here(), (ferry_u64)sample);
    ferry_lanes_sync(lanes);
    if (ferry_lane() == ferry_lanes_first(lanes))
        reading = ferry_sample_await(sample, counter, failure);
    reading.count = ferry_lanes_share(lanes, reading.count);
    reading.is_valid = ferry_lanes_where(lanes, reading.is_valid) != 0;
    return reading;
}

/* ---- Backing off ---- */

/* Only its time shows where a word lies. GPU memory answers in a third of this, and PCIe takes longer. */
#define FERRY_SLOW_POLL_CYCLES 1500U

/* A warp pauses this long, about 4 us, for each other warp that polls slowly. */
#define FERRY_CYCLES_PER_POLLER 8192U
#define FERRY_MOST_POLLERS 1024U

struct ferry_pace {
    ferry_u64 *pollers;     /* counts the warps; NULL if the word is known to be in the waiters' own memory */
    ferry_u32 polled, fast; /* when the last poll began, and when the last quick one ended */
    ferry_u32 seen;         /* of `pollers` */
    bool is_counted;
};

FERRY_FN struct ferry_pace ferry_pace_of(ferry_u64 *pollers)
{
    const ferry_u32 now = FERRY_WARP_SIZE > 1 && pollers ? ferry_cycles() : 0;
    const struct ferry_pace pace = {FERRY_WARP_SIZE > 1 ? pollers : 0, now, now, 0, false};
    return pace;
}

/* After anything slow that was not a poll. The load is in flight together with the next poll. */
FERRY_FN void ferry_pace_resume(struct ferry_pace *pace)
{
    if (!pace->pollers)
        return;
    pace->polled = ferry_cycles();
    pace->seen = (ferry_u32)ferry_load_gpu(pace->pollers);
}

/*
 * After a poll in vain. Returns whether it has paused, which a lone warp never does. A pause is at most half
 * as long as the polls have been slow. It ends when another warp leaves, which may have had the same word.
 */
FERRY_FN bool ferry_pace_pause(struct ferry_pace *pace)
{
    if (!pace->pollers)
        return false;
    const ferry_u32 now = ferry_cycles();
    if (FERRY_USUALLY(now - pace->polled < FERRY_SLOW_POLL_CYCLES)) {
        pace->polled = pace->fast = now;
        return false;
    }
    if (ferry_lanes_first(ferry_lanes_here()) == ferry_lane() && !pace->is_counted) {
        ferry_count_gpu(pace->pollers, 1);
        pace->is_counted = true;
    }
    const bool pauses = pace->seen > 1;
    if (pauses) {
        const ferry_u32 others = pace->seen < FERRY_MOST_POLLERS ? pace->seen - 1 : FERRY_MOST_POLLERS;
        FERRY_NO_UNROLL
        for (ferry_u32 paused = 0; paused < others * FERRY_CYCLES_PER_POLLER &&
                                   paused < (now - pace->fast) / 2 &&
                                   ferry_load_gpu(pace->pollers) >= pace->seen;)
            paused = ferry_cycles() - now;
    }
    ferry_pace_resume(pace);
    return pauses;
}

FERRY_FN void ferry_pace_leave(const struct ferry_pace *pace)
{
    if (pace->is_counted)
        ferry_count_gpu(pace->pollers, (ferry_u64)-1);
}

#endif
