/*
 * The peer's addresses that a link's writes in flight go to. A NIC may place writes in any order, so one that
 * follows a signal or flush has to wait if it overlaps one from before that.
 */
#ifndef FERRY_TRANSPORT_NET_VERBS_RANGES_H
#define FERRY_TRANSPORT_NET_VERBS_RANGES_H

#include <stdbool.h>
#include <stdint.h>

enum { FERRY_VERBS_RANGES = 32 };

struct ferry_verbs_range {
    uint64_t begin, end;
    uint64_t chain; /* the number of the last chain that writes there */
};

struct ferry_verbs_ranges {
    uint64_t first, fenced, end; /* positions in the ring; those before `fenced` precede a signal or flush */
    struct ferry_verbs_range ring[FERRY_VERBS_RANGES];
};

static inline void ferry_verbs_range_cover(struct ferry_verbs_range *range, uint64_t begin, uint64_t end)
{
    range->begin = begin < range->begin ? begin : range->begin;
    range->end = end > range->end ? end : range->end;
}

/* In a full ring the newest range grows, which at worst makes a write wait that need not. */
static inline void ferry_verbs_ranges_add(struct ferry_verbs_ranges *ranges, struct ferry_verbs_range range)
{
    if (ranges->end - ranges->first == FERRY_VERBS_RANGES) {
        const struct ferry_verbs_range *newest = &ranges->ring[--ranges->end % FERRY_VERBS_RANGES];
        ferry_verbs_range_cover(&range, newest->begin, newest->end);
    }
    ranges->ring[ranges->end++ % FERRY_VERBS_RANGES] = range;
}

static inline void ferry_verbs_ranges_fence(struct ferry_verbs_ranges *ranges)
{
    ranges->fenced = ranges->end;
}

/* Whether it overlaps one that is fenced. */
static inline bool ferry_verbs_ranges_overlap(const struct ferry_verbs_ranges *ranges,
                                              struct ferry_verbs_range range)
{
    for (uint64_t i = ranges->first; i < ranges->fenced; i++) {
        const struct ferry_verbs_range *earlier = &ranges->ring[i % FERRY_VERBS_RANGES];
        if (range.begin < earlier->end && earlier->begin < range.end)
            return true;
    }
    return false;
}

static inline void ferry_verbs_ranges_retire(struct ferry_verbs_ranges *ranges, uint64_t chains_done)
{
    while (ranges->first < ranges->end &&
           ranges->ring[ranges->first % FERRY_VERBS_RANGES].chain < chains_done)
        ranges->first++;
}

static inline void ferry_verbs_ranges_clear(struct ferry_verbs_ranges *ranges)
{
    ranges->first = ranges->end;
}

#endif
