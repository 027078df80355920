/* Sets up, runs and verifies a ping-pong over a port channel or a memory channel. */
#include "bench/latency/ping.h"

#include <inttypes.h>
#include <stdlib.h>

#include "bench/latency/memory_kernels.h"

static ferry_channel *open_memory_channel(const struct bench *bench, int peer, ferry_region *region)
{
    const ferry_memory_channel_options options = {.side =
                                                      bench->on_gpu ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST};
    ferry_channel *channel = NULL;
    bench_must(bench, ferry_memory_channel_open(bench->comm, peer, region, &options, &channel),
               "opening a memory channel");
    return channel;
}

struct ping ping_open(struct bench *bench, int peer, uint64_t max_bytes)
{
    const enum channel_kind kind = bench->flags.channel;
    struct ping ping = {.bench = bench,
                        .channel = peer >= 0 && kind == CHANNEL_PORT ? bench_open(bench, peer, 0) : NULL};
    const uint64_t half = peer >= 0 ? (max_bytes + 256) / 256 * 256 : 0;
    const uint64_t bytes = 2 * half + (kind == CHANNEL_PACKETS ? FERRY_PACKETS_BYTES(half) : 0);
    ping.arguments = (struct ping_pong_arguments){.port = ferry_channel_port(ping.channel),
                                                  .role = peer == bench->rank  ? PING_SELF
                                                          : peer > bench->rank ? PING_FIRST
                                                                               : PING_SECOND,
                                                  .base = bench_alloc_data(bench, bytes),
                                                  .half = half,
                                                  .wrong = bench_alloc_results(bench, sizeof(uint64_t)),
                                                  .status = bench_alloc_results(bench, sizeof(int))};
    bench_must(bench, ferry_region_share(bench->comm, ping.arguments.base, bytes, &ping.region),
               "sharing memory");
    ping.arguments.data = ferry_region_ref(ping.region);
    if (peer >= 0 && kind != CHANNEL_PORT)
        ping.channel = open_memory_channel(bench, peer, ping.region);
    return ping;
}

void ping_close(struct ping *ping)
{
    const struct bench *bench = ping->bench;
    bench_must(bench, ferry_barrier(bench->comm), "ending the runs");
    bench_must(bench, ferry_channel_close(ping->channel), "closing a channel");
    bench_must(bench, ferry_region_release(ping->region), "releasing memory");
    ferry_free(ping->arguments.base);
    ferry_free(ping->arguments.wrong);
    ferry_free(ping->arguments.status);
    free(ping->one_way_ns);
}

/* The byte between a put's two stamps, or anywhere in an inline put, which repeats its stamp. */
static unsigned char body_byte(const struct ping_pong_arguments *in, uint64_t offset)
{
    if (in->bytes <= 8)
        return (unsigned char)ping_stamp(in->first_round + in->rounds - 1);
    return (unsigned char)((offset + in->first_round) % 251 + 1);
}

static void write_body(const struct ping *ping, unsigned char *scratch)
{
    const struct ping_pong_arguments *in = &ping->arguments;
    for (uint64_t i = 0; i < in->bytes; i++)
        scratch[i] = body_byte(in, i);
    harness_copy(ping->bench->on_gpu, in->base, scratch, in->bytes);
}

static void verify(const struct ping *ping, unsigned char *scratch)
{
    const struct ping_pong_arguments *in = &ping->arguments;
    bench_check_workers(ping->bench, in->status, 1, &ping->channel, 1);
    if (*in->wrong > 0)
        bench_fail(ping->bench, "%" PRIu64 " signals arrived ahead of their data", *in->wrong);
    harness_copy(ping->bench->on_gpu, scratch, in->base + in->half, in->bytes);
    for (uint64_t i = 1; i + 1 < in->bytes; i++)
        if (scratch[i] != body_byte(in, i))
            bench_fail(ping->bench, "byte %" PRIu64 " of %" PRIu64 " is wrong", i, in->bytes);
}

/* On a memory channel the threads do the copying: on a GPU, one for each word, as far as a block goes. */
unsigned ping_threads(const struct ping *ping)
{
    const uint64_t words = (ping->arguments.bytes + 7) / 8;
    const struct flags *flags = &ping->bench->flags;
    if (!ping->bench->on_gpu || words == 0)
        return 1;
    if (flags->channel == CHANNEL_PORT)
        return flags->crew == CREW_BLOCK ? BLOCK_THREADS : flags->crew == CREW_WARP ? WARP_THREADS : 1;
    return words < MAX_THREADS ? (unsigned)words : MAX_THREADS;
}

static struct launch *create_launch(const struct ping *ping)
{
    static const struct kernel *const by_crew[] = {&ping_pong_kernel, &warp_ping_pong_kernel,
                                                   &block_ping_pong_kernel};
    const enum channel_kind kind = ping->bench->flags.channel;
    const struct shape shape = {ping->bench->on_gpu, 1, ping_threads(ping)};
    if (kind == CHANNEL_PORT)
        return launch_create(by_crew[ping->bench->flags.crew], shape, &ping->arguments);
    const struct memory_ping_pong_arguments in = {ferry_memory_channel_port(ping->channel), ping->arguments,
                                                  kind == CHANNEL_PACKETS};
    return launch_create(&memory_ping_pong_kernel, shape, &in);
}

static uint64_t run_rounds(struct ping *ping)
{
    const struct bench *bench = ping->bench;
    struct ping_pong_arguments *in = &ping->arguments;
    unsigned char *scratch = harness_alloc(in->bytes, 1);
    write_body(ping, scratch);
    in->round_trips_ns = bench_samples_create(bench, in->rounds);
    struct launch *launch = create_launch(ping);
    const struct path_counts before = path_count(bench, &ping->channel, 1);
    if (ping->waiters)
        waiters_start(ping->waiters);
    bench_must(bench, ferry_barrier(bench->comm), "starting a run");
    launch_start(launch);
    const uint64_t took_ns = launch_finish(launch);
    bench_must(bench, ferry_barrier(bench->comm), "ending a run");
    ping->path = path_since(path_count(bench, &ping->channel, 1), before);
    if (ping->waiters)
        waiters_finish(ping->waiters);
    verify(ping, scratch);
    free(scratch);
    free(ping->one_way_ns);
    ping->one_way_ns = bench_samples_collect(bench, in->round_trips_ns, in->rounds);
    for (uint64_t i = 0; i < in->rounds && in->role == PING_FIRST; i++)
        ping->one_way_ns[i] /= 2;
    return took_ns;
}

uint64_t ping_run(void *context, uint64_t rounds)
{
    struct ping *ping = context;
    ping->arguments.first_round += ping->arguments.rounds;
    ping->arguments.rounds = rounds;
    if (ping->channel)
        return run_rounds(ping);
    bench_must(ping->bench, ferry_barrier(ping->bench->comm), "starting a run");
    bench_must(ping->bench, ferry_barrier(ping->bench->comm), "ending a run");
    return 0;
}
