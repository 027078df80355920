/*
 * Tests divergent lanes with seeded random work, on the GPU or on emulated warps, and accounts for every
 * signal.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "test/conformance/memory_kernels.h"
#include "test/conformance/ranks.h"
#include "test/warps/emulator.h"
#include "test/warps/kernels.h"

enum { FIFOS = 2, MOST_THREADS = 1024, TIMEOUT_MS = 20000 };

static uint64_t number_from(const char *variable, uint64_t usual)
{
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : usual;
}

static ferry_options warp_options(void)
{
    ferry_options options = suite_options();
    if (!getenv("FERRY_TIMEOUT_MS"))
        options.timeout_ms = TIMEOUT_MS;
    return options;
}

/* Emulated lanes use the host's ports, which lack the words through which a GPU's waiters elect a reader. */
static void add_watch(struct ferry_source *source, struct ferry_watch *watch)
{
    if (suite.gpu_posts)
        return;
    watch->value = source->gauge->count;
    source->watch = watch;
}

struct watches {
    struct ferry_watch tails[FIFOS], flushed[PORTS], arrived[PORTS];
};

static ferry_port port_for_lanes(const ferry_channel *channel, struct watches *watches, unsigned index)
{
    ferry_port port = ferry_channel_port(channel);
    add_watch(&port.fifo.tail, &watches->tails[index % FIFOS]);
    add_watch(&port.flushed, &watches->flushed[index]);
    add_watch(&port.arrived, &watches->arrived[index]);
    return port;
}

static const char *describe(int status)
{
    if (status == FLUSH_WAS_EARLY)
        return "a flush that returned before its put had arrived";
    return status == SIGNALS_WERE_MISSED ? "a poll or wait that missed signals" : ferry_status_name(status);
}

static void run(const struct kernel *kernel, struct shape shape, const void *arguments, uint64_t seed,
                struct thread_result *thread_results, unsigned rounds)
{
    const unsigned threads = shape.blocks * shape.threads;
    CHECK(threads <= MOST_THREADS);
    for (unsigned id = 0; id < threads; id++)
        thread_results[id] = (struct thread_result){FERRY_AGAIN, 0};
    if (shape.on_gpu)
        launch_run(kernel, shape, arguments);
    else
        emulate(kernel, threads, arguments, seed);
    for (unsigned id = 0; id < threads; id++)
        if (thread_results[id].status != FERRY_OK || thread_results[id].rounds != rounds)
            test_fail(__FILE__, __LINE__, "seed %" PRIu64 ": thread %u of %u ended in round %u with %s", seed,
                      id, threads, thread_results[id].rounds, describe(thread_results[id].status));
}

/* ---- Balances. One more signal must serve exactly one more poll, so none is left and none is owed. ---- */

static uint64_t arrivals(const struct rank *rank, ferry_channel *channel)
{
    uint64_t total = 0;
    CHECK_OK(DO_GET(channel, &total, READ));
    return total;
}

static void check_none_left_or_owed(const struct rank *rank, ferry_channel *channel)
{
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
    barrier(rank);
    CHECK_OK(DO(channel, SIGNAL));
    CHECK_OK(DO(channel, FLUSH));
    barrier(rank);
    CHECK_OK(DO(channel, POLL, .value = 1));
    CHECK_STATUS(DO(channel, POLL, .value = 1), FERRY_AGAIN);
    barrier(rank);
}

static struct worker_result step_in_memory(ferry_memory_port port, enum step_op op,
                                           struct worker_result *result)
{
    const struct step_in_memory_arguments arguments = {port, (int)op, .value = 1, .times = 1,
                                                       .results = result};
    launch_run(&step_in_memory_kernel, (struct shape){suite.gpu_posts, 1, 1}, &arguments);
    return *result;
}

static void check_memory_balance(ferry_memory_port port, uint64_t signals, struct worker_result *result)
{
    CHECK_EQUAL(step_in_memory(port, READ, result).count, signals);
    CHECK_STATUS(step_in_memory(port, POLL, result).status, FERRY_AGAIN);
    CHECK_OK(step_in_memory(port, SIGNAL, result).status);
    CHECK_OK(step_in_memory(port, POLL, result).status);
    CHECK_STATUS(step_in_memory(port, POLL, result).status, FERRY_AGAIN);
}

/* ---- Divergent lanes ---- */

/* Port i is on FIFO i % FIFOS. The last ones share the semaphores of the first. */
enum { PORT_SEMAPHORES = PORTS - FIFOS };

static void open_channels(const struct rank *rank, ferry_channel **channels,
                          struct diverge_arguments *arguments)
{
    const ferry_memory_channel_options options = {.side =
                                                      suite.gpu_posts ? FERRY_SIDE_KERNEL : FERRY_SIDE_HOST};
    static struct watches watches;
    for (unsigned i = 0; i < PORTS; i++) {
        const ferry_channel *sibling = i < PORT_SEMAPHORES ? NULL : channels[i % PORT_SEMAPHORES];
        channels[i] =
            open_with(rank, 0, (ferry_channel_options){.connection = i % FIFOS, .share_semaphore = sibling});
        arguments->ports[i] = port_for_lanes(channels[i], &watches, i);
    }
    for (unsigned i = 0; i < MEMORY_PORTS; i++) {
        CHECK_OK(ferry_memory_channel_open(rank->comm, 0, NULL, &options, &channels[PORTS + i]));
        arguments->memory_ports[i] = ferry_memory_channel_port(channels[PORTS + i]);
    }
}

/* Shared semaphores are counted under their first channel. */
static void count_signals(const struct diverge_arguments *arguments, unsigned threads, uint64_t *totals)
{
    for (unsigned thread = 0; thread < threads; thread++)
        for (unsigned round = 0; round < arguments->rounds; round++) {
            const struct action action = choose_action(arguments->seed, thread, round);
            totals[action.channel < PORTS ? action.channel % PORT_SEMAPHORES : action.channel] +=
                action.count;
        }
}

/* Most end in a partial warp. */
static struct shape shape_for(uint64_t seed)
{
    static const struct shape on_gpu[] = {{true, 1, 32}, {true, 1, 13}, {true, 3, 173}, {true, 16, 45}};
    static const struct shape emulated[] = {{false, 1, 32}, {false, 1, 5}, {false, 1, 13}, {false, 1, 39}};
    return (suite.gpu_posts ? on_gpu : emulated)[seed % 4];
}

static void diverge(struct rank *rank)
{
    const struct buffer data = share_with_workers(rank, MOST_THREADS * sizeof(struct thread_words));
    struct worker_result *result = alloc_host(rank, sizeof(*result));
    struct diverge_arguments arguments = {.region = data.ref,
                                          .words = (struct thread_words *)data.base,
                                          .timeout_ns = (uint64_t)TIMEOUT_MS * 1000000,
                                          .thread_results =
                                              alloc_host(rank, MOST_THREADS * sizeof(struct thread_result))};
    ferry_channel *channels[CHANNELS];
    uint64_t totals[CHANNELS] = {0};
    open_channels(rank, channels, &arguments);
    for (unsigned i = 0; i < PORT_SEMAPHORES; i++)
        totals[i] = arrivals(rank, channels[i]);

    const uint64_t first = number_from("TEST_WARP_SEED", 0);
    const uint64_t end = first + number_from("TEST_WARP_SEEDS", 8);
    for (arguments.seed = first; arguments.seed < end; arguments.seed++) {
        const struct shape shape = shape_for(arguments.seed);
        arguments.rounds = (suite.gpu_posts ? 6000 : 320) / (shape.blocks * shape.threads);
        arguments.waits_for_arrival = arguments.seed / 4 % 2;
        run(&diverge_kernel, shape, &arguments, arguments.seed, arguments.thread_results, arguments.rounds);
        count_signals(&arguments, shape.blocks * shape.threads, totals);
        for (unsigned i = 0; i < PORTS; i++)
            CHECK_OK(DO(channels[i], FLUSH));
        for (unsigned i = 0; i < PORT_SEMAPHORES; i++) {
            CHECK_EQUAL(arrivals(rank, channels[i]), totals[i]++);
            check_none_left_or_owed(rank, channels[i]);
        }
        for (unsigned i = 0; i < MEMORY_PORTS; i++)
            check_memory_balance(arguments.memory_ports[i], totals[PORTS + i]++, result);
    }
}

TEST(divergent_lanes_lose_and_duplicate_no_signal)
{
    ferry_options options = warp_options();
    options.proxy_threads = FIFOS;
    run_ranks(1, &options, diverge);
}

TEST(divergent_lanes_get_through_full_rings_while_the_counters_wrap)
{
    ferry_options options = warp_options();
    options.proxy_threads = FIFOS;
    options.fifo_size = 4;
    options.counter_start = (uint64_t)-100;
    run_ranks(1, &options, diverge);
}

/* ---- Many waiters on one semaphore ---- */

static void signal_and_wait(struct rank *rank)
{
    static const unsigned sizes[] = {32, 64, 256, MOST_THREADS};
    ferry_channel *channel = open_to(rank, rank->peer);
    struct watches watches = {0};
    struct signal_and_wait_arguments arguments = {
        .port = port_for_lanes(channel, &watches, 0),
        .region = share_with_workers(rank, MOST_THREADS * sizeof(struct thread_words)).ref,
        .rounds = suite.gpu_posts ? (unsigned)rank->rounds / 2 : 3,
        .thread_results = alloc_host(rank, MOST_THREADS * sizeof(struct thread_result))};
    uint64_t total = arrivals(rank, channel);
    barrier(rank);
    for (unsigned i = 0; i < (suite.gpu_posts ? 12 : 6); i++) {
        const struct shape shape = {suite.gpu_posts, 1, sizes[i / 3]};
        arguments.puts = i % 3 > 0;
        arguments.flushes = i % 3 > 1;
        run(&signal_and_wait_kernel, shape, &arguments, number_from("TEST_WARP_SEED", 0) + i,
            arguments.thread_results, arguments.rounds);
        CHECK_OK(DO(channel, FLUSH));
        barrier(rank);
        total += (uint64_t)shape.threads * arguments.rounds;
        CHECK_EQUAL(arrivals(rank, channel), total++);
        check_none_left_or_owed(rank, channel);
    }
}

TEST(threads_that_each_signal_and_wait_all_finish)
{
    const ferry_options options = warp_options();
    run_ranks(1, &options, signal_and_wait);
}

TEST(threads_that_each_signal_and_wait_all_finish_between_two_ranks)
{
    const ferry_options options = warp_options();
    run_ranks(2, &options, signal_and_wait);
}
