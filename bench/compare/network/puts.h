/* Times Ferry's puts between two CPU ranks, alternately with a bare loop over the same network and memory. */
#ifndef FERRY_BENCH_COMPARE_NETWORK_PUTS_H
#define FERRY_BENCH_COMPARE_NETWORK_PUTS_H

#include <ferry/ferry.h>

enum { FOOTPRINT = 16 << 20, ROUNDS = 5, MAX_CHANNELS = 2 };

/* Write n takes slot n % slots of rank 0's memory to a slot of rank 1's. */
struct writes {
    uint64_t bytes, slots, count;
};

/* Backwards, so that no two can be coalesced. */
static inline uint64_t destination_of(struct writes writes, uint64_t slot)
{
    return (writes.slots - 1 - slot) * writes.bytes;
}

struct comparison {
    ferry_comm *comm;
    int rank;
    unsigned char *memory; /* FOOTPRINT bytes */
    ferry_region *region;
    int channel_count;
    ferry_channel *channels[MAX_CHANNELS]; /* each gets a column */
    void *bare;
    void (*bare_write)(void *bare, struct writes writes); /* when rank 1 returns, all have arrived */
};

/* Ends the program unless the status is FERRY_OK. */
void must(int status, const char *doing);

/* Checks that the arguments are sizes, and starts with one channel over that transport. */
struct comparison comparison_begin(int argc, char **argv, const char *transport);
void comparison_add_channel(struct comparison *comparison, const char *transport);

/* Waits until the threads of the last run have stopped spinning, and then for the other rank. */
void comparison_settle(const struct comparison *comparison);

/* Prints a row for each size among the arguments. */
void comparison_measure(const struct comparison *comparison, int argc, char **argv);
void comparison_end(const struct comparison *comparison);

/* Sorts the values. */
double median_of(double *values, size_t count);

#endif
