/* Applies each benchmark's defaults to the flags, and refuses flags that conflict. */
#include "bench/options/defaults.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_IN_GRAPH = 10000 };

/* A bound that was not given yields to one that was. */
static void default_sweep(struct flags *flags, uint64_t least, uint64_t most)
{
    if (!flags->has_max_bytes)
        flags->max_bytes = flags->min_bytes > most ? flags->min_bytes : most;
    if (!flags->has_min_bytes)
        flags->min_bytes = flags->max_bytes < least ? flags->max_bytes : least;
}

/* Afterwards `sizes` has those of --bytes or else those of the sweep, and the bounds are theirs. */
static void list_sizes(struct flags *flags, uint64_t least, uint64_t most)
{
    if (flags->size_count == 0) {
        default_sweep(flags, least, most);
        for (uint64_t bytes = flags->min_bytes; bytes <= flags->max_bytes; bytes = bytes > 0 ? 2 * bytes : 8)
            flags->sizes[flags->size_count++] = bytes;
        return;
    }
    flags->min_bytes = flags->max_bytes = flags->sizes[0];
    for (unsigned i = 1; i < flags->size_count; i++) {
        flags->min_bytes = flags->sizes[i] < flags->min_bytes ? flags->sizes[i] : flags->min_bytes;
        flags->max_bytes = flags->sizes[i] > flags->max_bytes ? flags->sizes[i] : flags->max_bytes;
    }
}

static void refuse_no_bytes(const struct flags *flags)
{
    if (flags->min_bytes == 0)
        usage_error("%s cannot sweep from 0 bytes; allowed: sizes from 1", benchmark_names[flags->benchmark]);
}

static void apply_thread_defaults(struct flags *flags)
{
    static const uint64_t by_default[] = {1, 8, 64, 128, 256, 512};
    if (flags->blocks == 0)
        flags->blocks = 1;
    if (flags->parallel_count > 0)
        return;
    memcpy(flags->parallel, by_default, sizeof(by_default));
    flags->parallel_count = sizeof(by_default) / sizeof(by_default[0]);
}

static void apply_latency_defaults(struct flags *flags)
{
    const bool by_packets = flags->channel == CHANNEL_PACKETS;
    const bool by_crew = flags->crew != CREW_THREAD;
    list_sizes(flags, by_packets || by_crew ? 8 : 0, 1024);
    if (by_crew && flags->channel != CHANNEL_PORT)
        usage_error("--crew %s needs --channel port", crew_names[flags->crew]);
    if ((by_packets || by_crew) && flags->min_bytes == 0)
        usage_error("%s %s needs at least 1 byte; allowed: sizes from 1", by_crew ? "--crew" : "--channel",
                    by_crew ? crew_names[flags->crew] : "packets");
    if (flags->waiters > 0 && flags->channel != CHANNEL_PORT)
        usage_error("--waiters needs --channel port");
}

static void apply_put_defaults(struct flags *flags)
{
    if (!flags->has_peer_memory)
        flags->peer_memory = flags->memory;
    const bool is_inline = flags->op == PUT_OP_INLINE;
    list_sizes(flags, 8, is_inline ? 8 : 1 << 20);
    refuse_no_bytes(flags);
    if (is_inline && (flags->min_bytes != 8 || flags->max_bytes != 8))
        usage_error("--op inline moves one word; allowed: a size of 8");
    if (is_inline && flags->memory != MEMORY_FERRY)
        usage_error("--op inline loads the words itself; allowed: --memory ferry");
    if (flags->crew != CREW_THREAD && (is_inline || flags->op == PUT_OP_STRIDED))
        usage_error("--op %s needs --crew thread", put_op_names[flags->op]);
    const int step = flags->crew == CREW_WARP ? WARP_THREADS : 1;
    for (unsigned i = 0; i < flags->parallel_count && flags->crew != CREW_THREAD; i++)
        if (flags->parallel[i] > PUT_THREADS || flags->parallel[i] % (uint64_t)step != 0)
            usage_error("--parallel cannot be %" PRIu64 " with --crew %s; allowed: multiples of %d up to %d",
                        flags->parallel[i], crew_names[flags->crew], step, PUT_THREADS);
}

/* With neither bound both stay 0, because the default depends on where the data is. */
static void apply_one_size_defaults(struct flags *flags)
{
    if (!flags->has_max_bytes)
        flags->max_bytes = flags->min_bytes;
    if (!flags->has_min_bytes)
        flags->min_bytes = flags->max_bytes;
    if (flags->has_min_bytes || flags->has_max_bytes)
        refuse_no_bytes(flags);
}

static void refuse_pageable_graph(const struct flags *flags)
{
    if (flags->graph && flags->memory == MEMORY_PAGEABLE)
        usage_error("--graph cannot capture calls on pageable memory");
}

static void refuse_long_graph(const struct flags *flags)
{
    if (flags->graph && flags->iters > MAX_IN_GRAPH)
        usage_error("--iters cannot be %" PRIu64 " with --graph; allowed: 1 to %d", flags->iters,
                    MAX_IN_GRAPH);
}

static void require_whole_elements(const struct flags *flags, uint64_t bytes)
{
    if (bytes == 0)
        usage_error("--bytes cannot be \"0\" for allreduce; allowed: 1 to %" PRIu64, LARGEST_SIZE);
    if (bytes % ferry_datatype_bytes(flags->type) != 0)
        usage_error("%" PRIu64 " bytes are no whole number of %s elements", bytes,
                    ferry_datatype_name(flags->type));
}

static void apply_allreduce_defaults(struct flags *flags)
{
    refuse_pageable_graph(flags);
    refuse_long_graph(flags);
    default_sweep(flags, 1024, LARGEST_SIZE);
    refuse_no_bytes(flags);
    require_whole_elements(flags, flags->min_bytes);
    for (unsigned i = 0; i < flags->size_count; i++)
        require_whole_elements(flags, flags->sizes[i]);
}

static void apply_decode_defaults(struct flags *flags)
{
    refuse_pageable_graph(flags);
    flags->type = FERRY_F16;
    if (flags->work_only && flags->sync_only)
        usage_error("--work-only and --sync-only exclude each other");
    if (flags->work_only && flags->has_memory)
        usage_error("--work-only needs a team's buffer, so it takes no --memory");
}

static void check_moe(struct flags *flags)
{
    refuse_long_graph(flags);
    if (flags->hidden % 128 != 0)
        usage_error("--hidden cannot be %" PRIu64 "; allowed: a multiple of 128", flags->hidden);
    if (flags->top_k > flags->experts)
        usage_error("--top-k cannot be %" PRIu64 " with %" PRIu64 " experts; allowed: at most --experts",
                    flags->top_k, flags->experts);
}

void flags_apply_defaults(struct flags *flags)
{
    static void (*const by_test[])(struct flags *) = {
        [BENCH_SIGNAL] = apply_thread_defaults,      [BENCH_FIFO] = apply_thread_defaults,
        [BENCH_LATENCY] = apply_latency_defaults,    [BENCH_PUT] = apply_put_defaults,
        [BENCH_BANDWIDTH] = apply_one_size_defaults, [BENCH_ALLREDUCE] = apply_allreduce_defaults,
        [BENCH_DECODE] = apply_decode_defaults,      [BENCH_MOE] = check_moe,
        [BENCH_BARE] = apply_one_size_defaults};
    if (flags->size_count > 0 && (flags->has_min_bytes || flags->has_max_bytes))
        usage_error("--bytes takes the place of --min-bytes and --max-bytes");
    if (flags->benchmark < sizeof(by_test) / sizeof(by_test[0]) && by_test[flags->benchmark])
        by_test[flags->benchmark](flags);
    if (flags->fifo_size & (flags->fifo_size - 1))
        usage_error("--fifo-size cannot be %" PRIu64 "; allowed: a power of two", flags->fifo_size);
    if (flags->has_max_bytes && flags->min_bytes > flags->max_bytes)
        usage_error("--min-bytes is above --max-bytes");
}
