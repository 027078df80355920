/* Threads of rank 0 that stay in ferry_word_wait() during a ping-pong, to show what they cost it. */
#ifndef FERRY_BENCH_LATENCY_WAITERS_H
#define FERRY_BENCH_LATENCY_WAITERS_H

#include "bench/common/bench.h"
#include "bench/latency/waiter_kernels.h"

struct waiters {
    const struct bench *bench;
    ferry_channel *channel;
    ferry_region *region;
    uint64_t *word;
    int *status; /* of the kernel that raises the word */
    struct shape shape;
    struct wait_for_word_arguments arguments;
    struct launch *launch; /* on rank 0, from a start to its finish */
};

/* Collective. `channel` is the ping-pong's, or NULL on a rank that takes no part. --waiters gives the blocks.
 */
struct waiters waiters_open(const struct bench *bench, ferry_channel *channel);
void waiters_close(struct waiters *waiters);

/*
 * Both ranks of the ping-pong call these. On rank 0, the first returns when every waiter runs. In the second,
 * the other rank raises the word. Free no GPU memory between them, since that may wait for the waiters.
 */
void waiters_start(struct waiters *waiters);
void waiters_finish(struct waiters *waiters);

#endif
