/* Starting from an MPI communicator. The code is inline, so that libferry links no MPI and works with any. */
#ifndef FERRY_MPI_H
#define FERRY_MPI_H

#include <mpi.h>

#include "ferry.h"

/* A ferry_allgather_fn that calls `MPI_Allgather`. `context` points to the `MPI_Comm`. */
static inline int ferry_mpi_allgather(void *context, const void *mine, void *all, size_t bytes)
{
    return MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, *(MPI_Comm *)context) !=
           MPI_SUCCESS;
}

/*
 * Collective over `mpi`. Creates a communicator with the same ranks. Ferry does not use `mpi` after the call.
 * Errors: the creation errors; FERRY_ERR_SYSTEM if `MPI_Allgather` returns an error.
 */
static inline int ferry_comm_create_mpi(MPI_Comm mpi, const ferry_options *options, ferry_comm **comm)
{
    int rank = -1;
    int size = 0;
    MPI_Comm_rank(mpi, &rank);
    MPI_Comm_size(mpi, &size);
    return ferry_comm_create_allgather(ferry_mpi_allgather, &mpi, rank, size, options, comm);
}

#endif
