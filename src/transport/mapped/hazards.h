/*
 * What the entries of a batch write and read. They have no order, so what follows a fence can join it only if
 * it stays clear of all before that fence.
 */
#ifndef FERRY_TRANSPORT_MAPPED_HAZARDS_H
#define FERRY_TRANSPORT_MAPPED_HAZARDS_H

#include "device/copy_launch.h"

struct ferry_span {
    uint64_t begin, end;
};

struct ferry_access {
    struct ferry_span write, read;
};

enum { FERRY_FILTER_WORDS = 1024 };

struct ferry_hazards {
    unsigned count;
    unsigned fenced; /* so many of them come before a signal or flush */
    struct ferry_access accesses[FERRY_BATCH_ENTRIES + 1];

    /* Bloom filters of the granules of the first `filtered`, which spare most entries the comparisons. */
    unsigned filtered, granule_shift;
    bool has_wide_span; /* which is not in them */
    uint64_t written[FERRY_FILTER_WORDS], touched[FERRY_FILTER_WORDS];
};

static inline void ferry_hazards_clear(struct ferry_hazards *hazards)
{
    hazards->count = hazards->fenced = hazards->filtered = 0;
}

static inline void ferry_hazards_add(struct ferry_hazards *hazards, struct ferry_access access)
{
    hazards->accesses[hazards->count++] = access;
}

static inline void ferry_hazards_fence(struct ferry_hazards *hazards)
{
    hazards->fenced = hazards->count;
}

/* Whether it has to wait for what is fenced. Behind a long batch, a doubt is enough. */
bool ferry_hazards_forbid(struct ferry_hazards *hazards, const struct ferry_access *access);

#endif
