/*
 * One rank for cluster_test.py. Its arguments are steps:
 *   ferry     makes a communicator from the launcher's variables, uses it, prints a line and destroys it;
 *   load      loads the MPI library that MPI_LIBRARY names, which makes the program fit for any MPI;
 *   init      calls MPI_Init(); barrier and finalize do likewise.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <ferry/ferry.h>

#include "test/support/check.h"

enum { MOST_RANKS = 32, MPICH_COMM_WORLD = 0x44000000 };

static void *mpi;

static void use_ferry(void)
{
    ferry_comm *comm = NULL;
    char host[64];
    int all[MOST_RANKS];
    const int status = ferry_comm_create(NULL, &comm);
    if (status != FERRY_OK) {
        printf("%s: %s\n", ferry_status_name(status), ferry_last_error());
        exit(1);
    }
    const int rank = ferry_comm_rank(comm);
    const int size = ferry_comm_size(comm);
    CHECK(size <= MOST_RANKS && gethostname(host, sizeof(host)) == 0);
    CHECK_OK(ferry_allgather(comm, &rank, all, sizeof(rank)));
    for (int from = 0; from < size; from++)
        CHECK_EQUAL(all[from], from);
    printf("rank %d of %d on %s\n", rank, size, host);
    fflush(stdout);
    CHECK_OK(ferry_barrier(comm));
    CHECK_OK(ferry_comm_destroy(comm));
}

/* None of these calls takes more than two pointers or integers, and it does no harm to pass too many. */
static void call_mpi(const char *name, void *argument)
{
    int (*function)(void *, void *) = NULL;
    void *symbol = dlsym(mpi, name);
    CHECK(mpi && symbol);
    memcpy(&function, &symbol, sizeof(symbol));
    CHECK_EQUAL(function(argument, NULL), 0);
}

static void *comm_world(void)
{
    void *world = dlsym(mpi, "ompi_mpi_comm_world");
    return world ? world : (void *)MPICH_COMM_WORLD;
}

static void load_mpi(void)
{
    mpi = dlopen(getenv("MPI_LIBRARY"), RTLD_NOW | RTLD_GLOBAL);
    if (!mpi)
        puts(dlerror());
    CHECK(mpi);
}

int main(int count, char **steps)
{
    for (char **step = steps + 1; step < steps + count; step++) {
        if (strcmp(*step, "ferry") == 0)
            use_ferry();
        else if (strcmp(*step, "load") == 0)
            load_mpi();
        else if (strcmp(*step, "init") == 0)
            call_mpi("MPI_Init", NULL);
        else if (strcmp(*step, "barrier") == 0)
            call_mpi("MPI_Barrier", comm_world());
        else if (strcmp(*step, "finalize") == 0)
            call_mpi("MPI_Finalize", NULL);
        else
            return 2; /* no such step */
    }
    return 0;
}
