/* How the programs start under a launcher. Link with `harness_launcher`. */
#ifndef FERRY_HARNESS_LAUNCHER_H
#define FERRY_HARNESS_LAUNCHER_H

#include <ferry/ferry.h>

/* ferry_comm_create(), or from MPI under the mpirun that it was built with. Once in a process. */
int harness_create_comm(const ferry_options *options, ferry_comm **comm);

#endif
