/* libfabric-compare SIZE...: Ferry's puts and a loop of fi_write, alternately, on one provider and memory. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ferry/device.h>

#include "base/clock.h"
#include "base/text.h"
#include "bench/compare/libfabric/bare.h"

enum { EXIT_USAGE = 2, FOOTPRINT = 16 << 20, MAX_SLOTS = 4096, ROUNDS = 5 };
enum variant { BARE, FERRY, VARIANTS };

#define ROUND_NS (100 * FERRY_MS)

static ferry_comm *comm;
static ferry_channel *channel;
static ferry_region *region;
static struct bare *bare;
static unsigned char *memory;
static int rank;

static void must(int status, const char *doing)
{
    if (status != FERRY_OK) {
        fprintf(stderr, "libfabric-compare: %s: %s\n", doing, ferry_last_error());
        exit(EXIT_FAILURE);
    }
}

static void put(struct writes writes)
{
    const ferry_port port = ferry_channel_port(channel);
    const ferry_ref ref = ferry_region_ref(region);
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
static void fill_or_check(struct writes writes, uint64_t run)
{
    for (uint64_t slot = 0; slot < writes.slots; slot++) {
        unsigned char *place = memory + (rank == 0 ? slot * writes.bytes : destination_of(writes, slot));
        unsigned wrong = 0;
        for (uint64_t i = 0; i < writes.bytes && rank == 0; i++)
            place[i] = byte_at(run, slot * writes.bytes + i);
        for (uint64_t i = 0; i < writes.bytes && rank == 1; i++)
            wrong |= place[i] ^ byte_at(run, slot * writes.bytes + i);
        if (wrong != 0) {
            fprintf(stderr, "libfabric-compare: a write of %" PRIu64 " bytes is wrong\n", writes.bytes);
            exit(EXIT_FAILURE);
        }
    }
}

/* Returns the writes a second, until both ranks are done. */
static double run(enum variant variant, struct writes writes)
{
    static uint64_t runs;
    uint64_t took_ns[2];
    runs++;
    if (rank == 0)
        fill_or_check(writes, runs);
    ferry_sleep(30 * FERRY_MS); /* until the other variant's threads have stopped spinning */
    must(ferry_barrier(comm), "starting a run");
    const uint64_t start = ferry_now_ns();
    if (variant == BARE)
        bare_write(bare, writes);
    else if (rank == 0)
        put(writes);
    must(ferry_allgather(comm, &(uint64_t){ferry_now_ns() - start}, took_ns, sizeof(*took_ns)),
         "ending a run");
    if (rank == 1)
        fill_or_check(writes, runs);
    return (double)writes.count * 1e9 / (double)took_ns[took_ns[1] > took_ns[0]];
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void measure(uint64_t bytes)
{
    struct writes writes[VARIANTS];
    double rates[VARIANTS][ROUNDS];
    uint64_t slots = 1;
    while (2 * slots * bytes <= FOOTPRINT && slots < MAX_SLOTS)
        slots *= 2;
    for (enum variant variant = 0; variant < VARIANTS; variant++) {
        writes[variant] = (struct writes){bytes, slots, slots};
        for (int i = 0; i < 2; i++)
            writes[variant].count = slots + (uint64_t)(run(variant, writes[variant]) * ROUND_NS / 1e9);
    }
    for (int round = 0; round < ROUNDS; round++)
        for (enum variant variant = 0; variant < VARIANTS; variant++)
            rates[variant][round] = run(variant, writes[variant]);
    for (enum variant variant = 0; variant < VARIANTS; variant++)
        qsort(rates[variant], ROUNDS, sizeof(double), compare);
    const double ours = rates[FERRY][ROUNDS / 2], baseline = rates[BARE][ROUNDS / 2];
    if (rank == 0)
        printf("%9" PRIu64 " %11.4f %11.4f %11.3f %11.3f %7.0f%%\n", bytes, ours / 1e6, baseline / 1e6,
               ours * (double)bytes / 1e9, baseline * (double)bytes / 1e9, 100 * ours / baseline);
    fflush(stdout);
}

static void start(void)
{
    char text[400], provider[64], nic[64];
    ferry_options options;
    must(ferry_options_init(&options), "reading the settings");
    must(ferry_options_set(&options, "FERRY_TRANSPORT", "libfabric"), "choosing libfabric");
    options.gpu = FERRY_NONE;
    must(ferry_comm_create(&options, &comm), "starting");
    must(ferry_transport_describe(comm, "libfabric", text, sizeof(text)), "asking for the provider");
    rank = ferry_comm_rank(comm);
    if (ferry_comm_size(comm) != 2 || sscanf(text, "%*[^,], %63s on %63[^,]", provider, nic) != 2) {
        fprintf(stderr, "libfabric-compare: it takes two ranks\n");
        exit(EXIT_USAGE);
    }
    must(ferry_alloc(comm, FERRY_MEMORY_HOST, FOOTPRINT, (void **)&memory), "allocating");
    must(ferry_region_share(comm, memory, FOOTPRINT, &region), "sharing memory");
    must(rank == 0 ? ferry_channel_open(comm, 1, NULL, &channel) : FERRY_OK, "opening a channel");
    bare = bare_open(comm, provider, nic, memory, FOOTPRINT);
    if (rank == 0)
        printf("%s\n    bytes   Ferry M/s    bare M/s  Ferry GB/s   bare GB/s    ratio\n", text);
}

/* Returns 0 if the size is invalid. */
static uint64_t size_from(const char *text)
{
    uint64_t bytes = 0;
    return ferry_parse_size(text, &bytes) && bytes <= FOOTPRINT / 2 ? bytes : 0;
}

int main(int argc, char **argv)
{
    bool is_ok = argc > 1;
    for (int i = 1; i < argc; i++)
        is_ok = is_ok && size_from(argv[i]) > 0;
    if (!is_ok) {
        fprintf(stderr, "Usage: mpirun -np 2 libfabric-compare SIZE... (such as 8 or 64K; at most 8M)\n");
        return EXIT_USAGE;
    }
    start();
    for (int i = 1; i < argc; i++)
        measure(size_from(argv[i]));
    must(ferry_barrier(comm), "ending");
    bare_close(bare);
    must(ferry_comm_destroy(comm), "ending");
    ferry_free(memory);
    return EXIT_SUCCESS;
}
