/* The flags of ferry-bench's command line. */
#ifndef FERRY_BENCH_OPTIONS_FLAGS_H
#define FERRY_BENCH_OPTIONS_FLAGS_H

#include <ferry/collective.h>

#include "harness/memory.h"

enum { EXIT_FAILED = 1, EXIT_USAGE = 2, MAX_THREADS = 1024, MAX_IN_LIST = 32, MAX_GROUPS = 2048 };

/* The threads in a warp, and in a block of `latency`, on a GPU. */
enum { WARP_THREADS = 32, BLOCK_THREADS = 256 };

/* The threads of `put` on a GPU by default, and the most that form crews. */
enum { PUT_THREADS = 512 };

#define LARGEST_SIZE ((uint64_t)8 << 30)

/* Beside the kinds of memory_kind: what ferry_alloc() gives. */
enum { MEMORY_FERRY = MEMORY_KINDS };

enum benchmark {
    BENCH_SIGNAL,
    BENCH_FIFO,
    BENCH_LATENCY,
    BENCH_PUT,
    BENCH_BANDWIDTH,
    BENCH_ALLREDUCE,
    BENCH_DECODE,
    BENCH_MOE,
    BENCH_IDLE,
    BENCH_BARE,
    BENCH_REGIONS,
    BENCH_STARTUP
};
enum producer { PRODUCER_AUTO, PRODUCER_GPU, PRODUCER_CPU };
enum progress_choice { PROGRESS_AUTO, PROGRESS_ALWAYS, PROGRESS_NEVER };
enum channel_kind { CHANNEL_PORT, CHANNEL_MEMORY, CHANNEL_PACKETS };
enum crew_kind { CREW_THREAD, CREW_WARP, CREW_BLOCK };
enum put_op { PUT_OP_PUT, PUT_OP_GET, PUT_OP_STRIDED, PUT_OP_ADJACENT, PUT_OP_INLINE };
enum bandwidth_pattern {
    PATTERN_WRITE,
    PATTERN_READ,
    PATTERN_BOTH_WAYS,
    PATTERN_ONE_TO_ALL,
    PATTERN_ALL_TO_ONE,
    PATTERN_MULTICAST
};

extern const char bench_help[];
extern const char *const benchmark_names[];
extern const char *const put_op_names[];
extern const char *const pattern_names[];
extern const char *const channel_names[];
extern const char *const crew_names[];

const char *memory_name(int kind);

/* A number that is 0 was not given, unless it says otherwise. */
struct flags {
    enum benchmark benchmark;
    bool json, verbose;
    enum progress_choice progress;
    const char *output_file;
    const char *transport; /* or NULL */
    const char *copy;      /* likewise */
    const char *path;      /* likewise */
    enum producer producer;
    enum crew_kind crew;
    const char *op_name; /* or NULL; what it may be depends on the test */
    enum put_op op;
    enum ferry_datatype type;
    enum ferry_reduction reduction;
    enum ferry_algorithm algorithm;
    bool graph, work_only, sync_only, fp8;
    bool one_pattern; /* or else each in turn */
    enum bandwidth_pattern pattern;
    enum channel_kind channel;
    int memory, peer_memory; /* a memory_kind, or MEMORY_FERRY */
    bool has_memory, has_peer_memory, has_min_bytes, has_max_bytes;
    uint64_t fifo_size, iters;
    uint64_t min_bytes, max_bytes;
    uint64_t groups, blocks, channels, communicators, payload, gap_us, waiters;
    uint64_t tokens, hidden, experts, top_k;
    uint64_t parallel[MAX_IN_LIST], regions[MAX_IN_LIST];
    uint64_t sizes[64]; /* enough for a doubling sweep */
    unsigned parallel_count, region_count, size_count;
};

/* Ends the program after --help, or on bad usage. flags_apply_defaults() comes next. */
struct flags flags_parse(int argc, char **argv);

__attribute__((noreturn, format(printf, 1, 2))) void usage_error(const char *format, ...);

#endif
