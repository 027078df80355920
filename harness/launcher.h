/* Starts a program's communicator under mpirun, torchrun or srun. Link with `harness_launcher`. */
#ifndef FERRY_HARNESS_LAUNCHER_H
#define FERRY_HARNESS_LAUNCHER_H

#include <ferry/ferry.h>

/*
 * Uses MPI under the mpirun of the MPI that it was built with, and ferry_comm_create() otherwise. Call it
 * once.
 */
int harness_create_comm(const ferry_options *options, ferry_comm **comm);

#endif
