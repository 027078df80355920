/*
 * One rank for real_launchers.c. It prints its rank and the job's size after an allgather with all the
 * others.
 */
#include <stdio.h>

#include "test/support/check.h"

#ifdef START_FROM_MPI
#include <ferry/mpi.h>
#endif

static void report(ferry_comm *comm)
{
    const int rank = ferry_comm_rank(comm);
    int all[8];
    CHECK(ferry_comm_size(comm) <= 8);
    CHECK_OK(ferry_allgather(comm, &rank, all, sizeof(rank)));
    for (int from = 0; from < ferry_comm_size(comm); from++)
        CHECK_EQUAL(all[from], from);
    printf("rank %d of %d\n", rank, ferry_comm_size(comm));
    fflush(stdout);
    CHECK_OK(ferry_comm_destroy(comm));
}

int main(void)
{
    ferry_comm *comm = NULL;
#ifdef START_FROM_MPI
    /* Reversed, to tell the MPI communicator's ranks from the launcher's. */
    MPI_Comm reversed;
    int rank = 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    MPI_Comm_rank(reversed, &rank);
    CHECK_OK(ferry_comm_create_mpi(reversed, NULL, &comm));
    CHECK_EQUAL(ferry_comm_rank(comm), rank);
    MPI_Comm_free(&reversed);
    MPI_Finalize();
#else
    CHECK_OK(ferry_comm_create(NULL, &comm));
#endif
    report(comm);
    return 0;
}
