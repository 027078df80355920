/* Creates the programs' communicator, through MPI when mpirun started them. */
#include "harness/launcher.h"

#include <stdlib.h>

#ifdef HARNESS_HAS_MPI
#include <ferry/mpi.h>
#endif

/* MPI knows how to reach the other nodes of an mpirun, which the environment does not say. */
int harness_create_comm(const ferry_options *options, ferry_comm **comm)
{
#ifdef HARNESS_HAS_MPI
#ifdef OPEN_MPI
    const bool from_our_mpi = getenv("OMPI_COMM_WORLD_SIZE") != NULL;
#else
    const bool from_our_mpi = getenv("MPI_LOCALNRANKS") != NULL;
#endif
    if (from_our_mpi && !getenv("TORCHELASTIC_RUN_ID")) {
        int provided = 0;
        MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
        int status = ferry_comm_create_mpi(MPI_COMM_WORLD, options, comm);
        MPI_Finalize();
        return status;
    }
#endif
    return ferry_comm_create(options, comm);
}
