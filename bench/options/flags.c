/* Parses ferry-bench's command line with getopt_long. */
#include "bench/options/flags.h"

#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/text.h"

enum flag {
    FORMAT,
    FILE_NAME,
    PROGRESS,
    TRANSPORT,
    PRODUCER,
    COPY,
    PATH,
    CREW,
    FIFO_SIZE,
    ITERS,
    MIN_BYTES,
    MAX_BYTES,
    OP,
    PATTERN,
    GAP,
    WAITERS,
    PARALLEL,
    BLOCKS,
    GROUPS,
    CHANNELS,
    COMMUNICATORS,
    MEMORY,
    PEER_MEMORY,
    REGION_COUNTS,
    CHANNEL,
    PAYLOAD,
    SIZES,
    DTYPE,
    ALGORITHM,
    GRAPH,
    WORK_ONLY,
    SYNC_ONLY,
    TOKENS,
    HIDDEN,
    EXPERTS,
    TOP_K,
    FP8,
    VERBOSE,
    HELP,
    FLAG_COUNT,
};

enum {
    ANY_TEST = 0,
    SIGNAL = 1 << BENCH_SIGNAL,
    FIFO = 1 << BENCH_FIFO,
    LATENCY = 1 << BENCH_LATENCY,
    PUT = 1 << BENCH_PUT,
    BANDWIDTH = 1 << BENCH_BANDWIDTH,
    ALLREDUCE = 1 << BENCH_ALLREDUCE,
    DECODE = 1 << BENCH_DECODE,
    MOE = 1 << BENCH_MOE,
    IDLE = 1 << BENCH_IDLE,
    REGIONS = 1 << BENCH_REGIONS
};

static const struct {
    const char *name;
    unsigned tests;
    bool is_switch; /* it takes no value */
} options[FLAG_COUNT] = {
    [FORMAT] = {"--output-format", ANY_TEST, false},
    [FILE_NAME] = {"--output-file", ANY_TEST, false},
    [PROGRESS] = {"--progress", ANY_TEST, false},
    [TRANSPORT] = {"--transport", ANY_TEST, false},
    [PRODUCER] = {"--producer", ANY_TEST, false},
    [COPY] = {"--copy", ANY_TEST, false},
    [PATH] = {"--path", ANY_TEST, false},
    [CREW] = {"--crew", LATENCY | PUT, false},
    [FIFO_SIZE] = {"--fifo-size", ANY_TEST, false},
    [ITERS] = {"--iters", ANY_TEST, false},
    [MIN_BYTES] = {"--min-bytes", ANY_TEST, false},
    [MAX_BYTES] = {"--max-bytes", ANY_TEST, false},
    [OP] = {"--op", PUT | ALLREDUCE, false},
    [PATTERN] = {"--pattern", BANDWIDTH, false},
    [GAP] = {"--gap-us", LATENCY, false},
    [WAITERS] = {"--waiters", LATENCY, false},
    [PARALLEL] = {"--parallel", SIGNAL | FIFO | PUT, false},
    [BLOCKS] = {"--blocks", SIGNAL | FIFO | ALLREDUCE | DECODE | MOE, false},
    [GROUPS] = {"--groups", SIGNAL, false},
    [CHANNELS] = {"--channels", SIGNAL, false},
    [COMMUNICATORS] = {"--communicators", IDLE, false},
    [MEMORY] = {"--memory", PUT | REGIONS | ALLREDUCE | DECODE, false},
    [PEER_MEMORY] = {"--peer-memory", PUT, false},
    [REGION_COUNTS] = {"--regions", REGIONS, false},
    [CHANNEL] = {"--channel", LATENCY, false},
    [PAYLOAD] = {"--payload", SIGNAL, false},
    [SIZES] = {"--bytes", LATENCY | PUT | ALLREDUCE, false},
    [DTYPE] = {"--dtype", ALLREDUCE, false},
    [ALGORITHM] = {"--algorithm", ALLREDUCE | DECODE, false},
    [GRAPH] = {"--graph", ALLREDUCE | DECODE | MOE, true},
    [WORK_ONLY] = {"--work-only", DECODE, true},
    [SYNC_ONLY] = {"--sync-only", DECODE, true},
    [TOKENS] = {"--tokens", MOE, false},
    [HIDDEN] = {"--hidden", MOE, false},
    [EXPERTS] = {"--experts", MOE, false},
    [TOP_K] = {"--top-k", MOE, false},
    [FP8] = {"--fp8", MOE, true},
    [VERBOSE] = {"--verbose", ANY_TEST, true},
    [HELP] = {"--help", ANY_TEST, true},
};

/* getopt_long returns this plus the flag for a long option, which no letter can be taken for. */
enum { FIRST_LONG_CODE = 256 };

const char *const benchmark_names[] = {"signal",    "fifo",    "latency", "put",  "bandwidth",
                                       "allreduce", "decode",  "moe",     "idle", "bare",
                                       "regions",   "startup", NULL};
static const char *const formats[] = {"human", "json", NULL};
static const char *const progress_choices[] = {"auto", "always", "never", NULL};
static const char *const transports[] = {"auto", "shm", "cuda_ipc", "verbs", "ucx", "libfabric", "tcp", NULL};
static const char *const producers[] = {"auto", "gpu", "cpu", NULL};
static const char *const copies[] = {"auto", "engine", "kernel", NULL};
static const char *const paths[] = {"auto", "proxy", NULL};
const char *const crew_names[] = {"thread", "warp", "block", NULL};
const char *const put_op_names[] = {"put", "get", "strided", "adjacent", "inline", NULL};
const char *const channel_names[] = {"port", "memory", "packets", NULL};
const char *const pattern_names[] = {"write",      "read",      "both-ways", "one-to-all",
                                     "all-to-one", "multicast", NULL};

#define GIB ((uint64_t)1 << 30)

enum { MAX_REGIONS = 65536, MAX_NAMES = 32 };

const char *memory_name(int kind)
{
    return kind == MEMORY_FERRY ? "ferry" : memory_kind_names[kind];
}

static int one_of(const char *name, const char *value, const char *const *words)
{
    char allowed[160] = "";
    for (int i = 0; words[i]; i++) {
        if (strcasecmp(value, words[i]) == 0)
            return i;
        ferry_append(allowed, sizeof(allowed), "%s%s", i > 0 ? ", " : "", words[i]);
    }
    usage_error("%s cannot be \"%s\"; allowed: %s", name, value, allowed);
}

static uint64_t within(const char *name, const char *value, bool (*parse)(const char *, uint64_t *),
                       uint64_t least, uint64_t most)
{
    uint64_t number = 0;
    if (!parse(value, &number) || number < least || number > most)
        usage_error("%s cannot be \"%s\"; allowed: %" PRIu64 " to %" PRIu64, name, value, least, most);
    return number;
}

static int memory_named(const char *name, const char *value)
{
    const char *names[MEMORY_FERRY + 2] = {NULL};
    for (int kind = 0; kind <= MEMORY_FERRY; kind++)
        names[kind] = memory_name(kind);
    return one_of(name, value, names);
}

/* For the library's enums, whose names end with NULL. */
static int library_value(enum flag option, const char *value)
{
    const char *names[MAX_NAMES] = {NULL};
    for (int i = 0; i < MAX_NAMES - 1 && (i == 0 || names[i - 1]); i++)
        names[i] = option == DTYPE ? ferry_datatype_name((enum ferry_datatype)i)
                   : option == OP  ? ferry_reduction_name((enum ferry_reduction)i)
                                   : ferry_algorithm_name((enum ferry_algorithm)i);
    return one_of(options[option].name, value, names);
}

/* Returns how many there are. */
static unsigned parse_counts(const char *name, const char *list, uint64_t least, uint64_t most,
                             uint64_t *counts)
{
    unsigned found = 0;
    do {
        char item[32];
        const size_t length = strcspn(list, ",");
        snprintf(item, sizeof(item), "%.*s", (int)length, list);
        const uint64_t count = within(name, item, ferry_parse_size, least, most);
        for (unsigned i = 0; i < found; i++)
            if (counts[i] == count)
                usage_error("%s lists %s twice", name, item);
        if (found == MAX_IN_LIST)
            usage_error("%s takes at most %d counts", name, MAX_IN_LIST);
        counts[found++] = count;
        list += length;
    } while (*list++ == ',');
    return found;
}

static void set(struct flags *flags, enum flag option, const char *value)
{
    const char *name = options[option].name;
    switch (option) {
    case FORMAT:
        flags->json = one_of(name, value, formats) == 1;
        break;
    case FILE_NAME:
        flags->output_file = value;
        break;
    case PROGRESS:
        flags->progress = (enum progress_choice)one_of(name, value, progress_choices);
        break;
    case TRANSPORT:
        flags->transport = transports[one_of(name, value, transports)];
        break;
    case PRODUCER:
        flags->producer = (enum producer)one_of(name, value, producers);
        break;
    case COPY:
        flags->copy = copies[one_of(name, value, copies)];
        break;
    case PATH:
        flags->path = paths[one_of(name, value, paths)];
        break;
    case CREW:
        flags->crew = (enum crew_kind)one_of(name, value, crew_names);
        break;
    case OP:
        flags->op_name = value;
        break;
    case DTYPE:
        flags->type = (enum ferry_datatype)library_value(option, value);
        break;
    case ALGORITHM:
        flags->algorithm = (enum ferry_algorithm)library_value(option, value);
        break;
    case SIZES:
        flags->size_count = parse_counts(name, value, 0, LARGEST_SIZE, flags->sizes);
        break;
    case PATTERN:
        flags->pattern = (enum bandwidth_pattern)one_of(name, value, pattern_names);
        flags->one_pattern = true;
        break;
    case FIFO_SIZE:
        flags->fifo_size = within(name, value, ferry_parse_size, 2, 1 << 20);
        break;
    case ITERS:
        flags->iters = within(name, value, ferry_parse_size, 1, 100000000);
        break;
    case MIN_BYTES:
        flags->min_bytes = within(name, value, ferry_parse_size, 0, LARGEST_SIZE);
        flags->has_min_bytes = true;
        break;
    case MAX_BYTES:
        flags->max_bytes = within(name, value, ferry_parse_size, 0, LARGEST_SIZE);
        flags->has_max_bytes = true;
        break;
    case GAP:
        flags->gap_us = within(name, value, ferry_parse_number, 0, 10000000);
        break;
    case WAITERS:
        flags->waiters = within(name, value, ferry_parse_size, 1, 4096);
        break;
    case PARALLEL:
        flags->parallel_count = parse_counts(name, value, 1, MAX_THREADS, flags->parallel);
        break;
    case REGION_COUNTS:
        flags->region_count = parse_counts(name, value, 1, MAX_REGIONS, flags->regions);
        break;
    case MEMORY:
        flags->memory = memory_named(name, value);
        flags->has_memory = true;
        break;
    case PEER_MEMORY:
        flags->peer_memory = memory_named(name, value);
        flags->has_peer_memory = true;
        break;
    case CHANNEL:
        flags->channel = (enum channel_kind)one_of(name, value, channel_names);
        break;
    case BLOCKS:
        flags->blocks = within(name, value, ferry_parse_size, 1, 4096);
        break;
    case GROUPS:
        flags->groups = within(name, value, ferry_parse_size, 1, MAX_GROUPS);
        break;
    case CHANNELS:
        flags->channels = within(name, value, ferry_parse_size, 1, 65536);
        break;
    case COMMUNICATORS:
        flags->communicators = within(name, value, ferry_parse_number, 1, 256);
        break;
    case PAYLOAD:
        flags->payload = within(name, value, ferry_parse_size, 0, GIB);
        break;
    case GRAPH:
        flags->graph = true;
        break;
    case WORK_ONLY:
        flags->work_only = true;
        break;
    case SYNC_ONLY:
        flags->sync_only = true;
        break;
    case TOKENS:
        flags->tokens = within(name, value, ferry_parse_size, 1, 16384);
        break;
    case HIDDEN:
        flags->hidden = within(name, value, ferry_parse_size, 128, 1 << 20);
        break;
    case EXPERTS:
        flags->experts = within(name, value, ferry_parse_size, 1, 4096);
        break;
    case TOP_K:
        flags->top_k = within(name, value, ferry_parse_number, 1, 32);
        break;
    case FP8:
        flags->fp8 = true;
        break;
    case VERBOSE:
        flags->verbose = true;
        break;
    case HELP:
    default:
        fputs(bench_help, stdout);
        exit(0);
    }
}

/* FLAG_COUNT if getopt_long's code stands for none. */
static enum flag flag_of(int code)
{
    switch (code) {
    case 'o':
        return FORMAT;
    case 'f':
        return FILE_NAME;
    case 'v':
        return VERBOSE;
    case 'h':
        return HELP;
    default:
        return code >= FIRST_LONG_CODE ? (enum flag)(code - FIRST_LONG_CODE) : FLAG_COUNT;
    }
}

/* Says why getopt_long has refused an option. `word` is the last one that it has passed. */
__attribute__((noreturn)) static void refuse_option(const char *word)
{
    const enum flag known = flag_of(optopt);
    if (known != FLAG_COUNT)
        usage_error("%s %s", options[known].name,
                    options[known].is_switch ? "takes no value" : "needs a value");
    if (optopt != 0)
        usage_error("there is no option -%c; allowed: -o, -f, -v, -h, and long options after two dashes",
                    optopt);
    char name[64];
    snprintf(name, sizeof(name), "%.*s", (int)strcspn(word, "="), word);
    const char *nearest = options[0].name;
    for (enum flag option = FORMAT; option < FLAG_COUNT; option++)
        if (ferry_edit_distance(name, options[option].name) < ferry_edit_distance(name, nearest))
            nearest = options[option].name;
    usage_error("there is no option %s; the nearest is %s", name, nearest);
}

static const char *only_test(const char *earlier, const char *word)
{
    if (earlier)
        usage_error("one test at a time: \"%s\" follows \"%s\"", word, earlier);
    return word;
}

_Static_assert(FLAG_COUNT <= 64, "`given` has a bit for each flag");

static void refuse_other_tests_options(const struct flags *flags, uint64_t given)
{
    for (enum flag option = FORMAT; option < FLAG_COUNT; option++)
        if ((given >> option & 1) && options[option].tests &&
            !(options[option].tests >> flags->benchmark & 1))
            usage_error("%s is not an option of %s", options[option].name, benchmark_names[flags->benchmark]);
}

/* The test may be named after the option. */
static void set_op(struct flags *flags)
{
    if (flags->benchmark == BENCH_PUT)
        flags->op = (enum put_op)one_of(options[OP].name, flags->op_name, put_op_names);
    else
        flags->reduction = (enum ferry_reduction)library_value(OP, flags->op_name);
}

struct flags flags_parse(int argc, char **argv)
{
    struct flags flags = {.output_file = "report.jsonl",
                          .type = FERRY_BF16,
                          .channels = 1,
                          .communicators = 1,
                          .memory = MEMORY_FERRY,
                          .tokens = 128,
                          .hidden = 7168,
                          .experts = 64,
                          .top_k = 8,
                          .regions = {1000, 10000},
                          .region_count = 2};
    const char *test = NULL;
    uint64_t given = 0;
    struct option long_options[FLAG_COUNT + 1] = {{NULL, 0, NULL, 0}};
    for (int i = 0; i < FLAG_COUNT; i++)
        long_options[i] = (struct option){options[i].name + strlen("--"),
                                          options[i].is_switch ? no_argument : required_argument, NULL,
                                          FIRST_LONG_CODE + i};
    opterr = 0;
    /* The leading dash lets options follow the test even with POSIXLY_CORRECT. The test has the code 1. */
    for (int code; (code = getopt_long(argc, argv, "-o:f:vh", long_options, NULL)) != -1;) {
        if (code == '?')
            refuse_option(argv[optind - 1]);
        if (code == 1) {
            test = only_test(test, optarg);
            continue;
        }
        /* getopt leaves the sign of "-f=name" in the value. */
        const bool has_sign = optarg && optarg == argv[optind - 1] + 2 && *optarg == '=';
        set(&flags, flag_of(code), has_sign ? optarg + 1 : optarg);
        given |= (uint64_t)1 << flag_of(code);
    }
    for (int i = optind; i < argc; i++)
        test = only_test(test, argv[i]);
    flags.benchmark = (enum benchmark)one_of("TEST", test ? test : "", benchmark_names);
    refuse_other_tests_options(&flags, given);
    if (flags.op_name)
        set_op(&flags);
    /* Naming a file asks for a report. */
    flags.json |= (given >> FILE_NAME & 1) && !(given >> FORMAT & 1);
    return flags;
}
