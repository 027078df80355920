/* Helpers for cases that repeatedly run two ranks as threads on a mock NIC. */
#ifndef FERRY_TEST_PAIR_H
#define FERRY_TEST_PAIR_H

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "test/conformance/ranks.h"

static inline void set(const char *name, const char *value)
{
    CHECK(setenv(name, value, 1) == 0);
}

struct pair {
    const ferry_options *options;
    void (*body)(struct rank *);
};

static inline void *be_rank_0(void *argument)
{
    const struct pair *pair = argument;
    run_ranks(2, pair->options, pair->body);
    return NULL;
}

/* On a new thread, because the fixture lets a thread be a rank only once. */
static inline void run_pair_with(const ferry_options *options, void (*body)(struct rank *))
{
    pthread_t thread;
    struct pair pair = {options, body};
    CHECK(pthread_create(&thread, NULL, be_rank_0, &pair) == 0 && pthread_join(thread, NULL) == 0);
}

static inline void run_pair(void (*body)(struct rank *))
{
    run_pair_with(NULL, body);
}

#define CHECK_HAS(text, words) \
    (strstr(text, words) ? (void)0 : test_fail(__FILE__, __LINE__, "\"%s\" lacks \"%s\"", text, words))

/* A put and a get each way. */
static inline void exchange(struct rank *rank, ferry_channel *channel, struct buffer data, size_t half)
{
    fill(data.base, half, 1 + (uint64_t)rank->id);
    barrier(rank);
    CHECK_OK(DO(channel, PUT_SIGNAL, data.ref, data.ref, .to_offset = half, .bytes = half));
    CHECK_OK(DO(channel, WAIT, .value = 1));
    CHECK(holds(data.base + half, half, 1 + (uint64_t)rank->peer, 0));
    barrier(rank);
    fill(data.base, half, 0);
    CHECK_OK(DO(channel, GET, data.ref, data.ref, .from_offset = half, .bytes = half));
    CHECK_OK(DO(channel, FLUSH));
    CHECK(holds(data.base, half, 1 + (uint64_t)rank->id, 0));
}

static inline void just_exchange(struct rank *rank)
{
    enum { HALF = (1 << 20) + 4321 };
    ferry_channel *channel = open_to(rank, rank->peer);
    exchange(rank, channel, share_data(rank, 2 * HALF), HALF);
}

#endif
