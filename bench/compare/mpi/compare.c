/* mpi-compare SIZE...: MPI_Allreduce of an f32 sum in place, timed as ferry-bench allreduce times its own. */
#include <inttypes.h>
#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/text.h"
#include "bench/allreduce/batches.h"

enum { EXIT_USAGE = 2, PERIOD = 1021, PAGE_BYTES = 4096 };

struct buffer {
    float *data;
    int count;
};

static int rank, size;

static void allreduce(struct buffer buffer, uint64_t times)
{
    for (uint64_t i = 0; i < times; i++)
        MPI_Allreduce(MPI_IN_PLACE, buffer.data, buffer.count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static double largest(double mine)
{
    MPI_Allreduce(MPI_IN_PLACE, &mine, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return mine;
}

/* The wrong elements of the worst rank, after a call on fresh data. */
static double verify(struct buffer buffer)
{
    const int sum_of_ranks = size * (size - 1) / 2;
    int wrong = 0;
    for (int i = 0; i < buffer.count; i++)
        buffer.data[i] = (float)(i % PERIOD + rank);
    allreduce(buffer, 1);
    for (int i = 0; i < buffer.count; i++)
        wrong += buffer.data[i] != (float)(i % PERIOD * size + sum_of_ranks);
    return largest(wrong);
}

static double batch_seconds(struct buffer buffer, uint64_t calls)
{
    const double start = MPI_Wtime();
    allreduce(buffer, calls);
    return MPI_Wtime() - start;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double us_for_a_call(struct buffer buffer, uint64_t calls)
{
    const unsigned batches = batches_in_row((uint64_t)(largest(batch_seconds(buffer, calls)) * 1e9));
    double seconds[MAX_BATCHES];
    allreduce(buffer, calls);
    for (unsigned batch = 0; batch < batches; batch++)
        seconds[batch] = batch_seconds(buffer, calls);
    qsort(seconds, batches, sizeof(*seconds), compare);
    return largest(seconds[(batches - 1) / 2]) * 1e6 / (double)calls;
}

static bool measure(uint64_t bytes)
{
    const struct buffer buffer = {aligned_alloc(PAGE_BYTES, (bytes / PAGE_BYTES + 1) * PAGE_BYTES),
                                  (int)(bytes / sizeof(float))};
    if (!buffer.data) {
        fprintf(stderr, "mpi-compare: there is no room for %" PRIu64 " bytes\n", bytes);
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
        return false;
    }
    double wrong = verify(buffer);
    const double time_us = us_for_a_call(buffer, calls_in_batch(bytes));
    wrong += verify(buffer);
    if (rank == 0)
        printf("%11" PRIu64 " %12.2f %10.2f %6.0f\n", bytes, time_us, (double)bytes / time_us / 1e3, wrong);
    fflush(stdout);
    free(buffer.data);
    return wrong == 0;
}

/* Returns 0 if the size is invalid. */
static uint64_t size_from(const char *text)
{
    uint64_t bytes = 0;
    return ferry_parse_size(text, &bytes) && bytes % sizeof(float) == 0 && bytes / sizeof(float) <= INT_MAX
               ? bytes
               : 0;
}

int main(int argc, char **argv)
{
    bool is_ok = argc > 1;
    for (int i = 1; i < argc; i++)
        is_ok = is_ok && size_from(argv[i]) > 0;
    if (!is_ok) {
        fprintf(stderr, "Usage: mpirun -np N mpi-compare SIZE... (such as 896K; multiples of 4, under 8G)\n");
        return EXIT_USAGE;
    }
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (rank == 0)
        printf("MPI_Allreduce: f32 sum in place, ranks: %d\n      bytes    time (us)   alg GB/s  wrong\n",
               size);
    for (int i = 1; i < argc && is_ok; i++)
        is_ok = measure(size_from(argv[i]));
    MPI_Finalize();
    return is_ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
