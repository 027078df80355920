/*
 * The fixture of the collective tests: a rank's coll, with a stream and memory to call it on. It has a
 * communicator of its own, so that one set of processes, which is slow to start on a GPU, can try many
 * settings.
 */
#ifndef FERRY_TEST_COLLECTIVE_FIXTURE_H
#define FERRY_TEST_COLLECTIVE_FIXTURE_H

#include "harness/stream.h"
#include "test/collective/inputs.h"
#include "test/conformance/ranks.h"

enum { ARENA_BYTES = 8 << 20, GUARD_BYTES = 64, GUARD = 0xa5 };

/* Followed by the body of a function that replaces one of the library's, with the linker's --wrap. */
#define WRAPPER(result, name, ...)     \
    result __real_##name(__VA_ARGS__); \
    result __wrap_##name(__VA_ARGS__); \
    result __wrap_##name(__VA_ARGS__)

/* A field that is 0 keeps the suite's default. On a network, that means islands of one rank. */
struct setup {
    int island_size;
    int blocks;
    int nics;
    uint64_t counter_start;
    bool checks_calls, is_reproducible;
    bool has_user_kind; /* for the registered and the plain memory */
    enum memory_kind user_kind;
    int timeout_ms;
};

enum place {
    IN_TEAM,       /* a buffer that ferry_coll_register() made */
    IN_REGISTERED, /* one that it was given */
    IN_PLAIN,
    IN_MIXED, /* the ranks use different ones of the above */
};

struct arena {
    unsigned char *base;
    ferry_team *team;
};

struct fixture {
    const struct rank *rank;
    struct setup setup;
    ferry_comm *comm;
    bool owns_comm;
    ferry_coll *coll;
    ferry_coll_info info;
    bool has_any_multicast; /* in any island */
    int island_size;        /* of all but perhaps the last */
    struct stream stream;
    struct arena arenas[IN_MIXED];
    unsigned char *before, *after; /* images on the host, of ARENA_BYTES each */
    uint64_t seeds;
    unsigned mismatches;
};

/* All that follows is collective unless it says otherwise. */

struct fixture fixture_open(const struct rank *rank, struct setup setup);

/* With a second coll on the same communicator. Close it first. */
struct fixture fixture_open_beside(const struct fixture *other);

/* Fails the case if there were mismatches. */
void fixture_close(struct fixture *fixture);

/* The same once the coll has failed for good, or ranks have gone. Not collective. */
void fixture_abandon(struct fixture *fixture);

/* Ends the coll, failed or not, and makes another. */
void fixture_renew(struct fixture *fixture);

/* Not collective. Prints a mismatch and continues, so that one run shows many. */
__attribute__((format(printf, 2, 3))) void report_mismatch(struct fixture *fixture, const char *format, ...);

/* Not collective. Waits for a call that returned `status`, and returns its final status. */
int fixture_result(const struct fixture *fixture, int status);

/* Not collective. Reports a mismatch unless the status is `wanted` and the last error has `words`, if any. */
void fixture_expect(struct fixture *fixture, const char *what, int status, int wanted, const char *words);

/* This rank's memory in that place, which is made on first use. */
unsigned char *fixture_arena(struct fixture *fixture, enum place place);

/* Data with guards on both sides. It has one offset in its arena, and one in the images. */
struct span {
    unsigned char *start, *data;
    size_t image, data_offset, bytes, room;
    bool is_pageable;
};

/* What a span takes up, whatever its skew. */
size_t span_room(size_t bytes);

/* The data starts `skew` bytes, at most GUARD_BYTES, behind an aligned address. */
struct span span_make(struct fixture *fixture, enum place place, size_t offset, size_t image, size_t skew,
                      size_t bytes);

/* None of these is collective. span_clear() fills the span's `before` image with GUARD, and returns its data.
 */
unsigned char *span_clear(const struct fixture *fixture, const struct span *span);
void span_upload(const struct fixture *fixture, const struct span *span);
void span_download(const struct fixture *fixture, const struct span *span);

/* Reports a mismatch if a byte has changed, other than the `bytes` of data from `first` on. */
void span_check_untouched(struct fixture *fixture, const struct span *span, size_t first, size_t bytes,
                          const char *what);

#endif
