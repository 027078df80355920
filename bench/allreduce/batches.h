/*
 * The batch sizes with which an allreduce is timed, here and in bench/compare/, whose PyTorch script repeats
 * them.
 */
#ifndef FERRY_BENCH_ALLREDUCE_BATCHES_H
#define FERRY_BENCH_ALLREDUCE_BATCHES_H

#include <stdint.h>

enum { MAX_CALLS = 100, BATCH_BYTES = 256 << 20, MIN_BATCHES = 3, MAX_BATCHES = 25, ROW_NS = 200000000 };

static inline uint64_t calls_in_batch(uint64_t bytes)
{
    const uint64_t calls = bytes > 0 ? BATCH_BYTES / bytes : MAX_CALLS;
    return calls < 1 ? 1 : calls > MAX_CALLS ? MAX_CALLS : calls;
}

static inline unsigned batches_in_row(uint64_t batch_ns)
{
    const uint64_t batches = ROW_NS / (batch_ns + 1);
    return batches < MIN_BATCHES ? MIN_BATCHES : batches > MAX_BATCHES ? MAX_BATCHES : (unsigned)batches;
}

#endif
