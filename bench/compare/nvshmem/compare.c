/*
 * The work of ferry-bench latency and put, done with NVSHMEM: mpirun -np 2 nvshmem-compare. The ranks meet
 * through MPI, because NVSHMEM's barrier is a kernel that spins with no timeout.
 */
#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench/compare/nvshmem/runs.h"

#define TARGET_NS ((uint64_t)200000000)

static const char *const form_names[] = {"signal", "value", "thread", "warp", "block"};

static int rank;

/* Returns the slower rank's nanoseconds. After a fault both ranks exit, with no kernel left running. */
static uint64_t run_verified(const struct run *run)
{
    run_prepare(run);
    MPI_Barrier(MPI_COMM_WORLD);
    uint64_t took_ns = run_time_ns(run);
    MPI_Allreduce(MPI_IN_PLACE, &took_ns, 1, MPI_UINT64_T, MPI_MAX, MPI_COMM_WORLD);
    const char *fault = run_fault(run);
    int has_failed = fault != NULL;
    if (fault)
        fprintf(stderr, "nvshmem-compare: rank %d: %" PRIu64 " bytes by %s: %s\n", rank, run->bytes,
                form_names[run->form], fault);
    MPI_Allreduce(MPI_IN_PLACE, &has_failed, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    if (has_failed)
        _Exit(1);
    return took_ns;
}

/* Warms up, sets the count that fills TARGET_NS as ferry-bench does, and returns the time of that run. */
static uint64_t measure(struct run *run)
{
    run->iters = 1;
    run_verified(run);
    uint64_t took_ns = run_verified(run);
    while (took_ns < TARGET_NS / 10 && run->iters * 8 <= MAX_ROUNDS) {
        run->iters *= 8;
        took_ns = run_verified(run);
    }
    const uint64_t fitting = run->iters * TARGET_NS / (took_ns + 1) + 1;
    run->iters = fitting < MAX_ROUNDS ? fitting : MAX_ROUNDS;
    return run_verified(run);
}

static int compare(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static double one_way_us(const uint64_t *sorted_round_trips_ns, uint64_t count, unsigned percent)
{
    const uint64_t place = (count * percent + 99) / 100 - 1;
    return (double)sorted_round_trips_ns[place] / 2e3;
}

static void latency(enum form form, uint64_t bytes)
{
    static uint64_t round_trips_ns[MAX_ROUNDS];
    const unsigned threads = form == FORM_BLOCK ? 256 : form == FORM_WARP ? 32 : 1;
    struct run run = {.is_ping_pong = true, .form = form, .threads = threads, .bytes = bytes};
    measure(&run);
    if (rank != 0)
        return;
    run_round_trips_ns(&run, round_trips_ns);
    qsort(round_trips_ns, run.iters, sizeof(round_trips_ns[0]), compare);
    printf("latency %6" PRIu64 " bytes  %-6s %4u threads  p50 %7.2f us  p99 %7.2f us\n", bytes,
           form_names[form], threads, one_way_us(round_trips_ns, run.iters, 50),
           one_way_us(round_trips_ns, run.iters, 99));
}

static void scattered_puts(enum form form, uint64_t bytes)
{
    struct run run = {.form = form, .threads = 512, .bytes = bytes};
    const uint64_t took_ns = measure(&run);
    const double rate = (double)(run.iters * run.threads) * 1e9 / (double)took_ns;
    if (rank == 0)
        printf("put     %6" PRIu64 " bytes  %-6s %4u threads  %9.3f M puts/s %8.2f GB/s\n", bytes,
               form_names[form], run.threads, rate / 1e6, rate * (double)bytes / 1e9);
}

int main(int argc, char **argv)
{
    MPI_Comm world = MPI_COMM_WORLD;
    int size = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(world, &rank);
    MPI_Comm_size(world, &size);
    if (size != 2 || argc > 1) {
        if (rank == 0)
            fputs("Usage: mpirun -np 2 nvshmem-compare\n", stderr);
        MPI_Finalize();
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    runs_open(&world, rank);
    latency(FORM_SIGNAL, 0);
    latency(FORM_VALUE, 8);
    latency(FORM_THREAD, 8);
    for (enum form form = FORM_THREAD; form <= FORM_BLOCK; form++) {
        latency(form, 1 << 10);
        latency(form, 16 << 10);
    }
    scattered_puts(FORM_VALUE, 8);
    for (enum form form = FORM_THREAD; form <= FORM_WARP; form++) {
        scattered_puts(form, 8);
        scattered_puts(form, 1 << 10);
    }
    runs_close();
    MPI_Finalize();
    return 0;
}
