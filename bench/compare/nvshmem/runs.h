/* Verified runs of NVSHMEM's device calls between two ranks. A CUDA or NVSHMEM error ends the process. */
#ifndef FERRY_BENCH_COMPARE_NVSHMEM_RUNS_H
#define FERRY_BENCH_COMPARE_NVSHMEM_RUNS_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Which call moves the data. SIGNAL moves none, and VALUE passes 8 bytes as an argument. */
enum form { FORM_SIGNAL, FORM_VALUE, FORM_THREAD, FORM_WARP, FORM_BLOCK };

struct run {
    bool is_ping_pong; /* or else scattered puts from rank 0 to rank 1 */
    enum form form;
    unsigned threads;
    uint64_t bytes; /* a multiple of 8 */
    uint64_t iters; /* rounds, or puts for each thread */
};

enum { MAX_ROUNDS = 1 << 20 };

/* Collective. `mpi_comm` points to the MPI_Comm of the two ranks. Rank 0 prints the version and the GPU. */
void runs_open(void *mpi_comm, int rank);
void runs_close(void);

/* The steps of a run. The ranks must pass a barrier between one step and the next. */
void run_prepare(const struct run *run);
uint64_t run_time_ns(const struct run *run);
const char *run_fault(const struct run *run); /* NULL if all that this rank received is right */

/* On rank 0, after a ping-pong: the time of each round. */
void run_round_trips_ns(const struct run *run, uint64_t *round_trips_ns);

#ifdef __cplusplus
}
#endif

#endif
