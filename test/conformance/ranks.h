/*
 * The fixture of the conformance suite. The command line chooses the transport, the producer (GPU or CPU) and
 * whether ranks are processes or threads. The same cases run on every such set-up.
 */
#ifndef FERRY_TEST_RANKS_H
#define FERRY_TEST_RANKS_H

#include "harness/launch.h"
#include "harness/memory.h"
#include "test/conformance/kernels.h"
#include "test/conformance/reorder.h"
#include "test/support/check.h"

struct suite {
    const char *transport;
    bool gpu_posts;
    bool has_gpu;
    bool moves_gpu_memory; /* without staging */
    bool is_network;
    bool is_slow_machine;  /* TEST_SLOW_MACHINE is set, so the largest cases shrink */
    bool has_foreign_data; /* TEST_DATA names a kind of memory for the data, in place of ferry_alloc's */
    enum memory_kind data;
    bool processes; /* ranks are processes, or else threads */
};

extern struct suite suite;

/* Call it in a case where a rank exits without any teardown. */
void skip_if_no_rank_may_die(void);

/* Whether short work on share_with_workers() memory goes direct, unless a case asks for the proxy. */
bool expects_direct(void);

/* `direct` is `all` if that is expected, and 0 if the channel has no direct path. */
void check_direct(const ferry_channel *channel, uint64_t direct, uint64_t all);

struct rank {
    ferry_comm *comm;
    int id, size;
    int peer;        /* the next rank, round the ring */
    uint64_t rounds; /* how often to repeat what needs a round trip: fewer when ranks take turns on a GPU */
};

/* The suite's transport, and a deadline short enough for a test. */
ferry_options suite_options(void);

/* Runs `body` on each rank, and destroys the communicator unless `body` has. NULL is suite_options(). */
void run_ranks(int size, const ferry_options *options, void (*body)(struct rank *));

/* Followed by the body, which sees `rank`. */
#define TEST_RANKS(name, size)                  \
    static void name##_body(struct rank *rank); \
    TEST(name)                                  \
    {                                           \
        run_ranks(size, NULL, name##_body);     \
    }                                           \
    static void name##_body(struct rank *rank)

void barrier(const struct rank *rank);

/* The suite's producer posts and waits, unless the options say otherwise. */
ferry_channel *open_with(const struct rank *rank, int peer, ferry_channel_options options);
ferry_channel *open_to(const struct rank *rank, int peer);

/* Zeroed, and freed after the body. Data is GPU memory where the suite can move that. */
void *alloc_host(const struct rank *rank, size_t bytes);
void *alloc_data(const struct rank *rank, size_t bytes);

/* Frees this thread's allocations, for a rank that run_ranks() has not started. */
void free_allocations(void);

struct buffer {
    unsigned char *base;
    ferry_region *region;
    ferry_ref ref;
};

struct buffer share(const struct rank *rank, void *base, size_t bytes);
struct buffer share_data(const struct rank *rank, size_t bytes);

/* Data that the producer itself reads or writes, which for CPU workers has to be host memory. */
struct buffer share_with_workers(const struct rank *rank, size_t bytes);

/* These work on any kind of memory. The seed 0 stands for zeros; `first` is the pattern's first offset. */
void fill(void *memory, size_t bytes, uint64_t seed);
bool holds(const void *memory, size_t bytes, uint64_t seed, uint64_t first);
size_t first_difference(const void *memory, const unsigned char *expected, size_t bytes); /* or `bytes` */
uint64_t word_at(const void *memory);

/* Steps taken by the suite's producer. They return the first status that is not FERRY_OK. */
int take_steps(const struct rank *rank, ferry_channel *channel, struct step *steps, size_t count);
int take_step(const struct rank *rank, ferry_channel *channel, struct step step, uint64_t *value);

#define DO(channel, ...) take_step(rank, channel, (struct step){.op = __VA_ARGS__}, NULL)
#define DO_GET(channel, result, ...) take_step(rank, channel, (struct step){.op = __VA_ARGS__}, result)

/* Many workers that repeat one step. On the CPU there are `cpu_workers` of them. */
struct workload {
    struct launch *launch;
    struct repeat_step_arguments arguments;
    uint64_t workers;
};

struct workload_plan {
    unsigned blocks, threads, cpu_workers;
    uint64_t times, to_stride;
    struct step step;
};

uint64_t workload_workers(struct workload_plan plan);
struct workload workload_start(const struct rank *rank, int peer, ferry_channel *const *channels,
                               size_t count, struct workload_plan plan);

/* Returns the steps that succeeded. Every worker must have ended with FERRY_OK or `allowed`. */
uint64_t workload_finish(struct workload *workload, int allowed);

/* Rank 0 sends and rank 1 checks. */
void stream_and_check(const struct rank *rank, ferry_channel *channel, uint64_t messages, uint64_t bytes,
                      uint64_t bare);

#endif
