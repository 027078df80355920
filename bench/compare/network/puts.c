#include "bench/compare/network/puts.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <ferry/device.h>

#include "base/clock.h"
#include "base/text.h"

enum { EXIT_USAGE = 2, MAX_SLOTS = 4096 };

#define ROUND_NS (100 * FERRY_MS)

void must(int status, const char *doing)
{
    if (status != FERRY_OK) {
        fprintf(stderr, "%s: %s: %s\n", program_invocation_short_name, doing, ferry_last_error());
        exit(EXIT_FAILURE);
    }
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median_of(double *values, size_t count)
{
    qsort(values, count, sizeof(*values), compare);
    return values[count / 2];
}

/* ---- One run ---- */

static void put(ferry_channel *channel, ferry_ref ref, struct writes writes)
{
    const ferry_port port = ferry_channel_port(channel);
    int status = FERRY_OK;
    for (uint64_t n = 0; n < writes.count && status == FERRY_OK; n++) {
        const uint64_t slot = n & (writes.slots - 1);
        status = ferry_put(&port, ref, destination_of(writes, slot), ref, slot * writes.bytes, writes.bytes);
    }
    if (status != FERRY_OK || ferry_flush(&port) != FERRY_OK)
        must(ferry_channel_status(channel) == FERRY_OK ? FERRY_ERR_TIMEOUT : FERRY_ERR_REMOTE, "putting");
}

static unsigned char byte_at(uint64_t run, uint64_t offset)
{
    return (unsigned char)((offset * 0x9e3779b1 >> 13) + run);
}

/* Rank 0 fills the slots, and rank 1 checks them. */
static void fill_or_check(const struct comparison *comparison, struct writes writes, uint64_t run)
{
    const int rank = comparison->rank;
    for (uint64_t slot = 0; slot < writes.slots; slot++) {
        unsigned char *place =
            comparison->memory + (rank == 0 ? slot * writes.bytes : destination_of(writes, slot));
        unsigned wrong = 0;
        for (uint64_t i = 0; i < writes.bytes && rank == 0; i++)
            place[i] = byte_at(run, slot * writes.bytes + i);
        for (uint64_t i = 0; i < writes.bytes && rank == 1; i++)
            wrong |= place[i] ^ byte_at(run, slot * writes.bytes + i);
        if (wrong != 0) {
            fprintf(stderr, "%s: a write of %" PRIu64 " bytes is wrong\n", program_invocation_short_name,
                    writes.bytes);
            exit(EXIT_FAILURE);
        }
    }
}

void comparison_settle(const struct comparison *comparison)
{
    ferry_sleep(120 * FERRY_MS); /* FERRY_SPIN_US and a little more */
    must(ferry_barrier(comparison->comm), "starting a run");
}

/* The variant after the last channel is the bare loop. Returns the writes a second, until both ranks are
 * done. */
static double run(const struct comparison *comparison, int variant, struct writes writes)
{
    static uint64_t runs;
    uint64_t took_ns[2];
    runs++;
    if (comparison->rank == 0)
        fill_or_check(comparison, writes, runs);
    comparison_settle(comparison);
    const uint64_t start = ferry_now_ns();
    if (variant == comparison->channel_count)
        comparison->bare_write(comparison->bare, writes);
    else if (comparison->rank == 0)
        put(comparison->channels[variant], ferry_region_ref(comparison->region), writes);
    must(ferry_allgather(comparison->comm, &(uint64_t){ferry_now_ns() - start}, took_ns, sizeof(*took_ns)),
         "ending a run");
    if (comparison->rank == 1)
        fill_or_check(comparison, writes, runs);
    return (double)writes.count * 1e9 / (double)took_ns[took_ns[1] > took_ns[0]];
}

/* ---- The table ---- */

/* Returns 0 if the size is invalid. */
static uint64_t size_from(const char *text)
{
    uint64_t bytes = 0;
    return ferry_parse_size(text, &bytes) && bytes <= FOOTPRINT / 2 ? bytes : 0;
}

static void measure(const struct comparison *comparison, uint64_t bytes)
{
    const int bare = comparison->channel_count;
    struct writes writes[MAX_CHANNELS + 1];
    double rates[MAX_CHANNELS + 1][ROUNDS];
    uint64_t slots = 1;
    while (2 * slots * bytes <= FOOTPRINT && slots < MAX_SLOTS)
        slots *= 2;
    for (int variant = 0; variant <= bare; variant++) {
        writes[variant] = (struct writes){bytes, slots, slots};
        for (int i = 0; i < 2; i++)
            writes[variant].count =
                slots + (uint64_t)(run(comparison, variant, writes[variant]) * ROUND_NS / 1e9);
    }
    for (int round = 0; round < ROUNDS; round++)
        for (int variant = 0; variant <= bare; variant++)
            rates[variant][round] = run(comparison, variant, writes[variant]);
    if (comparison->rank != 0)
        return;
    printf("%9" PRIu64, bytes);
    for (int variant = 0; variant <= bare; variant++) {
        const double rate = median_of(rates[variant], ROUNDS);
        printf(" %12.4f %9.3f", rate / 1e6, rate * (double)bytes / 1e9);
    }
    printf(" %6.2f\n", median_of(rates[0], ROUNDS) / median_of(rates[bare], ROUNDS));
    fflush(stdout);
}

void comparison_measure(const struct comparison *comparison, int argc, char **argv)
{
    if (comparison->rank == 0) {
        printf("%9s", "bytes");
        for (int i = 0; i < comparison->channel_count; i++)
            printf(" %8s M/s %9s", ferry_channel_transport(comparison->channels[i]), "GB/s");
        printf(" %8s M/s %9s %6s\n", "bare", "GB/s", "ratio");
    }
    for (int i = 1; i < argc; i++)
        measure(comparison, size_from(argv[i]));
}

/* ---- Beginning and end ---- */

static void exit_with_usage(void)
{
    fprintf(stderr, "Usage: mpirun -np 2 %s SIZE... (such as 8 or 64K; at most 8M)\n",
            program_invocation_short_name);
    exit(EXIT_USAGE);
}

void comparison_add_channel(struct comparison *comparison, const char *transport)
{
    const ferry_channel_options options = {.transport = transport,
                                           .tag = (uint32_t)comparison->channel_count};
    must(ferry_channel_open(comparison->comm, 1 - comparison->rank, &options,
                            &comparison->channels[comparison->channel_count++]),
         "opening a channel");
}

struct comparison comparison_begin(int argc, char **argv, const char *transport)
{
    struct comparison made = {.comm = NULL};
    ferry_options options;
    bool are_sizes = argc > 1;
    for (int i = 1; i < argc; i++)
        are_sizes = are_sizes && size_from(argv[i]) > 0;
    if (!are_sizes)
        exit_with_usage();
    must(ferry_options_init(&options), "reading the settings");
    options.gpu = FERRY_NONE;
    must(ferry_comm_create(&options, &made.comm), "starting");
    made.rank = ferry_comm_rank(made.comm);
    if (ferry_comm_size(made.comm) != 2)
        exit_with_usage();
    must(ferry_alloc(made.comm, FERRY_MEMORY_HOST, FOOTPRINT, (void **)&made.memory), "allocating");
    must(ferry_region_share(made.comm, made.memory, FOOTPRINT, &made.region), "sharing memory");
    comparison_add_channel(&made, transport);
    return made;
}

void comparison_end(const struct comparison *comparison)
{
    must(ferry_barrier(comparison->comm), "ending");
    must(ferry_comm_destroy(comparison->comm), "ending");
    ferry_free(comparison->memory);
}
