#include "transport/mapped/hazards.h"

#include <string.h>

/* Below the first, comparing is quicker than filtering. Above the second, a launch is quicker than that. */
enum { FEWEST_FILTERED = 16, MOST_COMPARED = FERRY_LONG_LAUNCH };

enum { MOST_GRANULES = 16 };

/* ---- The filters ---- */

struct granules {
    uint64_t first, end;
};

static struct granules granules_of(const struct ferry_hazards *hazards, struct ferry_span span)
{
    if (span.begin == span.end)
        return (struct granules){0, 0};
    return (struct granules){span.begin >> hazards->granule_shift,
                             ((span.end - 1) >> hazards->granule_shift) + 1};
}

static bool is_wide(struct granules granules)
{
    return granules.end - granules.first > MOST_GRANULES;
}

/* Four bits of one word. */
struct key {
    uint64_t word, bits;
};

static struct key key_of(uint64_t granule)
{
    const uint64_t hash = granule * 0x9e3779b97f4a7c15;
    const uint64_t one = 1;
    return (struct key){(hash >> 32) * FERRY_FILTER_WORDS >> 32,
                        one << (hash >> 48 & 63) | one << (hash >> 42 & 63) | one << (hash >> 36 & 63) |
                            one << (hash >> 30 & 63)};
}

static void enter(struct ferry_hazards *hazards, struct ferry_span span, bool is_write)
{
    const struct granules granules = granules_of(hazards, span);
    hazards->has_wide_span |= is_wide(granules);
    for (uint64_t granule = granules.first; granule < granules.end && !hazards->has_wide_span; granule++) {
        const struct key key = key_of(granule);
        hazards->touched[key.word] |= key.bits;
        if (is_write)
            hazards->written[key.word] |= key.bits;
    }
}

static bool may_hold(const struct ferry_hazards *hazards, const uint64_t *filter, struct ferry_span span)
{
    const struct granules granules = granules_of(hazards, span);
    bool may = hazards->has_wide_span || is_wide(granules);
    for (uint64_t granule = granules.first; granule < granules.end && !may; granule++) {
        const struct key key = key_of(granule);
        may = (filter[key.word] & key.bits) == key.bits;
    }
    return may;
}

/* Entries tend to be alike. The first takes up to 9 granules, and shares none if its alignment allows. */
static void start_filters(struct ferry_hazards *hazards)
{
    const struct ferry_span first = hazards->accesses[0].write;
    const int aligned = __builtin_ctzll(first.begin | first.end);
    const int quarter = 61 - __builtin_clzll(first.end - first.begin);
    hazards->granule_shift = (unsigned)(aligned > quarter ? aligned : quarter);
    hazards->has_wide_span = false;
    memset(hazards->written, 0, sizeof(hazards->written));
    memset(hazards->touched, 0, sizeof(hazards->touched));
}

static bool may_overlap(struct ferry_hazards *hazards, const struct ferry_access *access)
{
    if (hazards->filtered == 0)
        start_filters(hazards);
    for (; hazards->filtered < hazards->fenced; hazards->filtered++) {
        enter(hazards, hazards->accesses[hazards->filtered].write, true);
        enter(hazards, hazards->accesses[hazards->filtered].read, false);
    }
    return may_hold(hazards, hazards->touched, access->write) ||
           may_hold(hazards, hazards->written, access->read);
}

/* ---- Comparing ---- */

/* 0 or 1, with no branch to mispredict. */
static int overlap(struct ferry_span a, struct ferry_span b)
{
    return (a.begin < b.end) & (b.begin < a.end);
}

static bool overlaps(const struct ferry_hazards *hazards, const struct ferry_access *access)
{
    int any = 0;
    for (const struct ferry_access *earlier = hazards->accesses;
         earlier < hazards->accesses + hazards->fenced; earlier++)
        any |= overlap(access->write, earlier->write) | overlap(access->write, earlier->read) |
               overlap(access->read, earlier->write);
    return any;
}

bool ferry_hazards_forbid(struct ferry_hazards *hazards, const struct ferry_access *access)
{
    if (hazards->fenced >= FEWEST_FILTERED && !may_overlap(hazards, access))
        return false;
    return hazards->fenced > MOST_COMPARED || overlaps(hazards, access);
}
