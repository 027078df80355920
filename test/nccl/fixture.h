/*
 * The fixture of the NCCL tests. Its ranks use only NCCL's calls, on the CPU or on GPU 0 as the command line
 * says.
 */
#ifndef FERRY_TEST_NCCL_FIXTURE_H
#define FERRY_TEST_NCCL_FIXTURE_H

#include <stdlib.h>
#include <string.h>

#include "harness/stream.h"
#include "nccl/abi.h"
#include "test/support/check.h"

/* LOTS is more than a p2p FIFO holds, so a send cannot finish before its receive has started. */
enum { FEW = 1000, LOTS = TEST_IS_SANITIZED ? 3 << 17 : 3 << 20 };

extern bool on_gpu;

struct rank {
    int id, size;
    ncclUniqueId unique_id;
    ncclComm_t comm; /* destroyed after the body, unless that sets it to NULL */
    struct stream stream;
};

/* Each rank is a process, and the last one makes the id. Without `joins`, the body makes the communicator. */
void run_ranks(int size, bool joins, void (*body)(struct rank *));

/* The same for each way to join ranks: as one island, in pairs, and as an island each over shm and tcp. */
void run_ranks_each_way(int size, void (*body)(struct rank *));

/* Followed by the body, which sees `rank`. */
#define TEST_RANKS(name, size, joins)           \
    static void name##_body(struct rank *rank); \
    TEST(name)                                  \
    {                                           \
        run_ranks(size, joins, name##_body);    \
    }                                           \
    static void name##_body(struct rank *rank)

/* A barrier that does not use the library. */
void test_barrier(const struct rank *rank);

void check_result(const char *file, int line, const char *text, ncclResult_t got, ncclResult_t wanted,
                  const char *words);

#define NCCL_OK(call) check_result(__FILE__, __LINE__, #call, call, ncclSuccess, NULL)

/* The call gives that result, and ncclGetLastError() contains `words` unless that is NULL. */
#define NCCL_GIVES(call, wanted, words) check_result(__FILE__, __LINE__, #call, call, wanted, words)
#define INVALID(call, words) NCCL_GIVES(call, ncclInvalidArgument, words)

/* The first asynchronous result that is not `passing`. */
ncclResult_t async_result_after(ncclComm_t comm, ncclResult_t passing);

/* Returns once that rank's process has ended, and this one's library has had time to notice. */
void await_exit(int id);

/* Whether the rank's stream runs empty within that time. */
bool stream_ends_within(const struct rank *rank, unsigned ms);

/*
 * Given a call's immediate result, waits until it has failed or the stream is done, and returns its result.
 */
ncclResult_t final_result(const struct rank *rank, ncclResult_t queued);

/* Buffers come from ncclMemAlloc, and are freed at the exit. */
void *buffer_of(const struct rank *rank, const void *bytes, size_t count);
void read_back(const struct rank *rank, void *to, const void *buffer, size_t bytes);

/* Element i is first + i * step. Checking waits for the rank's stream. */
int *series(const struct rank *rank, size_t count, int first, int step);
bool is_series(const struct rank *rank, const int *buffer, size_t count, int first, int step);

/* Checks the communicator's numbers, and an allreduce on it. */
void exercise(const struct rank *rank, ncclComm_t comm, int id, int size);

#endif
