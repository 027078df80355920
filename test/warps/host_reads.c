/*
 * Counts what many threads read of host memory, on emulated warps only. Each lane has a clock of its own, on
 * which such a read takes ten times as long as any other. Thread 0 acts as the peer.
 */
#include "test/warps/intrinsics.h"

static struct host_words {
    struct ferry_gauge gauge;
    uint64_t failure, word;
} host;

static uint64_t host_reads;
static _Thread_local uint32_t cycles;
static uint32_t latest_cycles; /* of the lane that has read last */

static uint64_t counted_read(const uint64_t *word)
{
    const bool is_on_host = (uintptr_t)word - (uintptr_t)&host < sizeof(host);
    const uint64_t value = ferry_acquire_sys(word);
    host_reads += is_on_host;
    latest_cycles = cycles += is_on_host ? 3000 : 300;
    emulated_yield(); /* the answer takes time to come back */
    return value;
}

#undef ferry_acquire_sys
#undef ferry_load_sys
#undef ferry_load_gpu
#define ferry_acquire_sys counted_read
#define ferry_load_sys counted_read
#define ferry_load_gpu counted_read
#define ferry_cycles() cycles

#include "harness/kernel.h"
#include "test/support/check.h"

enum { THREADS = 4 * 32, SIGNALS = 20 };

static struct run {
    struct ferry_watch watch;
    struct ferry_pair behind;
    uint64_t consumed[FERRY_WAITERS_WORDS], word;
    ferry_port port;
    ferry_memory_port memory_port;
    uint64_t seed, calls;
    uint64_t announced; /* the signals that the peer has said have arrived */
    uint64_t *awaited;
} run;

static void run_threads(void (*body)(const void *, struct worker), unsigned threads, uint64_t seed,
                        uint64_t *awaited)
{
    const struct kernel kernel = {body, NULL, 0};
    const struct ferry_source source = {&host.gauge, &run.behind, &host.failure, &run.watch};
    const ferry_u32 key = FERRY_PORT_KEY(FERRY_THIS_SIDE);
    host = (struct host_words){.failure = 0};
    host_reads = latest_cycles = 0;
    run = (struct run){
        .port = {.fifo.key = key,
                 .waiter_key = key,
                 .flushed = source,
                 .arrived = source,
                 .consumed = run.consumed},
        .memory_port = {.arrived = &run.word, .consumed = run.consumed, .failure = &host.failure, .key = key},
        .seed = seed,
        .awaited = awaited};
    emulate(&kernel, threads, &run, seed);
}

static void pass_time(unsigned steps)
{
    while (steps-- > 0)
        emulated_yield();
}

/* ---- Polls ---- */

/* Checks that the call sees `known` signals, and returns what it says of one more than there will be. */
static int poll_once(uint64_t known)
{
    uint64_t total = 0;
    int status;
    run.calls++;
    if (run.seed % 4 < 2) {
        status = run.seed % 4 ? ferry_read(&run.port, &total) : ferry_memory_read(&run.memory_port, &total);
        CHECK(total >= known && total <= SIGNALS);
        return status == FERRY_OK ? FERRY_AGAIN : status;
    }
    if (run.seed % 4 == 2)
        return ferry_poll(&run.port, SIGNALS + 1);
    CHECK_OK(ferry_ticket_test(&run.port, (ferry_ticket){known}));
    run.calls++;
    return ferry_ticket_test(&run.port, (ferry_ticket){SIGNALS + 1});
}

static void poll_until_closed(const void *arguments, struct worker self)
{
    (void)arguments;
    for (; self.id == 0 && run.announced < SIGNALS; pass_time(10))
        host.gauge.count = run.word = ++run.announced;
    if (self.id == 0)
        host.failure = (uint64_t)FERRY_ERR_CLOSED;
    for (int status = FERRY_AGAIN; status != FERRY_ERR_CLOSED;) {
        const bool is_closed = host.failure != 0;
        status = poll_once(run.announced);
        CHECK(status == FERRY_ERR_CLOSED || (status == FERRY_AGAIN && !is_closed));
    }
}

TEST(a_poll_sees_all_that_had_happened_when_it_began)
{
    for (uint64_t seed = 0; seed < 200; seed++) {
        run_threads(poll_until_closed, seed % 25 ? 5 : 40, seed, NULL);
        CHECK_EQUAL(run.watch.sample.round % 2 + run.consumed[FERRY_SAMPLE_WORD] % 2, 0);
    }
}

static void poll_in_vain(const void *arguments, struct worker self)
{
    (void)arguments, (void)self;
    for (int i = 0; i < 4; i++)
        CHECK_STATUS(poll_once(0), FERRY_AGAIN);
}

TEST(threads_that_poll_share_their_reads_of_host_memory)
{
    for (uint64_t seed = 0; seed < 4; seed++) {
        run_threads(poll_in_vain, THREADS, seed, NULL);
        CHECK(host_reads > 0 && host_reads < run.calls / 4);
    }
}

/* ---- Waits on a word ---- */

enum { WAIT_CYCLES = 4000000, WARPS = 8 };

/* One lane of each further warp waits. */
static void wait_for_the_word(const void *arguments, struct worker self)
{
    uint64_t seen;
    (void)arguments;
    if (self.id == 0) {
        while (latest_cycles < WAIT_CYCLES)
            emulated_yield();
        *(run.seed % 2 ? &host.failure : run.awaited) = run.seed % 2 ? (uint64_t)FERRY_ERR_CLOSED : 1;
    } else if (self.id % 32 == 0) {
        CHECK_STATUS(ferry_word_wait_within(&run.port, run.awaited, 1, &seen, FERRY_FOREVER),
                     run.seed % 2 ? FERRY_ERR_CLOSED : FERRY_OK);
        CHECK_EQUAL(seen, 1 - run.seed % 2);
    }
}

TEST(many_warps_read_a_word_in_host_memory_less_often_than_a_lone_one)
{
    for (uint64_t seed = 0; seed < 4; seed++) {
        run_threads(wait_for_the_word, 32 + 1, seed, &host.word);
        const uint64_t lone_reads = host_reads;
        run_threads(wait_for_the_word, 32 * WARPS + 1, seed, &host.word);
        CHECK(lone_reads > WAIT_CYCLES / 4000 && host_reads < lone_reads);
        CHECK_EQUAL(run.watch.pollers, 0);
    }
}

static void pace_polls(const void *arguments, struct worker self)
{
    struct ferry_pace pace = ferry_pace_of(&run.watch.pollers);
    (void)arguments;
    for (int i = 0; i < 100 && self.id % 32 == 0; i++) {
        counted_read(run.awaited);
        CHECK(!ferry_pace_pause(&pace));
    }
}

TEST(neither_a_lone_warp_nor_those_that_poll_gpu_memory_pause)
{
    run_threads(pace_polls, 1, 0, &host.word);
    run_threads(pace_polls, THREADS, 0, &run.word);
}
