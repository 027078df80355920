/*
 * Declares kernels in which the lanes of a warp diverge. Each thread posts signals, and then consumes as
 * many.
 */
#ifndef FERRY_TEST_WARP_KERNELS_H
#define FERRY_TEST_WARP_KERNELS_H

#include "harness/kernel.h"
#include "test/warps/random.h"

/* Ports come first among the channels, and memory ports after them. */
enum { PORTS = 6, MEMORY_PORTS = 2, CHANNELS = PORTS + MEMORY_PORTS, MOST_SIGNALS = 3 };

/* A put always signals. A strided one takes two slots, and a bare signal follows it. */
enum posting { POST_SIGNAL, POST_PUT, POST_INLINE, POST_STRIDED, POSTINGS };
enum flushing { FLUSH_NEVER, FLUSH_AND_WAIT, FLUSH_AND_TEST, FLUSHINGS };
enum consuming { CONSUME_WAIT, CONSUME_POLL, CONSUME_SHORT_WAITS, CONSUMINGS };

/* What one thread does in one round. */
struct action {
    unsigned channel;
    unsigned count; /* 0 if it sits the round out */
    enum posting posting;
    enum flushing flushing;
    enum consuming consuming;
};

/* A thread's own part of the region. */
struct thread_words {
    uint64_t source, destination;
};

/* Statuses of the tests' own. */
enum { FLUSH_WAS_EARLY = 1, SIGNALS_WERE_MISSED = 2 };

struct thread_result {
    int status;
    unsigned rounds; /* that it completed */
};

/* For each choice, a warp's lanes all agree, or agree in groups, or all choose independently. */
FERRY_FN unsigned choose(uint64_t *warps, unsigned lane, unsigned limit)
{
    const uint32_t way = random_next(warps);
    const unsigned group = way % 3 == 0 ? 0 : lane & (way % 3 == 1 ? way >> 8 : 31);
    uint64_t state = random_state(random_next(warps), group);
    return random_next(&state) % limit;
}

FERRY_FN struct action choose_action(uint64_t seed, unsigned thread, unsigned round)
{
    uint64_t warps = random_state(seed, (uint64_t)round << 16 | thread / 32);
    struct action action;
    action.channel = choose(&warps, thread % 32, CHANNELS);
    /* Half are for one signal, which is the count that a wait reserves in advance. */
    action.count = choose(&warps, thread % 32, 2 * MOST_SIGNALS);
    action.count = action.count > MOST_SIGNALS ? 1 : action.count;
    action.posting = (enum posting)choose(&warps, thread % 32, POSTINGS);
    action.flushing = (enum flushing)choose(&warps, thread % 32, FLUSHINGS);
    action.consuming = (enum consuming)choose(&warps, thread % 32, CONSUMINGS);
    return action;
}

/*
 * Each thread takes its random actions, on channels to its own rank, in blocks of any size. With
 * `waits_for_arrival`, a thread consumes only once its own signals have arrived, and so its first try must
 * succeed.
 */
DECLARE_KERNEL(diverge)
{
    ferry_port ports[PORTS];
    ferry_memory_port memory_ports[MEMORY_PORTS];
    ferry_ref region;
    struct thread_words *words;
    uint64_t seed, timeout_ns;
    unsigned rounds;
    bool waits_for_arrival;
    struct thread_result *thread_results;
};

/* All threads post one signal on one port and wait for one, over and over. */
DECLARE_KERNEL(signal_and_wait)
{
    ferry_port port;
    ferry_ref region;
    bool puts, flushes;
    unsigned rounds;
    struct thread_result *thread_results;
};

#endif
