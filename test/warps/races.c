/*
 * Tests races that are a few instructions wide, on emulated warps only. One lane acts as the peer, on a
 * semaphore that the test builds itself, so that a seed fixes the whole order of events.
 */
#include "test/warps/intrinsics.h"

#include <inttypes.h>

#include "harness/kernel.h"
#include "test/support/check.h"
#include "test/warps/random.h"

struct semaphore {
    struct ferry_watch watch;
    struct ferry_gauge gauge;
    struct ferry_pair behind;
    uint64_t consumed[FERRY_WAITERS_WORDS], failure;
};

struct race {
    struct semaphore semaphore;
    ferry_port port;
    uint64_t seed, signals, taken;
    bool has_given_up;
};

static void run_race(void (*body)(const void *, struct worker), unsigned threads, struct race *race)
{
    const struct kernel kernel = {body, NULL, 0};
    struct semaphore *words = &race->semaphore;
    race->port = (ferry_port){.waiter_key = FERRY_PORT_KEY(FERRY_THIS_SIDE),
                              .arrived = {&words->gauge, &words->behind, &words->failure, &words->watch},
                              .consumed = words->consumed};
    emulate(&kernel, threads, &race, race->seed);
}

/* As a peer would: each signal goes to the gauge, behind its data or direct. The close comes after them all.
 */
static void signal_and_close(struct race *race, uint64_t *random)
{
    struct semaphore *words = &race->semaphore;
    for (uint32_t pause = random_next(random) % 200; pause > 0; pause--)
        emulated_yield();
    for (uint64_t i = 0; i < race->signals; i++) {
        const uint32_t way = random_next(random) % 3;
        if (way == FERRY_PROXY_SIGNALS)
            ferry_store_sys(&words->gauge.hint, words->gauge.count + 1);
        ferry_add_release_sys(way < 2 ? &words->behind.word[way] : &words->gauge.count, 1);
    }
    ferry_store_sys(&words->failure, (uint64_t)FERRY_ERR_CLOSED);
}

/* Lane 0 is the peer, and lane 1 makes one short wait. The others consume until they hear of the close. */
static void consume_until_closed(const void *arguments, struct worker self)
{
    struct race *race = *(struct race *const *)arguments;
    uint64_t random = random_state(race->seed, 1 + self.id);
    const bool polls = random_next(&random) % 2;
    int status = FERRY_AGAIN;
    if (self.id == 0) {
        signal_and_close(race, &random);
    } else if (self.id == 1) {
        status = ferry_wait_within(&race->port, 1, 0);
        CHECK(status == FERRY_OK || status == FERRY_ERR_TIMEOUT || status == FERRY_ERR_CLOSED);
        race->taken += status == FERRY_OK;
    } else {
        while (status == FERRY_OK || status == FERRY_AGAIN) {
            status = polls ? ferry_poll(&race->port, 1) : ferry_wait_within(&race->port, 1, FERRY_FOREVER);
            race->taken += status == FERRY_OK;
        }
        CHECK_STATUS(status, FERRY_ERR_CLOSED);
    }
}

TEST(no_waiter_sees_a_close_while_a_signal_is_unconsumed)
{
    for (uint64_t seed = 0; seed < (TEST_IS_SANITIZED ? 300 : 2000); seed++) {
        struct race race = {.seed = seed, .signals = seed % 8 ? 1 : 5};
        run_race(consume_until_closed, seed % 8 ? 3 : 6, &race);
        if (race.taken != race.signals || race.semaphore.consumed[0] != race.signals)
            test_fail(__FILE__, __LINE__,
                      "seed %" PRIu64 ": of %" PRIu64 " signals, %" PRIu64 " were received and %" PRIu64
                      " consumed",
                      seed, race.signals, race.taken, race.semaphore.consumed[0]);
        CHECK_EQUAL(race.semaphore.watch.reader, FERRY_READER_NONE);
    }
}

/* Lane 0 takes back each signal that it gives, so the two that lane 1 waits for are never there. */
static void starve_a_wait(const void *arguments, struct worker self)
{
    struct race *race = *(struct race *const *)arguments;
    struct semaphore *words = &race->semaphore;
    const ferry_memory_port port = {.signalled = &words->gauge.count,
                                    .arrived = &words->gauge.count,
                                    .consumed = words->consumed,
                                    .failure = &words->failure,
                                    .key = FERRY_PORT_KEY(FERRY_THIS_SIDE)};
    if (self.id == 1) {
        CHECK_STATUS(race->seed % 2 ? ferry_wait_within(&race->port, 2, 0)
                                    : ferry_memory_wait_within(&port, 2, 0),
                     FERRY_ERR_TIMEOUT);
        race->has_given_up = true;
    }
    for (; !race->has_given_up; race->signals++) {
        CHECK(race->signals < 2000);
        CHECK_OK(ferry_memory_signal(&port));
        CHECK_OK(ferry_memory_poll(&port, 1));
    }
}

TEST(a_wait_that_keeps_losing_to_others_meets_its_deadline)
{
    for (uint64_t seed = 0; seed < 20; seed++)
        run_race(starve_a_wait, 2, &(struct race){.seed = seed});
}
